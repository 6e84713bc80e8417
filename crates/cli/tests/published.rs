//! The cost model against published results of nccl-tests, which are in `ALLFOLD_REFERENCE_DATA`. Without that it
//! shows as ignored. `--nocapture` prints the residuals for docs/algorithms.md.

use std::path::{Path, PathBuf};
use std::process::Command;

use libtest_mimic::{Arguments, Trial};

/// How a system's rows start, its description, whether it has P2P, and its number of rows of 128 MiB and up.
type System = (&'static str, &'static str, bool, usize);

/// Each fits the efficiency of one kind of link.
const FITTED: [System; 4] = [
    ("8xA100-40GB NVSwitch", "alibaba-8xa100-bond.nccl.xml", true, 3),
    ("8xV100 cube mesh", "dgx1-v100-cubemesh.nccl.xml", true, 1),
    ("4xRTX4090", "4xrtx4090.xml", true, 1),
    ("8xRTX4090", "8xrtx4090.xml", false, 1),
];
const TESTED: [System; 3] = [
    ("4xH100", "4xh100.xml", true, 2),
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

/// Both rows have set NVLS's share of a link, so no row tests it.
fn nvls_fits(reference: &Path) {
    let table = std::fs::read_to_string(reference.join("published-nccl-tests.csv")).unwrap();
    for (system, machine) in [("8xH200 NVSwitch; NVLS,", "8xh200"), ("8xB200 NVSwitch; NVLS,", "8xb200")] {
        let fields = Vec::from_iter(table.lines().find(|it| it.starts_with(system)).unwrap().split(','));
        let mut command = Command::new(env!("CARGO_BIN_EXE_allfold"));
        command.args(["simulate", "--json", "--machine", machine, "--sizes", fields[3]]);
        let output = command.envs([("NCCL_NVLS_ENABLE", "1"), ("NCCL_ALGO", "NVLS")]).output().unwrap();
        let row = &serde_json::from_slice::<serde_json::Value>(&output.stdout).unwrap()["predictions"][0];
        let [links, time, bus] = ["links_us", "time_us", "busbw"].map(|it| row[it].as_f64().unwrap());
        let (published, from_links) = (fields[5].parse::<f64>().unwrap(), bus * time / links);
        println!("| {system} | {published:.0} | {from_links:.0} | {bus:.0} |");
        assert!(row["algorithm"] == "NVLS" && (from_links / published - 1.0).abs() < 0.1, "{row}");
    }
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
    let folder = reference.clone().unwrap_or_default();
    let nvls = Trial::test("fits::NVLS", move || {
        nvls_fits(&folder);
        Ok(())
    });
    let trials = trials.chain([nvls.with_ignored_flag(reference.is_none())]);
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit()
}
