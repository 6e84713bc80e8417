//! Messages as RDMA writes from a slot of the outbox into the same slot of the peer's inbox.
//!
//! A write's immediate value names its queue, and credits come back as immediate values alone. The queues are dealt out to
//! the queue pairs, so each keeps its order. The socket carries the endpoints: the sender's, and then the receiver's with its
//! receipts, once that is ready for data. After that only its end counts, which tells that the peer has left or failed over.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use allfold_control::net::Socket;
use allfold_control::net::wire::{Cipher, FramedSocket};
use sideway::ibverbs::memory_region::MemoryRegion;

use super::gpu_direct::Loopback;
use super::port::VerbsPort;
use super::queue_pair::{Completion, Endpoint, Pair, Request, Transfer};
use crate::Direction;
use crate::net::mirror::Mirror;
use crate::net::stall::Stall;
use crate::net::{Connection, GRACE, Wire};

/// A port with which a rank's slots are registered.
#[derive(Clone)]
pub struct Rail {
    pub port: VerbsPort,
    pub region: Arc<MemoryRegion>,
    /// If the slots are on the GPU.
    pub loopback: Option<Arc<Mutex<Loopback>>>,
    pub queue_pairs: usize,
    pub max_wait: Duration,
}

/// An end's queue pairs, and its receipts.
type Introduction = (Vec<Endpoint>, Vec<[u32; 2]>);

/// A queue pair, and its requests.
struct Path {
    pair: Pair,
    backlog: VecDeque<Request>,
    depth: usize,
    posted: usize,
    completed: u64,
    stall: Stall,
}

struct Rdma {
    // Declared first, so that the peer hears of the end before its requests fail.
    socket: FramedSocket,
    /// How the socket has ended.
    end: Option<ErrorKind>,
    paths: Vec<Path>,
    rail: Rail,
    direction: Direction,
    /// The key and the address of the peer's inbox, once its endpoints have come.
    remote: Option<(u32, u64)>,
    completions: Vec<Completion>,
    /// At the receiver, what is a fault unless the sender turns out to have left.
    failure: Option<(io::Error, Instant)>,
}

impl Wire for Rail {
    fn connect(
        &self,
        socket: Socket,
        cipher: Cipher,
        direction: Direction,
        mirror: &Mirror,
    ) -> io::Result<Box<dyn Connection>> {
        let (count, port) = (self.queue_pairs.min(mirror.queues()), self.port.as_it_is_now()?);
        let path = |first| {
            let slots: usize = (first..mirror.queues()).step_by(count).map(|queue| mirror.depth(queue)).sum();
            let depth = slots * if port.splits_above().is_some() { 2 } else { 1 };
            let (backlog, posted, completed, stall) = Default::default();
            Ok(Path { pair: Pair::new(&port, depth)?, backlog, depth, posted, completed, stall })
        };
        let mut connection = Rdma {
            socket: FramedSocket::new(socket, cipher),
            end: None,
            paths: (0..count).map(path).collect::<io::Result<_>>()?,
            rail: self.clone(),
            direction,
            remote: None,
            completions: Vec::new(),
            failure: None,
        };
        if direction == Direction::Send {
            connection.introduce(mirror);
        }
        Ok(Box::new(connection))
    }

    fn replaceable_name(&self) -> Option<String> {
        Some(format!("{}:{}", self.port.device, self.port.number))
    }

    fn check_port(&self) -> io::Result<()> {
        self.port.check_state().map(drop)
    }

    fn check(&self) -> io::Result<()> {
        self.port.events.check()
    }

    /// A dead device refuses to destroy its queues, and the wrappers panic at that.
    fn can_close(&self) -> bool {
        !self.port.events.is_dead()
    }
}

impl Rdma {
    fn introduce(&mut self, mirror: &Mirror) {
        let inbox = (self.rail.region.rkey(), mirror.route.inbox);
        let endpoints = self.paths.iter().map(|path| path.pair.endpoint(inbox)).collect();
        let introduction: Introduction = (endpoints, mirror.receipts().collect());
        self.socket.push(&introduction);
    }

    fn read_socket(&mut self, mirror: &mut Mirror) -> io::Result<()> {
        while self.end.is_none() {
            match (self.socket.receive::<Introduction>(), self.remote) {
                (Ok(None), _) => break,
                (Ok(Some((peers, receipts))), None)
                    if (peers.len(), receipts.len()) == (self.paths.len(), mirror.queues()) =>
                {
                    self.meet(&peers, &receipts, mirror)?
                }
                (Ok(Some(_)), _) => {
                    return Err(io::Error::new(ErrorKind::InvalidData, "its endpoints fit no queue pairs"));
                }
                (Err(_), remote) if remote.is_none() || self.direction == Direction::Send => {
                    return Err(io::Error::new(
                        ErrorKind::ConnectionAborted,
                        "the peer has closed the connection, perhaps since its port is down",
                    ));
                }
                (Err(error), _) => self.end = Some(error.kind()),
            }
        }
        self.socket.flush();
        Ok(())
    }

