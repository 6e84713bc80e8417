//! A step's arithmetic on the CPU, in blocks that stay in the first-level cache.

use allfold_kernels::{Operator, Scaling};
use allfold_plan::{Action, Operand};

use super::elements::{Brain16, Element, Float8, Float16, Value};
use crate::{Arithmetic, DataType};

const BLOCK: usize = 1024;

/// # Safety
/// Every pointer must be valid for `bytes`, and so must the address of an indirect scalar for one element.
pub(super) unsafe fn fold(
    arithmetic: &Arithmetic,
    action: Action,
    sources: impl Iterator<Item = (Operand, *const u8)> + Clone,
    destinations: impl Iterator<Item = *mut u8> + Clone,
    bytes: usize,
) {
    #[cfg(target_arch = "x86_64")]
    if std::arch::is_x86_feature_detected!("avx2") {
        // SAFETY: the CPU has the feature, and the caller vouches for the pointers.
        return unsafe { fold_with_avx2(arithmetic, action, sources, destinations, bytes) };
    }
    // SAFETY: the caller vouches for the pointers.
    unsafe { fold_any(arithmetic, action, sources, destinations, bytes) }
}

/// The same source, compiled for wider vectors. The bits are the same, since nothing is fused or reordered.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn fold_with_avx2(
    arithmetic: &Arithmetic,
    action: Action,
    sources: impl Iterator<Item = (Operand, *const u8)> + Clone,
    destinations: impl Iterator<Item = *mut u8> + Clone,
    bytes: usize,
) {
    // SAFETY: the caller vouches for the pointers.
    unsafe { fold_any(arithmetic, action, sources, destinations, bytes) }
}

#[inline(always)]
unsafe fn fold_any(
    arithmetic: &Arithmetic,
    action: Action,
    sources: impl Iterator<Item = (Operand, *const u8)> + Clone,
    destinations: impl Iterator<Item = *mut u8> + Clone,
    bytes: usize,
) {
    macro_rules! by_type {
        ($($name:ident: $type:ty),*) => {
            match arithmetic.data_type {
                // SAFETY: the caller vouches for the pointers.
                $(DataType::$name => unsafe { fold_as::<$type>(arithmetic, action, sources, destinations, bytes) },)*
            }
        };
    }
    by_type!(
        I8: i8, U8: u8, I32: i32, U32: u32, I64: i64, U64: u64,
        F16: Float16, F32: f32, F64: f64, Bf16: Brain16, F8E4M3: Float8<3>, F8E5M2: Float8<2>
    )
}

#[inline(always)]
unsafe fn fold_as<E: Element>(
    arithmetic: &Arithmetic,
    action: Action,
    sources: impl Iterator<Item = (Operand, *const u8)> + Clone,
    destinations: impl Iterator<Item = *mut u8> + Clone,
    bytes: usize,
) {
    let Arithmetic { operator, scaling, scalar, .. } = *arithmetic;
    let scalar_at =
        if scaling == Scaling::Indirect { scalar as *const E } else { (&raw const scalar).cast() };
    // SAFETY: the caller vouches for an address, and an immediate element is the low bytes of `scalar`.
    let factor = unsafe { scalar_at.read_unaligned() }.decode();
    let elements = bytes / size_of::<E>();
    let mut totals = [E::Value::default(); BLOCK];

    for start in (0..elements).step_by(BLOCK) {
        let totals = &mut totals[..BLOCK.min(elements - start)];
        for (index, (operand, source)) in sources.clone().enumerate() {
            // SAFETY: `at` is below the length of `totals`, so the element is within `bytes`.
            let read = |at: usize| unsafe { source.cast::<E>().add(start + at).read_unaligned() }.decode();
            let operator = (index > 0).then_some(operator);
            match (operand, scaling) {
                (Operand::Input(_), Scaling::Immediate | Scaling::Indirect) => {
                    combine(totals, operator, |at| E::encode(read(at).multiply(factor)).decode());
                }
                (Operand::Input(_) | Operand::Link(_), Scaling::Average) => {
                    combine(totals, operator, |at| read(at).weigh(scalar));
                }
                _ => combine(totals, operator, read),
            }
        }
        if scaling == Scaling::Average && action == Action::Finish {
            totals.iter_mut().for_each(|total| *total = total.divide(scalar));
        }
        for destination in destinations.clone() {
            for (at, &total) in totals.iter().enumerate() {
                // SAFETY: as for reading.
                unsafe { destination.cast::<E>().add(start + at).write_unaligned(E::encode(total)) };
            }
        }
    }
}

/// Folds one source into the totals, or with no operator starts them.
#[inline(always)]
fn combine<V: Value>(totals: &mut [V], operator: Option<Operator>, read: impl Fn(usize) -> V) {
    let totals = totals.iter_mut().enumerate();
    match operator {
        None => totals.for_each(|(at, total)| *total = read(at)),
        Some(Operator::Sum) => totals.for_each(|(at, total)| *total = total.add(read(at))),
        Some(Operator::Product) => totals.for_each(|(at, total)| *total = total.multiply(read(at))),
        Some(Operator::Min) => totals.for_each(|(at, total)| *total = total.lesser(read(at))),
        Some(Operator::Max) => totals.for_each(|(at, total)| *total = total.greater(read(at))),
    }
}
