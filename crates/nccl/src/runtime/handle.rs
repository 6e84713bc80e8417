//! What a `ncclComm_t` stands for.
//!
//! It is a place in a table and a serial number, never an address. So a destroyed or made-up handle is
//! recognised, and a thread that aborts a communicator cannot free it under another that uses it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use allfold::{AbortHandle, Communicator, DataType, ErrorKind, IpcRegistration, Reduction, UniqueId, Window};

use crate::abi::boundary::{Failure, Result, code};
use crate::abi::config::Config;
use crate::abi::logging::set_last_error;
use crate::abi::types::{Comm, REDUCTIONS};
use crate::lock;

const PLACES: usize = 1 << 14;

/// Each place has its own lock, so ranks never contend.
static TABLE: [Mutex<Option<Arc<Handle>>>; PLACES] = [const { Mutex::new(None) }; PLACES];

thread_local! {
    /// The last that the thread has found. It spares a small call the table's lock.
    static LATEST: RefCell<(Comm, Weak<Handle>)> = const { RefCell::new((Comm(0), Weak::new())) };
}

pub struct Handle {
    pub comm: Comm,
    is_retired: AtomicBool,
    pub config: Config,
    pub abort: AbortHandle,
    pub communicator: OnceLock<Communicator>,
    /// The first failure of a job.
    pub failure: OnceLock<Failure>,
    /// Jobs that have started and not ended.
    pub jobs: AtomicUsize,
    pub finalized: AtomicBool,
    pub revoked: AtomicBool,
    pub suspended: AtomicBool,
    /// From `ncclCommGetUniqueId`, until `ncclCommGrow` takes it.
    pub grow_id: Mutex<Option<UniqueId>>,
    /// By their `ncclWindow_t`.
    pub windows: Mutex<BTreeMap<usize, Window<u8>>>,
    /// From `ncclCommRegister`, by their addresses.
    pub registrations: Mutex<BTreeMap<usize, Box<IpcRegistration>>>,
    /// The operators from `ncclRedOpCreatePreMulSum`.
    operators: Mutex<Vec<Option<(DataType, Reduction)>>>,
}

impl Handle {
    pub fn create(config: Config, abort: AbortHandle) -> Result<Arc<Self>> {
        static SERIAL: AtomicUsize = AtomicUsize::new(PLACES);
        for serial in (0..PLACES).map(|_| SERIAL.fetch_add(1, Ordering::Relaxed)) {
            if let free @ None = &mut *lock(&TABLE[serial % PLACES]) {
                let handle = Self {
                    comm: Comm(serial),
                    is_retired: false.into(),
                    config,
                    abort,
                    communicator: OnceLock::new(),
                    failure: OnceLock::new(),
                    jobs: 0.into(),
                    finalized: false.into(),
                    revoked: false.into(),
                    suspended: false.into(),
                    grow_id: Mutex::default(),
                    windows: Mutex::default(),
                    registrations: Mutex::default(),
                    operators: Mutex::default(),
                };
                return Ok(free.insert(Arc::new(handle)).clone());
            }
        }
        Err(Failure::new(code::USAGE, format!("the process has {PLACES} communicators, which is the limit")))
    }

    pub fn find(comm: Comm) -> Result<Arc<Self>> {
        require!(comm.0 != 0, ARGUMENT, "comm is null");
        let look_up = || lock(&TABLE[comm.0 % PLACES]).clone().filter(|handle| handle.comm == comm);
        let recall = |latest: &RefCell<(Comm, Weak<Self>)>| match &mut *latest.borrow_mut() {
            (known, handle) if *known == comm => handle.upgrade(),
            latest => look_up().inspect(|handle| *latest = (comm, Arc::downgrade(handle))),
        };
        // A thread that is ending has no place for it.
        let found = LATEST.try_with(recall).unwrap_or_else(|_| look_up());
        match found {
            Some(handle) if !handle.is_retired.load(Ordering::Relaxed) => Ok(handle),
            _ => Err(Failure::new(
                code::ARGUMENT,
                format!("comm ({:#x}) is destroyed, or is no communicator", comm.0),
            )),
        }
    }

