//! `allfold topo`.

mod picture;
mod report;

use std::io::Write;
use std::path::{Path, PathBuf};

use allfold_topology::{DetectedGpu, Machine};
use anyhow::{Context, Result};
use clap::Args;

use self::report::Report;

#[derive(Args)]
pub struct Options {
    /// Describe this file, in NCCL's XML or hwloc's [default: this machine, with NCCL_TOPO_FILE if that is set]
    #[arg(long)]
    file: Option<PathBuf>,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
    /// Also draw the rings into this file
    #[arg(long, value_name = "OUT")]
    svg: Option<PathBuf>,
}

pub fn run(options: &Options) -> Result<()> {
    let machine = options.file.as_deref().map_or_else(this_machine, |file| Ok(Machine::load(file)?))?;
    let report = Report::new(&machine);
    if let Some(path) = &options.svg {
        std::fs::write(path, picture::draw(&report))
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    let text = if options.json { serde_json::to_string_pretty(&report)? } else { report.text(&machine) };
    Ok(writeln!(std::io::stdout(), "{}", text.trim_end())?)
}

fn this_machine() -> Result<Machine> {
    let gpu = |facts: allfold_cuda::GpuFacts| {
        let nvlinks = facts.nvlinks.iter().map(|target| target.as_ref()?.parse().ok()).collect();
        Some(DetectedGpu { bus_id: facts.bus_id.parse().ok()?, sm: facts.architecture, nvlinks })
    };
    let gpus: Vec<_> = allfold_cuda::gpu_facts()?.into_iter().flat_map(gpu).collect();
    let detected = Machine::detect(Path::new("/sys"), &gpus);
    let Some(file) = std::env::var_os("NCCL_TOPO_FILE").filter(|file| !file.is_empty()) else {
        return Ok(detected);
    };
    let mut machine = Machine::load(file.as_ref()).context("NCCL_TOPO_FILE")?;
    machine.merge(&detected);
    Ok(machine)
}
