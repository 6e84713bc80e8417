//! Notices that a rank has waited long, and finds out for whom.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::deadlock::{self, find_deadlock};
use super::diagnosis::{RankState, diagnose};
use super::engine::WaitReport;
use super::fault::{Fault, Kind};
use super::shared::Health;
use crate::net::BlockingTask;

const NOTICE_AFTER: Duration = Duration::from_secs(30);
/// The ranks are asked this long before a timeout, because a frozen one makes that take seconds.
const HEAD_START: Duration = Duration::from_secs(1);
/// A rank asks at most so many others for their records. A larger job takes a census too.
const MAX_ASKED: usize = 32;
/// There a rank begins later by this for each binary digit of its number, so that few begin a census at once.
const STAGGER: Duration = Duration::from_millis(100);
/// How often a GPU is asked whether a quiet rank's calls have ended.
const PROBE_PERIOD: Duration = Duration::from_millis(250);
/// A kernel counts as waiting once it has told so for this long, and until it has been silent for the second time.
const STEADY: [Duration; 2] = [Duration::from_millis(50), Duration::from_secs(1)];

pub(super) struct StallDetector {
    health: Arc<Health>,
    progress: u64,
    pub is_busy: bool,
    /// When the progress or `is_busy` last changed, or a kernel was seen in another wait.
    pub since: Instant,
    /// The latest, with the first and the last time of that wait.
    report: Option<(WaitReport, [Instant; 2])>,
    pub reports: u64,
    probed: Instant,
    probe: Option<BlockingTask<bool>>,
    query: Option<BlockingTask<Vec<RankState>>>,
    /// The wait at which the latest query was due.
    queried: Duration,
    /// What to blame once the timeout has passed.
    diagnosis: Option<Fault>,
    has_told: bool,
    /// Whether this rank has begun the census of its latest query.
    pub leads_census: bool,
    deadlock: Option<BlockingTask<Option<Fault>>>,
    /// The wait from which a deadlock is looked for again.
    next_look: Duration,
}

impl StallDetector {
    pub fn new(health: Arc<Health>) -> Self {
        let now = Instant::now();
        Self {
            progress: health.progress(),
            health,
            is_busy: false,
            since: now,
            report: None,
            reports: 0,
            probed: now,
            probe: None,
            query: None,
            queried: Duration::ZERO,
            diagnosis: None,
            has_told: false,
            leads_census: false,
            deadlock: None,
            next_look: Duration::ZERO,
        }
    }

    fn restart(&mut self, is_busy: bool) {
        let (report, reports, deadlock) = (self.report, self.reports, self.deadlock.take());
        *self = Self { is_busy, report, reports, deadlock, ..Self::new(self.health.clone()) };
    }

    fn needs_census(&self) -> bool {
        self.health.membership.processes.len() > MAX_ASKED
    }

    /// The user's timeout, the time between queries, and the wait at which the last before that timeout is due.
    fn schedule(&self) -> [Duration; 3] {
        let timeout = crate::lock(&self.health.timeout).unwrap_or(Duration::MAX);
        let period = NOTICE_AFTER.min(timeout / 2);
        [timeout, period, timeout.saturating_sub(HEAD_START).max(period)]
    }

    fn waits(&self) -> bool {
        self.is_busy && (self.steady_report().is_some() || !self.health.is_in_graph())
    }

    /// Asks other ranks if this one has waited long. Says whether a census must go with that.
    pub fn ask_if_due(&mut self) -> bool {
        self.observe();
        let ([_, period, last], rank) = (self.schedule(), self.health.rank);
        let due = match (self.queried < last, self.has_told) {
            (true, true) => last,
            (true, false) => last.min(self.queried + period),
            (false, _) => self.queried + period,
        };
        let delay = if self.needs_census() { STAGGER * (rank + 1).ilog2() } else { Duration::ZERO };
        let is_due = self.query.is_none()
            && self.diagnosis.is_none()
            && self.since.elapsed() >= due.saturating_add(delay);
        if !self.waits() || !is_due || self.health.membership.processes.len() == 1 {
            return false;
        }
        let (health, ranks) = (self.health.clone(), self.ranks_to_ask());
        let query =
            self.health.node.spawn_blocking(move || health.membership.query(&ranks).unwrap_or_default());
        (self.query, self.queried) = (Some(query), due);
        self.needs_census()
    }

    /// A census judges only the collectives, which leaves the peers of the latest transfers.
    fn ranks_to_ask(&self) -> Vec<usize> {
        if !self.needs_census() {
            return (0..self.health.membership.processes.len()).collect();
        }
        let (recorder, mut ranks) = (crate::lock(&self.health.recorder), BTreeSet::from([self.health.rank]));
        let awaited = self.steady_report().and_then(|it| it.0.queue);
        let queues = awaited.into_iter().chain(recorder.recent.iter().rev().map(|it| it.queue));
        for peer in queues.flat_map(|queue| queue.peer()) {
            ranks.extend((ranks.len() < MAX_ASKED).then_some(peer));
        }
        ranks.into_iter().collect()
    }

