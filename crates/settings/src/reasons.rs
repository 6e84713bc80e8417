//! Why a variable that allfold does not read has no effect.

/// Each reason, with the starts of the names that it explains, without `NCCL_`. The first that fits holds.
const REASONS: &[(&str, &[&str])] = &[
    (
        "it describes an image or a build, and NCCL does not read it either",
        &["VERSION", "HOME", "ROOT", "INCLUDE", "LIB"],
    ),
    (
        "it is for PyTorch, which reads it itself",
        &["ASYNC_ERROR_HANDLING", "BLOCKING_WAIT", "DESYNC_DEBUG", "ENABLE_TIMING"],
    ),
    ("allfold's NVLS has no setting but NCCL_NVLS_ENABLE", &["NVLS"]),
    ("allfold's CollNet has no setting but NCCL_COLLNET_ENABLE", &["COLLNET", "IGNORE_COLLNET"]),
    ("allfold takes NVLink domains from NVML, and only NCCL_MNNVL_ENABLE applies", &["MNNVL"]),
    ("allfold's device API has no settings, and no GIN", &["GIN_", "GDAKI_", "DEV_API_", "LSA_"]),
    ("`allfold status` takes the place of RAS, and needs no setting", &["RAS_"]),
    (
        "allfold chooses the blocks of each call, and only a cap can be set: NCCL_MAX_CTAS",
        &["MIN_", "MAX_", "NCHANNELS_", "CGA_", "NTHREADS", "LL128_NTHREADS", "NVLINK_UTIL_"],
    ),
    (
        "allfold sizes its messages by its slots, which follow NCCL_BUFFSIZE",
        &["LL_BUFFSIZE", "LL128_BUFFSIZE", "CHUNK_SIZE", "P2P_NET_CHUNK", "P2P_NVL_CHUNK", "P2P_PCI_CHUNK"],
    ),
    (
        "NCCL_ALGO, NCCL_PROTO and a tuning table steer allfold's choices",
        &[
            "LL_THRESHOLD",
            "P2P_LL_THRESHOLD",
            "TREE_",
            "SINGLE_RING_",
            "PAT_",
            "THREAD_THRESHOLDS",
            "NET_OVERHEAD",
            "SYM_",
        ],
    ),
    ("allfold's log has one form and no subsystems", &["DEBUG_", "WARN_ENABLE_"]),
    ("ranks keep calling until the peer listens or init times out", &["SOCKET_RETRY_"]),
    ("ranks always meet over sockets, on the interfaces of NCCL_SOCKET_IFNAME", &["OOB_"]),
    ("allfold checks every call's arguments, and compares the ranks' calls", &["CHECK"]),
    ("allfold finds its rings from the topology, and has no files of graphs", &["GRAPH_FILE", "GRAPH_DUMP_"]),
    ("allfold does not use GDRCopy", &["GDRCOPY_"]),
    ("allfold's RDMA transport has no such option, but a network plugin may read it", &["IB_"]),
    (
        "allfold's own networks have no such option, but a network plugin may read it",
        &["NET", "SOCKET_", "GDR_", "DMABUF_"],
    ),
    ("allfold's links within a host have no such option", &["P2P_", "SHM_", "NVB_", "PXN_", "CUMEM_"]),
];

/// For a name that [`crate::ignored`] gives.
pub fn reason(name: &str) -> &'static str {
    if name != name.to_uppercase() {
        return "settings have names in upper case";
    }
    let Some(stem) = name.strip_prefix("NCCL_") else { return "allfold has no such setting" };
    let found = REASONS.iter().find(|(_, starts)| starts.iter().any(|start| stem.starts_with(start)));
    found.map_or("allfold has no such setting, but a plugin or the program may read it", |(reason, _)| reason)
}
