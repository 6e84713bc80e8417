//! Copies of this program that do whatever may hang or crash.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use allfold::UniqueId;
use anyhow::{Result, anyhow, bail};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::exchange::Exchange;
use super::rank::{Outcome, Part};

pub const VARIABLE: &str = "ALLFOLD_DOCTOR_WORKER";
/// A process that is killed while its kernel waits can take the other clients of an MPS server with it, so a worker
/// gets this long to abort.
const GRACE: Duration = Duration::from_secs(1);
/// How much of a crashed worker's output goes into the finding.
const LAST_WORDS: usize = 3;

#[derive(Serialize, Deserialize)]
pub enum Request {
    Driver,
    Interfaces,
    RdmaPorts,
    /// Which of these RDMA devices each GPU would use.
    NearestDevices(Vec<String>),
    AllReduce(Part),
    Nics,
    Exchange(Exchange),
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    Done(Value),
    Failed(String),
    /// A failure that another rank has caused.
    Echo(String),
}

/// Makes workers and gives them work.
#[derive(Clone, Copy)]
pub struct Supervisor {
    pub timeout: Duration,
}

impl Supervisor {
    /// Puts one question to a new worker.
    pub fn ask<T: DeserializeOwned>(self, request: Request) -> Result<T> {
        self.ask_worker(&mut Worker::new(None, &[]), request)
    }

    pub fn ask_worker<T: DeserializeOwned>(self, worker: &mut Worker, request: Request) -> Result<T> {
        Ok(self.run(vec![(worker, request)])?.remove(0))
    }

    /// Runs a checked all-reduce with the workers as its ranks, and returns the library's warnings.
    pub fn all_reduce<'a>(self, workers: impl IntoIterator<Item = &'a mut Worker>) -> Result<Vec<String>> {
        self.examine(workers).map(|outcome| outcome.warnings)
    }

    /// Likewise, with all that the ranks have found.
    pub fn examine<'a>(self, workers: impl IntoIterator<Item = &'a mut Worker>) -> Result<Outcome> {
        let (id, workers) = (UniqueId::fresh(false)?, Vec::from_iter(workers));
        let ranks = workers.len();
        let task = |(rank, worker): (_, &'a mut Worker)| {
            let is_of_nvls = worker.settings.iter().any(|it| it.0 == "NCCL_NVLS_ENABLE");
            let part = Part { id, rank, ranks, gpu: worker.gpu, is_of_nvls };
            (worker, Request::AllReduce(part))
        };
        let outcomes = self.run::<Outcome>(workers.into_iter().enumerate().map(task).collect())?;
        let join =
            |all: Outcome, next: Outcome| Outcome { warnings: [all.warnings, next.warnings].concat(), ..all };
        outcomes.into_iter().reduce(join).ok_or_else(|| anyhow!("there is no rank"))
    }

    /// As [`Self::all_reduce`] with two ranks that the library takes to be on different hosts. The second has no GPU.
    pub fn between_hosts(self, gpu: Option<usize>, settings: &[(&str, &str)]) -> Result<Vec<String>> {
        let worker = |gpu, host| Worker::new(gpu, &[settings, &[("NCCL_HOSTID", host)]].concat());
        self.all_reduce(&mut [worker(gpu, "here"), worker(None, "there")])
    }

    /// A failure ends the workers' processes, so that it cannot spoil their next task.
    fn run<T: DeserializeOwned>(self, mut tasks: Vec<(&mut Worker, Request)>) -> Result<Vec<T>> {
        let start = |(worker, request): &mut (&mut Worker, _)| {
            let mut process = worker.process.take().map_or_else(|| Process::start(worker), Ok)?;
            process.send(request);
            Ok(process)
        };
        let mut processes = tasks.iter_mut().map(start).collect::<Result<Vec<_>>>()?;
        let answers = self.collect(&mut processes)?;
        tasks.into_iter().zip(processes).for_each(|((worker, _), process)| worker.process = Some(process));
        Ok(answers.into_iter().map(serde_json::from_value).collect::<Result<_, _>>()?)
    }

    /// Waits for all answers, or for the first failure that is no echo: the others may be waiting for that rank.
    fn collect(self, processes: &mut [Process]) -> Result<Vec<Value>> {
        let (start, mut answers, mut echo) = (Instant::now(), vec![None; processes.len()], None);
        while answers.contains(&None) && start.elapsed() < self.timeout {
            for (process, answer) in processes.iter_mut().zip(&mut answers).filter(|it| it.1.is_none()) {
                *answer = match process.receive() {
                    None => None,
                    Some(Reply::Done(value)) => Some(value),
                    Some(Reply::Failed(cause)) => bail!(cause),
                    Some(Reply::Echo(cause)) => {
                        echo.get_or_insert(cause);
                        Some(Value::Null)
                    }
                };
            }
        }
        let late = || anyhow!("no answer within {} s", self.timeout.as_secs());
        echo.map_or_else(|| answers.into_iter().collect::<Option<_>>().ok_or_else(late), |cause| bail!(cause))
    }
}

