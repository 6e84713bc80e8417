//! One rank's part in finding faults, as a state machine with no I/O and no clock.
//!
//! A rank *monitors* the ranks 1, 2, 4 and so on places ahead, and the next that is still there: it keeps a connection to
//! each, and judges it by that. Over these connections travel reports of what a rank has called, and statuses and waits,
//! which every rank passes on once.

mod calls;
mod census;
mod kernels;
mod liveness;
mod messages;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use self::census::Census;
pub use self::messages::{Action, Event, Message, Neighbour, Status};
use super::deadlock::{Outcome, Probe};
use super::fault::{Fault, Kind, Process};
use super::flight_recorder::FlightRecorder;
use super::hash_chain::HashChain;
use super::op_counts::{Observation, OpCountReport, OpCounts};
use super::queue::{Describe, Queue};
use super::waits::Waits;

/// How long calls that do not need a rank get to end after it has gone, and news of its leave message gets to arrive.
pub const GRACE: Duration = Duration::from_secs(1);

pub struct FailureDetector {
    rank: usize,
    processes: Arc<[Process]>,
    describe: Describe,
    host_timeout: Duration,
    neighbours: BTreeSet<Neighbour>,
    monitored: BTreeSet<usize>,
    /// Monitored ranks whose connection has broken, and when each is given up.
    missed: BTreeMap<usize, Duration>,
    /// By rank and kind.
    statuses: BTreeMap<(usize, u8), Status>,
    /// With the time from which each counts as lost.
    absent: BTreeMap<usize, Duration>,
    reported: BTreeMap<Queue, u64>,
    /// Each rank's latest report of the collectives, and whether it has been passed on.
    heard: BTreeMap<usize, (HashChain, bool)>,
    waits: Waits,
    census: Option<Census>,
    kernels: Observation,
    op_counts: OpCounts,
    probed: Duration,
    /// The rank has made no collective since the tick before last.
    is_quiet: bool,
    has_disputed: bool,
    /// It becomes the fault when it is due, unless another comes first.
    suspicion: Option<(Duration, Fault)>,
    fault: Option<Fault>,
    actions: Vec<Action>,
}

impl FailureDetector {
    pub fn new(rank: usize, processes: Arc<[Process]>, describe: Describe, host_timeout: Duration) -> Self {
        let ranks = processes.len();
        let distances = (0..usize::BITS).map(|power| 1 << power).take_while(|&distance| distance < ranks);
        let monitored: BTreeSet<_> = distances.map(|distance| (rank + distance) % ranks).collect();
        Self {
            rank,
            processes,
            describe,
            host_timeout,
            neighbours: BTreeSet::new(),
            actions: monitored.iter().copied().map(Action::Dial).collect(),
            monitored,
            missed: BTreeMap::new(),
            statuses: BTreeMap::new(),
            absent: BTreeMap::new(),
            reported: BTreeMap::new(),
            heard: BTreeMap::new(),
            waits: Waits::default(),
            census: None,
            kernels: Observation::default(),
            op_counts: OpCounts::default(),
            probed: Duration::ZERO,
            is_quiet: true,
            has_disputed: false,
            suspicion: None,
            fault: None,
        }
    }

