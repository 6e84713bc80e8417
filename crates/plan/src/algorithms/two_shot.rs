//! Two-shot: rank `r` owns chunk `r`. The first shot brings each chunk to its owner, who reduces it in
//! rank order; the second takes the result to the ranks that want it. It moves as few bytes as a
//! ring, in two hops whatever the number of ranks, and rounds once.

use super::{Definition, Peers};
use crate::Operand::{Direct, Input, Output};
use crate::patterns::all_pairs::Group;
use crate::{Collective, Placement, Plan, Step};

pub(super) const DEFINITION: Definition =
    Definition { name: "TwoShot", peers: Peers::All, runs_as: None, growth: |_, _| None, plan };

fn plan(collective: Collective, placement: &Placement, rank: usize) -> Option<Plan> {
    let ranks = placement.ranks();
    let group = Group { ranks, rank };

    let stages = match collective {
        Collective::AllReduce => {
            vec![
                group.scatter(),
                group.finish(rank, group.peers().map(Direct).chain([Output(rank)])),
                group.gather(Direct),
            ]
        }
        Collective::Reduce(root) if root == rank => {
            vec![group.scatter(), group.finish(rank, [Output(rank)]), group.gather(Direct)]
        }
        Collective::Reduce(root) => vec![group.scatter(), group.finish(rank, [Direct(root)])],
        Collective::Broadcast(root) => return Some(broadcast(root, group)),
        _ => return None,
    };
    Some(Plan::new(ranks, stages))
}

/// The root has the most to send as it is, so it owns no chunk.
fn broadcast(root: usize, group: Group) -> Plan {
    let (chunk, others) =
        (|owner| owner - usize::from(owner > root), || group.peers().filter(|&peer| peer != root));
    let stages = if group.rank == root {
        let send = |peer| Step::copy(chunk(peer), Input(chunk(peer)), [Direct(peer), Output(chunk(peer))]);
        vec![others().map(send).collect()]
    } else {
        let (own, receive) =
            (chunk(group.rank), |peer| Step::copy(chunk(peer), Direct(peer), [Output(chunk(peer))]));
        vec![
            vec![Step::copy(own, Direct(root), others().map(Direct).chain([Output(own)]))],
            others().map(receive).collect(),
        ]
    };
    Plan::new(group.ranks - 1, stages)
}
