//! A process's presence on the control plane: one thread, one abstract socket and at most one TCP port,
//! which all its communicators share. The thread makes and takes connections, and keeps doors.

mod ask;
mod dial;
mod finishers;
mod handshake;
mod interfaces;
mod listen;
mod mailbox;
pub(crate) mod process;

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::net::IpAddr;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, mpsc};
use std::time::Duration;

use tokio::runtime;

pub(crate) use self::ask::{ask, near_contacts};
pub use self::dial::Way;
pub(crate) use self::dial::{is_silence, time_out_when_silent};
pub use self::finishers::{Finisher, Finishers};
pub use self::interfaces::{Interface, names_device};
use self::listen::Crowd;
use self::mailbox::Tray;
pub use self::mailbox::{Letter, Mail, Mailbox};
use crate::contact::{Contact, Key, Name, Place, digest, random, scope};
use crate::environment;
use crate::protocol::Door;

pub(crate) struct Node {
    process: u32,
    runtime: runtime::Handle,
    scope: Name,
    socket: Name,
    /// The key of a door follows from its name and this, so an id that is never used costs nothing.
    master_key: Key,
    doors_made: AtomicU32,
    port: Mutex<Option<Port>>,
    own_addresses: OnceLock<Vec<IpAddr>>,
    trays: Mutex<HashMap<Name, Arc<Tray>>>,
    /// The doors that a rank 0 has opened for an id that no process made.
    opened: Mutex<HashMap<Name, Key>>,
    /// By name and meeting, from the first visit until a little after the last.
    doors: Mutex<BTreeMap<(Name, Name), Door>>,
    /// The callers that have not named anything yet, and those that have yet to show its key.
    crowds: [Crowd; 2],
}

struct Port {
    number: u16,
    /// Best first.
    interfaces: Vec<Interface>,
}

/// Work that may block, on a thread of its own.
pub(crate) struct Errand<T>(mpsc::Receiver<T>);

impl<T> Errand<T> {
    /// It is given once.
    pub fn outcome(&self, patience: Duration) -> Option<T> {
        self.0.recv_timeout(patience).ok()
    }
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("nothing panics under the node's locks")
}

/// The interfaces that callers of this process prefer. Asking opens its port.
pub fn best_interfaces() -> io::Result<Vec<Interface>> {
    let node = Node::get()?;
    let equals = node.place(true)?.equals.into();
    Ok(lock(&node.port).iter().flat_map(|port| &port.interfaces).take(equals).cloned().collect())
}

/// Whenever the table of descriptors of a process with threads doubles, from 64 on, Linux makes the opener wait for some 15 ms.
/// In an init, rank after rank would. Other threads go on meanwhile.
fn make_room_for_descriptors() -> io::Result<()> {
    const HIGHEST: i32 = 1023;
    Ok(rustix::io::fcntl_dupfd_cloexec(std::fs::File::open("/")?, HIGHEST).map(drop)?)
}

