//! Multicast objects: one range of addresses that stands for memory on each of several GPUs.

use std::os::fd::OwnedFd;

use crate::driver::{Result, call, fetch};
use crate::shareable::Physical;
use crate::sys::{self, MulticastProperties};
use crate::{AddressRange, Context, Exported, FabricHandle};

/// One GPU's part in an object.
pub struct Multicast {
    object: Physical,
    context: Context,
    bound_bytes: usize,
}

/// An object has handles of one kind.
fn properties(devices: usize, bytes: usize, by_fabric: bool) -> MulticastProperties {
    let kind = if by_fabric {
        sys::CU_MEM_HANDLE_TYPE_FABRIC
    } else {
        sys::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
    };
    MulticastProperties { devices: devices as u32, bytes, handle_kinds: kind.into(), flags: 0 }
}

impl Multicast {
    /// What an object's size must be a multiple of.
    pub fn granularity(devices: usize, bytes: usize, by_fabric: bool) -> Result<usize> {
        // SAFETY: only stores its result.
        unsafe {
            fetch!(cuMulticastGetGranularity(
                &properties(devices, bytes, by_fabric),
                sys::CU_MULTICAST_GRANULARITY_MINIMUM
            ))
        }
    }

    pub fn create(context: Context, devices: usize, bytes: usize, by_fabric: bool) -> Result<Self> {
        let _entered = context.enter()?;
        // SAFETY: only stores its result.
        let object = Physical(unsafe { fetch!(cuMulticastCreate(&properties(devices, bytes, by_fabric))) }?);
        Ok(Self { object, context, bound_bytes: 0 })
    }

    pub fn import(context: Context, exported: Exported) -> Result<Self> {
        let _entered = context.enter()?;
        Ok(Self { object: Physical::import(exported)?, context, bound_bytes: 0 })
    }

    pub fn descriptor(&self) -> Result<OwnedFd> {
        self.object.descriptor()
    }

    pub fn fabric_handle(&self) -> Result<FabricHandle> {
        self.object.fabric_handle()
    }

    pub fn add_device(&self) -> Result<()> {
        // SAFETY: the object is alive.
        unsafe { call!(cuMulticastAddDevice(self.object.0, self.context.device().0)) }
    }

    /// Makes shareable memory this GPU's part, and maps the object into a range. It blocks for good unless all devices have been added.
    pub fn bind(&mut self, address: u64, bytes: usize, range: &AddressRange, offset: usize) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: the driver checks the range.
        unsafe { call!(cuMulticastBindAddr(self.object.0, 0, address, bytes, 0)) }?;
        self.bound_bytes = bytes;
        range.map(offset, bytes, &self.object, &[self.context.device()])
    }
}

impl Drop for Multicast {
    fn drop(&mut self) {
        if self.bound_bytes > 0 {
            // SAFETY: it undoes just what was bound.
            self.context.clean_up(|| unsafe {
                call!(cuMulticastUnbind(self.object.0, self.context.device().0, 0, self.bound_bytes))
            });
        }
    }
}
