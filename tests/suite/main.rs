//! Scenarios with real ranks, through NCCL's C interface: on host ranks, on emulated GPUs and on real ones.
//! Trials for real GPUs show as ignored without one, and `--include-ignored` makes them fail.

mod bad_input;
mod catalogue;
mod exports;
mod groups;
mod life_cycle;
mod links;
mod mix;
mod order;
mod properties;
mod scenario;
mod staged;
mod world;

use allfold_cuda::Device;
use allfold_harness::ranks;
use anyhow::{Context, Result};
use libtest_mimic::Arguments;

fn main() -> Result<()> {
    ranks::serve(|worker| {
        let name = std::env::args().nth(1);
        let found = catalogue::all().into_iter().find(|scenario| Some(scenario.name()) == name);
        found.context("no such scenario")?.run(worker)
    })?;

    // The kernels of two trials might not fit on a GPU together.
    let gpus = Device::all()?.len();
    let mut arguments = Arguments::from_args();
    arguments.test_threads = if gpus > 0 { Some(1) } else { arguments.test_threads };
    let trials = catalogue::all().into_iter().map(|scenario| scenario.trial(gpus));
    libtest_mimic::run(&arguments, exports::trials().into_iter().chain(trials).collect()).exit()
}
