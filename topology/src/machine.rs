//! A machine: a tree of PCI devices under each CPU, and NVLinks across it.

use std::fmt;
use std::str::FromStr;

/// Every pair of GPUs has a path, so their number is bounded.
pub(crate) const MAX_GPUS: usize = 128;

/// Domain, bus, device and function.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct BusId([u32; 4]);

impl FromStr for BusId {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let parts: Result<Vec<_>, _> = text.split([':', '.']).map(|it| u32::from_str_radix(it, 16)).collect();
        parts.map_err(drop)?.try_into().map(Self).map_err(drop)
    }
}

impl fmt::Display for BusId {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let [domain, bus, device, function] = self.0;
        write!(formatter, "{domain:04x}:{bus:02x}:{device:02x}.{function:x}")
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Kind {
    /// `numa` is negative if the NUMA node is not known.
    Cpu { numa: i64 },
    /// A switch, the card of a NIC, or a slot whose device is not known.
    Pci,
    /// `sm` is the compute capability, as in sm_90.
    Gpu { sm: Option<u32> },
    /// One port. Its speed is that of its network.
    Nic { name: String },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub kind: Kind,
    /// It comes earlier among the nodes. A CPU has none.
    pub parent: Option<usize>,
    pub bus_id: Option<BusId>,
    /// Of the link to the parent, if it is known.
    pub speed: Option<f64>,
}

/// The far end of a GPU's NVLinks. All NVSwitches of a machine count as one fabric.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Peer {
    Gpu(usize),
    Switch,
    /// By NVLink or C2C.
    Cpu,
}

/// All links from a GPU to one peer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NvLink {
    pub gpu: usize,
    pub peer: Peer,
    pub speed: f64,
}

/// Nodes are named by their place.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Machine {
    pub nodes: Vec<Node>,
    pub nvlinks: Vec<NvLink>,
}

/// One NVLink of a GPU of this compute capability.
pub(crate) fn nvlink_speed(sm: u32) -> f64 {
    match sm {
        ..70 => 20.0,
        86 => 14.0625,
        100.. => 50.0,
        _ => 25.0,
    }
}

/// From a rate as Linux writes it, such as "16.0 GT/s PCIe". Virtual machines often give none.
pub(crate) fn pcie_speed(rate: &str, lanes: u32) -> Option<f64> {
    let rate: f64 = rate.split(|it: char| !it.is_ascii_digit() && it != '.').next()?.parse().ok()?;
    let coding = match rate {
        ..8.0 => 8.0 / 10.0,
        ..64.0 => 128.0 / 130.0,
        _ => 242.0 / 256.0,
    };
    known(rate * coding * f64::from(lanes) / 8.0)
}

/// Zero and negative numbers stand for a speed that is not known.
pub(crate) fn known(speed: f64) -> Option<f64> {
    (speed > 0.0 && speed.is_finite()).then_some(speed)
}

impl Machine {
    /// Stands in for a machine that cannot be detected: GPUs on one CPU, with or without an NVSwitch.
    pub fn assumed(gpus: usize, nvswitch: bool) -> Self {
        let mut machine = Self::default();
        let cpu = machine.cpu(-1);
        for bus in 0..gpus as u32 {
            let gpu = machine.add(Kind::Gpu { sm: None }, cpu, Some(BusId([0, bus, 0, 0])), None);
            machine.add_nvlink(gpu, Peer::Switch, if nvswitch { 12.0 * nvlink_speed(80) } else { 0.0 });
        }
        machine
    }

    /// Whether it has GPUs, and all of them are linked to an NVSwitch.
    pub fn has_nvswitch(&self) -> bool {
        let gpus = self.gpus();
        !gpus.is_empty() && gpus.iter().all(|&gpu| self.nvlink(gpu, Peer::Switch).is_some())
    }

    /// Of all a GPU's NVLinks to other GPUs and to switches.
    pub fn nvlink_speed(&self, gpu: usize) -> f64 {
        self.nvlinks
            .iter()
            .filter(|link| link.gpu == gpu && link.peer != Peer::Cpu)
            .map(|link| link.speed)
            .sum()
    }

    /// So many of it as one machine, whose NVSwitches are one fabric. That stands for an NVLink domain of several hosts.
    pub fn repeat(&self, times: usize) -> Self {
        let mut all = Self::default();
        for copy in 0..times {
            let first = all.nodes.len();
            all.nodes.extend(self.nodes.iter().map(|node| Node {
                parent: node.parent.map(|it| first + it),
                bus_id: node.bus_id.map(|BusId([domain, bus, device, function])| {
                    BusId([(copy as u32) << 24 | domain & 0xff_ffff, bus, device, function])
                }),
                ..node.clone()
            }));
            all.nvlinks.extend(self.nvlinks.iter().map(|link| {
                let peer = if let Peer::Gpu(peer) = link.peer { Peer::Gpu(first + peer) } else { link.peer };
                NvLink { gpu: first + link.gpu, peer, ..*link }
            }));
        }
        all
    }

    /// The GPUs in the order of their bus ids, which is how `nvidia-smi` numbers them.
    pub fn gpus(&self) -> Vec<usize> {
        let mut gpus: Vec<_> = self.all(|kind| matches!(kind, Kind::Gpu { .. })).collect();
        gpus.sort_by_key(|&gpu| self.nodes[gpu].bus_id);
        gpus
    }

    pub fn nics(&self) -> Vec<usize> {
        self.all(|kind| matches!(kind, Kind::Nic { .. })).collect()
    }

