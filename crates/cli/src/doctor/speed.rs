//! An all-reduce on all GPUs, beside another library. The figures decide no verdict.

use std::io::{Read, Seek};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::report::Report;

pub fn check(
    other: &Path,
    sizes: &str,
    gpus: usize,
    with_nvls: bool,
    timeout: Duration,
    report: &mut Report,
) {
    if gpus < 2 {
        return report.on("speed").skip("it needs two GPUs that work");
    }
    for (subject, nvls) in [("default", None), ("nvls", Some(("NCCL_NVLS_ENABLE", "1")))]
        .into_iter()
        .take(1 + usize::from(with_nvls))
    {
        let entry = report.on("speed").of(subject);
        match bench(other, sizes, gpus, nvls, timeout) {
            Ok(figures) => entry.pass(figures),
            Err(cause) => entry.fail(
                format!("{cause:#}"),
                "Run allfold bench with and without --against, to see which library fails.",
            ),
        }
    }
}

fn bench(
    other: &Path,
    sizes: &str,
    gpus: usize,
    nvls: Option<(&str, &str)>,
    timeout: Duration,
) -> Result<String> {
    let (mut output, mut errors) = (tempfile::tempfile()?, tempfile::tempfile()?);
    let mut command = Command::new(std::env::current_exe()?);
    command
        .args([
            "bench",
            "--json",
            "--out-of-place-only",
            "-G",
            "2",
            "--sizes",
            sizes,
            "-n",
            &gpus.to_string(),
            "--against",
        ])
        .arg(other);
    command.envs(nvls).envs([("ALLFOLD_RECORD_DIR", "off"), ("NCCL_TOPO_DUMP_FILE", ""), ("NCCL_DEBUG", "")]);
    let (mut child, start) =
        (command.stdout(output.try_clone()?).stderr(errors.try_clone()?).spawn()?, Instant::now());
    while child.try_wait()?.is_none() && start.elapsed() < timeout {
        std::thread::sleep(Duration::from_millis(20));
    }
    // Its ranks then abort, and exit.
    let status = child
        .try_wait()?
        .ok_or_else(|| child.kill())
        .ok()
        .with_context(|| format!("no answer within {} s", timeout.as_secs()))?;
    let [output, errors] = [&mut output, &mut errors].map(|file| {
        let mut text = String::new();
        file.rewind().and_then(|()| file.read_to_string(&mut text)).map(|_| text)
    });
    ensure!(status.success(), "{}", errors?.lines().next().unwrap_or("the benchmark has failed"));
    let document: Value = serde_json::from_str(&output?)?;
    let line = |row: &Value| {
        let (own, other) = (&row["out_of_place"], &row["out_of_place"]["against"]);
        let [time, bus, theirs, ratio] =
            [&own["time_us"], &own["busbw"], &other["time_us"], &other["ratio"]].map(Value::as_f64);
        let (size, algorithm) = (&row["size"], own["choice"]["algorithm"].as_str()?);
        Some(format!(
            "{size} B by {algorithm}: {:.1} us, {:.1} GB/s bus, against {:.1} us, ratio {:.2}",
            time?, bus?, theirs?, ratio?
        ))
    };
    let lines =
        document["rows"].as_array().and_then(|rows| rows.iter().map(line).collect::<Option<Vec<_>>>());
    Ok(lines.context("the benchmark has given no times")?.join("; "))
}
