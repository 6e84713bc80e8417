//! hwloc's format, versions 2 and 3: a tree of `<object>`s, and a matrix named NVLinkBandwidth.

use std::collections::BTreeMap;

use crate::machine::known;
use crate::xml::{Element, Result};
use crate::{Kind, Machine, Peer};

const NUMBER: &str = "a number";

#[derive(Default)]
struct Reader {
    machine: Machine,
    /// What the objects that the matrix may name are, by their `gp_index`.
    peers: BTreeMap<String, Peer>,
    gpus: usize,
}

pub fn read(topology: &Element) -> Result<Machine> {
    if topology.get("version").is_empty() {
        return Err(topology.fault("has no version, so it is from hwloc 1: export it with hwloc 2 or later"));
    }
    let mut reader = Reader::default();
    topology.named("object").try_for_each(|object| reader.read_processors(object, 0))?;
    let mut matrices = topology.children.iter().filter(|it| it.get("name") == "NVLinkBandwidth");
    matrices.try_for_each(|matrix| reader.read_nvlinks(matrix))?;
    Ok(reader.machine)
}

fn first_numa_node(object: &Element) -> Option<&Element> {
    (object.get("type") == "NUMANode")
        .then_some(object)
        .or_else(|| object.named("object").find_map(first_numa_node))
}

impl Reader {
    /// Reads an object above PCI, such as a package.
    fn read_processors(&mut self, object: &Element, numa: i64) -> Result<()> {
        let numa = first_numa_node(object).map_or(Ok(numa), |node| node.required("os_index", NUMBER))?;
        object.check_room(&self.machine, 0)?;
        let cpu = self.machine.cpu(numa);
        self.peers.insert(object.get("gp_index").into(), Peer::Cpu);
        // hwloc hangs a device of unknown place on the machine, above all its NUMA nodes.
        let is_anywhere = object.get("type") == "Machine"
            && object.named("object").filter_map(first_numa_node).nth(1).is_some();
        object.named("object").try_for_each(|child| match child.get("type") {
            "Bridge" | "PCIDev" => {
                let cpu = if is_anywhere { self.machine.cpu(-1) } else { cpu };
                self.read_pci(child, cpu, 0)
            }
            _ => self.read_processors(child, numa),
        })
    }

    /// Below the host bridge, bridges alternate: a port that leads down, and then a switch.
    fn read_pci(&mut self, object: &Element, parent: usize, depth: usize) -> Result<()> {
        let (class, is_bridge) = (object.get("pci_type"), object.get("type") == "Bridge");
        let is_gpu = class.starts_with("03") && class.contains("[10de:");
        let is_nic = class.starts_with("02") || class.starts_with("0c06");
        self.gpus += usize::from(is_gpu);
        object.check_room(&self.machine, self.gpus)?;
        let mut node = parent;
        if is_gpu || is_nic || (is_bridge && depth > 0 && depth.is_multiple_of(2)) {
            let kind = if is_gpu { Kind::Gpu { sm: None } } else { Kind::Pci };
            let speed = object.optional("pci_link_speed", NUMBER)?.and_then(known);
            node = self.machine.add(kind, parent, Some(object.required("pci_busid", "a bus id")?), speed);
        }
        if is_bridge {
            return object.named("object").try_for_each(|child| self.read_pci(child, node, depth + 1));
        }

        for named in object.named("object").chain([object]) {
            self.peers
                .insert(named.get("gp_index").into(), if is_gpu { Peer::Gpu(node) } else { Peer::Switch });
        }
        // A card shows as an RDMA device and as a network interface.
        let is_rdma = |device: &&Element| device.named("info").any(|info| info.get("name") == "NodeGUID");
        if let Some(device) =
            object.named("object").find(is_rdma).or(object.named("object").next()).filter(|_| is_nic)
        {
            self.machine.add(Kind::Nic { name: device.required("name", "a name")? }, node, None, None);
        }
        Ok(())
    }

    fn read_nvlinks(&mut self, matrix: &Element) -> Result<()> {
        let words =
            |name| matrix.named(name).flat_map(|it| it.text.split_whitespace().map(move |word| (it, word)));
        let peer = |(list, word): (&Element, &str)| {
            let found = word.rsplit(':').next().and_then(|index| self.peers.get(index));
            found.copied().ok_or_else(|| list.fault(format!("has {word:?}, which is no object of the file")))
        };
        let peers = words("indexes").map(peer).collect::<Result<Vec<_>>>()?;
        let (values, objects) = (words("u64values").count(), peers.len());
        if values != objects * objects {
            return Err(matrix.fault(format!("has {values} values for {objects} objects")));
        }
        for (at, (list, word)) in words("u64values").enumerate() {
            let megabytes: u32 =
                word.parse().map_err(|_| list.fault(format!("has {word:?}, which is not {NUMBER}")))?;
            if let (Peer::Gpu(gpu), 1..) = (peers[at / objects], megabytes) {
                self.machine.add_nvlink(gpu, peers[at % objects], f64::from(megabytes) / 1e3);
            }
        }
        Ok(())
    }
}
