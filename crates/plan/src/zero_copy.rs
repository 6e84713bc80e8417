//! Zero-copy plans, for buffers that all ranks have mapped. They use no link.
//!
//! The first barrier waits until every rank has begun the call, so that its input is ready. The last keeps a
//! rank from ending the call while a peer still uses its buffers.

use crate::Operand::{Input, MulticastInput, MulticastOutput, Output, PeerInput, PeerOutput};
use crate::{Action, Collective, Plan, Step};

/// What a rank may do to its peers' buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Write,
    /// An all-reduce or a broadcast then has a second pass, in which each rank fetches the others' results.
    Read,
}

/// The plan of a rank, or `None` on every rank if there is none. An all-to-all must be out of place.
pub fn zero_copy(collective: Collective, access: Access, ranks: usize, rank: usize) -> Option<Plan> {
    let input = |peer, chunk| if peer == rank { Input(chunk) } else { PeerInput { peer, chunk } };
    let output = |peer, chunk| if peer == rank { Output(chunk) } else { PeerOutput { peer, chunk } };
    let reduce = |to: Vec<_>| vec![Step::new(Action::Finish, rank, (0..ranks).map(|it| input(it, rank)), to)];
    let gather = |chunk| (0..ranks).map(|it| Step::copy(it, input(it, chunk), [Output(it)])).collect();
    let passes: Vec<Vec<Step>> = match (collective, access) {
        _ if ranks == 1 => return None,
        (Collective::AllReduce, Access::Write) => {
            vec![reduce((0..ranks).map(|it| output(it, rank)).collect())]
        }
        (Collective::AllReduce, Access::Read) => {
            let peers = (0..ranks).filter(|&it| it != rank);
            let fetch = peers.map(|it| Step::copy(it, output(it, it), [Output(it)]));
            vec![reduce(vec![Output(rank)]), fetch.collect()]
        }
        (Collective::ReduceScatter, _) => vec![reduce(vec![Output(0)])],
        (Collective::AllGather, _) => vec![gather(0)],
        (Collective::AllToAll, _) => vec![gather(rank)],
        (Collective::Gather(root), Access::Read) => vec![if rank == root { gather(0) } else { Vec::new() }],
        (Collective::Scatter(root), Access::Read) => {
            vec![vec![Step::copy(rank, input(root, rank), [Output(0)])]]
        }
        (Collective::Broadcast(root), Access::Read) => {
            let (own, others): (Vec<_>, Vec<_>) = (0..ranks).partition(|&it| it == rank || rank == root);
            let from_root = |it| Step::copy(it, input(root, it), [Output(it)]);
            let fetch =
                |it| if it == root { from_root(it) } else { Step::copy(it, output(it, it), [Output(it)]) };
            vec![own.into_iter().map(from_root).collect(), others.into_iter().map(fetch).collect()]
        }
        _ => return None,
    };
    let barrier = || vec![Step::barrier()];
    Some(Plan::new(ranks, passes.into_iter().flat_map(|pass| [barrier(), pass]).chain([barrier()])))
}

/// Likewise for NVLS, on buffers that are multicast memory.
pub fn multicast_zero_copy(collective: Collective, ranks: usize, rank: usize) -> Option<Plan> {
    let sum = |to| vec![Step::new(Action::Finish, rank, [MulticastInput(rank)], [to])];
    let pass = match collective {
        Collective::AllReduce => sum(MulticastOutput(rank)),
        Collective::ReduceScatter => sum(Output(0)),
        Collective::AllGather => vec![Step::copy(rank, Input(0), [MulticastOutput(rank)])],
        Collective::Broadcast(root) => (0..ranks)
            .filter(|_| root == rank)
            .map(|it| Step::copy(it, Input(it), [MulticastOutput(it)]))
            .collect(),
        _ => return None,
    };
    Some(Plan::new(ranks, [vec![Step::barrier()], pass, vec![Step::barrier()]]))
}
