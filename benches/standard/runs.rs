//! Runs of `allfold bench` and of the probe.

use std::cell::OnceCell;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use allfold_cuda::Device;
use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::probe::{self, Findings};
use crate::report::Point;

pub const ALLFOLD: &str = env!("CARGO_BIN_EXE_allfold");
const BENCH: [&str; 3] = ["bench", "--json", "--out-of-place-only"];
/// A run takes seconds. One that stalls, in either library, fails its row and is named.
pub const TIME_LIMIT: &str = "5m";
pub const RANKS: [usize; 3] = [2, 4, 8];

#[derive(Clone, Copy)]
pub enum Need {
    Gpu,
    Mps,
    Nccl,
    Mpi,
    Baseline,
    Torch,
}

/// The libraries that allfold is compared with.
pub struct Peers {
    pub nccl: Option<PathBuf>,
    /// Another build of allfold.
    pub baseline: Option<PathBuf>,
    pub mpi: Option<String>,
    /// This build's own, for what runs in Python.
    pub library: Option<PathBuf>,
}

/// The points of most rows.
pub struct Grid {
    pub ranks: &'static [usize],
    pub sizes: &'static [usize],
    /// Those of groups, which lie on both sides of where the choice changes.
    pub small_sizes: &'static [usize],
    /// More flags for `allfold bench`.
    effort: &'static str,
}

impl Grid {
    pub const FULL: Self = Self {
        ranks: &RANKS,
        sizes: &[1 << 10, 64 << 10, 1 << 20, 16 << 20, 256 << 20],
        small_sizes: &[1 << 10, 4 << 10, 16 << 10, 20 << 10, 24 << 10, 32 << 10, 48 << 10, 64 << 10],
        effort: "--rounds 9",
    };
    pub const SMOKE: Self = Self {
        ranks: &[2],
        sizes: &[1 << 10, 8 << 10],
        small_sizes: &[1 << 10, 8 << 10],
        effort: "--rounds 1 --iters 1 -w 1",
    };

    pub fn flags(&self, sizes: &[usize]) -> String {
        format!("{} {}", sizes_flag(sizes), self.effort)
    }
}

pub fn sizes_flag(sizes: &[usize]) -> String {
    format!("--sizes {}", Vec::from_iter(sizes.iter().map(usize::to_string)).join(","))
}

pub struct Setting {
    pub peers: Peers,
    pub grid: Grid,
    gpus: usize,
    is_time_sliced: bool,
    probes: [OnceCell<Findings>; RANKS.len()],
}

/// A run of `allfold bench` in the making.
pub struct Run {
    label: String,
    command: Command,
}

impl Setting {
    pub fn new(peers: Peers, grid: Grid, gpus: &[Device]) -> Self {
        let is_time_sliced = gpus.first().is_some_and(|gpu| gpu.is_time_sliced());
        Self { peers, grid, gpus: gpus.len(), is_time_sliced, probes: Default::default() }
    }

