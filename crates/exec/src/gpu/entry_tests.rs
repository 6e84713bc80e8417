//! Every kernel entry, with the checked plans that it runs. `--nocapture` shows the list.
//!
//! Each kind of kernel gets its plan in another form: words, or flags. Here that form is turned back into steps as the kernel
//! reads it, and those must be the plan that the checker has proved.

use allfold_kernels::{ALL_PAIRS_RANKS, ELEMENT_UNITS, Kind, MULTICASTS, NORMS, SERVICES};
use allfold_plan::Operand::{
    self, Direct, Input, Link, MulticastInput, MulticastOutput, MulticastScratch, Output, Partial,
    PartialOutput, PeerInput, PeerOutput, Scratch,
};
use allfold_plan::{
    Access, Action, Algorithm, Collective, Host, Placement, Plan, Step, check, check_on, check_out_of_place,
    multicast_zero_copy, zero_copy,
};

use crate::ring::Ring;
use crate::{AllPairs, Program};

#[test]
fn every_kernel_entry_runs_checked_plans() {
    let plans = [[interpreted(), zero_copies()].concat(), all_pairs(), rings()];
    assert!(plans.iter().all(|it| !it.is_empty()));
    for unit in ELEMENT_UNITS {
        for kind in Kind::ALL {
            let plans = match kind {
                Kind::Interpreter => &plans[0],
                Kind::AllPairs | Kind::Series => &plans[1],
                Kind::Ring => &plans[2],
            };
            println!("{}: {}", kind.entry(unit), plans.join(", "));
        }
    }
    let (probe, switched) = MULTICASTS.split_last().unwrap();
    println!("{}: {}", switched.join(", "), multicasts().join(", "));
    println!("{}: {}", NORMS.join(", "), plans[1][0]);
    println!("These move none of the caller's data: {}, {probe}", SERVICES.join(", "));
}

/// The names of the plans, after checking each.
fn interpreted() -> Vec<String> {
    let host = |ranks: &[usize]| Host::plain(ranks.to_vec());
    let cluster = Placement::new([&[0, 1, 2][..], &[3, 4], &[5, 6, 7], &[8, 9]].map(host).to_vec());
    let mut names = Vec::new();
    for (algorithm, collective) in Algorithm::ALL.into_iter().flat_map(|a| Collective::all(1).map(|c| (a, c)))
    {
        for plans in
            [&Placement::flat(12), &cluster].into_iter().flat_map(|it| algorithm.plans(collective, it))
        {
            check(collective, &plans).unwrap();
            for plan in plans {
                assert_eq!(
                    decode(&Program::interpreted(plan.clone()).code().words, &[], None),
                    stages(&plan)
                );
            }
            names.push(format!("{} {}", algorithm.name(), collective.name()));
        }
    }
    names.dedup();
    names
}

/// An action, and its sources and destinations, each with the chunk that gives its length.
type Decoded = (Action, [Vec<(Operand, usize)>; 2]);

type Others = [fn(usize) -> Operand; 2];

fn stages(plan: &Plan) -> Vec<Vec<Decoded>> {
    plan.stages().map(|stage| stage.steps.into_iter().map(read_by_kernel).collect()).collect()
}

fn read_by_kernel(Step { action, chunk, sources, destinations, .. }: Step) -> Decoded {
    let with_chunk = |operand: Operand| (operand, operand.chunk().unwrap_or(chunk));
    (action, [sources, destinations].map(|all| all.into_iter().map(with_chunk).collect()))
}

