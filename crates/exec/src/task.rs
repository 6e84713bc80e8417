//! A program bound to one call.

use allfold_kernels::{FRAME_SPARE_BYTES, Label, Protocol, UNIT_BYTES, exchange_units};
use allfold_transports::{Channel, Traffic};

use crate::{Arithmetic, Program};

/// How a call's bytes fall into chunks, and chunks into tiles. All ranks of a call compute the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Partition {
    /// Bytes from one chunk to the next.
    pub(crate) stride: usize,
    /// Bytes in all chunks together.
    pub(crate) limit: usize,
    /// Bytes of each chunk in one tile. Tile `t` travels on lane `t % lanes`.
    pub(crate) tile: usize,
    pub(crate) lanes: usize,
    /// The lane of the channel that is its lane 0.
    pub(crate) first_lane: usize,
    /// Whether it is for an exchange with [`Skew::Frames`](allfold_kernels::Skew::Frames).
    pub(crate) has_frames: bool,
}

impl Partition {
    /// For a largest buffer of `parts` times `part_bytes`. Several parts are a chunk each; a single
    /// part is cut into `chunks` at multiples of a cache line, so the last may be short or empty.
    pub fn new(part_bytes: usize, parts: usize, chunks: usize, channel: &Channel) -> Self {
        let has_frames = channel.traffic == Traffic::Exchange && Self::needs_frames(part_bytes, parts);
        Self::cut(part_bytes, parts, chunks, channel, has_frames)
    }

    /// Likewise, for an exchange of several parts that takes frames whether or not it needs them.
    pub fn in_frames(part_bytes: usize, parts: usize, channel: &Channel) -> Self {
        Self::cut(part_bytes, parts, parts, channel, true)
    }

    fn cut(part_bytes: usize, parts: usize, chunks: usize, channel: &Channel, has_frames: bool) -> Self {
        let stride =
            if parts == chunks { part_bytes } else { part_bytes.div_ceil(chunks).next_multiple_of(128) };
        if channel.traffic == Traffic::Direct {
            let tile = exchange_units(channel.protocol, chunks) * UNIT_BYTES;
            let lanes = stride.div_ceil(2 * tile).clamp(1, channel.queues.lanes);
            return Self { stride, limit: parts * part_bytes, tile, lanes, first_lane: 0, has_frames };
        }
        // An exchange's tile is always as large as it can be.
        let unit = match channel.traffic {
            Traffic::Exchange if has_frames => channel.slot_payload() - FRAME_SPARE_BYTES,
            Traffic::Exchange => channel.slot_payload(),
            _ => channel.protocol.unit_payload(),
        };
        let (units, slot_units) = (stride.div_ceil(unit).max(1), channel.slot_payload() / unit);
        // Less than this is not worth a lane. With LL, it gives each of a block's warps one unit.
        let smallest_tile_units =
            if channel.protocol == Protocol::Ll { (16 / chunks).clamp(1, 4) } else { 4 };
        // Each division waits for the one before, and a small call can do without most.
        let per = |each: usize| if units <= each { 1 } else { units.div_ceil(each) };
        let lanes = per(smallest_tile_units.min(slot_units)).min(channel.queues.lanes);
        // All lanes get about the same number of tiles, so the last round is not left to a few.
        let rounds = per(lanes * slot_units);
        let tile_units = per(lanes * rounds);
        Self {
            stride,
            limit: parts * part_bytes,
            tile: tile_units * unit,
            lanes: per(tile_units * rounds),
            first_lane: 0,
            has_frames,
        }
    }

    /// Whether an exchange of such parts can only go in frames.
    pub fn needs_frames(part_bytes: usize, parts: usize) -> bool {
        parts > 1 && !part_bytes.is_multiple_of(16)
    }

    /// For so many messages with no data, on one lane.
    pub fn signals(count: usize, lane: usize) -> Self {
        Self { stride: count, limit: 0, tile: 1, lanes: 1, first_lane: lane, has_frames: false }
    }

    pub fn lanes(&self) -> usize {
        self.lanes
    }

    /// The bytes of a chunk that all lanes together take with one tile each.
    pub(crate) fn round_bytes(&self) -> usize {
        self.lanes * self.tile
    }

    /// Whether no lane has a second tile.
    pub(crate) fn is_short(&self) -> bool {
        self.stride <= self.round_bytes()
    }

    /// From the start of one chunk to that of the next, or 0 if only the first has any bytes.
    pub(crate) fn pitch(&self) -> u64 {
        if self.limit > self.stride { self.stride as u64 } else { 0 }
    }

    /// The bytes of a chunk that lie in a tile.
    pub(crate) fn bytes(&self, chunk: usize, tile: usize) -> usize {
        let in_chunk = self.limit.saturating_sub(chunk * self.stride).min(self.stride);
        in_chunk.saturating_sub(tile * self.tile).min(self.tile)
    }
}

/// One rank's work for one call.
#[derive(Clone, Copy, Debug)]
pub struct Task<'a> {
    pub program: &'a Program,
    pub channel: &'a Channel,
    pub partition: Partition,
    pub input: u64,
    pub output: u64,
    /// `None` if the call only moves bytes.
    pub arithmetic: Option<Arithmetic>,
    pub label: Label,
    /// For ranks that take turns on a GPU, the gates that each passes for a tile. Otherwise 0.
    pub gates: usize,
}

impl Task<'_> {
    /// The place of one of its lanes in the table of ports.
    pub(crate) fn first_port(&self, lane: usize) -> usize {
        self.channel.first_port + (self.partition.first_lane + lane) * self.channel.port_pitch
    }

    /// Whether its buffers start at whole vectors, and all chunks do.
    pub fn is_aligned(&self) -> bool {
        (self.input | self.output).is_multiple_of(16) && !self.has_skewed_chunks()
    }

    /// Whether its chunks start at different places in a vector. That holds for all ranks or none.
    pub fn has_skewed_chunks(&self) -> bool {
        !self.partition.pitch().is_multiple_of(16)
    }
}

#[cfg(test)]
mod tests {
    use allfold_transports::{Layout, Queues};

    use super::*;

    #[test]
    fn tiles_cover_every_byte_once_and_fit_their_slots() {
        for (lanes, slot_bytes) in [(1, 64 << 10), (16, 1 << 10), (7, 12 << 10)] {
            let layout = Layout::new(2, |_, _| Queues { lanes, slots: 2, slot_bytes });
            let of = |traffic| Protocol::ALL.map(|protocol| layout.channel(traffic, protocol));
            for channel in [Traffic::Collective, Traffic::Exchange].into_iter().flat_map(of) {
                for bytes in [0, 1, 127, 129, 960, 4097, 65_536, 1_000_003] {
                    for (parts, chunks) in [(1, 1), (1, 2), (1, 7), (7, 7)] {
                        let cut = Partition::new(bytes, parts, chunks, channel);
                        let tiles = cut.stride.div_ceil(cut.tile).max(1);
                        let in_tile = |tile| (0..chunks).map(|chunk| cut.bytes(chunk, tile)).sum::<usize>();
                        assert_eq!((0..tiles).map(in_tile).sum::<usize>(), parts * bytes, "{cut:?}");
                        assert!(cut.tile <= channel.slot_payload() && cut.tile.is_multiple_of(16), "{cut:?}");
                        assert!((1..=lanes.min(tiles)).contains(&cut.lanes), "{cut:?}");
                    }
                }
            }
        }
    }
}
