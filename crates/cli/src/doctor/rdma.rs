//! Locked memory, each RDMA port, and each GPU with its nearest port. Both ends of a test are on the same port.

use allfold_control::net::names_device;
use allfold_cuda::Device;
use allfold_topology::Local;
use anyhow::Result;
use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};

use super::rank::CORRECT;
use super::report::Report;
use super::worker::{Request, Supervisor};
use super::{attribute, entries, is_switched_on};

const LIFT_MEMLOCK: &str = "Run ulimit -l unlimited before the job. For Docker, pass --ulimit memlock=-1; for \
                            systemd and slurmd, set LimitMEMLOCK=infinity.";
const CHECK_DRIVER: &str = "Correct the variable, if one is named. Otherwise see ibv_devinfo -v and dmesg, and for \
                            RoCE the choice of NCCL_IB_GID_INDEX. To use TCP, set NCCL_IB_DISABLE=1.";

/// By words in the library's error.
const REMEDIES: [(&str, &str); 3] = [
    ("cargo feature", "Build allfold with the cargo feature verbs, which needs cmake and libclang."),
    ("may lock only", LIFT_MEMLOCK),
    (
        "libibverbs",
        "Install libibverbs1 and ibverbs-providers (rdma-core), and load ib_uverbs. For Docker, pass \
         --device /dev/infiniband.",
    ),
];

/// As sysfs has it, which also shows the ports that the library would pass over.
#[derive(Serialize, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
pub struct Port {
    pub device: String,
    number: u8,
    /// As in "ACTIVE".
    state: String,
    /// As in "InfiniBand, 400 Gb/sec (4X NDR)".
    link: String,
}

impl Port {
    pub fn name(&self) -> String {
        format!("{}:{}", self.device, self.number)
    }

    fn is_active(&self) -> bool {
        self.state == "ACTIVE"
    }

    /// As EFA's does.
    fn needs_plugin(&self) -> bool {
        self.link.starts_with("Unknown")
    }

    fn is_allowed(&self) -> bool {
        allfold_settings::get("NCCL_IB_HCA")
            .is_none_or(|list| names_device(&list, &self.device, Some(self.number)))
    }

    fn all_reduce(&self, supervisor: Supervisor, gpu: Option<usize>) -> Result<Vec<String>> {
        supervisor.between_hosts(gpu, &[("NCCL_NET", "IB"), ("NCCL_IB_HCA", &format!("={}", self.name()))])
    }
}

/// Runs in a worker, since the kernel asks the NIC's firmware.
pub fn ports() -> Vec<Port> {
    let mut ports = Vec::new();
    for device in entries("/sys/class/infiniband") {
        ports.extend(entries(device.path().join("ports")).flat_map(|port| {
            let [state, layer, rate] =
                ["state", "link_layer", "rate"].map(|name| attribute(&port.path(), name));
            Some(Port {
                device: device.file_name().into_string().ok()?,
                number: port.file_name().to_str()?.parse().ok()?,
                state: state.rsplit(' ').next()?.into(),
                link: format!("{layer}, {rate}"),
            })
        }));
    }
    ports.sort();
    ports
}

/// Runs in a worker.
pub fn ports_of_a_job() -> Vec<Port> {
    let is_used = |it: &Port| !is_turned_off() && it.is_allowed() && it.is_active() && !it.needs_plugin();
    ports().into_iter().filter(is_used).collect()
}

fn is_network(name: &str) -> bool {
    allfold_settings::get("NCCL_NET").is_some_and(|it| it.eq_ignore_ascii_case(name))
}

fn is_turned_off() -> bool {
    !is_network("IB") && (is_network("Socket") || is_switched_on("NCCL_IB_DISABLE"))
}

/// Runs in a worker. For each visible GPU, the place of its device in the list, if the topology tells.
pub fn nearest_devices(devices: &[String]) -> Result<Vec<Option<usize>>> {
    let local = Local::from_environment(true)?;
    let (machine, nodes) = (local.machine(), Vec::from_iter(devices.iter().map(|device| local.nic(device))));
    let uplinks = machine.uplinks_among(&Vec::from_iter(nodes.iter().flatten().copied()), false);
    let nearest = |uuid| {
        let gpu = local.gpu(uuid)?;
        let nic = uplinks[machine.gpus().iter().position(|&it| it == gpu)?]?.nic;
        nodes.iter().position(|&node| node == Some(nic))
    };
    Device::all()?.into_iter().map(|device| Ok(nearest(device.uuid()?))).collect()
}

