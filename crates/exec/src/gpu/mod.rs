//! The GPU executor's host side: it turns tasks into launches and keeps them in order.

mod copy_engines;
mod encode;
#[cfg(test)]
mod entry_tests;
mod image;
mod implicit;
mod kernels;
mod launch;
mod norm;
mod order;
mod series;
mod shape;
mod time_sliced;

use allfold_cuda::{Context, DeviceMemory, OwnedStream, Shape, Stream};
use allfold_kernels::{AbortPage, CommState, Connector, LINE_BYTES, WARP_THREADS};
use allfold_transports::shm::HostView;
use allfold_transports::{AbortWord, BufferClass, Gate};
use bytemuck::Zeroable;

pub use self::encode::{Job, Path, ZeroCopy};
pub use self::image::{TEAMS_PER_BLOCK, fits_a_block};
pub use self::implicit::ImplicitOrder;
use self::kernels::Kernels;
pub use self::launch::Launch;
pub use self::order::{Events, Order};

const ONE_WARP: Shape = Shape { blocks: 1, rows: 1, threads: WARP_THREADS, shared_bytes: 0 };

/// Why work could not be put on a GPU.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Cuda(#[from] allfold_cuda::Error),
    #[error(transparent)]
    Transport(#[from] allfold_transports::Error),
    /// The build has no code that the GPU can run.
    #[error("{0}")]
    NoCode(String),
    #[error(
        "the group holds too many ranks of one GPU for a single launch: give each rank a thread or a process"
    )]
    Crowded,
}

/// Has a kernel copy 16 bytes from each first address to the second, and waits for that.
///
/// # Safety
/// The context must be current, and its kernels must be free to read and to write the aligned places.
pub unsafe fn copy_words(
    context: Context,
    stream: Stream,
    places: impl Iterator<Item = (u64, u64)>,
) -> Result<(), Error> {
    let kernel = Kernels::of(context)?.probe;
    for (from, to) in places {
        // SAFETY: the caller vouches for the addresses.
        unsafe { kernel.launch(ONE_WARP, stream, &[from, to]) }?;
    }
    Ok(stream.synchronize()?)
}

/// Has a kernel sum a vector of float32 at one multicast address and store that to another, and waits for that.
///
/// # Safety
/// As for [`copy_words`].
pub unsafe fn sum_by_switch(context: Context, stream: Stream, from: u64, to: u64) -> Result<(), Error> {
    // SAFETY: the caller vouches for the addresses.
    unsafe { Kernels::of(context)?.multicast_probe.launch(ONE_WARP, stream, &[from, to]) }?;
    Ok(stream.synchronize()?)
}

/// What a channel of the class needs of the multicast scratch: a slice for each rank.
pub fn scratch_bytes(class: &BufferClass) -> usize {
    class.connector_pitch / 2 * class.slot_payload()
}

/// What a rank's kernels need on its GPU. It must outlive them.
pub struct Executor {
    context: Context,
    rank: usize,
    shares_gpu: bool,
    kernels: Kernels,
    /// Room for an uploaded image, a line for the claims of a zero-copy task, the state with all op counts, and the connectors.
    memory: DeviceMemory,
    state_bytes: usize,
    abort: HostView,
    gates: Option<HostView>,
    /// The multicast scratch, by its own address and by that of all ranks.
    scratch: Option<[u64; 2]>,
}

impl Executor {
    /// Loads the kernels if the context lacks them, and copies the connectors to the GPU on `stream`.
    pub fn new(
        context: Context,
        rank: usize,
        shares_gpu: bool,
        connectors: &[Connector],
        abort: &AbortWord,
        gate: Option<&Gate>,
        stream: Stream,
    ) -> Result<Self, Error> {
        let kernels = Kernels::of(context)?;
        let state_bytes =
            (size_of::<CommState>() + abort.op_counts() * size_of::<u64>()).next_multiple_of(LINE_BYTES);
        let memory = DeviceMemory::new(
            context,
            image::SHARED_BYTES + LINE_BYTES + state_bytes + size_of_val(connectors),
        )?;
        let gates = gate.map(|gate| gate.view(context)).transpose()?;
        let executor = Self {
            context,
            rank,
            shares_gpu,
            kernels,
            memory,
            state_bytes,
            abort: abort.view(context)?,
            gates,
            scratch: None,
        };
        // SAFETY: the ranges hold a state and the connectors, and the stream is idle before any can end.
        unsafe {
            stream.fill(executor.state_address(), 0, state_bytes)?;
            stream.copy(
                executor.connector_address(0),
                connectors.as_ptr() as u64,
                size_of_val(connectors),
            )?;
        }
        stream.synchronize()?;
        Ok(executor)
    }

    /// Fills in pairs of connectors that no kernel has used yet. The context must be current.
    pub fn connect(&self, pairs: &[(usize, [Connector; 2])]) -> Result<(), Error> {
        let stream = OwnedStream::new(self.context)?;
        let copied = pairs.iter().try_for_each(|(index, pair)| {
            assert!(self.connector_address(index + 2) <= self.memory.address() + self.bytes() as u64);
            // SAFETY: both ranges hold the pair, and the stream is idle before either can end.
            unsafe { stream.copy(self.connector_address(*index), pair.as_ptr() as u64, size_of_val(pair)) }
        });
        Ok(copied.and(stream.synchronize())?)
    }

    /// The memory must outlive it, and have the [`scratch_bytes`] of each channel.
    pub fn with_scratch(self, scratch: Option<[u64; 2]>) -> Self {
        Self { scratch, ..self }
    }

    pub fn context(&self) -> Context {
        self.context
    }

    /// The GPU memory that it holds.
    pub fn bytes(&self) -> usize {
        self.memory.bytes()
    }

    /// Its kernels must have ended.
    pub fn state(&self) -> Result<CommState, Error> {
        let (_entered, stream, mut state) =
            (self.context.enter()?, OwnedStream::new(self.context)?, CommState::zeroed());
        // SAFETY: both ranges hold a state, and the copy is over before either can end.
        unsafe { stream.copy(&raw mut state as u64, self.state_address(), size_of::<CommState>()) }?;
        stream.synchronize()?;
        Ok(state)
    }

    /// That of [`AbortPage::is_released`].
    pub fn release_address(&self) -> u64 {
        self.abort.address() + std::mem::offset_of!(AbortPage, is_released) as u64
    }

    /// That of [`CommState::barrier`].
    pub fn barrier_address(&self) -> u64 {
        self.state_address() + std::mem::offset_of!(CommState, barrier) as u64
    }

    fn claims_address(&self) -> u64 {
        self.memory.address() + image::SHARED_BYTES as u64
    }

    fn state_address(&self) -> u64 {
        self.claims_address() + LINE_BYTES as u64
    }

    fn connector_address(&self, index: usize) -> u64 {
        self.state_address() + (self.state_bytes + index * size_of::<Connector>()) as u64
    }
}
