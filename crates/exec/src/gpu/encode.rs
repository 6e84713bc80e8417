//! Tasks as the kernels read them.

use allfold_kernels::{
    self as device, ALL_PAIRS_RANKS, Claim, IS_IPC, Offer, Offers, Protocol, Role, transfer_op_count,
};
use allfold_transports::Traffic;
use bytemuck::Zeroable;

use super::Executor;
use crate::Task;

/// A rank's work for one call.
#[derive(Clone, Copy)]
pub struct Job<'a> {
    pub task: Task<'a>,
    pub path: Path<'a>,
}

/// How the data of a job goes between the ranks' buffers. All ranks of a host must take the same.
#[derive(Clone, Copy)]
pub enum Path<'a> {
    /// Through the slots of the links.
    Copies,
    /// Likewise, but two ranks that both offer an output in one window store their results straight into each other's.
    DirectResults(Offer),
    /// This is tried first. If it has done the call, the job's task is skipped.
    ZeroCopy(ZeroCopy<'a>),
    /// Likewise for a program of the copy engines. The job's task must be the interpreter's.
    CopyEngines(ZeroCopy<'a>),
    /// Through the slots, as a later pass of a call that has begun.
    Continued,
}

/// A task with a zero-copy plan. It does the call if all ranks offer the same windows, or all offer IPC registrations.
#[derive(Clone, Copy)]
pub struct ZeroCopy<'a> {
    pub task: Task<'a>,
    /// Of the input and of the output. A registration between processes has the address of its line as its `base`.
    pub offers: Option<[Offer; 2]>,
}

impl<'a> From<Task<'a>> for Job<'a> {
    fn from(task: Task<'a>) -> Self {
        Self { task, path: Path::Copies }
    }
}

impl Job<'_> {
    /// One pass of its program, if the rank has anything to do in that.
    pub fn pass(&self, number: usize) -> Option<Self> {
        let whole = self.task.program;
        let has_begun = (0..number).any(|earlier| whole.pass(earlier).is_some());
        let task = Task { program: whole.pass(number)?, ..self.task };
        Some(Self { task, path: if has_begun { Path::Continued } else { self.path } })
    }

    /// Whether the rank leaves its data to the copy engines. It then has one warp, also if its task must run.
    pub(super) fn has_one_warp(&self) -> bool {
        matches!(self.path, Path::CopyEngines(ZeroCopy { offers: Some(_), .. }))
    }

    /// Those that it takes of a launch.
    pub fn teams(&self) -> usize {
        if self.has_one_warp() { 1 } else { self.task.partition.channels }
    }

    /// That of its task.
    pub(super) fn role(&self) -> Role {
        match self.task.class.traffic {
            _ if matches!(self.path, Path::ZeroCopy(_) | Path::CopyEngines(_)) => Role::Fallback,
            _ if matches!(self.path, Path::Continued) => Role::Other,
            // A copy within the rank has no link.
            Traffic::PointToPoint | Traffic::Signal if self.task.program.code().connectors.is_empty() => {
                Role::Other
            }
            Traffic::PointToPoint | Traffic::Signal => Role::Transfer,
            Traffic::Access => Role::Other,
            Traffic::Tagged => unreachable!("only CPU ranks have those links"),
            _ => Role::Opening,
        }
    }
}

impl Executor {
    pub(super) fn encode(&self, task: &Task, role: Role) -> device::Task {
        let Task { program, class, partition, input, output, arithmetic, op_tag, .. } = *task;
        device::Task {
            input,
            output,
            stride: partition.stride as u64,
            span: partition.stride as u64,
            limit: partition.limit as u64,
            aligned: aligned_bytes(task),
            connectors: self.connector_address(task.first_connector(0)),
            scalar: match role {
                Role::Transfer => {
                    transfer_op_count(program.code().connectors[0], class.traffic == Traffic::Signal) as u64
                }
                _ => arithmetic.map_or(0, |arithmetic| arithmetic.scalar),
            },
            abort: self.abort.address(),
            op_tag: op_tag.0,
            state: self.state_address(),
            slice: partition.slice as u32,
            connector_pitch: class.connector_pitch as u32,
            teams: partition.channels as u16,
            channels: partition.channels as u16,
            protocol: class.protocol as u8,
            operator: arithmetic.map_or(0, |arithmetic| arithmetic.operator as u8),
            scaling: arithmetic.map_or(0, |arithmetic| arithmetic.scaling as u8),
            element: arithmetic.map_or(0, |arithmetic| arithmetic.data_type.code()),
            role: role as u8,
            ..Zeroable::zeroed()
        }
    }

    pub(super) fn encode_all_pairs(&self, task: &Task, role: Role) -> device::AllPairs {
        let ring = task.program.ring;
        let (scatters, gathers) =
            task.program.all_pairs().map_or((true, true), |it| (it.scatters, it.gathers));
        let encoded = self.encode(task, role);
        let is_small_sum = task.class.protocol == Protocol::Ll
            && task.partition.is_short()
            && task.arithmetic.is_some_and(|it| it.is_plain_sum())
            && encoded.aligned == u64::MAX
            && !(scatters || gathers)
            && role != Role::Fallback;
        device::AllPairs {
            task: encoded,
            rank: ring.map_or(self.rank, |it| it.place) as u8,
            ranks: (task.class.connector_pitch / 2) as u8,
            scatters: scatters.into(),
            gathers: gathers.into(),
            is_small_sum: is_small_sum.into(),
            depth: task.class.queues.slots as u8,
            together: 1,
            neighbours: ring.map_or(0, |it| (it.ahead << 4 | it.behind) as u8),
        }
    }

    /// With the claim that must be launched before them, if they are IPC registrations between processes.
    pub(super) fn encode_offers(&self, task: &Task, mut offers: [Offer; 2]) -> (Offers, Option<Claim>) {
        let ranks = task.class.connector_pitch as u64 / 2;
        let mut claim = Claim { lines: [0; 2], target: self.claims_address(), ranks };
        for (index, offer) in
            offers.iter_mut().enumerate().filter(|(_, it)| it.word & IS_IPC != 0 && it.base != 0)
        {
            let copy = claim.target + (index * size_of::<[u64; ALL_PAIRS_RANKS]>()) as u64;
            claim.lines[index] = std::mem::replace(&mut offer.base, copy);
        }
        let ([input, output], guard_connectors) = (offers, self.connector_address(0));
        (Offers { input, output, guard_connectors }, (claim.lines != [0; 2]).then_some(claim))
    }
}

fn aligned_bytes(task: &Task) -> u64 {
    let (stride, limit) = (task.partition.stride as u64, task.partition.limit as u64);
    if !task.is_aligned() || task.arithmetic.is_some_and(|arithmetic| arithmetic.scales_input()) {
        0
    } else if limit.is_multiple_of(16) {
        u64::MAX
    } else {
        // Only the end of the last chunk is not a whole vector.
        (limit - 1) % stride
    }
}
