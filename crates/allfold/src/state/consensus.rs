//! Set-ups that all ranks finish, or all give up. The ranks agree after each step.

use std::fmt::Display;

use allfold_control::Bootstrap;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Error, Result};

/// Why a set-up has ended early.
pub enum Stop {
    /// All ranks have the same reason, and go on without.
    Declined(String),
    Failed(Error),
}

impl From<allfold_control::Error> for Stop {
    fn from(error: allfold_control::Error) -> Self {
        Self::Failed(error.into())
    }
}

pub type Step<T> = std::result::Result<T, Stop>;

/// The inner error says why the ranks have declined.
pub fn outcome<T>(step: Step<T>) -> Result<std::result::Result<T, String>> {
    match step {
        Ok(value) => Ok(Ok(value)),
        Err(Stop::Declined(why)) => Ok(Err(why)),
        Err(Stop::Failed(error)) => Err(error),
    }
}

/// Gives each rank's value, if all have one.
pub fn gather<T: Serialize + DeserializeOwned + 'static>(
    own: std::result::Result<T, impl Display>,
    bootstrap: &mut Bootstrap,
) -> Step<Vec<T>> {
    let all = bootstrap.all_gather(own.map_err(|why| why.to_string()))?.into_iter().enumerate();
    all.map(|(rank, it)| it.map_err(|why| Stop::Declined(format!("on rank {rank}, {why}")))).collect()
}

/// Gives this rank's value, if all have one. It is also a barrier.
pub fn agree<T>(own: std::result::Result<T, impl Display>, bootstrap: &mut Bootstrap) -> Step<T> {
    gather(own.as_ref().map(drop), bootstrap)?;
    Ok(own.ok().expect("no rank has failed"))
}
