//! The choice by the cost model, and its predictions, in µs.
//!
//! The first call of a collective prices each algorithm and protocol, and fills a table by size. Rank 0 stands
//! for every root. The model only adds, multiplies, divides and compares, so all ranks get the same bits.

use std::sync::{Arc, Mutex, OnceLock, Weak};

use allfold_control::UniqueId;
use allfold_exec::{Arithmetic, Partition};
use allfold_kernels::{Protocol, UNIT_BYTES};
use allfold_plan::{Algorithm, ChannelModel, Collective, Cost, Sample, Samples, Slicing, Wiring};
use allfold_transports::{BufferClass, Direction};

use super::{Doer, Selector, is_plain};
use crate::op::config::AlgoConfig;
use crate::op::work::{Operation, Work};

/// The time of an empty kernel.
const LAUNCH: f64 = 2.0;
/// For a channel of each kind: the time of a stage, what a fence adds to a message, and its GB/s.
const OF_CPU: (f64, f64, f64) = (0.2, 0.0, 5.0);
const OF_WARP: (f64, f64, f64) = (0.3, 0.0, 5.0);
/// Its speed depends on the GPU.
const OF_BLOCK: (f64, f64) = (1.0, 3.0);
/// Rank order is given up only for a gain that is beyond the model's error.
const RANK_ORDER_BONUS: f64 = 1.1;
/// Between domains rank order suits only the smallest all-reduces. So they keep to the tree's order where that costs little.
const TREE_ORDER_BONUS: f64 = 1.05;
/// Of two ways that the links bound alike, the one that moves less through the GPU's memory wins. So this share of its blocks' time is
/// added, if each way gives a channel several slices.
const BLOCK_TIME_SHARE: f64 = 0.05;
/// The table has four rows for each power of two, up to a TiB.
const ROWS: usize = 4 * 40;

/// An algorithm in one buffer class.
#[derive(Clone, Copy)]
struct Priced {
    algorithm: Algorithm,
    chunks: usize,
    class: BufferClass,
    cost: Cost,
}

/// The choice for each row.
type Table = Vec<(Algorithm, Protocol)>;

/// By collective.
#[derive(Default)]
pub struct Tables {
    /// Then by algorithm. Empty if it does not apply.
    prices: [[OnceLock<Vec<Priced>>; Algorithm::ALL.len()]; Collective::COUNT],
    /// Then by what can do the arithmetic.
    choices: [[OnceLock<Table>; Doer::NetworkToo as usize + 1]; Collective::COUNT],
}

impl Tables {
    /// All ranks would fill theirs alike, so those of one job in a process share them.
    pub(super) fn of(job: UniqueId) -> Arc<Self> {
        static ALL: Mutex<Vec<(UniqueId, Weak<Tables>)>> = Mutex::new(Vec::new());
        let mut all = ALL.lock().expect("the list is never left half changed");
        all.retain(|(_, tables)| tables.strong_count() > 0);
        let known = all.iter().filter(|it| it.0 == job).find_map(|it| it.1.upgrade());
        known.unwrap_or_else(|| {
            let tables = Arc::default();
            all.push((job, Arc::downgrade(&tables)));
            tables
        })
    }
}

fn row(bytes: usize) -> usize {
    let power = bytes.max(4).ilog2() as usize - 2;
    (4 * power + (bytes.max(4) >> power) - 4).min(ROWS - 1)
}

fn least_bytes(row: usize) -> usize {
    (4 + row % 4) << (row / 4)
}

impl Selector {
    pub(super) fn choose_by_model(
        &self,
        collective: Collective,
        bytes: usize,
        arithmetic: Option<Arithmetic>,
    ) -> (Algorithm, &BufferClass) {
        let doer = self.doer(arithmetic);
        let table = &self.tables.choices[collective.index()][doer as usize];
        let (algorithm, protocol) = table.get_or_init(|| self.tabulate(collective, doer))[row(bytes)];
        (algorithm, self.class(collective, algorithm, protocol, is_plain(arithmetic)))
    }

    fn tabulate(&self, collective: Collective, doer: Doer) -> Table {
        let mut algorithms: Vec<_> =
            Algorithm::ALL.into_iter().filter(|&it| self.applies(collective, it, doer)).collect();
        if algorithms.iter().any(|&it| self.is_asked_for(collective, it)) {
            algorithms.retain(|&it| self.is_asked_for(collective, it));
        }
        // Fully connected ranks reduce in rank order, unless `NCCL_ALGO` takes away a way to do so. NVLS was asked for.
        let asked = [Algorithm::OneShot, Algorithm::TwoShot].map(|it| self.is_asked_for(collective, it));
        if self.agreement.domains == 1 && self.whole_lines && asked == [true; 2] {
            algorithms.retain(|it| it.keeps_rank_order(collective) || it.multicasts());
        }

        let keeps_to_rails = |it: &Algorithm| it.keeps_to_rails();
        if self.agreement.domains > 1 && !self.settings.crosses_rails && algorithms.iter().any(keeps_to_rails)
        {
            algorithms.retain(keeps_to_rails);
        }

        let mut options = Vec::new();
        for algorithm in algorithms {
            let classes = self
                .protocols_of(collective, algorithm)
                .map(|it| self.class(collective, algorithm, it, doer > Doer::Interpreter));
            options.extend(classes.map(|class| self.price(collective, algorithm, class)));
        }
        let best = |row| {
            let best = self.fastest(collective, least_bytes(row), &options);
            (best.algorithm, best.class.protocol)
        };
        (0..ROWS).map(best).collect()
    }

