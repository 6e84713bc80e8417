//! The memory of a communicator's ranks in this process, and its release.
//!
//! Freeing GPU memory waits for every running kernel, and holds up launches meanwhile. A sibling's
//! kernel may be waiting for just such a launch. So ranks leave their memory here, and it is freed
//! after the last of them and the last graph that captured a call, on a thread of its own.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak, mpsc};
use std::time::Duration;

use allfold_control::UniqueId;
use allfold_control::health::Watchdog;
use allfold_control::net::Reservation;
use allfold_cuda::{Context, Stream, relax_capture_mode};
use allfold_exec::gpu::{Events, Executor};
use allfold_transports::ipc::Importer;
use allfold_transports::net::Proxies;
use allfold_transports::net::one_sided::Exposed;
use allfold_transports::shm::HostView;

use super::arenas::Arenas;
use crate::error::Result;

/// How long the last owner waits for the release. It goes on afterwards.
const PATIENCE: Duration = Duration::from_millis(500);

/// What one rank's executor uses.
#[derive(Default)]
pub struct Resources {
    pub events: Option<Arc<Events>>,
    /// The name of what its proxies use.
    pub transport: Option<String>,
    /// Others have it only weakly.
    pub proxies: Option<Arc<Proxies>>,
    /// Declared after the proxies, so that its leave message follows the rank's last data.
    pub watchdog: Option<Watchdog>,
    /// None if it shares its connections.
    pub descriptors: Option<Reservation>,
    pub importer: Option<Importer>,
    pub executor: Option<Arc<Executor>>,
    /// Others have them only weakly.
    pub arenas: Arc<Arenas>,
    pub views: Vec<HostView>,
    /// Of the multicast scratch, which is among the kept.
    pub scratch_bytes: usize,
    /// Whatever else the ranks' kernels may use.
    pub kept: Vec<Arc<dyn Send + Sync>>,
}

impl Resources {
    /// If other hosts can make one-sided calls, the windows that they reach.
    pub fn exposed(&self) -> Option<Arc<Exposed>> {
        self.proxies.as_ref()?.exposed()
    }

    /// Without those of the proxies, which may grow.
    pub fn gpu_bytes(&self) -> usize {
        self.arenas.bytes() + self.executor.as_ref().map_or(0, |it| it.bytes()) + self.scratch_bytes
    }
}

/// Those of all of a communicator's ranks in this process.
pub struct SharedResources(Mutex<Vec<Resources>>);

impl SharedResources {
    pub fn of(id: UniqueId) -> Arc<Self> {
        static ALL: Mutex<Vec<(UniqueId, Weak<SharedResources>)>> = Mutex::new(Vec::new());
        let mut all = ALL.lock().expect("the list is never left half changed");
        all.retain(|(_, shared)| shared.strong_count() > 0);
        let known = all.iter().filter(|(known, _)| *known == id).find_map(|(_, shared)| shared.upgrade());
        known.unwrap_or_else(|| {
            let shared = Arc::new(Self(Mutex::default()));
            all.push((id, Arc::downgrade(&shared)));
            shared
        })
    }

    pub fn ranks_in(&self, context: Context) -> usize {
        let all = self.0.lock().expect("the list is never left half changed");
        all.iter().flat_map(|it| &it.executor).filter(|it| it.context() == context).count()
    }

    /// Empty resources for one rank, which pass to these when they are dropped.
    pub fn pending(&self) -> PendingResources<'_> {
        PendingResources(self, Resources::default())
    }
}

impl Drop for SharedResources {
    fn drop(&mut self) {
        let all = std::mem::take(self.0.get_mut().expect("the list is never left half changed"));
        release(all.iter().flat_map(|resources| resources.events.clone()).collect(), all, true);
    }
}

/// Drops `memory` on a thread of its own, once the work of the events' ranks has ended.
pub fn release(events: Vec<Arc<Events>>, memory: impl Send + 'static, waits: bool) {
    let (done, wait) = mpsc::channel::<()>();
    let release = move || {
        // A failure means that the context is broken, so that its kernels have ended.
        events.into_iter().for_each(|events| _ = events.latest.synchronize());
        drop((memory, done));
    };
    _ = std::thread::Builder::new().name("allfold-release".into()).spawn(|| relax_capture_mode(release));
    _ = wait.recv_timeout(if waits { PATIENCE } else { Duration::ZERO });
}

/// The latest capture that keeps some value.
#[derive(Default)]
pub struct GraphOwner(AtomicU64);

impl GraphOwner {
    /// Makes the graph that the stream is captured into, if there is one, keep the value.
    pub fn keep<T: Send + Sync + 'static>(
        &self,
        value: &Arc<T>,
        capture: Option<u64>,
        stream: Stream,
    ) -> Result<()> {
        if capture.is_some_and(|id| self.0.swap(id, Ordering::Relaxed) != id) {
            stream.capture()?.map(|capture| capture.keep(value.clone())).transpose()?;
        }
        Ok(())
    }
}

/// A rank's resources while init adds to them.
pub struct PendingResources<'a>(&'a SharedResources, Resources);

impl Deref for PendingResources<'_> {
    type Target = Resources;

    fn deref(&self) -> &Resources {
        &self.1
    }
}

impl DerefMut for PendingResources<'_> {
    fn deref_mut(&mut self) -> &mut Resources {
        &mut self.1
    }
}

impl Drop for PendingResources<'_> {
    fn drop(&mut self) {
        self.0.0.lock().expect("the list is never left half changed").push(std::mem::take(&mut self.1));
    }
}
