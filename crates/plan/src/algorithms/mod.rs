//! The algorithms: pure functions from a collective and a rank to that rank's plan.

mod exchange;
mod one_shot;
mod ring;
mod tree;
mod two_shot;

pub use self::exchange::Exchange;
use crate::Operand::{Input, Link, Output};
use crate::{Collective, Operand, Plan, Step};

/// A way to carry out collectives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    OneShot,
    TwoShot,
    Ring,
    Tree,
}

impl Algorithm {
    pub const ALL: [Self; 4] = [Self::OneShot, Self::TwoShot, Self::Ring, Self::Tree];

    /// The name that `NCCL_ALGO` uses.
    pub fn name(self) -> &'static str {
        ["OneShot", "TwoShot", "Ring", "Tree"][self as usize]
    }

    /// The plan of `rank` among `ranks`, or `None` on every rank if the algorithm does not apply.
    pub fn plan(self, collective: Collective, ranks: usize, rank: usize) -> Option<Plan> {
        let place = Place { ranks, rank };
        match self {
            Self::OneShot => Some(one_shot::plan(collective, place)),
            _ if ranks == 1 => None,
            Self::TwoShot => two_shot::plan(collective, place),
            Self::Ring => ring::plan(collective, place),
            Self::Tree => tree::plan(collective, place),
        }
    }
}

/// The plan that sends the input to a peer.
pub fn send(peer: usize) -> Plan {
    transfer(Input(0), Link(peer))
}

/// The plan that receives the output from a peer.
pub fn receive(peer: usize) -> Plan {
    transfer(Link(peer), Output(0))
}

/// The plan of a rank's send to itself together with its receive.
pub fn local_copy() -> Plan {
    transfer(Input(0), Output(0))
}

fn transfer(from: Operand, to: Operand) -> Plan {
    Plan::new(1, [vec![Step::copy(0, from, [to])]])
}

/// A rank among its peers.
#[derive(Clone, Copy)]
struct Place {
    ranks: usize,
    rank: usize,
}

impl Place {
    fn ahead(self, distance: usize) -> usize {
        (self.rank + distance) % self.ranks
    }

    fn behind(self, distance: usize) -> usize {
        (self.rank + self.ranks - distance % self.ranks) % self.ranks
    }

    /// The other ranks, starting with the next one, so that no rank is everybody's first target.
    fn peers(self) -> impl Iterator<Item = usize> {
        (1..self.ranks).map(move |distance| self.ahead(distance))
    }

    /// Sends each peer its chunk of the input.
    fn deal(self) -> Vec<Step> {
        self.peers().map(|peer| Step::copy(peer, Input(peer), [Link(peer)])).collect()
    }

    /// Receives each peer's chunk of the output.
    fn collect(self) -> Vec<Step> {
        self.peers().map(|peer| Step::copy(peer, Link(peer), [Output(peer)])).collect()
    }

    /// `own` for this rank and the link for any other.
    fn via(self, rank: usize, own: Operand) -> Operand {
        if rank == self.rank { own } else { Link(rank) }
    }

    /// Every rank's contribution in rank order, this rank's being `own`.
    fn everyone(self, own: Operand) -> impl Iterator<Item = Operand> {
        (0..self.ranks).map(move |rank| self.via(rank, own))
    }
}
