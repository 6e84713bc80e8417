//! One rank of a communicator.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use allfold_control::UniqueId;
use allfold_cuda::{Context, relax_capture_mode};
use allfold_exec::gpu::Events;
use allfold_transports::AbortWord;
use allfold_transports::net::Waker;

use crate::error::{ErrorKind, Result};
use crate::schedule::{self, Engine};
use crate::tuning::Tuning;
use crate::{AbortHandle, Call, Location, Split};

/// This rank's place among the ranks that joined with one [`UniqueId`].
///
/// All ranks must make the same collectives in the same order. Dropping it never waits for a peer:
/// calls that are under way go on, and its memory is freed after them.
pub struct Communicator(pub(crate) Arc<Rank>);

pub(crate) struct Rank {
    /// Made by rank 0 for this communicator alone. Splits meet at its door.
    pub id: UniqueId,
    pub rank: usize,
    pub ranks: usize,
    pub context: Option<Context>,
    /// The cap that the user's code set, which a split inherits.
    pub max_ctas: Option<usize>,
    /// The most blocks in one kernel.
    pub ctas: usize,
    pub tuning: Tuning,
    pub abort: AbortWord,
    pub waker: Waker,
    pub splits: AtomicU64,
    pub events: Option<Arc<Events>>,
    pub engine: Mutex<Engine>,
}

impl Communicator {
    /// This rank's number.
    pub fn rank(&self) -> usize {
        self.0.rank
    }

    /// The number of ranks.
    pub fn ranks(&self) -> usize {
        self.0.ranks
    }

    /// Where this rank runs.
    pub fn location(&self) -> Location {
        self.0.context.map_or(Location::Host, |context| Location::Gpu(context.device().ordinal()))
    }

    /// Makes one call. A GPU rank puts it on its stream, and a host rank runs it.
    ///
    /// # Safety
    /// The stream must be alive. The buffers must hold the call's elements, and nothing else may use
    /// them until the call has run. The same goes for the scalar of [`crate::Reduction::ScaledSumAt`].
    pub unsafe fn enqueue(&self, call: &Call) -> Result<()> {
        // SAFETY: the caller vouches for the stream and the buffers.
        unsafe { call.check(&self.0)?.map_or(Ok(()), |work| schedule::run_alone(&self.0, work)) }
    }

    /// Waits until this rank's calls have run.
    pub fn synchronize(&self) -> Result<()> {
        if let Some(events) = &self.0.events {
            relax_capture_mode(|| events.latest.synchronize())?;
        }
        self.0.check_not_aborted()
    }

    /// Gives the error with which later calls would fail: an abort, or a lost connection. It never waits.
    pub fn check(&self) -> Result<()> {
        self.0.check_not_aborted()
    }

    /// Prepares a split, which every rank must do in the same order. Ranks of one colour form a new
    /// communicator, ordered by key and then by rank. A rank with no colour joins none.
    pub fn split(&self, colour: Option<u32>, key: i32) -> Result<Split> {
        self.0.check_not_aborted()?;
        let number = self.0.splits.fetch_add(1, Ordering::Relaxed);
        Split::new(&self.0, number, colour, key)
    }

    /// A handle that aborts this rank.
    pub fn abort_handle(&self) -> AbortHandle {
        AbortHandle(self.0.abort.clone())
    }
}

impl Rank {
    pub fn check_not_aborted(&self) -> Result<()> {
        if !self.abort.is_raised() {
            return Ok(());
        }
        Err(self
            .abort
            .failure()
            .map_or(allfold_control::Error::Aborted.into(), |why| ErrorKind::Peer.error(why)))
    }
}
