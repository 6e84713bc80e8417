//! The one error type, and the kind that each lower layer's failure has.

use allfold_control::protocol::Failure;
use allfold_exec::gpu;

/// The result of a call into allfold.
pub type Result<T> = std::result::Result<T, Error>;

/// A failure. Its text names the cause.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{text}")]
pub struct Error {
    kind: ErrorKind,
    text: String,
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
    /// The communicator was aborted.
    Aborted,
}

impl Error {
    /// Where the cause lies.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl ErrorKind {
    pub(crate) fn error(self, text: impl ToString) -> Error {
        Error { kind: self, text: text.to_string() }
    }
}

/// Returns an error of a kind unless a condition holds.
macro_rules! ensure {
    ($condition:expr, $kind:ident, $($text:tt)*) => {
        if !$condition {
            return Err($crate::ErrorKind::$kind.error(format_args!($($text)*)));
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

impl From<allfold_cuda::Error> for Error {
    fn from(error: allfold_cuda::Error) -> Self {
        ErrorKind::Cuda.error(error)
    }
}

impl From<allfold_transports::Error> for Error {
    fn from(error: allfold_transports::Error) -> Self {
        match error {
            allfold_transports::Error::Cuda(error) => error.into(),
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
        let kind = match error {
            Aborted => ErrorKind::Aborted,
            ForeignId => ErrorKind::Argument,
            Failed(Failure::Conflict(_)) => ErrorKind::Usage,
            Failed(Failure::Peer { .. }) => ErrorKind::Peer,
            System(error) => return error.into(),
        };
        kind.error(error)
    }
}
