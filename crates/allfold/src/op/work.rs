//! A call that has passed its checks, as the scheduler sees it.

use allfold_control::health::{self, Health};
use allfold_cuda::Stream;
use allfold_exec::{Arithmetic, DataType, Norm};
use allfold_kernels::OpTag;
use allfold_plan::Collective;
use allfold_transports::Direction;

use super::config::AlgoConfig;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operation {
    Collective(Collective),
    Transfer(usize, Direction),
    /// A put or a get: a copy, of which one end lies in the peer's part of a window. On another host that is no address, but the
    /// op tag of a [`Place`](allfold_transports::net::one_sided::Place).
    Access(usize, Direction),
    /// Signals, or a wait for them. Each counts as a byte. The last field is their channel.
    Signals(usize, Direction, u8),
}

impl Operation {
    /// That of a put, a get or a signal.
    pub fn target(self) -> Option<usize> {
        match self {
            Self::Access(peer, _) | Self::Signals(peer, Direction::Send, _) => Some(peer),
            _ => None,
        }
    }

    /// That of NCCL's function, without its prefix.
    pub fn name(self) -> &'static str {
        match self {
            Self::Collective(collective) => collective.name(),
            Self::Transfer(_, Direction::Send) => "Send",
            Self::Transfer(_, Direction::Receive) => "Recv",
            Self::Access(_, Direction::Send) => "Put",
            Self::Access(_, Direction::Receive) => "Get",
            Self::Signals(_, Direction::Send, _) => "Signal",
            Self::Signals(_, Direction::Receive, _) => "WaitSignal",
        }
    }
}

/// Calls with the same queue run one after another. A rank's share of a group is in the order of its queues.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Queue {
    Collectives,
    /// They end before a signal of their group is sent.
    Accesses,
    Transfers(usize, Direction),
    Signals(usize, Direction),
}

#[derive(Clone, Copy)]
pub(crate) struct Work {
    pub operation: Operation,
    pub input: u64,
    pub output: u64,
    /// The bytes of `count` elements.
    pub bytes: usize,
    pub data_type: DataType,
    pub arithmetic: Option<Arithmetic>,
    pub norm: Option<Norm>,
    /// What overrides the selector's own choice.
    pub config: Option<AlgoConfig>,
    /// As in [`CollConfig`](crate::CollConfig).
    pub event: usize,
    pub tag: u64,
    pub stream: Stream,
    /// The id of the capture that the stream is part of.
    pub capture: Option<u64>,
    pub signature: health::Signature,
    /// It comes with the work's entry in the flight recorder.
    pub op_tag: OpTag,
}

impl Work {
    /// Writes the work of a rank into its flight recorder, in the order in which it will run.
    pub fn record(works: &mut [Self], rank: usize, health: &Health) {
        let mut recorder = health.flight_recorder();
        for work in works {
            use health::Queue::*;
            let (queue, captured) = (work.queue(), work.capture.is_some());
            let entry = match queue {
                Queue::Collectives => Collectives,
                Queue::Accesses => continue,
                Queue::Transfers(peer, _) | Queue::Signals(peer, _) if peer == rank => continue,
                Queue::Transfers(peer, Direction::Send) => SendsTo(peer),
                Queue::Transfers(peer, Direction::Receive) => ReceivesFrom(peer),
                Queue::Signals(peer, Direction::Send) => SignalsTo(peer),
                Queue::Signals(peer, Direction::Receive) => SignalsFrom(peer),
            };
            let history = recorder.add(entry, work.signature, captured);
            if !matches!(queue, Queue::Signals(..)) {
                work.op_tag = OpTag::new(work.signature, history);
            }
        }
    }

    /// The most blocks that it may run in.
    pub fn ctas(&self, default: usize) -> usize {
        self.config.and_then(AlgoConfig::ctas).unwrap_or(default)
    }

    /// The other rank into whose window it puts.
    pub fn written_peer(&self, rank: usize) -> Option<usize> {
        match self.operation {
            Operation::Access(peer, Direction::Send) if peer != rank => Some(peer),
            _ => None,
        }
    }

    pub fn queue(&self) -> Queue {
        match self.operation {
            Operation::Collective(_) => Queue::Collectives,
            Operation::Access(..) => Queue::Accesses,
            Operation::Transfer(peer, direction) => Queue::Transfers(peer, direction),
            Operation::Signals(peer, direction, _) => Queue::Signals(peer, direction),
        }
    }
}
