//! Ring: a chunk starts at its owner and is passed on until all ranks have it. To be reduced, it comes the other way and picks up
//! a contribution at every hop. A rank talks only to its neighbours.
//!
//! A chunk of an all-reduce goes half-way round in each direction. That takes half the hops of a whole round, and every link
//! still carries as much as any other. The other collectives go one way, since they would load the directions unevenly.
//!
//! The chunks are shared out among the placement's rings. Rings that share no link move in step, as one phase. Two that
//! shared a link would need a third slot in it, so they go in different phases.
//!
//! In a sparse job it also does the scans, along the ranks in their order.

use rustc_hash::FxHashSet as HashSet;

use super::{Algorithm, Definition, Peers};
use crate::growth::Growth;
use crate::patterns::chain;
use crate::patterns::forest::{self, Child, Node, Phase};
use crate::{Collective, Placement, Plan};

pub(super) const DEFINITION: Definition = Definition {
    name: "Ring",
    peers: Peers::Neighbours,
    runs_as: Some(runs_as),
    growth: |_, hosts| Some(Growth::linear(hosts, 2)),
    plan,
};

/// Among up to three ranks all are neighbours.
fn runs_as(collective: Collective, placement: &Placement) -> Option<Algorithm> {
    match collective {
        _ if placement.ranks() > 3 || placement.hosts.len() > 1 => None,
        Collective::AllReduce => Some(Algorithm::TwoShot),
        Collective::AllGather | Collective::ReduceScatter => Some(Algorithm::OneShot),
        _ => None,
    }
}

type Links = HashSet<(usize, usize)>;

/// Each ring with the links that it uses. One that is used both ways takes the place of its reverse.
fn rings(placement: &Placement, goes_both_ways: bool) -> Vec<(&[usize], Links)> {
    let (mut rings, mut reverses) = (Vec::new(), Vec::<Links>::new());
    for ring in &placement.rings {
        let forwards: Links = ring.iter().copied().zip(ring.iter().copied().cycle().skip(1)).collect();
        if !goes_both_ways {
            rings.push((&ring[..], forwards));
        } else if let Some(at) = reverses.iter().position(|it| *it == forwards) {
            reverses.swap_remove(at);
        } else {
            let backwards: Links = forwards.iter().map(|&(from, to)| (to, from)).collect();
            rings.push((&ring[..], &forwards | &backwards));
            reverses.push(backwards);
        }
    }
    rings
}

fn plan(collective: Collective, placement: &Placement, rank: usize) -> Option<Plan> {
    let (ranks, goes_both_ways) = (placement.ranks(), collective == Collective::AllReduce);
    if matches!(collective, Collective::Scan | Collective::ExclusiveScan) {
        return placement.is_sparse.then(|| chain::scan(collective, ranks, rank));
    }
    let rings = rings(placement, goes_both_ways);
    let chunks = match collective {
        Collective::AllReduce => rings.len() * ranks,
        Collective::AllGather | Collective::ReduceScatter => ranks,
        Collective::Reduce(_) | Collective::Broadcast(_) => rings.len(),
        _ => return None,
    };
    // The hops of a chunk forwards, and backwards.
    let reach = if goes_both_ways { [ranks / 2, (ranks - 1) / 2] } else { [ranks - 1, 0] };

    let mut phases: Vec<(Links, Phase)> = Vec::new();
    for (number, (ring, links)) in rings.iter().enumerate() {
        let free = phases.iter().position(|(used, _)| used.is_disjoint(links)).unwrap_or_else(|| {
            phases.push((Links::default(), (0..=reach[0]).map(|_| Vec::new()).collect()));
            phases.len() - 1
        });
        let (used, phase) = &mut phases[free];
        used.extend(links);

        let mut places = vec![0; ranks];
        ring.iter().enumerate().for_each(|(place, &rank)| places[rank] = place);
        let neighbours = [1, ranks - 1].map(|by| ring[(places[rank] + by) % ranks]);
        let mut nodes = Vec::new();
        for chunk in (number..chunks).step_by(rings.len()) {
            // An all-reduce's chunks follow the ring, so that each pass is one loop however the ranks are placed.
            let owner =
                if goes_both_ways { chunk / rings.len() } else { places[collective.root().unwrap_or(chunk)] };
            let ahead = (places[rank] + ranks - owner) % ranks;
            let (way, hops) = if ahead <= reach[0] { (0, ahead) } else { (1, ranks - ahead) };
            let child = |way: usize| {
                (hops < reach[way]).then(|| Child { rank: neighbours[way], is_leaf: hops + 1 == reach[way] })
            };
            let children = Vec::from_iter(child(way).into_iter().chain(child(1).filter(|_| hops == 0)));
            // The leaves of both ways share a stage.
            let stage = if children.is_empty() { reach[0] } else { hops };
            nodes.push((
                way,
                stage,
                Node { chunk, parent: (hops > 0).then_some(neighbours[1 - way]), children },
            ));
        }
        // Stages repeat only if their steps keep one order.
        nodes.sort_by_key(|it| it.0);
        nodes.into_iter().for_each(|(_, stage, node)| phase[stage].push(node));
    }
    Some(forest::plan(collective, chunks, phases.into_iter().map(|(_, phase)| phase)))
}
