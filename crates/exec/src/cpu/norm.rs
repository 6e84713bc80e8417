//! The norm on the CPU, bit for bit as in `kernels/cuda/entries/norm.cu`.

use allfold_kernels::{BLOCK_THREADS, WARP_THREADS};

use super::elements::{Brain16, Element, Float16};
use crate::{DataType, Norm};

/// # Safety
/// The output must hold so many bytes of sums, in whole rows. The norm's buffers must be valid, and lie apart from it.
#[inline(never)]
pub unsafe fn normalise(norm: &Norm, data_type: DataType, output: u64, bytes: usize) {
    // One operation in f64 and a rounding give what it gives in f32.
    let single = |value: f64| f64::from(value as f32);
    // SAFETY: the caller vouches for the buffers.
    unsafe {
        match data_type {
            DataType::F32 => rows::<f32>(norm, output, bytes, |value| value),
            DataType::F16 => rows::<Float16>(norm, output, bytes, single),
            DataType::Bf16 => rows::<Brain16>(norm, output, bytes, single),
            other => unreachable!("there is no norm of {other:?}"),
        }
    }
}

unsafe fn rows<E: Element<Value = f32>>(norm: &Norm, output: u64, bytes: usize, round: impl Fn(f64) -> f64) {
    // SAFETY: the caller vouches for every element of the rows.
    let load = |buffer: u64, at: usize| unsafe { (buffer as *const E).add(at).read_unaligned() }.decode();
    // SAFETY: as above.
    let store = |buffer: u64, at: usize, value| unsafe {
        (buffer as *mut E).add(at).write_unaligned(E::encode(value))
    };
    let add = |a: f64, b: f64| round(a + b);
    for start in (0..bytes / size_of::<E>()).step_by(norm.width) {
        let mut squares = [0.0; BLOCK_THREADS];
        for (place, at) in (start..start + norm.width).enumerate() {
            store(norm.residual, at, load(output, at) + load(norm.residual, at));
            let (state, thread) =
                (f64::from(load(norm.residual, at)), place * size_of::<E>() / 16 % BLOCK_THREADS);
            squares[thread] = add(squares[thread], round(state * state));
        }
        for distance in (0..WARP_THREADS.ilog2()).map(|bit| 1 << bit) {
            for thread in (0..BLOCK_THREADS).step_by(2 * distance) {
                squares[thread] = add(squares[thread], squares[thread + distance]);
            }
        }
        let total = squares.into_iter().step_by(WARP_THREADS).fold(0.0, add);
        let mean = add(round(total / round(norm.width as f64)), norm.epsilon.into());
        let scale = round(1.0 / round(mean.sqrt()));
        for (place, at) in (start..start + norm.width).enumerate() {
            let scaled = round(f64::from(load(norm.residual, at)) * scale);
            store(output, at, (scaled * f64::from(load(norm.weight, place))) as f32);
        }
    }
}
