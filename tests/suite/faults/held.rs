//! A fault holds a GPU rank's stream until the program does something about it, so that nothing reads unfinished output.

use std::ffi::c_int;
use std::ptr::null;
use std::time::{Duration, Instant};

use allfold::{Call, Collective, Communicator, DataType, ErrorKind};
use allfold_harness::{Case, Operation, Operator};
use anyhow::{Context, Result, ensure};
use nccl::{Comm, code};
use rustix::process::Signal;

use super::{GRACE_AND_MORE, PROMISE, ends_soon, eventually, join, messages, signal};
use crate::staged::Staged;
use crate::world::{Member, World, capture, launch, seed, set};
use crate::{ok, raw};

const OVERDUE: &str = "the program has not aborted, revoked, shrunk or destroyed the communicator";

/// The program checks every sum, and never asks for the error. Its only way to hear of one is an error of CUDA's.
fn expect_a_trap(outcome: Result<()>) -> Result<()> {
    let error = outcome.err().context("a failure")?;
    let is_trap = matches!(error.downcast_ref(), Some(allfold_cuda::Error::Call { code: 719, .. }));
    ensure!(is_trap && messages()?.contains(OVERDUE), "{error:#}");
    Ok(())
}

/// Rank 1 is killed at a seeded moment. Each call starts with its output overwritten.
fn sum_until_a_kill(world: &mut World, replays: bool) -> Result<()> {
    let team = world.connect()?;
    let (site, long) = (&team.members[0].site, world.scaled(1 << 20));
    let count = [256, long][seed() as usize % 2];
    let staged = team.stage(Operation::ALL_REDUCE, count)?;
    let graph = replays.then(|| capture(site, || staged.enqueue())).transpose()?;
    let sum = || {
        staged.reset()?;
        graph.as_ref().map_or_else(|| staged.enqueue(), |graph| launch(graph, site))?;
        staged.verify()
    };
    sum().and(world.worker.barrier())?;
    let moment = Duration::from_micros(world.random.u64(..50_000));
    if team.rank() == 1 {
        std::thread::spawn(move || {
            std::thread::sleep(moment);
            signal(std::process::id(), Signal::KILL)
        });
    }
    match std::iter::repeat_with(sum).collect::<Result<()>>() {
        // Rank 1 has given all its data for one call, whose sum is right. The next is refused.
        Err(error) if !replays && error.to_string().contains("has died") => Ok(()),
        outcome => expect_a_trap(outcome),
    }
}

pub fn replays_end_in_a_trap(world: &mut World) -> Result<()> {
    sum_until_a_kill(world, true)
}

pub fn calls_end_in_a_trap_or_are_refused(world: &mut World) -> Result<()> {
    sum_until_a_kill(world, false)
}

/// Rank 1 is killed when the others have made their call, and before it has made its own.
pub fn a_call_that_lacks_data_ends_in_a_trap(world: &mut World) -> Result<()> {
    let team = world.connect()?;
    let staged = team.stage(Operation::ALL_REDUCE, 256)?;
    (team.rank() != 1).then(|| staged.enqueue()).transpose()?;
    world.worker.barrier()?;
    (team.rank() == 1).then(|| signal(std::process::id(), Signal::KILL)).transpose()?;
    expect_a_trap(staged.verify())
}

pub fn a_mismatch_ends_in_a_trap(world: &mut World) -> Result<()> {
    let team = world.connect()?;
    let (site, case) = (&team.members[0].site, team.case(Operation::ALL_REDUCE, 256));
    let staged =
        Staged::new(&team, Case { operator: [Operator::Sum, Operator::Min][team.rank() % 2], ..case })?;
    let graph = capture(site, || staged.enqueue())?;
    world.worker.barrier()?;
    expect_a_trap(launch(&graph, site).and_then(|()| staged.verify()))
}

