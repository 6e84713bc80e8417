//! InfiniBand and RoCE. libibverbs is loaded at run time, and only a build with the feature `verbs` can use it.

#[cfg(feature = "verbs")]
mod connection;
#[cfg(feature = "verbs")]
mod events;
#[cfg(feature = "verbs")]
mod gpu_direct;
#[cfg(feature = "verbs")]
mod port;
#[cfg(feature = "verbs")]
mod queue_pair;
#[cfg(all(test, feature = "verbs"))]
mod tests;
#[cfg(feature = "verbs")]
mod wires;

use std::io;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::Port;

/// The `NCCL_IB_*` variables.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Settings {
    /// As in `mlx5_0:1,mlx5_2`, after `^` to exclude and `=` for whole names.
    pub devices: String,
    pub gid_index: Option<u8>,
    /// With no index, the GID that is preferred: its family, and the network that it lies in, with the bits of its prefix.
    pub prefers_ipv6: bool,
    pub address_range: Option<(IpAddr, u32)>,
    /// A place in the port's table of partition keys.
    pub pkey_index: u16,
    /// An exponent. With 0, a queue pair never gives up.
    pub timeout: u8,
    pub retries: u8,
    pub traffic_class: u8,
    /// For what a receiver sends.
    pub credit_traffic_class: u8,
    pub service_level: u8,
    pub relaxes_order: bool,
    /// Whether the fabric may route packets adaptively. If nobody says, InfiniBand may.
    pub routes_adaptively: Option<bool>,
    /// The largest message that goes as one request even then.
    pub adaptive_threshold: usize,
    /// Whether queue pairs agree on the options of enhanced connection establishment.
    pub uses_ece: bool,
}

/// The ports that the settings allow, of any fabric: none if the host has no RDMA device, and an error if none can be used.
pub fn ports(settings: &Settings) -> io::Result<Vec<Box<dyn Port>>> {
    let Some(devices) =
        std::fs::read_dir("/sys/class/infiniband").ok().map(Iterator::count).filter(|&it| it > 0)
    else {
        return Ok(Vec::new());
    };
    log::debug!("the host has {devices} RDMA devices, and {settings:?}");
    #[cfg(feature = "verbs")]
    return Ok(port::open_all(settings)?.into_iter().map(|port| Box::new(port) as _).collect());
    #[cfg(not(feature = "verbs"))]
    Err(io::Error::other("this build of allfold lacks the cargo feature \"verbs\""))
}
