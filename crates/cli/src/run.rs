//! `allfold run`: becomes a program in which every library named libnccl.so is allfold's.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};

const LOADER: &str = "liballfold_loader.so";

#[derive(clap::Args)]
pub struct Options {
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    command: Vec<OsString>,
}

/// The folder of the libraries: that of a package, or of a build.
pub fn libraries() -> Result<PathBuf> {
    let program = std::env::current_exe()?;
    let beside = program.parent().unwrap_or(Path::new("/"));
    let has_both = |folder: &PathBuf| [LOADER, "libnccl.so"].iter().all(|name| folder.join(name).is_file());
    let found = ["../lib/allfold", "deps", "."].into_iter().map(|folder| beside.join(folder)).find(has_both);
    let absent = "libnccl.so is not installed with this program: cargo install leaves it out, and the wheel and the tarball have it";
    Ok(found.context(absent)?.canonicalize()?)
}

pub fn run(Options { command }: &Options) -> Result<ExitCode> {
    let loader = libraries()?.join(LOADER);
    ensure!(
        !loader.to_string_lossy().contains(':'),
        "LD_AUDIT cannot name {}, which has a colon",
        loader.display()
    );
    let others: Vec<_> = std::env::var_os("LD_AUDIT").iter().flat_map(std::env::split_paths).collect();
    let others = others.into_iter().filter(|other| !other.ends_with(LOADER) && other != Path::new(""));
    let auditors = std::env::join_paths([loader].into_iter().chain(others))?;
    let error = Command::new(&command[0]).args(&command[1..]).env("LD_AUDIT", auditors).exec();
    eprintln!("allfold: cannot run {}: {error}", command[0].display());
    // As a shell does.
    Ok(if error.kind() == std::io::ErrorKind::NotFound { 127 } else { 126 }.into())
}
