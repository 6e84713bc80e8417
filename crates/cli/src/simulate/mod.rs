//! `allfold simulate`. docs/algorithms.md describes the JSON.

mod report;

use std::io::Write;
use std::path::PathBuf;

use allfold::Collective;
use allfold::forecast::{Imagined, network_of};
use allfold_topology::Machine;
use allfold_topology::catalogue::{Devices, GPUS, GpuModel, MACHINES, MachineModel, NICS, NicModel};
use anyhow::{Result, anyhow, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{ArgGroup, Args};

use self::report::{Figures, Network, Report, Row};

const MAX_BYTES: usize = 1 << 40;

#[derive(Args)]
#[command(group = ArgGroup::new("what").required(true).args(["file", "machine"]))]
pub struct Options {
    /// all_reduce, reduce, broadcast, all_gather, reduce_scatter, alltoall, gather or scatter
    #[arg(value_parser = collective, default_value = "all_reduce")]
    collective: Collective,
    /// One host, in NCCL's XML or hwloc's. Each of its GPUs gets a rank
    #[arg(long)]
    file: Option<PathBuf>,
    /// A machine from its published specifications, in place of a file. A rack counts as one host
    #[arg(long, ignore_case = true, value_parser = one_of(&MACHINES, |it| it.name))]
    machine: Option<MachineModel>,
    /// Fill the slots of a cloud's skeleton file with this GPU, on NVSwitches
    #[arg(long, ignore_case = true, value_parser = one_of(&GPUS, |it| it.name), requires = "nic", conflicts_with = "machine")]
    gpu: Option<GpuModel>,
    /// And with this NIC
    #[arg(long, ignore_case = true, value_parser = one_of(&NICS, |it| it.name), requires = "gpu")]
    nic: Option<NicModel>,
    /// The number of such hosts
    #[arg(long, default_value = "1", value_name = "N")]
    hosts: usize,
    /// Join the hosts by TCP [default: RDMA, unless the settings or the file's NICs rule it out]
    #[arg(long)]
    tcp: bool,
    /// The sizes of the largest buffer
    #[arg(long, value_parser = size, value_delimiter = ',', default_value = "1K,4K,16K,64K,256K,1M,4M,16M,64M,256M,1G")]
    sizes: Vec<usize>,
    /// Show each algorithm beside the chosen one
    #[arg(long)]
    compare: bool,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
}

fn one_of<T: Copy + Send + Sync + 'static>(
    all: &'static [T],
    name: fn(&T) -> &'static str,
) -> impl TypedValueParser<Value = T> {
    let find = move |text: String| {
        *all.iter().find(|it| name(it).eq_ignore_ascii_case(&text)).expect("it is a possible value")
    };
    PossibleValuesParser::new(all.iter().map(name)).map(find)
}

fn collective(text: &str) -> Result<Collective> {
    let named = |it: &Collective| it.name().eq_ignore_ascii_case(&text.replace('_', ""));
    Collective::all(0).into_iter().find(named).ok_or_else(|| anyhow!("there is no such collective"))
}

fn size(text: &str) -> Result<usize> {
    let bytes = crate::sweep::parse_size(text)?;
    ensure!((1..=MAX_BYTES).contains(&bytes), "a size is from 1 to 1T");
    Ok(bytes)
}

impl Options {
    /// With what was made up for it.
    fn machine(&self) -> Result<(Machine, Option<String>)> {
        let devices = self.gpu.zip(self.nic).map(|(gpu, nic)| Devices { gpu, nic });
        let (machine, devices) = match (self.machine, &self.file) {
            (Some(model), _) => (model.build(), Some(model.devices)),
            (None, file) => {
                let file = file.as_ref().expect("one or the other is required");
                let is_skeleton = devices.is_none() || Machine::load(file)?.gpus().is_empty();
                ensure!(is_skeleton, "{} has GPUs already: leave out --gpu and --nic", file.display());
                (Machine::load_with(file, devices)?, devices)
            }
        };
        let describe = |Devices { gpu, nic }| {
            let (gpus, nics, name) = (machine.gpus().len(), machine.nics().len(), gpu.name.to_uppercase());
            format!("A host has {gpus} {name} on NVSwitches, and {nics} NICs of {} Gb/s.", nic.gigabits)
        };
        let made_up = devices.map(describe);
        Ok((machine, made_up))
    }
}

pub fn run(options: &Options) -> Result<()> {
    let Options { collective, hosts, tcp, compare, .. } = *options;
    let (machine, made_up) = options.machine()?;
    let (rdma, assumed_speed) = network_of(&machine, tcp)?;
    let network = (hosts > 1).then_some(Network { kind: if rdma { "RDMA" } else { "TCP" }, assumed_speed });
    let (imagined, ranks) = (Imagined::new(&machine, hosts, rdma)?, machine.gpus().len() * hosts);
    let row = |&size: &usize| {
        let (bytes, bus_bytes) = (
            size.div_ceil(collective.parts(ranks)),
            size as f64 * crate::bench::bus_factor(Some(collective), ranks),
        );
        let each = if compare { imagined.of_each_algorithm(collective, bytes) } else { Vec::new() };
        let algorithms = each.into_iter().map(|it| Figures::new(it, bus_bytes)).collect();
        Row { size, chosen: Figures::new(imagined.chosen(collective, bytes), bus_bytes), algorithms }
    };
    let nics = network.as_ref().and_then(|it| it.assumed_speed).map(|speed| {
        format!("The file gives no speed of a NIC, so each host is assumed to have {} Gb/s.", 8.0 * speed)
    });
    let general = "P2P works unless NCCL_P2P_DISABLE=1, no rank is late, no buffer is registered, and a reduction is a sum of floats.";
    let assumptions =
        made_up.into_iter().chain(nics).chain(imagined.assumptions()).chain([general.into()]).collect();
    let report = Report {
        format: 1,
        ranks,
        network,
        predictions: options.sizes.iter().map(row).collect(),
        assumptions,
    };
    let text =
        if options.json { serde_json::to_string_pretty(&report)? } else { report.table(collective, hosts) };
    Ok(writeln!(std::io::stdout(), "{text}")?)
}
