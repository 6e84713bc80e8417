//! How a rank is stopped, by its user or by a fault, and what its watchdog sees of it.
//!
//! A fault fails the rank's later calls at once, but its kernels are *held*: they wait on, because the work behind them
//! would read their unfinished output. They are *released* only by something that the program does about the failure. If
//! it does nothing in time, they trap.

use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use allfold_control::health::{self, Fault, OpCount, Queue, WaitReport};
use allfold_cuda::relax_capture_mode;
use allfold_exec::gpu::Events;
use allfold_kernels::Command;
use allfold_transports::AbortWord;

use crate::error::{Error, ErrorKind, Result};
use crate::state::guard::Guards;
use crate::state::trap;

/// Aborts one rank, from any thread and with no help from its peers.
#[derive(Clone, Debug)]
pub struct AbortHandle(pub(crate) Arc<AbortState>);

impl AbortHandle {
    /// Ends the rank's init and its waits, and fails its later calls. Output under way stays unfinished. Once it has
    /// returned, no peer writes into the rank's windows.
    pub fn abort(&self) {
        self.0.aborted.store(true, Ordering::Release);
        self.0.stop(allfold_control::Error::Aborted.into());
        self.0.release();
    }
}

#[derive(Debug)]
pub(crate) struct AbortState {
    pub word: AbortWord,
    /// The first reason for which the word was raised, and when.
    cause: OnceLock<(Error, Instant)>,
    aborted: AtomicBool,
    revoked: AtomicBool,
    dropped: AtomicBool,
    /// Those of a GPU rank. They outlive its kernels.
    events: OnceLock<Weak<Events>>,
    hold: OnceLock<Hold>,
    is_overdue: AtomicBool,
    guards: OnceLock<Weak<Guards>>,
    shrinks: AtomicUsize,
    /// The queues that a host rank is running, or the launch that a GPU rank is in. A launch may block.
    running: AtomicUsize,
}

/// How a GPU rank's kernels are held.
#[derive(Debug)]
pub(crate) struct Hold {
    pub rank: usize,
    pub limit: Duration,
    /// Its UUID.
    pub gpu: [u8; 16],
    /// Under MPS a trap would end the server's other clients too.
    pub may_trap: bool,
}

/// A rank is busy while this lives.
pub(crate) struct Running<'a>(&'a AbortState);

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.0.running.store(self.0.running.load(Ordering::Relaxed) - 1, Ordering::Relaxed);
    }
}

/// While this lives a fault holds no kernel. The program may learn of a death, and shrink, before the rank does.
pub(crate) struct Shrinking(Arc<AbortState>);

impl Drop for Shrinking {
    fn drop(&mut self) {
        self.0.release();
        self.0.shrinks.fetch_sub(1, Ordering::Relaxed);
    }
}

impl AbortState {
    pub fn new(ranks: usize) -> io::Result<Arc<Self>> {
        let (cause, aborted, revoked, dropped, events, hold, is_overdue, guards, shrinks, running) =
            Default::default();
        let word = AbortWord::new(ranks)?;
        Ok(Self {
            word,
            cause,
            aborted,
            revoked,
            dropped,
            events,
            hold,
            is_overdue,
            guards,
            shrinks,
            running,
        }
        .into())
    }

    #[inline]
    pub fn check(&self) -> Result<()> {
        self.cause.get().filter(|_| self.word.is_raised()).map_or(Ok(()), |(cause, _)| Err(cause.clone()))
    }

    pub fn is_aborted(&self) -> bool {
        self.aborted.load(Ordering::Acquire)
    }

    pub fn is_revoked(&self) -> bool {
        self.revoked.load(Ordering::Acquire)
    }

    /// For a GPU rank, once its kernels can run.
    pub fn hold_kernels(&self, events: &Arc<Events>, hold: Hold) {
        _ = self.events.set(Arc::downgrade(events));
        _ = self.hold.set(hold);
    }

