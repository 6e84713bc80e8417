//! A proxy's view of the links between its rank and one peer.

use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use allfold_kernels::SliceLabel;

use crate::layout::{FIRST_COUNT, LINE};
use crate::{Layout, Route};

/// The content of a slot.
#[derive(Clone, Copy)]
pub struct Message {
    pub queue: usize,
    /// From the start of an inbox. It is the same on both hosts.
    pub offset: u64,
    pub bytes: usize,
}

/// One channel of one buffer class, in both directions.
struct Queue {
    /// Of its counters, and of its first slot.
    offsets: [u64; 2],
    slots: u64,
    slot_bytes: usize,
    /// Messages that have gone out, and the credits for them.
    sent: u64,
    repaid: u64,
    /// Messages that have come in, and the credits that have gone out for them.
    arrived: u64,
    credited: u64,
}

pub struct Mirror {
    pub route: Route,
    /// Of the inbox and of the outbox.
    counters: [u64; 2],
    queues: Vec<Queue>,
    /// The messages that have come in and gone out, for the flight record to take.
    pub moved: [u64; 2],
}

/// A counter or a note in a proxy's memory.
pub(super) fn word<'a>(address: u64) -> &'a AtomicU64 {
    // SAFETY: those are aligned, outlive their proxy, and are only accessed atomically.
    unsafe { AtomicU64::from_ptr(address as *mut u64) }
}

/// No other connection would mend it.
fn nonsense(text: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, text)
}

impl Queue {
    fn message(&self, queue: usize, count: u64, bytes: usize) -> Message {
        Message { queue, offset: self.offsets[1] + count % self.slots * self.slot_bytes as u64, bytes }
    }
}

impl Mirror {
    /// Mirrors the channels that are `wanted`.
    ///
    /// # Safety
    /// The route must be a proxied one as the CPU sees it, and its memory must outlive the mirror.
    pub unsafe fn new(layout: &Layout, route: Route, wanted: impl Fn(usize) -> bool) -> Self {
        let queues = layout.links().filter(|link| wanted(link.channel)).map(|link| Queue {
            offsets: [link.proxied_counters, link.slots],
            slots: link.queues.slots as u64,
            slot_bytes: link.queues.slot_bytes,
            sent: FIRST_COUNT,
            repaid: FIRST_COUNT,
            arrived: FIRST_COUNT,
            credited: FIRST_COUNT,
        });
        Self {
            route,
            counters: route.proxied.expect("a proxied route"),
            queues: queues.collect(),
            moved: [0; 2],
        }
    }

    pub fn queues(&self) -> usize {
        self.queues.len()
    }

    /// The slots of one queue: the most messages that can be under way on it.
    pub fn depth(&self, index: usize) -> usize {
        self.queues[index].slots as usize
    }

    /// Where they lie in an inbox.
    pub fn slots_of(&self, index: usize) -> Range<u64> {
        let queue = &self.queues[index];
        queue.offsets[1]..queue.offsets[1] + queue.slots * queue.slot_bytes as u64
    }

    pub fn has_messages(&self) -> bool {
        self.queues
            .iter()
            .any(|queue| word(self.counters[1] + queue.offsets[0]).load(Ordering::Relaxed) > queue.sent)
    }

    /// For links on which every message gets one.
    pub fn lacks_replies(&self) -> bool {
        self.has_messages() || self.queues.iter().any(|queue| queue.sent > queue.arrived)
    }

    /// Takes the slots that the executor has filled. They stay as they are until their credits come.
    pub fn take_messages(&mut self, mut take: impl FnMut(Message)) {
        for index in 0..self.queues.len() {
            while let Some(message) = self.take_message(index) {
                take(message);
            }
        }
    }

