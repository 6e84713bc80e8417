//! The choice by the cost model, and its predictions, in µs.
//!
//! The first call of a collective prices each algorithm and protocol, and fills a table by size. Rank 0 stands
//! for every root. The model only adds, multiplies, divides and compares, so all ranks get the same bits.

use std::sync::OnceLock;

use allfold_exec::{Arithmetic, Partition};
use allfold_kernels::{Protocol, UNIT_BYTES};
use allfold_plan::{Algorithm, Collective, Cost, Pace, Tiling, Wiring};
use allfold_transports::{Channel, Direction, Traffic};

use super::{Tuning, Way};
use crate::work::{Operation, Work};

/// The time of an empty kernel.
const LAUNCH: f64 = 2.0;
/// Rank order is given up only for a gain that is beyond the model's error.
const RANK_ORDER_BONUS: f64 = 1.1;
/// The table has four rows for each power of two, up to a TiB.
const ROWS: usize = 4 * 40;

/// A way to run a collective.
#[derive(Clone, Copy)]
struct Priced {
    algorithm: Algorithm,
    chunks: usize,
    channel: Channel,
    cost: Cost,
}

/// The choice for each row.
type Table = Vec<(Algorithm, Protocol)>;

/// By collective.
#[derive(Default)]
pub struct Tables {
    /// Then by algorithm. Empty if it does not apply.
    prices: [[OnceLock<Vec<Priced>>; Algorithm::ALL.len()]; Collective::COUNT],
    /// Then by whether exchanges can do the arithmetic.
    choices: [[OnceLock<Table>; 2]; Collective::COUNT],
}

fn row(bytes: usize) -> usize {
    let power = bytes.max(4).ilog2() as usize - 2;
    (4 * power + (bytes.max(4) >> power) - 4).min(ROWS - 1)
}

fn least_bytes(row: usize) -> usize {
    (4 + row % 4) << (row / 4)
}

impl Tuning {
    pub(super) fn choose_by_model(
        &self,
        collective: Collective,
        bytes: usize,
        arithmetic: Option<Arithmetic>,
    ) -> (Algorithm, &Channel) {
        let runs_as_exchange =
            |it| self.has_exchanges() && self.program(collective, it).runs_as_exchange(arithmetic);
        // One-shot is an exchange for every collective that has one.
        let exchanges = runs_as_exchange(Algorithm::OneShot);
        let table = &self.tables.choices[collective.index()][usize::from(exchanges)];
        let (algorithm, protocol) = table.get_or_init(|| self.tabulate(collective, exchanges))[row(bytes)];
        (algorithm, self.channel(algorithm, protocol, runs_as_exchange(algorithm)))
    }

    fn tabulate(&self, collective: Collective, exchanges: bool) -> Table {
        let applies = |&it: &Algorithm| {
            self.may_serve(collective, it) && self.programs.collective(collective, it).is_some()
        };
        let mut algorithms: Vec<_> = Algorithm::ALL.into_iter().filter(applies).collect();
        if algorithms.iter().any(|&it| self.is_asked_for(collective, it)) {
            algorithms.retain(|&it| self.is_asked_for(collective, it));
        }
        // Fully connected ranks fold in rank order, unless `NCCL_ALGO` takes away a way to do so.
        let asked = [Algorithm::OneShot, Algorithm::TwoShot].map(|it| self.is_asked_for(collective, it));
        if self.agreement.hosts == 1 && self.whole_lines && asked == [true; 2] {
            algorithms.retain(|it| it.keeps_rank_order(collective));
        }

        let keeps_to_rails = |it: &Algorithm| !it.is_direct() && *it != Algorithm::Ring;
        if self.agreement.hosts > 1 && !self.settings.crosses_rails && algorithms.iter().any(keeps_to_rails) {
            algorithms.retain(keeps_to_rails);
        }

        let mut options = Vec::new();
        for algorithm in algorithms {
            let exchanges = exchanges && self.program(collective, algorithm).runs_as_exchange(None);
            let channels = self
                .protocols(Some(collective), Protocol::ALL)
                .map(|it| self.channel(algorithm, it, exchanges));
            options.extend(channels.map(|channel| self.price(collective, algorithm, channel)));
        }
        let best = |row| {
            let time = |it: &Priced| {
                let time = it.cost.time(self.tiling(collective, least_bytes(row), it));
                if it.algorithm.keeps_rank_order(collective) { time } else { time * RANK_ORDER_BONUS }
            };
            let best =
                options.iter().min_by(|a, b| time(a).total_cmp(&time(b))).expect("one-shot always applies");
            (best.algorithm, best.channel.protocol)
        };
        (0..ROWS).map(best).collect()
    }

