//! The control plane: how the ranks of a communicator find each other and agree on things.
//! It never carries a collective's data.

#![forbid(unsafe_code)]

mod id;
mod rendezvous;
mod socket;

pub use id::UniqueId;
pub use rendezvous::Rendezvous;

/// Why ranks could not meet or agree.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the communicator was aborted")]
    Aborted,
    #[error(
        "the unique id was not made by this version of allfold: pass the bytes of ncclGetUniqueId unchanged"
    )]
    ForeignId,
    #[error(
        "the unique id was made on another host or in another network namespace, and allfold connects ranks within one only"
    )]
    OtherHost,
    /// The ranks' arguments do not fit together.
    #[error("{0}")]
    Conflict(String),
    #[error("rank {rank} failed during init: {reason}")]
    PeerFailed { rank: usize, reason: String },
    #[error("the rendezvous failed: {0}")]
    System(#[from] std::io::Error),
}

pub type Result<T> = std::result::Result<T, Error>;
