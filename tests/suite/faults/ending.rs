//! Ranks that abort, destroy or exit while others go on.

use std::time::{Duration, Instant};

use allfold::Collective;
use allfold_harness::Operation;
use anyhow::{Result, ensure};
use nccl::{Comm, code};

use super::{GRACE_AND_MORE, eventually, names};
use crate::raw;
use crate::world::{World, capture, launch, state};

fn abort_promptly(comm: Comm) -> Result<()> {
    let (start, result) = (Instant::now(), raw!(ncclCommAbort(comm)));
    ensure!(
        result == code::SUCCESS && start.elapsed() < Duration::from_secs(1),
        "abort took {:?}",
        start.elapsed()
    );
    Ok(())
}

/// Rank 2 never makes the call. Rank 0 gives up, from another thread.
pub fn an_abort_in_a_call_is_named(world: &mut World) -> Result<()> {
    let team = world.connect()?;
    let (staged, comm, (_, names)) =
        (team.stage(Operation::ALL_REDUCE, 7)?, team.members[0].comm, names(world)?);
    let words = format!("{} has stopped in the middle of a call: the communicator was aborted", names[0]);
    match team.rank() {
        0 => {
            let aborter = std::thread::spawn(move || {
                std::thread::sleep(Duration::from_millis(300));
                abort_promptly(comm)
            });
            _ = staged.enqueue();
            staged.verify_guards()?;
            return aborter.join().expect("no panic");
        }
        1 => team.fail_in(&staged, code::REMOTE, &words),
        _ => team.expect_failure(code::REMOTE, &words),
    }?;
    abort_promptly(comm)
}

/// Ranks 0 and 1 are done long before rank 2 starts. One exits with no destroy, and the other aborts.
pub fn an_exit_fails_only_what_needs_it(world: &mut World) -> Result<()> {
    let team = world.connect()?;
    let (staged, (processes, _)) =
        (team.stage(Operation::Collective(Collective::Gather(2)), 100)?, names(world)?);
    if team.rank() == 2 {
        let is_gone = |process| !std::fs::exists(format!("/proc/{process}")).unwrap_or(true);
        eventually("two exits", || Ok(processes[..2].iter().all(is_gone).then_some(())))?;
        std::thread::sleep(GRACE_AND_MORE);
    }
    staged.enqueue().and_then(|()| staged.verify())?;
    match team.rank() {
        0 => Ok(()),
        1 => abort_promptly(team.members[0].comm),
        _ => {
            assert_eq!(state(team.members[0].comm)?, code::SUCCESS);
            team.fail_in(
                &team.stage(Operation::ALL_REDUCE, 7)?,
                code::REMOTE,
                ") has left before collective call 2",
            )?;
            team.destroy()
        }
    }
}

/// Rank 1 has destroyed its communicator, so rank 0 has nowhere to send.
pub fn a_rank_that_has_left_is_named(world: &mut World) -> Result<()> {
    for was_connected in [false, true] {
        let (team, (_, names)) = (world.connect()?, names(world)?);
        let shift = team.stage(Operation::Shift(1), 100_000)?;
        was_connected.then(|| shift.enqueue()).transpose()?;
        (team.rank() == 1).then(|| team.clone().destroy()).transpose()?;
        world.worker.barrier()?;
        if team.rank() == 0 {
            let words =
                format!("{} has left before message {} from rank ", names[1], 1 + u8::from(was_connected));
            team.fail_in(&shift, code::REMOTE, &words)?;
            team.destroy()?;
        }
    }
    world.worker.barrier()
}

/// The emulator, and a memory checker, would notice freed memory.
pub fn a_graph_outlives_an_abort(world: &mut World) -> Result<()> {
    let team = world.connect()?;
    let (staged, site) = (team.stage(Operation::ALL_REDUCE, 5000)?, &team.members[0].site);
    let graph = capture(site, || staged.enqueue())?;
    launch(&graph, site).and_then(|()| staged.verify())?;
    world.worker.barrier()?;
    abort_promptly(team.members[0].comm)?;
    for turn in 0..2 {
        world.worker.barrier()?;
        (team.rank() == turn)
            .then(|| launch(&graph, site).and_then(|()| staged.verify_guards()))
            .transpose()?;
    }
    drop(graph);
    let team = world.connect()?;
    team.sum(5000)?;
    team.destroy()
}

/// Rank 1 has sent a signal, and has then destroyed its communicator.
pub fn only_a_wait_needs_a_rank_that_has_left(world: &mut World) -> Result<()> {
    let team = world.connect()?;
    let (member, (_, names)) = (&team.members[0], names(world)?);
    if member.rank == 1 {
        member.signal(0).and_then(|()| member.site.synchronize()).and_then(|()| team.destroy())?;
        return world.worker.barrier();
    }
    world.worker.barrier()?;
    member.signal(1).and_then(|()| member.await_signals([1], 1))?;
    std::thread::sleep(GRACE_AND_MORE);
    assert_eq!(state(member.comm)?, code::SUCCESS);
    _ = member.await_signals([1], 1);
    team.expect_failure(
        code::REMOTE,
        &format!("{} has left before signal 2 from rank 1 to rank 0", names[1]),
    )?;
    team.destroy()
}
