//! The cost model. It reads all ranks' plans once, and then gives the time of a call of any size.
//!
//! A call takes the longest of three times. Its *channels* each run the plan slice after slice, and wait for messages and
//! credits; a few simulated slices give that. Its *blocks* must load and store all slices. Its *links* must carry all
//! messages; the busiest wire gives that. Times are in µs.

use std::collections::{BTreeMap, VecDeque};

use crate::growth::extend;
use crate::wiring::Loads;
use crate::{Action, Loop, MIN_SLOTS, Medium, Operand, Plan, Sample, Stage, Step, Wiring};

/// Enough to fill every link, and then to see the rate that the credits allow.
const SIMULATED_SLICES: usize = 2 * MIN_SLOTS;
/// A rank with at most this many remote peers gets all of the network's speed.
pub(crate) const UNCONGESTED_PEERS: usize = 6;
/// The share of the network's speed that is left to a rank with more, whose flows meet others in the switches.
const CONGESTED_SHARE: f64 = 0.8;

/// What is left of a link's speed to multicast accesses.
const MULTICAST_SHARE: f64 = 0.82;

/// How fast a channel of an executor is in one protocol.
#[derive(Clone, Copy, Debug)]
pub struct ChannelModel {
    /// The time of a stage that moves nothing.
    pub stage: f64,
    /// What a counter and its fence add to the latency of a message.
    pub fence: f64,
    /// If so, only messages to a proxy have a counter.
    pub has_flags: bool,
    /// Of one channel, in GB/s of what it reads or writes, whichever is more.
    pub speed: f64,
    /// Likewise of all a rank's blocks.
    pub rank_speed: f64,
    /// The largest slice.
    pub slot_bytes: usize,
}

/// How a call falls into slices.
#[derive(Clone, Copy, Debug)]
pub struct Slicing {
    pub slices: usize,
    /// Of one message, with its flags.
    pub bytes: usize,
    pub channels: usize,
    /// So many channels share the speed of one.
    pub sharing: usize,
}

/// A time with empty slices, and with slices that fill their slots.
type Times = [f64; 2];

fn later(a: Times, b: Times) -> Times {
    [a[0].max(b[0]), a[1].max(b[1])]
}

fn after(time: Times, fixed: f64, when_full: f64) -> Times {
    [time[0] + fixed, time[1] + fixed + when_full]
}

#[derive(Clone, Copy, Debug)]
pub struct Cost {
    /// Until all ranks are done with a channel's first slice.
    first: Times,
    /// Of the plan in which they are the largest share: the stages in the first rounds of its first pass, and all that it runs. While a
    /// channel waits in a later round, as in a later slice, others use the links.
    stages: [f64; 2],
    /// For each further slice.
    further: Times,
    slot_bytes: usize,
    /// What a slice's messages take of the wires, for each byte of the slice.
    per_byte: Loads,
    /// Likewise of the busiest rank's blocks.
    blocks_per_byte: f64,
    /// What they take of the busiest proxy.
    proxy_time: f64,
}

impl Cost {
    /// The plans must be free of deadlock, and the wiring must have the sample's pairs.
    pub fn new(sample: &Sample, wiring: &Wiring, model: ChannelModel) -> Self {
        let (plans, mut traffic, mut proxy_time) = (&sample.plans, multicast_traffic(sample), 0f64);
        for (rank, plan) in plans.iter().enumerate() {
            let mut messages = BTreeMap::<_, f64>::new();
            plan.messages().for_each(|(peer, count)| *messages.entry(peer).or_default() += count as f64);
            let of_proxy = |peer: usize| wiring.path(rank, peer).proxy_time;
            let far_peers = messages.keys().filter(|&&peer| of_proxy(peer) > 0.0).count();
            let is_congested = sample.is_congested.unwrap_or(far_peers > UNCONGESTED_PEERS);
            let share = |peer| if is_congested && of_proxy(peer) > 0.0 { CONGESTED_SHARE } else { 1.0 };
            traffic.extend(messages.iter().map(|(&peer, count)| (rank, peer, count / share(peer))));
            proxy_time = proxy_time.max(messages.iter().map(|(&peer, count)| of_proxy(peer) * count).sum());
        }
        let ends = simulate(sample, wiring, model);
        let further =
            |size: usize| (ends[SIMULATED_SLICES - 1][size] - ends[MIN_SLOTS - 1][size]) / MIN_SLOTS as f64;
        let moved = |plan: &Plan| {
            plan.loops.iter().map(|it| it.rounds * it.stages.iter().map(slices_moved).sum::<usize>()).sum()
        };
        let stages = |plan: &Plan| {
            let count = |loops: &[Loop], rounds: fn(&Loop) -> usize| {
                loops.iter().map(|it| rounds(it) * it.stages.len()).sum::<usize>().max(1) as f64
            };
            let first_pass = &plan.loops[..plan.later_passes.first().map_or(plan.loops.len(), |&it| it)];
            [count(first_pass, |_| 1), count(&plan.loops, |it| it.rounds)]
        };
        let least_rolled = plans.iter().map(stages).max_by(|a, b| (a[0] * b[1]).total_cmp(&(b[0] * a[1])));
        Self {
            stages: least_rolled.expect("there are ranks"),
            blocks_per_byte: plans.iter().map(moved).fold(0, usize::max) as f64 * 1e-3 / model.rank_speed,
            first: ends[0],
            further: [0, 1].map(further),
            slot_bytes: model.slot_bytes,
            per_byte: wiring.loads(traffic.into_iter()),
            proxy_time,
        }
    }