    /// From now on a release closes these.
    pub fn close_at_release(&self, guards: &Arc<Guards>) {
        _ = self.guards.set(Arc::downgrade(guards));
    }

    /// The program has let go of the communicator.
    pub fn note_dropped(&self) {
        self.dropped.store(true, Ordering::Release);
        self.release();
    }

    fn stop(&self, cause: Error) {
        _ = self.cause.set((cause, Instant::now()));
        self.word.raise();
    }

    /// If the rank has stopped, makes its kernels give up their waits, and closes its windows.
    pub fn release(&self) {
        if self.word.is_raised() {
            self.word.command(Command::GiveUp);
            self.guards.get().and_then(Weak::upgrade).into_iter().for_each(Guards::close);
        }
    }

    /// For a call that the flight recorder has, and that will never be made whole.
    pub fn interrupt(&self, cause: &Error) {
        self.stop(cause.clone());
        self.word.interrupt();
    }

    /// Says whether this is the first time.
    pub fn revoke(&self) -> bool {
        let is_first = !self.revoked.swap(true, Ordering::AcqRel);
        self.stop(ErrorKind::Revoked.error("the communicator was revoked"));
        self.release();
        is_first
    }

    pub fn shrink(self: &Arc<Self>) -> Shrinking {
        self.shrinks.fetch_add(1, Ordering::Relaxed);
        self.release();
        Shrinking(self.clone())
    }

    /// Only for the thread that has the rank's runner locked, and until it lets go. That saves two locked instructions.
    pub fn run(&self) -> Running<'_> {
        self.running.store(self.running.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
        Running(self)
    }
}

impl health::Engine for AbortState {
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
        self.is_aborted() || self.is_revoked()
    }

    fn interruption(&self) -> Option<String> {
        self.cause.get().filter(|_| self.word.has_interrupted()).map(|(cause, _)| cause.to_string())
    }

    fn clash(&self) -> Option<[u32; 2]> {
        self.word.clash()
    }

    fn closed_window(&self) -> Option<usize> {
        self.word.closed_window()
    }

    fn history(&self, queue: Queue) -> Vec<OpCount> {
        self.word.history(queue)
    }

    fn take_wait_report(&self) -> Option<WaitReport> {
        self.word.take_wait_report()
    }

    fn fail(&self, fault: &Fault, record: Option<io::Result<PathBuf>>) {
        // The log comes first, since a program may exit as soon as it sees the error.
        self.cause.get_or_init(|| {
            let record = match record {
                Some(Ok(path)) => format!(" (flight record: {})", path.display()),
                Some(Err(error)) => format!(" (no flight record could be saved in {error})"),
                None => String::new(),
            };
            log::error!("{}{record}", fault.text);
            (fault.into(), Instant::now())
        });
        self.word.raise();
    }

    fn tick(&self, is_last: bool) {
        let Some(((_, since), &Hold { rank, limit, gpu, may_trap })) = self.cause.get().zip(self.hold.get())
        else {
            return;
        };
        // A process that exits may free GPU memory, which waits for every kernel.
        if is_last || self.shrinks.load(Ordering::Relaxed) > 0 {
            self.word.command(Command::GiveUp);
        } else if since.elapsed() >= limit
            && !self.word.has_command()
            && (!may_trap || trap::take_turn(gpu))
            && !self.is_overdue.swap(true, Ordering::Relaxed)
        {
            let fate = match may_trap {
                true => "From now on a kernel of it that waits traps, which ends the CUDA context",
                false => "Its kernels wait on, since a trap would end the other clients of an MPS server",
            };
            log::error!(
                "rank {rank} failed {} s ago, and the program has not aborted, revoked, shrunk or destroyed the \
                 communicator (see ALLFOLD_ABORT_TIMEOUT). {fate}",
                limit.as_secs_f64()
            );
            may_trap.then(|| self.word.command(Command::Trap));
        }
    }
}
