//! What the benchmark and the tests share. Both reach a library through NCCL's C interface only, and
//! judge it by a reference that uses none of its arithmetic or plans.

mod allocations;
mod case;
mod library;
mod numbers;
pub mod ranks;
mod site;

pub use allocations::Counting;
pub use case::{Case, Operation, Operator};
pub use library::{Endpoint, Library};
pub use site::{Buffer, Site};

/// There must be at least one time.
pub fn median(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}
