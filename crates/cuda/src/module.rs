//! Loading and launching kernels.

use std::ffi::CString;

use crate::driver::{Handle, Result, call, fetch};
use crate::{Context, Stream};

/// Loaded code. It stays until its context ends, because unloading waits for running kernels.
#[derive(Clone, Copy)]
pub struct Module {
    handle: Handle,
    context: Context,
}

impl Module {
    /// # Safety
    /// `image` must be a fat binary, cubin or terminated PTX.
    pub unsafe fn load(context: Context, image: &'static [u8]) -> Result<Self> {
        let _entered = context.enter()?;
        // SAFETY: the caller vouches for the image.
        Ok(Self { handle: unsafe { fetch!(cuModuleLoadData(image.as_ptr())) }?, context })
    }

    /// Finds a kernel. Under lazy loading this is also what loads it.
    pub fn function(self, name: &str) -> Result<Function> {
        let name = CString::new(name).expect("a kernel's name has no zero");
        let _entered = self.context.enter()?;
        // SAFETY: the module is loaded and the name is terminated.
        unsafe { fetch!(cuModuleGetFunction(self.handle, name.as_ptr())) }.map(Function)
    }
}

/// The size of a launch.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// Blocks in each row of the grid.
    pub blocks: usize,
    pub rows: usize,
    pub threads: usize,
    pub shared_bytes: usize,
}

/// A kernel with one argument.
#[derive(Clone, Copy)]
pub struct Function(Handle);

impl Function {
    /// # Safety
    /// The kernel's context must be current, `T` must be its argument, and it must be sound to run on it.
    pub unsafe fn launch<T>(self, shape: Shape, stream: Stream, argument: &T) -> Result<()> {
        let arguments = [std::ptr::from_ref(argument).cast()];
        let [blocks, rows, threads, shared] =
            [shape.blocks, shape.rows, shape.threads, shape.shared_bytes].map(|number| number as u32);
        // SAFETY: the caller vouches for the kernel, and the driver copies the argument before it returns.
        unsafe {
            call!(cuLaunchKernel(
                self.0,
                blocks,
                rows,
                1,
                threads,
                1,
                1,
                shared,
                stream.0,
                arguments.as_ptr(),
                std::ptr::null()
            ))
        }
    }
}
