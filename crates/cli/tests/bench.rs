//! `allfold bench` as a user runs it, on CPU ranks.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use serde_json::{Value, json};

fn bench(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_allfold"));
    command.args(["bench", "--host", "--rounds", "1", "--iters", "2"]).args(arguments.split_whitespace());
    command
}

fn succeed(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    assert!(status.success(), "{command:?}: {}", String::from_utf8_lossy(&stderr));
    String::from_utf8(stdout).unwrap()
}

#[track_caller]
fn assert_fails(command: &mut Command, words: &str) {
    let Output { status, stderr, .. } = command.output().unwrap();
    let text = String::from_utf8_lossy(&stderr);
    assert!(!status.success() && text.contains(words), "{command:?}: expected {words:?} in {text}");
}

fn document(command: &mut Command) -> Value {
    serde_json::from_str(&succeed(command.arg("--json"))).unwrap()
}

/// Cargo leaves it beside the test.
fn own_library() -> PathBuf {
    std::env::current_exe().unwrap().with_file_name("libnccl.so")
}

#[test]
fn the_table_has_the_columns_of_nccl_tests() {
    let table = succeed(&mut bench("-n 3 -b 1K -e 16K -f 4"));
    let rows = table.lines().filter(|line| !line.starts_with('#'));
    let rows: Vec<Vec<_>> = rows.map(|line| line.split_whitespace().collect()).collect();
    assert_eq!(rows.iter().map(|row| row[0]).collect::<Vec<_>>(), ["1024", "4096", "16384"]);
    assert_eq!(rows[1][..5], ["4096", "1024", "float", "sum", "-1"]);
    assert!(rows.iter().all(|row| row.len() == 17 && row[8] == "0" && row[12] == "0"), "{table}");
    assert_eq!(rows[0][13..], ["OneShot", "Simple", "1", "copies"]);
}

#[test]
fn every_collective_is_checked_in_processes_and_threads() {
    let all = "all_reduce reduce broadcast all_gather reduce_scatter alltoall gather scatter sendrecv";
    for (collective, start) in all.split(' ').zip(["", "--threads"].iter().cycle()) {
        let document =
            document(&mut bench(&format!("{collective} -n 3 {start} -r 2 -d half --sizes 0,6000")));
        assert_eq!((&document["format"], &document["collective"]), (&json!(1), &json!(collective)));
        let row = &document["rows"][1];
        assert_eq!((&row["size"], &row["out_of_place"]["wrong"]), (&json!(6000), &json!(0)), "{row}");
        let algorithm = if collective == "sendrecv" { json!(null) } else { json!("OneShot") };
        let choice = &row["out_of_place"]["choice"];
        assert!(choice["path"] == "copies" && choice["algorithm"] == algorithm, "{row}");
    }
}

#[test]
fn groups_of_unaligned_calls_are_checked() {
    for collective in ["all_reduce", "all_gather", "sendrecv"] {
        let document = document(&mut bench(&format!("{collective} -n 3 -m 4 -u 3 -d half --sizes 6006")));
        assert_eq!((&document["agg_iters"], &document["unalign"]), (&json!(4), &json!(3)));
        assert_eq!(document["rows"][0]["out_of_place"]["wrong"], 0);
    }
}

#[test]
fn the_usual_lines_of_nccl_tests_run() {
    for (arguments, ranks) in [("-g 1", 1), ("-t 2", 2), ("--nthreads 2 --ngpus 2", 4)] {
        let document = document(&mut bench(&format!("-b 8 -e 1K -f 2 {arguments}")));
        assert_eq!((&document["ranks"], &document["threads"]), (&json!(ranks), &json!(ranks > 1)));
        assert_eq!(document["rows"].as_array().unwrap().len(), 8);
    }
    for (arguments, ranks) in [("-g 1", 2), ("-g 2", 4)] {
        // On one host the port only tells jobs apart.
        let job = (std::process::id() % 30_000 + 1024 + ranks).to_string();
        let launched = |rank| {
            let mut command = bench(&format!("--sizes 1K {arguments}"));
            command.envs([
                ("RANK", rank),
                ("WORLD_SIZE", "2"),
                ("LOCAL_WORLD_SIZE", "2"),
                ("MASTER_PORT", &job),
            ]);
            command
        };
        std::thread::scope(|scope| {
            scope.spawn(|| succeed(&mut launched("1")));
            assert_eq!(document(&mut launched("0"))["ranks"], ranks);
        });
    }
}

#[test]
fn another_library_is_timed_in_the_same_run() {
    let document = document(bench("--sizes 4K -d all -o all --against").arg(own_library()));
    assert_eq!(document["against"], "2.32.7");
    let rows = document["rows"].as_array().unwrap();
    assert_eq!(rows.len(), 12 * 5);
    let (own, other) = (&rows[0]["in_place"], &rows[0]["in_place"]["against"]);
    let [own, other, ratio] =
        [&own["time_us"], &other["time_us"], &other["ratio"]].map(|it| it.as_f64().unwrap());
    assert!((ratio * own / other - 1.0).abs() < 1e-9, "{other} / {own} is not {ratio}");
}

