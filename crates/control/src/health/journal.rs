//! What a rank has called.
//!
//! Calls that must match those of other ranks form a queue. Each has a signature of 64 bits, and a queue's trail
//! is the running digest of these. Equal digests mean equal calls so far, and two digests in a row give the
//! signature between them back.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

/// The calls that a flight record shows.
const RECENT: usize = 64;
/// The different calls in graphs that a message can name.
const CAPTURED: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Queue {
    Collectives,
    SendsTo(usize),
    ReceivesFrom(usize),
    /// Here a signature is a number of signals, and each signal counts as a call. Any number fits any other.
    SignalsTo(usize),
    SignalsFrom(usize),
}

impl Queue {
    pub fn peer(self) -> Option<usize> {
        match self {
            Self::Collectives => None,
            Self::SendsTo(peer)
            | Self::ReceivesFrom(peer)
            | Self::SignalsTo(peer)
            | Self::SignalsFrom(peer) => Some(peer),
        }
    }

    /// The queue at the other end of this one, which belongs to `owner`.
    pub fn facing(self, owner: usize) -> Self {
        match self {
            Self::Collectives => self,
            Self::SendsTo(_) => Self::ReceivesFrom(owner),
            Self::ReceivesFrom(_) => Self::SendsTo(owner),
            Self::SignalsTo(_) => Self::SignalsFrom(owner),
            Self::SignalsFrom(_) => Self::SignalsTo(owner),
        }
    }

    /// Whether a call may have to wait for the other end.
    pub(super) fn waits(self) -> bool {
        !matches!(self, Self::SignalsTo(_))
    }

    /// Names a call of `owner` as both ends would.
    pub(super) fn name(self, owner: usize, number: u64) -> String {
        match self {
            Self::Collectives => format!("collective call {number}"),
            Self::SendsTo(peer) => format!("message {number} from rank {owner} to rank {peer}"),
            Self::SignalsTo(peer) => format!("signal {number} from rank {owner} to rank {peer}"),
            Self::ReceivesFrom(peer) | Self::SignalsFrom(peer) => self.facing(owner).name(peer, number),
        }
    }

    /// The signature of a send or a receive is its size.
    pub(super) fn describe(self, signature: u64, collective: Describe) -> String {
        match self {
            Self::Collectives => collective(signature),
            Self::SendsTo(peer) => format!("Send of {signature} bytes to rank {peer}"),
            Self::ReceivesFrom(peer) => format!("Recv of {signature} bytes from rank {peer}"),
            Self::SignalsTo(peer) => format!("Signal to rank {peer}"),
            Self::SignalsFrom(peer) => format!("WaitSignal for {signature} from rank {peer}"),
        }
    }
}

/// Puts the signature of a collective into words.
pub type Describe = fn(u64) -> String;

/// The end of a queue's history.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Trail {
    pub calls: u64,
    /// The last is the digest after all `calls`.
    digests: VecDeque<u64>,
    /// A graph holds calls of the queue. Its launches are not seen, so the trail has stopped.
    pub in_graph: bool,
}

pub(super) enum Difference {
    /// The first call that differs, with each side's signature.
    At(u64, [u64; 2]),
    /// The trails no longer hold the first. It is this one or an earlier one.
    UpTo(u64),
}

/// SplitMix64's step. It is a bijection, so a difference between two trails lasts.
fn mix(digest: u64) -> u64 {
    let value = digest.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ value >> 31
}

impl Trail {
    fn with_room(digests: usize) -> Self {
        let mut trail = Self { calls: 0, digests: VecDeque::with_capacity(digests), in_graph: false };
        trail.digests.push_back(0);
        trail
    }

    fn digest(&self, calls: u64) -> Option<u64> {
        self.digests.iter().nth_back(self.calls.checked_sub(calls)?.try_into().ok()?).copied()
    }

    fn oldest(&self) -> u64 {
        self.calls.saturating_sub((self.digests.len() as u64).saturating_sub(1))
    }

    pub(super) fn signature(&self, number: u64) -> Option<u64> {
        Some(mix(self.digest(number.checked_sub(1)?)?) ^ self.digest(number)?)
    }

    /// Equal for trails with the same calls.
    pub(super) fn mark(&self) -> (u64, Option<u64>) {
        (self.calls, self.digests.back().copied())
    }

    pub(super) fn tail(&self, calls: usize) -> Self {
        let skipped = (self.digests.len() - 1).saturating_sub(calls);
        Self { digests: self.digests.range(skipped..).copied().collect(), ..*self }
    }

    /// Compares the calls that both trails hold.
    pub(super) fn difference(&self, other: &Self) -> Option<Difference> {
        let differs = |&at: &u64| self.digest(at).zip(other.digest(at)).is_some_and(|(a, b)| a != b);
        let (oldest, last) = (self.oldest().max(other.oldest()), self.calls.min(other.calls));
        let first = (oldest..=last).rev().take_while(differs).last()?;
        Some(match self.signature(first).zip(other.signature(first)) {
            Some(signatures) => Difference::At(first, signatures.into()),
            None => Difference::UpTo(first),
        })
    }
}

pub(super) struct Entry {
    pub queue: Queue,
    /// From 1. A call has none once its queue is in a graph.
    pub number: Option<u64>,
    pub signature: u64,
    pub time: SystemTime,
}

/// It allocates only for the first call of a queue, and during a capture.
pub struct Journal {
    pub(super) trails: BTreeMap<Queue, Trail>,
    pub(super) recent: VecDeque<Entry>,
    captured: BTreeSet<(Queue, u64)>,
}

impl Default for Journal {
    fn default() -> Self {
        // Enough for the calls that the fastest rank makes between two comparisons.
        let trails = [(Queue::Collectives, Trail::with_room(32 << 10))].into();
        Self { trails, recent: VecDeque::with_capacity(RECENT), captured: BTreeSet::new() }
    }
}

impl Journal {
    /// Returns the queue's digest, which the other end of the call has too if all is well. A queue that is in a
    /// graph has none.
    pub fn add(&mut self, queue: Queue, signature: u64, captured: bool) -> Option<u64> {
        let is_of_signals = matches!(queue, Queue::SignalsTo(_) | Queue::SignalsFrom(_));
        let room = if is_of_signals { 1 } else { 2 << 10 };
        let trail = self.trails.entry(queue).or_insert_with(|| Trail::with_room(room));
        let digest = mix(trail.digests[trail.digests.len() - 1]) ^ signature;
        trail.in_graph |= captured;
        if !trail.in_graph && is_of_signals {
            trail.calls = trail.calls.saturating_add(signature);
        } else if !trail.in_graph {
            push_round(&mut trail.digests, digest);
            trail.calls += 1;
        }
        let number = (!trail.in_graph).then_some(trail.calls);
        push_round(&mut self.recent, Entry { queue, number, signature, time: SystemTime::now() });
        if captured && self.captured.len() < CAPTURED {
            self.captured.insert((queue, signature));
        }
        number.and(Some(digest))
    }

    /// The queues and signatures of the calls that may be running.
    pub(super) fn known_calls(&self) -> impl Iterator<Item = (Queue, u64)> {
        self.recent.iter().map(|entry| (entry.queue, entry.signature)).chain(self.captured.iter().copied())
    }
}

fn push_round<T>(ring: &mut VecDeque<T>, value: T) {
    if ring.len() == ring.capacity() {
        ring.pop_front();
    }
    ring.push_back(value);
}
