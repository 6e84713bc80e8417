//! Windows: buffers that all ranks have mapped, so that large collectives on them need no copy.
//!
//! Each rank maps the allocation around every rank's buffer into one range of addresses, at even distances.

use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use allfold_control::Rendezvous;
use allfold_cuda::{
    AddressRange, Context, DeviceMemory, OwnedStream, Stream, allocation_id, relax_capture_mode,
};
use allfold_exec::gpu::{Direct, Events};
use allfold_kernels::{OFFSET_BITS, Offer};

use crate::call::{Operation, Work};
use crate::communicator::Rank;
use crate::error::{Result, ensure};
use crate::{Builder, Communicator, estate};

/// NCCL's device code takes the distance between the ranks' parts in this unit.
const PITCH_UNIT: u64 = 1 << 32;

/// A rank's windows.
#[derive(Default)]
pub(crate) struct Windows {
    registrations: AtomicU64,
    /// It is never cleared, because ranks drop a window each in its own time.
    has_had_one: AtomicBool,
    mappings: Mutex<Vec<Arc<Mapping>>>,
}

impl Windows {
    fn mappings(&self) -> MutexGuard<'_, Vec<Arc<Mapping>>> {
        self.mappings.lock().expect("nothing panics under this lock")
    }
}

struct Mapping {
    /// The same on all ranks, and never 0.
    number: u64,
    buffer: Range<u64>,
    /// The start and the id of the allocation around the buffer.
    allocation: (u64, u64),
    base: u64,
    pitch: u64,
    /// The latest capture that keeps it.
    capture: AtomicU64,
    events: Arc<Events>,
    /// All ranks' allocations, and what [`Window::description`] points to.
    memory: Option<(AddressRange, DeviceMemory)>,
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let is_idle = relax_capture_mode(|| self.events.latest.is_done().unwrap_or(true));
        estate::release(vec![self.events.clone()], self.memory.take(), is_idle);
    }
}

/// It stays mapped until it is dropped, and the calls and graphs that use it have ended.
pub struct Window {
    rank: Weak<Rank>,
    mapping: Arc<Mapping>,
}

impl Window {
    /// The start of this rank's buffer.
    pub fn buffer(&self) -> u64 {
        self.mapping.buffer.start
    }

    /// The address on the GPU of what NCCL's device code reads of a window.
    pub fn description(&self) -> u64 {
        self.mapping.memory.as_ref().expect("it is there until the drop").1.address()
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        if let Some(rank) = self.rank.upgrade() {
            rank.windows.mappings().retain(|it| !Arc::ptr_eq(it, &self.mapping));
        }
    }
}

/// A rank's part in making a window.
pub struct Registration {
    builder: Builder,
    rank: Arc<Rank>,
    buffer: Range<u64>,
    number: u64,
}

impl Communicator {
    /// Prepares a window, which every rank must do in the same order.
    ///
    /// # Safety
    /// Peers write into the buffer during calls on it, and may still do so after such a call has failed.
    #[doc(hidden)]
    pub unsafe fn register(&self, start: u64, bytes: usize) -> Result<Registration> {
        let buffer = start..start.wrapping_add(bytes as u64);
        ensure!(
            start != 0 && !buffer.is_empty(),
            Argument,
            "buff is null, or size is 0 or beyond any memory"
        );
        let builder = self.0.offspring_of_all(self.ranks())?;
        let number =
            self.0.windows.registrations.fetch_add(1, Ordering::Relaxed) % (u64::MAX >> OFFSET_BITS) + 1;
        Ok(Registration { builder, rank: self.0.clone(), buffer, number })
    }
}

impl Registration {
    /// Waits for the other ranks. All get `None` if any cannot map another's buffer.
    pub fn join(self) -> Result<Option<Window>> {
        let Self { builder, rank, .. } = &self;
        let mapped = match rank.context.filter(|_| rank.tuning.maps_windows) {
            Some(context) => {
                builder.meet(&builder.ids, rank.ranks, |it| relax_capture_mode(|| self.map(context, it)))?
            }
            None => Err("that needs 2 to 8 GPU ranks on one host, with P2P between all".into()),
        };
        let mapping = mapped
            .inspect_err(|why| log::info!("the buffer gets no window, and calls on it make copies: {why}"));
        Ok(mapping.ok().map(|mapping| {
            rank.windows.mappings().push(mapping.clone());
            rank.windows.has_had_one.store(true, Ordering::Relaxed);
            Window { rank: Arc::downgrade(rank), mapping }
        }))
    }

