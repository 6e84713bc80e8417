//! The element types and their arithmetic, bit for bit as in `kernels/cuda/elements.cuh`.

use half::{bf16, f16};

/// What is accumulated.
pub(super) trait Value: Copy + Default {
    fn add(self, other: Self) -> Self;
    fn multiply(self, other: Self) -> Self;
    fn lesser(self, other: Self) -> Self;
    fn greater(self, other: Self) -> Self;
    /// The part of an average that is done to each input.
    fn weigh(self, scalar: u64) -> Self;
    /// The part of an average that is done to the sum.
    fn divide(self, scalar: u64) -> Self;
}

/// What is stored.
pub(super) trait Element: Copy {
    type Value: Value;
    fn decode(self) -> Self::Value;
    fn encode(value: Self::Value) -> Self;
}

macro_rules! integers {
    ($($type:ty as $wide:ty),*) => {$(
        impl Value for $type {
            fn add(self, other: Self) -> Self { self.wrapping_add(other) }
            fn multiply(self, other: Self) -> Self { self.wrapping_mul(other) }
            fn lesser(self, other: Self) -> Self { self.min(other) }
            fn greater(self, other: Self) -> Self { self.max(other) }
            fn weigh(self, _: u64) -> Self { self }
            fn divide(self, ranks: u64) -> Self { (self as $wide / ranks as $wide) as Self }
        }
    )*};
}
integers!(i8 as i32, u8 as u32, i32 as i32, u32 as u32, i64 as i64, u64 as u64);

// `min` and `max` of the standard library leave the order of -0 and +0 open.
macro_rules! floats {
    ($($type:ty),*) => {$(
        impl Value for $type {
            fn add(self, other: Self) -> Self { self + other }
            fn multiply(self, other: Self) -> Self { self * other }
            fn lesser(self, other: Self) -> Self {
                if self == other { Self::from_bits(self.to_bits() | other.to_bits()) }
                else if self < other || other.is_nan() { self } else { other }
            }
            fn greater(self, other: Self) -> Self { -(-self).lesser(-other) }
            fn weigh(self, weight: u64) -> Self { self * Self::from_bits(weight as _) }
            fn divide(self, _: u64) -> Self { self }
        }
    )*};
}
floats!(f32, f64);

impl<T: Value> Element for T {
    type Value = T;

    fn decode(self) -> T {
        self
    }

    fn encode(value: T) -> T {
        value
    }
}

macro_rules! halves {
    ($($type:ty),*) => {$(
        impl Element for $type {
            type Value = f32;
            fn decode(self) -> f32 { self.to_f32() }
            fn encode(value: f32) -> Self { Self::from_f32(value) }
        }
    )*};
}
halves!(f16, bf16);

/// e4m3 (no infinities) or e5m2. Encoding saturates at the largest finite value.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Float8<const MANTISSA: u32>(u8);

impl<const MANTISSA: u32> Element for Float8<MANTISSA> {
    type Value = f32;

    fn decode(self) -> f32 {
        let bits = u16::from(self.0);
        match MANTISSA {
            2 => f16::from_bits(bits << 8).to_f32(),
            _ if bits & 0x7f == 0x7f => f32::NAN,
            _ => f16::from_bits((bits & 0x80) << 8 | (bits & 0x7f) << 7).to_f32() * 256.0,
        }
    }

    fn encode(value: f32) -> Self {
        let (bias, largest) = if MANTISSA == 3 { (7, 0x7e) } else { (15, 0x7b) };
        let (magnitude, dropped) = (value.abs().to_bits(), 23 - MANTISSA);
        let rounded = if magnitude < (128 - bias) << 23 {
            // A float this large has the fp8 subnormal as its last place, so adding it rounds.
            let rounder = (127 + 24 - bias - MANTISSA) << 23;
            (value.abs() + f32::from_bits(rounder)).to_bits() - rounder
        } else {
            let nearest_even = (magnitude + (1 << (dropped - 1)) - 1 + (magnitude >> dropped & 1)) >> dropped;
            nearest_even - ((127 - bias) << MANTISSA)
        };
        Self(if value.is_nan() { 0x7f } else { (value.to_bits() >> 24 & 0x80 | rounded.min(largest)) as u8 })
    }
}
