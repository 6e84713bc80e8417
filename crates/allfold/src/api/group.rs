//! Runs operations, alone or together.

use std::time::Duration;

use super::buffers::Loan;
use super::communicator::Communicator;
use super::op::Op;
use crate::enqueue::call::{Call, Verified};
use crate::enqueue::{self, Batch};
use crate::error::Result;

/// Operations that start together, on any communicators and streams.
///
/// Sends and receives in a group progress together, and so do the ranks that one thread drives. A rank's puts and gets
/// end before its signals are sent, and none of these may follow its wait for signals. Nothing happens until the group
/// is submitted, and it borrows its buffers until then:
///
/// ```compile_fail,E0505
/// # use allfold::*;
/// # fn misuse(communicator: &Communicator) -> Result<()> {
/// let (mut data, mut group) = (vec![0u8; 4], Group::new());
/// group.add(communicator, Op::receive(&Host, &mut data, 0))?;
/// drop(data);
/// group.submit()
/// # }
/// ```
#[derive(Default)]
#[must_use = "a group does nothing until it is submitted"]
pub struct Group<'a> {
    batch: Batch,
    /// They end after the launch.
    loans: Vec<Loan<'a>>,
}

impl<'a> Group<'a> {
    /// An empty group.
    pub fn new() -> Self {
        Self::default()
    }

    /// Checks an operation and adds it. One that fails leaves the group as it was.
    pub fn add(&mut self, communicator: &Communicator, op: Op<'a>) -> Result<()> {
        // SAFETY: the calls keep within the loans, which the group holds from here on.
        unsafe { self.add_raw(communicator, &op.calls(communicator)?) }?;
        self.loans.extend(op.loans.into_iter().flatten());
        Ok(())
    }

    /// Likewise for raw calls.
    ///
    /// # Safety
    /// As for [`Communicator::run_raw`]. The streams must be alive until the group is submitted, and no call may read
    /// what another in the group writes.
    pub unsafe fn add_raw(&mut self, communicator: &Communicator, calls: &[Call]) -> Result<()> {
        // SAFETY: the caller vouches for the calls.
        unsafe { self.batch.add(&communicator.0, calls) }
    }

    /// Puts the calls of GPU ranks on their streams, and runs those of host ranks.
    pub fn submit(self) -> Result<()> {
        self.batch.submit()
    }

    /// Drops the calls, and predicts the time that they would have taken if no rank were late.
    pub fn simulate(self) -> Result<Duration> {
        self.batch.simulate()
    }
}

impl Communicator {
    /// Runs one operation. A GPU rank puts it on its stream, and on a host rank it has ended when this returns.
    pub fn run(&self, op: Op) -> Result<()> {
        // SAFETY: the calls keep within the loans, which end after the launch.
        unsafe {
            match &op.calls(self)?[..] {
                [call] => self.run_raw(call),
                calls => {
                    let mut group = Group::new();
                    group.add_raw(self, calls).and_then(|()| group.submit())
                }
            }
        }
    }

    /// Likewise for a raw call.
    ///
    /// # Safety
    /// The stream must be alive. The buffers must hold the call's elements, and nothing else may use
    /// them until the call has run. The same goes for the scalar of [`crate::Reduction::ScaledSumAt`].
    pub unsafe fn run_raw(&self, call: &Call) -> Result<()> {
        // SAFETY: the caller vouches for the stream and the buffers.
        unsafe {
            // Work is large, so it is not moved.
            match &mut call.check(&self.0, &mut Verified::default()) {
                Ok(work) => work.as_mut().map_or(Ok(()), |work| enqueue::run_alone(&self.0, work)),
                Err(error) => Err(error.clone()),
            }
        }
    }
}
