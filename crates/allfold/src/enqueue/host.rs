//! Runs the work of host ranks on the calling thread, every queue a stage at a time.

use allfold_exec::cpu::{Backoff, Run, normalise};
use smallvec::SmallVec;

use super::bind;
use super::host_accesses::run_accesses;
use super::member::Member;
use crate::comm::runner::{Engine, RunnerState};
use crate::error::Result;
use crate::op::work::Work;
use crate::state::abort::Running;
use crate::state::interrupt::Interrupts;

struct Queue<'a> {
    member: usize,
    run: Run<'a>,
    /// The first is that of the run.
    works: &'a [Work],
    _running: Running<'a>,
}

/// # Safety
/// The members must be host ranks with valid buffers.
pub(super) unsafe fn run(members: &mut [Member]) -> Result<()> {
    // SAFETY: the caller vouches for the buffers.
    if let Err(error) = members.iter_mut().try_for_each(|member| unsafe { run_accesses(member) }) {
        members.iter().for_each(|member| member.comm.monitor.abort().interrupt(&error));
        return Err(error);
    }
    let mut queues = SmallVec::<[_; 2]>::new();
    for (index, member) in members.iter().enumerate() {
        for works in member.queues() {
            queues.push(Queue {
                member: index,
                run: Run::new(bind::task(member.comm, &member.state.choices, &works[0])),
                _running: member.comm.monitor.abort().run(),
                works,
            });
        }
    }

    let (mut backoff, mut interrupts) = (Backoff::default(), Interrupts::default());
    while !queues.is_empty() {
        let failure = queues.iter().find_map(|queue| members[queue.member].comm.monitor.check().err());
        if let Some(error) = failure.or_else(|| interrupts.check().err()) {
            queues.iter().for_each(|queue| members[queue.member].comm.monitor.abort().interrupt(&error));
            return Err(error);
        }
        let mut advanced = false;
        for queue in &mut queues {
            let Member { comm, state, .. } = &mut members[queue.member];
            let RunnerState { engine: Engine::Host { executor, .. }, choices } = &mut **state else {
                unreachable!("only host ranks run here")
            };
            // SAFETY: the caller vouches for the buffers, and the rank bound the task to its own links.
            if unsafe { executor.advance(&mut queue.run) } {
                comm.runner.remote.wake();
                comm.monitor.health().beat();
                advanced = true;
            }
            queue.run.clash.inspect(|&clash| comm.monitor.abort().word.note_clash(clash));
            if queue.run.is_done()
                && let Some(done) = queue.works.split_off_first()
            {
                // SAFETY: the caller vouches for the buffers.
                done.norm.inspect(|norm| unsafe { normalise(norm, done.data_type, done.output, done.bytes) });
                advanced = true;
                if let Some(work) = queue.works.first() {
                    queue.run = Run::new(bind::task(comm, choices, work));
                }
            }
        }
        if advanced {
            queues.retain(|queue| !queue.works.is_empty());
            backoff = Backoff::default();
        } else {
            backoff.pause();
        }
    }
    Ok(())
}