    /// The NICs that carry a cluster's data, as opposed to those that serve its management.
    pub fn fastest_nics(&self) -> Vec<usize> {
        let speed = |nic: usize| self.nodes[nic].speed.unwrap_or(0.0);
        let fastest = self.nics().into_iter().map(speed).fold(0.0, f64::max);
        self.nics().into_iter().filter(|&nic| speed(nic) == fastest).collect()
    }

    fn all(&self, wanted: fn(&Kind) -> bool) -> impl Iterator<Item = usize> {
        (0..self.nodes.len()).filter(move |&node| wanted(&self.nodes[node].kind))
    }

    /// A node, and then those above it.
    pub fn ancestry(&self, node: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(node), |&node| self.nodes[node].parent)
    }

    pub fn find_nic(&self, name: &str) -> Option<usize> {
        self.nodes.iter().position(|node| matches!(&node.kind, Kind::Nic { name: own } if own == name))
    }

    pub(crate) fn find(&self, bus_id: BusId) -> Option<usize> {
        self.nodes.iter().position(|node| node.bus_id == Some(bus_id))
    }

    pub(crate) fn add(
        &mut self,
        kind: Kind,
        parent: usize,
        bus_id: Option<BusId>,
        speed: Option<f64>,
    ) -> usize {
        self.nodes.push(Node { kind, parent: Some(parent), bus_id, speed });
        self.nodes.len() - 1
    }

    /// The CPU of a NUMA node, which is added if it is new.
    pub(crate) fn cpu(&mut self, numa: i64) -> usize {
        let kind = Kind::Cpu { numa };
        self.nodes.iter().position(|node| node.kind == kind).unwrap_or_else(|| {
            self.nodes.push(Node { kind, parent: None, bus_id: None, speed: None });
            self.nodes.len() - 1
        })
    }

    /// The speed of the links between them, if there are any.
    pub fn nvlink(&self, gpu: usize, peer: Peer) -> Option<f64> {
        self.nvlinks.iter().find(|link| (link.gpu, link.peer) == (gpu, peer)).map(|link| link.speed)
    }

    /// Virtual machines show links from a GPU to itself, which lead nowhere.
    pub(crate) fn add_nvlink(&mut self, gpu: usize, peer: Peer, speed: f64) {
        match self.nvlinks.iter_mut().find(|link| (link.gpu, link.peer) == (gpu, peer)) {
            Some(link) => link.speed += speed,
            None if speed > 0.0 && peer != Peer::Gpu(gpu) => self.nvlinks.push(NvLink { gpu, peer, speed }),
            None => {}
        }
    }

    /// Adds what was detected to a description from a file. The file decides where a bus id lies, which is
    /// what a cloud's skeleton is for: a virtual machine hides its PCIe switches.
    pub fn merge(&mut self, detected: &Self) {
        let mut places = vec![None; detected.nodes.len()];
        for device in detected.gpus().into_iter().chain(detected.nics()) {
            self.adopt(detected, device, &mut places);
        }
        let described: Vec<_> = self.nvlinks.iter().map(|link| link.gpu).collect();
        let place = |gpu: usize| places[gpu].expect("every GPU was adopted");
        for link in detected.nvlinks.iter().filter(|link| !described.contains(&place(link.gpu))) {
            let peer = if let Peer::Gpu(peer) = link.peer { Peer::Gpu(place(peer)) } else { link.peer };
            self.add_nvlink(place(link.gpu), peer, link.speed);
        }
        *self = self.in_order();
    }

    /// With each node followed by those below it, as in a file, so that equal machines compare equal.
    pub(crate) fn in_order(&self) -> Self {
        let mut order: Vec<_> = (0..self.nodes.len()).collect();
        order.sort_by_cached_key(|&node| {
            Vec::from_iter(Vec::from_iter(self.ancestry(node)).into_iter().rev())
        });
        let mut places = vec![0; order.len()];
        order.iter().enumerate().for_each(|(place, &node)| places[node] = place);
        let node = |&at: &usize| Node {
            parent: self.nodes[at].parent.map(|it| places[it]),
            ..self.nodes[at].clone()
        };
        let link = |link: &NvLink| {
            let peer = if let Peer::Gpu(peer) = link.peer { Peer::Gpu(places[peer]) } else { link.peer };
            NvLink { gpu: places[link.gpu], peer, ..*link }
        };
        let mut nvlinks: Vec<_> = self.nvlinks.iter().map(link).collect();
        nvlinks.sort_by_key(|link| (link.gpu, link.peer));
        Self { nodes: order.iter().map(node).collect(), nvlinks }
    }

    fn adopt(&mut self, detected: &Self, node: usize, places: &mut [Option<usize>]) -> usize {
        let Node { ref kind, parent, bus_id, speed } = detected.nodes[node];
        let same = |other: &Node| if bus_id.is_some() { other.bus_id == bus_id } else { other.kind == *kind };
        let place = match (places[node].or_else(|| self.nodes.iter().position(same)), kind) {
            (Some(place), _) => place,
            (None, &Kind::Cpu { numa }) => self.cpu(numa),
            (None, _) => {
                let parent = self.adopt(detected, parent.expect("only a CPU has none"), places);
                self.add(kind.clone(), parent, bus_id, speed)
            }
        };
        let own = &mut self.nodes[place];
        if own.kind == Kind::Pci {
            own.kind = kind.clone();
        }
        own.speed = own.speed.or(speed);
        *places[node].insert(place)
    }
}
