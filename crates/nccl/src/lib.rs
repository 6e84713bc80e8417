//! allfold behind the C interface of NCCL 2.32.
//!
//! This crate holds what is particular to that interface: handles, result codes, versioned structs and
//! per-thread groups. Each function has the contract of its namesake in NCCL's user guide.
//!
//! `api` uses `runtime`, and both use `abi`.

#![allow(non_snake_case, clippy::missing_safety_doc, clippy::too_many_arguments)]

#[macro_use]
mod abi;
mod api;
mod runtime;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use abi::boundary::code;
pub use abi::device::{DEVICE_LAYOUTS, DeviceLayout, Resource, Team, TeamRequirement, USES_RUNTIME_VERSION};
pub use abi::types::{Comm, DATA_TYPES, Header, Id, OWN_TYPES, REDUCTIONS, Stream, VERSION, type_code};
pub use api::*;

/// For the command and the tests: reads the communicator behind a handle, if that is ready.
#[doc(hidden)]
pub fn inspect<T>(comm: Comm, read: impl FnOnce(&allfold::Communicator) -> T) -> Option<T> {
    Some(read(runtime::handle::Handle::find(comm).ok()?.ready().ok()?))
}

/// For locks whose value no panic can leave half changed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
