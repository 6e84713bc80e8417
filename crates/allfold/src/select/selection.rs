//! What the selector is asked, and what it answers.

use std::fmt;

use allfold_exec::{Arithmetic, Partition, Program, Task};
use allfold_kernels::Protocol;
use allfold_plan::Algorithm;
use allfold_transports::{BufferClass, Traffic};
use serde::Serialize;

use crate::op::config::AlgoConfig;
use crate::op::work::{Operation, Work};

/// What the ranks of a call have in common. It has no address, since a rank knows only its own.
#[derive(Clone, Copy, PartialEq)]
pub struct Request {
    pub(crate) operation: Operation,
    /// Those of the call's count.
    pub bytes: usize,
    pub arithmetic: Option<Arithmetic>,
    /// What overrides the selector's own choice.
    pub config: Option<AlgoConfig>,
    pub mapped: Mapped,
}

/// How a rank's peers may have mapped its user's buffers.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Mapped {
    pub windows: bool,
    pub ipc: bool,
}

impl Request {
    pub(crate) fn of(&Work { operation, bytes, arithmetic, config, .. }: &Work, mapped: Mapped) -> Self {
        Self { operation, bytes, arithmetic, config, mapped }
    }
}

pub struct Selection<'a> {
    pub schedule: Schedule<'a>,
    pub path: Path<'a>,
}

/// Only the kernels find out whether all ranks' buffers allow it. If not, the selection's schedule makes copies.
#[derive(Clone, Copy)]
pub enum Path<'a> {
    Copies,
    DirectResults,
    ZeroCopy {
        /// For windows.
        schedule: Schedule<'a>,
        /// What takes its program's place on IPC registrations.
        reading: &'a Program,
        /// The kinds of mapping that are worth a try.
        mapped: Mapped,
    },
    CopyEngines(Schedule<'a>),
}

/// A [`Task`] without its buffers.
#[derive(Clone, Copy)]
pub struct Schedule<'a> {
    /// Only a collective has one.
    pub algorithm: Option<Algorithm>,
    pub program: &'a Program,
    pub class: &'a BufferClass,
    pub partition: Partition,
    pub gates: usize,
}

/// A [`Schedule`] that borrows nothing.
#[derive(Clone, Copy)]
pub struct Outline {
    pub(super) algorithm: Option<Algorithm>,
    pub(super) class: (Traffic, Protocol),
    pub(super) partition: Partition,
    pub(super) gates: usize,
}

impl<'a> Schedule<'a> {
    pub fn outline(&self) -> Outline {
        let Self { algorithm, class, partition, gates, .. } = *self;
        Outline { algorithm, class: (class.traffic, class.protocol), partition, gates }
    }

    pub(crate) fn bind(&self, &Work { input, output, arithmetic, op_tag, .. }: &Work) -> Task<'a> {
        let Self { program, class, partition, gates, .. } = *self;
        Task { program, class, partition, input, output, arithmetic, op_tag, gates }
    }

    pub fn choice(&self, path: BufferPath) -> Choice {
        let (algorithm, protocol) = (self.algorithm.map(Algorithm::name), self.class.protocol.name());
        Choice { algorithm, protocol, channels: self.partition.channels(), path }
    }
}

/// A selection as the log and the command show it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Choice {
    /// A send or a receive has none.
    pub algorithm: Option<&'static str>,
    /// That of the pairs on one host.
    pub protocol: &'static str,
    /// Warps in a straight-line kernel, and else teams of warps. The copy engines need none.
    pub channels: usize,
    /// The one that the rank offers.
    pub path: BufferPath,
}

/// How data goes between the buffers of a host's ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(into = "&str")]
pub enum BufferPath {
    /// Through the slots of the links.
    Copies,
    /// Final values go straight into the peers' outputs, and only what is still to be reduced through slots.
    DirectResults,
    /// Each rank reads its peers' inputs where they lie.
    ZeroCopy,
    /// Likewise, but with the copy engines.
    CopyEngines,
}

impl From<BufferPath> for &str {
    fn from(path: BufferPath) -> Self {
        match path {
            BufferPath::Copies => "copies",
            BufferPath::DirectResults => "zero-copy-results",
            BufferPath::ZeroCopy => "zero-copy",
            BufferPath::CopyEngines => "copy-engines",
        }
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { algorithm, protocol, channels, path } = *self;
        algorithm.iter().try_for_each(|name| write!(formatter, "algorithm {name}, "))?;
        write!(formatter, "protocol {protocol}, path {}, channels {channels}", <&str>::from(path))
    }
}
