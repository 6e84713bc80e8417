//! The choice by sizes that were measured: for one host on which ranks share a GPU or have none, and for sends.

use allfold_exec::Arithmetic;
use allfold_kernels::Protocol;
use allfold_plan::{Algorithm, Collective};
use allfold_transports::{BufferClass, Traffic};

use super::{Selector, is_plain};
use crate::state::agreement::Agreement;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
/// NCCL's default for `NCCL_BUFFSIZE`. Only a lower value asks for small links.
const USUAL_LINK_BYTES: usize = 4 * MIB;

impl Selector {
    pub(super) fn choose_as_measured(
        &self,
        collective: Collective,
        bytes: usize,
        arithmetic: Option<Arithmetic>,
    ) -> (Algorithm, &BufferClass) {
        use Algorithm::*;
        let (ranks, parts) = (self.agreement.ranks, collective.parts(self.agreement.ranks));
        // One-shot saves a hop, and pays with more bytes.
        let max_pushed = match collective {
            _ if !(self.whole_lines && self.has_all_pairs_kernel()) => 128 * KIB,
            Collective::AllReduce if ranks == 2 => 3 * MIB,
            Collective::AllReduce => self.max_for_all_pairs_ll(collective, OneShot),
            _ => MIB,
        };
        let one_shot = match self.agreement.time_sliced {
            // There a hop costs a turn of every rank, and two-shot takes a round's bytes for each.
            true => {
                collective != Collective::AllReduce
                    || bytes <= self.max_for_time_sliced_one_shot()
                    || ranks == 2
            }
            false => parts > 1 || bytes.saturating_mul(ranks - 1) <= max_pushed,
        };
        let order = if one_shot { [OneShot, TwoShot, Ring, Tree] } else { [TwoShot, Ring, Tree, OneShot] };
        let (algorithm, program) = (order.into_iter().chain(Algorithm::ALL))
            .filter(|&it| self.is_asked_for(collective, it))
            .chain(order)
            .filter(|&it| self.may_serve(collective, it))
            .find_map(|it| Some((it, self.programs.collective(collective, it)?)))
            .expect("one-shot always applies");

        let pushed = match self.agreement.time_sliced {
            // Simple has the largest slots, and its fences are nothing beside a turn.
            true => usize::MAX,
            false => (parts * bytes).div_ceil(program.chunks()).saturating_mul((ranks - 1).max(1)),
        };
        let class = |protocol| self.class(collective, algorithm, protocol, is_plain(arithmetic));
        let max_for_ll = match class(Protocol::Ll).traffic {
            Traffic::AllPairs => Some(self.max_for_all_pairs_ll(collective, algorithm)),
            Traffic::Ring => Some((ranks - 1) * self.round_bytes(Traffic::Ring, Protocol::Ll)),
            _ => None,
        };
        (algorithm, class(self.protocol(Some(collective), pushed, max_for_ll)))
    }

    /// What all channels of a link carry with one slot each.
    fn round_bytes(&self, traffic: Traffic, protocol: Protocol) -> usize {
        let class = self.layout.class(traffic, protocol);
        class.queues.channels * class.slot_payload()
    }

    /// Up to here, time-sliced ranks are quickest with one-shot through the slots.
    fn max_for_time_sliced_one_shot(&self) -> usize {
        2 * self.round_bytes(Traffic::Collective, Protocol::Simple)
    }

    /// The most that the straight-line kernel pushes in LL. It is quick only with one slice for each channel.
    fn max_for_all_pairs_ll(&self, collective: Collective, algorithm: Algorithm) -> usize {
        let ranks = self.agreement.ranks;
        let most = match (collective, algorithm) {
            _ if ranks <= 4 => usize::MAX,
            // Up to three times this, a lone one-shot is a little quicker. But a group of two-shots is much quicker.
            (Collective::AllReduce, Algorithm::OneShot) => 112 * KIB,
            _ if collective.reduces() => 240 * KIB,
            _ => 192 * KIB,
        };
        most.min((ranks - 1) * self.round_bytes(Traffic::AllPairs, Protocol::Ll))
    }

    /// From this size of the largest buffer on, to save the copies is worth two barriers and a launch.
    pub fn least_window_bytes(&self) -> usize {
        let Agreement { ranks, sharers, time_sliced, .. } = self.agreement;
        self.within_small_links(match sharers {
            _ if time_sliced => self.max_for_time_sliced_one_shot(),
            // Between GPUs the same bytes cross the links either way.
            1 => 16 * MIB,
            _ => (32 * MIB / (ranks * ranks)).max(3 * MIB / 2),
        })
    }

    /// Likewise for registrations. They cost a launch and a barrier more, and calls that have none pay for the try.
    pub fn least_ipc_bytes(&self) -> usize {
        let Agreement { ranks, sharers, .. } = self.agreement;
        self.within_small_links(if sharers == 1 {
            64 * MIB
        } else {
            (36 * MIB / ranks).saturating_sub(2 * MIB)
        })
    }

    /// Copies through small links are slow, so there it pays sooner to do without.
    fn within_small_links(&self, bytes: usize) -> usize {
        let link_bytes = self.agreement.link_bytes;
        if link_bytes < USUAL_LINK_BYTES { bytes.min(link_bytes) } else { bytes }
    }

    /// For a send to a peer, or a receive from it.
    pub(super) fn transfer_class(&self, peer: usize, bytes: usize) -> &BufferClass {
        let has_flags = !self.is_remote(peer) && !self.agreement.is_sparse;
        let protocol = if has_flags { self.protocol(None, bytes, None) } else { Protocol::Simple };
        self.layout.class(Traffic::PointToPoint, protocol)
    }

    /// The protocol for a collective or, with none, for a send. `bytes` is what a rank pushes in one hop. The
    /// straight-line kernel has its own limit for LL.
    fn protocol(
        &self,
        collective: Option<Collective>,
        bytes: usize,
        all_pairs_ll: Option<usize>,
    ) -> Protocol {
        use Protocol::*;
        // LL128 spends a sixteenth of a link on flags, and saves Simple's fences and barriers.
        let Agreement { ranks, sharers, .. } = self.agreement;
        let relays =
            matches!(collective, Some(Collective::Broadcast(_))) && ranks > 2 && self.has_all_pairs_kernel();
        let is_straight_line = all_pairs_ll.is_some();
        let max_for_ll = match collective {
            // A send that needs a second round of slots is quicker in LL128.
            None if self.can_use(Ll128) => self.round_bytes(Traffic::PointToPoint, Ll).min(128 * KIB),
            _ => all_pairs_ll.unwrap_or(128 * KIB),
        };
        let max_for_ll128 = match is_straight_line {
            _ if sharers == ranks && (is_straight_line || relays) => usize::MAX,
            true => 32 * MIB,
            false => 2 * MIB,
        };
        let order = match bytes {
            // With no data there would be no flag.
            0 => return Simple,
            _ if bytes <= max_for_ll => [Ll, Ll128, Simple],
            _ if bytes <= max_for_ll128 => [Ll128, Simple, Ll],
            _ => [Simple, Ll128, Ll],
        };
        self.protocols(collective, order).next().unwrap_or(Simple)
    }
}
