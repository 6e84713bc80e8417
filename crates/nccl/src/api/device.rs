//! The host's side of the device API, within one host or NVLink domain. The device's side is in the program, from NCCL's headers.

use std::ffi::{c_int, c_void};
use std::ptr::{null, null_mut};

use allfold::{Communicator, Window};

use crate::abi::boundary::{Failure, Result, code, enter, out_pointer};
use crate::abi::device::{DeviceLayout, Provision, Requirements, Resource, Team, barrier_bytes};
use crate::abi::types::Comm;
use crate::lock;
use crate::runtime::group;
use crate::runtime::handle::Handle;
use crate::runtime::jobs::Job;

fn team(size: usize, rank: usize, stride: usize) -> Team {
    Team { size: size as c_int, rank: rank as c_int, stride: stride as c_int }
}

fn world(communicator: &Communicator) -> Team {
    team(communicator.ranks(), communicator.rank(), 1)
}

fn lsa(communicator: &Communicator) -> Team {
    team(communicator.lsa_size(), communicator.rank() % communicator.lsa_size(), 1)
}

/// For calls with no result code, which log a bad handle.
fn tell<T>(function: &str, comm: Comm, read: impl FnOnce(&Communicator) -> T) -> Option<T> {
    let mut told = None;
    enter(function, || {
        told = Some(read(Handle::find(comm)?.ready()?));
        Ok(())
    });
    told
}

/// # Safety
/// `reqs` must be null or requirements, and `result` null or a place until the call has ended.
unsafe fn create(comm: Comm, reqs: *const u8, result: *mut u8) -> Result {
    let handle = Handle::find(comm)?;
    let communicator = handle.open()?;
    require!(!reqs.is_null() && !result.is_null(), ARGUMENT, "reqs or outDevComm is null");
    // SAFETY: the caller vouches for the requirements.
    let required = unsafe {
        Requirements::read(reqs, handle.config.version, world(communicator), communicator.multicast_base())
    }?;
    let (join, rank, ranks) =
        (communicator.prepare_device_resources(required.bytes)?, communicator.rank(), communicator.ranks());
    let (result, owner) = (result.expose_provenance(), handle.clone());
    let create = move || {
        let allfold::DeviceResources { window, table, abort_flag } = join()?;
        require!(
            required.multimem.is_none() || window.multicast_offset().is_some(),
            ARGUMENT,
            "reqs asks for multimem, but no multicast object could be made: NCCL_DEBUG=INFO tells why"
        );
        let described = (window.handle(), window.description().expect("it is on a GPU"));
        let bytes = required.meet(Provision { rank, ranks, table, abort_flag, window: described });
        lock(&owner.windows).insert(window.handle(), window);
        // SAFETY: the caller gives a struct of its release.
        unsafe { std::ptr::with_exposed_provenance_mut::<u8>(result).copy_from(bytes.as_ptr(), bytes.len()) };
        Ok(())
    };
    group::jobs(vec![Job::new(Vec::new(), create).under(handle)])
}

/// Fills in a handle that is a resource's and a count, and the requirement for it.
///
/// # Safety
/// The pointers must be null or places.
unsafe fn require_resource(
    count: c_int,
    bytes: usize,
    handle: *mut [u32; 2],
    requirement: *mut Resource,
) -> Result {
    // SAFETY: the caller vouches for the places.
    unsafe {
        let [handle, _] = out_pointer("outHandle", handle)?.write([0, count as u32]);
        out_pointer("outReq", requirement)?.write(Resource { next: null(), bytes, alignment: 16, handle });
    }
    Ok(())
}

/// `find` gives where the window's first byte is reached, if anywhere.
///
/// # Safety
/// `result` must be null or a place.
unsafe fn point(
    window: *mut c_void,
    offset: usize,
    result: *mut *mut c_void,
    find: impl FnOnce(&Communicator, &Window<u8>) -> Result<Option<u64>>,
) -> Result {
    // SAFETY: the caller vouches for the place.
    let result = unsafe { out_pointer("outPtr", result) }?.write(null_mut());
    let handle = Handle::of_window(window)
        .ok_or_else(|| Failure::new(code::ARGUMENT, "window is null, deregistered or no window"))?;
    let communicator = handle.ready()?;
    let (own, start) = handle.window(window, |it| (it.part(communicator.rank()), find(communicator, it)))?;
    let bytes = own.map_or(0, |it| it.end - it.start);
    require!((offset as u64) < bytes, ARGUMENT, "offset is {offset}, but the window has {bytes} bytes");
    *result = start?.map_or(0, |start| start + offset as u64) as *mut c_void;
    Ok(())
}

