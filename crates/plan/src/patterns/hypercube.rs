//! All-reduces in which the hosts add their sums in pairs, then those of the pairs, and so on. That is one binary tree for every
//! element, whichever host does the adding. So a result depends neither on the size of the call nor on the number of chunks.
//!
//! The hosts are the corners of a hypercube, and on level `i` each talks to the one whose number differs in bit `i`.
//! While *halving*, it sends that partner half of the chunks that it still has, and reduces the other half with what it
//! gets. *Doubling* retraces those levels with the results. With four chunks, host 0 of eight has:
//!
//! ```text
//! level         0 (halve)   1 (halve)   2 (exchange)   1 (double)   0 (double)
//! partner       1           2           4              2            1
//! sends         c2 c3       c1          c0             c0           c0 c1
//! then holds    c0 c1       c0          c0             c0 c1        c0 c1 c2 c3
//! ```
//!
//! A message is one chunk. Once a host is down to one, it *exchanges* that with its partners, and both reduce it in the same order.
//!
//! Each rail does this with chunks of its own. A host's rank on that rail, its *gateway*, first reduces the host's inputs,
//! and at the end passes on the results. Hosts beyond the largest power of two are *extra*: each hands its sums to a host
//! in the cube, and gets the results back. If there is only one host, each of its ranks counts as one.

use std::ops::Range;

use crate::Operand::{self, Direct, Input, Link, Output, Partial, PartialOutput};
use crate::growth::Growth;
use crate::{Action, Collective, MIN_SLOTS, Placement, Plan, Step};

/// From the cube's levels, the chunks on each rail: a power of two that is under twice that.
pub(crate) type Chunks = fn(levels: u32) -> u32;

/// By the messages that a gateway sends to other hosts.
pub(crate) fn growth(chunks: Chunks, hosts: usize) -> Growth {
    let (levels, per_rail) = (hosts.ilog2(), chunks(hosts.ilog2()));
    let to_extra_host = if hosts.is_power_of_two() { 0 } else { per_rail };
    let messages = 2 * (per_rail - 1) + levels - per_rail.ilog2() + to_extra_host;
    Growth { work: messages.into(), ..Growth::logarithmic(hosts, levels as usize) }
}

pub(crate) fn plan(
    chunks: Chunks,
    collective: Collective,
    placement: &Placement,
    rank: usize,
) -> Option<Plan> {
    if collective != Collective::AllReduce {
        return None;
    }
    let (hosts, rails): (Vec<&[usize]>, _) = match &placement.hosts[..] {
        [only] => (only.ranks.chunks(1).collect(), 1),
        hosts => (hosts.iter().map(|host| &host.ranks[..]).collect(), placement.rails()),
    };
    let host = hosts.iter().position(|ranks| ranks.contains(&rank)).expect("a rank has a host");
    let levels = hosts.len().ilog2();
    let (near, per_rail) = (hosts[host], chunks(levels) as usize);
    let own_rail = near[..rails].iter().position(|&it| it == rank);
    let gateway = own_rail.map(|rail| Gateway { hosts: &hosts, host, rail, levels, per_rail });

    // The steps on the chunk at one place of each rail but this rank's, given the chunk and its gateway.
    let on_other_rails = |place: usize, step: fn(usize, usize) -> Step| {
        let others = (0..rails).filter(|&rail| Some(rail) != own_rail);
        others.map(|rail| step(rail * per_rail + place, near[rail])).collect()
    };
    let mut stages = pipeline(
        0..per_rail,
        |place| on_other_rails(place, |chunk, to| Step::copy(chunk, Input(chunk), [Link(to)])),
        |place| Vec::from_iter(gateway.and_then(|it| it.reduce_host(it.chunks().start + place))),
    );
    stages.extend(gateway.into_iter().flat_map(Gateway::between_hosts));
    stages.extend(pipeline(
        0..per_rail,
        |place| Vec::from_iter(gateway.map(|it| it.spread(it.chunks().start + place))),
        |place| on_other_rails(place, |chunk, from| Step::copy(chunk, Direct(from), [Output(chunk)])),
    ));
    Some(Plan::new(rails * per_rail, stages))
}

/// For each item, a stage that sends and a stage that receives. The sends run as far ahead as a link allows.
fn pipeline(
    items: Range<usize>,
    send: impl Fn(usize) -> Vec<Step>,
    receive: impl Fn(usize) -> Vec<Step>,
) -> Vec<Vec<Step>> {
    let batches = items.clone().step_by(MIN_SLOTS).map(|first| first..items.end.min(first + MIN_SLOTS));
    batches.flat_map(|batch| batch.clone().map(&send).chain(batch.map(&receive))).collect()
}

