//! Keeps peers from writing into a rank's windows once it has aborted, when its program may use the memory for other
//! things.
//!
//! A rank has a guard for each peer of its host: two words in its own inbox, which the peer can reach. A writer adds
//! itself to the second, and only then reads the first. An owner that closes sets the first at every peer, and only then
//! waits until the second is zero. So either the writer sees the mark and writes nothing, or the owner waits for it. A
//! writer that must wait counts itself out first, and the owner needs no thread of its peers. kernels/cuda/sync/guard.cuh is a
//! GPU writer's side. Other hosts write through the rank's own proxies, which a lock keeps out.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Once, Weak, mpsc};
use std::time::{Duration, Instant};

use allfold_control::health::Health;
use allfold_cuda::{Context, OwnedStream, relax_capture_mode};
use allfold_exec::cpu::Backoff;
use allfold_kernels::{CLOSED_BY, Connector, WRITERS};
use allfold_transports::net::one_sided::Exposed;

use crate::error::Result;
use crate::state::arenas::Arenas;
use crate::state::resources::{Resources, SharedResources};

/// A write takes milliseconds. This is for a host rank that is frozen in one, and for a driver that does not answer.
const PATIENCE: Duration = Duration::from_secs(3);

pub(crate) struct Guards {
    rank: usize,
    context: Option<Context>,
    /// For each peer that maps its windows: this rank's guard for that one, and that one's guard for this.
    addresses: BTreeMap<usize, [u64; 2]>,
    health: Arc<Health>,
    /// Whether peers may have mapped any of the rank's memory as a window.
    is_needed: AtomicBool,
    closed: Once,
    exposed: Option<Arc<Exposed>>,
    arenas: Weak<Arenas>,
    /// It holds those.
    _resources: Arc<SharedResources>,
}

impl Guards {
    /// The guards lie beside the credits of the first channel, whose `connectors` from and to a peer are given.
    pub fn new(
        rank: usize,
        team: &[usize],
        context: Option<Context>,
        connectors: impl Fn(usize) -> [Connector; 2],
        health: Arc<Health>,
        resources: &Resources,
        shared_resources: Arc<SharedResources>,
    ) -> Self {
        let credits = |peer| {
            let [from, to] = connectors(peer);
            [to.poll, from.post]
        };
        let addresses =
            team.iter().filter(|&&peer| peer != rank).map(|&peer| (peer, credits(peer))).collect();
        Self {
            rank,
            context,
            addresses,
            health,
            is_needed: false.into(),
            closed: Once::new(),
            exposed: resources.exposed(),
            arenas: Arc::downgrade(&resources.arenas),
            _resources: shared_resources,
        }
    }

    /// Must come before any peer maps a window of this rank.
    pub fn arm(&self) {
        self.is_needed.store(true, SeqCst);
    }

    /// The rank's guard for a peer, as its executor sees it.
    pub fn address(&self, peer: usize) -> u64 {
        self.addresses[&peer][0]
    }

    /// For a host rank. Runs `write` unless the peer has closed its windows, and says whether it has run.
    pub fn write(&self, peer: usize, write: impl FnOnce()) -> bool {
        let [closed_by, writers] = [CLOSED_BY, WRITERS].map(|offset| self.word(self.address(peer) + offset));
        writers.fetch_add(1, SeqCst);
        let is_open = closed_by.load(SeqCst) == 0;
        is_open.then(write);
        writers.fetch_sub(1, SeqCst);
        is_open
    }

    /// Returns once no peer writes into the rank's windows, or ever will.
    pub fn close(self: Arc<Self>) {
        if !self.is_needed.load(SeqCst) {
            return;
        }
        self.closed.call_once(|| {
            // A call into the driver can block behind another thread's.
            let ((sender, receiver), guards) = (mpsc::channel(), self.clone());
            let close = move || {
                let outcome = relax_capture_mode(|| guards.mark_and_wait());
                drop(guards);
                _ = sender.send(outcome);
            };
            _ = std::thread::Builder::new().name("allfold-close".into()).spawn(close);
            let why = match receiver.recv_timeout(PATIENCE + PATIENCE / 10) {
                Ok(Ok(None)) => return,
                Ok(Ok(Some(peer))) => format!("{} is frozen in a write", self.health.process(peer)),
                Ok(Err(error)) => error.to_string(),
                Err(_) => "the CUDA driver does not answer".into(),
            };
            log::error!("rank {} could not close its windows: {why}", self.rank);
        });
    }

    /// Gives a peer that has not ended its writes in time.
    fn mark_and_wait(&self) -> Result<Option<usize>> {
        self.exposed.iter().for_each(|it| it.close());
        let arenas = self.arenas.upgrade().expect("the resources keep them");
        // No rank of a suspended communicator writes, and it resumes only if all do.
        let saved = arenas.saved();
        if saved.is_some() {
            return Ok(None);
        }
        let _entered = self.context.map(Context::enter).transpose()?;
        let stream = self.context.map(OwnedStream::new).transpose()?;
        let copy = |stream: &OwnedStream, to, from| {
            // SAFETY: the shared resources keep the guards mapped, and the copy is over before the other word can end.
            unsafe { stream.copy(to, from, size_of::<u64>()) }.and_then(|()| stream.synchronize())
        };
        let peers = self.addresses.iter().map(|(&peer, addresses)| (peer, addresses));
        let mark = self.rank as u64 + 1;
        for (_, [_, theirs]) in peers.clone() {
            match &stream {
                Some(stream) => copy(stream, theirs + CLOSED_BY, &raw const mark as u64)?,
                None => self.word(theirs + CLOSED_BY).store(mark, SeqCst),
            }
        }
        let (start, mut backoff) = (Instant::now(), Backoff::default());
        for (peer, [_, theirs]) in peers {
            while !self.health.lost().contains(&peer) {
                let mut writers = 0;
                match &stream {
                    Some(stream) => copy(stream, &raw mut writers as u64, theirs + WRITERS)?,
                    None => writers = self.word(theirs + WRITERS).load(SeqCst),
                }
                if writers == 0 {
                    break;
                } else if start.elapsed() >= PATIENCE {
                    return Ok(Some(peer));
                }
                backoff.pause();
            }
        }
        Ok(None)
    }

    fn word(&self, address: u64) -> &AtomicU64 {
        assert!(self.context.is_none(), "a GPU rank's guards are on GPUs");
        // SAFETY: ranks that have windows have inboxes for each other, which the shared resources keep mapped.
        unsafe { AtomicU64::from_ptr(address as *mut u64) }
    }
}
