//! The CUDA driver calls that allfold uses, checked and owning.
//!
//! The driver is loaded on first use, so nothing here needs CUDA to be installed. Objects remember
//! their context, and no call leaves another context current than the one it found.

mod context;
#[macro_use]
mod declare;
mod driver;
mod graph;
mod memory;
mod module;
mod multicast;
mod nvml;
mod shareable;
mod stream;
mod sys;

pub use context::{Context, CopyContext, Device, Entered};
pub use driver::{Error, Result, driver_version, version_text};
pub use graph::{Capture, Graph, Node, relax_capture_mode};
pub use memory::{
    DeviceMemory, ImportedMemory, PinnedRange, Residence, allocation_id, is_accessible, plain_allocation,
    residence,
};
pub use module::{Function, Module, Shape};
pub use multicast::Multicast;
pub use nvml::{Clique, GpuFacts, P2pFacts, clique, gpu_facts, p2p_status};
pub use shareable::{AddressRange, Exported, FabricHandle, export, export_to_fabric};
pub use stream::{Event, OwnedStream, Stream};
pub use sys::IpcHandle;
