//! Runs this program again as workers, in processes or threads, and stops them all if one fails.
//!
//! A process that is killed while its kernel waits can take the other clients of an MPS server with it.
//! So workers are asked to stop, by the end of their standard input, and abort their communicators first.

use std::os::unix::process::CommandExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use allfold::UniqueId;
use allfold_control::Rendezvous;
use anyhow::{Result, bail};

/// Tells a process which workers it is.
const VARIABLE: &str = "ALLFOLD_WORKERS";
/// A process that has not stopped this long after it was asked to is killed.
const GRACE: Duration = Duration::from_secs(15);

type Stop = (usize, Box<dyn FnOnce() + Send>);
static STOPS: Mutex<Vec<Stop>> = Mutex::new(Vec::new());

pub(crate) fn on_stop(key: usize, stop: impl FnOnce() + Send + 'static) {
    STOPS.lock().expect("nothing panics under this lock").push((key, Box::new(stop)));
}

pub(crate) fn withdraw(key: usize) {
    STOPS.lock().expect("nothing panics under this lock").retain(|stop| stop.0 != key);
}

fn stop() -> ! {
    // The lock stays held, so that other threads that fail do not exit first.
    let mut stops = STOPS.lock().expect("nothing panics under this lock");
    std::thread::scope(|scope| stops.drain(..).for_each(|(_, stop)| _ = scope.spawn(stop)));
    std::process::exit(1)
}

/// One of the workers.
pub struct Worker {
    pub index: usize,
    pub workers: usize,
    /// A channel to the others, apart from the library under test.
    pub meeting: Rendezvous<'static>,
}

impl Worker {
    pub fn barrier(&mut self) -> Result<()> {
        Ok(self.meeting.all_gather(()).map(drop)?)
    }
}

/// If [`launch`] started this process, runs its workers and exits.
pub fn serve(work: impl Fn(Worker) -> Result<()> + Sync) -> Result<()> {
    let Ok(text) = std::env::var(VARIABLE) else { return Ok(()) };
    let (id, first, threads, workers): (Vec<u8>, usize, usize, usize) = serde_json::from_str(&text)?;
    let id = UniqueId::from_bytes(id.as_slice().try_into()?);
    std::thread::spawn(|| {
        _ = std::io::stdin().read_line(&mut String::new());
        stop()
    });
    let run = |index| {
        work(Worker {
            index,
            workers,
            meeting: Rendezvous::join(id, index, workers, &|| false)?.without_notice(),
        })
    };
    std::thread::scope(|scope| {
        for index in first..first + threads {
            scope.spawn(move || match catch_unwind(AssertUnwindSafe(|| run(index))) {
                Ok(Ok(())) => {}
                failed => {
                    failed
                        .into_iter()
                        .filter_map(Result::err)
                        .for_each(|error| eprintln!("rank {index}: {error:#}"));
                    stop()
                }
            });
        }
    });
    std::process::exit(0)
}

/// Starts the processes, each as `prepare` says and with `threads` workers, and waits for them.
pub fn launch(
    processes: usize,
    threads: usize,
    limit: Duration,
    prepare: impl Fn(usize, &mut Command),
) -> Result<()> {
    let id = UniqueId::generate()?.to_bytes().to_vec();
    let mut running = Vec::new();
    for process in 0..processes {
        let mut command = Command::new(std::env::current_exe()?);
        command
            .env(VARIABLE, serde_json::to_string(&(&id, process * threads, threads, processes * threads))?);
        // Ranks share a GPU on purpose here, and each needs a hardware queue of its own.
        for (name, value) in [("NCCL_MULTI_RANK_GPU_ENABLE", "1"), ("CUDA_DEVICE_MAX_CONNECTIONS", "32")] {
            if std::env::var_os(name).is_none() && (threads > 1 || name.starts_with("NCCL")) {
                command.env(name, value);
            }
        }
        prepare(process, &mut command);
        // In a group of their own, workers get no signal that is meant for this process.
        running.push(command.stdin(Stdio::piped()).process_group(0).spawn()?);
    }

    let outcome = wait(&mut running, limit);
    running.iter_mut().for_each(|child| drop(child.stdin.take()));
    let asked = Instant::now();
    while !running.is_empty() && asked.elapsed() < GRACE {
        _ = wait(&mut running, GRACE.saturating_sub(asked.elapsed()));
    }
    running.iter_mut().try_for_each(|child| child.kill().and(child.wait().map(drop)))?;
    outcome
}

/// Waits until all have ended or one has failed.
fn wait(running: &mut Vec<Child>, limit: Duration) -> Result<()> {
    let start = Instant::now();
    while !running.is_empty() {
        for at in (0..running.len()).rev() {
            if let Some(status) = running[at].try_wait()? {
                _ = running.swap_remove(at).wait();
                anyhow::ensure!(status.success(), "a rank failed ({status})");
            }
        }
        if start.elapsed() > limit {
            bail!("the ranks did not finish within {} s", limit.as_secs());
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}
