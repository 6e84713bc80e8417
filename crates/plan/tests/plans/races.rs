//! Plans that touch other ranks' memory: the checker proves the right ones, and finds the races in the others.

use allfold_plan::Access::{self, Read, Write};
use allfold_plan::Algorithm::OneShot;
use allfold_plan::Collective::{self, AllGather, AllReduce, AllToAll, Broadcast, ReduceScatter};
use allfold_plan::Operand::{self, *};
use allfold_plan::{Action, Fault, Plan, Report, Step, check, check_out_of_place, zero_copy};

use crate::Unrolled;
use crate::faults::assert_any_damage_is_rejected;

fn zero_copies(collective: Collective, access: Access, ranks: usize) -> Option<Vec<Plan>> {
    (0..ranks).map(|rank| zero_copy(collective, access, ranks, rank)).collect()
}

/// Whether the plans have a race, and if so whether only in place.
fn race(plans: &Unrolled) -> Option<bool> {
    if let Err(Fault::Race { in_place, .. }) = plans.check() { Some(in_place) } else { None }
}

#[test]
fn zero_copy_plans_are_right_and_reduce_in_rank_order() {
    for (ranks, access) in (1..=8).flat_map(|ranks| [(ranks, Write), (ranks, Read)]) {
        for collective in Collective::all(ranks / 2) {
            let plans = zero_copies(collective, access, ranks);
            let is_read = access == Read && !collective.reduces();
            let is_served = ranks > 1
                && (is_read || [AllReduce, AllGather, ReduceScatter, AllToAll].contains(&collective));
            assert_eq!(plans.is_some(), is_served);
            let Some(plans) = plans else { continue };
            let check = if collective == AllToAll { check_out_of_place } else { check };
            assert!(check(collective, &plans).unwrap().rank_order, "{collective:?} {access:?} on {ranks}");
            let steps = plans.iter().flat_map(Plan::stages).flat_map(|stage| stage.steps);
            let writes_a_peer = steps.flat_map(|step| step.destinations).any(|it| !matches!(it, Output(_)));
            assert_eq!(writes_a_peer, (collective, access) == (AllReduce, Write));
        }
    }
}

#[test]
fn a_zero_copy_all_to_all_races_in_place() {
    assert_eq!(race(&Unrolled::new(AllToAll, &zero_copies(AllToAll, Read, 3).unwrap())), Some(true));
}

/// Each rank has the switch reduce its chunk, and write the result on all ranks.
fn multicast_all_reduce(ranks: usize) -> Unrolled {
    let stages = |rank| {
        let reduce = Step::new(Action::Finish, rank, [MulticastInput(rank)], [MulticastOutput(rank)]);
        [Step::barrier(), reduce, Step::barrier()].map(|step| vec![step]).into()
    };
    Unrolled { collective: AllReduce, chunks: ranks, steps: (0..ranks).map(stages).collect() }
}

fn plans_with_barriers() -> impl Iterator<Item = Unrolled> {
    let cases = [(AllReduce, Write), (AllReduce, Read), (AllGather, Read), (ReduceScatter, Read)];
    let plans = cases.map(|(it, access)| Unrolled::new(it, &zero_copies(it, access, 3).unwrap()));
    plans.into_iter().chain([multicast_all_reduce(3)])
}

#[test]
fn every_barrier_is_needed_and_by_all_ranks() {
    for good in plans_with_barriers() {
        for barrier in (0..good.steps[0].len()).step_by(2) {
            let mut bad = good.clone();
            assert_eq!(bad.steps[0].remove(barrier), [Step::barrier()]);
            assert!(matches!(bad.check(), Err(Fault::Deadlock { .. })));
            bad.steps[1..].iter_mut().for_each(|stages| _ = stages.remove(barrier));
            assert_eq!(race(&bad), Some(false), "{:?} without stage {barrier}", good.collective);
        }
    }
}

#[test]
fn any_damage_to_a_step_between_barriers_is_rejected() {
    plans_with_barriers().for_each(|plans| assert!(assert_any_damage_is_rejected(&plans) > 20));
}

