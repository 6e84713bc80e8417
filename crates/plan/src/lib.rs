//! Collective algorithms as data.
//!
//! An [`Algorithm`] turns a [`Collective`] into one [`Plan`] per rank. A plan holds no sizes and no
//! addresses, so the GPU executor, the CPU executor and the [`check`]er all read the same one.

#![forbid(unsafe_code)]

mod algorithms;
mod checker;
mod collective;
mod plan;

pub use algorithms::{Algorithm, Exchange, local_copy, receive, send};
pub use checker::{Fault, Report, check};
pub use collective::Collective;
pub use plan::{Action, Operand, Plan, Stage, Step};

/// Slots that every link has at least. The checker proves that plans do not deadlock with this many.
pub const MIN_SLOTS: usize = 2;
