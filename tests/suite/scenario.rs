//! A scenario: a test, the machine that it runs on, and how its ranks are started.

use std::io::ErrorKind;
use std::time::Duration;

use allfold_harness::ranks::{self, Worker};
use anyhow::{Result, bail, ensure};
use emulator::Machine;
use libtest_mimic::Trial;

use crate::world::{World, seed};

const TIME_LIMIT: Duration = Duration::from_secs(300);

/// How the ranks are spread over processes and threads.
#[derive(Clone, Copy)]
pub struct Start {
    pub processes: usize,
    pub threads: usize,
    pub ranks_per_thread: usize,
    /// Whether each process sees only its own GPU.
    pub apart: bool,
}

pub const fn processes(processes: usize) -> Start {
    Start { processes, threads: 1, ranks_per_thread: 1, apart: false }
}

pub const fn threads(threads: usize) -> Start {
    Start { threads, ..processes(1) }
}

pub const fn one_thread(ranks_per_thread: usize) -> Start {
    Start { ranks_per_thread, ..processes(1) }
}

#[derive(Clone)]
pub enum On {
    Host,
    Gpu,
    Emulated(&'static str, Machine),
}

pub type Variable = (&'static str, &'static str);

#[derive(Clone)]
pub struct Scenario {
    pub on: On,
    pub title: &'static str,
    pub start: Start,
    pub variables: Vec<Variable>,
    /// The GPUs that it needs.
    pub gpus: usize,
    /// Whether odd processes see no GPU.
    pub with_host_ranks: bool,
    pub test: fn(&mut World) -> Result<()>,
}

impl Scenario {
    pub fn with(&mut self, variables: &[Variable]) -> &mut Self {
        self.variables.extend(variables);
        self
    }

    pub fn name(&self) -> String {
        let place = match self.on {
            On::Host => "host".into(),
            On::Gpu => "gpu".into(),
            On::Emulated(machine, _) => format!("emulated::{machine}"),
        };
        let shape = match self.start {
            Start { processes: 1, threads: 1, ranks_per_thread, .. } => {
                format!("one_thread_of_{ranks_per_thread}")
            }
            Start { processes: 1, threads, .. } => format!("{threads}_threads"),
            Start { processes, apart: true, .. } => format!("{processes}_processes_apart"),
            Start { processes, ranks_per_thread: 1, .. } => format!("{processes}_processes"),
            Start { processes, ranks_per_thread, .. } => {
                format!("{processes}_processes_of_{ranks_per_thread}")
            }
        };
        let settings: String =
            self.variables.iter().map(|(name, value)| format!("::{name}={value}")).collect();
        format!("{place}::{}::{shape}{settings}", self.title)
    }

    /// The part of one worker.
    pub fn run(&self, worker: Worker) -> Result<()> {
        let mut world = World::new(worker, self.start.ranks_per_thread)?;
        let _entered = world.sites[0].enter()?;
        (self.test)(&mut world)
    }

    pub fn trial(self, gpus: usize) -> Trial {
        let lacks_gpus = matches!(self.on, On::Gpu) && gpus < self.gpus;
        let trial = Trial::test(self.name(), move || Ok(self.launch(gpus)?));
        trial.with_ignored_flag(lacks_gpus)
    }

    fn launch(&self, real_gpus: usize) -> Result<()> {
        let (gpus, emulation) = match &self.on {
            On::Host => (0, Vec::new()),
            On::Gpu => (real_gpus, Vec::new()),
            On::Emulated(_, machine) => (machine.gpus(), emulation(machine.clone())?),
        };
        ensure!(gpus >= self.gpus, "the trial needs {} GPUs, and there are {gpus}", self.gpus);
        // Many scenarios provoke messages, so these are shown only with a failure.
        let messages = tempfile::NamedTempFile::new()?;
        let outcome =
            ranks::launch(self.start.processes, self.start.threads, TIME_LIMIT, |process, command| {
                if !emulation.is_empty() {
                    command.env_remove("CUDA_VISIBLE_DEVICES").envs(emulation.clone());
                }
                command.stderr(messages.as_file().try_clone().expect("a free descriptor"));
                command.arg(self.name()).envs(self.variables.iter().copied());
                if gpus == 0 || (self.with_host_ranks && process % 2 == 1) {
                    command.env("CUDA_VISIBLE_DEVICES", "");
                } else if self.start.apart {
                    command.env("CUDA_VISIBLE_DEVICES", (process % gpus).to_string());
                }
            });
        outcome.or_else(|error| bail!("{error}\n{}", std::fs::read_to_string(&messages)?))
    }
}

/// The variables with which a process loads the emulator in place of NVIDIA's libraries.
fn emulation(mut machine: Machine) -> Result<Vec<(&'static str, String)>> {
    // Cargo leaves it beside the test.
    let emulator = std::env::current_exe()?.with_file_name("libemulator.so");
    let folder = emulator.with_extension("links");
    std::fs::create_dir_all(&folder)?;
    for name in ["libcuda.so.1", "libnvidia-ml.so.1"] {
        match std::os::unix::fs::symlink("../libemulator.so", folder.join(name)) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error.into()),
            _ => {}
        }
    }
    machine.seed = seed();
    // With small links, the smaller calls of emulation still use each slot many times.
    let links = ("NCCL_BUFFSIZE", "16384".into());
    Ok(vec![machine.variable(), ("LD_LIBRARY_PATH", folder.display().to_string()), links])
}
