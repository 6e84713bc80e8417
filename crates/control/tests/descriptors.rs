//! It has a process to itself, so that no other test opens descriptors.

use std::time::{Duration, Instant};

use allfold_control::UniqueId;
use allfold_control::net::Endpoint;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

fn room() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    status.lines().find_map(|line| line.strip_prefix("FDSize:")).unwrap().trim().parse().unwrap()
}

#[test]
fn a_lack_of_descriptors_is_named_and_their_table_grows_before_it_is_needed() {
    let limit = getrlimit(Resource::Nofile);
    for most in 0..=5 {
        setrlimit(Resource::Nofile, Rlimit { current: Some(most), ..limit }).unwrap();
        let error = UniqueId::fresh(false).unwrap_err().to_string();
        assert!(error.contains("ulimit -n"), "with {most}: {error}");
    }
    setrlimit(Resource::Nofile, limit).unwrap();

    let (_endpoint, start) = (Endpoint::open(false).unwrap(), Instant::now());
    while room() < 1024 {
        assert!(start.elapsed() < Duration::from_secs(30), "it has room for {}", room());
        std::thread::sleep(Duration::from_millis(5));
    }
}
