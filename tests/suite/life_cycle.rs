//! How communicators begin and end.

use std::ffi::{c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use allfold_harness::Operation;
use anyhow::Result;
use nccl::{Comm, code};

use crate::world::{LIBRARY, World, assert_fails, set, state};
use crate::{ok, raw};

/// A `ncclConfig_t` as a caller of some release has it. What lies past its fields is rubbish.
#[repr(C, align(8))]
struct Config([c_int; 40]);

impl Config {
    const BLOCKING: usize = 4;
    const MIN_CTAS: usize = 6;
    const MAX_CTAS: usize = 7;

    fn new(version: c_int, size: usize, fields_end: usize) -> Self {
        let mut words = [-77; 40];
        words[..4].copy_from_slice(&[size as c_int, 0, 0xcafe_beef_u32 as c_int, version]);
        words[4..fields_end / 4].fill(c_int::MIN);
        Self(words)
    }

    fn with(field: usize, value: c_int) -> Self {
        let mut config = Self::new(nccl::VERSION, 120, 116);
        config.0[field] = value;
        config
    }

    fn as_ptr(&self) -> *const c_void {
        self.0.as_ptr().cast()
    }
}

fn settle(comm: Comm) -> Result<()> {
    while state(comm)? == code::IN_PROGRESS {
        std::thread::sleep(Duration::from_millis(1));
    }
    LIBRARY.check(state(comm)?)
}

pub fn split(world: &mut World) -> Result<()> {
    let parent = world.connect()?;
    let (ranks, first) = (world.ranks, world.own.start);
    // The last rank joins nothing. Of the others, ranks 0 and 2 tie, and each colour is otherwise reversed.
    let colour = |rank: usize| if rank == ranks - 1 { -1 } else { rank as c_int % 2 };
    let key = |rank: usize| if rank.is_multiple_of(2) { 0 } else { -(rank as c_int) };
    for _ in 0..2 {
        let mut comms = vec![Comm(1); world.own.len()];
        world.each_in_a_group(&mut comms, |rank, comm| {
            Ok(ok!(ncclCommSplit(parent.members[rank - first].comm, colour(rank), key(rank), comm, null())))
        })?;
        for (at, rank) in world.own.clone().enumerate() {
            let mut fellows: Vec<_> = (0..ranks).filter(|&other| colour(other) == colour(rank)).collect();
            fellows.sort_by_key(|&other| key(other));
            let (mut place, mut count) = (0, 0);
            if colour(rank) == -1 {
                assert_eq!(comms[at], Comm(0));
                continue;
            }
            ok!(ncclCommUserRank(comms[at], &raw mut place));
            ok!(ncclCommCount(comms[at], &raw mut count));
            assert_eq!((fellows[place as usize], count as usize), (rank, fellows.len()));
        }
        for wanted in [0, 1] {
            let of_colour =
                |(rank, &comm): (usize, &Comm)| if colour(rank) == wanted { comm } else { Comm(0) };
            let child = world.team(&world.own.clone().zip(&comms).map(of_colour).collect::<Vec<_>>())?;
            world.check_all_reduce(&child)?;
            child.destroy()?;
        }
    }
    world.check_all_reduce(&parent)?;
    parent.destroy()
}

pub fn every_config_layout(world: &mut World) -> Result<()> {
    // The release, the struct's size, and where its last field ends. The last is a release to come.
    const LAYOUTS: [(c_int, usize, usize); 12] = [
        (21400, 24, 20),
        (21700, 40, 40),
        (21800, 48, 44),
        (22600, 48, 48),
        (22700, 72, 72),
        (22800, 80, 80),
        (22900, 88, 88),
        (23003, 96, 92),
        (23007, 96, 96),
        (23100, 112, 112),
        (23207, 120, 116),
        (24000, 160, 116),
    ];
    let (rank, mut comm) = (world.own.start as c_int, Comm(0));
    for (version, size, fields_end) in LAYOUTS {
        let mut config = Config::new(version, size, fields_end);
        config.0[Config::BLOCKING] = 0;
        assert_eq!(
            raw!(ncclCommInitRankConfig(&raw mut comm, 2, world.new_id()?, rank, config.as_ptr())),
            code::IN_PROGRESS
        );
        settle(comm)?;
        let team = world.team(&[comm])?;
        world.check_all_reduce(&team)?;
        team.destroy()?;
    }

    let mut crossed = Config::with(Config::MIN_CTAS, 4);
    crossed.0[Config::MAX_CTAS] = 2;
    let bad = [
        (Config::with(2, 0), "NCCL_CONFIG_INITIALIZER"),
        (Config::with(Config::BLOCKING, 2), "config.blocking is 2"),
        (Config::with(Config::MAX_CTAS, 0), "config.maxCTAs is 0"),
        (Config::with(20, 3), "config.graphUsageMode is 3"),
        (crossed, "config.minCTAs is 4"),
    ];
    for (config, words) in bad {
        assert_fails(
            raw!(ncclCommInitRankConfig(&raw mut comm, 2, world.new_id()?, rank, config.as_ptr())),
            code::ARGUMENT,
            words,
        );
        assert_eq!(comm, Comm(0));
    }
    Ok(())
}

/// One thread starts, splits and finalizes all ranks with no group, which only works if nothing blocks.
pub fn nonblocking(world: &mut World) -> Result<()> {
    let (id, config) = (world.new_id()?, Config::with(Config::BLOCKING, 0));
    let (mut comms, mut children, mut count) = ([Comm(0); 3], [Comm(0); 3], 0);
    for (rank, comm) in (0..).zip(&mut comms) {
        assert_eq!(
            raw!(ncclCommInitRankConfig(&raw mut *comm, 3, id, rank, config.as_ptr())),
            code::IN_PROGRESS
        );
        if rank < 2 {
            assert_eq!(state(*comm)?, code::IN_PROGRESS);
            assert_fails(raw!(ncclCommCount(*comm, &raw mut count)), code::ARGUMENT, "comm is not ready");
        }
    }
    comms.into_iter().try_for_each(settle)?;
    for (comm, child) in comms.into_iter().zip(&mut children) {
        assert_eq!(raw!(ncclCommSplit(comm, 0, 0, child, null())), code::IN_PROGRESS);
    }
    comms.into_iter().try_for_each(settle)?;

    world.sites = vec![world.sites[0].clone(); 3];
    for comms in [children, comms] {
        let team = world.team(&comms)?;
        world.check_all_reduce(&team)?;
        for comm in comms {
            assert_eq!(raw!(ncclCommFinalize(comm)), code::IN_PROGRESS);
            settle(comm)?;
            assert_fails(raw!(ncclCommFinalize(comm)), code::ARGUMENT, "comm is finalized");
        }
        team.destroy()?;
    }
    Ok(())
}

fn init_threads() -> Result<usize> {
    let names = std::fs::read_dir("/proc/self/task")?
        .flatten()
        .flat_map(|task| std::fs::read(task.path().join("comm")));
    Ok(names.filter(|name| name == b"allfold-init\n").count())
}

pub fn abort_during_init(world: &mut World) -> Result<()> {
    for rank in [0, 1] {
        let (id, config, mut comm) = (world.new_id()?, Config::with(Config::BLOCKING, 0), Comm(0));
        assert_eq!(
            raw!(ncclCommInitRankConfig(&raw mut comm, 2, id, rank, config.as_ptr())),
            code::IN_PROGRESS
        );
        ok!(ncclCommAbort(comm));
        while init_threads()? > 0 {
            std::thread::yield_now();
        }

        let (id, early) = (world.new_id()?, AtomicUsize::new(0));
        let result = std::thread::scope(|scope| {
            let init = scope.spawn(|| raw!(ncclCommInitRank(early.as_ptr().cast(), 2, id, rank)));
            while early.load(Ordering::Relaxed) == 0 {
                std::thread::yield_now();
            }
            assert_eq!(raw!(ncclCommAbort(Comm(early.load(Ordering::Relaxed)))), code::SUCCESS);
            init.join().expect("no panic")
        });
        assert_fails(result, code::USAGE, "aborted");
    }
    Ok(())
}

/// Rank 1 never makes the call.
pub fn abort_ends_a_wait(world: &mut World) -> Result<()> {
    for count in [16, 200_000, 4_000_000] {
        let team = world.connect()?;
        let (at, site) = (team.members[0].endpoint(), &team.members[0].site);
        let buffer = site.allocate(4 * count)?;
        let abort = move || assert_eq!(raw!(ncclCommAbort(at.comm)), code::SUCCESS);
        if at.rank == 0 {
            let comm = at.comm;
            let aborter = std::thread::spawn(move || {
                std::thread::sleep(Duration::from_millis(200));
                raw!(ncclCommAbort(comm))
            });
            let result =
                raw!(ncclAllReduce(buffer.at(0).cast(), buffer.at(0).cast(), count, 7, 0, comm, at.stream));
            site.synchronize()?;
            assert_eq!(aborter.join().expect("no panic"), code::SUCCESS);
            assert_eq!(result == code::SUCCESS, site.context().is_some(), "only a host rank's call waits");
        }
        world.worker.barrier()?;
        (at.rank == 1).then(abort);
    }
    let team = world.connect()?;
    world.check_all_reduce(&team)?;
    team.destroy()
}

pub fn conflicts_are_named(world: &mut World) -> Result<()> {
    let (rank, mut comm) = (world.own.start as c_int, Comm(0));
    let mut init =
        |ranks, rank| anyhow::Ok(raw!(ncclCommInitRank(&raw mut comm, ranks, world.new_id()?, rank)));
    assert_fails(init(2 + rank, rank)?, code::USAGE, "rank 1 expects 3 ranks, but rank 0 expects 2");
    assert_fails(init(2, 0)?, code::USAGE, "two callers claim to be rank 0");
    for (values, codes, words) in [
        (["Ring", "Tree"], [code::USAGE; 2], "NCCL_ALGO is \"Tree\" on rank 1, but \"Ring\" on rank 0"),
        (["Ring", "Rnig"], [code::REMOTE, code::USAGE], "NCCL_ALGO has \"Rnig\""),
    ] {
        set("NCCL_ALGO", values[rank as usize]);
        assert_fails(init(2, rank)?, codes[rank as usize], words);
    }
    Ok(())
}

pub fn allocated_memory(world: &mut World) -> Result<()> {
    let team = world.connect()?;
    let (at, site) = (team.members[0].endpoint(), &team.members[0].site);
    let case = team.case(Operation::ALL_REDUCE, 700_001);
    let (buffer, mut memory) = (site.allocate(case.part_bytes())?, null_mut());
    ok!(ncclMemAlloc(&raw mut memory, case.part_bytes()));
    site.write(&buffer, 0, &case.input(at.rank))?;
    ok!(ncclAllReduce(buffer.at(0).cast(), memory, case.count, 7, 0, at.comm, at.stream));
    ok!(ncclBroadcast(memory, buffer.at(0).cast(), case.count, 7, 1, at.comm, at.stream));
    assert_eq!(case.wrong(at.rank, &site.read(&buffer, 0, case.part_bytes())?), 0);

    ok!(ncclMemFree(memory));
    assert_fails(raw!(ncclMemFree(memory)), code::ARGUMENT, "not from ncclMemAlloc");
    assert_ne!(raw!(ncclMemAlloc(&raw mut memory, 1 << 60)), code::SUCCESS);
    assert!(memory.is_null());
    team.destroy()
}
