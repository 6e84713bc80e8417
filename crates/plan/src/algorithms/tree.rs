//! Tree: an all-reduce whose reductions are the same for every element, so that a result does not depend on the size of the
//! call or on the element's place in it. A host reduces its ranks in rank order, and the hosts are the leaves of one binary tree.

use super::{Algorithm, Definition, Peers, halving_doubling};
use crate::{Collective, Placement};

pub(super) const DEFINITION: Definition = Definition {
    name: "Tree",
    peers: Peers::Rails,
    runs_as: Some(runs_as),
    growth: halving_doubling::DEFINITION.growth,
    plan: |_, _, _| None,
};

fn runs_as(collective: Collective, placement: &Placement) -> Option<Algorithm> {
    let other = if placement.hosts.len() == 1 { Algorithm::TwoShot } else { Algorithm::HalvingDoubling };
    (collective == Collective::AllReduce).then_some(other)
}
