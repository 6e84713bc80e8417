//! The barriers of a plan, as messages with no data.
//!
//! A stage takes its messages before it moves data, and sends its own after that. So a rank arrives at a barrier in the stage before it,
//! and waits in the stage after it. The first barrier of a zero-copy plan needs no messages, since the ranks trade their offers there.

use allfold_plan::Operand::{Direct, Link, MulticastOutput, PeerOutput};
use allfold_plan::{Action, Plan, Step};

/// The plan must have a barrier between any two other stages.
pub(crate) fn as_messages(plan: &Plan, ranks: usize, rank: usize, is_zero_copy: bool) -> Plan {
    let peers = || (0..ranks).filter(move |&peer| peer != rank);
    let stages = Vec::from_iter(plan.stages().map(|stage| stage.steps));
    let passes = Vec::from_iter(stages.split(|it| *it == [Step::barrier()]).skip(is_zero_copy.into()));
    assert!(passes.iter().all(|it| it.len() < 2));
    let joined = passes.iter().enumerate().map(|(number, pass)| {
        let mut steps = pass.concat();
        // A direct message says that the receiver's output was written, so the stage passes that peer's guard.
        let writes = steps
            .iter()
            .flat_map(|it| &it.destinations)
            .any(|it| matches!(it, PeerOutput { .. } | MulticastOutput(_)));
        steps.extend((number > 0).then(|| Step::new(Action::Barrier, 0, peers().map(Link), [])));
        let arrive = || Step::new(Action::Barrier, 0, [], peers().map(if writes { Direct } else { Link }));
        steps.extend((number + 1 < passes.len()).then(arrive));
        steps
    });
    Plan::new(plan.chunks, joined)
}
