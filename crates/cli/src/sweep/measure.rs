//! One rank's part in timing and checking a case.
//!
//! A round is timed on the CPU, from the first call until the stream is idle, and counts as long as
//! the slowest rank took. The contenders take turns round by round, so that they see the same machine.

use std::time::{Duration, Instant};

use allfold_cuda::Graph;
use allfold_harness::ranks::Worker;
use allfold_harness::{Buffer, Case, Site, median};
use anyhow::Result;

use super::Sweep;

/// Makes a case's call from each input to its output, as one group. They hold it until the site is idle.
pub type Contender<'a> = Box<dyn Fn(&Case, &[(*const u8, *mut u8)]) -> Result<()> + 'a>;

/// Where the calls of one iteration lie in the buffers.
#[derive(Clone, Copy)]
pub struct Layout {
    /// The calls, each on a part of its own.
    pub calls: usize,
    /// The elements by which each part misses an aligned address.
    pub unalign: usize,
}

impl Layout {
    pub const LONE_CALL: Self = Self { calls: 1, unalign: 0 };

    /// That of `cudaMalloc`.
    const ALIGNMENT: usize = 256;

    /// Saturates, so that an absurd size fails in its allocation.
    fn offset(self, case: &Case, call: usize) -> usize {
        let pitch = size(case).div_ceil(Self::ALIGNMENT).saturating_mul(Self::ALIGNMENT);
        pitch.saturating_mul(call).saturating_add(self.unalign * case.data_type.size())
    }

    /// The bytes that each buffer needs.
    pub fn bytes(self, case: &Case) -> usize {
        self.offset(case, self.calls - 1).saturating_add(size(case))
    }
}

/// One contender's result for one placement.
#[derive(Clone, Copy)]
pub struct Timing {
    pub microseconds: f64,
    /// Wrong elements on all ranks, if they were checked.
    pub wrong: Option<usize>,
}

pub struct Bench<'a> {
    options: &'a Sweep,
    layout: Layout,
    worker: Worker,
    site: &'a Site,
    input: Buffer,
    output: Buffer,
}

/// The bytes of the largest buffer on any rank.
pub fn size(case: &Case) -> usize {
    let parts = (0..case.ranks).map(|rank| case.parts(rank)).map(|(input, output)| input.max(output));
    parts.max().unwrap_or(0) * case.part_bytes()
}

impl<'a> Bench<'a> {
    /// The buffers must hold the largest case in that layout.
    pub fn new(
        options: &'a Sweep,
        layout: Layout,
        worker: Worker,
        site: &'a Site,
        [input, output]: [Buffer; 2],
    ) -> Self {
        Self { options, layout, worker, site, input, output }
    }

    pub fn barrier(&mut self) -> Result<()> {
        self.worker.barrier()
    }

    /// `in_place` has the offsets of the input and the output. Every rank gets the same timings, by contender.
    pub fn measure(
        &mut self,
        case: &Case,
        in_place: Option<(usize, usize)>,
        contenders: &[Contender],
    ) -> Result<Vec<Timing>> {
        let Self { options, layout, site, ref mut worker, .. } = *self;
        let (from, to) = in_place.unwrap_or_default();
        let source = if in_place.is_some() { &self.output } else { &self.input };
        let offsets = (0..layout.calls).map(|call| layout.offset(case, call));
        let buffers = |offset| (source.at(offset + from).cast_const(), self.output.at(offset + to));
        let buffers: &[_] = &offsets.clone().map(buffers).collect::<Vec<_>>();
        let calls = options.iters.unwrap_or(((64 << 20) / layout.bytes(case).max(1)).clamp(5, 200) as u32);

        let mut batches = Vec::new();
        for contender in contenders {
            let call = move || contender(case, buffers);
            worker.barrier()?;
            (0..options.warmups).try_for_each(|_| call())?;
            site.synchronize()?;
            worker.barrier()?;
            batches.push((Batch::new(options, site, 1, call)?, Batch::new(options, site, calls, call)?));
        }

        let mut wrong = vec![None; batches.len()];
        for ((one, _), wrong) in batches.iter().zip(&mut wrong).filter(|_| options.check) {
            let output_bytes = case.parts(worker.index).1 * case.part_bytes();
            // Each call of a group has other data, so that it shows if two are mixed up.
            let parts = (case.seed..).map(|seed| Case { seed, ..*case }).zip(offsets.clone());
            for (case, offset) in parts.clone() {
                site.write(&self.output, offset + to, &vec![0xa5; output_bytes])?;
                site.write(source, offset + from, &case.input(worker.index))?;
            }
            worker.barrier()?;
            one.run(1)?;
            let mut own = 0;
            for (case, offset) in parts {
                own += case.wrong(worker.index, &site.read(&self.output, offset + to, output_bytes)?);
            }
            *wrong = Some(worker.bootstrap.all_gather(own)?.into_iter().sum());
        }

        let launches = options.graph_launches.max(1);
        let mut rounds = vec![Vec::new(); batches.len()];
        for _ in 0..options.rounds {
            for ((one, all), rounds) in batches.iter().zip(&mut rounds) {
                options.rest.inspect(|&it| std::thread::sleep(Duration::from_millis(it.into())));
                worker.barrier()?;
                // Ranks leave a call closer together than they leave the barrier.
                options.rest.is_none().then(|| one.run(1)).transpose()?;
                let start = Instant::now();
                all.run(launches)?;
                let slowest =
                    worker.bootstrap.all_gather(start.elapsed())?.into_iter().max().unwrap_or_default();
                let timed = f64::from(calls) * f64::from(launches) * layout.calls as f64;
                rounds.push(slowest.as_secs_f64() * 1e6 / timed);
            }
        }
        Ok(rounds
            .into_iter()
            .zip(wrong)
            .map(|(rounds, wrong)| Timing { microseconds: median(rounds), wrong })
            .collect())
    }
}

/// Calls that are made one after another, or captured once and launched as a graph.
struct Batch<'a, Call> {
    site: &'a Site,
    calls: u32,
    call: Call,
    graph: Option<Graph>,
}

impl<'a, Call: Fn() -> Result<()>> Batch<'a, Call> {
    fn new(options: &Sweep, site: &'a Site, calls: u32, call: Call) -> Result<Self> {
        let capture =
            |(context, stream)| Graph::capture(context, stream, || (0..calls).try_for_each(|_| call()));
        let graph = site.gpu().filter(|_| options.graph_launches > 0).map(capture).transpose()?;
        Ok(Self { site, calls, call, graph })
    }

    fn run(&self, times: u32) -> Result<()> {
        for _ in 0..times {
            match self.graph.as_ref().zip(self.site.gpu()) {
                // SAFETY: the buffers outlive the batch, and the stream is idle before this returns.
                Some((graph, (_, stream))) => unsafe { graph.launch(stream) }?,
                None => (0..self.calls).try_for_each(|_| (self.call)())?,
            }
        }
        self.site.synchronize()
    }
}
