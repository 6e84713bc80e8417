//! Making windows.

use std::ops::Range;
use std::sync::Arc;

use allfold_control::Bootstrap;
use allfold_cuda::relax_capture_mode;

use super::communicator::Communicator;
use crate::comm::Comm;
use crate::error::{ErrorKind, Result, ensure};
use crate::init::joiner::Joiner;
use crate::registry::memory::Memory;
use crate::registry::window::{Outcome, Window};

impl Communicator {
    /// Allocates `length` zeros as this rank's part of a window, and waits for the other ranks. All must make their
    /// windows in the same order, and ranks of one process each need a thread for it. Their lengths may differ.
    ///
    /// The ranks of each host must all be on its CPU, or all on GPUs with P2P between them.
    pub fn window<T: bytemuck::Pod>(&self, length: usize) -> Result<Window<T>> {
        self.registration(0..0)?.allocate(length.saturating_mul(size_of::<T>()))
    }

    /// Prepares a window of the caller's memory, which every rank must do in the same order.
    ///
    /// # Safety
    /// Peers write into the buffer when they put, and during collectives on it. After such a call has failed, they may
    /// do so until the rank has aborted.
    #[doc(hidden)]
    pub unsafe fn register(&self, start: u64, bytes: usize) -> Result<WindowRegistration> {
        let buffer = start..start.wrapping_add(bytes as u64);
        ensure!(
            start != 0 && !buffer.is_empty(),
            Argument,
            "buff is null, or size is 0 or beyond any memory"
        );
        self.registration(buffer)
    }

    /// Whether every rank can map the memory of every other.
    #[doc(hidden)]
    pub fn maps_windows(&self) -> bool {
        self.0.registry.windows.team().is_ok_and(|team| team.is_everyone())
    }

    /// Whether puts, gets and signals reach every rank.
    #[doc(hidden)]
    pub fn has_one_sided_calls(&self) -> bool {
        let windows = &self.0.registry.windows;
        windows.team().is_ok_and(|team| team.is_everyone() || windows.reach_other_hosts())
    }

    pub(super) fn registration(&self, buffer: Range<u64>) -> Result<WindowRegistration> {
        let joiner = Joiner::child_of_all(&self.0, self.ranks())?;
        Ok(WindowRegistration {
            joiner,
            comm: self.0.clone(),
            buffer,
            number: self.0.registry.windows.next_number(),
        })
    }
}

/// A rank's part in making a window.
pub struct WindowRegistration {
    joiner: Joiner,
    comm: Arc<Comm>,
    buffer: Range<u64>,
    number: u64,
}

impl WindowRegistration {
    /// Waits for the other ranks. All get `None` if any cannot map the buffer of another on its host.
    pub fn join(self) -> Result<Option<Window<u8>>> {
        let windows = &self.comm.registry.windows;
        let mapped = self.with_bootstrap(|it| windows.map(self.number, self.buffer.clone(), None, it))?;
        Ok(mapped
            .inspect_err(|why| log::info!("the buffer gets no window, and calls on it make copies: {why}"))
            .ok())
    }

    /// Likewise for new zeros, in place of its buffer.
    pub(super) fn allocate<T>(self, bytes: usize) -> Result<Window<T>> {
        let mapped = self.with_bootstrap(|bootstrap| {
            let memory = relax_capture_mode(|| Memory::zeros(self.comm.identity.context, bytes.max(1)))?;
            let start = memory.as_ptr() as u64;
            self.comm.registry.windows.map(self.number, start..start + bytes as u64, Some(memory), bootstrap)
        })?;
        mapped.map_err(|why| ErrorKind::Usage.error(format!("there can be no window: {why}")))
    }

    /// All ranks know since init whether there can be windows, so they need no bootstrap to refuse one.
    fn with_bootstrap<T>(&self, map: impl FnOnce(&mut Bootstrap) -> Outcome<T>) -> Outcome<T> {
        match self.comm.registry.windows.team() {
            Ok(_) => self.joiner.with_bootstrap(self.joiner.ranks, map),
            Err(why) => Ok(Err(why.into())),
        }
    }
}
