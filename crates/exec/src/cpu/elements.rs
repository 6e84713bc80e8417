//! The element types and their arithmetic, bit for bit as in `kernels/cuda/elements.cuh`.
//!
//! Conversions use only selections and plain arithmetic, so that the loops around them vectorise.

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
            #[inline(always)]
            fn add(self, other: Self) -> Self { self.wrapping_add(other) }
            #[inline(always)]
            fn multiply(self, other: Self) -> Self { self.wrapping_mul(other) }
            #[inline(always)]
            fn lesser(self, other: Self) -> Self { self.min(other) }
            #[inline(always)]
            fn greater(self, other: Self) -> Self { self.max(other) }
            #[inline(always)]
            fn weigh(self, _: u64) -> Self { self }
            #[inline(always)]
            fn divide(self, ranks: u64) -> Self { (self as $wide / ranks as $wide) as Self }
        }
    )*};
}
integers!(i8 as i32, u8 as u32, i16 as i32, u16 as u32, i32 as i32, u32 as u32, i64 as i64, u64 as u64);

// `min` and `max` of the standard library leave the order of -0 and +0 open.
macro_rules! floats {
    ($($type:ty),*) => {$(
        impl Value for $type {
            #[inline(always)]
            fn add(self, other: Self) -> Self { self + other }
            #[inline(always)]
            fn multiply(self, other: Self) -> Self { self * other }
            #[inline(always)]
            fn lesser(self, other: Self) -> Self {
                if self == other { Self::from_bits(self.to_bits() | other.to_bits()) }
                else if self < other || other.is_nan() { self } else { other }
            }
            #[inline(always)]
            fn greater(self, other: Self) -> Self { -(-self).lesser(-other) }
            #[inline(always)]
            fn weigh(self, weight: u64) -> Self { self * Self::from_bits(weight as _) }
            #[inline(always)]
            fn divide(self, _: u64) -> Self { self }
        }
    )*};
}
floats!(f32, f64);

impl<T: Value> Element for T {
    type Value = T;

    #[inline(always)]
    fn decode(self) -> T {
        self
    }

    #[inline(always)]
    fn encode(value: T) -> T {
        value
    }
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Brain16(u16);

impl Element for Brain16 {
    type Value = f32;

    #[inline(always)]
    fn decode(self) -> f32 {
        f32::from_bits(u32::from(self.0) << 16)
    }

    #[inline(always)]
    fn encode(value: f32) -> Self {
        Self(if value.is_nan() { 0x7fff } else { nearest_even(value.to_bits(), 16) as u16 })
    }
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Float16(u16);

impl Element for Float16 {
    type Value = f32;

    #[inline(always)]
    fn decode(self) -> f32 {
        const REBIAS: u32 = (127 - 15) << 23;
        let (sign, magnitude) = (u32::from(self.0 & 0x8000) << 16, u32::from(self.0 & 0x7fff));
        let subnormal = (magnitude as i32 as f32 / (1 << 24) as f32).to_bits();
        let normal = (magnitude << 13) + if magnitude >= 0x7c00 { 2 * REBIAS } else { REBIAS };
        f32::from_bits(sign | if magnitude < 0x400 { subnormal } else { normal })
    }

    #[inline(always)]
    fn encode(value: f32) -> Self {
        let bits = value.to_bits() >> 16 & 0x8000 | narrow(value, 10, 15).min(0x7c00);
        Self(if value.is_nan() { 0x7fff } else { bits as u16 })
    }
}

#[inline(always)]
fn nearest_even(bits: u32, dropped: u32) -> u32 {
    bits.wrapping_add((1 << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped
}

/// The magnitude in a smaller format whose exponent has no upper end.
#[inline(always)]
fn narrow(value: f32, mantissa: u32, bias: u32) -> u32 {
    // A float this large has the format's subnormal as its last place, so adding it rounds.
    let rounder = (127 + 24 - bias - mantissa) << 23;
    let subnormal = (value.abs() + f32::from_bits(rounder)).to_bits().wrapping_sub(rounder);
    let normal = nearest_even(value.abs().to_bits(), 23 - mantissa).wrapping_sub((127 - bias) << mantissa);
    if value.abs().to_bits() < (128 - bias) << 23 { subnormal } else { normal }
}

/// e4m3 (no infinities) or e5m2. Encoding saturates at the largest finite value.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Float8<const MANTISSA: u32>(u8);

impl<const MANTISSA: u32> Element for Float8<MANTISSA> {
    type Value = f32;

    #[inline(always)]
    fn decode(self) -> f32 {
        let bits = u16::from(self.0);
        match MANTISSA {
            2 => Float16(bits << 8).decode(),
            _ => {
                let nan = if bits & 0x7f == 0x7f { 0x7e00 } else { 0 };
                Float16((bits & 0x80) << 8 | (bits & 0x7f) << 7 | nan).decode() * 256.0
            }
        }
    }

    #[inline(always)]
    fn encode(value: f32) -> Self {
        let (bias, largest) = if MANTISSA == 3 { (7, 0x7e) } else { (15, 0x7b) };
        let bits = value.to_bits() >> 24 & 0x80 | narrow(value, MANTISSA, bias).min(largest);
        Self(if value.is_nan() { 0x7f } else { bits as u8 })
    }
}

#[cfg(test)]
mod tests {
    use half::{bf16, f16};

    use super::*;

    fn same(a: f32, b: f32) -> bool {
        a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan())
    }

    #[test]
    fn halves_convert_as_the_half_crate_does() {
        for bits in 0..=u16::MAX {
            assert!(same(Float16(bits).decode(), f16::from_bits(bits).to_f32()), "{bits:#x}");
            assert!(same(Brain16(bits).decode(), bf16::from_bits(bits).to_f32()), "{bits:#x}");
        }
        // Every tie, and the floats on both sides of it.
        for bits in (0..1 << 20).flat_map(|high: u32| [0, 1, 0xfff].map(|low| high << 12 | low)) {
            let value = f32::from_bits(bits);
            assert!(same(Float16::encode(value).decode(), f16::from_f32(value).to_f32()), "{value:e}");
            assert!(same(Brain16::encode(value).decode(), bf16::from_f32(value).to_f32()), "{value:e}");
        }
    }
}
