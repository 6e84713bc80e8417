//! The size of a communicator's links.

use allfold_exec::gpu::TEAMS_PER_BLOCK;
use allfold_kernels::{ALL_PAIRS_RANKS, Protocol, RING_UNITS, UNIT_BYTES, all_pairs_units};
use allfold_transports::{BufferClass, Layout, Queues, Traffic};

use crate::state::agreement::Agreement;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
/// The slots that all ranks on a GPU use for a large call. This much stays in its second-level cache.
const CACHED_BYTES: usize = 32 * MIB;
/// Likewise for slots that are polled, which leave it sooner.
const POLLED_BYTES: usize = 35 * MIB / 2;

/// The slots of one block over NVLink. While it sends that much, it waits for two fences and two flags, which take six one-way
/// delays. At a block's speed and with a delay of 1 µs, that is a sixteenth of its time.
const BLOCK_SLOT_BYTES: usize = 2 * MIB;

/// NCCL's default for `NCCL_BUFFSIZE`.
const NCCL_BUFFER: usize = 4 * MIB;

/// The links of a communicator.
pub fn layout(agreement: &Agreement) -> Layout {
    let Agreement { ranks, domains, largest_domain, host_ranks, ctas, .. } = *agreement;
    // The CPU executor and the proxies speak Simple only.
    let has_flags = host_ranks == 0 && (domains == 1 || largest_domain > 1);
    Layout::new(ranks, |traffic, protocol| match (traffic, protocol) {
        (_, Protocol::Ll | Protocol::Ll128) if !has_flags => Queues::default(),
        // There are connectors for sends to every rank, so they must be few.
        (Traffic::PointToPoint, Protocol::Ll | Protocol::Ll128) if agreement.is_sparse => Queues::default(),
        (Traffic::AllPairs, _) => all_pairs_queues(agreement, protocol),
        (Traffic::Short, Protocol::Ll) => short_queues(agreement),
        (Traffic::Ring, _) => ring_queues(agreement, protocol),
        (Traffic::ZeroCopy, Protocol::Simple)
            if has_all_pairs_kernel(agreement)
                || (agreement.asks_for_multicast && domains == 1)
                || agreement.uses_copy_engines =>
        {
            // A rank that takes a slot for its second barrier may have a peer that still reads its offers.
            Queues { channels: ctas, slots: 4, slot_bytes: 0 }
        }
        (Traffic::Multicast, Protocol::Simple) if agreement.asks_for_multicast && domains == 1 => {
            Queues { slots: 4, ..queues(agreement, protocol, ctas, 1, ctas * MIB / ranks) }
        }
        (Traffic::Signal, Protocol::Simple) => Queues {
            channels: if agreement.is_sparse && domains > 1 { 4 } else { 32 },
            slots: 1,
            slot_bytes: 0,
        },
        (Traffic::Access, Protocol::Simple) if domains > 1 => queues(agreement, protocol, 1, 8, MIB),
        (Traffic::Adjacent, Protocol::Simple)
            if agreement.asks_for_ring && ranks > 3 && fills_nvlink(agreement) =>
        {
            nvlink_queues(agreement, 2)
        }
        (
            Traffic::Short
            | Traffic::ZeroCopy
            | Traffic::Multicast
            | Traffic::Signal
            | Traffic::Adjacent
            | Traffic::Access,
            _,
        ) => Queues::default(),
        (Traffic::Tagged, _) if host_ranks < ranks => Queues::default(),
        (Traffic::Tagged, _) if domains > 1 => {
            queues(agreement, protocol, 1, 4, MIB.min(16 * MIB / (ranks - 1)))
        }
        (_, Protocol::Simple) if domains > 1 => network_queues(agreement, traffic),
        _ if domains > 1 => flagged_queues_beside_a_network(agreement, traffic, protocol),
        (Traffic::Wide, _) => Queues::default(),
        _ => one_host_queues(agreement, traffic, protocol),
    })
}

/// That of NVLS. Between hosts its links carry data too.
pub fn multicast_class<'a>(layout: &'a Layout, agreement: &Agreement) -> &'a BufferClass {
    layout.class(if agreement.domains > 1 { Traffic::Wide } else { Traffic::Multicast }, Protocol::Simple)
}

