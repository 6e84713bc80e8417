//! Decides how each pair of ranks in one domain is linked, and maps the links.
//!
//! A pair uses P2P if the [`policy`] allows that and the link passes a test, and else shared memory. If that is forbidden
//! too, the host is split into parts that count as hosts, so that the network joins them. A domain of several hosts
//! needs NVLink between all its pairs, and is otherwise split into those hosts.

mod cliques;
mod p2p;
mod policy;

use std::collections::{BTreeMap, BTreeSet};

use allfold_control::Bootstrap;
use allfold_cuda::{Context, Stream};
use allfold_transports::{Layout, Route, probe, shm};
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::select::links;
use crate::state::agreement::{self, Agreement, RankInfo};
use crate::state::fabric::Fabric;
use crate::state::identity::Identity;
use crate::state::resources::Resources;
use crate::state::topology::LocalTopology;

/// How one rank can write to another's GPU memory. A pair has the lesser of its two directions.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Reach {
    Failed(Failure),
    Unwanted,
    /// Only eight bytes are sure to arrive together.
    Words,
    /// 128 bytes are.
    Lines,
}

/// Causes come before what they lead to: a word that was lost cannot be read back.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, thiserror::Error)]
enum Failure {
    #[error("NVML says that their GPUs cannot read and write each other's memory")]
    Unsupported,
    #[error("{0}")]
    Unmapped(String),
    #[error(
        "the driver offers it, but a test write did not arrive within {} ms: check PCIe ACS and the IOMMU",
        probe::DEADLINE.as_millis()
    )]
    LostWrite,
    #[error("the driver offers it, but a test read gave a wrong value: check PCIe ACS and the IOMMU")]
    WrongRead,
}

/// By writer, then by owner of its domain. It is the same on every rank.
struct Reaches(Vec<BTreeMap<usize, Reach>>);

impl Reaches {
    fn between(&self, a: usize, b: usize) -> &Reach {
        let [there, back] =
            [(a, b), (b, a)].map(|(from, to)| self.0[from].get(&to).unwrap_or(&Reach::Unwanted));
        there.min(back)
    }

    fn has_p2p(&self, a: usize, b: usize) -> bool {
        *self.between(a, b) >= Reach::Words
    }

    fn p2p_peers(&self, rank: usize) -> impl Iterator<Item = usize> + Clone {
        self.0[rank].keys().copied().filter(move |&peer| self.has_p2p(rank, peer))
    }
}

pub struct Routing<'a, 'b> {
    pub identity: Identity,
    pub infos: &'a mut [RankInfo],
    pub topology: &'a LocalTopology,
    /// The rank's context, which is current, and a stream in it.
    pub gpu: Option<(Context, Stream)>,
    pub bootstrap: &'a mut Bootstrap<'b>,
    pub resources: &'a mut Resources,
}

pub struct Routed {
    /// It has other domains than at first if any hosts were joined or split.
    pub agreement: Agreement,
    pub layout: Layout,
    /// To the ranks of this domain.
    pub routes: BTreeMap<usize, Route>,
    pub fabric: Fabric,
}

impl Routing<'_, '_> {
    pub fn run(mut self, agreement: Agreement) -> Result<Routed> {
        if agreement.has_one_host || agreement.host_ranks == agreement.ranks {
            return self.link(agreement);
        }
        self.join_cliques()?;
        self.link_anew()
    }

    /// Once the domains have changed, the links have another layout. No kernel has used the old ones since their test.
    fn link_anew(self) -> Result<Routed> {
        self.resources.arenas = Default::default();
        let agreement = Agreement::reach(self.infos)?;
        self.link(agreement)
    }

