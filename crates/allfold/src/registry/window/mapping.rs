//! One window, as one rank has mapped it.

use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use allfold_control::Bootstrap;
use allfold_cuda::{
    AddressRange, Context, DeviceMemory, Exported, FabricHandle, allocation_id, relax_capture_mode,
};
use allfold_exec::gpu::Events;
use allfold_kernels::{OFFSET_BITS, Offer};
use allfold_transports::AbortWord;
use allfold_transports::net::one_sided::{Exposed, Exposure};
use memmap2::MmapRaw;

use super::description::Blocks;
use super::team::{MULTICAST_UNIT, Team};
use crate::error::Result;
use crate::registry::{memory, multicast};
use crate::state::consensus;
use crate::state::resources::{self, GraphOwner};

/// The inner error says why there is no window. All ranks get the same.
pub type Outcome<T> = Result<std::result::Result<T, String>>;

/// What a GPU rank needs to make a mapping.
pub struct Gpu {
    pub context: Context,
    pub events: Arc<Events>,
    pub ranks: usize,
    pub blocks: Arc<Blocks>,
    pub users: Arc<UserKernels>,
    /// If the communicator has NVLS, and one domain.
    pub multicast: Option<multicast::Member>,
}

/// The program's own kernels that use a rank's windows. No event tells when those end.
pub struct UserKernels {
    pub may_exist: AtomicBool,
    pub context: Context,
    pub abort: AbortWord,
}

/// To drop it waits for all kernels of a context, as a free does.
struct Drain(Context);

impl Drop for Drain {
    fn drop(&mut self) {
        drop(DeviceMemory::new(self.0, 1));
    }
}

pub struct Mapping {
    /// This rank's buffer, where its user has it.
    pub buffer: Range<u64>,
    /// The buffer of each rank of the team, where this rank has mapped it.
    pub parts: Vec<Range<u64>>,
    /// The same on all ranks, and never 0.
    pub number: u64,
    /// The bytes of every rank's buffer.
    pub lengths: Vec<u64>,
    /// If other hosts reach it.
    exposure: Option<Exposure>,
    pub graph_owner: GraphOwner,
    /// All that the addresses point to.
    pub memory: Vec<Box<dyn Send + Sync>>,
    flat: Option<Flat>,
}

/// A GPU rank maps the allocation around each buffer of its team into one range of addresses.
struct Flat {
    /// The start and the id of the allocation around this rank's buffer.
    allocation: (u64, u64),
    /// The allocation of a rank of the team starts at `base + rank * pitch`, modulo 2^64.
    base: u64,
    pitch: u64,
    /// The multicast addresses of the start of all allocations, as far as they have any.
    multicast: Range<u64>,
    /// The address of its description, and the first words there.
    description: (u64, [u64; 4]),
    events: Arc<Events>,
    users: Arc<UserKernels>,
}

/// The size of an allocation, where a buffer lies in it, and its handle for other hosts.
type Extent = (u64, Range<u64>, Option<FabricHandle>);

