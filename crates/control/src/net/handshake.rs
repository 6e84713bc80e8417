//! The start of every connection. Each side shows that it has the key of what is called, without revealing it.
//!
//! The caller sends a name and a nonce. The listener says whether it knows the name, and sends a nonce and its
//! proof. The caller sends its proof and a request, and gets a reply. A caller that tries several addresses at
//! once goes beyond the listener's proof on one of them only. The request and all that follows are sealed, with a
//! key that follows from the shared one and both nonces.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::time::Duration;

use hmac::Mac;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};

use super::contact::{Contact, Key, Name, digest, mac, random};
use super::errors::{descriptor_limit, has_used_all};
use super::keepalive::keep_alive;
use super::socket::Socket;
use super::trunk::Channel;
use super::wire::{Cipher, MAGIC, decode, encode};

/// Why a handshake has failed, with the remedy.
pub const KEY_MISMATCH: &str = "it has another key: start all ranks in one job and give all hosts the same \
                                ~/.allfold-key, or give all ranks the same long, random ALLFOLD_SECRET";

/// The limit on a request or a reply.
const MAX_FRAME: u32 = 64 << 10;

/// What the listener says to a name. After `FULL` comes its limit on descriptors.
const UNKNOWN: u8 = 0;
const KNOWN: u8 = 1;
const FULL: u8 = 2;

/// What the other side has said in its handshake: a caller's request, or a listener's reply.
pub struct Hello {
    bytes: Vec<u8>,
    pub(super) cipher: Cipher,
}

impl Hello {
    pub fn read<T: DeserializeOwned>(&self) -> io::Result<T> {
        decode(&self.bytes)
    }

    /// For a [`FramedSocket`](super::wire::FramedSocket) on the same connection.
    pub fn into_cipher(self) -> Cipher {
        self.cipher
    }
}

trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {
    fn into_socket(self: Box<Self>) -> io::Result<Socket>;
}

impl Duplex for TcpStream {
    fn into_socket(self: Box<Self>) -> io::Result<Socket> {
        self.into_std().map(OwnedFd::from).map(Socket::from)
    }
}

impl Duplex for UnixStream {
    fn into_socket(self: Box<Self>) -> io::Result<Socket> {
        self.into_std().map(OwnedFd::from).map(Socket::from)
    }
}

impl Duplex for Channel {
    fn into_socket(self: Box<Self>) -> io::Result<Socket> {
        Ok(Socket::Shared(*self))
    }
}

pub(super) struct Stream(Box<dyn Duplex>);

/// A connection on which the listener has shown the key.
pub(super) struct Verified {
    stream: Stream,
    proof: [u8; 32],
    cipher: Cipher,
}

/// A connection on which the caller has shown the key too.
pub(crate) struct Authenticated {
    stream: Stream,
    cipher: Cipher,
}

/// A connection on which the caller has named something that is here.
pub(super) struct Named {
    stream: Stream,
    name: Name,
    key: Key,
    nonce: [u8; 16],
}

impl Stream {
    pub fn of_tcp(stream: TcpStream) -> io::Result<Self> {
        keep_alive(&stream, Duration::from_secs(5))?;
        stream.set_nodelay(true).map(|()| Self(Box::new(stream)))
    }

    pub fn of_channel(channel: Channel) -> Self {
        Self(Box::new(channel))
    }

    pub fn of_this_user(stream: UnixStream) -> io::Result<Self> {
        if stream.peer_cred()?.uid() != rustix::process::geteuid().as_raw() {
            return Err(io::Error::new(ErrorKind::InvalidData, "it belongs to another user"));
        }
        Ok(Self(Box::new(stream)))
    }

    async fn read<const BYTES: usize>(&mut self) -> io::Result<[u8; BYTES]> {
        let mut bytes = [0; BYTES];
        self.0.read_exact(&mut bytes).await.map(|_| bytes)
    }

    async fn read_frame(&mut self, cipher: &mut Cipher) -> io::Result<Vec<u8>> {
        let length = u32::from_le_bytes(self.read().await?);
        if length > MAX_FRAME {
            return Err(io::Error::other("a control message is too long"));
        }
        let mut bytes = vec![0; length as usize];
        self.0.read_exact(&mut bytes).await.and_then(|_| cipher.open(&bytes))
    }

    async fn check(&mut self, key: &Key, parts: &[&[u8]]) -> io::Result<()> {
        let proof = self.read::<32>().await?;
        mac(key, parts).verify_slice(&proof).map_err(|_| io::Error::new(ErrorKind::InvalidData, KEY_MISMATCH))
    }

