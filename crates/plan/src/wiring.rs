//! The wires between a communicator's ranks, and what the cost model holds true of each kind.
//!
//! Times are in µs and speeds in GB/s, for one direction. docs/algorithms.md says where each number is from.

use std::hash::Hash;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Medium {
    /// That of one GPU, or of the host.
    Memory,
    NvLink,
    NvSwitch,
    /// That of Hopper, which loses less to its protocol.
    HopperNvSwitch,
    Pcie,
    BetweenCpus,
    Rdma,
    Tcp,
}

impl Medium {
    pub fn name(self) -> &'static str {
        ["memory", "NVLink", "NVSwitch", "NVSwitch", "PCIe", "between CPUs", "RDMA", "TCP"][self as usize]
    }

    /// The share of its nominal speed that a wire gives to data.
    fn efficiency(self) -> f64 {
        match self {
            Self::Memory => 1.0,
            Self::NvLink | Self::BetweenCpus | Self::Rdma => 0.9,
            Self::NvSwitch => 0.77,
            Self::HopperNvSwitch => 0.79,
            Self::Pcie | Self::Tcp => 0.8,
        }
    }

    /// Of a path on which this is the slowest to answer.
    fn latency(self) -> f64 {
        match self {
            Self::Memory => 0.5,
            Self::NvLink | Self::NvSwitch | Self::HopperNvSwitch => 1.0,
            Self::Pcie => 2.0,
            Self::BetweenCpus => 3.0,
            Self::Rdma => 8.0,
            Self::Tcp => 40.0,
        }
    }

    /// What the sender's proxy spends on a message of any size.
    fn proxy_time(self) -> f64 {
        match self {
            Self::Rdma => 0.5,
            Self::Tcp => 8.0,
            _ => 0.0,
        }
    }
}

/// One direction of something that messages share.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Wire {
    pub medium: Medium,
    /// Nominal.
    pub speed: f64,
}

/// The way from one rank to another.
#[derive(Default)]
pub(crate) struct Path {
    wires: Vec<usize>,
    pub latency: f64,
    pub proxy_time: f64,
    /// On its slowest wire.
    pub per_byte: f64,
}

pub struct Wiring {
    pub(crate) ranks: usize,
    /// The time that a byte takes on each wire.
    per_byte: Vec<f64>,
    wires: Vec<Wire>,
    /// By sender, then receiver.
    pub(crate) paths: Vec<Path>,
}

impl Wiring {
    /// `path` gives the wires from one rank to another. Those with equal keys are one wire.
    pub fn new<Key: Hash + Eq>(ranks: usize, path: impl Fn(usize, usize) -> Vec<(Key, Wire)>) -> Self {
        let (mut numbers, mut per_byte, mut wires, mut paths) =
            (FxHashMap::default(), Vec::new(), Vec::new(), Vec::new());
        for (from, to) in (0..ranks).flat_map(|from| (0..ranks).map(move |to| (from, to))) {
            let mut sum = Path::default();
            for (key, Wire { medium, speed }) in if from == to { Vec::new() } else { path(from, to) } {
                let number = *numbers.entry(key).or_insert_with(|| {
                    per_byte.push(1e-3 / (speed * medium.efficiency()));
                    wires.push(Wire { medium, speed });
                    per_byte.len() - 1
                });
                sum.wires.push(number);
                sum.latency = sum.latency.max(medium.latency());
                sum.proxy_time = sum.proxy_time.max(medium.proxy_time());
                sum.per_byte = sum.per_byte.max(per_byte[number]);
            }
            paths.push(sum);
        }
        Self { ranks, per_byte, wires, paths }
    }

    /// The other ranks of a rank's host, from the next on.
    pub(crate) fn near(&self, rank: usize) -> impl Iterator<Item = usize> {
        let others = (1..self.ranks).map(move |by| (rank + by) % self.ranks);
        others.filter(move |it| self.paths[rank * self.ranks + it].proxy_time == 0.0)
    }

    /// What it takes to be true of each kind of wire that it has.
    pub fn assumptions(&self) -> Vec<String> {
        let mut media = Vec::from_iter(self.wires.iter().map(|it| it.medium));
        media.sort_by_key(|&it| it as usize);
        media.dedup();
        let line = |it: Medium| {
            let (name, share, latency) = (it.name(), 100.0 * it.efficiency(), it.latency());
            let proxy =
                (it.proxy_time() > 0.0).then(|| format!(", and takes {} us of a proxy", it.proxy_time()));
            format!(
                "{name}: data gets {share:.0}% of the nominal speed. A message arrives after {latency} us{}.",
                proxy.unwrap_or_default()
            )
        };
        media.into_iter().map(line).collect()
    }

    /// The time that the busiest wire needs for these senders, receivers and bytes, and its kind.
    pub fn busiest(&self, traffic: impl Iterator<Item = (usize, usize, f64)>) -> (f64, Medium) {
        let mut loads = vec![0.0; self.per_byte.len()];
        for (from, to, bytes) in traffic {
            self.paths[from * self.ranks + to]
                .wires
                .iter()
                .for_each(|&it| loads[it] += bytes * self.per_byte[it]);
        }
        let wires = loads.into_iter().zip(self.wires.iter().map(|it| it.medium));
        wires.fold((0.0, Medium::Memory), |most, it| if it.0 > most.0 { it } else { most })
    }
}
