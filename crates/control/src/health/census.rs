//! Asks ranks for their records, each over a connection that ends with the answer.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::fault::Process;
use super::verdict::Account;
use super::watch::Note;
use crate::node::{ask, near_contacts};
use crate::{Contact, is_refusal};

/// A rank that has not answered after this long is taken to be frozen.
const PATIENCE: Duration = Duration::from_secs(2);

/// The ranks of a communicator.
#[derive(Clone, Serialize, Deserialize)]
pub struct Roster {
    pub job: String,
    pub processes: Vec<Process>,
    /// Of each rank's watch.
    pub contacts: Vec<Contact>,
}

impl Roster {
    /// The communicators that have a rank in a process of this user on this host, and the number of such processes
    /// that did not answer.
    pub fn find_all() -> io::Result<(Vec<Self>, usize)> {
        let answers = ask::<Vec<Self>>(&near_contacts()?, &(), PATIENCE)?;
        let mute = answers.iter().filter(|answer| answer.is_none()).count();
        let rosters = answers.into_iter().flatten().flatten().flatten();
        let by_job: BTreeMap<_, _> = rosters.map(|roster| (roster.job.clone(), roster)).collect();
        Ok((by_job.into_values().collect(), mute))
    }

    pub fn census(&self) -> io::Result<Vec<Account>> {
        let account = |answer| match answer {
            Some(Ok(record)) => Account::Record(record),
            Some(Err(error)) if is_refusal(&error) => Account::Absent,
            Some(Err(_)) => Account::Unknown,
            None => Account::Mute,
        };
        Ok(ask(&self.contacts, &Note::Question, PATIENCE)?.into_iter().map(account).collect())
    }
}
