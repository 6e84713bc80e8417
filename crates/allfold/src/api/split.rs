//! Communicators that come from another: by a split, by leaving ranks out, or by taking new ones in.

use allfold_control::UniqueId;

use super::builder::Builder;
use super::communicator::Communicator;
use crate::error::{ErrorKind, Result, ensure};
use crate::init::joiner::{Growth, Joiner};
use crate::state::abort::AbortHandle;

impl Communicator {
    /// For each rank, the number that it had before the shrink or the split that made this communicator. If neither did,
    /// that is its own.
    pub fn parent_ranks(&self) -> &[usize] {
        &self.0.lineage.old_ranks().parent
    }

    /// Likewise before all shrinks and splits, which is what names a rank's share of the data after several failures. A
    /// growth starts anew.
    pub fn original_ranks(&self) -> &[usize] {
        &self.0.lineage.old_ranks().original
    }

    /// Prepares a split, which every rank must do in the same order. Ranks of one colour form a new
    /// communicator, ordered by key and then by rank. A rank with no colour joins none.
    pub fn split(&self, colour: Option<u32>, key: i32) -> Result<Split> {
        Ok(Split { builder: Builder(Joiner::child_of_all(&self.0, self.ranks())?), colour, key })
    }

    /// Prepares a communicator of all ranks but the excluded ones, in the same order. Those take no part, and may be
    /// dead. The others must all exclude the same. It works after a failure, and then ends the old communicator's
    /// waits. The new one tells the [old numbers](Self::parent_ranks).
    pub fn shrink(&self, excluded: &[usize]) -> Result<Builder> {
        let (rank, ranks) = (self.rank(), self.ranks());
        ensure!(!excluded.is_empty(), Argument, "no rank is excluded");
        ensure!(!excluded.contains(&rank), Argument, "rank {rank} is excluded, so it takes no part");
        if let Some(&beyond) = excluded.iter().find(|&&other| other >= ranks) {
            // C callers pass signed numbers.
            let text = format!("rank {} is excluded, but the ranks are 0 to {}", beyond as isize, ranks - 1);
            return Err(ErrorKind::Argument.error(text));
        }
        let survivors: Vec<_> = (0..ranks).filter(|other| !excluded.contains(other)).collect();
        let count = survivors.len();
        let joiner = Joiner::child(&self.0, survivors, count, true)?;
        Ok(Builder(Joiner { shrinking: Some(self.0.monitor.abort().shrink()), ..joiner }))
    }

    /// Prepares a communicator of `ranks` ranks, in which these keep their numbers. The new ones join with
    /// [`Builder::new`] and a fresh id, which at least one of these must give.
    pub fn grow(&self, ranks: usize, id: Option<UniqueId>) -> Result<Builder> {
        let old = self.ranks();
        ensure!(
            ranks > old,
            Argument,
            "nranks is {}, but must be more than the {old} that there are",
            ranks as isize
        );
        let growth = Some(Growth { old_ranks: old, id });
        Ok(Builder(Joiner { growth, ..Joiner::child_of_all(&self.0, ranks)? }))
    }
}

/// A rank's part in [`Communicator::split`].
pub struct Split {
    /// The rank among all that split. It becomes the rank in the new communicator.
    builder: Builder,
    colour: Option<u32>,
    key: i32,
}

impl Split {
    /// Replaces the cap that the parent got from [`Builder::max_ctas`].
    pub fn max_ctas(self, ctas: std::num::NonZeroUsize) -> Self {
        Self { builder: self.builder.max_ctas(ctas), ..self }
    }

    /// Replaces what the parent got from [`Builder::traffic_class`].
    pub fn traffic_class(self, class: u8) -> Self {
        Self { builder: self.builder.traffic_class(class), ..self }
    }

    /// Replaces what the parent got from [`Builder::collnet`].
    pub fn collnet(self, is_on: bool) -> Self {
        Self { builder: self.builder.collnet(is_on), ..self }
    }

    /// Replaces what the parent got from [`Builder::zero_ctas`].
    pub fn zero_ctas(self, is_on: bool) -> Self {
        Self { builder: self.builder.zero_ctas(is_on), ..self }
    }

    /// Replaces what the parent got from [`Builder::implicit_launch_order`].
    pub fn implicit_launch_order(self, is_on: bool) -> Self {
        Self { builder: self.builder.implicit_launch_order(is_on), ..self }
    }

    /// A handle that aborts the split, and the new communicator after it. Aborting the parent ends the split too.
    pub fn abort_handle(&self) -> AbortHandle {
        self.builder.abort_handle()
    }

    /// Waits for the parent's other ranks, and then connects to those of the same colour.
    pub fn join(self) -> Result<Option<Communicator>> {
        self.builder.0.split(self.colour, self.key)?.map(|joiner| Builder(joiner).join()).transpose()
    }
}
