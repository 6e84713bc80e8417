//! How long ranks wait for each other, and where they leave their flight records.

use std::path::PathBuf;
use std::time::Duration;

use allfold_settings::get as environment;
use serde::{Deserialize, Serialize};

use super::variables::Variables;
use crate::error::{ErrorKind, Result};

const HOST_TIMEOUT: Duration = Duration::from_secs(60);
/// PyTorch's watchdog sleeps for 60 s before it acts on an error.
const ABORT_TIMEOUT: Duration = Duration::from_secs(90);
/// Ranks that share a GPU can keep each other's kernels from starting, which looks like lateness. This is PyTorch's own timeout.
const SHARING_TIMEOUT: Duration = Duration::from_secs(10 * 60);
/// Ranks may load a model first, or wait for a container's image.
const INIT_TIMEOUT: Duration = Duration::from_secs(30 * 60);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct FailureSettings {
    pub timeout: Option<Duration>,
    host_timeout: Option<Duration>,
    abort_timeout: Option<Duration>,
    #[serde(skip)]
    pub records: Option<PathBuf>,
}

impl FailureSettings {
    pub const LONGEST: Duration = Duration::from_secs(1_000_000);

    /// A bad value is reported once the ranks have met, so that all hear of it.
    pub fn init_timeout(option: Option<Duration>) -> Duration {
        Self::read(&Variables(&environment)).unwrap_or_default().timeout.or(option).unwrap_or(INIT_TIMEOUT)
    }

    pub(super) fn read(variables: &Variables) -> Result<Self> {
        let records = match variables.text("ALLFOLD_RECORD_DIR") {
            folder if folder.is_empty() => Some(std::env::temp_dir()),
            folder => (!folder.eq_ignore_ascii_case("off")).then(|| folder.into()),
        };
        let (timeout, host_timeout) =
            (seconds(variables, "ALLFOLD_TIMEOUT")?, seconds(variables, "ALLFOLD_HOST_TIMEOUT")?);
        Ok(Self {
            timeout,
            host_timeout,
            abort_timeout: seconds(variables, "ALLFOLD_ABORT_TIMEOUT")?,
            records,
        })
    }

    /// The shortest time that any rank has set holds for all. `shares_unasked` is whether ranks share a GPU without
    /// `NCCL_MULTI_RANK_GPU_ENABLE=1`, which NCCL would refuse.
    pub fn agree<'a>(self, all: impl Iterator<Item = &'a Self> + Clone, shares_unasked: bool) -> Self {
        let timeout =
            all.clone().filter_map(|it| it.timeout).min().or(shares_unasked.then_some(SHARING_TIMEOUT));
        Self { timeout, host_timeout: all.filter_map(|it| it.host_timeout).min(), ..self }
    }

    /// Each rank has its own.
    pub fn abort_timeout(&self) -> Duration {
        self.abort_timeout.unwrap_or(ABORT_TIMEOUT)
    }

    pub fn host_timeout(&self) -> Duration {
        self.host_timeout.unwrap_or(HOST_TIMEOUT)
    }
}

fn seconds(variables: &Variables, name: &str) -> Result<Option<Duration>> {
    let text = variables.text(name);
    let time = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    match time.filter(|time| !time.is_zero() && *time <= FailureSettings::LONGEST) {
        None if !text.is_empty() => Err(ErrorKind::Usage.error(format!(
            "{name} is {text:?}, but must be a number of seconds above 0 and up to {}, such as 90 or 2.5",
            FailureSettings::LONGEST.as_secs()
        ))),
        time => Ok(time),
    }
}

#[cfg(test)]
mod tests {
    use crate::settings::tests::with;

    #[test]
    fn no_wait_among_ranks_that_share_a_gpu_unasked_is_endless() {
        let timeout = |variables: &[_], shares_unasked| {
            let own = with(variables).unwrap().failure;
            own.clone().agree([own].iter(), shares_unasked).timeout.map(|it| it.as_secs())
        };
        assert_eq!([timeout(&[], true), timeout(&[], false)], [Some(600), None]);
        assert_eq!(timeout(&[("ALLFOLD_TIMEOUT", "7200")], true), Some(7200));
    }
}
