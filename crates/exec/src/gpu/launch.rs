//! Sorts a step's tasks by the kernel that runs them, and launches those in order.

use allfold_cuda::Stream;
use allfold_kernels::{
    self as device, ANNOUNCES, HEARS, Kind, Offer, Protocol, Role, Rows, SAME_OFFSETS, ZERO_COPY,
};
use bytemuck::Zeroable;

use super::copy_engines::Passes;
use super::image::Image;
use super::series::{Series, SeriesKind};
use super::shape::all_pairs_shape;
use super::{Error, Executor, Job, ONE_WARP, Path, ZeroCopy, scratch_bytes};
use crate::{DataType, Task};

/// A launch in the making. It keeps its room when it is used again, so a lone call allocates nothing.
#[derive(Default)]
pub struct Launch {
    series: Series,
    claim: Option<device::Claim>,
    zero_copies: Image,
    copy_engines: Passes,
    all_pairs: Vec<device::AllPairs>,
    all_pairs_type: Option<DataType>,
    /// As in [`all_pairs_shape`].
    crowds: bool,
    pub(super) interpreted: Image,
    /// The event that each kernel records once it has started.
    pub(super) started: Option<usize>,
}

impl Launch {
    /// The sends and receives that surely fit in one launch.
    pub const MAX_TRANSFERS: usize = 256;

    /// Adds a job whose channels are the teams from `first_team` on. A team runs its tasks in order.
    /// The tasks of a launch must not reduce different types.
    pub fn add(&mut self, executor: &Executor, job: &Job, first_team: usize) {
        let Job { task, path } = job;
        match path {
            Path::ZeroCopy(call) => {
                let rule = if task.program.multicasts() { SAME_OFFSETS } else { 0 };
                self.add_zero_copy(executor, call, ANNOUNCES | HEARS | rule);
            }
            Path::CopyEngines(call) => {
                self.copy_engines.add(executor, call, &mut self.interpreted, first_team)
            }
            Path::Copies | Path::DirectResults(_) | Path::Continued => {}
        }
        if job.has_one_warp() {
            return self.interpreted.add_for_one_warp(
                task,
                executor.encode(task, job.role()),
                None,
                first_team,
            );
        }
        if task.class.traffic.is_straight_line() {
            self.all_pairs_type = task.arithmetic.map(|it| it.data_type);
            let has_one_hop = task.program.all_pairs().is_some_and(|it| !(it.reduces && it.gathers));
            self.crowds = executor.shares_gpu && task.class.protocol == Protocol::Ll128 && has_one_hop;
            return self.all_pairs.push(executor.encode_all_pairs(task, job.role()));
        }
        let (mut encoded, mut offers) = (executor.encode(task, job.role()), None);
        if let Path::DirectResults(output) = *path {
            encoded.trade = ANNOUNCES | HEARS;
            offers = Some(executor.encode_offers(task, [Offer::PRIVATE, output]).0);
        } else if task.program.multicasts() {
            let scratch = executor.scratch.expect("the ranks have multicast memory");
            let offer = |base| Offer { base, pitch: scratch_bytes(task.class) as u64, ..Offer::PRIVATE };
            offers = Some(executor.encode_offers(task, scratch.map(offer)).0);
        }
        self.interpreted.add(task, encoded, offers, first_team);
    }

    /// Adds a copy into a peer's window, with the address of the guard for that peer.
    pub fn add_put(&mut self, executor: &Executor, copy: &Task, guard: u64) {
        self.interpreted.add(
            copy,
            device::Task { scalar: guard, ..executor.encode(copy, Role::Put) },
            None,
            0,
        );
    }

    /// Makes each kernel from now on record a `cudaEvent_t` once it has started, or none.
    ///
    /// # Safety
    /// The event must be alive at those launches.
    pub unsafe fn record_starts(&mut self, event: Option<usize>) {
        (self.started, self.series.started) = (event, event);
    }

    /// `trade` is its part in the trade of offers.
    pub(super) fn add_zero_copy(&mut self, executor: &Executor, call: &ZeroCopy, trade: u8) {
        let role = if trade & ANNOUNCES != 0 { Role::Opening } else { Role::Other };
        let encoded = device::Task { trade: trade | ZERO_COPY, ..executor.encode(&call.task, role) };
        let (offers, claim) = executor.encode_offers(&call.task, call.offers.unwrap_or_default());
        self.zero_copies.add(&call.task, encoded, Some(offers), self.zero_copies.teams());
        self.claim = claim;
    }

    /// Like [`Self::submit`], but small all-pairs tasks stay behind, and go out with those that follow.
    ///
    /// # Safety
    /// As for [`Self::submit`], which must follow with the same executor and stream.
    pub unsafe fn defer(&mut self, executor: &Executor, blocks: usize, stream: Stream) -> Result<(), Error> {
        let kind = SeriesKind { data_type: self.all_pairs_type, rows: self.all_pairs.len(), blocks };
        // SAFETY: the caller vouches for everything.
        unsafe {
            if self.zero_copies.is_empty()
                && self.interpreted.is_empty()
                && self.all_pairs.iter().all(Series::takes)
            {
                self.series.add(kind, &mut self.all_pairs, executor, stream)
            } else {
                self.submit(executor, blocks, stream)
            }
        }
    }

    /// Launches what was deferred, and then the tasks in at most `blocks` blocks. It empties the launch.
    ///
    /// # Safety
    /// The executor's context must be current, and the stream must follow the earlier work of every
    /// executor that has a task here. Those executors and the tasks' buffers must outlive the kernel.
    pub unsafe fn submit(&mut self, executor: &Executor, blocks: usize, stream: Stream) -> Result<(), Error> {
        // SAFETY: the caller vouches for everything. A rank with a claim is its process's only one.
        unsafe {
            self.series.submit(executor, stream)?;
            self.claim.take().map(|it| executor.kernels.claim.launch(ONE_WARP, stream, &it)).transpose()?;
            self.zero_copies.submit(executor, blocks, stream, self.started)?;
            self.copy_engines.submit(executor, blocks, stream, self.started)?;
            self.submit_all_pairs(executor, blocks, stream)?;
            self.interpreted.submit(executor, blocks, stream, self.started)
        }
    }

    unsafe fn submit_all_pairs(
        &mut self,
        executor: &Executor,
        blocks: usize,
        stream: Stream,
    ) -> Result<(), Error> {
        // Only ranks whose calls differ have tasks for both kernels.
        for (kind, is_ring) in [(Kind::AllPairs, false), (Kind::Ring, true)] {
            let calls = || self.all_pairs.iter().filter(|it| (it.neighbours != 0) == is_ring);
            let Some(channels) = calls().map(|it| usize::from(it.task.channels)).max() else { continue };
            let mut argument = Rows::zeroed();
            argument.iter_mut().zip(calls()).for_each(|(row, call)| *row = *call);
            let shape = all_pairs_shape(channels, 1, calls().count(), blocks, self.crowds);
            let kernel = executor.kernels.get(kind, self.all_pairs_type);
            // SAFETY: the caller vouches for everything that the tasks address.
            unsafe { kernel.launch_recording(shape, stream, self.started, &argument) }?;
        }
        self.all_pairs.clear();
        Ok(())
    }
}
