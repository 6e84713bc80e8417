//! The algorithms on one host.

use allfold_plan::Algorithm::{self, Nvls, OneShot, Pat, RailRing, RailShot, Ring, Tree, TwoShot};
use allfold_plan::{Collective, Fault, Placement, Step, check, multicast_zero_copy};

use crate::Unrolled;

#[test]
fn every_algorithm_passes_for_1_to_17_ranks() {
    for ranks in 1..=17 {
        let placement = Placement::flat(ranks).with_multicast(true);
        let rooted = (1..ranks).flat_map(Collective::all).filter(|it| it.root().is_some());
        for collective in Collective::all(0).into_iter().chain(rooted) {
            for algorithm in Algorithm::ALL {
                let case = format!("{algorithm:?} {collective:?} on {ranks} ranks");
                let plans: Vec<_> =
                    (0..ranks).flat_map(|it| algorithm.plan(collective, &placement, it)).collect();
                if plans.is_empty() {
                    continue;
                }
                assert_eq!(plans.len(), ranks, "{case} applies to some ranks only");
                let report = check(collective, &plans).unwrap_or_else(|fault| panic!("{case}: {fault}"));
                if algorithm.runs_as(collective, &placement).keeps_rank_order(collective) {
                    assert!(report.rank_order, "{case}");
                } else if ranks > 3 {
                    assert!(!report.rank_order, "{case}");
                }
            }
        }
    }
}

#[test]
fn algorithms_serve_their_collectives() {
    let served = |algorithm: Algorithm, ranks| {
        Collective::all(0).iter().filter_map(|&it| algorithm.plans(it, &Placement::flat(ranks))).count()
    };
    let algorithms = [OneShot, TwoShot, Ring, Tree, RailShot, RailRing, Pat];
    for ranks in 2..=17 {
        assert_eq!(algorithms.map(|it| served(it, ranks)), [10, 3, 5, 1, 0, 0, 0]);
    }
    assert!(Algorithm::ALL.iter().all(|&it| served(it, 1) == if it == OneShot { 10 } else { 0 }));
}

#[test]
fn chunks_that_are_reduced_in_different_orders_are_reported() {
    assert!(!Unrolled::of(Ring, Collective::AllReduce, 4).check().unwrap().one_order);
    let mut plans = Unrolled::of(TwoShot, Collective::AllReduce, 3);
    assert!(plans.check().unwrap().one_order);
    plans.steps[1][1][0].sources.rotate_left(1);
    assert!(!plans.check().unwrap().one_order);
}

#[test]
fn a_ring_s_all_reduce_takes_a_hop_for_each_rank_and_loads_both_directions_alike() {
    for ranks in 4..=17 {
        for (rank, plan) in
            Ring.plans(Collective::AllReduce, &Placement::flat(ranks)).unwrap().iter().enumerate()
        {
            assert_eq!(plan.stages().count(), ranks / 2 * 2 + 1);
            let sent = |peer| plan.stages().filter(|stage| stage.sends().any(|it| it == peer)).count();
            assert_eq!([1, ranks - 1].map(|by| sent((rank + by) % ranks)), [ranks - 1; 2]);
        }
    }
}

#[test]
fn nvls_needs_multicast_memory_and_both_its_barriers() {
    assert!(Nvls.plans(Collective::AllReduce, &Placement::flat(4)).is_none());
    let placement = Placement::flat(4).with_multicast(true);
    for collective in
        [Collective::AllReduce, Collective::ReduceScatter, Collective::AllGather, Collective::Broadcast(1)]
    {
        let on_windows = Vec::from_iter((0..4).flat_map(|rank| multicast_zero_copy(collective, 4, rank)));
        for plans in [Nvls.plans(collective, &placement).unwrap(), on_windows] {
            assert!(check(collective, &plans).is_ok(), "{collective:?}");
            for dropped in 0..2 {
                let mut plans = Unrolled::new(collective, &plans);
                for stages in &mut plans.steps {
                    let barriers =
                        Vec::from_iter((0..stages.len()).filter(|&it| stages[it] == [Step::barrier()]));
                    stages.remove(barriers[dropped]);
                }
                assert!(
                    matches!(plans.check(), Err(Fault::Race { .. })),
                    "{collective:?} without barrier {dropped}"
                );
            }
        }
    }
}
