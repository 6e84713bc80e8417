//! Messages and descriptors over abstract Unix sockets, which need no network and leave no file.
//! Every wait ends soon after the caller's abort test turns true.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The limit on one message. It is below the kernel's default socket buffer, so a send does not wait.
const MAX_MESSAGE: usize = 128 << 10;

/// How long a wait lasts before the caller gets to look at its abort test.
const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 10_000_000 };

pub(crate) struct Socket(OwnedFd);

impl Socket {
    fn open(name: &str) -> rustix::io::Result<(Self, SocketAddrUnix)> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
        Ok((Self(socket), SocketAddrUnix::new_abstract_name(name.as_bytes())?))
    }

    /// Returns `None` if the name is taken.
    pub fn listen(name: &str) -> std::io::Result<Option<Self>> {
        let (socket, address) = Self::open(name)?;
        match net::bind(&socket.0, &address).and_then(|()| net::listen(&socket.0, 1024)) {
            Err(Errno::ADDRINUSE) => Ok(None),
            result => Ok(result.map(|()| Some(socket))?),
        }
    }

    /// Returns `None` if no process of this user listens there yet.
    pub fn connect(name: &str) -> std::io::Result<Option<Self>> {
        let (socket, address) = Self::open(name)?;
        match net::connect(&socket.0, &address) {
            Err(Errno::CONNREFUSED | Errno::AGAIN) => Ok(None),
            result => result.map_err(Into::into).and_then(|()| socket.of_this_user()),
        }
    }

    /// Returns `None` for a connection from another user.
    pub fn accept(&self) -> std::io::Result<Option<Self>> {
        Self(net::accept_with(&self.0, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK)?).of_this_user()
    }

    fn of_this_user(self) -> std::io::Result<Option<Self>> {
        Ok((net::sockopt::socket_peercred(&self.0)?.uid == rustix::process::geteuid()).then_some(self))
    }

    pub fn send(&self, message: &impl Serialize, descriptor: Option<BorrowedFd>) -> std::io::Result<()> {
        let bytes = postcard::to_stdvec(message).map_err(std::io::Error::other)?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut extra = SendAncillaryBuffer::new(&mut space);
        if descriptor.is_some() {
            extra.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
        }
        net::sendmsg(&self.0, &[IoSlice::new(&bytes)], &mut extra, SendFlags::NOSIGNAL)?;
        Ok(())
    }

    /// Reads the message that `readable` announced. Returns `None` if the peer has left or sent nonsense.
    pub fn receive<T: DeserializeOwned>(&self) -> Option<(T, Option<OwnedFd>)> {
        let mut bytes = vec![0; MAX_MESSAGE];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut extra = RecvAncillaryBuffer::new(&mut space);
        let mut read =
            || net::recvmsg(&self.0, &mut [IoSliceMut::new(&mut bytes)], &mut extra, RecvFlags::CMSG_CLOEXEC);
        // A peer that closes with mail unread causes one reset, and its last message comes after that.
        let length = read().or_else(|_| read()).ok()?.bytes;
        let descriptor = extra.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });
        Some((postcard::from_bytes(&bytes[..length]).ok()?, descriptor))
    }
}

/// Waits for one tick at most, and returns the place of a socket that can be read or has closed.
pub(crate) fn readable<'a>(sockets: impl Iterator<Item = &'a Socket>) -> std::io::Result<Option<usize>> {
    let mut polled: Vec<_> =
        sockets.map(|socket| PollFd::from_borrowed_fd(socket.0.as_fd(), PollFlags::IN)).collect();
    match poll(&mut polled, Some(&TICK)) {
        Ok(_) | Err(Errno::INTR) => Ok(polled.iter().position(|socket| !socket.revents().is_empty())),
        Err(error) => Err(error.into()),
    }
}