    /// The inner error says why there is no window.
    fn map(
        &self,
        context: Context,
        meeting: &mut Rendezvous,
    ) -> Result<std::result::Result<Arc<Mapping>, String>> {
        let (Self { buffer, number, .. }, &Rank { rank, ranks, ref events, .. }) = (self, &*self.rank);
        let _entered = context.enter()?;
        let exported =
            allfold_cuda::export(context, buffer.start).ok().filter(|(whole, _)| buffer.end <= whole.end);
        let sizes = meeting.all_gather(exported.as_ref().map(|(whole, _)| whole.end - whole.start))?;
        let (Some((whole, descriptor)), Some(sizes)) =
            (exported, sizes.iter().copied().collect::<Option<Vec<_>>>())
        else {
            let rank = sizes.iter().position(Option::is_none).expect("a rank has none");
            return Ok(Err(format!("that of rank {rank} does not lie in one allocation of ncclMemAlloc")));
        };

        let pitch = sizes.iter().fold(1, |most, &size| size.max(most)).next_multiple_of(PITCH_UNIT);
        let mut range = AddressRange::reserve(context, ranks * pitch as usize)?;
        for (owner, size) in sizes.into_iter().enumerate() {
            let group: Vec<_> = (owner..ranks).chain(0..owner).collect();
            let passed = meeting.share(&group, || descriptor.try_clone())?.expect("the group has every rank");
            let failure = range.import(owner * pitch as usize, size as usize, passed.as_fd()).err();
            if let Some(why) =
                meeting.all_gather(failure.map(|it| it.to_string()))?.into_iter().flatten().next()
            {
                return Ok(Err(format!("that of rank {owner} cannot be mapped: {why}")));
            }
        }

        let base = range.address();
        // A host address, the buffer of rank 0 if it lies as this one does, this rank twice, and the pitch.
        let words = [0, base + buffer.start - whole.start, rank as u64 * (1 + (1 << 32)), pitch / PITCH_UNIT];
        Ok(Ok(Arc::new(Mapping {
            number: *number,
            buffer: buffer.clone(),
            allocation: (whole.start, allocation_id(buffer.start)?),
            base,
            pitch,
            capture: 0.into(),
            events: events.clone().expect("a GPU rank has events"),
            memory: Some((range, describe(context, words)?)),
        })))
    }
}

/// Puts the words on the GPU, with zeros after them for the fields of features that allfold lacks.
fn describe(context: Context, words: [u64; 4]) -> Result<DeviceMemory> {
    let mut all = [0; 32];
    all[..words.len()].copy_from_slice(&words);
    let (memory, stream) = (DeviceMemory::new(context, size_of_val(&all))?, OwnedStream::new(context)?);
    // SAFETY: both ranges hold the words, and the copy is over before either can end.
    unsafe { stream.copy(memory.address(), all.as_ptr() as u64, size_of_val(&all)) }?;
    Ok(stream.synchronize().map(|()| memory)?)
}

impl Rank {
    /// Whether a rank tries depends only on what all ranks know. Whether the try succeeds, the kernels find out.
    pub(crate) fn try_windows(&self, work: &Work, stream: Stream) -> Result<Option<Direct<'_>>> {
        let has_windows = self.windows.has_had_one.load(Ordering::Relaxed);
        let (Some(task), Operation::Collective(collective)) =
            (has_windows.then(|| self.tuning.bind_direct(work)).flatten(), work.operation)
        else {
            return Ok(None);
        };
        let exchange = task.program.exchange().expect("a direct task is an exchange");
        // In place, an all-to-all would overwrite what a peer has yet to read.
        let clashes = exchange.deals && !exchange.folds && work.input == work.output;
        let mut offers = [Offer::default(); 2];
        if task.is_aligned() && !clashes {
            let parts = collective.buffer_parts(self.ranks, self.rank);
            let offer =
                |start, parts| self.offer(start..start + (parts * work.bytes) as u64, work.capture, stream);
            let output = if exchange.folds && exchange.collects {
                offer(work.output, parts.1)?
            } else {
                Offer::PRIVATE
            };
            offers = [offer(work.input, parts.0)?, output];
        }
        Ok(Some(Direct { task, offers }))
    }

    fn offer(&self, buffer: Range<u64>, capture: Option<u64>, stream: Stream) -> Result<Offer> {
        // The user may have freed a window's memory, and got its address again.
        let id = allocation_id(buffer.start)?;
        let holds = |it: &&Arc<Mapping>| {
            it.allocation.1 == id && it.buffer.start <= buffer.start && buffer.end <= it.buffer.end
        };
        let Some(mapping) = self.windows.mappings().iter().rfind(holds).cloned() else {
            return Ok(Offer::default());
        };
        if capture.is_some_and(|id| mapping.capture.swap(id, Ordering::Relaxed) != id) {
            stream.capture()?.map(|capture| capture.keep(mapping.clone())).transpose()?;
        }
        let word = mapping.number << OFFSET_BITS | (buffer.start - mapping.allocation.0);
        Ok(Offer { word, base: mapping.base, pitch: mapping.pitch })
    }
}
