//! The ways to a communicator: joining with an id, and splitting another.

use allfold_control::{Launcher, Rendezvous, UniqueId};
use allfold_cuda::{Context, Device, relax_capture_mode};
use allfold_transports::AbortWord;

use crate::communicator::{Communicator, Rank};
use crate::connect::connect;
use crate::error::{ErrorKind, Result, ensure};

/// A kernel has a thread for each port, and an inbox grows with the number of peers.
const MOST_RANKS: usize = 128;

/// Where a rank runs and its buffers lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Location {
    /// On the CPU, in ordinary memory. It needs no CUDA.
    Host,
    /// On the GPU that the CUDA runtime knows by this number.
    Gpu(usize),
}

impl Location {
    /// The calling thread's current GPU, else the first GPU, else the host.
    pub fn current() -> Result<Self> {
        if Device::all()?.is_empty() {
            return Ok(Self::Host);
        }
        Ok(Self::Gpu(Device::current()?.map_or(0, Device::ordinal)))
    }

    pub(crate) fn context(self) -> Result<Option<Context>> {
        let Self::Gpu(ordinal) = self else { return Ok(None) };
        let devices = Device::all()?;
        let missing = || format!("device is {}, but {} GPUs are visible", ordinal as isize, devices.len());
        let device = devices.get(ordinal).ok_or_else(|| ErrorKind::Argument.error(missing()))?;
        Ok(Some(relax_capture_mode(|| device.context())?))
    }
}

/// Aborts one rank, from any thread and with no help from its peers.
#[derive(Clone, Debug)]
pub struct AbortHandle(pub(crate) AbortWord);

impl AbortHandle {
    /// Ends the rank's init and its waits, and fails its later calls. Output under way stays unfinished.
    pub fn abort(&self) {
        self.0.raise();
    }
}

/// A rank that is about to join a communicator.
pub struct Builder {
    ids: Vec<UniqueId>,
    pub(crate) rank: usize,
    pub(crate) ranks: usize,
    pub(crate) context: Option<Context>,
    pub(crate) max_ctas: Option<usize>,
    pub(crate) abort: AbortWord,
}

impl Builder {
    /// A GPU rank uses the calling thread's CUDA context if that is on its GPU, else the primary one.
    pub fn new(id: UniqueId, rank: usize, ranks: usize, location: Location) -> Result<Self> {
        // C callers pass signed numbers.
        ensure!(
            (1..=MOST_RANKS).contains(&ranks),
            Argument,
            "nranks is {}, but must be 1 to {MOST_RANKS}",
            ranks as isize
        );
        ensure!(rank < ranks, Argument, "rank is {}, but the ranks are 0 to {}", rank as isize, ranks - 1);
        Ok(Self {
            ids: vec![id],
            rank,
            ranks,
            context: location.context()?,
            max_ctas: None,
            abort: AbortWord::new()?,
        })
    }

    /// Takes the rank, the number of ranks and the place to meet from torchrun, mpirun or srun. The ranks of a
    /// host take its visible GPUs in turn, and with none they run on the host.
    pub fn from_launcher() -> Result<Self> {
        let absent =
            "no launcher has started this process: use torchrun, mpirun or srun, or set RANK and WORLD_SIZE";
        let Launcher { id, rank, ranks, local_rank } =
            Launcher::from_environment()?.ok_or(ErrorKind::Usage.error(absent))?;
        Self::new(
            id,
            rank,
            ranks,
            local_rank.checked_rem(Device::all()?.len()).map_or(Location::Host, Location::Gpu),
        )
    }

    /// Spreads the meeting over the processes that made these ids too. All ranks must give the same.
    pub fn more_ids(mut self, ids: impl IntoIterator<Item = UniqueId>) -> Self {
        self.ids.extend(ids);
        self
    }

    /// Caps the blocks of a kernel, unless `NCCL_MAX_CTAS` does. The lowest cap of any rank holds for all.
    pub fn max_ctas(self, ctas: std::num::NonZeroUsize) -> Self {
        Self { max_ctas: Some(ctas.get()), ..self }
    }

    /// A handle that aborts the join, and the communicator after it.
    pub fn abort_handle(&self) -> AbortHandle {
        AbortHandle(self.abort.clone())
    }

    /// Waits for the other ranks and connects to them. Ranks of one process each need a thread for this.
    pub fn join(self) -> Result<Communicator> {
        self.join_unless(&|| self.abort.is_raised())
    }

    fn join_unless(&self, aborted: &dyn Fn() -> bool) -> Result<Communicator> {
        let mut meeting = Rendezvous::join(&self.ids, self.rank, self.ranks, aborted)?;
        let connected = relax_capture_mode(|| connect(self, &mut meeting));
        connected
            .map(|rank| Communicator(rank.into()))
            .inspect_err(|error| meeting.give_up(error.to_string()))
    }
}

/// A rank's part in [`Communicator::split`].
pub struct Split {
    /// The rank among all that split. It becomes the rank in the new communicator.
    builder: Builder,
    parent: AbortWord,
    colour: Option<u32>,
    key: i32,
}

impl Split {
    pub(crate) fn new(parent: &Rank, number: u64, colour: Option<u32>, key: i32) -> Result<Self> {
        let Rank { rank, ranks, context, max_ctas, .. } = *parent;
        let builder = Builder {
            ids: vec![parent.id.numbered(number)?],
            rank,
            ranks,
            context,
            max_ctas,
            abort: AbortWord::new()?,
        };
        Ok(Self { builder, parent: parent.abort.clone(), colour, key })
    }

    /// Replaces the cap that the parent got from [`Builder::max_ctas`].
    pub fn max_ctas(self, ctas: std::num::NonZeroUsize) -> Self {
        Self { builder: self.builder.max_ctas(ctas), ..self }
    }

    /// A handle that aborts the split, and the new communicator after it. Aborting the parent ends the split too.
    pub fn abort_handle(&self) -> AbortHandle {
        self.builder.abort_handle()
    }

    /// Waits for the parent's other ranks, and then connects to those of the same colour.
    pub fn join(self) -> Result<Option<Communicator>> {
        let Self { builder, parent, colour, key } = self;
        let own = builder.abort.clone();
        let aborted = || own.is_raised() || parent.is_raised();
        let mut meeting = Rendezvous::join(&builder.ids, builder.rank, builder.ranks, &aborted)?;
        // Any rank may turn out to be the first of its colour, at whose process its fellows then meet.
        let choices = meeting.all_gather((colour, key, meeting.new_id()?))?;
        drop(meeting);
        let mut fellows: Vec<_> = (0..choices.len()).filter(|&rank| choices[rank].0 == colour).collect();
        fellows.sort_by_key(|&rank| choices[rank].1);
        let Some(rank) = colour.and(fellows.iter().position(|&rank| rank == builder.rank)) else {
            return Ok(None);
        };
        Builder { ids: vec![choices[fellows[0]].2], rank, ranks: fellows.len(), ..builder }
            .join_unless(&aborted)
            .map(Some)
    }
}
