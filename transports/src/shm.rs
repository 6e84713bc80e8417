//! Inboxes in shared host memory, for host ranks and for GPUs that cannot reach each other.
//!
//! A communicator has one anonymous file on each host, with room for every pair there. It is passed by descriptor, so it
//! needs no /dev/shm and ends with its last user. Pages that nobody touches cost nothing.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use allfold_cuda::{Context, PinnedRange};
use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};

use crate::{Error, Layout, Route};

/// Makes the file, filled with zeros.
pub fn create(layout: &Layout, ranks: usize) -> std::io::Result<OwnedFd> {
    file("inboxes", ranks * layout.rank_bytes(ranks))
}

/// An anonymous file of zeros. Its purpose shows in /proc.
pub fn file(purpose: &str, bytes: usize) -> std::io::Result<OwnedFd> {
    let file = memfd_create(format!("allfold-{purpose}"), MemfdFlags::CLOEXEC)?;
    ftruncate(&file, bytes as u64)?;
    Ok(file)
}

/// Host memory as a rank's executor sees it.
pub struct HostView {
    // Declared first, so that it is unpinned before it is unmapped.
    pinned: Option<PinnedRange>,
    mapping: Arc<MmapRaw>,
}

impl HostView {
    pub(crate) fn new(mapping: Arc<MmapRaw>, context: Option<Context>) -> Result<Self, Error> {
        // SAFETY: the view keeps the mapping for as long as the pin.
        let pin = |context| unsafe { PinnedRange::new(context, mapping.as_mut_ptr(), mapping.len()) };
        Ok(Self { pinned: context.map(pin).transpose()?, mapping })
    }

    pub(crate) fn zeros(bytes: usize, context: Option<Context>) -> Result<Self, Error> {
        Self::new(Arc::new(MmapOptions::new().len(bytes).map_anon()?.into()), context)
    }

    /// Of the same memory.
    pub(crate) fn for_context(&self, context: Option<Context>) -> Result<Self, Error> {
        Self::new(self.mapping.clone(), context)
    }

    pub(crate) fn host_address(&self) -> u64 {
        self.mapping.as_ptr() as u64
    }

    pub fn address(&self) -> u64 {
        self.pinned.as_ref().map_or(self.host_address(), PinnedRange::address)
    }
}

/// Maps the inboxes of a pair, for the CPU or for a context. The route is good while the views live.
pub fn connect(
    file: &OwnedFd,
    layout: &Layout,
    ranks: usize,
    (rank, peer): (usize, usize),
    context: Option<Context>,
) -> Result<(Route, [HostView; 2]), Error> {
    let view = |owner: usize, writer: usize| {
        let offset = (owner * layout.rank_bytes(ranks)) as u64 + layout.inbox_offset(owner, writer);
        HostView::new(
            Arc::new(MmapOptions::new().offset(offset).len(layout.pair_bytes(rank, peer)).map_raw(file)?),
            context,
        )
    };
    let (inbox, outbox) = (view(rank, peer)?, view(peer, rank)?);
    Ok((Route { inbox: inbox.address(), outbox: outbox.address(), proxied: None }, [inbox, outbox]))
}
