//! Makes the scratch of NVLS, and tests the switch on it.

use std::sync::Arc;

use allfold_control::Bootstrap;
use allfold_cuda::{AddressRange, Stream};
use allfold_exec::gpu::sum_by_switch;
use allfold_kernels::SCRATCH_BYTES;

use crate::error::Result;
use crate::registry::multicast::{self, Member, Step, agree};
use crate::state::resources::Resources;

type Vector = [f32; 4];

/// Gives the scratch's own address and its multicast one, on all ranks or on none. The context must be current.
pub(super) fn set_up(
    member: Member,
    channels: usize,
    stream: Stream,
    resources: &mut Resources,
    bootstrap: &mut Bootstrap,
) -> Result<Option<[u64; 2]>> {
    let mut attempt = || {
        let bytes = channels * SCRATCH_BYTES;
        let bytes = bytes.next_multiple_of(member.granularity(bytes, bootstrap)?);
        let memory =
            agree(AddressRange::allocate_for_links(member.context, bytes, member.by_fabric), bootstrap)?;
        let bound = member.bind(memory.address(), bytes, bootstrap)?;
        let addresses = [memory.address(), bound.range.address()];
        test(member, addresses, stream, bootstrap)?;
        resources.scratch_bytes = memory.bytes();
        resources.kept.push(Arc::new((bound, memory)));
        Ok(addresses)
    };
    let outcome = multicast::outcome(attempt())?;
    match &outcome {
        _ if member.rank != 0 => {}
        Ok(_) => log::info!("NVLS has passed its test on {} ranks", member.ranks),
        Err(why) => log::warn!("NCCL_NVLS_ENABLE=1, but NVLS is not used: {why}"),
    }
    Ok(outcome.ok())
}

/// Each rank has a vector. Each sums them all, and stores that to a place of its own on every rank.
fn test(
    Member { rank, ranks, context, .. }: Member,
    [own, all]: [u64; 2],
    stream: Stream,
    bootstrap: &mut Bootstrap,
) -> Step<()> {
    let vector = |rank: usize| [1.0, rank as f32, (rank * rank) as f32, -0.5];
    let mut vectors: Vec<Vector> = vec![[0.0; 4]; 1 + ranks];
    vectors[0] = vector(rank);
    let (host, bytes) = (vectors.as_mut_ptr() as u64, size_of_val(&vectors[..]));
    // SAFETY: the scratch and the vectors have that many bytes, and the copy is over before either can end.
    let copy = |to, from| unsafe { stream.copy(to, from, bytes) }.and_then(|()| stream.synchronize());
    agree(copy(own, host), bootstrap)?;
    let place = all + ((1 + rank) * size_of::<Vector>()) as u64;
    // SAFETY: all ranks have bound their scratch.
    agree(unsafe { sum_by_switch(context, stream, all, place) }, bootstrap)?;
    agree(copy(host, own), bootstrap)?;
    let sum: Vector = std::array::from_fn(|at| (0..ranks).map(|rank| vector(rank)[at]).sum());
    let wrong = vectors[1..].iter().position(|it| *it != sum);
    agree(
        wrong
            .map_or(Ok(()), |from| Err(format!("the sum that rank {from} has had the switch make is wrong"))),
        bootstrap,
    )
}
