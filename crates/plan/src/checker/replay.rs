//! Runs one slice of well-formed plans, in an order in which no stage has to wait.

use std::collections::VecDeque;
use std::rc::Rc;

use rustc_hash::FxHashMap as HashMap;

use super::memory::{Actor, Address, Buffer, Memory, START, chunks_of, time_of};
use super::schedule::Event;
use super::value::Value;
use super::{Call, Fault};
use crate::{Action, Operand, Stage, Step};

struct Message {
    value: Value,
    /// The chunk whose length it has.
    chunk: usize,
    is_direct: bool,
    /// That of the stage that has sent it.
    clock: Rc<[u32]>,
}

struct Replay<'a> {
    call: Call<'a>,
    memory: Memory<'a>,
    /// By sender and receiver.
    links: HashMap<(usize, usize), VecDeque<Message>>,
}

/// Returns the buffers as the call leaves them.
pub(super) fn run<'a>(call: Call<'a>, stages: &[Vec<Stage>], order: &[Event]) -> Result<Memory<'a>, Fault> {
    let mut replay = Replay { call, memory: Memory::new(call), links: HashMap::default() };
    let mut clocks = vec![vec![0; call.ranks]; call.ranks];
    clocks.iter_mut().enumerate().for_each(|(rank, clock)| clock[rank] = START);
    for &event in order {
        match event {
            Event::Barrier { host } => {
                let local = &call.placement.hosts[host].ranks;
                let latest = |of: usize| local.iter().map(|&it| clocks[it][of]).fold(0, u32::max);
                let all = Vec::from_iter((0..call.ranks).map(latest));
                local.iter().for_each(|&it| clocks[it].clone_from(&all));
            }
            Event::Stage { rank, stage } => {
                replay.run_stage(rank, stage, &stages[rank][stage], &mut clocks[rank])?
            }
        }
    }
    for (rank, clock) in clocks.iter().enumerate() {
        replay.memory.end_call(Actor { rank, stage: stages[rank].len(), step: 0, clock })?;
    }
    Ok(replay.memory)
}

impl Replay<'_> {
    fn run_stage(
        &mut self,
        rank: usize,
        index: usize,
        stage: &Stage,
        clock: &mut [u32],
    ) -> Result<(), Fault> {
        for peer in stage.receives() {
            let heard = &self.links[&(peer, rank)][0].clock;
            clock.iter_mut().zip(&**heard).for_each(|(own, &heard)| *own = heard.max(*own));
        }
        clock[rank] = time_of(index);
        let clock: Rc<[u32]> = Rc::from(&*clock);
        for (number, step) in stage.steps.iter().enumerate() {
            let actor = Actor { rank, stage: index, step: number, clock: &clock };
            let value = self.compute(actor, step)?;
            for &destination in &step.destinations {
                self.write(actor, step, destination, &value)?;
                if let Some(peer) = destination.peer() {
                    let is_direct = destination == Operand::Direct(peer);
                    let message =
                        Message { value: value.clone(), chunk: step.chunk, is_direct, clock: clock.clone() };
                    self.links.entry((rank, peer)).or_default().push_back(message);
                }
            }
        }
        Ok(())
    }

    fn compute(&mut self, actor: Actor, step: &Step) -> Result<Value, Fault> {
        let (mut parts, mut by_switch) = (Vec::new(), None);
        for &source in &step.sources {
            let first = parts.len();
            if let Some(peer) = source.peer() {
                parts.push(self.receive(actor, step, peer, source == Operand::Direct(peer))?);
            }
            for at in self.addresses(actor.rank, source) {
                parts.push(self.memory.read(actor, at)?);
            }
            let fits = |value: &Value| match source {
                Operand::Partial(_) | Operand::PartialOutput(_) => value.is_partial(),
                _ => step.action == Action::Copy || matches!(value, Value::Input { .. }),
            };
            if !parts[first..].iter().all(fits) {
                return Err(actor.fault("a reduction mistakes an input for a partial result, or the reverse"));
            }
            if source.is_multicast() {
                by_switch = Some((actor.rank, actor.stage));
            }
        }
        Ok(match step.action {
            Action::Copy => parts.remove(0),
            action => {
                Value::Reduced { parts: parts.into(), is_finished: action == Action::Finish, by_switch }
            }
        })
    }

    fn receive(&mut self, actor: Actor, step: &Step, peer: usize, is_direct: bool) -> Result<Value, Fault> {
        let link = self.links.get_mut(&(peer, actor.rank));
        let message = link.and_then(VecDeque::pop_front).expect("the stage could start");
        if message.is_direct != is_direct || (is_direct && message.chunk != step.chunk) {
            return Err(actor.fault("the two ends of a link disagree on a direct message"));
        } else if !self.call.have_one_length(message.chunk, step.chunk) {
            return Err(actor.fault("operands may differ in length"));
        } else if is_direct {
            self.memory.receive_direct(actor, self.memory.address(actor.rank, Buffer::Output, step.chunk));
        }
        Ok(message.value)
    }

    /// Changes the memory that a destination names.
    fn write(&mut self, actor: Actor, step: &Step, destination: Operand, value: &Value) -> Result<(), Fault> {
        if let Operand::Direct(peer) = destination {
            let at = self.memory.address(peer, Buffer::Output, step.chunk);
            return self.memory.send_direct(actor, at, value.clone());
        }
        for at in self.addresses(actor.rank, destination) {
            // Executors skip a copy onto itself, unless it may scale.
            if self.call.collective.reduces() || self.addresses(actor.rank, step.sources[0]) != [at] {
                self.memory.write(actor, at, value.clone())?;
            }
        }
        Ok(())
    }

    fn addresses(&self, rank: usize, operand: Operand) -> Vec<Address> {
        let chunks = chunks_of(operand, rank, self.call);
        chunks.map(|(owner, buffer, chunk)| self.memory.address(owner, buffer, chunk)).collect()
    }
}