    fn fastest<'a>(&self, collective: Collective, bytes: usize, options: &[&'a Priced]) -> &'a Priced {
        let slicings = Vec::from_iter(options.iter().map(|it| self.slicing(collective, bytes, it)));
        let share = if slicings.iter().all(|it| it.slices > it.channels) { BLOCK_TIME_SHARE } else { 0.0 };
        let has_a_tree = collective == Collective::AllReduce && self.agreement.domains > 1;
        let time = |(it, slicing): (&&'a Priced, Slicing)| {
            let handicap = match it.algorithm {
                // It was asked for.
                Algorithm::CollNet => 1.0 / TREE_ORDER_BONUS,
                it if has_a_tree && it.sums_as_tree() => 1.0,
                _ if has_a_tree => TREE_ORDER_BONUS,
                it if it.keeps_rank_order(collective) => 1.0,
                _ => RANK_ORDER_BONUS,
            };
            (*it, handicap * (it.cost.time(slicing) + share * it.cost.block_time(slicing)))
        };
        let timed = options.iter().zip(slicings).map(time);
        timed.min_by(|a, b| a.1.total_cmp(&b.1)).expect("some algorithm applies").0
    }

    fn price(&self, collective: Collective, algorithm: Algorithm, class: &BufferClass) -> &Priced {
        let prices = self.tables.prices[collective.index()][algorithm as usize].get_or_init(|| {
            let samples = self.samples(collective, algorithm);
            let wiring = |it: &Sample| {
                Wiring::new(it.pairs(), |from, to| match [it.ranks[from], it.ranks[to]] {
                    // Only CollNet has such a link.
                    [from, to] if from == to => self.cluster.path_through_network(from, to),
                    [from, to] => self.cluster.path(from, to),
                })
            };
            let (wirings, chunks) =
                (Vec::from_iter(samples.iter().map(wiring)), self.program(collective, algorithm).chunks());
            let classes = self.protocols_of(collective, algorithm).flat_map(|protocol| {
                let [interpreted, plain] =
                    [false, true].map(|it| self.class(collective, algorithm, protocol, it));
                [interpreted].into_iter().chain(plain.traffic.is_straight_line().then_some(plain))
            });
            let price = |&class: &BufferClass| {
                let costs = samples
                    .iter()
                    .zip(&wirings)
                    .map(|(sample, wiring)| Cost::new(sample, wiring, self.pace(&class)));
                Priced { algorithm, chunks, class, cost: samples.cost(costs) }
            };
            classes.map(price).collect()
        });
        let name = |class: &BufferClass| (class.traffic, class.protocol);
        prices.iter().find(|it| name(&it.class) == name(class)).expect("every buffer class was priced")
    }

    fn samples(&self, collective: Collective, algorithm: Algorithm) -> Samples {
        Samples::new(algorithm, Collective::all(0)[collective.index()], &self.programs.placement)
            .expect("the algorithm applies")
    }

    /// What each rank of a host sends to other hosts: on the host that sends the least, and on the one that sends the most.
    pub(super) fn remote_bytes(
        &self,
        collective: Collective,
        bytes: usize,
        algorithm: Algorithm,
    ) -> [Vec<f64>; 2] {
        let chunk = (bytes * collective.parts(self.agreement.ranks)) as f64
            / self.program(collective, algorithm).chunks() as f64;
        self.samples(collective, algorithm)
            .remote_messages()
            .map(|host| host.iter().map(|it| it * chunk).collect())
    }

    fn pace(&self, class: &BufferClass) -> ChannelModel {
        let (stage, fence, speed) = match class.traffic {
            _ if self.agreement.host_ranks > 0 => OF_CPU,
            it if it.is_straight_line() => OF_WARP,
            _ => (OF_BLOCK.0, OF_BLOCK.1, self.agreement.block_speed),
        };
        let (has_flags, slot_bytes) =
            (class.protocol != Protocol::Simple, class.queues.slot_bytes - class.op_tag_bytes);
        let rank_speed = if self.agreement.host_ranks > 0 {
            speed
        } else {
            self.agreement.ctas as f64 * self.agreement.block_speed
        };
        ChannelModel { stage, fence, has_flags, speed, rank_speed, slot_bytes }
    }

    fn slicing(&self, collective: Collective, bytes: usize, priced: &Priced) -> Slicing {
        self.cut(bytes, collective.parts(self.agreement.ranks), priced.chunks, &priced.class)
    }

    fn cut(&self, bytes: usize, parts: usize, chunks: usize, class: &BufferClass) -> Slicing {
        let channels = Partition::new(bytes, parts, chunks, class).channels();
        let units = (parts * bytes).div_ceil(chunks).div_ceil(class.protocol.unit_payload()).max(1);
        let slices =
            units.div_ceil(channels * class.slot_payload() / class.protocol.unit_payload()) * channels;
        // The CPU executor takes its slices one after another.
        let channels = if self.agreement.host_ranks > 0 { 1 } else { channels };
        let sharing =
            if class.traffic.is_straight_line() { 1 } else { channels.div_ceil(self.agreement.ctas) };
        let bytes = units.saturating_mul(UNIT_BYTES).div_ceil(slices).max(UNIT_BYTES);
        Slicing { slices, bytes, channels, sharing }
    }

    fn launch_time(&self) -> f64 {
        if self.agreement.host_ranks < self.agreement.ranks { LAUNCH } else { 0.0 }
    }

    /// The time of a collective, and the time that its links alone would need.
    pub(super) fn times(
        &self,
        collective: Collective,
        bytes: usize,
        arithmetic: Option<Arithmetic>,
        config: AlgoConfig,
    ) -> [f64; 2] {
        let priced =
            self.price(collective, config.algorithm(), self.class_of(collective, arithmetic, config));
        let slicing = self.slicing(collective, bytes, priced);
        [priced.cost.time(slicing), priced.cost.link_time(slicing)].map(|time| time + self.launch_time())
    }

    /// What bounds the time of a collective that any kernel can do.
    pub(super) fn bound(&self, collective: Collective, bytes: usize, config: AlgoConfig) -> &'static str {
        let priced = self.price(collective, config.algorithm(), self.class_of(collective, None, config));
        priced.cost.bound(self.slicing(collective, bytes, priced))
    }

    /// All that the times of GPU ranks rest on.
    pub(super) fn assumptions(&self) -> Vec<String> {
        let channels = format!(
            "A launch takes {LAUNCH} us, and a rank has {} blocks. A block moves {:.0} GB/s and takes {} us a stage, and {} us more with a fence. \
             A warp of the straight-line kernels moves up to {} GB/s and takes {} us.",
            self.agreement.ctas, self.agreement.block_speed, OF_BLOCK.0, OF_BLOCK.1, OF_WARP.2, OF_WARP.0
        );
        let others = Cost::assumptions(self.agreement.domains > 1, self.programs.placement.multicasts);
        self.cluster
            .wiring(self.cluster.typical_pairs())
            .assumptions()
            .into_iter()
            .chain(others)
            .chain([channels])
            .collect()
    }

    /// The time of a rank's share of a group, which is in the order of its queues. Collectives run in turn, and
    /// then all other queues at once.
    pub fn predict(&self, works: &[Work]) -> f64 {
        let (mut collectives, mut longest, mut traffic) = (0.0, 0f64, Vec::new());
        for queue in works.chunk_by(|a, b| a.queue() == b.queue()) {
            let mut time = self.launch_time();
            for work @ &Work { operation, bytes, arithmetic, .. } in queue {
                let (from, to) = match operation {
                    Operation::Collective(collective) => {
                        collectives +=
                            self.times(collective, bytes, arithmetic, self.config_of(collective, work))[0];
                        continue;
                    }
                    Operation::Transfer(peer, direction)
                    | Operation::Access(peer, direction)
                    | Operation::Signals(peer, direction, _) => match direction {
                        Direction::Send => (self.programs.rank, peer),
                        Direction::Receive => (peer, self.programs.rank),
                    },
                };
                time += self.transfer_time([from, to], bytes);
                longest = longest.max(time);
                traffic.push((from, to, bytes as f64));
            }
        }
        let wiring = self.cluster.wiring(traffic.iter().map(|it| (it.0, it.1)));
        collectives + wiring.loads(traffic.into_iter()).into_iter().fold(longest, f64::max)
    }

    fn transfer_time(&self, ends: [usize; 2], bytes: usize) -> f64 {
        let plans = match ends[0] == ends[1] {
            true => vec![allfold_plan::local_copy()],
            false => vec![allfold_plan::send(1), allfold_plan::receive(0)],
        };
        let sample = Sample::of_one_host(plans);
        let wiring = Wiring::new(sample.pairs(), |from, to| self.cluster.path(ends[from], ends[to]));
        let class = self.transfer_class(ends[usize::from(ends[0] == self.programs.rank)], bytes);
        Cost::new(&sample, &wiring, self.pace(class)).time(self.cut(bytes, 1, 1, class))
    }
}
