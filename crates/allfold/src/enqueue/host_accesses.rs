//! Runs a host rank's puts and gets, and its signals to other hosts. None of them needs a call of its target.

use allfold_exec::cpu::{Backoff, Run};

use super::member::Member;
use super::remote_accesses::{self, Exchange};
use crate::comm::Comm;
use crate::comm::runner::Engine;
use crate::error::Result;
use crate::op::work::Work;
use crate::state::interrupt::Interrupts;

/// # Safety
/// The member must be a host rank with valid buffers.
#[inline]
pub(super) unsafe fn run_accesses(member: &mut Member) -> Result<()> {
    // SAFETY: the caller vouches for the buffers.
    unsafe {
        member.local_accesses().try_for_each(|work| access(member.comm, work))?;
        if member.has_remote_accesses() {
            remote_accesses::rounds(member).iter().try_for_each(|round| exchange(member, round))?;
        }
    }
    Ok(())
}

/// # Safety
/// The work must be a put or a get with a valid buffer.
unsafe fn access(comm: &Comm, work: &Work) -> Result<()> {
    // SAFETY: the caller vouches for one end, and the other lies in a window, to which no reference points.
    let copy = || unsafe { (work.input as *const u8).copy_to(work.output as *mut u8, work.bytes) };
    match work.written_peer(comm.identity.rank) {
        None => copy(),
        Some(peer) if comm.registry.windows.guards().write(peer, copy) => {}
        Some(peer) => {
            // The watchdog makes a fault of it for all ranks.
            comm.monitor.abort().word.note_closed_window(peer);
            let mut backoff = Backoff::default();
            loop {
                comm.monitor.check()?;
                backoff.pause();
            }
        }
    }
    Ok(())
}

/// # Safety
/// As for [`run_accesses`].
#[inline(never)]
unsafe fn exchange(member: &mut Member, round: &[Exchange]) -> Result<()> {
    let (comm, Engine::Host { executor, .. }) = (member.comm, &mut member.state.engine) else {
        unreachable!("only host ranks run here")
    };
    let of_peers = round.chunk_by(|a, b| a.peer == b.peer);
    let queues = of_peers
        .flat_map(|all| [0, 1].map(|end| all.iter().map(move |it| Run::new(it.tasks[end])).peekable()));
    let (mut queues, _running) = (Vec::from_iter(queues), comm.monitor.abort().run());
    let (mut backoff, mut interrupts) = (Backoff::default(), Interrupts::default());
    while !queues.is_empty() {
        comm.monitor.check().and_then(|()| interrupts.check())?;
        let mut advanced = false;
        queues.retain_mut(|runs| {
            // SAFETY: the caller vouches for the buffers, and the rank bound the task to its own links.
            advanced |= runs.peek_mut().is_some_and(|run| unsafe { executor.advance(run) });
            runs.next_if(Run::is_done);
            runs.peek().is_some()
        });
        if advanced {
            comm.runner.remote.wake();
            comm.monitor.health().beat();
            backoff = Backoff::default();
        } else {
            backoff.pause();
        }
    }
    Ok(())
}
