//! NCCL's plugins: how they are found, and their tables of functions. This crate knows no plan and no link.

mod library;
mod logger;
pub mod net;
pub mod profiler;
pub mod tuner;

use std::ffi::{CStr, c_char, c_int};
use std::io;

pub use library::Wanted;

/// What a plugin is told of its communicator.
#[derive(Clone, Copy)]
pub struct Job {
    /// The same on all ranks. It tells nothing of the job's secret.
    pub id: u64,
    pub rank: usize,
    pub ranks: usize,
    pub hosts: usize,
}

/// # Safety
/// The pointer must be null or a string.
unsafe fn text(pointer: *const c_char) -> String {
    let pointer = if pointer.is_null() { c"".as_ptr() } else { pointer };
    // SAFETY: the caller vouches for the string.
    unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into()
}

fn check(function: &str, result: c_int) -> io::Result<()> {
    let causes = [
        "a CUDA error",
        "a system error",
        "an internal error",
        "a bad argument",
        "bad usage",
        "a remote error",
    ];
    let cause = causes.get((result as usize).wrapping_sub(1)).unwrap_or(&"an unknown error");
    if result == 0 {
        Ok(())
    } else {
        Err(io::Error::other(format!("the plugin's {function} failed with {cause}")))
    }
}

/// The type of a function in a plugin's table.
macro_rules! function {
    ($($argument:ty),*) => { Option<unsafe extern "C" fn($($argument),*) -> c_int> };
}
pub(crate) use function;

/// Calls a function of a plugin's table, which may be null.
macro_rules! call {
    ($table:expr => $name:ident($($argument:expr),*)) => {
        match $table.$name {
            Some(function) => $crate::check(stringify!($name), function($($argument),*)),
            None => Err(std::io::Error::other(concat!("the plugin has no ", stringify!($name)))),
        }
    };
}
pub(crate) use call;

/// Asserts offsets that a C compiler gives for NVIDIA's published definitions.
#[cfg(test)]
macro_rules! assert_offsets {
    ($type:ty: $($field:ident $offset:literal),*) => {
        $(assert_eq!(std::mem::offset_of!($type, $field), $offset, "{}", stringify!($type, $field));)*
    };
}
#[cfg(test)]
pub(crate) use assert_offsets;

/// A form holds from the version in its name until the next form's.
macro_rules! forms {
    ($($name:ident { $($version:ident($($argument:ty),*))* })*) => {$(
        #[repr(C)]
        pub union $name { $(pub $version: function!($($argument),*)),* }
    )*};
}

use forms;
