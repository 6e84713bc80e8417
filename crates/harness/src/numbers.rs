//! The element types as plain arithmetic: slow, and written from the formats' definitions.

use allfold::DataType;

/// A binary floating-point format narrower than f64.
#[derive(Clone, Copy)]
struct Format {
    exponent: u32,
    mantissa: u32,
    /// Without them, the top exponent holds numbers and one NaN.
    has_infinities: bool,
    saturates: bool,
}

impl Format {
    fn of(data_type: DataType) -> Option<Self> {
        let (exponent, mantissa) = match data_type {
            DataType::F32 => (8, 23),
            DataType::F16 => (5, 10),
            DataType::Bf16 => (8, 7),
            DataType::F8E4M3 => (4, 3),
            DataType::F8E5M2 => (5, 2),
            _ => return None,
        };
        Some(Self { exponent, mantissa, has_infinities: exponent != 4, saturates: data_type.size() == 1 })
    }

    fn sign(self) -> u64 {
        1 << (self.exponent + self.mantissa)
    }

    /// The bits of the largest finite value.
    fn largest(self) -> u64 {
        self.sign() - 1 - if self.has_infinities { 1 << self.mantissa } else { 1 }
    }

    /// The distance between neighbours with this exponent field.
    fn step(self, field: u64) -> f64 {
        let bias = (1 << (self.exponent - 1)) - 1;
        2f64.powi(field.max(1) as i32 - bias - self.mantissa as i32)
    }

    fn decode(self, bits: u64) -> f64 {
        let magnitude = bits % self.sign();
        let field = magnitude >> self.mantissa;
        let value = match magnitude.saturating_sub(self.largest()) {
            0 => (magnitude - (field.saturating_sub(1) << self.mantissa)) as f64 * self.step(field),
            1 if self.has_infinities => f64::INFINITY,
            _ => f64::NAN,
        };
        if bits >= self.sign() { -value } else { value }
    }

    fn encode(self, value: f64) -> u64 {
        if value.is_nan() {
            return self.sign() - 1;
        }
        let bias = (1 << (self.exponent - 1)) - 1;
        let field = ((value.abs().to_bits() >> 52) + bias).saturating_sub(1023).clamp(1, 1 << self.exponent);
        let steps = (value.abs() / self.step(field)).round_ties_even() as u64;
        let magnitude = steps.saturating_add((field - 1) << self.mantissa);
        magnitude.min(self.largest() + u64::from(!self.saturates))
            + if value.is_sign_negative() { self.sign() } else { 0 }
    }
}

pub fn is_float(data_type: DataType) -> bool {
    data_type == DataType::F64 || Format::of(data_type).is_some()
}

pub fn to_float(data_type: DataType, bits: u64) -> f64 {
    Format::of(data_type).map_or(f64::from_bits(bits), |format| format.decode(bits))
}

/// Rounds to nearest even.
pub fn from_float(data_type: DataType, value: f64) -> u64 {
    Format::of(data_type).map_or(value.to_bits(), |format| format.encode(value))
}

/// The distance from 1 to the next float.
pub fn epsilon(data_type: DataType) -> f64 {
    Format::of(data_type).map_or(f64::EPSILON, |format| 0.5f64.powi(format.mantissa as i32))
}

/// Takes the type's width of `bits`.
pub fn to_integer(data_type: DataType, bits: u64) -> i128 {
    let unused = 64 - 8 * data_type.size();
    match data_type {
        DataType::I8 | DataType::I16 | DataType::I32 | DataType::I64 => {
            ((bits << unused) as i64 >> unused).into()
        }
        _ => (bits << unused >> unused).into(),
    }
}

#[cfg(test)]
mod tests {
    use half::{bf16, f16};

    use super::*;

    #[test]
    fn sixteen_bit_floats_agree_with_the_half_crate() {
        for bits in 0..=u16::MAX {
            for (data_type, value) in [
                (DataType::F16, f16::from_bits(bits).to_f64()),
                (DataType::Bf16, bf16::from_bits(bits).to_f64()),
            ] {
                let decoded = to_float(data_type, bits.into());
                assert!(decoded.to_bits() == value.to_bits() || (decoded.is_nan() && value.is_nan()));
            }
            for between in [0, 0x0fff, 0x1000, 0x3000, 0x8000, 0x8001]
                .map(|low| f32::from_bits(u32::from(bits) << 16 | low))
            {
                if !between.is_nan() {
                    assert_eq!(
                        from_float(DataType::F16, between.into()),
                        u64::from(f16::from_f32(between).to_bits())
                    );
                    assert_eq!(
                        from_float(DataType::Bf16, between.into()),
                        u64::from(bf16::from_f32(between).to_bits())
                    );
                }
            }
        }
    }

    #[test]
    fn eight_bit_floats_saturate_at_their_published_limits() {
        for (data_type, largest, least) in [(DataType::F8E4M3, 448.0, -9), (DataType::F8E5M2, 57344.0, -16)] {
            assert_eq!(to_float(data_type, from_float(data_type, f64::NEG_INFINITY)), -largest);
            assert_eq!(to_float(data_type, 1), 2f64.powi(least));
        }
    }
}
