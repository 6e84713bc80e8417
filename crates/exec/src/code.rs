//! A plan as the interpreter reads it: 32-bit words, whose fields are given here from the top bit down.
//!
//! | Part | Words |
//! |---|---|
//! | Program | The number of chunks, the number of links, each link, each loop, and a 0 |
//! | Link | Its connector's index in a channel: 31 bits; whether it and the next lead from and to a peer that trades offers: 1 |
//! | Loop | The number of rounds, and each stage |
//! | Stage | Action: 2; ends its loop, has a step with over two sources, sends direct results, has one with over four: 1 each; unused: 2; operands, steps: 12 each. Then the reciprocal of the steps, each step, and each operand. |
//! | Step | First operand: 12; sources, destinations: 10 each |
//! | Operand | Two words, the low one first. Place: 3; is the first to receive on its link: 1; link: 16; stride, chunk: 22 each |
//!
//! The operands of a [barrier](crate::barriers) follow those of its stage's steps, and belong to none. A peer's input has the link
//! from that peer, and its output the link to it. The operands of NVLS have the [first two links](multicast_link).
//!
//! Links are numbered within the program, so its size follows the peers that it uses and not the ranks of the job. The
//! widths for a stage are beyond what a block's shared memory holds.

use std::collections::{BTreeMap, BTreeSet};

use allfold_plan::{Action, Operand, Plan, Stage, Step};
use allfold_transports::{Direction, connector_index};

#[derive(Debug)]
pub(crate) struct Code {
    pub words: Vec<u32>,
    /// The index of each link's connector, ascending.
    pub connectors: Vec<usize>,
    /// The most operands of a stage.
    pub operands: usize,
    pub has_direct_results: bool,
}

/// Packs values of the given widths, the first at the top.
fn pack<const FIELDS: usize>(fields: [(usize, u32); FIELDS]) -> u64 {
    fields.into_iter().fold(0, |word, (value, bits)| {
        assert!((value as u64) >> bits == 0, "{value} is too much for the interpreter");
        word << bits | value as u64
    })
}

impl Code {
    /// In a zero-copy plan, the offers have opened every link.
    pub fn new(plan: &Plan, is_zero_copy: bool) -> Self {
        let steps = || plan.loops.iter().flat_map(|it| &it.stages).flat_map(|stage| &stage.steps);
        let mut links = BTreeMap::new();
        for step in steps() {
            for (operand, connector) in operands(step).filter_map(|(it, connector)| Some((it, connector?))) {
                if matches!(operand, Operand::Link(_) | Operand::Partial(_)) && step.action != Action::Barrier
                {
                    links.entry(connector).or_insert(false);
                } else {
                    links.insert(connector_index(connector / 2, Direction::Receive), true);
                    links.insert(connector_index(connector / 2, Direction::Send), false);
                }
            }
        }
        let (connectors, has_direct_results) =
            (links.keys().copied().collect(), links.values().any(|&it| it));
        let mut code = Self { words: Vec::new(), connectors, operands: 0, has_direct_results };
        code.push([(plan.chunks, 22)]);
        code.push([(links.len(), 16)]);
        links.into_iter().for_each(|(connector, trades)| code.push([(connector, 31), (trades.into(), 1)]));
        let mut opened = BTreeSet::from_iter(code.connectors.iter().copied().filter(|_| is_zero_copy));
        for it in &plan.loops {
            code.push([(it.rounds, 32)]);
            (1..)
                .zip(&it.stages)
                .for_each(|(number, stage)| code.push_stage(stage, number == it.stages.len(), &mut opened));
        }
        code.words.push(0);
        code
    }

    fn push<const FIELDS: usize>(&mut self, fields: [(usize, u32); FIELDS]) {
        self.words.push(pack(fields) as u32);
    }

    /// `opened` has the connectors on which an earlier stage has received.
    fn push_stage(&mut self, stage: &Stage, ends_loop: bool, opened: &mut BTreeSet<usize>) {
        let (barriers, steps): (Vec<_>, Vec<_>) =
            stage.steps.iter().partition(|it| it.action == Action::Barrier);
        let action = steps.first().map_or(Action::Copy, |it| it.action);
        assert!(steps.iter().all(|it| it.action == action), "a stage has one action");
        let count = stage.steps.iter().flat_map(operands).count();
        let fan = steps.iter().map(|step| step.sources.len()).fold(0, usize::max);
        let sends_directly =
            stage.steps.iter().flat_map(|it| &it.destinations).any(|it| matches!(it, Operand::Direct(_)));
        let flags = pack([ends_loop, fan > 2, sends_directly, fan > 4].map(|it| (it.into(), 1))) as usize;
        self.operands = self.operands.max(count);
        self.push([(action as usize, 2), (flags, 4), (0, 2), (count, 12), (steps.len(), 12)]);
        self.push([((1usize << 31).div_ceil(steps.len().max(1)), 32)]);

        let mut first = 0;
        for step in &steps {
            self.push([(first, 12), (step.sources.len(), 10), (step.destinations.len(), 10)]);
            first += step.sources.len() + step.destinations.len();
        }
        for step in steps.into_iter().chain(barriers) {
            for (index, (operand, connector)) in operands(step).enumerate() {
                let receives = index < step.sources.len() && operand.peer().is_some();
                let opens = receives && connector.is_some_and(|it| opened.insert(it));
                let link = connector.map_or(multicast_link(operand), |connector| {
                    self.connectors.partition_point(|&it| it < connector)
                });
                let chunk = operand.chunk().unwrap_or(step.chunk);
                let word = pack([
                    (place(operand), 3),
                    (opens.into(), 1),
                    (link, 16),
                    (step.stride, 22),
                    (chunk, 22),
                ]);
                self.words.extend([word as u32, (word >> 32) as u32]);
            }
        }
    }
}

/// The sources and then the destinations, each with its connector.
fn operands(step: &Step) -> impl Iterator<Item = (Operand, Option<usize>)> {
    let with_connector = |operand: Operand, direction| {
        let connector = match operand {
            Operand::PeerInput { peer, .. } => Some(connector_index(peer, Direction::Receive)),
            Operand::PeerOutput { peer, .. } => Some(connector_index(peer, Direction::Send)),
            _ => operand.peer().map(|peer| connector_index(peer, direction)),
        };
        (operand, connector)
    };
    let sources = step.sources.iter().map(move |&it| with_connector(it, Direction::Receive));
    sources.chain(step.destinations.iter().map(move |&it| with_connector(it, Direction::Send)))
}

/// As kernels/cuda/entries/scratch.cuh has them.
fn multicast_link(operand: Operand) -> usize {
    matches!(operand, Operand::MulticastOutput(_) | Operand::MulticastScratch(_)).into()
}

/// As `Place` in kernels/cuda/entries/program.cuh.
fn place(operand: Operand) -> usize {
    match operand {
        Operand::Input(_) => 0,
        Operand::Output(_) => 1,
        Operand::PartialOutput(_) => 2,
        Operand::PeerInput { .. } | Operand::PeerOutput { .. } => 3,
        Operand::MulticastInput(_)
        | Operand::MulticastOutput(_)
        | Operand::Scratch(_)
        | Operand::MulticastScratch(_) => 3,
        Operand::Link(_) => 4,
        Operand::Partial(_) => 5,
        Operand::Direct(_) => 6,
    }
}
