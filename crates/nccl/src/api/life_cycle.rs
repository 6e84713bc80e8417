//! How communicators begin and end.
//!
//! A handle is stored before the call returns and never later, since the place may be on the caller's stack.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use allfold::{Builder, Communicator, Location, UniqueId};

use crate::abi::boundary::{Result, code, out_pointer};
use crate::abi::config::Config;
use crate::abi::types::{Comm, Id};
use crate::runtime::group;
use crate::runtime::handle::Handle;
use crate::runtime::jobs::Job;

/// How long an abort waits for init to notice it.
const ABORT_PATIENCE: Duration = Duration::from_millis(300);

pub(super) type NewComm = (Arc<Handle>, Job);

fn prepare(
    ids: &[UniqueId],
    rank: c_int,
    ranks: c_int,
    location: Location,
    config: Config,
) -> Result<NewComm> {
    let builder = Builder::new(ids[0], rank as usize, ranks as usize, location)?;
    prepare_join(builder.more_ids(ids[1..].iter().copied()), config)
}

pub(super) fn prepare_join(mut builder: Builder, config: Config) -> Result<NewComm> {
    builder = config.traffic_class.into_iter().fold(builder, Builder::traffic_class);
    builder = builder
        .implicit_launch_order(config.implicit_order)
        .zero_ctas(config.zero_ctas)
        .collnet(config.collnet);
    if let Some(ctas) = config.max_ctas {
        builder = builder.max_ctas(ctas);
    }
    let handle = Handle::create(config, builder.abort_handle())?;
    let own = handle.clone();
    let job = Job::new(vec![handle.clone()], move || Ok(_ = own.communicator.set(builder.join()?)));
    Ok((handle, job))
}

/// Stores the handles and starts the jobs. A call that fails leaves null handles.
pub(super) fn start_all(
    places: &mut [MaybeUninit<Comm>],
    prepared_comms: impl IntoIterator<Item = Result<NewComm>>,
) -> Result {
    let (mut handles, mut jobs) = (Vec::new(), Vec::new());
    let prepared = prepared_comms.into_iter().zip(&mut *places).try_for_each(|(new, place)| {
        let (handle, job) = new?;
        place.write(handle.comm);
        handles.push(handle);
        jobs.push(job);
        Ok(())
    });
    prepared.and_then(|()| group::jobs(jobs)).inspect_err(|failure| {
        if failure.code != code::IN_PROGRESS {
            handles.iter().for_each(|handle| handle.retire());
            places.fill(MaybeUninit::new(Comm(0)));
        }
    })
}

pub(super) unsafe fn init_rank(
    comm: *mut Comm,
    ranks: c_int,
    ids: &[Id],
    rank: c_int,
    config: *const c_void,
) -> Result {
    // SAFETY: the caller gives a place, and a config or null.
    let (place, config) = unsafe { (out_pointer("comm", comm)?, Config::read(config, Config::DEFAULT)) };
    let ids: Vec<_> = ids.iter().map(|id| UniqueId::from_bytes(id.0)).collect();
    let new = config.and_then(|config| prepare(&ids, rank, ranks, Location::current()?, config));
    start_all(std::slice::from_mut(place), [new])
}

unsafe fn init_all(comms: *mut Comm, count: c_int, devices: *const c_int) -> Result {
    require!(count > 0, ARGUMENT, "ndev is {count}, but must be at least 1");
    // SAFETY: the caller gives `count` places.
    let places = unsafe {
        std::slice::from_raw_parts_mut(out_pointer("comm", comms).map(|_| comms.cast())?, count as usize)
    };
    let (id, on_host) = (UniqueId::fresh(false)?, Location::current()? == Location::Host);
    let prepared_comms = (0..count).map(|rank| {
        // SAFETY: the caller gives `count` devices, or null.
        let device = if devices.is_null() { rank } else { unsafe { *devices.add(rank as usize) } };
        prepare(
            &[id],
            rank,
            count,
            if on_host { Location::Host } else { Location::Gpu(device as usize) },
            Config::DEFAULT,
        )
    });
    start_all(places, prepared_comms)
}