    /// The one that has a `ncclWindow_t`.
    pub fn of_window(win: *mut c_void) -> Option<Arc<Self>> {
        TABLE
            .iter()
            .filter_map(|place| lock(place).clone())
            .find(|it| lock(&it.windows).contains_key(&win.addr()))
    }

    /// Makes the handle invalid. The communicator ends with its last user.
    pub fn retire(&self) {
        self.is_retired.store(true, Ordering::Relaxed);
        lock(&TABLE[self.comm.0 % PLACES]).take_if(|handle| handle.comm == self.comm);
    }

    pub fn is_busy(&self) -> bool {
        self.jobs.load(Ordering::Acquire) > 0
    }

    /// That of a job, or else of the communicator. To be revoked is none.
    pub fn failure(&self) -> Option<Failure> {
        let fault =
            || self.communicator.get()?.check().err().filter(|error| error.kind() != ErrorKind::Revoked);
        self.failure.get().cloned().or_else(|| fault().map(Failure::from))
    }

    /// What `ncclCommGetAsyncError` reports. A failure becomes the last error.
    pub fn state(&self) -> c_int {
        // Read first: a job stores its failure before it ends.
        let in_progress = self.is_busy() || self.communicator.get().is_none();
        let failure = self.failure().inspect(|failure| set_last_error(&failure.text));
        failure.map_or(if in_progress { code::IN_PROGRESS } else { code::SUCCESS }, |failure| failure.code)
    }

    /// The communicator, even if it has failed since its init.
    pub fn ready(&self) -> Result<&Communicator> {
        let early = || {
            Failure::new(
                code::ARGUMENT,
                "comm is not ready: end the group, or poll ncclCommGetAsyncError until init ends",
            )
        };
        self.communicator.get().ok_or_else(|| self.failure.get().cloned().unwrap_or_else(early))
    }

    /// The communicator, if it may still communicate.
    pub fn open(&self) -> Result<&Communicator> {
        require!(!self.finalized.load(Ordering::Relaxed), ARGUMENT, "comm is finalized");
        require!(!self.suspended.load(Ordering::Relaxed), USAGE, "comm is suspended");
        self.failure.get().cloned().map_or_else(|| self.ready(), Err)
    }

    /// What `read` makes of a `ncclWindow_t`.
    pub fn window<T>(&self, win: *mut c_void, read: impl FnOnce(&Window<u8>) -> T) -> Result<T> {
        let unknown = || Failure::new(code::ARGUMENT, "win is deregistered, or is no window of this comm");
        lock(&self.windows).get(&(win as usize)).map(read).ok_or_else(unknown)
    }

    pub fn add_operator(&self, data_type: DataType, reduction: Reduction) -> c_int {
        let mut operators = lock(&self.operators);
        let at = operators.iter().position(Option::is_none).unwrap_or_else(|| {
            operators.push(None);
            operators.len() - 1
        });
        operators[at] = Some((data_type, reduction));
        (REDUCTIONS.len() + at) as c_int
    }

    pub fn remove_operator(&self, op: c_int) -> Result {
        let removed = lock(&self.operators)
            .get_mut((op as usize).wrapping_sub(REDUCTIONS.len()))
            .and_then(Option::take);
        require!(
            removed.is_some(),
            ARGUMENT,
            "op is {op}, which ncclRedOpCreatePreMulSum did not make for this comm"
        );
        Ok(())
    }

    pub fn reduction(&self, op: c_int, data_type: DataType) -> Result<Reduction> {
        if let Some(&built_in) = REDUCTIONS.get(op as usize) {
            return Ok(built_in);
        }
        let unknown = || {
            Failure::new(
                code::ARGUMENT,
                format!("op is {op}, which is neither built in nor an operator of this comm"),
            )
        };
        let found = lock(&self.operators).get(op as usize - REDUCTIONS.len()).copied().flatten();
        let (made_for, reduction) = found.ok_or_else(unknown)?;
        require!(
            made_for == data_type,
            ARGUMENT,
            "op was made for {made_for:?}, but datatype is {data_type:?}"
        );
        Ok(reduction)
    }
}
