//! The start and the end of a rank's proxies.
//!
//! A send is over, for its caller, once its data is in the outbox. So proxies deliver what they hold before they
//! end, also when the process exits with its communicators alive.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, MutexGuard};

use allfold_control::health::Health;
use allfold_control::net::{BackgroundThread, BackgroundThreads, Contact, Endpoint};

use super::collnet::Rail;
use super::links::Links;
use super::nics::WireSource;
use super::one_sided::{Exposed, Target};
use super::proxy::{Pace, Proxy};
use super::signals::{IS_EXITING, Signals, Unconnected};
use super::{Buffers, Connectors, Nics, Waker, near};
use crate::{AbortWord, Error, Layout, Traffic};

/// What one proxy needs.
pub struct Stripe {
    pub endpoint: Endpoint,
    /// For each rank, the endpoint of its proxy of the same number.
    pub contacts: Vec<Contact>,
    /// Those near its NIC.
    pub cpus: Option<Vec<usize>>,
}

/// A rank's watchdog has started before its proxies, so at exit it announces the leave after them.
static THREADS: BackgroundThreads = BackgroundThreads::new("allfold-proxy", finish_all);

extern "C" fn finish_all() {
    IS_EXITING.store(true, Ordering::SeqCst);
    THREADS.finish_all();
}

pub struct Proxies {
    running: Vec<Arc<BackgroundThread>>,
    waker: Waker,
    waits_for_kernels: bool,
    /// Unless its wires are a plugin's, which cannot be connected while kernels run.
    target: Option<Arc<Target>>,
    /// The proxies have them only weakly.
    links: Arc<Mutex<Links>>,
}

impl Proxies {
    /// Starts a proxy for each stripe, with links to some peers. Every rank must have as many stripes. The context must be current.
    pub fn start(
        nics: Nics,
        (stripes, ignores_affinity): (Vec<Stripe>, bool),
        (layout, peers): (&Layout, &[(usize, Arc<Layout>)]),
        abort: &AbortWord,
        health: &Arc<Health>,
    ) -> Result<(Self, Connectors), Error> {
        let (rank, waker) = (
            health.rank(),
            Waker(stripes.iter().map(|it| Signals::new(it.endpoint.bell().clone()).into()).collect()),
        );
        let paces = Vec::from_iter(stripes.iter().map(|_| Pace::new(&nics)));
        let is_built_in = nics.uses_verbs || nics.ports.is_empty();
        let target = is_built_in.then(|| Target::new(layout, nics.context).map(Arc::new)).transpose()?;
        let mut links = Links {
            rank,
            waker: waker.clone(),
            cpus: (stripes[0].cpus.clone(), ignores_affinity),
            buffers: Vec::new(),
            source: WireSource::new(nics, rank, health.host_timeout()),
            opened: BTreeSet::new(),
            target: target.clone().map(|it| (it, layout.proxied(&[Traffic::Access]).into())),
        };
        let connectors = links.add(peers, true)?;
        let mut proxies = Self {
            running: Vec::new(),
            waker,
            waits_for_kernels: false,
            target,
            links: Arc::new(links.into()),
        };
        for (number, (stripe, pace)) in stripes.into_iter().zip(paces).enumerate() {
            let Stripe { endpoint, contacts, cpus } = stripe;
            let (signals, endpoint) =
                (proxies.waker.0[number].clone(), endpoint.persistent(health.host_timeout()));
            let shared = (signals.clone(), Arc::downgrade(&proxies.links));
            let proxy = Proxy::new(number, endpoint, contacts, shared, abort.clone(), health.clone(), pace);
            proxies.waits_for_kernels = proxy.waits_for_kernels();
            let start = || THREADS.start(|| proxy.run(), move || signals.close());
            proxies.running.push(near(cpus.as_deref(), ignores_affinity, start).map_err(Error::Network)?);
        }
        Ok((proxies, connectors))
    }

    /// The windows that other hosts reach, if they can make one-sided calls. That is the same on all ranks.
    pub fn exposed(&self) -> Option<Arc<Exposed>> {
        self.target.as_ref().map(|it| it.exposed.clone())
    }

    /// For signals from and to ranks of other hosts.
    pub fn signal_connectors(&self, peers: impl Iterator<Item = usize>) -> Connectors {
        self.target.as_ref().map(|it| it.signal_connectors(peers)).unwrap_or_default()
    }

    fn lock(&self) -> MutexGuard<'_, Links> {
        self.links.lock().expect("nothing panics under this lock")
    }

    /// See [`Wire::waits_for_kernels`](super::Wire::waits_for_kernels).
    pub fn waits_for_kernels(&self) -> bool {
        self.waits_for_kernels
    }

    /// Those of the links, each to a peer and for a kind of traffic, that have not been opened.
    pub fn lacking(&self, links: impl Iterator<Item = (usize, Traffic)>) -> BTreeSet<(usize, Traffic)> {
        let known = self.lock();
        links.filter(|link| !known.opened.contains(link)).collect()
    }

    /// Makes such links. Data waits at its sender until the receiver has opened them too. If the job `has_kernels` and the wire waits
    /// for them, no kernel may run until nothing is [unconnected](Self::unconnected). The context must be current.
    pub fn open(
        &self,
        layout: &Layout,
        links: BTreeSet<(usize, Traffic)>,
        has_kernels: bool,
    ) -> Result<Connectors, Error> {
        self.lock().open(layout, links, has_kernels)
    }

    /// Makes the rank's wide link to itself, which leads through the network. The context must be current.
    pub fn open_collnet(&self, rail: Rail, layout: &Layout) -> Result<Connectors, Error> {
        self.lock().open_collnet(rail, layout)
    }

    /// What must still be waited for. An error's text follows the rank's name.
    pub fn unconnected(&self) -> Result<Option<Unconnected>, String> {
        let parts = self.waker.0.iter().map(|signals| signals.unconnected());
        Ok(Unconnected::sum(parts.collect::<Result<Vec<_>, _>>()?.into_iter().flatten()))
    }

    pub fn gpu_bytes(&self) -> usize {
        self.lock().buffers.iter().map(Buffers::gpu_bytes).sum()
    }

    pub fn waker(&self) -> Waker {
        self.waker.clone()
    }
}

impl Drop for Proxies {
    fn drop(&mut self) {
        let mut links = self.lock();
        links.target = None;
        // A plugin must end in a thread that has the context, so the proxies are the last to hold it.
        links.source.nics.ports.clear();
        drop(links);
        THREADS.finish(&self.running);
    }
}
