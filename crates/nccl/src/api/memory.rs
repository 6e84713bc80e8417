//! `ncclMemAlloc` and `ncclMemFree`.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::Mutex;

use allfold::{Location, Memory};

use crate::boundary::place;
use crate::handle::lock;

static ALLOCATED: Mutex<BTreeMap<usize, Memory>> = Mutex::new(BTreeMap::new());

exports! {
    fn ncclMemAlloc(ptr: *mut *mut c_void, size: usize) {
        // SAFETY: the caller gives a place.
        let result = unsafe { place("ptr", ptr) }?.write(std::ptr::null_mut());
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
}
