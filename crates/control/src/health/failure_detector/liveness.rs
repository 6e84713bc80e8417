//! Keeps track of the ranks that have left or died.

use std::time::Duration;

use super::{Action, FailureDetector, GRACE, Message, Status};
use crate::health::fault::{Fault, Kind};
use crate::health::flight_recorder::FlightRecorder;

const SMALL_JOB: usize = 128;
const FIRST_LEAVERS: usize = 16;

impl FailureDetector {
    /// Raises the fault that is due, and monitors the next rank that is still there.
    pub(super) fn check_liveness(&mut self, now: Duration, recorder: &FlightRecorder) {
        while let Some((&rank, _)) = self.missed.iter().find(|(_, due)| **due <= now) {
            self.missed.remove(&rank);
            self.learn(now, rank, Status::Vanished { with_its_host: true }, recorder);
        }
        let deaths: Vec<_> = self.absent.keys().filter_map(|&rank| self.death(rank)).collect();
        if deaths.iter().any(|death| self.absent[&death.ranks[0]] <= now) {
            self.fail(Fault::join(&deaths).expect("there is one"));
        } else if deaths.is_empty() {
            // A death explains more than what follows from it.
            self.act_on_suspicion(now);
        }

        let ranks = self.processes.len();
        let next = (1..ranks).map(|step| (self.rank + step) % ranks).find(|it| !self.absent.contains_key(it));
        self.actions.extend(next.filter(|&next| self.monitored.insert(next)).map(Action::Dial));
    }

    pub(super) fn learn(&mut self, now: Duration, rank: usize, status: Status, recorder: &FlightRecorder) {
        let kind = status.kind();
        if self.statuses.contains_key(&(rank, kind)) {
            return;
        }
        if rank == self.rank || self.is_worth_passing_on(&status) {
            self.tell_all(Message::Status(rank, status.clone()));
        }
        self.statuses.insert((rank, kind), status);
        if kind == Status::LEFT {
            return self.check_leaver(now, rank, recorder);
        } else if kind == Status::REFUSED {
            return;
        }
        self.missed.remove(&rank);
        self.absent.entry(rank).or_insert(if kind == Status::GONE { now } else { now + GRACE });
    }

    /// When a large job ends, news of every rank would cost each n log n messages. So only its neighbours hear that a rank leaves, unless
    /// it is among the first, or has made fewer collectives than all of those.
    fn is_worth_passing_on(&self, status: &Status) -> bool {
        let Some(collectives) = status.collectives().filter(|_| self.processes.len() > SMALL_JOB) else {
            return true;
        };
        let known = || self.statuses.values().filter(|it| it.kind() == status.kind());
        known().count() < FIRST_LEAVERS || known().all(|it| it.collectives() > Some(collectives))
    }

    fn death(&self, rank: usize) -> Option<Fault> {
        let (process, seconds) = (&self.processes[rank], self.host_timeout.as_secs_f64());
        match self.statuses.get(&(rank, Status::VANISHED))? {
            _ if self.statuses.contains_key(&(rank, Status::GONE)) => None,
            Status::Vanished { with_its_host: true } => {
                Some(process.blame(Kind::Unreachable, format!("has not been reachable for {seconds} s")))
            }
            _ => Some(process.blame(Kind::Dead, "has died")),
        }
    }
}
