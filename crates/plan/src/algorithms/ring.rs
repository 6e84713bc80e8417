//! Ring: a rank only ever receives from the rank before it and sends to the one after it.
//!
//! To reduce-scatter, chunk `c` starts at rank `c + 1` and picks up a contribution at every hop
//! until it ends at rank `c`. To all-gather, it goes round once more. All-reduce is both in a row.
//! Broadcast and reduce cut the ring at the root and use it as a chain.

use super::Place;
use crate::Operand::{Input, Link, Output, Partial};
use crate::{Action, Collective, Operand, Plan, Step};

pub(super) fn plan(collective: Collective, place: Place) -> Option<Plan> {
    let Place { ranks, rank } = place;
    let (previous, next) = (place.behind(1), place.ahead(1));

    // The step of a rank that a chunk reaches after `hops` hops. The last rank writes to `result`.
    let reduce = |hops: usize, chunk: usize, result: &[Operand]| {
        let sources = [if hops == 1 { Link(previous) } else { Partial(previous) }, Input(chunk)];
        match hops {
            0 => Step::copy(chunk, Input(chunk), [Link(next)]),
            _ if hops < ranks - 1 => Step::new(Action::Fold, chunk, sources, [Link(next)]),
            _ => Step::new(Action::Finish, chunk, sources, result.iter().copied()),
        }
    };
    let relay = |hops: usize, chunk: usize| {
        let source = if hops == 0 { Input(0) } else { Link(previous) };
        Step::copy(chunk, source, (hops < ranks - 1).then_some(Link(next)).into_iter().chain([Output(chunk)]))
    };
    let reduce_round = |result: &[Operand]| {
        (0..ranks).map(|hops| reduce(hops, place.behind(hops + 1), result)).collect::<Vec<_>>()
    };
    let relay_round = |first| (first..ranks).map(|hops| relay(hops, place.behind(hops))).collect();

    let (chunks, steps): (usize, Vec<Step>) = match collective {
        Collective::AllReduce => {
            (ranks, [reduce_round(&[Link(next), Output(rank)]), relay_round(1)].concat())
        }
        Collective::ReduceScatter => (ranks, reduce_round(&[Output(0)])),
        Collective::AllGather => (ranks, relay_round(0)),
        Collective::Reduce(root) => (1, vec![reduce(place.behind(root + 1), 0, &[Output(0)])]),
        Collective::Broadcast(root) => (1, vec![relay(place.behind(root), 0)]),
        _ => return None,
    };
    Some(Plan::new(chunks, steps.into_iter().map(|step| vec![step])))
}
