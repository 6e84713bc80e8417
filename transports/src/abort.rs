//! The word that ends a rank's waits.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use allfold_cuda::Context;
use memmap2::{MmapOptions, MmapRaw};

use crate::Error;
use crate::shm::HostView;

/// It has a page of host memory to itself, so that kernels can read it and raising it is a plain
/// store, which nothing in the driver can hold up. An executor that gives up a wait sets the next word.
#[derive(Clone, Debug)]
pub struct AbortWord {
    page: Arc<MmapRaw>,
}

impl AbortWord {
    pub fn new() -> std::io::Result<Self> {
        Ok(Self { page: Arc::new(MmapOptions::new().len(size_of::<[u64; 2]>()).map_anon()?.into()) })
    }

    fn words(&self) -> &[AtomicU64; 2] {
        // SAFETY: the page is aligned, lives as long as `self`, and is only accessed atomically.
        unsafe { &*self.page.as_ptr().cast() }
    }

    pub fn raise(&self) {
        self.words()[0].store(1, Ordering::Release);
    }

    pub fn is_raised(&self) -> bool {
        self.words()[0].load(Ordering::Acquire) != 0
    }

    /// Notes that a call has been given up halfway.
    pub fn interrupt(&self) {
        self.words()[1].store(1, Ordering::Release);
    }

    pub fn has_interrupted(&self) -> bool {
        self.words()[1].load(Ordering::Acquire) != 0
    }

    /// The word as a context's kernels see it.
    pub fn view(&self, context: Context) -> Result<HostView, Error> {
        HostView::new(self.page.clone(), Some(context))
    }
}
