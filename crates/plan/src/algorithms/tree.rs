//! Tree: an all-reduce whose reductions are the same for every element, so that a result does not depend on the size of the
//! call or on the element's place in it.
//!
//! The hosts form one binary tree. On each host a chunk has a *gateway*, which reduces what its host's children have
//! sent and then its host's ranks, in rank order. It sends that up, and passes the result down and to those ranks.
//! Chunks differ only in their gateways, so all rails work at once.
//!
//! A second tree would even out the hosts' peers, but it would add its chunks in another order.

use std::ops::Range;

use super::{Algorithm, Definition, Peers};
use crate::Operand::{Direct, Input, Link, Output, Partial};
use crate::growth::Growth;
use crate::{Action, Collective, MIN_SLOTS, Placement, Plan, Step};

pub(super) const DEFINITION: Definition = Definition {
    name: "Tree",
    peers: Peers::Rails,
    runs_as: Some(runs_as),
    growth: |_, hosts| Some(Growth::logarithmic(hosts, 3)),
    plan,
};

/// A lone host is the tree's only node, and its ranks reduce a chunk each.
fn runs_as(collective: Collective, placement: &Placement) -> Option<Algorithm> {
    (collective == Collective::AllReduce && placement.hosts.len() == 1).then_some(Algorithm::TwoShot)
}

/// The chunks on each rail. They follow each other through the tree, which keeps the links' slots full.
const WAVES: usize = MIN_SLOTS;

/// The parent and the children of a host. The middle of a range of hosts is the root of its two sides, so most links join
/// hosts that are near each other.
fn family(host: usize, hosts: usize) -> (Option<usize>, Vec<usize>) {
    let middle = |range: &Range<usize>| (!range.is_empty()).then(|| range.start.midpoint(range.end));
    let (mut parent, mut range) = (None, 0..hosts);
    while let Some(root) = middle(&range).filter(|&root| root != host) {
        (parent, range) = (Some(root), if host < root { range.start..root } else { root + 1..range.end });
    }
    (parent, [range.start..host, host + 1..range.end].iter().filter_map(middle).collect())
}

fn plan(collective: Collective, placement: &Placement, rank: usize) -> Option<Plan> {
    let hosts = &placement.hosts[..];
    if collective != Collective::AllReduce {
        return None;
    }
    let (host, rails) = (placement.host_of(rank), placement.rails());
    let (parent, children) = family(host, hosts.len());
    let mut near = hosts[host].ranks.clone();
    near.sort_unstable();

    let gateway = |host: usize, chunk: usize| hosts[host].ranks[chunk % hosts[host].rails];
    // A leaf of one rank has nothing to reduce.
    let sends_its_input =
        |host: usize| hosts[host].ranks.len() == 1 && family(host, hosts.len()).1.is_empty();
    let onwards = |chunk| {
        let far = children.iter().map(move |&child| gateway(child, chunk));
        far.chain(near.iter().copied().filter(|&it| it != rank)).map(Direct).chain([Output(chunk)])
    };
    let reduce = |chunk| {
        let far = children.iter().map(|&child| match sends_its_input(child) {
            true => Link(gateway(child, chunk)),
            false => Partial(gateway(child, chunk)),
        });
        let sources = far.chain(near.iter().map(|&it| if it == rank { Input(chunk) } else { Link(it) }));
        let action = if sends_its_input(host) { Action::Copy } else { Action::Reduce };
        match parent {
            Some(parent) => Step::new(action, chunk, sources, [Link(gateway(parent, chunk))]),
            None => Step::new(Action::Finish, chunk, sources, onwards(chunk)),
        }
    };
    let give = |chunk| Step::copy(chunk, Input(chunk), [Link(gateway(host, chunk))]);
    let take = |chunk| Step::copy(chunk, Direct(gateway(host, chunk)), [Output(chunk)]);

    // For each wave, the steps on the chunks of which this rank is the gateway, or on the others.
    let stages = |own: bool, step: &dyn Fn(usize) -> Step| -> [Vec<Step>; WAVES] {
        let chunks =
            |wave| (wave * rails..(wave + 1) * rails).filter(|&it| (gateway(host, it) == rank) == own);
        std::array::from_fn(|wave| chunks(wave).map(step).collect())
    };
    let ([give_0, give_1], [reduce_0, reduce_1], [take_0, take_1]) =
        (stages(false, &give), stages(true, &reduce), stages(false, &take));
    let all = match parent {
        Some(parent) => {
            let [pass_0, pass_1] =
                stages(true, &|chunk| Step::copy(chunk, Direct(gateway(parent, chunk)), onwards(chunk)));
            vec![give_0, reduce_0, give_1, reduce_1, pass_0, take_0, pass_1, take_1]
        }
        // Here a reduction also sends to the host's ranks, so their links must have room for it.
        None => vec![give_0, reduce_0, give_1, take_0, reduce_1, take_1],
    };
    Some(Plan::new(WAVES * rails, all))
}
