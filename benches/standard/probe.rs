//! What `allfold bench` does not measure: init, memory, the CPU's time in a call, and plain copies. Times are in µs.

use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use allfold::{DataType, Location, Memory, UniqueId};
use allfold_cuda::{Context, Module, PinnedRange, Shape, Stream};
use allfold_harness::ranks::{self, Ending, Worker};
use allfold_harness::{Buffer, Case, Counting, Endpoint, Library, Operation, Operator, Site, median};
use anyhow::{Context as _, Result, ensure};
use serde::{Deserialize, Serialize};

const MIB: usize = 1 << 20;
const LARGEST: usize = 2560 * MIB;
const EMPTY_KERNEL: &[u8] =
    b".version 7.0\n.target sm_70\n.address_size 64\n.entry empty(.param .u64 a) { ret; }\n\0";

#[derive(Default, Serialize, Deserialize)]
pub struct Findings {
    /// allfold, and then NCCL.
    pub libraries: Vec<Footprint>,
    pub call: f64,
    pub allocations: usize,
    pub empty_launch: f64,
    /// Of 256 MiB.
    pub device_copy: f64,
    /// Of 64 MiB, to pinned memory and then back.
    pub copy_down_and_up: f64,
}

#[derive(Serialize, Deserialize)]
pub struct Footprint {
    /// Until the first all-reduce has ended.
    pub init: f64,
    /// For each rank, after every kind of call and one of 2.5 GiB.
    pub mebibytes: f64,
}

/// What the rank does. Both libraries run in its process, so a rank that is stopped tells which has held it up.
static STAGE: Mutex<String> = Mutex::new(String::new());

fn begin(stage: impl Into<String>) {
    *STAGE.lock().expect("nothing panics under this lock") = stage.into();
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

pub fn launch(ranks: usize, nccl: Option<&Path>, variables: &[(&str, String)]) -> Result<Findings> {
    let file = tempfile::NamedTempFile::new()?;
    let command = |_| {
        let mut command = ranks::local_command(1)?;
        command.arg(file.path()).args(nccl).envs(variables.iter().cloned());
        Ok(command)
    };
    let ending = Ending { limit: Duration::from_secs(60), with_kills: false };
    ranks::launch(UniqueId::fresh(false)?, (0..ranks).map(command).collect::<Result<_>>()?, 1, ending)?;
    Ok(serde_json::from_reader(file)?)
}

/// One rank's part.
pub fn serve(worker: Worker) -> Result<()> {
    let rank = worker.index;
    ranks::on_stop(0, move || {
        // In one piece, since all ranks write at once.
        let line =
            format!("rank {rank} is stopped in {}\n", STAGE.lock().expect("nothing panics under this lock"));
        eprint!("{line}")
    });
    begin("CUDA's start");
    let (mut arguments, site) = (std::env::args().skip(1), Site::of_rank(worker.index)?);
    let (file, nccl) = (arguments.next().context("a file")?, arguments.next());
    let (_entered, (context, stream)) = (site.enter()?, site.gpu().context("a GPU")?);
    let buffers = [site.allocate(LARGEST)?, site.allocate(LARGEST)?];
    let (mut probe, mut findings) =
        (Probe { worker, site: &site, context, stream, buffers }, Findings::default());

    let nccl = nccl.map(|path| Library::load(path.as_ref())).transpose()?;
    let mut peers = Vec::new();
    for (library, name) in [Library::ALLFOLD].into_iter().chain(nccl).zip(["allfold", "NCCL"]) {
        let (footprint, endpoint) = probe.start(&library, name)?;
        findings.libraries.push(footprint);
        peers.push((library, endpoint));
    }
    begin("the timing of allfold's calls and of copies");
    probe.time_launches(peers[0].1, &mut findings)?;
    if probe.worker.index == 0 {
        probe.time_copies(&mut findings)?;
        std::fs::write(file, serde_json::to_string(&findings)?)?;
    }
    probe.worker.barrier()?;
    begin("the end of the communicators");
    // SAFETY: each communicator is its library's.
    peers.iter().try_for_each(|(library, endpoint)| unsafe { library.destroy(endpoint.comm) })
}

struct Probe<'a> {
    worker: Worker,
    site: &'a Site,
    context: Context,
    stream: Stream,
    buffers: [Buffer; 2],
}

fn microseconds(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    work().map(|()| start.elapsed().as_secs_f64() * 1e6)
}

