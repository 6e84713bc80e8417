//! The calls of allfold.h, which NCCL lacks.

use std::ffi::{c_int, c_void};
use std::ops::Range;

use allfold::{Call, Collective, Communicator, Uneven};

use super::communication::make;
use crate::abi::boundary::{Result, enter};
use crate::abi::types::{self, Comm, SUM, Stream};
use crate::runtime::group;
use crate::runtime::handle::Handle;

const UINT8: c_int = 1;

/// With no offsets, the parts follow each other.
///
/// # Safety
/// Each pointer must be null, or have a number for each rank.
unsafe fn parts(
    communicator: &Communicator,
    counts: *const usize,
    offsets: *const usize,
) -> Result<Vec<Range<usize>>> {
    require!(!counts.is_null(), ARGUMENT, "counts is null");
    let mut end = 0;
    let part = |rank| {
        // SAFETY: the caller vouches for the numbers.
        let (count, start) =
            unsafe { (*counts.add(rank), if offsets.is_null() { end } else { *offsets.add(rank) }) };
        end = start.saturating_add(count);
        start..end
    };
    Ok((0..communicator.ranks()).map(part).collect())
}

/// Only the root's parts are read.
unsafe fn of_root(
    communicator: &Communicator,
    root: c_int,
    counts: *const usize,
    offsets: *const usize,
) -> Result<Vec<Range<usize>>> {
    if communicator.rank() == root as usize {
        // SAFETY: the caller vouches for the root's numbers.
        unsafe { parts(communicator, counts, offsets) }
    } else {
        Ok(Vec::new())
    }
}

/// Exports functions whose bodies give the buffers, the count of those with no parts, the type, the operator and the parts.
macro_rules! uneven {
    ($(fn $name:ident($($argument:ident: $type:ty),*) |$communicator:ident| $body:expr;)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe)]
        pub unsafe extern "C" fn $name($($argument: $type,)* comm: Comm, stream: Stream) -> c_int {
            enter(stringify!($name), || group::member(|| {
                let handle = Handle::find(comm)?;
                let $communicator = handle.open()?;
                // SAFETY: allfold.h asks for valid arrays.
                let (input, output, own, datatype, op, uneven): (*const c_void, *mut c_void, _, _, _, Uneven) = unsafe { $body };
                let data_type = types::data_type(datatype)?;
                let reduction = handle.reduction(op, data_type)?;
                let mut calls = uneven.calls($communicator, (input.cast(), output.cast()), [own; 2], data_type, 1)?;
                calls.iter_mut().for_each(|call| *call = call.reduction(reduction).stream(stream));
                // SAFETY: and for valid buffers.
                unsafe { group::calls($communicator, &calls) }
            }))
        }
    )*};
}

type From = *const c_void;
type To = *mut c_void;
type Sizes = *const usize;

uneven! {
    fn allfoldAllGatherV(from: From, to: To, counts: Sizes, offsets: Sizes, datatype: c_int) |it|
        (from, to, 0, datatype, SUM, Uneven::AllGather(parts(it, counts, offsets)?));

    fn allfoldAlltoAllV(
        from: From, sent: Sizes, from_offsets: Sizes, to: To, received: Sizes, to_offsets: Sizes, datatype: c_int
    ) |it|
        (from, to, 0, datatype, SUM, Uneven::AllToAll(parts(it, sent, from_offsets)?, parts(it, received, to_offsets)?));

    fn allfoldGatherV(from: From, count: usize, to: To, counts: Sizes, offsets: Sizes, datatype: c_int, root: c_int) |it|
        (from, to, count, datatype, SUM, Uneven::Gather(root as usize, of_root(it, root, counts, offsets)?));

    fn allfoldScatterV(from: From, counts: Sizes, offsets: Sizes, to: To, count: usize, datatype: c_int, root: c_int) |it|
        (from, to, count, datatype, SUM, Uneven::Scatter(root as usize, of_root(it, root, counts, offsets)?));

    fn allfoldReduceScatterV(from: From, to: To, counts: Sizes, datatype: c_int, op: c_int) |it|
        (from, to, 0, datatype, op, Uneven::ReduceScatter(parts(it, counts, std::ptr::null())?));

    fn allfoldBarrier() |it| (std::ptr::null(), std::ptr::null_mut(), 0, UINT8, SUM, Uneven::Barrier);
}

macro_rules! scans {
    ($($name:ident => $collective:expr;)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name(
            from: From, to: To, count: usize, datatype: c_int, op: c_int, comm: Comm, stream: Stream
        ) -> c_int {
            let call = |data_type| Ok(Call::collective($collective, from, to, count, data_type));
            // SAFETY: allfold.h asks for valid buffers.
            enter(stringify!($name), || unsafe { make(comm, datatype, op, stream, call) })
        }
    )*};
}

scans! {
    allfoldScan => Collective::Scan;
    allfoldExclusiveScan => Collective::ExclusiveScan;
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn allfoldAllReduceRmsNorm(
    from: From,
    to: To,
    residual: To,
    weight: From,
    rows: usize,
    width: usize,
    epsilon: f32,
    datatype: c_int,
    comm: Comm,
    stream: Stream,
) -> c_int {
    let sum =
        |data_type| Call::collective(Collective::AllReduce, from, to, rows.saturating_mul(width), data_type);
    let call = |data_type| Ok(sum(data_type).rms_norm(residual, weight, width, epsilon));
    // SAFETY: allfold.h asks for valid buffers.
    enter("allfoldAllReduceRmsNorm", || unsafe { make(comm, datatype, SUM, stream, call) })
}
