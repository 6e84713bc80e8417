//! `allfold info`: what this build is, what it finds on this host, and how it is set.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;

use allfold_cuda::{Device, driver_version, version_text};
use allfold_kernels::{ARCHITECTURES, CUDA_VERSION, PTX_ARCHITECTURE};
use allfold_settings::{SETTINGS, find, reason, shown};
use anyhow::Result;
use serde::Serialize;

#[derive(clap::Args)]
pub struct Options {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Info {
    format: u32,
    version: &'static str,
    nccl_version: i32,
    libraries: Option<PathBuf>,
    /// The release of the kernels' compiler.
    cuda: Option<String>,
    architectures: &'static [u32],
    driver: Option<String>,
    gpus: Vec<String>,
    transports: Vec<&'static str>,
    settings: Vec<Setting>,
    ignored: Vec<String>,
    /// For each of those.
    reasons: BTreeMap<String, &'static str>,
    warnings: Vec<String>,
}

#[derive(Serialize)]
struct Setting {
    name: &'static str,
    value: String,
    origin: String,
}

pub fn run(options: &Options) -> Result<()> {
    let mut warnings = allfold_settings::warnings();
    warnings.extend(allfold::check_settings().err().map(|error| error.to_string()));
    warnings.extend(allfold_settings::value_warnings());
    let gpus = Device::all().and_then(|gpus| gpus.into_iter().map(Device::name).collect());
    let gpus: Vec<_> = gpus.inspect_err(|error| warnings.push(error.to_string())).unwrap_or_default();
    let setting = |&(name, default): &(&'static str, &str)| {
        let (value, origin) = shown(name)
            .map_or((default.into(), "default".into()), |(value, origin)| (value, origin.to_string()));
        Setting { name, value, origin }
    };
    let has_kernels = PTX_ARCHITECTURE.is_some();
    let transports = [("p2p", has_kernels), ("shm", true), ("tcp", true), ("rdma", allfold::HAS_VERBS)];
    let ignored = allfold_settings::ignored();
    let info = Info {
        format: 1,
        version: env!("CARGO_PKG_VERSION"),
        nccl_version: nccl::VERSION,
        libraries: crate::libraries::folder().ok(),
        cuda: has_kernels.then(|| version_text(CUDA_VERSION)),
        architectures: ARCHITECTURES,
        driver: driver_version().ok().map(version_text),
        gpus,
        transports: transports.into_iter().filter(|it| it.1).map(|it| it.0).collect(),
        settings: SETTINGS.iter().map(setting).collect(),
        reasons: ignored.iter().map(|name| (name.clone(), reason(name))).collect(),
        ignored,
        warnings,
    };
    if options.json {
        return Ok(writeln!(std::io::stdout(), "{}", serde_json::to_string_pretty(&info)?)?);
    }

    let or_none = |text: Option<String>| text.filter(|text| !text.is_empty()).unwrap_or("none".into());
    let architectures =
        or_none(Some(Vec::from_iter(info.architectures.iter().map(|it| format!("sm_{it}"))).join(", ")));
    let mut lines = vec![
        format!("allfold {}, with the interface of NCCL 2.32.7", info.version),
        format!("Libraries:  {}", or_none(info.libraries.map(|path| path.display().to_string()))),
        format!(
            "Kernels:    {}",
            or_none(
                info.cuda.map(|cuda| format!("CUDA {cuda}, with PTX, and machine code for {architectures}"))
            )
        ),
        format!("Driver:     {}", or_none(info.driver.map(|version| format!("CUDA {version}")))),
        format!("GPUs:       {}", or_none(Some(info.gpus.join(", ")))),
        format!("Transports: {}\n", info.transports.join(", ")),
    ];
    lines.extend(
        info.settings
            .iter()
            .map(|it| format!("{:28} {:16} {}", it.name, it.value.escape_debug().to_string(), it.origin)),
    );
    let no_effect =
        |(name, reason): (String, _)| Some(format!("No effect: {name} ({}): {reason}", find(&name)?.1));
    lines.extend(info.reasons.into_iter().filter_map(no_effect));
    lines.extend(info.warnings.iter().map(|warning| format!("Warning: {warning}")));
    Ok(writeln!(std::io::stdout(), "{}", lines.join("\n"))?)
}
