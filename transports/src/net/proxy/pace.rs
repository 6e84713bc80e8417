//! How long an idle proxy sleeps.
//!
//! Neither a kernel nor a NIC wakes a thread. So while a call that needs it is under way, a proxy sleeps only briefly. Otherwise it is late by a
//! 64th of the time for which it has been idle, and a call or a graph's launch wakes it.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use allfold_control::health::Health;
use rustix::event::{PollFd, PollFlags};

use super::{CHECK_PERIOD, Proxy};
use crate::net::Nics;

/// How long a proxy goes on without sleeping after its last work.
pub(super) const EAGERNESS: Duration = Duration::from_micros(200);
const BRIEF_SLEEP: Duration = Duration::from_micros(30);
pub(super) const LONG_SLEEP: Duration = Duration::from_millis(20);
/// By then the watchdog knows whether the rank's calls have ended.
const ALERTNESS: Duration = Duration::from_millis(500);

/// The proxies of this process that are alert.
static ALERT: AtomicU32 = AtomicU32::new(0);

pub(in crate::net) struct Pace {
    /// Whether a call's work may come unannounced. A CPU rank wakes its proxies, and so does a socket.
    polls: bool,
    /// Whether work may come unannounced with no call at all: for a plugin, or as a tagged message or a one-sided call by RDMA.
    pub(super) always_polls: bool,
    /// Whether a call that needs it may still be under way.
    pub(super) has_a_call: bool,
    cores_for_each_rank: f64,
    is_alert: bool,
}

impl Pace {
    pub fn new(nics: &Nics) -> Self {
        let (has_gpu, has_ports) = (nics.context.is_some(), !nics.ports.is_empty());
        let cores_for_each_rank = nics.cores_for_each_rank;
        Self {
            polls: has_gpu || has_ports,
            always_polls: has_ports && !has_gpu,
            cores_for_each_rank,
            has_a_call: false,
            is_alert: false,
        }
    }

    /// `idle` is the time since its last work, or since it was last woken.
    fn sleep(&mut self, idle: Duration, health: &Health) -> Duration {
        self.has_a_call &= idle < ALERTNESS || health.is_busy();
        self.set_alert(self.polls && self.has_a_call);
        if self.is_alert {
            // Proxies that outnumber the cores must leave them to the ranks.
            let crowding = (f64::from(ALERT.load(Ordering::Relaxed)) / self.cores_for_each_rank).max(1.0);
            (idle / 64).min(BRIEF_SLEEP.mul_f64(crowding.powi(2))).clamp(BRIEF_SLEEP, LONG_SLEEP)
        } else if !self.always_polls && idle >= ALERTNESS && health.is_resting() {
            // It must still find a connection that has stalled.
            health.host_timeout() / 8
        } else if self.polls {
            (idle / 64).min(LONG_SLEEP)
        } else {
            CHECK_PERIOD
        }
    }

    fn set_alert(&mut self, is_alert: bool) {
        match (std::mem::replace(&mut self.is_alert, is_alert), is_alert) {
            (false, true) => _ = ALERT.fetch_add(1, Ordering::Relaxed),
            (true, false) => _ = ALERT.fetch_sub(1, Ordering::Relaxed),
            _ => {}
        }
    }
}

impl Drop for Pace {
    fn drop(&mut self) {
        self.set_alert(false);
    }
}

impl Proxy {
    pub(super) fn rest(&mut self, epoll: Option<&OwnedFd>, idle: Duration) {
        if idle < EAGERNESS {
            return std::thread::yield_now();
        }
        let is_due_soon =
            self.signals.closing.load(Ordering::SeqCst) || self.peers.iter().any(|it| it.detour.is_some());
        let pause =
            self.pace.sleep(idle, &self.health).min(if is_due_soon { LONG_SLEEP } else { Duration::MAX });
        // A brief sleep is not worth the caller's system call.
        self.signals.asleep.store(!self.pace.polls || pause > BRIEF_SLEEP, Ordering::SeqCst);
        if !self.signals.woken.load(Ordering::SeqCst) {
            self.endpoint
                .bell()
                .wait(&mut Vec::from_iter(epoll.map(|it| PollFd::new(it, PollFlags::IN))), pause);
        }
        self.signals.asleep.store(false, Ordering::SeqCst);
    }
}
