//! One rank of a communicator.

use std::sync::Arc;
use std::time::Duration;

use crate::comm::Comm;
use crate::error::{Result, ensure};
use crate::settings::FailureSettings;
use crate::state::abort::AbortHandle;
use crate::state::identity::Location;

/// This rank's place among the ranks that joined with one [`UniqueId`](crate::UniqueId).
///
/// All ranks must make the same collectives in the same order. Dropping it never waits for a peer:
/// calls that are under way go on, and its memory is freed after them.
///
/// After a fault, a GPU rank's unfinished call holds up its stream, so that nothing reads its output. It ends when one of
/// the waits here returns the error, or the rank is aborted, revoked, shrunk or dropped. If none of that happens within
/// `ALLFOLD_ABORT_TIMEOUT`, the kernel traps, and the CUDA context fails.
///
/// # Collectives in one line
///
/// These take any [`Data`](crate::Data). A call on a slice, an array, a `Vec` or a number has ended when it returns, and
/// needs a host rank. One on a buffer of cudarc is put on that buffer's stream, and needs a rank on its GPU.
///
/// ```
/// use allfold::{Location, Reduction::{Max, Sum}};
///
/// allfold::run_local(&[Location::Host; 2], |comm| {
///     let rank = comm.rank();
///     let mut points = vec![[1.0, rank as f32]; 100];
///     comm.all_reduce(&mut points, Sum)?;
///     assert_eq!(points, [[2.0, 1.0]; 100]);
///
///     let mut longest = 10 + rank;
///     comm.all_reduce(&mut longest, Max)?;
///     assert_eq!(longest, 11);
///
///     assert_eq!(comm.all_gather(&rank)?, [0, 1]);
///     assert_eq!(comm.reduce_scatter(&[1, 20], Sum)?, [[2], [40]][rank]);
///     comm.barrier()
/// })?;
/// # Ok::<(), allfold::Error>(())
/// ```
///
/// To choose the stream or the output, for parts of unequal size, and for one-sided calls, [run](Self::run) an
/// [`Op`](crate::Op).
pub struct Communicator(pub(crate) Arc<Comm>);

impl Communicator {
    /// This rank's number.
    pub fn rank(&self) -> usize {
        self.0.identity.rank
    }

    /// The number of ranks.
    pub fn ranks(&self) -> usize {
        self.0.identity.ranks
    }

    /// Where this rank runs.
    pub fn location(&self) -> Location {
        self.0.identity.location()
    }

    /// The bytes of GPU memory that this rank has allocated for its links.
    pub fn gpu_bytes(&self) -> usize {
        self.0.runner.gpu_bytes()
    }

    /// Waits until this rank's calls have run. A fault ends the wait at once, and leaves output unfinished.
    pub fn synchronize(&self) -> Result<()> {
        self.synchronize_within(Duration::MAX).map(drop)
    }

    /// Like [`Self::synchronize`], but says whether they have run within the time. If not, they go on.
    pub fn synchronize_within(&self, time: Duration) -> Result<bool> {
        self.0.monitor.synchronize_within(time)
    }

    /// Like [`Self::synchronize`], on any runtime. To drop the future ends nothing.
    pub async fn finished(&self) -> Result<()> {
        self.0.monitor.finished().await
    }

    /// Waits until this rank's calls have run, and ends it. The error is that of any fault so far.
    pub fn close(self) -> Result<()> {
        self.synchronize()
    }

    /// Gives the error with which later calls would fail: an abort, or the first fault of any rank. It never waits.
    pub fn check(&self) -> Result<()> {
        self.0.monitor.check()
    }

    /// The ranks that are known to have died, exited or dropped the communicator, ascending.
    pub fn lost_ranks(&self) -> Vec<usize> {
        self.0.monitor.health().lost()
    }

    /// Replaces this rank's [timeout](crate::Builder::timeout) for its later waits.
    pub fn set_timeout(&self, timeout: Duration) {
        self.0.monitor.health().set_timeout(timeout.min(FailureSettings::LONGEST));
    }

    /// Ends this rank's waits and fails its later calls, as an abort does, but it can still split and shrink.
    pub fn revoke(&self) -> Result<()> {
        ensure!(self.0.monitor.abort().revoke(), Argument, "the communicator was revoked before");
        Ok(())
    }

    /// A handle that aborts this rank.
    pub fn abort_handle(&self) -> AbortHandle {
        AbortHandle(self.0.monitor.abort().clone())
    }
}
