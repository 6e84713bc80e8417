//! The word that ends a rank's waits.

use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};

use allfold_control::health::Sighting;
use allfold_cuda::Context;
use allfold_kernels::{AbortPage, TALLY_BITS};
use memmap2::{MmapOptions, MmapRaw};

use crate::shm::HostView;
use crate::{Error, Gate};

/// It has a page of host memory to itself, so that kernels can read it and raising it is a plain
/// store, which nothing in the driver can hold up. In the rest of the page an executor tells of its waits.
#[derive(Clone, Debug)]
pub struct AbortWord {
    page: Arc<MmapRaw>,
    gate: Arc<OnceLock<Gate>>,
}

impl AbortWord {
    pub fn new() -> std::io::Result<Self> {
        let page = Arc::new(MmapOptions::new().len(size_of::<AbortPage>()).map_anon()?.into());
        Ok(Self { page, gate: Arc::default() })
    }

    fn words(&self) -> &AbortPage {
        // SAFETY: the page is aligned, lives as long as `self`, and is only accessed atomically.
        unsafe { &*self.page.as_ptr().cast() }
    }

    pub fn raise(&self) {
        self.words().raised.store(1, Ordering::SeqCst);
        self.gate.get().into_iter().for_each(Gate::open);
    }

    /// Makes a raise open the rank's gate.
    pub fn guard(&self, gate: Gate) {
        _ = self.gate.set(gate);
    }

    pub fn is_raised(&self) -> bool {
        self.words().raised.load(Ordering::Acquire) != 0
    }

    /// Notes that a call has been given up halfway.
    pub fn interrupt(&self) {
        self.words().gave_up.store(1, Ordering::Release);
    }

    pub fn has_interrupted(&self) -> bool {
        self.words().gave_up.load(Ordering::Acquire) != 0
    }

    pub fn note_clash(&self, clash: u64) {
        self.words().clash.store(clash, Ordering::Release);
    }

    /// The digests of the rank's own call, and of another whose data has come.
    pub fn clash(&self) -> Option<[u32; 2]> {
        let clash = self.words().clash.load(Ordering::Acquire);
        (clash != 0).then_some([(clash >> 32) as u32, clash as u32])
    }

    /// What a kernel that waits has told since this was last asked, or the gate at which the stream still waits.
    pub fn take_sighting(&self) -> Option<Sighting> {
        let [tally, call] = &self.words().wait;
        let told = call.swap(0, Ordering::SeqCst);
        if self.gate.get().is_some_and(Gate::is_closed) {
            _ = call.compare_exchange(0, told, Ordering::SeqCst, Ordering::SeqCst);
        }
        let tally = tally.load(Ordering::Acquire);
        (told != 0).then_some(Sighting {
            collectives: tally % (1 << TALLY_BITS),
            digest: (tally >> TALLY_BITS) as u32,
            other_tasks: told as u32,
            call: (told >> 32) as u32,
        })
    }

    /// The word as a context's kernels see it.
    pub fn view(&self, context: Context) -> Result<HostView, Error> {
        HostView::new(self.page.clone(), Some(context))
    }
}
