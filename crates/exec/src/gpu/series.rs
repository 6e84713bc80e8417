//! Gathers the small all-pairs tasks of a group into one launch.
//!
//! They keep their links and their order, so a peer need not group its calls alike. On deep links, a run of calls with the same
//! channels is under way at once. So a call that shares a buffer with an earlier one starts a new launch.

use allfold_cuda::Stream;
use allfold_kernels::{self as device, AllPairs, Kind, Protocol, SERIES_CALLS};
use bytemuck::Zeroable;

use super::shape::all_pairs_shape;
use super::{Error, Executor, TEAMS_PER_BLOCK};
use crate::DataType;

/// What the calls of one series have in common.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct SeriesKind {
    pub data_type: Option<DataType>,
    /// The ranks in the grid.
    pub rows: usize,
    pub blocks: usize,
}

#[derive(Default)]
pub(super) struct Series {
    kind: SeriesKind,
    /// For each call, a task for each row.
    calls: Vec<AllPairs>,
    /// As in [`Launch`](super::Launch).
    pub started: Option<usize>,
}

fn is_deep(call: &AllPairs) -> bool {
    call.depth > 2
}

/// Whether either touches what the other writes.
fn must_follow(call: &AllPairs, earlier: &AllPairs) -> bool {
    let buffers = |&AllPairs { task, scatters, gathers, .. }: &AllPairs| {
        [(task.input, scatters), (task.output, gathers)]
            .map(|(start, is_chunked)| start..start + if is_chunked != 0 { task.limit } else { task.stride })
    };
    let ([input, output], [read, written]) = (buffers(call), buffers(earlier));
    [(&input, &written), (&output, &written), (&output, &read)]
        .iter()
        .any(|(a, b)| a.start < b.end && b.start < a.end)
}

impl Series {
    pub fn takes(call: &AllPairs) -> bool {
        call.task.protocol == Protocol::Ll as u8 && call.neighbours == 0
    }

    /// Adds a call, after launching those that it cannot join.
    ///
    /// # Safety
    /// As for [`Self::submit`].
    pub unsafe fn add(
        &mut self,
        kind: SeriesKind,
        rows: &mut Vec<AllPairs>,
        executor: &Executor,
        stream: Stream,
    ) -> Result<(), Error> {
        let depends = rows.iter().any(|call| self.calls.iter().any(|earlier| must_follow(call, earlier)));
        if kind != self.kind || self.calls.len() + rows.len() > SERIES_CALLS || depends {
            // SAFETY: the caller vouches for everything.
            unsafe { self.submit(executor, stream) }?;
        }
        self.kind = kind;
        self.calls.append(rows);
        Ok(())
    }

    /// No more than half the slots may be under way, and a call that reduces and gathers has two messages.
    fn most_under_way(&self, call: &AllPairs) -> u8 {
        call.depth / 2 / (1 + call.gathers * u8::from(self.kind.data_type.is_some()))
    }

    /// The warps of each deep channel: enough for the calls, if the links and the grid have room.
    fn width(&self) -> usize {
        let SeriesKind { rows, blocks, .. } = self.kind;
        let deep = || self.calls.iter().filter(|it| is_deep(it));
        let in_grid = |call: &AllPairs| blocks / rows * TEAMS_PER_BLOCK / usize::from(call.task.channels);
        let room = |call| in_grid(call).min(self.most_under_way(call).into());
        let wanted = deep().count().div_ceil(rows).next_power_of_two();
        1 << deep().map(room).fold(wanted, usize::min).ilog2()
    }

    /// # Safety
    /// As for [`Launch::submit`](super::Launch::submit).
    pub unsafe fn submit(&mut self, executor: &Executor, stream: Stream) -> Result<(), Error> {
        let (SeriesKind { data_type, rows, blocks }, count) = (self.kind, self.calls.len());
        if count == 0 {
            return Ok(());
        }
        let width = self.width();
        let warps = |call: &AllPairs| usize::from(call.task.channels) * if is_deep(call) { width } else { 1 };
        let shape =
            all_pairs_shape(self.calls.iter().map(warps).fold(1, usize::max), width, rows, blocks, false);
        for index in (0..count - rows).rev() {
            let (next, call) = (self.calls[index + rows], &mut self.calls[index]);
            if is_deep(call)
                && is_deep(&next)
                && (call.task.channels, call.gathers) == (next.task.channels, next.gathers)
            {
                call.together = (next.together + 1).min(width as u8);
            }
        }
        let mut argument = device::Series {
            count: count as u16,
            rows: rows as u16,
            width: width as u16,
            ..Zeroable::zeroed()
        };
        argument.calls[..count].copy_from_slice(self.calls.drain(..).as_slice());
        // SAFETY: the caller vouches for everything that the tasks address.
        Ok(unsafe {
            executor.kernels.get(Kind::Series, data_type).launch_recording(
                shape,
                stream,
                self.started,
                &argument,
            )
        }?)
    }
}
