//! NVML. It sees every GPU of its host, whatever `CUDA_VISIBLE_DEVICES` says. A device's handle is its place plus one.

use std::ffi::{CStr, c_char};

use crate::machine::{Link, Refusal, machine, uuid};

const UNSUPPORTED: u32 = 3;

fn uuid_text(gpu: usize) -> String {
    format!("GPU-{}", uuid::Uuid::from_bytes(uuid(gpu)))
}

/// The far end of each of a GPU's NVLinks. If all pairs have NVLink, that is a switch, which has no bus id.
fn nvlinks(gpu: usize) -> Vec<Option<usize>> {
    let gpus = machine().gpus();
    let peers = |gpu| (0..gpus).filter(move |&peer| peer != gpu && machine().link(gpu, peer) == Link::NvLink);
    let has_switch = !machine().cliques.is_empty() || (0..gpus).all(|gpu| peers(gpu).count() == gpus - 1);
    if has_switch { vec![None; 18] } else { peers(gpu).map(Some).collect() }
}

/// A `nvmlPciInfo_t`.
#[repr(C)]
pub struct PciInfo {
    unread: [u32; 9],
    bus_id: [u8; 32],
}

fn c_string<const ROOM: usize>(text: &str) -> [u8; ROOM] {
    std::array::from_fn(|at| text.as_bytes().get(at).copied().unwrap_or(0))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlInit_v2() -> u32 {
    0
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetHandleByUUID(name: *const c_char, device: &mut usize) -> u32 {
    const NOT_FOUND: u32 = 6;
    // SAFETY: the caller gives a string.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    let found = machine().own_gpus().find(|&gpu| name == uuid_text(gpu));
    *device = found.map_or(0, |gpu| gpu + 1);
    found.map_or(NOT_FOUND, |_| 0)
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetP2PStatus(a: usize, b: usize, capability: u32, status: &mut u32) -> u32 {
    const READ: u32 = 0;
    const WRITE: u32 = 1;
    const NVLINK: u32 = 2;
    const NOT_SUPPORTED: u32 = 5;
    let link = machine().link(a - 1, b - 1);
    let is_supported = match capability {
        READ => ![Link::None, Link::Unsupported].contains(&link),
        WRITE => link != Link::None,
        NVLINK => [Link::NvLink, Link::Torn].contains(&link),
        _ => fault!("P2P capability {capability} is not emulated"),
    };
    *status = if is_supported { 0 } else { NOT_SUPPORTED };
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetCount_v2(count: &mut u32) -> u32 {
    *count = machine().each_host as u32;
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetHandleByIndex_v2(index: u32, device: &mut usize) -> u32 {
    *device =
        machine().own_gpus().nth(index as usize).unwrap_or_else(|| fault!("there is no GPU {index}")) + 1;
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetUUID(device: usize, text: &mut [u8; 41], room: u32) -> u32 {
    demand!(room >= 41, "a UUID does not fit in {room} bytes");
    *text = c_string(&uuid_text(device - 1));
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetCudaComputeCapability(device: usize, major: &mut i32, minor: &mut i32) -> u32 {
    let architecture = machine().architectures[device - 1] as i32;
    (*major, *minor) = (architecture / 10, architecture % 10);
    0
}

/// The domain is one that the real machine's sysfs does not have.
#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetPciInfo_v3(device: usize, info: &mut PciInfo) -> u32 {
    *info = PciInfo { unread: [0; 9], bus_id: c_string(&format!("0000EEEE:{device:02X}:00.0")) };
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetNvLinkState(device: usize, link: u32, is_active: &mut u32) -> u32 {
    *is_active = 1;
    if (link as usize) < nvlinks(device - 1).len() { 0 } else { UNSUPPORTED }
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetNvLinkRemotePciInfo_v2(device: usize, link: u32, info: &mut PciInfo) -> u32 {
    let peer = nvlinks(device - 1).get(link as usize).copied().flatten();
    peer.map_or(UNSUPPORTED, |peer| nvmlDeviceGetPciInfo_v3(peer + 1, info))
}

/// A `nvmlGpuFabricInfo_v2_t`.
#[repr(C)]
pub struct FabricInfo {
    version: u32,
    cluster: [u8; 16],
    status: u32,
    clique: u32,
    state: u8,
    health: u32,
}

/// As on real machines, only switches that join hosts have a cluster's UUID.
#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetGpuFabricInfoV(device: usize, info: &mut FabricInfo) -> u32 {
    const IN_PROGRESS: u32 = 2;
    const COMPLETED: u32 = 3;
    demand!(info.version == 2 << 24 | 36, "only version 2 of the fabric's info is emulated");
    let (machine, gpu) = (machine(), device - 1);
    let Some(&clique) = machine.cliques.get(gpu) else { return UNSUPPORTED };
    let state = machine.allow(Refusal::FabricState, gpu, IN_PROGRESS).err().unwrap_or(COMPLETED) as u8;
    let cluster = [u8::from(machine.each_host < machine.gpus()); 16];
    *info = FabricInfo { version: info.version, cluster, status: 0, clique, state, health: 0 };
    0
}
