//! Opens a connection to a contact, over the best of its addresses that completes a handshake.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::time::Duration;

use tokio::net::{TcpStream, UnixStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::Node;
use super::handshake::{Greeted, Stream};
use crate::{Contact, explain};

/// An address that has neither answered nor failed after this long gets company from the next one.
const HEAD_START: Duration = Duration::from_millis(250);
const DEADLINE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// With no network if the contact is on this host.
    Nearest,
    /// Likewise, and again until somebody listens.
    Patient,
    /// Over TCP. Different numbers spread over the contact's best addresses.
    Tcp(usize),
}

impl Node {
    /// Returns the socket, and the reply to the note.
    pub(super) async fn dial(
        &self,
        contact: &Contact,
        way: Way,
        note: &[u8],
    ) -> io::Result<(OwnedFd, Vec<u8>)> {
        let mut pause = Duration::from_millis(1);
        loop {
            let is_near = contact.place.scope == self.scope && !matches!(way, Way::Tcp(_));
            match if is_near { greet_near(contact).await } else { self.race(contact, way).await } {
                Ok(greeted) => return greeted.deliver(note).await,
                Err(error) if way != Way::Patient || error.kind() == ErrorKind::InvalidData => {
                    return Err(error);
                }
                Err(error) => log::debug!("rank 0 does not listen yet: {error}"),
            }
            sleep(pause).await;
            pause = (pause * 2).min(Duration::from_millis(200));
        }
    }

    async fn race(&self, contact: &Contact, way: Way) -> io::Result<Greeted> {
        let mut addresses = contact.place.addresses.clone();
        if let (Way::Tcp(turn), Some(best @ [_, ..])) =
            (way, addresses.get_mut(..contact.place.equals.into()))
        {
            best.rotate_left(turn % best.len());
        }
        // Loopback, and a bridge that every host has, lead back here.
        if ![self.scope, Default::default()].contains(&contact.place.scope) {
            addresses.retain(|address| !self.is_own(*address));
        }

        let mut untried = addresses.into_iter().map(|address| SocketAddr::new(address, contact.place.port));
        let (mut attempts, mut failures, mut kind) = (JoinSet::new(), Vec::new(), ErrorKind::NotConnected);
        loop {
            if let Some(address) = untried.next() {
                let contact = contact.clone();
                attempts.spawn(async move { (address, greet_far(address, &contact).await) });
            }
            match timeout(HEAD_START, attempts.join_next()).await {
                Err(_) => {}
                Ok(None) => break,
                Ok(Some(attempt)) => match attempt? {
                    (_, Ok(greeted)) => return Ok(greeted),
                    (address, Err(error)) => {
                        kind = if error.kind() == ErrorKind::InvalidData { error.kind() } else { kind };
                        failures.push(format!("{address}: {}", explain(&error)));
                    }
                },
            }
        }
        let none = "it is on another host, and has no address that this host could use: check NCCL_SOCKET_IFNAME there";
        Err(io::Error::new(kind, if failures.is_empty() { none.into() } else { failures.join("; ") }))
    }
}

async fn greet_near(contact: &Contact) -> io::Result<Greeted> {
    let stream = loop {
        match UnixStream::connect(contact.place.socket_path()).await {
            // The listener's queue is full.
            Err(error) if error.kind() == ErrorKind::WouldBlock => sleep(Duration::from_millis(1)).await,
            stream => break stream?,
        }
    };
    Stream::of_this_user(stream)?.greet(contact).await
}

async fn greet_far(address: SocketAddr, contact: &Contact) -> io::Result<Greeted> {
    let attempt = async { Stream::of_tcp(TcpStream::connect(address).await?)?.greet(contact).await };
    timeout(DEADLINE, attempt).await.unwrap_or_else(|_| {
        let seconds = DEADLINE.as_secs();
        Err(io::Error::other(format!(
            "no answer in {seconds} s: if a firewall drops it, set ALLFOLD_PORT_RANGE"
        )))
    })
}

impl Stream {
    pub(super) fn of_tcp(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true).map(|()| Self(Box::new(stream)))
    }

    pub(super) fn of_this_user(stream: UnixStream) -> io::Result<Self> {
        if stream.peer_cred()?.uid() != rustix::process::geteuid().as_raw() {
            return Err(io::Error::new(ErrorKind::InvalidData, "it belongs to another user"));
        }
        Ok(Self(Box::new(stream)))
    }
}
