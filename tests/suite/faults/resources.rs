//! What ranks hold, and what they do when there is too little.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Instant;

use allfold::Collective;
use allfold_harness::Operation;
use anyhow::{Context, Result, ensure};
use nccl::code;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::{PROMISE, eventually, time_of_failure};
use crate::catalogue::{A_HOST_EACH, Catalogue};
use crate::scenario::{Network, Variable, processes};
use crate::world::{World, asked_calls};

/// Otherwise their number depends on the machine's cores.
const TWO_SOCKETS: Variable = ("NCCL_NSOCKS_PERTHREAD", "2");

impl Catalogue {
    pub fn for_descriptors(&mut self) {
        self.add("fault_descriptors_of_one_rank", processes(4), a_shortage_on_one_rank_is_named)
            .across(Network::Loopback, A_HOST_EACH);
        self.add("fault_descriptors_from_the_start", processes(4), a_low_limit_on_one_rank_is_named)
            .across(Network::Loopback, A_HOST_EACH)
            .with(&[TWO_SOCKETS]);
    }
}

pub fn descriptors() -> Result<usize> {
    Ok(std::fs::read_dir("/proc/self/fd")?.count())
}

/// Descriptors, threads, mappings, and the KiB in use on the heap and on the GPU.
fn resources_in_use(world: &World) -> Result<[usize; 5]> {
    // SAFETY: it only reads.
    let heap = unsafe { libc::mallinfo2() };
    let free = world.sites[0].context().map_or(Ok(0), |context| context.free_memory())?;
    let threads = std::fs::read_dir("/proc/self/task")?.count();
    let mappings = std::fs::read_to_string("/proc/self/maps")?.lines().count();
    Ok([descriptors()?, threads, mappings, (heap.uordblks + heap.hblkhd) >> 10, (usize::MAX - free) >> 10])
}

pub fn cycles_leave_nothing(world: &mut World) -> Result<()> {
    // The C library keeps some stacks and arenas for new threads.
    const SLACK: [usize; 5] = [0, 0, 40, 64, 0];
    let cycle = |world: &mut World, number: usize| {
        let team = world.connect()?;
        number.is_multiple_of(20).then(|| team.sum(100)).transpose()?;
        team.destroy().and_then(|()| world.worker.barrier())
    };
    (0..21).try_for_each(|number| cycle(world, number))?;
    let before = resources_in_use(world)?;
    (0..asked_calls().map_or(1000, |it| 3 * it)).try_for_each(|number| cycle(world, number))?;
    let is_flat = |after: [usize; 5]| (0..5).all(|at| after[at] <= before[at] + SLACK[at]);
    let outcome =
        eventually("the use of resources to be flat", || Ok(is_flat(resources_in_use(world)?).then_some(())));
    outcome.with_context(|| format!("from {before:?} to {:?}", resources_in_use(world)))
}

/// The C library reads the limit when a program starts, so the worker starts again.
pub fn unlimited_stack(world: &mut World) -> Result<()> {
    world.worker.barrier()?;
    if getrlimit(Resource::Stack).current.is_some() {
        setrlimit(Resource::Stack, Rlimit { current: None, maximum: None })?;
        return Err(Command::new(std::env::current_exe()?).args(std::env::args_os().skip(1)).exec().into());
    }
    let team = world.connect()?;
    world.check_all_reduce(&team)?;
    team.destroy()
}

/// Rank 2 has no descriptor left, or one, when the others call it. It only receives, so no call of its own fails.
pub fn a_shortage_on_one_rank_is_named(world: &mut World) -> Result<()> {
    const LIMIT: u64 = 64;
    for spare in [0, 1] {
        let (team, before) = (world.connect()?, getrlimit(Resource::Nofile));
        let (staged, mut taken) =
            (team.stage(Operation::Collective(Collective::Gather(2)), 70_001)?, Vec::new());
        world.worker.barrier()?;
        if team.rank() == 2 {
            setrlimit(Resource::Nofile, Rlimit { current: Some(LIMIT), ..before })?;
            taken.extend(std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()));
            taken.truncate(taken.len() - spare);
        }
        world.worker.barrier()?;
        let (start, failed) = (Instant::now(), time_of_failure(team.members[0].comm));
        // A sender's call may end once its data is in its outbox.
        _ = staged.enqueue();
        team.expect_failure(code::REMOTE, &format!("has used all its {LIMIT} file descriptors"))?;
        let took = failed()? - start;
        ensure!(took < PROMISE, "the error took {took:?}");
        world.worker.barrier()?;
        drop(taken);
        setrlimit(Resource::Nofile, before)?;
        team.destroy()?;
    }
    Ok(())
}

/// Rank 2 runs out in the init or in a call, as its limit has it.
pub fn a_low_limit_on_one_rank_is_named(world: &mut World) -> Result<()> {
    if world.own.start == 2 {
        setrlimit(Resource::Nofile, Rlimit { current: Some(26), maximum: Some(26) })?;
    }
    world.worker.barrier()?;
    let mut start = Instant::now();
    let outcome = world.connect().and_then(|team| {
        [7, 70_001].into_iter().try_for_each(|count| {
            start = Instant::now();
            team.sum(count)
        })
    });
    let (took, text) = (start.elapsed(), outcome.err().context("there was no error")?.to_string());
    ensure!(
        text.contains("has used all its 26 file descriptors") && took < PROMISE,
        "after {took:?}: {text}"
    );
    world.worker.barrier()
}

pub fn out_of_memory_is_named(world: &mut World) -> Result<()> {
    let (site, mut taken) = (world.sites[0].clone(), Vec::new());
    let spare = || anyhow::Ok(site.context().context("a GPU")?.free_memory()? - (100 << 10));
    while world.own.start == 1 && spare()? > 0 {
        taken.push(site.allocate(spare()?.min(1 << 30))?);
    }
    let text = world.connect().err().context("init has succeeded")?.to_string();
    ensure!(text.contains(" MiB more of GPU memory, and 0.1 MiB are free"), "{text}");
    ensure!(world.own.start == 1 || text.contains("rank 1 failed during init: it needs "), "{text}");
    drop(taken);
    let team = world.connect()?;
    team.sum(5000)?;
    team.destroy()
}
