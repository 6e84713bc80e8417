//! Binds memory of every rank to a multicast object of its domain, for NVLS.
//!
//! The driver's calls wait for each other, and a rank that went on alone would hang. So the ranks agree after each step, and all
//! end with the memory or none does.

use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use allfold_control::Bootstrap;
use allfold_cuda::{AddressRange, Context, Exported, Multicast};

use crate::state::consensus::{Step, agree, gather};

/// One of the communicator's ranks, which have a GPU each.
#[derive(Clone)]
pub struct Member {
    pub rank: usize,
    /// The ranks of its domain, ascending.
    pub domain: Vec<usize>,
    pub context: Context,
    /// Whether they span hosts.
    pub by_fabric: bool,
    pub space: Arc<Space>,
}

/// An NVSwitch has about so many multicast objects. Each has a place of this size, or several.
const PLACES: usize = 128;
const PLACE_BYTES: usize = 1 << 32;

/// The addresses of all a rank's multicast objects. NCCL's device code finds each by a small offset from one base.
pub struct Space {
    range: OnceLock<AddressRange>,
    is_taken: [AtomicBool; PLACES],
}

impl Default for Space {
    /// The first place stays empty, so a kernel that takes the multicast address of a window with none fails.
    fn default() -> Self {
        Self { range: OnceLock::new(), is_taken: std::array::from_fn(|place| (place == 0).into()) }
    }
}

impl Space {
    /// `None` until something has been bound.
    pub fn base(&self) -> Option<u64> {
        self.range.get().map(AddressRange::address)
    }

    /// A communicator's ranks bind one object at a time.
    fn bind(
        self: &Arc<Self>,
        context: Context,
        mut object: Multicast,
        address: u64,
        bytes: usize,
    ) -> Result<Bound, String> {
        if self.range.get().is_none() {
            _ = self
                .range
                .set(AddressRange::reserve(context, PLACES * PLACE_BYTES).map_err(|it| it.to_string())?);
        }
        let (range, count) = (self.range.get().expect("it was just set"), bytes.div_ceil(PLACE_BYTES).max(1));
        let is_free = |places: &[AtomicBool]| places.iter().all(|it| !it.load(Ordering::Acquire));
        let first = self
            .is_taken
            .windows(count)
            .position(is_free)
            .ok_or("the communicator has too many multicast objects")?;
        let (places, offset) = (first..first + count, first * PLACE_BYTES);
        self.is_taken[places.clone()].iter().for_each(|it| it.store(true, Ordering::Relaxed));
        let outcome = object.bind(address, bytes, range, offset);
        let start = range.address() + offset as u64;
        let bound =
            Bound { addresses: start..start + bytes as u64, space: self.clone(), places, _object: object };
        outcome.map(|()| bound).map_err(|it| it.to_string())
    }
}

/// A rank's part. It must not outlive the memory.
pub struct Bound {
    /// The multicast ones.
    pub addresses: Range<u64>,
    space: Arc<Space>,
    places: Range<usize>,
    _object: Multicast,
}

impl Drop for Bound {
    fn drop(&mut self) {
        self.space.range.get().inspect(|range| range.unmap(self.places.start * PLACE_BYTES));
        self.space.is_taken[self.places.clone()].iter().for_each(|it| it.store(false, Ordering::Release));
    }
}

impl Member {
    /// What the size of the memory must be a multiple of.
    pub fn granularity(&self, bytes: usize, bootstrap: &mut Bootstrap) -> Step<usize> {
        let own = match self.context.device().has_multicast() {
            true => Multicast::granularity(self.domain.len(), bytes, self.by_fabric)
                .map_err(|error| error.to_string()),
            false => Err("the GPU or its driver has no multicast".into()),
        };
        Ok(gather(own, bootstrap)?.into_iter().fold(1, usize::max))
    }

    /// For shareable memory that starts at a granule. All ranks give the same size.
    pub fn bind(&self, address: u64, bytes: usize, bootstrap: &mut Bootstrap) -> Step<Bound> {
        let Self { rank, ref domain, context, by_fabric, ref space } = *self;
        let create = || {
            let object = Multicast::create(context, domain.len(), bytes, by_fabric)?;
            let (handle, descriptor) =
                (by_fabric.then(|| object.fabric_handle()), (!by_fabric).then(|| object.descriptor()));
            allfold_cuda::Result::Ok((handle.transpose()?, descriptor.transpose()?, object))
        };
        let created = (rank == domain[0]).then(create).transpose();
        let handle =
            gather(created.as_ref().map(|it| it.as_ref().and_then(|it| it.0)), bootstrap)?[domain[0]];
        let (descriptor, object) =
            created.ok().flatten().map(|(_, descriptor, object)| (descriptor, object)).unzip();
        let sharers = if by_fabric { &[] } else { &domain[..] };
        let descriptor =
            bootstrap.share(sharers, || Ok(descriptor.flatten().expect("the first rank has made it")))?;

        let exported = descriptor
            .as_ref()
            .map(|it| Exported::Descriptor(it.as_fd()))
            .or(handle.as_ref().map(Exported::Fabric));
        let object = object
            .map_or_else(|| Multicast::import(context, exported.expect("one or the other has come")), Ok);
        let object = agree(object.and_then(|it| it.add_device().map(|()| it)), bootstrap)?;
        agree(space.bind(context, object, address, bytes), bootstrap)
    }
}