/// A link of about so many bytes.
fn queues(agreement: &Agreement, protocol: Protocol, channels: usize, slots: usize, bytes: usize) -> Queues {
    let units =
        (as_asked(bytes, agreement.link_bytes, protocol) / (channels * slots * UNIT_BYTES)).clamp(1, 256);
    // Warps take four units at a time.
    let units = if units > 4 { units / 4 * 4 } else { units };
    Queues { channels, slots, slot_bytes: units * UNIT_BYTES }
}

/// A send to every peer, a receive from every peer and a local copy fit in one launch.
fn transfer_channels(&Agreement { ranks, ctas, .. }: &Agreement) -> usize {
    (ctas * TEAMS_PER_BLOCK / (2 * (ranks - 1).max(1) + 1)).clamp(1, ctas)
}

fn one_host_queues(agreement: &Agreement, traffic: Traffic, protocol: Protocol) -> Queues {
    let Agreement { ranks, host_ranks, sharers, time_sliced, ctas, link_bytes, .. } = *agreement;
    let (peers, is_transfer) = ((ranks - 1).max(1), traffic == Traffic::PointToPoint);
    if host_ranks == ranks {
        // A slot is cheaper to write again once it has left the reader's own cache.
        let slots = ((2 * MIB / peers).min(link_bytes) / (64 * KIB)).next_power_of_two().max(4);
        return queues(agreement, protocol, 1, slots, slots * 64 * KIB);
    }
    if protocol == Protocol::Simple && !is_transfer && fills_nvlink(agreement) {
        return nvlink_queues(agreement, peers);
    }
    let (slots, rank_bytes) = match protocol {
        // Each round of slices costs a time slice of every rank.
        Protocol::Simple if time_sliced && !is_transfer => (2, 32 * MIB),
        Protocol::Simple => (2, (16 * MIB).min(CACHED_BYTES / sharers)),
        Protocol::Ll if is_transfer => (4, MIB),
        Protocol::Ll128 if is_transfer => (2, 4 * MIB),
        Protocol::Ll => (8, 4 * MIB),
        // An eighth more keeps nearly all warps busy in a broadcast among eight ranks.
        Protocol::Ll128 => (2, (8 * MIB).min(CACHED_BYTES * 9 / 8 / sharers)),
    };
    let channels = if is_transfer { transfer_channels(agreement) } else { ctas };
    queues(agreement, protocol, channels, slots, rank_bytes / peers)
}

fn fills_nvlink(agreement: &Agreement) -> bool {
    agreement.has_nvlink && (agreement.domains, agreement.host_ranks, agreement.sharers) == (1, 0, 1)
}

/// Those of Simple, for a block that serves so many peers.
fn nvlink_queues(agreement: &Agreement, peers: usize) -> Queues {
    // Several teams overlap their loads and stores better than one. But each keeps all its links in the block's shared memory.
    let teams = if peers < 16 { 8 } else { 1 };
    // To reduce a slice, a team needs a unit for each warp.
    let block_bytes = (BLOCK_SLOT_BYTES / peers).max(2 * TEAMS_PER_BLOCK * UNIT_BYTES);
    queues(
        agreement,
        Protocol::Simple,
        agreement.ctas * teams,
        2,
        (agreement.ctas * block_bytes).max(16 * MIB / peers),
    )
}

/// A channel has one socket or NIC, and only so many bytes under way, so even one block serves four. But each of its teams keeps
/// all its links in the block's shared memory.
fn wide_channels(ctas: usize, pairs: usize) -> usize {
    if pairs <= 40 { ctas.max(4) } else { ctas }
}

