//! NVLS: the NVSwitch reduces and copies. Rank `r` owns chunk `r`. It loads that chunk's sum from all ranks at once, and stores it to
//! all at once, so an all-reduce puts about half as many bytes on each link as a ring does.
//!
//! A switch reaches one host. Between hosts each rail runs another algorithm on its own chunks, with the host's sums as its input.
//!
//! The switch reaches only multicast memory, so the data passes through the scratch. [On windows](crate::multicast_zero_copy) it need not.
//! The scratch has a slice for every rank, so a sparse job has no NVLS.

use super::{Algorithm, Definition, Peers};
use crate::Operand::{Direct, Input, Link, MulticastScratch, Output, Partial, Scratch};
use crate::cost::UNCONGESTED_PEERS;
use crate::{Action, Collective, Host, Placement, Plan, Step};

pub(super) const DEFINITION: Definition =
    Definition { name: "NVLS", peers: Peers::Switch, runs_as: None, growth: |_, _| None, plan };

fn plan(collective: Collective, placement: &Placement, rank: usize) -> Option<Plan> {
    let ranks = placement.multicasts.then(|| placement.ranks())?;
    let each_chunk = |from: fn(usize) -> _, to: fn(usize) -> _| {
        Vec::from_iter((0..ranks).map(|it| Step::copy(it, from(it), [to(it)])))
    };
    let sum = |to| vec![Step::new(Action::Finish, rank, [MulticastScratch(rank)], [to])];
    let between = match collective {
        _ if placement.hosts.len() > 1 => on_rail(collective, placement, rank)?,
        Collective::AllReduce => vec![sum(MulticastScratch(rank))],
        Collective::ReduceScatter => vec![sum(Output(0))],
        Collective::AllGather => vec![vec![Step::copy(rank, Input(0), [MulticastScratch(rank)])]],
        Collective::Broadcast(root) if root == rank => vec![each_chunk(Input, MulticastScratch)],
        Collective::Broadcast(_) => Vec::new(),
        _ => return None,
    };
    let copy_in = collective.reduces().then(|| each_chunk(Input, Scratch));
    let copy_out = (collective != Collective::ReduceScatter).then(|| each_chunk(Scratch, Output));
    let barrier = || [vec![Step::barrier()]];
    Some(Plan::new(
        ranks,
        copy_in.into_iter().chain(barrier()).chain(between).chain(barrier()).chain(copy_out),
    ))
}

/// The stages of a rank among those of its rail. Every rank of every host must have a rail of its own.
fn on_rail(collective: Collective, placement: &Placement, rank: usize) -> Option<Vec<Vec<Step>>> {
    let (hosts, host) = (&placement.hosts, placement.host_of(rank));
    if collective.root().is_some() || hosts.iter().any(|it| it.ranks.len() != placement.rails()) {
        return None;
    }
    let place = hosts[host].ranks.iter().position(|&it| it == rank)?;
    let rail = Placement::new((0..hosts.len()).map(|it| Host::plain(vec![it])).collect());
    let inner = if hosts.len() - 1 <= UNCONGESTED_PEERS { Algorithm::RailShot } else { Algorithm::RailRing };

    // The rail's plan numbers ranks and chunks by their hosts.
    let of = |host: usize| hosts[host].ranks[place];
    let source = |operand| match operand {
        Input(chunk) if collective.reduces() => MulticastScratch(of(chunk)),
        Link(peer) | Partial(peer) => Partial(of(peer)),
        Direct(peer) => Link(of(peer)),
        own => own,
    };
    let destination = |operand| match operand {
        Output(chunk) if collective != Collective::ReduceScatter => MulticastScratch(of(chunk)),
        Link(peer) | Direct(peer) => Link(of(peer)),
        own => own,
    };
    let step = |Step { action, chunk, sources, destinations, .. }| {
        let sources = Vec::from_iter(sources.into_iter().map(source));
        let action =
            if action == Action::Copy && sources[0].is_multicast() { Action::Reduce } else { action };
        Step::new(action, of(chunk), sources, destinations.into_iter().map(destination))
    };
    let plan = inner.plan(collective, &rail, host)?;
    Some(plan.stages().map(|stage| stage.steps.into_iter().map(step).collect()).collect())
}
