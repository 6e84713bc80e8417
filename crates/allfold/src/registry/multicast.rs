//! Binds memory of every rank to a multicast object of its domain, for NVLS.
//!
//! The driver's calls wait for each other, and a rank that went on alone would hang. So the ranks agree after each step, and all
//! end with the memory or none does.

use std::os::fd::AsFd;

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
}

/// A rank's part. It must not outlive the memory.
pub struct Bound {
    /// The multicast addresses.
    pub range: AddressRange,
    _object: Multicast,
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
        let Self { rank, ref domain, context, by_fabric } = *self;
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
        let mut object = agree(object.and_then(|it| it.add_device().map(|()| it)), bootstrap)?;
        let range = agree(object.bind(address, bytes), bootstrap)?;
        Ok(Bound { range, _object: object })
    }
}
