//! The start and the end of a rank's proxies.
//!
//! A send is over, for its caller, once its data is in the outbox. So proxies deliver what they hold before they
//! end, also when the process exits with its communicators alive.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use allfold_control::health::Health;
use allfold_control::net::{BackgroundThread, BackgroundThreads, Contact, Endpoint};

use super::mirror::Mirror;
use super::proxy::{Peer, Proxy};
use super::signals::{IS_EXITING, Signals, Unconnected};
use super::{Buffers, Wires};
use crate::AbortWord;

/// What one proxy needs.
pub struct Stripe {
    pub wires: Wires,
    pub endpoint: Endpoint,
    /// For each rank, the endpoint of its proxy of the same number.
    pub contacts: Vec<Contact>,
}

/// A rank's watchdog has started before its proxies, so at exit it announces the leave after them.
static THREADS: BackgroundThreads = BackgroundThreads::new("allfold-proxy", finish_all);

extern "C" fn finish_all() {
    IS_EXITING.store(true, Ordering::SeqCst);
    THREADS.finish_all();
}

pub struct Proxies {
    rank: usize,
    abort: AbortWord,
    health: Arc<Health>,
    running: Vec<Arc<BackgroundThread>>,
    waker: Waker,
    buffers: Buffers,
}

/// Tells a rank's proxies that work is coming. It costs a system call only if they sleep.
#[derive(Clone, Default)]
pub struct Waker(Vec<Arc<Signals>>);

impl Waker {
    pub fn wake(&self) {
        self.0.iter().for_each(|signals| signals.wake());
    }
}

impl Proxies {
    pub fn new(rank: usize, buffers: Buffers, abort: &AbortWord, health: &Arc<Health>) -> Self {
        Self {
            rank,
            abort: abort.clone(),
            health: health.clone(),
            running: Vec::new(),
            waker: Waker::default(),
            buffers,
        }
    }

    /// Starts the next of `stripes` proxies. Every rank must have as many.
    pub fn start(&mut self, Stripe { wires, endpoint, contacts }: Stripe, stripes: usize) -> io::Result<()> {
        let (rank, stripe, signals) = (self.rank, self.running.len(), Arc::new(Signals::new()?));
        let peers = self.buffers.proxy_routes().map(|(peer, layout, route)| {
            // Small calls use channel 0 only, which lies in another stripe for each pair.
            let wanted = |channel| (channel + rank + peer) % stripes == stripe;
            // SAFETY: the buffers are dropped after the thread has ended.
            let mirror = unsafe { Mirror::new(layout, route, wanted) };
            Peer::new(peer, contacts[peer].clone(), mirror)
        });
        let peers: Vec<_> = peers.collect();
        if wires.own.connects_at_init() {
            let both_ways =
                peers.iter().map(|it| Unconnected { links: 2 * it.mirror.queues(), peer: it.rank });
            *signals.startup() = Ok(Unconnected::sum(both_ways));
        }
        let proxy = Proxy {
            rank,
            stripe,
            peers,
            is_starting: wires.own.connects_at_init(),
            wires,
            endpoint: endpoint.persistent(self.health.host_timeout()),
            health: self.health.clone(),
            signals: signals.clone(),
            abort: self.abort.clone(),
        };
        self.waker.0.push(signals.clone());
        self.running.push(THREADS.start(|| proxy.run(), move || signals.close())?);
        Ok(())
    }

    /// What init must still wait for. An error's text follows the rank's name.
    pub fn unconnected(&self) -> Result<Option<Unconnected>, String> {
        let parts = self.waker.0.iter().map(|signals| signals.startup().clone());
        Ok(Unconnected::sum(parts.collect::<Result<Vec<_>, _>>()?.into_iter().flatten()))
    }

    pub fn gpu_bytes(&self) -> usize {
        self.buffers.gpu_bytes()
    }

    pub fn waker(&self) -> Waker {
        self.waker.clone()
    }
}

impl Drop for Proxies {
    fn drop(&mut self) {
        THREADS.finish(&self.running);
    }
}
