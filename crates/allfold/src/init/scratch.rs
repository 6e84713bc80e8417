//! Makes the scratch of NVLS, and tests the switch on it.

use std::sync::Arc;

use allfold_control::Bootstrap;
use allfold_cuda::{AddressRange, Stream};
use allfold_exec::gpu::{scratch_bytes, sum_by_switch};
use allfold_transports::BufferClass;

use crate::error::Result;
use crate::registry::multicast::Member;
use crate::state::consensus::{self, Step, agree};
use crate::state::resources::Resources;

type Vector = [f32; 4];

/// Gives the scratch's own address and its multicast one, on all ranks or on none. The context must be current.
pub(super) fn set_up(
    member: &Member,
    class: &BufferClass,
    stream: Stream,
    resources: &mut Resources,
    bootstrap: &mut Bootstrap,
) -> Result<Option<[u64; 2]>> {
    let mut attempt = || {
        let bytes = class.queues.channels * scratch_bytes(class);
        let bytes = bytes.next_multiple_of(member.granularity(bytes, bootstrap)?);
        let memory =
            agree(AddressRange::allocate_for_links(member.context, bytes, member.by_fabric), bootstrap)?;
        let bound = member.bind(memory.address(), bytes, bootstrap)?;
        let addresses = [memory.address(), bound.addresses.start];
        test(member, addresses, stream, bootstrap)?;
        resources.scratch_bytes = memory.bytes();
        resources.kept.push(Arc::new((bound, memory)));
        Ok(addresses)
    };
    let outcome = consensus::outcome(attempt())?;
    match &outcome {
        _ if member.rank != 0 => {}
        Ok(_) => log::info!("NVLS has passed its test"),
        Err(why) => log::warn!("NCCL_NVLS_ENABLE=1, but NVLS is not used: {why}"),
    }
    Ok(outcome.ok())
}

/// Each rank has a vector. Each sums those of its domain, and stores that to a place of its own on every rank there.
fn test(
    &Member { rank, ref domain, context, .. }: &Member,
    [own, all]: [u64; 2],
    stream: Stream,
    bootstrap: &mut Bootstrap,
) -> Step<()> {
    let vector = |rank: usize| [1.0, rank as f32, (rank * rank) as f32, -0.5];
    let mut vectors: Vec<Vector> = vec![[0.0; 4]; 1 + domain.len()];
    vectors[0] = vector(rank);
    let (host, bytes) = (vectors.as_mut_ptr() as u64, size_of_val(&vectors[..]));
    // SAFETY: the scratch and the vectors have that many bytes, and the copy is over before either can end.
    let copy = |to, from| unsafe { stream.copy(to, from, bytes) }.and_then(|()| stream.synchronize());
    agree(copy(own, host), bootstrap)?;
    let place = all + ((1 + domain.partition_point(|&it| it < rank)) * size_of::<Vector>()) as u64;
    // SAFETY: all ranks have bound their scratch.
    agree(unsafe { sum_by_switch(context, stream, all, place) }, bootstrap)?;
    agree(copy(host, own), bootstrap)?;
    let sum: Vector = std::array::from_fn(|at| domain.iter().map(|&rank| vector(rank)[at]).sum());
    let wrong = vectors[1..].iter().position(|it| *it != sum).map(|at| domain[at]);
    agree(
        wrong
            .map_or(Ok(()), |from| Err(format!("the sum that rank {from} has had the switch make is wrong"))),
        bootstrap,
    )
}
