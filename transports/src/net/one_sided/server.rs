//! Serves the one-sided calls of one rank of another host. To its proxy's mirror it is an executor.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use allfold_kernels::{Connector, OpTag};
use smallvec::SmallVec;

use super::copier::{Copier, Piece};
use super::{Place, Request, Target};
use crate::Error;
use crate::layout::LINE;
use crate::net::buffers::{Buffers, Slots};
use crate::net::mirror::word;
use crate::shm::HostView;

pub struct Server {
    peer: usize,
    target: Arc<Target>,
    slots: HostView,
    /// Their counts go in step.
    from: Connector,
    to: Connector,
    /// The put or the get that is under way.
    access: Option<Access>,
    /// Once there has been something to copy, as from [`Target::copier`].
    copier: Option<Option<Arc<Copier>>>,
}

struct Access {
    puts: bool,
    bytes: usize,
    /// Of those bytes, once the first of their messages has come.
    place: Option<Place>,
}

impl Server {
    /// # Safety
    /// The buffers must have one link and no context, and outlive it.
    pub unsafe fn new(target: Arc<Target>, buffers: &Buffers) -> Result<Self, Error> {
        let (Slots::Host(slots), [(_, [from, to])]) = (&buffers.slots, &buffers.connectors()[..]) else {
            unreachable!("the caller vouches for the buffers")
        };
        let (peer, slots) = (buffers.peers[0].0, slots.for_context(None)?);
        Ok(Self { peer, target, slots, from: *from, to: *to, access: None, copier: None })
    }

    /// Serves the messages that have come and whose replies have room, and says whether there were any.
    pub fn advance(&mut self) -> io::Result<bool> {
        let [arrived, repaid] =
            [&self.from, &self.to].map(|it| word(it.poll).load(Ordering::Acquire).max(it.seen));
        let (first, depth) = (self.from.count, u64::from(self.from.depth));
        let end = arrived.min(repaid + depth);
        if end <= first {
            return Ok(false);
        }
        let (peer, target) = (self.peer, self.target.clone());
        let refusal =
            |why: String| io::Error::other(format!("cannot serve a one-sided call of rank {peer}: {why}"));
        let (parts, mut pieces, mut signals) =
            (target.exposed.hold(), SmallVec::<[_; 8]>::new(), SmallVec::<[_; 8]>::new());
        for count in first..end {
            let slot_bytes = usize::from(self.from.slot_lines) * LINE;
            let [request, reply] =
                [&self.from, &self.to].map(|it| it.slots + count % depth * slot_bytes as u64);
            let op_tag = OpTag::of_note([0, 8].map(|offset| word(request + offset).load(Ordering::Relaxed)));
            let mut reply_bytes = LINE;
            if let Some(Access { puts, bytes: left, place }) = self.access.take() {
                let (place, bytes) =
                    (place.unwrap_or_else(|| Place::of(op_tag)), left.min(slot_bytes - LINE));
                let window = parts.address(place, left).map_err(|why| refusal(why.into()))?;
                let slot = if puts { request } else { reply } + LINE as u64;
                pieces.push(Piece { is_write: puts, window, slot, bytes });
                reply_bytes += if puts { 0 } else { bytes };
                let place = Some(Place { offset: place.offset + bytes as u64, ..place });
                self.access = (left > bytes).then_some(Access { puts, bytes: left - bytes, place });
            } else {
                match Request::of(op_tag).ok_or_else(|| refusal("it is of no known kind".into()))? {
                    Request::Put { bytes } => self.access = Some(Access { puts: true, bytes, place: None }),
                    Request::Get { bytes } => self.access = Some(Access { puts: false, bytes, place: None }),
                    Request::Signal { channel } => signals.push(channel),
                }
            }
            word(self.to.post + size_of::<u64>() as u64 * (1 + count % depth))
                .store(reply_bytes as u64, Ordering::Relaxed);
        }
        if !pieces.is_empty() {
            // SAFETY: the slots are this end's until it posts, and the windows are held.
            unsafe { self.copy(&pieces) }.map_err(|error| refusal(error.to_string()))?;
        }
        if !signals.into_iter().all(|channel| target.count_signal(peer, channel)) {
            return Err(refusal("there is no such signal".into()));
        }
        self.from.count = end;
        [&self.from, &self.to].into_iter().for_each(|it| word(it.post).store(end, Ordering::Release));
        Ok(true)
    }

    /// Copies them in order, and waits for that.
    unsafe fn copy(&mut self, pieces: &[Piece]) -> Result<(), Error> {
        if self.copier.is_none() {
            self.copier = Some(self.target.copier(&self.slots)?);
        }
        // SAFETY: the caller vouches for both ends.
        unsafe {
            match self.copier.iter().flatten().next() {
                Some(copier) => copier.copy(pieces)?,
                None => pieces
                    .iter()
                    .for_each(|it| (it.ends().1 as *const u8).copy_to(it.ends().0 as *mut u8, it.bytes)),
            }
        }
        Ok(())
    }
}
