//! The address space, and who may touch what in it.
//!
//! A device address holds the number of its region. Numbers are never used again, and no such address is
//! valid on the host, apart from peer memory.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::{Arc, Weak};

use memmap2::MmapRaw;
use rustix::fs::{MemfdFlags, memfd_create};

use crate::handles::PerGpu;
use crate::machine::{MAX_GPUS, machine};

/// What a multicast object has in place of a GPU that holds it.
pub const SWITCH: usize = MAX_GPUS;

pub const LINE: usize = 128;
const REGION_BITS: u32 = 32;
/// Bytes from one region to the next.
pub const PITCH: usize = 1 << REGION_BITS;
/// The most bytes in one region.
pub const CAPACITY: usize = 1 << 30;

/// The bytes of a GPU. Each process has them all.
pub const GPU_BYTES: usize = 4 << 30;

/// Device addresses reach to twice this. With peer memory they are ones that the host leaves free.
fn first_address() -> u64 {
    if machine().peer_memory { 1 << 45 } else { 1 << 62 }
}

fn device_offset(address: u64) -> Option<u64> {
    address.checked_sub(first_address()).filter(|&offset| offset < first_address())
}

/// The bytes behind device memory, in whole lines.
pub enum Storage {
    Private(Vec<std::sync::atomic::AtomicU64>),
    /// Other processes can map it.
    File(File, MmapRaw),
}

impl Storage {
    /// New memory is not clear.
    pub fn private(bytes: usize) -> Self {
        Self::Private((0..bytes.next_multiple_of(LINE) / 8).map(|_| 0xdbdb_dbdb_dbdb_dbdb.into()).collect())
    }

    /// A copy in a file, whose name tells an importer the GPU.
    pub fn in_file(&self, gpu: usize) -> Self {
        let Self::Private(words) = self else { unreachable!("memory is put in a file once") };
        let mut file = File::from(memfd_create(format!("gpu={gpu}="), MemfdFlags::CLOEXEC).expect("a memfd"));
        // SAFETY: the words are that many bytes, and the driver's lock keeps writers away.
        let bytes = unsafe { std::slice::from_raw_parts(self.start(), 8 * words.len()) };
        std::io::Write::write_all(&mut file, bytes).expect("room for a memfd");
        Self::map(file)
    }

    fn map(file: File) -> Self {
        let mapping = MmapRaw::map_raw(&file).expect("a memfd can be mapped");
        Self::File(file, mapping)
    }

    /// Opens the file behind a descriptor of any process. Also gives its GPU.
    pub fn import(process: u32, descriptor: i32) -> Option<(usize, Self)> {
        let path = format!("/proc/{process}/fd/{descriptor}");
        let gpu = std::fs::read_link(&path).ok()?.to_str()?.split('=').nth(1)?.parse().ok()?;
        Some((gpu, Self::map(File::options().read(true).write(true).open(path).ok()?)))
    }

