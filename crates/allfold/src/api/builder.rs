//! The way to a communicator: joining with an id.

use std::time::Duration;

use allfold_control::{Launcher, UniqueId};
use allfold_cuda::Device;

use super::communicator::Communicator;
use crate::error::{ErrorKind, Result};
use crate::init;
use crate::init::joiner::Joiner;
use crate::settings::FailureSettings;
use crate::state::abort::AbortHandle;
use crate::state::identity::Location;

/// A rank that is about to join a communicator.
pub struct Builder(pub(crate) Joiner);

impl Builder {
    /// A GPU rank uses the calling thread's CUDA context if that is on its GPU, else the primary one.
    pub fn new(id: UniqueId, rank: usize, ranks: usize, location: Location) -> Result<Self> {
        Joiner::new(id, rank, ranks, location.context()?).map(Self)
    }

    /// Takes the rank, the number of ranks and the address of the bootstrap root from torchrun, mpirun or srun. The ranks
    /// of a host take its visible GPUs in turn, and with none they run on the host.
    pub fn from_launcher() -> Result<Self> {
        let (id, rank, ranks, location) = Self::launch()?;
        Self::new(id, rank, ranks, location)
    }

    /// The arguments that [`Self::from_launcher`] gives to [`Self::new`].
    #[doc(hidden)]
    pub fn launch() -> Result<(UniqueId, usize, usize, Location)> {
        let absent =
            "no launcher has started this process: use torchrun, mpirun or srun, or set RANK and WORLD_SIZE";
        let Launcher { id, rank, ranks, local_rank } =
            Launcher::from_environment()?.ok_or(ErrorKind::Usage.error(absent))?;
        Ok((
            id,
            rank,
            ranks,
            local_rank.checked_rem(Device::all()?.len()).map_or(Location::Host, Location::Gpu),
        ))
    }

    /// Spreads the bootstrap over the processes that made these ids too. All ranks must give the same.
    pub fn more_ids(mut self, ids: impl IntoIterator<Item = UniqueId>) -> Self {
        self.0.ids.extend(ids);
        self
    }

    /// Caps the blocks of a kernel, unless `NCCL_MAX_CTAS` does. The lowest cap of any rank holds for all.
    pub fn max_ctas(mut self, ctas: std::num::NonZeroUsize) -> Self {
        self.0.options.max_ctas = Some(ctas.get());
        self
    }

    /// Makes every reduction go in rank order, unless `ALLFOLD_REPRODUCIBLE` is set. All ranks must say the same.
    pub fn reproducible(mut self, reproducible: bool) -> Self {
        self.0.options.reproducible = reproducible;
        self
    }

    /// Makes a wait for a late rank an error after this long, in init too, unless `ALLFOLD_TIMEOUT` is set. The
    /// shortest time of any rank holds for all.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.0.options.timeout = Some(timeout.min(FailureSettings::LONGEST));
        self
    }

    /// Starts the kernels of all communicators on the GPU that have this in the order of their calls, unless
    /// `NCCL_LAUNCH_ORDER_IMPLICIT` is set.
    pub fn implicit_launch_order(mut self, is_on: bool) -> Self {
        self.0.options.implicit_order = is_on;
        self
    }

    /// Leaves the collectives on windows that reduce nothing to the copy engines, unless `NCCL_CTA_POLICY` is set. It holds if all
    /// ranks say so.
    pub fn zero_ctas(mut self, is_on: bool) -> Self {
        self.0.options.zero_ctas = is_on;
        self
    }

    /// Lets a net plugin sum between hosts, unless `NCCL_COLLNET_ENABLE` is set. It holds if all ranks say so.
    pub fn collnet(mut self, is_on: bool) -> Self {
        self.0.options.collnet = is_on;
        self
    }

    /// Gives its RDMA packets a traffic class, and below 16 the same service level, unless `NCCL_IB_TC` and `NCCL_IB_SL` are set.
    pub fn traffic_class(mut self, class: u8) -> Self {
        self.0.options.traffic_class = Some(class);
        self
    }

    /// A handle that aborts the join, and the communicator after it.
    pub fn abort_handle(&self) -> AbortHandle {
        AbortHandle(self.0.abort.clone())
    }

    /// Waits for the other ranks and connects to them. Ranks of one process each need a thread for this.
    pub fn join(self) -> Result<Communicator> {
        init::join(self.0).map(|comm| Communicator(comm.into()))
    }
}
