//! Runs `benches/overlap.py`.

use std::collections::BTreeMap;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::report::Point;
use crate::runs::{Setting, TIME_LIMIT};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../benches/overlap.py");

#[derive(Deserialize)]
struct Results {
    form: String,
    /// The µs of each library and policy.
    together: BTreeMap<String, f64>,
}

/// For each job, allfold's zero-CTA policy against NCCL's best, and against the same.
pub fn measure(setting: &Setting) -> Result<Vec<[Point; 2]>> {
    let mut points = Vec::new();
    for ranks in ["2", "4"] {
        let mut command = Command::new("timeout");
        command
            .args([TIME_LIMIT, "python3", SCRIPT])
            .args(&setting.peers.library)
            .args(&setting.peers.nccl)
            .arg(ranks);
        let output = command.stderr(Stdio::inherit()).output()?;
        ensure!(output.status.success(), "{command:?} has failed");
        // NCCL may print its version too.
        for line in String::from_utf8(output.stdout)?.lines().filter(|it| it.starts_with('{')) {
            let Results { form, together } = serde_json::from_str(line)?;
            let zero =
                |library| together.get(&format!("{library}, zero")).copied().context("a policy is missing");
            let of_nccl = together.iter().filter(|it| it.0.starts_with("NCCL")).map(|it| *it.1);
            let (own, others) = (zero("allfold")?, [of_nccl.fold(f64::INFINITY, f64::min), zero("NCCL")?]);
            points.push(others.map(|other| Point {
                label: format!("{ranks} ranks, {form}"),
                bytes: 256 << 20,
                own,
                other,
            }));
        }
    }
    Ok(points)
}
