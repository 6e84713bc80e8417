//! Makes the links to other domains that calls are the first to need, before any of the calls starts. Those are all links of a
//! sparse job, and in any job those for one-sided calls.

use allfold_cuda::relax_capture_mode;
use allfold_transports::Traffic;

use super::member::Member;
use crate::comm::remote::Links;
use crate::comm::runner::Engine;
use crate::error::Result;
use crate::select::{Mapped, Request};

#[inline]
pub(super) fn prepare(on_gpus: &mut [Member], on_host: &mut [Member]) -> Result<()> {
    if on_gpus.iter().chain(&*on_host).any(may_lack_links) {
        open_and_await(on_gpus, on_host)
    } else {
        Ok(())
    }
}

fn may_lack_links(member: &Member) -> bool {
    member.comm.runner.remote.are_made_on_first_use() || member.has_remote_accesses()
}

/// All members open theirs before any waits, since they may be each other's peers.
#[inline(never)]
fn open_and_await(on_gpus: &mut [Member], on_host: &mut [Member]) -> Result<()> {
    let mut opened = Vec::new();
    let mut visit = |member: &mut Member| {
        let is_new = may_lack_links(member) && open_links(member)?;
        opened.extend(is_new.then(|| (member.comm.runner.remote.clone(), member.comm.monitor.clone())));
        Result::Ok(())
    };
    on_gpus.iter_mut().try_for_each(&mut visit)?;
    on_host.iter_mut().try_for_each(visit)?;
    opened.iter().try_for_each(|(remote, monitor)| remote.await_connections(monitor))
}

/// Says whether there were any.
fn open_links(member: &mut Member) -> Result<bool> {
    let (comm, remote) = (member.comm, &member.comm.runner.remote);
    let needed = member
        .works
        .iter()
        .flat_map(|work| comm.selector.remote_links(&Request::of(work, Mapped::default())));
    // A wait for signals has no link.
    let is_late = |traffic| {
        traffic == Traffic::Access || (remote.are_made_on_first_use() && traffic != Traffic::Signal)
    };
    let lacking: Links =
        remote.lacking(needed.filter(|it| is_late(it.traffic)).map(|it| (it.peer, it.traffic)));
    if lacking.is_empty() {
        return Ok(false);
    }
    match &mut member.state.engine {
        // SAFETY: the engine's resources keep the proxies, and so the links' memory.
        Engine::Host { executor, .. } => unsafe { executor.connect(&remote.open(lacking)?) },
        // None of this is captured, whatever the call's stream does.
        Engine::Gpu(gpu) => relax_capture_mode(|| {
            let _entered = gpu.executor.context().enter()?;
            if remote.wait_for_kernels() {
                remote.wait(&comm.monitor, || {
                    Ok((!gpu.order.is_idle()?).then(|| "its earlier calls to end".into()))
                })?;
            }
            Result::Ok(gpu.executor.connect(&remote.open(lacking)?)?)
        })?,
    }
    Ok(true)
}
