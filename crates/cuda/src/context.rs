//! Devices and contexts.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::marker::PhantomData;
use std::sync::{Arc, Mutex, Weak};

use crate::driver::{Error, Result, call, fetch};
use crate::sys::{self, Handle};

/// A GPU that this process can see.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Device(pub(crate) i32);

impl Device {
    /// The visible GPUs, by ordinal. Empty on a machine with no driver or no GPU.
    pub fn all() -> Result<Vec<Self>> {
        // SAFETY: the calls only store their result.
        match unsafe { fetch!(cuDeviceGetCount()) } {
            Err(Error::Absent(_)) => Ok(Vec::new()),
            // SAFETY: as above.
            count => (0..count?).map(|ordinal| unsafe { fetch!(cuDeviceGet(ordinal)) }.map(Self)).collect(),
        }
    }

    /// The device of the calling thread's context, if it has one.
    pub fn current() -> Result<Option<Self>> {
        // SAFETY: only stores its result.
        current_handle()?.map(|_| unsafe { fetch!(cuCtxGetDevice()) }.map(Self)).transpose()
    }

    /// The number by which the CUDA runtime knows the device in this process.
    pub fn ordinal(self) -> usize {
        self.0 as usize
    }

    fn attribute(self, attribute: u32) -> Result<u32> {
        // SAFETY: only stores its result.
        unsafe { fetch!(cuDeviceGetAttribute(attribute, self.0)) }.map(|value: i32| value as u32)
    }

    pub fn multiprocessors(self) -> Result<u32> {
        self.attribute(sys::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
    }

    /// The compute capability as in "sm_90".
    pub fn architecture(self) -> Result<u32> {
        Ok(self.attribute(sys::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? * 10
            + self.attribute(sys::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?)
    }

    /// Whether kernels can use ordinary host memory.
    pub fn reads_pageable_memory(self) -> Result<bool> {
        Ok(self.attribute(sys::CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS)? != 0)
    }

    /// Whether memory from `cuMemCreate` can be shared by descriptor.
    pub fn shares_memory_by_descriptor(self) -> Result<bool> {
        Ok(self.attribute(sys::CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED)? != 0
            && self.attribute(sys::CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED)? != 0)
    }

    /// Whether such memory can be made so that NICs may register it.
    pub(crate) fn shares_memory_with_nics(self) -> Result<bool> {
        Ok(self.attribute(sys::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED)? != 0)
    }

    /// Whether it can have a handle for other hosts of an NVLink domain. Drivers that are too old refuse the question.
    pub fn has_fabric_handles(self) -> bool {
        self.attribute(sys::CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED).is_ok_and(|has| has != 0)
    }

    /// Likewise for NVLS.
    pub fn has_multicast(self) -> bool {
        self.attribute(sys::CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED).is_ok_and(|has| has != 0)
    }

    /// Whether the driver says that this process takes turns with others on the GPU, as it does without MPS. Drivers
    /// that are too old to say refuse the question.
    pub fn is_time_sliced(self) -> bool {
        self.attribute(sys::CU_DEVICE_ATTRIBUTE_MPS_ENABLED).is_ok_and(|has_mps| has_mps == 0)
    }

    pub(crate) fn exports_dmabuf(self) -> Result<bool> {
        Ok(self.attribute(sys::CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED)? != 0)
    }

    /// Names the device in every process, whatever `CUDA_VISIBLE_DEVICES` says.
    pub fn uuid(self) -> Result<[u8; 16]> {
        // SAFETY: stores 16 bytes.
        unsafe { fetch!(cuDeviceGetUuid_v2(self.0)) }
    }

    pub fn name(self) -> Result<String> {
        let mut name = [0u8; 256];
        // SAFETY: the length is within the buffer, and leaves its last zero.
        unsafe { call!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, self.0)) }?;
        Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
    }

    /// Whether the driver says that this device's kernels can use the peer's memory.
    pub fn can_access(self, peer: Self) -> Result<bool> {
        // SAFETY: only stores its result.
        Ok(self == peer
            || unsafe { fetch!(cuDeviceCanAccessPeer(self.0, peer.0)) }.map(|can: i32| can != 0)?)
    }

    /// The calling thread's context if it is on this device, else the primary context, which the CUDA
    /// runtime uses. That is never released: doing so could destroy the caller's memory.
    pub fn context(self) -> Result<Context> {
        let handle = match current_handle()? {
            Some(handle) if Self::current()? == Some(self) => handle,
            // SAFETY: only stores its result.
            _ => unsafe { fetch!(cuDevicePrimaryCtxRetain(self.0)) }?,
        };
        Ok(Context { handle, device: self })
    }
}

fn current_handle() -> Result<Option<Handle>> {
    // SAFETY: only stores its result.
    unsafe { fetch!(cuCtxGetCurrent()) }.map(|handle| (handle != 0).then_some(handle))
}

/// A CUDA context.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Context {
    pub(crate) handle: Handle,
    device: Device,
}

