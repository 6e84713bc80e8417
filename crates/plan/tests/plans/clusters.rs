//! The algorithms on several hosts and on given rings: they are right, fit the executors, and go where they should.

use allfold_plan::Algorithm::{self, Pat, RailRing, RailShot, RecursiveDoubling, Ring, Tree};
use allfold_plan::Operand::{Link, Output, Partial, PartialOutput};
use allfold_plan::{Action, Collective, Host, Placement, Plan, Stage, Step, check, check_on, have_one_order};
use fastrand::Rng;

/// Hosts of these sizes, with the ranks in any order.
fn shuffled(sizes: &[usize], random: &mut Rng) -> Vec<Host> {
    let mut ranks: Vec<_> = (0..sizes.iter().sum()).collect();
    random.shuffle(&mut ranks);
    sizes.iter().map(|&size| Host::plain(ranks.drain(..size).collect())).collect()
}

/// Gives each host some rings, which may share links, and perhaps fewer rails.
fn irregular(mut hosts: Vec<Host>, random: &mut Rng) -> Vec<Host> {
    for host in &mut hosts {
        host.rings = vec![host.ranks.clone(); random.usize(1..7)];
        host.rings.iter_mut().for_each(|ring| random.shuffle(ring));
        host.rails = if random.bool() { host.rails } else { random.usize(1..=host.rails) };
    }
    hosts
}

/// An executor keeps a plan, and the addresses of one stage, in a block's shared memory.
fn assert_is_small(plan: &Plan) {
    let operands =
        |stage: &Stage| stage.steps.iter().map(|it| it.sources.len() + it.destinations.len()).sum::<usize>();
    let stages = || plan.loops.iter().flat_map(|it| &it.stages);
    let size: usize = stages().map(|stage| 1 + stage.steps.len() + operands(stage)).sum();
    assert!(size <= 4096 && stages().all(|stage| operands(stage) < 512), "{size}");
}

/// As a dense job, and as the first hosts of a sparse one.
fn prove(hosts: Vec<Host>, root: usize) {
    let mut placement = Placement::new(hosts.clone());
    prove_on(&placement, &hosts, root);
    if hosts.len() > 1 && placement.ranks() < 100 {
        placement.is_sparse = true;
        prove_on(&placement, &hosts, root);
    }
}

fn prove_on(placement: &Placement, hosts: &[Host], root: usize) {
    let ranks = (0..placement.ranks()).step_by(1 + placement.ranks() / 12);
    let peers = |rank| [false, true].map(|few| Algorithm::remote_peers(placement, rank, few));
    let neighbours: Vec<_> = ranks.map(|rank| (rank, peers(rank))).collect();
    // The plans of the others do not depend on the hosts.
    for algorithm in Algorithm::ALL.into_iter().filter(|it| !it.is_all_pairs()) {
        let all = Collective::all(root).map(|it| Some((it, algorithm.plans(it, placement)?)));
        for (collective, plans) in all.iter().flatten() {
            let report = check(*collective, plans)
                .unwrap_or_else(|it| panic!("{algorithm:?} {collective:?} on {hosts:?}: {it}"));
            assert!(report.one_order || !algorithm.sums_as_tree(), "the chunks' orders differ on {hosts:?}");
            plans.iter().for_each(assert_is_small);
            for (rank, linked) in &neighbours {
                let mut peers = plans[*rank].peers().filter(|it| !placement.local_ranks(*rank).contains(it));
                let linked = &linked[usize::from(algorithm.has_few_peers())];
                assert!(
                    peers.all(|peer| linked.contains(&peer)),
                    "{algorithm:?} {collective:?} on {hosts:?}"
                );
            }
        }
    }
    let served =
        |it: Algorithm| Collective::all(root).map(|all| it.plan(all, placement, 0)).iter().flatten().count();
    let expected = match (hosts.len(), placement.is_sparse) {
        (1, _) => [5, 1, 0, 0, 0],
        (_, false) => [5, 1, 5, 5, 5],
        (count, true) => [7, 1, if count <= 16 { 5 } else { 0 }, 5, 5],
    };
    assert!(!placement.is_sparse || served(Algorithm::Pairwise) == 5);
    assert_eq!([Ring, Tree, RailShot, RailRing, Pat].map(served), expected);
}

