//! `allfold doctor`. Links are judged by an all-reduce between real ranks, which must have used that link.
//!
//! A broken driver or NIC can block its caller for good, so this process touches neither. It gives such work to
//! [`worker`]s, and waits for them only until a deadline.

mod attachment;
mod cluster;
mod exchange;
mod gpus;
mod host;
mod nvswitch;
mod rank;
mod rdma;
mod report;
mod serve;
mod speed;
mod tcp;
mod worker;

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;

use self::attachment::Redactor;
use self::report::Report;
use self::worker::Supervisor;

#[derive(Args)]
#[command(after_help = "Exit status: 0 if healthy, 3 with warnings only, 1 if a check has failed.")]
pub struct Options {
    /// Print one JSON document
    #[arg(long)]
    json: bool,
    /// The longest that one check may take
    #[arg(long, value_name = "SECONDS", default_value_t = 60, value_parser = clap::value_parser!(u16).range(1..))]
    timeout: u16,
    /// Also time an all-reduce on all GPUs beside this libnccl.so.2
    #[arg(long, value_name = "LIBRARY")]
    against: Option<PathBuf>,
    /// The sizes of that all-reduce
    #[arg(long, default_value = "1K,1M,256M", requires = "against")]
    sizes: String,
    /// Also write the findings to a new file that is safe to attach to a bug: it names no host, address, path or user
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Check the network in place of the host, and name the NICs that fall behind. A launcher must start it once on each host
    #[arg(long, conflicts_with_all = ["against", "report"])]
    cluster: bool,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    if serve::is_this_process() {
        return Ok(serve::serve());
    }
    let create =
        |path: &PathBuf| File::create_new(path).with_context(|| format!("cannot create {}", path.display()));
    let attachment = options.report.as_ref().map(create).transpose()?;
    let supervisor = Supervisor { timeout: Duration::from_secs(options.timeout.into()) };
    if options.cluster {
        return cluster::run(supervisor, options.json);
    }
    let mut report = Report::new(options.json);
    host::descriptors(&mut report);
    let gpus = gpus::driver(supervisor, &mut report);
    // Whatever stops a lone rank would be blamed on every link.
    if host::init(supervisor, &mut report) {
        host::shared_memory(supervisor, &mut report);
        let working = gpus::check(supervisor, &gpus, &mut report);
        let has_nvls = nvswitch::check_nvls(supervisor, &gpus, &working, &mut report);
        nvswitch::check_fabric(supervisor, &gpus, &working, &mut report);
        tcp::check(supervisor, &mut report);
        rdma::check(supervisor, &working, &mut report);
        if let Some(other) = &options.against {
            speed::check(other, &options.sizes, working.len(), has_nvls, supervisor.timeout, &mut report);
        }
    }
    let write = |mut file: File| file.write_all(report.attachment(&Redactor::of_this_host()).as_bytes());
    attachment.map(write).transpose().context("cannot write the report")?;
    Ok(report.finish("This host"))
}

fn is_switched_on(name: &str) -> bool {
    allfold_settings::integer(name).is_some_and(|value| value != 0)
}

/// The text of a file in sysfs, or nothing. Containers hide parts of it.
fn attribute(folder: &std::path::Path, name: &str) -> String {
    std::fs::read_to_string(folder.join(name)).unwrap_or_default().trim().into()
}

fn entries(folder: impl AsRef<std::path::Path>) -> impl Iterator<Item = std::fs::DirEntry> {
    std::fs::read_dir(folder).into_iter().flatten().flatten()
}
