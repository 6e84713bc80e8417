//! The driver's state in one process, and the lock that every call takes.
//!
//! Each GPU has one context, its primary. Both go by the GPU's place in the machine, whatever its ordinal.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::handles::{Handle, PerGpu, Table};
use crate::machine::machine;
use crate::memory::{Memory, Storage};
use crate::objects::{Capture, Event, Executable, Function, Graph, IpcHandle, Stream, UserObject};
use crate::queue::Queue;

/// A `CUresult` other than success.
pub type Code = u32;
const LAUNCH_FAILED: Code = 719;
/// Modes of capture.
const GLOBAL: u32 = 0;
pub const RELAXED: u32 = 2;

/// Exports calls of the driver. The first name is bound to the locked state.
macro_rules! calls {
    ($(fn $name:ident($call:pat_param $(, $argument:ident: $type:ty)*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($argument: $type),*) -> u32 {
            $crate::driver::Call::run(stringify!($name), |$call| {
                $body;
                Ok(())
            })
        }
    )*};
}

#[derive(Default)]
pub struct Driver {
    /// The visible GPUs by ordinal, once the driver is initialised.
    pub visible: Option<Vec<usize>>,
    pub memory: Memory,
    pub queue: Queue,
    pub streams: Table<Stream>,
    pub default_streams: BTreeMap<usize, Handle>,
    pub events: Table<Event>,
    pub graphs: Table<Graph>,
    pub executables: Table<Executable>,
    pub user_objects: Table<UserObject>,
    /// The GPU of each.
    pub modules: Table<usize>,
    pub functions: Table<Function>,
    pub physical: Table<(usize, std::sync::Arc<Storage>)>,
    /// The handle behind each address that was opened by IPC.
    pub imports: BTreeMap<u64, IpcHandle>,
    /// The size of each reserved range of addresses.
    pub reservations: BTreeMap<u64, usize>,
    /// The threads that wait for work to finish.
    pub waiters: usize,
    /// By GPU, the calls that wait for all its work. They hold up new work.
    pub draining: PerGpu<usize>,
    /// By GPU. Its work ends at once, and calls in its context fail.
    pub has_trapped: PerGpu<bool>,
    /// For how long the engine has run and found nothing that could go on.
    pub stalled: Duration,
    pub last_call: Option<Instant>,
}

pub static DRIVER: LazyLock<Mutex<Driver>> = LazyLock::new(Mutex::default);
/// Wakes the engine.
pub static SUBMITTED: Condvar = Condvar::new();
/// Wakes the calls that wait.
pub static FINISHED: Condvar = Condvar::new();

thread_local! {
    pub static CONTEXTS: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) };
    pub static CAPTURE_MODE: Cell<u32> = const { Cell::new(0) };
}

/// A call under way.
pub struct Call {
    pub name: &'static str,
    driver: MutexGuard<'static, Driver>,
}

impl Deref for Call {
    type Target = Driver;

    fn deref(&self) -> &Driver {
        &self.driver
    }
}

impl DerefMut for Call {
    fn deref_mut(&mut self) -> &mut Driver {
        &mut self.driver
    }
}

impl Call {
    pub fn run(name: &'static str, body: impl FnOnce(&mut Self) -> Result<(), Code>) -> u32 {
        let driver = DRIVER.lock();
        let needs_no_init = ["cuInit", "cuDriverGetVersion", "cuGetErrorString"];
        demand!(driver.visible.is_some() || needs_no_init.contains(&name), "{name} comes before cuInit");
        let mut call = Self { name, driver };
        let code = body(&mut call).err().unwrap_or(0);
        let needs_no_context =
            ["Current", "CaptureMode", "ErrorString"].iter().any(|word| name.contains(word));
        let has_trapped =
            || CONTEXTS.try_with(|it| it.borrow().last().is_some_and(|&gpu| call.has_trapped[gpu]));
        if !needs_no_context && has_trapped() == Ok(true) { LAUNCH_FAILED } else { code }
    }

    /// The GPU with this ordinal.
    pub fn gpu(&self, ordinal: i32) -> usize {
        let found = self.visible.as_ref().and_then(|visible| visible.get(ordinal as usize));
        *found.unwrap_or_else(|| fault!("{}: there is no device {ordinal}", self.name))
    }

    /// The GPU of the current context.
    pub fn current(&self) -> usize {
        let current = CONTEXTS.with_borrow(|stack| stack.last().copied());
        current.unwrap_or_else(|| fault!("{}: wrong context: none is current", self.name))
    }

    pub fn demand_current(&self, gpu: usize, what: &str) {
        let (name, current) = (self.name, self.current());
        demand!(
            gpu == current,
            "{name}: wrong context: the {what} is of GPU {gpu}, and GPU {current} is current"
        );
    }

    pub fn wait_until(&mut self, done: impl Fn(&Driver) -> bool) {
        self.waiters += 1;
        SUBMITTED.notify_one();
        while !done(self) {
            FINISHED.wait(&mut self.driver);
        }
        self.waiters -= 1;
    }

    /// For the calls that the driver counts as potentially unsafe.
    pub fn refuse_during_capture(&mut self) {
        let (name, thread, mode) = (self.name, std::thread::current().id(), CAPTURE_MODE.get());
        let forbids = |it: &Capture| match it.thread == thread {
            true => mode != RELAXED && it.mode != RELAXED,
            false => mode == GLOBAL && it.mode == GLOBAL,
        };
        let forbidden = self.graphs.all().any(|graph| graph.capture.as_ref().is_some_and(forbids));
        demand!(!forbidden, "{name} is illegal during capture, unless the mode is relaxed");
    }

    /// Waits for all work of the current context, as freeing, closing and loading do.
    pub fn drain(&mut self) {
        self.refuse_during_capture();
        let (name, gpu) = (self.name, self.current());
        self.draining[gpu] += 1;
        self.wait_until(|driver| {
            let idle = driver.queue.is_idle(gpu);
            demand!(
                idle || driver.stalled < machine().patience,
                "{name} waits on a waiting kernel of GPU {gpu}"
            );
            idle
        });
        self.draining[gpu] -= 1;
        FINISHED.notify_all();
    }
}
