//! Rail-shot: on each rail, a chunk goes straight from its owner's host to all others. That is one hop, and a
//! link to every host.

use super::{Definition, Peers};
use crate::growth::Growth;
use crate::patterns::rails::{self, Shape};

pub(super) const DEFINITION: Definition = Definition {
    name: "RailShot",
    peers: Peers::Rails,
    runs_as: None,
    growth: |_, hosts| (hosts <= MAX_SPARSE_HOSTS).then(|| Growth::linear(hosts, hosts - 1)),
    plan: |collective, placement, rank| rails::plan(STAR, collective, placement, rank),
};

const STAR: Shape = Shape { parent: |_| 0, order: |distance, _| distance };

/// Beyond that its links would be too many to be large.
const MAX_SPARSE_HOSTS: usize = 16;
