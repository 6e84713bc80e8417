//! Launches the work of a communicator's GPU ranks.
//!
//! The ranks of a group that share a context form a launch group, whose work goes out in common grids. On
//! separate streams their kernels might land in one hardware queue, each behind one that waits for it.

use allfold_cuda::Stream;
use allfold_exec::gpu::{Launch, TEAMS_PER_BLOCK};
use allfold_transports::Direction;
use smallvec::SmallVec;

use super::member::Member;
use super::transfers::{self, Transfer};
use super::{bind, remote_accesses};
use crate::comm::choices::Choices;
use crate::comm::runner::{Engine, GpuEngine, RunnerState};
use crate::error::Result;
use crate::op::work::{Operation, Queue, Work};
use crate::select::{Mapped, Request};

/// # Safety
/// The members must be GPU ranks of one communicator, sorted by launch group, with valid streams and buffers.
#[inline(never)]
pub(super) unsafe fn launch(members: &mut [Member]) -> Result<()> {
    let rounds = members.iter().map(|member| member.collectives().len()).max().unwrap_or(0);
    let go_together = |a: &Member, b: &Member| {
        (a.comm.identity.context, a.works[0].capture) == (b.comm.identity.context, b.works[0].capture)
    };
    let mut groups: SmallVec<[_; 1]> = members.chunk_by_mut(go_together).map(LaunchGroup::new).collect();
    // A launch blocks once the driver's queue is full, so no launch group may run far ahead of the others.
    for round in 0..=rounds {
        for group in &mut groups {
            let _entered = group.members[0].gpu().executor.context().enter()?;
            if round == 0 {
                group.begin()?;
            }
            if round < rounds {
                // SAFETY: the launch group has begun, and the caller vouches for the buffers.
                unsafe { group.launch_collective(round, rounds) }?;
            } else {
                // SAFETY: as above.
                unsafe { group.launch_transfers() }?;
                group.end()?;
            }
        }
    }
    Ok(())
}

impl<'a> Member<'a> {
    fn gpu(&mut self) -> &mut GpuEngine {
        self.gpu_and_choices().0
    }

    fn gpu_and_choices(&mut self) -> (&mut GpuEngine, &Choices) {
        let RunnerState { engine, choices } = &mut *self.state;
        match engine {
            Engine::Gpu(gpu) => (gpu, choices),
            Engine::Host { .. } => unreachable!("a launch group has GPU ranks only"),
        }
    }

    fn wake_proxies(&mut self, stream: Stream) -> Result<()> {
        let (comm, works, remote) = (self.comm, self.works, &self.comm.runner.remote);
        if comm.selector.domains() == 1 {
            return Ok(());
        }
        let links =
            works.iter().flat_map(|work| comm.selector.remote_links(&Request::of(work, Mapped::default())));
        let stripes =
            links.fold(0, |all, it| all | remote.stripes([comm.identity.rank, it.peer], it.channels));
        let gpu = &*self.gpu();
        remote.wake_for(stripes, stream, works[0].capture, || {
            gpu.shared_resources.ranks_in(gpu.executor.context()) > 1
        })
    }

    fn collectives(&self) -> &'a [Work] {
        &self.works[..self.works.partition_point(|work| work.queue() == Queue::Collectives)]
    }
}

struct LaunchGroup<'a, 'b> {
    members: &'b mut [Member<'a>],
    /// The stream that carries the kernels. It waits for the launch group's other streams, and they for it.
    stream: Stream,
    captured: bool,
    /// The first member's. It gets it back unless a failure leaves tasks in it.
    launch: Launch,
}

