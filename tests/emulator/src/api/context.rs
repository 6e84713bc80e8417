//! Start-up, devices and contexts.

use std::ffi::c_char;

use crate::driver::CONTEXTS;
use crate::handles::Handle;
use crate::machine::{Link, Refusal, machine, uuid};

pub(crate) const NO_PEER_ACCESS: u32 = 217;
const FIRST_CONTEXT: Handle = 0x100;

pub(crate) fn context_of(gpu: usize) -> Handle {
    FIRST_CONTEXT + gpu
}

fn gpu_of(context: Handle) -> usize {
    let gpu = context.wrapping_sub(FIRST_CONTEXT);
    demand!(gpu < machine().gpus(), "{context:#x} is no context");
    gpu
}

calls! {
    fn cuDriverGetVersion(_, version: &mut i32) {
        *version = 13000;
    }

    fn cuGetErrorString(_, code: u32, text: &mut *const c_char) {
        *text = match code {
            2 => c"out of memory",
            NO_PEER_ACCESS => c"peer access is not supported between these two devices",
            800 => c"operation not permitted",
            _ => c"an emulated failure",
        }
        .as_ptr();
    }

    fn cuInit(call, _flags: u32) {
        const NO_DEVICE: u32 = 100;
        let visible: Vec<_> = match std::env::var("CUDA_VISIBLE_DEVICES") {
            Ok(list) => list.split(',').map_while(|it| machine().own_gpus().nth(it.parse().ok()?)).collect(),
            Err(_) => machine().own_gpus().collect(),
        };
        if visible.is_empty() {
            return Err(NO_DEVICE);
        }
        if call.visible.replace(visible).is_none() {
            std::thread::spawn(|| crate::engine::run());
        }
    }

    fn cuDeviceGetCount(call, count: &mut i32) {
        *count = call.visible.iter().flatten().count() as i32;
    }

    fn cuDeviceGet(call, device: &mut i32, ordinal: i32) {
        call.gpu(ordinal);
        *device = ordinal;
    }

    fn cuDeviceGetAttribute(call, value: &mut i32, attribute: u32, device: i32) {
        let architecture = machine().architectures[call.gpu(device)] as i32;
        *value = match attribute {
            16 => machine().multiprocessors as i32,
            75 => architecture / 10,
            76 => architecture % 10,
            // No access to pageable memory, and no pools.
            88 | 115 => 0,
            // VMM, with descriptors, RDMA and fabric handles.
            102 | 103 | 110 | 128 => machine().virtual_memory.into(),
            // dmabuf.
            124 => 1,
            132 => (machine().multicast && machine().allow(Refusal::MulticastAttribute, call.gpu(device), 0).is_ok()).into(),
            133 => machine().mps.into(),
            _ => fault!("attribute {attribute} is not emulated"),
        };
    }

    fn cuDeviceGetUuid_v2(call, result: &mut [u8; 16], device: i32) {
        *result = uuid(call.gpu(device));
    }

    fn cuDeviceGetName(_, name: &mut [u8; 13], room: i32, _device: i32) {
        demand!(room >= 13, "a name needs more room than {room}");
        *name = *b"emulated GPU\0";
    }

    fn cuDeviceCanAccessPeer(call, can: &mut i32, device: i32, peer: i32) {
        *can = (device != peer && machine().link(call.gpu(device), call.gpu(peer)) != Link::None).into();
    }

    fn cuDevicePrimaryCtxRetain(call, context: &mut Handle, device: i32) {
        *context = context_of(call.gpu(device));
    }

    fn cuDevicePrimaryCtxRelease_v2(call, device: i32) {
        call.gpu(device);
    }

    // A GPU has only one context here, so this is that one again.
    fn cuCtxCreate_v2(call, context: &mut Handle, _flags: u32, device: i32) {
        *context = context_of(call.gpu(device));
        CONTEXTS.with_borrow_mut(|stack| stack.push(call.gpu(device)));
    }

    fn cuCtxDestroy_v2(_, context: Handle) {
        gpu_of(context);
    }

    fn cuCtxSetLimit(call, _limit: u32, _value: usize) {
        call.current();
    }

    fn cuCtxSetCurrent(_, context: Handle) {
        CONTEXTS.with_borrow_mut(|stack| {
            stack.pop();
            stack.extend((context != 0).then(|| gpu_of(context)));
        });
    }

    fn cuCtxSynchronize(call) {
        call.drain();
    }

    fn cuCtxGetCurrent(_, context: &mut Handle) {
        *context = CONTEXTS.with_borrow(|stack| stack.last().map_or(0, |&gpu| context_of(gpu)));
    }

    fn cuCtxPushCurrent_v2(_, context: Handle) {
        CONTEXTS.with_borrow_mut(|stack| stack.push(gpu_of(context)));
    }

    fn cuCtxPopCurrent_v2(call, context: &mut Handle) {
        *context = context_of(call.current());
        CONTEXTS.with_borrow_mut(Vec::pop);
    }

    fn cuCtxGetDevice(call, device: &mut i32) {
        *device = call.visible.iter().flatten().take_while(|&&gpu| gpu != call.current()).count() as i32;
    }

    fn cuCtxGetId(_, context: Handle, id: &mut u64) {
        *id = gpu_of(context) as u64;
    }

    fn cuCtxEnablePeerAccess(call, context: Handle, _flags: u32) {
        const ALREADY_ENABLED: u32 = 704;
        let (gpu, peer) = (call.current(), gpu_of(context));
        demand!(gpu != peer, "cuCtxEnablePeerAccess: wrong context: the peer is the current one");
        if machine().link(gpu, peer) == Link::None {
            return Err(NO_PEER_ACCESS);
        }
        if call.memory.peers[gpu] >> peer & 1 != 0 {
            return Err(ALREADY_ENABLED);
        }
        call.memory.peers[gpu] |= 1 << peer;
    }
}
