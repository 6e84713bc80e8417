//! Messages as RDMA writes from a slot of the outbox into the same slot of the peer's inbox.
//!
//! A write's immediate value names its queue, and credits come back as immediate values alone. The socket only
//! carries the two endpoints: the sender's, and then the receiver's once that is ready for data.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read};
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use bytemuck::{bytes_of, bytes_of_mut};
use rustix::net::SendFlags;
use sideway::ibverbs::memory_region::MemoryRegion;

use super::gpu_direct::Loopback;
use super::port::VerbsPort;
use super::queue_pair::{Completion, Endpoint, Pair, Request, Transfer};
use crate::Direction;
use crate::net::mirror::Mirror;
use crate::net::{Connection, Wire};

/// A port with which a rank's slots are registered.
#[derive(Clone)]
pub struct Rail {
    pub port: VerbsPort,
    pub region: Arc<MemoryRegion>,
    /// If the slots are on the GPU.
    pub loopback: Option<Arc<Mutex<Loopback>>>,
}

struct Rdma {
    pair: Pair,
    rail: Rail,
    direction: Direction,
    own: Endpoint,
    peer: Endpoint,
    /// Until the peer's endpoint is whole, the socket and the bytes that have come.
    introduction: Option<(TcpStream, usize)>,
    backlog: VecDeque<Request>,
    depth: usize,
    posted: usize,
    completed: Vec<Completion>,
    /// The sender has left, so credits have nowhere to go.
    has_ended: bool,
}

impl Wire for Rail {
    fn connect(
        &self,
        socket: OwnedFd,
        direction: Direction,
        mirror: &Mirror,
    ) -> io::Result<Box<dyn Connection>> {
        let pair = Pair::new(&self.port, mirror.slots())?;
        let connection = Rdma {
            own: pair.endpoint((self.region.rkey(), mirror.route.inbox)),
            pair,
            rail: self.clone(),
            direction,
            peer: Endpoint::default(),
            introduction: Some((socket.into(), 0)),
            backlog: VecDeque::new(),
            depth: mirror.slots(),
            posted: 0,
            completed: Vec::new(),
            has_ended: false,
        };
        connection.introduce(Direction::Send)?;
        Ok(Box::new(connection))
    }
}

impl Rdma {
    /// A new socket has room for an endpoint.
    fn introduce(&self, turn: Direction) -> io::Result<()> {
        match &self.introduction {
            Some((socket, _)) if turn == self.direction => {
                Ok(_ = rustix::net::send(socket, bytes_of(&self.own), SendFlags::NOSIGNAL)?)
            }
            _ => Ok(()),
        }
    }

    fn meet(&mut self) -> io::Result<()> {
        let Some((socket, known)) = &mut self.introduction else { return Ok(()) };
        match socket.read(&mut bytes_of_mut(&mut self.peer)[*known..]) {
            Ok(0) => return Err(io::Error::other("it left before its queue pair was ready")),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            read => *known += read?,
        }
        if *known == size_of::<Endpoint>() {
            self.pair.connect(&self.peer)?;
            self.introduce(Direction::Receive)?;
            self.introduction = None;
        }
        Ok(())
    }

    fn take_completions(&mut self, mirror: &mut Mirror) -> io::Result<()> {
        let has_data = self.completed.iter().any(|it| matches!(it, Completion::Told { .. }));
        if let Some(loopback) =
            self.rail.loopback.as_ref().filter(|_| has_data && self.direction == Direction::Receive)
        {
            loopback.lock().expect("nothing panics under this lock").flush(mirror.route.inbox)?;
        }
        for completion in self.completed.drain(..) {
            let Completion::Told { number, bytes } = completion else {
                self.posted -= 1;
                continue;
            };
            let (queue, slots) = (number as usize >> 8, number & 0xff);
            match self.direction {
                Direction::Send => mirror.repay(queue, slots)?,
                Direction::Receive => mirror.expect(queue, bytes).map(|_| mirror.deliver(queue))?,
            }
            if !self.has_ended {
                self.pair.post_receive()?;
            }
        }
        Ok(())
    }
}

impl Connection for Rdma {
    fn advance(&mut self, mirror: &mut Mirror, stirred: bool) -> io::Result<bool> {
        if self.introduction.is_some() && stirred {
            self.meet()?;
        }
        if self.introduction.is_some() || self.has_ended {
            return Ok(false);
        }
        match self.pair.poll(&mut self.completed) {
            Err(error) if self.direction == Direction::Send => return Err(error),
            polled => self.has_ended = polled.is_err(),
        }
        let mut moved = !self.completed.is_empty();
        self.take_completions(mirror)?;

        let (local, remote) =
            ((self.rail.region.lkey(), mirror.route.outbox), (self.peer.key, self.peer.inbox));
        match self.direction {
            Direction::Send => mirror.take_messages(|message| {
                let [local, remote] = [local, remote].map(|(key, start)| (key, start + message.offset));
                let transfer = Transfer { local, remote, bytes: message.bytes };
                self.backlog.push_back(Request::WriteAndTell(transfer, (message.queue as u32) << 8));
            }),
            Direction::Receive => mirror.take_credits(|queue, slots| {
                self.backlog.push_back(Request::Tell((queue as u32) << 8 | slots))
            }),
        }
        while self.posted < self.depth
            && !self.has_ended
            && let Some(request) = self.backlog.pop_front()
        {
            // SAFETY: a slot is registered, and the executor leaves it alone until the peer has read it.
            unsafe { self.pair.post(request) }?;
            (self.posted, moved) = (self.posted + 1, true);
        }
        Ok(moved)
    }

    fn finish(&mut self) -> bool {
        self.direction == Direction::Receive
            || (self.introduction.is_none() && self.posted == 0 && self.backlog.is_empty())
    }
}
