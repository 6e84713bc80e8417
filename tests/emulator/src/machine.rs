//! The machine that is emulated. All processes of a test get it in one variable.

use std::sync::LazyLock;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub const MAX_GPUS: usize = 128;

/// How one GPU's stores reach another's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Link {
    /// The driver offers no peer access.
    None,
    /// The driver offers it, but the stores vanish, as behind some PCIe switches.
    Lost,
    /// The driver offers it and stores arrive, but loads give all ones.
    Unreadable,
    /// The driver offers it and it seems to work, but NVML says that reads are not supported.
    Unsupported,
    /// Eight bytes arrive together.
    Pcie,
    /// NVML says that it is NVLink, but only eight bytes arrive together.
    Torn,
    /// A warp's store to a line of 128 bytes arrives whole.
    NvLink,
}

/// A step of a set-up that can be made to fail on one GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Refusal {
    /// NVML says that the GPU has not registered with the fabric.
    FabricState,
    FabricCreate,
    FabricExport,
    FabricImport,
    /// The driver says that the GPU has no multicast.
    MulticastAttribute,
    MulticastCreate,
    MulticastImport,
    MulticastAddDevice,
    MulticastBind,
    MulticastMap,
    /// Its sums by the switch leave one GPU out.
    MulticastSum,
}

/// The GPUs of all hosts. A process sees those of one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Machine {
    /// The GPUs of each host, and the process's host.
    pub each_host: usize,
    pub host: usize,
    /// For each GPU, its clique. With none, NVML knows of no fabric.
    pub cliques: Vec<u32>,
    pub multicast: bool,
    /// With the GPU on which it happens.
    pub refusal: Option<(Refusal, usize)>,
    /// By writer, then by owner.
    pub links: Vec<Vec<Link>>,
    /// Of each GPU. One holds 512 threads.
    pub multiprocessors: usize,
    /// Of each GPU, as in "sm_90".
    pub architectures: Vec<u32>,
    /// Whether another process's memory can be mapped, by IPC handle or by descriptor.
    pub ipc: bool,
    /// Whether the driver has `cuMemCreate`.
    pub virtual_memory: bool,
    /// Whether the user has an IMEX channel. The driver offers fabric handles either way.
    pub imex: bool,
    /// Whether memory of `cuMemAlloc` may be freed while another process has it mapped. Real drivers keep it for that
    /// process, but their documentation leaves it undefined.
    pub keeps_freed_memory: bool,
    /// Whether the driver says that processes share a GPU through MPS. Their kernels run at once either way.
    pub mps: bool,
    /// Whether device memory that is exported for a NIC appears at its address on the host, where a soft-RoCE
    /// device finds it as a real one would through nvidia-peermem.
    pub peer_memory: bool,
    pub seed: u64,
    /// A wait during which no kernel gets any further for this long is taken to be endless.
    pub patience: Duration,
}

impl Machine {
    const VARIABLE: &str = "ALLFOLD_EMULATED_MACHINE";

    pub fn new(gpus: usize, link: impl Fn(usize, usize) -> Link) -> Self {
        assert!((1..=MAX_GPUS).contains(&gpus), "a machine has 1 to {MAX_GPUS} GPUs");
        let row = |a| (0..gpus).map(|b| if a == b { Link::NvLink } else { link(a, b) }).collect();
        let links = (0..gpus).map(row).collect();
        Self {
            each_host: gpus,
            host: 0,
            cliques: Vec::new(),
            multicast: false,
            refusal: None,
            links,
            multiprocessors: 4,
            architectures: vec![90; gpus],
            ipc: true,
            virtual_memory: true,
            imex: false,
            keeps_freed_memory: false,
            mps: true,
            peer_memory: false,
            seed: 0,
            patience: Duration::from_secs(20),
        }
    }

    /// NVLink domains of so many hosts each, whose users have an IMEX channel.
    pub fn racks(racks: usize, hosts: usize, each_host: usize) -> Self {
        let (gpus, rack) = (racks * hosts * each_host, |gpu| (gpu / (hosts * each_host)) as u32);
        let links = Self::new(gpus, |a, b| if rack(a) == rack(b) { Link::NvLink } else { Link::None });
        Self { each_host, cliques: (0..gpus).map(rack).collect(), imex: true, ..links }
    }

    /// Those of the process's host.
    pub fn own_gpus(&self) -> std::ops::Range<usize> {
        self.host * self.each_host..(self.host + 1) * self.each_host
    }

    /// Gives the code if the GPU is to refuse the step.
    pub(crate) fn allow(&self, step: Refusal, gpu: usize, code: u32) -> Result<(), u32> {
        if self.refusal == Some((step, gpu)) { Err(code) } else { Ok(()) }
    }

    pub fn gpus(&self) -> usize {
        self.links.len()
    }

    pub fn link(&self, writer: usize, owner: usize) -> Link {
        self.links[writer][owner]
    }

    /// The name and value of the variable that makes a process see this machine.
    pub fn variable(&self) -> (&'static str, String) {
        (Self::VARIABLE, serde_json::to_string(self).expect("plain data"))
    }

    /// Puts the emulator into a folder of libraries under NVIDIA's names. The caller is a test or an example.
    pub fn install(folder: &std::path::Path) -> std::io::Result<()> {
        let emulator = std::env::current_exe()?.with_file_name("../deps/libemulator.so");
        let names = ["libcuda.so", "libcuda.so.1", "libnvidia-ml.so.1"];
        names.iter().try_for_each(|name| std::os::unix::fs::symlink(&emulator, folder.join(name)))
    }

    /// The machine that this process sees, if it is an emulated one.
    pub fn of_process() -> Option<&'static Self> {
        static MACHINE: LazyLock<Option<Machine>> = LazyLock::new(|| {
            let text = std::env::var(Machine::VARIABLE).ok()?;
            Some(serde_json::from_str(&text).expect("the variable comes from `variable`"))
        });
        MACHINE.as_ref()
    }
}

pub fn machine() -> &'static Machine {
    Machine::of_process().unwrap_or_else(|| fault!("{} is not set", Machine::VARIABLE))
}

/// The last byte is the GPU's place in the machine.
pub fn uuid(gpu: usize) -> [u8; 16] {
    let mut uuid = *b"allfold emulated";
    uuid[15] = gpu as u8;
    uuid
}
