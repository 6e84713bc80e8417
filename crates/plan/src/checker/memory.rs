//! All ranks' buffers, with a race detector on each chunk.
//!
//! Two accesses to a chunk, of which one writes, must be ordered by *happens-before*: a rank's stages follow
//! each other, the stage that sends a message precedes the one that receives it, and a barrier orders all
//! ranks of a host. A credit orders nothing, since it comes with no fence. Vector clocks keep track of that.

use super::value::Value;
use super::{Call, Fault};
use crate::Operand;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Buffer {
    Input,
    Output,
    /// Like the others, it is free before the call and after it. So the next slice can have it.
    Scratch,
}

/// The rank, the buffer and the chunk of all memory that an operand of `rank` names. A link names none.
pub(super) fn chunks_of(
    operand: Operand,
    rank: usize,
    call: Call,
) -> impl Iterator<Item = (usize, Buffer, usize)> {
    let (owner, buffer) = match operand {
        Operand::Input(_) => (Some(rank), Buffer::Input),
        Operand::Output(_) | Operand::PartialOutput(_) => (Some(rank), Buffer::Output),
        Operand::Scratch(_) => (Some(rank), Buffer::Scratch),
        Operand::PeerInput { peer, .. } => (Some(peer), Buffer::Input),
        Operand::PeerOutput { peer, .. } => (Some(peer), Buffer::Output),
        Operand::MulticastOutput(_) => (None, Buffer::Output),
        Operand::MulticastScratch(_) => (None, Buffer::Scratch),
        Operand::MulticastInput(_) | Operand::Link(_) | Operand::Partial(_) | Operand::Direct(_) => {
            (None, Buffer::Input)
        }
    };
    let all = if operand.is_multicast() { call.placement.local_ranks(rank) } else { &[] };
    all.iter().copied().chain(owner).filter_map(move |owner| Some((owner, buffer, operand.chunk()?)))
}

/// The time at which a rank's call begins. Until then its program may write its buffers.
pub(super) const START: u32 = 1;

pub(super) fn time_of(stage: usize) -> u32 {
    START + 1 + stage as u32
}

/// A step as it runs.
#[derive(Clone, Copy)]
pub(super) struct Actor<'a> {
    pub rank: usize,
    pub stage: usize,
    pub step: usize,
    /// For each rank, the latest of its times that happens before this stage, or 0.
    pub clock: &'a [u32],
}

impl Actor<'_> {
    pub fn fault(self, problem: &'static str) -> Fault {
        Fault::Stage { rank: self.rank, stage: self.stage, problem }
    }

    fn now(self) -> Moment {
        Moment { rank: self.rank, time: time_of(self.stage), step: self.step }
    }
}

/// When an access took place.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Moment {
    rank: usize,
    time: u32,
    step: usize,
}

/// A chunk of one rank's memory. In place, its inputs and outputs name the same cells.
#[derive(Clone)]
struct Cell {
    value: Value,
    last_write: Moment,
    /// Those since the last write.
    reads: Vec<Moment>,
    direct: Delivery,
}

/// How far a direct message to a cell has come.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Delivery {
    None,
    /// The cell has the old value if the message went through the link, and the new one if it was stored.
    Sent,
    Received,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Address {
    rank: usize,
    cell: usize,
}

pub(super) struct Memory<'a> {
    call: Call<'a>,
    /// By rank.
    cells: Vec<Vec<Cell>>,
}

impl<'a> Memory<'a> {
    pub fn new(call: Call<'a>) -> Self {
        let cells_of = |rank| {
            let last_write = Moment { rank, time: START, step: 0 };
            let cell =
                Cell { value: Value::Unwritten, last_write, reads: Vec::new(), direct: Delivery::None };
            vec![cell; 3 * call.chunks]
        };
        let mut memory = Self { call, cells: (0..call.ranks).map(cells_of).collect() };
        for rank in 0..call.ranks {
            for chunk in 0..call.chunks_in(rank, Buffer::Input) {
                memory.cell(memory.address(rank, Buffer::Input, chunk)).value = Value::Input { rank, chunk };
            }
        }
        memory
    }

