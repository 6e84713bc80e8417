//! One proxy's loop. It knows no algorithm.
//!
//! A kernel cannot wake a thread, and the library never sees a graph being launched. So an idle proxy still
//! looks at its outboxes, ever more rarely: it is late by a 64th of the time for which it has been idle.

mod recovery;

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use allfold_control::explain;
use allfold_control::health::Health;
use allfold_control::net::{Contact, DialMode, Endpoint, EndpointEvent, is_refusal};
use allfold_cuda::relax_capture_mode;
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::Connection;
use super::failover::{Failover, Way, Wires};
use super::mirror::Mirror;
use super::signals::{Signals, Unconnected};
use crate::{AbortWord, Direction, connector_index};

/// How long a proxy goes on without sleeping after its last work.
const EAGERNESS: Duration = Duration::from_micros(200);
const LONGEST_SLEEP: Duration = Duration::from_millis(20);
/// How long the closing proxy of a rank that was stopped waits for a peer that takes nothing. Others wait as for a
/// silent host.
const HASTE: Duration = Duration::from_millis(400);
const CHECK_PERIOD: Duration = Duration::from_millis(100);

pub(super) struct Peer {
    pub rank: usize,
    contact: Contact,
    pub mirror: Mirror,
    /// When a connection to it was last given up because it had stalled.
    stalled: Option<Instant>,
    failover: Failover,
    /// Why the data to it has left the own wire, and whether the log has been told.
    detour: Option<(String, bool)>,
    failures_to_receive: usize,
}

impl Peer {
    pub fn new(rank: usize, contact: Contact, mirror: Mirror) -> Self {
        let (stalled, failover, detour, failures_to_receive) = Default::default();
        Self { rank, contact, mirror, stalled, failover, detour, failures_to_receive }
    }
}

pub(super) struct Proxy {
    pub rank: usize,
    pub stripe: usize,
    pub peers: Vec<Peer>,
    pub wires: Wires,
    pub endpoint: Endpoint,
    pub signals: Arc<Signals>,
    pub abort: AbortWord,
    pub health: Arc<Health>,
    /// Init waits for its connections.
    pub is_starting: bool,
}

#[derive(Default)]
enum State {
    #[default]
    Unused,
    Dialling,
    /// It dials at the next check.
    Paused,
    /// The peer's proxy has ended. That is a fault only if there is more to send.
    Refused(io::Error),
    Open {
        connection: Box<dyn Connection>,
        stirred: bool,
        way: Way,
    },
}

const ENDPOINT: u64 = u64::MAX;
const BELL: u64 = u64::MAX - 1;

impl Proxy {
    pub fn run(self) {
        let Some(context) = self.wires.own.context() else { return self.run_and_close(Ok(())) };
        // Otherwise the wire's calls would break another thread's capture.
        relax_capture_mode(|| match context.enter() {
            Ok(_entered) => self.run_and_close(Ok(())),
            Err(error) => self.run_and_close(Err(io::Error::other(error))),
        });
    }

    fn run_and_close(mut self, readiness: io::Result<()>) {
        // By the peer's place, as connectors are.
        let mut states: Vec<State> = (0..2 * self.peers.len()).map(|_| State::Unused).collect();
        if let Err(error) = readiness.and_then(|()| self.serve(&mut states)) {
            let trouble = format!("cannot use the network: {}", explain(&error));
            match self.is_starting {
                true => *self.signals.startup() = Err(trouble),
                false => self.health.report(trouble),
            }
            // Peers that lost their connections before they had heard of this fault would report one of their own. A
            // plugin's must outlast the rank's kernels.
            while (self.wires.own.connects_at_init() || !self.abort.is_raised())
                && !self.signals.closing.load(Ordering::SeqCst)
            {
                std::thread::sleep(LONGEST_SLEEP);
            }
        }
        if ![Way::Own, Way::Spare].iter().all(|&way| self.wires.get(way).can_close()) {
            std::mem::forget((states, self.wires));
        }
    }

    fn serve(&mut self, states: &mut [State]) -> io::Result<()> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        epoll::add(&epoll, &self.endpoint, EventData::new_u64(ENDPOINT), EventFlags::IN)?;
        epoll::add(&epoll, &self.signals.bell, EventData::new_u64(BELL), EventFlags::IN | EventFlags::ET)?;
        let (mut events, mut idle_since, mut checked) =
            (Vec::with_capacity(64), Instant::now(), Instant::now());

