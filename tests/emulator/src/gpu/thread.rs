//! A GPU thread: a coroutine that runs compiled kernel source, and stops at each request to the hardware.
//! twin/ptx.h holds the same definitions.

use std::mem::MaybeUninit;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicPtr, Ordering};

use corosensei::stack::StackPointer;
use corosensei::{Coroutine, CoroutineResult, Yielder};
use libloading::Library;

#[derive(Clone, Copy, Default)]
#[repr(C, align(16))]
pub struct Vector(pub [u64; 2]);

#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
#[expect(dead_code, reason = "the kernels make the values")]
pub enum Kind {
    Thread,
    Block,
    Row,
    Threads,
    Blocks,
    Memory,
    WarpAny,
    WarpRead,
    Barrier,
    Load,
    Store,
    Add,
    Fence,
    Trap,
    /// Its value says whether it is of float16, and whether of bfloat16.
    LoadSum,
    StoreAll,
    AliasFence,
    AwaitPredecessor,
    AdmitSuccessor,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Request {
    pub kind: Kind,
    /// Whether an access has system scope.
    pub system: bool,
    /// Whether it is an acquire or a release.
    pub orders: bool,
    /// Whether it is a store with which a wait only repeats itself.
    pub is_idle: bool,
    pub bytes: u8,
    /// Or the thread that is read, or the barrier's number.
    pub address: u64,
    /// For a barrier, the vote and the number of threads.
    pub value: Vector,
}

/// The running thread's. Only the engine runs threads.
static YIELDER: AtomicPtr<Yielder<Vector, Request>> = AtomicPtr::new(std::ptr::null_mut());

extern "C" fn ask(request: &Request) -> Vector {
    let yielder = YIELDER.load(Ordering::Relaxed);
    // SAFETY: a thread sets this whenever it gets to run, and its yielder lives as long as it does.
    let answer = unsafe { &*yielder }.suspend(*request);
    YIELDER.store(yielder, Ordering::Relaxed);
    answer
}

#[derive(Clone, Copy)]
pub struct Kernel {
    entry: unsafe extern "C" fn(*const Vector),
    pub argument_bytes: usize,
}

impl Kernel {
    pub fn find(name: &str) -> Option<Self> {
        // SAFETY: the build script made the library from twin/, which gives the symbols these types.
        static LIBRARY: LazyLock<Library> = LazyLock::new(|| unsafe {
            let library = Library::new(env!("KERNEL_LIBRARY")).expect("the build script made it");
            let hook = library.get::<*mut extern "C" fn(&Request) -> Vector>(b"emulator_ask");
            hook.expect("the twin defines it").write(ask);
            library
        });
        // SAFETY: as above.
        unsafe {
            let argument_bytes = **LIBRARY.get::<*const usize>(format!("{name}_bytes").as_bytes()).ok()?;
            Some(Self { entry: *LIBRARY.get(name.as_bytes()).ok()?, argument_bytes })
        }
    }
}

/// It has no guard page, since a process may have more threads than mappings. Kernels do not recurse.
pub struct Stack(Box<[MaybeUninit<Vector>]>);

// SAFETY: the memory is aligned, is the stack's alone, and is many times what a kernel needs.
unsafe impl corosensei::stack::Stack for Stack {
    fn base(&self) -> StackPointer {
        StackPointer::new(self.0.as_ptr_range().end as usize).expect("not null")
    }

    fn limit(&self) -> StackPointer {
        StackPointer::new(self.0.as_ptr() as usize).expect("not null")
    }
}

/// Stacks that threads have left.
pub type Stacks = Vec<Stack>;

pub struct Thread(Option<Coroutine<Vector, Request, (), Stack>>);

impl Thread {
    /// # Safety
    /// The argument must be the kernel's, and outlive the thread.
    pub unsafe fn new(kernel: Kernel, argument: *const Vector, stacks: &mut Stacks) -> Self {
        let stack = stacks.pop().unwrap_or_else(|| Stack(Box::new_uninit_slice(2000)));
        Self(Some(Coroutine::with_stack(stack, move |yielder: &Yielder<_, _>, _| {
            YIELDER.store(std::ptr::from_ref(yielder).cast_mut(), Ordering::Relaxed);
            // SAFETY: the caller vouches for the argument.
            unsafe { (kernel.entry)(argument) }
        })))
    }

    /// Answers the last request, and runs until the next. `None` if the thread has ended.
    pub fn resume(&mut self, answer: Vector, stacks: &mut Stacks) -> Option<Request> {
        match self.0.as_mut()?.resume(answer) {
            CoroutineResult::Yield(request) => Some(request),
            CoroutineResult::Return(()) => {
                stacks.extend(self.0.take().map(Coroutine::into_stack));
                None
            }
        }
    }
}
