//! Calls for features that allfold lacks. docs/compatibility.md lists them.
//!
//! Every name is exported all the same. A process may have NVIDIA's library loaded too, and a missing
//! name would bind to that and hand it our communicator. Arguments that are not read are not declared.

use std::ffi::{c_int, c_void};

use crate::boundary::{Failure, Result, code, enter, place};
use crate::group;
use crate::handle::Handle;
use crate::types::Comm;

fn decline() -> Result {
    Err(Failure::new(code::USAGE, "allfold does not support this call"))
}

macro_rules! declined {
    ($($name:ident)*) => {
        exports! {$(fn $name() { group::member(decline) })*}
    };
}

declined! {
    ncclPutSignal ncclSignal ncclWaitSignal ncclSetEncryption
    ncclDevCommCreate ncclDevCommDestroy
    ncclLsaBarrierCreateRequirement ncclLLA2ACreateRequirement ncclGinBarrierCreateRequirement
    ncclGinInboxA2ACreateRequirement ncclGinOutboxCreateRequirement
    ncclGetPeerDevicePointer ncclGetLsaDevicePointer ncclGetMultimemDevicePointer ncclGetLsaMultimemDevicePointer
    ncclGetCftDeviceLeInfo ncclGetPeerDeviceLeInfo ncclGetMultimemDeviceLeInfo
}

/// A `ncclTeam_t`: its size, this rank's place, and its stride.
#[repr(C)]
pub struct Team([c_int; 3]);

/// Calls with no result code say that they decline, and return a value that stands for nothing.
macro_rules! declined_with {
    ($($($name:ident)* -> $result:ty = $value:expr;)*) => {
        twins! {$($(
            fn $name() -> $result {
                enter(stringify!($name), decline);
                $value
            }
        )*)*}
    };
}

declined_with! {
    ncclTeamWorld ncclTeamLsa ncclTeamRail ncclTeamCft ncclTeamCftMultimem -> Team = Team([0; 3]);
    ncclTeamRankToWorld ncclTeamRankToLsa -> c_int = -1;
    ncclLLA2ACalcSlots -> c_int = 0;
}

/// Succeeds with a null result, as NCCL does on hardware without the feature.
///
/// # Safety
/// `result` must be null or a place.
unsafe fn nothing(comm: Comm, name: &str, result: *mut *mut c_void) -> Result {
    Handle::find(comm)?;
    // SAFETY: the caller vouches for the place.
    unsafe { place(name, result) }?.write(std::ptr::null_mut());
    log::info!("allfold does not register buffers, so {name} is null; calls work on any buffer");
    Ok(())
}

fn forget(comm: Comm, name: &str, registration: *mut c_void) -> Result {
    Handle::find(comm)?;
    require!(registration.is_null(), ARGUMENT, "{name} is not from this library");
    Ok(())
}

exports! {
    fn ncclCommRegister(comm: Comm, _buff: *mut c_void, _size: usize, handle: *mut *mut c_void) {
        // SAFETY: the caller gives a place.
        unsafe { nothing(comm, "handle", handle) }
    }

    fn ncclCommWindowRegister(comm: Comm, _buff: *mut c_void, _size: usize, win: *mut *mut c_void, _flags: c_int) {
        // SAFETY: the caller gives a place.
        unsafe { nothing(comm, "win", win) }
    }

    fn ncclWinGetUserPtr(comm: Comm, _win: *mut c_void, outUserPtr: *mut *mut c_void) {
        // SAFETY: the caller gives a place.
        unsafe { nothing(comm, "outUserPtr", outUserPtr) }
    }

    fn ncclCommDeregister(comm: Comm, handle: *mut c_void) {
        forget(comm, "handle", handle)
    }

    fn ncclCommWindowDeregister(comm: Comm, win: *mut c_void) {
        forget(comm, "win", win)
    }
}
