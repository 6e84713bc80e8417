//! `allfold bench`. The command starts its ranks, and rank 0 reports.

mod measure;
mod options;
mod report;

use std::time::Duration;

use allfold_cuda::Device;
use allfold_harness::ranks::{self, Worker};
use allfold_harness::{Library, Site};
use anyhow::{Result, ensure};

use self::measure::Bench;
pub use self::options::Options;
use self::report::Report;

pub fn run(options: &Options) -> Result<()> {
    ranks::serve(|worker| run_rank(options, worker))?;

    let ranks = match options.ranks {
        Some(ranks) => ranks.into(),
        None if options.host => 2,
        None => Device::all()?.len().max(2),
    };
    options.cases(ranks)?;
    libraries(options)?;
    let (processes, threads) = if options.threads { (1, ranks) } else { (ranks, 1) };
    ranks::launch(processes, threads, Duration::MAX, |_, command| {
        command.args(std::env::args_os().skip(1));
        if options.host {
            command.env("CUDA_VISIBLE_DEVICES", "");
        }
    })
}

/// allfold, and then the library that it is compared with.
fn libraries(options: &Options) -> Result<Vec<Library>> {
    let other = options.against.as_deref().map(Library::load).transpose()?;
    Ok([Library::ALLFOLD].into_iter().chain(other).collect())
}

fn run_rank(options: &Options, worker: Worker) -> Result<()> {
    let (rank, ranks) = (worker.index, worker.workers);
    let site = Site::of_rank(rank)?;
    ensure!(site.context().is_some() || options.graph_launches == 0, "--cudagraph needs a GPU");
    let _entered = site.enter()?;
    let (cases, libraries) = (options.cases(ranks)?, libraries(options)?);

    let mut bench = Bench::new(options, worker, &site, &libraries, &cases)?;
    let mut report =
        (rank == 0).then(|| Report::new(options, ranks, &site, &libraries, cases.len())).transpose()?;
    for case in &cases {
        let timings = bench.measure(case)?;
        report.iter_mut().try_for_each(|report| report.add(case, &timings))?;
    }
    bench.close()?;
    report.map_or(Ok(()), Report::finish)
}
