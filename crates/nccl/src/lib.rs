//! allfold behind the C interface of NCCL 2.32.
//!
//! This crate holds what is particular to that interface: handles, result codes, versioned structs and
//! per-thread groups. Each function has the contract of its namesake in NCCL's user guide.

#![allow(non_snake_case, clippy::missing_safety_doc, clippy::too_many_arguments)]

#[macro_use]
mod boundary;
mod call_config;
mod config;
mod group;
mod handle;
mod jobs;
mod logging;
mod types;

mod api {
    pub mod additions;
    pub mod communication;
    pub mod declined;
    pub mod life_cycle;
    pub mod memory;
    pub mod one_sided;
    pub mod parameters;
    pub mod queries;
    pub mod recovery;
    pub mod windows;
}

pub use api::additions::*;
pub use api::communication::*;
pub use api::declined::*;
pub use api::life_cycle::*;
pub use api::memory::*;
pub use api::one_sided::*;
pub use api::parameters::*;
pub use api::queries::*;
pub use api::recovery::*;
pub use api::windows::*;
pub use boundary::code;
pub use types::{Comm, DATA_TYPES, Id, OWN_TYPES, REDUCTIONS, Stream, VERSION, type_code};
