//! The size of the links, and the algorithm and protocol for each call.

use allfold_exec::gpu::TEAMS_PER_BLOCK;
use allfold_kernels::{Protocol, UNIT_BYTES};
use allfold_plan::{Algorithm, Collective};
use allfold_transports::{Layout, Queues, Traffic};

use crate::agreement::Agreement;
use crate::settings::{Choices, Settings};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

fn knob(name: &str, default: usize) -> usize {
    std::env::var(format!("K_{name}")).map_or(default, |value| value.parse().unwrap())
}

/// The links of a communicator.
pub fn layout(agreement: &Agreement) -> Layout {
    let Agreement { ranks, host_ranks, sharers, ctas } = *agreement;
    let peers = (ranks - 1).max(1);
    Layout::new(ranks, |traffic, protocol| {
        // The CPU executor speaks Simple only.
        if host_ranks > 0 && protocol != Protocol::Simple {
            return Queues::default();
        }
        if host_ranks == ranks {
            return Queues { lanes: 1, slots: 4, slot_bytes: 64 * KIB };
        }
        let lanes = match traffic {
            Traffic::Collective => ctas * knob(["LLT", "L8T", "ST"][protocol as usize], 1),
            // A send to every peer, a receive from every peer and a local copy fit in one launch.
            Traffic::PointToPoint => (ctas * TEAMS_PER_BLOCK / (2 * peers + 1)).clamp(1, ctas),
        };
        let (slots, rank_bytes) = match (traffic, protocol) {
            (Traffic::Collective, Protocol::Ll) => (8, 4 * MIB),
            (Traffic::Collective, Protocol::Ll128) => {
                (knob("L8S", 2), (8 * MIB).min(knob("L8M", 32) * MIB / sharers))
            }
            // The slots of all ranks on a GPU stay in its second-level cache.
            (Traffic::Collective, Protocol::Simple) => {
                (knob("SS", 2), (16 * MIB).min(knob("SM", 32) * MIB / sharers))
            }
            (Traffic::PointToPoint, Protocol::Ll) => (4, MIB),
            (Traffic::PointToPoint, Protocol::Ll128) => (2, 4 * MIB),
            (Traffic::PointToPoint, Protocol::Simple) => (2, (16 * MIB).min(32 * MIB / sharers)),
        };
        let units = (rank_bytes / (peers * lanes * slots * UNIT_BYTES)).clamp(1, 256);
        // Warps take four units at a time.
        Queues { lanes, slots, slot_bytes: if units > 4 { units / 4 * 4 } else { units } * UNIT_BYTES }
    })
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

    /// The algorithms for a call, best first. One that applies is always among them.
    pub fn algorithms(&self, collective: Collective, bytes: usize) -> impl Iterator<Item = Algorithm> {
        use Algorithm::*;
        let ranks = self.agreement.ranks;
        // One-shot saves a hop, and among more than two ranks pays with more bytes.
        let one_shot =
            collective.parts(ranks) > 1 || ranks <= 2 || bytes.saturating_mul(ranks - 1) <= 128 * KIB;
        let order = if one_shot { [OneShot, TwoShot, Ring, Tree] } else { [TwoShot, Ring, Tree, OneShot] };
        let allowed =
            move |&algorithm: &Algorithm| self.algorithms.allows(Some(collective), algorithm as usize);
        order.into_iter().filter(allowed).chain(order)
    }

    /// The protocol for a collective or, with none, for a send. `bytes` is what a rank pushes in one hop.
    pub fn protocol(&self, collective: Option<Collective>, bytes: usize) -> Protocol {
        use Protocol::*;
        let order = match bytes {
            // With no data there would be no flag.
            0 => return Simple,
            _ if bytes <= 128 * KIB => [Ll, Ll128, Simple],
            _ if bytes <= 2 * MIB => [Ll128, Simple, Ll],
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