impl Mapping {
    /// All ranks must call. The teams work side by side, and all end with a window or none does.
    pub fn new(
        team: &Team,
        (gpu, exposed): (Option<&Gpu>, Option<&Arc<Exposed>>),
        number: u64,
        buffer: Range<u64>,
        bootstrap: &mut Bootstrap,
    ) -> Outcome<Self> {
        let _entered = gpu.map(|gpu| gpu.context.enter()).transpose()?;
        let by_descriptor = |(whole, descriptor)| (whole, Some(descriptor), None);
        let exported = match gpu {
            Some(gpu) if team.by_fabric => allfold_cuda::export_to_fabric(gpu.context, buffer.start)
                .ok()
                .map(|(whole, it)| (whole, None, Some(it))),
            Some(gpu) => allfold_cuda::export(gpu.context, buffer.start).ok().map(by_descriptor),
            None => memory::export(buffer.start)?.map(by_descriptor),
        };
        let exported = exported.filter(|(whole, ..)| buffer.end <= whole.end);
        let extent = |(whole, _, handle): &(Range<u64>, _, _)| -> Extent {
            (whole.end - whole.start, buffer.start - whole.start..buffer.end - whole.start, *handle)
        };
        let extents = bootstrap.all_gather(exported.as_ref().map(extent))?;
        if let Some(rank) = extents.iter().position(Option::is_none) {
            return Ok(Err(format!("that of rank {rank} does not lie in one allocation of ncclMemAlloc")));
        }
        let (whole, descriptor, _) = exported.expect("every rank has one");
        let lengths = extents.iter().flatten().map(|(_, part, _)| part.end - part.start).collect();
        let extents: Vec<_> = team.ranks().iter().flat_map(|&rank| extents[rank].clone()).collect();

        let spacing = team.spacing(extents.iter().fold(1, |most, extent| extent.0.max(most)));
        let range = gpu.map(|gpu| AddressRange::reserve(gpu.context, spacing.bytes as usize)).transpose()?;
        let mut mapping = Self {
            buffer,
            parts: Vec::new(),
            number,
            lengths,
            exposure: None,
            graph_owner: Default::default(),
            memory: Vec::new(),
            flat: None,
        };
        for turn in 0..team.turns() {
            let lend = || descriptor.as_ref().expect("a rank that passes one has it").try_clone();
            let passed = bootstrap.share(&team.starting_with(turn), lend)?;
            let mapped = extents.get(turn).map(|(size, part, handle)| {
                let (owner, passed) =
                    (team.ranks()[turn], || passed.as_ref().expect("there is no fabric handle"));
                let exported = || {
                    handle.as_ref().map_or_else(|| Exported::Descriptor(passed().as_fd()), Exported::Fabric)
                };
                let start = match &range {
                    Some(range) => import(range, spacing.offset(owner), *size, exported()),
                    None => mapping.map_file(passed()),
                };
                let start = start.map_err(|why| format!("that of rank {owner} cannot be mapped: {why}"))?;
                let part = start + part.start..start + part.end;
                if owner == team.rank() {
                    // SAFETY: the mapping keeps the memory for longer, and lends no reference to it.
                    mapping.exposure = exposed.map(|it| unsafe { it.add(number, part.clone()) });
                }
                mapping.parts.push(part);
                Ok::<_, String>(())
            });
            if let Some(why) =
                bootstrap.all_gather(mapped.and_then(|it| it.err()))?.into_iter().flatten().next()
            {
                return Ok(Err(why));
            }
        }

        if let Some((gpu, range)) = gpu.zip(range) {
            let (start, pitch) = (mapping.buffer.start, spacing.pitch);
            let least = extents.iter().map(|it| it.0 as usize).fold(usize::MAX, usize::min);
            let bound = gpu
                .multicast
                .as_ref()
                .map(|it| bind_to_multicast(it, whole.start, least, bootstrap))
                .transpose()?
                .flatten();
            let multicast = bound.as_ref().map_or(0..0, |it| it.addresses.clone());
            let (offset, base) = (start - whole.start, gpu.multicast.as_ref().and_then(|it| it.space.base()));
            let is_covered = offset.is_multiple_of(MULTICAST_UNIT)
                && mapping.buffer.end - whole.start <= multicast.end - multicast.start;
            let multicast_offset =
                base.filter(|_| is_covered).map_or(0, |base| multicast.start - base + offset);
            let words = team.describe(spacing, range.address() + offset, multicast_offset);
            let description = gpu.blocks.describe(words, &team.distances(spacing, gpu.ranks))?;
            mapping.flat = Some(Flat {
                allocation: (whole.start, allocation_id(start)?),
                base: spacing.base(range.address()),
                pitch,
                multicast,
                description: (description.address, words),
                users: gpu.users.clone(),
                events: gpu.events.clone(),
            });
            mapping.memory.push(Box::new((bound, range, description)));
        }
        Ok(Ok(mapping))
    }

