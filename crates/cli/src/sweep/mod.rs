//! What `allfold bench` and `allfold tune` share: ranks to start, sizes, and how a call is timed.

mod measure;

use std::time::Duration;

use allfold::UniqueId;
use allfold_cuda::Device;
use allfold_harness::Site;
use allfold_harness::ranks::{self, Launcher, Worker};
use allfold_plan::DENSE_RANKS;
use anyhow::{Result, ensure};
use clap::{ArgAction, Args, value_parser};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

pub use self::measure::{Bench, Contender, Layout, Timing, size};

const MAX_SIZES: usize = 100_000;

#[derive(Args)]
pub struct Sweep {
    /// Ranks to start. They take the GPUs in turn [default: the launcher's, or one for each GPU and at least 2]
    #[arg(short = 'n', long, value_parser = value_parser!(u8).range(1..=128))]
    ranks: Option<u8>,
    /// Make the ranks threads of one process
    #[arg(long)]
    threads: bool,
    /// As in nccl-tests: each process has this many ranks, times --nthreads. Each rank gets a thread
    #[arg(short = 'g', long, value_parser = value_parser!(u8).range(1..=128), value_name = "N")]
    ngpus: Option<u8>,
    /// See --ngpus
    #[arg(short = 't', long, value_parser = value_parser!(u8).range(1..=128), value_name = "N")]
    nthreads: Option<u8>,
    /// Run CPU ranks on host memory, even if there are GPUs
    #[arg(long)]
    pub host: bool,

    /// The first size, such as 64K. A size is that of the largest buffer
    #[arg(short = 'b', long, value_parser = parse_size, default_value = "1K", value_name = "SIZE")]
    minbytes: usize,
    /// The last size
    #[arg(short = 'e', long, value_parser = parse_size, default_value = "32M", value_name = "SIZE")]
    maxbytes: usize,
    /// Multiply the size by this from row to row
    #[arg(short = 'f', long, value_parser = value_parser!(u32).range(2..), default_value = "2", value_name = "N")]
    stepfactor: u32,
    /// Add this to the size from row to row
    #[arg(short = 'i', long, value_parser = parse_size, conflicts_with = "stepfactor", value_name = "SIZE")]
    stepbytes: Option<usize>,
    /// Exactly these sizes, such as 1K,64K,1M
    #[arg(long, value_parser = parse_size, value_delimiter = ',', conflicts_with_all = ["minbytes", "maxbytes", "stepfactor", "stepbytes"])]
    sizes: Vec<usize>,

    /// Timed calls, or groups, in a round [default: as many as move 64 MiB, from 5 to 200]
    #[arg(long, value_parser = value_parser!(u32).range(1..), value_name = "N")]
    pub iters: Option<u32>,
    /// Untimed calls before each size
    #[arg(short = 'w', long = "warmup_iters", default_value = "5", value_name = "N")]
    pub warmups: u32,
    /// Rounds of each size. The median is reported
    #[arg(long, value_parser = value_parser!(u32).range(1..), default_value = "5", value_name = "N")]
    pub rounds: u32,
    /// Capture a round's calls in a CUDA graph, and launch it this often
    #[arg(short = 'G', long = "cudagraph", default_value = "0", value_name = "N")]
    pub graph_launches: u32,
    /// Be idle for this long before each round, in place of its untimed call
    #[arg(long, value_parser = value_parser!(u16).range(1..), value_name = "MILLISECONDS")]
    pub rest: Option<u16>,
    /// Check the results
    #[arg(short = 'c', long, action = ArgAction::Set, value_parser = clap::builder::BoolishValueParser::new(), default_value = "1", value_name = "0|1")]
    pub check: bool,
}

pub fn parse_size(text: &str) -> Result<usize> {
    Ok(parse_size::Config::new().with_binary().parse_size(text.trim())?.try_into()?)
}

pub fn progress_bar(rows: usize) -> Result<ProgressBar> {
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} rows, {elapsed}")?;
    Ok(ProgressBar::new(rows as u64).with_style(style).with_finish(ProgressFinish::AndClear))
}

impl Sweep {
    /// If nccl-tests' flags give them.
    fn ranks_per_process(&self) -> Option<usize> {
        self.ngpus.into_iter().chain(self.nthreads).map(usize::from).reduce(|gpus, threads| gpus * threads)
    }

