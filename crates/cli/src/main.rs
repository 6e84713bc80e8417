//! The `allfold` command.

mod bench;
mod doctor;
mod info;
mod libraries;
mod run;
mod simulate;
mod status;
mod sweep;
mod topo;
mod tune;

use std::process::ExitCode;

use clap::Parser;

/// Collective communication for NVIDIA GPUs and host memory
#[derive(Parser)]
#[command(name = "allfold", version)]
enum Command {
    /// Time a collective over a range of sizes, and check its results
    Bench(bench::Options),
    /// Time each algorithm and protocol for some collectives, and write a tuning table
    Tune(tune::Options),
    /// Run a program on allfold in place of NCCL
    Run(run::Options),
    /// Show the build, the driver, the transports, and each setting with its origin
    Info(info::Options),
    /// Check this host by moving real bytes, and give a remedy for each fault
    Doctor(doctor::Options),
    /// Say who is late, dead or different, in running jobs or from flight records
    Status(status::Options),
    /// Describe a machine: its devices, the paths between its GPUs, their nearest NICs, and rings
    Topo(topo::Options),
    /// Predict the time of a collective on a cluster, and the algorithm that allfold would choose
    Simulate(simulate::Options),
}

fn main() -> ExitCode {
    let succeed = |()| ExitCode::SUCCESS;
    let outcome = match Command::parse() {
        Command::Bench(options) => bench::run(&options).map(succeed),
        Command::Tune(options) => tune::run(&options).map(succeed),
        Command::Run(options) => run::run(&options),
        Command::Info(options) => info::run(&options).map(succeed),
        Command::Doctor(options) => doctor::run(&options),
        Command::Status(options) => status::run(&options),
        Command::Topo(options) => topo::run(&options).map(succeed),
        Command::Simulate(options) => simulate::run(&options).map(succeed),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("allfold: {error:#}");
        ExitCode::FAILURE
    })
}
