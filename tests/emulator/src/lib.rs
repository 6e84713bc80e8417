//! An emulated CUDA driver and NVML, for tests only. docs/testing.md says what it models.
//!
//! The unchanged library loads it as `libcuda.so.1` and `libnvidia-ml.so.1`. It runs the real kernel source
//! on the CPU. What the driver's documentation forbids is a fault, which ends the process with a message:
//! an error code could be ignored. Failures that a correct program meets get the driver's code.

#![allow(non_snake_case, clippy::missing_safety_doc, clippy::too_many_arguments)]

/// Ends the process.
macro_rules! fault {
    ($($text:tt)*) => {{
        eprintln!("emulated CUDA: {}", format_args!($($text)*));
        std::process::exit(70)
    }};
}

/// A fault unless a condition holds.
macro_rules! demand {
    ($condition:expr, $($text:tt)*) => {
        if !$condition {
            fault!($($text)*)
        }
    };
}

#[macro_use]
mod driver;
mod engine;
mod handles;
mod machine;
mod memory;
mod multicast;
mod objects;
mod queue;

mod api {
    pub mod context;
    pub mod graph;
    pub mod memory;
    pub mod module;
    pub mod multicast;
    pub mod nvml;
    pub mod stream;
}

mod gpu {
    pub mod block;
    pub mod thread;
    pub mod view;
}

pub use api::context::*;
pub use api::graph::*;
pub use api::memory::*;
pub use api::module::*;
pub use api::multicast::*;
pub use api::stream::*;
pub use machine::{Link, Machine, Refusal};
