//! Groups, and sends and receives.

use std::ffi::c_int;

use allfold::Collective;
use allfold_harness::{Case, Operation};
use anyhow::Result;

use crate::ok;
use crate::staged::Staged;
use crate::world::{LIBRARY, World};

/// Two communicators on each device, each used on two streams, in one nested group.
pub fn span_communicators_and_streams(world: &mut World) -> Result<()> {
    let teams = [world.connect()?, world.connect()?];
    let operations =
        Collective::all(1).map(Operation::Collective).into_iter().chain([0, 1, 2].map(Operation::Shift));
    let mut staged = Vec::new();
    for (number, operation) in operations.enumerate() {
        for team in [&teams[number % 2], &teams[number % 2].on_new_streams()?] {
            staged
                .push(Staged::new(team, team.case(operation, world.random.usize(..world.scaled(100_000))))?);
        }
    }
    let (early, late) = staged.split_at(7);
    world.run(&staged, || {
        LIBRARY.group(|| {
            LIBRARY.group(|| early.iter().try_for_each(Staged::enqueue))?;
            assert!(early[0].verify().is_err(), "only the outermost end may launch");
            late.iter().try_for_each(Staged::enqueue)
        })
    })?;
    teams.into_iter().try_for_each(|team| team.destroy())
}

/// More transfers than one launch holds, to every rank, of every size from nothing to many slots.
pub fn transfers_match_in_order(world: &mut World) -> Result<()> {
    let team = world.connect()?;
    let mut staged = Vec::new();
    for seed in 0..300 {
        let count =
            if seed % 50 == 0 { 3_000_000 } else { world.random.usize(..1 << 16) >> world.random.u8(..18) };
        let case = team.case(Operation::Shift(world.random.usize(..team.ranks)), world.scaled(count));
        staged.push(Staged::new(&team, Case { seed, ..case })?);
    }
    world.run(&staged, || LIBRARY.group(|| staged.iter().try_for_each(Staged::enqueue)))?;
    team.destroy()
}

/// Their contents are unspecified, but nccl-tests makes such calls.
pub fn overlapping_transfers_complete(world: &mut World) -> Result<()> {
    const COUNT: usize = 3_000_000;
    let team = world.connect()?;
    let at = team.members[0].endpoint();
    let buffer = team.members[0].site.allocate(team.ranks * COUNT)?;
    ok!(ncclAlltoAll(buffer.at(0).cast(), buffer.at(0).cast(), COUNT, 0, at.comm, at.stream));
    LIBRARY.group(|| {
        for peer in 0..team.ranks {
            ok!(ncclSend(buffer.at(0).cast(), COUNT, 0, peer as c_int, at.comm, at.stream));
            ok!(ncclRecv(buffer.at(peer * 100).cast(), COUNT, 0, peer as c_int, at.comm, at.stream));
        }
        Ok(())
    })?;
    world.check_all_reduce(&team)?;
    team.destroy()
}
