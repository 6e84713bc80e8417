//! Multicast objects.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::memory::{GRANULE, INVALID_VALUE, NOT_SUPPORTED, OUT_OF_MEMORY};
use crate::driver::{Call, Code};
use crate::handles::Handle;
use crate::machine::{Refusal, machine};
use crate::memory::{Origin, SWITCH, Storage};
use crate::multicast::Table;

const ILLEGAL_STATE: Code = 401;
const SYSTEM_NOT_READY: Code = 802;

/// A `CUmulticastObjectProp`.
#[repr(C)]
pub struct MulticastProperties {
    devices: u32,
    bytes: usize,
    handle_kinds: u64,
    flags: u64,
}

impl Call {
    fn object(&mut self, handle: Handle) -> Arc<Storage> {
        let (home, storage) = self.physical.at(handle).clone();
        demand!(home == SWITCH, "{}: {handle:#x} is no multicast object", self.name);
        storage
    }
}

calls! {
    fn cuMulticastGetGranularity(_, granule: &mut usize, _properties: &MulticastProperties, _option: u32) {
        machine().multicast.then_some(()).ok_or(NOT_SUPPORTED)?;
        *granule = GRANULE;
    }

    fn cuMulticastCreate(call, handle: &mut Handle, properties: &MulticastProperties) {
        let MulticastProperties { devices, bytes, handle_kinds, flags } = *properties;
        demand!(machine().multicast && flags == 0 && handle_kinds.is_power_of_two(), "cuMulticastCreate: that is not emulated");
        (devices > 1 && bytes > 0 && bytes.is_multiple_of(GRANULE)).then_some(()).ok_or(INVALID_VALUE)?;
        machine().allow(Refusal::MulticastCreate, call.current(), OUT_OF_MEMORY)?;
        *handle = call.physical.add((SWITCH, Table::create(devices, bytes).into()));
    }

    fn cuMulticastAddDevice(call, handle: Handle, device: i32) {
        let (object, gpu) = (call.object(handle), call.gpu(device));
        machine().allow(Refusal::MulticastAddDevice, gpu, ILLEGAL_STATE)?;
        demand!(Table::of(&object).by_gpu[gpu].is_added.swap(1, SeqCst) == 0, "GPU {gpu} is added twice");
    }

    fn cuMulticastBindAddr(call, handle: Handle, offset: usize, address: u64, bytes: usize, _flags: u64) {
        let object = call.object(handle);
        let table = Table::of(&object);
        table.demand_all_added(call.name);
        demand!(offset == 0 && bytes as u64 == table.bytes.load(SeqCst), "only a bind of a whole object is emulated");
        let region = call.memory.region(address, Origin::Reserved);
        let (gpu, storage) = region.home.zip(region.storage.as_ref()).filter(|_| bytes <= region.bytes).ok_or(INVALID_VALUE)?;
        machine().allow(Refusal::MulticastBind, gpu, SYSTEM_NOT_READY)?;
        table.bind(gpu, storage).then_some(()).ok_or(INVALID_VALUE)?;
    }

    fn cuMulticastUnbind(call, handle: Handle, device: i32, offset: usize, bytes: usize) {
        let object = call.object(handle);
        let table = Table::of(&object);
        let was_bound = table.by_gpu[call.gpu(device)].memory.swap(0, SeqCst) != 0;
        demand!(was_bound && offset == 0 && bytes as u64 == table.bytes.load(SeqCst), "cuMulticastUnbind: that was not bound");
    }
}
