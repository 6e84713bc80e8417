//! Where a communicator's ranks lie: their hosts, and the rings that follow the links within each.

use serde::{Deserialize, Serialize};

use crate::DENSE_RANKS;

/// The most ranks for which one rank carries data between hosts. More would make its plans too long.
const MAX_RELAYED: usize = 16;
/// Likewise for the rings through a host.
const MAX_RINGS: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Host {
    /// Ranks in the same place on equal hosts share a rail of the network.
    pub ranks: Vec<usize>,
    /// The first this many ranks carry the host's data between hosts.
    pub rails: usize,
    /// Each holds all the host's ranks, and its reverse is as good. A ring that comes twice carries twice as much.
    pub rings: Vec<Vec<usize>>,
}

impl Host {
    /// A host of which nothing more is known.
    pub fn plain(ranks: Vec<usize>) -> Self {
        Self { rails: ranks.len(), rings: vec![ranks.clone()], ranks }
    }

    /// For one among several hosts whose ranks all reach each other alike. It gets a ring for each rail, which enters on that and leaves
    /// on the one beside it. No two share a link, so they move in step.
    pub fn with_a_ring_for_each_rail(self) -> Self {
        let (size, half) = (self.ranks.len(), self.ranks.len() / 2);
        if size % 2 == 1 || self.rails < 2 {
            return self;
        }
        // Walecki's zigzag paths through the corners of a polygon. Each ends opposite its start.
        let corner = |start: usize, step: usize| {
            (start + if step % 2 == 1 { step.div_ceil(2) } else { size - step / 2 }) % size
        };
        let rank = |corner: usize| self.ranks[corner % half * 2 + corner / half];
        let paths = (0..self.rails.min(MAX_RINGS) / 2)
            .map(|start| Vec::from_iter((0..size).map(|step| rank(corner(start, step)))));
        Self {
            rings: paths.flat_map(|path| [path.clone(), path.into_iter().rev().collect()]).collect(),
            ..self
        }
    }
}

/// It must be the same on every rank.
#[derive(Clone, Debug)]
pub struct Placement {
    pub(crate) hosts: Vec<Host>,
    /// Through all ranks, host by host.
    pub(crate) rings: Vec<Vec<usize>>,
    /// Whether the ranks of each host share multicast memory.
    pub multicasts: bool,
    /// Whether the network can sum on each rail.
    pub has_collnet: bool,
    /// Whether a rank has links only to some others.
    pub is_sparse: bool,
    /// For each rank.
    host_numbers: Vec<usize>,
}

impl Placement {
    /// The hosts must hold each rank once.
    pub fn new(mut hosts: Vec<Host>) -> Self {
        for host in &mut hosts {
            host.rails = host.rails.clamp(host.ranks.len().div_ceil(MAX_RELAYED), host.ranks.len());
        }
        let rings = hosts.iter().map(|host| host.rings.len()).max().unwrap_or(0);
        let mut host_numbers = vec![0; hosts.iter().map(|host| host.ranks.len()).sum()];
        for (number, host) in hosts.iter().enumerate() {
            host.ranks.iter().for_each(|&rank| host_numbers[rank] = number);
        }
        Self {
            rings: (0..rings).map(|number| join_rings(&hosts, number)).collect(),
            hosts,
            multicasts: false,
            has_collnet: false,
            is_sparse: host_numbers.len() > DENSE_RANKS,
            host_numbers,
        }
    }

    /// A job of the first so many hosts that is otherwise like this one, and the rank that each of its ranks has here.
    pub(crate) fn first_hosts(&self, count: usize) -> (Self, Vec<usize>) {
        let mut ranks = Vec::from_iter(self.hosts[..count].iter().flat_map(|host| &host.ranks).copied());
        ranks.sort_unstable();
        let renumbered =
            |some: &Vec<usize>| Vec::from_iter(some.iter().map(|rank| ranks.partition_point(|it| it < rank)));
        let host = |it: &Host| Host {
            ranks: renumbered(&it.ranks),
            rails: it.rails,
            rings: it.rings.iter().map(renumbered).collect(),
        };
        let part = Self::new(self.hosts[..count].iter().map(host).collect());
        (
            Self {
                multicasts: self.multicasts,
                has_collnet: self.has_collnet,
                is_sparse: self.is_sparse,
                ..part
            },
            ranks,
        )
    }

    /// One host, with its ring in rank order.
    pub fn flat(ranks: usize) -> Self {
        Self::new(vec![Host::plain((0..ranks).collect())])
    }

    pub fn with_multicast(self, multicasts: bool) -> Self {
        Self { multicasts, ..self }
    }

    pub fn ranks(&self) -> usize {
        self.rings[0].len()
    }

    /// Whether each rank's neighbours in all rings are the ranks before and after it.
    pub fn has_rings_in_rank_order(&self) -> bool {
        let are_adjacent = |a: usize, b: usize| [1, self.ranks() - 1].contains(&a.abs_diff(b));
        self.rings.iter().all(|ring| ring.windows(2).all(|pair| are_adjacent(pair[0], pair[1])))
    }

    /// The ranks of a rank's host.
    pub fn local_ranks(&self, rank: usize) -> &[usize] {
        &self.hosts[self.host_of(rank)].ranks
    }

    /// The ranks of a rank's rail, host by host, if it is on one that every host has.
    pub fn rail_of(&self, rank: usize) -> Option<Vec<usize>> {
        let rail = self.local_ranks(rank)[..self.rails()].iter().position(|&it| it == rank)?;
        Some(self.hosts.iter().map(|host| host.ranks[rail]).collect())
    }

    pub(crate) fn host_of(&self, rank: usize) -> usize {
        self.host_numbers[rank]
    }

    /// The rails that every host has.
    pub(crate) fn rails(&self) -> usize {
        self.hosts.iter().map(|host| host.rails).min().expect("there are hosts")
    }
}

/// Each ring enters the hosts on another rail. Every second host is crossed backwards, so that a ring
/// leaves one host on the rail on which it enters the next.
fn join_rings(hosts: &[Host], number: usize) -> Vec<usize> {
    let part = |(at, host): (usize, &Host)| {
        let mut ring = host.rings[number % host.rings.len()].clone();
        let entry = ring.iter().position(|&rank| rank == host.ranks[number % host.rails]);
        ring.rotate_left(entry.expect("a ring holds all its host's ranks"));
        if at % 2 == 1 {
            ring.reverse();
        }
        ring
    };
    let parts = hosts.iter().enumerate().map(part);
    if number.is_multiple_of(2) { parts.flatten().collect() } else { parts.rev().flatten().collect() }
}
