//! Which of a rank's buffers its peers may read in place, outside windows, and for how long.
//!
//! Within one process that takes only an address. Between processes it takes a [lease](allfold_transports::leases), which
//! lasts while a registration, a graph, the cache or a call that is being launched holds it.

mod cache;

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use allfold_control::Rendezvous;
use allfold_cuda::{Context, IpcHandle, allocation_id, plain_allocation, relax_capture_mode};
use allfold_exec::gpu::Events;
use allfold_kernels::{LEASED, Offer};
use allfold_transports::leases::{Board, Key, Posting, Tenant};
use allfold_transports::p2p::PeerArena;

use self::cache::Cache;
use crate::error::Result;
use crate::estate::{self, Holdings, Keeper};
use crate::settings::LeaseSettings;
use crate::work::Work;
use crate::{Communicator, memory};

/// The kind is the same on all ranks.
pub(crate) enum Leasing {
    InProcess(Context),
    Across(Box<Lessor>),
}

pub(crate) struct Lessor {
    board: Arc<Board>,
    /// Where the rank's kernels see the board.
    lines: u64,
    context: Context,
    events: Arc<Events>,
    settings: LeaseSettings,
    state: Mutex<State>,
}

struct State {
    all: Vec<Weak<Terms>>,
    cache: Cache<Arc<Terms>>,
}

/// A hold on a lease.
pub struct Lease {
    _terms: Arc<Terms>,
}

struct Terms {
    allocation: Range<u64>,
    /// Unlike the address, it is never used again.
    id: u64,
    /// Where the rank's kernels see its line.
    line: u64,
    posting: Option<Posting>,
    events: Arc<Events>,
    keeper: Keeper,
}

impl Drop for Terms {
    fn drop(&mut self) {
        estate::release(vec![self.events.clone()], self.posting.take(), false);
    }
}

impl Leasing {
    /// For GPU ranks with P2P between all. `None` if a process has several of them but not all, since to unmap a lease could
    /// wait there for a sibling's kernel, which waits for a launch that the unmapping holds up.
    pub fn agree(
        (rank, context): (usize, Context),
        settings: LeaseSettings,
        holdings: &mut Holdings,
        meeting: &mut Rendezvous,
    ) -> Result<Option<Self>> {
        let siblings = holdings.peers.iter().filter(|it| matches!(it, PeerArena::Sibling(_))).count();
        let all = meeting.all_gather((siblings, settings))?;
        if all.iter().all(|(siblings, it)| siblings + 1 == all.len() && it.in_process) {
            return Ok(Some(Self::InProcess(context)));
        } else if !all
            .iter()
            .all(|(siblings, it)| *siblings == 0 && (it.captured || it.registered || it.cache > 0))
        {
            return Ok(None);
        }
        let (board, socket) = Board::share(rank, all.len(), meeting)?;
        let (view, events) = (board.view(context)?, holdings.events.clone().expect("a GPU rank has them"));
        let state = State { all: Vec::new(), cache: Cache::new(settings.cache) }.into();
        let lessor = Lessor { board, lines: view.address(), context, events, settings, state };
        let events = lessor.events.clone();
        // A failure means that the context is broken, so that its kernels have ended.
        let settle = move || _ = events.latest.synchronize();
        holdings.views.push(view);
        holdings.tenant = Some(Tenant::start(lessor.board.clone(), socket, context, settle)?);
        Ok(Some(Self::Across(lessor.into())))
    }

    /// For a buffer of the work. `held` must be kept until the rank's event follows the work.
    pub fn offer(&self, buffer: Range<u64>, work: &Work, held: &mut Vec<Lease>) -> Result<Offer> {
        let lessor = match self {
            Self::Across(lessor) => lessor,
            Self::InProcess(context) => {
                let is_open =
                    plain_allocation(*context, buffer.start)?.is_some() || memory::is_open(buffer.start);
                return Ok(Offer {
                    word: if is_open { LEASED | buffer.start } else { 0 },
                    ..Offer::default()
                });
            }
        };
        let Some(terms) = lessor.for_call(&buffer, work.capture.is_some())? else {
            return Ok(Offer::default());
        };
        terms.keeper.keep(&terms, work.capture, work.stream)?;
        let offer =
            Offer { word: LEASED | (buffer.start - terms.allocation.start), base: terms.line, pitch: 0 };
        held.push(Lease { _terms: terms });
        Ok(offer)
    }
}

