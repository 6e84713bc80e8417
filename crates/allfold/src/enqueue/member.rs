//! A rank while its calls are being started.

use std::sync::MutexGuard;

use crate::comm::Comm;
use crate::comm::observers::Span;
use crate::comm::runner::RunnerState;
use crate::op::work::{Operation, Queue, Work};
use crate::state::abort::Running;

/// A rank and its share of a group, queue by queue.
pub struct Member<'a> {
    pub comm: &'a Comm,
    // These two are declared before the lock, so that they end under it. A profiler then hears from one thread at a time.
    _span: Option<Span<'a>>,
    _launching: Option<Running<'a>>,
    pub state: MutexGuard<'a, RunnerState>,
    pub works: &'a [Work],
}

impl<'a> Member<'a> {
    /// From here on the other ranks count on the work.
    #[inline(always)]
    pub fn new(comm: &'a Comm, works: &'a mut [Work]) -> Self {
        let state = comm.runner.lock();
        Work::record(works, comm.identity.rank, comm.monitor.health());
        let _span = comm.observers.observe(&comm.selector, works);
        Self {
            comm,
            state,
            works,
            _span,
            _launching: comm.identity.context.map(|_| comm.monitor.abort().run()),
        }
    }

    /// Runs of work on links that must keep their order. Different queues progress together.
    pub fn queues(&self) -> impl Iterator<Item = &'a [Work]> + use<'a> {
        self.works.chunk_by(|a, b| a.queue() == b.queue()).filter(|it| it[0].queue() != Queue::Accesses)
    }

    /// The puts and gets within its domain.
    pub fn local_accesses(&self) -> impl Iterator<Item = &'a Work> + use<'a> {
        let selector = &self.comm.selector;
        self.works
            .iter()
            .filter(|work| matches!(work.operation, Operation::Access(peer, _) if !selector.is_remote(peer)))
    }

    /// Whether it puts, gets or signals beyond that.
    pub fn has_remote_accesses(&self) -> bool {
        self.works
            .iter()
            .any(|work| work.operation.target().is_some_and(|peer| self.comm.selector.is_remote(peer)))
    }
}