    pub async fn greet(mut self, contact: &Contact) -> io::Result<Verified> {
        let own = random::<16>()?;
        self.0.write_all(&[&MAGIC[..], &contact.name, &own].concat()).await?;
        if self.read().await? != *MAGIC {
            return Err(foreign());
        }
        match self.read().await? {
            [KNOWN] => {}
            [FULL] => {
                let text =
                    format!("the process there {}", has_used_all(u64::from_le_bytes(self.read().await?)));
                return Err(io::Error::new(ErrorKind::QuotaExceeded, text));
            }
            _ => {
                return Err(io::Error::new(
                    ErrorKind::NotFound,
                    "the process there has left the job, or is not in it",
                ));
            }
        }
        let theirs = self.read::<16>().await?;
        self.check(&contact.key, &[b"listener", &own, &theirs]).await?;
        let (proof, cipher) =
            (digest(&contact.key, &[b"caller", &own, &theirs]), cipher(&contact.key, [own, theirs], true));
        Ok(Verified { stream: self, proof, cipher })
    }

    /// The start of the listener's side.
    pub async fn read_name(mut self, key_of: impl FnOnce(Name) -> Option<Key>) -> io::Result<Named> {
        let (magic, name, nonce) = (self.read().await?, self.read().await?, self.read().await?);
        let Some(key) = key_of(name).filter(|_| magic == *MAGIC) else {
            self.0.write_all(&[&MAGIC[..], &[UNKNOWN]].concat()).await?;
            return Err(ErrorKind::NotFound.into());
        };
        Ok(Named { stream: self, name, key, nonce })
    }

    /// The whole of the listener's side, if the process has no descriptor for the connection.
    pub async fn reject(mut self) -> io::Result<()> {
        self.read::<{ size_of::<([u8; 8], Name, [u8; 16])>() }>().await?;
        self.0.write_all(&[&MAGIC[..], &[FULL], &descriptor_limit().to_le_bytes()].concat()).await
    }
}

impl Named {
    /// Returns the name and the request.
    pub async fn authenticate(self) -> io::Result<(Authenticated, Name, Vec<u8>)> {
        let (Self { mut stream, name, key, nonce: theirs }, own) = (self, random::<16>()?);
        let proof = digest::<32>(&key, &[b"listener", &theirs, &own]);
        stream.0.write_all(&[&MAGIC[..], &[KNOWN], &own, &proof].concat()).await?;
        stream.check(&key, &[b"caller", &theirs, &own]).await?;
        let mut cipher = cipher(&key, [theirs, own], false);
        let request = stream.read_frame(&mut cipher).await?;
        Ok((Authenticated { stream, cipher }, name, request))
    }
}

impl Verified {
    /// Returns the reply.
    pub async fn deliver(self, request: &[u8]) -> io::Result<(Socket, Hello)> {
        let Self { mut stream, proof, mut cipher } = self;
        stream.0.write_all(&[&proof[..], &cipher.seal(request)].concat()).await?;
        let reply = stream.read_frame(&mut cipher).await?;
        Authenticated { stream, cipher }.hand_over(reply)
    }
}

impl Authenticated {
    pub async fn reply(mut self, reply: &[u8]) -> io::Result<()> {
        self.stream.0.write_all(&self.cipher.seal(reply)).await
    }

    /// Ends the handshake, and answers the [query](super::ask) that came with it.
    pub async fn answer(mut self, answer: &impl Serialize) -> io::Result<()> {
        let frames = [self.cipher.seal(&[]), self.cipher.seal(&encode(answer))].concat();
        self.stream.0.write_all(&frames).await
    }

    /// For use outside the runtime, with what the other side has said. The socket does not block.
    pub fn hand_over(self, bytes: Vec<u8>) -> io::Result<(Socket, Hello)> {
        Ok((self.stream.0.into_socket()?, Hello { bytes, cipher: self.cipher }))
    }
}

/// The caller's nonce comes first.
fn cipher(key: &Key, nonces: [[u8; 16]; 2], is_caller: bool) -> Cipher {
    Cipher::new(&digest::<32>(key, &[b"session", nonces.as_flattened()]), is_caller)
}

pub(super) fn foreign() -> io::Error {
    io::Error::new(ErrorKind::Unsupported, "another program, or another version of allfold, listens there")
}
