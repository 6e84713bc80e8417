//! A scenario: a test, the machine that it runs on, and how its ranks are started.

use std::fs::File;
use std::process::Command;
use std::time::Duration;

use allfold::UniqueId;
use allfold_control::health::Record;
use allfold_harness::ranks::{self, Ending, Worker};
use anyhow::{Context, Result, bail, ensure};
use emulator::Machine;
use libtest_mimic::Trial;

use crate::cluster::{Cluster, Wiring};
use crate::plugins;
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

/// What joins the hosts of a scenario.
#[derive(Clone, Copy, PartialEq)]
pub enum Network {
    /// TCP on loopback. Only `NCCL_HOSTID` tells the hosts apart.
    Loopback,
    /// Likewise, but by verbs on the two devices of ci/soft-roce.
    SoftRoce,
    Namespaces(Wiring),
}

/// What the machine that runs the tests has.
#[derive(Clone, Copy)]
pub struct Means {
    pub gpus: usize,
    pub namespaces: bool,
    pub soft_roce: bool,
}

pub type Variable = (&'static str, &'static str);

/// What the scenarios need that take minutes.
pub const LARGE: Option<(&str, &str)> = Some(("ALLFOLD_TEST_LARGE", "ALLFOLD_TEST_LARGE"));

pub const REPRODUCIBLE: Variable = ("ALLFOLD_REPRODUCIBLE", "1");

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
    /// With the host of each process. Processes beyond the list have a host each.
    pub hosts: Option<(Network, &'static [usize])>,
    /// What the ranks must have logged.
    pub words: Vec<&'static str>,
    /// Whether a process may be killed.
    pub with_kills: bool,
    /// A variable without which it is ignored, and the one under which the ranks get its value.
    pub needs: Option<(&'static str, &'static str)>,
    /// How often it is launched, each time with the next seed.
    pub rounds: u64,
    pub test: fn(&mut World) -> Result<()>,
}

impl Scenario {
    pub fn with(&mut self, variables: &[Variable]) -> &mut Self {
        self.variables.extend(variables);
        self
    }

    pub fn across(&mut self, network: Network, hosts: &'static [usize]) -> &mut Self {
        self.hosts = Some((network, hosts));
        self
    }

    pub fn logs(&mut self, words: &'static str) -> &mut Self {
        self.words.push(words);
        self
    }

    fn network(&self) -> Option<Network> {
        self.hosts.map(|hosts| hosts.0)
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
        let network = match self.network() {
            None => String::new(),
            Some(Network::Loopback) => "::tcp".into(),
            Some(Network::SoftRoce) => "::soft_roce".into(),
            Some(Network::Namespaces(wiring)) => format!("::namespaces_{wiring:?}").to_lowercase(),
        };
        format!("{place}{network}::{}::{shape}{settings}", self.title)
    }

    /// The part of one worker.
    pub fn run(&self, worker: Worker) -> Result<()> {
        // These keep many threads busy, and must not starve a scenario beside them that has a time to keep.
        if ["every_", "direct_results", "mix", "scale"].iter().any(|it| self.title.starts_with(it)) {
            rustix::process::nice(5)?;
        }
        let mut world = World::new(worker, self.start.ranks_per_thread)?;
        // Otherwise a trial whose driver has failed to load would pass, on host ranks.
        let is_hidden = std::env::var_os("CUDA_VISIBLE_DEVICES").is_some_and(|it| it.is_empty());
        ensure!(
            is_hidden || world.sites[0].gpu().is_some(),
            "the trial needs a GPU, and this rank sees none"
        );
        world.is_slow |= self.network() == Some(Network::SoftRoce);
        world.rank_order = self.hosts.is_none() || self.variables.contains(&REPRODUCIBLE);
        let _entered = world.sites[0].enter()?;
        (self.test)(&mut world)
    }

    pub fn trial(self, means: Means) -> Trial {
        let lacks_gpus = matches!(self.on, On::Gpu) && means.gpus < self.gpus;
        let has_network = match self.network() {
            Some(Network::SoftRoce) => means.soft_roce,
            Some(Network::Namespaces(_)) => means.namespaces,
            _ => true,
        };
        let lacks_input = self.needs.is_some_and(|(name, _)| std::env::var_os(name).is_none());
        let (name, mut seeds) = (self.name(), seed()..seed() + self.rounds);
        let launch =
            move |seed| self.launch(means.gpus, seed).with_context(|| format!("ALLFOLD_TEST_SEED={seed}"));
        let trial = Trial::test(name, move || {
            Ok(seeds.try_for_each(launch).map_err(|error| format!("{error:#}"))?)
        });
        trial.with_ignored_flag(lacks_gpus || lacks_input || !has_network)
    }

