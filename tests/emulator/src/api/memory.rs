//! Device memory, registered host memory, IPC and virtual memory management.

use std::ffi::c_void;
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd};
use std::sync::Arc;

use rustix::fs::{FlockOperation, flock};
use rustix::mm::{MapFlags, ProtFlags, mmap};

use super::context::{NO_PEER_ACCESS, context_of};
use crate::driver::{Call, Code};
use crate::handles::Handle;
use crate::machine::{Link, MAX_GPUS, Refusal, machine};
use crate::memory::{CAPACITY, Creation, GPU_BYTES, Origin, PITCH, Region, SWITCH, Storage};
use crate::multicast::Table;
use crate::objects::IpcHandle;

pub(crate) const INVALID_VALUE: Code = 1;
pub(crate) const OUT_OF_MEMORY: Code = 2;
const NOT_PERMITTED: Code = 800;
pub(crate) const NOT_SUPPORTED: Code = 801;
pub(crate) const GRANULE: usize = 2 << 20;
const DESCRIPTOR: u32 = 1;
const FABRIC: u32 = 8;

const CONTEXT: u32 = 1;
const MEMORY_TYPE: u32 = 2;
const DEVICE_POINTER: u32 = 3;
const BUFFER_ID: u32 = 7;
const IS_MANAGED: u32 = 8;
const ORDINAL: u32 = 9;
const HAS_IPC_HANDLE: u32 = 10;
const START: u32 = 11;
const SIZE: u32 = 12;
const HANDLE_KINDS: u32 = 14;
const SERVES_RDMA: u32 = 15;
const ACCESS: u32 = 16;

/// A `CUmemAllocationProp`, and a `CUmemAccessDesc`.
type Properties = [i32; 8];
type Access = [i32; 3];

impl Call {
    /// A region that the current context has mapped.
    fn region(&mut self, origin: Origin, bytes: usize, place: Option<(usize, Storage)>) -> Region {
        self.refuse_during_capture();
        let (home, storage) = place.map(|(gpu, storage)| (gpu, Arc::new(storage))).unzip();
        Region {
            origin,
            bytes,
            storage,
            home,
            open_to: 1 << self.current(),
            shared: origin != Origin::Allocated,
            replicas: Vec::new(),
        }
    }

    /// Puts an allocation in a file, and gives its descriptor and size.
    fn export(&mut self, address: u64) -> (i32, usize) {
        let gpu = self.memory.region(address, Origin::Allocated).home.expect("device memory");
        self.demand_current(gpu, "memory");
        let region = self.memory.region(address, Origin::Allocated);
        let storage = region.storage.as_mut().expect("device memory");
        if let Storage::Private(_) = **storage {
            (*storage, region.shared) = (storage.in_file(gpu).into(), true);
        }
        let Storage::File(file, _) = &**storage else { unreachable!("it was just put in a file") };
        (file.as_raw_fd(), region.bytes)
    }

    fn release(&mut self, address: u64, origin: Origin) {
        let gpu = self.memory.region(address, origin).open_to.ilog2() as usize;
        self.demand_current(gpu, "memory");
        self.drain();
        self.memory.remove(address, origin);
    }

    /// The value of a pointer's attribute, if it has one, and its size.
    fn attribute(&mut self, attribute: u32, address: u64) -> (Option<u64>, usize) {
        if [DEVICE_POINTER, ACCESS].contains(&attribute) {
            let gpu = self.current();
            let is_open = self.memory.is_open(address, gpu);
            return if attribute == ACCESS {
                (Some(3 * u64::from(is_open)), 4)
            } else {
                (is_open.then_some(address), 8)
            };
        }
        let Some((region, offset)) = self.memory.find(address) else {
            return (None, if [CONTEXT, BUFFER_ID, START, SIZE].contains(&attribute) { 8 } else { 1 });
        };
        let Region { origin, bytes, home, .. } = *region;
        let storage = region.storage.as_ref().map(Arc::as_ptr);
        let creation = self.memory.creations.iter().find(|it| Some(it.storage.as_ptr()) == storage);
        let plain = home.filter(|_| origin == Origin::Allocated);
        let ordinal = self.visible.iter().flatten().position(|&gpu| Some(gpu) == home);
        match attribute {
            CONTEXT => (plain.map(|gpu| context_of(gpu) as u64), 8),
            MEMORY_TYPE => (Some(1 + u64::from(home.is_some())), 4),
            IS_MANAGED => (Some(0), 1),
            ORDINAL => (Some(ordinal.map_or(u64::MAX, |it| it as u64)), 4),
            HAS_IPC_HANDLE => (Some(plain.is_some().into()), 1),
            // No address is used twice, so one can serve as an id.
            BUFFER_ID | START => (Some(address - offset as u64), 8),
            SIZE => (Some(bytes as u64), 8),
            HANDLE_KINDS => (Some(creation.map_or(0, |it| it.handle_kinds.into())), 4),
            SERVES_RDMA => (Some(creation.is_none_or(|it| it.serves_rdma).into()), 1),
            _ => fault!("attribute {attribute} of a pointer is not emulated"),
        }
    }

