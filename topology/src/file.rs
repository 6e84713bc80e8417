//! Loads a topology file, in either of its formats.

use std::io::Read;
use std::path::{Path, PathBuf};

use crate::catalogue::{self, Devices};
use crate::{Machine, hwloc_xml, nccl_xml, xml};

const MAX_BYTES: usize = 8 << 20;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {0}: {1}")]
    Unreadable(PathBuf, std::io::Error),
    #[error("cannot write {0}: {1}")]
    Unwritable(PathBuf, std::io::Error),
    #[error("{0}: the file has over {mib} MiB, which is too much for a topology", mib = MAX_BYTES >> 20)]
    TooLarge(PathBuf),
    #[error("{0}:{1}")]
    Damaged(PathBuf, Fault),
    #[error("{0}: {1}")]
    Variable(&'static str, Box<Error>),
}

/// What is wrong with a text, and where.
#[derive(Debug, thiserror::Error)]
#[error("{line}:{column}: {text}")]
pub struct Fault {
    line: usize,
    column: usize,
    text: String,
}

impl Machine {
    /// Reads NCCL's XML or hwloc's.
    pub fn load(path: &Path) -> Result<Self, Error> {
        Self::load_with(path, None)
    }

    /// Likewise, but a skeleton's empty slots get these devices.
    pub fn load_with(path: &Path, devices: Option<Devices>) -> Result<Self, Error> {
        let mut bytes = Vec::new();
        let read =
            std::fs::File::open(path).and_then(|it| it.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes));
        if read.map_err(|error| Error::Unreadable(path.into(), error))? > MAX_BYTES {
            return Err(Error::TooLarge(path.into()));
        }
        Self::parse_with(&String::from_utf8_lossy(&bytes), devices)
            .map_err(|fault| Error::Damaged(path.into(), fault))
    }

    pub fn parse(text: &str) -> Result<Self, Fault> {
        Self::parse_with(text, None)
    }

    pub(crate) fn parse_with(text: &str, devices: Option<Devices>) -> Result<Self, Fault> {
        let text = text.trim_start_matches('\u{feff}');
        let read = xml::root(text).and_then(|mut root| match root.name.as_str() {
            "system" => {
                devices.into_iter().for_each(|it| catalogue::fill(&mut root, it, &mut 0));
                nccl_xml::read(&root)
            }
            "topology" => hwloc_xml::read(&root),
            _ => Err(root.fault("is neither NCCL's <system> nor hwloc's <topology>")),
        });
        read.map(|machine| machine.in_order()).map_err(|(offset, fault)| {
            let before = &text.as_bytes()[..offset.min(text.len())];
            let mut lines = before.split(|&byte| byte == b'\n');
            Fault {
                line: lines.clone().count(),
                column: lines.next_back().map_or(0, <[u8]>::len) + 1,
                text: fault,
            }
        })
    }
}
