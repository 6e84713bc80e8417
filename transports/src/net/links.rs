//! Makes a rank's links to other hosts, and hands them to its proxies.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::collnet::{Rail, Reducer};
use super::mirror::Mirror;
use super::nics::WireSource;
use super::one_sided::{Server, Target};
use super::signals::NewLinks;
use super::{Buffers, Connectors, Waker, near};
use crate::{Error, Layout, Traffic};

/// It must be dropped after the proxies have ended.
pub(super) struct Links {
    pub rank: usize,
    pub waker: Waker,
    /// Where the buffers are made, and whether that may be outside the thread's affinity.
    pub cpus: (Option<Vec<usize>>, bool),
    pub buffers: Vec<Buffers>,
    pub source: WireSource,
    /// Those that were not made at init.
    pub opened: BTreeSet<(usize, Traffic)>,
    /// While it takes one-sided calls, with the layout of their links.
    pub target: Option<(Arc<Target>, Arc<Layout>)>,
}

impl Links {
    fn near<T>(cpus: &(Option<Vec<usize>>, bool), body: impl FnOnce() -> T) -> T {
        near(cpus.0.as_deref(), cpus.1, body)
    }

    pub fn open(
        &mut self,
        layout: &Layout,
        links: BTreeSet<(usize, Traffic)>,
        has_kernels: bool,
    ) -> Result<Connectors, Error> {
        let mut layouts = BTreeMap::new();
        let mut of = |traffic| {
            Arc::clone(layouts.entry(traffic).or_insert_with(|| Arc::new(layout.proxied(&[traffic]))))
        };
        let connectors =
            self.add(&Vec::from_iter(links.iter().map(|&(peer, traffic)| (peer, of(traffic)))), has_kernels)?;
        self.opened.extend(links);
        Ok(connectors)
    }

    pub fn open_collnet(&mut self, rail: Rail, layout: &Layout) -> Result<Connectors, Error> {
        let link = [(self.rank, Arc::new(layout.proxied(&[Traffic::Wide])))];
        let (context, on_gpu) = (self.source.nics.context, self.source.nics.reach_gpu && rail.reaches_gpus());
        let buffers = Self::near(&self.cpus, || Buffers::new(&link, context, on_gpu))?;
        // SAFETY: the buffers are dropped after the thread has ended.
        let (reducer, connectors) = unsafe { Reducer::new(rail, &buffers) }.map_err(Error::Network)?;
        self.buffers.push(buffers);
        self.opened.insert((self.rank, Traffic::Wide));
        let signals = &self.waker.0[self.waker.stripe([self.rank; 2], 0)];
        signals.setup().reducer = Some(reducer);
        signals.wake();
        Ok(connectors)
    }

    /// Makes the far end of a peer's link for one-sided calls, unless it is there. That needs no call into CUDA.
    pub fn open_service(&mut self, peer: usize) -> Result<(), Error> {
        let Some((target, layout)) =
            self.target.clone().filter(|_| self.opened.insert((peer, Traffic::Service)))
        else {
            return Ok(());
        };
        let (buffers, mut wires) = Self::near(&self.cpus, || self.source.wire_for_cpu(&[(peer, layout)]))?;
        let stripe = self.waker.stripe([self.rank, peer], 0);
        // SAFETY: the buffers are as it asks, and are dropped after the thread has ended.
        let server = Some(unsafe { Server::new(target, &buffers) }?);
        let mirrors =
            self.mirrors(&buffers, stripe).map(|(peer, traffic, it)| (peer, traffic.facing(), it)).collect();
        self.waker.0[stripe].add(NewLinks {
            wires: wires.swap_remove(stripe),
            mirrors,
            server,
            is_awaited: false,
        });
        self.buffers.push(buffers);
        Ok(())
    }

    pub fn add(&mut self, peers: &[(usize, Arc<Layout>)], may_be_awaited: bool) -> Result<Connectors, Error> {
        let (buffers, wires) = Self::near(&self.cpus, || self.source.wire(peers))?;
        for (stripe, (signals, wires)) in self.waker.0.iter().zip(wires).enumerate() {
            let is_awaited = may_be_awaited && wires.own.waits_for_kernels();
            signals.add(NewLinks {
                wires,
                mirrors: self.mirrors(&buffers, stripe).collect(),
                server: None,
                is_awaited,
            });
        }
        let connectors = buffers.connectors();
        self.buffers.push(buffers);
        Ok(connectors)
    }

    /// A stripe's share of buffers that are to be kept.
    fn mirrors(&self, buffers: &Buffers, stripe: usize) -> impl Iterator<Item = (usize, Traffic, Mirror)> {
        let all = buffers.proxy_routes().map(move |(peer, layout, route)| {
            let wanted = |channel| self.waker.stripe([self.rank, peer], channel) == stripe;
            // SAFETY: the buffers are dropped after the thread has ended.
            (peer, layout.first_traffic(), unsafe { Mirror::new(layout, route, wanted) })
        });
        all.filter(|it| it.2.queues() > 0)
    }
}
