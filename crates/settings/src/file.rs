//! A file of lines such as `NCCL_DEBUG=INFO`.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::path::PathBuf;

use crate::PREFIXES;

const LARGEST: u64 = 1 << 20;

#[derive(Default)]
pub struct File {
    pub path: PathBuf,
    /// Each with its line.
    pub entries: BTreeMap<String, (String, usize)>,
    pub problems: Vec<String>,
}

impl File {
    /// Unless it `must_exist`, a missing file is an empty one.
    pub fn read(path: PathBuf, must_exist: bool) -> Self {
        let (mut text, mut file) = (String::new(), Self { path, ..Self::default() });
        let read =
            std::fs::File::open(&file.path).and_then(|opened| opened.take(LARGEST).read_to_string(&mut text));
        let name = file.path.display();
        match read {
            Ok(bytes) if bytes as u64 == LARGEST => {
                file.problems.push(format!("{name} is ignored: it has 1 MiB or more"))
            }
            Ok(_) => file.parse(&text),
            Err(error) if error.kind() == io::ErrorKind::NotFound && !must_exist => {}
            Err(error) => file.problems.push(format!("{name} is ignored: {error}")),
        }
        file
    }

    fn parse(&mut self, text: &str) {
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        for (number, line) in (1..).zip(text.split(['\n', '\r']).map(str::trim)) {
            if let Err(problem) = self.add(number, line) {
                self.problems.push(format!("{}:{number} is ignored: {problem}", self.path.display()));
            }
        }
    }

    /// A problem does not quote the value, which may be a secret.
    fn add(&mut self, number: usize, line: &str) -> Result<(), String> {
        if line.is_empty() || line.starts_with('#') {
            return Ok(());
        }
        let (name, value) =
            line.strip_prefix("export ").unwrap_or(line).split_once('=').ok_or("it is not NAME=VALUE")?;
        let name = name.trim().to_uppercase();
        if !PREFIXES.iter().any(|prefix| name.starts_with(prefix)) || name.contains(char::is_whitespace) {
            return Err(format!("{name:?} is no name that starts with NCCL_ or ALLFOLD_"));
        }
        let value = match value.trim_start().split_at_checked(1) {
            Some((quote @ ("\"" | "'"), rest)) => rest.split_once(quote).ok_or("its quote is not closed")?.0,
            _ => value.split(" #").flat_map(|it| it.split("\t#")).next().unwrap_or_default(),
        };
        // As in NCCL, the first line holds.
        match self.entries.entry(name.clone()).or_insert((value.trim().into(), number)) {
            (first, line) if first != value.trim() => {
                Err(format!("line {line} has set {name} to another value"))
            }
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(text: &str) -> (Vec<String>, String) {
        let mut file = File::default();
        file.parse(text);
        (
            file.entries.iter().map(|(name, (value, _))| format!("{name}={value}")).collect(),
            file.problems.join("\n"),
        )
    }

    #[test]
    fn a_file_is_read_as_people_type_it() {
        for text in [
            "ALLFOLD_SECRET=a#b\nNCCL_IB_HCA==mlx5_0:1",
            "\u{feff}# ours\r\n\r\n nccl_ib_hca = =mlx5_0:1 # the first\r\nexport ALLFOLD_SECRET=\"a#b\"\r\n",
            "ALLFOLD_SECRET='a#b' # why\rNCCL_IB_HCA==mlx5_0:1\t# one\rALLFOLD_SECRET=a#b",
        ] {
            assert_eq!(
                parsed(text),
                (vec!["ALLFOLD_SECRET=a#b".into(), "NCCL_IB_HCA==mlx5_0:1".into()], String::new()),
                "{text:?}"
            );
        }
    }

    #[test]
    fn a_bad_line_is_named_and_the_others_hold() {
        for (line, words) in [
            ("NCCL_DEBUG: INFO", "it is not NAME=VALUE"),
            ("RANK=3", "\"RANK\" is no name"),
            ("NCCL_ALGO=\"Ring", "its quote is not closed"),
            ("NCCL_NET=IB", "line 1 has set NCCL_NET to another value"),
        ] {
            let (entries, problems) = parsed(&format!("NCCL_NET=Socket\n{line}"));
            assert!(
                entries == ["NCCL_NET=Socket"] && problems.contains(&format!(":2 is ignored: {words}")),
                "{problems}"
            );
        }
    }
}
