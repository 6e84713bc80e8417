//! Two-shot: rank `r` owns chunk `r`. The first shot brings each chunk to its owner, who folds it in
//! rank order; the second takes the result to the ranks that want it. It moves as few bytes as a
//! ring, in two hops whatever the number of ranks, and rounds once.

use super::{Exchange, Place};
use crate::Operand::{Input, Link, Output};
use crate::{Collective, Plan, Step};

pub(super) fn plan(collective: Collective, place: Place) -> Option<Plan> {
    let Place { ranks, rank } = place;
    let all_but =
        |skipped| place.peers().filter(move |&peer| peer != skipped).map(Link).chain([Output(rank)]);

    let stages = match collective {
        Collective::AllReduce => {
            return Some(Exchange { deals: true, folds: true, collects: true }.plan(place));
        }
        Collective::Reduce(root) if root == rank => {
            vec![place.deal(), place.finish(rank, [Output(rank)]), place.collect()]
        }
        Collective::Reduce(root) => vec![place.deal(), place.finish(rank, [Link(root)])],
        Collective::Broadcast(root) if root == rank => {
            let deal = place.peers().map(|peer| Step::copy(peer, Input(peer), [Link(peer), Output(peer)]));
            vec![deal.collect(), vec![Step::copy(rank, Input(rank), all_but(root))]]
        }
        Collective::Broadcast(root) => {
            vec![vec![Step::copy(rank, Link(root), all_but(root))], place.collect()]
        }
        _ => return None,
    };
    Some(Plan::new(ranks, stages))
}
