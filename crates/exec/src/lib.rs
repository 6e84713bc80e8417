//! Runs plans, on a CUDA stream or on the CPU.
//!
//! A plan is compiled once into a [`Program`]. Each call binds one to buffers, which makes a [`Task`].
//! Both executors cut a task into the same slices and speak the same links, so they can be peers.

mod all_pairs;
mod arithmetic;
mod barriers;
mod code;
pub mod cpu;
pub mod gpu;
mod norm;
mod program;
mod ring;
mod task;

pub use all_pairs::AllPairs;
pub use arithmetic::{Arithmetic, DataType, Reduction};
pub use norm::Norm;
pub use program::Program;
pub use task::{Partition, Task};
