//! Device memory that is passed by descriptor, and the ranges of addresses that it is mapped at.
//! Dropping a range may wait for running kernels.

use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use crate::driver::{Result, call, fetch};
use crate::{Context, Device};

const DESCRIPTOR: u32 = 1;

/// A `CUmemLocation`.
#[repr(C)]
struct Location {
    kind: u32,
    device: i32,
}

impl From<Device> for Location {
    fn from(device: Device) -> Self {
        Self { kind: 1, device: device.0 }
    }
}

/// A `CUmemAllocationProp`.
#[repr(C)]
pub(crate) struct AllocationProperties {
    kind: u32,
    handle_kinds: u32,
    location: Location,
    unused: [u64; 2],
}

/// A `CUmemAccessDesc`.
#[repr(C)]
pub(crate) struct AccessDescription {
    location: Location,
    access: u32,
}

/// A `CUmemGenericAllocationHandle`. A mapping keeps the memory after this has gone.
struct Physical(u64);

impl Drop for Physical {
    fn drop(&mut self) {
        // SAFETY: the reference is ours.
        _ = unsafe { call!(cuMemRelease(self.0)) };
    }
}

/// Addresses, with memory mapped at some of them.
pub struct AddressRange {
    address: u64,
    bytes: usize,
    mapped: Vec<(u64, usize)>,
    context: Context,
}

impl AddressRange {
    pub fn reserve(context: Context, bytes: usize) -> Result<Self> {
        let _entered = context.enter()?;
        // SAFETY: only stores its result.
        let address = unsafe { fetch!(cuMemAddressReserve(bytes, 0, 0, 0)) }?;
        Ok(Self { address, bytes, mapped: Vec::new(), context })
    }

    /// New memory that can be [exported](export), open to every device that can reach it.
    pub fn allocate(context: Context, bytes: usize) -> Result<Self> {
        const PINNED: u32 = 1;
        const RECOMMENDED: u32 = 1;
        let (_entered, home) = (context.enter()?, context.device());
        let properties = AllocationProperties {
            kind: PINNED,
            handle_kinds: DESCRIPTOR,
            location: home.into(),
            unused: [0; 2],
        };
        let mut users = Vec::new();
        for device in Device::all()? {
            users.extend(device.can_access(home)?.then_some(device));
        }
        // SAFETY: only stores its result.
        let granule = unsafe { fetch!(cuMemGetAllocationGranularity(&properties, RECOMMENDED)) }?;
        let bytes = bytes.checked_next_multiple_of(granule).unwrap_or(usize::MAX);
        // SAFETY: as above.
        let memory = Physical(unsafe { fetch!(cuMemCreate(bytes, &properties, 0)) }?);
        let mut range = Self::reserve(context, bytes)?;
        range.map(0, bytes, &memory, &users).map(|()| range)
    }

    /// Maps the `bytes` that any process has exported, for this range's device.
    pub fn import(&mut self, offset: usize, bytes: usize, descriptor: BorrowedFd) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: the driver checks the descriptor, and does not keep it.
        let handle =
            unsafe { fetch!(cuMemImportFromShareableHandle(descriptor.as_raw_fd() as usize, DESCRIPTOR)) }?;
        self.map(offset, bytes, &Physical(handle), &[self.context.device()])
    }

    fn map(&mut self, offset: usize, bytes: usize, memory: &Physical, users: &[Device]) -> Result<()> {
        const READ_WRITE: u32 = 3;
        assert!(offset + bytes <= self.bytes, "a mapping lies within its range");
        let address = self.address + offset as u64;
        let access: Vec<_> = users
            .iter()
            .map(|&device| AccessDescription { location: device.into(), access: READ_WRITE })
            .collect();
        // SAFETY: the addresses are ours, and the driver refuses any that are mapped.
        unsafe { call!(cuMemMap(address, bytes, 0, memory.0, 0)) }?;
        self.mapped.push((address, bytes));
        // SAFETY: the list has that many.
        unsafe { call!(cuMemSetAccess(address, bytes, access.as_ptr(), access.len())) }
    }

    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for AddressRange {
    fn drop(&mut self) {
        // SAFETY: the range and its mappings are ours.
        self.context.clean_up(|| unsafe {
            self.mapped.iter().try_for_each(|&(address, bytes)| call!(cuMemUnmap(address, bytes)))?;
            call!(cuMemAddressFree(self.address, self.bytes))
        });
    }
}

/// The allocation around an address, and a descriptor of it. It fails for memory that was not made to be shared, such
/// as that of `cudaMalloc`.
pub fn export(context: Context, address: u64) -> Result<(Range<u64>, OwnedFd)> {
    let (_entered, mut start, mut bytes) = (context.enter()?, 0, 0);
    // SAFETY: the driver checks the address, and gives a new reference and a new descriptor.
    unsafe {
        call!(cuMemGetAddressRange_v2(&mut start, &mut bytes, address))?;
        let memory = Physical(fetch!(cuMemRetainAllocationHandle(start))?);
        let descriptor = fetch!(cuMemExportToShareableHandle(memory.0, DESCRIPTOR, 0))?;
        Ok((start..start + bytes as u64, OwnedFd::from_raw_fd(descriptor)))
    }
}