impl Lessor {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics under this lock")
    }

    /// Only memory of `cudaMalloc` is leased unasked. Other memory may be replaced behind its address while a graph lives.
    fn for_call(&self, buffer: &Range<u64>, is_captured: bool) -> Result<Option<Arc<Terms>>> {
        let (mut state, is_kept) = (self.state(), is_captured && self.settings.captured);
        if let Some(terms) = state.find(buffer)? {
            state.cache.touch(|it| Arc::ptr_eq(it, &terms));
            return Ok(Some(terms));
        }
        let is_wanted = |whole: &Range<u64>| is_kept || state.cache.fits(whole.end - whole.start);
        let Some(whole) = plain_allocation(self.context, buffer.start)?.filter(is_wanted) else {
            return Ok(None);
        };
        let (bytes, terms) = (whole.end - whole.start, self.grant(&mut state, buffer, self.by_ipc(whole))?);
        if let Some(terms) = terms.as_ref().filter(|_| !is_kept) {
            // Peers keep memory that its owner has freed for as long as they have it mapped.
            let is_alive = |it: &Arc<Terms>| allocation_id(it.allocation.start).is_ok_and(|id| id == it.id);
            state.cache.insert(terms.clone(), bytes, is_alive);
        }
        Ok(terms)
    }

    fn register(&self, buffer: &Range<u64>) -> Result<Option<Arc<Terms>>> {
        let mut state = self.state();
        if let Some(terms) = state.find(buffer)? {
            return Ok(Some(terms));
        }
        let exported = match plain_allocation(self.context, buffer.start)? {
            Some(whole) => self.by_ipc(whole),
            None => allfold_cuda::export(self.context, buffer.start)
                .map(|(whole, it)| (whole, Key::Descriptor(it))),
        };
        self.grant(&mut state, buffer, exported)
    }

    fn by_ipc(&self, whole: Range<u64>) -> allfold_cuda::Result<(Range<u64>, Key)> {
        IpcHandle::of(self.context, whole.start).map(|handle| (whole, Key::Ipc(handle)))
    }

    fn grant(
        &self,
        state: &mut State,
        buffer: &Range<u64>,
        exported: allfold_cuda::Result<(Range<u64>, Key)>,
    ) -> Result<Option<Arc<Terms>>> {
        let refuse = |why: &str| {
            log::info!(
                "peers do not map the buffer at {:#x}, so calls on it make copies: {why}",
                buffer.start
            );
            Ok(None)
        };
        let (allocation, key) = match exported {
            Ok((whole, _)) if whole.end < buffer.end => return refuse("it does not lie in one allocation"),
            Ok(exported) => exported,
            Err(error) => return refuse(&error.to_string()),
        };
        let Some(posting) =
            self.board.post(allocation.start, (allocation.end - allocation.start) as usize, &key)
        else {
            return refuse("they have mapped too many");
        };
        let terms = Arc::new(Terms {
            allocation,
            id: allocation_id(buffer.start)?,
            line: self.lines + posting.offset(),
            posting: Some(posting),
            events: self.events.clone(),
            keeper: Keeper::default(),
        });
        state.all.retain(|it| it.strong_count() > 0);
        state.all.push(Arc::downgrade(&terms));
        Ok(Some(terms))
    }
}

impl State {
    fn find(&self, buffer: &Range<u64>) -> Result<Option<Arc<Terms>>> {
        // The user may have freed the memory, and got its address again.
        let id = allocation_id(buffer.start)?;
        let holds =
            |it: &Arc<Terms>| it.allocation.contains(&buffer.start) && buffer.end <= it.allocation.end;
        Ok(self.all.iter().filter_map(Weak::upgrade).find(|it| it.id == id && holds(it)))
    }
}

impl Communicator {
    /// Lets the peers read a buffer in place, if that is possible and needs asking for. It waits for none of them.
    #[doc(hidden)]
    pub fn lease(&self, start: u64, bytes: usize) -> Result<Option<Lease>> {
        match &self.0.leasing {
            Some(Leasing::Across(lessor)) if lessor.settings.registered && bytes > 0 => {
                let _entered = lessor.context.enter()?;
                let buffer = start..start.saturating_add(bytes as u64);
                Ok(relax_capture_mode(|| lessor.register(&buffer))?.map(|_terms| Lease { _terms }))
            }
            _ => Ok(None),
        }
    }
}
