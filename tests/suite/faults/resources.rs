//! What ranks hold, and what they do when there is too little.

use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::eventually;
use crate::world::World;

pub fn descriptors() -> Result<usize> {
    Ok(std::fs::read_dir("/proc/self/fd")?.count())
}

/// Descriptors, threads, mappings, and the KiB in use on the heap and on the GPU.
fn holdings(world: &World) -> Result<[usize; 5]> {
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
    let before = holdings(world)?;
    (0..1000).try_for_each(|number| cycle(world, number))?;
    let is_flat = |after: [usize; 5]| (0..5).all(|at| after[at] <= before[at] + SLACK[at]);
    let outcome = eventually("the holdings to be flat", || Ok(is_flat(holdings(world)?).then_some(())));
    outcome.with_context(|| format!("from {before:?} to {:?}", holdings(world)))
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
