//! Finds out what holds a bootstrap up: for the notice, for the deadline, and because a rank that dies before its neighbour
//! has connected to it leaves no other trace.

use std::collections::BTreeSet;
use std::io;
use std::time::{Duration, Instant};

use super::{Bootstrap, left};
use crate::bootstrap::error::Result;
use crate::bootstrap::id::Contents;
use crate::bootstrap::protocol::{Failure, PeerRequest, RootRequest, RootStatus};
use crate::net::{Contact, ask, is_refusal};

/// After this long, a rank says once whom it is waiting for.
const NOTICE_AFTER: Duration = Duration::from_secs(30);
/// How often a rank that lacks a neighbour makes sure that the root and the neighbour are still there.
const POLL_PERIOD: Duration = Duration::from_secs(1);
/// How long such a poll waits for an answer. No abort is seen meanwhile, and the next poll can make up for it.
const POLL_PATIENCE: Duration = Duration::from_millis(200);
/// The same for an answer that goes into a message.
const MESSAGE_PATIENCE: Duration = Duration::from_secs(1);

/// A listener takes so many callers at once. In a larger job each rank polls more seldom, and only some give notice.
pub(super) const FEW_RANKS: usize = 128;
const MAX_NAMED: usize = 32;

pub(super) struct Progress {
    start: Instant,
    pub deadline: Option<Duration>,
    /// Added to the deadline, once.
    grace: Duration,
    has_told: bool,
    polls: u32,
    has_lost_root: bool,
}

impl Progress {
    pub fn new(deadline: Option<Duration>) -> Self {
        let start = Instant::now();
        Self { start, deadline, grace: Duration::ZERO, has_told: false, polls: 0, has_lost_root: false }
    }

    pub fn renew(&mut self, deadline: Option<Duration>) {
        (self.start, self.deadline, self.grace) = (Instant::now(), deadline, Duration::ZERO);
    }
}

impl Bootstrap<'_> {
    pub(super) fn check_time(&mut self) -> Result<()> {
        let (Some(deadline), waited) = (self.progress.deadline, self.progress.start.elapsed()) else {
            return Ok(());
        };
        if waited >= deadline + self.progress.grace {
            let (ranks, holdup) = self.holdup();
            // A root forgets who is absent once a rank has given up. That rank's word is then on its way.
            if ranks.is_empty() && self.progress.grace.is_zero() {
                self.progress.grace = self.progress.start.elapsed() - deadline + Duration::from_millis(200);
                return Ok(());
            }
            let text = format!(
                "init has not ended within {} s (see ALLFOLD_TIMEOUT): {holdup}",
                deadline.as_secs_f64()
            );
            return Err(Failure::Overdue { ranks, text }.into());
        }
        let crowds = self.ranks.div_ceil(FEW_RANKS);
        let first_poll = POLL_PERIOD * (1 + self.rank % crowds) as u32;
        if waited >= NOTICE_AFTER
            && self.rank.is_multiple_of(crowds.pow(2).min(self.ranks / 16).max(1))
            && !std::mem::replace(&mut self.progress.has_told, true)
        {
            log::warn!(
                "rank {}: init has waited {} s, and {}",
                self.rank,
                NOTICE_AFTER.as_secs(),
                self.holdup().1
            );
        } else if waited > first_poll + POLL_PERIOD * crowds as u32 * self.progress.polls
            && self.check_ins == 0
        {
            self.progress.polls += 1;
            let Some(rank) = self.missing_neighbour() else { return Ok(()) };
            let root = self.rank.min(rank) % self.roots.len();
            let had_lost_root = std::mem::take(&mut self.progress.has_lost_root);
            match self.ask_roots(&self.roots[root..=root], POLL_PATIENCE).pop().flatten() {
                // The root that this rank has checked in at was that of a job that has ended since.
                Some(Ok(RootStatus { absent, .. }))
                    if self.roots[0].opened_by_rank_0 && absent.contains(&self.rank) =>
                {
                    self.member.check_in()
                }
                Some(Ok(RootStatus { neighbour: Some(contact), .. })) => {
                    let answer = ask::<()>(&[contact], &PeerRequest::Ping, POLL_PATIENCE)?.pop().flatten();
                    if answer.is_some_and(|answer| answer.is_err_and(|error| is_refusal(&error))) {
                        return Err(left(rank).into());
                    }
                }
                // If all had come before the root went, the neighbour has dialled since the last status request.
                Some(Err(error)) if is_refusal(&error) && had_lost_root => {
                    let text = format!("the bootstrap root has exited before rank {rank} came");
                    return Err(Failure::Overdue { ranks: vec![rank], text }.into());
                }
                Some(Err(error)) => self.progress.has_lost_root = is_refusal(&error),
                _ => {}
            }
        }
        Ok(())
    }

    fn missing_neighbour(&self) -> Option<usize> {
        self.member.awaited().into_iter().find(|rank| !self.sockets.contains_key(rank))
    }

    /// Asks roots which ranks have not come.
    fn ask_roots(&self, roots: &[Contents], patience: Duration) -> Vec<Option<io::Result<RootStatus>>> {
        let contacts: Vec<_> = roots.iter().map(|it| it.root.clone()).collect();
        ask(&contacts, &(roots[0].instance, RootRequest::Status(self.missing_neighbour())), patience)
            .unwrap_or_default()
    }

    /// The ranks that hold the bootstrap up, and the words for that.
    fn holdup(&self) -> (Vec<usize>, String) {
        let Contents { root: Contact { at, .. }, opened_by_rank_0, .. } = &self.roots[0];
        let roots =
            if self.contacts.is_empty() { self.ask_roots(&self.roots, MESSAGE_PATIENCE) } else { Vec::new() };
        let is_unanswered = self.check_ins > 0 || roots.iter().any(|answer| !matches!(answer, Some(Ok(_))));
        let absent: BTreeSet<_> =
            roots.into_iter().flatten().flatten().flat_map(|status| status.absent).collect();
        let named = |ranks: &[usize]| {
            let names = Vec::from_iter(ranks.iter().take(MAX_NAMED).map(|rank| format!("rank {rank}")));
            let others = ranks.len() - names.len();
            names.join(", ") + &if others > 0 { format!(" and {others} more") } else { String::new() }
        };
        match Vec::from_iter(absent) {
            absent if !absent.is_empty() => {
                let text =
                    format!("{} {} not come", named(&absent), if absent.len() == 1 { "has" } else { "have" });
                (absent, text)
            }
            _ if self.check_ins > 0 && *opened_by_rank_0 && at.port == 0 => {
                (vec![0], "rank 0 has not come".into())
            }
            none if self.check_ins > 0 && at.port > 0 => {
                (none, format!("nobody answers on port {} of {:?}", at.port, at.addresses))
            }
            none if is_unanswered => (none, "the bootstrap root does not answer".into()),
            none => {
                let (rank, awaited) = (self.rank, named(&self.member.awaited()));
                (
                    none,
                    format!("all ranks have come, and rank {rank} waits for {awaited}, or for a rank beyond"),
                )
            }
        }
    }
}
