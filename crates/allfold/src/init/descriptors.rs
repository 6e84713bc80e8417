//! Passes the descriptors of arenas between the processes of a host.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;

use allfold_control::Bootstrap;
use allfold_transports::p2p::Offer;

use crate::error::Result;

/// Linux counts all of a user's descriptors that are in flight against one limit, often 1,024.
const SENDERS_AT_ONCE: usize = 8;

/// Gives those of the ranks that are `near` this one, and in other processes. That must hold both ways, and all ranks must call.
pub(super) fn pass(
    rank: usize,
    own: Option<OwnedFd>,
    offers: &[Option<Offer>],
    near: impl Fn(usize) -> Vec<usize>,
    bootstrap: &mut Bootstrap,
) -> Result<BTreeMap<usize, OwnedFd>> {
    let strangers = |rank: usize| {
        near(rank).into_iter().filter(move |&peer| {
            let both = offers[rank].as_ref().zip(offers[peer].as_ref());
            both.is_some_and(|(a, b)| !a.is_in_process_of(b))
        })
    };
    let turn_of = |rank: usize| {
        strangers(rank).next().map(|_| strangers(rank).filter(|&peer| peer < rank).count() / SENDERS_AT_ONCE)
    };
    let turns = Vec::from_iter((0..offers.len()).map(turn_of));
    let (peers, mut received) = (Vec::from_iter(strangers(rank)), BTreeMap::new());
    for turn in 0..turns.iter().flatten().max().map_or(0, |last| last + 1) {
        let sent = own.as_ref().filter(|_| turns[rank] == Some(turn)).map(|it| (it, &peers[..]));
        let senders: Vec<_> = peers.iter().copied().filter(|&peer| turns[peer] == Some(turn)).collect();
        let descriptors = bootstrap.pass_descriptors(sent, &senders)?;
        received.extend(senders.into_iter().zip(descriptors));
    }
    Ok(received)
}