/// Those of Simple in a job of several hosts. A network needs large messages, so channels give way before slots do.
fn network_queues(agreement: &Agreement, traffic: Traffic) -> Queues {
    if agreement.is_sparse {
        return sparse_queues(agreement, traffic);
    }
    let Agreement { ranks, domains, host_ranks, ctas, .. } = *agreement;
    let (channels, rank_bytes, pairs) = match traffic {
        // The ranks of its host and of its rail.
        Traffic::Wide => {
            let pairs = ranks / domains + domains - 2;
            (wide_channels(ctas, pairs), if host_ranks == ranks { 16 } else { 64 } * MIB, pairs)
        }
        Traffic::PointToPoint => (transfer_channels(agreement).min(8), 16 * MIB, ranks - 1),
        _ => (ctas.min(16), 16 * MIB, ranks - 1),
    };
    let (channels, bytes) = (if host_ranks == ranks { 4 } else { channels }, rank_bytes / pairs.min(64));
    let (slots, least_bytes) = if traffic == Traffic::Wide { (2, 64 * KIB) } else { (4, 128 * KIB) };
    queues(agreement, Protocol::Simple, channels.min(bytes / least_bytes), slots, bytes)
}

/// Likewise where they are made on first use. A port of 400 Gb/s needs 800 KB under way if a round trip takes 16 µs.
fn sparse_queues(agreement: &Agreement, traffic: Traffic) -> Queues {
    let Agreement { ranks, domains, largest_domain, host_ranks, ctas, .. } = *agreement;
    let (channels, bytes, least_bytes) = match traffic {
        // The ranks of its domain, and about as many of its rail as the all-reduces of all sizes use.
        Traffic::Wide => {
            let pairs = largest_domain + 2 * domains.ilog2() as usize + 2;
            (
                wide_channels(ctas, pairs),
                if host_ranks == ranks { 16 } else { 64 } * MIB / pairs.min(64),
                64 * KIB,
            )
        }
        Traffic::PointToPoint => (ctas.min(4), (16 * MIB / largest_domain).clamp(MIB / 2, MIB), 128 * KIB),
        // An all-to-all has a link to each domain, and uses several at once.
        _ => (ctas.min(8), (128 * MIB / domains).clamp(MIB / 4, MIB / 2), 64 * KIB),
    };
    let channels = if host_ranks == ranks { 4 } else { channels };
    queues(agreement, Protocol::Simple, channels.min(bytes / least_bytes), 2, bytes)
}

/// Only pairs on one host have these. Between hosts the same call takes Simple's links, channel for channel and slot for slot.
fn flagged_queues_beside_a_network(agreement: &Agreement, traffic: Traffic, protocol: Protocol) -> Queues {
    let simple = network_queues(agreement, traffic);
    let (slots, rank_bytes) = if protocol == Protocol::Ll { (4, MIB) } else { (2, 4 * MIB) };
    let bytes = rank_bytes * if traffic == Traffic::Wide { 2 } else { 1 } / (agreement.largest_domain - 1);
    let own = queues(agreement, protocol, simple.channels, slots, bytes);
    Queues { slot_bytes: own.slot_bytes.min(simple.slot_bytes), ..own }
}

/// A value of `NCCL_BUFFSIZE` below NCCL's default caps a link. A higher one enlarges Simple's slots in proportion.
fn as_asked(bytes: usize, link_bytes: usize, protocol: Protocol) -> usize {
    match link_bytes {
        ..NCCL_BUFFER => bytes.min(link_bytes),
        NCCL_BUFFER..usize::MAX if protocol == Protocol::Simple => {
            bytes * (link_bytes.min(1 << 30) / MIB) / (NCCL_BUFFER / MIB)
        }
        _ => bytes,
    }
}

pub(super) fn has_all_pairs_kernel(agreement: &Agreement) -> bool {
    agreement.domains == 1 && agreement.host_ranks == 0 && (2..=ALL_PAIRS_RANKS).contains(&agreement.ranks)
}

