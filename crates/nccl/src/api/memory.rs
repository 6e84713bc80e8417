//! Memory for buffers, and a communicator's own.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use allfold::{Communicator, Location, Memory};

use crate::abi::boundary::{Result, out_pointer};
use crate::abi::types::Comm;
use crate::lock;
use crate::runtime::group;
use crate::runtime::handle::Handle;
use crate::runtime::jobs::Job;

static ALLOCATED: Mutex<BTreeMap<usize, Memory>> = Mutex::new(BTreeMap::new());

fn set_suspended(handle: Arc<Handle>, suspends: bool) -> Result {
    let (change, owner) = (handle.ready()?.prepare_suspension(suspends)?, handle.clone());
    let work = move || Ok(change().map(|()| owner.suspended.store(suspends, Ordering::Relaxed))?);
    group::jobs(vec![Job::new(Vec::new(), work).under(handle)])
}

exports! {
    fn ncclMemAlloc(ptr: *mut *mut c_void, size: usize) {
        // SAFETY: the caller gives a place.
        let result = unsafe { out_pointer("ptr", ptr) }?.write(std::ptr::null_mut());
        if size > 0 {
            let memory = Memory::new(Location::current()?, size)?;
            *result = memory.as_ptr().cast();
            lock(&ALLOCATED).insert(memory.as_ptr() as usize, memory);
        }
        Ok(())
    }

    fn ncclMemFree(ptr: *mut c_void) {
        let memory = lock(&ALLOCATED).remove(&(ptr as usize));
        require!(memory.is_some() || ptr.is_null(), ARGUMENT, "ptr ({ptr:p}) is freed, or is not from ncclMemAlloc");
        Ok(())
    }

    fn ncclCommSuspend(comm: Comm, flags: c_int) {
        const MEMORY: c_int = 1;
        let handle = Handle::find(comm)?;
        require!(matches!(flags, 0 | MEMORY), ARGUMENT, "flags is {flags}, but must be 0 or NCCL_SUSPEND_MEM");
        let communicator = handle.open()?;
        if flags == MEMORY { set_suspended(handle, true) } else { Ok(communicator.synchronize()?) }
    }

    fn ncclCommResume(comm: Comm) {
        let handle = Handle::find(comm)?;
        require!(handle.suspended.load(Ordering::Relaxed), USAGE, "comm is not suspended");
        set_suspended(handle, false)
    }

    fn ncclCommMemStats(comm: Comm, stat: c_int, value: *mut u64) {
        let handle = Handle::find(comm)?;
        let [bytes, suspendable] = [Communicator::gpu_bytes, Communicator::suspendable_bytes].map(|it| handle.ready().map(it));
        let [bytes, suspendable] = [bytes? as u64, suspendable? as u64];
        let values = [suspendable, handle.suspended.load(Ordering::Relaxed).into(), bytes - suspendable, bytes];
        require!((0..4).contains(&stat), ARGUMENT, "stat is {stat}, but must be 0 to 3");
        // SAFETY: the caller gives a place.
        unsafe { out_pointer("value", value) }?.write(values[stat as usize]);
        Ok(())
    }
}
