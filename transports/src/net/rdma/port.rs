//! Finds the ports to use, and registers memory with them.

use std::error::Error;
use std::io;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;
use std::time::Duration;

use allfold_control::net::names_device;
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use sideway::ibverbs::AccessFlags;
use sideway::ibverbs::address::{Gid, GidType};
use sideway::ibverbs::device::{DeviceInfo, DeviceList, TransportType};
use sideway::ibverbs::device_context::{DeviceContext, LinkLayer, Mtu, PortState};
use sideway::ibverbs::memory_region::MemoryRegion;
use sideway::ibverbs::protection_domain::ProtectionDomain;

use super::Settings;
use super::events::Events;

#[derive(Clone)]
pub struct VerbsPort {
    pub device: String,
    pub number: u8,
    pub context: Arc<DeviceContext>,
    pub events: Arc<Events>,
    pub domain: Arc<ProtectionDomain>,
    pub lid: u16,
    /// With its index. InfiniBand needs none within a subnet.
    pub gid: Option<(u8, Gid)>,
    pub mtu: Mtu,
    pub settings: Settings,
}

/// Says what failed and why. Locked memory is what RDMA most often lacks.
pub fn failure(what: &str, error: impl Error + 'static) -> io::Error {
    let cause =
        std::iter::successors(Some(&error as &dyn Error), |error| (*error).source()).last().unwrap_or(&error);
    // The wrappers hide the error's number, but not its text.
    let is_refusal = [Errno::NOMEM, Errno::PERM].iter().any(|errno| errno.to_string() == cause.to_string());
    let limit = getrlimit(Resource::Memlock).current.filter(|_| is_refusal);
    let remedy = limit.map_or(String::new(), |limit| {
        format!(
            "; the process may lock only {} KiB of memory: raise that with ulimit -l unlimited (for Docker, \
             --ulimit memlock=-1), or set NCCL_IB_DISABLE=1",
            limit >> 10
        )
    });
    io::Error::other(format!("cannot {what}: {cause}{remedy}"))
}

pub fn open_all(settings: &Settings) -> io::Result<Vec<VerbsPort>> {
    let devices = DeviceList::new().map_err(|error| failure("list RDMA devices with libibverbs", error))?;
    let (mut ports, mut obstacles) = (Vec::new(), Vec::new());
    for device in &devices {
        let name = device.name();
        let opened = device.open().map_err(|error| failure("open it", error)).and_then(|context| {
            let count = context.query_device().map_err(|error| failure("query it", error))?.phys_port_cnt();
            Ok((count, Arc::new(Events::new(context.clone())?), context))
        });
        let Ok((count, events, context)) =
            opened.inspect_err(|error| obstacles.push(format!("{name}: {error}")))
        else {
            continue;
        };
        for number in 1..=count {
            let port = VerbsPort::open(&context, &events, &name, number, settings);
            ports.extend(port.inspect_err(|error| obstacles.push(format!("{name}:{number}: {error}"))));
        }
    }
    if ports.is_empty() {
        let hidden = "libibverbs sees none of the host's devices: it needs /dev/infiniband, and their provider library";
        return Err(io::Error::other(if obstacles.is_empty() {
            hidden.into()
        } else {
            obstacles.join("; ")
        }));
    }
    ports.sort_by_key(|port| (port.device.clone(), port.number));
    Ok(ports)
}

/// Only InfiniBand's own transport has reliable connections that need no connection manager. EFA, usNIC and iWARP have others.
pub(super) fn is_roce(transport: TransportType, link: LinkLayer) -> io::Result<bool> {
    match (transport, link) {
        (TransportType::InfiniBand, LinkLayer::InfiniBand) => Ok(false),
        (TransportType::InfiniBand, LinkLayer::Ethernet) => Ok(true),
        _ => Err(io::Error::other(
            "it is neither InfiniBand nor RoCE, and needs a net plugin, such as aws-ofi-nccl for EFA",
        )),
    }
}

impl VerbsPort {
    fn open(
        context: &Arc<DeviceContext>,
        events: &Arc<Events>,
        device: &str,
        number: u8,
        settings: &Settings,
    ) -> io::Result<Self> {
        if !settings.devices.is_empty() && !names_device(&settings.devices, device, Some(number)) {
            return Err(io::Error::other("NCCL_IB_HCA leaves it out"));
        }
        let facts = context.query_port(number).map_err(|error| failure("query it", error))?;
        if facts.port_state() != PortState::Active {
            return Err(io::Error::other(format!("it is {:?}, not Active", facts.port_state())));
        }
        let is_roce = is_roce(context.transport_type(), facts.link_layer())?;
        if settings.pkey_index > 0 && !has_partition_key(context, number, settings.pkey_index) {
            return Err(io::Error::other(format!(
                "it has no partition key at NCCL_IB_PKEY={}, which is an index into the port's table",
                settings.pkey_index
            )));
        }
        Ok(Self {
            device: device.into(),
            number,
            context: context.clone(),
            events: events.clone(),
            domain: context.alloc_pd().map_err(|error| failure("allocate a protection domain", error))?,
            lid: facts.lid(),
            gid: is_roce.then(|| best_gid(context, number, settings)).transpose()?,
            mtu: facts.active_mtu(),
            settings: settings.clone(),
        })
    }

