//! Double binary tree, for all-reduce. Half of the buffer is folded up one binary tree and sent back
//! down; the other half uses a second tree. The first tree's leaves are its odd ranks, and the second
//! is the first shifted by one rank, so that most ranks forward in one tree only. It takes about
//! `2 log n` hops where a ring takes `2 n`.

use super::Place;
use crate::Operand::{Input, Link, Output, Partial};
use crate::{Action, Collective, Plan, Step};

pub(super) fn plan(collective: Collective, place: Place) -> Option<Plan> {
    if collective != Collective::AllReduce {
        return None;
    }
    let [(up_first, down_first), (up_second, down_second)] = [0, 1].map(|tree| steps(tree, place));
    // Every rank takes the four phases in one order, so each link is read in the order it is written.
    Some(Plan::new(2, [up_first, up_second, down_first, down_second].map(|step| vec![step])))
}

/// This rank's steps up and down one tree, which carries the chunk of the same number.
fn steps(tree: usize, place: Place) -> (Step, Step) {
    let ranks = place.ranks;
    let node = place.behind(tree);
    let rank_of = |node: usize| (node + tree) % ranks;

    let from_children = children(node, ranks).map(|child| match children(child, ranks).next() {
        Some(_) => Partial(rank_of(child)),
        None => Link(rank_of(child)),
    });
    let sources: Vec<_> = from_children.chain([Input(tree)]).collect();
    let to_children = children(node, ranks).map(|child| Link(rank_of(child)));

    match parent(node, ranks).map(|parent| Link(rank_of(parent))) {
        None => (
            Step::new(Action::Finish, tree, sources, [Output(tree)]),
            Step::copy(tree, Output(tree), to_children),
        ),
        Some(parent) => {
            let action = if sources.len() == 1 { Action::Copy } else { Action::Fold };
            (
                Step::new(action, tree, sources, [parent]),
                Step::copy(tree, parent, to_children.chain([Output(tree)])),
            )
        }
    }
}

/// Nodes are numbered in order, so a node's height is its count of trailing zeros. Node 0 is the root.
fn parent(node: usize, nodes: usize) -> Option<usize> {
    (node != 0).then(|| {
        let bit = 1 << node.trailing_zeros();
        let above = (node - bit) | (bit << 1);
        if above < nodes { above } else { node - bit }
    })
}

fn children(node: usize, nodes: usize) -> impl Iterator<Item = usize> {
    (1..nodes).filter(move |&other| parent(other, nodes) == Some(node))
}
