//! Matches tagged messages with receives, and moves them as far as the links allow. Nothing in it waits.
//!
//! Messages from one peer with one tag meet receives in the order of both. One that comes before its receive is kept, so
//! that it holds up neither its sender nor the messages behind it.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::time::{Duration, Instant};

use allfold_exec::cpu::{Envelope, Fragments};

use crate::error::{ErrorKind, Result};

/// How a tagged send or receive has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Delivery {
    /// The rank at the other end.
    pub peer: usize,
    /// Of the message, which may be shorter than a receive's buffer.
    pub bytes: usize,
}

pub enum State {
    /// With its peer, unless that may be any.
    Pending(Option<usize>),
    Ended(Result<Delivery>),
}

struct Outgoing {
    id: u64,
    envelope: Envelope,
    /// The addresses that are still to be sent. They lie in `copy` once the request has been freed.
    rest: Range<usize>,
    copy: Vec<u8>,
}

struct Receive {
    id: u64,
    peer: Option<usize>,
    tag: u64,
    buffer: Range<usize>,
}

/// A message that has begun to come.
struct Incoming {
    envelope: Envelope,
    received: usize,
    target: Target,
}

enum Target {
    Receive(Receive),
    /// It had no receive when it began.
    Kept(Vec<u8>),
    /// Its receive was freed, or is too short.
    Nowhere,
}

pub struct Matching {
    rank: usize,
    pub links: Fragments,
    last_id: u64,
    pub requests: HashMap<u64, State>,
    orphaned: HashMap<u64, Instant>,
    /// Both by peer.
    outgoing: Vec<VecDeque<Outgoing>>,
    incoming: Vec<Option<Incoming>>,
    /// The receives that have no message yet, and the whole messages that have no receive.
    posted: VecDeque<Receive>,
    early: VecDeque<(usize, u64, Vec<u8>)>,
}

impl Receive {
    fn takes(&self, peer: usize, tag: u64) -> bool {
        self.tag == tag && self.peer.is_none_or(|it| it == peer)
    }

    fn outcome(&self, peer: usize, bytes: usize) -> Result<Delivery> {
        let room = self.buffer.len();
        let too_long = || {
            format!(
                "rank {peer} has sent {bytes} bytes with tag {}, but the receive has room for {room}",
                self.tag
            )
        };
        (bytes <= room)
            .then_some(Delivery { peer, bytes })
            .ok_or_else(|| ErrorKind::Mismatch.error(too_long()).blaming(vec![peer]))
    }
}

/// # Safety
/// The addresses must be readable for as long as the result is used.
unsafe fn bytes_at<'a>(addresses: &Range<usize>) -> &'a [u8] {
    if addresses.is_empty() {
        return &[];
    }
    // SAFETY: the caller vouches for them.
    unsafe { std::slice::from_raw_parts(addresses.start as *const u8, addresses.len()) }
}

impl Matching {
    pub fn new(rank: usize, ranks: usize, links: Fragments) -> Self {
        let (outgoing, incoming) = (0..ranks).map(|_| Default::default()).collect();
        let (last_id, requests, orphaned, posted, early) = Default::default();
        Self { rank, links, last_id, requests, orphaned, outgoing, incoming, posted, early }
    }

    fn add_request(&mut self, peer: Option<usize>) -> u64 {
        self.last_id += 1;
        self.requests.insert(self.last_id, State::Pending(peer));
        self.last_id
    }

    fn end(&mut self, id: u64, outcome: Result<Delivery>) {
        self.requests.entry(id).and_modify(|state| *state = State::Ended(outcome));
    }

    /// # Safety
    /// The buffer must be readable until the request has ended or is freed.
    pub unsafe fn send(&mut self, peer: usize, tag: u64, buffer: Range<usize>) -> u64 {
        let (id, bytes) = (self.add_request(Some(peer)), buffer.len());
        if peer == self.rank {
            // SAFETY: the caller vouches for the buffer.
            self.deliver(peer, tag, unsafe { bytes_at(&buffer) }.to_vec());
            self.end(id, Ok(Delivery { peer, bytes }));
        } else {
            self.outgoing[peer].push_back(Outgoing {
                id,
                envelope: Envelope { tag, bytes },
                rest: buffer,
                copy: Vec::new(),
            });
        }
        id
    }

    /// # Safety
    /// The buffer must be writable, and be used by nothing else, until the request has ended or is freed.
    pub unsafe fn receive(&mut self, peer: Option<usize>, tag: u64, buffer: Range<usize>) -> u64 {
        let receive = Receive { id: self.add_request(peer), peer, tag, buffer };
        let found = self.early.iter().position(|&(peer, tag, _)| receive.takes(peer, tag));
        match found.and_then(|at| self.early.remove(at)) {
            Some((peer, _, data)) => self.fill(&receive, peer, &data),
            None => self.posted.push_back(receive),
        }
        self.last_id
    }

