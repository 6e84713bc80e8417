//! Scenarios with real ranks, through NCCL's C interface: on host ranks, on emulated GPUs and on real ones.
//! Trials show as ignored if the machine lacks what they need, and `--include-ignored` makes them fail.

mod bad_input;
mod bootstrap;
mod catalogue;
mod cluster;
mod collnet;
mod configs;
mod copy_engines;
mod device_api;
mod differential;
mod domains;
mod encryption;
mod exports;
mod failover;
mod faults;
mod groups;
mod ipc;
mod launchers;
mod life_cycle;
mod links;
mod many;
mod mix;
mod multicast;
mod network;
mod norm;
mod one_sided;
mod order;
mod paths;
mod plugins;
mod properties;
mod safe;
mod scale;
mod scenario;
mod site_settings;
mod staged;
mod suspension;
mod windows;
mod world;

use allfold_cuda::Device;
use allfold_harness::ranks;
use anyhow::{Context, Result};
use libtest_mimic::Arguments;

use crate::scenario::Means;

fn main() -> Result<()> {
    launchers::serve()?;
    bootstrap::rank::serve()?;
    ranks::serve(|worker| {
        let name = std::env::args().nth(1);
        let found = catalogue::all().into_iter().find(|scenario| Some(scenario.name()) == name);
        found.context("no such scenario")?.run(worker)
    })?;

    let means = Means {
        gpus: Device::all()?.len(),
        namespaces: cluster::Cluster::can_be_made(),
        soft_roce: std::fs::exists("/sys/class/infiniband/rxe1")?,
    };
    let mut arguments = Arguments::from_args();
    // The kernels of two trials might not fit on a GPU together. Elsewhere ranks sleep for half of their time, except
    // in the slow guest of ci/soft-roce.
    let threads = std::thread::available_parallelism()?.get() * if means.soft_roce { 1 } else { 2 };
    arguments.test_threads = Some(if means.gpus > 0 { 1 } else { arguments.test_threads.unwrap_or(threads) });
    let trials = catalogue::all().into_iter().map(|scenario| scenario.trial(means));
    let trials =
        trials.chain([launchers::trial(means.namespaces)]).chain(bootstrap::trials(means.namespaces));
    libtest_mimic::run(&arguments, exports::trials().into_iter().chain(trials).collect()).exit()
}
