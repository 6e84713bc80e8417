//! The size of the links, and the algorithm and protocol for each call.

use allfold_exec::gpu::TEAMS_PER_BLOCK;
use allfold_kernels::{EXCHANGE_RANKS, Protocol, UNIT_BYTES, exchange_units};
use allfold_plan::{Algorithm, Collective};
use allfold_transports::{Layout, Queues, Traffic};

use crate::agreement::Agreement;
use crate::settings::{Choices, Settings};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
/// The slots that all ranks on a GPU use for a large call. This much stays in its second-level cache.
const CACHED_BYTES: usize = 32 * MIB;

/// The links of a communicator.
pub fn layout(agreement: &Agreement) -> Layout {
    let Agreement { ranks, host_ranks, sharers, ctas, link_bytes } = *agreement;
    let peers = (ranks - 1).max(1);
    Layout::new(ranks, |traffic, protocol| {
        // The CPU executor speaks Simple only.
        if host_ranks > 0 && protocol != Protocol::Simple {
            return Queues::default();
        }
        let queues = |lanes: usize, slots: usize, bytes: usize| {
            let units = (bytes.min(link_bytes) / (lanes * slots * UNIT_BYTES)).clamp(1, 256);
            // Warps take four units at a time.
            Queues { lanes, slots, slot_bytes: if units > 4 { units / 4 * 4 } else { units } * UNIT_BYTES }
        };
        if host_ranks == ranks {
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
        let lanes = match traffic {
            // A send to every peer, a receive from every peer and a local copy fit in one launch.
            Traffic::PointToPoint => (ctas * TEAMS_PER_BLOCK / (2 * peers + 1)).clamp(1, ctas),
            _ => ctas,
        };
        queues(lanes, slots, rank_bytes / peers)
    })
}

fn has_exchanges(agreement: &Agreement) -> bool {
    agreement.host_ranks == 0 && (2..=EXCHANGE_RANKS).contains(&agreement.ranks)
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

/// Picks for each call. It gives the same answer on every rank.
pub struct Tuning {
    agreement: Agreement,
    whole_lines: bool,
    algorithms: Choices,
    protocols: Choices,
}

impl Tuning {
    /// `whole_lines` says that a warp's store of 128 bytes arrives whole on every link.
    pub fn new(agreement: Agreement, whole_lines: bool, settings: Settings) -> Self {
        Self { agreement, whole_lines, algorithms: settings.algorithms, protocols: settings.protocols }
    }

    /// Whether the links can carry a protocol.
    pub fn can_use(&self, protocol: Protocol) -> bool {
        match protocol {
            Protocol::Ll => self.agreement.host_ranks == 0,
            Protocol::Ll128 => self.whole_lines,
            Protocol::Simple => true,
        }
    }

    /// Whether the communicator has links for exchanges.
    pub fn has_exchanges(&self) -> bool {
        has_exchanges(&self.agreement)
    }

    /// The algorithms for a call, best first. One that applies is always among them.
    pub fn algorithms(&self, collective: Collective, bytes: usize) -> impl Iterator<Item = Algorithm> {
        use Algorithm::*;
        let ranks = self.agreement.ranks;
        // One-shot saves a hop, and pays with more bytes.
        let most_pushed = if self.whole_lines && self.has_exchanges() { 1536 * KIB } else { 128 * KIB };
        let one_shot = collective.parts(ranks) > 1 || bytes.saturating_mul(ranks - 1) <= most_pushed;
        let order = if one_shot { [OneShot, TwoShot, Ring, Tree] } else { [TwoShot, Ring, Tree, OneShot] };
        let allowed =
            move |&algorithm: &Algorithm| self.algorithms.allows(Some(collective), algorithm as usize);
        order.into_iter().filter(allowed).chain(order)
    }

    /// The protocol for a collective or, with none, for a send. `bytes` is what a rank pushes in one hop.
    pub fn protocol(&self, collective: Option<Collective>, bytes: usize, exchanges: bool) -> Protocol {
        use Protocol::*;
        // LL128 spends a sixteenth of a link on flags, and saves Simple's fences and barriers.
        let (most_for_ll, most_for_ll128) = match exchanges {
            true if self.agreement.sharers == self.agreement.ranks => (240 * KIB, usize::MAX),
            true => (240 * KIB, 32 * MIB),
            false => (128 * KIB, 2 * MIB),
        };
        let order = match bytes {
            // With no data there would be no flag.
            0 => return Simple,
            _ if bytes <= most_for_ll => [Ll, Ll128, Simple],
            _ if bytes <= most_for_ll128 => [Ll128, Simple, Ll],
            _ => [Simple, Ll128, Ll],
        };
        let allowed =
            order.into_iter().filter(|&protocol| self.protocols.allows(collective, protocol as usize));
        allowed.chain(order).find(|&protocol| self.can_use(protocol)).unwrap_or(Simple)
    }

    /// Says so if `NCCL_PROTO` allows nothing that the links can carry.
    pub fn warn_of_unmet_choice(&self) {
        let met = |collective| {
            Protocol::ALL
                .into_iter()
                .any(|one| self.can_use(one) && self.protocols.allows(collective, one as usize))
        };
        if !Collective::all(0).map(Some).into_iter().chain([None]).all(met) {
            log::warn!(
                "NCCL_PROTO={} cannot be met, so another protocol is used: LL needs every rank on a GPU, \
                 and LL128 needs P2P within one GPU or over NVLink",
                self.protocols.text
            );
        }
    }
}
