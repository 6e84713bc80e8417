//! The checker finds faults in plans that use only links and a rank's own buffers.

use allfold_plan::Algorithm::{self, OneShot, Ring, TwoShot};
use allfold_plan::Collective::{self, AllGather, AllReduce, AllToAll, Broadcast};
use allfold_plan::Operand::{self, *};
use allfold_plan::{Action, Fault, Placement, Step, check};

use crate::Unrolled;

/// Each way to damage one step.
fn damaged(step: &Step, ranks: usize) -> Vec<Step> {
    let mut found = Vec::new();
    let mut damage = |change: &dyn Fn(&mut Step)| {
        let mut copy = step.clone();
        change(&mut copy);
        found.push(copy);
    };
    let shifted = |operand: Operand| match operand {
        Link(peer) => Link((peer + 1) % ranks),
        Partial(peer) | Direct(peer) => Link(peer),
        _ => operand.map_chunk(|chunk| chunk + 1),
    };
    for at in 0..step.sources.len() {
        damage(&|step| _ = step.sources.remove(at));
        damage(&|step| step.sources.push(step.sources[at]));
        damage(&|step| step.sources[at] = shifted(step.sources[at]));
    }
    for at in 0..step.destinations.len() {
        damage(&|step| _ = step.destinations.remove(at));
        damage(&|step| step.destinations[at] = shifted(step.destinations[at]));
    }
    damage(&|step| step.action = if step.action == Action::Finish { Action::Reduce } else { Action::Finish });
    found
}

/// Returns how many damaged plans were tried.
pub fn assert_any_damage_is_rejected(good: &Unrolled) -> usize {
    let mut tried = 0;
    good.check().unwrap();
    for (rank, stages) in good.steps.iter().enumerate() {
        for (stage, steps) in stages.iter().enumerate() {
            for (index, step) in steps.iter().enumerate() {
                for step in damaged(step, good.steps.len()) {
                    let mut bad = good.clone();
                    bad.steps[rank][stage][index] = step.clone();
                    assert!(
                        bad.check().is_err(),
                        "{:?}, rank {rank}: {step:?} in {stages:?}",
                        good.collective
                    );
                    tried += 1;
                }
            }
        }
    }
    tried
}

#[test]
fn any_damage_to_one_step_is_rejected() {
    let cases = Collective::all(2).into_iter().flat_map(|it| Algorithm::ALL.map(|algorithm| (it, algorithm)));
    let plans =
        cases.flat_map(|(it, algorithm)| Some(Unrolled::new(it, &algorithm.plans(it, &Placement::flat(5))?)));
    let tried: usize = plans.map(|it| assert_any_damage_is_rejected(&it)).sum();
    assert!(tried > 2000, "{tried}");
}

#[test]
fn receiving_before_sending_is_a_deadlock() {
    let mut plans = Unrolled::of(OneShot, AllGather, 3);
    plans.steps.iter_mut().for_each(|stages| stages.reverse());
    assert_eq!(plans.check(), Err(Fault::Deadlock { ranks: vec![0, 1, 2] }));
}

#[test]
fn sending_more_than_a_link_holds_is_a_deadlock() {
    let mut plans = Unrolled::of(OneShot, AllGather, 2);
    for stages in &mut plans.steps {
        *stages = [0, 0, 0, 1, 1, 1].map(|stage| stages[stage].clone()).into();
    }
    assert_eq!(plans.check(), Err(Fault::Deadlock { ranks: vec![0, 1] }));
}

#[test]
fn overwriting_an_input_too_early_fails_in_place_only() {
    let mut plans = Unrolled::of(OneShot, AllToAll, 2);
    plans.steps[0].reverse();
    assert_eq!(plans.check(), Err(Fault::Result { rank: 1, chunk: 0, in_place: true }));
}

#[test]
fn ranks_that_reduce_in_different_orders_are_rejected() {
    let mut plans = Unrolled::of(OneShot, AllReduce, 3);
    plans.steps[1][1][0].sources.reverse();
    assert_eq!(plans.check(), Err(Fault::Order { chunk: 0 }));
}

#[test]
fn steps_of_a_stage_must_be_independent_and_of_one_action() {
    let merged = |collective| {
        let mut plans = Unrolled::of(OneShot, collective, 2);
        plans.steps[0] = vec![plans.steps[0].concat()];
        plans
    };
    merged(AllToAll).assert_problem("another step");
    merged(AllReduce).assert_problem("several actions");
}

#[test]
fn a_step_must_have_the_length_of_its_operands() {
    let mut plans = Unrolled::of(TwoShot, AllReduce, 3);
    plans.steps[0][0][0].chunk = 0;
    plans.assert_problem("length");
    let mut plans = plans.plans();
    plans[2].chunks = 2;
    assert_eq!(check(AllReduce, &plans), Err(Fault::Chunks { rank: 2 }));
}

#[test]
fn a_loop_must_run() {
    let mut plans = Ring.plans(Broadcast(0), &Placement::flat(3)).unwrap();
    plans[1].loops[0].rounds = 0;
    assert_eq!(check(Broadcast(0), &plans), Err(Fault::EmptyLoop { rank: 1 }));
}

#[test]
fn a_partial_result_in_the_output_must_be_called_so() {
    // Rank 0 adds one peer at a time.
    let with = |first: Action, kept: Operand| {
        let mut plans = Unrolled::of(OneShot, Collective::Reduce(0), 3);
        plans.steps[0] = vec![
            vec![Step::new(first, 0, [Input(0), Link(1)], [Output(0)])],
            vec![Step::new(Action::Finish, 0, [kept, Link(2)], [Output(0)])],
        ];
        plans
    };
    assert!(!with(Action::Reduce, PartialOutput(0)).check().unwrap().rank_order);
    with(Action::Reduce, Output(0)).assert_problem("plain output");
    with(Action::Finish, PartialOutput(0)).assert_problem("partial result");
}

#[test]
fn a_message_that_is_received_in_another_pass_is_found() {
    let stages = |rank| {
        Vec::from_iter(
            Algorithm::OneShot.plan(Collective::AllReduce, &Placement::flat(2), rank).unwrap().stages(),
        )
    };
    let plans = |cut: usize| {
        [0, 1].map(|rank| {
            let mut first = Vec::from_iter(stages(rank).into_iter().map(|it| it.steps));
            let second = first.split_off(cut);
            allfold_plan::Plan::in_passes(1, [first, second])
        })
    };
    assert!(allfold_plan::check(Collective::AllReduce, &plans(2)).is_ok());
    assert!(matches!(allfold_plan::check(Collective::AllReduce, &plans(1)), Err(Fault::Deadlock { .. })));
}
