//! The path between two devices, and each GPU's way to the network.

use crate::{Kind, Machine, Peer};

/// For a PCIe link whose speed is not known: 16 lanes of the third generation.
const ASSUMED_PCIE: f64 = 15.75;
/// For the link between two CPUs, whose speed no format gives.
const ASSUMED_BETWEEN_CPUS: f64 = 16.0;

/// The farthest thing that a path crosses, nearest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Distance {
    NvLink,
    NvSwitch,
    OneSwitch,
    Switches,
    Cpu,
    BetweenCpus,
}

impl Distance {
    /// As in NCCL's `NCCL_P2P_LEVEL`, with NVSwitch told apart.
    pub fn name(self) -> &'static str {
        ["NVL", "NVS", "PIX", "PXB", "PHB", "SYS"][self as usize]
    }
}

/// One direction of a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Wire {
    NvLink(usize, usize),
    ToSwitch(usize),
    FromSwitch(usize),
    /// NVLink or C2C between a GPU and its CPU.
    ToCpu(usize),
    FromCpu(usize),
    /// Between a node and its parent.
    Up(usize),
    Down(usize),
    BetweenCpus(usize, usize),
}

#[derive(Clone, Debug)]
pub struct Path {
    pub distance: Distance,
    /// Each with its speed.
    pub wires: Vec<(Wire, f64)>,
}

impl Path {
    /// That of its slowest link.
    pub fn speed(&self) -> f64 {
        self.wires.iter().map(|wire| wire.1).fold(f64::INFINITY, f64::min)
    }
}

/// A GPU's way to the network.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Uplink {
    pub nic: usize,
    /// The NVLink neighbour that relays, if the GPU has no NIC near it and the neighbour has.
    pub relay: Option<usize>,
    /// From the relay if there is one, and else from the GPU.
    pub distance: Distance,
}

impl Machine {
    /// The path between two different devices. NVLink counts only if both ends tell of it.
    pub fn path(&self, from: usize, to: usize) -> Path {
        if let Some((there, back)) = self.nvlink(from, Peer::Gpu(to)).zip(self.nvlink(to, Peer::Gpu(from))) {
            return Path {
                distance: Distance::NvLink,
                wires: vec![(Wire::NvLink(from, to), there.min(back))],
            };
        }
        if let Some((up, down)) = self.nvlink(from, Peer::Switch).zip(self.nvlink(to, Peer::Switch)) {
            let wires = vec![(Wire::ToSwitch(from), up), (Wire::FromSwitch(to), down)];
            return Path { distance: Distance::NvSwitch, wires };
        }
        self.pci_path(from, to)
    }

    /// The path of a copy through the host's memory.
    pub fn path_through_host(&self, from: usize, to: usize) -> Path {
        self.tree_path(from, to, true)
    }

    fn pci_path(&self, from: usize, to: usize) -> Path {
        self.tree_path(from, to, false)
    }

    fn tree_path(&self, from: usize, to: usize, through_cpu: bool) -> Path {
        let [mut up, mut down] = [from, to].map(|node| self.ancestry(node).collect::<Vec<_>>());
        let mut top = None;
        while up.last() == down.last() && !up.is_empty() && !(through_cpu && top.is_some()) {
            top = up.pop().and(down.pop());
        }
        let cpus = top.is_none().then(|| up.pop().zip(down.pop())).flatten();
        // A NIC's own speed is that of its network, and is no part of the path.
        [&mut up, &mut down].into_iter().for_each(|side| side.retain(|&it| self.nodes[it].bus_id.is_some()));
        let distance = match top.map(|top| &self.nodes[top].kind) {
            None => Distance::BetweenCpus,
            Some(Kind::Cpu { .. }) => Distance::Cpu,
            Some(_) if up.len().max(down.len()) <= 1 => Distance::OneSwitch,
            Some(_) => Distance::Switches,
        };
        let side = |end, nodes: &[usize], direct: fn(usize) -> Wire, pci: fn(usize) -> Wire| match self
            .nvlink(end, Peer::Cpu)
            .filter(|_| distance >= Distance::Cpu)
        {
            Some(speed) => vec![(direct(end), speed)],
            None => nodes.iter().map(|&it| (pci(it), self.nodes[it].speed.unwrap_or(ASSUMED_PCIE))).collect(),
        };
        let across = Vec::from_iter(cpus.map(|(a, b)| (Wire::BetweenCpus(a, b), ASSUMED_BETWEEN_CPUS)));
        let wires =
            [side(from, &up, Wire::ToCpu, Wire::Up), across, side(to, &down, Wire::FromCpu, Wire::Down)];
        Path { distance, wires: wires.concat() }
    }

    /// For each of [`Self::gpus`]: the nearest NIC, then the fastest, then the one with the fewest GPUs so far.
    /// Equal machines give equal answers, so GPUs in the same place share a rail.
    pub fn uplinks(&self) -> Vec<Option<Uplink>> {
        self.uplinks_among(&self.nics(), true)
    }

    /// For each of [`Self::gpus`], its share of these NICs, with no relay: first its uplink, and then those
    /// that are as near and as fast, and are no GPU's uplink.
    pub fn share_nics(&self, nics: &[usize]) -> Vec<Vec<Uplink>> {
        let gpus = self.gpus();
        let mut shares: Vec<_> = self.uplinks_among(nics, false).into_iter().map(Vec::from_iter).collect();
        for &nic in nics {
            let is_spare = shares.iter().flatten().all(|it| it.nic != nic);
            let takers = gpus.iter().zip(&mut shares).filter(|(gpu, share)| {
                is_spare
                    && self.pci_path(**gpu, nic).distance == share[0].distance
                    && self.nodes[nic].speed >= self.nodes[share[0].nic].speed
            });
            if let Some((_, share)) = takers.min_by_key(|(_, share)| share.len()) {
                share.push(Uplink { nic, ..share[0] });
            }
        }
        shares
    }

    /// As [`Self::uplinks`], with only these NICs.
    pub fn uplinks_among(&self, nics: &[usize], relays: bool) -> Vec<Option<Uplink>> {
        let (gpus, mut users) = (self.gpus(), vec![0; self.nodes.len()]);
        let mut choose = |options: Vec<Uplink>| {
            let slowness = |nic: usize| -(self.nodes[nic].speed.unwrap_or(0.0) * 1e3) as i64;
            let best = options.into_iter().min_by_key(|it| (it.distance, slowness(it.nic), users[it.nic]));
            best.inspect(|best| users[best.nic] += 1)
        };
        let own = |gpu| {
            nics.iter().map(move |&nic| Uplink {
                nic,
                relay: None,
                distance: self.pci_path(gpu, nic).distance,
            })
        };
        let near = |&gpu: &usize| choose(own(gpu).filter(|it| it.distance <= Distance::Switches).collect());
        let near: Vec<_> = gpus.iter().map(near).collect();

        let far = |gpu: usize| {
            let neighbours = gpus.iter().zip(&near).filter(|&(&other, _)| relays && other != gpu);
            let neighbours =
                neighbours.filter(|&(&other, _)| self.path(gpu, other).distance <= Distance::NvSwitch);
            let relayed =
                neighbours.flat_map(|(&other, uplink)| Some(Uplink { relay: Some(other), ..(*uplink)? }));
            relayed.chain(own(gpu)).collect()
        };
        gpus.iter().zip(&near).map(|(&gpu, near)| near.or_else(|| choose(far(gpu)))).collect()
    }
}
