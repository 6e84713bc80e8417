//! Tells a profiler plugin and Nsight of a rank's calls. With neither, a call costs two comparisons.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use allfold_exec::gpu::TEAMS_PER_BLOCK;
use allfold_plan::Collective;
use allfold_plugins::Job;
use allfold_plugins::profiler::{Call, Events, Profiler};
use smallvec::SmallVec;

use crate::op::signature;
use crate::op::work::{Operation, Work};
use crate::select::{Mapped, Request, Selector};

pub struct Observers {
    rank: usize,
    /// The most blocks in one kernel.
    ctas: usize,
    profiler: Option<Profiler>,
    /// Whether a tool listens to NVTX.
    marks: bool,
    /// The calls of each collective so far.
    numbers: [AtomicU64; Collective::COUNT],
}

/// It lasts until a GPU rank's calls are on their streams, or a host rank's have ended.
pub struct Span<'a> {
    _events: Option<Events<'a>>,
    is_marked: bool,
}

impl Observers {
    pub fn new(job: Job, ctas: usize) -> Self {
        let marks = std::env::var_os("NVTX_INJECTION64_PATH").is_some();
        Self { rank: job.rank, ctas, profiler: Profiler::load(job).ok(), marks, numbers: Default::default() }
    }

    #[inline]
    pub fn observe<'a>(&'a self, selector: &Selector, works: &[Work]) -> Option<Span<'a>> {
        (self.marks || self.profiler.is_some()).then(|| self.begin(selector, works))
    }

    #[cold]
    #[inline(never)]
    fn begin<'a>(&'a self, selector: &Selector, works: &[Work]) -> Span<'a> {
        if self.marks {
            let call = match *works {
                [Work { operation: Operation::Collective(_), signature, .. }] => {
                    signature::describe(signature)
                }
                [Work { operation: operation @ Operation::Signals(..), .. }] => operation.name().into(),
                [work] => format!("{} of {} bytes", work.operation.name(), work.bytes),
                _ => format!("group of {} calls", works.len()),
            };
            nvtx::range_push!("allfold rank {}: {call}", self.rank);
        }
        let events = self.profiler.as_ref().map(|profiler| {
            let calls: SmallVec<[_; 1]> =
                works.iter().filter_map(|work| self.describe(selector, work)).collect();
            profiler.start(calls.into_iter(), works[0].capture.is_some())
        });
        Span { _events: events, is_marked: self.marks }
    }

    /// A profiler has no events for one-sided calls.
    fn describe(&self, selector: &Selector, work: &Work) -> Option<Call> {
        let Work { operation, input, output, bytes, data_type, .. } = *work;
        let (other, collective) = match operation {
            Operation::Transfer(peer, _) => (peer, None),
            Operation::Access(..) | Operation::Signals(..) => return None,
            Operation::Collective(collective) => {
                let names = selector.config_of(collective, work).names();
                let [algorithm, protocol] = names.map(|name| lasting(name.to_uppercase()));
                let number = self.numbers[collective.index()].fetch_add(1, Ordering::Relaxed);
                (collective.root().unwrap_or(0), Some((number, algorithm, protocol)))
            }
        };
        let channels = selector.select(&Request::of(work, Mapped::default())).schedule.partition.channels();
        let (initial, rest) = signature::TYPES[data_type as usize].split_at(1);
        Some(Call {
            function: lasting(operation.name().into()),
            data_type: lasting(format!("nccl{}{rest}", initial.to_uppercase())),
            count: bytes / data_type.size(),
            input,
            output,
            other,
            stream: work.stream.as_raw(),
            blocks: channels.min(work.ctas(self.ctas)) as u8,
            warps: TEAMS_PER_BLOCK as u8,
            tag: work.tag,
            collective,
        })
    }
}

impl Drop for Span<'_> {
    fn drop(&mut self) {
        if self.is_marked {
            nvtx::range_pop!();
        }
    }
}

/// There are a few dozen names, and each is kept for good.
fn lasting(name: String) -> &'static CStr {
    static NAMES: Mutex<BTreeMap<String, &CStr>> = Mutex::new(BTreeMap::new());
    let mut names = NAMES.lock().expect("nothing panics under this lock");
    names
        .entry(name)
        .or_insert_with_key(|name| Box::leak(CString::new(name.as_str()).expect("a plain name").into()))
}
