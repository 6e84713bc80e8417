//! Decides how the hosts are joined, and starts a rank's pumps. A plugin is used if every rank has it, and else RDMA likewise.

use std::io;
use std::sync::Arc;

use allfold_control::health::Health;
use allfold_control::{Interface, Mailbox, Rendezvous, best_interfaces};
use allfold_cuda::{Context, Stream};
use allfold_plugins::Job;
use allfold_plugins::net::Net;
use allfold_transports::net::{self, Buffers, Port, Pumps, Stripe, Tcp, Wire, plugin, rdma};
use allfold_transports::{AbortWord, Layout, Route, Traffic};
use serde::{Deserialize, Serialize};

use crate::error::{ErrorKind, Result, ensure};
use crate::routing::Network;
use crate::settings::{NetworkKind, NetworkSettings};
use crate::survey::Survey;

/// What a rank has to reach other hosts with.
#[derive(Serialize, Deserialize)]
struct Offer {
    /// The fabric of its ports. If it has devices that it cannot use, why.
    rdma: std::result::Result<Option<String>, String>,
    forced: Option<NetworkKind>,
    /// For TCP and for its ports, its NICs with their speeds, and the stripes that it would like.
    nics: [Vec<(String, Option<f64>)>; 2],
    stripes: [usize; 2],
}

pub struct Networking<'a> {
    pub job: Job,
    /// For each rank.
    pub hosts: &'a [usize],
    pub settings: NetworkSettings,
    pub survey: &'a Survey,
    pub layout: &'a Layout,
    /// The rank's context, which is current, and a stream in it.
    pub gpu: Option<(Context, Stream)>,
}

/// The way to other hosts that the ranks have agreed on.
pub struct Uplink<'a> {
    pub network: Network,
    networking: Networking<'a>,
    /// For the log.
    means: String,
    /// None means TCP.
    ports: Vec<Box<dyn Port>>,
    is_near: bool,
    stripes: usize,
    nics: Vec<String>,
}

impl<'a> Networking<'a> {
    pub fn agree(self, meeting: &mut Rendezvous) -> Result<Uplink<'a>> {
        let plugin = self.agree_on_plugin(meeting)?;
        let found = match self.settings.kind {
            _ if plugin.is_some() => Ok(plugin.iter().flat_map(plugin::ports).collect()),
            Some(NetworkKind::Tcp) => Ok(Vec::new()),
            _ => rdma::ports(&self.settings.rdma),
        };
        let rdma = found
            .as_ref()
            .map(|ports| ports.first().map(|port| port.fabric().to_owned()))
            .map_err(ToString::to_string);
        let (mut ports, is_near) = self.nearest(found.unwrap_or_default());
        let interfaces = best_interfaces()?;
        let speed = |it: &Interface| (it.megabits > 0).then(|| f64::from(it.megabits) / 8e3);
        let nics: [Vec<_>; 2] = [
            interfaces.iter().map(|it| (it.name.clone(), speed(it))).collect(),
            ports.iter().map(|port| (port.device().into(), port.speed())).collect(),
        ];
        let stripes = [
            self.settings.sockets.unwrap_or(self.tcp_stripes()?.max(interfaces.len())),
            ports.len().saturating_mul(self.settings.queue_pairs),
        ];
        let offers = meeting.all_gather(Offer { rdma, forced: self.settings.kind, nics, stripes })?;
        let uses_rdma = self.agree_on_rdma(&offers)?;
        let kind = usize::from(uses_rdma);
        let stripes = offers
            .iter()
            .map(|offer| offer.stripes[kind])
            .fold(1, usize::max)
            .min(self.layout.lanes(Traffic::Wide));
        ports.truncate(if uses_rdma { stripes } else { 0 });

