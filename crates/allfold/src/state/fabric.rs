//! What init has found out about the links between ranks.

/// How the ranks are linked. It is the same on every rank.
pub struct Fabric {
    /// For each rank, the number of its host. Hosts are numbered in the order of their first ranks.
    pub hosts: Vec<usize>,
    /// Likewise for its [domain](super::agreement::domains).
    pub domains: Vec<usize>,
    /// For each rank, those with which it writes and reads each other's GPU memory.
    pub p2p: Vec<Vec<usize>>,
    /// Whether a warp's store of 128 bytes arrives whole between any two ranks of a domain.
    pub whole_lines: bool,
    /// Whether all ranks share multicast memory that has passed its test.
    pub multicasts: bool,
    /// What joins the domains, if there are several.
    pub network: Option<Network>,
}

#[derive(Clone, Copy)]
pub struct Network {
    /// RDMA, as opposed to TCP.
    pub rdma: bool,
    /// The least that a domain's NICs in use carry together, in GB/s each way, if their speeds are known.
    pub speed: Option<f64>,
}
