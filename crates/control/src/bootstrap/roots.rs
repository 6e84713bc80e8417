//! The bootstrap roots of a process: those of the ids that it has made, and those that it has opened as rank 0.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::sync::Mutex;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::protocol::{Answer, CheckIn, Failure, PeerRequest, Root, RootRequest, RootStatus};
use crate::lock;
use crate::net::contact::{Contact, Key, ListenAddress, Name, digest, random};
use crate::net::wire::{decode, encode};
use crate::net::{Authenticated, DialMode, Listener, Node, PortGuard, Service, Serving};

/// How long a root answers status requests after its last caller.
const LINGER: Duration = Duration::from_secs(3);
/// How long a root tells late ranks of a failure.
const FAILURE_LINGER: Duration = Duration::from_secs(30);
/// How long an answer is held back for ranks that have not taken the news of a failure.
pub const ANNOUNCING: Duration = Duration::from_secs(1);

pub struct Roots {
    node: &'static Node,
    /// The key of a root follows from its name and this, so no id needs to be remembered.
    master_key: Key,
    state: Mutex<State>,
    /// A rank of this process may exit once it has its answer, and the roots go with it. So answers that tell of a failure go
    /// out in order, each after the ranks that were there before it have been told.
    failures: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct State {
    made: u32,
    /// The ids that were made for any host, and whose ranks have not met.
    unused: HashMap<Name, PortGuard>,
    /// By name and instance, from the first check-in until a little after the last.
    active: BTreeMap<(Name, Name), Root>,
    agreed: HashMap<Name, Agreed>,
}

/// A root for an id that no process made. It serves one bootstrap.
struct Agreed {
    key: Key,
    /// As rank 0 expects.
    ranks: usize,
    root: Root,
}

/// Closes an agreed root when it is dropped.
pub struct OpenRoot {
    roots: &'static Roots,
    name: Name,
    _listeners: Vec<Listener>,
}

impl OpenRoot {
    pub fn awaits(&self, rank: usize) -> bool {
        self.roots.status((self.name, Name::default()), None).absent.contains(&rank)
    }
}

impl Drop for OpenRoot {
    fn drop(&mut self) {
        lock(&self.roots.state).agreed.remove(&self.name);
    }
}

impl Service for Roots {
    fn key(&self, name: Name, _: bool) -> Option<Key> {
        let agreed = lock(&self.state).agreed.get(&name).map(|it| it.key);
        agreed.or_else(|| self.has_made(name).then(|| digest(&self.master_key, &[&name])))
    }

    fn serve(&'static self, caller: Authenticated, name: Name, request: Vec<u8>) -> Serving {
        Box::pin(async move {
            match decode(&request)? {
                (instance, RootRequest::CheckIn(check_in)) => {
                    self.receive(caller, (name, instance), check_in).await
                }
                (instance, RootRequest::Status(neighbour)) => {
                    caller.answer(&self.status((name, instance), neighbour)).await
                }
            }
        })
    }
}

impl Roots {
    pub fn get() -> io::Result<&'static Self> {
        let node = Node::get()?;
        node.server.service(|| {
            Ok(Self { node, master_key: random()?, state: Mutex::default(), failures: Default::default() })
        })
    }

    /// If it is `networked`, the port stays open until its ranks have met.
    pub fn create(&self, networked: bool) -> io::Result<Contact> {
        let port = networked.then(|| self.node.open_port()).transpose()?;
        let root = self.create_at(self.node.address(port.as_ref()));
        lock(&self.state).unused.extend(port.map(|port| (root.name, port)));
        Ok(root)
    }

    /// The address is this process's, and the caller keeps its port open.
    pub fn create_at(&self, at: ListenAddress) -> Contact {
        let mut state = lock(&self.state);
        state.made = state.made.wrapping_add(1);
        // The start of the name shows that it was made here.
        let mut name = self.node.here.socket;
        name[4..].copy_from_slice(&state.made.to_le_bytes());
        Contact { at, name, key: digest(&self.master_key, &[&name]) }
    }

    /// The ranks have met, so the id needs the port no longer.
    pub fn mark_used(&self, name: Name) {
        lock(&self.state).unused.remove(&name);
    }

