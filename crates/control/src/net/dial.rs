//! Opens a connection to a contact, over the best of its addresses that completes a handshake.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use tokio::net::{TcpSocket, UnixStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::contact::{Contact, ListenAddress, Name, random};
use super::errors::{explain, is_cut, is_refusal, is_silence};
use super::handshake::{Hello, Stream, Verified, foreign};
use super::interfaces::{self, on_each_link};
use super::socket::Socket;
use super::trunk::{self, Trunk};
use crate::lock;

/// An address that has neither answered nor failed after this long is raced by the next one.
const HEAD_START: Duration = Duration::from_millis(250);
/// For a host to answer. Its process may take any time, since it may be stopped.
const DEADLINE: Duration = Duration::from_secs(30);
/// The same where the dial is repeated. A new attempt finds a network that has come back sooner than an old one.
const REPEATED_DEADLINE: Duration = Duration::from_millis(3500);
/// How long a caller tries again that the listener has pushed out, and its longest pause. Each has a second part for every rival, so
/// that thousands of ranks do not keep pushing each other out at a bootstrap root.
const RETRYING: [Duration; 2] = [Duration::from_secs(5), Duration::from_millis(200)];
const LONGEST_PAUSE: [Duration; 2] = [Duration::from_millis(200), Duration::from_millis(2)];
/// How long something else may hold an agreed address. A large process that is killed keeps its sockets for seconds.
pub const OCCUPIED: Duration = Duration::from_secs(10);
/// For control messages, in both directions. It fits any network, so that ranks can meet and report a fault even if a
/// switch drops the hosts' large packets.
const MAX_SEGMENT: u32 = 1200;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DialMode {
    /// With no network if the contact is on this host.
    Nearest,
    /// Likewise, and again until somebody listens. What listens must soon be the contact.
    UntilListening,
    /// Over TCP. Different numbers spread over the contact's best addresses.
    Tcp(usize),
}

pub(crate) struct Dialler {
    /// The process's abstract socket.
    here: ListenAddress,
    own_addresses: OnceLock<Vec<IpAddr>>,
    trunks: Mutex<Trunks>,
}

/// By the other process's abstract socket, and the mode.
type Trunks = HashMap<(Name, DialMode), Arc<tokio::sync::Mutex<LatestTrunk>>>;

#[derive(Default)]
struct LatestTrunk {
    trunk: Weak<Trunk>,
    /// When the host has last failed to answer a dial.
    silence: Option<Instant>,
}

/// What holds for all dials of an endpoint.
#[derive(Clone, Copy, Default)]
pub(crate) struct Manner {
    /// For so long a dial outlasts faults of the network. Its request may then arrive twice.
    pub persistence: Option<Duration>,
    /// Whether it takes a channel of a trunk.
    pub shares: bool,
    /// How many others may call the same process at once.
    pub rivals: u32,
}

impl Dialler {
    pub(super) fn new(here: ListenAddress) -> Self {
        Self { here, own_addresses: OnceLock::new(), trunks: Mutex::default() }
    }

    fn is_own(&self, address: IpAddr) -> bool {
        let find = || interfaces::of_host().into_iter().flatten().map(|it| it.address).collect();
        self.own_addresses.get_or_init(find).contains(&address)
    }

    /// Returns the socket, and the reply to the request.
    pub async fn dial(
        &self,
        contact: &Contact,
        mode: DialMode,
        request: &[u8],
        Manner { persistence, shares, rivals }: Manner,
    ) -> io::Result<(Socket, Hello)> {
        let (mut start, mut pause) = (Instant::now(), Duration::from_millis(1));
        let deadline = persistence.map_or(DEADLINE, |_| REPEATED_DEADLINE);
        loop {
            let verified = match shares {
                true => self.greet_by_trunk(contact, mode, deadline).await,
                false => self.greet(contact, mode, deadline).await,
            };
            let error = match verified {
                Ok(verified) => match verified.deliver(request).await {
                    Err(error)
                        if persistence.is_some()
                            || (mode == DialMode::UntilListening && is_cut(error.kind())) =>
                    {
                        error
                    }
                    delivered => return delivered,
                },
                Err(error) => error,
            };
            let patience = match (error.kind(), mode) {
                (ErrorKind::InvalidData | ErrorKind::Unsupported | ErrorKind::QuotaExceeded, _) => None,
                (ErrorKind::NotFound, DialMode::UntilListening) => Some(OCCUPIED),
                (_, DialMode::UntilListening) => {
                    start = Instant::now();
                    Some(Duration::MAX)
                }
                (kind, _) if is_cut(kind) => persistence.max(Some(RETRYING[0] + RETRYING[1] * rivals)),
                (kind, _) => persistence.filter(|_| is_silence(kind)),
            };
            if patience.is_none_or(|patience| start.elapsed() > patience) {
                return Err(error);
            }
            // Those that were pushed out together come back apart.
            let spread = if is_cut(error.kind()) {
                LONGEST_PAUSE[1] * rivals * u32::from(random::<1>()?[0]) / 255
            } else {
                Duration::ZERO
            };
            sleep(pause + spread).await;
            pause = (pause * 2).min(LONGEST_PAUSE[0]);
        }
    }