exports! {
    fn ncclDevCommCreate(comm: Comm, reqs: *const u8, outDevComm: *mut u8) {
        // SAFETY: NCCL asks the same of its callers.
        group::member(|| unsafe { create(comm, reqs, outDevComm) })
    }

    fn ncclDevCommDestroy(comm: Comm, devComm: *const u8) {
        let handle = Handle::find(comm)?;
        require!(!devComm.is_null(), ARGUMENT, "devComm is null");
        // SAFETY: the caller gives a device communicator.
        let window = lock(&handle.windows).remove(&unsafe { DeviceLayout::resource_window(devComm) });
        require!(window.is_some(), ARGUMENT, "devComm is destroyed, or is not of this comm");
        Ok(())
    }

    fn ncclLsaBarrierCreateRequirement(team: Team, nBarriers: c_int, outHandle: *mut [u32; 2], outReq: *mut Resource) {
        require!(nBarriers >= 0 && team.size >= 0, ARGUMENT, "nBarriers or the team's size is negative");
        // SAFETY: the caller gives places.
        unsafe { require_resource(nBarriers, barrier_bytes(nBarriers as usize, team.size as usize), outHandle, outReq) }
    }

    fn ncclLLA2ACreateRequirement(nBlocks: c_int, nSlots: c_int, outHandle: *mut [u32; 2], outReq: *mut Resource) {
        require!(nBlocks >= 0 && nSlots >= 0, ARGUMENT, "nBlocks or nSlots is negative");
        // A block has a line for its epoch, and two sets of slots.
        let bytes = (nBlocks as usize * (1 + 2 * nSlots as usize)).saturating_mul(16);
        // SAFETY: the caller gives places.
        unsafe { require_resource(nSlots, bytes, outHandle, outReq) }
    }

    fn ncclGetPeerDevicePointer(window: *mut c_void, offset: usize, peer: c_int, outPtr: *mut *mut c_void) {
        let find = |communicator: &Communicator, window: &Window<u8>| {
            let last = communicator.ranks() - 1;
            require!(peer as usize <= last, ARGUMENT, "peer is {peer}, but the ranks are 0 to {last}");
            Ok(window.part(peer as usize).map(|it| it.start))
        };
        // SAFETY: the caller gives a place.
        unsafe { point(window, offset, outPtr, find) }
    }

    fn ncclGetLsaDevicePointer(window: *mut c_void, offset: usize, lsaRank: c_int, outPtr: *mut *mut c_void) {
        let find = |communicator: &Communicator, window: &Window<u8>| {
            let Team { size, rank, .. } = lsa(communicator);
            require!((0..size).contains(&lsaRank), ARGUMENT, "lsaRank is {lsaRank}, but the team has {size} ranks");
            Ok(window.part(communicator.rank() - rank as usize + lsaRank as usize).map(|it| it.start))
        };
        // SAFETY: the caller gives a place.
        unsafe { point(window, offset, outPtr, find) }
    }

    fn ncclGetMultimemDevicePointer(window: *mut c_void, offset: usize, multimem: u64, outPtr: *mut *mut c_void) {
        require!(multimem != 0, ARGUMENT, "multimem is null: ask for it in ncclDevCommCreate");
        // SAFETY: the caller gives a place.
        unsafe { point(window, offset, outPtr, |_, it| Ok(it.multicast_offset().map(|it| multimem + it))) }
    }

    fn ncclGetLsaMultimemDevicePointer(window: *mut c_void, offset: usize, outPtr: *mut *mut c_void) {
        let find = |communicator: &Communicator, window: &Window<u8>| {
            Ok(communicator.multicast_base().zip(window.multicast_offset()).map(|(base, offset)| base + offset))
        };
        // SAFETY: the caller gives a place.
        unsafe { point(window, offset, outPtr, find) }
    }
}

with_profiler_alias! {
    fn ncclTeamWorld(comm: Comm) -> Team {
        tell("ncclTeamWorld", comm, world).unwrap_or_default()
    }

    fn ncclTeamLsa(comm: Comm) -> Team {
        tell("ncclTeamLsa", comm, lsa).unwrap_or_default()
    }

    fn ncclTeamRail(comm: Comm) -> Team {
        let rail = |it: &Communicator| team(it.ranks() / it.lsa_size(), it.rank() / it.lsa_size(), it.lsa_size());
        tell("ncclTeamRail", comm, rail).unwrap_or_default()
    }

    fn ncclTeamRankToWorld(comm: Comm, team: Team, rank: c_int) -> c_int {
        tell("ncclTeamRankToWorld", comm, world).map_or(-1, |it| it.translate(team, rank))
    }

    fn ncclTeamRankToLsa(comm: Comm, team: Team, rank: c_int) -> c_int {
        tell("ncclTeamRankToLsa", comm, lsa).map_or(-1, |it| it.translate(team, rank))
    }

    fn ncclLLA2ACalcSlots(maxElts: c_int, maxEltSize: c_int) -> c_int {
        // A slot holds eight bytes.
        maxElts.saturating_mul((maxEltSize.max(0) as u32).div_ceil(8) as c_int)
    }
}