unsafe fn split(comm: Comm, color: c_int, key: c_int, newcomm: *mut Comm, config: *const c_void) -> Result {
    const NO_COLOR: c_int = -1;
    let parent = Handle::find(comm)?;
    // SAFETY: the caller gives a place, and a config or null.
    let (place, config) = unsafe { (out_pointer("newcomm", newcomm)?, Config::read(config, parent.config)?) };
    place.write(Comm(0));
    let mut split = parent.open()?.split((color != NO_COLOR).then_some(color as u32), key)?;
    if color == NO_COLOR {
        return group::jobs(vec![Job::new(vec![parent], || Ok(_ = split.join()?))]);
    }
    split = config.traffic_class.into_iter().fold(split, |split, class| split.traffic_class(class));
    split = split
        .implicit_launch_order(config.implicit_order)
        .zero_ctas(config.zero_ctas)
        .collnet(config.collnet);
    if let Some(ctas) = config.max_ctas {
        split = split.max_ctas(ctas);
    }
    let child = Handle::create(config, split.abort_handle())?;
    let own = child.clone();
    let work = move || Ok(_ = split.join()?.map(|communicator| own.communicator.set(communicator)));
    start_all(std::slice::from_mut(place), [Ok((child.clone(), Job::new(vec![parent, child], work)))])
}

fn finalize(comm: Comm) -> Result {
    let handle = Handle::find(comm)?;
    handle.suspended.store(false, Ordering::Relaxed);
    handle.open()?;
    require!(!handle.revoked.load(Ordering::Relaxed), ARGUMENT, "comm is revoked");
    handle.finalized.store(true, Ordering::Relaxed);
    group::jobs(vec![Job::new(vec![handle.clone()], move || Ok(handle.ready()?.synchronize()?))])
}

fn destroy(comm: Comm) -> Result {
    let handle = Handle::find(comm)?;
    let has_failed = handle.communicator.get().is_some_and(|it| it.check().is_err());
    let flushed = if handle.failure().is_some() && !has_failed { Ok(()) } else { drain(handle.ready()?) };
    handle.retire();
    flushed
}

/// Waits until the rank's calls have run. After a fault it gives them up.
pub(super) fn drain(communicator: &Communicator) -> Result {
    Ok(communicator.synchronize().or_else(|error| communicator.check().err().map(drop).ok_or(error))?)
}

fn abort(comm: Comm) -> Result {
    let handle = Handle::find(comm)?;
    handle.abort.abort();
    handle.retire();
    // The caller may exit next, and an init should not be inside the driver then.
    let start = Instant::now();
    while handle.is_busy() && start.elapsed() < ABORT_PATIENCE {
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}

pub(super) fn unless_null(comm: Comm, end: fn(Comm) -> Result) -> Result {
    if comm.0 == 0 { Ok(()) } else { end(comm) }
}

exports! {
    fn ncclGetUniqueId(uniqueId: *mut Id) {
        // SAFETY: the caller gives a place.
        unsafe { out_pointer("uniqueId", uniqueId) }?.write(Id(UniqueId::generate()?.to_bytes()));
        Ok(())
    }

    fn ncclCommInitRank(comm: *mut Comm, nranks: c_int, commId: Id, rank: c_int) {
        // SAFETY: NCCL asks the same of its callers.
        group::member(|| unsafe { init_rank(comm, nranks, &[commId], rank, std::ptr::null()) })
    }

    fn ncclCommInitRankConfig(comm: *mut Comm, nranks: c_int, commId: Id, rank: c_int, config: *const c_void) {
        // SAFETY: NCCL asks the same of its callers.
        group::member(|| unsafe { init_rank(comm, nranks, &[commId], rank, config) })
    }

    fn ncclCommInitRankScalable(
        newcomm: *mut Comm, nranks: c_int, myrank: c_int, nId: c_int, commIds: *const Id, config: *const c_void
    ) {
        group::member(|| {
            require!(nId > 0 && !commIds.is_null(), ARGUMENT, "commIds is null, or nId is not at least 1");
            // SAFETY: NCCL asks the same of its callers.
            unsafe { init_rank(newcomm, nranks, std::slice::from_raw_parts(commIds, nId as usize), myrank, config) }
        })
    }

    fn ncclCommInitAll(comm: *mut Comm, ndev: c_int, devlist: *const c_int) {
        // SAFETY: NCCL asks the same of its callers.
        group::member(|| unsafe { init_all(comm, ndev, devlist) })
    }

    fn ncclCommSplit(comm: Comm, color: c_int, key: c_int, newcomm: *mut Comm, config: *const c_void) {
        // SAFETY: NCCL asks the same of its callers.
        group::member(|| unsafe { split(comm, color, key, newcomm, config) })
    }

    fn ncclCommFinalize(comm: Comm) {
        group::member(|| unless_null(comm, finalize))
    }

    fn ncclCommDestroy(comm: Comm) {
        unless_null(comm, destroy)
    }

    fn ncclCommAbort(comm: Comm) {
        unless_null(comm, abort)
    }
}
