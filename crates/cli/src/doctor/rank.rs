//! What a worker does as a rank: it joins, runs all-reduces, and compares every element with a reference.

use std::sync::Mutex;

use allfold::{
    AbortHandle, Builder, Call, CollConfig, Collective, Communicator, DataType, Location, UniqueId,
};
use allfold_cuda::Device;
use allfold_harness::{Buffer, Case, Operation, Operator, Site};
use anyhow::{Context, Result, ensure};
use log::{Level, LevelFilter, Log, Metadata, Record};
use serde::{Deserialize, Serialize};

/// In elements. Small and large calls use different algorithms and protocols.
const COUNTS: [usize; 2] = [1 << 8, 1 << 18];
const LARGEST: usize = 4 * COUNTS[1];
/// LL128 takes a line of 128 bytes to arrive whole. A link on which that fails only now and then shows under load, so each
/// of its algorithms makes this many calls of this many elements, each with new data.
const STRESS: (usize, usize) = (4, 1 << 18);
/// The detail of a link that has passed.
pub const CORRECT: &str = "all-reduces of 1 KiB and 1 MiB are correct";

static ABORT: Mutex<Option<AbortHandle>> = Mutex::new(None);
static WARNINGS: Mutex<Vec<String>> = Mutex::new(Vec::new());
const UNPOISONED: &str = "nothing panics under this lock";

/// One rank's part in a test.
#[derive(Serialize, Deserialize)]
pub struct Part {
    pub id: UniqueId,
    pub rank: usize,
    pub ranks: usize,
    pub gpu: Option<usize>,
    /// Whether it stresses NVLS in place of LL128.
    pub is_of_nvls: bool,
}

/// What a rank has found, beside correct sums.
#[derive(Serialize, Deserialize)]
pub struct Outcome {
    /// The library's.
    pub warnings: Vec<String>,
    /// Whether all ranks could map each other's memory. Between GPUs that is P2P.
    pub is_direct: bool,
    pub has_stressed_ll128: bool,
    pub has_stressed_nvls: bool,
}

impl Part {
    pub fn play(&self) -> Result<Outcome> {
        let Self { id, rank, ranks, gpu, .. } = *self;
        let site = site(gpu)?;
        let _entered = site.enter()?;
        let communicator = join(id, rank, ranks, gpu)?;

        let (collective, plain) = (Collective::AllReduce, site.allocate(2 * LARGEST)?);
        let sum = |memory: &Buffer, data_type, count, seed, wish| {
            let (operation, operator) = (Operation::Collective(collective), Operator::Sum);
            let case = Case { operation, ranks, count, data_type, operator, seed, rank_order: false };
            site.write(memory, 0, &case.input(rank))?;
            // An earlier test may have left the right answer there.
            site.write(memory, LARGEST, &vec![0; case.part_bytes()])?;
            let call = Call::collective(collective, memory.at(0), memory.at(LARGEST), count, data_type);
            // SAFETY: the site keeps the stream, and the memory holds the elements until the wait below has ended.
            unsafe { communicator.run_raw(&call.stream(site.stream()).config(wish)) }?;
            communicator.synchronize()?;
            let wrong = case.wrong(rank, &site.read(memory, LARGEST, case.part_bytes())?);
            ensure!(wrong == 0, "data is corrupted: {wrong} of {count} elements are wrong on rank {rank}");
            Ok(())
        };
        COUNTS
            .into_iter()
            .try_for_each(|count| sum(&plain, DataType::U32, count, 1, CollConfig::default()))?;

        let ((calls, count), configs) = (STRESS, communicator.configs(collective).2);
        let in_ll128 = Vec::from_iter(
            configs.iter().filter(|it| ranks > 1 && it.names()[1] == "LL128" && !self.is_of_nvls),
        );
        for (&&config, seed) in in_ll128.iter().flat_map(|config| std::iter::repeat_n(config, calls)).zip(2..)
        {
            sum(&plain, DataType::U32, count, seed, CollConfig::only(config))
                .with_context(|| format!("in {config}"))?;
        }
        let nvls = configs.iter().find(|it| self.is_of_nvls && it.names()[0] == "NVLS");
        if let Some(&config) = nvls {
            let window = communicator.window::<u8>(2 * LARGEST)?;
            let in_window = Buffer::new(window.as_ptr() as u64, 2 * LARGEST, Box::new(()));
            for (memory, place) in [(&plain, "through its scratch"), (&in_window, "on a window")] {
                for (data_type, seed) in [DataType::F32, DataType::F16, DataType::Bf16].into_iter().zip(2..) {
                    sum(memory, data_type, count, seed, CollConfig::only(config))
                        .with_context(|| format!("in NVLS {place}, of {data_type:?}"))?;
                }
            }
        }
        let warnings = std::mem::take(&mut *WARNINGS.lock().expect(UNPOISONED));
        Ok(Outcome {
            warnings,
            is_direct: communicator.maps_windows(),
            has_stressed_ll128: !in_ll128.is_empty(),
            has_stressed_nvls: nvls.is_some(),
        })
    }
}

pub fn site(gpu: Option<usize>) -> Result<Site> {
    let context = |gpu: usize| anyhow::Ok(Device::all()?.get(gpu).context("the GPU is gone")?.context()?);
    Site::new(gpu.map(context).transpose()?)
}

pub fn join(id: UniqueId, rank: usize, ranks: usize, gpu: Option<usize>) -> Result<Communicator> {
    let builder = Builder::new(id, rank, ranks, gpu.map_or(Location::Host, Location::Gpu))?;
    *ABORT.lock().expect(UNPOISONED) = Some(builder.abort_handle());
    Ok(builder.join()?)
}

/// Ends the waits of the latest test.
pub fn abort() {
    ABORT.lock().expect(UNPOISONED).iter().for_each(AbortHandle::abort);
}

pub fn collect_warnings() {
    struct Collector;

    impl Log for Collector {
        fn enabled(&self, metadata: &Metadata) -> bool {
            metadata.level() <= Level::Warn
        }

        fn log(&self, record: &Record) {
            WARNINGS.lock().expect(UNPOISONED).push(record.args().to_string());
        }

        fn flush(&self) {}
    }

    _ = log::set_logger(&Collector);
    log::set_max_level(LevelFilter::Warn);
}
