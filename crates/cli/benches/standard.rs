//! The standard comparison: `allfold bench` over a grid of ranks, launch modes and sizes.
//!
//! `cargo bench -- LIBRARY` also times that libnccl.so.2. docs/performance.md has the method.

use std::process::{Command, Stdio};

use allfold_cuda::Device;
use anyhow::{Context, Result, ensure};
use serde_json::Value;

const SIZES: [&str; 5] = ["1 KiB", "64 KiB", "1 MiB", "16 MiB", "256 MiB"];

fn measure(ranks: usize, gpus: usize, graph_launches: u32, against: Option<&str>) -> Result<Value> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_allfold"));
    command.args(["bench", "--json", "--sizes", &SIZES.join(",")]);
    command.args(["-n", &ranks.to_string(), "-G", &graph_launches.to_string()]);
    command.args(against.into_iter().flat_map(|library| ["--against", library]));
    command.env("NCCL_SOCKET_IFNAME", "lo");
    if (1..ranks).contains(&gpus) {
        command.env("NCCL_MAX_CTAS", (128 / ranks.div_ceil(gpus)).to_string());
    }
    let output = command.stderr(Stdio::inherit()).output()?;
    ensure!(output.status.success(), "the run with {ranks} ranks failed");
    Ok(serde_json::from_slice(&output.stdout)?)
}

fn main() -> Result<()> {
    // Cargo runs this in the crate's folder, and the shell's variable still has the user's.
    let folder = std::path::PathBuf::from(std::env::var_os("PWD").unwrap_or_default());
    let against = std::env::args().skip(1).find(|argument| !argument.starts_with("--"));
    let against = against.map(|path| folder.join(path).display().to_string());
    let gpus = Device::all()?.len();
    let modes = &[("eager", 0), ("graph", 2)][..if gpus == 0 { 1 } else { 2 }];

    let mut ratios = Vec::new();
    for (line, ranks) in [2, 4, 8].into_iter().enumerate() {
        for &(mode, graph_launches) in modes {
            let document = measure(ranks, gpus, graph_launches, against.as_deref())?;
            if line == 0 && graph_launches == 0 {
                let other = document["against"].as_str().map(|it| format!(" / version {it} (ratio)"));
                let device = document["device"].as_str().unwrap_or_default();
                println!("float32 all-reduce on {device}, µs: allfold{}\n", other.unwrap_or_default());
                println!("| Ranks | Mode | {} |\n|{}", SIZES.join(" | "), "---|".repeat(2 + SIZES.len()));
            }
            print!("| {ranks} | {mode} |");
            for row in document["rows"].as_array().context("no rows")? {
                let figures = &row["out_of_place"];
                let own = figures["time_us"].as_f64().context("no time")?;
                print!(" {own:.1}");
                if let Some(other) = figures["against"]["time_us"].as_f64() {
                    print!(" / {other:.1} ({:.2})", other / own);
                    ratios.push(other / own);
                }
                print!(" |");
            }
            println!();
        }
    }
    match ratios.iter().copied().reduce(f64::min) {
        Some(least) => {
            let mean = (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp();
            println!("\nRatios: geometric mean {mean:.2}, least {least:.2}");
        }
        None => println!("\nNot run: the comparison. Name a library, as in `cargo bench -- libnccl.so.2`."),
    }
    if gpus == 0 {
        println!("Not run: graphs, which need a GPU.");
    }
    Ok(())
}
