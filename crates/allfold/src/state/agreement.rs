//! What the ranks tell each other at init, and what they all conclude from it.
//! Every rank must select alike, so nothing else may enter the choice of an algorithm.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;

use allfold_cuda::Context;
use allfold_plan::{Algorithm, Collective, DENSE_RANKS};
use serde::{Deserialize, Serialize};

use crate::error::{Result, ensure};
use crate::settings::{Choices, Settings};

/// The GB/s that a block of an H100 loads and also stores, as measured on the slow-link bed.
const HOPPER_BLOCK_SPEED: f64 = 39.0;

/// If the cores are the bound, slots that stay in the caches save about a sixth of their time. One core sends about 1.3 GB/s by TCP,
/// so this still covers a round trip of 400 µs.
const CACHED_LINK_BYTES: usize = 512 << 10;

/// One rank's account of itself.
#[derive(Clone, Serialize, Deserialize)]
pub struct RankInfo {
    version: String,
    /// Equal for ranks that can pass descriptors to each other.
    scope: u64,
    /// Ranks that differ in this count as being on different hosts. Routing sets it for all ranks alike.
    pub host_part: usize,
    /// The name of its NVLink domain, if that spans hosts. Routing sets it too.
    pub clique: Option<String>,
    /// Its process, if that is time-sliced with others on its GPU.
    pub time_sliced: Option<u32>,
    /// It is a CPU rank with no core to spare for a proxy.
    pub lacks_cores: bool,
    pub gpu: Option<Gpu>,
    /// Of its GPU, as in "sm_90".
    pub architecture: u32,
    /// The nominal GB/s of all NVLinks of its GPU that it may use, if that is known.
    pub nvlink_speed: Option<f64>,
    pub settings: Settings,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Gpu {
    pub uuid: [u8; 16],
    pub multiprocessors: usize,
}

impl RankInfo {
    pub fn new(scope: u64, gpu: Option<Gpu>, settings: Settings) -> Self {
        let version = env!("CARGO_PKG_VERSION").into();
        Self {
            version,
            scope,
            host_part: 0,
            clique: None,
            time_sliced: None,
            lacks_cores: false,
            gpu,
            architecture: 0,
            nvlink_speed: None,
            settings,
        }
    }

    /// That of GPUs before Hopper is assumed from the A100's clock, and that of later ones to be Hopper's.
    fn block_speed(&self) -> f64 {
        HOPPER_BLOCK_SPEED * if (1..90).contains(&self.architecture) { 1.41 / 1.98 } else { 1.0 }
    }

