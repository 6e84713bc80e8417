//! Finds the ranks that a collective waits for, with no new connection and with O(log n) messages for each rank.
//!
//! A rank that has waited long sends its record to its neighbours, and each rank passes it on once. A rank that finds itself behind says so.
//! A frozen one cannot, but its monitors notice that it passes nothing on. The first few culprits then reach every rank in the same way.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::{Action, FailureDetector, GRACE, Message, Neighbour};
use crate::health::diagnosis::{frozen, lateness};
use crate::health::fault::{Fault, Kind};
use crate::health::membership::PATIENCE;
use crate::health::queue::Queue;
use crate::health::record::Record;

/// After this long a census has ended.
const DURATION: Duration = PATIENCE.saturating_add(Duration::from_millis(GRACE.as_millis() as u64 / 2));
/// The most that it names.
const MAX_CULPRITS: usize = 8;
/// The latest calls that go with the waiter's record.
const CALLS: usize = 16;

pub(super) struct Census {
    round: u64,
    begun: Duration,
    /// Of all that have begun this round, the one that has made the most collectives.
    waiter: Arc<Record>,
    /// The monitored ranks that have not passed it on.
    silent: BTreeSet<usize>,
    culprits: BTreeMap<(Kind, usize), Fault>,
}

fn collectives(record: &Record) -> u64 {
    record.count(Queue::Collectives).calls
}

impl FailureDetector {
    /// For a rank that has waited long. Says whether it has begun one, and not just joined one that is under way.
    pub fn begin_census(&mut self, now: Duration, mut own: Record) -> bool {
        own.queues.retain(|it| it.queue == Queue::Collectives);
        own.calls.retain(|it| it.queue == Queue::Collectives);
        own.calls.drain(..own.calls.len().saturating_sub(CALLS));
        (own.processes, own.traffic, own.heard) = Default::default();
        let round = self.census.as_ref().map_or(0, |it| it.round + u64::from(now >= it.begun + DURATION));
        self.take_census(now, self.rank, round, own.into())
    }

    /// Those of the latest census, once that has ended.
    pub fn culprits(&self, now: Duration) -> Option<Vec<Fault>> {
        let census = self.census.as_ref().filter(|it| now >= it.begun + DURATION)?;
        Some(census.culprits.values().cloned().collect())
    }

    /// Follows [`Action::JudgeSelf`].
    pub fn judge(&mut self, own: &Record) {
        let Some(Census { round, waiter, .. }) = &self.census else { return };
        let fault = lateness(waiter, &waiter.count(Queue::Collectives), own, &self.processes[self.rank]);
        if let Some(fault) = fault.filter(|_| waiter.rank != self.rank) {
            self.note_culprit(*round, fault);
        }
    }

    /// Says whether it is news.
    pub(super) fn take_census(
        &mut self,
        now: Duration,
        from: usize,
        round: u64,
        waiter: Arc<Record>,
    ) -> bool {
        let known = self.census.as_ref().map(|it| (it.round, collectives(&it.waiter)));
        let is_news = known < Some((round, collectives(&waiter)));
        let census = match self.census.take().filter(|it| it.round >= round) {
            Some(census) if is_news => Census { waiter, ..census },
            Some(census) => census,
            None => Census {
                round,
                begun: now,
                waiter,
                silent: self.monitored.clone(),
                culprits: BTreeMap::new(),
            },
        };
        let census = self.census.insert(census);
        if census.round == round {
            census.silent.remove(&from);
        }
        if is_news {
            let message = Message::Census { from: self.rank, round, waiter: census.waiter.clone() };
            self.tell_all(message);
            self.actions.push(Action::JudgeSelf);
        }
        is_news
    }

    /// A broken connection may have lost it.
    pub(super) fn repeat_census(&mut self, now: Duration, to: Neighbour) {
        if let Some(Census { round, waiter, .. }) =
            self.census.as_ref().filter(|it| now < it.begun + DURATION)
        {
            self.actions.push(Action::Send(
                to,
                Message::Census { from: self.rank, round: *round, waiter: waiter.clone() },
            ));
        }
    }

    pub(super) fn name_silent_ranks(&mut self, now: Duration) {
        let Some(census) = self.census.as_mut().filter(|it| now >= it.begun + PATIENCE) else { return };
        let (round, silent) = (census.round, std::mem::take(&mut census.silent));
        for rank in silent {
            if !self.absent.contains_key(&rank) {
                let last = self.heard.get(&rank).and_then(|(chain, _)| {
                    Some((
                        chain.calls,
                        Queue::Collectives.describe(chain.signature(chain.calls)?, self.describe),
                    ))
                });
                self.note_culprit(round, frozen(&self.processes[rank], last));
            }
        }
    }

    pub(super) fn note_culprit(&mut self, round: u64, fault: Fault) {
        let (Some(census), Some(&rank)) =
            (self.census.as_mut().filter(|it| it.round == round), fault.ranks.first())
        else {
            return;
        };
        let key = (fault.kind, rank);
        if census.culprits.contains_key(&key) || census.culprits.range(..key).count() == MAX_CULPRITS {
            return;
        }
        census.culprits.insert(key, fault.clone());
        if census.culprits.len() > MAX_CULPRITS {
            census.culprits.pop_last();
        }
        self.tell_all(Message::Culprit(round, fault));
    }
}
