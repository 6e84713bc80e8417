//! What the error of a socket means.

use std::io::{self, ErrorKind};

/// The text of an error, with the remedy if a limit caused it.
pub fn explain(error: &io::Error) -> String {
    match lacks_descriptors(error) {
        true => format!("the process {}", has_used_all(descriptor_limit())),
        false => error.to_string(),
    }
}

/// For an error that a program may show as it is.
pub(crate) fn explained(error: io::Error) -> io::Error {
    if lacks_descriptors(&error) { io::Error::other(explain(&error)) } else { error }
}

pub(super) fn lacks_descriptors(error: &io::Error) -> bool {
    error.raw_os_error() == Some(rustix::io::Errno::MFILE.raw_os_error())
}

pub(super) fn descriptor_limit() -> u64 {
    rustix::process::getrlimit(rustix::process::Resource::Nofile).current.unwrap_or(u64::MAX)
}

pub(super) fn has_used_all(limit: u64) -> String {
    format!("has used all its {limit} file descriptors: raise that limit with ulimit -n")
}

/// Whether a dial has failed because what was called is no longer there.
pub fn is_refusal(error: &io::Error) -> bool {
    use ErrorKind::*;
    matches!(error.kind(), ConnectionRefused | NotFound | Unsupported)
}

/// The other end has closed or reset the connection.
pub(super) fn is_cut(kind: ErrorKind) -> bool {
    use ErrorKind::*;
    matches!(kind, ConnectionReset | ConnectionAborted | BrokenPipe | UnexpectedEof)
}

/// A connection that times out gives the last error that the network has reported, if there was any.
pub fn is_silence(kind: ErrorKind) -> bool {
    use ErrorKind::*;
    matches!(kind, TimedOut | HostUnreachable | NetworkUnreachable | NetworkDown)
}
