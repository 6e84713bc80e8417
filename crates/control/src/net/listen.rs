//! The sockets on which a process listens, and what it does with a caller.

use std::any::Any;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::os::fd::OwnedFd;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::Duration;

use rustix::event::{EventfdFlags, eventfd};
use tokio::net::{TcpListener, TcpSocket, UnixListener};
use tokio::runtime;
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};

use super::contact::{Key, ListenAddress, Name};
use super::errors::{explain, lacks_descriptors};
use super::handshake::{Authenticated, Stream};
use super::interfaces::on_each_link;
use super::process::Private;
use crate::environment::bad_setting;
use crate::lock;

/// For a caller to finish its handshake.
const DEADLINE: Duration = Duration::from_secs(30);

/// What answers the callers of some names.
pub(crate) trait Service: Any + Send + Sync {
    /// `None` unless the name is one of this service's. `is_near` tells that the caller is this user, on this host.
    fn key(&self, name: Name, is_near: bool) -> Option<Key>;

    /// Takes a caller that has shown the key. The name may have gone since.
    fn serve(&'static self, caller: Authenticated, name: Name, request: Vec<u8>) -> Serving;
}

pub(crate) type Serving = Pin<Box<dyn Future<Output = io::Result<()>> + Send>>;

/// Closes its socket when it is dropped, and not when the runtime next runs, so that the address is free at once.
pub(crate) struct Listener {
    accept: Arc<Mutex<Option<Accept>>>,
    task: AbortHandle,
}

/// It owns the socket.
type Accept = Box<dyn Fn(&mut Context) -> Poll<Accepted> + Send>;
/// The inner error concerns one caller only.
type Accepted = io::Result<io::Result<Stream>>;

impl Drop for Listener {
    fn drop(&mut self) {
        self.task.abort();
        lock(&self.accept).take();
    }
}

/// Callers at one step of their handshakes. A new one pushes out the oldest, so strangers hold few descriptors, and
/// nobody waits behind them.
#[derive(Default)]
struct Pending(Mutex<VecDeque<AbortHandle>>);

impl Pending {
    const MAX_PENDING: usize = 128;

    async fn pass<T: Send + 'static>(
        &self,
        step: impl Future<Output = io::Result<T>> + Send + 'static,
    ) -> io::Result<T> {
        let task = tokio::spawn(timeout(DEADLINE, step));
        {
            let mut pending = lock(&self.0);
            pending.retain(|task| !task.is_finished());
            pending.push_back(task.abort_handle());
            let surplus = pending.len().saturating_sub(Self::MAX_PENDING);
            pending.drain(..surplus).for_each(|task| task.abort());
        }
        task.await??
    }
}

/// Takes the callers of all the process's listeners through their handshakes, and to a [`Service`].
pub(crate) struct Server {
    runtime: runtime::Handle,
    services: Mutex<Vec<&'static dyn Service>>,
    /// The callers that have not named anything yet, and those that have yet to show its key.
    pending: [Pending; 2],
    /// Closed for a moment when the process has no other descriptor for a caller.
    spare: Mutex<Option<OwnedFd>>,
}

impl Server {
    pub(super) fn new(runtime: runtime::Handle) -> io::Result<Self> {
        let spare = Mutex::new(Some(spare_descriptor()?));
        Ok(Self { runtime, services: Mutex::default(), pending: Default::default(), spare })
    }

