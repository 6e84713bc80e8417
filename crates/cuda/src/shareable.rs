//! Device memory that is passed by descriptor or by fabric handle, and the ranges of addresses that it is mapped at.
//! Unlike `cuMemFree`, no call here waits for running kernels, so a range must outlive those that use it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::{Mutex, MutexGuard};

use crate::driver::{Result, call, fetch};
use crate::sys::{self, AccessDescription, AllocationProperties, Location};
use crate::{Context, Device};

impl From<Device> for Location {
    fn from(device: Device) -> Self {
        Self { kind: sys::CU_MEM_LOCATION_TYPE_DEVICE, device: device.0 }
    }
}

/// A `CUmemFabricHandle`. It is good on every host of the exporter's NVLink domain, for users who share its IMEX channel.
pub type FabricHandle = [[u8; 32]; 2];

/// What another process has exported.
#[derive(Clone, Copy)]
pub enum Exported<'a> {
    Descriptor(BorrowedFd<'a>),
    Fabric(&'a FabricHandle),
}

/// A `CUmemGenericAllocationHandle`. A mapping keeps the memory after this has gone.
pub(crate) struct Physical(pub u64);

impl Physical {
    /// Also gives its size, which is whole granules.
    fn create(context: Context, bytes: usize, handle_kinds: u32, serves_rdma: bool) -> Result<(Self, usize)> {
        let _entered = context.enter()?;
        let properties = AllocationProperties {
            kind: sys::CU_MEM_ALLOCATION_TYPE_PINNED,
            handle_kinds,
            location: context.device().into(),
            windows_only: 0,
            compression: 0,
            serves_rdma,
            unused: [0; 6],
        };
        // SAFETY: only stores its result.
        let granule = unsafe {
            fetch!(cuMemGetAllocationGranularity(&properties, sys::CU_MEM_ALLOC_GRANULARITY_RECOMMENDED))
        }?;
        let bytes = bytes.checked_next_multiple_of(granule).unwrap_or(usize::MAX);
        // SAFETY: as above.
        let handle = unsafe { fetch!(cuMemCreate(bytes, &properties, 0)) };
        Ok((Self(handle.map_err(|error| context.explain_shortage(bytes, error))?), bytes))
    }

    /// That around an address, with its addresses.
    fn around(address: u64) -> Result<(Range<u64>, Self)> {
        let (mut start, mut bytes) = (0, 0);
        // SAFETY: the driver checks the address, and gives a new reference.
        unsafe {
            call!(cuMemGetAddressRange_v2(&mut start, &mut bytes, address))?;
            Ok((start..start + bytes as u64, Self(fetch!(cuMemRetainAllocationHandle(start))?)))
        }
    }

    pub fn import(exported: Exported) -> Result<Self> {
        let (handle, kind) = match exported {
            Exported::Descriptor(it) => {
                (it.as_raw_fd() as usize, sys::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR)
            }
            Exported::Fabric(it) => {
                (std::ptr::from_ref(it).expose_provenance(), sys::CU_MEM_HANDLE_TYPE_FABRIC)
            }
        };
        // SAFETY: the driver checks the handle, and does not keep it.
        unsafe { fetch!(cuMemImportFromShareableHandle(handle, kind)) }.map(Self)
    }

    pub fn descriptor(&self) -> Result<OwnedFd> {
        // SAFETY: the driver gives a new descriptor.
        unsafe {
            fetch!(cuMemExportToShareableHandle(self.0, sys::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0))
                .map(|it| OwnedFd::from_raw_fd(it))
        }
    }

    pub fn fabric_handle(&self) -> Result<FabricHandle> {
        let mut handle = FabricHandle::default();
        // SAFETY: it has room for a handle of that kind.
        unsafe {
            call!(cuMemExportToShareableHandle(
                (&raw mut handle).cast(),
                self.0,
                sys::CU_MEM_HANDLE_TYPE_FABRIC,
                0
            ))
        }
        .map(|()| handle)
    }
}

/// Those of memory that other processes map, with or without those of other hosts.
fn handle_kinds(with_fabric: bool) -> u32 {
    sys::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
        | if with_fabric { sys::CU_MEM_HANDLE_TYPE_FABRIC } else { 0 }
}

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
    /// The bytes of each mapping, by its address.
    mapped: Mutex<BTreeMap<u64, usize>>,
    context: Context,
}

impl AddressRange {
    pub fn reserve(context: Context, bytes: usize) -> Result<Self> {
        let _entered = context.enter()?;
        // SAFETY: only stores its result.
        let address = unsafe { fetch!(cuMemAddressReserve(bytes, 0, 0, 0)) }?;
        Ok(Self { address, bytes, mapped: Mutex::default(), context })
    }

