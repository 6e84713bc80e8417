//! Connections for a thread that must not block: those that it asks for, and those that others open to it.

use std::collections::{HashMap, VecDeque};
use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::Serialize;
use tokio::task::JoinSet;

use super::contact::{Contact, Key, Name, random};
use super::dial::{DialMode, Manner};
use super::handshake::{Authenticated, Hello, Stream};
use super::listen::{Service, Serving};
use super::node::Node;
use super::port::PortGuard;
use super::trunk::{self, Trunk};
use super::wire::encode;
use super::{Bell, Socket};
use crate::lock;

/// Sockets have passed the handshake, and do not block.
pub enum EndpointEvent {
    Accepted {
        socket: Socket,
        hello: Hello,
    },
    /// The end of [`Endpoint::dial`]: the socket, and the reply if a bootstrap root was dialled.
    Dialled {
        tag: usize,
        outcome: io::Result<(Socket, Hello)>,
    },
}

struct EventQueue {
    key: Key,
    events: Mutex<VecDeque<EndpointEvent>>,
    /// It is cleared only while there is no event.
    bell: Arc<Bell>,
}

impl EventQueue {
    fn put(&self, tag: usize, outcome: io::Result<(Socket, Hello)>) {
        outcome.iter().for_each(|(socket, _)| self.adopt(socket));
        lock(&self.events).push_back(EndpointEvent::Dialled { tag, outcome });
        self.bell.ring();
    }

    fn adopt(&self, socket: &Socket) {
        if let Socket::Shared(channel) = socket {
            channel.set_waker(self.bell.clone().into());
        }
    }

    /// Ends a handshake. A caller that has the reply knows that the owner will find the call, and the lock keeps
    /// the owner from writing before the reply.
    fn accept(&self, socket: Socket, mut hello: Hello) -> io::Result<()> {
        let mut events = lock(&self.events);
        self.bell.ring();
        self.adopt(&socket);
        socket.send(&[IoSlice::new(&hello.cipher.seal(&[]))])?;
        events.push_back(EndpointEvent::Accepted { socket, hello });
        Ok(())
    }
}

/// The open endpoints of the process.
#[derive(Default)]
struct Endpoints(Mutex<HashMap<Name, Arc<EventQueue>>>);

impl Service for Endpoints {
    fn key(&self, name: Name, _: bool) -> Option<Key> {
        lock(&self.0).get(&name).map(|queue| queue.key)
    }

    fn serve(&'static self, caller: Authenticated, name: Name, request: Vec<u8>) -> Serving {
        Box::pin(async move {
            let Some(queue) = lock(&self.0).get(&name).cloned() else { return Ok(()) };
            let is_trunk = request == trunk::REQUEST;
            let (socket, mut hello) = caller.hand_over(request)?;
            if !is_trunk {
                return queue.accept(socket, hello);
            }
            socket.send(&[IoSlice::new(&hello.cipher.seal(&[]))])?;
            let server = &Node::get()?.server;
            let accept = |channel| drop(tokio::spawn(server.serve(Stream::of_channel(channel), false)));
            Trunk::start(socket.into_own()?, Some(Box::new(accept))).map(drop)
        })
    }
}

/// Its bell is rung while it has an event. Dropping it ends its calls and refuses later ones.
pub struct Endpoint {
    node: &'static Node,
    endpoints: &'static Endpoints,
    contact: Contact,
    queue: Arc<EventQueue>,
    calls: JoinSet<()>,
    manner: Manner,
    port: Option<PortGuard>,
}

impl Endpoint {
    /// Unless it is `networked`, it can be reached from this host only.
    pub fn open(networked: bool) -> io::Result<Self> {
        Self::open_with(networked, false)
    }

    /// One that `shares` has no descriptor, and its dials take channels of the process's trunks. So must those of its steady callers.
    pub fn open_with(networked: bool, shares: bool) -> io::Result<Self> {
        Self::new(random()?, random()?, networked, shares)
    }

    pub(crate) fn open_as(name: Name, key: Key, networked: bool) -> io::Result<Self> {
        Self::new(name, key, networked, false)
    }

    fn new(name: Name, key: Key, networked: bool, shares: bool) -> io::Result<Self> {
        let node = Node::get()?;
        let port = networked.then(|| node.open_port()).transpose()?;
        let contact = Contact { at: node.address(port.as_ref()), name, key };
        let queue =
            Arc::new(EventQueue { key: contact.key, events: Mutex::default(), bell: Bell::new(!shares)? });
        let endpoints = node.server.service(|| Ok(Endpoints::default()))?;
        lock(&endpoints.0).insert(contact.name, queue.clone());
        Ok(Self {
            node,
            endpoints,
            contact,
            queue,
            calls: JoinSet::new(),
            manner: Manner { shares, ..Manner::default() },
            port,
        })
    }

    /// For when its callers have turned out to need no network.
    pub(crate) fn release_port(&mut self) {
        self.port = None;
    }

    /// Its dials then outlast faults of the network for this long. The other side may get a call twice.
    pub fn persistent(mut self, persistence: Duration) -> Self {
        self.manner.persistence = Some(persistence);
        self
    }

    /// Its dials then make way for so many others to the same process.
    pub(crate) fn among(mut self, rivals: usize) -> Self {
        self.manner.rivals = rivals as u32;
        self
    }

    pub fn contact(&self) -> &Contact {
        &self.contact
    }

    pub fn dial(&mut self, tag: usize, contact: &Contact, mode: DialMode, request: &impl Serialize) {
        while self.calls.try_join_next().is_some() {}
        let (node, queue, contact, request) =
            (self.node, self.queue.clone(), contact.clone(), encode(request));
        let manner = self.manner;
        let call = async move { queue.put(tag, node.dialler.dial(&contact, mode, &request, manner).await) };
        self.calls.spawn_on(call, &node.runtime);
    }

    /// Refuses later callers. Those that have been accepted can still be taken.
    pub(crate) fn stop_accepting(&self) {
        lock(&self.endpoints.0).remove(&self.contact.name);
    }

    /// Others may ring it too. It stays rung until [`Self::take`] finds nothing.
    pub fn bell(&self) -> &Arc<Bell> {
        &self.queue.bell
    }

    pub fn take(&self) -> Option<EndpointEvent> {
        let mut events = lock(&self.queue.events);
        if events.is_empty() {
            self.queue.bell.clear();
        }
        events.pop_front()
    }
}

impl AsFd for Endpoint {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.queue.bell.descriptor().expect("only an endpoint with sockets of its own is polled")
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.stop_accepting();
    }
}
