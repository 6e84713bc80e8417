//! The size of a communicator's links.

use allfold_exec::gpu::TEAMS_PER_BLOCK;
use allfold_kernels::{EXCHANGE_RANKS, Protocol, UNIT_BYTES, exchange_units};
use allfold_transports::{Layout, Queues, Traffic};

use crate::agreement::Agreement;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
/// The slots that all ranks on a GPU use for a large call. This much stays in its second-level cache.
const CACHED_BYTES: usize = 32 * MIB;

/// The links of a communicator.
pub fn layout(agreement: &Agreement) -> Layout {
    let Agreement { ranks, hosts, host_ranks, sharers, ctas, link_bytes } = *agreement;
    let peers = (ranks - 1).max(1);
    Layout::new(ranks, |traffic, protocol| {
        // The CPU executor and the pumps speak Simple only.
        if (host_ranks > 0 || hosts > 1) && protocol != Protocol::Simple {
            return Queues::default();
        }
        let queues = |lanes: usize, slots: usize, bytes: usize| {
            let units = (bytes.min(link_bytes) / (lanes * slots * UNIT_BYTES)).clamp(1, 256);
            // Warps take four units at a time.
            Queues { lanes, slots, slot_bytes: if units > 4 { units / 4 * 4 } else { units } * UNIT_BYTES }
        };
        // A send to every peer, a receive from every peer and a local copy fit in one launch.
        let transfer_lanes = (ctas * TEAMS_PER_BLOCK / (2 * peers + 1)).clamp(1, ctas);
        if hosts > 1 {
            // A network needs large messages, so lanes give way before slots do.
            let (lanes, rank_bytes) = match traffic {
                Traffic::Exchange => return Queues::default(),
                _ if host_ranks == ranks => (4, 16 * MIB),
                Traffic::Collective => (ctas.min(16), 32 * MIB),
                Traffic::PointToPoint => (transfer_lanes.min(8), 16 * MIB),
            };
            let bytes = (rank_bytes / peers).max(rank_bytes / 64);
            return queues(lanes.min(bytes / (128 * KIB)), 4, bytes);
        } else if host_ranks == ranks {
            return queues(1, 4, 256 * KIB);
        }
        let in_cache = |rank_bytes: usize| rank_bytes.min(CACHED_BYTES / sharers);
        let (slots, rank_bytes) = match (traffic, protocol) {
            (Traffic::Exchange, _) => return exchange_queues(agreement, protocol),
            (Traffic::Collective, Protocol::Ll) => (8, 4 * MIB),
            (Traffic::Collective, Protocol::Ll128) => (2, in_cache(8 * MIB)),
            (Traffic::PointToPoint, Protocol::Ll) => (4, MIB),
            (Traffic::PointToPoint, Protocol::Ll128) => (2, 4 * MIB),
            (_, Protocol::Simple) => (2, in_cache(16 * MIB)),
        };
        let lanes = if traffic == Traffic::PointToPoint { transfer_lanes } else { ctas };
        queues(lanes, slots, rank_bytes / peers)
    })
}

fn has_exchanges(agreement: &Agreement) -> bool {
    agreement.hosts == 1 && agreement.host_ranks == 0 && (2..=EXCHANGE_RANKS).contains(&agreement.ranks)
}

/// Every warp is a lane. LL serves small calls, so it needs fewer.
fn exchange_queues(agreement: &Agreement, protocol: Protocol) -> Queues {
    if !has_exchanges(agreement) || protocol == Protocol::Simple {
        return Queues::default();
    }
    let Agreement { ranks, sharers, ctas, .. } = *agreement;
    let (slots, slot_bytes) = (2, exchange_units(protocol, ranks) * UNIT_BYTES);
    // Polled slots leave the cache sooner than those that are read once.
    let in_cache = CACHED_BYTES / 2 / (sharers * (ranks - 1) * slots * slot_bytes);
    let lanes = (ctas * TEAMS_PER_BLOCK).min(if protocol == Protocol::Ll { 256 } else { in_cache });
    Queues { lanes, slots, slot_bytes }
}
