//! Recursive halving and doubling: an all-reduce in `log n` hops each way that moves about as few bytes as a ring.
//!
//! To halve on every level of the [`hypercube`] would take a chunk for each host, and so as many stages as a ring. So there are only about
//! as many chunks as levels. In a cube of up to 4,096 hosts, each sends at most 2.5 times the buffer, where in a ring it sends 2.

use super::{Definition, Peers};
use crate::patterns::hypercube::{self, Chunks};

pub(super) const DEFINITION: Definition = Definition {
    name: "HalvingDoubling",
    peers: Peers::Rails,
    runs_as: None,
    growth: |_, hosts| Some(hypercube::growth(CHUNKS, hosts)),
    plan: |collective, placement, rank| hypercube::plan(CHUNKS, collective, placement, rank),
};

const CHUNKS: Chunks = u32::next_power_of_two;
