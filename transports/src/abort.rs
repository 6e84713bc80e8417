//! The word that ends a rank's waits.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use allfold_cuda::Context;
use memmap2::{MmapOptions, MmapRaw};

use crate::shm::HostView;
use crate::{Error, Gate};

/// It has a page of host memory to itself, so that kernels can read it and raising it is a plain
/// store, which nothing in the driver can hold up. In the next two words an executor says that it has given up a wait,
/// and that data of another call has come.
#[derive(Clone, Debug)]
pub struct AbortWord {
    page: Arc<MmapRaw>,
    gate: Arc<OnceLock<Gate>>,
}

impl AbortWord {
    pub fn new() -> std::io::Result<Self> {
        let page = Arc::new(MmapOptions::new().len(size_of::<[u64; 3]>()).map_anon()?.into());
        Ok(Self { page, gate: Arc::default() })
    }

    fn words(&self) -> &[AtomicU64; 3] {
        // SAFETY: the page is aligned, lives as long as `self`, and is only accessed atomically.
        unsafe { &*self.page.as_ptr().cast() }
    }

    pub fn raise(&self) {
        self.words()[0].store(1, Ordering::SeqCst);
        self.gate.get().into_iter().for_each(Gate::open);
    }

    /// Makes a raise open the rank's gate.
    pub fn guard(&self, gate: Gate) {
        _ = self.gate.set(gate);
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

    pub fn note_clash(&self, clash: u64) {
        self.words()[2].store(clash, Ordering::Release);
    }

    /// The digests of the rank's own call, and of another whose data has come.
    pub fn clash(&self) -> Option<[u32; 2]> {
        let clash = self.words()[2].load(Ordering::Acquire);
        (clash != 0).then_some([(clash >> 32) as u32, clash as u32])
    }

    /// The word as a context's kernels see it.
    pub fn view(&self, context: Context) -> Result<HostView, Error> {
        HostView::new(self.page.clone(), Some(context))
    }
}
