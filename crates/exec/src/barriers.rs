//! The barriers of a plan, as messages with no data.
//!
//! A stage takes its messages before it moves data, and sends its own after that. So a rank arrives at a barrier in the stage before it,
//! and waits in the stage after it. The first barrier of a zero-copy plan needs no messages, since the ranks trade their offers there.

use allfold_plan::Operand::{Direct, Link, MulticastOutput, PeerOutput};
use allfold_plan::{Action, Plan, Step};

/// The stages before, between and after the barriers.
pub(crate) fn passes(plan: &Plan) -> Vec<Vec<Vec<Step>>> {
    let stages = Vec::from_iter(plan.stages().map(|stage| stage.steps));
    stages.split(|it| *it == [Step::barrier()]).map(<[_]>::to_vec).collect()
}

/// `local` is the ranks of the host.
pub(crate) fn as_messages(plan: &Plan, local: &[usize], rank: usize, is_zero_copy: bool) -> Plan {
    let peers = || local.iter().copied().filter(move |&peer| peer != rank);
    let mut passes = passes(plan).split_off(is_zero_copy.into());
    let last = passes.len() - 1;
    for (number, stages) in passes.iter_mut().enumerate() {
        stages.resize(stages.len().max(1), Vec::new());
        stages[0].extend((number > 0).then(|| Step::new(Action::Barrier, 0, peers().map(Link), [])));
        let steps = stages.last_mut().expect("it was just given one");
        // A direct message says that the receiver's output was written, so the stage passes that peer's guard.
        let writes = steps
            .iter()
            .flat_map(|it| &it.destinations)
            .any(|it| matches!(it, PeerOutput { .. } | MulticastOutput(_)));
        let arrive = || Step::new(Action::Barrier, 0, [], peers().map(if writes { Direct } else { Link }));
        steps.extend((number < last).then(arrive));
    }
    Plan::new(plan.chunks, passes.concat())
}