impl Context {
    pub fn device(self) -> Device {
        self.device
    }

    /// Unlike the handle, this changes when the device is reset.
    pub fn id(self) -> Result<u64> {
        let mut id = 0;
        // SAFETY: only stores its result.
        unsafe { call!(cuCtxGetId(self.handle, &mut id)) }.map(|()| id)
    }

    /// Makes the context current until the guard is dropped.
    pub fn enter(self) -> Result<Entered> {
        Entered::new(self.handle)
    }

    /// Lets this context's kernels use the peer's memory.
    pub fn enable_peer_access(self, peer: Self) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: both contexts are alive.
        match unsafe { call!(cuCtxEnablePeerAccess(peer.handle, 0)) } {
            Err(Error::Call { code: sys::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED, .. }) => Ok(()),
            result => result,
        }
    }

    /// Runs a clean-up call. Its failure has nobody to go to, and is normal while the process exits.
    pub(crate) fn clean_up(self, release: impl FnOnce() -> Result<()>) {
        _ = self.enter().and_then(|_entered| release());
    }
}

/// A context of allfold's own, which runs no kernel. Its copies go on while a free, a lazy load or a synchronous copy holds up
/// the program's context.
pub struct CopyContext(pub Context);

impl CopyContext {
    /// A process has one for each device, for as long as anyone holds it.
    pub fn of(device: Device) -> Result<Arc<Self>> {
        static ALL: Mutex<BTreeMap<Device, Weak<CopyContext>>> = Mutex::new(BTreeMap::new());
        let mut all = ALL.lock().expect("nothing panics under this lock");
        if let Some(known) = all.get(&device).and_then(Weak::upgrade) {
            return Ok(known);
        }
        // SAFETY: only stores its result, and makes that current.
        let handle = unsafe { fetch!(cuCtxCreate_v2(0, device.0)) }?;
        let (new, _entered) =
            (Arc::new(Self(Context { handle, device })), Entered { pushed: true, _this_thread: PhantomData });
        // What kernels would need is half of its memory.
        for limit in
            [sys::CU_LIMIT_STACK_SIZE, sys::CU_LIMIT_PRINTF_FIFO_SIZE, sys::CU_LIMIT_MALLOC_HEAP_SIZE]
        {
            // SAFETY: takes no pointer.
            unsafe { call!(cuCtxSetLimit(limit, 16)) }?;
        }
        all.insert(device, Arc::downgrade(&new));
        Ok(new)
    }
}

impl Drop for CopyContext {
    fn drop(&mut self) {
        // SAFETY: the context is ours.
        _ = unsafe { call!(cuCtxDestroy_v2(self.0.handle)) };
    }
}

/// Restores the thread's previous context when dropped.
#[must_use]
pub struct Entered {
    pushed: bool,
    _this_thread: PhantomData<*const ()>,
}

impl Entered {
    pub(crate) fn new(context: Handle) -> Result<Self> {
        let pushed = current_handle()? != Some(context);
        if pushed {
            // SAFETY: the context is alive.
            unsafe { call!(cuCtxPushCurrent_v2(context)) }?;
        }
        Ok(Self { pushed, _this_thread: PhantomData })
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        if self.pushed {
            // SAFETY: pops what `new` pushed on this thread.
            let _: Result<Handle> = unsafe { fetch!(cuCtxPopCurrent_v2()) };
        }
    }
}
