//! Memory that kernels can reach. Dropping any of it may wait for running kernels.

use std::ops::Range;
use std::os::fd::{FromRawFd, OwnedFd};

use crate::driver::{Error, Result, call, fetch};
use crate::sys::{self, IpcHandle};
use crate::{Context, Device};

/// Attributes of the memory at an address. They are zeros for one that CUDA does not know.
fn attributes<const N: usize>(address: u64, attributes: [u32; N]) -> Result<[u64; N]> {
    let mut values = [0u64; N];
    let places = values.each_mut().map(|value| std::ptr::from_mut(value).cast());
    // SAFETY: no attribute that is asked for has more than 64 bits, and the host is little-endian.
    unsafe { call!(cuPointerGetAttributes(N as u32, attributes.as_ptr(), places.as_ptr(), address)) }
        .map(|()| values)
}

/// Where the memory at an address lies.
pub enum Residence {
    /// It is pageable, or not mapped.
    Unknown,
    /// It is pinned or managed.
    Anywhere,
    /// With the addresses of its allocation.
    Gpu(Device, Range<u64>),
}

pub fn residence(address: u64) -> Result<Residence> {
    let asked = [
        sys::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        sys::CU_POINTER_ATTRIBUTE_IS_MANAGED,
        sys::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        sys::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        sys::CU_POINTER_ATTRIBUTE_RANGE_SIZE,
    ];
    Ok(match attributes(address, asked)? {
        [0, ..] => Residence::Unknown,
        [sys::CU_MEMORYTYPE_DEVICE, 0, ordinal, start, bytes] => {
            Residence::Gpu(Device(ordinal as i32), start..start + bytes)
        }
        _ => Residence::Anywhere,
    })
}

/// Whether kernels of the current context can use an address. The driver can be asked in two ways, and a yes to either
/// counts, so that no memory that works is refused.
pub fn is_accessible(address: u64) -> bool {
    // SAFETY: neither attribute has more than 64 bits, and the host is little-endian.
    let ask = |attribute| unsafe { fetch!(cuPointerGetAttribute(attribute, address)) };
    [sys::CU_POINTER_ATTRIBUTE_ACCESS_FLAGS, sys::CU_POINTER_ATTRIBUTE_DEVICE_POINTER]
        .into_iter()
        .any(|attribute| ask(attribute).is_ok_and(|value: u64| value != 0))
}

/// Unlike its address, this is never used again for another allocation. It is 0 where there is none.
pub fn allocation_id(address: u64) -> Result<u64> {
    attributes(address, [sys::CU_POINTER_ATTRIBUTE_BUFFER_ID]).map(|[id]| id)
}

/// The allocation around an address, if `cudaMalloc` has made it in this context.
pub fn plain_allocation(context: Context, address: u64) -> Result<Option<Range<u64>>> {
    let [owner, has_handle, start, bytes] = attributes(
        address,
        [
            sys::CU_POINTER_ATTRIBUTE_CONTEXT,
            sys::CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
            sys::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            sys::CU_POINTER_ATTRIBUTE_RANGE_SIZE,
        ],
    )?;
    Ok((has_handle != 0 && owner == context.handle as u64).then(|| start..start + bytes))
}

impl Context {
    /// The bytes of its GPU that nobody uses.
    pub fn free_memory(self) -> Result<usize> {
        let (_entered, mut free, mut total) = (self.enter()?, 0, 0);
        // SAFETY: only stores its results.
        unsafe { call!(cuMemGetInfo_v2(&mut free, &mut total)) }.map(|()| free)
    }

    /// Puts the figures into the error of an allocation for which there was no room.
    pub(crate) fn explain_shortage(self, bytes: usize, error: Error) -> Error {
        match error {
            Error::Call { code: sys::CUDA_ERROR_OUT_OF_MEMORY, .. } => {
                self.free_memory().map_or(error, |free| Error::NoMemory { bytes, free })
            }
            _ => error,
        }
    }
}

/// Memory as from `cudaMalloc`.
pub struct DeviceMemory {
    address: u64,
    bytes: usize,
    context: Context,
}

impl DeviceMemory {
    pub fn new(context: Context, bytes: usize) -> Result<Self> {
        let _entered = context.enter()?;
        // SAFETY: only stores its result.
        let address =
            unsafe { fetch!(cuMemAlloc_v2(bytes)) }.map_err(|it| context.explain_shortage(bytes, it))?;
        Ok(Self { address, bytes, context })
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn context(&self) -> Context {
        self.context
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    /// The first `bytes`, which must be whole pages, as a dmabuf that a NIC's driver can map. `None` if the
    /// GPU's driver has no dmabuf.
    pub fn dmabuf(&self, bytes: usize) -> Result<Option<OwnedFd>> {
        if !self.context.device().exports_dmabuf()? {
            return Ok(None);
        }
        let _entered = self.context.enter()?;
        // SAFETY: the driver checks the range, and gives a new descriptor.
        unsafe {
            fetch!(cuMemGetHandleForAddressRange(
                self.address,
                bytes,
                sys::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD,
                0
            ))
            .map(|it| Some(OwnedFd::from_raw_fd(it)))
        }
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        // SAFETY: the allocation is ours.
        self.context.clean_up(|| unsafe { call!(cuMemFree_v2(self.address)) });
    }
}

impl IpcHandle {
    /// With it, another process can map the [plain allocation](plain_allocation) that starts there.
    pub fn of(context: Context, start: u64) -> Result<Self> {
        let _entered = context.enter()?;
        // SAFETY: the driver checks the address.
        unsafe { fetch!(cuIpcGetMemHandle(start)) }
    }
}

/// Another process's device memory.
pub struct ImportedMemory {
    address: u64,
    context: Context,
}

impl ImportedMemory {
    pub fn new(context: Context, handle: IpcHandle) -> Result<Self> {
        // The driver counts the opens of a handle, but refuses one that overlaps another.
        static OPENING: std::sync::Mutex<()> = std::sync::Mutex::new(());
        let _alone = OPENING.lock().expect("nothing panics under this lock");
        let _entered = context.enter()?;
        // SAFETY: the driver checks the handle.
        let address =
            unsafe { fetch!(cuIpcOpenMemHandle_v2(handle, sys::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)) }?;
        Ok(Self { address, context })
    }

    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for ImportedMemory {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours.
        self.context.clean_up(|| unsafe { call!(cuIpcCloseMemHandle(self.address)) });
    }
}

/// Host memory that is locked and mapped for a context's kernels.
pub struct PinnedRange {
    host: usize,
    address: u64,
    context: Context,
}

impl PinnedRange {
    /// # Safety
    /// The range must stay mapped for as long as the value lives.
    pub unsafe fn new(context: Context, host: *mut u8, bytes: usize) -> Result<Self> {
        let _entered = context.enter()?;
        // SAFETY: the caller vouches for the range.
        unsafe { call!(cuMemHostRegister_v2(host, bytes, sys::CU_MEMHOSTREGISTER_DEVICEMAP)) }?;
        let mut range = Self { host: host as usize, address: 0, context };
        // SAFETY: the range is registered.
        range.address = unsafe { fetch!(cuMemHostGetDevicePointer_v2(host, 0)) }?;
        Ok(range)
    }

    /// The address at which kernels see the range.
    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for PinnedRange {
    fn drop(&mut self) {
        // SAFETY: the registration is ours.
        self.context.clean_up(|| unsafe { call!(cuMemHostUnregister(self.host as *mut u8)) });
    }
}
