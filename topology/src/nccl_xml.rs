//! NCCL's format: `<cpu>` holds nested `<pci>`, which hold a `<gpu>` with its `<nvlink>`s or a `<nic>` with
//! its `<net>`s. A skeleton has no devices, only their slots. Other elements are skipped.
//!
//! The format has no way to state a speed exactly, so files that allfold writes add one attribute for that.

use quick_xml::escape::escape;

use crate::machine::{known, nvlink_speed, pcie_speed};
use crate::xml::{Element, Result};
use crate::{BusId, Kind, Machine, Node, NvLink, Peer};

const NUMBER: &str = "a whole number";
const BUS_ID: &str = "a bus id such as 0000:3b:00.0";
/// The version of what allfold adds to the format.
const FORMAT: u32 = 1;

fn exact_speed(element: &Element) -> Result<Option<f64>> {
    Ok(element.optional("allfold_speed", "a number")?.and_then(known))
}

pub fn read(system: &Element) -> Result<Machine> {
    if let Some(format) = system.optional::<u32>("allfold_format", NUMBER)?.filter(|&it| it > FORMAT) {
        return Err(
            system.fault(format!("has allfold_format={format}, but this release reads up to {FORMAT}"))
        );
    }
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
        let count = |link: &Element| link.required::<u16>("count", NUMBER).map(f64::from);
        for link in element.named("c2c") {
            let megabytes = link.required::<u32>("bw", NUMBER)?;
            machine.add_nvlink(gpu, Peer::Cpu, count(link)? * f64::from(megabytes) / 1e3);
        }
        for link in element.named("nvlink") {
            let speed = match exact_speed(link)? {
                Some(speed) => speed,
                None => nvlink_speed(element.required("sm", NUMBER)?) * count(link)?,
            };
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
                let child = machine.add(Kind::Pci, node, Some(bus_id), exact_speed(element)?.or(speed));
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
                machine.add(kind, node, None, exact_speed(element)?.or(known(f64::from(megabits) / 8e3)));
            }
            _ => {}
        }
    }
    Ok(())
}

impl Machine {
    /// NCCL's XML, which [`Self::parse`] reads back as an equal machine.
    pub fn to_xml(&self) -> String {
        let cpus: String = self.xml_below(None, "\n  ");
        format!("<system version=\"1\" allfold_format=\"{FORMAT}\">{cpus}\n</system>\n")
    }

    /// Each element follows `start`, which ends a line and indents the next.
    fn xml_below(&self, parent: Option<usize>, start: &str) -> String {
        let element = |(at, node): (usize, &Node)| {
            let inner = format!("{start}  ");
            let below = self.xml_below(Some(at), &inner);
            let speed = node.speed.map_or(String::new(), |speed| format!(r#" allfold_speed="{speed}""#));
            let gpu = match &node.kind {
                Kind::Cpu { numa } => return format!(r#"{start}<cpu numaid="{numa}">{below}{start}</cpu>"#),
                Kind::Nic { name } => {
                    let (name, megabits) = (escape(name), (node.speed.unwrap_or(0.0) * 8e3).round() as i32);
                    return format!(r#"{start}<nic><net name="{name}" speed="{megabits}"{speed}/></nic>"#);
                }
                Kind::Pci => String::new(),
                &Kind::Gpu { sm } => self.gpu_xml(at, sm, &inner),
            };
            let bus_id = node.bus_id.expect("a PCI device has one");
            format!(r#"{start}<pci busid="{bus_id}"{speed}>{gpu}{below}{start}</pci>"#)
        };
        self.nodes.iter().enumerate().filter(|(_, node)| node.parent == parent).map(element).collect()
    }

    fn gpu_xml(&self, gpu: usize, sm: Option<u32>, start: &str) -> String {
        let link = |&NvLink { peer, speed, .. }: &NvLink| {
            let (target, class) = match peer {
                Peer::Gpu(peer) => (self.nodes[peer].bus_id, "0x030200"),
                Peer::Switch => (None, "0x068000"),
                Peer::Cpu => (None, "0x068001"),
            };
            let target = target.map_or("ffff:ff:ff.0".into(), |it| it.to_string());
            let count = (speed / nvlink_speed(sm.unwrap_or(70))).round();
            format!(
                r#"{start}  <nvlink target="{target}" count="{count}" tclass="{class}" allfold_speed="{speed}"/>"#
            )
        };
        let links: String = self.nvlinks.iter().filter(|link| link.gpu == gpu).map(link).collect();
        let sm = sm.map_or(String::new(), |sm| format!(r#" sm="{sm}""#));
        format!("{start}<gpu{sm}>{links}{start}</gpu>")
    }
}