/// The faulty library works as a profiler does: it defines one call, and forwards to its twin.
#[test]
fn a_wrong_result_fails_the_run() {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let source = "int pncclAllReduce(void*, void*, long, int, int, void*, void*);
        int ncclAllReduce(void* in, void* out, long count, int type, int op, void* comm, void* stream) {
            return pncclAllReduce(in, out, count - 1, type, op, comm, stream);
        }";
    std::fs::write(folder.join("faulty.c"), source).unwrap();
    std::fs::copy(own_library(), folder.join("libnccl.so.2")).unwrap();
    let arguments = "-shared -fPIC faulty.c libnccl.so.2 -Wl,-rpath,$ORIGIN -o faulty.so".split(' ');
    succeed(Command::new("cc").current_dir(folder).args(arguments));
    // One element on each of two ranks, in place and out of place, in each call of a group.
    for (flags, wrong) in [("", 4), ("-m 3 -u 1", 12)] {
        assert_fails(
            bench(&format!("--sizes 4K {flags} --against")).arg(folder.join("faulty.so")),
            &format!("the other library gave {wrong} wrong"),
        );
    }
}

#[test]
fn the_version_line_names_allfold() {
    let text = succeed(bench("-n 1 --sizes 8").env("NCCL_DEBUG", "VERSION"));
    assert!(text.contains(&format!("allfold version {}", env!("CARGO_PKG_VERSION"))), "{text}");
}

#[test]
fn levels_of_logging_are_nccl_s() {
    let run = |level| bench("-n 1 --sizes 8").env("NCCL_DEBUG", level).output().unwrap();
    assert!(String::from_utf8_lossy(&run("abort").stdout).contains("allfold INFO"));
    let Output { status, stdout, stderr } = run("1");
    assert!(status.success() && !String::from_utf8_lossy(&stdout).contains("allfold version"));
    assert_eq!(String::from_utf8_lossy(&stderr).matches("NCCL_DEBUG is \"1\"").count(), 1);
}

#[test]
fn bad_flags_are_named() {
    for (arguments, words) in [
        ("-b 2M -e 1M", "--minbytes (2097152) is above --maxbytes"),
        ("-b 0 -e 1G -i 1", "over 100000 sizes"),
        ("--sizes 1Q", "--sizes"),
        ("-n 0", "--ranks"),
        ("-m 0", "--agg_iters"),
        ("-g 8 -n 20", "nccl-tests' -n is --iters"),
        ("-g 64 -t 3", "192 ranks"),
        ("-d quad", "--datatype"),
        ("reduce -n 2 -r 2", "--root is 2"),
        ("-G 1", "--cudagraph needs a GPU"),
        ("--against /no/such.so", "/no/such.so"),
        ("--against libm.so.6", "libm.so.6 is neither NCCL"),
    ] {
        assert_fails(&mut bench(arguments), words);
    }
}

/// It must be installed, which ci/test sees to.
fn mpirun(contexts: &[&str], arguments: &str) -> Command {
    let (mut command, program) = (Command::new("mpirun"), bench(arguments));
    command.args("--allow-run-as-root --oversubscribe --timeout 100 --mca oob_tcp_if_include lo".split(' '));
    for context in contexts {
        command.args(context.split(' ')).arg(program.get_program()).args(program.get_args());
    }
    command.env("NCCL_SOCKET_IFNAME", "lo");
    command
}

#[test]
fn mpirun_gives_the_ranks() {
    let two_hosts =
        &["-n 2 env NCCL_HOSTID=a NCCL_NET=Socket", ": -n 1 env NCCL_HOSTID=b NCCL_NET=Socket"][..];
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    for (contexts, transport) in [(&["-n 3"][..], None), (two_hosts, Some("TCP"))] {
        let report: Value =
            serde_json::from_str(&succeed(&mut mpirun(contexts, "--json --sizes 1M"))).unwrap();
        assert_eq!(report["ranks"], 3);
        assert_eq!(
            (report["hosts"][2].as_str(), report["transport"].as_str()),
            (Some(host.trim()), transport)
        );
        assert_eq!(report["rows"][0]["out_of_place"]["wrong"], 0);
    }
    assert!(
        succeed(&mut mpirun(two_hosts, "--sizes 1K")).contains(&format!("# Network: TCP. Hosts: {host}"))
    );
    assert_fails(&mut mpirun(&["-n 2"], "-n 2"), "a launcher has started 2 ranks");
}

#[test]
fn ranks_end_their_calls_before_they_abort_when_the_command_is_killed() {
    let mut command = Command::new(env!("CARGO_BIN_EXE_allfold"));
    let sizes = ["1M"; 10_000].join(",");
    command.args(["bench", "--host", "-n", "2", "--iters", "100", "-c", "0", "--sizes", &sizes]);
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    assert!(lines.any(|line| !line.unwrap().starts_with('#')), "no row was printed");
    child.kill().unwrap();
    // The ranks hold the pipe until they end.
    let text = String::from_utf8(child.wait_with_output().unwrap().stderr).unwrap();
    assert!(
        !text.contains("ncclAllReduce") && !text.contains("middle of a call"),
        "a call has failed: {text}"
    );
}
