//! Collective communication among GPUs, and among processes with no GPU.
//!
//! Each rank has a [`Communicator`]. This starts four as threads, and needs no GPU:
//!
//! ```
//! use allfold::{Location, Reduction::Sum};
//!
//! let sums = allfold::run_local(&[Location::Host; 4], |comm| {
//!     let mut data = [1.0, comm.rank() as f32];
//!     comm.all_reduce(&mut data, Sum)?;
//!     Ok(data)
//! })?;
//! assert_eq!(sums, [[4.0, 6.0]; 4]);
//! # Ok::<(), allfold::Error>(())
//! ```
//!
//! With the `cudarc` feature, ranks at [`Location::Gpu`] make the same calls on a `CudaSlice`. Such a call is put on the
//! slice's stream, and cudarc orders later use of the slice after it:
//!
//! ```no_run
//! # #[cfg(feature = "cudarc")]
//! # fn on_gpus() -> allfold::Result<()> {
//! # use allfold::{Location, Reduction::Sum};
//! allfold::run_local(&[Location::Gpu(0), Location::Gpu(1)], |comm| {
//!     let stream = cudarc::driver::CudaContext::new(comm.rank())?.new_stream()?;
//!     let mut data = stream.clone_htod(&[1.0f32; 1024])?;
//!     comm.all_reduce(&mut data, Sum)?;
//!     comm.synchronize()?; // Unlike a wait in the driver, this one ends if a peer fails.
//!     assert_eq!(stream.clone_dtoh(&data.slice(..2))?, [2.0; 2]);
//!     Ok(())
//! })?;
//! # Ok(())
//! # }
//! ```
//!
//! | To | Use |
//! |---|---|
//! | Start a rank in each process of torchrun, mpirun or srun | [`Builder::from_launcher`] |
//! | Start ranks in processes of your own | [`Builder::new`] and a [`UniqueId`] |
//! | Reduce, gather, broadcast or send | [The methods of `Communicator`](Communicator#collectives-in-one-line) |
//! | Choose the stream or the output, or give parts of unequal size | [`Op`] |
//! | Overlap sends and receives, or drive several ranks from one thread | [`Group`] |
//! | Put into a peer's memory | [`Window`] |
//! | Go on after a rank has died | [`Communicator::shrink`] |
//! | Pass raw pointers | [`Call`] |
//!
//! | Feature | Adds |
//! |---|---|
//! | `cudarc` | cudarc's slices and views as buffers, and an `Arc<CudaStream>` in place of [`Host`] |
//! | `half`, `float8`, `num-complex` | Those crates' types as [`Element`]s |
//! | `verbs` | InfiniBand and RoCE |

#![warn(missing_docs)]

// Each layer imports only from those after it: `api`, `init`, `enqueue`, `comm`, then `select` and `registry`, `state`,
// `op`, `settings`, `error`.
mod api;
mod comm;
mod enqueue;
mod error;
mod init;
mod op;
mod registry;
mod select;
mod settings;
mod state;

pub use allfold_control::UniqueId;
pub use allfold_exec::{DataType, Reduction};
pub use allfold_plan::Collective;

pub use api::buffers::{Host, Input, Loan, Output, Stream};
pub use api::builder::Builder;
pub use api::communicator::Communicator;
pub use api::data::{Data, DataMut};
pub use api::element::{Bool, Element};
pub use api::group::Group;
pub use api::local::run_local;
pub use api::op::Op;
pub use api::split::Split;
pub use enqueue::call::Call;
pub use error::{Error, ErrorKind, Result};
pub use registry::memory::Memory;
pub use registry::window::Window;
pub use settings::check_settings;
pub use state::abort::AbortHandle;
pub use state::identity::Location;

// What follows serves libnccl.so.2 and the command, and may change in any release.
#[doc(hidden)]
pub use api::device::DeviceResources;
#[doc(hidden)]
pub use api::uneven::Uneven;
#[doc(hidden)]
pub use api::window::WindowRegistration;
#[doc(hidden)]
pub use comm::mailbox::Delivery;
#[doc(hidden)]
pub use op::config::{AlgoConfig, CollConfig};
#[doc(hidden)]
pub use registry::ipc::IpcRegistration;
#[doc(hidden)]
pub use select::{BufferPath, Choice, Table, forecast};
#[doc(hidden)]
pub use settings::set_encryption_key;
#[doc(hidden)]
pub use state::interrupt::{InterruptCheck, Interrupts, is_interrupted, set_interrupt_check};

#[doc(hidden)]
pub const HAS_VERBS: bool = cfg!(feature = "verbs");

/// How long init waits for a rank, as the settings have it.
#[doc(hidden)]
pub fn init_timeout() -> std::time::Duration {
    settings::FailureSettings::init_timeout(None)
}
