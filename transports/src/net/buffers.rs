//! The memory of a rank's links to other hosts.

use std::sync::Arc;

use allfold_cuda::{Context, DeviceMemory};
use allfold_kernels::Connector;

use crate::layout::LARGEST_PAGE;
use crate::shm::HostView;
use crate::{Error, Layout, Route};

/// The copies of the inboxes that a rank shares with some remote peers: for each, its own and then the peer's.
pub struct Buffers {
    /// Each with the layout of its pair.
    pub(super) peers: Vec<(usize, Arc<Layout>)>,
    pub(super) context: Option<Context>,
    counters: HostView,
    pub(super) slots: Slots,
}

pub(super) enum Slots {
    Host(HostView),
    /// For a NIC that reaches the GPU.
    Gpu(DeviceMemory),
}

impl Buffers {
    /// `context` is that of the rank. Only with it can the slots be `on_gpu`.
    pub fn new(
        peers: &[(usize, Arc<Layout>)],
        context: Option<Context>,
        on_gpu: bool,
    ) -> Result<Self, Error> {
        let host = |bytes| HostView::zeros(bytes, context);
        let bytes = both_ways(peers, Layout::inbox_bytes);
        let slots = match context.filter(|_| on_gpu) {
            Some(context) => Slots::Gpu(DeviceMemory::new(context, bytes)?),
            None => Slots::Host(host(bytes)?),
        };
        Ok(Self {
            peers: peers.into(),
            context,
            counters: host(both_ways(peers, Layout::counter_bytes))?,
            slots,
        })
    }

    pub(super) fn gpu_bytes(&self) -> usize {
        if let Slots::Gpu(memory) = &self.slots { memory.bytes() } else { 0 }
    }

    /// They are good while the buffers live.
    pub(super) fn connectors(&self) -> Vec<(usize, [Connector; 2])> {
        let slots = match &self.slots {
            Slots::Host(view) => view.address(),
            Slots::Gpu(memory) => memory.address(),
        };
        let routes = self.routes_from(slots, self.counters.address());
        routes.flat_map(|(peer, layout, route)| layout.connectors(peer, route)).collect()
    }

    /// As the CPU and the NIC see them.
    pub fn proxy_routes(&self) -> impl Iterator<Item = (usize, &Layout, Route)> {
        self.routes_from(self.slot_range().0, self.counters.host_address())
    }

    pub(super) fn slot_range(&self) -> (u64, usize) {
        let address = match &self.slots {
            Slots::Host(view) => view.host_address(),
            Slots::Gpu(memory) => memory.address(),
        };
        (address, both_ways(&self.peers, Layout::inbox_bytes))
    }

    fn routes_from(
        &self,
        mut slots: u64,
        mut counters: u64,
    ) -> impl Iterator<Item = (usize, &Layout, Route)> {
        self.peers.iter().map(move |(peer, layout)| {
            let pair = |next: &mut u64, bytes: usize| {
                [(); 2].map(|()| std::mem::replace(next, *next + bytes as u64))
            };
            let [inbox, outbox] = pair(&mut slots, layout.inbox_bytes());
            (
                *peer,
                &**layout,
                Route { inbox, outbox, proxied: Some(pair(&mut counters, layout.counter_bytes())) },
            )
        })
    }
}

/// With no peers there is still a page, on which a port can be tested.
fn both_ways(peers: &[(usize, Arc<Layout>)], bytes: fn(&Layout) -> usize) -> usize {
    peers.iter().map(|(_, layout)| 2 * bytes(layout)).sum::<usize>().max(LARGEST_PAGE)
}
