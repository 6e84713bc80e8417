//! One proxy's loop. It knows no algorithm.

mod pace;
mod recovery;

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::num::NonZero;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use allfold_control::explain;
use allfold_control::health::Health;
use allfold_control::net::wire::Cipher;
use allfold_control::net::{Contact, DialMode, Endpoint, EndpointEvent, Socket, is_refusal};
use allfold_cuda::relax_capture_mode;
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec};

pub(super) use self::pace::Pace;
use self::pace::{BRIEF_SLEEP, EAGERNESS, LONG_SLEEP};
use super::failover::{Failover, Way, Wires};
use super::mirror::Mirror;
use super::signals::{NewLinks, Signals, Unconnected};
use super::{Connection, Wire};
use crate::{AbortWord, Direction, Traffic, connector_index};

/// How long the closing proxy of a rank that was stopped waits for a peer that takes nothing. Others wait as for a
/// silent host.
const HASTE: Duration = Duration::from_millis(400);
const CHECK_PERIOD: Duration = Duration::from_millis(100);
/// While a proxy has work, a turn looks at so many of the peers that have had none lately.
const IDLE_PEERS_A_TURN: usize = 16;

/// A rank of another host, and those links to it that share a connection.
struct Peer {
    rank: usize,
    /// The first kind that the links have.
    traffic: Traffic,
    mirror: Mirror,
    /// The number of its wires.
    wires: usize,
    /// Whether it is among the busy, and if so whether it has had work since the last check.
    has_had_work: Option<bool>,
    /// When a connection to it was last given up because it had stalled.
    stalled: Option<Instant>,
    failover: Failover,
    /// Why the data to it has left the own wire, and whether the log has been told.
    detour: Option<(String, bool)>,
    failures_to_receive: usize,
}

/// A socket that has passed the handshake, and the way that its sender has chosen.
type Call = (Socket, Cipher, Way);

pub(super) struct Proxy {
    stripe: usize,
    peers: Vec<Peer>,
    /// Of each peer, by its rank and its traffic.
    places: BTreeMap<(usize, Traffic), usize>,
    /// The places of those that have had work lately, and of the next other to look at.
    busy: Vec<usize>,
    next_idle: usize,
    /// For each lot of buffers. They all have the same ports.
    wires: Vec<Wires>,
    endpoint: Endpoint,
    /// By rank.
    contacts: Vec<Contact>,
    /// The connections of senders whose links this rank has not opened yet.
    early: Vec<((usize, Traffic), Call)>,
    signals: Arc<Signals>,
    abort: AbortWord,
    health: Arc<Health>,
    /// The rank waits for its connections.
    is_awaited: bool,
    pace: Pace,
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

impl Proxy {
    /// The signals must hold its first links.
    pub fn new(
        stripe: usize,
        endpoint: Endpoint,
        contacts: Vec<Contact>,
        signals: Arc<Signals>,
        abort: AbortWord,
        health: Arc<Health>,
        pace: Pace,
    ) -> Self {
        let (peers, places, busy, next_idle, wires, early, is_awaited) = Default::default();
        let mut proxy = Self {
            stripe,
            peers,
            places,
            busy,
            next_idle,
            wires,
            endpoint,
            contacts,
            early,
            signals,
            abort,
            health,
            is_awaited,
            pace,
        };
        proxy.take_new_links(&[]);
        proxy.pace.always_polls |= proxy.waits_for_kernels();
        proxy
    }

    /// As to its ports, any wire stands for all of its way.
    fn wire(&self, way: Way) -> &dyn Wire {
        self.wires[0].get(way)
    }

    pub fn waits_for_kernels(&self) -> bool {
        self.wire(Way::Own).waits_for_kernels()
    }

    pub fn run(self) {
        // By default Linux adds 50 µs to every sleep. If this is refused, so be it.
        _ = rustix::thread::set_current_timer_slack(NonZero::new(1000));
        let Some(context) = self.wire(Way::Own).context() else { return self.run_and_close(Ok(())) };
        // Otherwise the wire's calls would break another thread's capture.
        relax_capture_mode(|| match context.enter() {
            Ok(_entered) => self.run_and_close(Ok(())),
            Err(error) => self.run_and_close(Err(io::Error::other(error))),
        });
    }

    fn run_and_close(mut self, readiness: io::Result<()>) {
        // By the peer's place, as connectors are.
        let mut states = Vec::new();
        if let Err(error) = readiness.and_then(|()| self.serve(&mut states)) {
            let trouble = format!("cannot use the network: {}", explain(&error));
            self.signals.setup().unconnected = Err(trouble.clone());
            if !self.is_awaited {
                self.health.report(trouble);
            }
            // Peers that lost their connections before they had heard of this fault would report one of their own. A
            // plugin's must outlast the rank's kernels.
            while (self.waits_for_kernels() || !self.abort.is_raised())
                && !self.signals.closing.load(Ordering::SeqCst)
            {
                std::thread::sleep(LONG_SLEEP);
            }
        }
        if ![Way::Own, Way::Spare].iter().all(|&way| self.wire(way).can_close()) {
            std::mem::forget((states, self.wires));
        }
    }

