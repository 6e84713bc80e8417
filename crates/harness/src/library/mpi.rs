//! Open MPI behind the calls of NCCL that a benchmark of all-reduce needs. The ranks must be started by mpirun.

use std::ffi::{c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::OnceLock;

use anyhow::{Context, Result};
use libloading::os::unix::{Library as Loaded, RTLD_GLOBAL, RTLD_NOW};
use nccl::{Comm, Id, Stream, code};

use super::{From, Library, To};

/// Open MPI's handles are the addresses of its symbols. These are in the order of NCCL's enums.
const TYPES: [&str; 9] =
    ["int8_t", "uint8_t", "int32_t", "uint32_t", "int64_t", "uint64_t", "", "float", "double"];
const OPERATORS: [&str; 4] = ["sum", "prod", "max", "min"];
const IN_PLACE: From = 1 as From;

struct Mpi {
    init: unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int,
    finalize: unsafe extern "C" fn() -> c_int,
    version: unsafe extern "C" fn(*mut u8, *mut c_int) -> c_int,
    size: unsafe extern "C" fn(usize, *mut c_int) -> c_int,
    all_reduce: unsafe extern "C" fn(From, To, c_int, usize, usize, usize) -> c_int,
    world: usize,
    types: [Option<usize>; 9],
    operators: [Option<usize>; 4],
}

static MPI: OnceLock<Mpi> = OnceLock::new();

fn mpi() -> &'static Mpi {
    MPI.get().expect("the calls come from `load`")
}

/// Returns `None` if it is not Open MPI.
pub fn load(path: &std::path::Path) -> Result<Option<Library>> {
    // SAFETY: the signatures are those of the MPI standard, and the library is never unloaded.
    unsafe {
        if Loaded::new(path)?.get::<usize>(b"ompi_mpi_comm_world").is_err() {
            return Ok(None);
        }
        // Its plugins take their symbols from the global scope.
        let library = Box::leak(Box::new(Loaded::open(Some(path), RTLD_NOW | RTLD_GLOBAL)?));
        let handle =
            |name: &str| library.get::<usize>(format!("ompi_mpi_{name}").as_bytes()).ok().map(|it| *it);
        _ = MPI.set(Mpi {
            init: *library.get(b"MPI_Init")?,
            finalize: *library.get(b"MPI_Finalize")?,
            version: *library.get(b"MPI_Get_library_version")?,
            size: *library.get(b"MPI_Comm_size")?,
            all_reduce: *library.get(b"MPI_Allreduce")?,
            world: handle("comm_world").context("it was found before")?,
            types: TYPES.map(handle),
            operators: OPERATORS.map(|name| handle(&format!("op_{name}"))),
        });
    }
    Ok(Some(Library {
        ncclGetVersion: version,
        ncclGetLastError: last_error,
        ncclGetUniqueId: id,
        ncclCommInitRank: init,
        ncclCommDestroy: destroy,
        ncclCommAbort: abort,
        ncclAllReduce: all_reduce,
        only_all_reduces: true,
        ..Library::ALLFOLD
    }))
}

unsafe extern "C" fn version(result: *mut c_int) -> c_int {
    let (mut text, mut length) = ([0; 8192], 0);
    // SAFETY: the text has more room than any MPI needs, and the caller gives a place.
    unsafe {
        (mpi().version)(text.as_mut_ptr(), &mut length);
        // As in "Open MPI v4.1.4, ...".
        let numbers = String::from_utf8_lossy(&text)
            .split(|it: char| !it.is_ascii_digit())
            .flat_map(str::parse::<c_int>)
            .take(3)
            .collect::<Vec<_>>();
        *result = numbers.into_iter().fold(0, |code, number| code * 100 + number);
    }
    code::SUCCESS
}

extern "C" fn last_error(_: Comm) -> *const c_char {
    c"a comparison with MPI needs mpirun, and a count, a type and an operator that MPI has".as_ptr()
}

extern "C" fn id(_: *mut Id) -> c_int {
    code::SUCCESS
}

unsafe extern "C" fn init(comm: *mut Comm, ranks: c_int, _: Id, _: c_int) -> c_int {
    let mut size = 0;
    // SAFETY: both take no more than this, and the caller gives a place. MPI ends the process if a call fails.
    unsafe {
        (mpi().init)(null_mut(), null_mut());
        (mpi().size)(mpi().world, &mut size);
        *comm = Comm(mpi().world);
    }
    if size == ranks { code::SUCCESS } else { code::USAGE }
}

unsafe extern "C" fn destroy(_: Comm) -> c_int {
    // SAFETY: it takes no arguments.
    unsafe { (mpi().finalize)() }
}

/// mpirun ends the others when this process has gone.
extern "C" fn abort(_: Comm) -> c_int {
    code::SUCCESS
}

unsafe extern "C" fn all_reduce(
    from: From,
    to: To,
    count: usize,
    kind: c_int,
    op: c_int,
    comm: Comm,
    _: Stream,
) -> c_int {
    let Mpi { types, operators, all_reduce, .. } = mpi();
    let (Some(&Some(kind)), Some(&Some(op)), Ok(count)) =
        (types.get(kind as usize), operators.get(op as usize), count.try_into())
    else {
        return code::ARGUMENT;
    };
    // SAFETY: the caller vouches for the buffers.
    unsafe { all_reduce(if from == to { IN_PLACE } else { from }, to, count, kind, op, comm.0) }
}
