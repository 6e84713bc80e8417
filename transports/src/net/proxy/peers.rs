//! The peers that a proxy serves, and which of them it looks at.

use std::io;
use std::time::Instant;

use super::{Proxy, State, blame, sends};
use crate::net::failover::Failover;
use crate::net::mirror::Mirror;
use crate::net::one_sided::Server;
use crate::net::signals::{NewLinks, Unconnected};
use crate::{Direction, Traffic, connector_index};

/// While a proxy has work, a turn looks at so many of the peers that have had none lately.
const IDLE_PEERS_A_TURN: usize = 16;

/// A rank of another host, and those links to it that share a connection.
pub(super) struct Peer {
    pub rank: usize,
    /// The first kind that the links have.
    pub traffic: Traffic,
    pub mirror: Mirror,
    /// For the far end of its one-sided calls.
    server: Option<Server>,
    /// The number of its wires.
    pub wires: usize,
    /// Whether it is among the busy, and if so whether it has had work since the last check.
    has_had_work: Option<bool>,
    /// When a connection to it was last given up because it had stalled.
    pub stalled: Option<Instant>,
    pub failover: Failover,
    /// Why the data to it has left the own wire, and whether the log has been told.
    pub detour: Option<(String, bool)>,
    pub failures_to_receive: usize,
}

impl Proxy {
    pub(super) fn take_new_links(&mut self, states: &[State]) {
        let mut setup = self.signals.setup();
        for NewLinks { wires, mirrors, mut server, is_awaited } in setup.new.drain(..) {
            self.pace.always_polls |= server.is_some() && wires.own.replaceable_name().is_some();
            for (rank, traffic, mirror) in mirrors {
                let (has_had_work, stalled, failover, detour, failures_to_receive) = Default::default();
                let wires = self.wires.len();
                self.places.insert((rank, traffic), self.peers.len());
                self.peers.push(Peer {
                    rank,
                    traffic,
                    mirror,
                    server: server.take(),
                    wires,
                    has_had_work,
                    stalled,
                    failover,
                    detour,
                    failures_to_receive,
                });
            }
            self.wires.push(wires);
            self.is_awaited |= is_awaited;
        }
        self.reducer = setup.reducer.take().or(self.reducer.take());
        if self.is_awaited {
            setup.unconnected = Ok(self.count_unconnected(states));
        }
    }

    pub(super) fn count_unconnected(&self, states: &[State]) -> Option<Unconnected> {
        Unconnected::sum((0..2 * self.peers.len()).map(|connector| {
            let peer = &self.peers[connector / 2];
            let links = match states.get(connector) {
                Some(State::Open { connection, .. }) => connection.unconnected(),
                _ => peer.mirror.queues(),
            };
            Unconnected { links, peer: peer.rank }
        }))
    }

    pub(super) fn note_work(&mut self, place: usize) {
        if self.peers[place].has_had_work.replace(true).is_none() {
            self.busy.push(place);
        }
    }

    pub(super) fn forget_idle_peers(&mut self) {
        self.busy.retain(|&place| {
            let has_had_work = &mut self.peers[place].has_had_work;
            *has_had_work = (*has_had_work == Some(true)).then_some(false);
            has_had_work.is_some()
        });
    }

    /// Looks at the busy peers, and at `all` others or the next few.
    pub(super) fn advance(&mut self, states: &mut [State], all: bool) -> io::Result<bool> {
        let mut moved = false;
        if let Some(reducer) = &mut self.reducer {
            moved = reducer.advance()?;
            self.health.count(self.health.rank(), std::mem::take(&mut reducer.mirror.moved));
        }
        for at in 0..self.busy.len() {
            moved |= self.advance_peer(self.busy[at], states)?;
        }
        for _ in 0..self.peers.len().min(if all { usize::MAX } else { IDLE_PEERS_A_TURN }) {
            self.next_idle = self.next_idle.checked_sub(1).unwrap_or(self.peers.len() - 1);
            if self.peers[self.next_idle].has_had_work.is_none() {
                moved |= self.advance_peer(self.next_idle, states)?;
            }
        }
        Ok(moved)
    }

    fn advance_peer(&mut self, place: usize, states: &mut [State]) -> io::Result<bool> {
        let mut moved = false;
        for connector in [Direction::Receive, Direction::Send].map(|it| connector_index(place, it)) {
            let (state, Peer { rank, traffic, mirror, server, .. }) =
                (&mut states[connector], &mut self.peers[place]);
            if let Some(server) = server.as_mut().filter(|_| sends(connector)) {
                moved |= server.advance()?;
            }
            let is_needed = |mirror: &Mirror| self.is_awaited || mirror.has_messages();
            match state {
                State::Open { connection, stirred, .. } => {
                    match connection.advance(
                        mirror,
                        std::mem::take(stirred) || self.endpoint.bell().descriptor().is_none(),
                    ) {
                        Ok(advanced) => moved |= advanced,
                        Err(error) => self.fail(connector, state, error)?,
                    }
                }
                State::Refused(_) if *traffic == Traffic::Access && mirror.lacks_replies() => {
                    self.abort.note_closed_window(*rank)
                }
                // Replies matter to nobody but the rank that has left.
                State::Refused(error) if is_needed(mirror) && server.is_none() => {
                    return Err(blame("cannot connect to", *rank, error));
                }
                State::Unused if sends(connector) && is_needed(mirror) => *state = self.dial(place),
                _ => {}
            }
        }
        let peer = &mut self.peers[place];
        if peer.mirror.moved[0] > 0 {
            peer.failures_to_receive = 0;
        }
        if peer.mirror.moved != [0; 2] {
            self.health.count(peer.rank, std::mem::take(&mut peer.mirror.moved));
        }
        if moved {
            self.note_work(place);
        }
        Ok(moved)
    }
}
