//! The symbolic checker. It runs all ranks' plans on names in place of numbers, and so proves for every size
//! that they give the right result, work in place, cannot deadlock and have no race.
//!
//! It goes in three passes: [`form`] looks at each stage alone, [`schedule`] finds an order in which all
//! stages can run, and [`replay`] follows the values in that order. One order is enough. Links are queues
//! with one reader and one writer, and two accesses to a chunk that could swap are a race in any order.

mod form;
mod memory;
mod replay;
mod schedule;
mod value;

use std::ops::Range;

use rustc_hash::FxHashMap as HashMap;

use self::memory::{Buffer, Memory};
use self::value::Value;
use crate::{Collective, Placement, Plan, Stage};

/// Why a set of plans is wrong. Stages are counted with the loops unrolled.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error("rank {rank}, stage {stage}: {problem}")]
    Stage { rank: usize, stage: usize, problem: &'static str },
    #[error("rank {rank} cuts the buffers into the wrong number of chunks")]
    Chunks { rank: usize },
    #[error("rank {rank} has a loop with nothing to run")]
    EmptyLoop { rank: usize },
    #[error("ranks {ranks:?} wait for ever")]
    Deadlock { ranks: Vec<usize> },
    #[error("rank {to} never reads a slot that rank {from} sends")]
    Unread { from: usize, to: usize },
    /// A rank's program counts as writing its buffers before the first stage, and again in a stage after the last.
    #[error("rank {rank}, stage {stage}: an access races with one by rank {other} (in place: {in_place})")]
    Race { rank: usize, stage: usize, other: usize, in_place: bool },
    #[error("rank {rank} has the wrong value in output chunk {chunk} (in place: {in_place})")]
    Result { rank: usize, chunk: usize, in_place: bool },
    #[error("ranks reduce chunk {chunk} in different orders, so their bits may differ")]
    Order { chunk: usize },
}

/// What holds for a correct set of plans.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Report {
    /// Every reduction takes all contributions at once in rank order, and so rounds once.
    pub rank_order: bool,
    /// Every chunk has the same reductions of the same ranks, so an element's result does not depend on where it lies.
    pub one_order: bool,
}

/// Checks the plans of all ranks, in rank order, against the collective: out of place and in place.
pub fn check(collective: Collective, plans: &[Plan]) -> Result<Report, Fault> {
    check_on(&Placement::flat(plans.len()), collective, plans)
}

/// Likewise on these hosts. They matter only to barriers and multicast operands, which each span one.
pub fn check_on(placement: &Placement, collective: Collective, plans: &[Plan]) -> Result<Report, Fault> {
    check_with(placement, collective, plans, true).map(|it| it.0)
}

/// For plans on one host that are only run with separate buffers.
pub fn check_out_of_place(collective: Collective, plans: &[Plan]) -> Result<Report, Fault> {
    check_with(&Placement::flat(plans.len()), collective, plans, false).map(|it| it.0)
}

/// Whether two sets of plans are right, and reduce all their chunks alike.
pub fn have_one_order(collective: Collective, plans: &[Plan], others: &[Plan]) -> bool {
    let order = |plans: &[Plan]| {
        let (report, result) = check_with(&Placement::flat(plans.len()), collective, plans, false).ok()?;
        report.one_order.then_some(result)
    };
    order(plans).zip(order(others)).is_some_and(|(a, b)| a.is_reduced_like(&b))
}

/// Also gives one of the results.
fn check_with(
    placement: &Placement,
    collective: Collective,
    plans: &[Plan],
    also_in_place: bool,
) -> Result<(Report, Value), Fault> {
    let (ranks, parts) = (plans.len(), collective.parts(plans.len()));
    let chunks = if parts > 1 { parts } else { plans[0].chunks };
    if let Some(rank) = plans.iter().position(|plan| plan.chunks != chunks) {
        return Err(Fault::Chunks { rank });
    }
    let has_empty_loop = |plan: &Plan| plan.loops.iter().any(|it| it.rounds == 0 || it.stages.is_empty());
    if let Some(rank) = plans.iter().position(has_empty_loop) {
        return Err(Fault::EmptyLoop { rank });
    }
    let stages: Vec<Vec<Stage>> = plans.iter().map(|plan| plan.stages().collect()).collect();
    let call = Call { placement, collective, ranks, chunks, in_place: false };
    for (rank, stages) in stages.iter().enumerate() {
        for (index, stage) in stages.iter().enumerate() {
            form::check(call, rank, stage).map_err(|problem| Fault::Stage { rank, stage: index, problem })?;
        }
    }
    if plans.iter().any(|plan| !plan.later_passes.is_empty()) {
        check_passes(placement, plans)?;
    }
    let order = schedule::order(placement, &stages)?;
    let run = |call| judge(call, &replay::run(call, &stages, &order)?);
    let report = run(call)?;
    if also_in_place { run(Call { in_place: true, ..call }) } else { Ok(report) }
}

