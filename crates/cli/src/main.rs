//! The `allfold` command.

mod bench;
mod doctor;
mod simulate;
mod topo;

use clap::Parser;

/// Collective communication for NVIDIA GPUs and host memory
#[derive(Parser)]
#[command(name = "allfold", version)]
enum Command {
    /// Time a collective over a range of sizes, and check its results
    Bench(bench::Options),
    /// Check this host by moving real bytes, and give a remedy for each fault
    Doctor(doctor::Options),
    /// Describe a machine: its devices, the paths between its GPUs, their nearest NICs, rings and trees
    Topo(topo::Options),
    /// Predict the time of a collective on a cluster, and the algorithm that allfold would choose
    Simulate(simulate::Options),
}

fn main() -> std::process::ExitCode {
    let outcome = match Command::parse() {
        Command::Bench(options) => bench::run(&options),
        Command::Doctor(options) => return doctor::run(&options),
        Command::Topo(options) => topo::run(&options),
        Command::Simulate(options) => simulate::run(&options),
    };
    outcome.map_or_else(
        |error| {
            eprintln!("allfold: {error:#}");
            std::process::ExitCode::FAILURE
        },
        |()| std::process::ExitCode::SUCCESS,
    )
}
