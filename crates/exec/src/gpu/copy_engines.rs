//! Runs a zero-copy plan on the copy engines. Kernels of one warp are its barriers.
//!
//! The host must give each copy its addresses, so it takes every peer's buffers to lie in the window as its own do. The first barrier
//! finds out whether they do. No copy can be called off, but each writes only the rank's own output, so a wrong one does no harm:
//! the last kernel then does the call through the links.

use allfold_cuda::Stream;
use allfold_kernels::{self as device, ANNOUNCES, HEARS, Offer, Role, SAME_OFFSETS, ZERO_COPY};
use allfold_plan::{Operand, Step};

use super::image::Image;
use super::{Error, Executor, ZeroCopy};
use crate::{Partition, Task};

struct Copy {
    to: u64,
    from: u64,
    bytes: usize,
}

/// A barrier, and the copies that follow it.
#[derive(Default)]
struct Pass {
    barrier: Image,
    copies: Vec<Copy>,
}

/// No plan has more than two.
#[derive(Default)]
pub(super) struct Passes([Pass; 2]);

impl Passes {
    /// Adds all of a call but its last barrier. That goes into `last`, on the team that would also fall back.
    pub fn add(&mut self, executor: &Executor, call: &ZeroCopy, last: &mut Image, team: usize) {
        let task = Task { partition: Partition::signals(1, 0), ..call.task };
        let offers = executor.encode_offers(&task, call.offers.unwrap_or_default()).0;
        let add_barrier = |image: &mut Image, role, trade, team| {
            let encoded = device::Task { trade: trade | ZERO_COPY, ..executor.encode(&task, role) };
            image.add_for_one_warp(&task, encoded, Some(offers), team);
        };
        let opening = &mut self.0[0].barrier;
        add_barrier(opening, Role::Opening, ANNOUNCES | HEARS | SAME_OFFSETS, opening.teams());
        let Some(buffers) = call.offers else { return };
        for (number, steps) in task.program.copies.iter().enumerate() {
            let Pass { barrier, copies } = &mut self.0[number];
            if number > 0 {
                add_barrier(barrier, Role::Other, 0, barrier.teams());
            }
            let all = steps.iter().map(|step| Copy::of(step, &call.task, buffers));
            copies.extend(all.filter(|it| it.bytes > 0 && it.to != it.from));
        }
        add_barrier(last, Role::Other, 0, team);
    }

    /// # Safety
    /// As for [`Launch::submit`](super::Launch::submit). Every rank's part of the windows must hold such buffers.
    pub unsafe fn submit(
        &mut self,
        executor: &Executor,
        blocks: usize,
        stream: Stream,
        started: Option<usize>,
    ) -> Result<(), Error> {
        for Pass { barrier, copies } in self.0.iter_mut().filter(|it| !it.barrier.is_empty()) {
            // SAFETY: the caller vouches for everything.
            unsafe {
                barrier.submit(executor, blocks, stream, started)?;
                copies.drain(..).try_for_each(|Copy { to, from, bytes }| stream.copy(to, from, bytes))?;
            }
        }
        Ok(())
    }
}

impl Copy {
    fn of(step: &Step, task: &Task, [input, output]: [Offer; 2]) -> Self {
        let address = |operand| {
            let (buffer, chunk) = match operand {
                Operand::Input(chunk) => (task.input, chunk),
                Operand::Output(chunk) => (task.output, chunk),
                Operand::PeerInput { peer, chunk } => (input.address(peer), chunk),
                Operand::PeerOutput { peer, chunk } => (output.address(peer), chunk),
                other => unreachable!("{other:?} is no buffer"),
            };
            buffer + (chunk * task.partition.stride) as u64
        };
        let ([from], [to @ Operand::Output(_)]) = (&step.sources[..], &step.destinations[..]) else {
            unreachable!("{step:?} is no copy into the rank's own output")
        };
        Self { to: address(*to), from: address(*from), bytes: task.partition.chunk_bytes(step.chunk) }
    }
}
