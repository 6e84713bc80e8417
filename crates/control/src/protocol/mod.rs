//! The rendezvous as state machines with no I/O, so that one thread can run thousands of ranks.
//!
//! The ranks form a binary tree, along which rounds go up and then down. To find its neighbours, a rank
//! calls at a [`Door`], whose address is in the unique id. The door answers at once with the neighbours that
//! have called before, and the rank dials those. So a door keeps no connection, and a rank keeps three.
//! With several doors, a parent meets its children at the door whose number is its own modulo theirs.

mod door;
mod member;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use self::door::Door;
pub use self::member::{Action, Event, Member};
use crate::Contact;

/// Why a meeting has ended for all.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Failure {
    /// The ranks' arguments do not fit together.
    #[error("{0}")]
    Conflict(String),
    #[error("rank {rank} failed during init: {reason}")]
    Peer { rank: usize, reason: String },
    /// With the ranks that have not come, as far as they are known.
    #[error("{text}")]
    Overdue { ranks: Vec<usize>, text: String },
}

/// What a rank says at a door.
#[derive(Clone, Serialize, Deserialize)]
pub struct Visit {
    pub rank: usize,
    pub ranks: usize,
    pub door: usize,
    pub doors: usize,
    pub contact: Contact,
    /// Set on a second visit, if the rank leaves before all have met.
    pub failure: Option<Failure>,
}

/// Why a rank calls at a door.
#[derive(Serialize, Deserialize)]
pub enum Knock {
    Visit(Visit),
    /// With the neighbour that it lacks. The answer is a [`Roll`].
    RollCall(Option<usize>),
}

#[derive(Default, Serialize, Deserialize)]
pub struct Roll {
    /// The ranks that are still to come.
    pub absent: Vec<usize>,
    /// If it has come.
    pub neighbour: Option<Contact>,
}

/// The neighbours that the visitor must dial.
pub type Answer = Result<Vec<(usize, Contact)>, Failure>;

/// The value of each rank.
pub type Values = Arc<Vec<Vec<u8>>>;

/// What neighbours say to each other.
#[derive(Clone, Serialize, Deserialize)]
pub enum Message {
    /// The ranks of a subtree, with their values.
    Up(Vec<(usize, Vec<u8>)>),
    Down(Values),
    Failed(Failure),
}

fn parent(rank: usize) -> Option<usize> {
    Some(rank.checked_sub(1)? / 2)
}

fn children(rank: usize, ranks: usize) -> impl Iterator<Item = usize> {
    (2 * rank + 1..ranks).take(2)
}

fn neighbours(rank: usize, ranks: usize) -> impl Iterator<Item = usize> {
    parent(rank).into_iter().chain(children(rank, ranks))
}

/// The doors at which a rank calls: its own, and its parent's.
fn doors_of(rank: usize, doors: usize) -> impl Iterator<Item = usize> {
    let own = rank % doors;
    [own].into_iter().chain(parent(rank).map(|parent| parent % doors).filter(|&door| door != own))
}