/// A rank that carries one rail's chunks for its host.
#[derive(Clone, Copy)]
struct Gateway<'a> {
    hosts: &'a [&'a [usize]],
    host: usize,
    rail: usize,
    levels: u32,
    per_rail: usize,
}

impl Gateway<'_> {
    fn chunks(self) -> Range<usize> {
        self.rail * self.per_rail..(self.rail + 1) * self.per_rail
    }

    /// That of another host, on this rail.
    fn gateway_of(self, host: usize) -> usize {
        self.hosts[host][self.rail]
    }

    fn is_extra(self) -> bool {
        self.host >= 1 << self.levels
    }

    /// For a host in the cube, the extra host that it serves.
    fn extra_of(self, host: usize) -> Option<usize> {
        Some(host + (1 << self.levels)).filter(|&extra| extra < self.hosts.len())
    }

    fn reduce_host(self, chunk: usize) -> Option<Step> {
        let (near, own) = (self.hosts[self.host], self.gateway_of(self.host));
        let sources = near.iter().map(|&it| if it == own { Input(chunk) } else { Link(it) });
        (near.len() > 1).then(|| Step::new(Action::Reduce, chunk, sources, [Output(chunk)]))
    }

    /// Passes a result to the host's other ranks, and between an extra host and the cube.
    fn spread(self, chunk: usize) -> Step {
        let own = self.gateway_of(self.host);
        let near = self.hosts[self.host].iter().copied().filter(|&it| it != own).map(Direct);
        if self.is_extra() {
            let from = self.gateway_of(self.host - (1 << self.levels));
            return Step::copy(chunk, Direct(from), near.chain([Output(chunk)]));
        }
        let extra = self.extra_of(self.host).map(|it| Direct(self.gateway_of(it)));
        Step::copy(chunk, Output(chunk), extra.into_iter().chain(near))
    }

    /// Takes the host's sums, and in the cube leaves the rail's results in the output.
    fn between_hosts(self) -> Vec<Vec<Step>> {
        let is_alone = |host: usize| self.hosts[host].len() == 1;
        let mut stages = Vec::new();
        if self.is_extra() {
            let to = self.gateway_of(self.host - (1 << self.levels));
            let send = |chunk| vec![Step::copy(chunk, kept(chunk, is_alone(self.host)), [Link(to)])];
            return self.chunks().map(send).collect();
        } else if let Some(extra) = self.extra_of(self.host) {
            stages.extend(self.chunks().map(|chunk| {
                let sources =
                    [kept(chunk, is_alone(self.host)), sent(self.gateway_of(extra), is_alone(extra))];
                vec![Step::new(Action::Reduce, chunk, sources, [Output(chunk)])]
            }));
        }

        let (mut held, mut doublings) = (self.chunks(), Vec::new());
        for level in 0..self.levels {
            let partner = self.host ^ 1 << level;
            let (peer, is_upper) = (self.gateway_of(partner), self.host > partner);
            let has_input = |host| level == 0 && is_alone(host) && self.extra_of(host).is_none();
            // An exchange is a halving in which both halves are the one chunk.
            let half = held.len().div_ceil(2);
            let (lower, upper) = (held.start, held.end - half);
            let (own, other) = if is_upper { (upper, lower) } else { (lower, upper) };
            // The last level is always an exchange.
            let action = if level + 1 == self.levels { Action::Finish } else { Action::Reduce };
            let send =
                |at| vec![Step::copy(other + at, kept(other + at, has_input(self.host)), [Link(peer)])];
            let reduce = |at| {
                let mut sources = [kept(own + at, has_input(self.host)), sent(peer, has_input(partner))];
                sources.rotate_left(is_upper.into());
                vec![Step::new(action, own + at, sources, [Output(own + at)])]
            };
            stages.extend(pipeline(0..half, send, reduce));
            if own != other {
                doublings.push(pipeline(
                    0..half,
                    |at| vec![Step::copy(own + at, Output(own + at), [Direct(peer)])],
                    |at| vec![Step::copy(other + at, Direct(peer), [Output(other + at)])],
                ));
            }
            held = own..own + half;
        }
        stages.extend(doublings.into_iter().rev().flatten());
        stages
    }
}

/// Where a gateway has a chunk: in its input until it has reduced anything, and then in its output.
fn kept(chunk: usize, is_input: bool) -> Operand {
    if is_input { Input(chunk) } else { PartialOutput(chunk) }
}

fn sent(peer: usize, is_input: bool) -> Operand {
    if is_input { Link(peer) } else { Partial(peer) }
}
