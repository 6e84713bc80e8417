//! The machine that this process runs on: what is detected, merged with the file in `NCCL_TOPO_FILE`.
//!
//! Detection runs on first use and once per process, so an init that needs no topology does not wait for it.

use std::path::{Path, PathBuf};
use std::sync::{LazyLock, OnceLock};

use allfold_cuda::GpuFacts;

use crate::detect::{bus_id_of, entries, read};
use crate::{DetectedGpu, Error, Kind, Machine};

const SYSFS: &str = "/sys";

static GPUS: LazyLock<Vec<GpuFacts>> = LazyLock::new(|| {
    allfold_cuda::gpu_facts()
        .inspect_err(|error| log::info!("NVML does not describe the GPUs: {error}"))
        .unwrap_or_default()
});

pub struct Local {
    sysfs: PathBuf,
    with_gpus: bool,
    file: Option<Machine>,
    machine: OnceLock<Machine>,
}

impl Local {
    /// Without GPUs, NVML is never loaded.
    pub fn from_environment(with_gpus: bool) -> Result<Self, Error> {
        const VARIABLE: &str = "NCCL_TOPO_FILE";
        let file = std::env::var_os(VARIABLE).filter(|file| !file.is_empty());
        let file = file.map(|file| Machine::load(file.as_ref())).transpose();
        let file = file.map_err(|error| Error::Variable(VARIABLE, error.into()))?;
        Ok(Self { sysfs: SYSFS.into(), with_gpus, file, machine: OnceLock::new() })
    }

    /// For a machine that is known already.
    pub fn new(sysfs: &Path, machine: Machine) -> Self {
        Self { sysfs: sysfs.into(), with_gpus: false, file: None, machine: machine.into() }
    }

    pub fn machine(&self) -> &Machine {
        static DETECTED: [OnceLock<Machine>; 2] = [const { OnceLock::new() }; 2];
        self.machine.get_or_init(|| {
            let detected = DETECTED[usize::from(self.with_gpus)].get_or_init(|| detect(self.gpu_facts()));
            let Some(mut machine) = self.file.clone() else { return detected.clone() };
            machine.merge(detected);
            machine
        })
    }

    fn gpu_facts(&self) -> &'static [GpuFacts] {
        if self.with_gpus { &GPUS } else { &[] }
    }

    /// The node of a GPU, by the UUID that the driver gives.
    pub fn gpu(&self, uuid: [u8; 16]) -> Option<usize> {
        let facts = self.gpu_facts().iter().find(|facts| facts.uuid == Some(uuid))?;
        self.machine().find(facts.bus_id.parse().ok()?)
    }

    /// The node of a NIC or, for the network interface of an RDMA device, of its card.
    pub fn nic(&self, name: &str) -> Option<usize> {
        self.machine().find_nic(name).or_else(|| {
            let card = self.sysfs.join("class/net").join(name).join("device").canonicalize().ok()?;
            self.machine().find(card.ancestors().find_map(bus_id_of)?)
        })
    }

    /// The CPUs of the NUMA node above a device. `None` if it is not known, or is the only one.
    pub fn cpus_near(&self, device: usize) -> Option<Vec<usize>> {
        let machine = self.machine();
        let Kind::Cpu { numa } = machine.nodes[machine.ancestry(device).last()?].kind else { return None };
        let folder = self.sysfs.join("devices/system/node");
        entries(folder.clone()).iter().filter(|node| !read(node, "cpulist").is_empty()).nth(1)?;
        let range = |text: &str| {
            let (first, last) = text.split_once('-').unwrap_or((text, text));
            Some(first.parse().ok()?..=last.parse().ok()?)
        };
        let list = read(&folder, &format!("node{numa}/cpulist"));
        Some(list.split(',').map(range).collect::<Option<Vec<_>>>()?.into_iter().flatten().collect())
    }
}

fn detect(gpus: &[GpuFacts]) -> Machine {
    let gpu = |facts: &GpuFacts| {
        let nvlinks = facts.nvlinks.iter().map(|target| target.as_ref()?.parse().ok()).collect();
        Some(DetectedGpu { bus_id: facts.bus_id.parse().ok()?, sm: facts.architecture, nvlinks })
    };
    Machine::detect(Path::new(SYSFS), &gpus.iter().flat_map(gpu).collect::<Vec<_>>())
}
