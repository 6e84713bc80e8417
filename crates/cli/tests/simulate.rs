//! `allfold simulate` as a user runs it.

use std::process::Command;

use serde_json::Value;

/// A host with eight GPUs and eight NICs.
const HGX: &str = include_str!("../../../topology/machines/8xh200.xml");

fn simulate(variables: &[(&str, &str)], arguments: &[&str]) -> Result<String, String> {
    simulate_on(HGX, variables, arguments)
}

/// The table for a GiB on four such machines.
fn on_four(machine: &str, variables: &[(&str, &str)]) -> String {
    simulate_on(machine, variables, &["--hosts", "4", "--sizes", "1G"]).unwrap()
}

/// What the command prints: its output, or else its error.
fn simulate_on(machine: &str, variables: &[(&str, &str)], arguments: &[&str]) -> Result<String, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, machine).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_allfold"));
    command.env_remove("NCCL_IB_DISABLE").envs(variables.iter().copied());
    let output = command.args(["simulate", "--file"]).arg(file.path()).args(arguments);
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
    assert_eq!(printed.lines().skip(3).take_while(|it| !it.is_empty()).count(), 11, "{printed}");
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
        (&["--hosts", "16385"][..], "16385 hosts with 8 GPUs make 131080 ranks"),
        (&["--hosts", "0"], "1 to 131072"),
        (&["--sizes", "2T"], "from 1 to 1T"),
        (&["all_of_it"], "no such collective"),
    ] {
        let error = simulate(&[], arguments).unwrap_err();
        assert!(error.contains(words), "expected {words:?} in {error}");
    }
    assert!(simulate(&[("NCCL_ALGO", "Rnig")], &[]).unwrap_err().contains("NCCL_ALGO"));
}

#[test]
fn without_rdma_hosts_are_joined_by_tcp() {
    let run = |variables, arguments: &[&str]| {
        simulate(variables, &[&["--hosts", "4", "--sizes", "1G"], arguments].concat()).unwrap()
    };
    let by_tcp = run(&[], &["--tcp"]);
    assert!(by_tcp.contains("joined by TCP") && run(&[], &[]).contains("joined by RDMA"), "{by_tcp}");
    assert_eq!(run(&[("NCCL_IB_DISABLE", "1")], &[]), by_tcp);
    assert_eq!(run(&[("NCCL_NET", "Socket")], &[]), by_tcp);
    assert_eq!(on_four(&HGX.replace("mlx5_", "eth"), &[]), by_tcp);
    assert!(on_four(&HGX.replace("mlx5_", "eth"), &[("NCCL_NET", "IB")]).contains("joined by RDMA"));
}

#[test]
fn an_assumed_nic_is_stated() {
    let without_nics: String = HGX.lines().filter(|line| !line.contains("<nic>")).collect();
    for text in [without_nics, HGX.replace(" speed=\"400000\"", "")] {
        assert!(on_four(&text, &[]).contains("assumed to have 200 Gb/s"));
        assert!(on_four(&text, &[("NCCL_IB_DISABLE", "1")]).contains("assumed to have 25 Gb/s"));
    }
    assert!(!on_four(HGX, &[]).contains("assumed"));
}

fn named(machine: &str, variables: &[(&str, &str)], arguments: &[&str]) -> Value {
    let mut command = Command::new(env!("CARGO_BIN_EXE_allfold"));
    let output = command
        .args(["simulate", "--json", "--machine", machine])
        .args(arguments)
        .envs(variables.iter().copied());
    serde_json::from_slice(&output.output().unwrap().stdout).unwrap()
}

#[test]
fn a_named_machine_is_as_its_file_and_says_what_bounds_it() {
    let report = named("8xH200", &[], &["--sizes", "1K,1G", "--hosts", "2"]);
    let from_file: Value =
        serde_json::from_str(&simulate(&[], &["--sizes", "1K,1G", "--hosts", "2", "--json"]).unwrap())
            .unwrap();
    assert_eq!(report["predictions"], from_file["predictions"]);
    let bounds =
        |report: &Value| [0, 1].map(|at| report["predictions"][at]["bound"].as_str().unwrap().to_owned());
    assert_eq!(bounds(&named("8xa100", &[], &["--sizes", "1K,1G"])), ["latency", "NVSwitch"]);
    assert_eq!(bounds(&named("8xa100", &[("NCCL_MAX_CTAS", "2")], &["--sizes", "1K,1G"]))[1], "channels");
    assert_eq!(bounds(&named("8xa100", &[], &["--sizes", "1K,1G", "--hosts", "2", "--tcp"]))[1], "TCP");
    let (large, assumptions) = (&report["predictions"][1], report["assumptions"].to_string());
    let algbw = f64::from(1 << 30) / large["time_us"].as_f64().unwrap() / 1e3;
    assert!((large["busbw"].as_f64().unwrap() / algbw - 30.0 / 16.0).abs() < 1e-3, "{large}");
    assert!(
        ["8 H200", "400 Gb/s", "NVSwitch: ", "RDMA: ", "24 blocks"].iter().all(|it| assumptions.contains(it)),
        "{assumptions}"
    );
    let rack = named("nvl72", &[], &["--sizes", "1G"]);
    assert!(
        rack["ranks"] == 72 && rack["network"].is_null() && rack["predictions"][0]["algorithm"] == "TwoShot",
        "{rack}"
    );
}