/// If each pass can run alone and leaves nothing in its links, it makes no difference whether passes or slices come first.
fn check_passes(placement: &Placement, plans: &[Plan]) -> Result<(), Fault> {
    let mut passes = Vec::from_iter(plans.iter().map(|plan| plan.clone().into_passes().into_iter()));
    while passes.iter().any(|rest| rest.len() > 0) {
        let stages =
            passes.iter_mut().map(|rest| rest.next().map_or(Vec::new(), |pass| pass.stages().collect()));
        schedule::order(placement, &Vec::from_iter(stages))?;
    }
    Ok(())
}

/// What the plans are checked against.
#[derive(Clone, Copy)]
struct Call<'a> {
    placement: &'a Placement,
    collective: Collective,
    ranks: usize,
    chunks: usize,
    in_place: bool,
}

impl Call<'_> {
    fn chunks_in(self, rank: usize, buffer: Buffer) -> usize {
        let (input, output) = self.collective.buffer_parts(self.ranks, rank);
        let parts = self.collective.parts(self.ranks);
        self.chunks / parts * [input, output, parts][buffer as usize]
    }

    /// Chunks are equally long where each is one count; otherwise each may have a length of its own.
    fn have_one_length(self, chunk: usize, other: usize) -> bool {
        chunk == other || self.collective.parts(self.ranks) > 1
    }

    /// The ranks whose inputs an output chunk must hold, and the chunk of those inputs.
    fn expected(self, rank: usize, chunk: usize) -> (Range<usize>, usize) {
        let (all, only) = (0..self.collective.contributors(self.ranks, rank), |rank| rank..rank + 1);
        match self.collective {
            Collective::AllReduce | Collective::Reduce(_) | Collective::Scan | Collective::ExclusiveScan => {
                (all, chunk)
            }
            Collective::ReduceScatter => (all, rank),
            Collective::Broadcast(root) => (only(root), chunk),
            Collective::AllGather | Collective::Gather(_) => (only(chunk), 0),
            Collective::AllToAll => (only(chunk), rank),
            Collective::Scatter(root) => (only(root), rank),
        }
    }
}

/// Compares every output with what the collective asks for, and with that of the other ranks.
fn judge(call: Call, memory: &Memory) -> Result<(Report, Value), Fault> {
    let mut rank_order = true;
    let mut first_seen = HashMap::default();
    for rank in 0..call.ranks {
        for chunk in 0..call.chunks_in(rank, Buffer::Output) {
            let value = memory.value(memory.address(rank, Buffer::Output, chunk));
            let expected = call.expected(rank, chunk);
            if first_seen.get(&expected) == Some(&value) {
                continue;
            }
            let inputs: Vec<_> = expected.0.clone().map(|rank| (rank, expected.1)).collect();
            let mut found = Vec::new();
            value.list_inputs(&mut found);
            let is_complete = match value {
                Value::Unwritten => false,
                Value::Input { .. } => true,
                Value::Reduced { parts, is_finished, .. } => {
                    rank_order &= parts.len() == inputs.len() && found == inputs && value.has_known_order();
                    *is_finished && call.collective.reduces() && inputs.len() > 1
                }
            };
            found.sort_unstable();
            if !is_complete || found != inputs {
                return Err(Fault::Result { rank, chunk, in_place: call.in_place });
            }
            if *first_seen.entry(expected).or_insert(value) != value {
                return Err(Fault::Order { chunk });
            }
        }
    }
    let results: Vec<_> = first_seen.into_values().collect();
    let one_order = results.iter().all(|it| it.is_reduced_like(results[0]));
    Ok((Report { rank_order, one_order }, results.first().map_or(Value::Unwritten, |&it| it.clone())))
}
