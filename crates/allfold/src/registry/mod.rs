//! Memory that peers can reach: allocations, windows and IPC registrations.

pub mod ipc;
pub mod memory;
pub mod multicast;
pub mod window;

use std::sync::Arc;

use self::ipc::Ipc;
use self::window::Windows;

/// The two ways in which a rank's peers reach its user's buffers.
pub struct Registry {
    pub windows: Arc<Windows>,
    /// If the peers can read buffers outside windows.
    pub ipc: Option<Ipc>,
}
