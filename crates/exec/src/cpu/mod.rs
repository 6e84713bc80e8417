//! The CPU executor. It speaks the Simple protocol, and takes a task's channels in turn, a stage at a time.
//!
//! Nothing in it waits: a task advances as far as its links allow, so one thread can drive many ranks.
//!
//! The slots of a call's first slice have its op tag. One with another op tag is left alone, so the task never ends by
//! itself, and the ranks' watchdogs say what differs.

mod backoff;
mod copier;
mod elements;
mod fragments;
mod norm;
mod reduce;
mod stage;

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use allfold_kernels::{Connector, End, OpTag, SliceLabel};
use allfold_plan::Loop;
use allfold_transports::{BufferClass, Layout};
use smallvec::SmallVec;

pub use self::backoff::Backoff;
use self::copier::Copier;
pub use self::fragments::{Envelope, Fragments};
pub use self::norm::normalise;
use crate::{Program, Task};

/// A task under way.
pub struct Run<'a> {
    /// With the program of the current pass.
    task: Task<'a>,
    whole: &'a Program,
    later_passes: Range<usize>,
    /// Those that are not done with the pass.
    channels: SmallVec<[Channel; 4]>,
    /// As from [`OpTag::clash`], once data of another call has come.
    pub clash: Option<u64>,
}

/// Where a channel stands.
struct Channel {
    first_connector: usize,
    slice: usize,
    at: Position,
}

/// The next stage of a plan.
#[derive(Clone, Copy, Default)]
struct Position {
    in_loop: usize,
    round: usize,
    stage: usize,
}

impl Position {
    /// `None` after the last stage.
    fn next(self, loops: &[Loop]) -> Option<Self> {
        let Self { in_loop, round, stage } = self;
        if stage + 1 < loops[in_loop].stages.len() {
            Some(Self { stage: stage + 1, ..self })
        } else if round + 1 < loops[in_loop].rounds {
            Some(Self { in_loop, round: round + 1, stage: 0 })
        } else {
            (in_loop + 1 < loops.len()).then_some(Self { in_loop: in_loop + 1, round: 0, stage: 0 })
        }
    }
}

impl<'a> Run<'a> {
    #[inline]
    pub fn new(task: Task<'a>) -> Self {
        Self {
            task,
            whole: task.program,
            later_passes: 0..task.program.passes(),
            channels: SmallVec::new(),
            clash: None,
        }
    }

    #[inline]
    fn begin_pass(&mut self) {
        let Some(program) = self.later_passes.find_map(|number| self.whole.pass(number)) else { return };
        self.task.program = program;
        for channel in 0..self.task.partition.channels {
            let first_connector = self.task.first_connector(channel);
            self.channels.push(Channel { first_connector, slice: channel, at: Position::default() });
        }
    }

    pub fn is_done(&self) -> bool {
        self.channels.is_empty() && self.later_passes.is_empty()
    }
}

/// A host rank's ends of its links.
pub struct Executor {
    connectors: Vec<Connector>,
    /// By connector.
    copiers: Vec<Copier>,
}

impl Executor {
    /// # Safety
    /// The connectors must address host memory that outlives the executor.
    pub unsafe fn new(connectors: Vec<Connector>) -> Self {
        Self { copiers: vec![Copier::default(); connectors.len()], connectors }
    }

    /// Fills in pairs of connectors that have not been used yet.
    ///
    /// # Safety
    /// As for [`Self::new`].
    pub unsafe fn connect(&mut self, pairs: &[(usize, [Connector; 2])]) {
        Layout::fill(&mut self.connectors, pairs);
    }

