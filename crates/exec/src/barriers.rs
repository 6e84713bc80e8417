//! The barriers of a zero-copy plan, as messages with no data.
//!
//! A stage takes its messages before it moves data, and sends its own after that. So a rank arrives at a barrier in the stage before it,
//! and waits in the stage after it. The first barrier needs no messages, since the ranks trade their offers there.

use allfold_plan::Operand::{Direct, Link, PeerOutput};
use allfold_plan::{Action, Plan, Step};

/// The plan must begin and end with a barrier, and have one between any two other stages.
pub(crate) fn as_messages(plan: &Plan, ranks: usize, rank: usize) -> Plan {
    let peers = || (0..ranks).filter(move |&peer| peer != rank);
    let stages = Vec::from_iter(plan.stages().map(|stage| stage.steps));
    assert!(stages.len() % 2 == 1 && stages.iter().step_by(2).all(|it| *it == [Step::barrier()]));
    let wait = || Step::new(Action::Barrier, 0, peers().map(Link), []);
    let passes = stages.into_iter().skip(1).step_by(2).enumerate().map(|(number, mut steps)| {
        // A direct message says that the receiver's output was written, so the stage passes that peer's guard.
        let writes = steps.iter().flat_map(|it| &it.destinations).any(|it| matches!(it, PeerOutput { .. }));
        steps.extend((number > 0).then(wait));
        steps.push(Step::new(Action::Barrier, 0, [], peers().map(if writes { Direct } else { Link })));
        steps
    });
    Plan::new(plan.chunks, passes.chain([vec![wait()]]))
}
