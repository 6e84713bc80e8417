//! The unique id: the address of a communicator's bootstrap root, and its key.

use std::io;
use std::net::{IpAddr, ToSocketAddrs};

use allfold_settings::warn_once;
use serde::{Deserialize, Serialize};

use super::error::{Error, Result};
use super::roots::Roots;
use super::secret;
use crate::environment::{bad_setting, environment};
use crate::net::contact::{Contact, ListenAddress, Name, digest};
use crate::net::explained;
use crate::net::wire::{MAGIC, encode};

/// Names a communicator that is about to form. One process makes it and passes it to the ranks.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct UniqueId([[u8; 32]; 4]);

#[derive(Serialize, Deserialize)]
pub(crate) struct Contents {
    /// Tells the bootstraps at one root apart.
    pub instance: Name,
    /// The root does not exist until rank 0 opens it.
    pub opened_by_rank_0: bool,
    pub root: Contact,
}

impl UniqueId {
    /// Makes a fresh id. The ranks meet at this process, which must live until they have. If `NCCL_COMM_ID`
    /// is set, they meet at that address, and every process of the job gets the same id: its key comes from
    /// `ALLFOLD_SECRET`, or else from `~/.allfold-key`, which is made on first use.
    pub fn generate() -> io::Result<Self> {
        match environment("NCCL_COMM_ID") {
            Some(address) => Self::at("NCCL_COMM_ID", &address),
            None => Self::fresh(true),
        }
    }

    /// Makes a fresh id. Unless it is `networked`, its ranks must be on this host, and open no port to meet.
    #[doc(hidden)]
    pub fn fresh(networked: bool) -> io::Result<Self> {
        Roots::get().and_then(|it| it.create(networked)).map(Self::of_root).map_err(explained)
    }

    pub(crate) fn of_root(root: Contact) -> Self {
        Contents { instance: [0; 8], opened_by_rank_0: false, root }.encode()
    }

    /// The id of the job whose rank 0 will listen at an address, which comes from `origin`.
    pub(crate) fn at(origin: &str, address: &str) -> io::Result<Self> {
        let place = resolve(origin, address)?;
        Ok(Self::agreed(&place.port.to_string(), place, &secret::of_job()?))
    }

    /// Likewise, with a secret of the caller's own.
    #[doc(hidden)]
    pub fn at_with_secret(address: &str, secret: &[u8]) -> io::Result<Self> {
        let place = resolve("the caller", address)?;
        Ok(Self::agreed(&place.port.to_string(), place, secret))
    }

    /// The id of the job of this name, all of whose ranks are on this host. It needs no key file: they meet at an
    /// abstract socket, where the kernel vouches for the user of each side.
    pub(crate) fn of_local_job(job: &str) -> io::Result<Self> {
        let mut place = ListenAddress::here(Name::default()).map_err(explained)?;
        place.socket = digest(job.as_bytes(), &[&place.user.to_le_bytes()]);
        Ok(Self::agreed(job, place, environment("ALLFOLD_SECRET").unwrap_or_default().as_bytes()))
    }

