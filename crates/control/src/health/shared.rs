//! What a rank's threads share with its watchdog.

use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock};
use std::time::{Duration, Instant};

use super::engine::Engine;
use super::fault::Process;
use super::flight_recorder::FlightRecorder;
use super::membership::Membership;
use super::queue::{Describe, Signature};
use crate::lock;
use crate::net::{Bell, BlockingTask, Node};

/// The ranks of this process that have a watchdog.
pub(super) static RANKS: Mutex<Vec<Arc<Health>>> = Mutex::new(Vec::new());

#[derive(Clone)]
pub struct Options {
    pub describe: Describe,
    /// What an op tag holds of a signature.
    pub digest: fn(Signature) -> u32,
    /// A wait of this length is a fault.
    pub timeout: Option<Duration>,
    /// A host that is silent for this long is lost.
    pub host_timeout: Duration,
    /// Where flight records are saved.
    pub records: Option<PathBuf>,
}

pub struct Health {
    pub(super) node: &'static Node,
    pub(super) rank: usize,
    pub(super) membership: Membership,
    pub(super) options: Options,
    /// At first that of the options.
    pub(super) timeout: Mutex<Option<Duration>>,
    pub(super) engine: Arc<dyn Engine>,
    pub(super) recorder: Mutex<FlightRecorder>,
    beats: AtomicU64,
    pub(super) is_busy: AtomicBool,
    /// For each rank, the slots that have come from it and gone to it over a network.
    pub(super) traffic: Vec<[AtomicU64; 2]>,
    pub(super) trouble: OnceLock<(Instant, String)>,
    pub(super) lost: Mutex<Vec<usize>>,
    /// The call in which the rank has waited for a while.
    pub(super) waiting: Mutex<Option<String>>,
    connected: (Mutex<bool>, Condvar),
    pub(super) closing: AtomicBool,
    bell: Arc<Bell>,
    /// While the watchdog rests, the beats at which it began to.
    rests_at: Mutex<Option<u64>>,
}

impl Health {
    pub(super) fn new(
        rank: usize,
        membership: Membership,
        options: Options,
        engine: Arc<dyn Engine>,
        bell: Arc<Bell>,
    ) -> io::Result<Self> {
        Ok(Self {
            node: Node::get()?,
            rank,
            traffic: membership.processes.iter().map(|_| Default::default()).collect(),
            membership,
            timeout: options.timeout.into(),
            options,
            engine,
            recorder: Mutex::default(),
            beats: 0.into(),
            is_busy: false.into(),
            trouble: OnceLock::new(),
            lost: Mutex::default(),
            waiting: Mutex::default(),
            connected: Default::default(),
            closing: false.into(),
            bell,
            rests_at: Mutex::default(),
        })
    }

    pub fn flight_recorder(&self) -> MutexGuard<'_, FlightRecorder> {
        self.beat();
        lock(&self.recorder)
    }

    /// Tells of progress. Beats may get lost, since only a change counts.
    pub fn beat(&self) {
        self.beats.store(self.beats.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
    }

    /// Counts the slots that have come from a rank, and gone to it.
    pub fn count(&self, rank: usize, slots: [u64; 2]) {
        self.traffic[rank]
            .iter()
            .zip(slots)
            .for_each(|(sum, slots)| _ = sum.fetch_add(slots, Ordering::Relaxed));
    }

    /// Fails every rank, unless the cause turns out to be a fault elsewhere. The text follows this rank's name.
    pub fn report(&self, trouble: String) {
        _ = self.trouble.set((Instant::now(), trouble));
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    /// Whether the rank has a call that has not ended. That may be out of date by up to half a second.
    pub fn is_busy(&self) -> bool {
        self.is_busy.load(Ordering::Relaxed)
    }

    pub fn host_timeout(&self) -> Duration {
        self.options.host_timeout
    }

    pub fn set_timeout(&self, timeout: Duration) {
        *lock(&self.timeout) = Some(timeout);
    }

    /// The ranks that have died or gone, ascending.
    pub fn lost(&self) -> Vec<usize> {
        lock(&self.lost).clone()
    }

    pub fn process(&self, rank: usize) -> &Process {
        &self.membership.processes[rank]
    }

    /// Waits a little for the watchdog to have its connections, and says whether it has.
    pub fn await_connected(&self) -> bool {
        let wait =
            self.connected
                .1
                .wait_timeout_while(lock(&self.connected.0), Duration::from_millis(10), |is| !*is);
        *wait.expect("nothing panics under this lock").0
    }

    pub(super) fn close(&self) {
        self.closing.store(true, Ordering::Release);
        self.bell.ring();
    }

    pub(super) fn beats(&self) -> u64 {
        self.beats.load(Ordering::Relaxed)
    }

    /// With the beats that the watchdog has seen.
    pub(super) fn set_resting(&self, beats: Option<u64>) {
        *lock(&self.rests_at) = beats;
    }

    /// Whether the rank has long been idle, and cannot start any work but by a call.
    pub fn is_resting(&self) -> bool {
        *lock(&self.rests_at) == Some(self.beats())
            && self.trouble.get().is_none()
            && !self.engine.has_stopped()
    }

    pub(super) fn end_rest_if_due(&self) {
        if !self.is_resting() && lock(&self.rests_at).take().is_some() {
            self.bell.ring();
        }
    }

    pub(super) fn announce_connected(&self) {
        if !std::mem::replace(&mut lock(&self.connected.0), true) {
            self.connected.1.notify_all();
        }
    }

    pub(super) fn progress(&self) -> u64 {
        self.traffic.iter().flatten().chain([&self.beats]).map(|count| count.load(Ordering::Relaxed)).sum()
    }

    pub(super) fn is_in_graph(&self) -> bool {
        lock(&self.recorder).chains.values().any(|chain| chain.in_graph)
    }

    /// A call of another communicator in which this process waits.
    pub(super) fn wait_elsewhere(&self) -> Option<String> {
        lock(&RANKS).iter().filter(|other| other.membership.job != self.membership.job).find_map(|other| {
            let (call, job) = (lock(&other.waiting).clone()?, &other.membership.job);
            Some(format!("{call} on another communicator ({job})"))
        })
    }

    pub(super) fn probe(&self) -> BlockingTask<bool> {
        let engine = self.engine.clone();
        self.node.spawn_blocking(move || engine.probe())
    }
}
