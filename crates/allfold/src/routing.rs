//! Decides how each pair of ranks on one host is linked, and maps the links. P2P is used wherever it passes a test.

use std::collections::BTreeMap;

use allfold_control::Rendezvous;
use allfold_cuda::{Context, Stream};
use allfold_transports::p2p::{Arena, Refusal};
use allfold_transports::{Layout, Route, probe, shm};
use serde::{Deserialize, Serialize};

use crate::Builder;
use crate::agreement::Profile;
use crate::error::{Result, ensure};
use crate::estate::Holdings;

/// How one rank can write to another's GPU memory. A pair has the lesser of its two directions.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Reach {
    Failed(Refusal),
    Unwanted,
    /// Only eight bytes are sure to arrive together.
    Words,
    /// Within one GPU or over NVLink, 128 bytes are.
    Lines,
}

/// For each rank, the route to it if one could be mapped.
type Routes = Vec<Option<Route>>;

/// How the ranks are linked. It is the same on every rank.
pub struct Fabric {
    /// For each rank, the number of its host. Hosts are numbered in the order of their first ranks.
    pub hosts: Vec<usize>,
    /// For each pair of ranks, whether they write to each other's GPU memory.
    pub p2p: Vec<Vec<bool>>,
    /// Whether a warp's store of 128 bytes arrives whole between any two ranks.
    pub whole_lines: bool,
    /// What joins the hosts, if there are several.
    pub network: Option<Network>,
}

#[derive(Clone, Copy)]
pub struct Network {
    /// RDMA, as opposed to TCP.
    pub rdma: bool,
    /// The least that a host's NICs in use carry together, in GB/s each way, if their speeds are known.
    pub speed: Option<f64>,
}

pub struct Routing<'a, 'b> {
    pub builder: &'a Builder,
    pub profiles: &'a [Profile],
    /// For each rank.
    pub hosts: &'a [usize],
    pub layout: &'a Layout,
    /// The rank's context, which is current, and a stream in it.
    pub gpu: Option<(Context, Stream)>,
    pub meeting: &'a mut Rendezvous<'b>,
    pub holdings: &'a mut Holdings,
}

impl Routing<'_, '_> {
    /// Returns the route to each rank of this host.
    pub fn run(mut self) -> Result<(Vec<Route>, Fabric)> {
        let Builder { rank, ranks, context, .. } = *self.builder;
        let (hosts, local) = (self.hosts, self.local_ranks());
        let (direct, reaches) = self.settle_p2p(&local)?;
        let between = |a: usize, b: usize| (&reaches[a][b]).min(&reaches[b][a]);
        let pairs = || (0..ranks).flat_map(|a| (a + 1..ranks).map(move |b| (a, b)));
        let indirect: Vec<_> =
            pairs().filter(|&(a, b)| hosts[a] == hosts[b] && *between(a, b) < Reach::Words).collect();

        for &(a, b) in &indirect {
            let why =
                if let Reach::Failed(it) = between(a, b) { format!(" ({})", it.why) } else { String::new() };
            ensure!(
                self.profiles[a].settings.shared_memory && self.profiles[b].settings.shared_memory,
                Usage,
                "ranks {a} and {b} cannot use P2P{why}, and NCCL_SHM_DISABLE forbids shared memory"
            );
        }
        if rank == 0 {
            warn_of_failures(indirect.iter().map(|&(a, b)| ((a, b), between(a, b))));
        }

        let sharers = if indirect.iter().any(|&(a, _)| hosts[a] == hosts[rank]) { &local[..] } else { &[] };
        let create = || shm::create(self.layout, local.len());
        let file = if indirect.is_empty() { None } else { self.meeting.share(sharers, create)? };
        let mut routes: Vec<_> = direct.into_iter().map(Option::unwrap_or_default).collect();
        let shared = local.iter().filter(|&&peer| peer != rank && *between(rank, peer) < Reach::Words);
        for (&peer, file) in shared.zip(file.iter().cycle()) {
            let (route, views) =
                shm::connect(file, self.layout, local.len(), places(&local, rank, peer), context)?;
            self.holdings.views.extend(views);
            routes[peer] = route;
        }
        let shared = self.holdings.views.len() / 2;
        let direct = local.len() - 1 - shared;
        log::info!("rank {rank} of {ranks} reaches {direct} peers by P2P and {shared} by shared memory");
        let p2p = (0..ranks).map(|a| (0..ranks).map(|b| *between(a, b) >= Reach::Words).collect()).collect();
        let whole_lines = pairs().all(|(a, b)| *between(a, b) == Reach::Lines);
        Ok((routes, Fabric { hosts: hosts.to_vec(), p2p, whole_lines, network: None }))
    }

    fn local_ranks(&self) -> Vec<usize> {
        (0..self.hosts.len()).filter(|&other| self.hosts[other] == self.hosts[self.builder.rank]).collect()
    }

