//! The cost model against published results of nccl-tests, which are in `ALLFOLD_REFERENCE_DATA`. Without that it
//! shows as ignored. `--nocapture` prints the residuals for docs/algorithms.md.

use std::path::{Path, PathBuf};
use std::process::Command;

use libtest_mimic::{Arguments, Trial};

/// How a system's rows start, its description, whether it has P2P, and its number of rows of 128 MiB and up.
type System = (&'static str, &'static str, bool, usize);

/// Each fits the efficiency of one kind of link.
const FITTED: [System; 5] = [
    ("8xA100-40GB NVSwitch", "alibaba-8xa100-bond.nccl.xml", true, 3),
    ("4xH100", "4xh100.xml", true, 2),
    ("8xV100 cube mesh", "dgx1-v100-cubemesh.nccl.xml", true, 1),
    ("4xRTX4090", "4xrtx4090.xml", true, 1),
    ("8xRTX4090", "8xrtx4090.xml", false, 1),
];
const TESTED: [System; 2] = [
    ("8xH200 NVSwitch; NVLS off", "8xh200.xml", true, 1),
    ("8xB200 NVSwitch; NVLS off", "modal-8xb200-vm.nccl.xml", true, 1),
];

/// The µs of the links alone and of the whole call, which must run in that algorithm.
fn predict(machine: &Path, algorithm: &str, p2p: bool, ranks: f64, size: &str) -> [f64; 2] {
    let output = Command::new(env!("CARGO_BIN_EXE_allfold"))
        .args(["simulate", "--json", "--sizes", size, "--file"])
        .arg(machine)
        .envs([
            ("NCCL_ALGO", algorithm),
            ("NCCL_PROTO", "Simple"),
            ("NCCL_P2P_DISABLE", if p2p { "0" } else { "1" }),
        ])
        .output()
        .unwrap();
    let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    let row = &report["predictions"][0];
    assert!(
        report["ranks"].as_f64() == Some(ranks)
            && row["algorithm"] == algorithm
            && row["protocol"] == "Simple",
        "{report}"
    );
    ["links_us", "time_us"].map(|field| row[field].as_f64().unwrap())
}

/// For each row, the predicted time over the published one.
fn ratios(reference: &Path, (system, file, p2p, rows): System) -> Vec<f64> {
    let own = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../topology/machines").join(file);
    let file = if own.exists() { own } else { reference.join("topologies").join(file) };
    let table = std::fs::read_to_string(reference.join("published-nccl-tests.csv")).unwrap();
    let mut ratios = Vec::new();
    for line in table.lines().filter(|line| line.starts_with(system)) {
        let fields: Vec<_> = line.split(',').collect();
        let number = |at: usize| fields[at].parse::<f64>();
        let (ranks, bytes) = (number(1).unwrap(), number(3).unwrap());
        if fields[2] != "all_reduce" || bytes < f64::from(128 << 20) {
            continue;
        }
        // Some rows give only the bus bandwidth.
        let published = number(4).unwrap_or(2.0 * (ranks - 1.0) / ranks * bytes / number(5).unwrap() / 1e3);
        let predict = |algorithm| predict(&file, algorithm, p2p, ranks, fields[3]);
        let [predicted, with_channels] = predict("Ring");
        // One-shot moves at least twice the ring's bytes among four ranks or more. A model that knew only the machine,
        // and read no plan, would give both the same time.
        assert!(predict("OneShot")[0] > 1.5 * predicted, "{line}: the algorithm makes no difference");
        assert!(with_channels >= predicted, "{line}: the call is quicker than its links");
        let [residual, channels] = [predicted, with_channels].map(|time| (time / published - 1.0) * 100.0);
        println!(
            "| {system} | {} MiB | {published:.0} | {predicted:.0} | {residual:+.1}% | {channels:+.0}% |",
            bytes as u64 >> 20
        );
        assert!(residual.abs() <= 25.0, "{line}: {predicted} µs are predicted");
        ratios.push(predicted / published);
    }
    assert_eq!(ratios.len(), rows, "{system}");
    ratios
}

/// The bus bandwidth of an all-reduce on a named machine.
fn bus_bandwidth(machine: &str, size: &str, variables: &[(&str, &str)], algorithm: &str) -> f64 {
    let mut command = Command::new(env!("CARGO_BIN_EXE_allfold"));
    command
        .args(["simulate", "--json", "--machine", machine, "--sizes", size])
        .envs(variables.iter().copied());
    let report: serde_json::Value = serde_json::from_slice(&command.output().unwrap().stdout).unwrap();
    assert_eq!(report["predictions"][0]["algorithm"], algorithm, "{machine}");
    report["predictions"][0]["busbw"].as_f64().unwrap()
}

/// The size and the bus bandwidth of a system's all-reduces from 1 GiB on.
fn large_rows(reference: &Path, system: &str) -> Vec<(String, f64)> {
    let table = std::fs::read_to_string(reference.join("published-nccl-tests.csv")).unwrap();
    let rows = table.lines().filter(|it| it.starts_with(system)).map(|it| Vec::from_iter(it.split(',')));
    let large = rows.filter(|it| it[2] == "all_reduce" && it[3].parse::<u64>().unwrap() >= 1 << 30);
    let large = Vec::from_iter(large.map(|it| (it[3].to_owned(), it[5].parse().unwrap())));
    assert!(!large.is_empty(), "{system}");
    large
}