    pub fn start(&self) -> *mut u8 {
        match self {
            Self::Private(words) => words.as_ptr().cast_mut().cast(),
            Self::File(_, mapping) => mapping.as_mut_ptr(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Origin {
    Allocated,
    Imported,
    Reserved,
    Registered,
}

pub struct Region {
    pub origin: Origin,
    pub bytes: usize,
    /// `None` for host memory, and for a reservation with nothing mapped.
    pub storage: Option<Arc<Storage>>,
    /// The GPU that holds the bytes, if it is not the host.
    pub home: Option<usize>,
    /// A bit for each context that has the region mapped. Peer access adds to it for allocated memory.
    pub open_to: u128,
    /// Whether more than one GPU or process may be using it.
    pub shared: bool,
    /// Of a multicast mapping that has been used: the regions of its parts.
    pub replicas: Vec<u64>,
}

impl Region {
    /// `peers` has a bit for each that the GPU has enabled.
    fn is_open(&self, gpu: usize, peers: u128) -> bool {
        (self.origin == Origin::Allocated && peers & self.open_to != 0) || self.open_to >> gpu & 1 != 0
    }
}

/// An address, resolved.
#[derive(Clone, Copy)]
pub struct Spot {
    pub pointer: *mut u8,
    pub home: Option<usize>,
    pub shared: bool,
}

/// Memory that `cuMemCreate` has made in this process.
pub struct Creation {
    pub storage: Weak<Storage>,
    pub gpu: usize,
    pub bytes: usize,
    pub handle_kinds: u32,
    pub serves_rdma: bool,
}

#[derive(Default)]
pub struct Memory {
    pub creations: Vec<Creation>,
    regions: Vec<Option<Box<Region>>>,
    registered: BTreeMap<u64, Region>,
    /// For each place, the allocation that was last exported there.
    places: Vec<u64>,
    /// By context, a bit for each peer that it has enabled.
    pub peers: PerGpu<u128>,
}

impl Memory {
    pub fn add(&mut self, region: Region) -> u64 {
        self.regions.push(Some(region.into()));
        first_address() + ((self.regions.len() as u64 - 1) << REGION_BITS)
    }

    /// The place of an exported allocation. Like a real address, it passes to another once the allocation is freed.
    pub fn place(&mut self, address: u64) -> usize {
        let is_freed = |&it: &u64| self.regions[((it - first_address()) >> REGION_BITS) as usize].is_none();
        let own = self.places.iter().position(|&it| it == address);
        let place = own.or_else(|| self.places.iter().position(is_freed)).unwrap_or(self.places.len());
        self.places.resize(self.places.len().max(place + 1), 0);
        self.places[place] = address;
        place
    }

    pub fn free(&self, gpu: usize) -> usize {
        let own =
            self.regions.iter().flatten().filter(|it| (it.origin, it.home) == (Origin::Allocated, Some(gpu)));
        let created = self.creations.iter().filter(|it| it.gpu == gpu && it.storage.strong_count() > 0);
        GPU_BYTES - own.map(|region| region.bytes).chain(created.map(|it| it.bytes)).sum::<usize>()
    }

    /// Returns false if the range overlaps one that is registered.
    pub fn register(&mut self, start: u64, region: Region) -> bool {
        let before = self.registered.range(..start + region.bytes as u64).next_back();
        before.is_none_or(|(at, other)| at + other.bytes as u64 <= start)
            && self.registered.insert(start, region).is_none()
    }

    /// The region that holds an address, and the offset in it.
    pub fn find(&mut self, address: u64) -> Option<(&mut Region, usize)> {
        let (region, offset) = match device_offset(address) {
            Some(at) => {
                (self.regions.get_mut((at >> REGION_BITS) as usize)?.as_deref_mut()?, at % (1 << REGION_BITS))
            }
            None => self.registered.range_mut(..=address).next_back().map(|(at, it)| (it, address - at))?,
        };
        (offset < region.bytes as u64).then_some((region, offset as usize))
    }

    /// The region that starts at an address.
    pub fn region(&mut self, address: u64, origin: Origin) -> &mut Region {
        match self.find(address) {
            Some((region, 0)) if region.origin == origin => region,
            _ => fault!("{address:#x} is freed, or is not the start of {origin:?} memory"),
        }
    }

    pub fn remove(&mut self, address: u64, origin: Origin) {
        self.region(address, origin);
        match device_offset(address) {
            Some(at) => self.regions[(at >> REGION_BITS) as usize] = None,
            None => drop(self.registered.remove(&address)),
        }
    }

    pub fn is_device_address(address: u64) -> bool {
        device_offset(address).is_some()
    }

    /// Whether kernels of `gpu` may touch an address.
    pub fn is_open(&mut self, address: u64, gpu: usize) -> bool {
        let peers = self.peers[gpu];
        self.find(address).is_some_and(|(region, _)| region.is_open(gpu, peers))
    }

    /// Resolves a range for a kernel of `gpu` or, with none, for a copy, which reaches all memory.
    pub fn resolve(&mut self, address: u64, bytes: usize, gpu: Option<usize>) -> Spot {
        let peers = gpu.map_or(0, |gpu| self.peers[gpu]);
        let mapped = |region: &Region| region.storage.is_some() || region.origin == Origin::Registered;
        let Some((region, offset)) =
            self.find(address).filter(|(it, at)| mapped(it) && at + bytes <= it.bytes)
        else {
            fault!("the {bytes} bytes at {address:#x} are freed, out of bounds or were never mapped")
        };
        demand!(region.home != Some(SWITCH), "a plain access to the multicast address {address:#x}");
        if let Some(gpu) = gpu {
            let home = region.home;
            demand!(
                region.is_open(gpu, peers),
                "GPU {gpu} touches {address:#x} on {}, which was never enabled or mapped for it",
                home.map_or("the host".into(), |home| format!("GPU {home}"))
            );
            region.shared |= home != Some(gpu);
        }
        let pointer =
            region.storage.as_ref().map_or(address as *mut u8, |it| it.start().wrapping_add(offset));
        Spot { pointer, home: region.home, shared: region.shared }
    }
}
