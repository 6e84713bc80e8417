//! A program bound to one call.

use allfold_kernels::Protocol;
use allfold_transports::Channel;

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
}

impl Partition {
    /// For a largest buffer of `parts` times `part_bytes`. Several parts are a chunk each; a single
    /// part is cut into `chunks` at multiples of a cache line, so the last may be short or empty.
    pub fn new(part_bytes: usize, parts: usize, chunks: usize, channel: &Channel) -> Self {
        // Less than this is not worth a lane. With LL, it gives each of a block's warps one unit.
        let smallest_tile_units = if channel.protocol == Protocol::Ll { (16 / chunks).clamp(1, 4) } else { 4 };

        let stride =
            if parts == chunks { part_bytes } else { part_bytes.div_ceil(chunks).next_multiple_of(128) };
        let unit = channel.protocol.unit_payload();
        let units = stride.div_ceil(unit).max(1);
        let slot_units = channel.slot_payload() / unit;
        let lanes = units.div_ceil(smallest_tile_units.min(slot_units)).min(channel.queues.lanes);
        // All lanes get about the same number of tiles, so the last round is not left to a few.
        let tile_units = units.div_ceil(lanes * units.div_ceil(lanes * slot_units));
        Self {
            stride,
            limit: parts * part_bytes,
            tile: tile_units * unit,
            lanes: lanes.min(units.div_ceil(tile_units)),
        }
    }

    pub fn lanes(&self) -> usize {
        self.lanes
    }

    /// An empty call still has one tile, so that an empty send is a message.
    pub(crate) fn tiles(&self) -> usize {
        self.stride.div_ceil(self.tile).max(1)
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
}

#[cfg(test)]
mod tests {
    use allfold_transports::{Layout, Queues, Traffic};

    use super::*;

    #[test]
    fn tiles_cover_every_byte_once_and_fit_their_slots() {
        for (lanes, slot_bytes) in [(1, 64 << 10), (16, 1 << 10), (7, 12 << 10)] {
            let layout = Layout::new(2, |_, _| Queues { lanes, slots: 2, slot_bytes });
            for channel in Protocol::ALL.map(|protocol| layout.channel(Traffic::Collective, protocol)) {
                for bytes in [0, 1, 127, 129, 960, 4097, 65_536, 1_000_003] {
                    for (parts, chunks) in [(1, 1), (1, 2), (1, 7), (7, 7)] {
                        let cut = Partition::new(bytes, parts, chunks, channel);
                        let in_tile = |tile| (0..chunks).map(|chunk| cut.bytes(chunk, tile)).sum::<usize>();
                        assert_eq!((0..cut.tiles()).map(in_tile).sum::<usize>(), parts * bytes, "{cut:?}");
                        assert!(cut.tile <= channel.slot_payload() && cut.tile.is_multiple_of(16), "{cut:?}");
                        assert!((1..=lanes.min(cut.tiles())).contains(&cut.lanes), "{cut:?}");
                    }
                }
            }
        }
    }
}
