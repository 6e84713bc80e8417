//! Introduces the ranks of one bootstrap to their neighbours.

use std::collections::BTreeMap;

use super::{Answer, CheckIn, Failure, RootStatus, neighbours, roots_of};
use crate::net::Contact;

/// A root counts its callers beforehand, so their number needs a limit.
const MAX_RANKS: usize = 1 << 17;

#[derive(Default)]
pub struct Root {
    /// The first check-in, with which all others must agree.
    first: Option<CheckIn>,
    present: BTreeMap<usize, Contact>,
    /// The callers that are still to come.
    awaited: usize,
    failure: Option<Failure>,
    /// Those that were present then.
    dismissed: Vec<Contact>,
}

impl Root {
    /// Returns the answer. If this check-in ends the bootstrap, also returns the ranks that must be told so.
    pub fn admit(&mut self, check_in: CheckIn) -> (Answer, Vec<Contact>) {
        let CheckIn { rank, ranks, root, roots, .. } = check_in;
        if rank >= ranks || ranks > MAX_RANKS || root >= roots {
            return (Err(Failure::Conflict(format!("there is no rank {rank} of {ranks}"))), Vec::new());
        } else if let Some(failure) = check_in.failure {
            // If the root does not know the rank, the bootstrap that it leaves is over here.
            let known = self.present.get(&rank) == Some(&check_in.contact);
            let has_failed = self.failure.clone().filter(|_| self.dismissed.contains(&check_in.contact));
            return if known { self.fail(failure) } else { (Err(has_failed.unwrap_or(failure)), Vec::new()) };
        } else if self.is_done() {
            // An id may serve one bootstrap after another.
            *self = Self::default();
        }
        let first = self.first.get_or_insert_with(|| {
            self.awaited = check_in.expected_ranks().count();
            check_in.clone()
        });
        self.awaited = self.awaited.saturating_sub(1);
        let [low, high] = if first.rank <= rank { [&*first, &check_in] } else { [&check_in, &*first] };
        let differ = |what, of: fn(&CheckIn) -> usize| {
            let [(a, low), (b, high)] = [low, high].map(|check_in| (check_in.rank, of(check_in)));
            (low != high).then(|| format!("rank {b} expects {high} {what}, but rank {a} expects {low}"))
        };
        let conflict = (differ("ranks", |check_in| check_in.ranks)
            .or(differ("unique ids", |check_in| check_in.roots)))
        .or(self.present.contains_key(&rank).then(|| format!("two callers claim to be rank {rank}")));
        if let Some(failure) = self.failure.clone().or(conflict.map(Failure::Conflict)) {
            return self.fail(failure);
        }
        self.present.insert(rank, check_in.contact);
        let met_here = neighbours(rank, ranks).filter(|&other| other.min(rank) % roots == root);
        (
            Ok(met_here.flat_map(|other| Some((other, self.present.get(&other)?.clone()))).collect()),
            Vec::new(),
        )
    }

    fn fail(&mut self, failure: Failure) -> (Answer, Vec<Contact>) {
        self.failure = Some(failure.clone());
        let present: Vec<_> = std::mem::take(&mut self.present).into_values().collect();
        self.dismissed.extend(present.clone());
        (Err(failure), present)
    }

    /// For a rank that lacks a neighbour.
    pub fn status(&self, neighbour: Option<usize>) -> RootStatus {
        let expected = self.first.iter().filter(|_| !self.has_failed()).flat_map(CheckIn::expected_ranks);
        let absent = expected.filter(|rank| !self.present.contains_key(rank)).collect();
        RootStatus { absent, neighbour: neighbour.and_then(|rank| self.present.get(&rank)).cloned() }
    }

    pub fn has_begun(&self) -> bool {
        self.first.is_some()
    }

    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    /// Whether nobody else is expected.
    pub fn is_done(&self) -> bool {
        self.awaited == 0
    }
}

impl CheckIn {
    /// All the ranks that check in at this root.
    fn expected_ranks(&self) -> impl Iterator<Item = usize> {
        (0..self.ranks).filter(|&rank| roots_of(rank, self.roots).any(|root| root == self.root))
    }
}