    /// To be called after each of the methods that change anything.
    pub fn take_actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.actions)
    }

    pub fn fault(&self) -> Option<&Fault> {
        self.fault.as_ref()
    }

    /// Whether every dial has had its answer.
    pub fn is_connected(&self) -> bool {
        let is_settled = |&rank: &usize| self.neighbours.contains(&Neighbour { rank, monitored: true });
        self.monitored.iter().all(|rank| is_settled(rank) || self.absent.contains_key(rank))
    }

    /// The ranks that have died or gone.
    pub fn lost(&self, now: Duration) -> Vec<usize> {
        self.absent.iter().filter(|(_, from)| **from <= now).map(|(&rank, _)| rank).collect()
    }

    /// The first time after `now` at which a [tick](Self::tick) may raise a fault that is already known.
    pub fn next_due(&self, now: Duration) -> Option<Duration> {
        let times =
            self.absent.values().chain(self.missed.values()).chain(self.suspicion.as_ref().map(|it| &it.0));
        times.copied().filter(|&due| due > now).min()
    }

    /// What other ranks have reported of their collectives.
    pub fn heard(&self) -> impl Iterator<Item = (usize, &HashChain)> {
        self.heard.iter().map(|(&rank, (chain, _))| (rank, chain))
    }

    pub fn handle(&mut self, now: Duration, event: Event, recorder: &FlightRecorder) {
        match event {
            Event::Connected(neighbour) => {
                self.neighbours.insert(neighbour);
                self.missed.retain(|&rank, _| neighbour != Neighbour { rank, monitored: true });
                // A broken connection may have taken anything with it.
                self.reported.clear();
                self.op_counts.report_again();
                let statuses =
                    self.statuses.iter().map(|(&(rank, _), status)| Message::Status(rank, status.clone()));
                let waits = self.waits.iter().map(|(rank, wait)| Message::Wait(rank, wait.clone()));
                let news = statuses.chain(waits).chain(self.fault.clone().map(Message::Failed));
                self.actions.extend(news.map(|message| Action::Send(neighbour, message)));
                self.repeat_census(now, neighbour);
            }
            Event::Disconnected { neighbour, timed_out } => {
                self.neighbours.remove(&neighbour);
                if neighbour.monitored && !self.absent.contains_key(&neighbour.rank) {
                    self.missed
                        .insert(neighbour.rank, now + if timed_out { GRACE } else { self.host_timeout });
                    self.actions.push(Action::Dial(neighbour.rank));
                }
            }
            Event::Refused(rank) => match self.missed.remove(&rank) {
                Some(_) => self.learn(now, rank, Status::Vanished { with_its_host: false }, recorder),
                // It was never monitored, so its leave message may have gone to ranks that have left since.
                None => _ = self.absent.entry(rank).or_insert(now),
            },
            Event::Received(message) => self.receive(now, message, recorder),
        }
    }

    fn receive(&mut self, now: Duration, message: Message, recorder: &FlightRecorder) {
        let ranks = self.processes.len();
        match message {
            Message::Calls { from, to, .. } if from.max(to.unwrap_or(0)) >= ranks || from == self.rank => {}
            Message::Calls { to: Some(to), .. } if to != self.rank => self.route(to, message),
            Message::Calls { from, to, queue, chain } => {
                self.compare(now, from, queue, &chain, recorder);
                if to.is_none() && self.heard.get(&from).is_none_or(|known| known.0.calls < chain.calls) {
                    self.heard.insert(from, (chain, false));
                    self.relay(recorder);
                }
            }
            Message::OpCount(OpCountReport { from, queue, .. })
            | Message::Probe(Probe { from, queue, .. })
                if from.max(queue.peer().unwrap_or(0)) >= ranks => {}
            Message::OpCount(OpCountReport { queue, .. }) | Message::Probe(Probe { queue, .. })
                if queue.peer().is_some_and(|to| to != self.rank) =>
            {
                self.send(queue.peer(), message)
            }
            Message::OpCount(report) => self.op_counts.hear(report),
            Message::Probe(Probe { hops, .. }) if hops >= ranks => {}
            Message::Probe(probe) => match probe.arrive(self.rank, &self.kernels) {
                Some(Outcome::Forward(probe)) => self.send(probe.queue.peer(), Message::Probe(probe)),
                Some(Outcome::Circle) => self.actions.push(Action::CheckDeadlock),
                None => {}
            },
            Message::Status(rank, _) | Message::Wait(rank, _) if rank >= ranks => {}
            Message::Wait(rank, wait) => self.note_wait(now, rank, wait),
            Message::Status(rank, status) => self.learn(now, rank, status, recorder),
            Message::Census { from, round, waiter } => _ = self.take_census(now, from, round, waiter),
            Message::Culprit(round, fault) => self.note_culprit(round, fault),
            Message::Failed(fault) => self.fail(fault),
        }
    }

    pub fn tick(&mut self, now: Duration, recorder: &FlightRecorder) {
        self.report_calls(recorder);
        let leavers: Vec<_> =
            self.statuses.keys().filter(|key| key.1 == Status::LEFT).map(|key| key.0).collect();
        leavers.into_iter().for_each(|rank| self.check_leaver(now, rank, recorder));
        self.check_liveness(now, recorder);
        self.name_silent_ranks(now);
    }

    /// The rank has done all its work, or its process exits.
    pub fn close(&mut self, now: Duration, recorder: &FlightRecorder) {
        self.leave(now, recorder);
        self.act_on_suspicion(Duration::MAX);
        let (chain, op_count) =
            (&recorder.chains[&Queue::Collectives], self.kernels.latest(Queue::Collectives));
        self.learn(now, self.rank, Status::Gone { collectives: chain.calls.max(op_count.calls) }, recorder);
    }

    pub fn suspect(&mut self, due: Duration, fault: Fault) {
        if self.suspicion.as_ref().is_none_or(|known| due < known.0) {
            self.suspicion = Some((due, fault));
        }
    }

    fn act_on_suspicion(&mut self, now: Duration) {
        if let Some((_, fault)) = self.suspicion.take_if(|(due, _)| *due <= now) {
            self.fail(self.clash().unwrap_or(fault));
        }
    }

    /// Fails every rank, unless there has been a fault before.
    pub fn fail(&mut self, fault: Fault) {
        if self.fault.is_none() {
            // Whoever the error calls dead is lost, even if news of that has come only just now, or not yet.
            let is_death = matches!(fault.kind, Kind::Dead | Kind::Unreachable);
            let dead = fault.ranks.iter().filter(|&&rank| is_death && rank < self.processes.len());
            self.absent.extend(dead.map(|&rank| (rank, Duration::ZERO)));
            self.tell_all(Message::Failed(fault.clone()));
            self.actions.push(Action::Fail(self.fault.insert(fault).clone()));
        }
    }

    fn send(&mut self, to: Option<usize>, message: Message) {
        match to {
            Some(to) => self.route(to, message),
            None => self.tell_all(message),
        }
    }

    /// Each hop at least halves the distance that is left.
    fn route(&mut self, to: usize, message: Message) {
        let distance = |from: usize| (to + self.processes.len() - from) % self.processes.len();
        let neighbours =
            self.neighbours.iter().filter(|neighbour| distance(neighbour.rank) < distance(self.rank));
        self.actions.extend(
            neighbours
                .min_by_key(|neighbour| distance(neighbour.rank))
                .map(|&neighbour| Action::Send(neighbour, message)),
        );
    }

    fn tell_all(&mut self, message: Message) {
        self.actions
            .extend(self.neighbours.iter().map(|&neighbour| Action::Send(neighbour, message.clone())));
    }
}
