//! The plan type: one rank's program for one slice of a collective.
//!
//! Buffers are cut into chunks, and chunks into slices. An executor runs the whole plan once per
//! slice, on the same byte range of every chunk, so one use of a link never needs more than a slot.

mod loops;

/// Something that a step reads or writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Operand {
    /// A chunk of the caller's input.
    Input(usize),
    /// A chunk of the caller's output.
    Output(usize),
    /// The next slot of the link from this peer (as a source) or to it (as a destination).
    Link(usize),
    /// Like `Link` as a source, but the slot holds a partial result, which an average has already scaled.
    Partial(usize),
    /// A link whose message is the final value of the receiver's `Output(step.chunk)`. As a source it occurs
    /// only in a copy that has that chunk among its destinations.
    ///
    /// If the receiver has offered its output at run time, the sender stores straight into that chunk, and
    /// the message only announces it. Otherwise it is a `Link`. Each connection decides for itself.
    Direct(usize),
    /// A partial result that an earlier stage has left in a chunk of the rank's own output. A source only.
    PartialOutput(usize),
    /// A chunk of a peer's mapped input. A source only.
    PeerInput { peer: usize, chunk: usize },
    /// A chunk of a peer's mapped output.
    PeerOutput { peer: usize, chunk: usize },
    /// A chunk of the inputs of all the host's ranks, which the switch reduces in no promised order. A source only.
    MulticastInput(usize),
    /// Likewise of their outputs. The switch reduces it as a source, and writes it on every rank as a
    /// destination.
    MulticastOutput(usize),
    /// A slice of a chunk in the rank's own scratch, which is multicast memory that the communicator has.
    Scratch(usize),
    /// That of all the host's ranks, as for `MulticastOutput`.
    MulticastScratch(usize),
}

impl Operand {
    /// The peer at the other end, if this is a link.
    pub fn peer(mut self) -> Option<usize> {
        self.peer_mut().copied()
    }

    /// Whether it names a place on all ranks.
    pub fn is_multicast(self) -> bool {
        matches!(self, Self::MulticastInput(_) | Self::MulticastOutput(_) | Self::MulticastScratch(_))
    }

    fn peer_mut(&mut self) -> Option<&mut usize> {
        match self {
            Self::Link(peer) | Self::Partial(peer) | Self::Direct(peer) => Some(peer),
            _ => None,
        }
    }

    /// The chunk, if this lies in a buffer.
    pub fn chunk(mut self) -> Option<usize> {
        self.chunk_mut().copied()
    }

    /// The same operand with another chunk. A link stays as it is.
    pub fn map_chunk(mut self, map: impl FnOnce(usize) -> usize) -> Self {
        if let Some(chunk) = self.chunk_mut() {
            *chunk = map(*chunk);
        }
        self
    }

    fn chunk_mut(&mut self) -> Option<&mut usize> {
        match self {
            Self::Link(_) | Self::Partial(_) | Self::Direct(_) => None,
            Self::Input(chunk)
            | Self::Output(chunk)
            | Self::PartialOutput(chunk)
            | Self::PeerInput { chunk, .. }
            | Self::PeerOutput { chunk, .. }
            | Self::MulticastInput(chunk)
            | Self::MulticastOutput(chunk)
            | Self::Scratch(chunk)
            | Self::MulticastScratch(chunk) => Some(chunk),
        }
    }
}

/// What a step does with its sources.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Action {
    /// Moves the bytes of its only source.
    Copy,
    /// Reduces the sources from left to right into a partial result.
    Reduce,
    /// Reduces the last contributions. An integer average divides here.
    Finish,
    /// Waits for all ranks of the host. What any of them did before it happens before what any does after it. It has
    /// no operands, and is the only step of its stage.
    Barrier,
}

/// The one operation: reduce an ordered list of sources, and write the result to every destination.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Step {
    pub action: Action,
    /// The chunk whose length all operands have. The last chunks of a buffer may be short.
    pub chunk: usize,
    /// How far all its chunks advance from one round of its [`Loop`] to the next.
    pub stride: usize,
    pub sources: Vec<Operand>,
    pub destinations: Vec<Operand>,
}

impl Step {
    pub fn new(
        action: Action,
        chunk: usize,
        sources: impl IntoIterator<Item = Operand>,
        destinations: impl IntoIterator<Item = Operand>,
    ) -> Self {
        let (sources, destinations) = (sources.into_iter().collect(), destinations.into_iter().collect());
        Self { action, chunk, stride: 0, sources, destinations }
    }

    pub fn copy(chunk: usize, source: Operand, to: impl IntoIterator<Item = Operand>) -> Self {
        Self::new(Action::Copy, chunk, [source], to)
    }

    pub fn barrier() -> Self {
        Self::new(Action::Barrier, 0, [], [])
    }

