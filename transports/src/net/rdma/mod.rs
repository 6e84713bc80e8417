//! InfiniBand and RoCE. libibverbs is loaded at run time, and only a build with the feature `verbs` can use it.

#[cfg(feature = "verbs")]
mod connection;
#[cfg(feature = "verbs")]
mod gpu_direct;
#[cfg(feature = "verbs")]
mod port;
#[cfg(feature = "verbs")]
mod queue_pair;

use std::io;

use serde::{Deserialize, Serialize};

use super::Port;

/// The `NCCL_IB_*` variables.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Settings {
    /// As in `mlx5_0:1,mlx5_2`, after `^` to exclude and `=` for whole names.
    pub devices: String,
    pub gid_index: Option<u8>,
    pub timeout: u8,
    pub retries: u8,
    pub traffic_class: u8,
    pub service_level: u8,
}

/// The ports that the settings allow: none if the host has no RDMA device, and an error if none can be used.
pub fn ports(settings: &Settings) -> io::Result<Vec<Box<dyn Port>>> {
    let Some(devices) =
        std::fs::read_dir("/sys/class/infiniband").ok().map(Iterator::count).filter(|&it| it > 0)
    else {
        return Ok(Vec::new());
    };
    log::debug!("the host has {devices} RDMA devices, and {settings:?}");
    #[cfg(feature = "verbs")]
    return port::open_all(settings);
    #[cfg(not(feature = "verbs"))]
    Err(io::Error::other("this build of allfold lacks the cargo feature \"verbs\""))
}
