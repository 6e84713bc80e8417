//! Notices that a rank has waited long, and finds out for whom.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::fault::Fault;
use super::verdict::{Account, judge};
use super::{Health, Sighting};
use crate::node::Errand;

const NOTICE_AFTER: Duration = Duration::from_secs(30);
/// How often a GPU is asked whether a quiet rank's calls have ended.
const PROBE_PERIOD: Duration = Duration::from_millis(250);
/// A kernel counts as waiting once it has told so for this long, and until it has been silent for the second time.
const STEADY: [Duration; 2] = [Duration::from_millis(50), Duration::from_secs(1)];

pub(super) struct Vigil {
    health: Arc<Health>,
    pulse: u64,
    pub is_busy: bool,
    /// When the pulse or `is_busy` last changed, or a kernel was seen in another wait.
    pub since: Instant,
    /// The latest, with the first and the last time of that wait.
    sighting: Option<(Sighting, [Instant; 2])>,
    probed: Instant,
    probe: Option<Errand<bool>>,
    /// With the wait at which it started.
    inquiry: Option<(Duration, Errand<Vec<Account>>)>,
    inquired: Duration,
    has_told: bool,
}

impl Vigil {
    pub fn new(health: Arc<Health>) -> Self {
        let now = Instant::now();
        Self {
            pulse: health.pulse(),
            health,
            is_busy: false,
            since: now,
            sighting: None,
            probed: now,
            probe: None,
            inquiry: None,
            inquired: Duration::ZERO,
            has_told: false,
        }
    }

    fn restart(&mut self, is_busy: bool) {
        *self = Self { is_busy, sighting: self.sighting, ..Self::new(self.health.clone()) };
    }

    /// Logs the notice, and returns the fault once the user's timeout has passed.
    pub fn tick(&mut self) -> Option<Fault> {
        self.observe();
        let timeout = self.health.options.timeout.unwrap_or(Duration::MAX);
        let (period, waited) = (NOTICE_AFTER.min(timeout / 2), self.since.elapsed());
        let due = if self.has_told { timeout.max(self.inquired + period) } else { self.inquired + period };
        let due = if self.inquired < timeout { due.min(timeout) } else { due };
        let is_due = self.inquiry.is_none() && waited >= due && self.health.roster.processes.len() > 1;
        if self.is_busy && is_due && (self.steady_sighting().is_some() || !self.health.is_in_graph()) {
            let health = self.health.clone();
            let census = self.health.node.errand(move || health.roster.census().unwrap_or_default());
            (self.inquiry, self.inquired) = (Some((waited, census)), due);
        }

        let accounts = self.inquiry.as_ref()?.1.outcome(Duration::ZERO)?;
        let (waited, rank) = (self.inquiry.take()?.0, self.health.rank);
        let fault = Fault::join(&judge(&self.health.roster.processes, &accounts, period / 2))?;
        if waited >= timeout {
            let text = format!("ALLFOLD_TIMEOUT of {} s has passed: {}", timeout.as_secs_f64(), fault.text);
            return Some(Fault { text, ..fault });
        }
        // The lowest rank that waits speaks for all.
        if !accounts.iter().take(rank).filter_map(Account::record).any(|it| it.has_waited(period / 2)) {
            log::warn!("rank {rank} has waited {:.0} s: {}", waited.as_secs_f64(), fault.text);
        }
        self.has_told = true;
        None
    }

    /// That of a kernel that still waits, and has done so for a while.
    pub fn steady_sighting(&self) -> Option<Sighting> {
        let (sighting, [first, last]) = self.sighting?;
        (last - first >= STEADY[0] && last.elapsed() < STEADY[1]).then_some(sighting)
    }

    /// A kernel that tells of its wait is busy, whatever a probe would say: not every graph has the event.
    fn sight(&mut self, sighting: Sighting) {
        let (now, progress) = (Instant::now(), |it: Sighting| (it.collectives, it.other_tasks));
        let same = self.sighting.filter(|known| progress(known.0) == progress(sighting));
        if same.is_none() || !self.is_busy || self.health.pulse() != self.pulse {
            self.restart(true);
        }
        self.sighting = Some((sighting, [same.map_or(now, |known| known.1[0]), now]));
        (self.probe, self.probed) = (None, now);
    }

    pub fn observe(&mut self) {
        let health = self.health.clone();
        if let Some(sighting) = health.engine.take_sighting() {
            return self.sight(sighting);
        }
        let Some(is_busy) = health.engine.is_busy() else {
            if health.pulse() != self.pulse {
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
        if health.pulse() != self.pulse || is_busy != self.is_busy {
            self.restart(is_busy);
        }
    }
}
