//! Runs the work of host ranks on the calling thread, every queue a stage at a time.

use allfold_exec::cpu::{Backoff, Run, normalise};

use super::bind;
use super::host_accesses::run_accesses;
use super::member::Member;
use crate::comm::runner::{Engine, RunnerState};
use crate::error::Result;
use crate::op::work::{self, Work};
use crate::state::abort::Running;
use crate::state::interrupt::Interrupts;

struct Queue<'a> {
    member: usize,
    run: Run<'a>,
    /// The first is that of the run.
    works: &'a [Work],
    running: Option<Running<'a>>,
}

impl<'a> Queue<'a> {
    #[inline(always)]
    fn new(index: usize, member: &Member<'a>, works: &'a [Work]) -> Self {
        let run = Run::new(bind::task(member.comm, &member.state.choices, &works[0]));
        Self { member: index, run, works, running: Some(member.comm.monitor.abort().run()) }
    }

    fn is_running(&self) -> bool {
        self.running.is_some()
    }
}

/// # Safety
/// The members must be host ranks with valid buffers.
pub(super) unsafe fn run(members: &mut [Member]) -> Result<()> {
    // SAFETY: the caller vouches for the buffers.
    if let Err(error) = members.iter_mut().try_for_each(|member| unsafe { run_accesses(member) }) {
        members.iter().for_each(|member| member.comm.monitor.abort().interrupt(&error));
        return Err(error);
    }
    // SAFETY: as above.
    unsafe {
        // A lone call must not allocate.
        if let [member @ Member { works: works @ [work], .. }] = &*members
            && work.queue() != work::Queue::Accesses
        {
            return advance(&mut [Queue::new(0, member, works)], members);
        }
        let queues = members
            .iter()
            .enumerate()
            .flat_map(|(at, it)| it.queues().map(move |works| Queue::new(at, it, works)));
        advance(&mut Vec::from_iter(queues), members)
    }
}

/// Until all have ended.
///
/// # Safety
/// As for [`run`].
unsafe fn advance<'a>(queues: &mut [Queue<'a>], members: &mut [Member<'a>]) -> Result<()> {
    let (mut backoff, mut interrupts) = (Backoff::default(), Interrupts::default());
    while queues.iter().any(Queue::is_running) {
        let running = || queues.iter().filter(|it| it.is_running());
        let failure = running().find_map(|queue| members[queue.member].comm.monitor.check().err());
        if let Some(error) = failure.or_else(|| interrupts.check().err()) {
            running().for_each(|queue| members[queue.member].comm.monitor.abort().interrupt(&error));
            return Err(error);
        }
        let mut advanced = false;
        for queue in queues.iter_mut().filter(|it| it.is_running()) {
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
                match queue.works.first() {
                    Some(work) => queue.run = Run::new(bind::task(comm, choices, work)),
                    None => queue.running = None,
                }
            }
        }
        if advanced {
            backoff = Backoff::default();
        } else {
            backoff.pause();
        }
    }
    Ok(())
}
