//! Tuner plugins, v5 to v7. v6 adds a hook for the size of chunks, which allfold does not call, and v7 more constants.

use std::ffi::{c_char, c_int, c_void};
use std::sync::{Mutex, MutexGuard};

use crate::library::{Kind, Library};
use crate::logger::{Logger, logger};
use crate::{Job, Wanted, call, function, text};

const KIND: Kind = Kind {
    variable: "NCCL_TUNER_PLUGIN",
    stem: "libnccl-tuner",
    symbol: "ncclTunerPlugin_v",
    versions: 5..=7,
};

/// The rows of [`Costs`] that allfold has an algorithm for, by its name.
pub const ALGORITHMS: [(usize, &str); 4] = [(0, "Tree"), (1, "Ring"), (4, "NVLS"), (6, "PAT")];
/// Marks an algorithm and a protocol that cannot serve.
pub const IGNORED: f32 = -1.0;

/// Times in µs, by NCCL's algorithm and then for LL, LL128 and Simple.
pub type Costs = [[f32; 3]; 7];

/// The numbers of NCCL's own model. A plugin may change them, and allfold reads none.
type Constants = [f64; 159];

#[repr(C)]
#[allow(non_snake_case)]
struct Table {
    name: *const c_char,
    init: function!(&mut *mut c_void, u64, usize, usize, Logger, *mut [c_int; 3], *mut Constants),
    getCollInfo: function!(*mut c_void, c_int, usize, c_int, &mut Costs, c_int, c_int, c_int, &mut c_int),
    finalize: function!(*mut c_void),
}

pub struct Tuner {
    pub name: String,
    /// A plugin expects one thread at a time.
    context: Mutex<usize>,
    /// A plugin may keep the addresses.
    _given: Box<([c_int; 3], Constants)>,
    library: Library,
}

impl Tuner {
    /// `sizes` is the fewest and the most ranks of a host. Each host counts as one NVLink domain.
    pub fn load(job: Job, sizes: [usize; 2]) -> Wanted<Self> {
        KIND.load(|library| {
            let mut given = Box::new(([job.hosts, sizes[0], sizes[1]].map(|it| it as c_int), [0.0; 159]));
            let mut context = std::ptr::null_mut();
            // SAFETY: all versions start so, and the pointers outlive the context.
            let name = unsafe {
                let table = library.table::<Table>();
                call!(table => init(&mut context, job.id, job.ranks, job.hosts, logger(), &mut given.0, &mut given.1))?;
                text(table.name)
            };
            log::info!("rank {} uses the tuner plugin {name}, v{}", job.rank, library.version);
            Ok(Self { name, context: Mutex::new(context as usize), _given: given, library })
        })
    }

    fn context(&self) -> MutexGuard<'_, usize> {
        self.context.lock().expect("nothing panics under this lock")
    }

    /// Lets the plugin change the costs of a collective with this name, and gives its cap on blocks. It is asked only
    /// about NCCL's five first collectives, and where it fails it has no opinion.
    pub fn advise(&self, collective: &str, bytes: usize, mut costs: Costs) -> Option<(Costs, Option<usize>)> {
        let names = ["Broadcast", "Reduce", "AllGather", "ReduceScatter", "AllReduce"];
        let (function, mut blocks) = (names.iter().position(|&name| name == collective)? as c_int, 0);
        let context = self.context();
        // SAFETY: the context is alive, and the costs have the size that is stated.
        let asked = unsafe {
            call!(self.library.table::<Table>() => getCollInfo(*context as _, function, bytes, 1, &mut costs, 7, 3, 0, &mut blocks))
        };
        asked.ok().map(|()| (costs, (blocks > 0).then_some(blocks as usize)))
    }
}

impl Drop for Tuner {
    fn drop(&mut self) {
        let context = self.context();
        // SAFETY: the context is alive.
        _ = unsafe { call!(self.library.table::<Table>() => finalize(*context as _)) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn layouts_are_as_published() {
        crate::assert_offsets!(Table: name 0, init 8, getCollInfo 16, finalize 24);
        assert_eq!(size_of::<Constants>(), 1272);
    }
}
