//! Whether P2P between two ranks is worth a try, and what it can carry. The rules are NCCL's.

use std::collections::{BTreeMap, HashSet};
use std::io::{BufRead, BufReader};

use super::{Failure, Reach};
use crate::settings::P2pLevel;
use crate::state::agreement::RankInfo;
use crate::state::topology::LocalTopology;

pub(super) fn wants_p2p(info: &RankInfo) -> bool {
    info.gpu.is_some() && info.settings.p2p && info.settings.p2p_links.level != Some(P2pLevel::Never)
}

/// For each `local` rank, of its domain, how this one may reach it if the link passes its test.
pub(super) fn reaches(
    rank: usize,
    local: &[usize],
    hosts: &[usize],
    infos: &[RankInfo],
    topology: &LocalTopology,
) -> BTreeMap<usize, Reach> {
    let uuid = |rank: usize| infos[rank].gpu.map(|gpu| gpu.uuid);
    let gpus = local.iter().filter_map(|&it| uuid(it)).collect::<HashSet<_>>().len();
    let level = || infos[rank].settings.p2p_links.level.unwrap_or_else(|| default_level(gpus, is_amd));
    let reach = |peer: usize| {
        let is_wanted = peer != rank && [rank, peer].iter().all(|&it| wants_p2p(&infos[it]));
        let Some((own, other)) = uuid(rank).zip(uuid(peer)).filter(|_| is_wanted) else {
            return Reach::Unwanted;
        };
        // NVML sees no GPU of another host. A clique has only GPUs from Hopper on.
        if own == other || hosts[peer] != hosts[rank] {
            return Reach::Lines;
        }
        let status = allfold_cuda::p2p_status(own, other);
        if !status.has_nvlink {
            // With no NVML nothing is known of the path, and the test alone decides unless the user asks for NVLink.
            let located = topology.locate(&[own, other]);
            let distance = located
                .map_or(P2pLevel::OneSwitch, |(machine, at)| machine.path(at[0], at[1]).distance.into());
            if distance > level() {
                log::info!("ranks {rank} and {peer} are farther apart than NCCL_P2P_LEVEL allows");
                return Reach::Unwanted;
            }
        }
        if status.is_refused {
            Reach::Failed(Failure::Unsupported)
        } else if status.has_nvlink && keep_lines_whole(infos[rank].architecture, infos[peer].architecture) {
            Reach::Lines
        } else {
            Reach::Words
        }
    };
    local.iter().map(|&peer| (peer, reach(peer))).collect()
}

/// P2P through a CPU is slower than shared memory, except between two GPUs on AMD's.
fn default_level(gpus: usize, is_amd: impl Fn() -> bool) -> P2pLevel {
    if gpus <= 2 && is_amd() { P2pLevel::BetweenCpus } else { P2pLevel::Switches }
}

fn is_amd() -> bool {
    let lines =
        std::fs::File::open("/proc/cpuinfo").into_iter().flat_map(|file| BufReader::new(file).lines());
    lines.map_while(Result::ok).take_while(|line| !line.is_empty()).any(|line| line.ends_with("AuthenticAMD"))
}

/// Before Hopper, only like GPUs are known to.
fn keep_lines_whole(a: u32, b: u32) -> bool {
    a == b || a.min(b) >= 90
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_two_gpus_on_amd_use_p2p_through_a_cpu_by_default() {
        let levels = [(2, true), (3, true), (2, false)].map(|(gpus, is_amd)| default_level(gpus, || is_amd));
        assert_eq!(levels, [P2pLevel::BetweenCpus, P2pLevel::Switches, P2pLevel::Switches]);
    }
}
