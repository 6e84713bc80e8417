//! The sockets on which a process listens, and what it does with a caller.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::Mutex;
use std::time::Duration;

use tokio::net::{TcpListener, TcpSocket, UnixListener};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{sleep, timeout};

use super::ask::RECEPTION;
use super::handshake::Stream;
use super::mailbox::Letter;
use super::process::Private;
use super::{Node, Way, lock};
use crate::contact::{Key, Name, Place};
use crate::health::rosters;
use crate::protocol::{Answer, Door, Knock, Visit};
use crate::rendezvous::Note;
use crate::wire::{decode, encode};
use crate::{bad_setting, explain};

/// For a caller to finish its handshake.
const DEADLINE: Duration = Duration::from_secs(30);
/// How long a door answers roll calls after its last visitor.
const LINGER: Duration = Duration::from_secs(3);
/// How long a door tells late ranks of a failure.
const MOURNING: Duration = Duration::from_secs(30);

/// Callers at one step of their handshakes. A new one pushes out the oldest, so strangers hold few descriptors, and
/// nobody waits behind them.
#[derive(Default)]
pub(super) struct Crowd(Mutex<VecDeque<AbortHandle>>);

impl Crowd {
    const MOST: usize = 128;

    async fn pass<T: Send + 'static>(
        &self,
        step: impl Future<Output = io::Result<T>> + Send + 'static,
    ) -> io::Result<T> {
        let task = tokio::spawn(timeout(DEADLINE, step));
        {
            let mut crowd = lock(&self.0);
            crowd.retain(|task| !task.is_finished());
            crowd.push_back(task.abort_handle());
            let surplus = crowd.len().saturating_sub(Self::MOST);
            crowd.drain(..surplus).for_each(|task| task.abort());
        }
        task.await??
    }
}

impl Node {
    pub(super) fn listen_near(&'static self, place: &Place) -> io::Result<()> {
        let _entered = self.runtime.enter();
        let listener = Private::new(UnixListener::bind(place.socket_path())?);
        self.runtime.spawn(async move {
            loop {
                self.admit(listener.accept().await.map(|(stream, _)| Stream::of_this_user(stream)), true)
                    .await;
            }
        });
        Ok(())
    }

    /// Listens on one port at all the addresses that the host can use, and returns those with the port.
    pub(super) fn listen_far(
        &'static self,
        addresses: &[IpAddr],
        ports: Option<RangeInclusive<u16>>,
    ) -> io::Result<Vec<SocketAddr>> {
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
        let bound = listeners.iter().map(TcpListener::local_addr).collect();
        for listener in listeners.into_iter().map(Private::new) {
            self.runtime.spawn(async move {
                loop {
                    self.admit(listener.accept().await.map(|(stream, _)| Stream::of_tcp(stream)), false)
                        .await;
                }
            });
        }
        bound
    }

    async fn admit(&'static self, accepted: io::Result<io::Result<Stream>>, is_near: bool) {
        match accepted {
            Ok(Ok(stream)) => {
                tokio::spawn(self.serve(stream, is_near));
                // The handshakes under way get their turn before the next caller can push them out.
                tokio::task::yield_now().await;
            }
            Ok(Err(_)) => {}
            Err(error) => {
                static WARNED: std::sync::Once = std::sync::Once::new();
                WARNED.call_once(|| log::warn!("cannot accept a connection: {}", explain(&error)));
                sleep(Duration::from_millis(100)).await;
            }
        }
    }

    async fn serve(&'static self, stream: Stream, is_near: bool) -> io::Result<()> {
        let key_of =
            move |name| if is_near && name == RECEPTION { Some(Key::default()) } else { self.key_of(name) };
        let named = self.crowds[0].pass(stream.hear(key_of)).await?;
        let (mut stream, name, note) = self.crowds[1].pass(named.answer()).await?;
        let tray = lock(&self.trays).get(&name).cloned();
        match tray {
            Some(tray) => tray.accept(stream.socket()?, Letter(note)),
            None if name == RECEPTION => timeout(DEADLINE, stream.tell(&rosters())).await?,
            None if self.door_key(name).is_some() => match decode(&note)? {
                (meeting, Knock::Visit(visit)) => {
                    stream.reply(&encode(&self.keep_door((name, meeting), visit).await)).await
                }
                (meeting, Knock::RollCall(neighbour)) => {
                    let roll = lock(&self.doors).get(&(name, meeting)).map(|door| door.call_roll(neighbour));
                    stream.tell(&roll.unwrap_or_default()).await
                }
            },
            None => Ok(()),
        }
    }

    async fn keep_door(&'static self, meeting: (Name, Name), visit: Visit) -> Answer {
        let ((answer, bereaved), is_done) = {
            let mut doors = lock(&self.doors);
            let door = doors.entry(meeting).or_default();
            (door.admit(visit), door.is_done())
        };
        if is_done || answer.is_err() {
            tokio::spawn(async move {
                sleep(if is_done { LINGER } else { MOURNING }).await;
                let is_over = |door: &Door| door.is_done() || (!is_done && door.has_failed());
                let mut doors = lock(&self.doors);
                doors.get(&meeting).is_some_and(is_over).then(|| doors.remove(&meeting));
            });
        }
        let Err(failure) = &answer else { return answer };
        // They are told first, since the visitor may be in this process, and end it.
        let mut calls = JoinSet::new();
        for contact in bereaved {
            let note = encode(&Note::Failed(failure.clone()));
            calls.spawn(async move { self.dial(&contact, Way::Nearest, &note, None).await.map(drop) });
            if calls.len() > 64 {
                calls.join_next().await;
            }
        }
        _ = timeout(Duration::from_secs(1), tokio::spawn(calls.join_all())).await;
        answer
    }
}

fn bind_all(addresses: &[IpAddr], mut port: u16) -> io::Result<Vec<TcpListener>> {
    let mut listeners = Vec::new();
    for &address in addresses {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        match socket.bind(SocketAddr::new(address, port)) {
            Err(error) if error.kind() == ErrorKind::AddrNotAvailable => continue,
            bound => bound?,
        }
        port = socket.local_addr()?.port();
        listeners.push(socket.listen(4096)?);
    }
    Ok(listeners)
}