    /// Gives a request's buffer back. A send goes on from a copy, and a receive is withdrawn or drops what is still to come.
    pub fn free(&mut self, id: u64) {
        if !matches!(self.requests.remove(&id), Some(State::Pending(_))) {
            return;
        }
        self.posted.retain(|receive| receive.id != id);
        for Incoming { target, .. } in self.incoming.iter_mut().flatten() {
            if matches!(target, Target::Receive(receive) if receive.id == id) {
                *target = Target::Nowhere;
            }
        }
        if let Some(send) = self.outgoing.iter_mut().flatten().find(|send| send.id == id) {
            // SAFETY: the buffer is readable until now.
            send.copy = unsafe { bytes_at(&send.rest) }.to_vec();
            send.rest = send.copy.as_ptr() as usize..send.copy.as_ptr_range().end as usize;
        }
    }

    /// For a request whose peers are gone: the time since that was first asked, or since anything last moved.
    pub fn orphaned_for(&mut self, id: u64) -> Duration {
        self.orphaned.entry(id).or_insert_with(Instant::now).elapsed()
    }

    pub fn is_idle(&self) -> bool {
        let is_awaited = |it: &Incoming| matches!(it.target, Target::Receive(_));
        self.posted.is_empty()
            && self.outgoing.iter().all(VecDeque::is_empty)
            && !self.incoming.iter().flatten().any(is_awaited)
    }

    /// Moves a fragment each way with each peer, where it can, and says whether it has. An idle rank leaves messages in their links.
    pub fn advance(&mut self) -> bool {
        let (rank, mut moved) = (self.rank, false);
        for peer in (0..self.outgoing.len() * usize::from(!self.is_idle())).filter(|&peer| peer != rank) {
            moved |= self.send_fragment(peer).is_some() | self.receive_fragment(peer).is_some();
        }
        self.orphaned.retain(|_, _| !moved);
        moved
    }

    fn send_fragment(&mut self, peer: usize) -> Option<()> {
        let send = self.outgoing[peer].front_mut()?;
        // SAFETY: whoever has made the request vouches for its buffer.
        send.rest.start += self.links.send(peer, send.envelope, unsafe { bytes_at(&send.rest) })?;
        if send.rest.is_empty() {
            let Outgoing { id, envelope, .. } = self.outgoing[peer].pop_front()?;
            self.end(id, Ok(Delivery { peer, bytes: envelope.bytes }));
        }
        Some(())
    }

    fn receive_fragment(&mut self, peer: usize) -> Option<()> {
        let Self { links, incoming, posted, .. } = self;
        let (under_way, mut refused) = (&mut incoming[peer], None);
        links.receive(peer, under_way.as_ref().map_or(0, |it| it.received), |envelope, data| {
            let message = under_way.get_or_insert_with(|| {
                let found = posted.iter().position(|receive| receive.takes(peer, envelope.tag));
                let target = match found.and_then(|at| posted.remove(at)) {
                    Some(receive) if envelope.bytes <= receive.buffer.len() => Target::Receive(receive),
                    Some(receive) => {
                        refused = Some((receive.id, receive.outcome(peer, envelope.bytes)));
                        Target::Nowhere
                    }
                    None => Target::Kept(Vec::with_capacity(envelope.bytes)),
                };
                Incoming { envelope, received: 0, target }
            });
            message.take(data);
        })?;
        let whole = under_way.take_if(|it| it.received == it.envelope.bytes);
        refused.into_iter().for_each(|(id, outcome)| self.end(id, outcome));
        if let Some(Incoming { envelope, target, .. }) = whole {
            match target {
                Target::Receive(receive) => self.end(receive.id, receive.outcome(peer, envelope.bytes)),
                Target::Kept(data) => self.deliver(peer, envelope.tag, data),
                Target::Nowhere => {}
            }
        }
        Some(())
    }

    /// For a whole message that lies in no receive's buffer.
    fn deliver(&mut self, peer: usize, tag: u64, data: Vec<u8>) {
        let found = self.posted.iter().position(|receive| receive.takes(peer, tag));
        match found.and_then(|at| self.posted.remove(at)) {
            Some(receive) => self.fill(&receive, peer, &data),
            None => self.early.push_back((peer, tag, data)),
        }
    }

    fn fill(&mut self, receive: &Receive, peer: usize, data: &[u8]) {
        let outcome = receive.outcome(peer, data.len());
        if outcome.is_ok() {
            // SAFETY: whoever has made the request vouches for its buffer, which is long enough.
            unsafe { data.as_ptr().copy_to(receive.buffer.start as *mut u8, data.len()) };
        }
        self.end(receive.id, outcome);
    }
}

impl Incoming {
    fn take(&mut self, data: &[u8]) {
        match &mut self.target {
            // SAFETY: whoever has made the request vouches for its buffer, which holds the whole message.
            Target::Receive(receive) => unsafe {
                data.as_ptr().copy_to((receive.buffer.start + self.received) as *mut u8, data.len())
            },
            Target::Kept(kept) => kept.extend_from_slice(data),
            Target::Nowhere => {}
        }
        self.received += data.len();
    }
}