impl Node {
    pub fn get() -> io::Result<&'static Self> {
        static NODE: Mutex<Option<&Node>> = Mutex::new(None);
        let mut known = lock(&NODE);
        // The child of a fork has the node, but not its thread.
        match known.filter(|node| node.is_of_this_process()) {
            Some(node) => Ok(node),
            None => Ok(known.insert(Self::start()?)),
        }
    }

    fn is_of_this_process(&self) -> bool {
        self.process == std::process::id()
    }

    pub fn errand<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> Errand<T> {
        let (sender, receiver) = mpsc::channel();
        self.runtime.spawn_blocking(move || _ = sender.send(work()));
        Errand(receiver)
    }

    fn start() -> io::Result<&'static Self> {
        // An errand's thread would linger for a second.
        std::thread::Builder::new().name("allfold-errand".into()).spawn(make_room_for_descriptors)?;
        let mut runtime = runtime::Builder::new_current_thread();
        let runtime = runtime
            .thread_name("allfold-errand")
            .thread_keep_alive(Duration::from_secs(1))
            .enable_all()
            .build()?;
        let node = Box::leak(Box::new(Self {
            process: std::process::id(),
            runtime: runtime.handle().clone(),
            scope: scope()?,
            socket: random()?,
            master_key: random()?,
            doors_made: 0.into(),
            port: Mutex::default(),
            own_addresses: OnceLock::new(),
            trays: Mutex::default(),
            opened: Mutex::default(),
            doors: Mutex::default(),
            crowds: Default::default(),
        }));
        let run = move || runtime.block_on(std::future::pending::<()>());
        std::thread::Builder::new().name("allfold-control".into()).spawn(run)?;
        node.listen_near(&node.place(false)?).map(|()| &*node)
    }

    /// Opens the port, if the place is to be `networked` and that has not been done.
    fn place(&'static self, networked: bool) -> io::Result<Place> {
        let near = Place { scope: self.scope, socket: self.socket, ..Place::default() };
        if !networked {
            return Ok(near);
        }
        let mut port = lock(&self.port);
        let Port { number, interfaces } = match &mut *port {
            Some(port) => port,
            none => none.insert(self.open_port()?),
        };
        let equals = interfaces.iter().take_while(|it| it.standing() == interfaces[0].standing()).count();
        let addresses = interfaces.iter().map(|it| it.address).collect();
        Ok(Place { port: *number, addresses, equals: equals.try_into().unwrap_or(u8::MAX), ..near })
    }

    fn open_port(&'static self) -> io::Result<Port> {
        let mut interfaces = interfaces::select(&interfaces::of_host()?, &environment)?;
        let addresses: Vec<_> = interfaces.iter().map(|it| it.address).collect();
        let bound = self.listen_far(&addresses, interfaces::ports(&environment)?)?;
        interfaces.retain(|it| bound.iter().any(|bound| bound.ip() == it.address));
        log::info!("listening on {bound:?}");
        Ok(Port { number: bound.first().map_or(0, |bound| bound.port()), interfaces })
    }

    fn is_own(&self, address: IpAddr) -> bool {
        let find = || interfaces::of_host().into_iter().flatten().map(|it| it.address).collect();
        self.own_addresses.get_or_init(find).contains(&address)
    }

    pub fn new_door(&'static self, networked: bool) -> io::Result<Contact> {
        // The start of the name shows that it was made here.
        let mut name = self.socket;
        name[4..].copy_from_slice(&self.doors_made.fetch_add(1, Ordering::Relaxed).to_le_bytes());
        Ok(Contact { place: self.place(networked)?, name, key: digest(&self.master_key, &[&name]) })
    }

    /// Listens for a door whose place was agreed beforehand, for as long as the process lives.
    pub fn open_door(&'static self, door: &Contact) -> io::Result<()> {
        let Place { port, ref addresses, .. } = door.place;
        let mut opened = lock(&self.opened);
        if opened.contains_key(&door.name) {
            return Ok(());
        } else if addresses.is_empty() {
            self.listen_near(&door.place)?;
        } else {
            // A host's name may mean loopback to itself, and another address to the others.
            let mut all = [addresses.clone(), self.place(true)?.addresses].concat();
            all.sort();
            all.dedup();
            let bound = self.listen_far(&all, Some(port..=port))?;
            if !bound.iter().any(|bound| addresses.contains(&bound.ip())) {
                log::warn!("rank 0 is expected at {addresses:?}, but its host has no such address");
            }
        }
        opened.insert(door.name, door.key);
        Ok(())
    }

    fn key_of(&self, name: Name) -> Option<Key> {
        let of_tray = lock(&self.trays).get(&name).map(|tray| tray.key);
        of_tray.or_else(|| self.door_key(name))
    }

    fn door_key(&self, name: Name) -> Option<Key> {
        let made_here = (name[..4] == self.socket[..4]).then(|| digest(&self.master_key, &[&name]));
        lock(&self.opened).get(&name).copied().or(made_here)
    }
}
