//! How a rank is stopped, by its user or by a fault, and what its watch sees of it.

use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use allfold_control::health::{self, Fault, Sighting};
use allfold_cuda::relax_capture_mode;
use allfold_exec::gpu::Events;
use allfold_transports::AbortWord;

use crate::error::{Error, ErrorKind, Result};

/// Aborts one rank, from any thread and with no help from its peers.
#[derive(Clone, Debug)]
pub struct AbortHandle(pub(crate) Arc<Brake>);

impl AbortHandle {
    /// Ends the rank's init and its waits, and fails its later calls. Output under way stays unfinished.
    pub fn abort(&self) {
        self.0.aborted.store(true, Ordering::Release);
        self.0.stop(allfold_control::Error::Aborted.into());
    }
}

#[derive(Debug)]
pub(crate) struct Brake {
    pub word: AbortWord,
    /// The first reason for which the word was raised.
    cause: OnceLock<Error>,
    pub aborted: AtomicBool,
    pub revoked: AtomicBool,
    pub dropped: AtomicBool,
    /// Those of a GPU rank. They outlive its kernels.
    pub events: OnceLock<Weak<Events>>,
    /// The queues that a host rank is running, or the launch that a GPU rank is in. A launch may block.
    running: AtomicUsize,
}

/// A rank is busy while this lives.
pub(crate) struct Running<'a>(&'a Brake);

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.0.running.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Brake {
    pub fn new() -> io::Result<Arc<Self>> {
        let (cause, aborted, revoked, dropped, events, running) = Default::default();
        Ok(Arc::new(Self { word: AbortWord::new()?, cause, aborted, revoked, dropped, events, running }))
    }

    pub fn check(&self) -> Result<()> {
        self.cause.get().filter(|_| self.word.is_raised()).cloned().map_or(Ok(()), Err)
    }

    pub fn stop(&self, cause: Error) {
        _ = self.cause.set(cause);
        self.word.raise();
    }

    /// For a call that the journal has, and that will never be made whole.
    pub fn interrupt(&self, cause: &Error) {
        self.stop(cause.clone());
        self.word.interrupt();
    }

    /// Says whether this is the first time.
    pub fn revoke(&self) -> bool {
        let is_first = !self.revoked.swap(true, Ordering::AcqRel);
        self.stop(ErrorKind::Revoked.error("the communicator was revoked"));
        is_first
    }

    pub fn run(&self) -> Running<'_> {
        self.running.fetch_add(1, Ordering::Relaxed);
        Running(self)
    }
}

impl health::Engine for Brake {
    fn is_busy(&self) -> Option<bool> {
        let has_gpu = self.events.get().is_some_and(|events| events.strong_count() > 0);
        Some(self.running.load(Ordering::Relaxed) > 0).filter(|&is_running| is_running || !has_gpu)
    }

    fn probe(&self) -> bool {
        // A failure means that the context is broken, so that its kernels have ended.
        let events = self.events.get().and_then(Weak::upgrade);
        events.is_some_and(|events| relax_capture_mode(|| !events.latest.is_done().unwrap_or(true)))
    }

    fn has_stopped(&self) -> bool {
        self.word.is_raised() || self.dropped.load(Ordering::Acquire)
    }

    fn was_told_to_stop(&self) -> bool {
        self.aborted.load(Ordering::Acquire) || self.revoked.load(Ordering::Acquire)
    }

    fn interruption(&self) -> Option<String> {
        self.cause.get().filter(|_| self.word.has_interrupted()).map(Error::to_string)
    }

    fn clash(&self) -> Option<[u32; 2]> {
        self.word.clash()
    }

    fn take_sighting(&self) -> Option<Sighting> {
        self.word.take_sighting()
    }

    fn fail(&self, fault: &Fault, record: Option<io::Result<PathBuf>>) {
        if self.cause.set(fault.into()).is_ok() {
            let record = match record {
                Some(Ok(path)) => format!(" (flight record: {})", path.display()),
                Some(Err(error)) => format!(" (no flight record could be saved in {error})"),
                None => String::new(),
            };
            log::error!("{}{record}", fault.text);
        }
        self.word.raise();
    }
}
