//! NCCL's format: `<cpu>` holds nested `<pci>`, which hold a `<gpu>` with its `<nvlink>`s or a `<nic>` with
//! its `<net>`s. A skeleton has no devices, only their slots. Other elements are skipped.

use crate::machine::{known, nvlink_speed, pcie_speed};
use crate::xml::{Element, Result};
use crate::{BusId, Kind, Machine, Peer};

const NUMBER: &str = "a whole number";
const BUS_ID: &str = "a bus id such as 0000:3b:00.0";

pub fn read(system: &Element) -> Result<Machine> {
    let (mut machine, mut gpus) = (Machine::default(), Vec::new());
    for element in &system.children {
        if ["pci", "gpu", "nic"].contains(&element.name.as_str()) {
            return Err(element.fault("lies outside every <cpu>"));
        } else if element.name == "cpu" {
            element.check_room(&machine, 0)?;
            let cpu = machine.cpu(element.required("numaid", NUMBER)?);
            read_children(element, cpu, &mut machine, &mut gpus)?;
        }
    }
    for &(gpu, element) in &gpus {
        for link in element.named("nvlink") {
            let speed = nvlink_speed(element.required("sm", NUMBER)?)
                * f64::from(link.required::<u16>("count", NUMBER)?);
            let peer = match link.get("tclass").to_lowercase().as_str() {
                "0x068000" => Peer::Switch,
                "0x068001" => Peer::Cpu,
                _ => {
                    let target = Some(link.required::<BusId>("target", BUS_ID)?);
                    // A dump leaves out the GPUs that its job did not use, but not the links to them.
                    let Some(peer) = gpus.iter().find(|it| machine.nodes[it.0].bus_id == target) else {
                        continue;
                    };
                    Peer::Gpu(peer.0)
                }
            };
            machine.add_nvlink(gpu, peer, speed);
        }
    }
    Ok(machine)
}

fn read_children<'a>(
    parent: &'a Element,
    node: usize,
    machine: &mut Machine,
    gpus: &mut Vec<(usize, &'a Element)>,
) -> Result<()> {
    for element in &parent.children {
        element.check_room(machine, gpus.len() + usize::from(element.name == "gpu"))?;
        match element.name.as_str() {
            "pci" => {
                let bus_id = element.required("busid", BUS_ID)?;
                if machine.find(bus_id).is_some() {
                    return Err(element.fault(format!("repeats the bus id {bus_id}")));
                }
                let speed = pcie_speed(
                    element.get("link_speed"),
                    element.optional("link_width", NUMBER)?.unwrap_or(0),
                );
                let child = machine.add(Kind::Pci, node, Some(bus_id), speed);
                read_children(element, child, machine, gpus)?;
            }
            "gpu" if machine.nodes[node].kind != Kind::Pci => {
                return Err(element.fault("needs a <pci> of its own"));
            }
            "gpu" => {
                machine.nodes[node].kind = Kind::Gpu { sm: element.optional("sm", NUMBER)? };
                gpus.push((node, element));
            }
            "nic" => read_children(element, node, machine, gpus)?,
            "net" => {
                let megabits = element.optional::<i32>("speed", NUMBER)?.unwrap_or(0);
                let kind = Kind::Nic { name: element.required("name", "a name")? };
                machine.add(kind, node, None, known(f64::from(megabits) / 8e3));
            }
            _ => {}
        }
    }
    Ok(())
}
