//! A connection that has passed its handshake. Nothing in it blocks.

use std::io::{self, IoSlice, IoSliceMut, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::net::Shutdown;

use super::connection::Connection;
use super::trunk::Channel;

/// Its descriptor tells of the TCP connection under it. Only that of an own one may be polled.
pub enum Socket {
    Own(Connection),
    /// It rings its endpoint's bell when it has become ready.
    Shared(Channel),
}

impl From<OwnedFd> for Socket {
    fn from(socket: OwnedFd) -> Self {
        Self::Own(Connection::new(socket))
    }
}

impl Socket {
    pub fn send(&self, slices: &[IoSlice]) -> io::Result<usize> {
        match self {
            Self::Own(it) => it.send(slices),
            Self::Shared(it) => it.send(slices),
        }
    }

    /// The other end will read all that was sent, and then the end.
    pub fn shut(&self) {
        match self {
            Self::Own(it) => it.shut(),
            Self::Shared(it) => it.shut(),
        }
    }

    /// A channel cannot become a trunk.
    pub(super) fn into_own(self) -> io::Result<Connection> {
        if let Self::Own(it) = self { Ok(it) } else { Err(io::ErrorKind::Unsupported.into()) }
    }

    /// Makes sure that the next dial gets a new TCP connection.
    pub fn abandon(&self) {
        if let Self::Shared(it) = self {
            _ = rustix::net::shutdown(it, Shutdown::Both);
        }
    }
}

impl Read for &Socket {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.read_vectored(&mut [IoSliceMut::new(into)])
    }

    fn read_vectored(&mut self, into: &mut [IoSliceMut]) -> io::Result<usize> {
        match self {
            Socket::Own(it) => it.receive(into),
            Socket::Shared(it) => it.receive(into),
        }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Own(it) => it.as_fd(),
            Self::Shared(it) => it.as_fd(),
        }
    }
}
