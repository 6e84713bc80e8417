//! Collective communication among GPUs, and among processes with no GPU.
//!
//! Each rank joins a [`Communicator`] through a [`Builder`], and then makes [`Call`]s, alone or in a
//! [`Group`]. On a GPU a call is put on a stream and returns. On a host rank it returns when it is done.
//!
//! ```
//! use allfold::{Builder, Call, Collective, DataType, Location, UniqueId};
//!
//! let id = UniqueId::generate()?;
//! let run = |rank: usize| -> allfold::Result<[f32; 2]> {
//!     let communicator = Builder::new(id, rank, 2, Location::Host)?.join()?;
//!     let mut data = [1.0, rank as f32];
//!     let buffer = data.as_mut_ptr();
//!     let call = Call::collective(Collective::AllReduce, buffer, buffer, 2, DataType::F32);
//!     // SAFETY: the buffer holds two elements, and outlives the call.
//!     unsafe { communicator.enqueue(&call) }?;
//!     Ok(data)
//! };
//! std::thread::scope(|scope| {
//!     for rank in 0..2 {
//!         scope.spawn(move || assert_eq!(run(rank).unwrap(), [2.0, 1.0]));
//!     }
//! });
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![warn(missing_docs)]

mod agreement;
mod brake;
mod builder;
mod call;
mod communicator;
mod connect;
mod error;
mod estate;
mod links;
mod memory;
mod network;
mod programs;
mod routing;
mod schedule;
mod settings;
mod signature;
mod split;
mod survey;
mod tuning;

pub use allfold_control::UniqueId;
pub use allfold_exec::{DataType, Reduction};
pub use allfold_plan::Collective;

pub use brake::AbortHandle;
pub use builder::{Builder, Location};
pub use call::Call;
pub use communicator::Communicator;
pub use error::{Error, ErrorKind, Result};
pub use memory::Memory;
pub use schedule::Group;
pub use settings::check_settings;
pub use split::Split;

#[doc(hidden)]
pub const HAS_VERBS: bool = cfg!(feature = "verbs");
