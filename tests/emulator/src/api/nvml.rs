//! NVML. It sees every GPU, whatever `CUDA_VISIBLE_DEVICES` says. A device's handle is its place plus one.

use std::ffi::{CStr, c_char};

use crate::machine::{Link, machine, uuid};

#[unsafe(no_mangle)]
pub extern "C" fn nvmlInit_v2() -> u32 {
    0
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetHandleByUUID(name: *const c_char, device: &mut usize) -> u32 {
    const NOT_FOUND: u32 = 6;
    // SAFETY: the caller gives a string.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    let found =
        (0..machine().gpus()).find(|&gpu| name == format!("GPU-{}", uuid::Uuid::from_bytes(uuid(gpu))));
    *device = found.map_or(0, |gpu| gpu + 1);
    found.map_or(NOT_FOUND, |_| 0)
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetP2PStatus(a: usize, b: usize, capability: u32, status: &mut u32) -> u32 {
    const NVLINK: u32 = 2;
    const NOT_SUPPORTED: u32 = 5;
    demand!(capability == NVLINK, "P2P capability {capability} is not emulated");
    *status = if machine().link(a - 1, b - 1) == Link::NvLink { 0 } else { NOT_SUPPORTED };
    0
}
