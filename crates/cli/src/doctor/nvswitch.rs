//! What needs NVSwitches: NVLS, and the fabric handles by which NVLink joins hosts.

use anyhow::{Result, bail};

use super::gpus::Gpu;
use super::rank::{CORRECT, Outcome};
use super::report::Report;
use super::worker::{Supervisor, Worker};

/// The library warns where it has had to do without, in these words before the reason.
fn refuse_fallback(outcome: Outcome, words: &str) -> Result<Outcome> {
    match outcome.warnings.iter().find_map(|warning| warning.split_once(words)) {
        Some((_, why)) => bail!("{why}"),
        None => Ok(outcome),
    }
}

/// It is tried even if the job would not use it. Says whether it works.
pub fn check_nvls(supervisor: Supervisor, gpus: &[Gpu], working: &[usize], report: &mut Report) -> bool {
    let is_asked_for = allfold_settings::integer("NCCL_NVLS_ENABLE") == Some(1);
    if working.len() < 2 || !(is_asked_for || gpus.iter().any(|it| it.has_multicast)) {
        return false;
    }
    let settings =
        [("NCCL_NVLS_ENABLE", "1"), ("NCCL_ALGO", ""), ("NCCL_PROTO", ""), ("ALLFOLD_REPRODUCIBLE", "0")];
    let mut workers = Vec::from_iter(working.iter().map(|&gpu| Worker::new(Some(gpu), &settings)));
    let remedy = "Leave NCCL_NVLS_ENABLE unset. If a call of the driver has failed, see whether nvidia-fabricmanager runs. If data is \
                  corrupted or the test has not ended, please send the file of --report to allfold's makers.";
    match supervisor.examine(&mut workers).and_then(|it| refuse_fallback(it, "NVLS is not used: ")) {
        Ok(Outcome { has_stressed_nvls: true, .. }) => {
            report
                .on("nvls")
                .pass("sums of float32, float16 and bfloat16 are correct, through scratch and on a window");
            return true;
        }
        Ok(_) => report.on("nvls").skip("the ranks have not a GPU each on one host"),
        Err(cause) if is_asked_for => report.on("nvls").fail(format!("{cause:#}"), remedy),
        Err(cause) => report.on("nvls").warn(format!("{cause:#}"), remedy),
    }
    false
}

/// Between two of the host's GPUs, which the library takes to be on different hosts.
pub fn check_fabric(supervisor: Supervisor, gpus: &[Gpu], working: &[usize], report: &mut Report) {
    let [first, second, ..] =
        Vec::from_iter(working.iter().copied().filter(|&it| gpus[it].is_in_cluster))[..]
    else {
        return;
    };
    let mut workers = [(first, "here"), (second, "there")]
        .map(|(gpu, host)| Worker::new(Some(gpu), &[("NCCL_HOSTID", host)]));
    match supervisor.examine(&mut workers).and_then(|it| refuse_fallback(it, "cannot use NVLink: ")) {
        Ok(Outcome { is_direct: true, .. }) => report.on("fabric").pass(format!("{CORRECT} over fabric handles")),
        Ok(_) => report.on("fabric").skip("a setting, such as NCCL_MNNVL_ENABLE=0, keeps NVLink from joining hosts"),
        Err(cause) => report.on("fabric").fail(
            cause,
            "Start nvidia-imex on all hosts of the rack, and give the job's user and container a channel in /dev/nvidia-caps-imex-channels.",
        ),
    }
}
