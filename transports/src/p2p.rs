//! Inboxes in GPU memory, which peers write directly: by address within a process, and through CUDA
//! IPC between processes. A rank's inboxes are one allocation, its arena, which is exported once.

use std::sync::{Arc, Mutex, Weak};

use allfold_cuda::{Context, DeviceMemory, ImportedMemory, IpcHandle, Result, Stream};
use serde::{Deserialize, Serialize};

use crate::{Layout, Route};

/// The arenas of this process. CUDA IPC does not work within a process, so siblings look here first.
static ARENAS: Mutex<Vec<Weak<Arena>>> = Mutex::new(Vec::new());

/// A rank's inboxes.
pub struct Arena {
    memory: DeviceMemory,
    context: Context,
    offer: Offer,
}

/// What a peer needs to reach an arena.
#[derive(Clone, Serialize, Deserialize)]
pub struct Offer {
    /// Unique among all processes.
    name: [u8; 16],
    /// The IPC handle, or why there is none. Siblings do without it.
    handle: std::result::Result<[[u8; 32]; 2], String>,
}

/// Why a rank cannot write to a peer's arena.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Refusal {
    pub why: String,
    /// Whether an arena at another address could be mapped.
    pub is_address_in_use: bool,
}

impl From<String> for Refusal {
    fn from(why: String) -> Self {
        Self { why, is_address_in_use: false }
    }
}

impl Arena {
    /// Allocates the arena, and waits while `stream` clears it.
    pub fn new(
        context: Context,
        bytes: usize,
        stream: Stream,
    ) -> std::result::Result<Arc<Self>, crate::Error> {
        let memory = DeviceMemory::new(context, bytes)?;
        // SAFETY: the range is the allocation, and freeing it waits for the stream.
        unsafe { stream.fill(memory.address(), 0, bytes) }?;
        stream.synchronize()?;
        let mut name = [0; 16];
        rustix::rand::getrandom(&mut name, rustix::rand::GetRandomFlags::empty())
            .map_err(std::io::Error::from)?;
        let handle = IpcHandle::of(context, memory.address())
            .map(|handle| handle.0)
            .map_err(|error| error.to_string());

        let arena = Arc::new(Self { memory, context, offer: Offer { name, handle } });
        let mut arenas = ARENAS.lock().expect("the list is never left half changed");
        arenas.retain(|arena| arena.strong_count() > 0);
        arenas.push(Arc::downgrade(&arena));
        Ok(arena)
    }

    pub fn bytes(&self) -> usize {
        self.memory.bytes()
    }

    pub fn offer(&self) -> Offer {
        self.offer.clone()
    }

    /// Maps a peer's arena for this arena's context, or says why that is impossible.
    pub fn reach(&self, offer: &Offer) -> std::result::Result<PeerArena, Refusal> {
        let arenas = ARENAS.lock().expect("the list is never left half changed").clone();
        let reached =
            match arenas.iter().filter_map(Weak::upgrade).find(|arena| arena.offer.name == offer.name) {
                Some(sibling) => self.open_to(sibling.context).map(|()| PeerArena::Sibling(sibling)),
                None => ImportedMemory::new(self.context, IpcHandle(offer.handle.clone()?))
                    .map(PeerArena::Imported),
            };
        reached
            .map_err(|error| Refusal { why: error.to_string(), is_address_in_use: error.is_address_in_use() })
    }

    fn open_to(&self, peer: Context) -> Result<()> {
        if self.context == peer { Ok(()) } else { self.context.enable_peer_access(peer) }
    }

    /// The route to a peer. It is good while both arenas live.
    pub fn route(&self, layout: &Layout, (rank, peer): (usize, usize), peer_arena: &PeerArena) -> Route {
        let peer_address = match peer_arena {
            PeerArena::Sibling(arena) => arena.memory.address(),
            PeerArena::Imported(memory) => memory.address(),
        };
        Route {
            inbox: self.memory.address() + layout.inbox_offset(rank, peer),
            outbox: peer_address + layout.inbox_offset(peer, rank),
            pumped: None,
        }
    }
}

/// A peer's arena, kept alive and mapped.
pub enum PeerArena {
    Sibling(Arc<Arena>),
    Imported(ImportedMemory),
}
