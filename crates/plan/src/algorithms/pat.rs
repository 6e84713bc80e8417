//! Parallel aggregated trees: on each rail, a chunk goes down a binomial tree of hosts. That is `log n` hops, over
//! links that span powers of two.
//!
//! The plan has stages for each host, and they do not roll into loops. To take the trees level by level would give
//! `log n` loops, but a reduce-scatter has no room in its output for the partial results that would wait meanwhile.

use super::{Definition, Peers};
use crate::Collective;
use crate::growth::Growth;
use crate::patterns::rails::{self, Shape};

pub(super) const DEFINITION: Definition = Definition {
    name: "PAT",
    peers: Peers::Rails,
    runs_as: None,
    growth,
    plan: |collective, placement, rank| rails::plan(BINOMIAL, collective, placement, rank),
};

const BINOMIAL: Shape = Shape {
    parent: |distance| distance - (1 << distance.trailing_zeros()),
    // The two halves of the tree go side by side, which halves the waits.
    order: |distance, hosts| {
        let half = hosts.next_power_of_two() / 2;
        distance % half * 2 + distance / half
    },
};

fn growth(collective: Collective, hosts: usize) -> Option<Growth> {
    let levels = hosts.ilog2() as usize;
    Some(if collective.root().is_some() {
        Growth::logarithmic(hosts, levels)
    } else {
        Growth::linear(hosts, levels)
    })
}
