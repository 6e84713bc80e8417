//! What a Rust program calls.

pub mod buffers;
pub mod builder;
mod collectives;
pub mod communicator;
#[cfg(feature = "cudarc")]
mod cudarc;
pub mod data;
pub mod device;
pub mod element;
pub mod group;
mod internal;
pub mod local;
mod one_sided;
pub mod op;
pub mod split;
mod tagged;
pub mod uneven;
pub mod window;
