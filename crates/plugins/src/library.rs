//! Finds a plugin's library, and the newest of its tables that allfold knows.

use std::io;
use std::mem::ManuallyDrop;
use std::ops::RangeInclusive;

use libloading::os::unix::{self, RTLD_NOW};

/// A kind of plugin.
pub(crate) struct Kind {
    pub variable: &'static str,
    /// As in `libnccl-net.so`.
    pub stem: &'static str,
    /// Without the version.
    pub symbol: &'static str,
    pub versions: RangeInclusive<u32>,
}

/// It is never unloaded: a plugin may leave threads and handlers behind, even one that has failed to start.
pub(crate) struct Library {
    /// By which it was found.
    pub name: String,
    pub version: u32,
    table: usize,
}

/// A plugin, or why there is none.
pub type Wanted<T> = Result<T, String>;

impl Kind {
    /// Starts the first plugin that works. A default file that is not there is no cause for a warning.
    pub fn load<T>(&self, start: impl Fn(Library) -> io::Result<T>) -> Wanted<T> {
        let Self { variable, stem, .. } = *self;
        let named = allfold_settings::get(variable);
        if named.as_ref().is_some_and(|it| it.eq_ignore_ascii_case("none")) {
            return Err(format!("{variable} is none"));
        }
        let (list, mut causes) = (named.clone().unwrap_or(format!("{stem}.so")), Vec::new());
        let mut is_installed = false;
        for name in list.split(',').map(str::trim).filter(|name| !name.is_empty()) {
            match self.open(name).and_then(&start) {
                Ok(plugin) => return Ok(plugin),
                Err(error) => {
                    // The loader's text starts with the file that it cannot find, which may be one that the plugin needs.
                    is_installed |= !error.to_string().starts_with(&format!("{name}: cannot open"));
                    causes.push(error.to_string());
                }
            }
        }
        let causes = causes.join("; ");
        match named {
            Some(named) => allfold_settings::warn_once(
                variable,
                format_args!("{variable} is {named:?}, but no such plugin is used: {causes}"),
            ),
            None if is_installed => {
                allfold_settings::warn_once(variable, format_args!("the plugin {list} is not used: {causes}"))
            }
            None => log::debug!("{causes}"),
        }
        Err(causes)
    }

    pub fn open(&self, name: &str) -> io::Result<Library> {
        let library = ManuallyDrop::new(self.find(name).map_err(io::Error::other)?);
        let find = |version| {
            // SAFETY: only the symbol's address is taken.
            let table = unsafe { library.get::<*const u8>(format!("{}{version}", self.symbol).as_bytes()) };
            Some((version, *table.ok()? as usize))
        };
        let (Self { symbol, versions, .. }, found) = (self, self.versions.clone().rev().find_map(find));
        let lacks = || {
            io::Error::other(format!(
                "{name} has none of {symbol}{} to v{}",
                versions.start(),
                versions.end()
            ))
        };
        found.map(|(version, table)| Library { name: name.into(), version, table }).ok_or_else(lacks)
    }

    /// A name is a file's, or else the suffix of one.
    fn find(&self, name: &str) -> Result<unix::Library, libloading::Error> {
        if name.eq_ignore_ascii_case("STATIC_PLUGIN") {
            return Ok(unix::Library::this());
        }
        // With lazy binding, a missing symbol would end the process in the middle of a job.
        // SAFETY: the user has installed or named the library as a plugin.
        let open = |file: &str| unsafe { unix::Library::open(Some(file), RTLD_NOW) };
        let is_file = name.contains('/') || name.ends_with(".so") || name.contains(".so.");
        open(name)
            .or_else(|error| if is_file { Err(error) } else { open(&format!("{}-{name}.so", self.stem)) })
    }
}

impl Library {
    /// # Safety
    /// The table of this version must start as `T` does.
    pub unsafe fn table<T>(&self) -> &T {
        // SAFETY: the caller vouches for the layout, and the library stays loaded.
        unsafe { &*(self.table as *const T) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plugin_may_be_linked_into_the_program() {
        // The C library's `dup2` stands for a table of version 2.
        let kind = Kind { variable: "", stem: "libnccl-net", symbol: "dup", versions: 2..=2 };
        assert_eq!(kind.open("STATIC_PLUGIN").unwrap().version, 2);
    }
}
