//! RDMA ports that go down and up, in the guest of ci/soft-roce.

use std::process::Command;
use std::time::{Duration, Instant};

use allfold_harness::{Case, Operation};
use anyhow::{Result, ensure};

use crate::staged::Staged;
use crate::world::{Team, World};

fn set_link(state: &str) -> Result<()> {
    ensure!(Command::new("ip").args(["link", "set", "rx0", state]).status()?.success());
    Ok(())
}

fn packets() -> Result<u64> {
    Ok(std::fs::read_to_string("/sys/class/infiniband/rxe0/ports/1/hw_counters/rcvd_pkts")?.trim().parse()?)
}

/// Rank 0 does `meanwhile` on another thread while checked calls are under way. They go on until that is over and says true.
fn beside_traffic(world: &mut World, team: &Team, meanwhile: impl Fn() -> Result<bool> + Sync) -> Result<()> {
    let start = Instant::now();
    loop {
        let seed = world.random.u64(..);
        let case = |operation| Case { seed, ..team.case(operation, 60_000) };
        let staged =
            [Staged::new(team, case(Operation::ALL_REDUCE))?, Staged::new(team, case(Operation::Shift(1)))?];
        let is_done = std::thread::scope(|scope| {
            let other = (world.own.start == 0).then(|| scope.spawn(&meanwhile));
            world.run(&staged, || staged.iter().try_for_each(Staged::enqueue))?;
            other.map_or(Ok(false), |it| it.join().expect("it does not panic"))
        })?;
        if world.worker.bootstrap.all_gather(is_done)?[0] {
            return Ok(());
        }
        ensure!(start.elapsed() < Duration::from_secs(30), "the traffic has not returned");
    }
}

/// Each time, calls must end while it is down, and it must carry data again once it is up.
fn flap(world: &mut World, times: u64) -> Result<()> {
    let team = world.connect()?;
    beside_traffic(world, &team, || Ok(true))?;
    for time in 0..times {
        beside_traffic(world, &team, || {
            std::thread::sleep(Duration::from_millis(time * 7 % 40));
            set_link("down").map(|()| true)
        })?;
        (0..2).try_for_each(|_| beside_traffic(world, &team, || Ok(true)))?;
        let before = packets()?;
        beside_traffic(world, &team, || set_link("up").and_then(|()| Ok(packets()? > before + 20)))?;
    }
    team.destroy()
}

pub fn twenty_outages(world: &mut World) -> Result<()> {
    flap(world, 20)
}

pub fn two_outages(world: &mut World) -> Result<()> {
    flap(world, 2)
}