pub fn check(supervisor: Supervisor, gpus: &[usize], report: &mut Report) {
    let is_required = is_network("IB");
    if is_turned_off() {
        return report.on("rdma").skip("NCCL_NET or NCCL_IB_DISABLE chooses TCP");
    }
    let mut ports: Vec<Port> = match supervisor.ask(Request::RdmaPorts) {
        Ok(ports) => ports,
        Err(cause) => return report.on("rdma").fail(format!("cannot list the ports: {cause}"), CHECK_DRIVER),
    };
    let (all, list) = (Vec::from_iter(ports.iter().map(Port::name)), allfold_settings::get("NCCL_IB_HCA"));
    ports.retain(Port::is_allowed);
    match (&all[..], &ports[..]) {
        ([], _) if is_required => {
            let remedy = "Load the NIC's RDMA driver, or unset NCCL_NET.";
            return report.on("rdma").fail("NCCL_NET is IB, but the host has no RDMA device", remedy);
        }
        ([], _) => {
            return report.on("rdma").skip("the host has no RDMA device, and so needs no locked memory");
        }
        (_, []) => {
            let detail = format!("NCCL_IB_HCA leaves out every port; the host has: {}", all.join(", "));
            return report.on("rdma").fail(detail, "Name one of those in NCCL_IB_HCA, or unset it.");
        }
        _ => memlock(report),
    }

    // Many hosts have ports with no cable, so one that is down is a fault only if it is wanted.
    let are_wanted = list.is_some_and(|list| !list.starts_with('^'))
        || (is_required && !ports.iter().any(Port::is_active));
    ports.retain(|port| match port.is_active() {
        true if port.needs_plugin() && !is_required => {
            report
                .on("rdma")
                .of(port.name())
                .skip("it is neither InfiniBand nor RoCE, so a job needs a net plugin for it");
            false
        }
        true => active_port(supervisor, port, report),
        false => {
            inactive_port(port, are_wanted, report);
            false
        }
    });
    if !ports.is_empty() && !gpus.is_empty() {
        from_gpus(supervisor, gpus, &ports, report);
    }
}

/// The test of a port locks real memory too, but a job locks more: some for each peer in each communicator.
fn memlock(report: &mut Report) {
    match getrlimit(Resource::Memlock).current {
        None => report.on("memlock").pass("unlimited"),
        Some(bytes) => report.on("memlock").warn(
            format!(
                "a process may lock only {} KiB, and RDMA locks tens of MiB for each communicator",
                bytes >> 10
            ),
            LIFT_MEMLOCK,
        ),
    }
}

/// Whether it works.
fn active_port(supervisor: Supervisor, port: &Port, report: &mut Report) -> bool {
    let (entry, outcome) = (report.on("rdma").of(port.name()), port.all_reduce(supervisor, None));
    match &outcome {
        Ok(_) => entry.pass(format!("{}: {CORRECT}", port.link)),
        Err(cause) => {
            // That setting may be the doctor's own.
            let cause = cause.to_string().replace("NCCL_NET is IB, but ", "");
            let remedy = REMEDIES.iter().find(|(words, _)| cause.contains(words));
            entry.fail(&cause, remedy.map_or(CHECK_DRIVER, |it| it.1))
        }
    }
    outcome.is_ok()
}

fn inactive_port(port: &Port, is_wanted: bool, report: &mut Report) {
    let (entry, detail) =
        (report.on("rdma").of(port.name()), format!("the port is {}, not ACTIVE", port.state));
    let remedy = match port.state.as_str() {
        "INIT" | "ARMED" => {
            "The link is up, but no subnet manager has set it up: start opensm, or the switch's own."
        }
        _ => {
            "Check the cable and the switch, and for RoCE that the port's interface is up. If the port is not meant \
              to be used, leave it out of NCCL_IB_HCA."
        }
    };
    if is_wanted { entry.fail(detail, remedy) } else { entry.warn(detail, remedy) }
}

fn from_gpus(supervisor: Supervisor, gpus: &[usize], ports: &[Port], report: &mut Report) {
    let devices = ports.iter().map(|port| port.device.clone()).collect();
    // With no topology the library takes any port, so the first serves.
    let nearest: Vec<Option<usize>> = supervisor.ask(Request::NearestDevices(devices)).unwrap_or_default();
    for &gpu in gpus {
        let port = &ports[nearest.get(gpu).copied().flatten().unwrap_or(0)];
        let (entry, name) = (report.on("gpu-rdma").of(gpu), port.name());
        let outcome = port.all_reduce(supervisor, Some(gpu));
        match outcome.map(|warnings| warnings.into_iter().find(|warning| warning.contains("GPUDirect"))) {
            Ok(None) => entry.pass(format!("{CORRECT} over {name}")),
            Ok(Some(warning)) => entry.warn(
                format!("over {name}: {warning}"),
                "Use NVIDIA's open kernel modules, which have dmabuf, or load nvidia-peermem. Turn off ACS on the \
                 PCIe switch that the GPU and the NIC share.",
            ),
            Err(cause) => entry.fail(
                format!("over {name}: {cause}"),
                "Set NCCL_NET_GDR_LEVEL=LOC to go through host memory. If that works, turn off ACS on the PCIe \
                 switches, and boot with the IOMMU off or with iommu=pt.",
            ),
        }
    }
}
