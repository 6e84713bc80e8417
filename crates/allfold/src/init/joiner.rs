//! A rank before its init.

use std::sync::Arc;

use allfold_control::{Bootstrap, UniqueId};
use allfold_cuda::Context;
use allfold_plan::MAX_RANKS;

use super::parent::Parent;
use crate::comm::Comm;
use crate::comm::lineage::OldRanks;
use crate::error::{Error, Result, ensure};
use crate::settings::{FailureSettings, Options};
use crate::state::abort::{AbortState, Shrinking};
use crate::state::identity::Identity;

pub struct Joiner {
    pub ids: Vec<UniqueId>,
    pub rank: usize,
    pub ranks: usize,
    pub context: Option<Context>,
    pub options: Options,
    pub abort: Arc<AbortState>,
    pub parent: Option<Parent>,
    pub growth: Option<Growth>,
    /// The parent's kernels are released for as long as this lives.
    #[expect(dead_code, reason = "it acts when it is dropped")]
    pub shrinking: Option<Shrinking>,
}

/// The old ranks first have a bootstrap of their own, to learn the id with which the new ones join.
pub struct Growth {
    pub old_ranks: usize,
    pub id: Option<UniqueId>,
}

impl Joiner {
    pub fn new(id: UniqueId, rank: usize, ranks: usize, context: Option<Context>) -> Result<Self> {
        // C callers pass signed numbers.
        ensure!(
            (1..=MAX_RANKS).contains(&ranks),
            Argument,
            "nranks is {}, but must be 1 to {MAX_RANKS}",
            ranks as isize
        );
        ensure!(rank < ranks, Argument, "rank is {}, but the ranks are 0 to {}", rank as isize, ranks - 1);
        Ok(Self {
            ids: vec![id],
            rank,
            ranks,
            context,
            options: Options::default(),
            abort: AbortState::new(ranks)?,
            parent: None,
            growth: None,
            shrinking: None,
        })
    }

    /// For a rank's place among the `needed` ranks of its communicator, which are ascending.
    pub fn child(comm: &Comm, needed: Vec<usize>, ranks: usize, may_have_stopped: bool) -> Result<Self> {
        let Identity { id, rank, context, .. } = comm.identity;
        let joiner = Self::new(id, needed.partition_point(|&other| other < rank), ranks, context)?;
        let ids = vec![comm.lineage.next_id(&needed)?];
        let (abort, health) = (comm.monitor.abort().clone(), comm.monitor.health().clone());
        let original_ranks = comm.lineage.old_ranks().original.clone();
        let parent = Some(Parent { abort, health, original_ranks, needed, may_have_stopped });
        Ok(Self { ids, options: comm.lineage.options(), parent, ..joiner })
    }

    /// Likewise among all. That needs a communicator that works, or has been revoked.
    pub fn child_of_all(comm: &Comm, ranks: usize) -> Result<Self> {
        let is_revoked = comm.monitor.abort().is_revoked();
        (!is_revoked).then(|| comm.monitor.check()).transpose()?;
        Self::child(comm, (0..comm.identity.ranks).collect(), ranks, is_revoked)
    }

    /// Waits for the parent's other ranks, and becomes a rank among those of its colour, if it has one.
    pub fn split(self, colour: Option<u32>, key: i32) -> Result<Option<Self>> {
        // Any rank may turn out to be the first of its colour, whose process is then the root of their bootstrap.
        let choices =
            self.with_bootstrap(self.ranks, |it| Ok(it.all_gather((colour, key, it.new_id()?))?))?;
        let mut needed: Vec<_> = (0..choices.len()).filter(|&rank| choices[rank].0 == colour).collect();
        needed.sort_by_key(|&rank| choices[rank].1);
        let Some(rank) = colour.and(needed.iter().position(|&rank| rank == self.rank)) else {
            return Ok(None);
        };
        let (ids, ranks) = (vec![choices[needed[0]].2], needed.len());
        let parent = self.parent.map(|parent| Parent { needed, may_have_stopped: true, ..parent });
        Ok(Some(Self { ids, rank, ranks, parent, ..self }))
    }

    /// The new ranks of a growth know nothing of the parent, and all ranks must give the same.
    pub fn old_ranks(&self) -> OldRanks {
        match self.parent.as_ref().filter(|_| self.growth.is_none()) {
            Some(Parent { needed, original_ranks, .. }) => OldRanks {
                parent: needed.clone(),
                original: needed.iter().map(|&rank| original_ranks[rank]).collect(),
            },
            None => OldRanks { parent: (0..self.ranks).collect(), original: (0..self.ranks).collect() },
        }
    }

    /// In a growth, takes the id with which the new ranks join.
    pub fn agree_on_id(&mut self) -> Result<()> {
        let Some(Growth { old_ranks, id }) = self.growth else { return Ok(()) };
        let ids = self.with_bootstrap(old_ranks, |bootstrap| Ok(bootstrap.all_gather(id)?))?;
        self.ids = ids.into_iter().flatten().collect();
        self.ids.dedup();
        let count = self.ids.len();
        ensure!(count == 1, Usage, "to grow, the old ranks must give one id, but they give {count}");
        Ok(())
    }

    /// Runs `exchange` once the ranks have met. If it fails, the others hear why.
    pub fn with_bootstrap<T>(
        &self,
        ranks: usize,
        exchange: impl FnOnce(&mut Bootstrap) -> Result<T>,
    ) -> Result<T> {
        let has_met = std::cell::Cell::new(false);
        let check =
            || self.abort.check().and(self.parent.as_ref().map_or(Ok(()), |it| it.check(has_met.get())));
        // A bootstrap that fails because of what stops the rank has less to say about it.
        let explain = |error: Error| check().err().unwrap_or(error);
        let (deadline, aborted) =
            (Some(FailureSettings::init_timeout(self.options.timeout)), || check().is_err());
        let mut bootstrap =
            Bootstrap::join(&self.ids, self.rank, ranks, deadline, &aborted).map_err(|error| {
                self.parent
                    .as_ref()
                    .and_then(|it| it.explain(&error))
                    .unwrap_or_else(|| explain(error.into()))
            })?;
        has_met.set(true);
        exchange(&mut bootstrap).map_err(explain).inspect_err(|error| bootstrap.give_up(error.to_string()))
    }
}
