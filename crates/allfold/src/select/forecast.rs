//! A communicator that is only imagined, for `allfold simulate`. It chooses by the same code as a real one.

use std::collections::BTreeSet;

use allfold_plan::{Collective, DENSE_RANKS, MAX_RANKS};
use allfold_topology::{Distance, Kind, Machine};

use super::cluster::{Cluster, Description, assumed_speed};
use super::{BufferPath, Choice, Mapped, Request, Selector, links};
use crate::error::{Result, ensure};
use crate::op::config::AlgoConfig;
use crate::op::work::Operation;
use crate::settings::{NetworkKind, NetworkSettings, Settings};
use crate::state::agreement::{Agreement, Gpu, RankInfo};
use crate::state::fabric::Network;

/// What a communicator would do. Times are in µs.
pub struct Forecast {
    /// On buffers that no peer has mapped.
    pub choice: Choice,
    /// Of the whole call.
    pub time: f64,
    /// What the links alone would need.
    pub link_time: f64,
    /// What takes most of the time.
    pub bound: &'static str,
    /// The bytes that leave by the NIC of each GPU: on the host that sends the least, and on the one that sends the most.
    pub nic_bytes: [Vec<f64>; 2],
}

/// A rank on each GPU of some machines, with this process's settings.
pub struct Imagined(Selector);

/// How Linux's names of Ethernet interfaces start. A topology file tells them from RDMA devices by nothing else.
const ETHERNET: [&str; 4] = ["eth", "en", "em", "bond"];

fn network(machine: &Machine, rdma: bool) -> Network {
    let shares = machine.share_nics(&machine.fastest_nics());
    let nics: BTreeSet<_> = shares.iter().flatten().map(|uplink| uplink.nic).collect();
    Network { rdma, speed: nics.iter().map(|&nic| machine.nodes[nic].speed).sum() }
}

/// Whether RDMA would join such machines, with this process's settings, and the GB/s that each host's NICs are assumed
/// to carry if the machine does not tell.
pub fn network_of(machine: &Machine, only_tcp: bool) -> Result<(bool, Option<f64>)> {
    let is_ethernet = |&nic: &usize| match &machine.nodes[nic].kind {
        Kind::Nic { name } => ETHERNET.iter().any(|start| name.starts_with(start)),
        _ => false,
    };
    let nics = machine.nics();
    let rdma = match NetworkSettings::from_environment()?.kind {
        _ if only_tcp => false,
        Some(kind) => kind == NetworkKind::Rdma,
        None => nics.is_empty() || !nics.iter().all(is_ethernet),
    };
    Ok((rdma, assumed_speed(network(machine, rdma))))
}

impl Imagined {
    /// Of so many `hosts`, which RDMA or TCP joins.
    pub fn new(machine: &Machine, hosts: usize, rdma: bool) -> Result<Self> {
        Selector::imagine(machine, hosts, rdma, Settings::from_environment()?).map(Self)
    }

    /// `bytes` is those of the call's count.
    pub fn chosen(&self, collective: Collective, bytes: usize) -> Forecast {
        self.forecast(collective, bytes, self.0.default_config(collective, bytes, None))
    }

    /// For each algorithm that the settings allow, in its fastest protocol.
    pub fn of_each_algorithm(&self, collective: Collective, bytes: usize) -> Vec<Forecast> {
        let mut all =
            Vec::from_iter(self.0.configs(collective, None).map(|it| self.forecast(collective, bytes, it)));
        all.sort_by(|a, b| a.time.total_cmp(&b.time));
        let mut seen = BTreeSet::new();
        all.retain(|it| seen.insert(it.choice.algorithm));
        all
    }

    /// All that the times rest on, as sentences.
    pub fn assumptions(&self) -> Vec<String> {
        self.0.assumptions()
    }

    fn forecast(&self, collective: Collective, bytes: usize, config: AlgoConfig) -> Forecast {
        let (operation, mapped) = (Operation::Collective(collective), Mapped::default());
        let request = Request { operation, bytes, arithmetic: None, config: Some(config), mapped };
        let [time, link_time] = self.0.times(collective, bytes, None, config);
        let choice = self.0.select(&request).schedule.choice(BufferPath::Copies);
        let nic_bytes = self.0.remote_bytes(collective, bytes, config.algorithm());
        Forecast { choice, time, link_time, bound: self.0.bound(collective, bytes, config), nic_bytes }
    }
}

impl Selector {
    pub(super) fn imagine(machine: &Machine, hosts: usize, rdma: bool, settings: Settings) -> Result<Self> {
        let gpus = machine.gpus();
        let (each, ranks) = (gpus.len(), gpus.len().saturating_mul(hosts));
        ensure!(
            each > 0,
            Argument,
            "the machine has no GPU: a skeleton file has only their slots, so name a --gpu and a --nic for them"
        );
        ensure!(
            each <= DENSE_RANKS,
            Argument,
            "the machine has {each} GPUs, but a domain has at most {DENSE_RANKS} ranks"
        );
        ensure!(
            (1..=MAX_RANKS).contains(&ranks),
            Argument,
            "{hosts} hosts with {each} GPUs make {ranks} ranks, but a communicator has 1 to {MAX_RANKS}"
        );
        let gpu = |rank| Gpu { uuid: (rank as u128).to_le_bytes(), multiprocessors: 132 };
        let architecture =
            |gpu: usize| if let Kind::Gpu { sm: Some(sm) } = machine.nodes[gpu].kind { sm } else { 0 };
        let info = |rank: usize| {
            let mut info = RankInfo::new((rank / each) as u64, Some(gpu(rank)), settings.clone());
            info.architecture = architecture(gpus[rank % each]);
            info.nvlink_speed =
                Some(if settings.p2p { machine.nvlink_speed(gpus[rank % each]) } else { 0.0 });
            info
        };
        let infos = Vec::from_iter((0..ranks).map(info));
        let agreement = Agreement::reach(&infos)?;

        let members = gpus.iter().copied().map(Some).enumerate().collect();
        let first = Description::new(machine, members, |_, _| settings.p2p, rdma, settings.relays);
        let descriptions = (0..hosts).map(|host| first.shifted(host * each)).collect();
        let cluster = Cluster::new(descriptions, (hosts > 1).then(|| network(machine, rdma)));

        let on_nvlink = |a, b| a == b || machine.path(a, b).distance <= Distance::NvSwitch;
        let whole_lines = settings.p2p && gpus.iter().all(|&a| gpus.iter().all(|&b| on_nvlink(a, b)));
        let is_new = |&gpu: &usize| architecture(gpu) >= 90;
        let multicasts = agreement.asks_for_multicast && machine.has_nvswitch() && gpus.iter().all(is_new);
        let mut selector = Self::new(
            0,
            agreement,
            links::layout(&agreement),
            whole_lines,
            settings,
            cluster.with_multicast(multicasts),
        );
        selector.network_sums = [agreement.asks_for_collnet && rdma; 3];
        selector.drop_long_programs(selector.long_programs());
        Ok(selector)
    }
}
