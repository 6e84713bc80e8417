//! Decides how the hosts are joined, and starts a rank's proxies. A plugin is used if every rank has it, and else RDMA
//! likewise. If any rank asks for encryption, all take TCP.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use allfold_control::Bootstrap;
use allfold_control::health::Health;
use allfold_control::net::{Endpoint, Interface, best_interfaces};
use allfold_cuda::{Context, Stream};
use allfold_plugins::Job;
use allfold_plugins::net::Net;
use allfold_transports::net::fabric::{self, Capacities};
use allfold_transports::net::{
    self, Buffers, Port, Proxies, Stripe, Tcp, Wire, WireOptions, Wires, plugin, rdma,
};
use allfold_transports::{AbortWord, Layout, Route, Traffic};
use serde::{Deserialize, Serialize};

use super::encryption;
use crate::error::{ErrorKind, Result, ensure};
use crate::settings::{NetworkKind, NetworkSettings};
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

/// Their names and speeds.
type Nics = Vec<(String, Option<f64>)>;
type Ports = Vec<Box<dyn Port>>;

pub struct Networking<'a> {
    pub job: Job,
    /// For each rank.
    pub hosts: &'a [usize],
    pub domains: &'a [usize],
    pub settings: NetworkSettings,
    pub topology: &'a LocalTopology,
    pub layout: &'a Layout,
    /// The rank's context, which is current, and a stream in it.
    pub gpu: Option<(Context, Stream)>,
}

/// The way to other hosts that the ranks have agreed on.
pub struct Uplink<'a> {
    pub network: Network,
    networking: Networking<'a>,
    /// The transport's name.
    pub means: String,
    /// None means TCP.
    ports: Vec<Box<dyn Port>>,
    is_near: bool,
    /// A plugin's ports do not fail over.
    uses_verbs: bool,
    /// Another port of the host, for a rank that has only one, and whether it is as near as GPUDirect needs.
    spare: Option<(Box<dyn Port>, bool)>,
    /// Whether TCP may stand in for RDMA.
    has_tcp_in_reserve: bool,
    stripes: usize,
    queue_pairs: usize,
    nics: Vec<String>,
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
        let ((mut ports, is_near, others), uses_rdma) = (self.nearest(ports), fabric.is_some());
        let uses_verbs = uses_rdma && plugin.is_none();
        let spare = (uses_verbs && ports.len() == 1).then(|| self.spare(&*ports[0], others)).flatten();
        let has_tcp_in_reserve = uses_verbs && offers.iter().all(|it| it.forced.is_none());
        let own: (Nics, usize) = if uses_rdma {
            net::allow_all_descriptors();
            (ports.iter().map(|port| (port.device().into(), port.speed())).collect(), ports.len())
        } else {
            let interfaces = best_interfaces()?;
            let speed = |it: &Interface| (it.megabits > 0).then(|| f64::from(it.megabits) / 8e3);
            let stripes = self.settings.sockets.unwrap_or(self.tcp_stripes()?.max(interfaces.len()));
            (interfaces.iter().map(|it| (it.name.clone(), speed(it))).collect(), stripes)
        };
        let (nics, stripes): (Vec<_>, Vec<_>) = bootstrap.all_gather(own)?.into_iter().unzip();
        let stripes = stripes.into_iter().fold(1, usize::max).min(self.layout.channels(Traffic::Wide));
        let queue_pairs = offers.iter().map(|offer| offer.queue_pairs).fold(1, usize::max);
        ports.truncate(stripes);

        let network = Network { rdma: uses_rdma, speed: self.slowest_domain(&nics) };
        let nics = nics[self.job.rank].iter().take(stripes).map(|nic| nic.0.clone()).collect();
        let tcp = if self.settings.encrypts { "encrypted TCP" } else { "TCP" };
        let means = plugin
            .map_or(if uses_rdma { "RDMA" } else { tcp }.into(), |it| format!("the plugin {}", it.name));
        Ok(Uplink {
            means,
            network,
            networking: self,
            ports,
            is_near,
            uses_verbs,
            spare,
            has_tcp_in_reserve,
            stripes,
            queue_pairs,
            nics,
        })
    }

    /// One thread cannot fill a fast NIC, so the proxies of a host get up to half of its cores. A large job has fewer,
    /// because each takes two descriptors for every peer.
    fn tcp_stripes(&self) -> io::Result<usize> {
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
        let is_near = nearest.iter().all(|nic| Some(nic.1) <= self.settings.gpu_direct);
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

    fn slowest_domain(&self, nics: &[Nics]) -> Option<f64> {
        let of_domain = |domain: usize| {
            let ranks = (0..nics.len()).filter(|&rank| self.domains[rank] == domain);
            let of_rank =
                |rank: usize| nics[rank].iter().map(move |(name, speed)| ((self.hosts[rank], name), *speed));
            let nics: std::collections::BTreeMap<_, _> = ranks.flat_map(of_rank).collect();
            nics.into_values().sum::<Option<f64>>().filter(|&speed| speed > 0.0)
        };
        (0..=*self.domains.iter().max()?).try_fold(f64::INFINITY, |least, it| Some(least.min(of_domain(it)?)))
    }
}

