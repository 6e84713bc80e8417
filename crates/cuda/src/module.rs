//! Loading and launching kernels.

use std::ffi::CString;

use crate::driver::{Result, call, driver_version, fetch};
use crate::sys::{self, Handle, LaunchAttribute, LaunchConfig};
use crate::{Context, Stream};

/// Loaded code. It stays until its context ends, because unloading waits for running kernels.
#[derive(Clone, Copy)]
pub struct Module {
    handle: Handle,
    context: Context,
}

impl Module {
    /// # Safety
    /// `image` must be a fat binary, cubin or terminated PTX. A kernel from PTX for sm_90 or later must wait for the
    /// kernel before it on the stream, with `griddepcontrol.wait`.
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
        let handle = unsafe { fetch!(cuModuleGetFunction(self.handle, name.as_ptr())) }?;
        // SAFETY: only stores its result.
        let source: i32 = unsafe { fetch!(cuFuncGetAttribute(sys::CU_FUNC_ATTRIBUTE_PTX_VERSION, handle)) }?;
        // Older drivers cannot capture an early start.
        Ok(Function {
            handle,
            is_remote: source >= 90,
            starts_early: source >= 90 && driver_version()? >= 12030,
        })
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
pub struct Function {
    handle: Handle,
    /// Whether it runs in the memory-sync domain for remote traffic. The fences of the user's kernels then do not wait for its writes to peers.
    is_remote: bool,
    /// Whether it may be launched before the kernel ahead of it has ended.
    starts_early: bool,
}

impl Function {
    /// # Safety
    /// The kernel's context must be current, `T` must be its argument, and it must be sound to run on it.
    pub unsafe fn launch<T>(self, shape: Shape, stream: Stream, argument: &T) -> Result<()> {
        // SAFETY: the caller vouches for everything.
        unsafe { self.launch_recording(shape, stream, None, argument) }
    }

    /// Likewise, and records a `cudaEvent_t` once all blocks have started. That needs CUDA 12.3.
    ///
    /// # Safety
    /// As for [`Self::launch`]. The event must be alive, and keep no time.
    pub unsafe fn launch_recording<T>(
        self,
        shape: Shape,
        stream: Stream,
        event: Option<usize>,
        argument: &T,
    ) -> Result<()> {
        let attribute = |id, value| LaunchAttribute { id, value: [value, 0, 0, 0, 0, 0, 0, 0] };
        let (mut attributes, mut count) = ([0; 3].map(|_| attribute(0, 0)), 0);
        for (id, value) in [
            (
                sys::CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN,
                self.is_remote.then_some(sys::CU_LAUNCH_MEM_SYNC_DOMAIN_REMOTE),
            ),
            (sys::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, self.starts_early.then_some(1)),
            (sys::CU_LAUNCH_ATTRIBUTE_LAUNCH_COMPLETION_EVENT, event.map(|it| it as u64)),
        ] {
            if let Some(value) = value {
                (attributes[count], count) = (attribute(id, value), count + 1);
            }
        }
        let arguments = [std::ptr::from_ref(argument).cast()];
        let config = LaunchConfig {
            dimensions: [shape.blocks, shape.rows, 1, shape.threads, 1, 1, shape.shared_bytes]
                .map(|it| it as u32),
            stream: stream.0,
            attributes: attributes.as_ptr(),
            attribute_count: count as u32,
        };
        // SAFETY: the caller vouches for the kernel, and the driver copies the argument before it returns.
        unsafe { call!(cuLaunchKernelEx(&config, self.handle, arguments.as_ptr(), std::ptr::null())) }
    }
}
