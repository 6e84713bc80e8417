//! Collective algorithms as data.
//!
//! An [`Algorithm`] turns a [`Collective`] into one [`Plan`] per rank. A plan holds no sizes and no
//! addresses, so the GPU executor, the CPU executor, the [`check`]er and the [`Cost`] model all read the same one.

#![forbid(unsafe_code)]

mod algorithms;
mod checker;
mod collective;
mod cost;
mod growth;
mod patterns;
mod placement;
mod plan;
mod sample;
mod scaling;
mod transfer;
mod wiring;
mod zero_copy;

pub use algorithms::Algorithm;
pub use checker::{Fault, Report, check, check_on, check_out_of_place, have_one_order};
pub use collective::Collective;
pub use cost::{ChannelModel, Cost, Slicing};
pub use placement::{Host, Placement};
pub use plan::{Action, Loop, Operand, Plan, Stage, Step};
pub use sample::Sample;
pub use scaling::Samples;
pub use transfer::{local_copy, receive, send};
pub use wiring::{Medium, Wire, Wiring};
pub use zero_copy::{Access, multicast_zero_copy, zero_copy};

/// Slots that every link has at least. The checker proves that plans do not deadlock with this many.
pub const MIN_SLOTS: usize = 2;
/// The most ranks of a communicator.
pub const MAX_RANKS: usize = 1 << 17;
/// The most ranks that all have links to each other. A larger job is *sparse*, and a host or an NVLink domain is cut into parts of this size.
pub const DENSE_RANKS: usize = 128;