    async fn greet(&self, contact: &Contact, mode: DialMode, deadline: Duration) -> io::Result<Verified> {
        match contact.at.is_near(&self.here) && !matches!(mode, DialMode::Tcp(_)) {
            true => greet_near(contact).await,
            false => self.race(contact, mode, deadline).await,
        }
    }

    /// One dial at a time makes the trunk, and those that have waited for it share its silence.
    async fn greet_by_trunk(
        &self,
        contact: &Contact,
        mode: DialMode,
        deadline: Duration,
    ) -> io::Result<Verified> {
        let (start, latest) =
            (Instant::now(), lock(&self.trunks).entry((contact.at.socket, mode)).or_default().clone());
        let mut latest = latest.lock().await;
        let channel = match latest.trunk.upgrade().and_then(|trunk| trunk.open()) {
            Some(channel) => channel,
            None if latest.silence > Some(start) => return Err(ErrorKind::TimedOut.into()),
            None => {
                let verified = self.greet(contact, mode, deadline).await;
                latest.silence = verified.as_ref().is_err_and(|it| is_silence(it.kind())).then(Instant::now);
                let trunk = Trunk::start(verified?.deliver(trunk::REQUEST).await?.0.into_own()?, None)?;
                latest.trunk = Arc::downgrade(&trunk);
                trunk.open().ok_or(ErrorKind::ConnectionReset)?
            }
        };
        drop(latest);
        Stream::of_channel(channel).greet(contact).await
    }

    async fn race(&self, contact: &Contact, mode: DialMode, deadline: Duration) -> io::Result<Verified> {
        let mut addresses = contact.at.addresses.clone();
        if let (DialMode::Tcp(turn), Some(best @ [_, ..])) =
            (mode, addresses.get_mut(..contact.at.equals.into()))
        {
            best.rotate_left(turn % best.len());
        }
        // Loopback, and a bridge that every host has, lead back here.
        if ![self.here.scope, Default::default()].contains(&contact.at.scope) {
            addresses.retain(|address| !self.is_own(*address));
        }

        let mut untried = addresses.into_iter().flat_map(|address| on_each_link(address, contact.at.port));
        let (mut attempts, mut failures) = (JoinSet::new(), Vec::new());
        loop {
            if let Some(address) = untried.next() {
                let contact = contact.clone();
                attempts.spawn(async move { (address, greet_far(address, &contact, mode, deadline).await) });
            }
            match timeout(HEAD_START, attempts.join_next()).await {
                Err(_) => {}
                Ok(None) => break,
                Ok(Some(attempt)) => match attempt? {
                    (_, Ok(verified)) => return Ok(verified),
                    (address, Err(error)) => failures.push((address, error)),
                },
            }
        }
        let none = "it is on another host, and has no address that this host could use: check NCCL_SOCKET_IFNAME there";
        // The address that has come furthest decides.
        let weight = |error: &&io::Error| {
            let kind = error.kind();
            let has_spoken = matches!(kind, ErrorKind::NotFound | ErrorKind::Unsupported);
            (
                matches!(kind, ErrorKind::InvalidData | ErrorKind::QuotaExceeded),
                is_cut(kind),
                has_spoken,
                is_refusal(error),
            )
        };
        let Some(worst) = failures.iter().map(|(_, error)| error).max_by_key(weight) else {
            return Err(io::Error::new(ErrorKind::NotConnected, none));
        };
        let texts: Vec<_> =
            failures.iter().map(|(address, error)| format!("{address}: {}", explain(error))).collect();
        Err(io::Error::new(worst.kind(), texts.join("; ")))
    }
}

async fn greet_near(contact: &Contact) -> io::Result<Verified> {
    let stream = loop {
        match UnixStream::connect(contact.at.socket_path()).await {
            // The listener's queue is full.
            Err(error) if error.kind() == ErrorKind::WouldBlock => sleep(Duration::from_millis(1)).await,
            stream => break stream?,
        }
    };
    Stream::of_this_user(stream)?.greet(contact).await
}

async fn greet_far(
    address: SocketAddr,
    contact: &Contact,
    mode: DialMode,
    deadline: Duration,
) -> io::Result<Verified> {
    let silent =
        |_| io::Error::new(ErrorKind::TimedOut, "no answer: if a firewall drops it, set ALLFOLD_PORT_RANGE");
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    if !matches!(mode, DialMode::Tcp(_)) {
        _ = socket2::SockRef::from(&socket).set_tcp_mss(MAX_SEGMENT);
    }
    let stream = timeout(deadline, socket.connect(address)).await.map_err(silent)??;
    // The system may pick the very port that is called, if that is free, and the socket then reaches itself.
    if stream.local_addr()? == address {
        return Err(ErrorKind::ConnectionRefused.into());
    }
    let greeting = Stream::of_tcp(stream)?.greet(contact);
    match mode {
        DialMode::UntilListening => timeout(OCCUPIED, greeting).await.unwrap_or_else(|_| Err(foreign())),
        _ => greeting.await,
    }
}
