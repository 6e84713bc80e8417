//! The meeting of a communicator's ranks on one host.
//!
//! Rank 0 listens on a socket named after the unique id, and the others connect to it. It then
//! relays rounds in which every rank offers a value and gets everybody's. A rank that fails or
//! leaves ends the meeting for all, with its reason.

use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::socket::{Socket, readable};
use crate::{Error, Result, UniqueId};

/// After this long, a rank says once whom it is waiting for.
const NOTICE_AFTER: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
struct Hello {
    proof: u128,
    rank: usize,
    ranks: usize,
}

#[derive(Serialize, Deserialize)]
enum Failure {
    Conflict(String),
    Peer { rank: usize, reason: String },
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Conflict(text) => Self::Conflict(text),
            Failure::Peer { rank, reason } => Self::PeerFailed { rank, reason },
        }
    }
}

type Message<T> = std::result::Result<T, Failure>;

/// One rank's part in a meeting. All ranks must make the same calls in the same order.
pub struct Rendezvous<'a> {
    rank: usize,
    /// On rank 0 the other ranks; elsewhere rank 0.
    peers: Vec<(usize, Socket)>,
    aborted: &'a dyn Fn() -> bool,
    notice_at: Option<Instant>,
}

impl<'a> Rendezvous<'a> {
    /// Joins the meeting. Every wait ends with [`Error::Aborted`] once `aborted` returns true.
    pub fn join(id: UniqueId, rank: usize, ranks: usize, aborted: &'a dyn Fn() -> bool) -> Result<Self> {
        id.check()?;
        let mut meeting =
            Self { rank, peers: Vec::new(), aborted, notice_at: Some(Instant::now() + NOTICE_AFTER) };
        if ranks == 1 {
            return Ok(meeting);
        }
        let name = format!("allfold-{:032x}", id.token("socket"));
        let hello = Hello { proof: id.token("proof"), rank, ranks };
        // A second rank 0 finds the name taken. It then connects like any other, and is named as a duplicate.
        match if rank == 0 { Socket::listen(&name)? } else { None } {
            Some(listener) => meeting.admit(&listener, &hello)?,
            None => meeting.connect(&name, &hello)?,
        }
        Ok(meeting)
    }

    fn connect(&mut self, name: &str, hello: &Hello) -> Result<()> {
        let mut pause = Duration::from_micros(100);
        let socket = loop {
            if let Some(socket) = Socket::connect(name)? {
                break socket;
            }
            self.keep_waiting(|| vec![0])?;
            std::thread::sleep(pause);
            pause = (pause * 2).min(Duration::from_millis(5));
        };
        socket.send(hello, None)?;
        self.peers.push((0, socket));
        self.receive::<()>(&[0]).map(drop)
    }

    fn admit(&mut self, listener: &Socket, own: &Hello) -> Result<()> {
        let mut unknown = Vec::new();
        while self.peers.len() + 1 < own.ranks {
            let absent: Vec<_> =
                (1..own.ranks).filter(|&rank| self.peers.iter().all(|peer| peer.0 != rank)).collect();
            self.keep_waiting(|| absent.clone())?;
            let known = self.peers.iter().map(|(_, socket)| socket);
            match readable([listener].into_iter().chain(&unknown).chain(known))? {
                None => {}
                Some(0) => unknown.extend(listener.accept()?),
                // A rank that has said hello is silent until all are here, so this one has left.
                Some(at) if at > unknown.len() => {
                    return Err(self.fail(left(self.peers[at - unknown.len() - 1].0)));
                }
                Some(at) => {
                    let socket = unknown.swap_remove(at - 1);
                    let Some((Hello { proof, rank, ranks }, _)) = socket.receive() else { continue };
                    if proof != own.proof {
                        continue;
                    }
                    self.peers.push((rank, socket));
                    if ranks != own.ranks {
                        let text =
                            format!("rank {rank} expects {ranks} ranks, but rank 0 expects {}", own.ranks);
                        return Err(self.fail(Failure::Conflict(text)));
                    }
                    if !absent.contains(&rank) {
                        return Err(
                            self.fail(Failure::Conflict(format!("two callers claim to be rank {rank}")))
                        );
                    }
                }
            }
        }
        self.peers.sort_by_key(|&(rank, _)| rank);
        self.send(&(), None);
        Ok(())
    }

