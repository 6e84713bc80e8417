//! A program bound to one call.

use allfold_kernels::{OpTag, Protocol};
use allfold_transports::{BufferClass, Traffic};

use crate::{Arithmetic, Program};

/// The most bytes of a slice that needs no slot. Each slice has its barriers, and the interpreter counts its pieces in 24 bits.
const ZERO_COPY_SLICE: usize = 64 << 20;

/// How a call's bytes fall into chunks, and chunks into slices. All ranks of a call compute the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Partition {
    /// Bytes from one chunk to the next.
    pub(crate) stride: usize,
    /// Bytes in all chunks together.
    pub(crate) limit: usize,
    /// Bytes of each chunk in one slice. Slice `t` travels on channel `t % channels`.
    pub(crate) slice: usize,
    pub(crate) channels: usize,
    /// The channel of the buffer class that is its channel 0.
    pub(crate) first_channel: usize,
}

impl Partition {
    /// For a largest buffer of `parts` times `part_bytes`. Several parts are a chunk each; a single
    /// part is cut into `chunks` at multiples of a cache line, so the last may be short or empty.
    pub fn new(part_bytes: usize, parts: usize, chunks: usize, class: &BufferClass) -> Self {
        let stride =
            if parts == chunks { part_bytes } else { part_bytes.div_ceil(chunks).next_multiple_of(128) };
        // A straight-line kernel's slice is always as large as it can be.
        let unit = if class.traffic.is_straight_line() {
            class.slot_payload()
        } else {
            class.protocol.unit_payload()
        };
        let largest = if class.traffic == Traffic::ZeroCopy { ZERO_COPY_SLICE } else { class.slot_payload() };
        let (units, slot_units) = (stride.div_ceil(unit).max(1), largest / unit);
        // Less than this is not worth a channel. With LL, it gives each of a block's warps one unit.
        let smallest_slice_units = if class.protocol == Protocol::Ll { (16 / chunks).clamp(1, 4) } else { 4 };
        // Each division waits for the one before, and a small call can do without most.
        let per = |each: usize| if units <= each { 1 } else { units.div_ceil(each) };
        let channels = per(smallest_slice_units.min(slot_units)).min(class.queues.channels);
        // All channels get about the same number of slices, so the last round is not left to a few.
        let rounds = per(channels * slot_units);
        let slice_units = per(channels * rounds);
        Self {
            stride,
            limit: parts * part_bytes,
            slice: slice_units * unit,
            channels: per(slice_units * rounds),
            first_channel: 0,
        }
    }

    /// For so many messages with no data, on one channel.
    pub fn signals(count: usize, channel: usize) -> Self {
        Self { stride: count, limit: 0, slice: 1, channels: 1, first_channel: channel }
    }

    /// For one chunk on one channel, where every slice but the last fills a slot. It also gives the number of slices.
    pub fn in_whole_slots(bytes: usize, class: &BufferClass) -> (Self, usize) {
        let slice = class.slot_payload().min(bytes.next_multiple_of(class.protocol.unit_payload()));
        (Self { stride: bytes, limit: bytes, slice, channels: 1, first_channel: 0 }, bytes.div_ceil(slice))
    }

    pub fn channels(&self) -> usize {
        self.channels
    }

    /// The bytes of a chunk that all channels together take with one slice each.
    pub(crate) fn round_bytes(&self) -> usize {
        self.channels * self.slice
    }

    /// Whether no channel has a second slice.
    pub fn is_short(&self) -> bool {
        self.stride <= self.round_bytes()
    }

    /// Whether all chunks that have any bytes start at whole vectors of their buffer. That holds for all ranks or none.
    pub fn has_aligned_chunks(&self) -> bool {
        self.limit <= self.stride || self.stride.is_multiple_of(16)
    }

    pub(crate) fn chunk_bytes(&self, chunk: usize) -> usize {
        self.limit.saturating_sub(chunk * self.stride).min(self.stride)
    }

    /// The bytes of a chunk that lie in a slice.
    pub(crate) fn bytes(&self, chunk: usize, slice: usize) -> usize {
        self.chunk_bytes(chunk).saturating_sub(slice * self.slice).min(self.slice)
    }
}

/// One rank's work for one call.
#[derive(Clone, Copy, Debug)]
pub struct Task<'a> {
    pub program: &'a Program,
    pub class: &'a BufferClass,
    pub partition: Partition,
    pub input: u64,
    pub output: u64,
    /// `None` if the call only moves bytes.
    pub arithmetic: Option<Arithmetic>,
    pub op_tag: OpTag,
    /// For ranks that are time-sliced on a GPU, the gates that each passes for a slice. Otherwise 0.
    pub gates: usize,
}

impl Task<'_> {
    /// The place of one of its channels in the table of connectors.
    pub(crate) fn first_connector(&self, channel: usize) -> usize {
        self.class.first_connector + (self.partition.first_channel + channel) * self.class.connector_pitch
    }

    /// Whether its buffers start at whole vectors, and all chunks do.
    pub fn is_aligned(&self) -> bool {
        (self.input | self.output).is_multiple_of(16) && self.partition.has_aligned_chunks()
    }
}

#[cfg(test)]
mod tests {
    use allfold_transports::{Layout, Queues};

    use super::*;

    #[test]
    fn slices_cover_every_byte_once_and_fit_their_slots() {
        for (channels, slot_bytes) in [(1, 64 << 10), (16, 1 << 10), (7, 12 << 10)] {
            let layout = Layout::new(2, |_, _| Queues { channels, slots: 2, slot_bytes });
            let of = |traffic| Protocol::ALL.map(|protocol| layout.class(traffic, protocol));
            for class in [Traffic::Collective, Traffic::AllPairs].into_iter().flat_map(of) {
                for bytes in [0, 1, 127, 129, 960, 4097, 65_536, 1_000_003] {
                    for (parts, chunks) in [(1, 1), (1, 2), (1, 7), (7, 7)] {
                        let cut = Partition::new(bytes, parts, chunks, class);
                        let slices = cut.stride.div_ceil(cut.slice).max(1);
                        let in_slice =
                            |slice| (0..chunks).map(|chunk| cut.bytes(chunk, slice)).sum::<usize>();
                        assert_eq!((0..slices).map(in_slice).sum::<usize>(), parts * bytes, "{cut:?}");
                        assert!(cut.slice <= class.slot_payload() && cut.slice.is_multiple_of(16), "{cut:?}");
                        assert!((1..=channels.min(slices)).contains(&cut.channels), "{cut:?}");
                    }
                }
            }
        }
    }
}
