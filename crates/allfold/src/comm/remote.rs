//! A rank's links to other domains, as its calls see them. Those for one-sided calls, and in a sparse job all, are made by the first call
//! that needs them.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use allfold_cuda::Stream;
use allfold_exec::cpu::Backoff;
use allfold_kernels::Connector;
use allfold_transports::net::{Proxies, Waker};
use allfold_transports::{Layout, Traffic};

use crate::error::{ErrorKind, Result, ensure};
use crate::state::agreement::Agreement;
use crate::state::interrupt::Interrupts;
use crate::state::monitor::Monitor;
use crate::state::resources::Resources;

/// Each leads to a peer, and is for one kind of traffic.
pub type Links = BTreeSet<(usize, Traffic)>;

/// Its id, and the stripes that its calls use.
type Capture = (Option<u64>, Arc<AtomicU64>);

/// Its owner must keep the rank's resources.
#[derive(Clone)]
pub struct RemoteLinks {
    proxies: Weak<Proxies>,
    waker: Waker,
    latest_capture: Arc<Mutex<Capture>>,
    layout: Layout,
    agreement: Agreement,
    /// How long a peer may take to connect.
    timeout: Duration,
}

impl RemoteLinks {
    pub fn new(resources: &Resources, layout: &Layout, agreement: Agreement, timeout: Duration) -> Self {
        let proxies = resources.proxies.as_ref();
        let (proxies, waker) = proxies.map(|it| (Arc::downgrade(it), it.waker())).unwrap_or_default();
        Self { proxies, waker, latest_capture: Arc::default(), layout: layout.clone(), agreement, timeout }
    }

    fn proxies(&self) -> Arc<Proxies> {
        self.proxies.upgrade().expect("a job of several domains has proxies, and the resources keep them")
    }

    /// Tells the rank's proxies that there may be data to carry.
    pub fn wake(&self) {
        self.waker.wake(Waker::ALL_STRIPES);
    }

    /// Those that carry so many channels of a link, each as a bit.
    pub fn stripes(&self, ranks: [usize; 2], channels: usize) -> u64 {
        self.waker.stripes(ranks, channels)
    }

    /// Wakes the proxies of some stripes before work goes on a stream. If that is captured, one node of the graph does so at each launch.
    ///
    /// That node takes a second hardware queue, in which the kernel of a sibling on the same GPU could get stuck. So a rank that
    /// `has_siblings` does without.
    pub fn wake_for(
        &self,
        stripes: u64,
        stream: Stream,
        capture: Option<u64>,
        has_siblings: impl Fn() -> bool,
    ) -> Result<()> {
        let Some(id) = capture else {
            self.waker.wake(stripes);
            return Ok(());
        };
        let mut latest = self.latest_capture.lock().expect("nothing panics under this lock");
        if latest.0 != Some(id) {
            *latest = (Some(id), Arc::default());
            let (waker, stripes) = (self.waker.clone(), latest.1.clone());
            let wake = move || waker.wake(stripes.load(Ordering::Relaxed));
            stream
                .capture()?
                .filter(|_| !has_siblings())
                .map(|capture| capture.run_at_launch(wake))
                .transpose()?;
        }
        latest.1.fetch_or(stripes, Ordering::Relaxed);
        Ok(())
    }

    pub fn gpu_bytes(&self) -> usize {
        self.proxies.upgrade().map_or(0, |it| it.gpu_bytes())
    }

    pub fn are_made_on_first_use(&self) -> bool {
        self.agreement.is_sparse
    }

    pub fn lacking(&self, links: impl Iterator<Item = (usize, Traffic)>) -> Links {
        self.proxies().lacking(links)
    }

    /// If so, the rank's kernels must have ended before links are opened, and no other may start until they are connected.
    pub fn wait_for_kernels(&self) -> bool {
        self.proxies().waits_for_kernels()
    }

    /// Gives pairs of connectors with their places in the table. The rank's context must be current.
    pub fn open(&self, links: Links) -> Result<Vec<(usize, [Connector; 2])>> {
        Ok(self.proxies().open(&self.layout, links, self.agreement.host_ranks < self.agreement.ranks)?)
    }

    /// Returns at once unless the links [wait for kernels](Self::wait_for_kernels). Then their peers must open them too.
    pub fn await_connections(&self, monitor: &Monitor) -> Result<()> {
        let (rank, proxies) = (monitor.health().rank(), self.proxies());
        self.wait(monitor, || {
            let unconnected =
                proxies.unconnected().map_err(|why| ErrorKind::System.error(format!("rank {rank} {why}")))?;
            Ok(unconnected
                .map(|it| format!("rank {} to make the first call that needs a link between them", it.peer)))
        })
    }

    /// `awaited` says for what the rank still waits.
    pub fn wait(&self, monitor: &Monitor, awaited: impl Fn() -> Result<Option<String>>) -> Result<()> {
        let (start, mut backoff, mut interrupts) =
            (Instant::now(), Backoff::default(), Interrupts::default());
        while let Some(what) = awaited()? {
            monitor.check().and_then(|()| interrupts.check())?;
            ensure!(
                start.elapsed() < self.timeout,
                System,
                "rank {} has waited {} s for {what}, as a net plugin needs that (see ALLFOLD_TIMEOUT)",
                monitor.health().rank(),
                self.timeout.as_secs()
            );
            backoff.pause();
        }
        Ok(())
    }
}
