//! A plan's size does not grow with the job.

use std::collections::BTreeSet;

use allfold_plan::Algorithm::{self, HalvingDoubling, Pairwise, RailRing, RecursiveDoubling, Ring};
use allfold_plan::Collective::{self, AllGather, AllReduce, AllToAll, Broadcast, Reduce, ReduceScatter};
use allfold_plan::{
    ChannelModel, Cost, Host, Medium, Operand, Placement, Plan, Sample, Samples, Slicing, Step, Wire, Wiring,
    check,
};

/// Hosts of 8 ranks, with a ring each way.
pub fn cluster(ranks: usize, is_round_robin: bool) -> Placement {
    let hosts = ranks / 8;
    let host = |host| {
        let ranks =
            Vec::from_iter((0..8).map(|at| if is_round_robin { at * hosts + host } else { 8 * host + at }));
        Host { rings: vec![ranks.clone(), ranks.iter().rev().copied().collect()], ..Host::plain(ranks) }
    };
    Placement::new((0..hosts).map(host).collect())
}

/// The most steps and operands in the plans of a few ranks, in either placement.
pub fn size(algorithm: Algorithm, collective: Collective, ranks: usize) -> usize {
    let mut largest = 0;
    for placement in [false, true].map(|is_round_robin| cluster(ranks, is_round_robin)) {
        for rank in [0, ranks / 3, ranks / 4 * 3 + 3] {
            let plan = algorithm.plan(collective, &placement, rank).unwrap();
            let steps = plan.loops.iter().flat_map(|it| &it.stages).flat_map(|stage| &stage.steps);
            largest = largest.max(steps.map(|it| 1 + it.sources.len() + it.destinations.len()).sum());
        }
    }
    largest
}

#[test]
fn plans_of_rings_stop_growing() {
    let all = [AllReduce, AllGather, ReduceScatter, Broadcast(9), Reduce(9)];
    for algorithm in [Ring, RailRing] {
        for collective in all {
            let sizes @ [small, medium, large] = [64, 1024, 16_384].map(|it| size(algorithm, collective, it));
            // Eight hosts are too few for the loops of some rings, which repeat every two hosts.
            let is_bounded = large <= medium && medium <= 2 * small;
            assert!(is_bounded && large > 0, "{algorithm:?} {collective:?}: {sizes:?}");
        }
    }
}

#[test]
fn rolled_plans_are_right() {
    for placement in [false, true].map(|is_round_robin| cluster(72, is_round_robin)) {
        for (algorithm, collective) in
            [Ring, RailRing].into_iter().flat_map(|it| [(it, AllReduce), (it, AllGather)])
        {
            let plans = algorithm.plans(collective, &placement).unwrap();
            assert!(
                plans.iter().flat_map(|it| &it.loops).any(|it| it.rounds > 1),
                "{algorithm:?} {collective:?}"
            );
            check(collective, &plans).unwrap();
        }
    }
}

/// For each pass, the chunks of the steps that have a peer on one side.
fn chunks_with(plan: &Plan, peer: usize, side: fn(&Step) -> &[Operand]) -> Vec<Vec<usize>> {
    let of_pass = |pass: Plan| {
        let steps = pass.stages().flat_map(|stage| stage.steps);
        steps
            .filter(|step| side(step).iter().any(|it| it.peer() == Some(peer)))
            .map(|step| step.chunk)
            .collect()
    };
    plan.clone().into_passes().into_iter().map(of_pass).collect()
}

/// The checker proves the same algorithms on fewer hosts. Here a rank writes all its output, and what it sends is what its peers expect.
#[test]
fn a_sample_of_the_plans_of_16384_ranks_fit_together() {
    let (placement, random) = (cluster(16_384, false), &mut fastrand::Rng::with_seed(1));
    for collective in Collective::all(9001) {
        let mut served = 0;
        for algorithm in Algorithm::ALL {
            let rank = collective.root().filter(|_| random.bool()).unwrap_or(random.usize(1..16_384));
            let Some(plan) = algorithm.plan(collective, &placement, rank) else { continue };
            let destinations = plan.stages().flat_map(|it| it.steps).flat_map(|it| it.destinations);
            let written = BTreeSet::from_iter(destinations.filter(|it| matches!(it, Operand::Output(_))));
            let parts = collective.buffer_parts(16_384, rank).1;
            assert_eq!(
                written.len(),
                plan.chunks / collective.parts(16_384) * parts,
                "{algorithm:?} {collective:?}"
            );

            let peers = BTreeSet::from_iter(plan.peers());
            for peer in random.choose_multiple(peers, 2) {
                let theirs = algorithm.plan(collective, &placement, peer).unwrap();
                for ((sender, to), (receiver, from)) in
                    [((&plan, peer), (&theirs, rank)), ((&theirs, rank), (&plan, peer))]
                {
                    let (sent, expected) = (
                        chunks_with(sender, to, |it| &it.destinations),
                        chunks_with(receiver, from, |it| &it.sources),
                    );
                    assert!(sent == expected, "{algorithm:?} {collective:?} from {from} to {to}");
                }
            }
            served += 1;
        }
        assert!(served > 0, "{collective:?}");
    }
}

#[test]
fn a_cost_from_samples_is_within_a_tenth_of_that_from_all_plans() {
    let placement = cluster(512, false);
    let path = |from: usize, to: usize| {
        let (medium, speed) =
            if from / 8 == to / 8 { (Medium::NvSwitch, 450.0) } else { (Medium::Rdma, 50.0) };
        [(from, true), (to, false)].map(|end| ((end, medium as u8), Wire { medium, speed })).to_vec()
    };
    let model = ChannelModel {
        stage: 1.0,
        fence: 3.0,
        has_flags: false,
        speed: 39.0,
        rank_speed: 900.0,
        slot_bytes: 1 << 16,
    };
    let cost = |sample: &Sample| Cost::new(sample, &Wiring::new(sample.pairs(), path), model);
    for (algorithm, collective) in [
        (RecursiveDoubling, AllReduce),
        (HalvingDoubling, AllReduce),
        (RailRing, AllGather),
        (RailRing, Broadcast(0)),
        (Pairwise, AllToAll),
    ] {
        let samples = Samples::new(algorithm, collective, &placement).unwrap();
        let whole = Sample {
            placement: placement.clone(),
            ..Sample::of_one_host(algorithm.plans(collective, &placement).unwrap())
        };
        let costs = [samples.cost(samples.iter().map(cost)), cost(&whole)];
        for (slices, bytes) in [(1, 512), (2400, 1 << 16)] {
            let [sampled, exact] =
                costs.map(|it| it.time(Slicing { slices, bytes, channels: slices.min(24), sharing: 1 }));
            assert!(
                (sampled / exact - 1.0).abs() < 0.1,
                "{algorithm:?} {collective:?} in {slices} slices: {sampled} for {exact}"
            );
        }
    }
}
