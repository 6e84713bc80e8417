//! The hosts of a communicator, as the algorithms and the cost model see them. An NVLink domain is one host to them.
//!
//! Ranks of one host may see different machines, each from its container. So the first rank of each host
//! describes it, and all others take its word.

use std::collections::{BTreeMap, BTreeSet};

use allfold_control::Bootstrap;
use allfold_plan::{Host, Medium, Placement, Wire, Wiring};
use allfold_plugins::Job;
use allfold_topology::{self as topology, Machine, Peer};
use serde::{Deserialize, Serialize};

use super::Findings;
use crate::error::Result;
use crate::state::fabric::Network;

/// What all ranks on a GPU pass through its memory together, and what a host rank passes through the host's.
const IN_GPU: Wire = Wire { medium: Medium::Memory, speed: 1100.0 };
const IN_HOST: Wire = Wire { medium: Medium::Memory, speed: 5.0 };
/// For NICs whose speed is not known: 200 and 25 Gb/s. One rank's TCP is taken to carry no more than the second.
const ASSUMED_RDMA: f64 = 25.0;
const ASSUMED_TCP: f64 = 3.125;
const MAX_RINGS: usize = 12;

/// What a host's NICs are taken to carry, if the network does not say.
pub fn assumed_speed(network: Network) -> Option<f64> {
    let assumed = if network.rdma { ASSUMED_RDMA } else { ASSUMED_TCP };
    network.speed.is_none_or(|speed| speed <= 0.0).then_some(assumed)
}

/// One host.
#[derive(Clone, Serialize, Deserialize)]
pub struct Description {
    host: Host,
    /// By the places of sender and receiver in the host. Wires with one number are one.
    paths: Vec<Vec<Vec<(usize, Wire)>>>,
    /// By place, what a rank's NICs carry, if that is known.
    uplinks: Vec<Option<f64>>,
    /// Whether a switch joins all its ranks.
    is_switched: bool,
}

/// A rank, and the node of its GPU.
pub type Member = (usize, Option<usize>);

impl Description {
    /// `p2p` tells whether two ranks write to each other's GPU memory.
    pub fn new(
        machine: &Machine,
        mut members: Vec<Member>,
        p2p: impl Fn(usize, usize) -> bool,
        rdma: bool,
        relays: bool,
    ) -> Self {
        let (all, nics) = (machine.gpus(), machine.fastest_nics());
        let number = |gpu: Option<usize>| all.iter().position(|&it| Some(it) == gpu);
        // A GPU with no NIC near it leaves the network to an NVLink neighbour that has one.
        let uplinks = machine.uplinks_among(&nics, rdma);
        let is_relayed = |gpu| relays && number(gpu).and_then(|at| uplinks[at]?.relay).is_some();
        members.sort_by_cached_key(|&(rank, gpu)| (is_relayed(gpu), number(gpu), rank));
        let rails = members.iter().take_while(|it| is_relayed(it.1) == is_relayed(members[0].1)).count();

        let shares = machine.share_nics(&nics);
        let uplink = |&(_, gpu): &Member| {
            let (share, gpu) = (&shares[number(gpu)?], gpu?);
            let speed: f64 = share.iter().map(|it| machine.nodes[it.nic].speed).sum::<Option<_>>()?;
            Some(speed.min(machine.path(gpu, share.first()?.nic).speed()))
        };
        let ranks = members.iter().map(|member| member.0).collect();
        let host = Host { ranks, rails, rings: rings(machine, &members, &p2p) };
        let are_joined = |a: &Member| members.iter().all(|b| a == b || (a.1 != b.1 && p2p(a.0, b.0)));
        let is_switched = machine.has_nvswitch() && members.iter().all(are_joined);
        Self {
            is_switched,
            host,
            paths: paths(machine, &members, &p2p),
            uplinks: members.iter().map(uplink).collect(),
        }
    }

    /// That of an equal host whose ranks are higher by so much.
    pub fn shifted(&self, by: usize) -> Self {
        let mut other = self.clone();
        other.host.rings.iter_mut().flatten().chain(&mut other.host.ranks).for_each(|rank| *rank += by);
        other
    }
}

