//! The numbers that name the driver's objects and its work.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};

use crate::machine::MAX_GPUS;

pub type Handle = usize;
/// Numbers submitted work. Zero is work that finished long ago.
pub type Ticket = u64;

/// A value for each GPU.
pub struct PerGpu<T>([T; MAX_GPUS]);

impl<T: Default> Default for PerGpu<T> {
    fn default() -> Self {
        Self(std::array::from_fn(|_| T::default()))
    }
}

impl<T> Deref for PerGpu<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T> DerefMut for PerGpu<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.0
    }
}

/// Objects of one kind. A handle is never used again, so a use after the end always shows.
pub struct Table<T>(BTreeMap<Handle, T>);

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

pub fn new_handle() -> Handle {
    static NEXT: std::sync::atomic::AtomicUsize = std::sync::atomic::AtomicUsize::new(0x1000);
    NEXT.fetch_add(1, std::sync::atomic::Ordering::Relaxed)
}

impl<T> Table<T> {
    pub fn add(&mut self, value: T) -> Handle {
        let handle = new_handle();
        self.0.insert(handle, value);
        handle
    }

    pub fn at(&mut self, handle: Handle) -> &mut T {
        self.0.get_mut(&handle).unwrap_or_else(|| Self::missing(handle))
    }

    pub fn take(&mut self, handle: Handle) -> T {
        self.0.remove(&handle).unwrap_or_else(|| Self::missing(handle))
    }

    pub fn all(&mut self) -> impl Iterator<Item = &mut T> {
        self.0.values_mut()
    }

    fn missing(handle: Handle) -> ! {
        fault!("{handle:#x} is destroyed, or is no {}", std::any::type_name::<T>())
    }
}