    fn link(mut self, agreement: Agreement) -> Result<Routed> {
        let Identity { rank, ranks, context, .. } = self.identity;
        let (hosts, domains, layout) =
            (agreement::hosts(self.infos), agreement::domains(self.infos), links::layout(&agreement));
        let members = agreement::members(&domains);
        let local = &members[domains[rank]];
        let (mut routes, reaches) = self.link_by_p2p(local, &hosts, &layout)?;
        let pairs = || {
            (0..ranks).flat_map(|a| members[domains[a]].iter().filter(move |&&b| a < b).map(move |&b| (a, b)))
        };
        if self.part_failed_cliques(pairs(), &reaches) {
            return self.link_anew();
        }
        let indirect: Vec<_> = pairs().filter(|&(a, b)| !reaches.has_p2p(a, b)).collect();

        let forbids = |rank: usize| !self.infos[rank].settings.shared_memory;
        let apart: Vec<_> = indirect.iter().copied().filter(|&(a, b)| forbids(a) || forbids(b)).collect();
        if !apart.is_empty() {
            if rank == 0 {
                log::info!("NCCL_SHM_DISABLE leaves some ranks of one host only the network");
                warn_of_failures(&apart, &reaches, "the network");
            }
            self.infos.iter_mut().zip(split_hosts(&hosts, &apart)).for_each(|(it, part)| it.host_part = part);
            return self.link_anew();
        }
        if rank == 0 {
            warn_of_failures(&indirect, &reaches, "shared memory");
        }

        let sharers = if indirect.iter().any(|&(a, _)| hosts[a] == hosts[rank]) { &local[..] } else { &[] };
        let create = || shm::create(&layout, local.len());
        let file = if indirect.is_empty() { None } else { self.bootstrap.share(sharers, create)? };
        routes.insert(rank, Route::default());
        let shared: Vec<_> =
            local.iter().filter(|&&peer| peer != rank && !reaches.has_p2p(rank, peer)).collect();
        for (&&peer, file) in shared.iter().zip(file.iter().cycle()) {
            let (route, views) =
                shm::connect(file, &layout, local.len(), places(local, rank, peer), context)?;
            self.resources.views.extend(views);
            routes.insert(peer, route);
        }
        let (direct, shared) = (local.len() - 1 - shared.len(), shared.len());
        log::info!("rank {rank} of {ranks} reaches {direct} peers by P2P and {shared} by shared memory");
        let p2p = (0..ranks).map(|it| reaches.p2p_peers(it).collect()).collect();
        let whole_lines = pairs().all(|(a, b)| *reaches.between(a, b) == Reach::Lines);
        Ok(Routed {
            agreement,
            layout,
            routes,
            fabric: Fabric { hosts, domains, p2p, whole_lines, multicasts: false, network: None },
        })
    }
}

/// For each rank, a part of its host that holds none of the pairs that must be `apart`. Each rank joins the first that it
/// can.
fn split_hosts(hosts: &[usize], apart: &[(usize, usize)]) -> Vec<usize> {
    let (members, apart, mut parts) =
        (agreement::members(hosts), BTreeSet::from_iter(apart), Vec::<usize>::new());
    for rank in 0..hosts.len() {
        let mut earlier = members[hosts[rank]].iter().copied().take_while(|&other| other < rank);
        let barred = Vec::from_iter(
            earlier.clone().filter(|&other| apart.contains(&(other, rank))).map(|it| parts[it]),
        );
        let joined = earlier.find(|&other| !barred.contains(&parts[other]));
        parts.push(joined.map_or(rank, |other| parts[other]));
    }
    parts
}

/// The numbers of two ranks among those of their domain.
fn places(local: &[usize], rank: usize, peer: usize) -> (usize, usize) {
    [rank, peer].map(|rank| local.partition_point(|&other| other < rank)).into()
}

/// One warning for the communicator, with the pairs that each reason holds for.
fn warn_of_failures(pairs: &[(usize, usize)], reaches: &Reaches, instead: &str) {
    const MAX_NAMED: usize = 12;
    let mut reasons = BTreeMap::<_, Vec<_>>::new();
    for &(a, b) in pairs {
        if let Reach::Failed(why) = reaches.between(a, b) {
            reasons.entry(why).or_default().push(format!("{a}-{b}"));
        }
    }
    let sentence = |(why, mut pairs): (_, Vec<_>)| {
        let others = pairs.split_off(pairs.len().min(MAX_NAMED)).len();
        let others = if others > 0 { format!(" and {others} more pairs") } else { String::new() };
        format!("ranks {}{others} use {instead} in place of P2P: {why}", pairs.join(", "))
    };
    if !reasons.is_empty() {
        log::warn!("{}", reasons.into_iter().map(sentence).collect::<Vec<_>>().join("; "));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cube_mesh_splits_into_its_two_fours_and_other_hosts_stay_whole() {
        let hosts = [0, 0, 0, 0, 0, 0, 0, 0, 1, 1];
        let across = (0..4).flat_map(|a| (4..8).map(move |b| (a, b)));
        let apart: Vec<_> = across.filter(|(a, b)| a ^ b != 4).collect();
        assert_eq!(split_hosts(&hosts, &apart), [0, 0, 0, 0, 4, 4, 4, 4, 8, 8]);
    }
}
