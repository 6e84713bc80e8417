//! One-shot: every rank pushes its data straight to the ranks that need it, then takes in what they
//! pushed. It has the fewest hops and folds in rank order. For all-reduce each rank moves the whole
//! buffer to every peer, which suits small sizes only; the other collectives move nothing twice,
//! apart from the root of a broadcast or a reduce.

use super::Place;
use crate::Operand::{Input, Link, Output};
use crate::{Action, Collective, Plan, Step};

pub(super) fn plan(collective: Collective, place: Place) -> Plan {
    let Place { ranks, rank } = place;
    let links = || place.peers().map(Link);
    let deal = || place.peers().map(|peer| Step::copy(peer, Input(peer), [Link(peer)])).collect::<Vec<_>>();
    let collect = || place.peers().map(|peer| Step::copy(peer, Link(peer), [Output(peer)])).collect();
    let finish = |chunk| {
        let action = if ranks == 1 { Action::Copy } else { Action::Finish };
        vec![Step::new(action, chunk, place.everyone(Input(chunk)), [Output(0)])]
    };
    let keep = |from, to| vec![Step::copy(rank, Input(from), [Output(to)])];
    let share = |chunk| vec![Step::copy(chunk, Input(0), links().chain([Output(chunk)]))];

    let stages = match collective {
        Collective::AllReduce => vec![vec![Step::copy(0, Input(0), links())], finish(0)],
        Collective::AllGather => vec![share(rank), collect()],
        Collective::ReduceScatter => vec![deal(), finish(rank)],
        Collective::AllToAll => vec![[deal(), keep(rank, rank)].concat(), collect()],
        Collective::Reduce(root) if root == rank => vec![finish(0)],
        Collective::Broadcast(root) if root == rank => vec![share(0)],
        Collective::Gather(root) if root == rank => vec![[collect(), keep(0, rank)].concat()],
        Collective::Scatter(root) if root == rank => vec![[deal(), keep(rank, 0)].concat()],
        Collective::Reduce(root) => vec![vec![Step::copy(0, Input(0), [Link(root)])]],
        Collective::Broadcast(root) => vec![vec![Step::copy(0, Link(root), [Output(0)])]],
        Collective::Gather(root) => vec![vec![Step::copy(rank, Input(0), [Link(root)])]],
        Collective::Scatter(root) => vec![vec![Step::copy(rank, Link(root), [Output(0)])]],
    };
    Plan::new(collective.parts(ranks), stages)
}
