//! Starts checked work, alone or as a group, in an order that all ranks share.

mod bind;
pub mod call;
mod first_use;
mod host;
mod host_accesses;
mod launch_group;
mod member;
mod remote_accesses;
mod transfers;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use allfold_cuda::Context;
use allfold_transports::Direction;
use smallvec::SmallVec;

use self::call::{Call, Verified};
use self::member::Member;
use crate::comm::Comm;
use crate::error::{Result, ensure};
use crate::op::work::{Queue, Work};

/// The checked calls of a group, rank by rank.
#[derive(Default)]
pub struct Batch {
    shares: Vec<(Arc<Comm>, Vec<Work>)>,
    /// For the context of the latest call.
    verified: (Option<Context>, Verified),
}

impl Batch {
    /// If a call fails its checks, none is added.
    ///
    /// # Safety
    /// As for [`Group::add_raw`](crate::Group::add_raw).
    pub unsafe fn add(&mut self, comm: &Arc<Comm>, calls: &[Call]) -> Result<()> {
        if self.verified.0 != comm.identity.context {
            self.verified = (comm.identity.context, Verified::default());
        }
        // SAFETY: the caller vouches for the streams.
        let checked =
            calls.iter().filter_map(|call| unsafe { call.check(comm, &mut self.verified.1) }.transpose());
        let checked = checked.collect::<Result<SmallVec<[_; 1]>>>()?;
        match self.shares.iter_mut().rfind(|(known, _)| Arc::ptr_eq(known, comm)) {
            Some((_, works)) => works.extend(checked),
            None if checked.is_empty() => {}
            None => self.shares.push((comm.clone(), checked.into_vec())),
        }
        Ok(())
    }

    /// Puts each rank's calls in the order of their queues.
    fn arrange(&mut self) -> Result<()> {
        self.shares.iter_mut().try_for_each(|(comm, works)| {
            refuse_work_after_a_wait(comm.identity.rank, works)?;
            works.sort_by_key(Work::queue);
            join_local_transfers(comm.identity.rank, works)
        })
    }

    /// Drops the calls, and predicts the time that they would have taken if no rank were late.
    pub fn simulate(mut self) -> Result<Duration> {
        self.arrange()?;
        // The ranks of one communicator work together, and communicators take turns.
        let mut times = BTreeMap::<_, f64>::new();
        for (comm, works) in &self.shares {
            let time = times.entry(comm.identity.id).or_default();
            *time = time.max(comm.selector.predict(works));
        }
        Ok(Duration::from_secs_f64(times.into_values().fold(0.0, |sum, time| sum + time) / 1e6))
    }

    /// Puts the calls of GPU ranks on their streams, and runs those of host ranks.
    pub fn submit(mut self) -> Result<()> {
        // Kernels on one stream run in turn, so all ranks must take the communicators in one order.
        self.shares.sort_by_key(|(comm, works)| {
            (comm.identity.id, comm.identity.context, works[0].capture, comm.identity.rank)
        });
        self.arrange()?;
        for (comm, works) in &self.shares {
            comm.monitor.check()?;
            ensure!(
                works.iter().all(|work| work.capture == works[0].capture),
                Usage,
                "a group's streams for one communicator must all be captured into one graph, or none be captured"
            );
        }
        let members = self.shares.iter_mut().map(|(comm, works)| Member::new(comm, works));
        let (mut on_gpus, mut on_host): (Vec<_>, _) =
            members.partition(|it| it.comm.identity.context.is_some());
        // SAFETY: whoever added the calls vouches for them.
        unsafe { start(&mut on_gpus, &mut on_host) }
    }
}

/// # Safety
/// The work's stream and buffers must be as [`run_raw`](crate::Communicator::run_raw) demands.
pub(crate) unsafe fn run_alone(comm: &Comm, work: &mut Work) -> Result<()> {
    if matches!(work.queue(), Queue::Transfers(peer, _) if peer == comm.identity.rank) {
        return join_local_transfers(comm.identity.rank, &mut vec![*work]);
    }
    let members = &mut [Member::new(comm, std::slice::from_mut(work))];
    // SAFETY: the caller vouches for the work.
    unsafe { if comm.identity.context.is_some() { start(members, &mut []) } else { start(&mut [], members) } }
}

/// A failure leaves calls half made, so it ends their communicators. A capture that fails has launched nothing.
///
/// # Safety
/// The members must have valid streams and buffers, and those on GPUs must be sorted by communicator and launch group.
unsafe fn start(on_gpus: &mut [Member], on_host: &mut [Member]) -> Result<()> {
    if let Err(error) = first_use::prepare(on_gpus, on_host) {
        on_gpus.iter().chain(&*on_host).for_each(|member| member.comm.monitor.abort().interrupt(&error));
        return Err(error);
    }
    // SAFETY: the caller vouches for the members.
    let launched = on_gpus
        .chunk_by_mut(|a, b| a.comm.identity.id == b.comm.identity.id)
        .try_for_each(|it| unsafe { launch_group::launch(it) });
    if let Err(error) = &launched {
        let eager = on_gpus.iter().chain(&*on_host).filter(|member| member.works[0].capture.is_none());
        eager.for_each(|member| member.comm.monitor.abort().interrupt(error));
    }
    // SAFETY: as above.
    launched.and_then(|()| unsafe { host::run(on_host) })
}

/// A group's calls start together, so such work would not wait.
fn refuse_work_after_a_wait(rank: usize, works: &[Work]) -> Result<()> {
    let waits = |queue: &Queue| matches!(queue, Queue::Signals(_, Direction::Receive));
    let mut later = works.iter().map(Work::queue).skip_while(|queue| !waits(queue));
    ensure!(
        !later.any(|queue| matches!(queue, Queue::Accesses | Queue::Signals(_, Direction::Send))),
        Usage,
        "rank {rank} puts, gets or signals after a wait for signals in one group: end the group after the wait"
    );
    Ok(())
}

/// Turns each send of a rank to itself, and the receive that matches it, into one copy.
fn join_local_transfers(rank: usize, works: &mut Vec<Work>) -> Result<()> {
    let (sending, receiving) =
        (Queue::Transfers(rank, Direction::Send), Queue::Transfers(rank, Direction::Receive));
    let receives: Vec<_> = works.extract_if(.., |work| work.queue() == receiving).collect();
    let sends = works.iter().filter(|work| work.queue() == sending).count();
    ensure!(
        sends == receives.len(),
        Usage,
        "rank {rank} has {sends} sends to itself and {} receives from itself: they must match within one group",
        receives.len()
    );
    let mut other_streams = Vec::new();
    for (send, receive) in works.iter_mut().filter(|work| work.queue() == sending).zip(receives) {
        let (sent, expected) = (send.bytes, receive.bytes);
        ensure!(sent == expected, Usage, "rank {rank} sends {sent} bytes to itself, but receives {expected}");
        send.output = receive.output;
        // An empty copy keeps the receive's stream in the group.
        other_streams.extend((receive.stream != send.stream).then_some(Work { bytes: 0, ..receive }));
    }
    works.extend(other_streams);
    Ok(())
}