/// Every warp is a channel. LL serves small calls, so it needs fewer. Among few ranks a slice in LL128 is long. So on one GPU,
/// where LL's extra traffic is cheap, it is the quicker for more bytes.
fn all_pairs_queues(agreement: &Agreement, protocol: Protocol) -> Queues {
    if !has_all_pairs_kernel(agreement) || agreement.time_sliced || protocol == Protocol::Simple {
        return Queues::default();
    }
    let Agreement { ranks, sharers, ctas, .. } = *agreement;
    let (slots, slot_bytes) = (2, all_pairs_units(protocol, ranks) * UNIT_BYTES);
    let in_cache = POLLED_BYTES / (sharers * (ranks - 1) * slots * slot_bytes);
    let most = match (protocol, ranks) {
        (Protocol::Ll, 2) if sharers == ranks => 1024,
        (Protocol::Ll, 3 | 4) if sharers == ranks => 448,
        (Protocol::Ll, _) => 256,
        _ => in_cache,
    };
    Queues { channels: most.min(ctas * TEAMS_PER_BLOCK), slots, slot_bytes }
}

/// Half as many one-shot calls as there are slots can be under way on a channel, or a quarter as many two-shot calls. Up to four
/// ranks have one-shot for all that is short.
fn short_queues(agreement: &Agreement) -> Queues {
    let (usual, peers) = (all_pairs_queues(agreement, Protocol::Ll), (agreement.ranks - 1).max(1));
    let (slots, rank_bytes) =
        if peers > 3 { (16, 8 * MIB) } else { (1 << (2 * TEAMS_PER_BLOCK / peers).ilog2(), 4 * MIB) };
    Queues { channels: usual.channels.min(rank_bytes / (peers * slots * UNIT_BYTES)), slots, ..usual }
}

/// Where LL128 is safe, all-pairs algorithms are better than a ring, so it has links only if it was asked for.
fn ring_queues(agreement: &Agreement, protocol: Protocol) -> Queues {
    let (units, rank_bytes) = if protocol == Protocol::Ll { (1, MIB) } else { (RING_UNITS, 8 * MIB) };
    let is_wanted = agreement.ranks > 3 && (protocol == Protocol::Ll || agreement.asks_for_ring);
    if !is_wanted || all_pairs_queues(agreement, protocol).channels == 0 {
        return Queues::default();
    }
    let (slots, slot_bytes) = (2, units * UNIT_BYTES);
    let room = rank_bytes / ((agreement.ranks - 1) * slots * slot_bytes);
    Queues { channels: room.min(agreement.ctas * TEAMS_PER_BLOCK), slots, slot_bytes }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nccl_s_default_buffer_changes_nothing_and_a_larger_one_enlarges_slots() {
        let slot_bytes = |ranks, domains, traffic, link_bytes| {
            let agreement = Agreement {
                ranks,
                domains,
                largest_domain: ranks / domains,
                host_ranks: 0,
                sharers: 1,
                time_sliced: false,
                has_one_host: true,
                is_sparse: false,
                asks_for_ring: false,
                asks_for_multicast: false,
                asks_for_collnet: false,
                uses_copy_engines: false,
                has_nvlink: false,
                block_speed: 1.0,
                ctas: 32,
                link_bytes,
            };
            layout(&agreement).class(traffic, Protocol::Simple).queues.slot_bytes
        };
        let few = |bytes| slot_bytes(2, 1, Traffic::Collective, bytes);
        let many = |bytes| slot_bytes(128, 16, Traffic::Wide, bytes);
        assert_eq!(few(4 * MIB), few(usize::MAX));
        assert!(many(MIB) < many(usize::MAX) && many(8 * MIB) >= 2 * many(usize::MAX));
    }

    #[test]
    fn only_ranks_on_one_gpu_get_the_ll_channels_that_were_measured_there() {
        for (ranks, sharers, channels) in [(2, 2, 1024), (4, 4, 448), (2, 1, 256), (4, 1, 256), (4, 2, 256)] {
            let agreement = Agreement {
                ranks,
                domains: 1,
                largest_domain: ranks,
                host_ranks: 0,
                sharers,
                time_sliced: false,
                has_one_host: true,
                is_sparse: false,
                asks_for_ring: false,
                asks_for_multicast: false,
                asks_for_collnet: false,
                uses_copy_engines: false,
                has_nvlink: false,
                block_speed: 1.0,
                ctas: 64,
                link_bytes: usize::MAX,
            };
            assert_eq!(
                all_pairs_queues(&agreement, Protocol::Ll).channels,
                channels,
                "{ranks} ranks, {sharers} on a GPU"
            );
        }
    }
}
