//! What a rank offers its peers of its windows, for a collective with no copy.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use allfold_cuda::{Stream, allocation_id};
use allfold_exec::gpu::Direct;
use allfold_kernels::{OFFSET_BITS, Offer};

use super::Mapping;
use crate::communicator::Rank;
use crate::error::Result;
use crate::work::{Operation, Work};

impl Rank {
    /// Whether a rank tries depends only on what all ranks know. Whether the try succeeds, the kernels find out.
    pub(crate) fn try_windows(&self, work: &Work, stream: Stream) -> Result<Option<Direct<'_>>> {
        let has_windows = self.windows.has_had_one.load(Ordering::Relaxed);
        let (Some(task), Operation::Collective(collective)) =
            (has_windows.then(|| self.tuning.bind_direct(work)).flatten(), work.operation)
        else {
            return Ok(None);
        };
        let exchange = task.program.exchange().expect("a direct task is an exchange");
        // In place, an all-to-all would overwrite what a peer has yet to read.
        let clashes = exchange.deals && !exchange.folds && work.input == work.output;
        let mut offers = [Offer::default(); 2];
        if task.is_aligned() && !clashes {
            let parts = collective.buffer_parts(self.ranks, self.rank);
            let offer =
                |start, parts| self.offer(start..start + (parts * work.bytes) as u64, work.capture, stream);
            let output = if exchange.folds && exchange.collects {
                offer(work.output, parts.1)?
            } else {
                Offer::PRIVATE
            };
            offers = [offer(work.input, parts.0)?, output];
        }
        Ok(Some(Direct { task, offers }))
    }

    fn offer(&self, buffer: Range<u64>, capture: Option<u64>, stream: Stream) -> Result<Offer> {
        // The user may have freed a window's memory, and got its address again.
        let id = allocation_id(buffer.start)?;
        let offer = |mapping: &Arc<Mapping>| {
            let holds = mapping.buffer.start <= buffer.start && buffer.end <= mapping.buffer.end;
            let flat = mapping.flat.as_ref().filter(|flat| holds && flat.allocation.1 == id)?;
            let word = flat.number << OFFSET_BITS | (buffer.start - flat.allocation.0);
            Some((mapping.clone(), Offer { word, base: flat.base, pitch: flat.pitch }))
        };
        let Some((mapping, offer)) = self.windows.mappings().iter().rev().find_map(offer) else {
            return Ok(Offer::default());
        };
        mapping.keep_in(capture, stream).map(|()| offer)
    }
}
