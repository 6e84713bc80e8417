//! `allfold status`: who holds a job up, from its running ranks or from their flight records.

mod trace;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use allfold_control::health::{Fault, Membership, Process, RankState, Record, diagnose};
use anyhow::{Context, Result, ensure};
use serde::Serialize;

/// A rank counts as waiting once it has made no progress for this long.
const PATIENCE: Duration = Duration::from_secs(1);
/// The exit code if anything is wrong with a job.
const FAULTY: u8 = 3;

#[derive(clap::Args)]
pub struct Options {
    /// Flight records, or folders of them. With none, this user's jobs that run on this host are asked
    records: Vec<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Also write the latest calls as a trace that Perfetto opens
    #[arg(long, value_name = "OUT")]
    trace: Option<PathBuf>,
}

#[derive(Serialize)]
struct Report {
    format: u32,
    jobs: Vec<Job>,
    /// Processes of this host that use allfold, and have not answered.
    frozen_processes: usize,
}

#[derive(Serialize)]
struct Job {
    job: String,
    findings: Vec<Fault>,
    ranks: Vec<Rank>,
}

#[derive(Serialize)]
struct Rank {
    #[serde(flatten)]
    process: Process,
    state: &'static str,
    record: Option<Record>,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let (jobs, frozen_processes) =
        if options.records.is_empty() { running()? } else { (saved(&options.records)?, 0) };
    if let Some(path) = &options.trace {
        let is_record = File::open(path).and_then(Record::read).is_ok();
        ensure!(!is_record, "{} is a flight record: give --trace a name for its output", path.display());
        std::fs::write(path, trace::of(&jobs).to_string()).with_context(|| format!("{}", path.display()))?;
    }
    let report = Report { format: 1, jobs, frozen_processes };
    let text = if options.json { serde_json::to_string_pretty(&report)? } else { report.text() };
    writeln!(std::io::stdout(), "{text}")?;
    let is_sound = frozen_processes == 0 && report.jobs.iter().all(|job| job.findings.is_empty());
    Ok(if is_sound { ExitCode::SUCCESS } else { FAULTY.into() })
}

fn running() -> Result<(Vec<Job>, usize)> {
    let (memberships, frozen) = Membership::find_all()?;
    let mut jobs = Vec::new();
    // Each query waits for a frozen rank, and a job may have many communicators.
    for memberships in memberships.chunks(4) {
        let answers = std::thread::scope(|scope| {
            let threads: Vec<_> =
                memberships.iter().map(|membership| scope.spawn(|| membership.query_ranks())).collect();
            threads.into_iter().map(|thread| thread.join().expect("no panic")).collect::<Result<Vec<_>, _>>()
        })?;
        jobs.extend(
            memberships.iter().zip(answers).map(|(it, accounts)| Job::new(&it.job, &it.processes, &accounts)),
        );
    }
    Ok((jobs, frozen))
}

fn saved(paths: &[PathBuf]) -> Result<Vec<Job>> {
    let mut jobs = BTreeMap::<_, (Arc<[Process]>, Vec<RankState>)>::new();
    for path in paths.iter().map(|path| files(path)).collect::<Result<Vec<_>>>()?.concat() {
        let record =
            File::open(&path).and_then(Record::read).with_context(|| format!("{}", path.display()))?;
        let blank = || (record.processes.clone(), vec![RankState::Unknown; record.processes.len()]);
        let (processes, accounts) = jobs.entry(record.job.clone()).or_insert_with(blank);
        ensure!(
            *processes == record.processes,
            "{}: its ranks differ from those in its job's other records",
            path.display()
        );
        accounts[record.rank] = RankState::Record(record.clone().into());
    }
    Ok(jobs.iter().map(|(job, (processes, accounts))| Job::new(job, processes, accounts)).collect())
}

fn files(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let mut files = path.read_dir()?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    files.retain(|file| {
        let name = file.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        name.starts_with("allfold-") && name.ends_with(".json")
    });
    ensure!(
        !files.is_empty(),
        "{} holds no flight record: their names are allfold-JOB-RANK.json",
        path.display()
    );
    Ok(files)
}

impl Job {
    fn new(job: &str, processes: &[Process], accounts: &[RankState]) -> Self {
        let rank = |(process, account): (&Process, &RankState)| {
            let state = match account {
                RankState::Record(record) if record.fault.is_some() => "failed",
                RankState::Record(record) if record.has_waited(PATIENCE) => "waiting",
                RankState::Record(_) => "running",
                RankState::Unresponsive => "frozen",
                RankState::Absent => "gone",
                RankState::Unknown => "unknown",
            };
            Rank { process: process.clone(), state, record: account.record().cloned() }
        };
        let ranks = processes.iter().zip(accounts).map(rank).collect();
        Self { job: job.into(), findings: diagnose(processes, accounts, PATIENCE), ranks }
    }
}

impl Report {
    fn text(&self) -> String {
        let mut lines = Vec::new();
        for Job { job, findings, ranks } in &self.jobs {
            let verdict = if findings.is_empty() { ", nothing wrong" } else { "" };
            lines.push(format!("Communicator {job}, {} ranks{verdict}", ranks.len()));
            lines.extend(findings.iter().map(|finding| format!("  ! {}", finding.text)));
            lines.extend(ranks.iter().map(|Rank { process, state, record }| {
                let last = record.as_ref().and_then(|record| {
                    // After a capture, the last call that the host has seen need not be the one that runs.
                    let awaited = record.wait.as_ref().and_then(|wait| Some(("in", wait.call.as_ref()?)));
                    let (which, call) =
                        awaited.or_else(|| Some(("last call", &record.calls.last()?.call)))?;
                    Some(format!(", {which} {call}, quiet for {:.1} s", record.quiet_ms as f64 / 1e3))
                });
                format!("    {process}: {state}{}", last.unwrap_or_default())
            }));
        }
        if self.frozen_processes > 0 {
            lines.push(format!(
                "Processes on this host that use allfold and are frozen: {}",
                self.frozen_processes
            ));
        } else if self.jobs.is_empty() {
            lines.push("No communicator of this user runs on this host.".into());
        }
        // A record's text must not drive the terminal.
        lines.iter().map(|line| line.replace(char::is_control, "\u{fffd}")).collect::<Vec<_>>().join("\n")
    }
}
