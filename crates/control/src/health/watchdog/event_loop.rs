//! Drives a rank's failure detector and stall detector with real sockets and a clock.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};

use super::snapshot;
use crate::health::failure_detector::{Action, Event, FailureDetector, GRACE, Neighbour};
use crate::health::fault::{Fault, Kind};
use crate::health::membership::Request;
use crate::health::op_counts::Observation;
use crate::health::queue::Queue;
use crate::health::record::Record;
use crate::health::shared::{Health, Options};
use crate::health::stall_detector::StallDetector;
use crate::lock;
use crate::net::wire::FramedSocket;
use crate::net::{
    Contact, DialMode, Endpoint, EndpointEvent, explain, is_refusal, is_silence, time_out_when_silent,
};

pub(super) const TICK: Duration = Duration::from_millis(100);
/// After so long with no call and no message nothing is due any more, and the watchdog stops ticking.
const QUIET: Duration = Duration::from_secs(3);
const LONGEST_REST: Duration = Duration::from_secs(60);
/// How long the watchdog waits for the GPU, and at its end for its neighbours.
const PATIENCE: Duration = Duration::from_millis(200);
/// How long an error is held back for its flight record. With the longest grace it is still within the 2 s that are promised.
const SAVING: Duration = Duration::from_millis(400);
/// A neighbour that has this many bytes to take gets no more reports.
const BACKLOG: usize = 1 << 20;

pub(super) struct EventLoop {
    health: Arc<Health>,
    detector: FailureDetector,
    stalls: StallDetector,
    endpoint: Endpoint,
    /// Narrowed to the address that has worked.
    contacts: Vec<Contact>,
    sockets: BTreeMap<Neighbour, FramedSocket>,
    answers: Vec<FramedSocket>,
    start: Instant,
    has_left: bool,
    /// When it has last heard of anything.
    stirred: Instant,
}

impl EventLoop {
    pub fn new(health: Arc<Health>, endpoint: Endpoint) -> Self {
        let Health { rank, ref membership, ref options, .. } = *health;
        Self {
            detector: FailureDetector::new(
                rank,
                membership.processes.clone(),
                options.describe,
                options.host_timeout,
            ),
            stalls: StallDetector::new(health.clone()),
            endpoint: endpoint.persistent(options.host_timeout + 2 * GRACE),
            contacts: membership.contacts.clone(),
            sockets: BTreeMap::new(),
            answers: Vec::new(),
            start: Instant::now(),
            has_left: false,
            stirred: Instant::now(),
            health,
        }
    }

    pub fn run(mut self) {
        let (mut ticked, mut beats) = (Duration::ZERO, 0);
        while !self.health.closing.load(Ordering::Acquire) {
            if self.start.elapsed() >= self.next_tick(ticked) {
                (ticked, beats) = (self.start.elapsed(), self.health.beats());
                self.tick();
            }
            self.act();
            if self.detector.is_connected() {
                self.health.announce_connected();
            }
            let rests = self.may_rest();
            self.health.set_resting(rests.then_some(beats));
            self.listen(if rests {
                LONGEST_REST
            } else {
                self.next_tick(ticked).saturating_sub(self.start.elapsed())
            });
        }
        self.close();
    }

    /// The library never sees a graph being launched, so a rank that has one must be watched all the time.
    fn may_rest(&self) -> bool {
        self.stirred.max(self.stalls.since).elapsed() > QUIET
            && !(self.stalls.is_busy || self.has_left || self.health.is_in_graph())
            && (self.answers.is_empty() && self.health.trouble.get().is_none())
            && (self.detector.fault().is_none() && self.detector.next_due(self.start.elapsed()).is_none())
    }

    /// A fault is raised when its grace ends, and not up to a tick later: most of the time that is promised has gone by then.
    fn next_tick(&self, last: Duration) -> Duration {
        self.detector.next_due(last).unwrap_or(Duration::MAX).min(last + TICK)
    }

    fn tick(&mut self) {
        self.take_reports();
        if self.detector.fault().is_none() {
            self.look_for_late_ranks();
        }
        if let Some(fault) = self.stalls.take_deadlock() {
            self.detector.suspect(self.start.elapsed() + GRACE / 4, fault);
        }
        self.observe();
        self.health.is_busy.store(self.stalls.is_busy && self.detector.fault().is_none(), Ordering::Relaxed);
        self.health.engine.tick(false);
        let (now, recorder) = (self.start.elapsed(), lock(&self.health.recorder));
        if self.health.engine.has_stopped() && !std::mem::replace(&mut self.has_left, true) {
            self.detector.leave(now, &recorder);
        }
        self.detector.tick(now, &recorder);
    }

