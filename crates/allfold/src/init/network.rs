//! Decides how the hosts are joined, and starts a rank's proxies. A plugin is used if every rank has it, and else RDMA
//! likewise. If any rank asks for encryption, all take TCP.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use allfold_control::Bootstrap;
use allfold_control::health::Health;
use allfold_control::net::{Endpoint, Interface, allow_all_descriptors, best_interfaces};
use allfold_cuda::Context;
use allfold_kernels::Connector;
use allfold_plugins::Job;
use allfold_plugins::net::Net;
use allfold_topology::Distance;
use allfold_transports::net::fabric::{self, Capacities};
use allfold_transports::net::{Nics, Port, Proxies, Stripe, plugin, rdma};
use allfold_transports::{AbortWord, Layout, Traffic};
use serde::{Deserialize, Serialize};

use super::encryption;
use crate::error::{ErrorKind, Result, ensure};
use crate::settings::{NetworkKind, NetworkSettings};
use crate::state::agreement::members;
use crate::state::fabric::Network;
use crate::state::topology::LocalTopology;

/// What a rank has to reach other hosts with.
#[derive(Serialize, Deserialize)]
struct Offer {
    /// Those of its ports. If it has devices that it cannot use, why.
    fabrics: std::result::Result<Capacities, String>,
    forced: Option<NetworkKind>,
    queue_pairs: usize,
}

/// The names and speeds of a rank's NICs.
type Speeds = Vec<(String, Option<f64>)>;
type Ports = Vec<Box<dyn Port>>;

pub struct Networking<'a> {
    pub job: Job,
    /// For each rank.
    pub hosts: &'a [usize],
    pub domains: &'a [usize],
    pub settings: NetworkSettings,
    pub topology: &'a LocalTopology,
    pub layout: &'a Layout,
    /// Whether its connections are channels of trunks.
    pub shares: bool,
    /// The rank's, which is current.
    pub context: Option<Context>,
}

/// The way to other hosts that the ranks have agreed on.
pub struct Uplink<'a> {
    pub network: Network,
    networking: Networking<'a>,
    /// The transport's name.
    pub means: String,
    /// If one is used, with the name of the rank's first device.
    pub plugin: Option<(Arc<Net>, String)>,
    nics: Nics,
    names: Vec<String>,
}

impl<'a> Networking<'a> {
    pub fn agree(mut self, bootstrap: &mut Bootstrap) -> Result<Uplink<'a>> {
        encryption::agree(self.job, &mut self.settings, bootstrap)?;
        let plugin = self.agree_on_plugin(bootstrap)?;
        let found = match self.settings.kind {
            _ if plugin.is_some() => Ok(plugin.iter().flat_map(plugin::ports).collect()),
            Some(NetworkKind::Tcp) => Ok(Vec::new()),
            _ => rdma::ports(&self.settings.rdma),
        };
        let offers = bootstrap.all_gather(Offer {
            fabrics: found.as_deref().map(fabric::capacities).map_err(ToString::to_string),
            forced: self.settings.kind,
            queue_pairs: self.settings.queue_pairs,
        })?;
        let (fabric, mut ports) = (self.agree_on_fabric(&offers)?, found.unwrap_or_default());
        ports.retain(|port| Some(port.fabric()) == fabric);
        let ((mut ports, reach_gpu, others), uses_rdma) = (self.nearest(ports), fabric.is_some());
        let uses_verbs = uses_rdma && plugin.is_none();
        let spare = (uses_verbs && ports.len() == 1).then(|| self.spare(&*ports[0], others)).flatten();
        let has_tcp_in_reserve = uses_verbs && offers.iter().all(|it| it.forced.is_none());
        let cores_for_each_rank = bootstrap.cores_for_each_rank()?;
        let own: (Speeds, usize) = if uses_rdma {
            allow_all_descriptors();
            (ports.iter().map(|port| (port.device().into(), port.speed())).collect(), ports.len())
        } else {
            let interfaces = best_interfaces()?;
            let speed = |it: &Interface| (it.megabits > 0).then(|| f64::from(it.megabits) / 8e3);
            let stripes =
                self.settings.sockets.unwrap_or(self.tcp_stripes(cores_for_each_rank)?.max(interfaces.len()));
            (interfaces.iter().map(|it| (it.name.clone(), speed(it))).collect(), stripes)
        };
        let (nics, stripes): (Vec<_>, Vec<_>) = bootstrap.all_gather(own)?.into_iter().unzip();
        let stripes = stripes.into_iter().fold(1, usize::max).min(self.layout.channels(Traffic::Wide));
        let queue_pairs = offers.iter().map(|offer| offer.queue_pairs).fold(1, usize::max);
        ports.truncate(stripes);