    /// Offers a value, and returns every rank's in rank order.
    pub fn all_gather<T: Serialize + DeserializeOwned>(&mut self, value: T) -> Result<Vec<T>> {
        if self.rank != 0 {
            self.send(&value, None);
            return Ok(self.receive(&[0])?.1);
        }
        let mut values = vec![(0, value)];
        let mut awaited: Vec<_> = (0..self.peers.len()).collect();
        while !awaited.is_empty() {
            let (at, value, _) = self.receive(&awaited)?;
            values.push((self.peers[awaited.swap_remove(at)].0, value));
        }
        values.sort_by_key(|&(rank, _)| rank);
        let values = values.into_iter().map(|(_, value)| value).collect();
        self.send(&values, None);
        Ok(values)
    }

    /// Gives every rank the descriptor that rank 0 makes.
    pub fn share(&mut self, make: impl FnOnce() -> std::io::Result<OwnedFd>) -> Result<OwnedFd> {
        if self.rank != 0 {
            let lost =
                || std::io::Error::other("a descriptor did not arrive: raise the limit with ulimit -n");
            return Ok(self.receive::<()>(&[0])?.2.ok_or_else(lost)?);
        }
        let descriptor = make()?;
        self.send(&(), Some(&descriptor));
        Ok(descriptor)
    }

    /// Waits are then never mentioned. It suits a meeting that goes on after init.
    pub fn without_notice(self) -> Self {
        Self { notice_at: None, ..self }
    }

    /// Leaves, and tells the others why.
    pub fn give_up(mut self, reason: String) {
        self.fail(Failure::Peer { rank: self.rank, reason });
    }

    /// A send fails when its peer has left. The next receive finds that out, and learns the reason.
    fn send<T: Serialize>(&self, value: &T, descriptor: Option<&OwnedFd>) {
        let message = Message::Ok(value);
        for (_, socket) in &self.peers {
            _ = socket.send(&message, descriptor.map(AsFd::as_fd));
        }
    }

    fn fail(&mut self, failure: Failure) -> Error {
        for (_, socket) in self.peers.drain(..) {
            _ = socket.send(&Err::<(), _>(&failure), None);
        }
        failure.into()
    }

    /// Takes a message from one of the peers at the places `awaited`, and says from which.
    fn receive<T: DeserializeOwned>(&mut self, awaited: &[usize]) -> Result<(usize, T, Option<OwnedFd>)> {
        let ranks: Vec<_> = awaited.iter().map(|&at| self.peers[at].0).collect();
        loop {
            self.keep_waiting(|| ranks.clone())?;
            let Some(at) = readable(awaited.iter().map(|&at| &self.peers[at].1))? else { continue };
            return match self.peers[awaited[at]].1.receive::<Message<T>>() {
                Some((Ok(value), descriptor)) => Ok((at, value, descriptor)),
                Some((Err(failure), _)) => Err(self.fail(failure)),
                None => Err(self.fail(left(ranks[at]))),
            };
        }
    }

    fn keep_waiting(&mut self, awaited: impl FnOnce() -> Vec<usize>) -> Result<()> {
        if self.notice_at.take_if(|at| *at < Instant::now()).is_some() {
            let (rank, seconds) = (self.rank, NOTICE_AFTER.as_secs());
            log::warn!(
                "rank {rank}: init has waited {seconds} s, and is still waiting for ranks {:?}",
                awaited()
            );
        }
        if (self.aborted)() { Err(Error::Aborted) } else { Ok(()) }
    }
}

fn left(rank: usize) -> Failure {
    Failure::Peer { rank, reason: "it aborted or exited".into() }
}
