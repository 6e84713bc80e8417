//! The ranks of a communicator, and how they are asked for their flight records.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::diagnosis::RankState;
use super::fault::Process;
use super::record::Record;
use crate::net::contact::{Key, ListenAddress, Name};
use crate::net::{Contact, ask, is_refusal};

/// What a process answers with its communicators. It has no secret, so only the abstract socket knows it, and that admits
/// only this user.
pub(super) const STATUS: Name = *b"?status?";
/// A rank that has not answered after this long is taken to be frozen.
pub(super) const PATIENCE: Duration = Duration::from_secs(2);

/// Why somebody calls a watchdog.
#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    Monitor(usize),
    /// The answer is a [`Record`], less the processes.
    Record,
}

/// The ranks of a communicator.
#[derive(Clone, Serialize, Deserialize)]
pub struct Membership {
    pub job: String,
    pub processes: Arc<[Process]>,
    /// Of each rank's watchdog.
    pub contacts: Vec<Contact>,
}

impl Membership {
    /// The communicators that have a rank in a process of this user on this host, and the number of such processes
    /// that did not answer.
    pub fn find_all() -> io::Result<(Vec<Self>, usize)> {
        let contact = |at| Contact { at, name: STATUS, key: Key::default() };
        let contacts: Vec<_> = ListenAddress::all_near()?.into_iter().map(contact).collect();
        let answers = ask::<Vec<Self>>(&contacts, &(), PATIENCE)?;
        let unresponsive = answers.iter().filter(|answer| answer.is_none()).count();
        let memberships = answers.into_iter().flatten().flatten().flatten();
        let by_job: BTreeMap<_, _> =
            memberships.map(|membership| (membership.job.clone(), membership)).collect();
        Ok((by_job.into_values().collect(), unresponsive))
    }

    pub fn query_ranks(&self) -> io::Result<Vec<RankState>> {
        self.query(&Vec::from_iter(0..self.contacts.len()))
    }

    /// The other ranks' states are unknown.
    pub(super) fn query(&self, ranks: &[usize]) -> io::Result<Vec<RankState>> {
        let contacts = Vec::from_iter(ranks.iter().map(|&rank| self.contacts[rank].clone()));
        let mut states = vec![RankState::Unknown; self.contacts.len()];
        for (&rank, answer) in ranks.iter().zip(ask(&contacts, &Request::Record, PATIENCE)?) {
            states[rank] = match answer {
                Some(Ok(record)) => {
                    RankState::Record(Box::new(Record { processes: self.processes.clone(), ..record }))
                }
                Some(Err(error)) if is_refusal(&error) => RankState::Absent,
                Some(Err(_)) => RankState::Unknown,
                None => RankState::Unresponsive,
            };
        }
        Ok(states)
    }
}
