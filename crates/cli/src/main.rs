//! The `allfold` command.

mod bench;

use clap::Parser;

/// Collective communication for NVIDIA GPUs and host memory
#[derive(Parser)]
#[command(name = "allfold", version)]
enum Command {
    /// Time a collective over a range of sizes, and check its results
    Bench(bench::Options),
}

fn main() -> std::process::ExitCode {
    let outcome = match Command::parse() {
        Command::Bench(options) => bench::run(&options),
    };
    outcome.map_or_else(
        |error| {
            eprintln!("allfold: {error:#}");
            std::process::ExitCode::FAILURE
        },
        |()| std::process::ExitCode::SUCCESS,
    )
}
