//! `allfold bench`. The command starts its ranks, unless a launcher has started it as one. Rank 0 reports.

mod measure;
mod options;
mod report;

use std::time::Duration;

use allfold::UniqueId;
use allfold_cuda::Device;
use allfold_harness::ranks::{self, Launcher, Worker};
use allfold_harness::{Library, Site};
use anyhow::{Result, ensure};

use self::measure::Bench;
use self::options::Kind;
pub use self::options::Options;
use self::report::Report;

pub fn run(options: &Options) -> Result<()> {
    ranks::serve(|worker| run_rank(options, worker.index, worker))?;
    // A launcher's job of one may be a shell, in which the user runs this.
    if let Some(launcher) = Launcher::from_environment()?.filter(|launcher| launcher.ranks > 1) {
        let ranks = launcher.ranks;
        ensure!(
            options.ranks.is_none() && !options.threads,
            "a launcher has started {ranks} ranks: leave out --ranks and --threads"
        );
        if options.host {
            // SAFETY: the process has one thread.
            unsafe { std::env::set_var("CUDA_VISIBLE_DEVICES", "") };
        }
        return run_rank(options, launcher.local_rank, Worker::launched(launcher)?);
    }

    let ranks = match options.ranks {
        Some(ranks) => ranks.into(),
        None if options.host => 2,
        None => Device::all()?.len().max(2),
    };
    options.cases(ranks)?;
    libraries(options)?;
    let (processes, threads) = if options.threads { (1, ranks) } else { (ranks, 1) };
    let command = |_| {
        let mut command = ranks::local_command(threads)?;
        command.args(std::env::args_os().skip(1)).envs(options.host.then_some(("CUDA_VISIBLE_DEVICES", "")));
        Ok(command)
    };
    ranks::launch(
        UniqueId::fresh(false)?,
        (0..processes).map(command).collect::<Result<_>>()?,
        threads,
        ranks::Ending { limit: Duration::MAX, with_kills: false },
    )
}

/// allfold, and then the library that it is compared with.
fn libraries(options: &Options) -> Result<Vec<Library>> {
    let other = options.against.as_deref().map(Library::load).transpose()?;
    let fits = options.host && !options.threads && matches!(options.collective, Kind::AllReduce);
    ensure!(
        fits || !other.is_some_and(|it| it.only_all_reduces),
        "MPI is compared on all_reduce with --host, under mpirun"
    );
    Ok([Library::ALLFOLD].into_iter().chain(other).collect())
}

fn run_rank(options: &Options, local_rank: usize, worker: Worker) -> Result<()> {
    let (rank, ranks) = (worker.index, worker.workers);
    let site = Site::of_rank(local_rank)?;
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
