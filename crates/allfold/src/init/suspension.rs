//! Frees the memory of a communicator's links for a while. Their addresses stay reserved and their contents wait on the host, so graphs
//! still replay afterwards, and a message that has not been received is not lost. All ranks end in the same state.

use allfold_control::Bootstrap;
use allfold_cuda::{Context, OwnedStream, Stream};

use super::descriptors;
use crate::comm::Comm;
use crate::error::{ErrorKind, Result};
use crate::state::arenas::Arenas;
use crate::state::consensus::{self, Step, agree, gather};

pub fn suspend(comm: &Comm, arenas: &Arenas, bootstrap: &mut Bootstrap) -> Result<()> {
    // Until then a peer's kernel may store credits.
    comm.monitor.synchronize_within(std::time::Duration::MAX)?;
    bootstrap.all_gather(())?;
    let save = |stream| arenas.own.as_ref().map(|own| Ok(own.save(stream)?)).transpose();
    let contents = refuse_unless(agree(on_stream(comm, save), bootstrap))?;
    let mut saved = arenas.saved();
    *saved = Some(contents.flatten().unwrap_or_default());
    arenas.release();
    drop(saved);
    // The memory is free once no peer has it mapped. The rank is suspended even if a peer fails now, which a resume then finds.
    _ = bootstrap.all_gather(());
    Ok(())
}

/// After a failure the communicator is still suspended.
pub fn resume(comm: &Comm, arenas: &Arenas, bootstrap: &mut Bootstrap) -> Result<()> {
    let reached = restore(comm, arenas, bootstrap);
    // A peer may write as soon as all have agreed, so from then on a failure must be able to shut it out.
    let contents = reached.is_ok().then(|| arenas.saved().take()).flatten();
    refuse_unless(reached.and_then(|reached| agree(reached, bootstrap))).inspect_err(|_| {
        let mut saved = arenas.saved();
        *saved = saved.take().or(contents);
        arenas.release();
    })
}

/// Gives whether this rank has mapped its peers' arenas again.
fn restore(comm: &Comm, arenas: &Arenas, bootstrap: &mut Bootstrap) -> Step<std::result::Result<(), String>> {
    let restore = |stream| {
        let own =
            arenas.own.as_ref().map(|own| own.restore(arenas.saved().as_deref().unwrap_or_default(), stream));
        Ok(own.transpose()?)
    };
    let (offer, descriptor) = agree(on_stream(comm, restore), bootstrap)?.flatten().unzip();
    let (offers, near): (Vec<_>, Vec<_>) =
        gather(Ok::<_, String>((offer, arenas.near.clone())), bootstrap)?.into_iter().unzip();
    let mut descriptors =
        descriptors::pass(comm.identity.rank, descriptor, &offers, |rank| near[rank].clone(), bootstrap)
            .map_err(consensus::Stop::Failed)?;
    Ok(arenas.peers.iter().try_for_each(|(peer, mapped)| {
        let (own, offer) = arenas.own.as_ref().zip(offers[*peer].as_ref()).expect("both ends have an arena");
        own.reach_again(mapped, offer, descriptors.remove(peer))
    }))
}

/// `None` on a CPU rank.
fn on_stream<T>(comm: &Comm, work: impl FnOnce(Stream) -> Result<T>) -> Result<Option<T>> {
    let on_gpu = |context: Context| {
        let (_entered, stream) = (context.enter()?, OwnedStream::new(context)?);
        work(*stream)
    };
    comm.identity.context.map(on_gpu).transpose()
}

fn refuse_unless<T>(step: Step<T>) -> Result<T> {
    consensus::outcome(step)?.map_err(|why| ErrorKind::Cuda.error(why))
}