/// The first two have set NVLS's share of a link. In the others it was on by NCCL's default.
fn nvls_is_within_a_tenth(reference: &Path) {
    for (system, machine) in [
        ("8xH200 NVSwitch; NVLS,", "8xh200"),
        ("8xB200 NVSwitch; NVLS,", "8xb200"),
        ("8xH100 NVSwitch; eager; process", "8xh100"),
        ("8xB200 NVSwitch; tuned", "8xb200"),
    ] {
        for (size, published) in large_rows(reference, system) {
            let predicted = bus_bandwidth(machine, &size, &[("NCCL_NVLS_ENABLE", "1")], "NVLS");
            println!("| {system} | {size} | {published:.0} | {predicted:.0} |");
            assert!((predicted / published - 1.0).abs() < 0.1, "{system} at {size}: {predicted}");
        }
    }
}

/// Nobody has published a ring on eight H100 or on NVL72. The H200 has the links of the one, and the B200 those of the other.
fn defaults_fill_the_links(reference: &Path) {
    let ring = |system| large_rows(reference, system)[0].1;
    let (hopper, blackwell) =
        (ring("8xH200 NVSwitch; NVLS off"), ring("8xB200 NVSwitch; NVLS off").max(0.77 * 900.0));
    for (machine, full) in [
        ("8xa100", ring("8xA100-40GB")),
        ("8xh100", hopper),
        ("8xh200", hopper),
        ("8xb200", blackwell),
        ("nvl72", blackwell),
    ] {
        let [default, ring] = [("", "TwoShot"), ("Ring", "Ring")]
            .map(|(asked, algorithm)| bus_bandwidth(machine, "1G", &[("NCCL_ALGO", asked)], algorithm));
        println!("| {machine} | {full:.0} | {default:.0} | {ring:.0} |");
        assert!(default.min(ring) >= 0.95 * full, "{machine}: {default} and {ring}");
    }
}

/// Each row of two hosts beside the prediction for the defaults. docs/algorithms.md gives the causes of the exceptions.
fn defaults_match_two_hosts(reference: &Path) {
    let skeleton = reference.join("topologies/azure-ndv5-8xh100.nccl.xml");
    let with_200_gigabits = ["--file", skeleton.to_str().unwrap(), "--gpu", "h100", "--nic", "cx6"];
    let table = std::fs::read_to_string(reference.join("published-nccl-tests.csv")).unwrap();
    let rows = table.lines().map(|it| Vec::from_iter(it.split(','))).filter(|it| it[1] == "16");
    let mut slower = Vec::new();
    for row in rows {
        let (system, size, published) = (row[0], row[3], row[4].parse::<f64>().unwrap());
        let machine: &[&str] = match system {
            it if it.contains("A100") => &["--machine", "8xa100"],
            it if it.contains("a3-mega") => &with_200_gigabits,
            _ => &["--machine", "8xh100"],
        };
        let [default, with_nvls] = ["0", "1"].map(|nvls| {
            let mut command = Command::new(env!("CARGO_BIN_EXE_allfold"));
            command
                .args(["simulate", "--json", "--hosts", "2", "--sizes", size])
                .args(machine)
                .env("NCCL_NVLS_ENABLE", nvls);
            let report: serde_json::Value =
                serde_json::from_slice(&command.output().unwrap().stdout).unwrap();
            report["predictions"][0]["time_us"].as_f64().unwrap()
        });
        println!("| {system} | {size} | {published} | {default} | {with_nvls} |");
        if default > 1.1 * published {
            assert!(
                system.contains("MSCCL++") || with_nvls < 1.1 * published,
                "{system} at {size}: {with_nvls}"
            );
            slower.push(size);
        }
    }
    assert_eq!(slower, ["1073741824", "4294967296", "17179869184", "8192"]);
}

fn main() {
    let reference = std::env::var_os("ALLFOLD_REFERENCE_DATA").map(PathBuf::from);
    let trial = |system: System, is_fitted: bool| {
        let folder = reference.clone().unwrap_or_default();
        let test = move || {
            let ratios = ratios(&folder, system);
            let mean = ratios.iter().sum::<f64>() / ratios.len() as f64;
            assert!(
                !is_fitted || (mean - 1.0).abs() < 0.02,
                "the efficiency is not the best fit: {ratios:?}"
            );
            Ok(())
        };
        let name = format!("{}::{}", if is_fitted { "fits" } else { "predicts" }, system.0);
        Trial::test(name, test).with_ignored_flag(reference.is_none())
    };
    let trials = FITTED.map(|it| trial(it, true)).into_iter().chain(TESTED.map(|it| trial(it, false)));
    let others: [(_, fn(&Path)); 3] = [
        ("NVLS", nvls_is_within_a_tenth),
        ("full_links", defaults_fill_the_links),
        ("two_hosts", defaults_match_two_hosts),
    ];
    let trials = trials.chain(others.map(|(name, test)| {
        let folder = reference.clone().unwrap_or_default();
        let test = move || {
            test(&folder);
            Ok(())
        };
        Trial::test(format!("predicts::{name}"), test).with_ignored_flag(reference.is_none())
    }));
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit()
}
