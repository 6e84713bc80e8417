//! The algorithms: pure functions from a collective and a rank to that rank's plan.
//!
//! Each is a file with a [`Definition`], and a line in the list below.

use std::collections::BTreeSet;

use crate::growth::Growth;
use crate::{Collective, Placement, Plan};

/// Declares each module, and makes a variant for its `DEFINITION`.
macro_rules! algorithms {
    ($($variant:ident in $module:ident,)*) => {
        $(mod $module;)*

        /// A way to carry out collectives. `as usize` gives its place in [`Algorithm::ALL`].
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Algorithm {
            $($variant,)*
        }

        const DEFINITIONS: &[Definition] = &[$($module::DEFINITION,)*];

        impl Algorithm {
            /// Of two that are equally fast, the earlier is chosen.
            pub const ALL: [Self; DEFINITIONS.len()] = [$(Self::$variant,)*];
        }
    };
}

algorithms! {
    OneShot in one_shot,
    TwoShot in two_shot,
    Ring in ring,
    Tree in tree,
    RailShot in rail_shot,
    RailRing in rail_ring,
    Pat in pat,
    HalvingDoubling in halving_doubling,
    Nvls in nvls,
    Pairwise in pairwise,
    RecursiveDoubling in recursive_doubling,
    CollNet in collnet,
}

struct Definition {
    /// As `NCCL_ALGO` and tuning tables spell it.
    name: &'static str,
    peers: Peers,
    /// Gives another algorithm, whose plans it takes where the two are the same.
    runs_as: Option<fn(Collective, &Placement) -> Option<Algorithm>>,
    /// How it grows with the hosts of a sparse job, or `None` if it needs too many links for so many.
    growth: fn(Collective, hosts: usize) -> Option<Growth>,
    /// The plan of a rank, or `None` on every rank if the algorithm does not apply.
    plan: fn(Collective, &Placement, usize) -> Option<Plan>,
}

/// Which ranks talk to each other.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Peers {
    /// Any two. Each reduction takes all contributions at once, in rank order.
    All,
    /// Each rank and a few others, on any rail.
    Neighbours,
    /// The ranks of a host, and those of a rail.
    Rails,
    /// Likewise, but in turn with all of the rail, so that its links must be small.
    WholeRail,
    /// Only those of a rail. Within a host the switch reduces, in an order of its own.
    Switch,
}

impl Algorithm {
    fn definition(self) -> &'static Definition {
        &DEFINITIONS[self as usize]
    }

    /// The name that `NCCL_ALGO` uses.
    pub fn name(self) -> &'static str {
        self.definition().name
    }

    /// Whether every reduction of the collective takes all contributions at once, in rank order.
    pub fn keeps_rank_order(self, collective: Collective) -> bool {
        !collective.reduces() || self.is_all_pairs()
    }

    /// Whether its all-reduce between hosts gives the bits that `Tree` gives.
    pub fn sums_as_tree(self) -> bool {
        matches!(self, Self::Tree | Self::HalvingDoubling | Self::RecursiveDoubling)
    }

    /// Whether data goes straight from each rank to those that need it. The others pass it along few links.
    pub fn is_all_pairs(self) -> bool {
        self.definition().peers == Peers::All
    }

    /// Whether a rank has few peers on other hosts, so that their links can be large.
    pub fn has_few_peers(self) -> bool {
        !matches!(self.definition().peers, Peers::All | Peers::WholeRail)
    }

    pub(crate) fn growth(self, collective: Collective, hosts: usize) -> Option<Growth> {
        (self.definition().growth)(collective, hosts)
    }

    /// Whether, on equal hosts, data goes only between ranks of one host or of one rail.
    pub fn keeps_to_rails(self) -> bool {
        matches!(self.definition().peers, Peers::Rails | Peers::WholeRail | Peers::Switch)
    }

    /// Whether it needs multicast memory. It then has only the Simple protocol, and of the reductions only some sums.
    pub fn multicasts(self) -> bool {
        self.definition().peers == Peers::Switch
    }

    /// The algorithm whose plans it has on these hosts.
    pub fn runs_as(self, collective: Collective, placement: &Placement) -> Self {
        self.definition().runs_as.and_then(|other| other(collective, placement)).unwrap_or(self)
    }

    /// The ranks of other hosts with which `rank` has a link in any algorithm that has few peers, or in any other.
    ///
    /// Whatever its root, a collective needs no link between hosts that those with no root do not.
    pub fn remote_peers(placement: &Placement, rank: usize, few: bool) -> BTreeSet<usize> {
        let collectives = Collective::all(0).into_iter().filter(|it| it.root().is_none());
        let algorithms = Self::ALL.into_iter().filter(|it| it.has_few_peers() == few);
        let plans = collectives.flat_map(|collective| {
            algorithms.clone().flat_map(move |it| it.plan(collective, placement, rank))
        });
        let mut peers = BTreeSet::new();
        plans.for_each(|plan| peers.extend(plan.peers()));
        peers.retain(|&peer| placement.host_of(peer) != placement.host_of(rank));
        peers
    }

    /// The plan of a rank, or `None` on every rank if the algorithm does not apply. A lone rank has only `OneShot`.
    pub fn plan(self, collective: Collective, placement: &Placement, rank: usize) -> Option<Plan> {
        let applies = (placement.ranks() > 1 || self == Self::OneShot)
            && (!placement.is_sparse || self.growth(collective, placement.hosts.len()).is_some());
        applies
            .then(|| (self.runs_as(collective, placement).definition().plan)(collective, placement, rank))?
    }

    /// The plans of all ranks.
    pub fn plans(self, collective: Collective, placement: &Placement) -> Option<Vec<Plan>> {
        (0..placement.ranks()).map(|rank| self.plan(collective, placement, rank)).collect()
    }
}