    /// A new arena often gets the address of a destroyed communicator's, which a slower peer still has mapped. Its owner
    /// then makes another. Returns what every rank has learnt of each pair.
    fn settle_p2p(&mut self, local: &[usize]) -> Result<(Routes, Vec<Vec<Reach>>)> {
        const MOST_TRIES: usize = 3;
        let (Builder { rank, ranks, .. }, mut needs_arena, mut tries) = (self.builder, true, 0);
        loop {
            let (routes, reach) = self.try_p2p(local, needs_arena)?;
            let reaches = self.meeting.all_gather(reach)?;
            let must_move = |owner: usize| {
                reaches.iter().any(|row| matches!(&row[owner], Reach::Failed(it) if it.is_address_in_use))
            };
            (needs_arena, tries) = (must_move(*rank), tries + 1);
            if tries == MOST_TRIES || !(0..*ranks).any(must_move) {
                return Ok((routes, reaches));
            } else if needs_arena {
                log::info!(
                    "rank {rank} moves its links, since a peer has older memory mapped that had their address"
                );
            }
        }
    }

    /// Maps each local peer's arena and tests the link. Returns what this rank has learnt of each pair.
    fn try_p2p(&mut self, local: &[usize], needs_arena: bool) -> Result<(Routes, Vec<Reach>)> {
        let Self { builder: &Builder { rank, ranks, .. }, profiles, layout, gpu, .. } = *self;
        let wants = |profile: &Profile| profile.gpu.is_some() && profile.settings.p2p;
        let (mut routes, mut reach) = (vec![None; ranks], vec![Reach::Unwanted; ranks]);
        if profiles.iter().filter(|profile| wants(profile)).count() < 2 {
            return Ok((routes, reach));
        }
        let gpu = gpu.filter(|_| wants(&profiles[rank]) && local.len() > 1);
        if let Some((context, stream)) = gpu.filter(|_| needs_arena) {
            self.holdings.arenas.push(Arena::new(context, layout.rank_bytes(local.len()), stream)?);
        }
        let arena = self.holdings.arenas.last();
        let offers = self.meeting.all_gather(arena.map(|arena| arena.offer()))?;

        for (peer, offer) in
            offers.iter().enumerate().filter(|(peer, _)| *peer != rank && local.contains(peer))
        {
            let Some((arena, offer)) = arena.zip(offer.as_ref()) else { continue };
            let [own, other] =
                [rank, peer].map(|rank| profiles[rank].gpu.map(|gpu| gpu.uuid).unwrap_or_default());
            reach[peer] = match arena.reach(offer) {
                Err(refusal) => Reach::Failed(refusal),
                Ok(mapped) => {
                    routes[peer] = Some(arena.route(layout, places(local, rank, peer), &mapped));
                    self.holdings.peers.push(mapped);
                    if own == other || allfold_cuda::has_nvlink(own, other) {
                        Reach::Lines
                    } else {
                        Reach::Words
                    }
                }
            };
        }

        if let Some((context, stream)) = gpu {
            let outboxes = routes.iter().flatten().map(|route| route.outbox);
            // SAFETY: the holdings keep the peers' arenas mapped, and the word is for this.
            unsafe { allfold_exec::gpu::store_word(context, stream, probe::WORD, outboxes) }?;
        }
        let written = self.meeting.all_gather(routes.iter().map(Option::is_some).collect::<Vec<_>>())?;
        if let Some((_, stream)) = gpu {
            let expected: Vec<_> =
                (0..ranks).map(|peer| routes[peer].filter(|_| written[peer][rank])).collect();
            // SAFETY: the holdings keep the arena.
            let arrived = unsafe { probe::arrivals(&expected, stream) }?;
            for peer in (0..ranks).filter(|&peer| expected[peer].is_some() && !arrived[peer]) {
                let why = format!(
                    "the driver offers it, but a test write did not arrive within {} ms: check PCIe ACS and the IOMMU",
                    probe::DEADLINE.as_millis()
                );
                reach[peer] = Reach::Failed(why.into());
            }
        }
        Ok((routes, reach))
    }
}

/// The numbers of two ranks among those of their host.
fn places(local: &[usize], rank: usize, peer: usize) -> (usize, usize) {
    [rank, peer].map(|rank| local.partition_point(|&other| other < rank)).into()
}

/// One warning for the communicator, with the pairs that each reason holds for.
fn warn_of_failures<'a>(pairs: impl Iterator<Item = ((usize, usize), &'a Reach)>) {
    const MOST_NAMED: usize = 12;
    let mut reasons = BTreeMap::<_, Vec<_>>::new();
    for ((a, b), reach) in pairs {
        if let Reach::Failed(Refusal { why, .. }) = reach {
            reasons.entry(why).or_default().push(format!("{a}-{b}"));
        }
    }
    let sentence = |(why, mut pairs): (_, Vec<_>)| {
        let others = pairs.split_off(pairs.len().min(MOST_NAMED)).len();
        let others = if others > 0 { format!(" and {others} more pairs") } else { String::new() };
        format!("ranks {}{others} use shared memory in place of P2P: {why}", pairs.join(", "))
    };
    if !reasons.is_empty() {
        log::warn!("{}", reasons.into_iter().map(sentence).collect::<Vec<_>>().join("; "));
    }
}