/// The stages that a program runs, as kernels/cuda/entries/program.cuh reads them. A message with no data to each of the `peers`, and
/// then one from each, is a barrier. The multicast kernels have `others` in place of the first peer's buffers.
fn decode(words: &[u32], peers: &[usize], others: Option<Others>) -> Vec<Vec<Decoded>> {
    let words = Vec::from_iter(words.iter().map(|&word| word as usize));
    let (chunks, mut at, mut stages) = (words[0], 2 + words[1], Vec::new());
    let (mut next, mut round, mut arrived) = (at + 1, 0, Vec::new());
    while words[at] != 0 {
        let header = words[next];
        let (steps, operands) = (header & 0xfff, header >> 12 & 0xfff);
        let operand = |index: usize| {
            let place = next + 2 + steps + 2 * index;
            let word = words[place + 1] << 32 | words[place];
            let chunk = ((word & 0x3f_ffff) + (word >> 22 & 0x3f_ffff) * round) % chunks;
            let connector = || words[2 + (word >> 44 & 0xffff)] >> 1;
            let operand = match word >> 61 {
                place @ 0..3 => [Input, Output, PartialOutput][place](chunk),
                3 if others.is_some() => others.unwrap()[word >> 44 & 0xffff](chunk),
                3 if connector() % 2 == 0 => PeerInput { peer: connector() / 2, chunk },
                3 => PeerOutput { peer: connector() / 2, chunk },
                place => [Link, Partial, Direct][place - 4](connector() / 2),
            };
            (operand, chunk)
        };
        let step = |&word: &usize| {
            let (first, last_source) = (word >> 20, (word >> 20) + (word >> 10 & 0x3ff));
            let ranges = [first..last_source, last_source..last_source + (word & 0x3ff)];
            (
                [Action::Copy, Action::Reduce, Action::Finish][header >> 30],
                ranges.map(|it| it.map(operand).collect()),
            )
        };
        let moves: Vec<Decoded> = words[next + 2..][..steps].iter().map(step).collect();
        let in_steps = moves.iter().flat_map(|it| &it.1).map(Vec::len).sum();
        let connectors =
            (in_steps..operands).map(|it| words[2 + (words[next + 3 + steps + 2 * it] >> 12 & 0xffff)] >> 1);
        let (waits, arrivals): (Vec<_>, _) = connectors.partition(|it| it % 2 == 0);
        assert_eq!(waits, Vec::from_iter(std::mem::take(&mut arrived).into_iter().map(|it: usize| it - 1)));
        assert!(arrivals.is_empty() || arrivals == Vec::from_iter(peers.iter().map(|peer| 2 * peer + 1)));
        stages.extend((!waits.is_empty()).then(|| vec![read_by_kernel(Step::barrier())]));
        stages.extend((steps > 0).then_some(moves));
        arrived = arrivals;
        next += 2 + steps + 2 * operands;
        if header >> 29 & 1 == 1 {
            round += 1;
            if round == words[at] {
                (at, round) = (next, 0);
            }
            next = at + 1;
        }
    }
    assert!(arrived.is_empty(), "a barrier is not waited at");
    stages
}

/// Each algorithm and collective whose checked plans give all ranks the same flags, for any number of ranks.
fn recognised() -> Vec<(Algorithm, Collective, AllPairs)> {
    let flags = |algorithm: Algorithm, collective, ranks| {
        let plans = algorithm.plans(collective, &Placement::flat(ranks))?;
        check(collective, &plans).unwrap();
        let mut flags = Vec::from_iter((0..ranks).map(|rank| AllPairs::of(&plans[rank], ranks, rank)));
        flags.dedup();
        assert_eq!(flags.len(), 1, "{algorithm:?} {collective:?} among {ranks}");
        flags[0]
    };
    let algorithms = Algorithm::ALL.into_iter().filter(|it| it.is_all_pairs());
    let served = |(algorithm, collective)| {
        let first = flags(algorithm, collective, 2);
        assert!((3..=ALL_PAIRS_RANKS).all(|ranks| flags(algorithm, collective, ranks) == first));
        Some((algorithm, collective, first?))
    };
    algorithms.flat_map(|a| Collective::all(1).map(|c| (a, c))).filter_map(served).collect()
}

fn all_pairs() -> Vec<String> {
    let served = recognised();
    assert!(AllPairs::ALL.iter().all(|flags| served.iter().any(|it| it.2 == *flags)));
    served
        .iter()
        .map(|(algorithm, collective, _)| format!("{} {}", algorithm.name(), collective.name()))
        .collect()
}

