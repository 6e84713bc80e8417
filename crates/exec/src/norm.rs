//! The epilogue of a fused all-reduce.

use allfold_kernels::Protocol;

use crate::{DataType, Partition};

/// It adds a residual to the sums, leaves that in the residual, and puts its RMSNorm in place of the sums.
#[derive(Clone, Copy, Debug)]
pub struct Norm {
    pub residual: u64,
    pub weight: u64,
    /// The elements of a row.
    pub width: usize,
    pub epsilon: f32,
}

impl Norm {
    pub const TYPES: [DataType; 3] = [DataType::F32, DataType::F16, DataType::Bf16];
    /// A kernel counts a row's bytes in 31 bits.
    pub const MAX_WIDTH: usize = 1 << 28;

    /// Whether one kernel can make both this and a one-shot sum in LL that is cut so.
    pub fn joins(&self, data_type: DataType, partition: Partition) -> bool {
        partition.is_short() && (self.width * data_type.size()).is_multiple_of(Protocol::Ll.unit_payload())
    }
}
