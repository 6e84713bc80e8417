//! The rules that a stage must keep, whatever the other stages and ranks do.

use super::Call;
use super::memory::chunks_of;
use crate::Operand::*;
use crate::{Action, Operand, Stage, Step};

macro_rules! require {
    ($condition:expr, $problem:literal) => {
        if !$condition {
            return Err($problem);
        }
    };
}

pub(super) fn check(call: Call, rank: usize, stage: &Stage) -> Result<(), &'static str> {
    let action = stage.steps.first().ok_or("a stage is empty")?.action;
    require!(stage.steps.iter().all(|step| step.action == action), "a stage has several actions");
    if action == Action::Barrier {
        require!(stage.steps == [Step::barrier()], "a barrier has operands, or is not alone in its stage");
        return Ok(());
    }
    stage.steps.iter().try_for_each(|step| check_step(call, rank, step))?;
    for mut peers in [Vec::from_iter(stage.receives()), Vec::from_iter(stage.sends())] {
        peers.sort_unstable();
        require!(peers.is_sorted_by(|a, b| a < b), "a link is used twice");
    }
    Ok(())
}

fn check_step(call: Call, rank: usize, step: &Step) -> Result<(), &'static str> {
    let Step { action, chunk, sources, destinations, .. } = step;
    let is_copy = *action == Action::Copy;
    require!(*chunk < call.chunks, "a step has the length of no chunk");
    require!(!sources.is_empty() && !destinations.is_empty(), "a step lacks sources or destinations");
    require!(!is_copy || sources.len() == 1, "a copy needs exactly one source");
    for source in sources {
        match source {
            Direct(_) => require!(
                is_copy && destinations.contains(&Output(*chunk)),
                "a direct message is not copied to its chunk of the output"
            ),
            // An executor would not know whether an average has scaled it.
            Output(_) | PeerOutput { .. } | Scratch(_) => {
                require!(is_copy, "a reduction reads a plain output")
            }
            MulticastInput(_) | MulticastOutput(_) | MulticastScratch(_) => {
                require!(!is_copy, "a copy reads a multicast address")
            }
            Input(_) | Link(_) | Partial(_) | PartialOutput(_) | PeerInput { .. } => {}
        }
    }
    for destination in destinations {
        match *destination {
            Direct(peer) => check_operand(call, rank, step, PeerOutput { peer, chunk: *chunk })?,
            Output(_)
            | Link(_)
            | PeerOutput { .. }
            | MulticastOutput(_)
            | Scratch(_)
            | MulticastScratch(_) => {}
            _ => return Err("a destination is not an output or a link"),
        }
    }
    sources.iter().chain(destinations).try_for_each(|&operand| check_operand(call, rank, step, operand))
}

fn check_operand(call: Call, rank: usize, step: &Step, operand: Operand) -> Result<(), &'static str> {
    if let Link(peer) | Partial(peer) | Direct(peer) | PeerInput { peer, .. } | PeerOutput { peer, .. } =
        operand
    {
        require!(peer < call.ranks && peer != rank, "an operand names no peer");
    }
    for (owner, buffer, chunk) in chunks_of(operand, rank, call) {
        require!(chunk < call.chunks_in(owner, buffer), "a chunk lies outside its buffer");
        require!(call.have_one_length(chunk, step.chunk), "operands may differ in length");
    }
    Ok(())
}
