//! `allfold simulate` as a user runs it.

use std::process::Command;

use serde_json::Value;

/// What the command prints for a host with eight GPUs and eight NICs: its output, or else its error.
fn simulate(variables: &[(&str, &str)], arguments: &[&str]) -> Result<String, String> {
    let file = concat!(env!("CARGO_MANIFEST_DIR"), "/../../topology/machines/8xh200.xml");
    let mut command = Command::new(env!("CARGO_BIN_EXE_allfold"));
    let output = command.envs(variables.iter().copied()).args(["simulate", "--file", file]).args(arguments);
    let output = output.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

/// The algorithm and time for a GiB on four hosts.
fn large(variables: &[(&str, &str)], arguments: &[&str]) -> (String, f64) {
    let printed = simulate(variables, &[&["--hosts", "4", "--sizes", "1G", "--json"], arguments].concat());
    let report: Value = serde_json::from_str(&printed.unwrap()).unwrap();
    assert!(report["format"] == 1 && report["ranks"] == 32, "{report}");
    let row = &report["predictions"][0];
    (row["algorithm"].as_str().unwrap().into(), row["time_us"].as_f64().unwrap())
}

#[test]
fn the_table_says_that_it_is_a_prediction() {
    let printed = simulate(&[], &["all_gather", "--hosts", "2"]).unwrap();
    assert!(printed.starts_with("A prediction, not a measurement: AllGather on 16 ranks"), "{printed}");
    assert_eq!(printed.lines().skip(3).count(), 11, "{printed}");
}

#[test]
fn settings_and_the_network_count() {
    let (algorithm, time) = large(&[], &[]);
    assert!(algorithm.starts_with("Rail"), "{algorithm}");
    assert_eq!(large(&[("NCCL_ALGO", "Tree")], &[]).0, "Tree");
    let reproducible = large(&[("NCCL_ALGO", "Tree"), ("ALLFOLD_REPRODUCIBLE", "1")], &[]);
    assert!(reproducible.0 == "TwoShot" && reproducible.1 > time, "{reproducible:?}");
    assert!(large(&[], &["--tcp"]).1 > 2.0 * time);
}

#[test]
fn bad_input_is_named() {
    for (arguments, words) in [
        (&["--hosts", "17"][..], "17 hosts with 8 GPUs make 136 ranks"),
        (&["--hosts", "0"], "1 to 128"),
        (&["--sizes", "2T"], "from 1 to 1T"),
        (&["all_of_it"], "no such collective"),
    ] {
        let error = simulate(&[], arguments).unwrap_err();
        assert!(error.contains(words), "expected {words:?} in {error}");
    }
    assert!(simulate(&[("NCCL_ALGO", "Rnig")], &[]).unwrap_err().contains("NCCL_ALGO"));
}