impl<'a, 'b> LaunchGroup<'a, 'b> {
    fn new(members: &'b mut [Member<'a>]) -> Self {
        let (Work { stream, capture, .. }, launch) =
            (members[0].works[0], std::mem::take(&mut members[0].gpu().launch));
        Self { members, stream, captured: capture.is_some(), launch }
    }

    fn begin(&mut self) -> Result<()> {
        let stream = self.stream;
        self.relay(|other| (other, stream))?;
        let GpuEngine { executor, implicit_order, .. } = self.members[0].gpu();
        if let Some(implicit) = implicit_order {
            // SAFETY: the order keeps its event until it is next asked.
            unsafe { self.launch.record_starts(implicit.before(executor, stream, self.captured)?) };
        }
        for member in self.members.iter_mut() {
            member.gpu().order.before(stream, self.captured)?;
            member.wake_proxies(stream)?;
        }
        Ok(())
    }

    fn end(&mut self) -> Result<()> {
        self.members[0].gpu().launch = std::mem::take(&mut self.launch);
        let stream = self.stream;
        self.members[0].gpu().implicit_order.iter().try_for_each(|it| it.after(stream, self.captured))?;
        for member in self.members.iter_mut() {
            let gpu = member.gpu();
            gpu.order.after(stream, self.captured, &gpu.shared_resources)?;
            gpu.registrations.clear();
        }
        self.relay(|other| (stream, other))
    }

    /// For each other stream, makes the second of `pair` wait for the first.
    fn relay(&mut self, pair: impl Fn(Stream) -> (Stream, Stream)) -> Result<()> {
        let mut seen = Vec::new();
        for member in self.members.iter_mut() {
            for work in member.works {
                if work.stream != self.stream && !seen.contains(&work.stream) {
                    seen.push(work.stream);
                    let (from, to) = pair(work.stream);
                    member.gpu().order.relay(from, to)?;
                }
            }
        }
        Ok(())
    }

    unsafe fn launch_collective(&mut self, round: usize, rounds: usize) -> Result<()> {
        let works = self.members.iter().filter_map(|member| member.collectives().get(round));
        for work in works.filter(|work| work.event != 0).collect::<Vec<_>>() {
            // SAFETY: the caller vouches for the deferred calls and for the event.
            unsafe {
                self.submit(0)?;
                self.stream.record_raw(work.event)?;
            }
        }
        let (mut jobs, mut ctas) = (SmallVec::<[_; 1]>::new(), 1);
        for (index, member) in self.members.iter_mut().enumerate() {
            let (comm, Some(work)) = (member.comm, member.collectives().get(round)) else { continue };
            let (gpu, choices) = member.gpu_and_choices();
            jobs.push((index, bind::job(comm, choices, work, &mut gpu.registrations)?, work.norm.as_ref()));
            ctas = ctas.max(work.ctas(comm.runner.ctas()));
        }
        // SAFETY: as in `submit`. The caller vouches for the buffers, and `launch_transfers` submits what is deferred.
        unsafe {
            // A norm's grid has one rank, and so has a time-sliced process.
            if let [(index, job, Some(norm))] = &jobs[..]
                && job.joins(norm)
            {
                let executor = &self.members[*index].gpu().executor;
                return Ok(self.launch.submit_norm(executor, &job.task, norm, Some(ctas), self.stream)?);
            } else if let [(index, job, _)] = &jobs[..]
                && job.task.gates > 0
            {
                self.launch.submit_time_sliced(
                    &self.members[*index].gpu().executor,
                    job,
                    ctas,
                    self.stream,
                )?;
            } else {
                for pass in 0..jobs.iter().map(|it| it.1.task.program.passes()).fold(1, usize::max) {
                    let mut teams = 0;
                    for (index, job) in
                        jobs.iter().flat_map(|(index, job, _)| Some((*index, job.pass(pass)?)))
                    {
                        self.launch.add(&self.members[index].gpu().executor, &job, teams);
                        teams += job.teams();
                    }
                    if rounds > 1 && teams > 0 { self.defer(ctas) } else { self.submit(ctas) }?;
                }
            }
            for (index, job, norm) in jobs.iter().flat_map(|(index, job, norm)| Some((*index, job, (*norm)?)))
            {
                self.launch.submit_norm(
                    &self.members[index].gpu().executor,
                    &job.task,
                    norm,
                    None,
                    self.stream,
                )?;
            }
        }
        Ok(())
    }

    unsafe fn launch_transfers(&mut self) -> Result<()> {
        // SAFETY: the caller vouches for the deferred calls.
        unsafe { self.submit(0) }?;
        for index in 0..self.members.len() {
            for work in self.members[index].local_accesses() {
                // SAFETY: the caller vouches for one end, and a window outlives the work before `end`'s event.
                unsafe { self.launch_access(index, work) }?;
            }
            if self.members[index].has_remote_accesses() {
                // SAFETY: the caller vouches for the buffers.
                unsafe { self.launch_remote_accesses(index) }?;
            }
        }
        for batch in transfers::batches(self.members) {
            for Transfer { member, task, first_team, .. } in batch {
                self.launch.add(&self.members[member].gpu().executor, &task.into(), first_team);
            }
            // SAFETY: the caller vouches for the buffers.
            unsafe { self.submit(self.members[0].comm.runner.ctas()) }?;
        }
        Ok(())
    }

    /// A put needs a kernel, which can find the peer's windows closed. The rest is left to the copy engines.
    unsafe fn launch_access(&mut self, member: usize, work: &Work) -> Result<()> {
        let comm = self.members[member].comm;
        let Some(peer) = work.written_peer(comm.identity.rank) else {
            // SAFETY: the caller vouches for both ends.
            return Ok(unsafe { self.stream.copy(work.output, work.input, work.bytes) }?);
        };
        let copy = Work { operation: Operation::Transfer(comm.identity.rank, Direction::Send), ..*work };
        let copy = comm.selector.select(&Request::of(&copy, Mapped::default())).schedule.bind(&copy);
        self.launch.add_put(
            &self.members[member].gpu().executor,
            &copy,
            comm.registry.windows.guards().address(peer),
        );
        // SAFETY: as above.
        unsafe { self.submit(comm.runner.ctas()) }
    }

    /// They need no call of their targets, so a launch may end anywhere between two exchanges.
    unsafe fn launch_remote_accesses(&mut self, member: usize) -> Result<()> {
        let ctas = self.members[member].comm.runner.ctas();
        let rounds = remote_accesses::rounds(&self.members[member]);
        for batch in
            rounds.iter().flat_map(|it| it.chunks(Launch::MAX_TRANSFERS.min(ctas * TEAMS_PER_BLOCK) / 2))
        {
            for (place, of_peer) in batch.chunk_by(|a, b| a.peer == b.peer).enumerate() {
                for (end, &task) in of_peer.iter().flat_map(|it| it.tasks.iter().enumerate()) {
                    self.launch.add(&self.members[member].gpu().executor, &task.into(), 2 * place + end);
                }
            }
            // SAFETY: the caller vouches for the buffers.
            unsafe { self.submit(ctas) }?;
        }
        Ok(())
    }

    unsafe fn submit(&mut self, ctas: usize) -> Result<()> {
        let blocks = self.members.len() * ctas;
        // SAFETY: `begin` has ordered the stream, and the shared resources keep the executors until `end`'s event.
        Ok(unsafe { self.launch.submit(&self.members[0].gpu().executor, blocks, self.stream) }?)
    }

    unsafe fn defer(&mut self, ctas: usize) -> Result<()> {
        let blocks = self.members.len() * ctas;
        // SAFETY: as in `submit`.
        Ok(unsafe { self.launch.defer(&self.members[0].gpu().executor, blocks, self.stream) }?)
    }
}