    fn look_for_late_ranks(&mut self) {
        let now = self.start.elapsed();
        if self.stalls.ask_if_due() {
            let record = self.record();
            self.stalls.leads_census = self.detector.begin_census(now, record);
        }
        if let Some(fault) = self.stalls.conclude(self.detector.culprits(now)) {
            self.detector.fail(fault);
        }
    }

    /// Tells the failure detector what the kernels have told, and the process's other watchdogs of a wait.
    fn observe(&mut self) {
        let (health, is_sound) = (&self.health, self.detector.fault().is_none());
        let times = self.stalls.steady_report().map(|(_, times)| times.map(|time| time - self.start));
        let wait = snapshot::wait(health, &self.stalls).zip(times);
        let queues: Vec<_> = lock(&health.recorder).chains.keys().copied().collect();
        let histories = queues.into_iter().map(|queue| (queue, health.engine.history(queue))).collect();

        let recorder = lock(&health.recorder);
        let last =
            || recorder.recent.back().map(|it| it.queue.describe(it.signature, health.options.describe));
        let call = || wait.as_ref().and_then(|it| it.0.call.clone()).or_else(last);
        *lock(&health.waiting) = self.stalls.is_waiting().then(call).flatten();
        if is_sound {
            self.detector.observe(self.start.elapsed(), Observation { wait, histories }, &recorder);
        }
    }

    /// What a rank sees by itself often follows from a fault elsewhere, so news of that gets a head start.
    fn take_reports(&mut self) {
        let (now, process) = (self.start.elapsed(), &self.health.membership.processes[self.health.rank]);
        if let Some(why) = self.health.engine.interruption() {
            let fault = process.blame(Kind::Left, format!("has stopped in the middle of a call: {why}"));
            self.detector.suspect(now + GRACE, fault);
        }
        if let Some([own, other]) = self.health.engine.clash() {
            let (recorder, Options { describe, digest, .. }) =
                (lock(&self.health.recorder), &self.health.options);
            let name = |wanted| {
                let mut calls = recorder.known_calls();
                Some(describe(calls.find(|it| it.0 == Queue::Collectives && digest(it.1) == wanted)?.1))
            };
            // With equal digests it is the calls before that differ.
            self.detector.refuse(now, name(own).filter(|_| own != other), name(other), &recorder);
        }
        if let Some(owner) =
            self.health.engine.closed_window().and_then(|it| self.health.membership.processes.get(it))
        {
            let what = format!("has aborted or left, so rank {} cannot reach its windows", self.health.rank);
            self.detector.suspect(now + GRACE + GRACE / 4, owner.blame(Kind::Left, what));
        }
        if let Some((time, trouble)) = self.health.trouble.get() {
            let since = time.saturating_duration_since(self.start);
            self.detector.suspect(since + GRACE + GRACE / 2, process.blame(Kind::Broken, trouble));
        }
    }

    fn close(mut self) {
        self.take_reports();
        if !self.has_finished() {
            let process = &self.health.membership.processes[self.health.rank];
            self.detector
                .suspect(Duration::MAX, process.blame(Kind::Left, "has exited in the middle of a call"));
        }
        self.observe();
        self.detector.close(self.start.elapsed(), &lock(&self.health.recorder));
        self.act();
        self.health.engine.tick(true);
        // To close a socket with unread bytes would reset it, and could lose the leave message.
        let start = Instant::now();
        while !self.sockets.is_empty() && start.elapsed() < PATIENCE {
            self.sockets.values().filter(|socket| socket.backlog() == 0).for_each(FramedSocket::shut);
            self.listen(PATIENCE / 10);
            self.act();
        }
        // A monitor whose call was accepted, and that then hears nothing, would take the rank for dead.
        self.endpoint.stop_accepting();
        self.listen(Duration::ZERO);
        self.act();
    }

    /// Only a process that exits closes a watchdog with calls under way.
    fn has_finished(&self) -> bool {
        let start = Instant::now();
        while start.elapsed() < PATIENCE {
            if self.health.engine.is_busy().or_else(|| self.health.probe().outcome(PATIENCE)) != Some(true) {
                return true;
            }
            std::thread::sleep(PATIENCE / 20);
        }
        false
    }

    fn handle(&mut self, event: Event) {
        self.stirred = Instant::now();
        self.detector.handle(self.start.elapsed(), event, &lock(&self.health.recorder));
    }

    fn listen(&mut self, longest: Duration) {
        let flags = |socket: &FramedSocket| {
            if socket.backlog() > 0 { PollFlags::IN | PollFlags::OUT } else { PollFlags::IN }
        };
        let bell = self.endpoint.bell();
        let own = self.sockets.values().filter(|_| bell.descriptor().is_some());
        let mut polled = Vec::from_iter(own.map(|socket| PollFd::new(socket, flags(socket))));
        bell.wait(&mut polled, longest);
        let may_be_ready = |&(at, _): &(usize, _)| polled.get(at).is_none_or(|it| !it.revents().is_empty());
        let ready =
            Vec::from_iter(self.sockets.keys().copied().enumerate().filter(may_be_ready).map(|it| it.1));
        // This clears the bell, which a shared socket may ring again while the others are read.
        let events = Vec::from_iter(std::iter::from_fn(|| self.endpoint.take()));
        ready.into_iter().for_each(|neighbour| self.read_socket(neighbour));
        events.into_iter().for_each(|event| self.handle_endpoint(event));
    }

