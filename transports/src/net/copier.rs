//! A proxy's copies between host memory and its rank's GPU.
//!
//! The program's own context will not do. A kernel there may be waiting for the proxy, with the program's thread behind it in a call
//! that holds up all other copies.

use std::sync::Arc;

use allfold_cuda::{CopyContext, Device, OwnedStream, relax_capture_mode};

use crate::Error;
use crate::shm::HostView;

/// To drop it may wait for kernels.
pub(super) struct Copier {
    stream: OwnedStream,
    pinned: HostView,
    // Declared last, since the others belong to it.
    context: Arc<CopyContext>,
}

/// A copy of at least one byte.
#[derive(Clone, Copy)]
pub(super) struct Piece {
    pub is_write: bool,
    /// That of the rank's own memory, which it writes or reads.
    pub address: u64,
    /// That of the proxy's.
    pub host: u64,
    pub bytes: usize,
}

impl Piece {
    /// The destination and the source.
    pub fn ends(self) -> (u64, u64) {
        if self.is_write { (self.address, self.host) } else { (self.host, self.address) }
    }
}

impl Copier {
    /// For some host memory, whose first byte it takes for its own use.
    pub fn new(device: Device, memory: &HostView) -> Result<Self, Error> {
        // Otherwise the calls would break another thread's capture.
        relax_capture_mode(|| {
            let context = CopyContext::of(device)?;
            Ok(Self {
                stream: OwnedStream::new(context.0)?,
                pinned: memory.for_context(Some(context.0))?,
                context,
            })
        })
    }

    /// Copies them in order, and waits for that.
    ///
    /// # Safety
    /// There must be some. Each must have one end on the GPU and the other in its host memory.
    pub unsafe fn copy(&self, pieces: &[Piece]) -> Result<(), Error> {
        // The driver leaves a write of a few KiB to the multiprocessors, which this context gets only in its time slice. Behind a
        // read, all but the shortest keep to the copy engine.
        let read = Piece { is_write: false, host: self.pinned.host_address(), bytes: 1, ..pieces[0] };
        // SAFETY: the caller vouches for both ends, and the stream is idle before either can end.
        let start = |it: &Piece| unsafe { self.stream.copy(it.ends().0, it.ends().1, it.bytes) };
        relax_capture_mode(|| {
            let _entered = self.context.0.enter()?;
            Ok([&read].into_iter().chain(pieces).try_for_each(start).and(self.stream.synchronize())?)
        })
    }
}