/// A place for a rank, and the settings that it gets on top of the user's. Its process starts with its first task.
pub struct Worker {
    gpu: Option<usize>,
    settings: Vec<(String, String)>,
    process: Option<Process>,
}

impl Worker {
    pub fn new(gpu: Option<usize>, settings: &[(&str, &str)]) -> Self {
        let settings = settings.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        Self { gpu, settings, process: None }
    }
}

struct Process {
    child: Child,
    /// Both stdout and stderr. A worker that cannot be killed must not hold those of this process open.
    lines: Receiver<String>,
    chatter: Vec<String>,
}

impl Process {
    fn start(worker: &Worker) -> Result<Self> {
        let start = || {
            let (output, writer) = std::io::pipe()?;
            let (sender, lines) = mpsc::channel();
            let read = move || {
                let mut lines = BufReader::new(output).split(b'\n').map_while(Result::ok);
                lines.try_for_each(|line| sender.send(String::from_utf8_lossy(&line).into_owned()))
            };
            std::thread::Builder::new().spawn(read)?;
            let child = Command::new(std::env::current_exe()?)
                .arg("doctor")
                .env(VARIABLE, "1")
                .env("ALLFOLD_RECORD_DIR", "off")
                .envs(worker.settings.iter().cloned())
                // The doctor writes no file.
                .env("NCCL_TOPO_DUMP_FILE", "")
                .stdin(Stdio::piped())
                .stdout(writer.try_clone()?)
                .stderr(writer)
                .spawn()?;
            Ok(Self { child, lines, chatter: Vec::new() })
        };
        start().map_err(|error| anyhow!("cannot start a process: {}", allfold_control::explain(&error)))
    }

    /// If the process has ended, [`Self::receive`] says so.
    fn send(&mut self, request: &Request) {
        self.chatter.clear();
        _ = self.child.stdin.as_ref().map(|mut input| writeln!(input, "{}", serde_json::json!(request)));
    }

    /// Waits for a moment only.
    fn receive(&mut self) -> Option<Reply> {
        const MOMENT: Duration = Duration::from_millis(2);
        match self.lines.recv_timeout(MOMENT) {
            Ok(line) => {
                let reply = serde_json::from_str(&line).ok();
                self.chatter.extend((!line.is_empty() && self.chatter.len() < LAST_WORDS).then_some(line));
                reply
            }
            Err(RecvTimeoutError::Timeout) => None,
            Err(RecvTimeoutError::Disconnected) => {
                std::thread::sleep(MOMENT);
                let status = self.child.try_wait().ok()??;
                let words = self.chatter.iter().map(|line| format!(": {line}")).collect::<String>();
                Some(Reply::Failed(format!("the process ended ({status}){words}")))
            }
        }
    }
}

impl Drop for Process {
    /// A process that is stuck in a driver outlasts SIGKILL, so nothing waits for that.
    fn drop(&mut self) {
        drop(self.child.stdin.take());
        let start = Instant::now();
        while matches!(self.child.try_wait(), Ok(None)) && start.elapsed() < GRACE {
            std::thread::sleep(Duration::from_millis(2));
        }
        _ = self.child.kill();
    }
}