    fn whole_mapping(&mut self, address: u64, bytes: usize) -> &mut Region {
        let region = self.memory.region(address, Origin::Reserved);
        demand!(region.bytes == bytes, "only calls on a whole mapping are emulated");
        region
    }
}

fn room_for(bytes: usize) -> Result<usize, Code> {
    match bytes {
        0 => Err(INVALID_VALUE),
        1..=CAPACITY => Ok(bytes),
        _ => Err(OUT_OF_MEMORY),
    }
}

calls! {
    fn cuMemGetInfo_v2(call, free: &mut usize, total: &mut usize) {
        (*free, *total) = (call.memory.free(call.current()), GPU_BYTES);
    }

    fn cuMemAlloc_v2(call, address: &mut u64, bytes: usize) {
        (bytes <= call.memory.free(call.current())).then_some(()).ok_or(OUT_OF_MEMORY)?;
        let place = (call.current(), Storage::private(room_for(bytes)?));
        let region = call.region(Origin::Allocated, bytes, Some(place));
        *address = call.memory.add(region);
    }

    fn cuMemFree_v2(call, address: u64) {
        if let Some(Storage::File(file, _)) = call.memory.region(address, Origin::Allocated).storage.as_deref() {
            demand!(
                machine().keeps_freed_memory || flock(file, FlockOperation::NonBlockingLockExclusive).is_ok(),
                "cuMemFree_v2: another process still has {address:#x} mapped"
            );
        }
        call.release(address, Origin::Allocated);
    }

    fn cuMemHostRegister_v2(call, start: *mut u8, bytes: usize, _flags: u32) {
        const ALREADY_REGISTERED: Code = 712;
        let region = call.region(Origin::Registered, bytes, None);
        call.memory.register(start as u64, region).then_some(()).ok_or(ALREADY_REGISTERED)?;
    }

    fn cuMemHostUnregister(call, start: *mut u8) {
        call.release(start as u64, Origin::Registered);
    }

    fn cuMemHostGetDevicePointer_v2(call, address: &mut u64, host: *mut u8, _flags: u32) {
        let gpu = call.current();
        *address = call.memory.resolve(host as u64, 1, Some(gpu)).pointer as u64;
    }

    fn cuPointerGetAttribute(call, result: *mut u8, attribute: u32, address: u64) {
        let (value, bytes) = call.attribute(attribute, address);
        // SAFETY: the caller gives room for the attribute.
        unsafe { result.copy_from(value.ok_or(INVALID_VALUE)?.to_le_bytes().as_ptr(), bytes) };
    }

    fn cuPointerGetAttributes(call, count: u32, attributes: *const u32, results: *const *mut u8, address: u64) {
        for index in 0..count as usize {
            // SAFETY: the caller gives that many.
            let (attribute, result) = unsafe { (*attributes.add(index), *results.add(index)) };
            demand!(![SERVES_RDMA, ACCESS].contains(&attribute), "cuPointerGetAttributes lacks attribute {attribute}");
            let (value, bytes) = call.attribute(attribute, address);
            // SAFETY: the caller gives room for the attribute.
            unsafe { result.copy_from(value.unwrap_or(0).to_le_bytes().as_ptr(), bytes) };
        }
    }

    fn cuMemGetAddressRange_v2(call, start: &mut u64, bytes: &mut usize, address: u64) {
        const NOT_FOUND: Code = 500;
        call.current();
        let (region, offset) = call.memory.find(address).ok_or(NOT_FOUND)?;
        (*start, *bytes) = (address - offset as u64, region.bytes);
    }

    fn cuIpcGetMemHandle(call, handle: &mut IpcHandle, address: u64) {
        let (process, (descriptor, bytes)) = (std::process::id(), call.export(address));
        *handle = IpcHandle { process, descriptor, bytes, address, place: call.memory.place(address), unused: [0; 4] };
    }

    fn cuMemGetHandleForAddressRange(call, descriptor: &mut i32, address: u64, bytes: usize, kind: u32, flags: u64) {
        let (file, whole) = call.export(address);
        demand!((kind, flags, bytes % 4096) == (1, 0, 0) && bytes <= whole, "only a dmabuf of whole pages is emulated");
        // SAFETY: the allocation keeps the file open, and the mapping replaces nothing. It is never removed.
        unsafe {
            let file = BorrowedFd::borrow_raw(file);
            if machine().peer_memory {
                let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::FIXED_NOREPLACE);
                // It may be mapped already, for another NIC.
                _ = mmap(address as *mut c_void, bytes, access, flags, file, 0);
            }
            *descriptor = file.try_clone_to_owned().expect("a free descriptor").into_raw_fd();
        }
    }

    fn cuIpcOpenMemHandle_v2(call, address: &mut u64, handle: IpcHandle, flags: u32) {
        const LAZY_ENABLE_PEER_ACCESS: u32 = 1;
        const INVALID_CONTEXT: Code = 201;
        const ALREADY_MAPPED: Code = 208;
        demand!(flags == LAZY_ENABLE_PEER_ACCESS, "cuIpcOpenMemHandle needs its one flag");
        (handle.process != std::process::id()).then_some(()).ok_or(INVALID_CONTEXT)?;
        machine().ipc.then_some(()).ok_or(NOT_PERMITTED)?;
        let is_in_the_way = |it: &IpcHandle| (it.process, it.place) == (handle.process, handle.place) && it.address != handle.address;
        (!call.imports.values().any(is_in_the_way)).then_some(()).ok_or(ALREADY_MAPPED)?;
        let (home, storage) = Storage::import(handle.process, handle.descriptor).ok_or(INVALID_VALUE)?;
        (machine().link(call.current(), home) != Link::None).then_some(()).ok_or(NO_PEER_ACCESS)?;
        // The lock tells the owner of this mapping. It is refused if the owner is freeing the memory.
        if let Storage::File(file, _) = &storage {
            flock(file, FlockOperation::NonBlockingLockShared).or(Err(INVALID_VALUE))?;
        }
        let region = call.region(Origin::Imported, handle.bytes, Some((home, storage)));
        *address = call.memory.add(region);
        call.imports.insert(*address, handle);
    }

    fn cuIpcCloseMemHandle(call, address: u64) {
        call.release(address, Origin::Imported);
        call.imports.remove(&address);
    }

    fn cuMemGetAllocationGranularity(_, granule: &mut usize, _properties: &Properties, _option: u32) {
        *granule = GRANULE;
    }

    fn cuMemCreate(call, handle: &mut Handle, bytes: usize, properties: &Properties, _flags: u64) {
        call.refuse_during_capture();
        let (gpu, handle_kinds, serves_rdma) = (call.gpu(properties[3]), properties[1] as u32, properties[6] & 0xff00 != 0);
        demand!(matches!(properties, [1, _, 1, _, 0, 0, 0 | 0x100, 0]), "cuMemCreate: {properties:?} is not emulated");
        machine().virtual_memory.then_some(()).ok_or(NOT_SUPPORTED)?;
        (handle_kinds & FABRIC == 0 || machine().imex).then_some(()).ok_or(NOT_PERMITTED)?;
        (handle_kinds & FABRIC != 0).then(|| machine().allow(Refusal::FabricCreate, gpu, NOT_PERMITTED)).transpose()?;
        (bytes <= call.memory.free(gpu)).then_some(()).ok_or(OUT_OF_MEMORY)?;
        demand!(bytes.is_multiple_of(GRANULE), "cuMemCreate: {bytes} is not a multiple of the granularity");
        let storage = Storage::private(room_for(bytes)?);
        let storage = Arc::new(if handle_kinds != 0 { storage.in_file(gpu) } else { storage });
        call.memory.creations.retain(|it| it.storage.strong_count() > 0);
        call.memory.creations.push(Creation { storage: Arc::downgrade(&storage), gpu, bytes, handle_kinds, serves_rdma });
        *handle = call.physical.add((gpu, storage));
    }

    fn cuMemRetainAllocationHandle(call, handle: &mut Handle, address: u64) {
        let (region, _) = call.memory.find(address).filter(|it| it.0.origin == Origin::Reserved).ok_or(INVALID_VALUE)?;
        let memory = region.home.zip(region.storage.clone()).ok_or(INVALID_VALUE)?;
        *handle = call.physical.add(memory);
    }

    fn cuMemRelease(call, handle: Handle) {
        call.physical.take(handle);
    }

    fn cuMemExportToShareableHandle(call, exported: *mut i32, handle: Handle, kind: u32, _flags: u64) {
        let (gpu, storage) = call.physical.at(handle).clone();
        let creation = call.memory.creations.iter().find(|it| it.storage.as_ptr() == Arc::as_ptr(&storage));
        let (Storage::File(file, _), true) = (&*storage, creation.is_none_or(|it| it.handle_kinds & kind != 0)) else {
            return Err(INVALID_VALUE);
        };
        // SAFETY: the caller gives room for a handle of that kind.
        unsafe {
            if kind == DESCRIPTOR {
                exported.write(file.try_clone().expect("a free descriptor").into_raw_fd());
            } else {
                machine().allow(Refusal::FabricExport, gpu, NOT_PERMITTED)?;
                exported.cast::<[i32; 2]>().write_unaligned([std::process::id() as i32, file.as_raw_fd()]);
            }
        }
    }

    fn cuMemImportFromShareableHandle(call, handle: &mut Handle, exported: *mut c_void, kind: u32) {
        machine().ipc.then_some(()).ok_or(NOT_PERMITTED)?;
        let (own, machine) = (call.current(), machine());
        let [process, descriptor] = match kind {
            DESCRIPTOR => [std::process::id() as i32, exported as i32],
            // SAFETY: the caller gives a handle of that kind.
            _ => unsafe { exported.cast::<[i32; 2]>().read_unaligned() },
        };
        let (gpu, storage) = Storage::import(process as u32, descriptor).ok_or(INVALID_VALUE)?;
        if gpu == SWITCH {
            machine.allow(Refusal::MulticastImport, own, NOT_PERMITTED)?;
        } else if kind == DESCRIPTOR {
            demand!(machine.own_gpus().contains(&gpu), "a descriptor has come from another host");
        } else {
            machine.allow(Refusal::FabricImport, own, NOT_PERMITTED)?;
            (machine.imex && machine.cliques.get(gpu) == machine.cliques.get(own)).then_some(()).ok_or(NOT_PERMITTED)?;
        }
        *handle = call.physical.add((gpu, storage.into()));
    }

    fn cuMemAddressReserve(call, address: &mut u64, bytes: usize, _alignment: usize, _hint: u64, _flags: u64) {
        (1..=MAX_GPUS * PITCH).contains(&bytes).then_some(()).ok_or(OUT_OF_MEMORY)?;
        for start in (0..bytes).step_by(PITCH) {
            let region = call.region(Origin::Reserved, PITCH.min(bytes - start), None);
            *address = call.memory.add(Region { open_to: 0, ..region }) - start as u64;
        }
        call.reservations.insert(*address, bytes);
    }

    fn cuMemAddressFree(call, address: u64, bytes: usize) {
        demand!(call.reservations.remove(&address) == Some(bytes), "cuMemAddressFree: it is no whole reservation");
        for address in (address..address + bytes as u64).step_by(PITCH) {
            demand!(call.memory.region(address, Origin::Reserved).storage.is_none(), "cuMemAddressFree: it is still mapped");
            call.memory.remove(address, Origin::Reserved);
        }
    }

    fn cuMemMap(call, address: u64, bytes: usize, _offset: usize, handle: Handle, _flags: u64) {
        let (gpu, storage) = call.physical.at(handle).clone();
        demand!(bytes.is_multiple_of(GRANULE), "cuMemMap: {bytes} is not a multiple of the granularity");
        if gpu == SWITCH {
            Table::of(&storage).demand_all_added(call.name);
            machine().allow(Refusal::MulticastMap, call.current(), OUT_OF_MEMORY)?;
        }
        let region = call.memory.region(address, Origin::Reserved);
        demand!(bytes <= std::mem::replace(&mut region.bytes, bytes), "cuMemMap: the range is not reserved");
        demand!(region.storage.replace(storage).is_none(), "cuMemMap: the range is mapped already");
        region.home = Some(gpu);
    }

    fn cuMemUnmap(call, address: u64, bytes: usize) {
        // Unlike a free, it waits for no kernel.
        call.refuse_during_capture();
        let region = call.whole_mapping(address, bytes);
        region.storage.take().ok_or(INVALID_VALUE)?;
        region.open_to = 0;
        std::mem::take(&mut region.replicas).into_iter().for_each(|it| call.memory.remove(it, Origin::Imported));
    }

    fn cuMemSetAccess(call, address: u64, bytes: usize, accesses: *const Access, count: usize) {
        // SAFETY: the caller gives that many.
        for &[_, device, _] in unsafe { std::slice::from_raw_parts(accesses, count) } {
            let (gpu, region) = (call.gpu(device), call.whole_mapping(address, bytes));
            let home = region.home.ok_or(INVALID_VALUE)?;
            (home == SWITCH || machine().link(gpu, home) != Link::None).then_some(()).ok_or(NO_PEER_ACCESS)?;
            region.open_to |= 1 << gpu;
        }
    }
}
