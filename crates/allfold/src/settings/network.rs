//! The variables for links between hosts. A communicator on one host does not read them.

use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use allfold_settings::get as environment;
use allfold_topology::Distance;
use allfold_transports::net::rdma;
use serde::{Deserialize, Serialize};

use super::p2p::P2pLevel;
use super::variables::Variables;
use crate::error::{Result, ensure};

/// NCCL's limits.
const MAX_SOCKET_THREADS: usize = 16;
const MAX_SOCKETS: usize = 64;
const MAX_QUEUE_PAIRS: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum NetworkKind {
    Tcp,
    Rdma,
}

#[derive(Debug)]
pub struct NetworkSettings {
    /// If the user has chosen.
    pub kind: Option<NetworkKind>,
    /// Whether a plugin may serve, and if one must, its name.
    pub plugin: Option<Option<String>>,
    /// TCP connections to each peer.
    pub sockets: Option<usize>,
    /// In each RDMA connection.
    pub queue_pairs: usize,
    pub rdma: rdma::Settings,
    /// The farthest that a NIC may be from a GPU whose memory it reaches, if any may.
    pub gpu_direct: Option<Distance>,
    /// Whether it may also lie behind the CPU, if C2C joins that to the GPU.
    pub gpu_direct_by_c2c: bool,
    pub ignores_affinity: bool,
    pub encrypts: bool,
    /// The program's own, or else `ALLFOLD_SECRET`. It adds to the id's key, which a launcher may have passed on in clear.
    pub key: Option<Key>,
}

/// It shows in no log.
#[derive(Clone)]
pub struct Key(pub Arc<[u8]>);

impl std::fmt::Debug for Key {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("a key")
    }
}

static KEY: Mutex<Option<Key>> = Mutex::new(None);

/// For the communicators that this process starts from now on.
pub fn set_encryption_key(key: Option<&[u8]>) {
    *KEY.lock().expect("nothing panics under this lock") = key.map(|key| Key(key.into()));
}

impl NetworkSettings {
    /// As in NCCL, a communicator's traffic class stands in for two variables.
    pub fn with_traffic_class(class: Option<u8>) -> Result<Self> {
        Self::read_with_class(environment, class)
    }

    fn read_with_class(variable: impl Fn(&str) -> Option<String>, class: Option<u8>) -> Result<Self> {
        let fits = |name: &str, class| name == "NCCL_IB_TC" || (name == "NCCL_IB_SL" && class < 16);
        Self::read(&Variables(&|name| {
            variable(name).or_else(|| class.filter(|&it| fits(name, it)).map(|it| it.to_string()))
        }))
    }

    pub fn from_environment() -> Result<Self> {
        Self::read(&Variables(&environment))
    }

    fn read(variables: &Variables) -> Result<Self> {
        let is_disabled = variables.flag("NCCL_IB_DISABLE")? == Some(true);
        let (name, unless_told) = (variables.text("NCCL_NET"), is_disabled.then_some(NetworkKind::Tcp));
        let (kind, plugin) = match name.to_uppercase().as_str() {
            "" => (unless_told, Some(None)),
            "SOCKET" => (Some(NetworkKind::Tcp), None),
            "IB" => (Some(NetworkKind::Rdma), None),
            _ => (unless_told, Some(Some(name))),
        };
        ensure!(
            !is_disabled || kind != Some(NetworkKind::Rdma),
            Usage,
            "NCCL_NET is IB, but NCCL_IB_DISABLE turns that network off"
        );
        let threads =
            variables.number("NCCL_SOCKET_NTHREADS")?.map(|threads| threads.min(MAX_SOCKET_THREADS));
        let sockets = threads.into_iter().chain(variables.number("NCCL_NSOCKS_PERTHREAD")?);
        let key = KEY.lock().expect("nothing panics under this lock").clone();
        Ok(Self {
            encrypts: variables.flag("ALLFOLD_ENCRYPT")? == Some(true) || key.is_some(),
            key: key.or_else(|| variables.0("ALLFOLD_SECRET").map(|secret| Key(secret.as_bytes().into()))),
            kind,
            plugin,
            sockets: sockets.reduce(usize::saturating_mul).map(|sockets| sockets.clamp(1, MAX_SOCKETS)),
            queue_pairs: variables.cap("NCCL_IB_QPS_PER_CONNECTION")?.unwrap_or(1).min(MAX_QUEUE_PAIRS),
            rdma: rdma_settings(variables)?,
            gpu_direct: gpu_direct(variables),
            gpu_direct_by_c2c: variables.flag("NCCL_NET_GDR_C2C")? != Some(false)
                && P2pLevel::read(variables, "NCCL_NET_GDR_LEVEL").is_none(),
            ignores_affinity: variables.flag("NCCL_IGNORE_CPU_AFFINITY")? == Some(true),
        })
    }
}

