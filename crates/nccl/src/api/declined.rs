//! Calls for features that allfold lacks. docs/compatibility.md lists them.
//!
//! Every name is exported all the same. A process may have NVIDIA's library loaded too, and a missing
//! name would bind to that and hand it our communicator. Arguments that are not read are not declared.

use crate::abi::boundary::{Failure, Result, code, enter};
use crate::abi::device::Team;
use crate::runtime::group;

fn decline() -> Result {
    Err(Failure::new(code::USAGE, "allfold does not support this call"))
}

macro_rules! declined {
    ($($name:ident)*) => {
        exports! {$(fn $name() { group::member(decline) })*}
    };
}

declined! {
    ncclGinBarrierCreateRequirement ncclGinInboxA2ACreateRequirement ncclGinOutboxCreateRequirement
    ncclGetCftDeviceLeInfo ncclGetPeerDeviceLeInfo ncclGetMultimemDeviceLeInfo
}

/// Calls with no result code say that they decline, and return a team that stands for nothing.
macro_rules! declined_teams {
    ($($name:ident)*) => {
        with_profiler_alias! {$(
            fn $name() -> Team {
                enter(stringify!($name), decline);
                Team::default()
            }
        )*}
    };
}

declined_teams! { ncclTeamCft ncclTeamCftMultimem }
