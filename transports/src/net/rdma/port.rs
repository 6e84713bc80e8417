//! Finds the ports to use, and registers memory with them.

use std::error::Error;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex};

use allfold_control::names_device;
use allfold_cuda::Stream;
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use sideway::ibverbs::AccessFlags;
use sideway::ibverbs::address::{Gid, GidType};
use sideway::ibverbs::device::{DeviceInfo, DeviceList};
use sideway::ibverbs::device_context::{DeviceContext, LinkLayer, Mtu, PortState};
use sideway::ibverbs::memory_region::MemoryRegion;
use sideway::ibverbs::protection_domain::ProtectionDomain;

use super::Settings;
use super::connection::Rail;
use super::gpu_direct::Loopback;
use crate::net::{Buffers, Port, Slots, Wire};

#[derive(Clone)]
pub struct VerbsPort {
    pub device: String,
    pub number: u8,
    pub context: Arc<DeviceContext>,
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

pub fn open_all(settings: &Settings) -> io::Result<Vec<Box<dyn Port>>> {
    let devices = DeviceList::new().map_err(|error| failure("list RDMA devices with libibverbs", error))?;
    let (mut ports, mut obstacles) = (Vec::new(), Vec::new());
    for device in &devices {
        let name = device.name();
        let opened = device.open().map_err(|error| failure("open it", error)).and_then(|context| {
            Ok((context.query_device().map_err(|error| failure("query it", error))?.phys_port_cnt(), context))
        });
        let Ok((count, context)) = opened.inspect_err(|error| obstacles.push(format!("{name}: {error}")))
        else {
            continue;
        };
        for number in 1..=count {
            let port = VerbsPort::open(&context, &name, number, settings);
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
    // The two kinds of network cannot talk to each other.
    let has_infiniband = ports.iter().any(VerbsPort::is_infiniband);
    ports.retain(|port| port.is_infiniband() == has_infiniband);
    ports.sort_by_key(|port| (port.device.clone(), port.number));
    Ok(ports.into_iter().map(|port| Box::new(port) as _).collect())
}

impl VerbsPort {
    fn open(context: &Arc<DeviceContext>, device: &str, number: u8, settings: &Settings) -> io::Result<Self> {
        if !settings.devices.is_empty() && !names_device(&settings.devices, device, Some(number)) {
            return Err(io::Error::other("NCCL_IB_HCA leaves it out"));
        }
        let facts = context.query_port(number).map_err(|error| failure("query it", error))?;
        if facts.port_state() != PortState::Active {
            return Err(io::Error::other(format!("it is {:?}, not Active", facts.port_state())));
        }
        let is_roce = facts.link_layer() == LinkLayer::Ethernet;
        Ok(Self {
            device: device.into(),
            number,
            context: context.clone(),
            domain: context.alloc_pd().map_err(|error| failure("allocate a protection domain", error))?,
            lid: facts.lid(),
            gid: is_roce.then(|| best_gid(context, number, settings.gid_index)).transpose()?,
            mtu: facts.active_mtu(),
            settings: settings.clone(),
        })
    }

    fn is_infiniband(&self) -> bool {
        self.gid.is_none()
    }

    /// # Safety
    /// The range must outlive the region.
    pub unsafe fn register(&self, address: u64, bytes: usize) -> io::Result<Arc<MemoryRegion>> {
        // SAFETY: the caller vouches for the range.
        let region = unsafe { self.domain.reg_mr(address as usize, bytes, access()) };
        region.map_err(|error| {
            failure(&format!("register {} KiB with {}", bytes.div_ceil(1024), self.device), error)
        })
    }
}

pub fn access() -> AccessFlags {
    AccessFlags::LocalWrite | AccessFlags::RemoteWrite | AccessFlags::RemoteRead
}

/// RoCE v2 can be routed and v1 cannot. Of its addresses, IPv4 is the one that clusters most often route.
fn best_gid(context: &DeviceContext, port: u8, asked: Option<u8>) -> io::Result<(u8, Gid)> {
    let table = context.query_gid_table().map_err(|error| failure("read its GIDs", error))?;
    let usable = table.iter().filter(|entry| entry.port_num() == u32::from(port) && !entry.gid().is_zero());
    let best = usable
        .filter(|entry| asked.is_none_or(|index| entry.gid_index() == u32::from(index)))
        .min_by_key(|entry| {
            let is_ipv4 = std::net::Ipv6Addr::from(entry.gid()).to_ipv4_mapped().is_some();
            (entry.gid().is_unicast_link_local(), entry.gid_type() != GidType::RoceV2, !is_ipv4)
        });
    best.and_then(|entry| Some((entry.gid_index().try_into().ok()?, entry.gid()))).ok_or_else(|| {
        io::Error::other(
            asked.map_or("it has no GID".into(), |index| {
                format!("it has no GID at NCCL_IB_GID_INDEX={index}")
            }),
        )
    })
}

impl Port for VerbsPort {
    fn device(&self) -> &str {
        &self.device
    }

    fn fabric(&self) -> &str {
        if self.is_infiniband() { "InfiniBand" } else { "RoCE" }
    }

    fn speed(&self) -> Option<f64> {
        // As in "400 Gb/sec (4X NDR)".
        let rate = std::fs::read_to_string(format!(
            "/sys/class/infiniband/{}/ports/{}/rate",
            self.device, self.number
        ));
        Some(rate.ok()?.split(' ').next()?.parse::<f64>().ok()? / 8.0)
    }

    /// Registers the slots. If they are on the GPU, it first shows that the port can write and read them.
    fn wires(
        &self,
        buffers: &Buffers,
        stream: Option<Stream>,
        count: usize,
    ) -> io::Result<Vec<Box<dyn Wire>>> {
        let (address, bytes) = buffers.slot_range();
        let by_dmabuf = || {
            let Slots::Gpu(memory) = &buffers.slots else { return None };
            let file = memory.dmabuf(bytes).inspect_err(|error| log::info!("no dmabuf: {error}")).ok()??;
            // SAFETY: the region keeps the memory behind the descriptor.
            let region = unsafe { self.domain.reg_dmabuf_mr(0, bytes, address, file.as_raw_fd(), access()) };
            region.map_err(|error| log::info!("{}", failure("register a dmabuf", error))).ok()
        };
        // SAFETY: the pumps that use the wires own the buffers. With GPU memory this needs nvidia-peermem.
        let region = by_dmabuf().map_or_else(|| unsafe { self.register(address, bytes) }, Ok)?;
        let wire = |_| {
            let loopback = stream.filter(|_| matches!(buffers.slots, Slots::Gpu(_))).map(|stream| {
                // SAFETY: the first line of an inbox is for such tests.
                unsafe { Loopback::proven(self, region.rkey(), address, stream) }
                    .map(Mutex::new)
                    .map(Arc::new)
            });
            Ok(Box::new(Rail { port: self.clone(), region: region.clone(), loopback: loopback.transpose()? })
                as _)
        };
        (0..count).map(wire).collect()
    }
}