    /// Gives the address of its start.
    fn map_file(&mut self, file: &OwnedFd) -> std::result::Result<u64, String> {
        let mapped = MmapRaw::map_raw(file).map_err(|error| allfold_control::explain(&error))?;
        let start = mapped.as_ptr() as u64;
        self.memory.push(Box::new(mapped));
        Ok(start)
    }

    pub fn id(&self) -> usize {
        (&raw const *self).addr()
    }

    /// What a `ncclWindow_t` is.
    pub fn handle(&self) -> usize {
        self.flat.as_ref().map_or(self.id(), |flat| flat.description.0 as usize)
    }

    /// On a GPU, the first words of what that points to.
    pub fn description(&self) -> Option<[u64; 4]> {
        self.flat.as_ref().map(|flat| flat.description.1)
    }

    /// For a buffer that lies in this rank's part. `allocation` is the id of the memory that has its address now.
    pub fn offer(&self, buffer: &Range<u64>, allocation: u64, multicasts: bool) -> Option<Offer> {
        let holds = self.buffer.start <= buffer.start && buffer.end <= self.buffer.end;
        let flat = self.flat.as_ref().filter(|flat| holds && flat.allocation.1 == allocation)?;
        let word = self.number << OFFSET_BITS | (buffer.start - flat.allocation.0);
        if !multicasts {
            return Some(Offer { word, base: flat.base, pitch: flat.pitch });
        }
        let Range { start, end } = flat.multicast;
        (buffer.end - flat.allocation.0 <= end - start).then_some(Offer { word, base: start, pitch: 0 })
    }

    /// As [`Windows::offer_on_all`](super::Windows::offer_on_all), if every rank's part has room for that. The team must be all ranks.
    pub fn offer_on_all(&self, start: u64, bytes: u64, shift: u64, allocation: u64) -> Option<Offer> {
        let own = self.offer(&(start..start), allocation, false)?;
        let offer = Offer { pitch: own.pitch + shift, ..own };
        let holds = |(rank, part): (usize, &Range<u64>)| {
            let start = offer.address(rank);
            part.start <= start && start + bytes <= part.end
        };
        self.parts.iter().enumerate().all(holds).then_some(offer)
    }
}

/// For the first `bytes` of all ranks' allocations. A switch has room for only so many objects, and a window does without one.
fn bind_to_multicast(
    member: &multicast::Member,
    start: u64,
    bytes: usize,
    bootstrap: &mut Bootstrap,
) -> Result<Option<multicast::Bound>> {
    let bound = member
        .granularity(bytes, bootstrap)
        .and_then(|granule| member.bind(start, bytes / granule * granule, bootstrap));
    Ok(consensus::outcome(bound)?
        .inspect_err(|why| log::info!("NVLS on the window goes through the scratch: {why}"))
        .ok())
}

/// Gives the address of the allocation's start.
fn import(
    range: &AddressRange,
    offset: u64,
    size: u64,
    exported: Exported,
) -> std::result::Result<u64, String> {
    range.import(offset as usize, size as usize, exported).map_err(|error| error.to_string())?;
    Ok(range.address() + offset)
}

impl Drop for Mapping {
    fn drop(&mut self) {
        self.exposure = None;
        if let Some(Flat { events, users, .. }) = self.flat.take() {
            // A program that aborts cannot have waited for its kernels, which only now leave their barriers.
            if users.may_exist.load(Ordering::Relaxed) && users.abort.is_raised() {
                self.memory.insert(0, Box::new(Drain(users.context)));
            }
            let is_idle = relax_capture_mode(|| events.latest.is_done().unwrap_or(true));
            resources::release(vec![events], std::mem::take(&mut self.memory), is_idle);
        }
    }
}