        let network = Network { rdma: uses_rdma, speed: self.slowest_domain(&nics) };
        let names: Vec<_> = nics[self.job.rank].iter().take(stripes).map(|nic| nic.0.clone()).collect();
        let tcp = if self.settings.encrypts { "encrypted TCP" } else { "TCP" };
        let means = plugin
            .as_ref()
            .map_or(if uses_rdma { "RDMA" } else { tcp }.into(), |it| format!("the plugin {}", it.name));
        let key = self
            .settings
            .encrypts
            .then(|| self.settings.key.as_ref().map_or_else(Arc::default, |key| key.0.clone()));
        let nics = Nics {
            ports,
            reach_gpu,
            uses_verbs,
            spare,
            has_tcp_in_reserve,
            stripes,
            cores_for_each_rank,
            queue_pairs,
            key,
            context: self.context,
        };
        Ok(Uplink {
            means,
            plugin: plugin.zip(names.first().cloned()),
            network,
            networking: self,
            nics,
            names,
        })
    }

    /// One thread cannot fill a fast NIC, so the proxies of a host get up to half of its cores. A large job has fewer,
    /// because each takes two descriptors for every peer.
    fn tcp_stripes(&self, cores_for_each_rank: f64) -> io::Result<usize> {
        // A second thread would only take turns with the first and with the ranks.
        if self.context.is_none() && cores_for_each_rank < 1.0 {
            return Ok(1);
        }
        let neighbours = self.hosts.iter().filter(|&&host| host == self.hosts[self.job.rank]).count();
        let cores = std::thread::available_parallelism()?.get();
        Ok((cores / (2 * neighbours)).min(128 / self.hosts.len()).clamp(2, 8))
    }

    fn agree_on_plugin(&self, bootstrap: &mut Bootstrap) -> Result<Option<Arc<Net>>> {
        let load = |name: &Option<String>| Net::load(self.job, name.as_deref());
        let own = self.settings.plugin.as_ref().map_or(Err("NCCL_NET names another network".into()), load);
        let names = bootstrap.all_gather(own.as_ref().map(|net| net.name.clone()).map_err(Clone::clone))?;
        let first = names.iter().flatten().next();
        let obstacle = names.iter().enumerate().find_map(|(rank, name)| match name {
            Err(why) => Some(format!("rank {rank} has no such plugin: {why}")),
            Ok(name) => (Some(name) != first).then(|| format!("rank {rank} has the plugin {name}")),
        });
        let Some(obstacle) = obstacle else { return Ok(own.ok()) };
        if let Some(Some(name)) = &self.settings.plugin {
            return Err(ErrorKind::Usage
                .error(format!("NCCL_NET is {name:?}, which is neither Socket nor IB, but {obstacle}")));
        }
        first
            .filter(|_| self.job.rank == 0)
            .inspect(|name| log::warn!("the plugin {name} is not used: {obstacle}"));
        Ok(None)
    }

    /// The ports that this rank should use, and whether all are near enough to its GPU to reach its memory. Then the others.
    fn nearest(&self, ports: Ports) -> (Ports, bool, Ports) {
        let mut devices: Vec<_> = ports.iter().map(|port| port.device().to_owned()).collect();
        devices.dedup();
        let nearest = self.topology.nearest_nics(&devices);
        let place = |port: &dyn Port| nearest.iter().position(|nic| nic.0 == port.device());
        let (mut ports, others): (Ports, _) = ports.into_iter().partition(|port| place(&**port).is_some());
        ports.sort_by_key(|port| place(&**port));
        let by_c2c = (self.settings.gpu_direct_by_c2c && self.topology.has_c2c()).then_some(Distance::Cpu);
        let is_near = nearest.iter().all(|nic| Some(nic.1) <= self.settings.gpu_direct.max(by_c2c));
        let reaches_gpu = is_near && ports.iter().all(|port| port.reaches_gpus());
        (ports, reaches_gpu, others)
    }

    /// The nearest of the others that are as fast, which leaves out those for management. Equal hosts choose the same rail.
    fn spare(&self, own: &dyn Port, mut others: Ports) -> Option<(Box<dyn Port>, bool)> {
        others.retain(|port| port.speed() >= own.speed());
        let (mut nearest, is_near, _) = self.nearest(others);
        (!nearest.is_empty()).then(|| (nearest.swap_remove(0), is_near))
    }

    /// None means TCP.
    fn agree_on_fabric<'o>(&self, offers: &'o [Offer]) -> Result<Option<&'o str>> {
        let obstacle = offers.iter().enumerate().find_map(|(rank, offer)| match &offer.fabrics {
            Err(why) => Some(format!("rank {rank} cannot use its RDMA devices ({why})")),
            Ok(fabrics) if !fabrics.is_empty() => None,
            Ok(_) if offer.forced == Some(NetworkKind::Tcp) => Some(format!("rank {rank} is set to use TCP")),
            Ok(_) => Some(format!("rank {rank} has no RDMA device")),
        });
        let best = fabric::best(&Vec::from_iter(offers.iter().flat_map(|offer| &offer.fabrics)));
        if obstacle.is_none() && best.is_some() {
            return Ok(best);
        }
        let obstacle = obstacle.unwrap_or("some hosts have only InfiniBand, and others only RoCE".into());
        ensure!(
            offers.iter().all(|offer| offer.forced != Some(NetworkKind::Rdma)),
            Usage,
            "NCCL_NET is IB, but {obstacle}"
        );
        if self.job.rank == 0 && offers.iter().any(|offer| offer.fabrics != Ok(Capacities::new())) {
            static WARNED: std::sync::Once = std::sync::Once::new();
            WARNED.call_once(|| {
                log::warn!("there are RDMA devices, but the hosts are joined by TCP: {obstacle}")
            });
        }
        Ok(None)
    }

    fn slowest_domain(&self, nics: &[Speeds]) -> Option<f64> {
        let of_domain = |ranks: Vec<usize>| {
            let of_rank =
                |rank: usize| nics[rank].iter().map(move |(name, speed)| ((self.hosts[rank], name), *speed));
            let nics: std::collections::BTreeMap<_, _> = ranks.into_iter().flat_map(of_rank).collect();
            nics.into_values().sum::<Option<f64>>().filter(|&speed| speed > 0.0)
        };
        members(self.domains).into_iter().try_fold(f64::INFINITY, |least, it| Some(least.min(of_domain(it)?)))
    }
}

