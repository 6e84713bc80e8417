//! `allfold status` on running jobs, and on saved records.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use allfold::{Builder, Call, Collective, DataType, Location, Memory, UniqueId};
use emulator::{Link, Machine};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

const ALLFOLD: &str = env!("CARGO_BIN_EXE_allfold");

fn status<'a>(arguments: impl IntoIterator<Item = &'a Path>) -> (i32, String) {
    let output = Command::new(ALLFOLD).arg("status").args(arguments).output().unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

/// Other jobs may run on this host too.
fn await_job(is_wanted: impl Fn(&Value) -> bool) -> Value {
    let start = Instant::now();
    loop {
        let report: Value = serde_json::from_str(&status(["--json".as_ref()]).1).unwrap();
        if let Some(job) = report["jobs"].as_array().unwrap().iter().find(|job| is_wanted(job)) {
            return job.clone();
        }
        assert!(start.elapsed() < Duration::from_secs(30), "{report:#}");
        std::thread::sleep(Duration::from_millis(100));
    }
}

fn states(job: &Value) -> Vec<&str> {
    job["ranks"].as_array().unwrap().iter().map(|rank| rank["state"].as_str().unwrap()).collect()
}

/// Runs `test` for host ranks and for emulated GPUs, with what makes a command's process one of them.
fn on_hosts_and_gpus(test: impl Fn(&dyn Fn(&Path) -> Command)) {
    let libraries = tempfile::tempdir().unwrap();
    Machine::install(libraries.path()).unwrap();
    for gpus in ["", "0,1,2"] {
        test(&|program| {
            let mut command = Command::new(program);
            command.env("CUDA_VISIBLE_DEVICES", gpus).env("LD_LIBRARY_PATH", libraries.path());
            command.envs([Machine::new(3, |_, _| Link::NvLink).variable()]).env("ALLFOLD_RECORD_DIR", "off");
            command.stdout(Stdio::null());
            command
        });
    }
}

/// Rank 1 makes its second call only at the end of its input.
fn run_rank(rank: usize, id: UniqueId) {
    let location =
        if Location::current().unwrap() == Location::Host { Location::Host } else { Location::Gpu(rank) };
    let communicator = Builder::new(id, rank, 3, location).unwrap().join().unwrap();
    let memory = Memory::new(location, 4).unwrap();
    let sum = Call::collective(Collective::AllReduce, memory.as_ptr(), memory.as_ptr(), 1, DataType::I32);
    for call in 1..=2 {
        if (rank, call) == (1, 2) {
            std::io::read_to_string(std::io::stdin()).unwrap();
        }
        // SAFETY: the memory holds the element, and outlives the wait.
        unsafe { communicator.run_raw(&sum) }.and_then(|()| communicator.synchronize()).unwrap();
    }
}

#[test]
fn a_late_rank_is_named_and_the_job_goes_on() {
    if let Ok(text) = std::env::var("RANK_AND_ID") {
        return run_rank(text[..1].parse().unwrap(), text[1..].parse().unwrap());
    }
    on_hosts_and_gpus(|command| {
        let (id, test) = (UniqueId::fresh(false).unwrap(), std::env::current_exe().unwrap());
        let ranks = [0, 1, 2].map(|rank| {
            let mut command = command(&test);
            command
                .arg("a_late_rank")
                .env("RANK_AND_ID", format!("{rank}{id}"))
                .stdin(Stdio::piped())
                .spawn()
                .unwrap()
        });
        let job = await_job(|job| {
            job["ranks"][0]["pid"] == ranks[0].id() && states(job) == ["waiting", "running", "waiting"]
        });
        let (code, text) = status([]);
        let [mut first, mut late, mut last] = ranks;
        assert!([late.wait(), first.wait(), last.wait()].into_iter().all(|it| it.unwrap().success()));
        assert_eq!(
            (&job["findings"][0]["kind"], &job["findings"][0]["ranks"]),
            (&json!("late"), &json!([1]))
        );
        let words = "is running, but has not reached collective call 2 (AllReduce of 1 int32 by Sum)";
        assert!(code == 3 && text.contains(words), "{text}");
    });
}

#[test]
fn a_frozen_rank_is_named() {
    on_hosts_and_gpus(|command| {
        let arguments = ["bench", "-n", "2", "--sizes", "1232", "--iters", "10", "--rounds", "10000000"];
        let mut bench = command(ALLFOLD.as_ref()).args(arguments).stderr(Stdio::null()).spawn().unwrap();
        let is_child = |pid: &Value| {
            let text = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
            text.contains(&format!("PPid:\t{}\n", bench.id()))
        };
        let job = await_job(|job| {
            is_child(&job["ranks"][1]["pid"]) && job["ranks"][0]["record"]["heard"][0].is_object()
        });
        let (victim, findings) = (job["ranks"][1]["pid"].as_i64().unwrap(), job["findings"].clone());
        let victim = Pid::from_raw(victim as i32).unwrap();
        kill_process(victim, Signal::STOP).unwrap();
        let job = await_job(|other| other["job"] == job["job"]);
        kill_process(victim, Signal::KILL).unwrap();
        bench.wait().unwrap();
        assert_eq!(findings, json!([]));
        let text = job["findings"][0]["text"].as_str().unwrap();
        assert!(
            states(&job)[1] == "frozen" && text.contains("is frozen, and its last known call is"),
            "{job:#}"
        );
    });
}

/// Records of format 1, as they were saved. They are never to be changed.
fn records() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/compatibility/files/records")
}