        let nics = offers[self.job.rank].nics[kind].iter().take(stripes).map(|nic| nic.0.clone()).collect();
        let network = Network { rdma: uses_rdma, speed: self.slowest_host(&offers, kind) };
        let means = plugin
            .map_or(if uses_rdma { "RDMA" } else { "TCP" }.into(), |it| format!("the plugin {}", it.name));
        Ok(Uplink { means, network, networking: self, ports, is_near, stripes, nics })
    }

    /// One thread cannot fill a fast NIC, so the pumps of a host get up to half of its cores. A large job has fewer,
    /// because each takes two descriptors for every peer.
    fn tcp_stripes(&self) -> io::Result<usize> {
        let neighbours = self.hosts.iter().filter(|&&host| host == self.hosts[self.job.rank]).count();
        let cores = std::thread::available_parallelism()?.get();
        Ok((cores / (2 * neighbours)).min(128 / self.hosts.len()).clamp(2, 8))
    }

    fn agree_on_plugin(&self, meeting: &mut Rendezvous) -> Result<Option<Arc<Net>>> {
        let load = |name: &Option<String>| Net::load(self.job, name.as_deref());
        let own = self.settings.plugin.as_ref().map_or(Err("NCCL_NET names another network".into()), load);
        let names = meeting.all_gather(own.as_ref().map(|net| net.name.clone()).map_err(Clone::clone))?;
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

    /// The ports that this rank should use, and whether all are near enough to its GPU to reach its memory.
    fn nearest(&self, mut ports: Vec<Box<dyn Port>>) -> (Vec<Box<dyn Port>>, bool) {
        let mut devices: Vec<_> = ports.iter().map(|port| port.device().to_owned()).collect();
        devices.dedup();
        let nearest = self.survey.nearest_nics(&devices);
        let place = |port: &dyn Port| nearest.iter().position(|nic| nic.0 == port.device());
        ports.retain(|port| place(&**port).is_some());
        ports.sort_by_key(|port| place(&**port));
        let is_near = nearest.iter().all(|nic| Some(nic.1) <= self.settings.gpu_direct);
        let reaches_gpu = is_near && ports.iter().all(|port| port.reaches_gpus());
        (ports, reaches_gpu)
    }

    fn agree_on_rdma(&self, offers: &[Offer]) -> Result<bool> {
        let first = offers.iter().find_map(|offer| offer.rdma.clone().ok()?);
        let obstacle = offers.iter().enumerate().find_map(|(rank, offer)| match &offer.rdma {
            Err(why) => Some(format!("rank {rank} cannot use its RDMA devices ({why})")),
            Ok(None) if offer.forced == Some(NetworkKind::Tcp) => {
                Some(format!("rank {rank} is set to use TCP"))
            }
            Ok(None) => Some(format!("rank {rank} has no RDMA device")),
            Ok(kind) => (*kind != first).then(|| "some hosts have InfiniBand and others RoCE".into()),
        });
        let Some(obstacle) = obstacle else { return Ok(true) };
        ensure!(
            offers.iter().all(|offer| offer.forced != Some(NetworkKind::Rdma)),
            Usage,
            "NCCL_NET is IB, but {obstacle}"
        );
        if self.job.rank == 0 && offers.iter().any(|offer| offer.rdma != Ok(None)) {
            static WARNED: std::sync::Once = std::sync::Once::new();
            WARNED.call_once(|| {
                log::warn!("there are RDMA devices, but the hosts are joined by TCP: {obstacle}")
            });
        }
        Ok(false)
    }

    fn slowest_host(&self, offers: &[Offer], kind: usize) -> Option<f64> {
        let of_host = |host: usize| {
            let on_host = offers.iter().zip(self.hosts).filter(|(_, other)| **other == host);
            let nics: std::collections::BTreeMap<_, _> =
                on_host.flat_map(|(offer, _)| offer.nics[kind].clone()).collect();
            nics.into_values().sum::<Option<f64>>().filter(|&speed| speed > 0.0)
        };
        (0..=*self.hosts.iter().max()?).try_fold(f64::INFINITY, |least, host| Some(least.min(of_host(host)?)))
    }
}

impl Uplink<'_> {
    /// Fills in the routes to the ranks of other hosts. They are good while the pumps live. `wide` tells for each
    /// rank whether it needs wide links.
    pub fn start(
        self,
        wide: &[bool],
        abort: &AbortWord,
        health: &Arc<Health>,
        routes: &mut [Route],
        meeting: &mut Rendezvous,
    ) -> Result<Pumps> {
        let Self {
            networking: Networking { job: Job { rank, .. }, survey, ref settings, .. },
            stripes,
            ref nics,
            ..
        } = self;
        let cpus =
            |stripe: usize| survey.cpus_near(stripe.checked_rem(nics.len()).map(|at| nics[at].as_str()));
        let ignores = settings.ignores_affinity;
        let (buffers, wires) = net::near(cpus(0).as_deref(), ignores, || self.wire(wide))?;
        let place = if buffers.gpu_bytes() > 0 { "GPU" } else { "host" };
        buffers.routes().for_each(|(peer, route)| routes[peer] = route);

        let mailboxes = (0..stripes).map(|_| Mailbox::open(true)).collect::<io::Result<Vec<_>>>()?;
        let contacts =
            meeting.all_gather(mailboxes.iter().map(Mailbox::contact).cloned().collect::<Vec<_>>())?;
        let mut pumps = Pumps::new(rank, buffers, abort, health);
        for (number, (wire, mailbox)) in wires.into_iter().zip(mailboxes).enumerate() {
            let stripe =
                Stripe { wire, mailbox, contacts: contacts.iter().map(|it| it[number].clone()).collect() };
            net::near(cpus(number).as_deref(), ignores, || pumps.start(stripe, stripes))?;
        }
        log::info!(
            "rank {rank} reaches other hosts by {} on {}, in {stripes} stripes through {place} memory",
            self.means,
            nics.join(", ")
        );
        Ok(pumps)
    }

    /// Makes the buffers, on the GPU if that works, and a wire for each stripe. With no ports that is TCP.
    fn wire(&self, wide: &[bool]) -> Result<(Buffers, Vec<Box<dyn Wire>>)> {
        let Self {
            networking: Networking { job: Job { rank, .. }, hosts, layout, gpu, .. },
            ref ports,
            is_near,
            stripes,
            ..
        } = *self;
        let remote = (0..hosts.len()).filter(|&peer| hosts[peer] != hosts[rank]);
        let peers: Vec<_> = remote.map(|peer| (peer, wide[peer])).collect();
        let (context, stream) = gpu.unzip();
        let attempt = |on_gpu| {
            let buffers = Buffers::new(layout, &peers, context, on_gpu)?;
            let wires = ports.iter().map(|port| port.wires(&buffers, stream, stripes.div_ceil(ports.len())));
            let mut by_port = wires.collect::<io::Result<Vec<_>>>()?;
            let mut wire = |stripe: usize| by_port.get_mut(stripe % ports.len().max(1))?.pop();
            let wires = (0..stripes).map(|stripe| wire(stripe).unwrap_or_else(|| Box::new(Tcp))).collect();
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
