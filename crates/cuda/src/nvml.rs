//! The facts about GPUs that the driver does not give.

use std::sync::LazyLock;

use nvml_wrapper::enum_wrappers::device::{P2pCapabilitiesIndex, P2pStatus};
use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper::{Device, Nvml};
use nvml_wrapper_sys::bindings::{NVML_GPU_FABRIC_STATE_COMPLETED, nvmlDevice_t, nvmlGpuFabricInfo_v2_t};
use uuid::Uuid;

static NVML: LazyLock<Option<Nvml>> = LazyLock::new(|| Nvml::init().ok());

fn device(uuid: [u8; 16]) -> Option<Device<'static>> {
    NVML.as_ref()?.device_by_uuid(format!("GPU-{}", Uuid::from_bytes(uuid))).ok()
}

/// GPUs that NVSwitches join.
pub struct Clique {
    /// None if the switches are those of one machine.
    pub cluster: Option<Uuid>,
    pub id: u32,
}

/// That of a GPU which has registered with its fabric.
pub fn clique(gpu: [u8; 16]) -> Option<Clique> {
    type Query = unsafe extern "C" fn(nvmlDevice_t, *mut nvmlGpuFabricInfo_v2_t) -> u32;
    let device = device(gpu)?;
    // SAFETY: NVML is loaded already, and the call has this type. It fills in the version of the struct that it is given.
    let info = unsafe {
        let library = libloading::Library::new("libnvidia-ml.so.1").ok()?;
        let query = library.get::<Query>(b"nvmlDeviceGetGpuFabricInfoV").ok()?;
        let version = size_of::<nvmlGpuFabricInfo_v2_t>() as u32 | 2 << 24;
        let mut info = nvmlGpuFabricInfo_v2_t { version, ..std::mem::zeroed() };
        (query(device.handle(), &mut info) == 0).then_some(info)?
    };
    let cluster = Some(Uuid::from_bytes(info.clusterUuid)).filter(|it| !it.is_nil());
    (u32::from(info.state) == NVML_GPU_FABRIC_STATE_COMPLETED && info.status == 0)
        .then_some(Clique { cluster, id: info.cliqueId })
}

/// What NVML says of P2P from one GPU to another. Both are false if it says nothing.
#[derive(Default)]
pub struct P2pFacts {
    pub has_nvlink: bool,
    /// Whether it says that reads or writes do not work.
    pub is_refused: bool,
}

/// The GPUs need not be visible to CUDA.
pub fn p2p_status(from: [u8; 16], to: [u8; 16]) -> P2pFacts {
    use P2pCapabilitiesIndex::{NvLink, Read, Write};
    let Some((from, to)) = device(from).zip(device(to)) else { return P2pFacts::default() };
    let works = |index| from.p2p_status(&to, index).ok().map(|status| status == P2pStatus::Ok);
    P2pFacts {
        has_nvlink: works(NvLink) == Some(true),
        is_refused: [Read, Write].map(works).contains(&Some(false)),
    }
}

pub struct GpuFacts {
    pub bus_id: String,
    /// As the driver gives it, if NVML tells.
    pub uuid: Option<[u8; 16]>,
    /// The compute capability as in "sm_90".
    pub architecture: u32,
    /// For each active NVLink, the bus id of its far end, if NVML tells.
    pub nvlinks: Vec<Option<String>>,
    /// What its C2C links to the CPU carry together, in MB/s.
    pub c2c: u64,
}

/// Every GPU of the machine that this process may use, whether CUDA sees it or not. Empty with no NVML.
pub fn gpu_facts() -> Result<Vec<GpuFacts>, NvmlError> {
    const MAX_LINKS: u32 = 36;
    let Some(nvml) = &*NVML else { return Ok(Vec::new()) };
    let facts = |index| {
        let device = nvml.device_by_index(index)?;
        let capability = device.cuda_compute_capability()?;
        let links = (0..MAX_LINKS).map(|link| device.link_wrapper_for(link));
        let active = links.filter(|link| link.is_active().unwrap_or(false));
        Ok(GpuFacts {
            bus_id: device.pci_info()?.bus_id,
            uuid: device
                .uuid()
                .ok()
                .and_then(|it| Some(Uuid::parse_str(it.strip_prefix("GPU-")?).ok()?.into_bytes())),
            architecture: (capability.major * 10 + capability.minor) as u32,
            nvlinks: active.map(|link| link.remote_pci_info().ok().map(|info| info.bus_id)).collect(),
            c2c: c2c(&device).unwrap_or(0),
        })
    };
    let all = (0..nvml.device_count()?).map(facts);
    all.filter(|facts| !matches!(facts, Err(NvmlError::NoPermission))).collect()
}

/// NVML gives the number of links, and the speed of one.
fn c2c(device: &Device) -> Option<u64> {
    const FIELDS: [FieldId; 2] = [FieldId(170), FieldId(172)];
    let samples = device.field_values_for(&FIELDS).ok()?.into_iter();
    let values = samples.map(|sample| match sample.ok()?.value.ok()? {
        SampleValue::U32(value) => Some(u64::from(value)),
        SampleValue::U64(value) => Some(value),
        _ => None,
    });
    values.product()
}
