//! Collectives on windows.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr::null_mut;
use std::rc::Rc;

use allfold::{Collective, DataType};
use allfold_harness::{Buffer, Case, Operation, Operator};
use anyhow::{Result, ensure};
use nccl::code;

use crate::catalogue::{Catalogue, ONE_GPU, OWN_QUEUES};
use crate::ipc::{makes_no_copy, until_no_copy};
use crate::scenario::{Scenario, Start, one_thread, processes};
use crate::staged::Staged;
use crate::world::{LIBRARY, Member, Team, World, assert_fails, capture, launch};
use crate::{ok, raw};

pub const ALL_PAIRS: [Collective; 4] =
    [Collective::AllReduce, Collective::ReduceScatter, Collective::AllGather, Collective::AllToAll];

/// With an odd count, the chunks of these start at different places in a vector.
pub const UNALIGNED: [(Collective, DataType); 9] = [
    (Collective::AllGather, DataType::U8),
    (Collective::AllGather, DataType::F32),
    (Collective::AllToAll, DataType::U8),
    (Collective::AllToAll, DataType::Bf16),
    (Collective::AllToAll, DataType::F32),
    (Collective::ReduceScatter, DataType::U8),
    (Collective::ReduceScatter, DataType::Bf16),
    (Collective::ReduceScatter, DataType::F32),
    (Collective::ReduceScatter, DataType::F64),
];

impl Catalogue {
    /// Calls that outgrow their links try to make no copy.
    pub fn without_copy(
        &mut self,
        title: &'static str,
        start: Start,
        test: fn(&mut World) -> Result<()>,
    ) -> &mut Scenario {
        self.add(title, start, test).with(&[("NCCL_BUFFSIZE", "16384")])
    }

    pub fn for_windows(&mut self) {
        for start in [processes(2), processes(3), one_thread(8)] {
            self.without_copy("windows", start, serve_all_pairs_calls);
        }
        self.without_copy("windows", one_thread(4), serve_all_pairs_calls).with(&[ONE_GPU]);
        self.without_copy("windows_end", processes(2), end_when_nothing_uses_them).with(&[OWN_QUEUES]);
    }
}

/// Memory that hands out its parts in turn, and then starts again.
pub struct Pool {
    pub memory: Buffer,
    next: Cell<usize>,
}

impl Pool {
    pub fn start_at(&self, offset: usize) {
        self.next.set(offset);
    }

    pub fn take(&self, bytes: usize) -> Buffer {
        let start = if self.next.get() + bytes <= self.memory.bytes() { self.next.get() } else { 0 };
        self.next.set((start + bytes).next_multiple_of(256));
        Buffer::new(self.memory.at(start) as u64, bytes, Box::new(()))
    }
}

/// The same ranks, with their buffers in new memory, at offsets that differ from rank to rank.
pub fn pooled(team: &Team, allocate: impl Fn(&Member) -> Result<Buffer>) -> Result<Team> {
    let mut pooled = team.clone();
    for member in &mut pooled.members {
        let _entered = member.site.enter()?;
        member.pool = Some(Rc::new(Pool { memory: allocate(member)?, next: (256 * member.rank).into() }));
    }
    Ok(pooled)
}

/// Likewise in a new window, whose size differs too.
pub fn in_a_window(team: &Team, bytes: usize) -> Result<(Team, Vec<*mut c_void>)> {
    let pooled = pooled(team, |member| LIBRARY.allocate(bytes + 4096 * member.rank))?;
    let mut windows = vec![null_mut(); team.members.len()];
    LIBRARY.group(|| {
        for (member, window) in pooled.members.iter().zip(&mut windows) {
            let memory = &member.pool.as_ref().expect("it was just made").memory;
            ok!(ncclCommWindowRegister(member.comm, memory.at(0).cast(), memory.bytes(), window, 1));
        }
        Ok(())
    })?;
    ensure!(!windows.contains(&null_mut()), "a rank got no window");
    Ok((pooled, windows))
}

