//! Runs the CUDA compiler, for the build and for the tests.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::ELEMENT_UNITS;

pub fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    assert!(output.status.success(), "{command:?} failed:\n{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}

/// Where the `ptx` or the `cubin` of a unit goes.
pub fn output(folder: &Path, unit: &str, architecture: u32, kind: &str) -> PathBuf {
    folder.join(format!("{unit}.{architecture}.{kind}"))
}

/// Compiles a unit for one architecture to PTX, and if it `assembles` then to machine code. A fused multiply-add would round otherwise
/// than the CPU executor does.
pub fn compile(nvcc: &Path, folder: &Path, unit: &str, architecture: u32, assembles: bool) {
    let [ptx, cubin] = ["ptx", "cubin"].map(|kind| output(folder, unit, architecture, kind));
    let mut command = Command::new(nvcc);
    command.args(["--fmad=false", "-Wno-deprecated-gpu-targets", "-std=c++17", "--ptx"]);
    command.arg(format!("-DINSTANCES=KERNELS({unit})"));
    let source = if ELEMENT_UNITS.contains(&unit) { "collectives" } else { unit };
    run(command
        .args([&format!("-arch=compute_{architecture}"), &format!("cuda/entries/{source}.cu"), "-o"])
        .arg(&ptx));
    if assembles {
        let mut ptxas = Command::new(nvcc.with_file_name("ptxas"));
        run(ptxas.args(["--fmad=false", &format!("-arch=sm_{architecture}"), "-o"]).args([cubin, ptx]));
    }
}
