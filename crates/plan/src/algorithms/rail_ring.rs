//! Rail-ring: on each rail, a chunk goes from host to host. That is a hop for each host, and a link to each of two
//! neighbours. The chains from all hosts make a ring.

use super::{Definition, Peers};
use crate::growth::Growth;
use crate::patterns::rails::{self, Shape};

pub(super) const DEFINITION: Definition = Definition {
    name: "RailRing",
    peers: Peers::Rails,
    runs_as: None,
    growth: |_, hosts| Some(Growth::linear(hosts, 2)),
    plan: |collective, placement, rank| rails::plan(CHAIN, collective, placement, rank),
};

const CHAIN: Shape = Shape { parent: |distance| distance - 1, order: |distance, _| distance };
