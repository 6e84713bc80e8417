//! The word that ends a rank's waits.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use allfold_cuda::Context;
use memmap2::{MmapOptions, MmapRaw};

use crate::Error;
use crate::shm::HostView;

/// It has a page of host memory to itself, so that kernels can read it and raising it is a plain
/// store, which nothing in the driver can hold up.
#[derive(Clone, Debug)]
pub struct AbortWord(Arc<MmapRaw>);

impl AbortWord {
    pub fn new() -> std::io::Result<Self> {
        Ok(Self(Arc::new(MmapOptions::new().len(size_of::<u64>()).map_anon()?.into())))
    }

    fn word(&self) -> &AtomicU64 {
        // SAFETY: the page is aligned, lives as long as `self`, and is only accessed atomically.
        unsafe { AtomicU64::from_ptr(self.0.as_mut_ptr().cast()) }
    }

    pub fn raise(&self) {
        self.word().store(1, Ordering::Release);
    }

    pub fn is_raised(&self) -> bool {
        self.word().load(Ordering::Acquire) != 0
    }

    /// The word as a context's kernels see it.
    pub fn view(&self, context: Context) -> Result<HostView, Error> {
        HostView::new(self.0.clone(), Some(context))
    }
}