    pub fn address(&self, rank: usize, buffer: Buffer, chunk: usize) -> Address {
        let Call { collective, chunks, in_place, .. } = self.call;
        let (input, output) = if in_place { collective.in_place_parts(rank) } else { (0, chunks) };
        Address { rank, cell: chunk + [input, output, 2 * chunks][buffer as usize] }
    }

    pub fn value(&self, at: Address) -> &Value {
        &self.cells[at.rank][at.cell].value
    }

    pub fn read(&mut self, actor: Actor, at: Address) -> Result<Value, Fault> {
        self.follow_write(actor, at)?;
        self.cell(at).reads.push(actor.now());
        Ok(self.value(at).clone())
    }

    pub fn write(&mut self, actor: Actor, at: Address, value: Value) -> Result<(), Fault> {
        self.follow_write(actor, at)?;
        self.replace(actor, at, value)
    }

    /// Sends a direct message. Its sender or its receiver will write the cell, so both writes are checked, and
    /// nobody may touch the cell between them. Values are then the same in any mixture of the two ways.
    pub fn send_direct(&mut self, actor: Actor, at: Address, value: Value) -> Result<(), Fault> {
        // Only a receiver that has begun the call can have offered its output.
        if self.cell(at).last_write.time != START {
            self.follow_write(actor, at)?;
        }
        self.replace(actor, at, value)?;
        self.cell(at).direct = Delivery::Sent;
        Ok(())
    }

    pub fn receive_direct(&mut self, actor: Actor, at: Address) {
        let cell = self.cell(at);
        (cell.last_write, cell.direct) = (actor.now(), Delivery::Received);
    }

    /// Ends a rank's call, after which its program may write its buffers.
    pub fn end_call(&self, actor: Actor) -> Result<(), Fault> {
        let mut accesses =
            self.cells[actor.rank].iter().flat_map(|it| it.reads.iter().chain([&it.last_write]));
        accesses.try_for_each(|&earlier| self.follow(actor, earlier))
    }

    fn cell(&mut self, at: Address) -> &mut Cell {
        &mut self.cells[at.rank][at.cell]
    }

    fn replace(&mut self, actor: Actor, at: Address, value: Value) -> Result<(), Fault> {
        let cell = &self.cells[at.rank][at.cell];
        cell.reads.iter().try_for_each(|&read| self.follow(actor, read))?;
        if cell.direct == Delivery::Received && cell.last_write != actor.now() {
            return Err(actor.fault("a direct message was not the final value of its chunk"));
        }
        let cell = self.cell(at);
        (cell.value, cell.last_write) = (value, actor.now());
        cell.reads.clear();
        Ok(())
    }

    fn follow_write(&self, actor: Actor, at: Address) -> Result<(), Fault> {
        let Cell { last_write, direct, .. } = self.cells[at.rank][at.cell];
        if direct == Delivery::Sent {
            Err(self.race(actor, last_write))
        } else {
            self.follow(actor, last_write)
        }
    }

    /// Requires that an earlier access happens before the actor's.
    fn follow(&self, actor: Actor, earlier: Moment) -> Result<(), Fault> {
        let now = actor.now();
        if (earlier.rank, earlier.time) == (now.rank, now.time) && earlier != now {
            Err(actor.fault("a step writes a chunk that another step of the stage touches"))
        } else if earlier.rank != now.rank && actor.clock[earlier.rank] < earlier.time {
            Err(self.race(actor, earlier))
        } else {
            Ok(())
        }
    }

    fn race(&self, actor: Actor, other: Moment) -> Fault {
        Fault::Race { rank: actor.rank, stage: actor.stage, other: other.rank, in_place: self.call.in_place }
    }
}
