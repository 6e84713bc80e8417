//! One machine's CPUs, PCIe switches, GPUs, NVLinks and NICs, and the paths and rings among them.
//!
//! Speeds are nominal, in GB/s and for one direction.

#![deny(unsafe_code)]

pub mod catalogue;
mod detect;
mod file;
#[allow(unsafe_code)]
mod hwloc;
mod hwloc_xml;
mod local;
mod machine;
mod nccl_xml;
mod paths;
mod rings;
mod xml;

pub use detect::DetectedGpu;
pub use file::{Error, Fault};
pub use local::Local;
pub use machine::{BusId, Kind, Machine, Node, NvLink, Peer};
pub use paths::{Distance, Path, Uplink, Wire};
pub use rings::Ring;
