//! The word that ends a rank's waits.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use allfold_cuda::Context;
use memmap2::{MmapOptions, MmapRaw};

use crate::Error;
use crate::shm::HostView;

/// It has a page of host memory to itself, so that kernels can read it and raising it is a plain
/// store, which nothing in the driver can hold up.
#[derive(Clone, Debug)]
pub struct AbortWord {
    page: Arc<MmapRaw>,
    failure: Arc<OnceLock<String>>,
}

impl AbortWord {
    pub fn new() -> std::io::Result<Self> {
        let page = Arc::new(MmapOptions::new().len(size_of::<u64>()).map_anon()?.into());
        Ok(Self { page, failure: Arc::default() })
    }

    fn word(&self) -> &AtomicU64 {
        // SAFETY: the page is aligned, lives as long as `self`, and is only accessed atomically.
        unsafe { AtomicU64::from_ptr(self.page.as_mut_ptr().cast()) }
    }

    pub fn raise(&self) {
        self.word().store(1, Ordering::Release);
    }

    /// Raises the word and logs why, unless it is raised already.
    pub fn fail(&self, reason: String) {
        if !self.is_raised() && self.failure.set(reason.clone()).is_ok() {
            log::error!("{reason}");
        }
        self.raise();
    }

    /// Why the word was raised, unless the user did that.
    pub fn failure(&self) -> Option<&str> {
        self.failure.get().map(String::as_str)
    }

    pub fn is_raised(&self) -> bool {
        self.word().load(Ordering::Acquire) != 0
    }

    /// The word as a context's kernels see it.
    pub fn view(&self, context: Context) -> Result<HostView, Error> {
        HostView::new(self.page.clone(), Some(context))
    }
}
