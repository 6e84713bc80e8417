//! Launches the work of a communicator's GPU ranks.
//!
//! The ranks of a group that share a context form a crew, whose work goes out in common grids. On
//! separate streams their kernels might land in one hardware queue, each behind one that waits for it.

use allfold_cuda::Stream;
use allfold_exec::gpu::{Job, Launch};

use super::transfers::{self, Transfer};
use super::{Engine, GpuEngine, Member};
use crate::error::Result;
use crate::work::{Queue, Work};

/// # Safety
/// The members must be GPU ranks of one communicator, sorted by crew, with valid streams and buffers.
pub(super) unsafe fn launch(members: &mut [Member]) -> Result<()> {
    let rounds = members.iter().map(|member| member.collectives().len()).max().unwrap_or(0);
    // A launch blocks once the driver's queue is full, so no crew may run far ahead of the others.
    for round in 0..=rounds {
        for crew in members
            .chunk_by_mut(|a, b| (a.rank.context, a.works[0].capture) == (b.rank.context, b.works[0].capture))
        {
            let mut crew = Crew {
                stream: crew[0].works[0].stream,
                captured: crew[0].works[0].capture.is_some(),
                members: crew,
            };
            let _entered = crew.members[0].gpu().executor.context().enter()?;
            if round == 0 {
                crew.begin()?;
            }
            if round < rounds {
                // SAFETY: the crew has begun, and the caller vouches for the buffers.
                unsafe { crew.launch_collective(round) }?;
            } else {
                // SAFETY: as above.
                unsafe { crew.launch_transfers() }?;
                crew.end()?;
            }
        }
    }
    Ok(())
}

impl<'a> Member<'a> {
    fn gpu(&mut self) -> &mut GpuEngine {
        match &mut *self.engine {
            Engine::Gpu(gpu) => gpu,
            Engine::Host { .. } => unreachable!("a crew has GPU ranks only"),
        }
    }

    fn collectives(&self) -> &'a [Work] {
        &self.works[..self.works.partition_point(|work| work.queue() == Queue::Collectives)]
    }
}

struct Crew<'a, 'b> {
    members: &'b mut [Member<'a>],
    /// The stream that carries the kernels. It waits for the crew's other streams, and they for it.
    stream: Stream,
    captured: bool,
}

impl Crew<'_, '_> {
    fn begin(&mut self) -> Result<()> {
        let stream = self.stream;
        self.relay(|other| (other, stream))?;
        Ok(self.members.iter_mut().try_for_each(|member| member.gpu().order.before(stream, self.captured))?)
    }

    fn end(&mut self) -> Result<()> {
        let stream = self.stream;
        for member in self.members.iter_mut() {
            member.rank.waker.wake();
            let gpu = member.gpu();
            gpu.order.after(stream, self.captured, &gpu.estate)?;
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

    unsafe fn launch_collective(&mut self, round: usize) -> Result<()> {
        let mut launch = std::mem::take(&mut self.members[0].gpu().launch);
        let (mut teams, mut ctas, stream) = (0, 1, self.stream);
        for member in self.members.iter_mut() {
            if let Some(work) = member.collectives().get(round) {
                if work.event != 0 {
                    // SAFETY: the caller vouches for the event.
                    unsafe { stream.record_raw(work.event) }?;
                }
                let job = Job {
                    task: member.rank.tuning.bind(work),
                    direct: member.rank.try_windows(work, stream)?,
                };
                ctas = ctas.max(work.ctas(member.rank));
                let gpu = member.gpu();
                if job.task.gates > 0 {
                    // SAFETY: as in `submit`. Such a rank is its process's only one.
                    unsafe { launch.take_turns(&gpu.executor, &job, ctas, stream) }?;
                    gpu.launch = launch;
                    return Ok(());
                }
                launch.add(&gpu.executor, &job, teams);
                teams += job.task.partition.lanes();
            }
        }
        // SAFETY: the caller vouches for the buffers.
        if teams == 0 { Ok(()) } else { unsafe { self.submit(launch, ctas) } }
    }

    unsafe fn launch_transfers(&mut self) -> Result<()> {
        for work in self.members.iter().flat_map(Member::accesses) {
            // SAFETY: the caller vouches for one end, and a window outlives the work before `end`'s event.
            unsafe { self.stream.copy(work.output, work.input, work.bytes) }?;
        }
        for batch in transfers::batches(self.members) {
            let mut launch = std::mem::take(&mut self.members[0].gpu().launch);
            for Transfer { member, task, first_team, .. } in batch {
                launch.add(&self.members[member].gpu().executor, &task.into(), first_team);
            }
            // SAFETY: the caller vouches for the buffers.
            unsafe { self.submit(launch, self.members[0].rank.ctas) }?;
        }
        Ok(())
    }

    /// Launches, and gives the launch's room back to the first member.
    unsafe fn submit(&mut self, mut launch: Launch, ctas: usize) -> Result<()> {
        let blocks = self.members.len() * ctas;
        let gpu = self.members[0].gpu();
        // SAFETY: `begin` has ordered the stream, and the estate keeps the executors until `end`'s event.
        unsafe { launch.submit(&gpu.executor, blocks, self.stream) }?;
        gpu.launch = launch;
        Ok(())
    }
}
