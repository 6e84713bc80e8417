//! The algorithm and protocol for each call.

use allfold_control::Rendezvous;
use allfold_exec::{Partition, Task};
use allfold_kernels::Protocol;
use allfold_plan::{Algorithm, Collective};
use allfold_transports::{Layout, Traffic};

use crate::agreement::{Agreement, Profile};
use crate::call::{Operation, Work};
use crate::error::Result;
use crate::programs::Programs;
use crate::routing::Fabric;
use crate::settings::Choices;
use crate::survey::Survey;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// Picks for each call. It gives the same answer on every rank.
pub struct Tuning {
    agreement: Agreement,
    layout: Layout,
    programs: Programs,
    whole_lines: bool,
    algorithms: Choices,
    protocols: Choices,
}

/// What init has found out. All but `rank` and `survey` is the same on every rank.
pub struct Findings<'a> {
    pub rank: usize,
    pub survey: &'a Survey,
    pub profiles: &'a [Profile],
    pub agreement: Agreement,
    pub layout: Layout,
    pub fabric: Fabric,
}

impl Tuning {
    pub fn agree(findings: Findings, _meeting: &mut Rendezvous) -> Result<Self> {
        let Findings { rank, profiles, agreement, layout, fabric, .. } = findings;
        let settings = profiles[0].settings.clone();
        Ok(Self {
            agreement,
            layout,
            programs: Programs::new(agreement.ranks, rank),
            whole_lines: fabric.whole_lines,
            algorithms: settings.algorithms,
            protocols: settings.protocols,
        })
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Selects a program and links for the work.
    pub fn bind(&self, work: &Work) -> Task<'_> {
        let Work { input, output, bytes, arithmetic, .. } = *work;
        let (program, collective) = match work.operation {
            Operation::Transfer(peer, direction) => (self.programs.transfer(peer, direction), None),
            Operation::Collective(collective) => {
                let mut algorithms = self.algorithms(collective, bytes);
                let program =
                    algorithms.find_map(|algorithm| self.programs.collective(collective, algorithm));
                (program.expect("one-shot always applies"), Some(collective))
            }
        };
        let parts = collective.map_or(1, |collective: Collective| collective.parts(self.agreement.ranks));
        let peers = if collective.is_some() { (self.agreement.ranks - 1).max(1) } else { 1 };
        let pushed = (parts * bytes).div_ceil(program.chunks()).saturating_mul(peers);
        let exchanges = self.has_exchanges() && program.runs_as_exchange(arithmetic);
        let protocol = self.protocol(collective, pushed, exchanges);
        let traffic = match collective {
            None => Traffic::PointToPoint,
            Some(_) if exchanges && protocol != Protocol::Simple => Traffic::Exchange,
            Some(_) => Traffic::Collective,
        };
        let channel = self.layout.channel(traffic, protocol);
        let partition = Partition::new(bytes, parts, program.chunks(), channel);
        Task { program, channel, partition, input, output, arithmetic }
    }

    /// Whether the links can carry a protocol.
    fn can_use(&self, protocol: Protocol) -> bool {
        self.layout.channel(Traffic::Collective, protocol).queues.lanes > 0
            && (protocol != Protocol::Ll128 || self.whole_lines)
    }

    /// Whether the communicator has links for exchanges.
    fn has_exchanges(&self) -> bool {
        self.layout.lanes(Traffic::Exchange) > 0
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
                "NCCL_PROTO={} cannot be met, so another protocol is used: LL needs every rank on a GPU of one host, \
                 and LL128 needs P2P within one GPU or over NVLink",
                self.protocols.text
            );
        }
    }
}