impl Uplink<'_> {
    /// Starts the proxies with links to some peers, and fills in their connectors. Those are good while the proxies live.
    pub fn start(
        self,
        links: (&Layout, &[(usize, Arc<Layout>)]),
        abort: &AbortWord,
        health: &Arc<Health>,
        table: &mut [Connector],
        bootstrap: &mut Bootstrap,
    ) -> Result<Proxies> {
        let Self {
            networking: Networking { job: Job { rank, .. }, topology, settings, shares, domains, .. },
            means,
            nics,
            names,
            ..
        } = self;
        let endpoints =
            (0..nics.stripes).map(|_| Endpoint::open_with(true, shares)).collect::<io::Result<Vec<_>>>()?;
        let contacts =
            bootstrap.all_gather(endpoints.iter().map(Endpoint::contact).cloned().collect::<Vec<_>>())?;
        let stripe = |(number, endpoint): (usize, _)| Stripe {
            endpoint,
            contacts: contacts.iter().map(|it| it[number].clone()).collect(),
            cpus: topology.cpus_near(number.checked_rem(names.len()).map(|at| names[at].as_str())),
        };
        let (count, stripes) = (nics.stripes, endpoints.into_iter().enumerate().map(stripe).collect());
        let (proxies, connectors) =
            Proxies::start(nics, (stripes, settings.ignores_affinity), links, abort, health)?;
        Layout::fill(table, &connectors);
        Layout::fill(
            table,
            &proxies.signal_connectors((0..domains.len()).filter(|&it| domains[it] != domains[rank])),
        );
        await_connections(&proxies, &means, health.host_timeout(), bootstrap)?;
        let place = if proxies.gpu_bytes() > 0 { "GPU" } else { "host" };
        log::info!(
            "rank {rank} reaches other hosts by {means} on {}, in {count} stripes through {place} memory",
            names.join(", ")
        );
        Ok(proxies)
    }
}

/// Ends on all ranks together. They wait in rounds of the bootstrap, so that each hears of another's failure or death.
fn await_connections(
    proxies: &Proxies,
    means: &str,
    timeout: Duration,
    bootstrap: &mut Bootstrap,
) -> Result<()> {
    const ROUND: Duration = Duration::from_millis(100);
    // Counted in rounds, since one takes any time while a rank is stopped.
    let (mut before, mut stalled) = (0, Duration::ZERO);
    loop {
        let start = Instant::now();
        while matches!(proxies.unconnected(), Ok(Some(_))) && start.elapsed() < ROUND {
            std::thread::sleep(ROUND / 100);
        }
        let mut waiting = Vec::new();
        for (rank, unconnected) in bootstrap.all_gather(proxies.unconnected())?.into_iter().enumerate() {
            let unconnected =
                unconnected.map_err(|why| ErrorKind::System.error(format!("rank {rank} {why}")))?;
            waiting.extend(unconnected.map(|it| (rank, it)));
        }
        let Some((rank, first)) = waiting.first() else { return Ok(()) };
        let links = waiting.iter().map(|(_, it)| it.links).sum();
        stalled =
            if std::mem::replace(&mut before, links) == links { stalled + ROUND } else { Duration::ZERO };
        ensure!(
            stalled < timeout,
            System,
            "{means} has not connected rank {rank} to rank {} within {} s (see ALLFOLD_HOST_TIMEOUT)",
            first.peer,
            timeout.as_secs_f64()
        );
    }
}
