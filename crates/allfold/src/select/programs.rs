//! A rank's programs. Each is compiled on first use, so a later call only looks it up.

use std::sync::OnceLock;

use allfold_exec::Program;
use allfold_exec::gpu::fits_a_block;
use allfold_kernels::ALL_PAIRS_RANKS;
use allfold_plan::{Access, Algorithm, Collective, Placement};
use allfold_transports::{Direction, Layout, Traffic, connector_index};

/// A program for each algorithm that applies.
type ByAlgorithm = [OnceLock<Option<Box<Program>>>; Algorithm::ALL.len()];

pub struct Programs {
    pub placement: Placement,
    pub rank: usize,
    /// It says where the peers' connectors lie.
    layout: Layout,
    /// Those that some rank has no room for.
    pub too_long: Vec<(Collective, Algorithm)>,
    /// By root, then by collective.
    collectives: Vec<OnceLock<Box<[ByAlgorithm; Collective::COUNT]>>>,
    /// By collective, then by access.
    zero_copies: [[OnceLock<Option<Box<Program>>>; 2]; Collective::COUNT],
    /// By root, then by collective.
    multicast_zero_copies: Vec<[OnceLock<Box<Program>>; Collective::COUNT]>,
    /// Likewise.
    for_copy_engines: Vec<[OnceLock<Option<Box<Program>>>; Collective::COUNT]>,
    /// By connector.
    transfers: Vec<OnceLock<Box<Program>>>,
}

impl Programs {
    pub fn new(placement: Placement, rank: usize, layout: Layout) -> Self {
        let ranks = placement.ranks();
        let collectives = (0..ranks).map(|_| Default::default()).collect();
        let transfers = (0..2 * ranks).map(|_| OnceLock::new()).collect();
        let roots = 0..if placement.is_sparse { 0 } else { ranks };
        Self {
            placement,
            rank,
            collectives,
            layout,
            too_long: Vec::new(),
            multicast_zero_copies: roots.clone().map(|_| Default::default()).collect(),
            for_copy_engines: roots.map(|_| Default::default()).collect(),
            zero_copies: Default::default(),
            transfers,
        }
    }

    /// `None` if the algorithm does not apply.
    pub fn collective(&self, collective: Collective, algorithm: Algorithm) -> Option<&Program> {
        let compile = || {
            let plan = algorithm.plan(collective, &self.placement, self.rank)?;
            let ranks = self.placement.ranks();
            Some(Box::new(match algorithm.runs_as(collective, &self.placement) {
                it if it.multicasts() => {
                    Program::multicast(&plan, self.placement.local_ranks(self.rank), self.rank, false)
                }
                it if it.is_all_pairs() => Program::new(plan, ranks, self.rank),
                Algorithm::Ring
                    if collective == Collective::AllReduce
                        && ranks <= ALL_PAIRS_RANKS
                        && !self.placement.is_sparse =>
                {
                    Program::ring(plan, ranks)
                }
                _ => Program::among(plan, |peer| {
                    self.layout.place(Traffic::Collective, peer).expect("it is a peer")
                }),
            }))
        };
        if self.too_long.contains(&(collective, algorithm)) {
            return None;
        }
        let of_root = self.collectives[collective.root().unwrap_or(0)].get_or_init(Box::default);
        of_root[collective.index()][algorithm as usize].get_or_init(compile).as_deref()
    }

    /// Of the algorithms that apply, those whose program has no room in a block. That is PAT on many hosts, and a ring where the ranks lie
    /// too irregularly for loops. It does not depend on a root, and some other algorithm always has room.
    pub fn without_room(&self, collective: Collective, ctas: usize) -> impl Iterator<Item = Algorithm> {
        let may_grow = self.placement.is_sparse && collective.root().is_none();
        Algorithm::ALL.into_iter().filter(move |&it| {
            let channels =
                self.layout.channels(if it.has_few_peers() { Traffic::Wide } else { Traffic::Collective });
            may_grow
                && self
                    .collective(collective, it)
                    .is_some_and(|it| !fits_a_block(it, channels.div_ceil(ctas)))
        })
    }

    /// `None` if the collective has no zero-copy plan.
    pub fn zero_copy(&self, collective: Collective, access: Access) -> Option<&Program> {
        let (ranks, rank) = (self.placement.ranks(), self.rank);
        let compile = || {
            let plan = allfold_plan::zero_copy(collective, access, ranks, rank)?;
            Some(Box::new(Program::zero_copy(&plan, ranks, rank)))
        };
        self.zero_copies[collective.index()][access as usize].get_or_init(compile).as_deref()
    }

    /// `None` if the collective reduces.
    pub fn for_copy_engines(&self, collective: Collective) -> Option<&Program> {
        let (ranks, rank) = (self.placement.ranks(), self.rank);
        let compile = || {
            let plan = allfold_plan::zero_copy(collective, Access::Read, ranks, rank)
                .filter(|_| !collective.reduces())?;
            Some(Box::new(Program::for_copy_engines(&plan, ranks, rank)))
        };
        self.for_copy_engines[collective.root().unwrap_or(0)][collective.index()]
            .get_or_init(compile)
            .as_deref()
    }

    /// NVLS must apply to the collective.
    pub fn multicast_zero_copy(&self, collective: Collective) -> &Program {
        let (ranks, rank) = (self.placement.ranks(), self.rank);
        self.multicast_zero_copies[collective.root().unwrap_or(0)][collective.index()].get_or_init(|| {
            let plan =
                allfold_plan::multicast_zero_copy(collective, ranks, rank).expect("NVLS has both forms");
            Box::new(Program::multicast(&plan, self.placement.local_ranks(rank), rank, true))
        })
    }

    /// A transfer between the rank and itself is the send and the receive in one.
    pub fn transfer(&self, peer: usize, direction: Direction) -> &Program {
        self.transfers[connector_index(peer, direction)].get_or_init(|| {
            Box::new(Program::interpreted(match direction {
                _ if peer == self.rank => allfold_plan::local_copy(),
                Direction::Send => allfold_plan::send(peer),
                Direction::Receive => allfold_plan::receive(peer),
            }))
        })
    }
}
