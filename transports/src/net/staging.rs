//! Copies between slots on the GPU and the host, so that TCP can stand in for GPUDirect RDMA.

use std::io;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use allfold_cuda::{Context, Event, OwnedStream, relax_capture_mode};

use crate::Error;
use crate::shm::HostView;

const BOUNCE_BYTES: usize = 512 << 10;

/// A rank's proxies share it.
pub struct Staging {
    context: Context,
    stream: OwnedStream,
    done: Event,
    /// It is pinned, since a copy of other host memory would block with no deadline.
    bounce: Mutex<HostView>,
}

impl Staging {
    pub(super) fn new(context: Context) -> Result<Self, Error> {
        let bounce = HostView::zeros(BOUNCE_BYTES, Some(context))?;
        Ok(Self {
            context,
            stream: OwnedStream::new(context)?,
            done: Event::new(context)?,
            bounce: bounce.into(),
        })
    }

    /// # Safety
    /// The address must have so many bytes of a slot that the executor leaves alone.
    pub(super) unsafe fn fetch(&self, from: u64, to: &mut [u8], max_wait: Duration) -> io::Result<()> {
        let bounce = self.bounce.lock().expect("nothing panics under this lock");
        for (part, from) in to.chunks_mut(BOUNCE_BYTES).zip((from..).step_by(BOUNCE_BYTES)) {
            // SAFETY: the caller vouches for the slot, and the part fits the buffer.
            unsafe {
                self.copy(bounce.address(), from, part.len(), max_wait)?;
                part.as_mut_ptr().copy_from(bounce.host_address() as *const u8, part.len());
            }
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Self::fetch`].
    pub(super) unsafe fn store(&self, from: &[u8], to: u64, max_wait: Duration) -> io::Result<()> {
        let bounce = self.bounce.lock().expect("nothing panics under this lock");
        for (part, to) in from.chunks(BOUNCE_BYTES).zip((to..).step_by(BOUNCE_BYTES)) {
            // SAFETY: as above.
            unsafe {
                part.as_ptr().copy_to(bounce.host_address() as *mut u8, part.len());
                self.copy(to, bounce.address(), part.len(), max_wait)?;
            }
        }
        Ok(())
    }

    /// Its error ends the proxy, since a copy that is still to come could spoil any later message.
    unsafe fn copy(&self, to: u64, from: u64, bytes: usize, max_wait: Duration) -> io::Result<()> {
        let (start, fatal) =
            (Instant::now(), |text: String| io::Error::new(io::ErrorKind::InvalidData, text));
        // Otherwise the calls would break another thread's capture.
        let has_ended = relax_capture_mode(|| {
            let _entered = self.context.enter()?;
            // SAFETY: the caller vouches for both ranges, which last as long as the buffers.
            unsafe { self.stream.copy(to, from, bytes) }?;
            self.stream.record(&self.done)?;
            while !self.done.is_done()? && start.elapsed() < max_wait {
                std::thread::yield_now();
            }
            self.done.is_done()
        });
        match has_ended.map_err(|error| fatal(error.to_string()))? {
            true => Ok(()),
            false => {
                Err(fatal("a copy between the GPU and TCP has not ended (see ALLFOLD_HOST_TIMEOUT)".into()))
            }
        }
    }
}
