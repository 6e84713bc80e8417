//! Tagged messages between CPU ranks, as MPI and Gloo have them. They keep no order with the communicator's calls.
//!
//! Whoever waits for a request moves all of them. While nobody waits, a thread of the mailbox does.

mod matching;

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::{Duration, Instant};

use allfold_exec::cpu::{Backoff, Fragments};
use allfold_transports::Traffic;

pub use self::matching::Delivery;
use self::matching::{Matching, State};
use super::remote::RemoteLinks;
use crate::error::{ErrorKind, Result};
use crate::state::identity::Identity;
use crate::state::interrupt::Interrupts;
use crate::state::monitor::Monitor;
use crate::state::resources::SharedResources;

/// What a rank has sent before it has left gets this long to arrive.
const LAST_DATA: Duration = Duration::from_secs(1);
/// The bounds of the thread's sleep, and how long it stays with nothing to do.
const SLEEPS: [Duration; 2] = [Duration::from_micros(200), Duration::from_millis(10)];
const LINGERING: Duration = Duration::from_secs(1);

pub struct Mailbox {
    identity: Identity,
    matching: Mutex<Matching>,
    /// It changes under the lock.
    has_thread: AtomicBool,
    monitor: Monitor,
    remote: RemoteLinks,
    /// The peers whose links are opened by the first request, since a message may come from any.
    unopened: Mutex<Vec<usize>>,
    _resources: Arc<SharedResources>,
}

impl Mailbox {
    /// The resources must hold the memory of the links.
    pub fn new(
        identity: Identity,
        links: Fragments,
        (remote, unopened): (RemoteLinks, Vec<usize>),
        monitor: Monitor,
        resources: Arc<SharedResources>,
    ) -> Arc<Self> {
        let matching = Matching::new(identity.rank, identity.ranks, links).into();
        Arc::new(Self {
            identity,
            matching,
            has_thread: false.into(),
            monitor,
            remote,
            unopened: unopened.into(),
            _resources: resources,
        })
    }

    fn lock(&self) -> MutexGuard<'_, Matching> {
        self.matching.lock().expect("nothing panics under this lock")
    }

    fn advance(&self, matching: &mut Matching) -> bool {
        matching.advance().then(|| self.remote.wake()).is_some()
    }

    /// # Safety
    /// The buffer must be readable until the request is freed.
    pub unsafe fn send(self: &Arc<Self>, peer: usize, tag: u64, buffer: Range<usize>) -> Result<u64> {
        // SAFETY: the caller vouches for the buffer.
        self.post(|matching| unsafe { matching.send(peer, tag, buffer) })
    }

    /// # Safety
    /// The buffer must be writable, and be used by nothing else, until the request has ended or is freed.
    pub unsafe fn receive(
        self: &Arc<Self>,
        peer: Option<usize>,
        tag: u64,
        buffer: Range<usize>,
    ) -> Result<u64> {
        // SAFETY: the caller vouches for the buffer.
        self.post(|matching| unsafe { matching.receive(peer, tag, buffer) })
    }

    fn post(self: &Arc<Self>, add: impl FnOnce(&mut Matching) -> u64) -> Result<u64> {
        self.monitor.check()?;
        let mut matching = self.lock();
        let mut unopened = self.unopened.lock().expect("nothing panics under this lock");
        if !unopened.is_empty() {
            let connectors =
                self.remote.open(unopened.iter().map(|&peer| (peer, Traffic::Tagged)).collect())?;
            // SAFETY: the resources hold the memory of the links.
            unsafe { matching.links.connect(&connectors) };
            unopened.clear();
        }
        let id = add(&mut matching);
        self.advance(&mut matching);
        if !matching.is_idle() && !self.has_thread.load(Ordering::Relaxed) {
            let mailbox = Arc::downgrade(self);
            let thread = std::thread::Builder::new().name("allfold-mailbox".into());
            thread.spawn(move || serve(&mailbox)).inspect_err(|_| matching.free(id))?;
            self.has_thread.store(true, Ordering::Relaxed);
        }
        Ok(id)
    }

    pub fn free(&self, id: u64) {
        self.lock().free(id);
    }

    /// The thread may outlive the communicator by a turn, but must touch no buffer then.
    pub fn free_all(&self) {
        let mut matching = self.lock();
        Vec::from_iter(matching.requests.keys().copied()).into_iter().for_each(|id| matching.free(id));
    }

    /// `None` if the request is still pending after the time.
    pub fn wait(&self, id: u64, time: Duration) -> Result<Option<Delivery>> {
        let (start, mut backoff, mut interrupts) =
            (Instant::now(), Backoff::default(), Interrupts::default());
        loop {
            let mut matching = self.lock();
            let moved = self.advance(&mut matching);
            let peer = match matching.requests.get(&id) {
                None => {
                    return Err(
                        ErrorKind::Argument.error("the request is freed, or is not of this communicator")
                    );
                }
                Some(State::Ended(outcome)) => return outcome.clone().map(Some),
                Some(&State::Pending(peer)) => peer,
            };
            drop(matching);
            interrupts.check()?;
            if moved {
                backoff = Backoff::default();
                continue;
            }
            self.monitor.check()?;
            if let Some(lost) = self.lost_peers(peer)
                && self.lock().orphaned_for(id) > LAST_DATA
            {
                let text =
                    peer.map_or("all other ranks have left".into(), |peer| format!("rank {peer} has left"));
                return Err(ErrorKind::Peer.error(text + ", so a tagged message cannot end").blaming(lost));
            } else if start.elapsed() >= time {
                return Ok(None);
            }
            backoff.pause();
        }
    }

    /// The ranks that could end a request with this peer, or with any, if all of them are gone.
    fn lost_peers(&self, peer: Option<usize>) -> Option<Vec<usize>> {
        let lost = self.monitor.health().lost();
        match peer {
            Some(peer) => lost.contains(&peer).then(|| vec![peer]),
            None => Some(lost).filter(|lost| !lost.is_empty() && lost.len() + 1 == self.identity.ranks),
        }
    }
}

/// It never spins, since a thread that waits may need the core.
fn serve(mailbox: &Weak<Mailbox>) {
    let mut moved_at = Instant::now();
    while let Some(mailbox) = mailbox.upgrade() {
        let mut matching = mailbox.lock();
        if mailbox.advance(&mut matching) {
            moved_at = Instant::now();
            continue;
        } else if (matching.is_idle() && moved_at.elapsed() > LINGERING) || mailbox.monitor.check().is_err() {
            return mailbox.has_thread.store(false, Ordering::Relaxed);
        }
        drop(matching);
        drop(mailbox);
        std::thread::sleep((moved_at.elapsed() / 32).clamp(SLEEPS[0], SLEEPS[1]));
    }
}