    /// Whether ranks share a process.
    pub fn has_threads(&self) -> bool {
        self.threads || self.ranks_per_process() > Some(1)
    }

    pub fn sizes(&self) -> Result<Vec<usize>> {
        if !self.sizes.is_empty() {
            return Ok(self.sizes.clone());
        }
        let (first, last) = (self.minbytes, self.maxbytes);
        ensure!(first <= last, "--minbytes ({first}) is above --maxbytes ({last})");
        let next = |&size: &usize| match self.stepbytes {
            Some(step) => size.checked_add(step),
            None => Some(size.checked_mul(self.stepfactor as usize)?.max(1)),
        };
        let sizes = std::iter::successors(Some(first), next).take_while(|&size| size <= last);
        let sizes: Vec<_> = sizes.take(MAX_SIZES + 1).collect();
        ensure!(sizes.len() <= MAX_SIZES, "the sweep has over {MAX_SIZES} sizes: raise --stepbytes");
        Ok(sizes)
    }

    /// Starts the ranks, unless a launcher has started this process as one. `check` sees their number first.
    pub fn launch(
        &self,
        check: impl FnOnce(usize) -> Result<()>,
        rank: impl Fn(Worker, &Site) -> Result<()> + Sync,
    ) -> Result<()> {
        let start = |local_rank, worker| {
            let site = Site::of_rank(local_rank)?;
            ensure!(site.context().is_some() || self.graph_launches == 0, "--cudagraph needs a GPU");
            let _entered = site.enter()?;
            rank(worker, &site)
        };
        ranks::serve(|worker| start(worker.index, worker))?;
        let each = self.ranks_per_process();
        ensure!(
            each.is_none() || self.ranks.is_none(),
            "-g and -t give the ranks, and so does -n: nccl-tests' -n is --iters here"
        );
        // A launcher's job of one may be a shell, in which the user runs this.
        if let Some(launcher) = Launcher::from_environment()?.filter(|launcher| launcher.ranks > 1) {
            let ranks = launcher.ranks;
            ensure!(
                self.ranks.is_none() && !self.threads,
                "a launcher has started {ranks} ranks: leave out --ranks and --threads"
            );
            if self.host {
                // SAFETY: the process has one thread.
                unsafe { std::env::set_var("CUDA_VISIBLE_DEVICES", "") };
            }
            return in_threads(launcher, each.unwrap_or(1), |launcher| {
                start(launcher.local_rank, Worker::launched(launcher)?)
            });
        }

        let ranks = match self.ranks.map(usize::from).or(each) {
            Some(ranks) => ranks,
            None if self.host => 2,
            None => Device::all()?.len().max(2),
        };
        ensure!(
            ranks <= DENSE_RANKS,
            "that makes {ranks} ranks, but without a launcher there are at most {DENSE_RANKS}"
        );
        check(ranks)?;
        let (processes, threads) = if self.has_threads() { (1, ranks) } else { (ranks, 1) };
        let command = |_| {
            let mut command = ranks::local_command(threads)?;
            command.args(std::env::args_os().skip(1)).envs(self.host.then_some(("CUDA_VISIBLE_DEVICES", "")));
            Ok(command)
        };
        ranks::launch(
            UniqueId::fresh(false)?,
            (0..processes).map(command).collect::<Result<_>>()?,
            threads,
            ranks::Ending { limit: Duration::MAX, with_kills: false },
        )
    }
}

/// Makes `each` ranks of the one that a launcher has started.
fn in_threads(launcher: Launcher, each: usize, run: impl Fn(Launcher) -> Result<()> + Sync) -> Result<()> {
    let part = |at| Launcher {
        rank: launcher.rank * each + at,
        ranks: launcher.ranks * each,
        local_rank: launcher.local_rank * each + at,
        ..launcher
    };
    if each == 1 {
        return run(launcher);
    }
    // The others might wait for a rank that has failed, so it ends the process, as it would if it were alone.
    let run = |launcher: Launcher| {
        if let Err(error) = run(launcher) {
            eprintln!("allfold: rank {}: {error:#}", launcher.rank);
            std::process::exit(1)
        }
    };
    std::thread::scope(|scope| {
        (0..each).map(part).for_each(|launcher| _ = scope.spawn(move || run(launcher)))
    });
    Ok(())
}
