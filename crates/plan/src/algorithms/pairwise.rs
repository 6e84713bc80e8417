//! Pairwise exchange: each host trades chunks with each other in turn. A chunk first goes to the rank of its own host that is on its
//! receiver's rail, its *relay*, so nothing crosses between rails and a rank has one peer for each host. NCCL calls that PXN.
//!
//! In turn `c`, host `h` trades with host `c - h`. So two chunks that swap their places in an all-to-all have both been read before either is
//! written. A few turns make a batch, which takes a round for each rank of a host. In round `t` the ranks at places `p` and `q` trade in the
//! batch's turn `t - p - q`, so that no link has two messages in a round.
//!
//! If the hosts differ in size, or some rank has no NIC, each rank counts as a host.
//!
//! It serves a sparse job wherever a dense one has one-shot, apart from scans and the collectives of one buffer.

use super::{Definition, Peers};
use crate::Operand::{self, Input, Link, Output, PartialOutput};
use crate::growth::Growth;
use crate::{Action, Collective, Placement, Plan, Step};

pub(super) const DEFINITION: Definition = Definition {
    name: "Pairwise",
    peers: Peers::WholeRail,
    runs_as: None,
    growth: |_, hosts| Some(Growth { needs_small_samples: false, ..Growth::linear(hosts, hosts - 1) }),
    plan,
};

/// The most turns of a batch, and the most messages that a rank sends to other hosts in a pass.
const MAX_TURNS: usize = 32;
const PASS_MESSAGES: usize = 64;

struct View<'a> {
    collective: Collective,
    /// They all have one size.
    hosts: Vec<&'a [usize]>,
    host: usize,
    place: usize,
}

/// A rank's steps in a round.
#[derive(Default)]
struct Round {
    to_relays: Vec<Step>,
    relayed: Vec<Step>,
    /// The senders of chunks for this rank, each with where its chunk is.
    from_near: Vec<(usize, Operand)>,
    from_far: Vec<(usize, Operand)>,
}

fn plan(collective: Collective, placement: &Placement, rank: usize) -> Option<Plan> {
    let (ranks, rails) = (placement.ranks(), placement.rails());
    let relays =
        placement.hosts.len() > 1 && rails > 1 && placement.hosts.iter().all(|it| it.ranks.len() == rails);
    let is_needed = placement.is_sparse || (relays && collective == Collective::AllToAll);
    if !is_needed || collective.parts(ranks) == 1 {
        return None;
    }
    let size = if relays { rails } else { 1 };
    let hosts = Vec::from_iter(placement.hosts.iter().flat_map(|it| it.ranks.chunks(size)));
    let (host, place) = (0..).find_map(|at| Some((at, hosts[at].iter().position(|&it| it == rank)?)))?;
    let (turns, view) = (hosts.len(), View { collective, hosts, host, place });
    let batch = turns.min(if relays { size.min(MAX_TURNS) } else { MAX_TURNS });
    let batches = (0..turns).step_by(batch).map(|first| first..turns.min(first + batch));
    let rounds =
        Vec::from_iter(batches.flat_map(|batch| (0..size).map(move |number| (batch.clone(), number))));

    let pass = |rounds: &[(std::ops::Range<usize>, usize)]| {
        let (mut stages, mut late) = (Vec::new(), Vec::new());
        for (batch, number) in rounds {
            let Round { to_relays, relayed, from_near, from_far } = view.round(batch.clone(), *number);
            // What crosses the network is taken a round late, so that two rounds are under way.
            stages.extend([
                to_relays,
                relayed,
                view.take(from_near),
                std::mem::replace(&mut late, view.take(from_far)),
            ]);
        }
        stages.push(late);
        stages
    };
    let mut passes = Vec::from_iter(rounds.chunks(PASS_MESSAGES / batch).map(pass));
    if view.has_chunk(rank, rank) {
        let action = if collective.reduces() { Action::Reduce } else { Action::Copy };
        passes[0].insert(0, vec![Step::new(action, 0, [view.input(rank)], [view.output(rank)])]);
    }
    let finish =
        collective.reduces().then(|| vec![Step::new(Action::Finish, 0, [PartialOutput(0)], [Output(0)])]);
    passes.last_mut()?.extend(finish);
    Some(Plan::in_passes(ranks, passes))
}

impl View<'_> {
    fn has_chunk(&self, from: usize, to: usize) -> bool {
        match self.collective {
            Collective::Gather(root) => to == root,
            Collective::Scatter(root) => from == root,
            _ => true,
        }
    }

    fn input(&self, to: usize) -> Operand {
        Input(if matches!(self.collective, Collective::AllGather | Collective::Gather(_)) { 0 } else { to })
    }

    fn output(&self, from: usize) -> Operand {
        Output(if matches!(self.collective, Collective::ReduceScatter | Collective::Scatter(_)) {
            0
        } else {
            from
        })
    }

    fn round(&self, batch: std::ops::Range<usize>, number: usize) -> Round {
        let (near, count, mut round) = (self.hosts[self.host], self.hosts.len(), Round::default());
        let (rank, size) = (near[self.place], near.len());
        for (turn, partner) in batch.map(|turn| (turn + count - self.host) % count).enumerate() {
            let place = (number + 2 * size - self.place - turn % size) % size;
            // This rank trades with `other`, and `mate` with `across`.
            let (other, mate, across) =
                (self.hosts[partner][place], near[place], self.hosts[partner][self.place]);
            if mate != rank && self.has_chunk(rank, other) {
                round.to_relays.push(Step::copy(0, self.input(other), [Link(mate)]));
            }
            if partner == self.host {
                round
                    .from_near
                    .extend((mate != rank && self.has_chunk(mate, rank)).then_some((mate, Link(mate))));
                continue;
            }
            if self.has_chunk(mate, across) {
                round.relayed.push(Step::copy(
                    0,
                    if mate == rank { self.input(across) } else { Link(mate) },
                    [Link(across)],
                ));
            }
            round.from_far.extend(self.has_chunk(other, rank).then_some((other, Link(across))));
        }
        round
    }

    fn take(&self, chunks: Vec<(usize, Operand)>) -> Vec<Step> {
        if !self.collective.reduces() || chunks.is_empty() {
            return chunks.into_iter().map(|(from, link)| Step::copy(0, link, [self.output(from)])).collect();
        }
        let sources = [PartialOutput(0)].into_iter().chain(chunks.into_iter().map(|it| it.1));
        vec![Step::new(Action::Reduce, 0, sources, [Output(0)])]
    }
}