/// Rank 1 has left, so rank 0's call and the replays behind it cannot end. Each remedy ends them, and leaves the context usable
/// for good. Under MPS that is so even long after the fault.
pub fn until_the_program_acts(world: &mut World) -> Result<()> {
    let remedies: [fn(Comm) -> Result<()>; 4] = [
        |comm| Ok(ok!(ncclCommAbort(comm))),
        |comm| Ok(ok!(ncclCommDestroy(comm))),
        |comm| Ok(ok!(ncclCommRevoke(comm, 0))),
        |comm| {
            let (mut smaller, excluded) = (Comm(0), [1 as c_int]);
            ok!(ncclCommShrink(comm, excluded.as_ptr(), 1, &raw mut smaller, null(), 0));
            Ok(ok!(ncclCommDestroy(smaller)))
        },
    ];
    for (round, remedy) in remedies.into_iter().enumerate() {
        let team = world.connect()?;
        let (Member { comm, rank, site, .. }, staged) =
            (&team.members[0], team.stage(Operation::ALL_REDUCE, 7)?);
        if *rank == 1 {
            team.destroy()?;
            continue;
        }
        staged.enqueue()?;
        let graph = capture(site, || staged.enqueue())?;
        team.await_error(code::REMOTE, "has left")?;
        launch(&graph, site)?;
        if round == 0 && !site.context().context("a GPU")?.device().is_time_sliced() {
            eventually(OVERDUE, || Ok(messages()?.contains(OVERDUE).then_some(())))?;
        }
        ensure!(!ends_soon(site)?, "the fault has released the stream");
        remedy(*comm)?;
        (round == 3).then(|| std::thread::sleep(GRACE_AND_MORE));
        launch(&graph, site).and_then(|()| staged.verify_guards())?;
        _ = raw!(ncclCommDestroy(*comm));
    }
    world.connect_and_check()
}

/// Rank 1 dies. Rank 0 has a call on each of three communicators, on one stream, and waits for the last first.
pub fn until_a_wait_in_rust_gives_the_error(world: &mut World) -> Result<()> {
    set("ALLFOLD_ABORT_TIMEOUT", "3");
    let communicators = [join(world)?, join(world)?, join(world)?];
    world.worker.barrier()?;
    (world.own.start == 1).then(|| signal(std::process::id(), Signal::KILL)).transpose()?;
    let (site, start) = (&world.sites[0], Instant::now());
    let buffer = site.allocate(64)?;
    let call = Call::collective(Collective::AllReduce, buffer.at(0), buffer.at(0), 16, DataType::F32);
    // SAFETY: the buffer and the stream outlive the calls.
    communicators.iter().try_for_each(|it| unsafe { it.run_raw(&call.stream(site.stream())) })?;
    let waits: [fn(&Communicator) -> allfold::Result<()>; 3] = [
        |it| futures_executor::block_on(it.finished()),
        |it| it.synchronize_within(Duration::from_secs(60)).map(drop),
        Communicator::synchronize,
    ];
    for (index, (communicator, wait)) in communicators.iter().zip(waits).enumerate().rev() {
        assert_eq!(wait(communicator).map_err(|error| error.kind()), Err(ErrorKind::Peer));
        ensure!(index < 2 || start.elapsed() < PROMISE, "the error took {:?}", start.elapsed());
    }
    std::thread::sleep(Duration::from_secs(5).saturating_sub(start.elapsed()));
    site.write(&buffer, 0, &[7; 64])?;
    ensure!(site.read(&buffer, 0, 64)? == [7; 64] && !messages()?.contains(OVERDUE));
    Ok(())
}

/// Rank 0 gives up a receive, and the sum behind it would add what it has not received.
pub fn nothing_is_sent_after_a_call_that_was_given_up(world: &mut World) -> Result<()> {
    for count in [7, world.scaled(1 << 20)] {
        let team = world.connect()?;
        let (&Member { comm, rank, ref site, .. }, sum) =
            (&team.members[0], team.stage(Operation::ALL_REDUCE, count)?);
        let (buffer, graph) = (site.allocate(8)?, capture(site, || sum.enqueue())?);
        if rank == 0 {
            ok!(ncclRecv(buffer.at(0).cast(), 8, 0, 1, comm, site.stream()));
        }
        world.worker.barrier()?;
        launch(&graph, site)?;
        if rank == 0 {
            ok!(ncclCommAbort(comm));
            site.synchronize()?;
        } else {
            team.await_error(code::REMOTE, "has stopped in the middle of a call")?;
            ensure!(!ends_soon(site)?, "the sum has ended");
            team.destroy()?;
        }
    }
    Ok(())
}
