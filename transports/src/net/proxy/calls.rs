//! How a proxy gets its connections.

use std::io;
use std::os::fd::OwnedFd;

use allfold_control::net::wire::Cipher;
use allfold_control::net::{DialMode, EndpointEvent, Socket, is_refusal};
use rustix::event::epoll::{self, EventData, EventFlags};

use super::{Peer, Proxy, State, blame};
use crate::net::failover::Way;
use crate::{Direction, Traffic, connector_index};

/// A socket that has passed the handshake, and the way that its sender has chosen.
pub(super) type Call = (Socket, Cipher, Way);

impl Proxy {
    pub(super) fn dial(&mut self, place: usize) -> State {
        let Peer { rank, traffic, ref failover, .. } = self.peers[place];
        let hello = (self.health.rank(), traffic, failover.way);
        self.endpoint.dial(place, &self.contacts[rank], DialMode::Tcp(self.stripe), &hello);
        State::Dialling
    }

    pub(super) fn accept(&mut self, epoll: Option<&OwnedFd>, states: &mut [State]) -> io::Result<bool> {
        match self.endpoint.take() {
            None => return Ok(false),
            Some(EndpointEvent::Dialled { tag, outcome: Err(error) }) if is_refusal(&error) => {
                states[connector_index(tag, Direction::Send)] = State::Refused(error);
            }
            Some(EndpointEvent::Dialled { tag, outcome }) => {
                let (rank, way) = (self.peers[tag].rank, self.peers[tag].failover.way);
                let (socket, reply) = outcome.map_err(|error| blame("cannot connect to", rank, &error))?;
                self.contacts[rank].pin(&socket);
                self.connect(tag, Direction::Send, (socket, reply.into_cipher(), way), epoll, states)?;
            }
            Some(EndpointEvent::Accepted { socket, hello }) => {
                let (rank, traffic, way) = hello.read::<(_, Traffic, _)>()?;
                self.early.push(((rank, traffic.facing()), (socket, hello.into_cipher(), way)));
                self.answer_early_senders(epoll, states)?;
            }
        }
        Ok(true)
    }

    /// No call of this rank opens the links for its peers' one-sided calls. One that holds the lock may be waiting for this proxy.
    pub(super) fn open_services(&self) -> io::Result<()> {
        for &((peer, _), _) in self.early.iter().filter(|((_, traffic), _)| *traffic == Traffic::Service) {
            if let Some(links) = self.links.upgrade()
                && let Ok(mut links) = links.try_lock()
            {
                links.open_service(peer).map_err(|error| {
                    blame("cannot take one-sided calls of", peer, &io::Error::other(error))
                })?;
            }
        }
        Ok(())
    }

    pub(super) fn answer_early_senders(
        &mut self,
        epoll: Option<&OwnedFd>,
        states: &mut [State],
    ) -> io::Result<()> {
        for (link, call) in Vec::from_iter(self.early.extract_if(.., |it| self.places.contains_key(&it.0))) {
            self.connect(self.places[&link], Direction::Receive, call, epoll, states)?;
        }
        Ok(())
    }

    fn connect(
        &mut self,
        place: usize,
        direction: Direction,
        (socket, cipher, way): Call,
        epoll: Option<&OwnedFd>,
        states: &mut [State],
    ) -> io::Result<()> {
        let connector = connector_index(place, direction);
        // Its receipts must be final, and nothing more may be written to its slots.
        self.close(place, &mut states[connector]);
        self.note_work(place);
        let flags = EventFlags::IN | EventFlags::OUT | EventFlags::ET;
        epoll.map(|it| epoll::add(it, &socket, EventData::new_u64(connector as u64), flags)).transpose()?;
        let Peer { wires, ref mirror, .. } = self.peers[place];
        match self.wires[wires].get(way).connect(socket, cipher, direction, mirror) {
            Ok(connection) => states[connector] = State::Open { connection, stirred: true, way },
            Err(error) => self.fail(connector, &mut states[connector], error)?,
        }
        Ok(())
    }
}