    /// Blocks are taken from the user's model, so a rank has the fewest that fill its links. A block sends about half of what it stores.
    fn default_ctas(&self, sharers: usize) -> usize {
        match self.nvlink_speed {
            // That is enough for PCIe and any NIC.
            Some(0.0) if sharers == 1 => 8,
            // On a mesh, a ring has only some of the slots.
            Some(speed) if sharers == 1 => {
                ((2.0 * speed / self.block_speed()) as usize).next_multiple_of(4).max(16)
            }
            _ => 32,
        }
    }
}

/// For each rank, the number of its host. Hosts are numbered in the order of their first ranks, and one with too many counts as several.
pub fn hosts(infos: &[RankInfo]) -> Vec<usize> {
    let mut counts = HashMap::new();
    numbered(infos.iter().map(|info| {
        let host = (info.scope, &info.settings.host, info.host_part);
        let before = counts.entry(host).and_modify(|it| *it += 1).or_insert(0);
        (host, *before / DENSE_RANKS)
    }))
}

/// Likewise for its *domain*: the ranks that need no network between them. That is a host, or the hosts that NVLink joins.
pub fn domains(infos: &[RankInfo]) -> Vec<usize> {
    // For each clique, the first host of the domain that is being filled, and its ranks.
    let (hosts, mut open) = (hosts(infos), HashMap::new());
    let first_host = |(host, ranks): (usize, &Vec<usize>)| {
        let Some(clique) = &infos[ranks[0]].clique else { return host };
        let domain = open.entry(clique).or_insert((host, 0));
        *domain = if domain.1 + ranks.len() > DENSE_RANKS {
            (host, ranks.len())
        } else {
            (domain.0, domain.1 + ranks.len())
        };
        domain.0
    };
    let first_hosts = Vec::from_iter(members(&hosts).iter().enumerate().map(first_host));
    numbered(hosts.iter().map(|&host| first_hosts[host]))
}

/// The ranks of each host or domain, given that of each rank.
pub fn members(numbers: &[usize]) -> Vec<Vec<usize>> {
    let mut members = vec![Vec::new(); numbers.iter().max().map_or(0, |last| last + 1)];
    numbers.iter().enumerate().for_each(|(rank, &number)| members[number].push(rank));
    members
}

fn numbered<Key: Hash + Eq>(keys: impl Iterator<Item = Key>) -> Vec<usize> {
    let mut known = HashMap::new();
    let number = |key| {
        let next = known.len();
        *known.entry(key).or_insert(next)
    };
    keys.map(number).collect()
}

impl Gpu {
    pub fn of(context: Context) -> Result<Self> {
        Ok(Self {
            uuid: context.device().uuid()?,
            multiprocessors: context.device().multiprocessors()? as usize,
        })
    }
}

/// The facts about a communicator that its ranks agree on.
#[derive(Clone, Copy, Debug)]
pub struct Agreement {
    pub ranks: usize,
    pub domains: usize,
    /// The most ranks in one domain.
    pub largest_domain: usize,
    pub has_one_host: bool,
    /// Whether links between domains are made on first use, and collectives use only some.
    pub is_sparse: bool,
    /// The ranks with no GPU.
    pub host_ranks: usize,
    /// The most ranks on one GPU.
    pub sharers: usize,
    /// Whether the ranks are a process each on one host, and some of them are time-sliced on a GPU.
    pub time_sliced: bool,
    /// Whether `NCCL_ALGO` is set, and allows a ring for an all-reduce.
    pub asks_for_ring: bool,
    /// Whether all ranks have `NCCL_NVLS_ENABLE=1`, and a GPU each in domains of several ranks.
    pub asks_for_multicast: bool,
    /// Whether all ranks want CollNet, in several domains, and all or none have a GPU.
    pub asks_for_collnet: bool,
    /// Whether all ranks have the zero-CTA policy, and their kernels run at once in one domain.
    pub uses_copy_engines: bool,
    /// Whether all GPUs are known to have NVLinks.
    pub has_nvlink: bool,
    /// The GB/s that a block of the slowest GPU loads and also stores.
    pub block_speed: f64,
    /// The most blocks in one rank's kernel.
    pub ctas: usize,
    /// The most bytes of slots in one buffer class to one peer.
    pub link_bytes: usize,
}

impl Agreement {
    pub fn reach(infos: &[RankInfo]) -> Result<Self> {
        let (first, algorithms) = (&infos[0], &infos[0].settings.algorithms);
        let (domains, gpus) =
            (members(&domains(infos)), numbered(infos.iter().map(|it| it.gpu.map(|gpu| gpu.uuid))));
        let (sizes, by_gpu) = (|| domains.iter().map(Vec::len), members(&gpus));
        let (ranks, has_one_host) = (infos.len(), hosts(infos).iter().all(|&host| host == 0));
        let is_bound_by_cores = domains.len() > 1 && infos.iter().all(|it| it.lacks_cores);
        let asked = infos.iter().flat_map(|it| it.settings.link_bytes).min();
        let link_bytes = asked.unwrap_or(if is_bound_by_cores { CACHED_LINK_BYTES } else { usize::MAX });
        let mut agreement = Self {
            ranks,
            has_one_host,
            is_sparse: ranks > DENSE_RANKS
                || (domains.len() > 1
                    && !first.settings.reproducible
                    && infos.iter().any(|it| it.settings.sparse)),
            domains: sizes().count(),
            largest_domain: sizes().fold(0, usize::max),
            host_ranks: 0,
            sharers: 0,
            time_sliced: false,
            asks_for_ring: !algorithms.text.is_empty()
                && algorithms.allows(Some(Collective::AllReduce), Algorithm::Ring as usize),
            asks_for_multicast: false,
            asks_for_collnet: false,
            uses_copy_engines: false,
            has_nvlink: infos.iter().all(|it| it.nvlink_speed > Some(0.0)),
            block_speed: infos.iter().map(RankInfo::block_speed).fold(f64::INFINITY, f64::min),
            ctas: usize::MAX,
            link_bytes,
        };
        for (rank, RankInfo { version, gpu, settings, .. }) in infos.iter().enumerate() {
            let expected = &first.version;
            ensure!(
                version == expected,
                Usage,
                "rank {rank} runs allfold {version}, but rank 0 runs {expected}"
            );
            same("NCCL_ALGO", rank, &settings.algorithms, &first.settings.algorithms)?;
            same("NCCL_PROTO", rank, &settings.protocols, &first.settings.protocols)?;
            let (theirs, expected) = (u8::from(settings.reproducible), u8::from(first.settings.reproducible));
            ensure!(
                theirs == expected,
                Usage,
                "ALLFOLD_REPRODUCIBLE is {theirs} on rank {rank}, but {expected} on rank 0"
            );
            let Some(Gpu { multiprocessors, .. }) = *gpu else {
                agreement.host_ranks += 1;
                continue;
            };

            let sharers = &by_gpu[gpus[rank]];
            ensure!(
                sharers.len() == 1 || settings.sharing != Some(false),
                Usage,
                "ranks {sharers:?} share a GPU, which NCCL_MULTI_RANK_GPU_ENABLE=0 forbids"
            );
            // A block fills a multiprocessor, and the kernels of all ranks on a GPU must fit on it together.
            let room = multiprocessors / sharers.len();
            ensure!(
                room > 0,
                Usage,
                "{} ranks share a GPU with {multiprocessors} multiprocessors",
                sharers.len()
            );
            // By default they leave room for a second communicator.
            let default = infos[rank].default_ctas(sharers.len()).min((room / 2).max(1));
            agreement.ctas = agreement.ctas.min(room).min(settings.max_ctas.unwrap_or(default));
            agreement.sharers = agreement.sharers.max(sharers.len());
        }
        ensure!(
            !(agreement.is_sparse && first.settings.reproducible),
            Usage,
            "ALLFOLD_REPRODUCIBLE=1 needs a link between every two ranks, which {ranks} ranks are too many for: the limit is {DENSE_RANKS}. \
             With NCCL_ALGO=allreduce:tree a sum does not depend on the size of its call"
        );
        if agreement.host_ranks == agreement.ranks {
            agreement.ctas = 1;
        }
        agreement.asks_for_multicast = infos.iter().all(|it| it.settings.multicast)
            && (agreement.host_ranks, agreement.sharers) == (0, 1)
            && sizes().all(|size| size > 1)
            && !agreement.is_sparse;
        agreement.asks_for_collnet = infos.iter().all(|it| it.settings.collnet == Some(true))
            && agreement.domains > 1
            && [0, ranks].contains(&agreement.host_ranks);
        let processes: HashSet<_> = infos.iter().flat_map(|info| info.time_sliced).collect();
        agreement.time_sliced = has_one_host && agreement.sharers > 1 && processes.len() == ranks;
        agreement.uses_copy_engines = infos.iter().all(|it| it.settings.zero_ctas == Some(true))
            && (agreement.domains, agreement.host_ranks, agreement.time_sliced) == (1, 0, false);
        Ok(agreement)
    }
}

fn same(variable: &str, rank: usize, theirs: &Choices, first: &Choices) -> Result<()> {
    let (text, expected) = (&theirs.text, &first.text);
    ensure!(
        theirs.masks == first.masks,
        Usage,
        "{variable} is {text:?} on rank {rank}, but {expected:?} on rank 0"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::tests::with;

    fn on_gpu(gpu: u8, variables: &[(&str, &str)]) -> RankInfo {
        RankInfo::new(0, Some(Gpu { uuid: [gpu; 16], multiprocessors: 132 }), with(variables).unwrap())
    }

    #[test]
    fn the_kernels_of_all_ranks_on_a_gpu_fit_on_it() {
        let ctas = |infos: Vec<RankInfo>| Agreement::reach(&infos).unwrap().ctas;
        assert_eq!(ctas((0..8).map(|gpu| on_gpu(gpu, &[])).collect()), 32);
        assert_eq!(ctas(vec![on_gpu(0, &[]); 8]), 8);
        assert_eq!(ctas(vec![on_gpu(0, &[("NCCL_MAX_CTAS", "64")]); 8]), 16);
        assert_eq!(ctas(vec![on_gpu(0, &[]), on_gpu(1, &[("NCCL_MAX_CTAS", "3")])]), 3);
    }

    #[test]
    fn a_gpu_of_its_own_gives_a_rank_the_blocks_that_fill_its_links() {
        for (architecture, speed, ctas) in
            [(70, 150.0, 16), (80, 300.0, 24), (89, 0.0, 8), (90, 450.0, 24), (100, 900.0, 48)]
        {
            let info = |gpu| RankInfo { architecture, nvlink_speed: Some(speed), ..on_gpu(gpu, &[]) };
            assert_eq!(Agreement::reach(&[info(0), info(1)]).unwrap().ctas, ctas, "sm_{architecture}");
            assert_eq!(Agreement::reach(&[info(0), info(0)]).unwrap().ctas, 32, "sm_{architecture}");
        }
    }

    #[test]
    fn a_host_or_a_clique_with_too_many_ranks_is_cut_into_parts() {
        let sizes = |infos: &[RankInfo]| Vec::from_iter(members(&domains(infos)).iter().map(Vec::len));
        assert_eq!(sizes(&vec![RankInfo::new(0, None, with(&[]).unwrap()); 300]), [128, 128, 44]);
        let in_rack = |rank: u64| RankInfo {
            clique: Some("rack".into()),
            ..RankInfo::new(rank / 6, None, with(&[]).unwrap())
        };
        assert_eq!(sizes(&Vec::from_iter((0..300).map(in_rack))), [126, 126, 48]);
    }

    #[test]
    fn links_between_hosts_are_small_only_if_all_ranks_lack_cores() {
        let link_bytes = |ranks: [(u64, bool); 2], variables| {
            let info = |(scope, lacks_cores)| RankInfo {
                lacks_cores,
                ..RankInfo::new(scope, None, with(variables).unwrap())
            };
            Agreement::reach(&ranks.map(info)).unwrap().link_bytes
        };
        assert_eq!(link_bytes([(0, true), (1, true)], &[]), CACHED_LINK_BYTES);
        assert_eq!(link_bytes([(0, true), (1, true)], &[("NCCL_BUFFSIZE", "2000000")]), 2_000_000);
        assert_eq!(link_bytes([(0, true), (1, false)], &[]), usize::MAX);
        assert_eq!(link_bytes([(0, true), (0, true)], &[]), usize::MAX);
    }

    #[test]
    fn a_sparse_job_refuses_to_promise_rank_order() {
        let infos = vec![RankInfo::new(0, None, with(&[("ALLFOLD_REPRODUCIBLE", "1")]).unwrap()); 129];
        assert!(Agreement::reach(&infos[1..]).is_ok());
        assert!(Agreement::reach(&infos).unwrap_err().to_string().contains("129 ranks are too many"));
    }

    #[test]
    fn another_version_is_refused_with_both() {
        let other = RankInfo { version: "9.9.9".into(), ..on_gpu(1, &[]) };
        let text = Agreement::reach(&[on_gpu(0, &[]), other]).unwrap_err().to_string();
        assert_eq!(text, concat!("rank 1 runs allfold 9.9.9, but rank 0 runs ", env!("CARGO_PKG_VERSION")));
    }

    #[test]
    fn sharing_can_be_forbidden() {
        let strict = |gpu| on_gpu(gpu, &[("NCCL_MULTI_RANK_GPU_ENABLE", "0")]);
        let text = Agreement::reach(&[strict(0), strict(1), strict(0)]).unwrap_err().to_string();
        assert!(text.contains("ranks [0, 2] share a GPU"), "{text}");
    }
}
