//! A plan, compiled once for the executors.
//!
//! The kernels read it as 32-bit words. Each stage is its number of steps, a bit mask of the ports
//! that it uses, and its steps. A zero ends the plan. A step is a header (action: 2 bits; chunk,
//! sources, destinations: 10 bits each) and its operands (place: the top 2 bits; chunk or port: the rest).

use std::ops::Range;

use allfold_plan::{Operand, Plan, Stage};
use allfold_transports::{Direction, port_index};

#[derive(Debug)]
pub struct Program {
    pub(crate) plan: Plan,
    /// The ports of a lane, from the first that the plan uses to the last.
    pub(crate) ports: Range<usize>,
    pub(crate) words: Vec<u32>,
}

/// The ports of a lane that a stage uses.
pub(crate) fn ports_of(stage: &Stage) -> impl Iterator<Item = usize> {
    let receives = stage.receives().map(|peer| port_index(peer, Direction::Receive));
    receives.chain(stage.sends().map(|peer| port_index(peer, Direction::Send)))
}

impl Program {
    pub fn new(plan: Plan) -> Self {
        let used = || plan.stages.iter().flat_map(ports_of);
        let ports = used().min().unwrap_or(0)..used().max().map_or(0, |last| last + 1);
        let encode = |operand: Operand, direction| {
            let port = |peer| port_index(peer, direction) - ports.start;
            match operand {
                Operand::Input(chunk) => chunk,
                Operand::Output(chunk) => 1 << 30 | chunk,
                Operand::Link(peer) => 2 << 30 | port(peer),
                Operand::Partial(peer) => 3 << 30 | port(peer),
            }
        };

        let mut words = Vec::new();
        for stage in &plan.stages {
            let mut mask = vec![0; ports.len().div_ceil(32)];
            for port in ports_of(stage).map(|port| port - ports.start) {
                mask[port / 32] |= 1 << (port % 32);
            }
            words.push(stage.steps.len());
            words.extend(mask);
            for step in &stage.steps {
                let (sources, destinations) = (&step.sources, &step.destinations);
                words.push(
                    (step.action as usize) << 30
                        | step.chunk << 20
                        | sources.len() << 10
                        | destinations.len(),
                );
                words.extend(sources.iter().map(|&source| encode(source, Direction::Receive)));
                words.extend(destinations.iter().map(|&destination| encode(destination, Direction::Send)));
            }
        }
        let words = words.into_iter().map(|word| word as u32).chain([0]).collect();
        Self { plan, ports, words }
    }

    /// Chunks in the larger of the two buffers.
    pub fn chunks(&self) -> usize {
        self.plan.chunks
    }
}