    /// What a chunk that the step names becomes in a round of its loop, in a plan of so many `chunks`.
    #[inline]
    pub fn advance(&self, chunk: usize, round: usize, chunks: usize) -> usize {
        if round == 0 { chunk } else { (chunk + round * self.stride) % chunks }
    }

    fn in_round(&self, round: usize, chunks: usize) -> Self {
        let advance = |chunk| self.advance(chunk, round, chunks);
        let [sources, destinations] =
            [&self.sources, &self.destinations].map(|all| all.iter().map(|it| it.map_chunk(advance)));
        Self::new(self.action, advance(self.chunk), sources, destinations)
    }
}

/// Steps that may run at once: none touches what another writes, and no link is used twice.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Stage {
    pub steps: Vec<Step>,
}

impl Stage {
    /// The peers from which the stage takes a slot.
    pub fn receives(&self) -> impl Iterator<Item = usize> {
        self.steps.iter().flat_map(|step| &step.sources).filter_map(|source| source.peer())
    }

    /// The peers for which the stage fills a slot.
    pub fn sends(&self) -> impl Iterator<Item = usize> {
        self.steps.iter().flat_map(|step| &step.destinations).filter_map(|destination| destination.peer())
    }
}

/// Stages that run once or more. In round `i`, a step's chunk and that of each of its buffer operands are
/// `(chunk + i * step.stride) % plan.chunks`. Its links stay the same.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Loop {
    pub rounds: usize,
    pub stages: Vec<Stage>,
}

/// One rank's program.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    /// Chunks in the larger of the two buffers.
    pub chunks: usize,
    /// None is empty.
    pub loops: Vec<Loop>,
    /// The loops at which a later [pass](Self::in_passes) begins.
    pub later_passes: Vec<usize>,
}

impl Plan {
    /// Builds a plan, leaving out steps that write nowhere and stages that are then empty. Stages that
    /// repeat become loops.
    pub fn new(chunks: usize, stages: impl IntoIterator<Item = Vec<Step>>) -> Self {
        let stages = stages.into_iter().filter_map(|mut steps| {
            steps.retain(|step| step.action == Action::Barrier || !step.destinations.is_empty());
            (!steps.is_empty()).then_some(Stage { steps })
        });
        Self { chunks, loops: loops::roll(stages.collect(), chunks), later_passes: Vec::new() }
    }

    /// For a plan with more links than an executor can hold at once. It runs a *pass* on all slices before it begins the next. So a
    /// message must be sent and received in passes of one number. A rank may have nothing to do in some.
    pub fn in_passes(chunks: usize, passes: impl IntoIterator<Item = Vec<Vec<Step>>>) -> Self {
        let mut whole = Self::new(chunks, []);
        for (number, pass) in passes.into_iter().enumerate() {
            whole.later_passes.extend((number > 0).then_some(whole.loops.len()));
            whole.loops.extend(Self::new(chunks, pass).loops);
        }
        whole
    }

    /// Each pass as a plan of its own.
    pub fn into_passes(mut self) -> Vec<Self> {
        let starts = [0].into_iter().chain(self.later_passes).rev();
        let pass = |start| Self { loops: self.loops.split_off(start), ..Self::new(self.chunks, []) };
        let mut passes = Vec::from_iter(starts.map(pass));
        passes.reverse();
        passes
    }

    /// Gives the peers of its links other numbers.
    pub fn renumber_peers(&mut self, number: impl Fn(usize) -> usize) {
        for step in self.loops.iter_mut().flat_map(|it| &mut it.stages).flat_map(|stage| &mut stage.steps) {
            let peers = step.sources.iter_mut().chain(&mut step.destinations).filter_map(Operand::peer_mut);
            peers.for_each(|peer| *peer = number(*peer));
        }
    }

    /// The stages in the order in which they run, with the loops unrolled and all strides 0.
    pub fn stages(&self) -> impl Iterator<Item = Stage> {
        let rounds = self.loops.iter().flat_map(|it| (0..it.rounds).map(move |round| (round, &it.stages)));
        rounds.flat_map(move |(round, stages)| {
            stages.iter().map(move |stage| Stage {
                steps: stage.steps.iter().map(|step| step.in_round(round, self.chunks)).collect(),
            })
        })
    }

    /// Each peer to which a stage sends, with the times that the stage runs.
    pub fn messages(&self) -> impl Iterator<Item = (usize, usize)> {
        self.loops.iter().flat_map(|it| it.stages.iter().flat_map(Stage::sends).map(|peer| (peer, it.rounds)))
    }

    /// The peers with which it uses a link. One may come more than once.
    pub fn peers(&self) -> impl Iterator<Item = usize> {
        self.loops.iter().flat_map(|it| &it.stages).flat_map(|stage| stage.sends().chain(stage.receives()))
    }
}
