//! Processes that are killed.

use std::ffi::c_int;
use std::fs::File;
use std::ptr::{null, null_mut};
use std::time::{Duration, Instant};

use allfold::{Builder, ErrorKind, Location, UniqueId};
use allfold_control::health::{Kind, Record};
use allfold_harness::Operation;
use anyhow::{Context, Result, ensure};
use nccl::{Comm, code};
use rustix::process::Signal;

use super::{PROMISE, eventually, messages, names, signal};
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
    let staged = team.stage(Operation::ALL_REDUCE, world.scaled(1 << 20))?;
    let child = world.worker.meeting.all_gather((rank == 0).then(fork))?[0].context("a child")?;
    let (start, words) = (Instant::now(), format!("{} has died", names[0]));
    let failed = match rank {
        0 => return signal(std::process::id(), Signal::KILL),
        _ if rank == world.ranks - 1 => team.expect_failure(code::REMOTE, &words),
        _ => team.fail_in(&staged, code::REMOTE, &words),
    }?;
    ensure!(failed - start < PROMISE, "the error took {:?}", failed - start);

    let (mut smaller, mut count, dead) = (Comm(0), 0, [0 as c_int]);
    ensure!(
        staged.enqueue().is_err_and(|error| error.to_string().contains(&words)),
        "the error is not sticky"
    );
    assert_fails(raw!(ncclCommSplit(comm, 0, 0, &raw mut smaller, null())), code::REMOTE, &words);
    assert_fails(raw!(ncclCommFinalize(comm)), code::REMOTE, &words);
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
    team.destroy()?;
    let smaller = world.team(&[smaller])?;
    assert_eq!((smaller.rank(), smaller.ranks), (rank - 1, world.ranks - 1));
    smaller.sum(5000)?;
    (rank == 1).then(|| signal(child, Signal::KILL)).transpose()?;
    smaller.destroy()
}

pub fn is_listed_by_the_rust_api(world: &mut World) -> Result<()> {
    let (id, rank) = (UniqueId::from_bytes(world.new_id()?.0), world.own.start);
    let communicator = Builder::new(id, rank, 3, Location::current()?)?.join()?;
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

/// Rank 0 has made the id. Rank 2 has come, but has no neighbour yet, and rank 1 comes too late.
pub fn of_the_door_ends_init(world: &mut World) -> Result<()> {
    let (id, rank, mut comm) = (world.new_id()?, world.own.start, Comm(0));
    std::thread::sleep(Duration::from_millis([500, 1500, 0][rank]));
    if rank == 0 {
        return signal(std::process::id(), Signal::KILL);
    }
    let result = raw!(ncclCommInitRank(&raw mut comm, 3, id, rank as c_int));
    let text = LIBRARY.last_error();
    ensure!(result != code::SUCCESS && text.contains("the process at which the ranks meet"), "{text}");
    Ok(())
}
