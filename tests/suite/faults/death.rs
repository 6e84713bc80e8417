//! Processes that are killed.

use std::ffi::c_int;
use std::fs::File;
use std::ptr::{null, null_mut};
use std::time::{Duration, Instant};

use allfold::{Collective, ErrorKind};
use allfold_control::health::{Kind, Record};
use allfold_harness::Operation;
use anyhow::{Context, Result, ensure};
use nccl::{Comm, code};
use rustix::process::Signal;

use super::{PROMISE, eventually, join, launches_block, messages, names, signal};
use crate::world::{LIBRARY, World, assert_fails};
use crate::{ok, raw};

/// A child that only sleeps, as a data loader's does.
fn fork() -> u32 {
    // SAFETY: the child only makes system calls.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::sleep(20);
            libc::_exit(0);
        }
        child as u32
    }
}

/// Rank 0 dies, and leaves a child behind. The last rank is in no call meanwhile.
pub fn is_named_and_survived(world: &mut World) -> Result<()> {
    let team = world.connect()?;
    let (rank, comm, (_, names)) = (team.rank(), team.members[0].comm, names(world)?);
    team.sum(5000)?;
    // A sum may leave a host's traffic to one of its ranks.
    let exchange = team.stage(Operation::Collective(Collective::AllToAll), 100)?;
    exchange.enqueue().and_then(|()| exchange.verify())?;
    let staged = team.stage(Operation::ALL_REDUCE, world.scaled(1 << 20))?;
    let child = world.worker.bootstrap.all_gather((rank == 0).then(fork))?[0].context("a child")?;
    let (start, words) = (Instant::now(), format!("{} has died", names[0]));
    let failed = match rank {
        0 => return signal(std::process::id(), Signal::KILL),
        _ if rank == world.ranks - 1 => team.await_error(code::REMOTE, &words),
        _ => team.hold_in(&staged, code::REMOTE, &words),
    }?;
    ensure!(failed - start < PROMISE, "the error took {:?}", failed - start);

    let (mut smaller, mut count, dead) = (Comm(0), 0, [0 as c_int]);
    ensure!(
        staged.enqueue().is_err_and(|error| error.to_string().contains(&words)),
        "the error is not sticky"
    );
    // A launch that blocks has ended by a revoke.
    if !launches_block() {
        assert_fails(raw!(ncclCommSplit(comm, 0, 0, &raw mut smaller, null())), code::REMOTE, &words);
    }
    ok!(ncclCommCount(comm, &raw mut count));
    ok!(ncclCommDeregister(comm, null_mut()));
    let own = format!(":{} allfold ", std::process::id());
    let text = messages()?;
    let lines: Vec<_> = text.lines().filter(|line| line.contains(&own) && line.contains(&words)).collect();
    ensure!(lines.len() == 1, "{lines:#?}");

    let path = lines[0].split_once("(flight record: ").context("a record")?.1.trim_end_matches(')');
    let record = Record::read(File::open(path)?)?;
    ensure!(record.fault.is_some_and(|fault| (fault.kind, fault.ranks) == (Kind::Dead, vec![0])));
    ensure!(record.calls[0].call == "AllReduce of 5000 float32 by Sum", "{:?}", record.calls);
    ensure!(record.traffic.is_empty() == std::env::var_os("NCCL_HOSTID").is_none(), "{:?}", record.traffic);

    if world.ranks > 3 {
        // The dead rank is not left out, so it is named, and the ranks can try again.
        let other = [(rank % (world.ranks - 1) + 1) as c_int];
        let result = raw!(ncclCommShrink(comm, other.as_ptr(), 1, &raw mut smaller, null(), 0));
        ensure!(result != code::SUCCESS && smaller == Comm(0));
        assert_fails(result, code::REMOTE, &format!("{} of the parent communicator is lost", names[0]));
    }
    ok!(ncclCommShrink(comm, dead.as_ptr(), 1, &raw mut smaller, null(), (rank % 2) as c_int));
    staged.verify_guards()?;
    if !launches_block() && rank.is_multiple_of(2) {
        assert_fails(raw!(ncclCommFinalize(comm)), code::REMOTE, &words);
    }
    team.destroy()?;
    let smaller = world.team(&[smaller])?;
    assert_eq!((smaller.rank(), smaller.ranks), (rank - 1, world.ranks - 1));
    smaller.sum(5000)?;
    (rank == 1).then(|| signal(child, Signal::KILL)).transpose()?;
    smaller.destroy()
}

pub fn is_listed_by_the_rust_api(world: &mut World) -> Result<()> {
    let (communicator, rank) = (join(world)?, world.own.start);
    assert!(communicator.lost_ranks().is_empty());
    world.worker.barrier()?;
    if rank == 1 {
        return signal(std::process::id(), Signal::KILL);
    }
    let error = eventually("a failure", || Ok(communicator.check().err()))?;
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::Peer, &[1][..]));
    assert_eq!(communicator.lost_ranks(), [1]);
    let smaller = communicator.shrink(&communicator.lost_ranks())?.join()?;
    assert_eq!((smaller.rank(), smaller.ranks()), (rank / 2, 2));
    Ok(smaller.close()?)
}

/// Rank 1 dies a little after rank 0.
pub fn all_that_are_blamed_are_lost(world: &mut World) -> Result<()> {
    let (communicator, rank) = (join(world)?, world.own.start);
    world.worker.barrier()?;
    if rank < 2 {
        std::thread::sleep(Duration::from_millis(200) * rank as u32);
        return signal(std::process::id(), Signal::KILL);
    }
    let error = eventually("a failure", || Ok(communicator.check().err()))?;
    let lost = communicator.lost_ranks();
    assert_eq!((error.ranks(), &lost[..]), (&[0, 1][..], &[0, 1][..]));
    Ok(communicator.shrink(&lost)?.join()?.close()?)
}

/// Rank 1, at which the survivors would meet, dies once they have heard of rank 0.
pub fn fails_a_shrink_by_name(world: &mut World) -> Result<()> {
    let (communicator, rank, (processes, names)) = (join(world)?, world.own.start, names(world)?);
    (rank == 0).then(|| signal(std::process::id(), Signal::KILL)).transpose()?;
    eventually("a failure", || Ok(communicator.check().err()))?;
    (rank == 1).then(|| signal(std::process::id(), Signal::KILL)).transpose()?;
    let has_sockets =
        || std::fs::read_dir(format!("/proc/{}/fd", processes[1])).is_ok_and(|mut it| it.next().is_some());
    eventually("a death", || Ok((!has_sockets()).then_some(())))?;
    let error = communicator.shrink(&[0])?.join().err().context("a failure")?;
    ensure!(error.ranks() == [1] && error.to_string().contains(&names[1]), "{error}");
    Ok(communicator.shrink(&communicator.lost_ranks())?.join()?.close()?)
}

/// Rank 0 has made the id. Rank 2 has come, but has no neighbour yet, and rank 1 comes too late.
pub fn of_the_root_ends_init(world: &mut World) -> Result<()> {
    let (id, rank, mut comm) = (world.new_id()?, world.own.start, Comm(0));
    std::thread::sleep(Duration::from_millis([500, 1500, 0][rank]));
    if rank == 0 {
        return signal(std::process::id(), Signal::KILL);
    }
    let result = raw!(ncclCommInitRank(&raw mut comm, 3, id, rank as c_int));
    let text = LIBRARY.last_error();
    ensure!(result != code::SUCCESS && text.contains("the bootstrap root"), "{text}");
    Ok(())
}
