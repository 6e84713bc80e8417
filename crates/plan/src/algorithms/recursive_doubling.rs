//! Recursive doubling: an all-reduce in `log n` hops in all, on each of which a host sends the whole buffer.

use super::{Definition, Peers};
use crate::patterns::hypercube::{self, Chunks};

pub(super) const DEFINITION: Definition = Definition {
    name: "RecursiveDoubling",
    peers: Peers::Rails,
    runs_as: None,
    growth: |_, hosts| Some(hypercube::growth(CHUNKS, hosts)),
    plan: |collective, placement, rank| {
        (placement.hosts.len() >= MIN_HOSTS).then(|| hypercube::plan(CHUNKS, collective, placement, rank))?
    },
};

const CHUNKS: Chunks = |_| 1;
/// On fewer, `HalvingDoubling` is the same.
const MIN_HOSTS: usize = 4;
