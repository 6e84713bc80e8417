//! Prices a job of any size from two small ones.
//!
//! Each term of an algorithm's [`Cost`] is linear in one measure of its work, which the algorithm gives in closed form. So the plans of the
//! job's first few hosts, and of half as many, fix the terms.

use crate::cost::UNCONGESTED_PEERS;
use crate::{Algorithm, Collective, Cost, Placement, Plan};

/// Enough for a tree to have hosts with a parent and two children.
const SAMPLED_HOSTS: usize = 16;
/// Where plans grow with the job, a sample has about so many ranks, but at least four hosts.
const SAMPLED_RANKS: usize = 64;

/// What an algorithm is like on some number of hosts.
#[derive(Clone, Copy)]
pub(crate) struct Growth {
    pub work: f64,
    /// The most ranks of other hosts to which one rank sends.
    pub peers: usize,
    /// If so, to price many ranks takes too long.
    pub needs_small_samples: bool,
}

impl Growth {
    pub fn linear(hosts: usize, peers: usize) -> Self {
        Self { work: hosts as f64, peers, needs_small_samples: true }
    }

    pub fn logarithmic(hosts: usize, peers: usize) -> Self {
        Self { work: hosts.ilog2().into(), peers, needs_small_samples: false }
    }
}

/// A job, or a small one that stands for it.
pub struct Sample {
    pub plans: Vec<Plan>,
    pub placement: Placement,
    /// For each of its ranks, that of the job.
    pub ranks: Vec<usize>,
    /// Whether the job's ranks have so many peers that they slow each other. `None` if the plans tell.
    pub is_congested: Option<bool>,
}

/// The job itself, or a larger and a smaller sample with how many times their difference the job lies beyond the larger.
pub struct Samples(Sample, Option<(Sample, f64)>);

impl Samples {
    /// `None` if the algorithm does not apply.
    pub fn new(algorithm: Algorithm, collective: Collective, placement: &Placement) -> Option<Self> {
        let sample = |hosts, is_congested| {
            let (placement, ranks) = placement.first_hosts(hosts);
            Some(Sample { plans: algorithm.plans(collective, &placement)?, placement, ranks, is_congested })
        };
        let hosts = placement.hosts.len();
        if !placement.is_sparse {
            return Some(Self(sample(hosts, None)?, None));
        }
        let growth = algorithm.growth(collective, hosts)?;
        let affordable =
            (SAMPLED_RANKS * hosts / placement.ranks()).next_power_of_two().clamp(4, SAMPLED_HOSTS);
        let most = if growth.needs_small_samples { affordable } else { SAMPLED_HOSTS };
        if hosts <= most {
            return Some(Self(sample(hosts, None)?, None));
        }
        let [larger, smaller] = [most, most / 2].map(|it| algorithm.growth(collective, it).map(|it| it.work));
        let (beyond, is_congested) =
            ((growth.work - larger?) / (larger? - smaller?), Some(growth.peers > UNCONGESTED_PEERS));
        Some(Self(sample(most, is_congested)?, Some((sample(most / 2, is_congested)?, beyond))))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Sample> {
        [&self.0].into_iter().chain(self.1.as_ref().map(|it| &it.0))
    }

    /// That of the job, from that of each sample.
    pub fn cost(&self, mut costs: impl Iterator<Item = Cost>) -> Cost {
        let larger = costs.next().expect("there is a sample");
        self.1
            .as_ref()
            .zip(costs.next())
            .map_or(larger, |((_, beyond), smaller)| larger.extended(&smaller, *beyond))
    }

    /// For each place of a host, the messages that a slice takes from the rank there to other hosts: on the host that sends the fewest,
    /// and on the one that sends the most.
    pub fn remote_messages(&self) -> [Vec<f64>; 2] {
        let mut larger = self.0.remote_messages();
        if let Some((smaller, beyond)) = &self.1 {
            let pairs = larger.iter_mut().flatten().zip(smaller.remote_messages().into_iter().flatten());
            pairs.for_each(|(larger, smaller)| *larger = extend(*larger, smaller, *beyond));
        }
        larger
    }
}

/// No term shrinks as the job grows.
pub(crate) fn extend(larger: f64, smaller: f64, beyond: f64) -> f64 {
    larger + (larger - smaller).max(0.0) * beyond
}

impl Sample {
    /// For plans that have no barrier and no multicast.
    pub fn of_one_host(plans: Vec<Plan>) -> Self {
        Self {
            placement: Placement::flat(plans.len()),
            ranks: (0..plans.len()).collect(),
            plans,
            is_congested: None,
        }
    }

    fn remote_messages(&self) -> [Vec<f64>; 2] {
        let of_rank = |&rank: &usize| {
            let is_remote =
                |it: &(usize, usize)| self.placement.host_of(it.0) != self.placement.host_of(rank);
            self.plans[rank].messages().filter(is_remote).map(|it| it.1).sum::<usize>() as f64
        };
        let mut hosts = Vec::from_iter(
            self.placement.hosts.iter().map(|it| Vec::from_iter(it.ranks.iter().map(of_rank))),
        );
        hosts.sort_by(|a, b| a.iter().sum::<f64>().total_cmp(&b.iter().sum()));
        [0, hosts.len() - 1].map(|at| hosts[at].clone())
    }

    /// The pairs of ranks between which a message or a multicast access goes.
    pub fn pairs(&self) -> impl Iterator<Item = (usize, usize)> {
        self.plans.iter().enumerate().flat_map(|(rank, plan)| {
            plan.messages().map(|it| it.0).chain(self.next_on_host(rank)).map(move |peer| (rank, peer))
        })
    }

    pub(crate) fn next_on_host(&self, rank: usize) -> Option<usize> {
        let ranks = self.plans.len();
        let others = self.placement.local_ranks(rank).iter().copied().filter(|&it| it != rank);
        others.min_by_key(|it| (it + ranks - rank) % ranks)
    }
}
