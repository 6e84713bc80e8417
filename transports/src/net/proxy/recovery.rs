//! How a proxy finds connections that have failed, and replaces them.

use std::io::{self, ErrorKind};
use std::time::Instant;

use allfold_control::explain;

use super::{Peer, Proxy, State, blame, sends};
use crate::net::GRACE;
use crate::net::failover::{Next, Way};

/// So many connections from a peer may fail here in a row, with no message between them.
const MAX_FAILURES: usize = 8;

impl Proxy {
    pub(super) fn check(&mut self, states: &mut [State]) -> io::Result<()> {
        self.check_wires(states)?;
        if self.peers.iter().any(|it| it.detour.is_some()) && self.wire(Way::Own).check_port().is_err() {
            self.peers.iter_mut().for_each(|it| it.failover.note_port_down(Instant::now()));
        }
        for (connector, state) in states.iter_mut().enumerate() {
            match state {
                State::Paused => *state = self.dial(connector / 2),
                State::Open { connection, way, .. } => {
                    if let Err(error) = connection.check() {
                        let is_stall = error.kind() == ErrorKind::TimedOut && !self.is_replaceable(*way);
                        if is_stall {
                            self.redial(connector / 2, state, error)
                        } else {
                            self.fail(connector, state, error)
                        }?;
                    } else if sends(connector) && connection.has_worked() {
                        self.note_success(connector / 2, state);
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn is_replaceable(&self, way: Way) -> bool {
        self.wire(way).replaceable_name().is_some()
    }

    /// A port that is down ends its connections at once, long before their requests would fail.
    fn check_wires(&mut self, states: &mut [State]) -> io::Result<()> {
        for way in [Way::Own, Way::Spare] {
            let is_on_it = |state: &State| matches!(state, State::Open { way: own, .. } if *own == way);
            let (wire, is_used) = (self.wire(way), states.iter().any(is_on_it));
            let events = if is_used || way == Way::Own { wire.check() } else { Ok(()) };
            let Err(error) = events.and_then(|()| if is_used { wire.check_port() } else { Ok(()) }) else {
                continue;
            };
            if !self.is_replaceable(way) {
                return Err(error);
            }
            for (connector, state) in states.iter_mut().enumerate().filter(|it| is_on_it(it.1)) {
                self.fail(connector, state, io::Error::new(error.kind(), error.to_string()))?;
            }
        }
        Ok(())
    }

    /// After an outage, TCP may be slow to try again. So a stall is a fault only if a new connection stalls too.
    fn redial(&mut self, place: usize, state: &mut State, stall: io::Error) -> io::Result<()> {
        let (peer, timeout) = (&mut self.peers[place], self.health.host_timeout());
        if peer.stalled.replace(Instant::now()).is_some_and(|before| before.elapsed() < timeout + GRACE) {
            return Err(blame("lost its connection to", peer.rank, &stall));
        }
        log::info!(
            "rank {} connects to rank {} anew, as its data makes no progress",
            self.health.rank(),
            peer.rank
        );
        *state = self.dial(place);
        Ok(())
    }

    /// The log gets one warning for all peers when data leaves the own wire, and a note when the last is back.
    fn note_success(&mut self, place: usize, state: &mut State) {
        let is_told = |peers: &[Peer]| peers.iter().any(|it| matches!(it.detour, Some((_, true))));
        self.peers[place].failover.succeed();
        if self.peers[place].detour.is_none() {
            return;
        }
        let name = self.wire(self.peers[place].failover.way).replaceable_name().unwrap_or("TCP".into());
        let (was_told, rank, peer) = (is_told(&self.peers), self.health.rank(), &mut self.peers[place]);
        let Some((cause, peer_is_told)) = peer.detour.as_mut().filter(|_| peer.failover.way != Way::Own)
        else {
            peer.detour = None;
            if was_told && !is_told(&self.peers) {
                log::info!("rank {rank} has returned to {name}");
            }
            return;
        };
        *peer_is_told = true;
        if !was_told {
            log::warn!("rank {rank} has failed over to {name} for its data to rank {}: {cause}", peer.rank);
        }
        if peer.failover.may_return(Instant::now()) && self.wire(Way::Own).check_port().is_ok() {
            self.peers[place].failover.way = Way::Own;
            self.close(place, state);
            *state = self.dial(place);
        }
    }

    /// What has arrived must not be lost with the connection, since its sender may have left.
    pub(super) fn close(&mut self, place: usize, state: &mut State) {
        if let State::Open { mut connection, way, .. } = std::mem::take(state) {
            if self.is_replaceable(way) {
                _ = connection.advance(&mut self.peers[place].mirror, false);
            }
            if !self.wire(way).can_close() {
                std::mem::forget(connection);
            }
        }
    }

    /// A connection has failed, or could not be made. It is a fault unless another can take its place.
    pub(super) fn fail(&mut self, connector: usize, state: &mut State, error: io::Error) -> io::Result<()> {
        let (place, kind) = (connector / 2, error.kind());
        let is_open = matches!(state, State::Open { .. });
        let fault = blame(
            if is_open { "lost its connection to" } else { "cannot connect to" },
            self.peers[place].rank,
            &error,
        );
        if kind == ErrorKind::Interrupted {
            *state = if sends(connector) { self.dial(place) } else { State::Unused };
            return Ok(());
        } else if kind == ErrorKind::InvalidData || !self.is_replaceable(Way::Own) {
            return Err(fault);
        } else if matches!(state, State::Open { connection, .. } if sends(connector) && connection.has_worked())
        {
            self.peers[place].failover.succeed();
        }
        self.close(place, state);
        let port_is_down = [ErrorKind::NetworkDown, ErrorKind::ConnectionAborted].contains(&kind)
            || self.wire(Way::Own).check_port().is_err();
        let peer = &mut self.peers[place];
        if !sends(connector) {
            log::info!("rank {} {fault}", self.health.rank());
            peer.failures_to_receive += usize::from(!port_is_down);
            return if peer.failures_to_receive > MAX_FAILURES { Err(fault) } else { Ok(()) };
        }
        peer.detour.get_or_insert_with(|| (explain(&error), false));
        *state = match peer.failover.fail(
            Instant::now(),
            port_is_down,
            self.wires[0].tcp.is_some(),
            self.health.host_timeout(),
        ) {
            Next::Dial => self.dial(place),
            Next::Pause => State::Paused,
            Next::GiveUp => return Err(fault),
        };
        Ok(())
    }
}
