//! The driver, each GPU alone, each pair over P2P, and all GPUs together.

use allfold_cuda::{Device, Error, driver_version, version_text};
use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use super::rank::{CORRECT, Outcome};
use super::report::Report;
use super::worker::{Request, Supervisor, Worker};
use super::{attribute, entries};

#[derive(Serialize, Deserialize)]
pub enum Inventory {
    /// Why there is no GPU.
    Absent(String),
    Present {
        cuda: String,
        gpus: Vec<Gpu>,
    },
}

#[derive(Serialize, Deserialize)]
pub struct Gpu {
    name: String,
    /// For each GPU, whether the driver lets this one use its memory.
    reaches: Vec<bool>,
    pub has_multicast: bool,
    /// Whether NVLink may join it to other hosts.
    pub is_in_cluster: bool,
}

/// Runs in a worker.
pub fn inventory() -> Result<Inventory> {
    let cuda = match driver_version() {
        Err(Error::Absent(why)) => return Ok(Inventory::Absent(why)),
        version => version_text(version?),
    };
    let devices = Device::all()?;
    let describe = |device: &Device| {
        let reaches = devices.iter().map(|&peer| device.can_access(peer)).collect::<Result<_, _>>()?;
        let is_in_cluster = allfold_cuda::clique(device.uuid()?).is_some_and(|it| it.cluster.is_some());
        Ok(Gpu {
            name: format!("{} (sm_{})", device.name()?, device.architecture()?),
            reaches,
            has_multicast: device.has_multicast(),
            is_in_cluster,
        })
    };
    Ok(Inventory::Present { cuda, gpus: devices.iter().map(describe).collect::<Result<_>>()? })
}

/// The GPUs that CUDA should show: NVIDIA's display controllers, unless the user has made a choice.
fn expected_gpus() -> usize {
    if std::env::var_os("CUDA_VISIBLE_DEVICES").is_some() {
        return 0;
    }
    let devices = entries("/sys/bus/pci/devices").map(|entry| entry.path());
    devices
        .filter(|it| attribute(it, "vendor") == "0x10de" && attribute(it, "class").starts_with("0x03"))
        .count()
}

/// Returns the visible GPUs.
pub fn driver(supervisor: Supervisor, report: &mut Report) -> Vec<Gpu> {
    let (entry, expected) = (report.on("driver"), expected_gpus());
    match supervisor.ask(Request::Driver) {
        Err(cause) => entry.fail(
            cause,
            "See whether nvidia-smi works, and look for NVRM lines in dmesg. Reboot after a driver update, and on an \
             NVSwitch host start nvidia-fabricmanager.",
        ),
        Ok(Inventory::Absent(why)) if expected > 0 => entry.fail(
            format!("CUDA sees no GPU, but the PCI bus has {expected}: {why}"),
            "Install and load NVIDIA's driver. For Docker, pass --gpus all. To check a host without its GPUs, set \
             CUDA_VISIBLE_DEVICES to an empty value.",
        ),
        Ok(Inventory::Absent(why)) => entry.warn(
            format!("there is no GPU, so ranks run on the CPU: {why}"),
            "If there should be one, check CUDA_VISIBLE_DEVICES, and that NVIDIA's driver is installed.",
        ),
        Ok(Inventory::Present { cuda, gpus }) => {
            let detail = format!("supports CUDA {cuda}; visible GPUs: {}", gpus.len());
            match gpus.len() < expected {
                false => entry.pass(detail),
                true => entry.warn(
                    format!("{detail}, but the PCI bus has {expected}"),
                    "A container or a job may have been given only these. If not, look in dmesg for a GPU that has \
                     fallen off the bus, and reboot.",
                ),
            }
            return gpus;
        }
    }
    Vec::new()
}

