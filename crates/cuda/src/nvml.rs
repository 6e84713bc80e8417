//! The one fact about GPUs that the driver does not give.

use std::sync::LazyLock;

use nvml_wrapper::Nvml;
use nvml_wrapper::enum_wrappers::device::{P2pCapabilitiesIndex, P2pStatus};
use uuid::Uuid;

/// Whether NVML says that P2P between two GPUs goes over NVLink. They need not be visible to CUDA.
pub fn has_nvlink(a: [u8; 16], b: [u8; 16]) -> bool {
    static NVML: LazyLock<Option<Nvml>> = LazyLock::new(|| Nvml::init().ok());
    let Some(nvml) = &*NVML else { return false };
    let device = |uuid| nvml.device_by_uuid(format!("GPU-{}", Uuid::from_bytes(uuid)));
    let status = device(a).and_then(|a| a.p2p_status(&device(b)?, P2pCapabilitiesIndex::NvLink));
    matches!(status, Ok(P2pStatus::Ok))
}
