//! The GPU memory of a rank's links within its domain.

use std::sync::{Arc, Mutex, MutexGuard};

use allfold_transports::p2p::{Arena, PeerArena};

#[derive(Default)]
pub struct Arenas {
    /// With their owners. They are unmapped before the own one is freed.
    pub peers: Vec<(usize, PeerArena)>,
    pub own: Option<Arc<Arena>>,
    /// The peers on its host, to which it has offered its own.
    pub near: Vec<usize>,
    /// Whether a suspension frees memory. All ranks have the same.
    pub can_be_released: bool,
    pub contents: Mutex<Option<Vec<u8>>>,
}

impl Arenas {
    pub fn bytes(&self) -> usize {
        self.own.as_ref().map_or(0, |it| it.bytes())
    }

    /// The contents of the own one while they are released. They stay mapped or released while this is held.
    pub fn saved(&self) -> MutexGuard<'_, Option<Vec<u8>>> {
        self.contents.lock().expect("nothing panics under this lock")
    }

    pub fn release(&self) {
        self.peers.iter().for_each(|(_, peer)| peer.release());
        self.own.iter().for_each(|own| own.release());
    }
}