    pub fn lacks(&self, need: Need) -> Option<&'static str> {
        match need {
            Need::Gpu | Need::Mps if self.gpus == 0 => Some("it needs a GPU"),
            Need::Mps if self.is_time_sliced && self.gpus < 8 => Some("it needs ci/with-mps"),
            Need::Nccl if self.peers.nccl.is_none() => Some("it needs the path of NVIDIA's libnccl.so.2"),
            Need::Mpi if self.peers.mpi.is_none() => Some("it needs --mpi"),
            Need::Baseline if self.peers.baseline.is_none() => Some("it needs --baseline"),
            Need::Torch if self.peers.library.is_none() => Some("it needs --library, and PyTorch"),
            _ => None,
        }
    }

    /// Ranks that share a GPU get the cap that NCCL needs to fit on it.
    fn variables(&self, ranks: usize) -> Vec<(&'static str, String)> {
        let sharers = ranks.div_ceil(self.gpus.max(1));
        let cap = (sharers > 1).then(|| ("NCCL_MAX_CTAS", (128 / sharers).to_string()));
        let all =
            [("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_IB_DISABLE", "1"), ("NCCL_MULTI_RANK_GPU_ENABLE", "1")];
        // The targets are for buffers of `cudaMalloc` under the defaults, whatever the caller has set.
        let defaults = [("NCCL_LEGACY_CUDA_REGISTER", "0"), ("ALLFOLD_IPC_CACHE_MIB", "0")];
        all.into_iter().chain(defaults).map(|(name, value)| (name, value.into())).chain(cap).collect()
    }

    fn bench(&self, label: &str, ranks: usize, flags: &str) -> Run {
        let mut command = Command::new("timeout");
        command
            .args(["--verbose", "--foreground", TIME_LIMIT, ALLFOLD])
            .args(BENCH)
            .args(flags.split_whitespace())
            .envs(self.variables(ranks));
        // Otherwise each check pays for fresh pages.
        command.env("GLIBC_TUNABLES", "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=0x400000000");
        Run { label: format!("{ranks} ranks{label}"), command }
    }

    pub fn alone(&self, label: &str, ranks: usize, flags: &str) -> Run {
        self.bench(label, ranks, &format!("-n {ranks} {flags}"))
    }

    pub fn beside_nccl(&self, label: &str, ranks: usize, flags: &str) -> Run {
        self.alone(label, ranks, flags).against(&self.peers.nccl)
    }

    /// Two pretended hosts with so many processes each.
    pub fn over_tcp(
        &self,
        label: &str,
        each: usize,
        flags: &str,
        variables: &[(&str, &str)],
    ) -> Result<Vec<Point>> {
        let rank = |rank: usize| {
            let mut run = self.bench(label, 2 * each, flags).against(&self.peers.nccl);
            // The port only names the job.
            let job = [
                ("WORLD_SIZE", 2 * each),
                ("LOCAL_WORLD_SIZE", 2 * each),
                ("MASTER_PORT", std::process::id() as usize % 60_000),
            ];
            let own = job.into_iter().chain([("RANK", rank), ("NCCL_HOSTID", rank / each)]);
            run.command
                .envs(variables.iter().copied())
                .envs(own.map(|(name, value)| (name, value.to_string())));
            run
        };
        let others = (1..2 * each)
            .map(|it| rank(it).command.stdout(Stdio::null()).spawn())
            .collect::<Result<Vec<_>, _>>()?;
        let points = rank(0).points();
        for mut other in others {
            ensure!(other.wait()?.success(), "a rank has failed");
        }
        points
    }

    pub fn beside_mpi(&self, flags: &str) -> Result<Run> {
        let ranks = std::thread::available_parallelism()?.get().clamp(2, 8);
        let mut command = Command::new("mpirun");
        command.args(
            "--allow-run-as-root --use-hwthread-cpus --bind-to hwthread --mca btl self,vader".split(' '),
        );
        command
            .args(["-n", &ranks.to_string(), ALLFOLD])
            .args(BENCH)
            .args(["--host", "--against"])
            .args(&self.peers.mpi);
        command.args(flags.split_whitespace()).env("NCCL_SOCKET_IFNAME", "lo");
        Ok(Run { label: format!("{ranks} ranks"), command })
    }

    pub fn probe(&self, ranks: usize) -> Result<&Findings> {
        let cell = &self.probes[RANKS.iter().position(|&it| it == ranks).context("a size of the grid")?];
        if cell.get().is_none() {
            _ = cell.set(probe::launch(ranks, self.peers.nccl.as_deref(), &self.variables(ranks))?);
        }
        cell.get().context("it was just set")
    }
}

impl Run {
    pub fn against(mut self, library: &Option<PathBuf>) -> Self {
        self.command.arg("--against").args(library);
        self
    }

    pub fn labelled(self, more: &str) -> Self {
        Self { label: self.label + more, ..self }
    }

    pub fn with(mut self, name: &str, value: &str) -> Self {
        self.command.env(name, value);
        self
    }

    pub fn without(mut self, name: &str) -> Self {
        self.command.env_remove(name);
        self
    }

    /// With no other library, `other` is 0.
    pub fn points(mut self) -> Result<Vec<Point>> {
        let output = self.command.stderr(Stdio::inherit()).output()?;
        ensure!(output.status.success(), "{:?} has failed", self.command);
        // NCCL may print its version first.
        let start = output.stdout.iter().position(|&byte| byte == b'{').unwrap_or(0);
        let document: Value = serde_json::from_slice(&output.stdout[start..])?;
        let point = |row: &Value| {
            let (figures, bytes) = (&row["out_of_place"], row["size"].as_u64()? as usize);
            let other = figures["against"]["time_us"].as_f64().unwrap_or(0.0);
            Some(Point { label: self.label.clone(), bytes, own: figures["time_us"].as_f64()?, other })
        };
        document["rows"]
            .as_array()
            .and_then(|rows| rows.iter().map(point).collect())
            .context("a row has no time")
    }
}