    fn serve(&mut self, states: &mut Vec<State>) -> io::Result<()> {
        // With shared connections there is nothing to poll, and a look at one costs no system call.
        let watch = |bell| {
            let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
            epoll::add(&epoll, bell, EventData::new_u64(ENDPOINT), EventFlags::IN).map(|()| epoll)
        };
        let epoll = self.endpoint.bell().descriptor().map(watch).transpose()?;
        let epoll = epoll.as_ref();
        let (mut events, [mut idle_since, mut checked]) = (Vec::with_capacity(64), [Instant::now(); 2]);

        states.resize_with(2 * self.peers.len(), State::default);
        loop {
            // The bell is cleared before all that may have rung it is looked at.
            let mut moved = self.take_events(epoll, &mut events, states)?;
            // Read before the outboxes, so that the last messages are seen.
            let closing = self.signals.closing.load(Ordering::SeqCst);
            let is_woken = self.signals.woken.swap(false, Ordering::SeqCst);
            if is_woken || closing {
                self.take_new_links(states);
            }
            if is_woken {
                (moved, self.pace.has_a_call) = (true, true);
            }
            if states.len() < 2 * self.peers.len() {
                states.resize_with(2 * self.peers.len(), State::default);
                self.answer_early_senders(epoll, states)?;
            }
            let idle = idle_since.elapsed();
            moved |= self.advance(states, closing || idle >= EAGERNESS)?;
            if checked.elapsed() > CHECK_PERIOD {
                self.check(states)?;
                self.forget_idle_peers();
                checked = Instant::now();
            }
            if self.is_awaited && closing {
                return Ok(());
            } else if self.is_awaited {
                let unconnected = self.count_unconnected(states);
                (self.is_awaited, self.signals.setup().unconnected) =
                    (unconnected.is_some(), Ok(unconnected));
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
                if self.abort.is_raised() && idle > HASTE {
                    return Ok(());
                } else if idle > self.health.host_timeout() {
                    return Err(blame(
                        "could not deliver its last data to",
                        self.peers[connector / 2].rank,
                        &ErrorKind::TimedOut.into(),
                    ));
                }
            }
            self.rest(epoll, idle);
        }
    }

    /// Says whether the endpoint had any.
    fn take_events(
        &mut self,
        epoll: Option<&OwnedFd>,
        events: &mut Vec<epoll::Event>,
        states: &mut [State],
    ) -> io::Result<bool> {
        let Some(polled) = epoll else { return self.accept(None, states) };
        rustix::io::retry_on_intr(|| {
            epoll::wait(polled, spare_capacity(events), Some(&Timespec::default()))
        })?;
        let mut moved = false;
        for event in events.drain(..) {
            match (event.data.u64(), states.get_mut(event.data.u64() as usize)) {
                (connector, Some(State::Open { stirred, .. })) => {
                    *stirred = true;
                    self.note_work(connector as usize / 2);
                }
                (ENDPOINT, _) => moved |= self.accept(epoll, states)?,
                _ => {}
            }
        }
        Ok(moved)
    }

    fn take_new_links(&mut self, states: &[State]) {
        let mut setup = self.signals.setup();
        for NewLinks { wires, mirrors, is_awaited } in setup.new.drain(..) {
            for (rank, traffic, mirror) in mirrors {
                let (has_had_work, stalled, failover, detour, failures_to_receive) = Default::default();
                let wires = self.wires.len();
                self.places.insert((rank, traffic), self.peers.len());
                self.peers.push(Peer {
                    rank,
                    traffic,
                    mirror,
                    wires,
                    has_had_work,
                    stalled,
                    failover,
                    detour,
                    failures_to_receive,
                });
            }
            self.wires.push(wires);
            self.is_awaited |= is_awaited;
        }
        if self.is_awaited {
            setup.unconnected = Ok(self.count_unconnected(states));
        }
    }

    fn count_unconnected(&self, states: &[State]) -> Option<Unconnected> {
        Unconnected::sum((0..2 * self.peers.len()).map(|connector| {
            let peer = &self.peers[connector / 2];
            let links = match states.get(connector) {
                Some(State::Open { connection, .. }) => connection.unconnected(),
                _ => peer.mirror.queues(),
            };
            Unconnected { links, peer: peer.rank }
        }))
    }

    fn dial(&mut self, place: usize) -> State {
        let Peer { rank, traffic, ref failover, .. } = self.peers[place];
        let hello = (self.health.rank(), traffic, failover.way);
        self.endpoint.dial(place, &self.contacts[rank], DialMode::Tcp(self.stripe), &hello);
        State::Dialling
    }

    fn note_work(&mut self, place: usize) {
        if self.peers[place].has_had_work.replace(true).is_none() {
            self.busy.push(place);
        }
    }

    fn forget_idle_peers(&mut self) {
        self.busy.retain(|&place| {
            let has_had_work = &mut self.peers[place].has_had_work;
            *has_had_work = (*has_had_work == Some(true)).then_some(false);
            has_had_work.is_some()
        });
    }

