//! The tables of a net plugin. From v6 to v12, or from v8 for CollNet, their functions keep their places, and some change their arguments.

#![allow(non_snake_case)]

use std::ffi::{c_char, c_int, c_void};

use crate::logger::Logger;
use crate::{forms, function};

pub type Handle = *mut c_void;
/// What a listener gives for its peer to connect with.
pub type Address = [u8; 128];
/// It holds a traffic class.
pub type Config = c_int;
pub type OnEvent = extern "C" fn(*mut Handle, c_int, Handle, i64, Handle) -> c_int;

forms! {
    Init { init_v6(Logger) init_v10(Logger, OnEvent) init_v11(&mut Handle, u64, *mut Config, Logger, OnEvent) }
    Listen { listen_v6(c_int, *mut Address, &mut Handle) listen_v11(Handle, c_int, *mut Address, &mut Handle) }
    CollInit { init_v8(Logger) init_v11(&mut Handle, u64, Logger) }
    AllReduce {
        iallreduce_v8(Handle, u64, u64, c_int, c_int, c_int, Handle, Handle, &mut Handle)
        iallreduce_v9(Handle, u64, u64, usize, c_int, c_int, Handle, Handle, &mut Handle)
    }
    Accept { accept_v6(Handle, &mut Handle) accept_v7(Handle, &mut Handle, *mut Handle) }
    Register { regMr_v6(Handle, u64, c_int, c_int, &mut Handle) regMr_v8(Handle, u64, usize, c_int, &mut Handle) }
    Connect {
        connect_v6(c_int, *mut Address, &mut Handle)
        connect_v7(c_int, *mut Address, &mut Handle, *mut Handle)
        connect_v10(c_int, *mut Config, *mut Address, &mut Handle, *mut Handle)
        connect_v11(Handle, c_int, *mut Address, &mut Handle, *mut Handle)
    }
    Send {
        isend_v6(Handle, u64, c_int, c_int, Handle, &mut Handle)
        isend_v9(Handle, u64, usize, c_int, Handle, &mut Handle)
        isend_v10(Handle, u64, usize, c_int, Handle, Handle, &mut Handle)
    }
    Receive {
        irecv_v6(Handle, c_int, &mut u64, &mut c_int, &mut c_int, &mut Handle, &mut Handle)
        irecv_v9(Handle, c_int, &mut u64, &mut usize, &mut c_int, &mut Handle, &mut Handle)
        irecv_v10(Handle, c_int, &mut u64, &mut usize, &mut c_int, &mut Handle, &mut Handle, &mut Handle)
    }
}

#[repr(C)]
pub struct Table {
    pub name: *const c_char,
    pub init: Init,
    pub devices: function!(&mut c_int),
    pub getProperties: function!(c_int, &mut Properties),
    pub listen: Listen,
    pub connect: Connect,
    pub accept: Accept,
    pub regMr: Register,
    pub regMrDmaBuf: function!(Handle, u64, usize, c_int, u64, c_int, &mut Handle),
    pub deregMr: function!(Handle, Handle),
    pub isend: Send,
    pub irecv: Receive,
    pub iflush: function!(Handle, c_int, &mut u64, &mut c_int, &mut Handle, &mut Handle),
    pub test: function!(Handle, &mut c_int, &mut c_int),
    pub closeSend: function!(Handle),
    pub closeRecv: function!(Handle),
    pub closeListen: function!(Handle),
}

#[repr(C)]
pub struct TableV11 {
    start: Table,
    unused: [usize; 3],
    pub finalize: function!(Handle),
}

#[repr(C)]
pub struct CollTable {
    pub name: *const c_char,
    pub init: CollInit,
    pub devices: function!(&mut c_int),
    pub getProperties: function!(c_int, &mut Properties),
    pub listen: Listen,
    pub connect: function!(*mut *mut Address, c_int, c_int, Handle, &mut Handle),
    pub reduceSupport: function!(c_int, c_int, &mut c_int),
    pub regMr: function!(Handle, u64, usize, c_int, &mut Handle),
    pub regMrDmaBuf: function!(Handle, u64, usize, c_int, u64, c_int, &mut Handle),
    pub deregMr: function!(Handle, Handle),
    pub iallreduce: AllReduce,
    unused: [usize; 2],
    pub iflush: function!(Handle, u64, c_int, Handle, &mut Handle),
    pub test: function!(Handle, &mut c_int, &mut c_int),
    pub closeColl: function!(Handle),
    pub closeListen: function!(Handle),
}

#[repr(C)]
pub struct CollTableV11 {
    start: CollTable,
    unused: usize,
    pub finalize: function!(Handle),
}

#[repr(C)]
pub union Properties {
    /// v6 ends before `offload`.
    pub v7: Basics<0>,
    pub v8: Basics<1>,
    pub v9: Limited<4>,
    pub v12: Limited<8>,
}

/// From v8 a flag says that memory is registered for all connections, and from v9 one forces flushes. allfold needs neither.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Basics<const FLAGS: usize> {
    pub name: *const c_char,
    pci_path: *const c_char,
    guid: u64,
    pub pointers: c_int,
    flags: [c_int; FLAGS],
    pub megabits: c_int,
    port: c_int,
    latency: f32,
    pub max_connections: c_int,
    max_receives: c_int,
    /// Other than 0, data in GPU memory needs code of NCCL's kernels.
    pub offload: c_int,
    offload_version: c_int,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Limited<const PARTS: usize> {
    pub basics: Basics<2>,
    part_count: c_int,
    parts: [c_int; PARTS],
    pub max_bytes: usize,
    rest: [u64; 2],
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::assert_offsets;

    #[test]
    fn layouts_are_as_published() {
        assert_offsets!(Table: init 8, devices 16, getProperties 24, listen 32, connect 40, accept 48, regMr 56);
        assert_offsets!(Table: regMrDmaBuf 64, deregMr 72, isend 80, irecv 88, iflush 96, test 104, closeSend 112);
        assert_offsets!(Table: closeRecv 120, closeListen 128);
        assert_offsets!(CollTable: listen 32, connect 40, reduceSupport 48, regMr 56, regMrDmaBuf 64, deregMr 72);
        assert_offsets!(CollTable: iallreduce 80, iflush 104, test 112, closeColl 120, closeListen 128);
        assert_offsets!(CollTableV11: finalize 144);
        assert_offsets!(TableV11: finalize 160);
        assert_offsets!(Basics<0>: pointers 24, megabits 28, max_connections 40, offload 48);
        assert_offsets!(Basics<1>: pointers 24, megabits 32, max_connections 44, offload 52);
        assert_offsets!(Basics<2>: pointers 24, megabits 36, max_connections 48, offload 56);
        assert_offsets!(Limited<4>: max_bytes 88);
        assert_offsets!(Limited<8>: max_bytes 104);
        assert_eq!(size_of::<Properties>(), 128);
    }
}