fn first_record() -> (PathBuf, String) {
    let path = records().read_dir().unwrap().map(|entry| entry.unwrap().path()).min().unwrap();
    (path.clone(), std::fs::read_to_string(path).unwrap())
}

#[test]
fn saved_records_open_whole_and_give_one_verdict() {
    let (code, text) = status([&*records()]);
    assert!(code == 3 && text.matches(") has died").count() == 1, "{text}");
    let report: Value = serde_json::from_str(&status(["--json".as_ref(), &*records()]).1).unwrap();
    let job = &report["jobs"][0];
    assert_eq!(states(job), ["unknown", "failed", "failed", "failed"]);
    assert_eq!(job["findings"][0]["ranks"], json!([0]));
    let mut saved: Value = serde_json::from_str(&first_record().1).unwrap();
    // A record may leave these out.
    (saved["wait"], saved["elsewhere"]) = (Value::Null, Value::Null);
    saved["queues"][0]["started"] = Value::Null;
    assert_eq!(job["ranks"][1]["record"], saved);
}

#[test]
fn a_record_is_read_as_an_editor_saves_it_or_refused_with_the_cause() {
    let (folder, (original, record)) = (tempfile::tempdir().unwrap(), first_record());
    assert!(status([folder.path()]).1.contains("holds no flight record"));
    let path = folder.path().join("copy.json");
    let read = |text: &str| {
        std::fs::write(&path, text).unwrap();
        status([&*path])
    };
    assert_eq!(read(&format!("\u{feff}{}\r\n\r\n", record.replace('\n', "\r\n"))), status([&*original]));
    assert!(!read(&record.replace("has died", r"\u001b[2J")).1.contains('\u{1b}'));
    for (text, words) in [
        (record[..200].into(), "it is no flight record: EOF"),
        (record.replace(r#""format": 1"#, r#""format": 2"#), "it has format 2, which needs a later allfold"),
        (record.replacen(r#""rank": 1"#, r#""rank": 9"#, 1), "its processes are not those of ranks"),
        (" ".repeat(128 << 20), "128 MiB or more"),
    ] {
        let (code, message) = read(&text);
        assert!(code == 1 && message.contains("copy.json: ") && message.contains(words), "{message}");
    }
}

#[test]
fn a_trace_shows_who_is_waited_for() {
    let (folder, records) = (tempfile::tempdir().unwrap(), records());
    let trace = |path: &Path| {
        Command::new(env!("CARGO_BIN_EXE_allfold"))
            .arg("status")
            .arg(&records)
            .arg("--trace")
            .arg(path)
            .output()
            .unwrap()
    };
    let path = folder.path().join("trace.json");
    assert_eq!(trace(&path).status.code(), Some(3));
    let events =
        serde_json::from_slice::<Value>(&std::fs::read(&path).unwrap()).unwrap()["traceEvents"].take();
    let names = |rank: usize, kind: &str| {
        let row = events.as_array().unwrap().iter().filter(|it| it["tid"] == 1000 + rank && it["ph"] == kind);
        row.map(|it| it["name"].as_str().unwrap()).collect::<Vec<_>>()
    };
    assert!((0..4).all(|rank| names(rank, "M") == ["thread_name"]));
    assert_eq!(names(0, "i"), ["rank 0 (host node1, pid 5597) has died"]);
    assert_eq!(names(1, "X")[1], "waits for rank 0, 3: AllReduce of 1048576 float32 by Sum");
    assert_eq!((1..4).filter(|&rank| names(rank, "X")[0].starts_with("comes last")).count(), 1);

    std::fs::copy(records.read_dir().unwrap().next().unwrap().unwrap().path(), &path).unwrap();
    assert!(String::from_utf8_lossy(&trace(&path).stderr).contains("is a flight record"));
}