#[test]
fn algorithms_are_compared_and_nvls_is_one_where_it_is_asked_for_and_can_run() {
    let compared = |machine, variables| {
        let row = named(machine, variables, &["--sizes", "1G", "--compare"])["predictions"][0].clone();
        let names = row["algorithms"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| it["algorithm"].as_str().unwrap().to_owned());
        (row["algorithm"] == "NVLS", names.collect::<Vec<_>>())
    };
    let (is_chosen, names) = compared("8xh100", &[("NCCL_NVLS_ENABLE", "1")]);
    assert!(is_chosen && names[0] == "NVLS" && names.len() == 6 && names[5] == "OneShot", "{names:?}");
    for (machine, variables) in [
        ("8xh100", &[][..]),
        ("8xa100", &[("NCCL_NVLS_ENABLE", "1")]),
        ("8xh100", &[("NCCL_NVLS_ENABLE", "1"), ("ALLFOLD_REPRODUCIBLE", "1")]),
    ] {
        let (is_chosen, names) = compared(machine, variables);
        assert!(!is_chosen && !names.contains(&"NVLS".into()), "{machine} with {variables:?}");
    }
}

#[test]
fn a_skeleton_is_filled_by_its_classes_or_with_a_gpu_under_each_switch() {
    let switch = |bus, slots: &str| format!(r#"<pci busid="0000:{bus}:00.0">{slots}</pci>"#);
    let slot = |bus, class| format!(r#"<pci busid="0000:{bus}:00.0" {class}/>"#);
    let (gpu, nic) = (r#"class="0x030200""#, r#"class="0x020700""#);
    let by_class =
        switch(10, &[slot(11, gpu), slot(12, gpu), slot(13, nic), slot(14, r#"class="0x010802""#)].concat());
    let nics_only = switch(10, &[slot(11, ""), slot(12, "")].concat()) + &switch(20, &slot(21, ""));
    for (slots, words) in [
        (by_class, "2 H100 on NVSwitches, and 1 NICs"),
        (nics_only, "2 H100 on NVSwitches, and 3 NICs of 100 Gb/s"),
    ] {
        let skeleton = format!(r#"<system version="1"><cpu numaid="0">{slots}</cpu></system>"#);
        let printed =
            simulate_on(&skeleton, &[], &["--gpu", "H100", "--nic", "efa", "--hosts", "2"]).unwrap();
        assert!(printed.contains("on 4 ranks") && printed.contains(words), "{printed}");
        assert!(simulate_on(&skeleton, &[], &[]).unwrap_err().contains("--gpu"));
    }
    assert!(simulate(&[], &["--gpu", "h100", "--nic", "cx7"]).unwrap_err().contains("has GPUs already"));
}

#[test]
fn all_nics_of_2048_hosts_carry_equal_shares() {
    const SIZE: u64 = 1 << 30;
    // With the sixteenths of a buffer that leave a host.
    for (collective, algorithm, sixteenths) in
        [("all_reduce", "Ring", 32), ("all_reduce", "Tree", 37), ("alltoall", "", 128)]
    {
        let text = simulate(
            &[("NCCL_ALGO", algorithm)],
            &[collective, "--hosts", "2048", "--sizes", "1G", "--json"],
        );
        let report: Value = serde_json::from_str(&text.unwrap()).unwrap();
        for field in ["least_nic_bytes", "nic_bytes"] {
            let nics: Vec<u64> = serde_json::from_value(report["predictions"][0][field].clone()).unwrap();
            let share = sixteenths * SIZE / 16 / 8;
            assert!(
                nics.len() == 8 && nics.iter().all(|it| it.abs_diff(share) < share / 25),
                "{algorithm} {field}: {nics:?}"
            );
        }
    }
}