    fn read_socket(&mut self, neighbour: Neighbour) {
        while let Some(socket) = self.sockets.get_mut(&neighbour) {
            match socket.receive() {
                Ok(Some(message)) => self.handle(Event::Received(message)),
                Ok(None) => break,
                Err(error) => {
                    self.sockets.remove(&neighbour);
                    self.handle(Event::Disconnected { neighbour, timed_out: is_silence(error.kind()) });
                }
            }
        }
    }

    fn handle_endpoint(&mut self, event: EndpointEvent) {
        match event {
            EndpointEvent::Dialled { tag: rank, outcome: Ok((socket, reply)) } => {
                self.contacts[rank].pin(&socket);
                self.add_neighbour(
                    Neighbour { rank, monitored: true },
                    FramedSocket::new(socket, reply.into_cipher()),
                );
            }
            EndpointEvent::Dialled { tag: rank, outcome: Err(error) } if is_refusal(&error) => {
                self.handle(Event::Refused(rank))
            }
            EndpointEvent::Dialled { tag: rank, outcome: Err(error) } => {
                self.health.report(format!("cannot connect to rank {rank}: {}", explain(&error)))
            }
            EndpointEvent::Accepted { socket, hello } => match hello.read() {
                Ok(Request::Monitor(rank)) if rank < self.contacts.len() => self.add_neighbour(
                    Neighbour { rank, monitored: false },
                    FramedSocket::new(socket, hello.into_cipher()),
                ),
                Ok(Request::Record) => {
                    let mut socket = FramedSocket::new(socket, hello.into_cipher());
                    socket.push(&Record { processes: Arc::default(), ..self.record() });
                    self.answers.push(socket);
                }
                _ => {}
            },
        }
    }

    fn add_neighbour(&mut self, neighbour: Neighbour, socket: FramedSocket) {
        // It fails within a host, where nothing falls silent.
        _ = time_out_when_silent(&socket, self.health.options.host_timeout);
        self.sockets.insert(neighbour, socket);
        self.handle(Event::Connected(neighbour));
        self.read_socket(neighbour);
    }

    fn act(&mut self) {
        let (mut failure, mut actions) = (None, self.detector.take_actions());
        if actions.iter().any(|it| matches!(it, Action::JudgeSelf)) {
            let record = self.record();
            self.detector.judge(&record);
            actions.extend(self.detector.take_actions());
        }
        for action in actions {
            match action {
                Action::JudgeSelf => {}
                Action::Dial(_) if self.health.closing.load(Ordering::Relaxed) => {}
                Action::Dial(rank) => self.endpoint.dial(
                    rank,
                    &self.contacts[rank],
                    DialMode::Nearest,
                    &Request::Monitor(self.health.rank),
                ),
                Action::Send(neighbour, message) => {
                    if let Some(socket) = self.sockets.get_mut(&neighbour)
                        && (socket.backlog() < BACKLOG || !message.is_repeated())
                    {
                        socket.push(&message);
                    }
                }
                Action::CheckDeadlock => self.stalls.look_for_deadlock(),
                Action::Fail(fault) => failure = Some(fault),
            }
        }
        self.sockets.values_mut().for_each(FramedSocket::flush);
        self.answers.iter_mut().for_each(FramedSocket::flush);
        self.answers.retain(|socket| socket.backlog() > 0);
        *lock(&self.health.lost) = self.detector.lost(self.start.elapsed());
        failure.into_iter().for_each(|fault| self.fail(&fault));
    }

    /// The record is saved first, since the program may exit as soon as it sees the error.
    fn fail(&mut self, fault: &Fault) {
        let folder = self.health.options.records.clone().filter(|_| !self.health.engine.was_told_to_stop());
        let saving = folder.map(|folder| {
            let record = self.record();
            let save = move || record.save(&folder).map_err(|error| in_folder(&folder, &error));
            self.health.node.spawn_blocking(save)
        });
        self.health.engine.fail(fault, saving.and_then(|saving| saving.outcome(SAVING)));
    }

    fn record(&mut self) -> Record {
        self.stalls.observe();
        snapshot::record(&self.health, &self.stalls, &self.detector)
    }
}

fn in_folder(folder: &std::path::Path, error: &io::Error) -> io::Error {
    io::Error::other(format!("{}: {}", folder.display(), explain(error)))
}
