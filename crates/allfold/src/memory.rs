//! Buffers for collectives and windows.

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::{Mutex, MutexGuard};

use allfold_cuda::{AddressRange, Context, DeviceMemory, OwnedStream, relax_capture_mode};
use allfold_transports::shm;
use memmap2::MmapRaw;

use crate::Location;
use crate::error::{Result, ensure};

/// Memory on a GPU or on the host, aligned to at least 256 bytes. On a GPU it is open to every GPU that can reach it.
/// On the host it holds a file descriptor. Calls that use it must have run before it is dropped.
pub struct Memory(Kind);

enum Kind {
    Host(MmapRaw),
    Shareable(AddressRange),
    Plain(DeviceMemory),
}

impl Memory {
    /// Allocates at least one byte.
    pub fn new(location: Location, bytes: usize) -> Result<Self> {
        Self::in_context(location.context()?, bytes)
    }

    fn in_context(context: Option<Context>, bytes: usize) -> Result<Self> {
        ensure!(bytes > 0, Argument, "size is 0");
        let Some(context) = context else {
            let file = shm::file("buffer", bytes)?;
            let mapping = MmapRaw::map_raw(&file)?;
            allocations().insert(mapping.as_ptr() as u64, (bytes as u64, Some(file)));
            return Ok(Self(Kind::Host(mapping)));
        };
        relax_capture_mode(|| match context.device().shares_memory_by_descriptor()? {
            true => {
                let range = AddressRange::allocate(context, bytes)?;
                allocations().insert(range.address(), (bytes as u64, None));
                Ok(Self(Kind::Shareable(range)))
            }
            false => Ok(Self(Kind::Plain(DeviceMemory::new(context, bytes)?))),
        })
    }

    pub(crate) fn zeros(context: Option<Context>, bytes: usize) -> Result<Self> {
        let memory = Self::in_context(context, bytes)?;
        if let Some(context) = context {
            let (_entered, stream) = (context.enter()?, OwnedStream::new(context)?);
            // SAFETY: the range is the memory, which outlives the wait.
            unsafe { stream.fill(memory.as_ptr() as u64, 0, bytes) }?;
            stream.synchronize()?;
        }
        Ok(memory)
    }

    /// The first byte.
    pub fn as_ptr(&self) -> *mut u8 {
        match &self.0 {
            Kind::Host(mapping) => mapping.as_mut_ptr(),
            Kind::Shareable(memory) => memory.address() as *mut u8,
            Kind::Plain(memory) => memory.address() as *mut u8,
        }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        allocations().remove(&(self.as_ptr() as u64));
    }
}

/// The size of each allocation that can be shared, by its start. One on the host has its file.
type Allocations = BTreeMap<u64, (u64, Option<OwnedFd>)>;

fn allocations() -> MutexGuard<'static, Allocations> {
    static ALL: Mutex<Allocations> = Mutex::new(BTreeMap::new());
    ALL.lock().expect("nothing panics under this lock")
}

fn around(allocations: &Allocations, address: u64) -> Option<(Range<u64>, Option<&OwnedFd>)> {
    let (&start, (bytes, file)) = allocations.range(..=address).next_back()?;
    (address - start < *bytes).then(|| (start..start + bytes, file.as_ref()))
}

/// Whether an address lies in GPU memory that was opened to every GPU that can reach it.
pub(crate) fn is_open(address: u64) -> bool {
    around(&allocations(), address).is_some_and(|(_, file)| file.is_none())
}

/// The allocation on the host that an address lies in, and a descriptor of it.
pub(crate) fn export(address: u64) -> Result<Option<(Range<u64>, OwnedFd)>> {
    match around(&allocations(), address) {
        Some((whole, Some(file))) => Ok(Some((whole, file.try_clone()?))),
        _ => Ok(None),
    }
}
