//! Ways to move chunks that several algorithms share.

pub(crate) mod all_pairs;
pub(crate) mod chain;
pub(crate) mod forest;
pub(crate) mod hypercube;
pub(crate) mod rails;