    /// Takes an address that was agreed beforehand. Its callers try again until [`Self::open_agreed`].
    pub fn listen_at(&self, at: &ListenAddress) -> io::Result<Vec<Listener>> {
        let ListenAddress { port, ref addresses, .. } = *at;
        if addresses.is_empty() {
            return Ok(vec![self.node.server.listen_near(at)?]);
        }
        // A host's name may mean loopback to itself, and another address to the others.
        let mut all = Vec::from_iter(self.node.port.interfaces()?.iter().map(|it| it.address));
        all.extend(addresses);
        all.sort();
        all.dedup();
        let (bound, listeners) = self.node.server.listen_far(&all, Some(port..=port))?;
        if !bound.iter().any(|bound| addresses.contains(&bound.ip())) {
            log::warn!("rank 0 is expected at {addresses:?}, but its host has no such address");
        }
        Ok(listeners)
    }

    pub fn open_agreed(&'static self, root: &Contact, ranks: usize, listeners: Vec<Listener>) -> OpenRoot {
        lock(&self.state).agreed.insert(root.name, Agreed { key: root.key, ranks, root: Root::default() });
        OpenRoot { roots: self, name: root.name, _listeners: listeners }
    }

    fn has_made(&self, name: Name) -> bool {
        name[..4] == self.node.here.socket[..4]
    }

    fn status(&self, bootstrap: (Name, Name), neighbour: Option<usize>) -> RootStatus {
        let state = lock(&self.state);
        let root = state.agreed.get(&bootstrap.0).map(|it| &it.root).or(state.active.get(&bootstrap));
        root.map(|root| root.status(neighbour)).unwrap_or_default()
    }

    async fn receive(
        &'static self,
        caller: Authenticated,
        bootstrap: (Name, Name),
        check_in: CheckIn,
    ) -> io::Result<()> {
        let admitted = match self.has_made(bootstrap.0) {
            true => Some(self.admit_by_id(bootstrap, check_in)),
            false => lock(&self.state).agreed.get_mut(&bootstrap.0).and_then(|it| it.admit(check_in)),
        };
        // With no answer the caller comes again, for the next bootstrap.
        let Some((answer, dismissed)) = admitted else { return Ok(()) };
        let Err(failure) = &answer else { return caller.reply(&encode(&answer)).await };
        let _turn = self.failures.lock().await;
        _ = timeout(ANNOUNCING, tokio::spawn(self.announce(failure.clone(), dismissed))).await;
        timeout(ANNOUNCING, caller.reply(&encode(&answer))).await?
    }

    async fn announce(&'static self, failure: Failure, ranks: Vec<Contact>) {
        const MAX_DIALS: usize = 64;
        let (mut calls, request) = (JoinSet::new(), encode(&PeerRequest::Failed(failure)));
        for contact in ranks {
            let request = request.clone();
            calls.spawn(async move {
                self.node
                    .dialler
                    .dial(&contact, DialMode::Nearest, &request, Default::default())
                    .await
                    .map(drop)
            });
            if calls.len() > MAX_DIALS {
                calls.join_next().await;
            }
        }
        calls.join_all().await;
    }

    fn admit_by_id(&'static self, bootstrap: (Name, Name), check_in: CheckIn) -> (Answer, Vec<Contact>) {
        let mut state = lock(&self.state);
        let root = state.active.entry(bootstrap).or_default();
        let ((answer, dismissed), is_done) = (root.admit(check_in), root.is_done());
        if is_done || answer.is_err() {
            tokio::spawn(async move {
                sleep(if is_done { LINGER } else { FAILURE_LINGER }).await;
                let is_over = |root: &Root| root.is_done() || (!is_done && root.has_failed());
                let mut state = lock(&self.state);
                if state.active.get(&bootstrap).is_some_and(is_over)
                    && state.active.remove(&bootstrap).is_some_and(|root| root.has_begun())
                {
                    state.unused.remove(&bootstrap.0);
                }
            });
        }
        (answer, dismissed)
    }
}

impl Agreed {
    /// A caller that expects another number of ranks may be left over from an earlier job, so the bootstrap goes on.
    fn admit(&mut self, check_in: CheckIn) -> Option<(Answer, Vec<Contact>)> {
        let CheckIn { rank, ranks, .. } = check_in;
        if check_in.failure.is_none() && ranks != self.ranks {
            let text = format!("rank {rank} expects {ranks} ranks, but rank 0 expects {}", self.ranks);
            log::warn!("a caller is refused: {text}");
            return Some((Err(Failure::Conflict(text)), Vec::new()));
        }
        let is_early = check_in.failure.is_none() && self.root.has_begun() && self.root.is_done();
        (!is_early).then(|| self.root.admit(check_in))
    }
}
