//! Tuner plugins, v2 to v7. v6 adds a hook for the size of chunks, which allfold does not call, and v7 more constants.

#![allow(non_snake_case)]

use std::ffi::{c_char, c_int, c_void};
use std::sync::{Mutex, MutexGuard};

use crate::library::{Kind, Library};
use crate::logger::{Logger, logger};
use crate::{Job, Wanted, call, forms, function, text};

const KIND: Kind = Kind {
    variable: "NCCL_TUNER_PLUGIN",
    stem: "libnccl-tuner",
    symbol: "ncclTunerPlugin_v",
    versions: 2..=7,
};

/// The rows of [`Costs`] that allfold has an algorithm for, by its name.
pub const ALGORITHMS: [(usize, &str); 5] =
    [(0, "Tree"), (1, "Ring"), (2, "CollNetDirect"), (4, "NVLS"), (6, "PAT")];
/// Marks an algorithm and a protocol that cannot serve.
pub const IGNORED: f32 = -1.0;

/// Times in µs, by NCCL's algorithm and then for LL, LL128 and Simple.
pub type Costs = [[f32; 3]; 7];

/// The numbers of NCCL's own model. A plugin may change them, and allfold reads none.
type Constants = [f64; 159];

forms! {
    Init {
        init_v2(usize, usize, Logger, &mut *mut c_void)
        init_v5(&mut *mut c_void, u64, usize, usize, Logger, *mut [c_int; 3], *mut Constants)
    }
    Advise {
        getCollInfo_v2(*mut c_void, c_int, usize, c_int, c_int, c_int, &mut c_int, &mut c_int, &mut c_int)
        getCollInfo_v3(*mut c_void, c_int, usize, c_int, &mut Costs, c_int, c_int, &mut c_int)
        getCollInfo_v4(*mut c_void, c_int, usize, c_int, &mut Costs, c_int, c_int, c_int, &mut c_int)
    }
}

#[repr(C)]
struct Table {
    name: *const c_char,
    init: Init,
    getCollInfo: Advise,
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
                match library.version {
                    5.. => call!(table.init => init_v5(&mut context, job.id, job.ranks, job.hosts, logger(), &mut given.0, &mut given.1)),
                    _ => call!(table.init => init_v2(job.ranks, job.hosts, logger(), &mut context)),
                }?;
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
        let (mut algorithm, mut protocol, has_nvls) = (-1, -1, (costs[4][2] != IGNORED).into());
        // SAFETY: the context is alive, each form is called in its versions, and the costs have the size that is stated.
        let asked = unsafe {
            let (table, context) = (self.library.table::<Table>(), *context as *mut c_void);
            match self.library.version {
                4.. => {
                    call!(table.getCollInfo => getCollInfo_v4(context, function, bytes, 1, &mut costs, 7, 3, 0, &mut blocks))
                }
                3 => {
                    call!(table.getCollInfo => getCollInfo_v3(context, function, bytes, 1, &mut costs, 7, 3, &mut blocks))
                }
                _ => {
                    call!(table.getCollInfo => getCollInfo_v2(context, function, bytes, 0, has_nvls, 1, &mut algorithm, &mut protocol, &mut blocks))
                }
            }
        };
        // Version 2 names its choice.
        if let Some(cost) = costs.get_mut(algorithm as usize).and_then(|row| row.get_mut(protocol as usize)) {
            *cost = 0.0;
        }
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
