//! One-shot: every rank pushes its data straight to the ranks that need it, then takes in what they
//! pushed. It has the fewest hops and reduces in rank order. For all-reduce each rank moves the whole
//! buffer to every peer, which suits small sizes only; the other collectives move nothing twice,
//! apart from the root of a broadcast or a reduce.

use super::{Definition, Peers};
use crate::Operand::{Direct, Input, Link, Output};
use crate::patterns::all_pairs::Group;
use crate::{Collective, Placement, Plan, Step};

pub(super) const DEFINITION: Definition =
    Definition { name: "OneShot", peers: Peers::All, runs_as: None, growth: |_, _| None, plan };

fn plan(collective: Collective, placement: &Placement, rank: usize) -> Option<Plan> {
    let ranks = placement.ranks();
    let group = Group { ranks, rank };
    let keep = |from, to| vec![Step::copy(rank, Input(from), [Output(to)])];
    let push = vec![Step::copy(0, Input(0), group.peers().map(Link))];
    let spread = |chunk| vec![Step::copy(chunk, Input(0), group.peers().map(Direct).chain([Output(chunk)]))];
    let stages = match collective {
        Collective::AllReduce => vec![push, group.finish(0, [Output(0)])],
        Collective::ReduceScatter => vec![group.scatter(), group.finish(rank, [Output(0)])],
        Collective::AllGather => vec![spread(rank), group.gather(Direct)],
        // In place, a direct store could replace a chunk that its receiver has yet to send.
        Collective::AllToAll => vec![[group.scatter(), keep(rank, rank)].concat(), group.gather(Link)],
        Collective::Scan | Collective::ExclusiveScan => {
            let push = vec![Step::copy(0, Input(0), (rank + 1..ranks).map(Link))];
            let contributors = Group { ranks: collective.contributors(ranks, rank), rank };
            vec![push, contributors.finish(0, (contributors.ranks > 0).then_some(Output(0)))]
        }
        Collective::Reduce(root) if root == rank => vec![group.finish(0, [Output(0)])],
        Collective::Broadcast(root) if root == rank => vec![spread(0)],
        Collective::Gather(root) if root == rank => vec![[group.gather(Direct), keep(0, rank)].concat()],
        Collective::Scatter(root) if root == rank => {
            let sends = group.peers().map(|peer| Step::copy(0, Input(peer), [Direct(peer)]));
            vec![sends.chain(keep(rank, 0)).collect()]
        }
        Collective::Reduce(root) => vec![vec![Step::copy(0, Input(0), [Link(root)])]],
        Collective::Gather(root) => vec![vec![Step::copy(rank, Input(0), [Direct(root)])]],
        Collective::Broadcast(root) | Collective::Scatter(root) => {
            vec![vec![Step::copy(0, Direct(root), [Output(0)])]]
        }
    };
    Some(Plan::new(collective.parts(ranks), stages))
}