        loop {
            // Read first, so that the last messages are seen.
            let closing = self.signals.closing.load(Ordering::SeqCst);
            let mut moved = self.signals.woken.swap(false, Ordering::SeqCst);
            rustix::io::retry_on_intr(|| {
                epoll::wait(&epoll, spare_capacity(&mut events), Some(&Timespec::default()))
            })?;
            for event in events.drain(..) {
                match (event.data.u64(), states.get_mut(event.data.u64() as usize)) {
                    (_, Some(State::Open { stirred, .. })) => *stirred = true,
                    (ENDPOINT, _) => moved |= self.accept(&epoll, states)?,
                    _ => {}
                }
            }
            moved |= self.advance(states)?;
            if checked.elapsed() > CHECK_PERIOD {
                self.check(states)?;
                checked = Instant::now();
            }
            if self.is_starting && closing {
                return Ok(());
            } else if self.is_starting {
                self.tell_startup(states);
            }

            let unfinished = |state: &mut State| match state {
                State::Open { connection, .. } => !connection.finish(),
                state => matches!(state, State::Dialling | State::Paused),
            };
            if moved {
                idle_since = Instant::now();
                continue;
            } else if closing {
                let awaited = states.iter_mut().map(unfinished).enumerate().filter(|it| it.1).last();
                let Some((connector, _)) = awaited else { return Ok(()) };
                if self.abort.is_raised() && idle_since.elapsed() > HASTE {
                    return Ok(());
                } else if idle_since.elapsed() > self.health.host_timeout() {
                    return Err(blame(
                        "could not deliver its last data to",
                        self.peers[connector / 2].rank,
                        &ErrorKind::TimedOut.into(),
                    ));
                }
            }
            self.rest(&epoll, idle_since.elapsed());
        }
    }

    fn tell_startup(&mut self, states: &[State]) {
        let by_connector = states.iter().enumerate().map(|(connector, state)| {
            let peer = &self.peers[connector / 2];
            let links = match state {
                State::Open { connection, .. } => connection.unconnected(),
                _ => peer.mirror.queues(),
            };
            Unconnected { links, peer: peer.rank }
        });
        let unconnected = Unconnected::sum(by_connector);
        self.is_starting = unconnected.is_some();
        *self.signals.startup() = Ok(unconnected);
    }

    fn dial(&mut self, place: usize) -> State {
        let Peer { contact, failover, .. } = &self.peers[place];
        self.endpoint.dial(place, contact, DialMode::Tcp(self.stripe), &(self.rank, failover.way));
        State::Dialling
    }

    fn advance(&mut self, states: &mut [State]) -> io::Result<bool> {
        let mut moved = false;
        for (connector, state) in states.iter_mut().enumerate() {
            let mirror = &mut self.peers[connector / 2].mirror;
            let is_needed =
                |mirror: &Mirror| (self.is_starting && mirror.queues() > 0) || mirror.has_messages();
            match state {
                State::Open { connection, stirred, .. } => {
                    match connection.advance(mirror, std::mem::take(stirred)) {
                        Ok(advanced) => moved |= advanced,
                        Err(error) => self.fail(connector, state, error)?,
                    }
                }
                State::Refused(error) if is_needed(mirror) => {
                    return Err(blame("cannot connect to", self.peers[connector / 2].rank, error));
                }
                State::Unused if sends(connector) && is_needed(mirror) => *state = self.dial(connector / 2),
                _ => {}
            }
            let peer = &mut self.peers[connector / 2];
            if peer.mirror.moved[0] > 0 {
                peer.failures_to_receive = 0;
            }
            if peer.mirror.moved != [0; 2] {
                self.health.count(peer.rank, std::mem::take(&mut peer.mirror.moved));
            }
        }
        Ok(moved)
    }

    fn accept(&mut self, epoll: &OwnedFd, states: &mut [State]) -> io::Result<bool> {
        let (place, direction, way, (socket, hello)) = match self.endpoint.take() {
            None => return Ok(false),
            Some(EndpointEvent::Dialled { tag, outcome: Err(error) }) if is_refusal(&error) => {
                states[connector_index(tag, Direction::Send)] = State::Refused(error);
                return Ok(true);
            }
            Some(EndpointEvent::Dialled { tag, outcome }) => {
                let peer = &mut self.peers[tag];
                let call = outcome.map_err(|error| blame("cannot connect to", peer.rank, &error))?;
                peer.contact.pin(&call.0);
                (tag, Direction::Send, peer.failover.way, call)
            }
            Some(EndpointEvent::Accepted { socket, hello }) => {
                let find = |(rank, way): (usize, Way)| {
                    Some((self.peers.iter().position(|peer| peer.rank == rank)?, way))
                };
                let (place, way) = hello
                    .read()
                    .ok()
                    .and_then(find)
                    .ok_or_else(|| io::Error::other("a caller is no remote rank"))?;
                (place, Direction::Receive, way, (socket, hello))
            }
        };
        let connector = connector_index(place, direction);
        // Its receipts must be final, and nothing more may be written to its slots.
        self.close(place, &mut states[connector]);
        let flags = EventFlags::IN | EventFlags::OUT | EventFlags::ET;
        epoll::add(epoll, &socket, EventData::new_u64(connector as u64), flags)?;
        match self.wires.get(way).connect(socket, hello.into_cipher(), direction, &self.peers[place].mirror) {
            Ok(connection) => states[connector] = State::Open { connection, stirred: true, way },
            Err(error) => self.fail(connector, &mut states[connector], error)?,
        }
        Ok(true)
    }

    fn rest(&self, epoll: &OwnedFd, idle: Duration) {
        if idle < EAGERNESS {
            return std::thread::yield_now();
        }
        self.signals.asleep.store(true, Ordering::SeqCst);
        if !self.signals.woken.load(Ordering::SeqCst) {
            let pause = Timespec::try_from(LONGEST_SLEEP.min(idle / 64)).expect("a short time");
            _ = poll(&mut [PollFd::from_borrowed_fd(epoll.as_fd(), PollFlags::IN)], Some(&pause));
        }
        self.signals.asleep.store(false, Ordering::SeqCst);
    }
}

fn sends(connector: usize) -> bool {
    connector == connector_index(connector / 2, Direction::Send)
}

fn blame(what: &str, peer: usize, error: &io::Error) -> io::Error {
    io::Error::other(format!("{what} rank {peer}: {}", explain(error)))
}