/// The machine's rings through the members' GPUs, each as often as it is wide. Host ranks come last.
fn rings(machine: &Machine, members: &[Member], p2p: &impl Fn(usize, usize) -> bool) -> Vec<Vec<usize>> {
    let mut gpus: Vec<_> = members.iter().flat_map(|member| member.1).collect();
    gpus.dedup();
    // Behind a switch any order will do, and rank order has the larger links.
    if machine.has_nvswitch() {
        gpus.sort_by_key(|&gpu| members.iter().find(|member| member.1 == Some(gpu)).map(|member| member.0));
    }
    let on = |gpu| members.iter().filter(move |member| member.1 == gpu).map(|member| member.0);
    let linked = |a, b| a != b && on(Some(a)).any(|a| on(Some(b)).any(|b| p2p(a, b)));
    let mut usable = machine.clone();
    usable.nvlinks.retain(|link| match link.peer {
        Peer::Gpu(peer) => linked(link.gpu, peer),
        _ => gpus.iter().any(|&peer| linked(link.gpu, peer)),
    });
    let found = usable.rings_among(&gpus);
    let narrowest = found.iter().map(|ring| ring.speed).fold(f64::INFINITY, f64::min);
    let turns = (0..MAX_RINGS).map(|turn| (turn as f64 + 0.5) * narrowest);
    let orders = turns.flat_map(|taken| found.iter().filter(move |ring| ring.speed > taken));
    let ranks = |order: &[usize]| order.iter().flat_map(|&at| on(Some(gpus[at]))).chain(on(None)).collect();
    let rings: Vec<_> = orders.take(MAX_RINGS).map(|ring| ranks(&ring.order)).collect();
    if rings.is_empty() { vec![members.iter().map(|member| member.0).collect()] } else { rings }
}

fn paths(
    machine: &Machine,
    members: &[Member],
    p2p: &impl Fn(usize, usize) -> bool,
) -> Vec<Vec<Vec<(usize, Wire)>>> {
    #[derive(PartialEq, Eq, PartialOrd, Ord)]
    enum Key {
        Gpu(usize),
        Rank(usize),
        Wire(topology::Wire),
    }
    let wire = |(wire, speed)| {
        let medium = match wire {
            topology::Wire::NvLink(..) | topology::Wire::ToCpu(_) | topology::Wire::FromCpu(_) => {
                Medium::NvLink
            }
            topology::Wire::ToSwitch(gpu) | topology::Wire::FromSwitch(gpu) => {
                match machine.nodes[gpu].kind {
                    topology::Kind::Gpu { sm: Some(90) } => Medium::HopperNvSwitch,
                    _ => Medium::NvSwitch,
                }
            }
            topology::Wire::Up(_) | topology::Wire::Down(_) => Medium::Pcie,
            topology::Wire::BetweenCpus(..) => Medium::BetweenCpus,
        };
        (Key::Wire(wire), Wire { medium, speed })
    };
    let mut numbers = BTreeMap::new();
    let mut path = |(a, from): Member, (b, to): Member| {
        let wires = match from.zip(to) {
            None => vec![(Key::Rank(a), IN_HOST)],
            Some((from, to)) if !p2p(a, b) => {
                machine.path_through_host(from, to).wires.into_iter().map(wire).collect()
            }
            Some((from, to)) if from == to => vec![(Key::Gpu(from), IN_GPU)],
            Some((from, to)) => machine.path(from, to).wires.into_iter().map(wire).collect(),
        };
        let number = |(key, wire)| {
            let next = numbers.len();
            (*numbers.entry(key).or_insert(next), wire)
        };
        wires.into_iter().map(number).collect()
    };
    members.iter().map(|&from| members.iter().map(|&to| path(from, to)).collect()).collect()
}

pub struct Cluster {
    hosts: Vec<Description>,
    network: Option<Network>,
    multicasts: bool,
    /// For each rank, its host and its place there.
    places: Vec<(usize, usize)>,
}

/// Tells wires apart.
#[derive(PartialEq, Eq, Hash)]
pub enum WireKey {
    InHost(usize, usize),
    /// With whether it leads out.
    OfRank(usize, bool),
    OfHost(usize, bool),
}

