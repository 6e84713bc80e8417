//! The flight record: a rank's latest calls and its state, for whoever asks and for a file. docs/failures.md has
//! its format.

mod retention;

use std::fs::OpenOptions;
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::fault::{Fault, Process};
use super::queue::Queue;
use super::waits::Wait;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub format: u32,
    /// Names the communicator.
    pub job: String,
    pub rank: usize,
    /// Of all ranks.
    pub processes: Arc<[Process]>,
    /// Since 1970, like a call's start.
    pub time_us: u64,
    /// Whether the rank has a call that has not ended.
    pub busy: bool,
    /// How long that has been so with no new call and no progress.
    pub quiet_ms: u64,
    pub wait: Option<Wait>,
    /// A call of another communicator in which the rank's process waits.
    pub elsewhere: Option<String>,
    pub queues: Vec<Count>,
    /// The latest, oldest first.
    pub calls: Vec<Call>,
    /// With the ranks of other hosts.
    pub traffic: Vec<Traffic>,
    /// The latest collective that each of some other ranks is known to have called.
    pub heard: Vec<PeerCall>,
    pub fault: Option<Fault>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Count {
    pub queue: Queue,
    pub calls: u64,
    pub in_graph: bool,
    /// Those that kernels have told of starting, in graphs too. Of collectives there may be more.
    pub started: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Call {
    pub queue: Queue,
    pub number: Option<u64>,
    pub call: String,
    pub start_us: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Traffic {
    pub rank: usize,
    pub slots_sent: u64,
    pub slots_received: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PeerCall {
    pub rank: usize,
    pub number: u64,
    pub call: String,
}

impl Record {
    pub const FORMAT: u32 = 1;
    /// A rank that has talked to all others of the largest job needs about half of it.
    const LARGEST_FILE: u64 = 128 << 20;

    fn path(&self, folder: &Path) -> PathBuf {
        folder.join(format!("allfold-{}-{}.json", self.job, self.rank))
    }

    /// Only the user can read the file. Older records make way for it.
    pub(super) fn save(&self, folder: &Path) -> io::Result<PathBuf> {
        let path = self.path(folder);
        std::fs::create_dir_all(folder)?;
        let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&path)?;
        let written = file.write_all(&serde_json::to_vec_pretty(self)?);
        // The program may exit as soon as it has the error, but a large folder must not hold that up.
        let (folder, (done, wait)) = (folder.to_owned(), mpsc::channel());
        let prune = move || _ = done.send(retention::prune(&folder));
        _ = std::thread::Builder::new().name("allfold-task".into()).spawn(prune);
        _ = wait.recv_timeout(Duration::from_millis(50));
        // A part of a record would never be known as one, and so never be removed.
        written.inspect_err(|_| _ = std::fs::remove_file(&path)).map(|()| path)
    }

    pub fn read(file: impl Read) -> io::Result<Self> {
        #[derive(Deserialize)]
        struct Head {
            format: u32,
        }
        let mut text = String::new();
        if file.take(Self::LARGEST_FILE).read_to_string(&mut text)? as u64 == Self::LARGEST_FILE {
            return Err(io::Error::other("it has 128 MiB or more, so it is no flight record"));
        }
        let text = text.trim_start_matches('\u{feff}');
        let foreign = |error| io::Error::other(format!("it is no flight record: {error}"));
        let Head { format } = serde_json::from_str(text).map_err(foreign)?;
        if format != Self::FORMAT {
            return Err(io::Error::other(format!("it has format {format}, which needs a later allfold")));
        }
        let record: Self = serde_json::from_str(text).map_err(foreign)?;
        let ranks = record.processes.len();
        if record.rank >= ranks || !record.processes.iter().map(|process| process.rank).eq(0..ranks) {
            return Err(io::Error::other("its processes are not those of ranks 0 to its last"));
        }
        Ok(record)
    }

    pub fn count(&self, queue: Queue) -> Count {
        let found = self.queues.iter().find(|count| count.queue == queue);
        found.copied().unwrap_or(Count { queue, calls: 0, in_graph: false, started: None })
    }

    pub fn call(&self, queue: Queue, number: u64) -> Option<&Call> {
        self.calls.iter().find(|call| (call.queue, call.number) == (queue, Some(number)))
    }
}
