//! A library with NCCL's interface: allfold as linked in, or any libnccl.so.2.

mod mpi;

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::Path;

use allfold::{Choice, Collective, Communicator};
use allfold_control::Bootstrap;
use anyhow::{Context, Result, bail, ensure};
use nccl::{Comm, Id, Stream, code};

use crate::{Buffer, Case, Operation};

type From = *const c_void;
type To = *mut c_void;

macro_rules! functions {
    ($($name:ident($($argument:ty),*) -> $result:ty;)*) => {
        #[derive(Clone, Copy)]
        #[allow(non_snake_case)]
        pub struct Library {
            $($name: unsafe extern "C" fn($($argument),*) -> $result,)*
            /// It is MPI, of which only all-reduce on CPU ranks is used.
            pub only_all_reduces: bool,
        }

        impl Library {
            pub const ALLFOLD: Self = Self { $($name: nccl::$name,)* only_all_reduces: false };

            /// Loads a library for good.
            pub fn load(path: &Path) -> Result<Self> {
                if let Some(library) = mpi::load(path)? {
                    return Ok(library);
                }
                // SAFETY: the user says that this is NCCL, so the signatures are its own.
                unsafe {
                    let library = Box::leak(Box::new(libloading::Library::new(path)?));
                    let lacks = || format!("{} is neither NCCL 2.28 or later nor Open MPI", path.display());
                    Ok(Self { $($name: *library.get(stringify!($name).as_bytes()).with_context(lacks)?,)* only_all_reduces: false })
                }
            }
        }
    };
}

functions! {
    ncclGetVersion(*mut c_int) -> c_int;
    ncclGetLastError(Comm) -> *const c_char;
    ncclGetUniqueId(*mut Id) -> c_int;
    ncclCommInitRank(*mut Comm, c_int, Id, c_int) -> c_int;
    ncclCommDestroy(Comm) -> c_int;
    ncclCommAbort(Comm) -> c_int;
    ncclMemAlloc(*mut To, usize) -> c_int;
    ncclMemFree(To) -> c_int;
    ncclCommWindowRegister(Comm, To, usize, *mut To, c_int) -> c_int;
    ncclCommWindowDeregister(Comm, To) -> c_int;
    ncclGroupStart() -> c_int;
    ncclGroupEnd() -> c_int;
    ncclAllReduce(From, To, usize, c_int, c_int, Comm, Stream) -> c_int;
    ncclReduce(From, To, usize, c_int, c_int, c_int, Comm, Stream) -> c_int;
    ncclBroadcast(From, To, usize, c_int, c_int, Comm, Stream) -> c_int;
    ncclAllGather(From, To, usize, c_int, Comm, Stream) -> c_int;
    ncclReduceScatter(From, To, usize, c_int, c_int, Comm, Stream) -> c_int;
    ncclAlltoAll(From, To, usize, c_int, Comm, Stream) -> c_int;
    ncclGather(From, To, usize, c_int, c_int, Comm, Stream) -> c_int;
    ncclScatter(From, To, usize, c_int, c_int, Comm, Stream) -> c_int;
    ncclSend(From, usize, c_int, c_int, Comm, Stream) -> c_int;
    ncclRecv(To, usize, c_int, c_int, Comm, Stream) -> c_int;
}

/// Where a rank makes its calls.
#[derive(Clone, Copy)]
pub struct Endpoint {
    pub comm: Comm,
    pub rank: usize,
    pub stream: Stream,
}

impl Library {
    /// Turns a result code into an error with the library's own words.
    pub fn check(&self, result: c_int) -> Result<()> {
        if result != code::SUCCESS {
            bail!("{} (NCCL result {result})", self.last_error());
        }
        Ok(())
    }

    pub fn last_error(&self) -> String {
        // SAFETY: the result is a string that is never freed.
        unsafe { CStr::from_ptr((self.ncclGetLastError)(Comm(0))) }.to_string_lossy().into_owned()
    }

    /// The error of a communicator of allfold's, if it has failed.
    pub fn allfold_fault(comm: Comm) -> Option<String> {
        let mut state = code::SUCCESS;
        // SAFETY: it only stores its result.
        unsafe { nccl::ncclCommGetAsyncError(comm, &mut state) };
        (state != code::SUCCESS).then(|| Self::ALLFOLD.last_error())
    }

    /// How the last call on a communicator of allfold's was to run, if there has been one since this was last asked.
    pub fn allfold_choice(comm: Comm) -> Option<Choice> {
        nccl::inspect(comm, Communicator::take_last_choice)?
    }

    /// The host of each rank of a communicator of allfold's, and the transport between them.
    pub fn allfold_hosts(comm: Comm) -> (Vec<String>, Option<String>) {
        nccl::inspect(comm, Communicator::hosts_and_transport).unwrap_or_default()
    }

    /// As in "2.32.7".
    pub fn version(&self) -> Result<String> {
        let mut version = 0;
        // SAFETY: only stores its result.
        self.check(unsafe { (self.ncclGetVersion)(&mut version) })?;
        Ok(format!("{}.{}.{}", version / 10000, version / 100 % 100, version % 100))
    }

    /// Gives all workers the id that the one with `makes` makes.
    pub fn share_id(&self, bootstrap: &mut Bootstrap, makes: bool) -> Result<Id> {
        let mut id = Id([0; 128]);
        if makes {
            // SAFETY: only stores its result.
            self.check(unsafe { (self.ncclGetUniqueId)(&mut id) })?;
        }
        let offers = bootstrap.all_gather(makes.then(|| id.0.to_vec()))?;
        id.0.copy_from_slice(&offers.into_iter().flatten().next().context("no rank made an id")?);
        Ok(id)
    }

