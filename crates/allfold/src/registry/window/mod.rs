//! Windows: buffers that ranks put into and get from. The ranks of a host have mapped each other's, so large collectives on
//! them need no copy within the host.

mod description;
mod mapping;
mod team;

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use allfold_control::Bootstrap;
use allfold_cuda::{Stream, allocation_id, relax_capture_mode};
use allfold_kernels::{IS_IPC, OFFSET_BITS, Offer};
use allfold_transports::AbortWord;
use allfold_transports::net::one_sided::{Exposed, Place};

use self::description::{Blocks, Table};
pub use self::mapping::Outcome;
use self::mapping::{Gpu, Mapping, UserKernels};
pub use self::team::{MULTICAST_UNIT, Team};
use super::memory::Memory;
use crate::error::{ErrorKind, Result, ensure};
use crate::op::work::Work;
use crate::state::guard::Guards;
use crate::state::identity::Identity;
use crate::state::resources::Resources;

/// How many numbers windows can have.
const NUMBERS: u64 = (IS_IPC - 1) >> OFFSET_BITS;

/// Memory of each rank that every rank can [put](crate::Op::put) into and [get](crate::Op::get) from, with no call by
/// its owner. [`Communicator::window`](crate::Communicator::window) makes one.
///
/// A peer may write at any time, so it lends no slice: a rank puts and gets to reach its own part too. Accesses that no
/// signal or collective orders may mix their bytes. To drop it waits for no peer: the memory stays until all ranks of its
/// host have let go, and their calls and graphs that use it have ended. But a later put or get from another host is a fault.
///
/// ```
/// use allfold::{Host, Location, Op};
///
/// let heard = allfold::run_local(&[Location::Host; 2], |comm| {
///     let (rank, mut heard) = (comm.rank(), [0]);
///     let window = comm.window::<usize>(1)?;
///     comm.run(Op::put(&Host, &[10 + rank], &window, 1 - rank, 0))?;
///     comm.run(Op::signal(&Host, 1 - rank))?;
///     comm.run(Op::wait_for_signals(&Host, 1 - rank, 1))?;
///     comm.run(Op::get(&Host, &window, rank, 0, &mut heard))?;
///     Ok(heard[0])
/// })?;
/// assert_eq!(heard, [11, 10]);
/// # Ok::<(), allfold::Error>(())
/// ```
///
/// It outlives the operations that name it:
///
/// ```compile_fail,E0505
/// # use allfold::*;
/// # fn misuse(communicator: &Communicator, window: Window<u8>) -> Result<()> {
/// let put = Op::put(&Host, &[1], &window, 0, 0);
/// drop(window);
/// communicator.run(put)
/// # }
/// ```
pub struct Window<T> {
    windows: Weak<Windows>,
    team: Arc<Team>,
    mapping: Arc<Mapping>,
    element: PhantomData<fn(T) -> T>,
}

impl<T> Window<T> {
    /// The start of this rank's part, for its own kernels and for raw [`Call`](crate::Call)s.
    pub fn as_ptr(&self) -> *mut T {
        self.mapping.buffer.start as *mut T
    }

    /// What a `ncclWindow_t` is. On a GPU, NCCL's device code reads there.
    #[doc(hidden)]
    pub fn handle(&self) -> usize {
        self.mapping.handle()
    }

    /// On a GPU, the first words there.
    #[doc(hidden)]
    pub fn description(&self) -> Option<[u64; 4]> {
        self.mapping.description()
    }

    /// The addresses at which this rank reaches the part of another, if it does.
    #[doc(hidden)]
    pub fn part(&self, rank: usize) -> Option<Range<u64>> {
        self.team.place(rank).map(|place| self.mapping.parts[place].clone())
    }

    pub(crate) fn window_offset(&self, offset: usize) -> WindowOffset {
        WindowOffset { mapping: self.mapping.id(), offset: offset.saturating_mul(size_of::<T>()) }
    }
}

