//! Once a rank's abort has returned, its windows are its own again.

use std::time::{Duration, Instant};

use allfold::Collective;
use allfold_harness::Operation;
use anyhow::{Result, ensure};
use nccl::code;
use rustix::process::Signal;

use super::{ends_soon, names, signal};
use crate::staged::Staged;
use crate::windows::in_a_window;
use crate::world::{LIBRARY, Team, World, state};
use crate::{ok, raw};

/// Aborts, and uses the window for something else. `meanwhile` gives the peer every chance to spoil that.
fn abort_and_reuse(team: &Team, meanwhile: impl FnOnce() -> Result<()>) -> Result<()> {
    let (member, window) = (&team.members[0], &team.members[0].pool.as_ref().expect("a window").memory);
    let own = vec![0x5a; window.bytes()];
    ok!(ncclCommAbort(member.comm));
    member.site.write(window, 0, &own)?;
    meanwhile()?;
    ensure!(member.site.read(window, 0, own.len())? == own, "a peer has written after the abort");
    Ok(())
}

/// Rank 1 puts without a pause, so that some puts are under way at the abort and others are still to come.
pub fn no_put_arrives_after_an_abort(world: &mut World) -> Result<()> {
    let (bytes, (_, names)) = (world.scaled(8 << 20), names(world)?);
    let (team, windows) = in_a_window(&world.connect()?, bytes)?;
    let (member, site) = (&team.members[0], &team.members[0].site);
    let data = site.allocate(bytes)?;
    site.write(&data, 0, &vec![1; bytes])?;
    let put = || raw!(allfoldPut(data.at(0).cast(), bytes, 1, 0, windows[0], 0, member.comm, site.stream()));
    (member.rank == 1).then(put);
    site.synchronize().and(world.worker.barrier())?;
    if member.rank == 0 {
        std::thread::sleep(Duration::from_millis(50));
        return abort_and_reuse(&team, || world.worker.barrier());
    }
    let start = Instant::now();
    while state(member.comm)? == code::SUCCESS && start.elapsed() < Duration::from_secs(5) {
        (0..4).for_each(|_| _ = put());
        ends_soon(site)?;
    }
    world.worker.barrier()?;
    team.expect_failure(code::REMOTE, &names[0])?;
    let (error, is_remote) = (LIBRARY.last_error(), std::env::var_os("NCCL_HOSTID").is_some());
    let says = |words| error.contains(&format!("{} {words}", names[0]));
    // Between hosts the target's proxy may be the first to tell.
    ensure!(
        says("has aborted or left, so rank 1 cannot reach its windows")
            || is_remote
                && says(
                    "cannot use the network: cannot serve a one-sided call of rank 1: this rank has aborted"
                ),
        "{error}"
    );
    team.destroy()
}

/// Rank 1 has named its buffers, and freezes before it hears of rank 0's. It wakes after rank 0 has given up on it, and
/// must then neither write into rank 0's window nor end with what it has read there.
pub fn no_sum_arrives_after_an_abort(world: &mut World) -> Result<()> {
    [Collective::AllReduce, Collective::AllGather].into_iter().try_for_each(|it| freeze_in(world, it))
}

fn freeze_in(world: &mut World, collective: Collective) -> Result<()> {
    let (bytes, (processes, names)) = (world.scaled(1 << 20), names(world)?);
    let team = in_a_window(&world.connect()?, 4 * bytes)?.0;
    let (staged, site) = (
        Staged::aligned(&team, team.case(Operation::Collective(collective), bytes / 4))?,
        &team.members[0].site,
    );
    staged.enqueue().and_then(|()| staged.verify())?;
    ensure!(team.members[0].counts()?[0] == 1, "the call has made copies");
    if team.rank() == 1 {
        staged.enqueue()?;
        ensure!(!ends_soon(site)?);
    }
    world.worker.barrier()?;
    if team.rank() == 1 {
        team.await_error(code::REMOTE, &names[0])?;
        ensure!(!ends_soon(site)?, "the call has succeeded");
        return team.release().and(world.worker.barrier()).and(team.destroy());
    }
    signal(processes[1], Signal::STOP)?;
    staged.enqueue()?;
    ensure!(!ends_soon(site)?);
    abort_and_reuse(&team, || signal(processes[1], Signal::CONT).and(world.worker.barrier()))
}
