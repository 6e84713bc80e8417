//! Weak memory: a block's view of memory that it shares with other GPUs, processes or the host.
//!
//! Its stores are held back, a line at a time, and arrive late and in any order. Over PCIe, even the words
//! of a line arrive apart. Only a system-scope release delivers those before it to another GPU.
//! Its loads come from copies of lines, which may be old. A system-scope load gets a new copy sooner or
//! later; any other keeps the old one. Only a system-scope acquire renews them all.
//!
//! Another process may run at the same time. A line is written upwards and read downwards, so whoever sees
//! a word of it sees the words below.

use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};

use fastrand::Rng;
use rustc_hash::FxHashMap;

use super::thread::{Request, Vector};
use crate::machine::{Link, Refusal, machine};
use crate::memory::{LINE, Memory};
use crate::multicast;

const WORDS: usize = LINE / 8;

struct Packet {
    link: Link,
    local: bool,
    data: [u8; LINE],
    /// A bit for each byte that has not arrived.
    mask: u128,
}

struct Copy {
    data: [u8; LINE],
    /// When it was last considered for renewal.
    moment: u64,
}

pub struct View {
    gpu: usize,
    /// Both by the line's address.
    packets: FxHashMap<u64, Packet>,
    copies: FxHashMap<u64, Copy>,
    /// What a warp does in one round happens at one moment.
    moment: u64,
    /// Copies from before this moment must be renewed.
    acquired_at: u64,
    /// Which lines stay old at this moment, by the low bits of their number.
    stale: u64,
    last_store: (u64, [u64; 2]),
    /// Whether that only repeated the one before, as those of a wait do. It is then no progress.
    repeats: bool,
    /// Whether a new store was made, or a load saw something new, since this was last taken.
    pub changed: bool,
    /// The lines of system-scope loads since this was last taken.
    pub polled: Vec<u64>,
    /// Whether that has happened since the last acquire.
    pub has_fenced_aliases: bool,
}

fn split(request: &Request) -> (u64, usize, usize) {
    let (address, bytes) = (request.address, usize::from(request.bytes));
    demand!(address.is_multiple_of(bytes as u64), "an access of {bytes} bytes at {address:#x} is misaligned");
    (address & !(LINE as u64 - 1), address as usize % LINE, bytes)
}

/// # Safety
/// The line must be mapped.
unsafe fn read_line(start: *mut u8) -> [u8; LINE] {
    let mut data = [0; LINE];
    for word in (0..WORDS).rev() {
        // SAFETY: the caller vouches for the line.
        let value = unsafe { AtomicU64::from_ptr(start.cast::<u64>().add(word)) }.load(Ordering::Acquire);
        data[8 * word..][..8].copy_from_slice(&value.to_ne_bytes());
    }
    data
}

impl Packet {
    /// Delivers the words that have their bit in `words`.
    fn deliver(&mut self, line: u64, words: u16, gpu: usize, memory: &mut Memory) {
        let first = self.mask.trailing_zeros() as usize;
        let start = memory.resolve(line + first as u64, 1, Some(gpu)).pointer.wrapping_sub(first);
        for word in (0..WORDS).filter(|word| words >> word & 1 != 0) {
            let (mask, data) = ((self.mask >> (8 * word)) as u8, self.data.as_chunks::<8>().0[word]);
            self.mask &= !(0xff << (8 * word));
            // SAFETY: the stores were checked, and their region is still there.
            unsafe {
                let to = start.add(8 * word);
                match mask {
                    _ if self.link == Link::Lost => {}
                    0xff => AtomicU64::from_ptr(to.cast()).store(u64::from_ne_bytes(data), Ordering::Release),
                    _ => (0..8).filter(|byte| mask >> byte & 1 != 0).for_each(|byte| {
                        AtomicU8::from_ptr(to.add(byte)).store(data[byte], Ordering::Release)
                    }),
                }
            }
        }
    }
}

impl View {
    pub fn new(gpu: usize) -> Self {
        Self {
            gpu,
            packets: Default::default(),
            copies: Default::default(),
            moment: 0,
            acquired_at: 0,
            stale: 0,
            last_store: (0, [0; 2]),
            repeats: false,
            changed: false,
            polled: Vec::new(),
            has_fenced_aliases: false,
        }
    }

    pub fn is_settled(&self) -> bool {
        self.packets.is_empty()
    }

    pub fn next_moment(&mut self, random: &mut Rng) {
        self.moment += 1;
        self.stale = if random.u8(..4) == 0 { random.u64(..) } else { 0 };
    }

    /// Whether a load of one of these lines could see something new.
    pub fn has_news(&self, lines: &[u64], memory: &mut Memory) -> bool {
        lines.iter().any(|line| {
            // SAFETY: regions are mapped in whole lines.
            let now = unsafe { read_line(memory.resolve(*line, 1, Some(self.gpu)).pointer) };
            self.copies.get(line).is_none_or(|copy| copy.data != now)
        })
    }