    /// Joins on the current GPU.
    pub fn join(&self, id: Id, rank: usize, ranks: usize) -> Result<Comm> {
        let mut comm = Comm(0);
        // SAFETY: only stores its result.
        self.check(unsafe { (self.ncclCommInitRank)(&mut comm, ranks as c_int, id, rank as c_int) })?;
        self.abort_on_failure(comm);
        Ok(comm)
    }

    /// Has the communicator aborted if this process must stop before it is destroyed.
    pub fn abort_on_failure(&self, comm: Comm) {
        let abort = self.ncclCommAbort;
        // SAFETY: `destroy` withdraws this first.
        crate::ranks::on_stop(comm.0, move || _ = unsafe { abort(comm) });
    }

    /// # Safety
    /// `comm` must be a communicator of this library.
    pub unsafe fn destroy(&self, comm: Comm) -> Result<()> {
        crate::ranks::withdraw(comm.0);
        // SAFETY: the caller vouches for the communicator.
        self.check(unsafe { (self.ncclCommDestroy)(comm) })
    }

    /// Memory on the current GPU that can become a window.
    pub fn allocate(&self, bytes: usize) -> Result<Buffer> {
        struct Owner(Library, usize);
        impl Drop for Owner {
            fn drop(&mut self) {
                // SAFETY: the memory is from this library.
                _ = unsafe { (self.0.ncclMemFree)(self.1 as To) };
            }
        }
        let mut start = std::ptr::null_mut();
        // SAFETY: only stores its result.
        self.check(unsafe { (self.ncclMemAlloc)(&mut start, bytes.max(1)) })?;
        Ok(Buffer::new(start as u64, bytes, Box::new(Owner(*self, start as usize))))
    }

    /// Makes the buffer a symmetric window, and gives what ends that.
    ///
    /// # Safety
    /// `comm` must be a communicator of this library until then.
    pub unsafe fn register(
        &self,
        comm: Comm,
        buffer: &Buffer,
    ) -> Result<impl FnOnce() -> Result<()> + use<>> {
        const SYMMETRIC: c_int = 1;
        let (library, start, mut window) = (*self, buffer.at(0).cast(), std::ptr::null_mut());
        // SAFETY: the caller vouches for the communicator.
        self.check(unsafe {
            (self.ncclCommWindowRegister)(comm, start, buffer.bytes(), &mut window, SYMMETRIC)
        })?;
        ensure!(!window.is_null(), "a library makes no windows here: NCCL_DEBUG=INFO says why");
        // SAFETY: as above.
        Ok(move || library.check(unsafe { (library.ncclCommWindowDeregister)(comm, window) }))
    }

    /// Makes the calls of `body` one group.
    pub fn group(&self, body: impl FnOnce() -> Result<()>) -> Result<()> {
        // SAFETY: takes no arguments.
        self.check(unsafe { (self.ncclGroupStart)() })?;
        // SAFETY: as above.
        body().and(self.check(unsafe { (self.ncclGroupEnd)() }))
    }

    /// Makes one rank's call for a case, with `op` as the operator.
    ///
    /// # Safety
    /// The endpoint must be of this library, and the buffers must hold the case until it has run.
    pub unsafe fn call(
        &self,
        case: &Case,
        op: c_int,
        at: Endpoint,
        input: *const u8,
        output: *mut u8,
    ) -> Result<()> {
        let Endpoint { comm, rank, stream } = at;
        let (from, to, count, kind) =
            (input.cast(), output.cast(), case.count, nccl::type_code(case.data_type));
        // SAFETY: the caller vouches for the arguments.
        unsafe {
            let collective = match case.operation {
                Operation::Collective(collective) => collective,
                Operation::Shift(distance) => {
                    let peer = |distance: usize| ((rank + distance) % case.ranks) as c_int;
                    return self.group(|| {
                        self.check((self.ncclSend)(from, count, kind, peer(distance), comm, stream))?;
                        self.check((self.ncclRecv)(
                            to,
                            count,
                            kind,
                            peer(case.ranks - distance % case.ranks),
                            comm,
                            stream,
                        ))
                    });
                }
            };
            let root = collective.root().unwrap_or(0) as c_int;
            self.check(match collective {
                Collective::AllReduce => (self.ncclAllReduce)(from, to, count, kind, op, comm, stream),
                Collective::Reduce(_) => (self.ncclReduce)(from, to, count, kind, op, root, comm, stream),
                Collective::Broadcast(_) => (self.ncclBroadcast)(from, to, count, kind, root, comm, stream),
                Collective::AllGather => (self.ncclAllGather)(from, to, count, kind, comm, stream),
                Collective::ReduceScatter => {
                    (self.ncclReduceScatter)(from, to, count, kind, op, comm, stream)
                }
                Collective::AllToAll => (self.ncclAlltoAll)(from, to, count, kind, comm, stream),
                Collective::Gather(_) => (self.ncclGather)(from, to, count, kind, root, comm, stream),
                Collective::Scatter(_) => (self.ncclScatter)(from, to, count, kind, root, comm, stream),
                // No other library has these.
                Collective::Scan => nccl::allfoldScan(from, to, count, kind, op, comm, stream),
                Collective::ExclusiveScan => {
                    nccl::allfoldExclusiveScan(from, to, count, kind, op, comm, stream)
                }
            })
        }
    }
}
