//! Links between ranks. A transport never sees a plan.
//!
//! Each rank has an inbox for each peer, which holds everything that the peer writes to it: slots,
//! the counters that announce them, and credits. The [`Layout`] of an inbox is the same everywhere.
//! Within a host, transports number the ranks of that host from 0.
//! A transport only decides where an inbox lies: in GPU memory ([`p2p`]), in host memory ([`shm`]), or on two
//! hosts at once ([`net`]).

mod abort;
mod gates;
pub mod ipc;
mod layout;
pub mod net;
pub mod p2p;
pub mod probe;
pub mod shm;

pub use abort::AbortWord;
pub use gates::Gate;
pub use layout::{BufferClass, Direction, Layout, Queues, Route, Traffic, connector_index};

/// Why links could not be set up.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Cuda(#[from] allfold_cuda::Error),
    #[error("cannot map memory for links: {0}")]
    System(#[from] std::io::Error),
    #[error(transparent)]
    Network(std::io::Error),
}
