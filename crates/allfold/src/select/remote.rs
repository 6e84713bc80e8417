//! Which links to other domains a rank has.

use std::sync::Arc;

use allfold_exec::Partition;
use allfold_kernels::Protocol;
use allfold_plan::{Algorithm, Placement};
use allfold_transports::{BufferClass, Direction, Layout, Traffic};

use super::{Request, Schedule, Selector};

pub struct RemoteLink {
    pub peer: usize,
    pub traffic: Traffic,
    pub channels: usize,
}

/// With connectors for collectives only to the peers that some algorithm uses.
pub(super) fn sparse_layout(layout: &Layout, placement: &Placement, rank: usize) -> Layout {
    let [wide, others] = [true, false].map(|few| Algorithm::remote_peers(placement, rank, few));
    layout.among(placement.local_ranks(rank).iter().copied().chain(wide), others.into_iter())
}

impl Selector {
    pub fn is_remote(&self, peer: usize) -> bool {
        !self.cluster.share_a_domain(self.programs.rank, peer)
    }

    pub fn rail(&self) -> Option<Vec<usize>> {
        self.programs.placement.rail_of(self.programs.rank)
    }

    /// Each peer with the layout of their links. A sparse job has none until they are used.
    pub fn remote_links_at_init(&self) -> Vec<(usize, Arc<Layout>)> {
        use Traffic::{Collective, PointToPoint, Tagged, Wide};
        if self.agreement.is_sparse {
            return Vec::new();
        }
        let wide = Algorithm::remote_peers(&self.programs.placement, self.programs.rank, true);
        let layouts = [3, 4]
            .map(|kinds| Arc::new(self.layout.proxied(&[Collective, PointToPoint, Tagged, Wide][..kinds])));
        let peers = (0..self.agreement.ranks).filter(|&peer| self.is_remote(peer));
        peers.map(|peer| (peer, layouts[usize::from(wide.contains(&peer))].clone())).collect()
    }

    /// Those that a call uses.
    pub fn remote_links(&self, request: &Request) -> impl Iterator<Item = RemoteLink> + use<'_> {
        let target = request.operation.target();
        let access = target.filter(|&it| self.is_remote(it)).map(|peer| RemoteLink {
            peer,
            traffic: Traffic::Access,
            channels: 1,
        });
        let schedule = target.is_none().then(|| self.select(request).schedule);
        let links = schedule.into_iter().flat_map(|it| {
            it.program.peers().iter().map(move |&peer| RemoteLink {
                peer,
                traffic: it.class.traffic,
                channels: it.partition.channels(),
            })
        });
        // A link to the rank itself is CollNet's.
        links.filter(|link| self.is_remote(link.peer) || link.peer == self.programs.rank).chain(access)
    }

    /// For messages of a one-sided call to another host, or for their replies.
    pub fn access(&self, peer: usize, direction: Direction, partition: Partition) -> Schedule<'_> {
        let (program, class) = (self.programs.transfer(peer, direction), self.access_class());
        Schedule { algorithm: None, program, class, partition, gates: 0 }
    }

    pub fn access_class(&self) -> &BufferClass {
        self.layout.class(Traffic::Access, Protocol::Simple)
    }
}