    /// That of a job which lies `beyond` this one by so many times as far as this lies beyond a smaller one.
    pub(crate) fn extended(self, smaller: &Self, beyond: f64) -> Self {
        fn each<const TERMS: usize>(
            larger: [f64; TERMS],
            smaller: [f64; TERMS],
            beyond: f64,
        ) -> [f64; TERMS] {
            std::array::from_fn(|term| extend(larger[term], smaller[term], beyond))
        }
        Self {
            first: each(self.first, smaller.first, beyond),
            further: each(self.further, smaller.further, beyond),
            per_byte: each(self.per_byte, smaller.per_byte, beyond),
            stages: [self.stages[0], extend(self.stages[1], smaller.stages[1], beyond)],
            blocks_per_byte: extend(self.blocks_per_byte, smaller.blocks_per_byte, beyond),
            proxy_time: extend(self.proxy_time, smaller.proxy_time, beyond),
            slot_bytes: self.slot_bytes,
        }
    }

    /// What a byte of a slice takes of the busiest wire, and its kind.
    fn busiest(&self) -> (f64, Medium) {
        let loads = self.per_byte.into_iter().zip(Medium::ALL);
        loads.fold((0.0, Medium::Memory), |most, it| if it.0 > most.0 { it } else { most })
    }

    pub fn time(&self, slicing: Slicing) -> f64 {
        let fill = (slicing.bytes * slicing.sharing) as f64 / self.slot_bytes as f64;
        let at_size = |[empty, full]: Times| empty + (full - empty) * fill;
        let further = (slicing.slices.div_ceil(slicing.channels) - 1) as f64;
        let of_channels = at_size(self.first) + further * at_size(self.further);
        of_channels.max(self.block_time(slicing)).max(self.link_time(slicing))
    }

    /// The time in which the busiest rank's blocks load and store.
    pub fn block_time(&self, slicing: Slicing) -> f64 {
        slicing.slices as f64 * slicing.bytes as f64 * self.blocks_per_byte
    }

    /// What takes most of that time: "latency", "channels", "proxy", or a kind of wire.
    pub fn bound(&self, slicing: Slicing) -> &'static str {
        let link_time = self.link_time(slicing);
        match self.time(slicing) {
            time if time < 2.0 * self.first[0] => "latency",
            time if time > link_time && slicing.slices <= slicing.channels => "latency",
            time if time > link_time => "channels",
            _ if self.proxy_time > slicing.bytes as f64 * self.busiest().0 => "proxy",
            _ => self.busiest().1.name(),
        }
    }

    /// What it takes to be true beyond the wires and the channels.
    pub fn assumptions(has_network: bool, multicasts: bool) -> impl Iterator<Item = String> {
        let congestion = format!(
            "A rank with over {UNCONGESTED_PEERS} peers on the network keeps {CONGESTED_SHARE} of its speed."
        );
        let multicast = format!("NVLS keeps {MULTICAST_SHARE} of a link's speed.");
        has_network.then_some(congestion).into_iter().chain(multicasts.then_some(multicast))
    }

    /// The time if the ranks had channels enough to keep the links busy.
    pub fn link_time(&self, slicing: Slicing) -> f64 {
        let idle = self.first[0] * self.stages[0] / self.stages[1];
        idle + slicing.slices as f64 * self.proxy_time.max(slicing.bytes as f64 * self.busiest().0)
    }
}

/// Those that it loads or stores, whichever is more in each step.
fn slices_moved(stage: &Stage) -> usize {
    stage.steps.iter().map(|it| it.sources.len().max(it.destinations.len())).sum()
}

