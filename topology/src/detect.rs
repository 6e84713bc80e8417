//! The running machine: PCI, NUMA and NICs from sysfs, and GPUs as the caller has them from NVML.
//! Containers hide parts of sysfs, so whatever cannot be read is unknown, and no error.

use std::path::{Path, PathBuf};

use crate::machine::{known, nvlink_speed, pcie_speed};
use crate::{BusId, Kind, Machine, Peer};

pub struct DetectedGpu {
    pub bus_id: BusId,
    pub sm: u32,
    /// The far end of each active NVLink, where it is known.
    pub nvlinks: Vec<Option<BusId>>,
    /// The speed of its C2C links to the CPU, or zero.
    pub c2c: f64,
}

pub(crate) fn read(folder: &Path, name: &str) -> String {
    std::fs::read_to_string(folder.join(name)).unwrap_or_default().trim().into()
}

/// What a folder holds, by name.
pub(crate) fn entries(folder: PathBuf) -> Vec<PathBuf> {
    let mut paths: Vec<_> =
        folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

pub(crate) fn bus_id_of(folder: &Path) -> Option<BusId> {
    folder.file_name()?.to_str()?.parse().ok()
}

/// The most that a PCI device's link can do. An idle GPU slows its link down.
pub(crate) fn link_speed(folder: &Path) -> Option<f64> {
    pcie_speed(&read(folder, "max_link_speed"), read(folder, "max_link_width").parse().unwrap_or(0))
}

impl Machine {
    /// `sysfs` is where that is mounted.
    pub fn detect(sysfs: &Path, gpus: &[DetectedGpu]) -> Self {
        let mut machine = Self::default();
        let device = |bus_id: BusId| sysfs.join(format!("bus/pci/devices/{bus_id}"));
        for &DetectedGpu { bus_id, sm, .. } in gpus {
            let node = machine.place(&device(bus_id)).expect("the folder is named by a bus id");
            machine.nodes[node].kind = Kind::Gpu { sm: Some(sm) };
        }
        for gpu in gpus {
            let own = machine.find(gpu.bus_id).expect("it was placed");
            machine.add_nvlink(own, Peer::Cpu, gpu.c2c);
            for &target in &gpu.nvlinks {
                let peer = match target.map(|it| (machine.find(it), read(&device(it), "class"))) {
                    Some((Some(peer), _)) if matches!(machine.nodes[peer].kind, Kind::Gpu { .. }) => {
                        Peer::Gpu(peer)
                    }
                    // A GPU that NVML may not show us.
                    Some((_, class)) if class.starts_with("0x03") => continue,
                    _ => Peer::Switch,
                };
                machine.add_nvlink(own, peer, nvlink_speed(gpu.sm));
            }
        }

        let mut rdma_cards = Vec::new();
        for (class, is_rdma) in [("class/infiniband", true), ("class/net", false)] {
            for nic in entries(sysfs.join(class)) {
                let card = nic.join("device").canonicalize().unwrap_or_default();
                let card = card.ancestors().find_map(|folder| machine.place(folder));
                let Some(card) = card.filter(|card| !rdma_cards.contains(card)) else { continue };
                rdma_cards.extend(is_rdma.then_some(card));
                // "400 Gb/sec (4X NDR)", or megabits.
                let (text, per_gigabyte) =
                    if is_rdma { (read(&nic, "ports/1/rate"), 8.0) } else { (read(&nic, "speed"), 8e3) };
                let speed =
                    text.split(' ').next().and_then(|it| known(it.parse::<f64>().ok()? / per_gigabyte));
                let name = nic.file_name().unwrap_or_default().to_string_lossy().into();
                machine.add(Kind::Nic { name }, card, None, speed);
            }
        }
        machine.in_order()
    }

    /// Adds a PCI device with the switches above it. `None` if the folder is not of a PCI device.
    fn place(&mut self, folder: &Path) -> Option<usize> {
        let bus_id = bus_id_of(folder)?;
        if let Some(node) = self.find(bus_id) {
            return Some(node);
        }
        // A device's folder lies in that of the port above it, which lies in that of its switch.
        let real = folder.canonicalize().unwrap_or_default();
        let switch = real.ancestors().nth(2).and_then(|switch| self.place(switch));
        let parent = switch.unwrap_or_else(|| self.cpu(read(folder, "numa_node").parse().unwrap_or(-1)));
        Some(self.add(Kind::Pci, parent, Some(bus_id), link_speed(folder)))
    }
}
