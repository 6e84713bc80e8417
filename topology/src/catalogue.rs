//! Devices and machines by name, from their published specifications, and the filling of a cloud's skeleton file with such devices.

use crate::Machine;
use crate::xml::Element;

#[derive(Clone, Copy, Debug)]
pub struct GpuModel {
    pub name: &'static str,
    sm: u32,
    /// They lead to NVSwitches.
    nvlinks: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct NicModel {
    pub name: &'static str,
    pub gigabits: u32,
}

/// What goes into a skeleton's slots.
#[derive(Clone, Copy, Debug)]
pub struct Devices {
    pub gpu: GpuModel,
    pub nic: NicModel,
}

/// Each GPU has a NIC beside it.
#[derive(Clone, Copy, Debug)]
pub struct MachineModel {
    pub name: &'static str,
    pub devices: Devices,
    /// Of one host, and the hosts that NVLink joins.
    gpus: usize,
    hosts: usize,
}

const fn gpu(name: &'static str, sm: u32, nvlinks: u32) -> GpuModel {
    GpuModel { name, sm, nvlinks }
}

const fn nic(name: &'static str, gigabits: u32) -> NicModel {
    NicModel { name, gigabits }
}

const fn machine(name: &'static str, gpu: usize, nic: usize, gpus: usize, hosts: usize) -> MachineModel {
    MachineModel { name, devices: Devices { gpu: GPUS[gpu], nic: NICS[nic] }, gpus, hosts }
}

pub const GPUS: [GpuModel; 5] = [
    gpu("a100", 80, 12),
    gpu("h100", 90, 18),
    gpu("h200", 90, 18),
    gpu("b200", 100, 18),
    gpu("gb200", 100, 18),
];
pub const NICS: [NicModel; 4] = [nic("efa", 100), nic("cx6", 200), nic("cx7", 400), nic("cx8", 800)];
pub const MACHINES: [MachineModel; 5] = [
    machine("8xa100", 0, 1, 8, 1),
    machine("8xh100", 1, 2, 8, 1),
    machine("8xh200", 2, 2, 8, 1),
    machine("8xb200", 3, 2, 8, 1),
    machine("nvl72", 4, 2, 4, 18),
];

impl MachineModel {
    pub fn build(self) -> Machine {
        let link = format!(
            r#"link_speed="{} GT/s" link_width="16""#,
            if self.devices.gpu.sm < 90 { 16 } else { 32 }
        );
        let slot = |place: usize| {
            let (numa, bus) = (2 * place / self.gpus, 16 * (place + 1));
            format!(
                r#"<cpu numaid="{numa}"><pci busid="0:{bus:x}:0.0" {link}><pci busid="0:{:x}:0.0" {link}/></pci></cpu>"#,
                bus + 1
            )
        };
        let skeleton = format!("<system>{}</system>", String::from_iter((0..self.gpus).map(slot)));
        Machine::parse_with(&skeleton, Some(self.devices)).expect("the skeleton is sound").repeat(self.hosts)
    }
}

/// Puts a GPU or a NIC into each empty slot, as its PCI class says. Some skeletons give no classes and have slots for NICs only. There
/// each switch above such slots gets a GPU.
pub(crate) fn fill(element: &mut Element, devices: Devices, nics: &mut usize) {
    let is_empty_slot = |it: &Element| it.name == "pci" && it.children.is_empty();
    let Devices { gpu: GpuModel { sm, nvlinks, .. }, nic } = devices;
    let gpu = || {
        let links =
            Element::made_up("nvlink", [("count", nvlinks.to_string()), ("tclass", "0x068000".into())], None);
        Element::made_up("gpu", [("sm", sm.to_string())], Some(links))
    };
    if is_empty_slot(element) {
        let class = element.get("class").to_owned();
        if class.starts_with("0x03") {
            element.children.push(gpu());
        } else if class.is_empty() || class.starts_with("0x02") {
            let port =
                [("name", format!("{}_{nics}", nic.name)), ("speed", (1000 * nic.gigabits).to_string())];
            element.children.push(Element::made_up("nic", [], Some(Element::made_up("net", port, None))));
            *nics += 1;
        }
        return;
    }
    let unnamed = element.children.iter().find(|it| is_empty_slot(it) && it.get("class").is_empty());
    let slot = unnamed.filter(|_| element.name == "pci").map(|beside| {
        let bus = element.get("busid").rsplit_once(':').unwrap_or_default().0;
        let [speed, width] = ["link_speed", "link_width"].map(|name| (name, beside.get(name).to_owned()));
        Element::made_up("pci", [("busid", format!("{bus}:1f.7")), speed, width], Some(gpu()))
    });
    element
        .children
        .iter_mut()
        .filter(|it| ["cpu", "pci"].contains(&it.name.as_str()))
        .for_each(|it| fill(it, devices, nics));
    element.children.extend(slot);
}
