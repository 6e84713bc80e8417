//! Maps the peers' arenas, and tests each link.

use std::collections::BTreeMap;
use std::sync::Arc;

use allfold_exec::gpu::copy_words;
use allfold_transports::p2p::{Arena, Offer, Sharing};
use allfold_transports::{Layout, Route, probe};

use super::{Failure, Reach, Reaches, Routing, places, policy};
use crate::error::Result;
use crate::init::descriptors;
use crate::state::identity::Identity;

impl Routing<'_, '_> {
    /// Gives the route to each rank whose arena could be mapped, and what all ranks have learnt of each pair.
    pub(super) fn link_by_p2p(
        &mut self,
        local: &[usize],
        hosts: &[usize],
        layout: &Layout,
    ) -> Result<(BTreeMap<usize, Route>, Reaches)> {
        let Identity { rank, ranks, .. } = self.identity;
        let mut routes = BTreeMap::new();
        if self.infos.iter().filter(|it| policy::wants_p2p(it)).count() < 2 {
            return Ok((routes, Reaches(vec![BTreeMap::new(); ranks])));
        }
        let mut own = policy::reaches(rank, local, hosts, self.infos, self.topology);
        let allowed = Reaches(self.bootstrap.all_gather(own.clone())?);
        let peers: Vec<_> = allowed.p2p_peers(rank).collect();

        let sharing = match &self.infos[rank] {
            info if info.clique.is_some() => Sharing::Fabric,
            info if info.settings.p2p_links.cumem => Sharing::Host,
            _ => Sharing::Legacy,
        };
        let bytes = layout.rank_bytes(local.len());
        let gpu = self.gpu.filter(|_| !peers.is_empty());
        let (arena, descriptor) =
            gpu.map(|(context, stream)| Arena::new(context, bytes, sharing, stream)).transpose()?.unzip();
        let arenas = Arc::get_mut(&mut self.resources.arenas).expect("init has not shared them yet");
        arenas.own = arena.clone();
        let offers = self.bootstrap.all_gather(arena.as_ref().map(|arena| arena.offer()))?;
        let near =
            |rank: usize| Vec::from_iter(allowed.p2p_peers(rank).filter(|&peer| hosts[peer] == hosts[rank]));
        let mut offered = offers.iter().flatten().peekable();
        (arenas.near, arenas.can_be_released) =
            (near(rank), offered.peek().is_some() && offered.all(Offer::can_be_released));
        let mut descriptors = descriptors::pass(rank, descriptor, &offers, near, self.bootstrap)?;
        for peer in peers {
            let (arena, offer) = arena.as_ref().zip(offers[peer].as_ref()).expect("both ends have an arena");
            match arena.reach(offer, descriptors.remove(&peer)) {
                Err(why) => _ = own.insert(peer, Reach::Failed(Failure::Unmapped(why))),
                Ok(mapped) => {
                    routes.insert(peer, arena.route(layout, places(local, rank, peer), &mapped));
                    arenas.peers.push((peer, mapped));
                }
            }
        }
        own.extend(self.test_links(&routes)?);
        Ok((routes, Reaches(self.bootstrap.all_gather(own)?)))
    }

    /// Gives the peers whose links have failed, and why.
    fn test_links(&mut self, routes: &BTreeMap<usize, Route>) -> Result<Vec<(usize, Reach)>> {
        if let Some(((context, stream), first)) = self.gpu.zip(routes.values().next()) {
            let source = first.inbox + probe::SOURCE;
            // SAFETY: the resources keep all the arenas, the first line of an inbox is for this, and the word lives for ever.
            unsafe {
                stream.copy(source, std::ptr::from_ref(&probe::WORD) as u64, size_of::<u64>())?;
                // A failure of the next step frees the arena.
                stream.synchronize()?;
                copy_words(context, stream, routes.values().map(|route| (source, route.outbox)))?;
            }
        }
        let written = self.bootstrap.all_gather(Vec::from_iter(routes.keys().copied()))?;
        let Some((context, stream)) = self.gpu else { return Ok(Vec::new()) };
        let rank = self.identity.rank;
        let links = Vec::from_iter(routes.iter().filter(|(peer, _)| written[**peer].contains(&rank)));
        let copies = links.iter().map(|(_, route)| (route.outbox, route.inbox + probe::READ_BACK));
        let places = links.iter().flat_map(|(_, route)| [route.inbox, route.inbox + probe::READ_BACK]);
        // SAFETY: the resources keep all the arenas, and the first line of an inbox is for this.
        let arrived = unsafe {
            copy_words(context, stream, copies)?;
            probe::arrivals(&places.collect::<Vec<_>>(), stream)?
        };
        let failure = |(&(&peer, _), arrived): (_, &[bool])| match arrived {
            [false, _] => Some((peer, Reach::Failed(Failure::LostWrite))),
            [_, false] => Some((peer, Reach::Failed(Failure::WrongRead))),
            _ => None,
        };
        Ok(links.iter().zip(arrived.chunks(2)).filter_map(failure).collect())
    }
}