impl Uplink<'_> {
    /// Fills in the routes to the ranks of other hosts. They are good while the proxies live. `wide` tells for each
    /// rank whether it needs wide links.
    pub fn start(
        self,
        wide: &[bool],
        abort: &AbortWord,
        health: &Arc<Health>,
        routes: &mut [Route],
        bootstrap: &mut Bootstrap,
    ) -> Result<Proxies> {
        let Self {
            networking: Networking { job: Job { rank, .. }, topology, ref settings, .. },
            stripes,
            ref nics,
            ..
        } = self;
        let cpus =
            |stripe: usize| topology.cpus_near(stripe.checked_rem(nics.len()).map(|at| nics[at].as_str()));
        let ignores = settings.ignores_affinity;
        let (buffers, wires) =
            net::near(cpus(0).as_deref(), ignores, || self.wire(wide, health.host_timeout()))?;
        let place = if buffers.gpu_bytes() > 0 { "GPU" } else { "host" };
        buffers.routes().for_each(|(peer, route)| routes[peer] = route);

        let endpoints = (0..stripes).map(|_| Endpoint::open(true)).collect::<io::Result<Vec<_>>>()?;
        let contacts =
            bootstrap.all_gather(endpoints.iter().map(Endpoint::contact).cloned().collect::<Vec<_>>())?;
        let mut proxies = Proxies::new(rank, buffers, abort, health);
        for (number, (wires, endpoint)) in wires.into_iter().zip(endpoints).enumerate() {
            let stripe =
                Stripe { wires, endpoint, contacts: contacts.iter().map(|it| it[number].clone()).collect() };
            net::near(cpus(number).as_deref(), ignores, || proxies.start(stripe, stripes))?;
        }
        self.await_connections(&proxies, health.host_timeout(), bootstrap)?;
        log::info!(
            "rank {rank} reaches other hosts by {} on {}, in {stripes} stripes through {place} memory",
            self.means,
            nics.join(", ")
        );
        Ok(proxies)
    }

    /// Ends on all ranks together. They wait in rounds of the bootstrap, so that each hears of another's failure or death.
    fn await_connections(
        &self,
        proxies: &Proxies,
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
                "{} has not connected rank {rank} to rank {} within {} s (see ALLFOLD_HOST_TIMEOUT)",
                self.means,
                first.peer,
                timeout.as_secs_f64()
            );
        }
    }

    /// Makes the buffers, on the GPU if that works, and the wires of each stripe. With no ports that is TCP.
    fn wire(&self, wide: &[bool], host_timeout: Duration) -> Result<(Buffers, Vec<Wires>)> {
        let Self {
            networking: Networking { job: Job { rank, .. }, domains, layout, gpu, ref settings, .. },
            ref ports,
            is_near,
            stripes,
            queue_pairs,
            ..
        } = *self;
        let remote = (0..domains.len()).filter(|&peer| domains[peer] != domains[rank]);
        let peers: Vec<_> = remote.map(|peer| (peer, wide[peer])).collect();
        let (context, stream) = gpu.unzip();
        let options =
            WireOptions { count: stripes.div_ceil(ports.len().max(1)), queue_pairs, host_timeout, stream };
        let key =
            settings.encrypts.then(|| settings.key.as_ref().map_or_else(Arc::default, |key| key.0.clone()));
        let attempt = |on_gpu| {
            let buffers = Buffers::new(layout, &peers, context, on_gpu)?;
            let tcp = Tcp { host_timeout, key: key.clone(), staging: buffers.staging.clone() };
            let tcp = || Box::new(tcp.clone()) as Box<dyn Wire>;
            // Among several ports, each is the spare of the one before.
            let is_mutual = self.uses_verbs && ports.len() > 1;
            let options = WireOptions { count: options.count * (1 + usize::from(is_mutual)), ..options };
            let mut by_port =
                ports.iter().map(|port| port.wires(&buffers, options)).collect::<io::Result<Vec<_>>>()?;
            let mut wire = |stripe: usize| by_port.get_mut(stripe % ports.len().max(1))?.pop();
            let spare = self.spare.iter().filter(|(_, is_near)| *is_near || !on_gpu);
            let made = spare.flat_map(|(port, _)| {
                port.wires(&buffers, options)
                    .inspect_err(|error| log::info!("rank {rank} has no spare port: {error}"))
            });
            let mut spares = made.flatten();
            let wires = |stripe| Wires {
                own: wire(stripe).unwrap_or_else(tcp),
                spare: if is_mutual { wire(stripe + 1) } else { spares.next() },
                tcp: self.has_tcp_in_reserve.then(tcp),
            };
            let wires = (0..stripes).map(wires).collect();
            Result::Ok((buffers, wires))
        };
        if !(is_near && context.is_some() && !ports.is_empty()) {
            return attempt(false);
        }
        attempt(true).or_else(|error| {
            static WARNED: std::sync::Once = std::sync::Once::new();
            WARNED.call_once(|| {
                log::warn!("rank {rank} cannot use GPUDirect RDMA, and goes through host memory: {error}")
            });
            attempt(false)
        })
    }
}
