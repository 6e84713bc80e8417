//! Prices a job of any size from two small ones.
//!
//! Each term of an algorithm's [`Cost`] is linear in one measure of its work, which the algorithm gives in closed form. So the plans of the
//! job's first few hosts, and of half as many, fix the terms.

use crate::cost::UNCONGESTED_PEERS;
use crate::growth::extend;
use crate::{Algorithm, Collective, Cost, Placement, Sample};

/// Enough for a tree to have hosts with a parent and two children.
const SAMPLED_HOSTS: usize = 16;
/// Where plans grow with the job, a sample has about so many ranks, but at least four hosts.
const SAMPLED_RANKS: usize = 64;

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
