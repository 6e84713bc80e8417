//! Runs this program again as workers, in processes or threads, and stops them all if one fails.
//!
//! A process that is killed while its kernel waits can take the other clients of an MPS server with it.
//! So workers are asked to stop, by the end of their standard input, and abort their communicators first.
//! Before that they get time to reach a barrier, where they give up their work. An abort in NVIDIA's library frees what a
//! later call would use, and waits until no graph holds a call.

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use allfold::UniqueId;
use allfold_control::Bootstrap;
pub use allfold_control::Launcher;
use anyhow::{Result, bail};

/// Tells a process which workers it is.
const VARIABLE: &str = "ALLFOLD_WORKERS";
/// A process that has not stopped this long after it was asked to is killed.
const GRACE: Duration = Duration::from_secs(15);
/// The time for workers to reach a barrier. One that takes longer is aborted in its call.
const LAST_ROUND: Duration = Duration::from_secs(1);

type Stop = (usize, Box<dyn FnOnce() + Send>);
static STOPS: Mutex<Vec<Stop>> = Mutex::new(Vec::new());
static IS_STOPPING: AtomicBool = AtomicBool::new(false);

/// Runs `stop` if this process must end early.
pub fn on_stop(key: usize, stop: impl FnOnce() + Send + 'static) {
    STOPS.lock().expect("nothing panics under this lock").push((key, Box::new(stop)));
}

/// Stops this process once `fault` gives an error, unless the key is withdrawn first. A fault holds a GPU rank's stream, so
/// the worker that waits for that would not hear of it.
pub fn stop_at_fault(key: usize, rank: usize, fault: impl Fn() -> Option<String> + Send + 'static) {
    std::thread::spawn(move || {
        loop {
            std::thread::sleep(Duration::from_millis(200));
            let stops = STOPS.lock().expect("nothing panics under this lock");
            if stops.iter().all(|stop| stop.0 != key) {
                return;
            } else if let Some(error) = fault() {
                eprintln!("rank {rank}: {error}");
                break;
            }
        }
        stop()
    });
}

pub(crate) fn withdraw(key: usize) {
    STOPS.lock().expect("nothing panics under this lock").retain(|stop| stop.0 != key);
}

fn stop() -> ! {
    IS_STOPPING.store(true, Ordering::Relaxed);
    // The process that would kill this one may be gone.
    std::thread::spawn(|| {
        std::thread::sleep(GRACE);
        eprintln!("a rank exits, since its communicators were not aborted within {} s", GRACE.as_secs());
        std::process::exit(1)
    });
    std::thread::sleep(LAST_ROUND);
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
    pub bootstrap: Bootstrap<'static>,
}

impl Worker {
    fn join(id: UniqueId, index: usize, workers: usize, deadline: Option<Duration>) -> Result<Self> {
        let mut bootstrap = Bootstrap::join(&[id], index, workers, deadline, &|| false)?;
        bootstrap.renew_deadline(None);
        Ok(Self { index, workers, bootstrap })
    }

    /// The one worker of a process that torchrun, mpirun or srun has started. Nothing here watches the other
    /// processes, so it waits for them as an init would.
    pub fn launched(launcher: Launcher) -> Result<Self> {
        // SAFETY: it only stores its result. The first call starts the log, which tells whom the bootstrap waits for.
        unsafe { nccl::ncclGetVersion(&mut 0) };
        Self::join(launcher.id, launcher.rank, launcher.ranks, Some(allfold::init_timeout()))
    }

    pub fn barrier(&mut self) -> Result<()> {
        if self.bootstrap.all_gather(IS_STOPPING.load(Ordering::Relaxed))?.contains(&true) {
            // To `serve`, with no message.
            resume_unwind(Box::new(()));
        }
        Ok(())
    }
}

/// If [`launch`] started this process, runs its workers and exits.
pub fn serve(work: impl Fn(Worker) -> Result<()> + Sync) -> Result<()> {
    let Ok(text) = std::env::var(VARIABLE) else { return Ok(()) };
    let (id, first, threads, workers): (UniqueId, usize, usize, usize) = serde_json::from_str(&text)?;
    std::thread::spawn(|| {
        _ = std::io::stdin().read_line(&mut String::new());
        stop()
    });
    let run = |index| work(Worker::join(id, index, workers, None)?);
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

/// The command for a worker on this host. What the caller's own environment sets is kept.
pub fn local_command(threads: usize) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    // Ranks share a GPU on purpose here, and each needs a hardware queue of its own.
    let queues = (threads > 1).then_some(("CUDA_DEVICE_MAX_CONNECTIONS", "32"));
    let defaults =
        [("NCCL_MULTI_RANK_GPU_ENABLE", "1"), ("NCCL_SOCKET_IFNAME", "lo")].into_iter().chain(queues);
    command.envs(defaults.filter(|(name, _)| std::env::var_os(name).is_none()));
    Ok(command)
}

/// What ends the workers' processes.
#[derive(Clone, Copy)]
pub struct Ending {
    pub limit: Duration,
    /// Whether the others go on when one is killed.
    pub with_kills: bool,
}

/// Starts a process of this program for each command, with `threads` workers, and waits for them. The workers
/// meet by `id`.
pub fn launch(id: UniqueId, commands: Vec<Command>, threads: usize, ending: Ending) -> Result<()> {
    let (workers, mut running) = (commands.len() * threads, Vec::new());
    for (process, mut command) in commands.into_iter().enumerate() {
        command.env(VARIABLE, serde_json::to_string(&(id, process * threads, threads, workers))?);
        // In a group of their own, workers get no signal that is meant for this process.
        running.push(command.stdin(Stdio::piped()).process_group(0).spawn()?);
    }

    let outcome = wait(&mut running, ending);
    running.iter_mut().for_each(|child| drop(child.stdin.take()));
    let asked = Instant::now();
    while !running.is_empty() && asked.elapsed() < GRACE {
        _ = wait(&mut running, Ending { limit: GRACE.saturating_sub(asked.elapsed()), ..ending });
    }
    running.iter_mut().try_for_each(|child| child.kill().and(child.wait().map(drop)))?;
    outcome
}

/// Waits until all have ended or one has failed.
fn wait(running: &mut Vec<Child>, Ending { limit, with_kills }: Ending) -> Result<()> {
    const KILL: i32 = 9;
    let start = Instant::now();
    while !running.is_empty() {
        for at in (0..running.len()).rev() {
            if let Some(status) = running[at].try_wait()? {
                _ = running.swap_remove(at).wait();
                anyhow::ensure!(
                    status.success() || (with_kills && status.signal() == Some(KILL)),
                    "a rank failed ({status})"
                );
            }
        }
        if start.elapsed() > limit {
            bail!("the ranks did not finish within {} s", limit.as_secs());
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}
