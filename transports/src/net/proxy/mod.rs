//! One proxy's loop. It knows no algorithm.

mod calls;
mod pace;
mod peers;
mod recovery;

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::num::NonZero;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use allfold_control::explain;
use allfold_control::health::Health;
use allfold_control::net::{Contact, Endpoint};
use allfold_cuda::relax_capture_mode;
use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};

use self::calls::Call;
pub(super) use self::pace::Pace;
use self::pace::{EAGERNESS, LONG_SLEEP};
use self::peers::Peer;
use super::collnet::Reducer;
use super::failover::{Way, Wires};
use super::links::Links;
use super::signals::{IS_EXITING, Signals};
use super::{Connection, Wire};
use crate::{AbortWord, Direction, Traffic, connector_index};

/// How long the closing proxy of a rank that was stopped waits for a peer that takes nothing. Others wait as for a
/// silent host.
const HASTE: Duration = Duration::from_millis(400);
const CHECK_PERIOD: Duration = Duration::from_millis(100);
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
    reducer: Option<Reducer>,
    endpoint: Endpoint,
    /// By rank.
    contacts: Vec<Contact>,
    /// The connections of senders whose links this rank has not opened yet.
    early: Vec<((usize, Traffic), Call)>,
    signals: Arc<Signals>,
    links: Weak<Mutex<Links>>,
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
        (signals, links): (Arc<Signals>, Weak<Mutex<Links>>),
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
            reducer: None,
            endpoint,
            contacts,
            early,
            signals,
            links,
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
        // To close its group may wait for kernels, and a process may exit while one waits.
        if IS_EXITING.load(Ordering::SeqCst) {
            std::mem::forget(self.reducer.take());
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
            self.open_services()?;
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
}

fn sends(connector: usize) -> bool {
    connector == connector_index(connector / 2, Direction::Send)
}

fn blame(what: &str, peer: usize, error: &io::Error) -> io::Error {
    io::Error::other(format!("{what} rank {peer}: {}", explain(error)))
}
