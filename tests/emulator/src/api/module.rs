//! Loading and launching kernels. The image is not read: kernels are found by name among the host's twins.

use std::ffi::{CStr, c_char, c_void};
use std::sync::Arc;

use crate::driver::SUBMITTED;
use crate::gpu::block::{Grid, WARP};
use crate::gpu::thread::{Kernel, Vector};
use crate::handles::Handle;
use crate::objects::Function;
use crate::queue::Work;

/// A `CUlaunchConfig`.
#[repr(C)]
pub struct Config {
    pub dimensions: [u32; 7],
    pub stream: Handle,
    pub attributes: *const [u64; 9],
    pub attribute_count: u32,
}

impl Config {
    /// The start of its value.
    fn attribute(&self, id: u32) -> Option<u64> {
        // SAFETY: the caller gives that many.
        let mut attributes = (0..self.attribute_count as usize).map(|at| unsafe { *self.attributes.add(at) });
        attributes.find(|it| it[0] as u32 == id).map(|it| it[1])
    }
}

/// The other attributes only make kernels faster.
const PROGRAMMATIC_STREAM_SERIALIZATION: u32 = 6;
const LAUNCH_COMPLETION_EVENT: u32 = 12;

calls! {
    fn cuModuleLoadData(call, module: &mut Handle, _image: *const u8) {
        call.drain();
        let gpu = call.current();
        *module = call.modules.add(gpu);
    }

    fn cuModuleGetFunction(call, function: &mut Handle, module: Handle, name: *const c_char) {
        const NOT_FOUND: u32 = 500;
        let gpu = *call.modules.at(module);
        call.demand_current(gpu, "module");
        // Under lazy loading, this is what loads.
        call.drain();
        // SAFETY: the caller gives a string.
        let kernel = Kernel::find(&unsafe { CStr::from_ptr(name) }.to_string_lossy()).ok_or(NOT_FOUND)?;
        *function = call.functions.add(Function { gpu, kernel });
    }

    fn cuFuncGetAttribute(call, value: &mut i32, attribute: u32, function: Handle) {
        const PTX_VERSION: u32 = 5;
        demand!(attribute == PTX_VERSION, "only the version of the PTX is emulated");
        call.functions.at(function);
        *value = 90;
    }

    fn cuLaunchKernelEx(call, config: &Config, function: Handle, arguments: &*const u8, _extra: *const c_void) {
        let Config { dimensions: [blocks, rows, layers, threads, block_rows, block_layers, shared_bytes], stream, .. } = *config;
        let Function { gpu, kernel } = *call.functions.at(function);
        call.demand_current(gpu, "kernel");
        let [blocks, rows, threads, shared_bytes] = [blocks, rows, threads, shared_bytes].map(|it| it as usize);
        demand!(
            blocks * rows > 0 && (1..=512).contains(&threads) && shared_bytes <= 48 << 10,
            "{blocks} by {rows} blocks of {threads} threads and {shared_bytes} bytes cannot be launched"
        );
        demand!(
            [layers, block_rows, block_layers] == [1; 3] && threads.is_multiple_of(WARP),
            "only flat blocks of whole warps are emulated"
        );
        let mut argument = vec![Vector::default(); kernel.argument_bytes.div_ceil(16)];
        // SAFETY: the caller gives the kernel's argument.
        unsafe { arguments.copy_to(argument.as_mut_ptr().cast(), kernel.argument_bytes) };
        let launch_completion = config.attribute(LAUNCH_COMPLETION_EVENT).map(|event| {
            demand!(call.stream(stream).capture.is_none(), "a launch completion event in a capture is not emulated");
            call.hold_for_drain(gpu);
            SUBMITTED.notify_one();
            let ticket = call.queue.reserve(gpu);
            let event = call.events.at(event as Handle);
            (event.work, event.capture) = (ticket, None);
            ticket
        });
        let starts_early = config.attribute(PROGRAMMATIC_STREAM_SERIALIZATION) == Some(1);
        let grid = Grid { kernel, argument, blocks, rows, threads, shared_bytes, launch_completion, starts_early };
        call.enqueue(stream, Work::Kernel(Arc::new(grid)));
    }
}
