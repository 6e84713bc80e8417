//! The start and the end of a rank's pumps.
//!
//! A send is over, for its caller, once its data is in the outbox. So pumps deliver what they hold before they
//! end, also when the process exits with its communicators alive.

use std::io;
use std::sync::{Arc, Mutex, Once};
use std::thread::JoinHandle;

use allfold_control::health::Health;
use allfold_control::{Contact, Mailbox, at_exit};

use super::mirror::Mirror;
use super::pump::{Peer, Pump, Signals};
use super::{Buffers, Wire};
use crate::AbortWord;

/// What one pump needs.
pub struct Stripe {
    pub wire: Box<dyn Wire>,
    pub mailbox: Mailbox,
    /// For each rank, the mailbox of its pump of the same number.
    pub contacts: Vec<Contact>,
}

struct Running {
    /// The child of a fork has the list, but not the threads.
    process: u32,
    signals: Arc<Signals>,
    /// Locked while it is being joined.
    thread: Mutex<Option<JoinHandle<()>>>,
}

static RUNNING: Mutex<Vec<Arc<Running>>> = Mutex::new(Vec::new());

fn close(pumps: &[Arc<Running>]) {
    let own = || pumps.iter().filter(|pump| pump.process == std::process::id());
    own().for_each(|pump| pump.signals.close());
    for pump in own() {
        let mut thread = pump.thread.lock().expect("nothing panics under this lock");
        _ = thread.take().map(JoinHandle::join);
    }
}

extern "C" fn close_all() {
    let all = RUNNING.lock().expect("nothing panics under this lock").clone();
    close(&all);
}

pub struct Pumps {
    rank: usize,
    abort: AbortWord,
    health: Arc<Health>,
    running: Vec<Arc<Running>>,
    buffers: Buffers,
}

/// Tells a rank's pumps that work is coming. It costs a system call only if they sleep.
#[derive(Clone, Default)]
pub struct Waker(Vec<Arc<Signals>>);

impl Waker {
    pub fn wake(&self) {
        self.0.iter().for_each(|signals| signals.wake());
    }
}

impl Pumps {
    pub fn new(rank: usize, buffers: Buffers, abort: &AbortWord, health: &Arc<Health>) -> Self {
        static AT_EXIT: Once = Once::new();
        // The watch has started before, so it says farewell after this.
        AT_EXIT.call_once(|| at_exit(close_all));
        Self { rank, abort: abort.clone(), health: health.clone(), running: Vec::new(), buffers }
    }

    /// Starts the next of `stripes` pumps. Every rank must have as many.
    pub fn start(&mut self, Stripe { wire, mailbox, contacts }: Stripe, stripes: usize) -> io::Result<()> {
        let (rank, stripe, signals) = (self.rank, self.running.len(), Arc::new(Signals::new()?));
        let peers = self.buffers.pump_routes().map(|(peer, layout, route)| {
            // Small calls use lane 0 only, which lies in another stripe for each pair.
            let wanted = |lane| (lane + rank + peer) % stripes == stripe;
            // SAFETY: the buffers are dropped after the thread has ended.
            let mirror = unsafe { Mirror::new(layout, route, wanted) };
            Peer { rank: peer, contact: contacts[peer].clone(), mirror }
        });
        let pump = Pump {
            rank,
            stripe,
            peers: peers.collect(),
            wire,
            mailbox: mailbox.persistent(self.health.host_timeout()),
            health: self.health.clone(),
            signals: signals.clone(),
            abort: self.abort.clone(),
        };
        let thread = std::thread::Builder::new().name("allfold-pump".into()).spawn(|| pump.run())?;
        let running =
            Arc::new(Running { process: std::process::id(), signals, thread: Mutex::new(Some(thread)) });
        RUNNING.lock().expect("nothing panics under this lock").push(running.clone());
        self.running.push(running);
        Ok(())
    }

    pub fn gpu_bytes(&self) -> usize {
        self.buffers.gpu_bytes()
    }

    pub fn waker(&self) -> Waker {
        Waker(self.running.iter().map(|pump| pump.signals.clone()).collect())
    }
}

impl Drop for Pumps {
    fn drop(&mut self) {
        close(&self.running);
        let is_own = |pump: &Arc<Running>| self.running.iter().any(|own| Arc::ptr_eq(own, pump));
        RUNNING.lock().expect("nothing panics under this lock").retain(|pump| !is_own(pump));
    }
}
