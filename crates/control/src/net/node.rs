//! What a process has once: the control thread, with its listeners and its dialler.

use std::io;
use std::sync::{Mutex, mpsc};
use std::time::Duration;

use tokio::runtime;

use super::contact::{ListenAddress, random};
use super::dial::Dialler;
use super::interfaces::Interface;
use super::listen::Server;
use super::port::{Port, PortGuard};
use crate::lock;

pub(crate) struct Node {
    process: u32,
    pub(super) runtime: runtime::Handle,
    /// Its abstract socket.
    pub here: ListenAddress,
    pub dialler: Dialler,
    pub server: Server,
    pub port: Port,
}

/// Work that may block, on a thread of its own.
pub(crate) struct BlockingTask<T>(mpsc::Receiver<T>);

impl<T> BlockingTask<T> {
    /// It is given once.
    pub fn outcome(&self, patience: Duration) -> Option<T> {
        self.0.recv_timeout(patience).ok()
    }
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

    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.runtime.spawn(task);
    }

    pub fn spawn_blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> BlockingTask<T> {
        let (sender, receiver) = mpsc::channel();
        self.runtime.spawn_blocking(move || _ = sender.send(work()));
        BlockingTask(receiver)
    }

    fn start() -> io::Result<&'static Self> {
        // A blocking task's thread would linger for a second.
        std::thread::Builder::new().name("allfold-task".into()).spawn(make_room_for_descriptors)?;
        let mut runtime = runtime::Builder::new_current_thread();
        let runtime = runtime
            .thread_name("allfold-task")
            .thread_keep_alive(Duration::from_secs(1))
            .enable_all()
            .build()?;
        let here = ListenAddress::here(random()?)?;
        let node = Box::leak(Box::new(Self {
            process: std::process::id(),
            runtime: runtime.handle().clone(),
            dialler: Dialler::new(here.clone()),
            here,
            server: Server::new(runtime.handle().clone())?,
            port: Port::default(),
        }));
        let run = move || runtime.block_on(std::future::pending::<()>());
        std::thread::Builder::new().name("allfold-control".into()).spawn(run)?;
        // The abstract socket lasts as long as the process.
        node.server.listen_near(&node.here).map(std::mem::forget).map(|()| &*node)
    }

    pub fn open_port(&'static self) -> io::Result<PortGuard> {
        self.port.open(&self.server)
    }

    /// With no port, only this host can reach it.
    pub fn address(&self, port: Option<&PortGuard>) -> ListenAddress {
        port.map_or_else(|| self.here.clone(), |port| port.address(self.here.clone()))
    }
}

/// The interfaces that callers of this process prefer.
pub fn best_interfaces() -> io::Result<Vec<Interface>> {
    Ok(Node::get()?.open_port()?.best_interfaces())
}