/// A sum takes a slice from every rank and gives one to its reader, and a store does the reverse. So each rank's link to the switch
/// is as busy as if it sent so many slices to the next rank of its host.
fn multicast_traffic(sample @ Sample { plans, placement, .. }: &Sample) -> Vec<(usize, usize, f64)> {
    let accesses = |plan: &Plan| {
        let steps =
            Vec::from_iter(plan.loops.iter().flat_map(|it| {
                it.stages.iter().flat_map(|stage| &stage.steps).map(|step| (it.rounds, step))
            }));
        let count = |side: fn(&Step) -> &[Operand]| -> usize {
            steps
                .iter()
                .map(|(rounds, step)| rounds * side(step).iter().filter(|it| it.is_multicast()).count())
                .sum()
        };
        (count(|step| &step.sources), count(|step| &step.destinations))
    };
    let (sums, stores): (Vec<_>, Vec<_>) = plans.iter().map(accesses).unzip();
    let traffic = |rank: usize| {
        let of_host =
            |counts: &[usize]| placement.local_ranks(rank).iter().map(|&it| counts[it]).sum::<usize>();
        let slices = (of_host(&sums) + stores[rank]).max(of_host(&stores) + sums[rank]);
        Some((rank, sample.next_on_host(rank).filter(|_| slices > 0)?, slices as f64 / MULTICAST_SHARE))
    };
    (0..plans.len()).filter_map(traffic).collect()
}

/// What the simulation needs of a stage.
struct Timed {
    /// The places of their paths in the wiring.
    inward: Vec<usize>,
    outward: Vec<usize>,
    fixed: f64,
    when_full: f64,
}

/// Simulates one channel of every rank, with the wires to itself. Returns when the last rank ends each slice.
fn simulate(sample: &Sample, wiring: &Wiring, model: ChannelModel) -> [Times; SIMULATED_SLICES] {
    let (ranks, slot_bytes) = (sample.plans.len(), model.slot_bytes as f64);
    let timed = |rank: usize, stage: &Stage| Timed {
        inward: stage.receives().map(|peer| wiring.place(peer, rank)).collect(),
        outward: stage.sends().map(|peer| wiring.place(rank, peer)).collect(),
        // A barrier is a message to all, and is no stage of its own.
        fixed: match stage.steps[0].action {
            Action::Barrier => {
                model.fence + sample.next_on_host(rank).map_or(0.0, |it| wiring.path(rank, it).latency)
            }
            _ => model.stage,
        },
        when_full: slices_moved(stage) as f64 * slot_bytes * 1e-3 / model.speed,
    };
    let loops = |(rank, plan): (usize, &Plan)| {
        Vec::from_iter(
            plan.loops
                .iter()
                .map(|it| (it.rounds, Vec::from_iter(it.stages.iter().map(|it| timed(rank, it))))),
        )
    };
    let loops = Vec::from_iter(sample.plans.iter().enumerate().map(loops));
    // Rounds differ only in their chunks, which have no bearing on time.
    let unrolled = loops.iter().map(|it| {
        it.iter().flat_map(|(rounds, stages)| std::iter::repeat_n(stages, *rounds).flatten()).collect()
    });
    let plans: Vec<Vec<_>> = unrolled.collect();
    // For each link, when its messages arrive, and when its free slots are known to the sender.
    let mut messages = vec![VecDeque::new(); wiring.paths.len()];
    let mut credits = vec![VecDeque::from([[0.0; 2]; MIN_SLOTS]); wiring.paths.len()];
    let (mut clocks, mut done) = (vec![[0.0; 2]; ranks], vec![0; ranks]);
    let (mut ends, mut moved) = ([[0.0; 2]; SIMULATED_SLICES], true);
    while std::mem::take(&mut moved) {
        for (rank, stages) in plans.iter().enumerate() {
            while done[rank] < SIMULATED_SLICES * stages.len() {
                let (slice, stage) = (done[rank] / stages.len(), stages[done[rank] % stages.len()]);
                let mut needed = (stage.inward.iter().map(|&link| messages[link].front()))
                    .chain(stage.outward.iter().map(|&link| credits[link].front()));
                let Some(start) = needed.try_fold(clocks[rank], |time, next| Some(later(time, *next?)))
                else {
                    break;
                };
                let end = after(start, stage.fixed, stage.when_full);
                for &link in &stage.inward {
                    messages[link].pop_front();
                    credits[link].push_back(after(end, wiring.paths[link].latency, 0.0));
                }
                for &link in &stage.outward {
                    let path = &wiring.paths[link];
                    let fence = if model.has_flags && path.proxy_time == 0.0 { 0.0 } else { model.fence };
                    credits[link].pop_front();
                    messages[link].push_back(after(end, fence + path.latency, slot_bytes * path.per_byte));
                }
                (clocks[rank], ends[slice], moved) = (end, later(ends[slice], end), true);
                done[rank] += 1;
            }
        }
    }
    ends
}
