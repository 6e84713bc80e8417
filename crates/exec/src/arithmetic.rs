//! Element types and reductions, and the form in which the executors take them.

use allfold_kernels::{IS_BFLOAT, IS_SIGNED, Operator, Scaling};
use allfold_transports::net::collnet::Summand;

/// The type of a buffer's elements. Those that NCCL has come first, in its order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DataType {
    /// `i8`.
    I8,
    /// `u8`.
    U8,
    /// `i32`.
    I32,
    /// `u32`.
    U32,
    /// `i64`.
    I64,
    /// `u64`.
    U64,
    /// IEEE's 16-bit float.
    F16,
    /// `f32`.
    F32,
    /// `f64`.
    F64,
    /// The upper half of an `f32`.
    Bf16,
    /// 8-bit float with 4 bits of exponent and no infinities.
    F8E4M3,
    /// 8-bit float with 5 bits of exponent.
    F8E5M2,
    /// `i16`.
    I16,
    /// `u16`.
    U16,
}

impl DataType {
    /// The bytes of one element.
    pub fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 | Self::F8E4M3 | Self::F8E5M2 => 1,
            Self::I16 | Self::U16 | Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }

    /// As in [`allfold_kernels::Task::element`].
    pub(crate) fn code(self) -> u8 {
        let kind = match self {
            Self::I8 | Self::I16 | Self::I32 | Self::I64 => IS_SIGNED,
            Self::Bf16 => IS_BFLOAT,
            _ => 0,
        };
        8 * self.size() as u8 + kind
    }
}

/// How the ranks' elements combine.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Reduction {
    /// Integers wrap.
    #[default]
    Sum,
    /// Integers wrap.
    Product,
    /// A NaN loses to a number.
    Min,
    /// A NaN loses to a number.
    Max,
    /// Integers round toward zero.
    Average,
    /// A sum to which this rank gives its input times the element with these bits.
    ScaledSum(u64),
    /// Like `ScaledSum`, with the element read from this address when the call runs.
    ScaledSumAt(u64),
}

/// A reduction on one type among a number of ranks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Arithmetic {
    pub(crate) data_type: DataType,
    pub(crate) operator: Operator,
    pub(crate) scaling: Scaling,
    pub(crate) scalar: u64,
}

impl Arithmetic {
    pub fn new(data_type: DataType, reduction: Reduction, ranks: usize) -> Self {
        use DataType::*;
        let (operator, scaling, scalar) = match reduction {
            Reduction::Sum => (Operator::Sum, Scaling::None, 0),
            Reduction::Product => (Operator::Product, Scaling::None, 0),
            Reduction::Min => (Operator::Min, Scaling::None, 0),
            Reduction::Max => (Operator::Max, Scaling::None, 0),
            Reduction::ScaledSum(bits) => (Operator::Sum, Scaling::Immediate, bits),
            Reduction::ScaledSumAt(address) => (Operator::Sum, Scaling::Indirect, address),
            Reduction::Average => {
                let scalar = match data_type {
                    I8 | U8 | I16 | U16 | I32 | U32 | I64 | U64 => ranks as u64,
                    F64 => (1.0 / ranks as f64).to_bits(),
                    F16 | F32 | Bf16 | F8E4M3 | F8E5M2 => (1.0 / ranks as f32).to_bits().into(),
                };
                (Operator::Sum, Scaling::Average, scalar)
            }
        };
        Self { data_type, operator, scaling, scalar }
    }

    pub(crate) fn is_plain_sum(&self) -> bool {
        self.operator == Operator::Sum && self.scaling == Scaling::None
    }

    /// Its type, if it is a sum that a switch may offer.
    pub fn summand(&self) -> Option<Summand> {
        match self.data_type {
            _ if !self.is_plain_sum() => None,
            DataType::F32 => Some(Summand::F32),
            DataType::F16 => Some(Summand::F16),
            DataType::Bf16 => Some(Summand::Bf16),
            _ => None,
        }
    }

    /// Whether it divides every contribution by their number before it adds them.
    pub fn averages_floats(&self) -> bool {
        use DataType::*;
        self.scaling == Scaling::Average && matches!(self.data_type, F16 | F32 | F64 | Bf16 | F8E4M3 | F8E5M2)
    }

    /// Whether a rank's input is multiplied as it is read, even by a step that only copies.
    pub fn scales_input(&self) -> bool {
        matches!(self.scaling, Scaling::Immediate | Scaling::Indirect)
    }
}
