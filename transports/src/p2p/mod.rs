//! Inboxes in GPU memory, which peers write directly. A rank's inboxes are one allocation, its arena.
//!
//! A rank may leave while a slower peer still stores credits there. So an arena comes from `cuMemCreate`, which CUDA keeps
//! until its last mapping has gone, and other processes map it by descriptor. Ranks of one process share its address, and
//! those on other hosts of an NVLink domain map it by fabric handle.

mod legacy;

use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak};

use allfold_cuda::{AddressRange, Context, Exported, FabricHandle, ImportedMemory, IpcHandle, Stream};
use serde::{Deserialize, Serialize};

use self::legacy::LegacyMemory;
use crate::{Error, Layout, Route};

/// The arenas of this process.
fn arenas() -> MutexGuard<'static, Vec<Weak<Arena>>> {
    static ALL: Mutex<Vec<Weak<Arena>>> = Mutex::new(Vec::new());
    ALL.lock().expect("the list is never left half changed")
}

/// A rank's inboxes.
pub struct Arena {
    memory: Memory,
    context: Context,
    offer: Offer,
}

enum Memory {
    Shareable(AddressRange),
    Legacy(LegacyMemory),
}

/// What a peer needs to reach an arena, beside the descriptor.
#[derive(Clone, Serialize, Deserialize)]
pub struct Offer {
    /// The name of the process's first arena. A process id is not unique among containers.
    process: [u8; 16],
    /// Unique among all processes.
    name: [u8; 16],
    bytes: usize,
    /// For legacy IPC: the handle, or why there is none.
    handle: Option<Result<[[u8; 32]; 2], String>>,
    /// For other hosts: the handle, or why there is none.
    fabric: Result<FabricHandle, String>,
}

/// How far an arena's peers may be.
#[derive(Clone, Copy, PartialEq)]
pub enum Sharing {
    /// On its host, with legacy IPC only.
    Legacy,
    Host,
    /// Also on other hosts. If the driver refuses that, only those find that they cannot reach it.
    Fabric,
}

impl Offer {
    /// Whether its arena can give up its memory and keep its address.
    pub fn can_be_released(&self) -> bool {
        self.handle.is_none()
    }

    /// If so, the one's owner needs no descriptor to reach the other.
    pub fn is_in_process_of(&self, other: &Self) -> bool {
        self.process == other.process
    }
}

impl Arena {
    /// Allocates the arena, and waits while `stream` clears it. Also gives the descriptor for peers in other processes,
    /// which the caller closes once it has passed it on.
    pub fn new(
        context: Context,
        bytes: usize,
        sharing: Sharing,
        stream: Stream,
    ) -> Result<(Arc<Self>, OwnedFd), Error> {
        static PROCESS: OnceLock<[u8; 16]> = OnceLock::new();
        let shareable = sharing != Sharing::Legacy && context.device().shares_memory_by_descriptor()?;
        let mut fabric = Err("its inboxes have no fabric handle".into());
        let mut allocate = || {
            let for_fabric = || {
                let (range, descriptor) = allocate_shareable(context, bytes, true)?;
                allfold_cuda::export_to_fabric(context, range.address()).map(|it| ((range, descriptor), it.1))
            };
            match (sharing == Sharing::Fabric).then(for_fabric) {
                Some(Ok((memory, handle))) => {
                    fabric = Ok(handle);
                    return Ok(memory);
                }
                Some(Err(error)) => fabric = Err(error.to_string()),
                None => {}
            }
            allocate_shareable(context, bytes, false)
        };
        let (memory, descriptor, handle) = match shareable.then(&mut allocate) {
            Some(Ok((range, descriptor))) => (Memory::Shareable(range), descriptor, None),
            Some(Err(error @ allfold_cuda::Error::NoMemory { .. })) => return Err(error.into()),
            refusal => {
                if let Some(Err(error)) = refusal {
                    log::info!("the inboxes use legacy IPC, since {error}");
                }
                let (memory, descriptor) = LegacyMemory::new(context, bytes)?;
                let handle = IpcHandle::of(context, memory.address()).map_err(|error| error.to_string());
                (Memory::Legacy(memory), descriptor, Some(handle.map(|it| it.0)))
            }
        };
        let bytes = if let Memory::Shareable(range) = &memory { range.bytes() } else { bytes };
        let mut name = [0; 16];
        rustix::rand::getrandom(&mut name, rustix::rand::GetRandomFlags::empty())
            .map_err(std::io::Error::from)?;
        let offer = Offer { process: *PROCESS.get_or_init(|| name), name, bytes, handle, fabric };
        let arena = Arc::new(Self { memory, context, offer });
        // SAFETY: the range is the allocation, which outlives the wait.
        unsafe { stream.fill(arena.address(), 0, bytes) }?;
        stream.synchronize()?;

        let mut arenas = arenas();
        arenas.retain(|arena| arena.strong_count() > 0);
        arenas.push(Arc::downgrade(&arena));
        Ok((arena, descriptor))
    }

    fn address(&self) -> u64 {
        match &self.memory {
            Memory::Shareable(range) => range.address(),
            Memory::Legacy(memory) => memory.address(),
        }
    }

    pub fn bytes(&self) -> usize {
        self.offer.bytes
    }

    pub fn offer(&self) -> Offer {
        self.offer.clone()
    }

