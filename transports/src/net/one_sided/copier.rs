//! A proxy's copies between a link's slots and the windows on its rank's GPU.
//!
//! The program's own context will not do. A kernel there may be waiting for the proxy, with the program's thread behind it in a call
//! that holds up all other copies. Another context escapes that because memory of `cuMemCreate` belongs to none.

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
    /// What it writes or reads.
    pub window: u64,
    pub slot: u64,
    pub bytes: usize,
}

impl Piece {
    /// The destination and the source.
    pub fn ends(self) -> (u64, u64) {
        if self.is_write { (self.window, self.slot) } else { (self.slot, self.window) }
    }
}

impl Copier {
    /// It takes their first byte for its own use: an inbox starts with a line that no message has.
    pub fn new(device: Device, slots: &HostView) -> Result<Self, Error> {
        // Otherwise the calls would break another thread's capture.
        relax_capture_mode(|| {
            let context = CopyContext::of(device)?;
            Ok(Self {
                stream: OwnedStream::new(context.0)?,
                pinned: slots.for_context(Some(context.0))?,
                context,
            })
        })
    }

    /// Copies them in order, and waits for that.
    ///
    /// # Safety
    /// There must be some. Their ends must be valid, in a window and among its slots.
    pub unsafe fn copy(&self, pieces: &[Piece]) -> Result<(), Error> {
        // The driver leaves a write of a few KiB to the multiprocessors, which this context gets only in its time slice. Behind a
        // read, all but the shortest keep to the copy engine.
        let read = Piece { is_write: false, slot: self.pinned.host_address(), bytes: 1, ..pieces[0] };
        // SAFETY: the caller vouches for both ends, and the stream is idle before either can end.
        let start = |it: &Piece| unsafe { self.stream.copy(it.ends().0, it.ends().1, it.bytes) };
        relax_capture_mode(|| {
            let _entered = self.context.0.enter()?;
            Ok([&read].into_iter().chain(pieces).try_for_each(start).and(self.stream.synchronize())?)
        })
    }
}
