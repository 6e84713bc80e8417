//! Processes with more communicators than descriptors for them.

use std::time::{Duration, Instant};

use allfold_harness::Operation;
use anyhow::{Result, ensure};
use rustix::process::{Resource, Signal, getpid, kill_process};
use rustix::time::{ClockId, clock_gettime};

use crate::catalogue::{A_HOST_EACH, Catalogue, TWO_BY_TWO};
use crate::network::{check_every_collective, limit};
use crate::scenario::{Network, processes};
use crate::staged::Staged;
use crate::world::{LIBRARY, Team, World, state};

const SHARES: &str = "the communicator shares its connections";

impl Catalogue {
    pub fn for_many_communicators(&mut self) {
        self.add("200_communicators", processes(4), work_and_rest)
            .across(Network::Loopback, A_HOST_EACH)
            .logs(SHARES);
        self.add("shared_connections", processes(4), every_collective)
            .across(Network::Loopback, TWO_BY_TWO)
            .with(&[("ALLFOLD_ENCRYPT", "1")])
            .logs(SHARES);
        self.on_soft_roce("shared_connections", 2, every_collective).logs(SHARES).logs("by RDMA");
        let kill = self.add("shared_connections_kill", processes(3), a_death_reaches_all_at_rest);
        kill.across(Network::Loopback, A_HOST_EACH).logs(SHARES).with_kills = true;
    }
}

fn connect(world: &mut World, count: usize, descriptors: u64) -> Result<Vec<Team>> {
    limit(Resource::Nofile, descriptors)?;
    (0..count).map(|_| world.connect()).collect()
}

/// All in one group.
fn all_reduce_on_each(world: &mut World, teams: &[Team]) -> Result<()> {
    let stage =
        |(at, team): (usize, &Team)| Staged::new(team, team.case(Operation::ALL_REDUCE, 1 + 100 * at));
    let staged = teams.iter().enumerate().map(stage).collect::<Result<Vec<_>>>()?;
    world.run(&staged, || LIBRARY.group(|| staged.iter().try_for_each(Staged::enqueue)))
}

fn cpu_time() -> Result<Duration> {
    Ok(clock_gettime(ClockId::ProcessCPUTime).try_into()?)
}

fn descriptors() -> Result<usize> {
    Ok(std::fs::read_dir("/proc/self/fd")?.count())
}

fn work_and_rest(world: &mut World) -> Result<()> {
    world.connect_and_check()?;
    let (before, teams) = (descriptors()?, connect(world, 200, 1024)?);
    all_reduce_on_each(world, &teams)?;
    std::thread::sleep(Duration::from_secs(4));
    let (start, used) = (Instant::now(), cpu_time()?);
    std::thread::sleep(Duration::from_secs(2));
    let share = (cpu_time()? - used).div_duration_f64(start.elapsed());
    println!(
        "at rest a process takes {:.2}% of a core, and has {} descriptors",
        100.0 * share,
        descriptors()?
    );
    ensure!(share < 0.02, "at rest the process takes {share} of a core");

    all_reduce_on_each(world, &teams)?;
    teams.into_iter().try_for_each(Team::destroy)?;
    // The other end of a trunk may be the last to close.
    let start = Instant::now();
    while descriptors()? > before {
        ensure!(
            start.elapsed() < Duration::from_secs(20),
            "{} descriptors are left, of {before}",
            descriptors()?
        );
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}

fn every_collective(world: &mut World) -> Result<()> {
    let teams = connect(world, 4, 120)?;
    check_every_collective(world, &teams[3])?;
    teams.into_iter().try_for_each(Team::destroy)
}

fn a_death_reaches_all_at_rest(world: &mut World) -> Result<()> {
    let teams = connect(world, 12, 200)?;
    all_reduce_on_each(world, &teams)?;
    std::thread::sleep(Duration::from_secs(4));
    if world.own.start == 1 {
        kill_process(getpid(), Signal::KILL)?;
    }
    let start = Instant::now();
    for comm in teams.iter().map(|team| team.members[0].comm) {
        while state(comm)? == nccl::code::SUCCESS {
            ensure!(start.elapsed() < Duration::from_secs(10), "no error has come");
            std::thread::sleep(Duration::from_millis(10));
        }
        let error = LIBRARY.last_error();
        ensure!(error.contains("rank 1 (") && error.contains("has died"), "{error}");
    }
    Ok(())
}