    /// Runs the next stage of each channel whose slots are there, and says whether it got on.
    ///
    /// # Safety
    /// The task's buffers must be valid host memory, and its buffer class must be one of this rank's.
    pub unsafe fn advance(&mut self, run: &mut Run) -> bool {
        let mut advanced = run.channels.is_empty();
        if advanced {
            run.begin_pass();
        }
        let Task { program, class, ref partition, op_tag, .. } = run.task;
        run.channels.retain_mut(|Channel { first_connector, slice, at }| {
            let Position { in_loop, round, stage: number } = *at;
            let stage = &program.plan.loops[in_loop].stages[number];
            let of_stage = &program.stage_connectors[in_loop][number][..];
            let connectors = || of_stage.iter().copied();
            let channel = &mut self.connectors[*first_connector..];
            let (bytes, slots) = (class.op_tag_bytes + partition.bytes(0, *slice), class.queues.slots);
            if !connectors().all(|connector| has_slot(&mut channel[connector], slots)) {
                return true;
            }
            for connector in connectors().map(|it| &channel[it]) {
                // A sender's counter is then its own by the time that the data is written.
                if connector.sends() {
                    prefetch::<true>(connector.post, 1);
                } else {
                    prefetch::<false>(slot(connector, class), bytes);
                }
            }
            if *slice == 0
                && class.op_tag_bytes > 0
                && let Some(clash) =
                    connectors().find_map(|connector| take_op_tag(&channel[connector], class, op_tag))
            {
                run.clash = Some(clash);
                return true;
            }
            // SAFETY: the caller vouches for the buffers, and the slots are ours until they are released.
            unsafe {
                stage::run(&run.task, stage, round, *slice, channel, &mut self.copiers[*first_connector..])
            };
            let label = || SliceLabel {
                element: run.task.arithmetic.map_or(0, |it| it.data_type.code()),
                is_last: ((*slice + 1) * partition.slice >= partition.stride).into(),
                channels: partition.channels as u16,
                digest: (op_tag.0 >> 32) as u32,
            };
            connectors().for_each(|connector| release(&mut channel[connector], slots, bytes, label));
            let senders = connectors().map(|it| &channel[it]).filter(|it| it.sends());
            senders.for_each(|connector| prefetch::<true>(slot(connector, class), bytes));
            advanced = true;
            if let Some(next) = at.next(&program.plan.loops) {
                *at = next;
                return true;
            }
            (*at, *slice) = (Position::default(), *slice + partition.channels);
            // An empty call has one slice too, so that an empty send is a message.
            *slice * partition.slice < partition.stride
        });
        advanced
    }
}

/// No chunk has more `bytes` in the slice.
fn release(connector: &mut Connector, slots: usize, bytes: usize, label: impl Fn() -> SliceLabel) {
    if connector.sends_to_proxy() {
        let length = connector.post + size_of::<u64>() as u64 * (1 + connector.count % slots as u64);
        counter(length).store(bytes as u64, Ordering::Relaxed);
        if connector.end == End::SenderToCollNet as u8 {
            counter(length + (size_of::<u64>() * slots) as u64)
                .store(bytemuck::cast(label()), Ordering::Relaxed);
        }
    }
    connector.count = connector.count.wrapping_add(1);
    counter(connector.post).store(connector.count, Ordering::Release);
}

fn counter<'a>(address: u64) -> &'a AtomicU64 {
    // SAFETY: a connector's counters are aligned, outlive the executor, and are only accessed atomically.
    unsafe { AtomicU64::from_ptr(address as *mut u64) }
}

/// The address of the connector's next slot.
fn slot(connector: &Connector, class: &BufferClass) -> u64 {
    connector.slots + ((connector.count as usize & (class.queues.slots - 1)) * class.queues.slot_bytes) as u64
}

/// Asks for the first lines from an address on, to write or to read. Those of a small message then cross between cores
/// together, and those of the next message while this rank waits.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn prefetch<const WRITES: bool>(start: u64, bytes: usize) {
    use std::arch::asm;
    for line in (0..bytes.min(2 << 10).div_ceil(64) as u64).map(|line| start + 64 * line) {
        // SAFETY: a prefetch has no effect but on time.
        unsafe {
            if WRITES {
                asm!("prefetchw [{}]", in(reg) line, options(nostack, readonly, preserves_flags))
            } else {
                asm!("prefetcht0 [{}]", in(reg) line, options(nostack, readonly, preserves_flags))
            }
        }
    }
}

#[cfg(not(target_arch = "x86_64"))]
fn prefetch<const WRITES: bool>(_: u64, _: usize) {}

/// Writes the op tag into a slot that is to be sent. Of a slot that has come, gives the clash if its tag differs.
fn take_op_tag(connector: &Connector, class: &BufferClass, op_tag: OpTag) -> Option<u64> {
    let header = [0, 8].map(|offset| counter(slot(connector, class) + offset));
    if connector.sends() {
        header
            .iter()
            .zip(op_tag.note(connector.count))
            .for_each(|(word, value)| word.store(value, Ordering::Relaxed));
        return None;
    }
    op_tag.clash(header.map(|word| word.load(Ordering::Relaxed)))
}

fn has_slot(connector: &mut Connector, slots: usize) -> bool {
    let needed =
        connector.count.wrapping_add(1).wrapping_sub(if connector.sends() { slots as u64 } else { 0 });
    let enough = |seen: u64| seen.wrapping_sub(needed) as i64 >= 0;
    if !enough(connector.seen) {
        connector.seen = counter(connector.poll).load(Ordering::Acquire);
    }
    enough(connector.seen)
}
