//! What runs a rank's calls.

use std::sync::atomic::AtomicU8;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use allfold_exec::cpu;
use allfold_exec::gpu::{Executor, ImplicitOrder, Launch, Order};
use allfold_kernels::Role;

use super::choices::Choices;
use super::remote::RemoteLinks;
use crate::error::Result;
use crate::registry::ipc::IpcRegistration;
use crate::state::arenas::Arenas;
use crate::state::resources::{Resources, SharedResources};

pub struct Runner {
    ctas: usize,
    gpu_bytes: usize,
    /// The name of what joins its hosts, unless that is NVLink alone.
    pub transport: Option<String>,
    pub remote: RemoteLinks,
    arenas: Weak<Arenas>,
    /// What a CPU rank's barrier sums.
    barrier: AtomicU8,
    state: Mutex<RunnerState>,
}

/// What changes as a rank makes calls.
pub(crate) struct RunnerState {
    pub engine: Engine,
    pub choices: Choices,
}

pub(crate) enum Engine {
    Host { executor: cpu::Executor, _resources: Arc<SharedResources> },
    Gpu(Box<GpuEngine>),
}

pub(crate) struct GpuEngine {
    pub executor: Arc<Executor>,
    pub order: Order,
    /// If calls also keep an order across communicators.
    pub implicit_order: Option<ImplicitOrder>,
    pub launch: Launch,
    /// Those of the calls that are being launched.
    pub registrations: Vec<IpcRegistration>,
    // Declared last, so that the executor is freed with these.
    pub shared_resources: Arc<SharedResources>,
}

impl Runner {
    pub fn new(engine: Engine, ctas: usize, remote: RemoteLinks, resources: &Resources) -> Self {
        Self {
            ctas,
            gpu_bytes: resources.gpu_bytes(),
            transport: resources.transport.clone(),
            remote,
            arenas: Arc::downgrade(&resources.arenas),
            barrier: AtomicU8::new(0),
            state: RunnerState { engine, choices: Choices::default() }.into(),
        }
    }

    /// The most blocks in one kernel.
    pub fn ctas(&self) -> usize {
        self.ctas
    }

    pub fn gpu_bytes(&self) -> usize {
        self.gpu_bytes + self.remote.gpu_bytes()
    }

    pub fn arenas(&self) -> Arc<Arenas> {
        self.arenas.upgrade().expect("the engine keeps the resources")
    }

    /// Only the threads that call on this rank compete for it.
    pub fn lock(&self) -> MutexGuard<'_, RunnerState> {
        self.state.lock().expect("no call has panicked")
    }

    /// A zero in the rank's memory, for a barrier to sum.
    pub fn barrier_byte(&self) -> *mut u8 {
        match &self.lock().engine {
            Engine::Host { .. } => self.barrier.as_ptr(),
            Engine::Gpu(gpu) => gpu.executor.barrier_address() as *mut u8,
        }
    }

    /// For a GPU rank, that of a word that ends the waits of the program's own kernels.
    pub fn release_address(&self) -> Option<u64> {
        let Engine::Gpu(gpu) = &self.lock().engine else { return None };
        Some(gpu.executor.release_address())
    }

    /// How many calls have made no copy, and the op count of the collectives. They must all have run.
    pub fn counts(&self) -> Result<[u64; 2]> {
        let Engine::Gpu(gpu) = &self.lock().engine else { return Ok([0; 2]) };
        Ok(gpu.executor.state().map(|it| [it.mapped_calls, it.op_counts[Role::Opening as usize]])?)
    }
}
