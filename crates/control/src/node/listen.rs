//! The sockets on which a process listens, and what it does with a caller.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::time::Duration;

use tokio::net::{TcpListener, TcpSocket, UnixListener};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::handshake::Stream;
use super::mailbox::Letter;
use super::{Node, Way, lock};
use crate::contact::{Name, Place};
use crate::protocol::{Answer, Visit};
use crate::rendezvous::Note;
use crate::wire::{decode, encode};
use crate::{bad_setting, explain};

/// For a caller to finish its handshake.
const DEADLINE: Duration = Duration::from_secs(30);
/// How long a door tells late ranks of a failure.
const MOURNING: Duration = Duration::from_secs(30);

impl Node {
    pub(super) fn listen_near(&'static self, place: &Place) -> io::Result<()> {
        let _entered = self.runtime.enter();
        let listener = UnixListener::bind(place.socket_path())?;
        self.runtime.spawn(async move {
            loop {
                self.admit(listener.accept().await.map(|(stream, _)| Stream::of_this_user(stream))).await;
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
        for listener in listeners {
            self.runtime.spawn(async move {
                loop {
                    self.admit(listener.accept().await.map(|(stream, _)| Stream::of_tcp(stream))).await;
                }
            });
        }
        bound
    }

    async fn admit(&'static self, accepted: io::Result<io::Result<Stream>>) {
        match accepted {
            Ok(Ok(stream)) => {
                let turn = self.handshakes.acquire().await;
                tokio::spawn(async move { drop((timeout(DEADLINE, self.serve(stream)).await, turn)) });
            }
            Ok(Err(_)) => {}
            Err(error) => {
                static WARNED: std::sync::Once = std::sync::Once::new();
                WARNED.call_once(|| log::warn!("cannot accept a connection: {}", explain(&error)));
                sleep(Duration::from_millis(100)).await;
            }
        }
    }

    async fn serve(&'static self, mut stream: Stream) -> io::Result<()> {
        let (name, note) = stream.answer(|name| self.key_of(name)).await?;
        let tray = lock(&self.trays).get(&name).cloned();
        match tray {
            Some(tray) => tray.accept(stream.socket()?, Letter(note)),
            None if self.door_key(name).is_some() => {
                let (meeting, visit) = decode(&note)?;
                stream.reply(&encode(&self.keep_door((name, meeting), visit).await)).await
            }
            None => Ok(()),
        }
    }

    async fn keep_door(&'static self, meeting: (Name, Name), visit: Visit) -> Answer {
        let (answer, bereaved) = {
            let mut doors = lock(&self.doors);
            let door = doors.entry(meeting).or_default();
            let outcome = door.admit(visit);
            if door.is_done() {
                doors.remove(&meeting);
            }
            outcome
        };
        let (Err(failure), false) = (&answer, bereaved.is_empty()) else { return answer };
        tokio::spawn(async move {
            sleep(MOURNING).await;
            lock(&self.doors).retain(|&other, door| other != meeting || !door.has_failed());
        });
        // They are told first, since the visitor may be in this process, and end it.
        let mut calls = JoinSet::new();
        for contact in bereaved {
            let note = encode(&Note::Failed(failure.clone()));
            calls.spawn(async move { self.dial(&contact, Way::Nearest, &note).await.map(drop) });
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