impl<T> Drop for Window<T> {
    fn drop(&mut self) {
        if let Some(windows) = self.windows.upgrade() {
            windows.mappings().retain(|it| !Arc::ptr_eq(it, &self.mapping));
            // That fails only in a context that runs no more kernels.
            _ = windows.update_table();
        }
    }
}

/// So many bytes into some rank's part of a window.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct WindowOffset {
    mapping: usize,
    offset: usize,
}

/// A rank's windows.
pub(crate) struct Windows {
    /// Or why the ranks can have no windows.
    team: std::result::Result<(Arc<Team>, Arc<Guards>), &'static str>,
    gpu: Option<Gpu>,
    exposed: Option<Arc<Exposed>>,
    registrations: AtomicU64,
    /// It is never cleared, because ranks drop a window each in its own time.
    has_had_one: AtomicBool,
    mappings: Mutex<Vec<Arc<Mapping>>>,
    /// Once the program's kernels may search it.
    table: Mutex<Option<Table>>,
}

impl Windows {
    /// The resources must have a GPU rank's events.
    pub fn new(
        team: std::result::Result<(Arc<Team>, Arc<Guards>), &'static str>,
        &Identity { context, ranks, .. }: &Identity,
        abort: &AbortWord,
        multicast: Option<super::multicast::Member>,
        resources: &mut Resources,
    ) -> Arc<Self> {
        let (registrations, has_had_one, mappings, table) = Default::default();
        let gpu = context.zip(resources.events.clone()).map(|(context, events)| {
            let (blocks, users) = (
                Blocks::new(context, ranks),
                UserKernels { may_exist: false.into(), context, abort: abort.clone() },
            );
            resources.kept.push(blocks.clone());
            Gpu { context, events, ranks, blocks, users: users.into(), multicast }
        });
        Arc::new(Self {
            team,
            gpu,
            exposed: resources.exposed(),
            registrations,
            has_had_one,
            mappings,
            table,
        })
    }

    /// The base of their multicast addresses, if they have any.
    pub fn multicast_base(&self) -> Option<u64> {
        self.gpu.as_ref()?.multicast.as_ref()?.space.base()
    }

    /// Readies a GPU rank's windows for the program's own kernels, and gives the address of their table.
    pub fn open_to_kernels(&self) -> Result<u64> {
        let gpu = self.gpu.as_ref().expect("the caller has asked for a GPU");
        gpu.users.may_exist.store(true, Ordering::Relaxed);
        let address = match &mut *self.table() {
            Some(table) => table.address(),
            none => none.insert(relax_capture_mode(|| Table::new(&gpu.blocks))?).address(),
        };
        self.update_table().map(|()| address)
    }

