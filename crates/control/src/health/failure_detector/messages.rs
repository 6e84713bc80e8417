//! What goes into a failure detector, what comes out, and what detectors say to each other.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::health::deadlock::Probe;
use crate::health::fault::Fault;
use crate::health::hash_chain::HashChain;
use crate::health::op_counts::OpCountReport;
use crate::health::queue::Queue;
use crate::health::record::Record;
use crate::health::waits::Wait;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Message {
    /// With no addressee, it is for every rank.
    Calls {
        from: usize,
        to: Option<usize>,
        queue: Queue,
        chain: HashChain,
    },
    /// It is for the peer of its queue, or for the ranks that are connected to its sender.
    OpCount(OpCountReport),
    Probe(Probe),
    Wait(usize, Wait),
    Status(usize, Status),
    /// `from` has passed on that round of a census.
    Census {
        from: usize,
        round: u64,
        waiter: Arc<Record>,
    },
    Culprit(u64, Fault),
    Failed(Fault),
}

impl Message {
    /// Whether a later one will say the same or more, so that this one may be dropped.
    pub fn is_repeated(&self) -> bool {
        matches!(self, Self::Calls { .. } | Self::OpCount(_) | Self::Probe(_))
    }
}

/// What has become of a rank.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Status {
    /// It makes no more calls. Those that it has made may still be running.
    Left(BTreeMap<Queue, HashChain>),
    /// It has done all its work, and monitors no more. Any of its collectives beyond these has needed every rank.
    Gone {
        collectives: u64,
    },
    Vanished {
        with_its_host: bool,
    },
    /// It has been sent data of another call than this collective of its own.
    Refused(String),
}

impl Status {
    pub(super) const LEFT: u8 = 0;
    pub(super) const GONE: u8 = 1;
    pub(super) const VANISHED: u8 = 2;
    pub(super) const REFUSED: u8 = 3;

    /// Those that a rank has made, if it has left of its own will.
    pub(super) fn collectives(&self) -> Option<u64> {
        match self {
            Self::Left(chains) => Some(chains.get(&Queue::Collectives).map_or(0, |it| it.calls)),
            Self::Gone { collectives } => Some(*collectives),
            _ => None,
        }
    }

    pub(super) fn kind(&self) -> u8 {
        match self {
            Self::Left(_) => Self::LEFT,
            Self::Gone { .. } => Self::GONE,
            Self::Vanished { .. } => Self::VANISHED,
            Self::Refused(_) => Self::REFUSED,
        }
    }
}

/// A connection to a rank. Two ranks that monitor each other have two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Neighbour {
    pub rank: usize,
    pub monitored: bool,
}

pub enum Event {
    Connected(Neighbour),
    /// `timed_out` tells that the host has been silent for the whole host timeout.
    Disconnected {
        neighbour: Neighbour,
        timed_out: bool,
    },
    /// The rank's host says that it is not there.
    Refused(usize),
    Received(Message),
}

pub enum Action {
    Dial(usize),
    Send(Neighbour, Message),
    /// Some ranks seem to be [deadlocked](crate::health::find_deadlock).
    CheckDeadlock,
    /// A census needs the rank's own record, for [`judge`](super::FailureDetector::judge).
    JudgeSelf,
    /// It comes once.
    Fail(Fault),
}
