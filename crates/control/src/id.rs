//! The unique id: a secret that the ranks share, and the host on which it is good.

use std::os::unix::fs::MetadataExt;

use sha2::{Digest, Sha256, Sha512};

use crate::{Error, Result};

/// The last byte is the version of the rendezvous messages.
const MAGIC: &[u8; 8] = b"allfold\x01";
const HOST: std::ops::Range<usize> = 8..40;
const SECRET: std::ops::RangeFrom<usize> = 64..;

/// Names a communicator that is about to form. One rank makes it and passes it to the others.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct UniqueId([u8; 128]);

impl UniqueId {
    /// Makes a fresh id. This opens no socket and starts no thread.
    pub fn generate() -> std::io::Result<Self> {
        let mut bytes = [0; 128];
        rustix::rand::getrandom(&mut bytes[..], rustix::rand::GetRandomFlags::empty())?;
        bytes[..MAGIC.len()].copy_from_slice(MAGIC);
        bytes[HOST].copy_from_slice(&this_host()?);
        Ok(Self(bytes))
    }

    /// The id that [`UniqueId::to_bytes`] gave. Other bytes are refused when the id is used.
    pub fn from_bytes(bytes: [u8; 128]) -> Self {
        Self(bytes)
    }

    /// The id in a form that can be sent to other processes.
    pub fn to_bytes(self) -> [u8; 128] {
        self.0
    }

    /// An id that every holder of this one computes alike, and that nobody else can.
    #[doc(hidden)]
    pub fn derive(mut self, purpose: &str) -> Self {
        let secret = Sha512::new().chain_update(self.0).chain_update(purpose).finalize();
        self.0[SECRET].copy_from_slice(&secret);
        self
    }

    /// A value that shows knowledge of the id without revealing it.
    pub(crate) fn token(self, purpose: &str) -> u128 {
        u128::from_le_bytes(*self.derive(purpose).0.last_chunk().expect("an id is longer than a token"))
    }

    pub(crate) fn check(self) -> Result<()> {
        if !self.0.starts_with(MAGIC) {
            return Err(Error::ForeignId);
        }
        if self.0[HOST] == this_host()? { Ok(()) } else { Err(Error::OtherHost) }
    }
}

impl std::fmt::Debug for UniqueId {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{:016x}", self.token("name") as u64)
    }
}

/// Names the reach of an abstract socket: one network namespace of one running kernel.
fn this_host() -> std::io::Result<[u8; 32]> {
    let boot = std::fs::read("/proc/sys/kernel/random/boot_id")?;
    let namespace = std::fs::metadata("/proc/self/ns/net")?.ino();
    Ok(Sha256::new().chain_update(boot).chain_update(namespace.to_le_bytes()).finalize().into())
}