    fn launch(&self, real_gpus: usize, seed: u64) -> Result<()> {
        let libraries = tempfile::tempdir()?;
        self.variables.iter().try_for_each(|&variable| plugins::build(variable, libraries.path()))?;
        let gpus = match &self.on {
            On::Host => 0,
            On::Gpu => real_gpus,
            On::Emulated(_, machine) => Machine::install(libraries.path()).map(|()| machine.each_host)?,
        };
        ensure!(gpus >= self.gpus, "the trial needs {} GPUs, and there are {gpus}", self.gpus);
        // Many scenarios provoke messages, so these are shown only with a failure.
        let messages = tempfile::NamedTempFile::new()?;
        let (folder, home) = (tempfile::tempdir()?, tempfile::tempdir()?);
        let cluster = match self.hosts {
            Some((Network::Namespaces(wiring), hosts)) => {
                Some(Cluster::new(wiring, hosts.iter().max().unwrap_or(&0) + 1)?)
            }
            _ => None,
        };
        let command = |process: usize| {
            let mut command = self.command(process, cluster.as_ref())?;
            if let On::Emulated(_, machine) = &self.on {
                command.env_remove("CUDA_VISIBLE_DEVICES").envs(emulation(
                    machine.clone(),
                    seed,
                    self.host_of(process),
                ));
            }
            let others = std::env::var_os("LD_LIBRARY_PATH");
            let folders = others.iter().flat_map(std::env::split_paths);
            command.env(
                "LD_LIBRARY_PATH",
                std::env::join_paths([libraries.path().into()].into_iter().chain(folders))?,
            );
            if let Some((name, as_name)) = self.needs {
                command.env(as_name, std::env::var(name).context(name)?);
            }
            command.stderr(messages.as_file().try_clone()?);
            if !self.words.is_empty() {
                command.env("NCCL_DEBUG", "INFO").stdout(messages.as_file().try_clone()?);
            }
            command.env("TMPDIR", folder.path()).env("HOME", home.path());
            command.env("ALLFOLD_TEST_SEED", seed.to_string());
            command.arg(self.name()).envs(self.variables.iter().copied());
            if gpus == 0 || (self.with_host_ranks && process % 2 == 1) {
                command.env("CUDA_VISIBLE_DEVICES", "");
            } else if self.start.apart {
                command.env("CUDA_VISIBLE_DEVICES", (process % gpus).to_string());
            }
            Ok(command)
        };
        let commands = (0..self.start.processes).map(command).collect::<Result<_>>()?;
        let id = cluster.as_ref().map_or_else(
            || UniqueId::fresh(false),
            |it| UniqueId::at_with_secret(&it.root_address(), b"a test"),
        )?;
        let outcome = ranks::launch(
            id,
            commands,
            self.start.threads,
            Ending {
                limit: TIME_LIMIT * if self.needs == LARGE { 6 } else { 1 },
                with_kills: self.with_kills,
            },
        );
        let text = std::fs::read_to_string(&messages)?;
        outcome.or_else(|error| bail!("{error}\n{text}"))?;
        let missing: Vec<_> = self.words.iter().filter(|&words| !text.contains(words)).collect();
        ensure!(missing.is_empty(), "expected {missing:?} in\n{text}");
        for entry in folder.path().read_dir()? {
            let path = entry?.path();
            File::open(&path)
                .and_then(Record::read)
                .with_context(|| format!("{} was left", path.display()))?;
        }
        Ok(())
    }

    fn host_of(&self, process: usize) -> usize {
        self.hosts.map_or(0, |(_, hosts)| hosts.get(process).copied().unwrap_or(process))
    }

    /// Starts a process on its host.
    fn command(&self, process: usize, cluster: Option<&Cluster>) -> Result<Command> {
        let mut command = ranks::local_command(self.start.threads)?;
        let (Some(network), host) = (self.network(), self.host_of(process)) else { return Ok(command) };
        if let Some([program, words @ ..]) = cluster.map(|cluster| cluster.enter(host)) {
            let inner = std::mem::replace(&mut command, Command::new(program));
            command.args(words).arg(inner.get_program()).env_remove("NCCL_SOCKET_IFNAME");
        } else {
            command.env("NCCL_HOSTID", format!("host {host}"));
        }
        command.envs((network != Network::SoftRoce).then_some(("NCCL_IB_DISABLE", "1")));
        Ok(command)
    }
}

/// The emulator's variables for a process. If the machine has one host, all hosts of a scenario have its GPUs.
fn emulation(mut machine: Machine, seed: u64, host: usize) -> [(&'static str, String); 2] {
    (machine.seed, machine.host) = (seed, host % (machine.gpus() / machine.each_host));
    // With small links, the smaller calls of emulation still use each slot many times.
    [machine.variable(), ("NCCL_BUFFSIZE", "16384".into())]
}
