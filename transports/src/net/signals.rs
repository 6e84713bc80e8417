//! What a proxy and its rank's other threads tell each other.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use allfold_control::net::Bell;
use serde::{Deserialize, Serialize};

use super::Mirror;
use super::collnet::Reducer;
use super::failover::Wires;
use super::one_sided::Server;
use crate::Traffic;

/// The process's exit is what closes the proxies.
pub(super) static IS_EXITING: AtomicBool = AtomicBool::new(false);

/// The links that are to be connected before any kernel needs them, and are not yet.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Unconnected {
    pub links: usize,
    /// Of one of them.
    pub peer: usize,
}

impl Unconnected {
    pub(super) fn sum(parts: impl Iterator<Item = Self>) -> Option<Self> {
        parts.filter(|part| part.links > 0).reduce(|sum, part| Self { links: sum.links + part.links, ..sum })
    }
}

/// A proxy's share of some buffers.
pub(super) struct NewLinks {
    pub wires: Wires,
    /// Each with its peer, and the first kind of traffic that it has.
    pub mirrors: Vec<(usize, Traffic, Mirror)>,
    /// If the one mirror is of a peer's one-sided calls.
    pub server: Option<Server>,
    /// Whether they are to be connected at once.
    pub is_awaited: bool,
}

pub(super) struct Setup {
    /// Those that the proxy has yet to take.
    pub new: Vec<NewLinks>,
    pub reducer: Option<Reducer>,
    /// Of those that it has. An error's text follows the rank's name.
    pub unconnected: Result<Option<Unconnected>, String>,
}

pub(super) struct Signals {
    pub woken: AtomicBool,
    pub asleep: AtomicBool,
    pub closing: AtomicBool,
    bell: Arc<Bell>,
    setup: Mutex<Setup>,
}

impl Signals {
    /// The bell is that of the proxy's endpoint.
    pub fn new(bell: Arc<Bell>) -> Self {
        let (woken, asleep, closing) = Default::default();
        Self {
            woken,
            asleep,
            closing,
            bell,
            setup: Setup { new: Vec::new(), reducer: None, unconnected: Ok(None) }.into(),
        }
    }

    pub fn wake(&self) {
        if !self.woken.swap(true, Ordering::SeqCst) && self.asleep.load(Ordering::SeqCst) {
            self.bell.ring();
        }
    }

    /// The proxy ends once its peers have all that the executor has sent.
    pub fn close(&self) {
        self.closing.store(true, Ordering::SeqCst);
        self.wake();
    }

    pub fn setup(&self) -> MutexGuard<'_, Setup> {
        self.setup.lock().expect("nothing panics under this lock")
    }

    pub fn add(&self, links: NewLinks) {
        self.setup().new.push(links);
        self.wake();
    }

    pub fn unconnected(&self) -> Result<Option<Unconnected>, String> {
        let setup = self.setup();
        let new = setup.new.iter().filter(|it| it.is_awaited).flat_map(|it| &it.mirrors);
        let both_ways = new.map(|(peer, _, mirror)| Unconnected { links: 2 * mirror.queues(), peer: *peer });
        Ok(Unconnected::sum(setup.unconnected.clone()?.into_iter().chain(both_ways)))
    }
}

/// Tells a rank's proxies that work is coming. It costs a system call only if they sleep.
#[derive(Clone, Default)]
pub struct Waker(pub(super) Vec<Arc<Signals>>);

impl Waker {
    /// A bit for each.
    pub const ALL_STRIPES: u64 = u64::MAX;

    pub fn wake(&self, stripes: u64) {
        self.0.iter().enumerate().filter(|(stripe, _)| stripes >> stripe & 1 == 1).for_each(|it| it.1.wake());
    }

    /// Those that carry the first so many channels between two ranks.
    pub fn stripes(&self, ranks: [usize; 2], channels: usize) -> u64 {
        (0..channels.min(self.0.len())).fold(0, |all, channel| all | 1 << self.stripe(ranks, channel))
    }

    /// Small calls use channel 0 only, which lies in another stripe for each pair.
    pub(super) fn stripe(&self, [a, b]: [usize; 2], channel: usize) -> usize {
        (channel + a + b) % self.0.len()
    }
}
