//! Links between ranks. A transport never sees a plan.
//!
//! Each rank has an inbox for each peer, which holds everything that the peer writes to it: slots,
//! the counters that announce them, and credits. The [`Layout`] of an inbox is the same everywhere.
//! A transport only decides where an inbox lies: in GPU memory ([`p2p`]) or in host memory ([`shm`]).

mod abort;
mod layout;
pub mod p2p;
pub mod probe;
pub mod shm;

pub use abort::AbortWord;
pub use layout::{Channel, Direction, Layout, Queues, Route, Traffic, port_index};

/// Why memory for links could not be set up.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Cuda(#[from] allfold_cuda::Error),
    #[error("cannot map shared memory: {0}")]
    System(#[from] std::io::Error),
}