    /// Gives its LID.
    pub fn check_state(&self) -> io::Result<u16> {
        let facts =
            self.context.query_port(self.number).ok().filter(|it| it.port_state() == PortState::Active);
        let down =
            || io::Error::new(io::ErrorKind::NetworkDown, format!("{}:{} is down", self.device, self.number));
        facts.map(|it| it.lid()).ok_or_else(down)
    }

    /// A port that has been down may have other addresses. It gets them a moment after it is up.
    pub fn as_it_is_now(&self) -> io::Result<Self> {
        let lid = self.check_state()?;
        let gid = self.gid.map(|(_, before)| {
            let now = best_gid(&self.context, self.number, &self.settings).ok();
            let is_alike = |gid: Gid| {
                Ipv6Addr::from(gid).is_unicast_link_local() == Ipv6Addr::from(before).is_unicast_link_local()
            };
            let lacks = || {
                io::Error::new(
                    io::ErrorKind::NetworkDown,
                    format!("{}:{} has no address", self.device, self.number),
                )
            };
            now.filter(|it| is_alike(it.1)).ok_or_else(lacks)
        });
        Ok(Self { lid, gid: gid.transpose()?, ..self.clone() })
    }

    /// With adaptive routing, the largest message that is one request.
    pub fn splits_above(&self) -> Option<usize> {
        self.settings
            .routes_adaptively
            .unwrap_or(self.gid.is_none())
            .then_some(self.settings.adaptive_threshold)
    }

    /// The longest that a request may take. A queue pair gives up sooner, unless it has no timeout or the NIC has hung.
    pub fn max_wait(&self, host_timeout: Duration) -> Duration {
        let Settings { timeout, retries, .. } = self.settings;
        let attempt = if timeout == 0 { Duration::ZERO } else { Duration::from_nanos(4096 << timeout) };
        host_timeout.saturating_add(attempt * (u32::from(retries) + 1))
    }

    /// # Safety
    /// The range must outlive the region.
    pub unsafe fn register(&self, address: u64, bytes: usize) -> io::Result<Arc<MemoryRegion>> {
        // SAFETY: the caller vouches for the range.
        let region = with_access(&self.settings, |access| unsafe {
            self.domain.reg_mr(address as usize, bytes, access)
        });
        region.map_err(|error| {
            failure(&format!("register {} KiB with {}", bytes.div_ceil(1024), self.device), error)
        })
    }
}

pub fn access() -> AccessFlags {
    AccessFlags::LocalWrite | AccessFlags::RemoteWrite | AccessFlags::RemoteRead
}

/// Relaxed ordering lets a NIC's writes overtake each other on PCIe, but not its completions. Some CPUs need it for full speed, and old
/// libraries refuse it.
pub fn with_access<T, E>(
    settings: &Settings,
    register: impl Fn(AccessFlags) -> Result<T, E>,
) -> Result<T, E> {
    let relaxed = settings.relaxes_order.then(|| register(access() | AccessFlags::RelaxedOrdering));
    relaxed.filter(Result::is_ok).unwrap_or_else(|| register(access()))
}

fn has_partition_key(context: &DeviceContext, port: u8, index: u16) -> bool {
    const FULL_MEMBER: u16 = 0x8000;
    let mut key = 0;
    // SAFETY: the context is open, and the call only stores its result.
    let failed =
        unsafe { rdma_mummy_sys::ibv_query_pkey(context.context().as_ptr(), port, index.into(), &mut key) };
    failed == 0 && u16::from_be(key) & !FULL_MEMBER != 0
}

/// The least is the best. RoCE v2 can be routed and v1 cannot. Of its addresses, IPv4 is the one that clusters most often route.
pub(super) fn gid_order(gid: Ipv6Addr, is_v2: bool, settings: &Settings) -> impl Ord + use<> {
    let is_outside = settings.address_range.is_some_and(|(network, prefix)| {
        let (network, prefix) = match network {
            IpAddr::V4(network) => (network.to_ipv6_mapped(), 96 + prefix),
            IpAddr::V6(network) => (network, prefix),
        };
        (network.to_bits() ^ gid.to_bits()).leading_zeros() < prefix
    });
    (is_outside, gid.is_unicast_link_local(), !is_v2, gid.to_ipv4_mapped().is_some() == settings.prefers_ipv6)
}

fn best_gid(context: &DeviceContext, port: u8, settings: &Settings) -> io::Result<(u8, Gid)> {
    let asked = settings.gid_index;
    let table = context.query_gid_table().map_err(|error| failure("read its GIDs", error))?;
    let usable = table.iter().filter(|entry| entry.port_num() == u32::from(port) && !entry.gid().is_zero());
    let best = usable
        .filter(|entry| asked.is_none_or(|index| entry.gid_index() == u32::from(index)))
        .min_by_key(|entry| gid_order(entry.gid().into(), entry.gid_type() == GidType::RoceV2, settings));
    best.and_then(|entry| Some((entry.gid_index().try_into().ok()?, entry.gid()))).ok_or_else(|| {
        io::Error::other(
            asked.map_or("it has no GID".into(), |index| {
                format!("it has no GID at NCCL_IB_GID_INDEX={index}")
            }),
        )
    })
}