    /// Maps a peer's arena for this arena's context, or says why that is impossible. One of another process on this host comes
    /// with its descriptor.
    pub fn reach(&self, offer: &Offer, descriptor: Option<OwnedFd>) -> Result<PeerArena, String> {
        let import = |exported: Exported| {
            let range = AddressRange::reserve(self.context, offer.bytes)?;
            range.import(0, offer.bytes, exported).map(|()| PeerArena::Imported(range))
        };
        let reached = match (descriptor, &offer.handle) {
            (None, _) if offer.is_in_process_of(&self.offer) => {
                let all = arenas().clone();
                let sibling = all.iter().filter_map(Weak::upgrade).find(|it| it.offer.name == offer.name);
                let sibling = sibling.ok_or("its owner has left")?;
                sibling.open_to(self.context).map(|()| PeerArena::Sibling(sibling))
            }
            (None, _) => import(Exported::Fabric(offer.fabric.as_ref()?)),
            (Some(descriptor), None) => import(Exported::Descriptor(descriptor.as_fd())),
            (Some(descriptor), Some(handle)) => ImportedMemory::new(self.context, IpcHandle(handle.clone()?))
                .map(|memory| PeerArena::Legacy(memory, descriptor)),
        };
        reached.map_err(|error| error.to_string())
    }

    fn range(&self) -> &AddressRange {
        let Memory::Shareable(range) = &self.memory else { unreachable!("legacy memory is not released") };
        range
    }

    /// Gives its contents. Nothing may write them meanwhile, and the context must be current.
    pub fn save(&self, stream: Stream) -> Result<Vec<u8>, Error> {
        let mut contents = vec![0; self.bytes()];
        // SAFETY: both ranges have that size, and the copy is over before either can end.
        unsafe { stream.copy(contents.as_mut_ptr() as u64, self.address(), self.bytes()) }?;
        Ok(stream.synchronize().map(|()| contents)?)
    }

    /// Its memory is freed once the peers have released it too.
    pub fn release(&self) {
        self.range().unmap(0);
    }

    /// Gives it new memory with what was saved, and gives the offer and the descriptor of that. The context must be current.
    pub fn restore(&self, contents: &[u8], stream: Stream) -> Result<(Offer, OwnedFd), Error> {
        assert_eq!(contents.len(), self.bytes());
        let (context, address, mut offer) = (self.context, self.address(), self.offer());
        self.range().refill_for_links(offer.fabric.is_ok())?;
        // SAFETY: both ranges have that size, and the copy is over before either can end.
        unsafe { stream.copy(address, contents.as_ptr() as u64, contents.len()) }?;
        stream.synchronize()?;
        if let Ok(handle) = &mut offer.fabric {
            *handle = allfold_cuda::export_to_fabric(context, address)?.1;
        }
        Ok((offer, allfold_cuda::export(context, address)?.1))
    }

    /// Maps a peer's arena where it was before both were released. The offer and the descriptor are as for [`Self::reach`].
    pub fn reach_again(
        &self,
        peer: &PeerArena,
        offer: &Offer,
        descriptor: Option<OwnedFd>,
    ) -> Result<(), String> {
        let reached = match (peer, &descriptor) {
            (PeerArena::Sibling(sibling), _) => sibling.open_to(self.context),
            (PeerArena::Imported(range), Some(it)) => {
                range.import(0, offer.bytes, Exported::Descriptor(it.as_fd()))
            }
            (PeerArena::Imported(range), None) => {
                range.import(0, offer.bytes, Exported::Fabric(offer.fabric.as_ref()?))
            }
            (PeerArena::Legacy(..), _) => unreachable!("legacy memory is not released"),
        };
        reached.map_err(|error| error.to_string())
    }

    /// As NCCL does, it also opens the program's plain memory to the sibling, and programs rely on that.
    fn open_to(&self, sibling: Context) -> allfold_cuda::Result<()> {
        if sibling != self.context {
            sibling.enable_peer_access(self.context)?;
        }
        match &self.memory {
            Memory::Shareable(range) if sibling.device() != self.context.device() => range.open_to(sibling),
            _ => Ok(()),
        }
    }

    /// The route to a peer. It is good while both arenas live.
    pub fn route(&self, layout: &Layout, (rank, peer): (usize, usize), peer_arena: &PeerArena) -> Route {
        let peer_address = match peer_arena {
            PeerArena::Sibling(arena) => arena.address(),
            PeerArena::Imported(range) => range.address(),
            PeerArena::Legacy(memory, _) => memory.address(),
        };
        Route {
            inbox: self.address() + layout.inbox_offset(rank, peer),
            outbox: peer_address + layout.inbox_offset(peer, rank),
            proxied: None,
        }
    }
}

fn allocate_shareable(
    context: Context,
    bytes: usize,
    with_fabric: bool,
) -> allfold_cuda::Result<(AddressRange, OwnedFd)> {
    let range = AddressRange::allocate_for_links(context, bytes, with_fabric)?;
    allfold_cuda::export(context, range.address()).map(|(_, descriptor)| (range, descriptor))
}

/// A peer's arena, kept alive and mapped.
pub enum PeerArena {
    Sibling(Arc<Arena>),
    Imported(AddressRange),
    /// The descriptor is closed after the mapping, which tells the owner.
    Legacy(ImportedMemory, OwnedFd),
}

impl PeerArena {
    /// A sibling releases its own.
    pub fn release(&self) {
        if let Self::Imported(range) = self {
            range.unmap(0);
        }
    }
}
