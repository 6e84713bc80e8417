//! What wakes a thread that serves connections.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Condvar, Mutex};
use std::task::Wake;
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use crate::lock;

/// Once it has been rung, no wait for it lasts until it is cleared.
pub enum Bell {
    /// For a thread that also waits for sockets.
    Descriptor(OwnedFd),
    /// For one whose connections are all shared.
    Flag(Mutex<bool>, Condvar),
}

impl Bell {
    pub(super) fn new(has_descriptor: bool) -> io::Result<Arc<Self>> {
        Ok(Arc::new(match has_descriptor {
            true => Self::Descriptor(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?),
            false => Self::Flag(Mutex::default(), Condvar::new()),
        }))
    }

    pub fn ring(&self) {
        match self {
            Self::Descriptor(it) => _ = rustix::io::write(it, &1u64.to_ne_bytes()),
            Self::Flag(is_rung, changed) => {
                *lock(is_rung) = true;
                changed.notify_one();
            }
        }
    }

    pub(super) fn clear(&self) {
        match self {
            Self::Descriptor(it) => _ = rustix::io::read(it, &mut [0; 8]),
            Self::Flag(is_rung, _) => *lock(is_rung) = false,
        }
    }

    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        if let Self::Descriptor(it) = self { Some(it.as_fd()) } else { None }
    }

    /// Until it is rung or the time has passed, or until one of the sockets is ready. A flag takes no sockets.
    pub fn wait<'a>(&'a self, sockets: &mut Vec<PollFd<'a>>, longest: Duration) {
        match self {
            Self::Descriptor(it) => {
                sockets.push(PollFd::new(it, PollFlags::IN));
                _ = poll(sockets, Some(&Timespec::try_from(longest).expect("a short time")));
            }
            Self::Flag(is_rung, changed) => {
                drop(changed.wait_timeout_while(lock(is_rung), longest, |is| !*is))
            }
        }
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.ring();
    }
}
