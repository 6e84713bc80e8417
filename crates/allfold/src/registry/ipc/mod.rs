//! Which of a rank's buffers its peers may read in place, outside windows, and for how long.
//!
//! Within one process that takes only an address. Between processes the peers [map the
//! allocation](allfold_transports::ipc), for as long as the program's handle, a graph, the cache or a call that is being
//! launched holds its registration.
//!
//! By default peers read only memory of `cuMemCreate`, which stays while they can reach it and is unmapped without a wait
//! for kernels. Neither holds for memory of `cudaMalloc`, so the user must ask for that.

mod cache;
mod export;
mod exporter;

use std::ops::Range;
use std::sync::Arc;

use allfold_control::Bootstrap;
use allfold_cuda::{Context, plain_allocation};
use allfold_kernels::{IS_IPC, Offer};
use allfold_transports::p2p::PeerArena;

use self::exporter::Exporter;
pub use self::exporter::{IpcRegistration, Owner};
use super::memory::Readers;
use crate::error::Result;
use crate::op::work::Work;
use crate::settings::IpcSettings;
use crate::state::monitor::Monitor;
use crate::state::resources::Resources;

/// The kind is the same on all ranks.
pub(crate) enum Ipc {
    InProcess { context: Context, readers: Arc<Readers>, legacy: bool },
    Across(Box<Exporter>),
}

impl Ipc {
    /// For GPU ranks with P2P between all. `None` if a process has several of them but not all, since a registration is
    /// mapped by every peer, and legacy IPC does not work within a process.
    pub fn agree(
        owner: Owner,
        settings: IpcSettings,
        resources: &mut Resources,
        bootstrap: &mut Bootstrap,
    ) -> Result<Option<Self>> {
        let context = owner.context;
        let siblings =
            resources.arenas.peers.iter().filter(|it| matches!(it.1, PeerArena::Sibling(_))).count();
        let all = bootstrap.all_gather((siblings, settings))?;
        if all.iter().all(|(siblings, it)| siblings + 1 == all.len() && it.in_process) {
            let readers = Readers::new(owner.abort);
            resources.kept.push(readers.clone());
            return Ok(Some(Self::InProcess { context, readers, legacy: settings.legacy }));
        } else if !all
            .iter()
            .all(|(siblings, it)| *siblings == 0 && (it.captured || it.registered || it.cache > 0))
        {
            return Ok(None);
        }
        Ok(Some(Self::Across(Exporter::start(owner, all.len(), settings, resources, bootstrap)?.into())))
    }

    /// For a buffer of the work. `held` must be kept until the rank's event follows the work.
    pub fn offer(&self, buffer: Range<u64>, work: &Work, held: &mut Vec<IpcRegistration>) -> Result<Offer> {
        match self {
            Self::Across(exporter) => exporter.offer(&buffer, work, held),
            Self::InProcess { context, readers, legacy } => {
                let is_open = readers.admit(&buffer, context.device())
                    || (*legacy && plain_allocation(*context, buffer.start)?.is_some());
                Ok(Offer { word: if is_open { IS_IPC | buffer.start } else { 0 }, ..Offer::default() })
            }
        }
    }

    /// Lets the peers read a buffer in place, if that is possible and needs asking for. It waits for none of them.
    pub fn register(&self, buffer: Range<u64>) -> Result<Option<IpcRegistration>> {
        let Self::Across(exporter) = self else { return Ok(None) };
        exporter.register(&buffer)
    }

    /// Ends a registration, and waits until the peers have unmapped the buffer or are gone. It does not wait if a graph or
    /// another registration keeps the buffer mapped, or once the communicator has failed.
    pub fn deregister(&self, registration: IpcRegistration, monitor: &Monitor) -> Result<()> {
        let Self::Across(exporter) = self else { return Ok(()) };
        exporter.deregister(registration, monitor)
    }
}
