//! One rank of a communicator.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use allfold_control::UniqueId;
use allfold_control::health::Health;
use allfold_cuda::{Context, relax_capture_mode};
use allfold_exec::gpu::Events;
use allfold_transports::net::Waker;

use crate::brake::Brake;
use crate::error::{Result, ensure};
use crate::schedule::{self, Engine};
use crate::split::Doors;
use crate::tuning::Tuning;
use crate::{AbortHandle, Call, Location};

/// This rank's place among the ranks that joined with one [`UniqueId`].
///
/// All ranks must make the same collectives in the same order. Dropping it never waits for a peer:
/// calls that are under way go on, and its memory is freed after them.
pub struct Communicator(pub(crate) Arc<Rank>);

pub(crate) struct Rank {
    /// Made by rank 0 for this communicator alone.
    pub id: UniqueId,
    pub doors: Doors,
    pub rank: usize,
    pub ranks: usize,
    pub context: Option<Context>,
    /// The cap that the user's code set, which a split inherits.
    pub max_ctas: Option<usize>,
    /// The most blocks in one kernel.
    pub ctas: usize,
    pub tuning: Tuning,
    pub brake: Arc<Brake>,
    pub health: Arc<Health>,
    pub waker: Waker,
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
        self.check()
    }

    /// Gives the error with which later calls would fail: an abort, or the first fault of any rank. It never waits.
    pub fn check(&self) -> Result<()> {
        self.0.brake.check()
    }

    /// The ranks that are known to have died, exited or dropped the communicator, ascending.
    pub fn lost_ranks(&self) -> Vec<usize> {
        self.0.health.lost()
    }

    /// Ends this rank's waits and fails its later calls, as an abort does, but it can still split and shrink.
    pub fn revoke(&self) -> Result<()> {
        ensure!(self.0.brake.revoke(), Argument, "the communicator was revoked before");
        Ok(())
    }

    /// A handle that aborts this rank.
    pub fn abort_handle(&self) -> AbortHandle {
        AbortHandle(self.0.brake.clone())
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        self.brake.dropped.store(true, Ordering::Release);
    }
}
