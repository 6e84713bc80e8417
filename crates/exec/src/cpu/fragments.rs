//! Tagged messages on their links. A message takes as many slots as it needs, and each starts with its envelope.

use std::sync::atomic::Ordering;

use allfold_kernels::Connector;
use allfold_transports::{BufferClass, Direction, connector_index};
use bytemuck::Zeroable;

use super::{counter, has_slot, release, slot};

#[derive(Clone, Copy, Debug)]
pub struct Envelope {
    pub tag: u64,
    /// Of the whole message.
    pub bytes: usize,
}

/// A rank's ends of those links. Nothing in it waits.
pub struct Fragments {
    class: BufferClass,
    connectors: Vec<Connector>,
}

impl Fragments {
    /// # Safety
    /// The connectors must be the rank's whole table, and those of the class must address host memory that outlives this.
    pub unsafe fn new(class: BufferClass, connectors: &[Connector]) -> Self {
        Self { class, connectors: connectors[class.first_connector..][..class.connector_pitch].to_vec() }
    }

    /// Fills in pairs of the class's connectors that have not been used yet.
    ///
    /// # Safety
    /// As for [`Self::new`].
    pub unsafe fn connect(&mut self, pairs: &[(usize, [Connector; 2])]) {
        for (index, pair) in pairs {
            self.connectors[index - self.class.first_connector..][..2].copy_from_slice(pair);
        }
    }

    /// Sends as much of the `rest` of a message as one slot holds, if one is free. Gives how much that was.
    pub fn send(&mut self, peer: usize, envelope: Envelope, rest: &[u8]) -> Option<usize> {
        let (class, connector) = (&self.class, &mut self.connectors[connector_index(peer, Direction::Send)]);
        let start = has_slot(connector, class.queues.slots).then(|| slot(connector, class))?;
        let bytes = rest.len().min(class.slot_payload());
        counter(start).store(envelope.tag, Ordering::Relaxed);
        counter(start + 8).store(envelope.bytes as u64, Ordering::Relaxed);
        // SAFETY: the slot is this rank's until it is released, and holds that much.
        unsafe { rest.as_ptr().copy_to((start as usize + class.op_tag_bytes) as *mut u8, bytes) };
        release(connector, class.queues.slots, class.op_tag_bytes + bytes, Zeroable::zeroed);
        Some(bytes)
    }

    /// Shows `take` the next fragment, if one has come. `received` is how much of its message has come before.
    pub fn receive<T>(
        &mut self,
        peer: usize,
        received: usize,
        take: impl FnOnce(Envelope, &[u8]) -> T,
    ) -> Option<T> {
        let (class, connector) =
            (&self.class, &mut self.connectors[connector_index(peer, Direction::Receive)]);
        let start = has_slot(connector, class.queues.slots).then(|| slot(connector, class))?;
        let [tag, bytes] = [start, start + 8].map(|word| counter(word).load(Ordering::Relaxed));
        let length = (bytes as usize - received).min(class.slot_payload());
        // SAFETY: the slot is this rank's until it is released, and holds that much.
        let data =
            unsafe { std::slice::from_raw_parts((start as usize + class.op_tag_bytes) as *const u8, length) };
        let result = take(Envelope { tag, bytes: bytes as usize }, data);
        release(connector, class.queues.slots, 0, Zeroable::zeroed);
        Some(result)
    }
}
