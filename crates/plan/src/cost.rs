//! The cost model. It reads all ranks' plans once, and then gives the time of a call of any size.
//!
//! A call takes the longest of three times. Its *channels* each run the plan slice after slice, and wait for messages and
//! credits; a few simulated slices give that. Its *blocks* must load and store all slices. Its *links* must carry all
//! messages; the busiest wire gives that. Times are in µs.

use std::collections::VecDeque;

use crate::{Action, Loop, MIN_SLOTS, Medium, Operand, Plan, Stage, Step, Wiring};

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
    /// The part of that, with empty slices, in which the links stand idle.
    lead_time: f64,
    /// For each further slice.
    further: Times,
    slot_bytes: usize,
    /// What a slice's messages take of the busiest wire, for each byte of the slice.
    per_byte: f64,
    busiest: Medium,
    /// Likewise of the busiest rank's blocks.
    blocks_per_byte: f64,
    /// What they take of the busiest proxy.
    proxy_time: f64,
}

impl Cost {
    /// The plans must be those of all ranks, and free of deadlock.
    pub fn new(plans: &[Plan], wiring: &Wiring, model: ChannelModel) -> Self {
        let (mut traffic, mut proxy_time) = (Vec::new(), 0f64);
        for (rank, (plan, paths)) in plans.iter().zip(wiring.paths.chunks(wiring.ranks)).enumerate() {
            let mut messages = vec![0.0; wiring.ranks];
            for Loop { rounds, stages } in &plan.loops {
                stages.iter().flat_map(Stage::sends).for_each(|peer| messages[peer] += *rounds as f64);
            }
            let peers = || (0..wiring.ranks).filter(|&peer| messages[peer] > 0.0);
            let is_far = |&peer: &usize| paths[peer].proxy_time > 0.0;
            let share =
                if peers().filter(is_far).count() > UNCONGESTED_PEERS { CONGESTED_SHARE } else { 1.0 };
            traffic
                .extend(peers().map(|it| (rank, it, messages[it] / if is_far(&it) { share } else { 1.0 })));
            proxy_time = proxy_time.max(peers().map(|peer| paths[peer].proxy_time * messages[peer]).sum());
        }
        traffic.extend(multicast_traffic(plans, wiring));
        let ends = simulate(plans, wiring, model);
        let further =
            |size: usize| (ends[SIMULATED_SLICES - 1][size] - ends[MIN_SLOTS - 1][size]) / MIN_SLOTS as f64;
        let (per_byte, busiest) = wiring.busiest(traffic.into_iter());
        let moved = |plan: &Plan| {
            plan.loops.iter().map(|it| it.rounds * it.stages.iter().map(slices_moved).sum::<usize>()).sum()
        };
        // While a channel waits in a later round of a loop, as in a later slice, others use the links.
        let first_rounds = |plan: &Plan| {
            let stages = |rounds: fn(&Loop) -> usize| {
                plan.loops.iter().map(|it| rounds(it) * it.stages.len()).sum::<usize>()
            };
            stages(|_| 1) as f64 / stages(|it| it.rounds).max(1) as f64
        };
        Self {
            lead_time: ends[0][0] * plans.iter().map(first_rounds).fold(0.0, f64::max),
            blocks_per_byte: plans.iter().map(moved).fold(0, usize::max) as f64 * 1e-3 / model.rank_speed,
            first: ends[0],
            further: [0, 1].map(further),
            slot_bytes: model.slot_bytes,
            per_byte,
            busiest,
            proxy_time,
        }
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
            _ if self.proxy_time > slicing.bytes as f64 * self.per_byte => "proxy",
            _ => self.busiest.name(),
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
        self.lead_time + slicing.slices as f64 * self.proxy_time.max(slicing.bytes as f64 * self.per_byte)
    }
}

/// Those that it loads or stores, whichever is more in each step.
fn slices_moved(stage: &Stage) -> usize {
    stage.steps.iter().map(|it| it.sources.len().max(it.destinations.len())).sum()
}

/// A sum takes a slice from every rank and gives one to its reader, and a store does the reverse. So each rank's link to the switch
/// is as busy as if it sent so many slices to the next rank of its host.
fn multicast_traffic(plans: &[Plan], wiring: &Wiring) -> Vec<(usize, usize, f64)> {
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
        let of_host = |counts: &[usize]| counts[rank] + wiring.near(rank).map(|it| counts[it]).sum::<usize>();
        let slices = (of_host(&sums) + stores[rank]).max(of_host(&stores) + sums[rank]);
        Some((rank, wiring.near(rank).next().filter(|_| slices > 0)?, slices as f64 / MULTICAST_SHARE))
    };
    (0..plans.len()).filter_map(traffic).collect()
}

/// Simulates one channel of every rank, with the wires to itself. Returns when the last rank ends each slice.
fn simulate(plans: &[Plan], wiring: &Wiring, model: ChannelModel) -> [Times; SIMULATED_SLICES] {
    let (ranks, slot_bytes) = (wiring.ranks, model.slot_bytes as f64);
    // Rounds differ only in their chunks, which have no bearing on time.
    let unrolled = plans.iter().map(|plan| {
        plan.loops.iter().flat_map(|it| std::iter::repeat_n(&it.stages, it.rounds).flatten()).collect()
    });
    let plans: Vec<Vec<_>> = unrolled.collect();
    // For each link, when its messages arrive, and when its free slots are known to the sender.
    let mut messages = vec![VecDeque::new(); ranks * ranks];
    let mut credits = vec![VecDeque::from([[0.0; 2]; MIN_SLOTS]); ranks * ranks];
    let (mut clocks, mut done) = (vec![[0.0; 2]; ranks], vec![0; ranks]);
    let (mut ends, mut moved) = ([[0.0; 2]; SIMULATED_SLICES], true);
    while std::mem::take(&mut moved) {
        for (rank, stages) in plans.iter().enumerate() {
            while done[rank] < SIMULATED_SLICES * stages.len() {
                let (slice, stage) = (done[rank] / stages.len(), &stages[done[rank] % stages.len()]);
                let inward = || stage.receives().map(|peer| peer * ranks + rank);
                let outward = || stage.sends().map(|peer| rank * ranks + peer);
                let mut needed = (inward().map(|link| messages[link].front()))
                    .chain(outward().map(|link| credits[link].front()));
                let Some(start) = needed.try_fold(clocks[rank], |time, next| Some(later(time, *next?)))
                else {
                    break;
                };
                // A barrier is a message to all, and is no stage of its own.
                let is_barrier = stage.steps[0].action == Action::Barrier;
                let fixed = if is_barrier {
                    model.fence
                        + wiring.near(rank).next().map_or(0.0, |it| wiring.paths[rank * ranks + it].latency)
                } else {
                    model.stage
                };
                let end = after(start, fixed, slices_moved(stage) as f64 * slot_bytes * 1e-3 / model.speed);
                for link in inward() {
                    messages[link].pop_front();
                    credits[link].push_back(after(end, wiring.paths[link].latency, 0.0));
                }
                for link in outward() {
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
