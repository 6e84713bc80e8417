//! The plans of all ranks of a job that is small enough to price.

use crate::{Placement, Plan};

/// A job, or a small one that stands for it.
pub struct Sample {
    pub plans: Vec<Plan>,
    pub placement: Placement,
    /// For each of its ranks, that of the job.
    pub ranks: Vec<usize>,
    /// Whether the job's ranks have so many peers that they slow each other. `None` if the plans tell.
    pub is_congested: Option<bool>,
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

    pub(crate) fn remote_messages(&self) -> [Vec<f64>; 2] {
        let of_rank = |&rank: &usize| {
            let is_remote = |it: &(usize, usize)| {
                it.0 == rank || self.placement.host_of(it.0) != self.placement.host_of(rank)
            };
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
