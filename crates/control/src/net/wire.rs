//! What travels on a control connection: sealed frames, and descriptors on one host.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use super::cipher::Cipher;
use super::socket::Socket;

/// Starts ids and connections. The last byte is the version of the control messages.
pub const MAGIC: &[u8; 8] = b"allfold\x05";

/// The limit on a frame between ranks that have shown each other the secret. In the largest job, a round of init may have 8 KiB for each rank.
pub const MAX_FRAME: usize = 1 << 30;

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("control messages are plain data")
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    postcard::from_bytes(bytes)
        .map_err(|error| io::Error::other(format!("a control message is damaged: {error}")))
}

/// A connection that carries sealed messages. Its socket never blocks.
pub struct FramedSocket {
    socket: Socket,
    cipher: Cipher,
    unsent: Vec<u8>,
    /// The frame under way, with its length.
    received: Vec<u8>,
}

impl FramedSocket {
    /// The cipher is the one that the socket's handshake has left.
    pub fn new(socket: Socket, cipher: Cipher) -> Self {
        Self { socket, cipher, unsent: Vec::new(), received: Vec::new() }
    }

    pub fn push(&mut self, message: &impl Serialize) {
        self.unsent.extend(self.cipher.seal(&encode(message)));
    }

    /// Sends as much as the socket takes. A failure is left for the next receive to find.
    pub fn flush(&mut self) {
        while !self.unsent.is_empty() {
            match self.socket.send(&[IoSlice::new(&self.unsent)]) {
                Ok(sent) => drop(self.unsent.drain(..sent)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(_) => self.unsent.clear(),
            }
        }
    }

    pub fn shut(&self) {
        self.socket.shut();
    }

    /// The bytes that have been pushed and not sent.
    pub fn backlog(&self) -> usize {
        self.unsent.len()
    }

    /// Reads no further than the end of a frame, so the socket stays readable if another follows.
    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        loop {
            let length = self.received.first_chunk().map_or(0, |length| u32::from_le_bytes(*length) as usize);
            let (have, whole) = (self.received.len(), size_of::<u32>() + length);
            if length > MAX_FRAME {
                return Err(io::Error::other("a control message is too long"));
            } else if have == whole {
                let frame = std::mem::take(&mut self.received);
                return decode(&self.cipher.open(&frame[size_of::<u32>()..])?).map(Some);
            }
            self.received.resize(whole.min(have + (64 << 10)), 0);
            let read = (&self.socket).read(&mut self.received[have..]);
            self.received.truncate(have + read.as_ref().unwrap_or(&0));
            match read {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(_) => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
                Err(error) => return Err(error),
            }
        }
    }
}

impl AsFd for FramedSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Sends at least one byte on a Unix socket, and perhaps a descriptor.
pub fn send_with(socket: &impl AsFd, bytes: &[u8], descriptor: Option<&OwnedFd>) -> io::Result<()> {
    let (mut space, descriptors) =
        ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], descriptor.map(|it| [it.as_fd()]));
    let mut extra = SendAncillaryBuffer::new(&mut space);
    descriptors.iter().for_each(|it| _ = extra.push(SendAncillaryMessage::ScmRights(it)));
    Ok(net::sendmsg(socket, &[IoSlice::new(bytes)], &mut extra, SendFlags::NOSIGNAL).map(drop)?)
}

/// Takes what [`send_with`] has sent, and gives its length. The kernel drops a descriptor for which the process has no room.
pub fn receive_with(socket: &impl AsFd, bytes: &mut [u8]) -> io::Result<(usize, Option<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut extra = RecvAncillaryBuffer::new(&mut space);
    let received = net::recvmsg(socket, &mut [IoSliceMut::new(bytes)], &mut extra, RecvFlags::CMSG_CLOEXEC)?;
    let descriptor = extra.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    Ok((received.bytes, descriptor))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_beyond_the_limit_is_refused_by_its_length() {
        for (length, is_refused) in [(MAX_FRAME, false), (MAX_FRAME + 1, true)] {
            let (own, other) = std::os::unix::net::UnixStream::pair().unwrap();
            own.set_nonblocking(true).unwrap();
            rustix::io::write(&other, &(length as u32).to_le_bytes()).unwrap();
            let outcome = FramedSocket::new(OwnedFd::from(own).into(), Cipher::new(&[], true))
                .receive::<Vec<u8>>()
                .map_err(|error| error.to_string());
            assert_eq!(
                outcome,
                if is_refused { Err("a control message is too long".into()) } else { Ok(None) }
            );
        }
    }
}