impl Cluster {
    pub fn agree(findings: &Findings, bootstrap: &mut Bootstrap) -> Result<Self> {
        let Findings { job: Job { rank, .. }, topology, infos, agreement, ref fabric, .. } = *findings;
        let own: Vec<_> =
            (0..agreement.ranks).filter(|&it| fabric.domains[it] == fabric.domains[rank]).collect();
        let uuid = |rank: usize| infos[rank].gpu.map(|gpu| gpu.uuid);
        let mut uuids: Vec<_> = own.iter().filter_map(|&rank| uuid(rank)).collect();
        let mut seen = BTreeSet::new();
        uuids.retain(|&uuid| seen.insert(uuid));
        // Then there is nothing to learn, and every rank can describe the host.
        let is_plain = agreement.domains == 1 && uuids.len() < 2;

        let describe = || {
            let assumed = Machine::assumed(uuids.len(), fabric.whole_lines);
            // The other hosts of a domain are taken to be like this one.
            let rack = infos[rank].clique.as_ref().and_then(|_| topology.repeated(uuids.len()));
            let found = (!is_plain && !uuids.is_empty()).then(|| topology.locate(&uuids)).flatten();
            let (machine, nodes) = found.unwrap_or_else(|| {
                let machine = rack.as_ref().unwrap_or(&assumed);
                (machine, machine.gpus())
            });
            let node = |uuid| nodes[uuids.iter().position(|&it| it == uuid).expect("it is of this domain")];
            let members = own.iter().map(|&rank| (rank, uuid(rank).map(node))).collect();
            Description::new(
                machine,
                members,
                |a, b| fabric.p2p[a].contains(&b),
                fabric.network.is_some_and(|it| it.rdma),
                infos[0].settings.relays,
            )
        };
        let hosts = match is_plain {
            true => vec![describe()],
            false => bootstrap.all_gather((rank == own[0]).then(describe))?.into_iter().flatten().collect(),
        };
        Ok(Self::new(hosts, fabric.network).with_multicast(fabric.multicasts))
    }

    pub fn new(hosts: Vec<Description>, network: Option<Network>) -> Self {
        let mut places = vec![(0, 0); hosts.iter().map(|it| it.host.ranks.len()).sum()];
        for (at, Description { host, .. }) in hosts.iter().enumerate() {
            host.ranks.iter().enumerate().for_each(|(place, &rank)| places[rank] = (at, place));
        }
        Self { hosts, network, multicasts: false, places }
    }

    pub fn with_multicast(self, multicasts: bool) -> Self {
        Self { multicasts, ..self }
    }

    pub fn placement(&self) -> Placement {
        let host = |it: &Description| match it.is_switched && self.hosts.len() > 1 {
            true => it.host.clone().with_a_ring_for_each_rail(),
            false => it.host.clone(),
        };
        Placement::new(self.hosts.iter().map(host).collect()).with_multicast(self.multicasts)
    }

    pub fn share_a_domain(&self, a: usize, b: usize) -> bool {
        self.places[a].0 == self.places[b].0
    }

    /// Between those pairs.
    pub fn wiring(&self, pairs: impl Iterator<Item = (usize, usize)>) -> Wiring {
        Wiring::new(pairs, |from, to| self.path(from, to))
    }

    /// The pairs of the first host, and one that leaves it.
    pub fn typical_pairs(&self) -> impl Iterator<Item = (usize, usize)> {
        let ranks = || self.hosts[0].host.ranks.iter().copied();
        let far = self.hosts.get(1).map(|it| it.host.ranks[0]);
        ranks().flat_map(move |from| ranks().chain(far).map(move |to| (from, to)))
    }

    pub fn path(&self, from: usize, to: usize) -> Vec<(WireKey, Wire)> {
        let ((host, sender), (other, receiver)) = (self.places[from], self.places[to]);
        if host != other {
            return self.path_through_network(from, to);
        }
        let wires = self.hosts[host].paths[sender][receiver].iter().filter(|_| from != to);
        wires.map(|&(number, wire)| (WireKey::InHost(host, number), wire)).collect()
    }

    pub fn path_through_network(&self, from: usize, to: usize) -> Vec<(WireKey, Wire)> {
        let network @ Network { rdma, speed } = self.network.expect("hosts are joined by a network");
        let medium = if rdma { Medium::Rdma } else { Medium::Tcp };
        let in_all = assumed_speed(network).or(speed).expect("a speed is known or assumed");
        let end = |(rank, out): (usize, bool)| {
            let (host, place) = self.places[rank];
            let own = if rdma { self.hosts[host].uplinks[place].unwrap_or(in_all) } else { ASSUMED_TCP };
            [(WireKey::OfRank(rank, out), own), (WireKey::OfHost(host, out), in_all)]
        };
        [(from, true), (to, false)]
            .into_iter()
            .flat_map(end)
            .map(|(key, speed)| (key, Wire { medium, speed }))
            .collect()
    }
}