pub fn serve_all_pairs_calls(world: &mut World) -> Result<()> {
    use {DataType::*, Operator::*};
    let (plain, bytes) = (world.connect()?, world.scaled(1 << 20));
    let (pooled, other) = (in_a_window(&plain, 16 * bytes)?.0, in_a_window(&plain, 16 * bytes)?.0);
    let mut check = |team: &Team, collective: Collective, data_type: DataType, operator, ragged| {
        let part = (bytes + world.random.usize(..bytes / 4)) / collective.parts(team.ranks) / 16 * 16;
        let case = team.case(Operation::Collective(collective), part / data_type.size() + ragged);
        world.check(team, &[Case { data_type, operator, ..case }, Case { seed: 1, ..case }])
    };
    for collective in ALL_PAIRS {
        until_no_copy(&pooled, |_| check(&pooled, collective, Bf16, Sum, 0))?;
    }
    for (data_type, operator, ragged) in
        [(F16, Average, 3), (I32, Average, 1), (F64, Max, 0), (U64, Product, 1), (F32, ScaledSum, 0)]
    {
        check(&pooled, Collective::AllReduce, data_type, operator, ragged)?;
    }
    // Rank 1 has its buffers in no window, or in another one.
    for elsewhere in [&plain, &other] {
        let pick =
            |(member, moved): (&Member, &Member)| if member.rank == 1 { moved } else { member }.clone();
        let mixed =
            Team { members: pooled.members.iter().zip(&elsewhere.members).map(pick).collect(), ..plain };
        check(&mixed, Collective::AllReduce, F32, Min, 0)?;
    }
    check(&plain, Collective::AllGather, U8, Sum, 0)?;
    check(&other, Collective::ReduceScatter, F32, Sum, 0)?;
    serve_unaligned_chunks(world, &pooled)?;
    world.check_op_counts(&plain)?;
    plain.destroy()
}

pub fn serve_unaligned_chunks(world: &mut World, team: &Team) -> Result<()> {
    UNALIGNED.into_iter().try_for_each(|(collective, data_type)| {
        let count = world.scaled(1 << 20) / team.ranks / 1024 * 1024 / data_type.size() - 1;
        makes_no_copy(world, team, Case { data_type, ..team.case(Operation::Collective(collective), count) })
    })
}

pub fn end_when_nothing_uses_them(world: &mut World) -> Result<()> {
    let (plain, bytes) = (world.connect()?, world.scaled(1 << 20));
    let (Member { comm, site, .. }, case) =
        (plain.members[0].clone(), plain.case(Operation::ALL_REDUCE, bytes / 4));

    // A graph keeps the window that it has captured.
    let (pooled, windows) = in_a_window(&plain, 4 * bytes)?;
    let (staged, mut start) = ([Staged::new(&pooled, case)?], null_mut());
    let graph = capture(&site, || staged[0].enqueue())?;
    ok!(ncclWinGetUserPtr(comm, windows[0], &raw mut start));
    ensure!(Some(start.cast()) == pooled.members[0].pool.as_ref().map(|pool| pool.memory.at(0)));
    ok!(ncclCommWindowDeregister(comm, windows[0]));
    assert_fails(raw!(ncclCommWindowDeregister(comm, windows[0])), code::ARGUMENT, "win is deregistered");
    for _ in 0..3 {
        staged[0].reset()?;
        world.run(&staged, || launch(&graph, &site))?;
    }
    world.check(&pooled, &[case])?;
    drop((graph, staged, pooled));

    // A window ends beside a receive whose send is yet to be launched.
    let (unused, windows) = in_a_window(&plain, 64)?;
    let beside = world.connect()?.on_new_streams()?;
    let (shift, sum) =
        (Staged::new(&beside, beside.case(Operation::Shift(1), 7))?, Staged::new(&plain, case)?);
    (world.own.start == 0).then(|| shift.enqueue()).transpose()?;
    ok!(ncclCommWindowDeregister(comm, windows[0]));
    std::thread::sleep(std::time::Duration::from_millis(100));
    sum.enqueue().and_then(|()| sum.verify()).and(world.worker.barrier())?;
    (world.own.start == 1).then(|| shift.enqueue()).transpose()?;
    shift.verify().and(beside.destroy())?;
    drop(unused);

    // Memory that is freed with its window still there may leave its address to other memory.
    let (mut pooled, _) = in_a_window(&plain, 4 * bytes)?;
    world.check(&pooled, &[case])?;
    let size = pooled.members[0].pool.take().map_or(0, |pool| pool.memory.bytes());
    pooled.members[0].pool = Some(Rc::new(Pool { memory: LIBRARY.allocate(size)?, next: 0.into() }));
    world.check(&pooled, &[Case { seed: 1, ..case }])?;

    // If one rank's memory cannot be shared, no rank gets a window.
    let buffer = if world.own.start == 1 { site.allocate(bytes) } else { LIBRARY.allocate(bytes) }?;
    ok!(ncclCommWindowRegister(comm, buffer.at(0).cast(), bytes, &raw mut start, 1));
    ensure!(start.is_null(), "there is a window");
    assert_fails(
        raw!(ncclCommWindowRegister(comm, null_mut(), 1, &raw mut start, 1)),
        code::ARGUMENT,
        "buff is null",
    );
    plain.destroy()
}
