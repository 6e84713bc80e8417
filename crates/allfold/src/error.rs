//! The one error type, and the kind that each lower layer's failure has.

use allfold_control::bootstrap::protocol::Failure;
use allfold_control::health::{Fault, Kind};
use allfold_exec::gpu;

/// The result of a call into allfold.
pub type Result<T> = std::result::Result<T, Error>;

/// A failure. Its text names the cause.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{text}")]
pub struct Error {
    kind: ErrorKind,
    text: String,
    ranks: Vec<usize>,
    is_logged: bool,
}

/// Where the cause of an [`Error`] lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// In the arguments of one call. Nothing was done, and the communicator is still usable.
    Argument,
    /// In calls or settings that do not fit together.
    Usage,
    /// In the CUDA driver or the GPU.
    Cuda,
    /// In the operating system.
    System,
    /// In another rank.
    Peer,
    /// In calls of different ranks that do not match.
    Mismatch,
    /// A rank was later than `ALLFOLD_TIMEOUT` allows, or did not come to init.
    Timeout,
    /// The communicator was aborted.
    Aborted,
    /// The communicator was revoked.
    Revoked,
}

impl Error {
    /// Where the cause lies.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The ranks that the error blames, such as those that have died or differ. Often there are none.
    pub fn ranks(&self) -> &[usize] {
        &self.ranks
    }

    /// Whether the log has had this error, when the communicator failed.
    #[doc(hidden)]
    pub fn is_logged(&self) -> bool {
        self.is_logged
    }

    pub(crate) fn on_rank(self, rank: usize) -> Self {
        Self { text: format!("on rank {rank}: {}", self.text), ..self }
    }

    pub(crate) fn blaming(self, ranks: Vec<usize>) -> Self {
        Self { ranks, ..self }
    }
}

impl ErrorKind {
    pub(crate) fn error(self, text: impl ToString) -> Error {
        Error { kind: self, text: text.to_string(), ranks: Vec::new(), is_logged: false }
    }
}

/// Returns an error of a kind unless a condition holds.
macro_rules! ensure {
    ($condition:expr, $kind:ident, $($text:tt)*) => {
        if !$condition {
            return Err($crate::error::ErrorKind::$kind.error(format_args!($($text)*)));
        }
    };
}
pub(crate) use ensure;

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        // The lower layers report a bad setting in this way.
        let is_setting = error.kind() == std::io::ErrorKind::InvalidInput && error.raw_os_error().is_none();
        if is_setting { ErrorKind::Usage } else { ErrorKind::System }.error(allfold_control::explain(&error))
    }
}

impl From<&Fault> for Error {
    fn from(fault: &Fault) -> Self {
        let kind = match fault.kind {
            Kind::Different => ErrorKind::Mismatch,
            Kind::Dead | Kind::Unreachable | Kind::Left | Kind::Broken => ErrorKind::Peer,
            Kind::Frozen | Kind::Late | Kind::Stalled => ErrorKind::Timeout,
        };
        Self { kind, text: fault.text.clone(), ranks: fault.ranks.clone(), is_logged: true }
    }
}

impl From<allfold_cuda::Error> for Error {
    fn from(error: allfold_cuda::Error) -> Self {
        ErrorKind::Cuda.error(error)
    }
}

impl From<allfold_transports::Error> for Error {
    fn from(error: allfold_transports::Error) -> Self {
        match error {
            allfold_transports::Error::Cuda(error) => error.into(),
            allfold_transports::Error::Network(error) => error.into(),
            allfold_transports::Error::System(_) => ErrorKind::System.error(error),
        }
    }
}

impl From<gpu::Error> for Error {
    fn from(error: gpu::Error) -> Self {
        match error {
            gpu::Error::Transport(error) => error.into(),
            gpu::Error::Cuda(_) | gpu::Error::NoCode(_) => ErrorKind::Cuda.error(error),
            gpu::Error::Crowded => ErrorKind::Usage.error(error),
        }
    }
}

impl From<allfold_control::Error> for Error {
    fn from(error: allfold_control::Error) -> Self {
        use allfold_control::Error::*;
        let (kind, ranks) = match error {
            Aborted => (ErrorKind::Aborted, Vec::new()),
            ForeignId => (ErrorKind::Argument, Vec::new()),
            Failed(Failure::Conflict(_)) => (ErrorKind::Usage, Vec::new()),
            Failed(Failure::Peer { rank, .. }) => (ErrorKind::Peer, vec![rank]),
            Failed(Failure::Overdue { ref ranks, .. }) => (ErrorKind::Timeout, ranks.clone()),
            System(error) => return error.into(),
        };
        kind.error(error).blaming(ranks)
    }
}
