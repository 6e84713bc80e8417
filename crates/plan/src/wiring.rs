//! The wires between a communicator's ranks, and what the cost model holds true of each kind.
//!
//! Times are in µs and speeds in GB/s, for one direction. docs/algorithms.md says where each number is from.

use std::collections::hash_map::Entry;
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
    pub(crate) const ALL: [Self; 8] = {
        use Medium::*;
        [Memory, NvLink, NvSwitch, HopperNvSwitch, Pcie, BetweenCpus, Rdma, Tcp]
    };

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

/// For each kind of wire, the time that the busiest needs.
pub type Loads = [f64; Medium::ALL.len()];

/// One direction of something that messages share.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Wire {
    pub medium: Medium,
    /// Nominal.
    pub speed: f64,
}

impl Wire {
    fn per_byte(self) -> f64 {
        1e-3 / (self.speed * self.medium.efficiency())
    }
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
    wires: Vec<Wire>,
    pub(crate) paths: Vec<Path>,
    /// The place of each path, by its sender and receiver.
    places: FxHashMap<(usize, usize), usize>,
}

impl Wiring {
    /// Between some pairs of a sender and a receiver. `path` gives the wires of one. Those with equal keys are one wire.
    pub fn new<Key: Hash + Eq>(
        pairs: impl Iterator<Item = (usize, usize)>,
        path: impl Fn(usize, usize) -> Vec<(Key, Wire)>,
    ) -> Self {
        let (mut numbers, mut wires, mut paths, mut places) =
            (FxHashMap::default(), Vec::new(), Vec::new(), FxHashMap::default());
        for (from, to) in pairs {
            let Entry::Vacant(place) = places.entry((from, to)) else { continue };
            let mut sum = Path::default();
            for (key, wire) in path(from, to) {
                sum.wires.push(*numbers.entry(key).or_insert_with(|| {
                    wires.push(wire);
                    wires.len() - 1
                }));
                sum.latency = sum.latency.max(wire.medium.latency());
                sum.proxy_time = sum.proxy_time.max(wire.medium.proxy_time());
                sum.per_byte = sum.per_byte.max(wire.per_byte());
            }
            place.insert(paths.len());
            paths.push(sum);
        }
        Self { wires, paths, places }
    }

    pub(crate) fn place(&self, from: usize, to: usize) -> usize {
        self.places[&(from, to)]
    }

    pub(crate) fn path(&self, from: usize, to: usize) -> &Path {
        &self.paths[self.place(from, to)]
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

    /// For these senders, receivers and bytes.
    pub fn loads(&self, traffic: impl Iterator<Item = (usize, usize, f64)>) -> Loads {
        let (mut bytes, mut loads) = (vec![0.0; self.wires.len()], Loads::default());
        for (from, to, amount) in traffic {
            self.path(from, to).wires.iter().for_each(|&wire| bytes[wire] += amount);
        }
        for (wire, bytes) in self.wires.iter().zip(bytes) {
            loads[wire.medium as usize] = loads[wire.medium as usize].max(bytes * wire.per_byte());
        }
        loads
    }
}