    fn agreed(name: &str, place: ListenAddress, secret: &[u8]) -> Self {
        let name: Name = digest(name.as_bytes(), &[]);
        let root = Contact { at: place, name, key: digest(secret, &[b"root", &name]) };
        Contents { instance: [0; 8], opened_by_rank_0: true, root }.encode()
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

    /// The id of another bootstrap at the same root.
    #[doc(hidden)]
    pub fn named(self, instance: &impl Serialize) -> Result<Self> {
        Ok(Contents { instance: digest(&encode(instance), &[]), ..self.decode()? }.encode())
    }

    pub(crate) fn decode(self) -> Result<Contents> {
        let bytes = self.to_bytes();
        bytes.strip_prefix(MAGIC).and_then(|rest| postcard::from_bytes(rest).ok()).ok_or(Error::ForeignId)
    }
}

/// Reads `host:port` or `[address]:port` as NCCL does: the port is the low 16 bits of its first digits, or -1 if it is
/// left out, and what follows is passed over.
fn resolve(origin: &str, address: &str) -> io::Result<ListenAddress> {
    let bad = |why: &dyn std::fmt::Display| {
        bad_setting(format!("{origin} gives {address:?}, which is no host:port or [address]:port: {why}"))
    };
    let (host, rest, if_absent) = match address.strip_prefix('[').and_then(|it| it.split_once(']')) {
        Some((host, rest)) => (host.split_once('%').map_or(host, |it| it.0), rest, 0),
        None => {
            let (host, rest) = address.split_at(address.find([':', ',']).unwrap_or(address.len()));
            (host, rest, u16::MAX)
        }
    };
    let port = match rest.strip_prefix(':').filter(|text| !text.is_empty()) {
        None => if_absent,
        Some(text) => {
            let digits = text.trim_start_matches([' ', '+']).bytes().take_while(u8::is_ascii_digit);
            digits.fold(0u16, |port, digit| port.wrapping_mul(10).wrapping_add((digit - b'0').into()))
        }
    };
    if port == 0 {
        return Err(bad(&"the port must be 1 to 65535"));
    }
    let addresses = (host, port).to_socket_addrs().map_err(|error| bad(&error))?.map(|it| it.ip()).collect();
    if rest != format!(":{port}") {
        warn_once(origin, format_args!("{origin} gives {address:?}, which is taken to mean port {port}"));
    }
    Ok(ListenAddress { port, addresses, ..ListenAddress::default() })
}

impl Contents {
    /// Leaves out the worst addresses if there is no room for all. One of IPv6 takes the room of three of IPv4, so all
    /// but the best of those go first.
    fn encode(mut self) -> UniqueId {
        let mut bytes = [0; 128];
        bytes[..MAGIC.len()].copy_from_slice(MAGIC);
        while postcard::to_slice(&self, &mut bytes[MAGIC.len()..]).is_err() {
            let ListenAddress { addresses, equals, .. } = &mut self.root.at;
            let [best, worst] =
                [addresses.iter().position(IpAddr::is_ipv6), addresses.iter().rposition(IpAddr::is_ipv6)];
            let surplus = worst.filter(|_| worst != best).unwrap_or(addresses.len() - 1);
            addresses.remove(surplus);
            *equals -= u8::from(surplus < usize::from(*equals));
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
    use std::net::Ipv6Addr;

    use super::*;

    #[test]
    fn an_id_keeps_the_best_addresses_that_fit() {
        let kept = |addresses: &[IpAddr]| {
            let place = ListenAddress {
                port: u16::MAX,
                user: u32::MAX,
                addresses: addresses.into(),
                ..ListenAddress::default()
            };
            let id = UniqueId::from_bytes(UniqueId::agreed("job", place, &[]).to_bytes());
            id.named(&7).unwrap().decode().unwrap().root.at.addresses
        };
        let ipv6: Vec<_> = (1..20).map(|last| IpAddr::V6(Ipv6Addr::from_bits(last))).collect();
        let ipv4: Vec<_> = (1..20).map(|last| IpAddr::from([10, 0, 0, last])).collect();
        assert_eq!(kept(&ipv6), ipv6[..3]);
        assert_eq!(kept(&[&ipv6[..], &ipv4[..4]].concat()), [&ipv6[..2], &ipv4[..4]].concat());
        assert_eq!(kept(&[&ipv6[..], &ipv4].concat()), [&ipv6[..1], &ipv4[..8]].concat());
    }

    #[test]
    fn an_address_is_read_as_nccl_reads_it() {
        for (text, address, port) in [
            ("127.0.0.1:29500", "127.0.0.1", 29500),
            ("127.0.0.1:29500/tcp", "127.0.0.1", 29500),
            ("127.0.0.1:29500,127.0.0.2:29501", "127.0.0.1", 29500),
            ("127.0.0.1:70000", "127.0.0.1", 4464),
            ("127.0.0.1", "127.0.0.1", 65535),
            ("[::1]:29500", "::1", 29500),
            ("[fe80::1%eth0]:29500", "fe80::1", 29500),
        ] {
            let place = resolve("NCCL_COMM_ID", text).unwrap();
            assert_eq!((place.addresses, place.port), (vec![address.parse().unwrap()], port), "{text}");
        }
    }

    #[test]
    fn a_bad_address_is_named_with_its_variable() {
        for address in ["127.0.0.1:0", "127.0.0.1:http", "[::1]", "::1"] {
            let text = resolve("NCCL_COMM_ID", address).unwrap_err().to_string();
            assert!(text.contains("NCCL_COMM_ID") && text.contains(address), "{text}");
        }
    }
}