    fn table(&self) -> MutexGuard<'_, Option<Table>> {
        self.table.lock().expect("nothing panics under this lock")
    }

    fn update_table(&self) -> Result<()> {
        let Some(table) = &mut *self.table() else { return Ok(()) };
        let windows = Vec::from_iter(self.mappings().iter().map(|it| (it.buffer.clone(), it.handle())));
        relax_capture_mode(|| table.update(windows.into_iter()))
    }

    /// The ranks whose parts this one maps, or why there can be no windows.
    pub fn team(&self) -> std::result::Result<&Arc<Team>, &'static str> {
        self.team.as_ref().map(|(team, _)| team).map_err(|why| *why)
    }

    /// Whether one-sided calls do.
    pub fn reach_other_hosts(&self) -> bool {
        self.exposed.is_some()
    }

    pub fn guards(&self) -> &Guards {
        &self.team.as_ref().expect("the rank has a window").1
    }

    /// The same on all ranks.
    pub fn has_had_one(&self) -> bool {
        self.has_had_one.load(Ordering::Relaxed)
    }

    /// Starts a registration, and gives its number. All ranks must do so in the same order.
    pub fn next_number(&self) -> u64 {
        self.team.iter().for_each(|(_, guards)| guards.arm());
        // Numbers start just below their wrap, so that tests cross it.
        (self.registrations.fetch_add(1, Ordering::Relaxed) + NUMBERS - 1) % NUMBERS + 1
    }

    /// Ends a registration, in which all ranks must take part. The window keeps `memory`.
    pub fn map<T>(
        self: &Arc<Self>,
        number: u64,
        buffer: Range<u64>,
        memory: Option<Memory>,
        bootstrap: &mut Bootstrap,
    ) -> Outcome<Window<T>> {
        let team = self.team().expect("the caller has asked for the team").clone();
        let mapped = relax_capture_mode(|| {
            Mapping::new(&team, (self.gpu.as_ref(), self.exposed.as_ref()), number, buffer, bootstrap)
        })?;
        let window = mapped.map(|mut mapping| {
            mapping.memory.extend(memory.map(|memory| Box::new(memory) as _));
            let mapping = Arc::new(mapping);
            self.mappings().push(mapping.clone());
            self.has_had_one.store(true, Ordering::Relaxed);
            Window { windows: Arc::downgrade(self), team, mapping, element: PhantomData }
        });
        self.update_table().map(|()| window)
    }

    fn mappings(&self) -> MutexGuard<'_, Vec<Arc<Mapping>>> {
        self.mappings.lock().expect("nothing panics under this lock")
    }

    /// The address at which this rank reaches `bytes` of a peer's part, for a call on a stream. On another host it is the op tag of a [`Place`].
    pub fn reach(
        &self,
        at: WindowOffset,
        peer: usize,
        bytes: usize,
        capture: Option<u64>,
        stream: Stream,
    ) -> Result<u64> {
        let refuse = |why: &str| ErrorKind::Argument.error(why);
        let found = self.mappings().iter().find(|it| it.id() == at.mapping).cloned();
        let mapping = found.ok_or_else(|| refuse("the window is another communicator's"))?;
        let (length, offset) = (mapping.lengths[peer], at.offset as u64);
        let end = offset.saturating_add(bytes as u64);
        ensure!(
            end <= length,
            Argument,
            "{bytes} bytes at byte {offset} do not lie within rank {peer}'s part of the window, which has {length}"
        );
        let Some(place) = self.team().ok().and_then(|team| team.place(peer)) else {
            ensure!(
                end < Place::OFFSETS,
                Argument,
                "other hosts reach only the first TiB of a rank's part of a window"
            );
            return Ok(Place { window: mapping.number, offset }.op_tag().0);
        };
        mapping.graph_owner.keep(&mapping, capture, stream).map(|()| mapping.parts[place].start + offset)
    }

    /// For a buffer of a collective with no copy. Its base and pitch hold for the ranks of the team, or if it `multicasts`, give
    /// the buffer's multicast address.
    pub fn offer(&self, buffer: Range<u64>, multicasts: bool, work: &Work) -> Result<Offer> {
        self.find_offer(buffer.start, work, |mapping, id| mapping.offer(&buffer, id, multicasts))
    }

    /// For a buffer that is taken to lie alike on all ranks, but `shift` bytes farther on each than on the one before. `start` is
    /// where that of rank 0 would be here.
    pub fn offer_on_all(&self, start: u64, bytes: usize, shift: usize, work: &Work) -> Result<Offer> {
        self.find_offer(start, work, |mapping, id| {
            mapping.offer_on_all(start, bytes as u64, shift as u64, id)
        })
    }

    fn find_offer(
        &self,
        start: u64,
        work: &Work,
        offer: impl Fn(&Mapping, u64) -> Option<Offer>,
    ) -> Result<Offer> {
        // The user may have freed a window's memory, and got its address again.
        let id = allocation_id(start)?;
        let found =
            self.mappings().iter().rev().find_map(|it| offer(it, id).map(|offer| (it.clone(), offer)));
        let Some((mapping, offer)) = found else { return Ok(Offer::default()) };
        mapping.graph_owner.keep(&mapping, work.capture, work.stream).map(|()| offer)
    }
}
