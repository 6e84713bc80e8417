//! The memory that other hosts may put into and get from.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, RwLock, RwLockReadGuard, RwLockWriteGuard};

use super::Place;

/// A rank's parts of its windows. A proxy holds it while it copies, so a change waits for that.
#[derive(Default)]
pub struct Exposed(RwLock<Parts>);

#[derive(Default)]
pub(super) struct Parts {
    /// By the window's number.
    ranges: BTreeMap<u64, Range<u64>>,
    is_closed: bool,
}

/// A part is exposed while this lives.
pub struct Exposure(Arc<Exposed>, u64);

impl Exposed {
    /// # Safety
    /// The range must be memory of the rank's CPU or GPU to which no reference points, and outlive the result.
    pub unsafe fn add(self: &Arc<Self>, window: u64, range: Range<u64>) -> Exposure {
        self.change().ranges.insert(window, range);
        Exposure(self.clone(), window)
    }

    /// Once it has returned, no proxy touches a window again.
    pub fn close(&self) {
        self.change().is_closed = true;
    }

    fn change(&self) -> RwLockWriteGuard<'_, Parts> {
        self.0.write().expect("nothing panics under this lock")
    }

    pub(super) fn hold(&self) -> RwLockReadGuard<'_, Parts> {
        self.0.read().expect("nothing panics under this lock")
    }
}

impl Drop for Exposure {
    fn drop(&mut self) {
        self.0.change().ranges.remove(&self.1);
    }
}

impl Parts {
    /// That of so many bytes, or why there is none.
    pub(super) fn address(&self, Place { window, offset }: Place, bytes: usize) -> Result<u64, &'static str> {
        match self.ranges.get(&window) {
            _ if self.is_closed => Err("this rank has aborted"),
            None => Err("the window has been deregistered here"),
            Some(range) if offset + bytes as u64 > range.end - range.start => Err("the window is too short"),
            Some(range) => Ok(range.start + offset),
        }
    }
}