    /// The one service of its type. It starts on first use, and lasts as long as the process.
    pub fn service<T: Service>(&self, start: impl FnOnce() -> io::Result<T>) -> io::Result<&'static T> {
        let mut services = lock(&self.services);
        if let Some(known) = services.iter().find_map(|&service| (service as &dyn Any).downcast_ref()) {
            return Ok(known);
        }
        let service = Box::leak(Box::new(start()?));
        services.push(service);
        Ok(service)
    }

    pub fn listen_near(&'static self, at: &ListenAddress) -> io::Result<Listener> {
        let _entered = self.runtime.enter();
        let socket = Private::new(UnixListener::bind(at.socket_path())?);
        let accept =
            move |context: &mut Context| socket.poll_accept(context).map_ok(|it| Stream::of_this_user(it.0));
        Ok(self.listen(Box::new(accept), true))
    }

    fn listen(&'static self, accept: Accept, is_near: bool) -> Listener {
        let accept = Arc::new(Mutex::new(Some(accept)));
        let shared = accept.clone();
        let task = self.runtime.spawn(async move {
            loop {
                let poll =
                    |context: &mut Context| lock(&shared).as_ref().map_or(Poll::Pending, |it| it(context));
                match poll_fn(poll).await {
                    Err(error) if lacks_descriptors(&error) => self.reject(poll, &error).await,
                    accepted => self.admit(accepted, is_near).await,
                }
            }
        });
        Listener { accept, task: task.abort_handle() }
    }

    /// Listens on one port at all the addresses that the host can use, and returns those with the port.
    pub fn listen_far(
        &'static self,
        addresses: &[IpAddr],
        ports: Option<RangeInclusive<u16>>,
    ) -> io::Result<(Vec<SocketAddr>, Vec<Listener>)> {
        let _entered = self.runtime.enter();
        // The port that the system picks for the first address may be taken on another.
        let candidates = ports.clone().map_or(vec![0; 64], Iterator::collect);
        let is_taken =
            |bound: &io::Result<_>| bound.as_ref().is_err_and(|error| error.kind() == ErrorKind::AddrInUse);
        let listeners =
            candidates.into_iter().map(|port| bind_all(addresses, port)).find(|bound| !is_taken(bound));
        let listeners = listeners.unwrap_or_else(|| match ports {
            Some(ports) if ports.len() > 1 => Err(bad_setting(format!(
                "all ports of ALLFOLD_PORT_RANGE={}-{} are taken: each process on a host needs one",
                ports.start(),
                ports.end()
            ))),
            Some(ports) => {
                Err(io::Error::new(ErrorKind::AddrInUse, format!("port {} is taken", ports.start())))
            }
            None => Err(ErrorKind::AddrInUse.into()),
        })?;
        let bound = listeners.iter().map(TcpListener::local_addr).collect::<io::Result<_>>()?;
        let listen = |socket: Private<TcpListener>| {
            let accept =
                move |context: &mut Context| socket.poll_accept(context).map_ok(|it| Stream::of_tcp(it.0));
            self.listen(Box::new(accept), false)
        };
        Ok((bound, listeners.into_iter().map(Private::new).map(listen).collect()))
    }

    async fn admit(&'static self, accepted: Accepted, is_near: bool) {
        match accepted {
            Ok(Ok(stream)) => {
                tokio::spawn(self.serve(stream, is_near));
                // The handshakes under way get their turn before the next caller can push them out.
                tokio::task::yield_now().await;
            }
            Ok(Err(_)) => {}
            Err(error) => pause_after(&error).await,
        }
    }

    /// A caller that cannot be accepted would wait for good. So the spare descriptor makes room to tell it why.
    async fn reject(&self, accept: impl Fn(&mut Context) -> Poll<Accepted>, error: &io::Error) {
        // Another listener may be doing the same, and its descriptor is then the spare.
        lock(&self.spare).take();
        // Linux gives the error whether or not anybody calls.
        match poll_fn(|context| Poll::Ready(accept(context))).await {
            Poll::Ready(Ok(Ok(stream))) => _ = timeout(Duration::from_secs(1), stream.reject()).await,
            Poll::Ready(Err(_)) => pause_after(error).await,
            _ => {}
        }
        if let Ok(spare) = spare_descriptor() {
            *lock(&self.spare) = Some(spare);
        }
    }

    pub(super) async fn serve(&'static self, stream: Stream, is_near: bool) -> io::Result<()> {
        let find = move |name| lock(&self.services).iter().find_map(|&it| Some((it, it.key(name, is_near)?)));
        let named = self.pending[0].pass(stream.read_name(move |name| Some(find(name)?.1))).await?;
        let (caller, name, request) = self.pending[1].pass(named.authenticate()).await?;
        let Some((service, _)) = find(name) else { return Ok(()) };
        service.serve(caller, name, request).await
    }
}

fn spare_descriptor() -> io::Result<OwnedFd> {
    Ok(eventfd(0, EventfdFlags::CLOEXEC)?)
}

async fn pause_after(error: &io::Error) {
    static WARNED: std::sync::Once = std::sync::Once::new();
    WARNED.call_once(|| log::warn!("cannot accept a connection: {}", explain(error)));
    sleep(Duration::from_millis(100)).await;
}

fn bind_all(addresses: &[IpAddr], mut port: u16) -> io::Result<Vec<TcpListener>> {
    let mut listeners = Vec::new();
    for mut address in addresses.iter().flat_map(|&address| on_each_link(address, 0)) {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        address.set_port(port);
        match socket.bind(address) {
            Err(error) if error.kind() == ErrorKind::AddrNotAvailable => continue,
            bound => bound?,
        }
        port = socket.local_addr()?.port();
        listeners.push(socket.listen(4096)?);
    }
    Ok(listeners)
}