fn gpu_direct(variables: &Variables) -> Option<Distance> {
    use Distance::*;
    let level = P2pLevel::read(variables, "NCCL_NET_GDR_LEVEL").unwrap_or(P2pLevel::Switches);
    // No NIC is as near as another GPU.
    [OneSwitch, Switches, Cpu, BetweenCpus].into_iter().find(|&distance| level == distance.into())
}

fn rdma_settings(variables: &Variables) -> Result<rdma::Settings> {
    let at_most = |name, most: u16| -> Result<Option<u16>> {
        let fitting = |value| u16::try_from(value).ok().filter(|&value| value <= most);
        let value = variables.number(name)?;
        Ok(value
            .and_then(|value| fitting(value).or_else(|| variables.ignore(name, &format!("at most {most}")))))
    };
    let byte = |name, most: u8| at_most(name, most.into()).map(|value| value.map(|value| value as u8));
    let prefers_ipv6 = match variables.text("NCCL_IB_ADDR_FAMILY").as_str() {
        "" | "AF_INET" => false,
        "AF_INET6" => true,
        _ => variables.ignore("NCCL_IB_ADDR_FAMILY", "AF_INET or AF_INET6").unwrap_or(false),
    };
    let traffic_class = byte("NCCL_IB_TC", u8::MAX)?.unwrap_or(0);
    Ok(rdma::Settings {
        devices: variables.text("NCCL_IB_HCA"),
        gid_index: byte("NCCL_IB_GID_INDEX", u8::MAX)?,
        prefers_ipv6,
        address_range: address_range(variables, prefers_ipv6),
        pkey_index: at_most("NCCL_IB_PKEY", u16::MAX)?.unwrap_or(0),
        // NCCL's manual says that 32 and more are as 0: no timeout.
        timeout: variables.number("NCCL_IB_TIMEOUT")?.map_or(20, |it| if it < 32 { it as u8 } else { 0 }),
        retries: variables.number("NCCL_IB_RETRY_CNT")?.map_or(7, |retries| retries.min(7) as u8),
        traffic_class,
        credit_traffic_class: byte("NCCL_IB_FIFO_TC", u8::MAX)?.unwrap_or(traffic_class),
        relaxes_order: variables.flag("NCCL_IB_PCI_RELAXED_ORDERING")? != Some(false),
        routes_adaptively: variables
            .integer("NCCL_IB_ADAPTIVE_ROUTING")
            .filter(|&it| it != -2)
            .map(|it| it != 0),
        adaptive_threshold: variables.number("NCCL_IB_AR_THRESHOLD")?.unwrap_or(8192),
        uses_ece: variables.flag("NCCL_IB_ECE_ENABLE")? != Some(false),
        service_level: byte("NCCL_IB_SL", 15)?.unwrap_or(0),
    })
}

