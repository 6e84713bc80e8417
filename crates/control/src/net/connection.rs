//! A connected socket of the kernel that never blocks.

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use rustix::net::{SendAncillaryBuffer, SendFlags, Shutdown};

use super::process::Private;

pub struct Connection(Private<OwnedFd>);

impl Connection {
    pub(super) fn new(socket: OwnedFd) -> Self {
        Self(Private::new(socket))
    }

    pub(super) fn send(&self, slices: &[IoSlice]) -> io::Result<usize> {
        Ok(rustix::net::sendmsg(self, slices, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL)?)
    }

    pub(super) fn receive(&self, into: &mut [IoSliceMut]) -> io::Result<usize> {
        Ok(rustix::io::readv(self, into)?)
    }

    pub(super) fn shut(&self) {
        _ = rustix::net::shutdown(self, Shutdown::Write);
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsRawFd for Connection {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}
