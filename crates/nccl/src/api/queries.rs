//! Calls that only tell.

use std::ffi::{c_char, c_int};

use allfold::{Communicator, Location};

use crate::abi::boundary::{Result, out_pointer};
use crate::abi::device::DeviceLayout;
use crate::abi::types::{Comm, Header, VERSION};
use crate::runtime::handle::Handle;

/// # Safety
/// `result` must be null or a place.
unsafe fn query(comm: Comm, name: &str, result: *mut c_int, value: fn(&Communicator) -> usize) -> Result {
    let value = value(Handle::find(comm)?.ready()?) as c_int;
    // SAFETY: the caller vouches for the place.
    unsafe { out_pointer(name, result) }?.write(value);
    Ok(())
}

/// A host rank's device is -1.
fn device(communicator: &Communicator) -> usize {
    match communicator.location() {
        Location::Host => usize::MAX,
        Location::Gpu(ordinal) => ordinal,
    }
}

/// A `ncclCommProperties_t`. The fields of features that allfold lacks are zero.
#[repr(C)]
struct Properties {
    header: Header,
    rank: c_int,
    ranks: c_int,
    device: c_int,
    nvml_device: c_int,
    has_device_api: bool,
    has_multimem: bool,
    no_gin: [u8; 6],
    lsa_teams: c_int,
    has_one_sided_calls: bool,
    later_features: [u8; 91],
    device_comm_bytes: usize,
    no_cft: [u8; 8],
}

exports! {
    fn ncclGetVersion(version: *mut c_int) {
        // SAFETY: the caller gives a place.
        unsafe { out_pointer("version", version) }?.write(VERSION);
        Ok(())
    }

    fn ncclCommCount(comm: Comm, count: *mut c_int) {
        // SAFETY: the caller gives a place.
        unsafe { query(comm, "count", count, Communicator::ranks) }
    }

    fn ncclCommUserRank(comm: Comm, rank: *mut c_int) {
        // SAFETY: the caller gives a place.
        unsafe { query(comm, "rank", rank, Communicator::rank) }
    }

    fn ncclCommCuDevice(comm: Comm, result: *mut c_int) {
        // SAFETY: the caller gives a place.
        unsafe { query(comm, "device", result, device) }
    }

    fn ncclCommGetAsyncError(comm: Comm, asyncError: *mut c_int) {
        let state = Handle::find(comm)?.state();
        // SAFETY: the caller gives a place.
        unsafe { out_pointer("asyncError", asyncError) }?.write(state);
        Ok(())
    }

    fn ncclCommQueryProperties(comm: Comm, props: *mut u8) {
        let handle = Handle::find(comm)?;
        let communicator = handle.ready()?;
        // SAFETY: the caller gives a struct with a header.
        let header = unsafe { out_pointer("props", props.cast::<Header>())?.assume_init() };
        require!(header.magic == Header::MAGIC, USAGE, "props was not set up with NCCL_COMM_PROPERTIES_INITIALIZER");
        let [rank, ranks, device] = [communicator.rank(), communicator.ranks(), device(communicator)].map(|it| it as c_int);
        let has_device_api = communicator.has_device_api() && DeviceLayout::of(header.version).is_some();
        let properties = Properties {
            header, rank, ranks, device, has_device_api,
            nvml_device: -1,
            has_multimem: has_device_api && communicator.multicast_base().is_some(),
            no_gin: [0; 6],
            lsa_teams: ranks / communicator.lsa_size() as c_int,
            has_one_sided_calls: communicator.has_one_sided_calls(),
            later_features: [0; 91],
            device_comm_bytes: DeviceLayout::NEWEST.bytes,
            no_cft: [0; 8],
        };
        // SAFETY: no more is written than the caller's struct holds.
        unsafe { props.copy_from((&raw const properties).cast(), header.size.min(size_of::<Properties>())) };
        Ok(())
    }
}

with_profiler_alias! {
    fn ncclGetErrorString(result: c_int) -> *const c_char {
        let texts = [
            c"no error",
            c"a CUDA call failed (see ncclGetLastError)",
            c"a system call failed (see ncclGetLastError)",
            c"internal error in allfold (see ncclGetLastError)",
            c"invalid argument (see ncclGetLastError)",
            c"invalid usage (see ncclGetLastError)",
            c"another rank failed or left (see ncclGetLastError)",
            c"the operation is in progress",
            c"the operation timed out",
        ];
        texts.get(result as usize).unwrap_or(&c"unknown result code").as_ptr()
    }

    fn ncclGetLastError(comm: Comm) -> *const c_char {
        _ = Handle::find(comm).map(|handle| handle.state());
        crate::abi::logging::last_error()
    }
}