#[test]
fn a_switch_keeps_no_order() {
    for ranks in 2..=8 {
        assert_eq!(multicast_all_reduce(ranks).check(), Ok(Report { rank_order: false, one_order: false }));
    }
    // So ranks that each ask it for the same sum may get different bits.
    let mut plans = Unrolled { chunks: 1, ..multicast_all_reduce(3) };
    let reduce = Step::new(Action::Finish, 0, [MulticastInput(0)], [Output(0)]);
    plans.steps.iter_mut().for_each(|stages| stages[1] = vec![reduce.clone()]);
    assert_eq!(plans.check(), Err(Fault::Order { chunk: 0 }));
}

/// Plans of one chunk, in which each stage is a copy from its first operand to the others.
fn copies(collective: Collective, ranks: &[&[&[Operand]]]) -> Unrolled {
    let stage = |it: &&[Operand]| vec![Step::copy(0, it[0], it[1..].iter().copied())];
    Unrolled { collective, chunks: 1, steps: ranks.iter().map(|it| it.iter().map(stage).collect()).collect() }
}

#[test]
fn messages_order_accesses_through_other_ranks() {
    // Rank 2 hears through rank 1 that the root's output is there, and the root hears that it has been read.
    let (root, relay): (&[&[_]], &[&[_]]) =
        (&[&[Input(0), Output(0), Link(1)], &[Link(2), Output(0)]], &[&[Link(0), Output(0), Link(2)]]);
    let (hear, fetch): (&[_], &[_]) = (&[Link(1), Output(0)], &[PeerOutput { peer: 0, chunk: 0 }, Link(0)]);
    assert!(copies(Broadcast(0), &[root, relay, &[hear, fetch]]).check().is_ok());
    assert_eq!(race(&copies(Broadcast(0), &[root, relay, &[fetch, hear]])), Some(false));
}

#[test]
fn direct_stores_of_an_all_to_all_race_in_place() {
    let mut plans = Unrolled::of(OneShot, AllToAll, 3);
    for (rank, stages) in plans.steps.iter_mut().enumerate() {
        for step in stages.iter_mut().flatten() {
            match (step.sources[0], step.destinations[0]) {
                (_, Link(peer)) => (step.chunk, step.destinations[0]) = (rank, Direct(peer)),
                (Link(peer), _) => step.sources[0] = Direct(peer),
                _ => {}
            }
        }
    }
    assert!(check_out_of_place(AllToAll, &plans.plans()).is_ok());
    assert_eq!(race(&plans), Some(true));
}

#[test]
fn a_direct_message_must_be_right_both_as_a_link_and_as_a_store() {
    let pair = |root: &[&[Operand]], other: &[&[Operand]]| copies(Broadcast(0), &[root, other]);
    let (direct, plain): (&[_], &[_]) = (&[Input(0), Output(0), Direct(1)], &[Input(0), Link(1)]);
    let (take_direct, take_plain): (&[_], &[_]) = (&[Direct(0), Output(0)], &[Link(0), Output(0)]);
    assert!(pair(&[direct], &[take_direct]).check().is_ok());
    // As a store, it might overtake the receiver's own write.
    assert_eq!(race(&pair(&[plain, direct], &[take_plain, take_direct])), Some(false));
    // As a link, it has not yet reached the output when a later message says that it was sent.
    let third: &[&[_]] = &[&[Link(0), Output(0), Link(1)]];
    let early: &[&[_]] = &[&[Link(2), Output(0)], take_direct];
    assert_eq!(race(&copies(Broadcast(0), &[&[direct, &[Input(0), Link(2)]], early, third])), Some(false));

    pair(&[direct, plain], &[take_direct, take_plain]).assert_problem("final value");
    pair(&[direct], &[take_plain]).assert_problem("disagree");
    pair(&[plain], &[take_direct]).assert_problem("disagree");
    pair(&[direct], &[&[Direct(0), Link(0)]]).assert_problem("not copied");
}