    fn meet(&mut self, peers: &[Endpoint], receipts: &[[u32; 2]], mirror: &mut Mirror) -> io::Result<()> {
        let settings = &self.rail.port.settings;
        let class = match self.direction {
            Direction::Send => settings.traffic_class,
            Direction::Receive => settings.credit_traffic_class,
        };
        self.paths.iter_mut().zip(peers).try_for_each(|(path, peer)| path.pair.connect(peer, class))?;
        self.remote = peers.first().map(|peer| (peer.key, peer.inbox));
        if self.direction == Direction::Receive {
            self.introduce(mirror);
            return Ok(());
        }
        // A write of nothing shows whether the way works.
        let nothing = Transfer { local: (0, 0), remote: self.remote.unwrap_or_default(), bytes: 0 };
        self.paths.iter_mut().take(1).for_each(|path| path.backlog.push_back(Request::Write(nothing)));
        receipts.iter().enumerate().try_for_each(|(queue, &receipt)| mirror.resume(queue, receipt))
    }

    /// A sender leaves once all its data is here. Credits then have nowhere to go, and their failure is no fault.
    fn has_sender_left(&self) -> bool {
        self.direction == Direction::Receive && self.end == Some(ErrorKind::UnexpectedEof)
    }

    fn can_post(&self) -> bool {
        self.failure.is_none() && !self.has_sender_left()
    }

    /// Says whether there were any.
    fn take_completions(&mut self, index: usize, mirror: &mut Mirror) -> io::Result<bool> {
        match self.paths[index].pair.poll(&mut self.completions) {
            Err(error) if self.direction == Direction::Send => return Err(error),
            Err(error) => _ = self.failure.get_or_insert((error, Instant::now())),
            Ok(()) => {}
        }
        let has_data = self.completions.iter().any(|it| matches!(it, Completion::Told { .. }));
        if let Some(loopback) =
            self.rail.loopback.as_ref().filter(|_| has_data && self.direction == Direction::Receive)
        {
            loopback.lock().expect("nothing panics under this lock").flush(mirror.route.inbox)?;
        }
        let (can_post, moved, path) = (self.can_post(), !self.completions.is_empty(), &mut self.paths[index]);
        let mut received = 0;
        for completion in self.completions.drain(..) {
            match completion {
                Completion::Sent(count) => {
                    (path.posted, path.completed) = (path.posted - count, path.completed + 1)
                }
                Completion::Told { number, bytes } => {
                    let (queue, slots) = (number as usize >> 8, number & 0xff);
                    match self.direction {
                        Direction::Send => mirror.repay(queue, slots)?,
                        Direction::Receive => mirror.expect(queue, bytes).map(|_| mirror.deliver(queue))?,
                    }
                    received += 1;
                }
            }
        }
        if can_post && received > 0 {
            path.pair.post_receives(received)?;
        }
        Ok(moved)
    }

    /// Says whether there was anything to post.
    fn post(&mut self, remote: (u32, u64), mirror: &mut Mirror) -> io::Result<bool> {
        let (local, count, mut moved) =
            ((self.rail.region.lkey(), mirror.route.outbox), self.paths.len(), false);
        let splits_above = self.rail.port.splits_above();
        let mut push = |queue: usize, request| self.paths[queue % count].backlog.push_back(request);
        match self.direction {
            Direction::Send => mirror.take_messages(|message| {
                let [local, remote] = [local, remote].map(|(key, start)| (key, start + message.offset));
                let transfer = Transfer { local, remote, bytes: message.bytes };
                // Only the packets of a plain write may take any route. What follows it still completes after it.
                let is_split = splits_above.is_some_and(|most| message.bytes > most);
                is_split.then(|| push(message.queue, Request::Write(transfer)));
                let rest = Transfer { bytes: if is_split { 0 } else { message.bytes }, ..transfer };
                push(message.queue, Request::WriteAndTell(rest, (message.queue as u32) << 8));
            }),
            Direction::Receive => {
                mirror.take_credits(|queue, slots| push(queue, Request::Tell((queue as u32) << 8 | slots)))
            }
        }
        for path in &mut self.paths {
            let count = path.backlog.len().min(path.depth - path.posted);
            if count > 0 {
                // SAFETY: a slot is registered, and the executor leaves it alone until the peer has read it.
                unsafe { path.pair.post(path.backlog.drain(..count)) }?;
                (path.posted, moved) = (path.posted + count, true);
            }
        }
        Ok(moved)
    }
}

impl Connection for Rdma {
    fn advance(&mut self, mirror: &mut Mirror, stirred: bool) -> io::Result<bool> {
        if stirred {
            self.read_socket(mirror)?;
        }
        let (Some(remote), mut moved) = (self.remote, false) else { return Ok(false) };
        for index in 0..self.paths.len() {
            moved |= self.take_completions(index, mirror)?;
        }
        if self.can_post() {
            moved |= self.post(remote, mirror)?;
        }
        Ok(moved)
    }

    /// The peer's NIC completes requests even while its process is stopped, since a receive is posted for each.
    fn check(&mut self) -> io::Result<()> {
        if self.has_sender_left() {
            return Ok(());
        } else if let Some((error, _)) = self.failure.take_if(|(_, since)| since.elapsed() > GRACE) {
            return Err(error);
        }
        for Path { pair, posted, completed, stall, .. } in &mut self.paths {
            if stall.observe((*posted > 0).then_some(*completed)) > self.rail.max_wait {
                return Err(pair.overdue(self.rail.max_wait));
            }
        }
        Ok(())
    }

    fn has_worked(&self) -> bool {
        self.paths.iter().any(|path| path.completed > 0)
    }

    fn finish(&mut self) -> bool {
        let is_idle = |path: &Path| path.posted == 0 && path.backlog.is_empty();
        self.direction == Direction::Receive || (self.remote.is_some() && self.paths.iter().all(is_idle))
    }
}
