//! The variables for links between hosts. A communicator on one host does not read them.

use allfold_topology::Distance;
use allfold_transports::net::rdma;
use serde::{Deserialize, Serialize};

use super::{Variables, environment};
use crate::error::{ErrorKind, Result, ensure};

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
    /// Queue pairs to each peer, on each port.
    pub queue_pairs: usize,
    pub rdma: rdma::Settings,
    /// The farthest that a NIC may be from a GPU whose memory it reaches, if any may.
    pub gpu_direct: Option<Distance>,
    pub ignores_affinity: bool,
}

impl NetworkSettings {
    pub fn from_environment() -> Result<Self> {
        Self::read(&Variables(&environment))
    }

    fn read(variables: &Variables) -> Result<Self> {
        use Distance::*;
        // -1 is how NCCL's users ask for the default.
        let small = |name, most: u8| {
            let value = if variables.text(name) == "-1" { None } else { variables.number(name)? };
            ensure!(
                value <= Some(most.into()),
                Usage,
                "{name} is {}, but must be at most {most}",
                variables.text(name)
            );
            Ok(value.map(|value| value as u8))
        };
        let refuse = |name, allowed| {
            ErrorKind::Usage.error(format!("{name} is {:?}, but must be {allowed}", variables.text(name)))
        };
        let is_disabled = variables.flag("NCCL_IB_DISABLE")? == Some(true);
        let (name, unless_told) = (variables.text("NCCL_NET"), is_disabled.then_some(NetworkKind::Tcp));
        let (kind, plugin) = match name.to_uppercase().as_str() {
            "" => (unless_told, Some(None)),
            "SOCKET" => (Some(NetworkKind::Tcp), None),
            "IB" if is_disabled => return Err(refuse("NCCL_NET", "another network with NCCL_IB_DISABLE")),
            "IB" => (Some(NetworkKind::Rdma), None),
            _ => (unless_told, Some(Some(name))),
        };
        let gpu_direct = match variables.text("NCCL_NET_GDR_LEVEL").to_uppercase().as_str() {
            "LOC" | "0" => None,
            "PIX" | "1" => Some(OneSwitch),
            "PXB" | "2" | "" => Some(Switches),
            "PHB" | "3" => Some(Cpu),
            "SYS" | "4" | "5" => Some(BetweenCpus),
            _ => return Err(refuse("NCCL_NET_GDR_LEVEL", "LOC, PIX, PXB, PHB or SYS")),
        };
        let sockets = [variables.cap("NCCL_SOCKET_NTHREADS")?, variables.cap("NCCL_NSOCKS_PERTHREAD")?];
        Ok(Self {
            kind,
            plugin,
            sockets: sockets.into_iter().flatten().reduce(usize::saturating_mul),
            queue_pairs: variables.cap("NCCL_IB_QPS_PER_CONNECTION")?.unwrap_or(1),
            rdma: rdma::Settings {
                devices: variables.text("NCCL_IB_HCA"),
                gid_index: small("NCCL_IB_GID_INDEX", 255)?,
                timeout: small("NCCL_IB_TIMEOUT", 31)?.unwrap_or(20),
                retries: small("NCCL_IB_RETRY_CNT", 255)?.map_or(7, |retries| retries.min(7)),
                traffic_class: small("NCCL_IB_TC", 255)?.unwrap_or(0),
                service_level: small("NCCL_IB_SL", 15)?.unwrap_or(0),
            },
            gpu_direct,
            ignores_affinity: variables.flag("NCCL_IGNORE_CPU_AFFINITY")? == Some(true),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &str, value: &str) -> Result<NetworkSettings> {
        NetworkSettings::read(&Variables(&|asked| (asked == name).then(|| value.into())))
    }

    #[test]
    fn values_are_read_as_people_set_them() {
        assert_eq!(with("NCCL_NET", " socket ").unwrap().kind, Some(NetworkKind::Tcp));
        assert_eq!(with("NCCL_IB_DISABLE", "0").unwrap().kind, None);
        assert_eq!(with("NCCL_IB_GID_INDEX", "-1").unwrap().rdma.gid_index, None);
        assert_eq!(with("NCCL_IB_RETRY_CNT", "13").unwrap().rdma.retries, 7);
        assert_eq!(with("NCCL_NET_GDR_LEVEL", "phb").unwrap().gpu_direct, Some(Distance::Cpu));
    }

    #[test]
    fn a_bad_value_is_named_with_its_variable() {
        for (name, value) in
            [("NCCL_NET_GDR_LEVEL", "near"), ("NCCL_IB_TIMEOUT", "32"), ("NCCL_SOCKET_NTHREADS", "0")]
        {
            let text = with(name, value).unwrap_err().to_string();
            assert!(text.contains(name) && text.contains(value), "{text}");
        }
    }
}
