//! Groups, and sends and receives.

use std::ffi::c_int;

use allfold::{Collective, DataType};
use allfold_harness::{Case, Operation};
use anyhow::Result;
use nccl::code;

use crate::staged::Staged;
use crate::world::{LIBRARY, World, assert_fails};
use crate::{ok, raw};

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

/// Runs of small calls that share launches, some longer than one holds, and calls that part them. Each process groups
/// them in its own way.
pub fn small_calls_in_groups(world: &mut World) -> Result<()> {
    use Collective::*;
    let (team, mut staged) = (world.connect()?, Vec::new());
    for (calls, collective, data_type, most) in [
        (10, AllReduce, DataType::F32, 600),
        (40, AllReduce, DataType::F32, 100),
        (3, ReduceScatter, DataType::F32, 300),
        (3, AllReduce, DataType::Bf16, 3000),
        (2, AllReduce, DataType::I8, 900),
        (1, Broadcast(1), DataType::F32, 100),
        (2, AllGather, DataType::U8, 900),
        (1, AllReduce, DataType::F32, world.scaled(1_000_000)),
        (2, AllToAll, DataType::U8, 900),
    ] {
        for _ in 0..calls {
            let case = team.case(Operation::Collective(collective), world.random.usize(most / 4..most));
            staged.push(Staged::new(&team, Case { data_type, ..case })?);
        }
    }
    let each = [staged.len(), 1, 7][world.worker.index % 3];
    let enqueue = |calls: &[Staged]| LIBRARY.group(|| calls.iter().try_for_each(Staged::enqueue));
    world.run(&staged, || staged.chunks(each).try_for_each(enqueue))?;
    team.destroy()
}

/// Each call reads what the one before has written.
pub fn dependent_calls_in_a_group(world: &mut World) -> Result<()> {
    let team = world.connect()?;
    let (at, site) = (team.members[0].endpoint(), &team.members[0].site);
    let buffer = site.allocate(1024)?;
    site.write(&buffer, 0, &1f32.to_ne_bytes().repeat(256))?;
    LIBRARY.group(|| {
        for _ in 0..5 {
            ok!(ncclAllReduce(buffer.at(0).cast(), buffer.at(0).cast(), 256, 7, 0, at.comm, at.stream));
        }
        Ok(())
    })?;
    site.synchronize()?;
    assert_eq!(site.read(&buffer, 0, 1024)?, (team.ranks.pow(5) as f32).to_ne_bytes().repeat(256));
    team.destroy()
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

/// A `ncclSimInfo_t`: its size, magic, version and time.
#[repr(C)]
struct Simulation(usize, u32, u32, f32);

/// A simulated group runs nothing, and takes longer the more it holds.
pub fn simulation_predicts_and_runs_nothing(world: &mut World) -> Result<()> {
    let team = world.connect()?;
    let fresh = || Simulation(24, 0x7468_5283, 23207, -1.0);
    let end = |info: &mut Simulation| raw!(ncclGroupSimulateEnd((&raw mut *info).cast()));
    let predict = |calls: &[&Staged]| -> Result<f32> {
        let mut info = fresh();
        ok!(ncclGroupStart());
        calls.iter().try_for_each(|call| call.enqueue())?;
        LIBRARY.check(end(&mut info))?;
        Ok(info.3)
    };
    assert_eq!(predict(&[])?, 0.0);
    let collectives = Collective::all(1).map(Operation::Collective);
    for operation in collectives.into_iter().chain([0, 1].map(Operation::Shift)) {
        let [small, large] = [100, 100_000].map(|count| Staged::new(&team, team.case(operation, count)));
        let (small, large) = (small?, large?);
        let times = [predict(&[&small])?, predict(&[&large])?, predict(&[&small, &large])?];
        assert!(0.0 < times[0] && times[0] < times[1] && times[1] <= times[2], "{operation:?}: {times:?}");
        world.worker.barrier()?;
        assert!(large.is_untouched()?, "{operation:?} has run");
    }

    let mut info = fresh();
    assert_fails(end(&mut info), code::USAGE, "no group is open");
    ok!(ncclGroupStart());
    assert_fails(end(&mut Simulation(24, 0, 0, 0.0)), code::ARGUMENT, "NCCL_SIM_INFO_INITIALIZER");
    ok!(ncclGroupStart());
    assert_fails(raw!(ncclGroupSimulateEnd(std::ptr::null_mut())), code::ARGUMENT, "simInfo is null");
    // An inner end only closes its level.
    LIBRARY.group(|| {
        ok!(ncclGroupStart());
        LIBRARY.check(end(&mut info))
    })?;
    assert_eq!(info.3, -1.0);
    world.check_all_reduce(&team)?;
    team.destroy()
}