    /// Logs the notice, and returns the fault once the user's timeout has passed. `culprits` is those of a census that has ended.
    pub fn conclude(&mut self, culprits: Option<Vec<Fault>>) -> Option<Fault> {
        let ([timeout, period, last], waited) = (self.schedule(), self.since.elapsed());
        let query = self.query.as_ref().filter(|_| culprits.is_some() || !self.needs_census());
        if let Some(states) = query.and_then(|it| it.outcome(Duration::ZERO)) {
            self.query = None;
            let (mut faults, culprits) = (
                diagnose(&self.health.membership.processes, &states, period / 2),
                culprits.unwrap_or_default(),
            );
            faults.retain(|it| {
                culprits.is_empty()
                    || (it.kind != Kind::Stalled && culprits.iter().all(|other| other.ranks != it.ranks))
            });
            let knows_more = faults.iter().any(|it| it.kind != Kind::Stalled);
            let fault = Fault::join(&[culprits, faults].concat())?;
            // The lowest rank that waits speaks for all, and after a census the one that has begun it.
            let rank = self.health.rank;
            let mut lower = states.iter().take(rank).filter_map(RankState::record);
            let speaks = if self.needs_census() {
                self.leads_census || knows_more
            } else {
                !lower.any(|it| it.has_waited(period / 2))
            };
            if !self.has_told && waited < timeout && speaks {
                log::warn!("rank {rank} has waited {:.0} s: {}", waited.as_secs_f64(), fault.text);
            }
            // What a census has found is as old as its query.
            let is_final = if self.needs_census() { self.queried } else { waited } >= last;
            (self.has_told, self.diagnosis) = (true, Some(fault).filter(|_| is_final));
        }
        let is_over = self.waits() && waited >= timeout;
        let fault = self.diagnosis.take_if(|_| is_over)?;
        let text = format!("ALLFOLD_TIMEOUT of {} s has passed: {}", timeout.as_secs_f64(), fault.text);
        Some(Fault { text, ..fault })
    }

    /// Asks all ranks, but the more seldom the longer this one has waited.
    pub fn look_for_deadlock(&mut self) {
        let (health, waited) = (self.health.clone(), self.since.elapsed());
        if self.deadlock.is_none() && waited >= self.next_look {
            self.next_look = waited + (waited / 4).min(NOTICE_AFTER);
            self.deadlock = Some(self.health.node.spawn_blocking(move || {
                let before = health.membership.query_ranks().ok()?;
                std::thread::sleep(deadlock::PAUSE);
                find_deadlock(&[before, health.membership.query_ranks().ok()?])
            }));
        }
    }

    pub fn take_deadlock(&mut self) -> Option<Fault> {
        let found = self.deadlock.as_ref()?.outcome(Duration::ZERO)?;
        self.deadlock = None;
        found
    }

    /// That of a kernel that still waits, and has done so for a while.
    pub fn steady_report(&self) -> Option<(WaitReport, [Instant; 2])> {
        self.report.filter(|&(_, [first, last])| last - first >= STEADY[0] && last.elapsed() < STEADY[1])
    }

    /// Whether a kernel or a thread has waited in a call for a while. A GPU rank is also busy behind other work.
    pub fn is_waiting(&self) -> bool {
        let runs_on = || self.health.engine.is_busy() == Some(true) && self.since.elapsed() >= STEADY[0];
        self.steady_report().is_some() || runs_on()
    }

    /// A kernel that tells of its wait is busy, whatever a probe would say: not every graph has the event.
    fn take(&mut self, report: WaitReport) {
        let (now, progress) = (Instant::now(), |it: WaitReport| (it.collectives, it.other_tasks));
        self.reports += 1;
        let same = self.report.filter(|known| progress(known.0) == progress(report));
        if same.is_none() || !self.is_busy || self.health.progress() != self.progress {
            self.restart(true);
        }
        self.report = Some((report, [same.map_or(now, |known| known.1[0]), now]));
        (self.probe, self.probed) = (None, now);
    }

    pub fn observe(&mut self) {
        let health = self.health.clone();
        if let Some(report) = health.engine.take_wait_report() {
            return self.take(report);
        }
        let Some(is_busy) = health.engine.is_busy() else {
            if health.progress() != self.progress {
                return self.restart(true);
            } else if let Some(probe) = &self.probe {
                match probe.outcome(Duration::ZERO) {
                    Some(is_busy) if is_busy != self.is_busy => self.restart(is_busy),
                    Some(_) => (self.probe, self.probed) = (None, Instant::now()),
                    None => {}
                }
            } else if self.probed.elapsed() > PROBE_PERIOD && (self.is_busy || health.is_in_graph()) {
                self.probe = Some(health.probe());
            }
            return;
        };
        if health.progress() != self.progress || is_busy != self.is_busy {
            self.restart(is_busy);
        }
    }
}