    pub fn load(&mut self, memory: &mut Memory, request: &Request) -> Vector {
        let (line, at, bytes) = split(request);
        let spot = memory.resolve(request.address, bytes, Some(self.gpu));
        if spot.home.is_some_and(|home| machine().link(self.gpu, home) == Link::Unreadable) {
            return Vector([u64::MAX; 2]);
        }
        let mut value = [0; 16];
        if spot.shared {
            // SAFETY: regions are mapped in whole lines.
            let fresh = || unsafe { read_line(spot.pointer.sub(at)) };
            let copy = self.copies.entry(line).or_insert_with(|| {
                self.changed = true;
                Copy { data: fresh(), moment: 0 }
            });
            let may_renew = request.system && copy.moment != self.moment;
            self.polled.extend(may_renew.then_some(line));
            if copy.moment < self.acquired_at
                || (may_renew && self.stale >> (line / LINE as u64 % 64) & 1 == 0)
            {
                let data = fresh();
                self.changed |= std::mem::replace(&mut copy.data, data) != data;
            }
            copy.moment = self.moment;
            // A block sees its own stores, also once they have arrived.
            if let Some(own) = self.packets.get(&line) {
                (0..LINE).filter(|i| own.mask >> i & 1 != 0).for_each(|i| copy.data[i] = own.data[i]);
            }
            value[..bytes].copy_from_slice(&copy.data[at..][..bytes]);
            if request.system && request.orders {
                (self.acquired_at, self.has_fenced_aliases) = (self.moment, false);
            }
        } else {
            // SAFETY: the range is resolved.
            unsafe { spot.pointer.copy_to(value.as_mut_ptr(), bytes) };
        }
        let words = value.as_chunks().0;
        Vector([words[0], words[1]].map(u64::from_ne_bytes))
    }

    pub fn store(&mut self, memory: &mut Memory, request: &Request) {
        let (line, at, bytes) = split(request);
        let spot = memory.resolve(request.address, bytes, Some(self.gpu));
        let value = request.value.0.map(u64::to_ne_bytes);
        let value = &value.as_flattened()[..bytes];
        if !request.is_idle {
            let store = (request.address, request.value.0);
            self.repeats = std::mem::replace(&mut self.last_store, store) == store;
            self.changed |= !self.repeats;
        }
        if request.orders {
            self.deliver(memory, |packet| if request.system || packet.local { u16::MAX } else { 0 });
        }
        if !spot.shared {
            // SAFETY: the range is resolved.
            return unsafe { spot.pointer.copy_from(value.as_ptr(), bytes) };
        }
        let link = spot.home.map_or(Link::Pcie, |home| machine().link(self.gpu, home));
        let local = spot.home == Some(self.gpu);
        let packet = self.packets.entry(line).or_insert(Packet { link, local, data: [0; LINE], mask: 0 });
        packet.data[at..][..bytes].copy_from_slice(value);
        packet.mask |= ((1 << bytes) - 1) << at;
        if let Some(copy) = self.copies.get_mut(&line) {
            copy.data[at..][..bytes].copy_from_slice(value);
        }
    }

    /// The same access for each GPU's part of a multicast address.
    fn replicated(&self, memory: &mut Memory, request: &Request) -> Vec<Request> {
        demand!(
            self.has_fenced_aliases,
            "a multicast access follows an acquire with no alias fence between them"
        );
        multicast::replicas(memory, request.address, self.gpu)
            .into_iter()
            .map(|address| Request { address, ..*request })
            .collect()
    }

    /// The GPUs come in an order that depends on the address, and in none is rank order.
    pub fn load_sum(&mut self, memory: &mut Memory, request: &Request) -> Vector {
        let mut parts = self.replicated(memory, request);
        let turn = (request.address / 512) as usize % parts.len();
        parts.reverse();
        parts.rotate_left(turn);
        if machine().allow(Refusal::MulticastSum, self.gpu, 0).is_err() {
            parts.pop();
        }
        multicast::sum(request.value, parts.iter().map(|part| self.load(memory, part)))
    }

    /// Each GPU gets it in its own time.
    pub fn store_all(&mut self, memory: &mut Memory, request: &Request) {
        self.replicated(memory, request).iter().for_each(|part| self.store(memory, part));
    }

    /// A relaxed atomic addition. It arrives at once, ahead of the stores that are under way.
    pub fn add(&mut self, memory: &mut Memory, request: &Request) {
        let spot = memory.resolve(request.address, split(request).2, Some(self.gpu));
        // SAFETY: the word is resolved and aligned.
        unsafe { AtomicU64::from_ptr(spot.pointer.cast()) }.fetch_add(request.value.0[0], Ordering::SeqCst);
    }

    /// At system scope it is a release and an acquire, and no later load overtakes an earlier store.
    pub fn fence(&mut self, memory: &mut Memory, system: bool) {
        if system {
            self.deliver(memory, |_| u16::MAX);
            std::sync::atomic::fence(Ordering::SeqCst);
            self.acquire();
        }
    }

    /// Later loads see all that has arrived.
    pub fn acquire(&mut self) {
        self.moment += 1;
        self.acquired_at = self.moment;
    }

    /// Returns whether any new store was under way.
    pub fn deliver_some(&mut self, memory: &mut Memory, random: &mut Rng) -> bool {
        let busy = !self.is_settled() && !self.repeats;
        self.deliver(memory, |packet| match random.u8(..8) {
            0..2 => 0,
            2 if packet.link != Link::NvLink => random.u16(..),
            _ => u16::MAX,
        });
        busy
    }

    fn deliver(&mut self, memory: &mut Memory, mut words: impl FnMut(&Packet) -> u16) {
        self.packets.retain(|&line, packet| {
            packet.deliver(line, words(packet), self.gpu, memory);
            packet.mask != 0
        });
    }
}
