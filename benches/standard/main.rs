//! The standard comparison: allfold's targets, each with the ratio that this machine gives.
//! docs/performance.md has the method.

mod nvswitch;
mod overlap;
mod probe;
mod report;
mod rows;
mod runs;

use std::path::PathBuf;

use allfold_cuda::Device;
use anyhow::{Result, ensure};
use clap::Parser;

use self::report::{Outcome, Report};
use self::runs::{Grid, Peers, Setting};

/// Prints the table, and writes every point to standard.md, standard.json and standard.svg
#[derive(Parser)]
struct Options {
    /// NVIDIA's libnccl.so.2
    nccl: Option<PathBuf>,
    /// Open MPI's library, such as libmpi.so.40
    #[arg(long)]
    mpi: Option<String>,
    /// Another build of allfold's libnccl.so, to hold this one against
    #[arg(long, value_name = "LIBRARY")]
    baseline: Option<PathBuf>,
    /// This build's libnccl.so, for the row that runs in PyTorch
    #[arg(long)]
    library: Option<PathBuf>,
    /// Cut the grid down to 2 ranks, small sizes and one round. That tests the code of rows 1, 3 and 13 to 17, and measures nothing
    #[arg(long)]
    smoke: bool,
    /// Only the rows with these numbers
    #[arg(long, value_delimiter = ',')]
    rows: Vec<usize>,
    /// The folder for the files
    #[arg(long, default_value = env!("CARGO_TARGET_TMPDIR"))]
    out: PathBuf,
    /// Cargo passes it
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> Result<()> {
    allfold_harness::ranks::serve(probe::serve)?;
    // Cargo runs this in the crate's folder, and the shell's variable still has the user's.
    let (options, folder) = (Options::parse(), PathBuf::from(std::env::var_os("PWD").unwrap_or_default()));
    let (gpus, out) = (Device::all()?, folder.join(options.out));
    let [nccl, baseline, library] =
        [options.nccl, options.baseline, options.library].map(|path| path.map(|it| folder.join(it)));
    let grid = if options.smoke { Grid::SMOKE } else { Grid::FULL };
    let setting = Setting::new(Peers { nccl, baseline, mpi: options.mpi, library }, grid, &gpus);
    let mut report = Report::new(gpus.first().map_or(Ok("host".into()), |gpu| gpu.name())?);
    for (number, (title, needs, measure)) in (1..).zip(rows::ALL) {
        let lack = match options.rows.is_empty() || options.rows.contains(&number) {
            true => needs.iter().find_map(|&need| setting.lacks(need)),
            false => Some("--rows leaves it out"),
        };
        let run = || {
            measure(&setting).map_or_else(|error| Outcome::Failed(format!("{error:#}")), Outcome::Measured)
        };
        report.add(number, title, lack.map_or_else(run, Outcome::NotRun));
        // A run that is cut short keeps its rows.
        report.save(&out)?;
    }
    println!("\nEvery point is in {}, with JSON and a plot beside it.", out.join("standard.md").display());
    ensure!(!report.has_failure(), "a run has failed");
    Ok(())
}
