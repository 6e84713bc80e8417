//! CollNet: the network sums. A host reduces each chunk at its rank on that chunk's rail, which sends the sum *to itself*. That link
//! leads through the network, and gives back the sum over the whole rail, in an order of the network's own.

use super::{Definition, Peers};
use crate::Operand::{Direct, Input, Link, Output};
use crate::growth::Growth;
use crate::{Action, Collective, Placement, Plan, Step};

pub(super) const DEFINITION: Definition = Definition {
    name: "CollNetDirect",
    peers: Peers::Rails,
    runs_as: None,
    growth: |_, hosts| Some(Growth::logarithmic(hosts, 1)),
    plan,
};

fn plan(collective: Collective, placement: &Placement, rank: usize) -> Option<Plan> {
    if collective != Collective::AllReduce || !placement.has_collnet {
        return None;
    }
    let near = placement.local_ranks(rank);
    let gateways = || near[..placement.rails()].iter().copied().enumerate();
    let (own, others) = (|| gateways().filter(|it| it.1 == rank), || gateways().filter(|it| it.1 != rank));
    let inputs = |chunk| near.iter().map(move |&it| if it == rank { Input(chunk) } else { Link(it) });
    let results = |chunk| near.iter().map(move |&it| if it == rank { Output(chunk) } else { Direct(it) });
    let stages = [
        others().map(|(chunk, gateway)| Step::copy(chunk, Input(chunk), [Link(gateway)])).collect(),
        own().map(|(chunk, _)| Step::new(Action::Reduce, chunk, inputs(chunk), [Link(rank)])).collect(),
        own().map(|(chunk, _)| Step::copy(chunk, Link(rank), results(chunk))).collect(),
        others().map(|(chunk, gateway)| Step::copy(chunk, Direct(gateway), [Output(chunk)])).collect(),
    ];
    Some(Plan::new(placement.rails(), stages))
}