fn rings() -> Vec<String> {
    for ranks in 4..=ALL_PAIRS_RANKS {
        let plans = Algorithm::Ring.plans(Collective::AllReduce, &Placement::flat(ranks)).unwrap();
        check(Collective::AllReduce, &plans).unwrap();
        for (rank, plan) in plans.iter().enumerate() {
            let ring = Ring { place: rank, behind: (rank + ranks - 1) % ranks, ahead: (rank + 1) % ranks };
            assert_eq!(Ring::of(plan, ranks), Some(ring));
        }
    }
    vec!["Ring AllReduce".into()]
}

fn zero_copies() -> Vec<String> {
    let mut names = Vec::new();
    for (collective, access) in
        Collective::all(1).into_iter().flat_map(|it| [(it, Access::Write), (it, Access::Read)])
    {
        for ranks in 2..=ALL_PAIRS_RANKS {
            let plans =
                Vec::from_iter((0..ranks).flat_map(|rank| zero_copy(collective, access, ranks, rank)));
            if plans.is_empty() {
                continue;
            }
            let check = if collective == Collective::AllToAll { check_out_of_place } else { check };
            assert!(check(collective, &plans).unwrap().rank_order);
            for (rank, plan) in plans.iter().enumerate() {
                let peers = Vec::from_iter((0..ranks).filter(|&it| it != rank));
                // The offers are the first barrier.
                assert_eq!(
                    decode(&Program::zero_copy(plan, ranks, rank).code().words, &peers, None),
                    stages(plan)[1..]
                );
            }
            names.push(format!("zero-copy {} with {access:?} access", collective.name()));
        }
    }
    names.dedup();
    names
}

fn multicasts() -> Vec<String> {
    let mut names = Vec::new();
    for (collective, ranks) in
        Collective::all(1).into_iter().flat_map(|it| [2, 3, 8, 72].map(|ranks| (it, ranks)))
    {
        let Some(staged) = Algorithm::Nvls.plans(collective, &Placement::flat(ranks).with_multicast(true))
        else {
            continue;
        };
        let on_windows =
            Vec::from_iter((0..ranks).flat_map(|rank| multicast_zero_copy(collective, ranks, rank)));
        let forms: [(_, _, Others); 2] = [
            (staged, false, [Scratch, MulticastScratch]),
            (on_windows, true, [MulticastInput, MulticastOutput]),
        ];
        for (plans, is_zero_copy, operands) in forms {
            check(collective, &plans).unwrap();
            for (rank, plan) in plans.iter().enumerate() {
                let peers = Vec::from_iter((0..ranks).filter(|&it| it != rank));
                let program = Program::multicast(plan, &Vec::from_iter(0..ranks), rank, is_zero_copy);
                assert_eq!(
                    decode(&program.code().words, &peers, Some(operands)),
                    stages(plan)[is_zero_copy.into()..]
                );
            }
        }
        names.push(format!("NVLS {}", collective.name()));
    }
    names.dedup();
    assert_eq!(names.len(), 4);
    let hosts =
        Placement::new([[0, 2, 4], [1, 3, 5]].map(|it| Host::plain(it.into())).into()).with_multicast(true);
    for collective in [Collective::AllReduce, Collective::AllGather, Collective::ReduceScatter] {
        let plans = Algorithm::Nvls.plans(collective, &hosts).unwrap();
        check_on(&hosts, collective, &plans).unwrap();
        for (rank, plan) in plans.iter().enumerate() {
            let local = hosts.local_ranks(rank);
            let peers = Vec::from_iter(local.iter().copied().filter(|&it| it != rank));
            let program = Program::multicast(plan, local, rank, false);
            assert_eq!(
                decode(&program.code().words, &peers, Some([Scratch, MulticastScratch])),
                stages(plan)
            );
        }
    }
    names
}
