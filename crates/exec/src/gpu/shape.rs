//! The grid of an all-pairs kernel.

use allfold_cuda::Shape;
use allfold_kernels::WARP_THREADS;

/// So many warps for each row, in at most `blocks` blocks for all rows. Each block has a multiple of `width`. A task `crowds` if other ranks
/// move as much on the GPU, and its time is that of a multiprocessor's traffic.
pub(super) fn all_pairs_shape(warps: usize, width: usize, rows: usize, blocks: usize, crowds: bool) -> Shape {
    /// A multiprocessor runs this many warps at once, so fewer are not worth a block.
    const FEWEST_WARPS: usize = 4;
    let each = match warps.div_ceil(blocks / rows).max(FEWEST_WARPS.min(warps)) {
        // Two such blocks fit on a multiprocessor, and take longer there than a larger one that has it alone.
        7 | 8 if crowds => 9,
        each => each.next_multiple_of(width),
    };
    Shape { blocks: warps.div_ceil(each), rows, threads: each * WARP_THREADS, shared_bytes: 0 }
}