/// Returns the numbers of the GPUs that work.
pub fn check(supervisor: Supervisor, gpus: &[Gpu], report: &mut Report) -> Vec<usize> {
    let mut working = Vec::new();
    for (number, Gpu { name, .. }) in gpus.iter().enumerate() {
        let mut worker = Worker::new(Some(number), &[]);
        let entry = report.on("gpu").of(number);
        match supervisor.all_reduce([&mut worker]) {
            Ok(_) => {
                entry.pass(format!("{name} runs allfold's kernels"));
                working.push((number, worker));
            }
            Err(cause) => entry.fail(
                format!("{name}: {cause}"),
                "See in nvidia-smi whether another process has filled or claimed the GPU. If dmesg has Xid errors, \
                 reset the GPU or take the host out of service.",
            ),
        }
    }
    let numbers: Vec<_> = working.iter().map(|(number, _)| *number).collect();
    if numbers.len() > 1 {
        pairs(supervisor, gpus, working, report);
        together(supervisor, &numbers, report);
    }
    numbers
}

fn pairs(supervisor: Supervisor, gpus: &[Gpu], mut working: Vec<(usize, Worker)>, report: &mut Report) {
    if allfold_settings::integer("NCCL_P2P_DISABLE") == Some(1) {
        return report.on("p2p").skip("NCCL_P2P_DISABLE is set");
    }
    let [mut passed, mut stressed, mut too_far, mut unoffered] = [const { Vec::new() }; 4];
    let mut rest = &mut working[..];
    while let [(a, first), others @ ..] = rest {
        for (b, second) in others.iter_mut() {
            let pair = format!("{a}-{b}");
            if !(gpus[*a].reaches[*b] && gpus[*b].reaches[*a]) {
                unoffered.push(pair);
                continue;
            }
            match supervisor.examine([&mut *first, second]).and_then(refuse_fallback) {
                Ok(Outcome { is_direct: false, .. }) => too_far.push(pair),
                Ok(Outcome { has_stressed_ll128, .. }) => {
                    stressed.extend(has_stressed_ll128.then(|| pair.clone()));
                    passed.push(pair)
                }
                Err(cause) => report.on("p2p").of(pair).fail(
                    cause,
                    "If data is corrupted only in LL128, set NCCL_PROTO=^LL128. If it is lost or corrupted otherwise, \
                     turn off ACS on the PCIe switches (ACSCtl in lspci -vvv), and boot with the IOMMU off or with \
                     iommu=pt. If memory cannot be mapped, let the sandbox allow CUDA IPC. Until then, set \
                     NCCL_P2P_DISABLE=1.",
                ),
            }
        }
        rest = others;
    }
    if !passed.is_empty() {
        report.on("p2p").pass(format!("{CORRECT} between GPUs {}", passed.join(", ")));
    }
    if !stressed.is_empty() {
        report
            .on("ll128")
            .pass(format!("repeated all-reduces in LL128 are correct between GPUs {}", stressed.join(", ")));
    }
    if !too_far.is_empty() {
        report
            .on("p2p")
            .skip(format!("GPUs {} are farther apart than NCCL_P2P_LEVEL allows", too_far.join(", ")));
    }
    if !unoffered.is_empty() {
        report.on("p2p").warn(
            format!(
                "the driver offers no P2P between GPUs {}, so they use host memory",
                unoffered.join(", ")
            ),
            "That is normal for GeForce cards, and for some GPUs with no NVLink between them. Otherwise see \
             nvidia-smi topo -p2p w. Keep a job's heaviest traffic on pairs that have P2P.",
        );
    }
}

/// The library warns where it has wanted P2P and has had to do without.
fn refuse_fallback(outcome: Outcome) -> Result<Outcome> {
    match outcome.warnings.iter().find_map(|warning| warning.split_once(" in place of P2P: ")) {
        Some((_, why)) => bail!("P2P does not work: {why}"),
        None => Ok(outcome),
    }
}

/// As a job would run, with whatever mix of links the library chooses.
fn together(supervisor: Supervisor, gpus: &[usize], report: &mut Report) {
    let mut workers: Vec<_> = gpus.iter().map(|&gpu| Worker::new(Some(gpu), &[])).collect();
    match supervisor.all_reduce(&mut workers) {
        Ok(_) => report.on("all-gpus").pass(format!("{CORRECT} on {} GPUs together", gpus.len())),
        Err(cause) => report.on("all-gpus").fail(
            cause,
            "Correct the variable that is named, or else the failures above. If there is neither, try \
             NCCL_P2P_DISABLE=1, and look for Xid errors in dmesg.",
        ),
    }
}
