//! NVLS: the NVSwitch reduces and copies. Rank `r` owns chunk `r`. It loads that chunk's sum from all ranks at once, and stores it to
//! all at once, so an all-reduce puts about half as many bytes on each link as a ring does.
//!
//! The switch reaches only multicast memory, so the data passes through the scratch. [On windows](crate::multicast_zero_copy) it need not.

use super::{Definition, Peers};
use crate::Operand::{Input, MulticastScratch, Output, Scratch};
use crate::{Action, Collective, Placement, Plan, Step};

pub(super) const DEFINITION: Definition =
    Definition { name: "NVLS", peers: Peers::Switch, runs_as: None, plan };

fn plan(collective: Collective, placement: &Placement, rank: usize) -> Option<Plan> {
    let ranks = placement.multicasts.then(|| placement.ranks())?;
    let each_chunk = |from: fn(usize) -> _, to: fn(usize) -> _| {
        Vec::from_iter((0..ranks).map(|it| Step::copy(it, from(it), [to(it)])))
    };
    let (copy_in, copy_out) = (each_chunk(Input, Scratch), each_chunk(Scratch, Output));
    let sum = |to| vec![Step::new(Action::Finish, rank, [MulticastScratch(rank)], [to])];
    let [before, between, after] = match collective {
        Collective::AllReduce => [copy_in, sum(MulticastScratch(rank)), copy_out],
        Collective::ReduceScatter => [copy_in, sum(Output(0)), Vec::new()],
        Collective::AllGather => {
            [Vec::new(), vec![Step::copy(rank, Input(0), [MulticastScratch(rank)])], copy_out]
        }
        Collective::Broadcast(root) if root == rank => {
            [Vec::new(), each_chunk(Input, MulticastScratch), copy_out]
        }
        Collective::Broadcast(_) => [Vec::new(), Vec::new(), copy_out],
        _ => return None,
    };
    Some(Plan::new(ranks, [before, vec![Step::barrier()], between, vec![Step::barrier()], after]))
}