    /// New memory for a program's buffers. It can be [exported](export), and is open to every device that can reach it.
    /// Where the machine allows, other libraries can register it with a NIC and export it to other hosts.
    pub fn allocate(context: Context, bytes: usize) -> Result<Self> {
        let (home, mut users) = (context.device(), Vec::new());
        for device in Device::all()? {
            users.extend(device.can_access(home)?.then_some(device));
        }
        let serves_rdma = home.shares_memory_with_nics()?;
        let create =
            |with_fabric| Self::create(context, bytes, handle_kinds(with_fabric), serves_rdma, &users);
        // A device may offer fabric handles to a user who lacks the IMEX channel that they need.
        home.has_fabric_handles().then(|| create(true)).and_then(Result::ok).map_or_else(|| create(false), Ok)
    }

    /// New memory that can be exported too, but is open only to the context's device.
    pub fn allocate_for_links(context: Context, bytes: usize, with_fabric: bool) -> Result<Self> {
        Self::create(context, bytes, handle_kinds(with_fabric), false, &[context.device()])
    }

    /// Gives such a range new memory after it was [unmapped](Self::unmap).
    pub fn refill_for_links(&self, with_fabric: bool) -> Result<()> {
        let (memory, _) = Physical::create(self.context, self.bytes, handle_kinds(with_fabric), false)?;
        self.map(0, self.bytes, &memory, &[self.context.device()])
    }

    fn create(
        context: Context,
        bytes: usize,
        handle_kinds: u32,
        serves_rdma: bool,
        users: &[Device],
    ) -> Result<Self> {
        let (memory, bytes) = Physical::create(context, bytes, handle_kinds, serves_rdma)?;
        let range = Self::reserve(context, bytes)?;
        range.map(0, bytes, &memory, users).map(|()| range)
    }

    fn mapped(&self) -> MutexGuard<'_, BTreeMap<u64, usize>> {
        self.mapped.lock().expect("nothing panics under this lock")
    }

    /// Maps the `bytes` that any process has exported, for this range's device.
    pub fn import(&self, offset: usize, bytes: usize, exported: Exported) -> Result<()> {
        let _entered = self.context.enter()?;
        self.map(offset, bytes, &Physical::import(exported)?, &[self.context.device()])
    }

    pub(crate) fn map(&self, offset: usize, bytes: usize, memory: &Physical, users: &[Device]) -> Result<()> {
        assert!(offset + bytes <= self.bytes, "a mapping lies within its range");
        let (_entered, address) = (self.context.enter()?, self.address + offset as u64);
        // SAFETY: the addresses are ours, and the driver refuses any that are mapped.
        unsafe { call!(cuMemMap(address, bytes, 0, memory.0, 0)) }?;
        self.mapped().insert(address, bytes);
        set_access(address, bytes, users)
    }

    /// Ends the mapping that starts there, if there is one. The addresses stay reserved.
    pub fn unmap(&self, offset: usize) {
        if let Some((address, bytes)) = self.mapped().remove_entry(&(self.address + offset as u64)) {
            // SAFETY: the mapping is ours.
            self.context.clean_up(|| unsafe { call!(cuMemUnmap(address, bytes)) });
        }
    }

    /// Lets another context's device use what is mapped.
    pub fn open_to(&self, user: Context) -> Result<()> {
        let _entered = user.enter()?;
        self.mapped().iter().try_for_each(|(&address, &bytes)| set_access(address, bytes, &[user.device()]))
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn address(&self) -> u64 {
        self.address
    }
}

fn set_access(address: u64, bytes: usize, users: &[Device]) -> Result<()> {
    let access: Vec<_> = users
        .iter()
        .map(|&device| AccessDescription {
            location: device.into(),
            access: sys::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        })
        .collect();
    // SAFETY: the list has that many, and the driver checks the range.
    unsafe { call!(cuMemSetAccess(address, bytes, access.as_ptr(), access.len())) }
}

impl Drop for AddressRange {
    fn drop(&mut self) {
        // SAFETY: the range and its mappings are ours.
        self.context.clean_up(|| unsafe {
            self.mapped().iter().try_for_each(|(&address, &bytes)| call!(cuMemUnmap(address, bytes)))?;
            call!(cuMemAddressFree(self.address, self.bytes))
        });
    }
}

/// The allocation around an address, and a descriptor of it. It fails for memory that was not made to be shared, such
/// as that of `cudaMalloc`.
pub fn export(context: Context, address: u64) -> Result<(Range<u64>, OwnedFd)> {
    let _entered = context.enter()?;
    Physical::around(address).and_then(|(whole, memory)| Ok((whole, memory.descriptor()?)))
}

/// Likewise for other hosts.
pub fn export_to_fabric(context: Context, address: u64) -> Result<(Range<u64>, FabricHandle)> {
    let _entered = context.enter()?;
    Physical::around(address).and_then(|(whole, memory)| Ok((whole, memory.fabric_handle()?)))
}