#[test]
fn every_algorithm_is_right_on_small_clusters() {
    for seed in 0..150 {
        let random = &mut Rng::with_seed(seed);
        let hosts = 1 + seed as usize % 11;
        let sizes: Vec<_> = (0..hosts).map(|_| random.usize(1 + 1 / hosts..=2 + 8 / hosts)).collect();
        let root = random.usize(..sizes.iter().sum::<usize>());
        prove(irregular(shuffled(&sizes, random), random), root);
    }
    for (size, hosts) in [(2, 2), (2, 5), (3, 7), (4, 3), (8, 9), (36, 2)] {
        prove(shuffled(&vec![size; hosts], &mut Rng::with_seed(0)), 3);
    }
    (2..=20).chain([70]).for_each(|hosts| prove(shuffled(&vec![1; hosts], &mut Rng::with_seed(0)), 1));
}

#[test]
fn every_algorithm_is_right_on_128_ranks() {
    let random = &mut Rng::with_seed(128);
    for sizes in [vec![8; 16], vec![1; 128], [vec![64], vec![1; 64]].concat()] {
        prove(shuffled(&sizes, random), 77);
    }
    let with_one_rail = |host| Host { rails: 1, ..host };
    prove(shuffled(&[127, 1], random).into_iter().map(with_one_rail).collect(), 77);
}

fn sends(plan: &Plan) -> impl Iterator<Item = usize> {
    plan.stages().flat_map(|stage| Vec::from_iter(stage.sends()))
}

/// The sender and receiver of each message, as a host and a place in it.
fn messages(
    algorithm: Algorithm,
    collective: Collective,
    hosts: &[Host],
) -> (usize, Vec<[(usize, usize); 2]>) {
    let find =
        |rank| (0..).find_map(|at| Some((at, hosts[at].ranks.iter().position(|&it| it == rank)?))).unwrap();
    let plans =
        algorithm.plans(collective, &Placement::new(hosts.into()).with_multicast(true)).unwrap_or_default();
    let sent = |rank: usize| sends(&plans[rank]).map(move |to| [rank, to].map(find));
    (plans.first().map_or(0, |plan| plan.chunks), (0..plans.len()).flat_map(sent).collect())
}

#[test]
fn a_chunk_enters_each_host_once_and_stays_on_its_rail() {
    let equal = shuffled(&[4; 6], &mut Rng::with_seed(1));
    let relayed = equal.iter().map(|host| Host { rails: 3, ..host.clone() }).collect();
    for hosts in [equal, relayed] {
        for (algorithm, collective) in
            [RailShot, RailRing, Pat].into_iter().flat_map(|a| Collective::all(5).map(|c| (a, c)))
        {
            let (chunks, mut crossings) = messages(algorithm, collective, &hosts);
            crossings.retain(|[from, to]| from.0 != to.0);
            let passes = if collective == Collective::AllReduce { 2 } else { 1 };
            assert_eq!(crossings.len(), passes * chunks * 5, "{algorithm:?} {collective:?}");
            assert!(crossings.iter().all(|[from, to]| from.1 == to.1 && from.1 < hosts[0].rails));
        }
    }
}

#[test]
fn algorithms_that_say_so_keep_to_the_rails() {
    let hosts = shuffled(&[4; 6], &mut Rng::with_seed(1));
    for algorithm in Algorithm::ALL.into_iter().filter(|&it| it.keeps_to_rails() && it != Algorithm::CollNet)
    {
        let sent = Collective::all(5).map(|it| messages(algorithm, it, &hosts).1).concat();
        assert!(!sent.is_empty() && sent.iter().all(|[from, to]| from.0 == to.0 || from.1 == to.1));
    }
}

#[test]
fn recursive_doubling_has_the_tree_s_order_and_sends_once_on_each_level() {
    for hosts in [4, 5, 7, 8, 13, 16] {
        let random = &mut Rng::with_seed(hosts as u64);
        let sizes = Vec::from_iter((0..hosts).map(|_| random.usize(1..4)));
        let placement = Placement::new(shuffled(&sizes, random));
        let [tree, doubling] =
            [Tree, RecursiveDoubling].map(|it| it.plans(Collective::AllReduce, &placement).unwrap());
        assert!(have_one_order(Collective::AllReduce, &tree, &doubling), "{sizes:?}");
        let ring = Ring.plans(Collective::AllReduce, &placement).unwrap();
        assert!(!have_one_order(Collective::AllReduce, &tree, &ring), "{sizes:?}");
        for (rank, plan) in doubling.iter().enumerate() {
            let sent = sends(plan).filter(|it| !placement.local_ranks(rank).contains(it)).count();
            assert!(sent <= sizes.len().next_power_of_two().ilog2() as usize, "rank {rank} of {sizes:?}");
        }
    }
}

