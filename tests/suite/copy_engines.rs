//! Collectives under the zero-CTA policy.

use allfold::{BufferPath, Collective, DataType};
use allfold_harness::{Case, Operation};
use anyhow::{Result, ensure};
use nccl::{Comm, code};

use crate::catalogue::{Catalogue, ONE_GPU};
use crate::faults::ends_soon;
use crate::ok;
use crate::scenario::{Variable, one_thread, processes};
use crate::staged::Staged;
use crate::windows::in_a_window;
use crate::world::{LIBRARY, Member, Team, World, capture, default_config, launch};

const ZERO: Variable = ("NCCL_CTA_POLICY", "ZERO");
const SERVED: [Collective; 5] = [
    Collective::AllGather,
    Collective::AllToAll,
    Collective::Gather(1),
    Collective::Scatter(1),
    Collective::Broadcast(1),
];

impl Catalogue {
    pub fn for_copy_engines(&mut self) {
        for start in [processes(2), processes(3)] {
            self.add("copy_engines", start, serve_calls_on_windows)
                .with(&[ZERO])
                .logs("path copy-engines, channels 0");
        }
        self.add("copy_engines", one_thread(3), serve_calls_on_windows).with(&[ZERO, ONE_GPU]);
        self.add("copy_engines_replay", processes(3), replay_under_a_config);
        self.add("fault_calls_differ_on_copy_engines", processes(2), a_mismatch_is_named).with(&[ZERO]);
        self.add("fault_abort_on_copy_engines", processes(2), an_abort_ends_the_wait).with(&[ZERO]);
    }
}

/// Each rank's buffers start so many bytes farther into its window than those of the rank before.
fn stage(team: &Team, case: Case, shift: usize) -> Result<Staged> {
    team.members.iter().for_each(|it| it.pool.iter().for_each(|pool| pool.start_at(shift * it.rank)));
    Staged::alike(team, case)
}

fn calls_without_copy(team: &Team) -> Result<u64> {
    Ok(team.members[0].counts()?[0])
}

fn serve_calls_on_windows(world: &mut World) -> Result<()> {
    let (plain, bytes) = (world.connect()?, world.scaled(1 << 20));
    let pooled = in_a_window(&plain, 16 * bytes)?.0;
    let pick = |(member, moved): (&Member, &Member)| if member.rank == 1 { moved } else { member }.clone();
    let mixed = Team { members: pooled.members.iter().zip(&plain.members).map(pick).collect(), ..plain };
    for collective in SERVED {
        let case =
            |count| Case { data_type: DataType::U8, ..plain.case(Operation::Collective(collective), count) };
        // Some seeds work in place, where an all-to-all makes copies.
        let before = calls_without_copy(&plain)?;
        for (seed, count) in (0..).zip([1, 333, 4096, 5000, bytes / 2 + 1, bytes]) {
            let staged = [stage(&pooled, Case { seed, ..case(count) }, 0)?];
            world.run(&staged, || staged[0].enqueue())?;
        }
        let served = calls_without_copy(&plain)? - before;
        ensure!(
            served == 6 || (served > 3 && collective == Collective::AllToAll),
            "{collective:?}: {served}"
        );
        ensure!(plain.choices(collective.name()).iter().any(|it| it.path == BufferPath::CopyEngines));

        for (team, shift) in [(&pooled, 4096), (&mixed, 0), (&plain, 0)] {
            for count in [100, bytes] {
                let staged = [stage(team, case(count), shift)?];
                world.run(&staged, || staged[0].enqueue())?;
            }
        }
        ensure!(calls_without_copy(&plain)? == before + served, "{collective:?} has trusted unequal buffers");
        world
            .check(&pooled, &[case(1000), case(1001), case(1002), plain.case(Operation::ALL_REDUCE, 100)])?;
    }
    world.check_op_counts(&plain)?;
    plain.destroy()
}

fn replay_under_a_config(world: &mut World) -> Result<()> {
    let (id, mut config, mut comm) = (world.new_id()?, default_config(), Comm(0));
    config[15] = 2;
    ok!(ncclCommInitRankConfig(
        &raw mut comm,
        world.ranks as i32,
        id,
        world.own.start as i32,
        config.as_mut_ptr().cast()
    ));
    let plain = world.team(&[comm])?;
    let (pooled, site) = (in_a_window(&plain, 1 << 20)?.0, &plain.members[0].site);
    pooled.members[0].pool.as_ref().expect("a window").start_at(0);
    let case = |it| Case { seed: 0, ..plain.case(Operation::Collective(it), 1001) };
    let staged = SERVED.into_iter().map(|it| Staged::alike(&pooled, case(it))).collect::<Result<Vec<_>>>()?;
    let graph = capture(site, || LIBRARY.group(|| staged.iter().try_for_each(Staged::enqueue)))?;
    for replays in 1..=3 {
        staged.iter().try_for_each(Staged::reset)?;
        world.run(&staged, || launch(&graph, site))?;
        ensure!(calls_without_copy(&plain)? == replays * SERVED.len() as u64);
    }
    plain.destroy()
}

/// No copy starts.
fn a_mismatch_is_named(world: &mut World) -> Result<()> {
    let team = in_a_window(&world.connect()?, 1 << 20)?.0;
    let (count, site) = (256 << team.rank(), &team.members[0].site);
    let staged =
        stage(&team, Case { seed: 0, ..team.case(Operation::Collective(Collective::AllGather), count) }, 0)?;
    let graph = capture(site, || staged.enqueue())?;
    world.worker.barrier().and(launch(&graph, site))?;
    team.await_error(code::USAGE, "calls AllGather of 2048 bytes")?;
    ensure!(!ends_soon(site)?, "the stream has gone on");
    world.worker.barrier().and(team.release())?;
    staged.verify_guards().and(team.destroy())
}

/// Rank 1 never calls.
fn an_abort_ends_the_wait(world: &mut World) -> Result<()> {
    let team = in_a_window(&world.connect()?, 1 << 20)?.0;
    let (member, staged) =
        (&team.members[0], stage(&team, team.case(Operation::Collective(Collective::Broadcast(1)), 999), 0)?);
    if member.rank == 0 {
        staged.enqueue()?;
        ensure!(!ends_soon(&member.site)?, "the call has not waited");
        ok!(ncclCommAbort(member.comm));
        return staged.verify_guards().and(world.worker.barrier());
    }
    world.worker.barrier()?;
    ensure!(staged.is_untouched()?, "the peer has written here");
    ok!(ncclCommAbort(member.comm));
    Ok(())
}
