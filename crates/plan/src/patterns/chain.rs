//! Scans in which a rank talks only to the ranks before and after it.

use crate::Operand::{Input, Link, Output, Partial, PartialOutput};
use crate::{Action, Collective, Plan, Step};

/// An exclusive scan is an inclusive one of the inputs, once each has moved to the next rank.
pub(crate) fn scan(collective: Collective, ranks: usize, rank: usize) -> Plan {
    let (next, is_exclusive) =
        ((rank + 1 < ranks).then_some(Link(rank + 1)), collective == Collective::ExclusiveScan);
    let onwards = || next.into_iter().chain([Output(0)]);
    let mut steps = Vec::from_iter(is_exclusive.then(|| Step::copy(0, Input(0), next)));
    match collective.contributors(ranks, rank) {
        0 => {}
        1 => steps.push(Step::copy(0, if is_exclusive { Link(0) } else { Input(0) }, onwards())),
        count => {
            steps.extend(is_exclusive.then(|| Step::new(Action::Reduce, 0, [Link(rank - 1)], [Output(0)])));
            let before = if count == 2 { Link(rank - 1) } else { Partial(rank - 1) };
            let own = if is_exclusive { PartialOutput(0) } else { Input(0) };
            steps.push(Step::new(Action::Reduce, 0, [before, own], onwards()));
            steps.push(Step::new(Action::Finish, 0, [PartialOutput(0)], [Output(0)]));
        }
    }
    Plan::new(1, steps.into_iter().map(|step| vec![step]))
}
