//! Finds a plugin's library, and the newest of its tables that allfold knows.

use std::io;
use std::ops::RangeInclusive;

/// A kind of plugin.
pub(crate) struct Kind {
    pub variable: &'static str,
    /// As in `libnccl-net.so`.
    pub stem: &'static str,
    /// Without the version.
    pub symbol: &'static str,
    pub versions: RangeInclusive<u32>,
}

/// Each user has its own reference, so a library is unloaded with the last.
pub(crate) struct Library {
    pub version: u32,
    table: usize,
    _library: libloading::Library,
}

/// A plugin, or why there is none.
pub type Wanted<T> = Result<T, String>;

impl Kind {
    /// Starts the first plugin that works. Only one that the user has named is worth a warning.
    pub fn load<T>(&self, start: impl Fn(Library) -> io::Result<T>) -> Wanted<T> {
        let Self { variable, stem, .. } = *self;
        let named = allfold_settings::get(variable);
        if named.as_ref().is_some_and(|it| it.eq_ignore_ascii_case("none")) {
            return Err(format!("{variable} is none"));
        }
        let (list, mut causes) = (named.clone().unwrap_or(format!("{stem}.so")), Vec::new());
        for name in list.split(',').map(str::trim).filter(|name| !name.is_empty()) {
            match self.open(name).and_then(&start) {
                Ok(plugin) => return Ok(plugin),
                Err(error) => causes.push(error.to_string()),
            }
        }
        let causes = causes.join("; ");
        match named {
            Some(named) => log::warn!("{variable} is {named:?}, but no such plugin is used: {causes}"),
            None => log::debug!("{causes}"),
        }
        Err(causes)
    }

    fn open(&self, name: &str) -> io::Result<Library> {
        let is_file = name.contains('/') || name.ends_with(".so") || name.contains(".so.");
        let file = if is_file { name.into() } else { format!("{}-{name}.so", self.stem) };
        // With lazy binding, a missing symbol would end the process in the middle of a job.
        // SAFETY: the user has installed or named the library as a plugin.
        let library =
            unsafe { libloading::os::unix::Library::open(Some(&file), libloading::os::unix::RTLD_NOW) };
        let library = libloading::Library::from(library.map_err(io::Error::other)?);
        let find = |version| {
            // SAFETY: only the symbol's address is taken.
            let table = unsafe { library.get::<*const u8>(format!("{}{version}", self.symbol).as_bytes()) };
            Some((version, *table.ok()? as usize))
        };
        let (Self { symbol, versions, .. }, found) = (self, self.versions.clone().rev().find_map(find));
        let lacks = || {
            io::Error::other(format!(
                "{file} has none of {symbol}{} to v{}",
                versions.start(),
                versions.end()
            ))
        };
        found.map(|(version, table)| Library { version, table, _library: library }).ok_or_else(lacks)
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
