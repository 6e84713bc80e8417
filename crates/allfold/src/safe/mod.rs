//! Operations on buffers that know their length, their place and their owner.

mod buffers;
#[cfg(feature = "cudarc")]
mod cudarc;
mod element;
mod one_sided;
mod op;

pub use self::buffers::{Host, Input, Loan, Output, Stream};
pub use self::element::{Bool, Element};
pub use self::op::Op;