    /// Looks at the busy peers, and at `all` others or the next few.
    fn advance(&mut self, states: &mut [State], all: bool) -> io::Result<bool> {
        let mut moved = false;
        for at in 0..self.busy.len() {
            moved |= self.advance_peer(self.busy[at], states)?;
        }
        for _ in 0..self.peers.len().min(if all { usize::MAX } else { IDLE_PEERS_A_TURN }) {
            self.next_idle = self.next_idle.checked_sub(1).unwrap_or(self.peers.len() - 1);
            if self.peers[self.next_idle].has_had_work.is_none() {
                moved |= self.advance_peer(self.next_idle, states)?;
            }
        }
        Ok(moved)
    }

    fn advance_peer(&mut self, place: usize, states: &mut [State]) -> io::Result<bool> {
        let mut moved = false;
        for connector in [Direction::Receive, Direction::Send].map(|it| connector_index(place, it)) {
            let (state, mirror) = (&mut states[connector], &mut self.peers[place].mirror);
            let is_needed = |mirror: &Mirror| self.is_awaited || mirror.has_messages();
            match state {
                State::Open { connection, stirred, .. } => {
                    match connection.advance(
                        mirror,
                        std::mem::take(stirred) || self.endpoint.bell().descriptor().is_none(),
                    ) {
                        Ok(advanced) => moved |= advanced,
                        Err(error) => self.fail(connector, state, error)?,
                    }
                }
                State::Refused(error) if is_needed(mirror) => {
                    return Err(blame("cannot connect to", self.peers[place].rank, error));
                }
                State::Unused if sends(connector) && is_needed(mirror) => *state = self.dial(place),
                _ => {}
            }
        }
        let peer = &mut self.peers[place];
        if peer.mirror.moved[0] > 0 {
            peer.failures_to_receive = 0;
        }
        if peer.mirror.moved != [0; 2] {
            self.health.count(peer.rank, std::mem::take(&mut peer.mirror.moved));
        }
        if moved {
            self.note_work(place);
        }
        Ok(moved)
    }

    fn accept(&mut self, epoll: Option<&OwnedFd>, states: &mut [State]) -> io::Result<bool> {
        match self.endpoint.take() {
            None => return Ok(false),
            Some(EndpointEvent::Dialled { tag, outcome: Err(error) }) if is_refusal(&error) => {
                states[connector_index(tag, Direction::Send)] = State::Refused(error);
            }
            Some(EndpointEvent::Dialled { tag, outcome }) => {
                let (rank, way) = (self.peers[tag].rank, self.peers[tag].failover.way);
                let (socket, reply) = outcome.map_err(|error| blame("cannot connect to", rank, &error))?;
                self.contacts[rank].pin(&socket);
                self.connect(tag, Direction::Send, (socket, reply.into_cipher(), way), epoll, states)?;
            }
            Some(EndpointEvent::Accepted { socket, hello }) => {
                let (rank, traffic, way) = hello.read()?;
                self.early.push(((rank, traffic), (socket, hello.into_cipher(), way)));
                self.answer_early_senders(epoll, states)?;
            }
        }
        Ok(true)
    }

    fn answer_early_senders(&mut self, epoll: Option<&OwnedFd>, states: &mut [State]) -> io::Result<()> {
        for (link, call) in Vec::from_iter(self.early.extract_if(.., |it| self.places.contains_key(&it.0))) {
            self.connect(self.places[&link], Direction::Receive, call, epoll, states)?;
        }
        Ok(())
    }

    fn connect(
        &mut self,
        place: usize,
        direction: Direction,
        (socket, cipher, way): Call,
        epoll: Option<&OwnedFd>,
        states: &mut [State],
    ) -> io::Result<()> {
        let connector = connector_index(place, direction);
        // Its receipts must be final, and nothing more may be written to its slots.
        self.close(place, &mut states[connector]);
        self.note_work(place);
        let flags = EventFlags::IN | EventFlags::OUT | EventFlags::ET;
        epoll.map(|it| epoll::add(it, &socket, EventData::new_u64(connector as u64), flags)).transpose()?;
        let Peer { wires, ref mirror, .. } = self.peers[place];
        match self.wires[wires].get(way).connect(socket, cipher, direction, mirror) {
            Ok(connection) => states[connector] = State::Open { connection, stirred: true, way },
            Err(error) => self.fail(connector, &mut states[connector], error)?,
        }
        Ok(())
    }

    fn rest(&mut self, epoll: Option<&OwnedFd>, idle: Duration) {
        if idle < EAGERNESS {
            return std::thread::yield_now();
        }
        let is_due_soon =
            self.signals.closing.load(Ordering::SeqCst) || self.peers.iter().any(|it| it.detour.is_some());
        let pause =
            self.pace.sleep(idle, &self.health).min(if is_due_soon { LONG_SLEEP } else { Duration::MAX });
        // A brief sleep is not worth the caller's system call.
        self.signals.asleep.store(!self.pace.polls || pause > BRIEF_SLEEP, Ordering::SeqCst);
        if !self.signals.woken.load(Ordering::SeqCst) {
            self.endpoint
                .bell()
                .wait(&mut Vec::from_iter(epoll.map(|it| PollFd::new(it, PollFlags::IN))), pause);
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
