//! Copies between slots on the GPU and the host, so that TCP can stand in for GPUDirect RDMA.

use std::io;
use std::sync::Mutex;

use allfold_cuda::Device;

use super::copier::{Copier, Piece};
use crate::Error;
use crate::layout::LINE;
use crate::shm::HostView;

const BOUNCE_BYTES: usize = 512 << 10;

/// A rank's proxies share it.
pub struct Staging {
    device: Device,
    /// From the first copy on, with a line for the copier's use and then the bounce buffer.
    copier: Mutex<Option<(Copier, HostView)>>,
}

impl Staging {
    pub(super) fn new(device: Device) -> Self {
        Self { device, copier: Mutex::default() }
    }

    /// # Safety
    /// The address must have so many bytes of a slot that the executor leaves alone.
    pub(super) unsafe fn fetch(&self, from: u64, to: &mut [u8]) -> io::Result<()> {
        self.with_bounce(|copier, host| {
            for (part, address) in to.chunks_mut(BOUNCE_BYTES).zip((from..).step_by(BOUNCE_BYTES)) {
                // SAFETY: the caller vouches for the slot, and the part fits the buffer.
                unsafe {
                    copier.copy(&[Piece { is_write: false, address, host, bytes: part.len() }])?;
                    part.as_mut_ptr().copy_from(host as *const u8, part.len());
                }
            }
            Ok(())
        })
    }

    /// # Safety
    /// As for [`Self::fetch`].
    pub(super) unsafe fn store(&self, from: &[u8], to: u64) -> io::Result<()> {
        self.with_bounce(|copier, host| {
            for (part, address) in from.chunks(BOUNCE_BYTES).zip((to..).step_by(BOUNCE_BYTES)) {
                // SAFETY: as above.
                unsafe {
                    part.as_ptr().copy_to(host as *mut u8, part.len());
                    copier.copy(&[Piece { is_write: true, address, host, bytes: part.len() }])?;
                }
            }
            Ok(())
        })
    }

    /// Its error ends the proxy, since no other connection would mend it.
    fn with_bounce(&self, copy: impl FnOnce(&Copier, u64) -> Result<(), Error>) -> io::Result<()> {
        let mut known = self.copier.lock().expect("nothing panics under this lock");
        let run = || {
            let (copier, memory) = match &mut *known {
                Some(known) => known,
                none => {
                    let memory = HostView::zeros(LINE + BOUNCE_BYTES, None)?;
                    none.insert((Copier::new(self.device, &memory)?, memory))
                }
            };
            copy(copier, memory.host_address() + LINE as u64)
        };
        run().map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
    }
}
