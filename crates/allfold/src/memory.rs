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
            let file = shm::file(bytes)?;
            let mapping = MmapRaw::map_raw(&file)?;
            files().insert(mapping.as_ptr() as u64, (bytes as u64, file));
            return Ok(Self(Kind::Host(mapping)));
        };
        relax_capture_mode(|| match context.device().shares_memory_by_descriptor()? {
            true => Ok(Self(Kind::Shareable(AddressRange::allocate(context, bytes)?))),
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
        files().remove(&(self.as_ptr() as u64));
    }
}

/// The size and the file of each allocation on the host, by its start.
fn files() -> MutexGuard<'static, BTreeMap<u64, (u64, OwnedFd)>> {
    static FILES: Mutex<BTreeMap<u64, (u64, OwnedFd)>> = Mutex::new(BTreeMap::new());
    FILES.lock().expect("nothing panics under this lock")
}

/// The allocation on the host that an address lies in, and a descriptor of it.
pub(crate) fn export(address: u64) -> Result<Option<(Range<u64>, OwnedFd)>> {
    let files = files();
    let found = files.range(..=address).next_back().filter(|(start, (bytes, _))| address - *start < *bytes);
    found.map(|(&start, (bytes, file))| Ok((start..start + bytes, file.try_clone()?))).transpose()
}
