//! How a process, and something in it, is reached.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;

use hmac::{Hmac, Mac};
use serde::{Deserialize, Serialize};
use sha2::Sha256;

pub(crate) type Name = [u8; 8];
pub(crate) type Key = [u8; 16];

/// Where a process listens.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Place {
    /// Processes of the same [`scope`] use the abstract socket, which needs no network.
    pub scope: Name,
    pub socket: Name,
    pub port: u16,
    /// Best first.
    pub addresses: Vec<IpAddr>,
    /// How many addresses are as good as the first.
    pub equals: u8,
}

/// All that a caller needs to reach a mailbox or a door, and to be let in. Whoever has it is trusted.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Contact {
    pub(crate) place: Place,
    pub(crate) name: Name,
    pub(crate) key: Key,
}

impl Place {
    pub fn socket_path(&self) -> String {
        format!("\0allfold-{:016x}", u64::from_le_bytes(self.socket))
    }
}

impl Contact {
    /// Keeps only the address to which a socket is connected, so that a new dial need not wait for the others.
    pub fn pin(&mut self, socket: impl AsFd) {
        if let Ok(Some(Ok(address))) = rustix::net::getpeername(socket).map(|it| it.map(SocketAddr::try_from))
        {
            (self.place.addresses, self.place.equals) = (vec![address.ip()], 1);
        }
    }

    /// Equal for processes that can pass descriptors to each other.
    pub(crate) fn scope(&self) -> u64 {
        u64::from_le_bytes(self.place.scope)
    }
}

/// Names the reach of an abstract socket: one network namespace of one running kernel.
pub(crate) fn scope() -> io::Result<Name> {
    let boot = std::fs::read("/proc/sys/kernel/random/boot_id")?;
    Ok(digest(&boot, &[&std::fs::metadata("/proc/self/ns/net")?.ino().to_le_bytes()]))
}

pub(crate) fn random<const BYTES: usize>() -> io::Result<[u8; BYTES]> {
    let mut bytes = [0; BYTES];
    rustix::rand::getrandom(&mut bytes[..], rustix::rand::GetRandomFlags::empty())?;
    Ok(bytes)
}

pub(crate) fn mac(key: &[u8], parts: &[&[u8]]) -> Hmac<Sha256> {
    parts.iter().fold(Hmac::new_from_slice(key).expect("HMAC takes any key"), Mac::chain_update)
}

pub(crate) fn digest<const BYTES: usize>(key: &[u8], parts: &[&[u8]]) -> [u8; BYTES] {
    *mac(key, parts).finalize().into_bytes().first_chunk().expect("a digest has 32 bytes")
}