    fn price(&self, collective: Collective, algorithm: Algorithm, channel: &Channel) -> &Priced {
        let prices = self.tables.prices[collective.index()][algorithm as usize].get_or_init(|| {
            let plans = algorithm.plans(Collective::all(0)[collective.index()], &self.programs.placement);
            let plans = plans.expect("the algorithm applies");
            let channels = self.protocols(Some(collective), Protocol::ALL).flat_map(|protocol| {
                let exchange = self.channel(algorithm, protocol, plans[0].exchange.is_some());
                [self.channel(algorithm, protocol, false)]
                    .into_iter()
                    .chain((exchange.traffic == Traffic::Exchange).then_some(exchange))
            });
            let price = |&channel: &Channel| {
                let cost = Cost::new(&plans, self.cluster.wiring(), self.pace(&channel));
                Priced { algorithm, chunks: plans[0].chunks, channel, cost }
            };
            channels.map(price).collect()
        });
        let name = |channel: &Channel| (channel.traffic, channel.protocol);
        prices.iter().find(|it| name(&it.channel) == name(channel)).expect("every channel was priced")
    }

    fn pace(&self, channel: &Channel) -> Pace {
        let (stage, signal, speed) = match (channel.traffic, channel.protocol) {
            _ if self.agreement.host_ranks > 0 => (0.2, 0.0, 5.0),
            // A lane is a warp.
            (Traffic::Exchange, _) => (0.3, 0.0, 5.0),
            // A lane is a block. Simple has a fence before its counter.
            (_, Protocol::Simple) => (1.0, 2.0, 25.0),
            _ => (1.0, 0.0, 25.0),
        };
        Pace { stage, signal, speed, slot_bytes: channel.queues.slot_bytes - channel.label_bytes }
    }

    fn tiling(&self, collective: Collective, bytes: usize, priced: &Priced) -> Tiling {
        self.cut(bytes, collective.parts(self.agreement.ranks), priced.chunks, &priced.channel)
    }

    fn cut(&self, bytes: usize, parts: usize, chunks: usize, channel: &Channel) -> Tiling {
        let lanes = Partition::new(bytes, parts, chunks, channel).lanes();
        let units = (parts * bytes).div_ceil(chunks).div_ceil(channel.protocol.unit_payload()).max(1);
        let tiles = units.div_ceil(lanes * channel.slot_payload() / channel.protocol.unit_payload()) * lanes;
        // The CPU executor takes its tiles one after another.
        let lanes = if self.agreement.host_ranks > 0 { 1 } else { lanes };
        Tiling { tiles, bytes: units.saturating_mul(UNIT_BYTES).div_ceil(tiles).max(UNIT_BYTES), lanes }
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
        way: Way,
    ) -> [f64; 2] {
        let priced = self.price(collective, way.algorithm(), self.channel_of(collective, arithmetic, way));
        let tiling = self.tiling(collective, bytes, priced);
        [priced.cost.time(tiling), priced.cost.link_time(tiling)].map(|time| time + self.launch_time())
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
                            self.times(collective, bytes, arithmetic, self.way_of(collective, work))[0];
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
        collectives + longest.max(self.cluster.wiring().busiest(traffic.into_iter()))
    }

    fn transfer_time(&self, ends: [usize; 2], bytes: usize) -> f64 {
        let plans = match ends[0] == ends[1] {
            true => vec![allfold_plan::local_copy()],
            false => vec![allfold_plan::send(1), allfold_plan::receive(0)],
        };
        let wiring = Wiring::new(plans.len(), |from, to| self.cluster.path(ends[from], ends[to]));
        let channel = self.transfer_channel(bytes);
        Cost::new(&plans, &wiring, self.pace(channel)).time(self.cut(bytes, 1, 1, channel))
    }
}
