//! The unique id: the door at which a communicator's ranks meet, and the secret that opens it.

use std::io;
use std::net::ToSocketAddrs;

use serde::{Deserialize, Serialize};

use crate::contact::{Contact, Place, digest, scope};
use crate::node::Node;
use crate::wire::{MAGIC, encode};
use crate::{Error, Result, bad_setting, environment};

/// Names a communicator that is about to form. One process makes it and passes it to the ranks.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct UniqueId([[u8; 32]; 4]);

#[derive(Serialize, Deserialize)]
pub(crate) struct Invitation {
    /// Tells the meetings at one door apart.
    pub meeting: [u8; 8],
    /// The door does not exist until rank 0 opens it.
    pub opened_by_rank_0: bool,
    pub door: Contact,
}

impl UniqueId {
    /// Makes a fresh id. The ranks meet at this process, which must live until they have. If `NCCL_COMM_ID`
    /// is set, they meet at that address, and every process gets the same id.
    pub fn generate() -> io::Result<Self> {
        match environment("NCCL_COMM_ID") {
            Some(address) => Self::at("NCCL_COMM_ID", &address),
            None => Self::fresh(true),
        }
    }

    /// Makes a fresh id. Unless it is `networked`, its ranks must be on this host, and open no port to meet.
    #[doc(hidden)]
    pub fn fresh(networked: bool) -> io::Result<Self> {
        let door = Node::get()?.new_door(networked)?;
        Ok(Invitation { meeting: [0; 8], opened_by_rank_0: false, door }.encode())
    }

    /// The id of the job whose rank 0 will listen at an address, which comes from `origin`.
    #[doc(hidden)]
    pub fn at(origin: &str, address: &str) -> io::Result<Self> {
        let found = address.to_socket_addrs().map_err(|error| {
            bad_setting(format!(
                "{origin} gives {address:?}, which is no host:port or [address]:port: {error}"
            ))
        })?;
        let mut place = Place::default();
        for address in found {
            place.port = address.port();
            place.addresses.push(address.ip());
        }
        if place.port == 0 {
            return Err(bad_setting(format!("{origin} gives {address:?}, but the port must not be 0")));
        }
        Ok(Self::agreed(&place.port.to_string(), place))
    }

    /// The id of the job of this name, all of whose ranks are on this host.
    #[doc(hidden)]
    pub fn of_local_job(job: &str) -> io::Result<Self> {
        let socket = digest(job.as_bytes(), &[&rustix::process::geteuid().as_raw().to_le_bytes()]);
        Ok(Self::agreed(job, Place { scope: scope()?, socket, ..Place::default() }))
    }

    fn agreed(name: &str, place: Place) -> Self {
        let key = digest(environment("ALLFOLD_SECRET").unwrap_or_default().as_bytes(), &[b"door"]);
        let door = Contact { place, name: digest(name.as_bytes(), &[]), key };
        Invitation { meeting: [0; 8], opened_by_rank_0: true, door }.encode()
    }

    /// A number that stands for the id, and tells nothing of its secret.
    #[doc(hidden)]
    pub fn digest(self) -> u64 {
        u64::from_le_bytes(digest(&self.to_bytes(), &[]))
    }

    /// The id that [`UniqueId::to_bytes`] gave. Other bytes are refused when the id is used.
    pub fn from_bytes(bytes: [u8; 128]) -> Self {
        Self(bytes.as_chunks().0.try_into().expect("four times 32 bytes"))
    }

    /// The id in a form that can be sent to other processes.
    pub fn to_bytes(self) -> [u8; 128] {
        self.0.as_flattened().try_into().expect("four times 32 bytes")
    }

    /// The id of another meeting at the same door.
    #[doc(hidden)]
    pub fn named(self, meeting: &impl Serialize) -> Result<Self> {
        Ok(Invitation { meeting: digest(&encode(meeting), &[]), ..self.decode()? }.encode())
    }

    pub(crate) fn decode(self) -> Result<Invitation> {
        let bytes = self.to_bytes();
        bytes.strip_prefix(MAGIC).and_then(|rest| postcard::from_bytes(rest).ok()).ok_or(Error::ForeignId)
    }
}

impl Invitation {
    /// Leaves out the worst addresses if there is no room for all.
    fn encode(mut self) -> UniqueId {
        let mut bytes = [0; 128];
        bytes[..MAGIC.len()].copy_from_slice(MAGIC);
        while postcard::to_slice(&self, &mut bytes[MAGIC.len()..]).is_err() {
            self.door.place.addresses.pop();
            bytes[MAGIC.len()..].fill(0);
        }
        UniqueId::from_bytes(bytes)
    }
}

/// As 256 hexadecimal digits. They hold the job's secret.
impl std::fmt::Display for UniqueId {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&hex::encode(self.to_bytes()))
    }
}

impl std::str::FromStr for UniqueId {
    type Err = io::Error;

    fn from_str(text: &str) -> io::Result<Self> {
        let mut bytes = [0; 128];
        let bad = |error| bad_setting(format!("an id is 256 hexadecimal digits, and this is none: {error}"));
        hex::decode_to_slice(text.trim(), &mut bytes).map_err(bad).map(|()| Self::from_bytes(bytes))
    }
}

/// A digest, which is safe to log.
impl std::fmt::Debug for UniqueId {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{:016x}", self.digest())
    }
}

#[cfg(test)]
mod tests {
    use std::net::{IpAddr, Ipv6Addr};

    use super::*;

    #[test]
    fn an_id_keeps_the_best_addresses_that_fit() {
        let addresses: Vec<_> = (1..20).map(|last| IpAddr::V6(Ipv6Addr::from_bits(last))).collect();
        let place = Place { port: u16::MAX, addresses: addresses.clone(), ..Place::default() };
        let id = UniqueId::from_bytes(UniqueId::agreed("job", place).to_bytes());
        assert_eq!(id.named(&7).unwrap().decode().unwrap().door.place.addresses, addresses[..3]);
    }

    #[test]
    fn a_bad_address_is_named_with_its_variable() {
        for address in ["127.0.0.1", "127.0.0.1:0", "127.0.0.1:70000", "[::1]"] {
            let text = UniqueId::at("NCCL_COMM_ID", address).unwrap_err().to_string();
            assert!(text.contains("NCCL_COMM_ID") && text.contains(address), "{text}");
        }
    }
}
