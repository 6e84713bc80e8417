//! Keeps count of the descriptors that the communicators of a process may come to need.

use std::sync::atomic::{AtomicU64, Ordering};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::errors::descriptor_limit;

static RESERVED: AtomicU64 = AtomicU64::new(0);

/// Room for the connections of one rank, unless it is to share those of others.
pub struct Reservation(u64);

impl Reservation {
    /// `None` if the ranks of the process together would need over half of its descriptors. The first always gets room.
    pub fn new(ranks: usize) -> Option<Self> {
        // Two proxies, each with a connection from and to every peer, and the watchdog.
        let own = Self(4 * ranks.min(128) as u64 + 2 * u64::from(ranks.ilog2()) + 8);
        let before = RESERVED.fetch_add(own.0, Ordering::Relaxed);
        let fits = || before == 0 || before + own.0 <= descriptor_limit() / 2;
        if !fits() {
            allow_all_descriptors();
        }
        fits().then_some(own)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        RESERVED.fetch_sub(self.0, Ordering::Relaxed);
    }
}

/// Lifts the soft limit on descriptors to the hard one. NCCL does, so jobs and plugins count on it.
pub fn allow_all_descriptors() {
    let limit = getrlimit(Resource::Nofile);
    // If that is refused and they run out, the error names the limit.
    _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}