    fn take_message(&mut self, index: usize) -> Option<Message> {
        let queue = &mut self.queues[index];
        let (ready, count) = (self.counters[1] + queue.offsets[0], queue.sent);
        (word(ready).load(Ordering::Acquire) > count).then(|| {
            let bytes =
                word(ready + size_of::<u64>() as u64 * (1 + count % queue.slots)).load(Ordering::Relaxed);
            queue.sent += 1;
            self.moved[1] += 1;
            queue.message(index, count, queue.slot_bytes.min(bytes as usize))
        })
    }

    /// The next of one queue of a link to CollNet.
    pub fn take_labelled(&mut self, index: usize) -> Option<(Message, SliceLabel)> {
        let Queue { offsets, slots, sent, .. } = self.queues[index];
        let label = self.counters[1] + offsets[0] + size_of::<u64>() as u64 * (1 + slots + sent % slots);
        self.take_message(index).map(|it| (it, bytemuck::cast(word(label).load(Ordering::Relaxed))))
    }

    /// Takes the numbers of slots that the executor has read, by queue. Less than half a queue can wait.
    pub fn take_credits(&mut self, mut take: impl FnMut(usize, u32)) {
        for (index, queue) in self.queues.iter_mut().enumerate() {
            let read = word(self.counters[1] + queue.offsets[0] + LINE as u64).load(Ordering::Acquire);
            if read >= queue.credited + queue.slots / 2 {
                take(index, (read - std::mem::replace(&mut queue.credited, read)) as u32);
            }
        }
    }

    /// Says where the peer's next message on a queue belongs.
    pub fn expect(&self, index: usize, bytes: usize) -> io::Result<Message> {
        let fits = |queue: &&Queue| bytes <= queue.slot_bytes && queue.arrived < queue.credited + queue.slots;
        let queue = self.queues.get(index).filter(fits).ok_or_else(|| nonsense("a message has no slot"))?;
        Ok(queue.message(index, queue.arrived, bytes))
    }

    /// The whole slot of the message that comes so many after the next, if the peer has a credit for it.
    pub fn vacancy(&self, index: usize, ahead: usize) -> Option<Message> {
        let (queue, count) = (&self.queues[index], self.queues[index].arrived + ahead as u64);
        (count < queue.credited + queue.slots).then(|| queue.message(index, count, queue.slot_bytes))
    }

    /// Shows the executor a message that was expected, and is now in its slot.
    pub fn deliver(&mut self, index: usize) {
        let queue = &mut self.queues[index];
        queue.arrived += 1;
        self.moved[0] += 1;
        word(self.counters[0] + queue.offsets[0]).store(queue.arrived, Ordering::Release);
    }

    /// For each queue, the low bits of the counts of messages that have come in and of credits that have gone out.
    pub fn receipts(&self) -> impl ExactSizeIterator<Item = [u32; 2]> {
        self.queues.iter().map(|queue| [queue.arrived as u32, queue.credited as u32])
    }

    /// Goes back to what the peer has, by its receipt. No slot has changed that it has not given a credit for.
    pub fn resume(&mut self, index: usize, [arrived, credited]: [u32; 2]) -> io::Result<()> {
        let Queue { sent, repaid, .. } = &mut self.queues[index];
        let [arrived, credits] = [arrived, credited].map(|count| count.wrapping_sub(*repaid as u32));
        if *repaid + u64::from(arrived) > *sent {
            return Err(nonsense("a receipt has no message"));
        }
        *sent = *repaid + u64::from(arrived);
        self.repay(index, credits)
    }

    /// Shows the executor the peer's credits.
    pub fn repay(&mut self, index: usize, slots: u32) -> io::Result<()> {
        let queue = self.queues.get_mut(index).filter(|queue| queue.repaid + u64::from(slots) <= queue.sent);
        let queue = queue.ok_or_else(|| nonsense("a credit has no message"))?;
        queue.repaid += u64::from(slots);
        word(self.counters[0] + queue.offsets[0] + LINE as u64).store(queue.repaid, Ordering::Release);
        Ok(())
    }
}
