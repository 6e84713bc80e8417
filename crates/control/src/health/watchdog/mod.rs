//! A rank's watchdog: a thread that never calls CUDA and never waits for a file.

mod event_loop;
mod snapshot;

use std::io;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use self::event_loop::EventLoop;
use super::engine::Engine;
use super::membership::{Membership, STATUS};
use super::shared::{Health, Options, RANKS};
use crate::lock;
use crate::net::contact::{Key, Name};
use crate::net::{Authenticated, BackgroundThread, BackgroundThreads, Endpoint, Service, Serving};

static THREADS: BackgroundThreads = BackgroundThreads::new("allfold-health", finish_all);

extern "C" fn finish_all() {
    THREADS.finish_all();
}

/// It tells the other ranks that this one leaves when it is dropped, or when the process exits.
pub struct Watchdog(Arc<Health>, Arc<BackgroundThread>);

impl Watchdog {
    /// The membership has the endpoint's contact for this rank.
    pub fn start(
        rank: usize,
        membership: Membership,
        endpoint: Endpoint,
        options: Options,
        engine: Arc<dyn Engine>,
    ) -> io::Result<Self> {
        let health = Arc::new(Health::new(rank, membership, options, engine, endpoint.bell().clone())?);
        health.node.server.service(|| {
            health.node.spawn(end_rests());
            Ok(StatusService)
        })?;
        let (event_loop, shared) = (EventLoop::new(health.clone(), endpoint), health.clone());
        let thread = THREADS.start(|| event_loop.run(), move || shared.close())?;
        lock(&RANKS).push(health.clone());
        Ok(Self(health, thread))
    }
}

impl Deref for Watchdog {
    type Target = Arc<Health>;

    fn deref(&self) -> &Arc<Health> {
        &self.0
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        THREADS.finish(std::slice::from_ref(&self.1));
        lock(&RANKS).retain(|health| !Arc::ptr_eq(health, &self.0));
    }
}

/// One task looks after all the watchdogs of a process that rest, so that idle communicators cost next to nothing.
async fn end_rests() {
    loop {
        tokio::time::sleep(event_loop::TICK).await;
        lock(&RANKS).iter().for_each(|health| health.end_rest_if_due());
    }
}

/// Tells `allfold status` the communicators of this process.
struct StatusService;

impl Service for StatusService {
    fn key(&self, name: Name, is_near: bool) -> Option<Key> {
        (is_near && name == STATUS).then(Key::default)
    }

    fn serve(&'static self, caller: Authenticated, _: Name, _: Vec<u8>) -> Serving {
        const DEADLINE: Duration = Duration::from_secs(30);
        let mut memberships: Vec<_> = lock(&RANKS).iter().map(|health| health.membership.clone()).collect();
        memberships.dedup_by(|a, b| a.job == b.job);
        Box::pin(async move { tokio::time::timeout(DEADLINE, caller.answer(&memberships)).await? })
    }
}