fn address_range(variables: &Variables, is_ipv6: bool) -> Option<(IpAddr, u32)> {
    const NAME: &str = "NCCL_IB_ADDR_RANGE";
    let text = Some(variables.text(NAME)).filter(|text| !text.is_empty())?;
    let range =
        text.split_once('/').and_then(|(network, prefix)| network.parse().ok().zip(prefix.parse().ok()));
    let fits = |(network, prefix): &(IpAddr, u32)| {
        network.is_ipv6() == is_ipv6 && *prefix <= if is_ipv6 { 128 } else { 32 }
    };
    range
        .filter(fits)
        .or_else(|| variables.ignore(NAME, "a network of NCCL_IB_ADDR_FAMILY, as in 10.1.0.0/16"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_all(values: &[(&str, &str)]) -> Result<NetworkSettings> {
        NetworkSettings::read(&Variables(&|asked| {
            values.iter().find(|it| it.0 == asked).map(|it| it.1.into())
        }))
    }

    #[test]
    fn a_variable_beats_the_traffic_class_of_the_config() {
        let classes = |set: &str, class| {
            let rdma =
                NetworkSettings::read_with_class(|name| (name == set).then(|| "3".into()), Some(class))
                    .unwrap()
                    .rdma;
            [rdma.traffic_class, rdma.service_level]
        };
        assert_eq!(
            [classes("", 5), classes("", 106), classes("NCCL_IB_TC", 5), classes("NCCL_IB_SL", 5)],
            [[5, 5], [106, 0], [3, 5], [5, 3]]
        );
    }

    fn with(name: &str, value: &str) -> NetworkSettings {
        with_all(&[(name, value)]).unwrap()
    }

    #[test]
    fn values_mean_what_they_mean_to_nccl() {
        assert_eq!(with("NCCL_NET", " socket ").kind, Some(NetworkKind::Tcp));
        assert_eq!(with("NCCL_IB_DISABLE", "0").kind, None);
        assert_eq!(with("NCCL_IB_GID_INDEX", "-1").rdma.gid_index, None);
        assert_eq!(with("NCCL_IB_RETRY_CNT", "1000").rdma.retries, 7);
        assert_eq!(with("NCCL_IB_PKEY", "0x2").rdma.pkey_index, 2);
        assert_eq!(with("NCCL_IB_QPS_PER_CONNECTION", "500").queue_pairs, 128);
        assert_eq!(
            ["31", "32", "50", "-1"].map(|it| with("NCCL_IB_TIMEOUT", it).rdma.timeout),
            [31, 0, 0, 20]
        );
        assert_eq!(
            ["0", "99", "-2"].map(|it| with("NCCL_SOCKET_NTHREADS", it).sockets),
            [Some(1), Some(16), None]
        );
        assert_eq!(with("NCCL_IB_TC", "106").rdma.credit_traffic_class, 106);
        let rdma = with_all(&[("NCCL_IB_TC", "106"), ("NCCL_IB_FIFO_TC", "192")]).unwrap().rdma;
        assert_eq!((rdma.traffic_class, rdma.credit_traffic_class), (106, 192));
        let rdma = with_all(&[("NCCL_IB_ADDR_FAMILY", "AF_INET6"), ("NCCL_IB_ADDR_RANGE", "fd00::/64")])
            .unwrap()
            .rdma;
        assert_eq!((rdma.prefers_ipv6, rdma.address_range), (true, Some(("fd00::".parse().unwrap(), 64))));
        assert!(with_all(&[("NCCL_NET", "IB"), ("NCCL_IB_DISABLE", "1")]).is_err());
    }

    #[test]
    fn gpu_direct_has_all_the_levels_of_nccl() {
        use Distance::*;
        for (levels, distance) in [
            ("LOC NVL NVB C2C 0", None),
            ("PIX 1", Some(OneSwitch)),
            ("PXB P2C PXN 2", Some(Switches)),
            ("phb 3 0x3", Some(Cpu)),
            ("SYS 4 5 10", Some(BetweenCpus)),
        ] {
            levels
                .split(' ')
                .for_each(|it| assert_eq!(with("NCCL_NET_GDR_LEVEL", it).gpu_direct, distance, "{it}"));
        }
    }

    #[test]
    fn a_value_with_no_meaning_gives_a_warning_and_the_default() {
        let default = format!("{:?}", with_all(&[]).unwrap());
        for (name, value) in [
            ("NCCL_NET_GDR_LEVEL", "near"),
            ("NCCL_IB_GID_INDEX", "256"),
            ("NCCL_IB_SL", "16"),
            ("NCCL_IB_TC", "256"),
            ("NCCL_IB_QPS_PER_CONNECTION", "0"),
            ("NCCL_IB_ADDR_FAMILY", "IPv6"),
            ("NCCL_IB_ADDR_RANGE", "10.0.0.0/33"),
        ] {
            assert_eq!(format!("{:?}", with(name, value)), default);
            let warnings = allfold_settings::value_warnings();
            assert!(warnings.iter().any(|text| text.contains(name) && text.contains(value)), "{warnings:?}");
        }
    }
}
