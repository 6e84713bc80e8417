//! Buffers for collectives.

use allfold_cuda::{AddressRange, DeviceMemory, relax_capture_mode};
use memmap2::{MmapOptions, MmapRaw};

use crate::Location;
use crate::error::{Result, ensure};

/// Memory on a GPU or on the host, aligned to at least 256 bytes. On a GPU it is open to every GPU
/// that can reach it. Calls that use it must have run before it is dropped.
pub struct Memory(Kind);

enum Kind {
    Host(MmapRaw),
    Shareable(AddressRange),
    Plain(DeviceMemory),
}

impl Memory {
    /// Allocates at least one byte.
    pub fn new(location: Location, bytes: usize) -> Result<Self> {
        ensure!(bytes > 0, Argument, "size is 0");
        let Some(context) = location.context()? else {
            return Ok(Self(Kind::Host(MmapOptions::new().len(bytes).map_anon()?.into())));
        };
        relax_capture_mode(|| match context.device().shares_memory_by_descriptor()? {
            true => Ok(Self(Kind::Shareable(AddressRange::allocate(context, bytes)?))),
            false => Ok(Self(Kind::Plain(DeviceMemory::new(context, bytes)?))),
        })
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
