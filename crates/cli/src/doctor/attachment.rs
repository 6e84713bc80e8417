//! The report as a file for a bug, without what names the host, its network or its user.

use std::net::{IpAddr, SocketAddr};

/// The words that are private, longest first.
pub struct Redactor(Vec<String>);

impl Redactor {
    pub fn of_this_host() -> Self {
        let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
        let names = [host.trim(), host.trim().split('.').next().unwrap_or_default()].map(str::to_owned);
        let settings =
            ["ALLFOLD_SECRET", "NCCL_HOSTID", "NCCL_COMM_ID"].into_iter().flat_map(allfold_settings::get);
        Self::new(
            names.into_iter().chain(settings).chain(["USER", "LOGNAME"].into_iter().flat_map(std::env::var)),
        )
    }

    fn new(words: impl Iterator<Item = String>) -> Self {
        let mut words = Vec::from_iter(words.filter(|it| !it.is_empty()));
        words.sort_by_key(|it| std::cmp::Reverse(it.len()));
        Self(words)
    }

    /// Addresses and paths go too.
    pub fn redact(&self, text: &str) -> String {
        let redact = |word: &str| {
            let core = word
                .trim_matches(|it: char| it.is_whitespace() || "\"'(),;".contains(it))
                .trim_end_matches(['.', ':']);
            let is_address = core.parse::<IpAddr>().is_ok() || core.parse::<SocketAddr>().is_ok();
            let is_private = is_address || core.starts_with(['/', '~']) || self.0.iter().any(|it| it == core);
            if is_private { word.replacen(core, "<private>", 1) } else { word.to_owned() }
        };
        // A long one, such as a secret, may have spaces or lie within a word.
        let text = self
            .0
            .iter()
            .filter(|it| it.len() > 5)
            .fold(text.to_owned(), |text, it| text.replace(it, "<private>"));
        text.split_inclusive(char::is_whitespace).map(redact).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_addresses_and_paths_go_and_the_rest_stays() {
        let redactor = Redactor::new(["vm", "two words"].map(str::to_owned).into_iter());
        assert_eq!(
            redactor.redact("nvml on (host vm, pid 7) at 10.0.0.1:80: [::1]:9 fe80::1. \"/home/a/b\" key=two words 1.5 GB/s"),
            "nvml on (host <private>, pid 7) at <private>: <private> <private>. \"<private>\" key=<private> 1.5 GB/s"
        );
    }
}
