//! The start and the end of a rank's proxies.
//!
//! A send is over, for its caller, once its data is in the outbox. So proxies deliver what they hold before they
//! end, also when the process exits with its communicators alive.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, MutexGuard};

use allfold_control::health::Health;
use allfold_control::net::{BackgroundThread, BackgroundThreads, Contact, Endpoint};

use super::collnet::{Rail, Reducer};
use super::mirror::Mirror;
use super::nics::WireSource;
use super::proxy::{Pace, Proxy};
use super::signals::{IS_EXITING, NewLinks, Signals, Unconnected};
use super::{Buffers, Connectors, Nics, near};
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
    rank: usize,
    running: Vec<Arc<BackgroundThread>>,
    waker: Waker,
    /// Where the buffers are made, and whether that may be outside the thread's affinity.
    cpus: (Option<Vec<usize>>, bool),
    waits_for_kernels: bool,
    links: Mutex<Links>,
}

struct Links {
    buffers: Vec<Buffers>,
    source: WireSource,
    /// Those that were not made at init.
    opened: BTreeSet<(usize, Traffic)>,
}

/// Tells a rank's proxies that work is coming. It costs a system call only if they sleep.
#[derive(Clone, Default)]
pub struct Waker(Vec<Arc<Signals>>);

impl Waker {
    /// A bit for each.
    pub const ALL_STRIPES: u64 = u64::MAX;

    pub fn wake(&self, stripes: u64) {
        self.0.iter().enumerate().filter(|(stripe, _)| stripes >> stripe & 1 == 1).for_each(|it| it.1.wake());
    }

    /// Those that carry the first so many channels between two ranks.
    pub fn stripes(&self, ranks: [usize; 2], channels: usize) -> u64 {
        (0..channels.min(self.0.len())).fold(0, |all, channel| all | 1 << self.stripe(ranks, channel))
    }

    /// Small calls use channel 0 only, which lies in another stripe for each pair.
    fn stripe(&self, [a, b]: [usize; 2], channel: usize) -> usize {
        (channel + a + b) % self.0.len()
    }
}

impl Proxies {
    /// Starts a proxy for each stripe, with links to some peers. Every rank must have as many stripes. The context must be current.
    pub fn start(
        nics: Nics,
        (stripes, ignores_affinity): (Vec<Stripe>, bool),
        peers: &[(usize, Arc<Layout>)],
        abort: &AbortWord,
        health: &Arc<Health>,
    ) -> Result<(Self, Connectors), Error> {
        let (rank, signals) =
            (health.rank(), stripes.iter().map(|it| Signals::new(it.endpoint.bell().clone()).into()));
        let paces = Vec::from_iter(stripes.iter().map(|_| Pace::new(&nics)));
        let source = WireSource::new(nics, rank, health.host_timeout());
        let mut proxies = Self {
            rank,
            running: Vec::new(),
            waker: Waker(signals.collect()),
            cpus: (stripes[0].cpus.clone(), ignores_affinity),
            waits_for_kernels: false,
            links: Links { buffers: Vec::new(), source, opened: BTreeSet::new() }.into(),
        };
        let connectors = proxies.add(&mut proxies.lock(), peers, true)?;
        for (stripe, (Stripe { endpoint, contacts, cpus }, pace)) in
            stripes.into_iter().zip(paces).enumerate()
        {
            let (signals, endpoint) =
                (proxies.waker.0[stripe].clone(), endpoint.persistent(health.host_timeout()));
            let proxy =
                Proxy::new(stripe, endpoint, contacts, signals.clone(), abort.clone(), health.clone(), pace);
            proxies.waits_for_kernels = proxy.waits_for_kernels();
            let start = || THREADS.start(|| proxy.run(), move || signals.close());
            proxies.running.push(near(cpus.as_deref(), ignores_affinity, start).map_err(Error::Network)?);
        }
        Ok((proxies, connectors))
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
        let mut layouts = BTreeMap::new();
        let mut of = |traffic| {
            Arc::clone(layouts.entry(traffic).or_insert_with(|| Arc::new(layout.proxied(&[traffic]))))
        };
        let (peers, mut known) =
            (Vec::from_iter(links.iter().map(|&(peer, traffic)| (peer, of(traffic)))), self.lock());
        let connectors = self.add(&mut known, &peers, has_kernels)?;
        known.opened.extend(links);
        Ok(connectors)
    }

    /// Makes the rank's wide link to itself, which leads through the network. The context must be current.
    pub fn open_collnet(&self, rail: Rail, layout: &Layout) -> Result<Connectors, Error> {
        let (link, mut known) = ([(self.rank, Arc::new(layout.proxied(&[Traffic::Wide])))], self.lock());
        let (context, on_gpu) =
            (known.source.nics.context, known.source.nics.reach_gpu && rail.reaches_gpus());
        let buffers = near(self.cpus.0.as_deref(), self.cpus.1, || Buffers::new(&link, context, on_gpu))?;
        // SAFETY: the buffers are dropped after the thread has ended.
        let (reducer, connectors) = unsafe { Reducer::new(rail, &buffers) }.map_err(Error::Network)?;
        known.buffers.push(buffers);
        known.opened.insert((self.rank, Traffic::Wide));
        let signals = &self.waker.0[self.waker.stripe([self.rank; 2], 0)];
        signals.setup().reducer = Some(reducer);
        signals.wake();
        Ok(connectors)
    }

    fn add(
        &self,
        links: &mut Links,
        peers: &[(usize, Arc<Layout>)],
        may_be_awaited: bool,
    ) -> Result<Connectors, Error> {
        let (buffers, wires) = near(self.cpus.0.as_deref(), self.cpus.1, || links.source.wire(peers))?;
        for (stripe, (signals, wires)) in self.waker.0.iter().zip(wires).enumerate() {
            let mirrors = buffers.proxy_routes().map(|(peer, layout, route)| {
                let wanted = |channel| self.waker.stripe([self.rank, peer], channel) == stripe;
                // SAFETY: the buffers are dropped after the thread has ended.
                (peer, layout.first_traffic(), unsafe { Mirror::new(layout, route, wanted) })
            });
            let is_awaited = may_be_awaited && wires.own.waits_for_kernels();
            signals.add(NewLinks {
                wires,
                mirrors: mirrors.filter(|it| it.2.queues() > 0).collect(),
                is_awaited,
            });
        }
        let connectors = buffers.connectors();
        links.buffers.push(buffers);
        Ok(connectors)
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
        // A plugin must end in a thread that has the context, so the proxies are the last to hold it.
        self.lock().source.nics.ports.clear();
        THREADS.finish(&self.running);
    }
}
