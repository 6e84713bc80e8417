//! Makes a rank's share of a communicator, together with the other ranks.

mod collnet;
mod connect;
mod descriptors;
mod encryption;
pub mod joiner;
mod network;
mod parent;
mod routing;
mod scratch;
pub mod suspension;
#[cfg(test)]
mod tests;
mod timer;

use allfold_cuda::relax_capture_mode;

use self::joiner::Joiner;
use self::timer::PhaseTimer;
use crate::comm::Comm;
use crate::error::Result;

/// Waits for the other ranks and connects to them.
pub fn join(mut joiner: Joiner) -> Result<Comm> {
    let timer = PhaseTimer::start();
    joiner.agree_on_id()?;
    joiner.with_bootstrap(joiner.ranks, |it| relax_capture_mode(|| connect::connect(&joiner, it, timer)))
}