#[test]
fn an_all_reduce_uses_every_ring_at_any_size() {
    let random = &mut Rng::with_seed(4);
    let with_rings = |host: Host| Host { rings: vec![host.ranks.clone(); 12], ..host };
    let placement = Placement::new(shuffled(&[8; 16], random).into_iter().map(with_rings).collect());
    let plan = Ring.plan(Collective::AllReduce, &placement, 77).unwrap();
    assert_eq!(plan.chunks, 12 * 128);
    assert_is_small(&plan);
}

#[test]
fn binomial_trees_span_only_powers_of_two() {
    let (_, sent) = messages(Pat, Collective::AllGather, &shuffled(&[1; 21], &mut Rng::with_seed(2)));
    assert_eq!(sent.len(), 21 * 20);
    assert!(sent.iter().all(|[from, to]| ((to.0 + 21 - from.0) % 21).is_power_of_two()));
}

#[test]
fn rings_follow_the_given_order_host_by_host() {
    let in_order = |host: Host| {
        let ring = [0, 2, 1, 3].map(|place| host.ranks[place]);
        Host { rings: vec![ring.into(), ring.into_iter().rev().collect()], ..host }
    };
    let hosts: Vec<_> = shuffled(&[4; 4], &mut Rng::with_seed(3)).into_iter().map(in_order).collect();
    let (chunks, sent) = messages(Ring, Collective::AllReduce, &hosts);
    assert_eq!((chunks, sent.len()), (2 * 16, 2 * 16 * 2 * 15));
    for [from, to] in sent {
        let neighbours = from.0 == to.0 && (from.1 < 2) != (to.1 < 2);
        assert!(neighbours || ((from.0 + to.0) % 2 == 1 && from.1 == to.1), "{from:?} to {to:?}");
    }
}

#[test]
fn nvls_is_the_inner_level_on_equal_hosts() {
    let served = [Collective::AllReduce, Collective::AllGather, Collective::ReduceScatter];
    for (hosts, each) in [(2, 2), (2, 8), (3, 4), (7, 2), (8, 3), (16, 8)] {
        let placement =
            Placement::new(shuffled(&vec![each; hosts], &mut Rng::with_seed(1))).with_multicast(true);
        for collective in Collective::all(1) {
            let plans = Algorithm::Nvls.plans(collective, &placement);
            assert_eq!(plans.is_some(), served.contains(&collective));
            let Some(plans) = plans else { continue };
            check_on(&placement, collective, &plans)
                .unwrap_or_else(|it| panic!("{collective:?} on {hosts} of {each}: {it}"));
            plans.iter().for_each(assert_is_small);
            assert!(sends(&plans[0]).all(|peer| !placement.local_ranks(0).contains(&peer)));
            assert!(
                !collective.reduces() || check(collective, &plans).is_err(),
                "one switch for all would do as well"
            );
        }
    }
    let unequal = Placement::new(shuffled(&[3, 2], &mut Rng::with_seed(1))).with_multicast(true);
    assert!(Algorithm::Nvls.plans(Collective::AllReduce, &unequal).is_none());
}

/// In the network's place, each gateway sends its sum to the others of its rail, and adds them all.
#[test]
fn collnet_is_right_if_the_network_sums_on_each_rail() {
    for seed in 0..20 {
        let random = &mut Rng::with_seed(seed);
        let sizes = Vec::from_iter((0..random.usize(2..6)).map(|_| random.usize(1..6)));
        let mut placement = Placement::new(irregular(shuffled(&sizes, random), random));
        assert!(Algorithm::CollNet.plans(Collective::AllReduce, &placement).is_none());
        placement.has_collnet = true;
        let lower = |(rank, plan): (usize, Plan)| {
            let rail = placement.rail_of(rank).unwrap_or_default();
            let step = |mut step: Step| {
                let (chunk, each) = (step.chunk, || rail.iter().copied());
                if step.destinations == [Link(rank)] {
                    step.destinations =
                        each().map(|it| if it == rank { Output(chunk) } else { Link(it) }).collect();
                } else if step.sources == [Link(rank)] {
                    step.sources = each()
                        .map(|it| if it == rank { PartialOutput(chunk) } else { Partial(it) })
                        .collect();
                    step.action = Action::Finish;
                }
                step
            };
            Plan::new(plan.chunks, plan.stages().map(|stage| stage.steps.into_iter().map(step).collect()))
        };
        let plans = Algorithm::CollNet.plans(Collective::AllReduce, &placement).unwrap();
        check(Collective::AllReduce, &Vec::from_iter(plans.into_iter().enumerate().map(lower)))
            .unwrap_or_else(|it| panic!("{sizes:?}: {it}"));
    }
}