impl Probe<'_> {
    fn case(&self, operation: Operation, bytes: usize) -> Case {
        let (ranks, data_type, operator) = (self.worker.workers, DataType::F32, Operator::Sum);
        Case { operation, ranks, count: bytes / 4, data_type, operator, seed: 0, rank_order: false }
    }

    fn call(&self, library: &Library, endpoint: Endpoint, case: &Case) -> Result<()> {
        // SAFETY: the buffers hold the largest case.
        unsafe { library.call(case, 0, endpoint, self.buffers[0].at(0), self.buffers[1].at(0)) }
    }

    fn await_idle_ranks(&mut self) -> Result<()> {
        self.site.synchronize().and_then(|()| self.worker.barrier())
    }

    fn free_memory(&mut self) -> Result<usize> {
        self.await_idle_ranks()?;
        let free = self.context.free_memory()?;
        self.worker.barrier().map(|()| free)
    }

    fn start(&mut self, library: &Library, name: &str) -> Result<(Footprint, Endpoint)> {
        begin(format!("{name}'s init and first call"));
        let (first, rank, ranks) =
            (self.case(Operation::ALL_REDUCE, 1024), self.worker.index, self.worker.workers);
        self.site.write(&self.buffers[0], 0, &first.input(rank))?;
        self.site.write(&self.buffers[1], 0, &[0xa5; 1024])?;
        let (before, start) = (self.free_memory()?, Instant::now());
        let comm = library.join(library.share_id(&mut self.worker.bootstrap, rank == 0)?, rank, ranks)?;
        let endpoint = Endpoint { comm, rank, stream: self.site.stream() };
        self.call(library, endpoint, &first).and_then(|()| self.site.synchronize())?;
        let init = self.worker.bootstrap.all_gather(start.elapsed())?.into_iter().max().unwrap_or_default();
        ensure!(
            first.wrong(rank, &self.site.read(&self.buffers[1], 0, 1024)?) == 0,
            "the first sum is wrong"
        );

        begin(format!("{name}'s calls of every kind"));
        for operation in Operation::shared(0, 1) {
            [1024, MIB, 32 * MIB]
                .iter()
                .try_for_each(|&bytes| self.call(library, endpoint, &self.case(operation, bytes)))?;
        }
        self.call(library, endpoint, &self.case(Operation::ALL_REDUCE, LARGEST))?;
        let sharers = ranks.div_ceil(allfold_cuda::Device::all()?.len());
        let mebibytes = before.saturating_sub(self.free_memory()?) as f64 / (MIB * sharers) as f64;
        Ok((Footprint { init: init.as_secs_f64() * 1e6, mebibytes }, endpoint))
    }

    /// A batch is short enough for the driver's queue, so that no launch waits for the GPU.
    fn time_launches(&mut self, endpoint: Endpoint, findings: &mut Findings) -> Result<()> {
        const BATCH: u32 = 100;
        // SAFETY: it is PTX for sm_70.
        let empty = unsafe { Module::load(self.context, EMPTY_KERNEL) }?.function("empty")?;
        let (case, shape) = (
            self.case(Operation::ALL_REDUCE, 1024),
            Shape { blocks: 1, rows: 1, threads: 32, shared_bytes: 0 },
        );
        let (mut calls, mut launches) = (Vec::new(), Vec::new());
        for _ in 0..31 {
            self.await_idle_ranks()?;
            let before = ALLOCATOR.allocations();
            let time =
                microseconds(|| (0..BATCH).try_for_each(|_| self.call(&Library::ALLFOLD, endpoint, &case)))?;
            findings.allocations += ALLOCATOR.allocations() - before;
            calls.push(time);
            self.await_idle_ranks()?;
            // SAFETY: the kernel does nothing.
            let launch = || unsafe { empty.launch(shape, self.stream, &0u64) };
            launches.push(microseconds(|| Ok((0..BATCH).try_for_each(|_| launch())?))?);
        }
        [findings.call, findings.empty_launch] =
            [calls, launches].map(|times| median(times) / f64::from(BATCH));
        self.await_idle_ranks()
    }

    fn time_copies(&self, findings: &mut Findings) -> Result<()> {
        const COPIES: u32 = 10;
        let host = Memory::new(Location::Host, 64 * MIB)?;
        // SAFETY: the memory outlives the pin.
        let pinned = unsafe { PinnedRange::new(self.context, host.as_ptr(), 64 * MIB) }?;
        let copy = |to, from, bytes| {
            // SAFETY: all three ranges hold that many bytes, and outlive the wait.
            let copies = || (0..COPIES).try_for_each(|_| unsafe { self.stream.copy(to, from, bytes) });
            let times =
                (0..3).map(|_| microseconds(|| Ok(copies().and_then(|()| self.stream.synchronize())?)));
            times.collect::<Result<_>>().map(|times| median(times) / f64::from(COPIES))
        };
        let [first, second] = [0, 1].map(|at| self.buffers[at].at(0) as u64);
        findings.device_copy = copy(second, first, 256 * MIB)?;
        findings.copy_down_and_up =
            copy(pinned.address(), first, 64 * MIB)? + copy(first, pinned.address(), 64 * MIB)?;
        Ok(())
    }
}
