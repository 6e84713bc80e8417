//! `emulate GPUS COMMAND...` runs a command on emulated GPUs with NVLink between all.

use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use emulator::{Link, Machine};

fn main() -> Result<ExitCode> {
    let mut words = std::env::args().skip(1);
    let (gpus, program) = words.next().zip(words.next()).context("usage: emulate GPUS COMMAND...")?;
    let (machine, libraries) = (Machine::new(gpus.parse()?, |_, _| Link::NvLink), tempfile::tempdir()?);
    Machine::install(libraries.path())?;
    let mut command = Command::new(program);
    command.args(words).envs([machine.variable()]).env("LD_LIBRARY_PATH", libraries.path());
    Ok(ExitCode::from(command.env_remove("CUDA_VISIBLE_DEVICES").status()?.code().unwrap_or(1) as u8))
}
