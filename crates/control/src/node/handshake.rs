//! The start of every connection. Each side shows that it has the key of what is called, without revealing it.
//!
//! The caller sends a name and a nonce. The listener says whether it knows the name, and sends a nonce and its
//! proof. The caller sends its proof and a note, and gets a reply. A caller that tries several addresses at
//! once goes beyond the listener's proof on one of them only.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};

use hmac::Mac;
use serde::Serialize;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::contact::{Contact, Key, Name, digest, mac, random};
use crate::wire::{MAGIC, encode, frame};

/// The limit on a note or a reply.
const LONGEST: u32 = 64 << 10;

pub(super) trait Duplex: AsyncRead + AsyncWrite + AsFd + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + AsFd + Send + Unpin> Duplex for T {}

pub(super) struct Stream(pub Box<dyn Duplex>);

/// A connection on which the listener has shown the key.
pub(super) struct Greeted {
    stream: Stream,
    proof: [u8; 32],
}

/// A connection on which the caller has named something that is here.
pub(super) struct Named {
    stream: Stream,
    name: Name,
    key: Key,
    nonce: [u8; 16],
}

impl Stream {
    async fn read<const BYTES: usize>(&mut self) -> io::Result<[u8; BYTES]> {
        let mut bytes = [0; BYTES];
        self.0.read_exact(&mut bytes).await.map(|_| bytes)
    }

    async fn read_frame(&mut self) -> io::Result<Vec<u8>> {
        let length = u32::from_le_bytes(self.read().await?);
        if length > LONGEST {
            return Err(io::Error::other("a control message is too long"));
        }
        let mut bytes = vec![0; length as usize];
        self.0.read_exact(&mut bytes).await.map(|_| bytes)
    }

    async fn check(&mut self, key: &Key, parts: &[&[u8]]) -> io::Result<()> {
        let proof = self.read::<32>().await?;
        let wrong = "it has another secret: ALLFOLD_SECRET must be the same on all ranks";
        mac(key, parts).verify_slice(&proof).map_err(|_| io::Error::new(ErrorKind::InvalidData, wrong))
    }

    pub async fn greet(mut self, contact: &Contact) -> io::Result<Greeted> {
        let own = random::<16>()?;
        self.0.write_all(&[&MAGIC[..], &contact.name, &own].concat()).await?;
        if self.read().await? != *MAGIC {
            return Err(io::Error::new(
                ErrorKind::NotFound,
                "another program, or another version of allfold, listens there",
            ));
        } else if self.read().await? != [1] {
            return Err(io::Error::new(
                ErrorKind::NotFound,
                "the process there has left the job, or is not in it",
            ));
        }
        let theirs = self.read::<16>().await?;
        self.check(&contact.key, &[b"listener", &own, &theirs]).await?;
        Ok(Greeted { stream: self, proof: digest(&contact.key, &[b"caller", &own, &theirs]) })
    }

    /// The start of the listener's side.
    pub async fn hear(mut self, key_of: impl FnOnce(Name) -> Option<Key>) -> io::Result<Named> {
        let (magic, name, nonce) = (self.read().await?, self.read().await?, self.read().await?);
        let Some(key) = key_of(name).filter(|_| magic == *MAGIC) else {
            self.0.write_all(&[&MAGIC[..], &[0]].concat()).await?;
            return Err(ErrorKind::NotFound.into());
        };
        Ok(Named { stream: self, name, key, nonce })
    }

    pub async fn reply(&mut self, reply: &[u8]) -> io::Result<()> {
        self.0.write_all(&frame(reply)).await
    }

    /// Ends the handshake, and answers the [question](super::ask) that came with it.
    pub async fn tell(&mut self, answer: &impl Serialize) -> io::Result<()> {
        self.0.write_all(&[frame(&[]), frame(&encode(answer))].concat()).await
    }

    /// The socket, for use outside the runtime. It does not block.
    pub fn socket(&self) -> io::Result<OwnedFd> {
        self.0.as_fd().try_clone_to_owned()
    }
}

impl Named {
    /// Returns the name and the note.
    pub async fn answer(self) -> io::Result<(Stream, Name, Vec<u8>)> {
        let (Self { mut stream, name, key, nonce: theirs }, own) = (self, random::<16>()?);
        let proof = digest::<32>(&key, &[b"listener", &theirs, &own]);
        stream.0.write_all(&[&MAGIC[..], &[1], &own, &proof].concat()).await?;
        stream.check(&key, &[b"caller", &theirs, &own]).await?;
        stream.read_frame().await.map(|note| (stream, name, note))
    }
}

impl Greeted {
    /// Returns the reply.
    pub async fn deliver(mut self, note: &[u8]) -> io::Result<(OwnedFd, Vec<u8>)> {
        self.stream.0.write_all(&[&self.proof[..], &frame(note)].concat()).await?;
        let reply = self.stream.read_frame().await?;
        Ok((self.stream.socket()?, reply))
    }
}
