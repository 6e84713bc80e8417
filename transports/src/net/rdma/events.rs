//! A device's asynchronous events, by which it tells of faults that no completion shows.

use std::io::{self, ErrorKind};
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rdma_mummy_sys::{ibv_ack_async_event, ibv_async_event, ibv_get_async_event};
use sideway::ibverbs::device::DeviceInfo;
use sideway::ibverbs::device_context::DeviceContext;

/// Each rank opens a device anew, so the events of its context concern that rank.
pub struct Events {
    context: Arc<DeviceContext>,
    is_dead: AtomicBool,
}

impl Events {
    pub fn new(context: Arc<DeviceContext>) -> io::Result<Self> {
        // SAFETY: the context is open, and keeps its descriptor.
        let descriptor = unsafe { BorrowedFd::borrow_raw(context.context().as_ref().async_fd) };
        rustix::io::ioctl_fionbio(descriptor, true)?;
        Ok(Self { context, is_dead: false.into() })
    }

    /// Takes the events that have come, up to the first that is a fault.
    pub fn check(&self) -> io::Result<()> {
        loop {
            let (severity, words) = match self.take() {
                Ok(kind) => describe(kind),
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                    return Ok(());
                }
                Err(error) => (Severity::Dead, format!("its events cannot be read: {error}")),
            };
            let text = format!("on {}, {words}", self.context.name());
            self.is_dead.fetch_or(severity == Severity::Dead, Ordering::Relaxed);
            match severity {
                Severity::News => log::info!("{text}"),
                Severity::Warning => log::warn!("{text}"),
                Severity::Fault | Severity::Dead => {
                    return Err(io::Error::other(format!("{text} (see dmesg)")));
                }
            }
        }
    }

    /// Whether the device has failed as a whole.
    pub fn is_dead(&self) -> bool {
        loop {
            // The event may be behind those of the device's queues.
            let (checked, is_dead) = (self.check(), self.is_dead.load(Ordering::Relaxed));
            if checked.is_ok() || is_dead {
                return is_dead;
            }
        }
    }

    fn take(&self) -> io::Result<u32> {
        let mut event = MaybeUninit::<ibv_async_event>::uninit();
        // SAFETY: the context is open, and the call fills the event. Its kind is read as a number, since the kernel may
        // know more kinds than the bindings.
        unsafe {
            if ibv_get_async_event(self.context.context().as_ptr(), event.as_mut_ptr()) != 0 {
                return Err(io::Error::last_os_error());
            }
            let kind = (&raw const (*event.as_ptr()).event_type).cast::<u32>().read();
            ibv_ack_async_event(event.as_mut_ptr());
            Ok(kind)
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Severity {
    News,
    /// Queue pairs outlast it, or else their requests fail.
    Warning,
    /// A queue has stopped for good.
    Fault,
    Dead,
}

fn describe(kind: u32) -> (Severity, String) {
    use Severity::*;
    use rdma_mummy_sys::ibv_event_type::*;
    let known = [
        (IBV_EVENT_DEVICE_FATAL, Dead, "the device has failed"),
        (IBV_EVENT_CQ_ERR, Fault, "a completion queue has failed"),
        (IBV_EVENT_QP_FATAL, Fault, "a queue pair has failed"),
        (IBV_EVENT_QP_REQ_ERR, Fault, "a queue pair has got an invalid request"),
        (IBV_EVENT_QP_ACCESS_ERR, Fault, "a peer's request could not reach registered memory"),
        (IBV_EVENT_SRQ_ERR, Fault, "a shared receive queue has failed"),
        (IBV_EVENT_WQ_FATAL, Fault, "a work queue has failed"),
        (IBV_EVENT_PORT_ERR, News, "a port has gone down"),
        (IBV_EVENT_LID_CHANGE, Warning, "a port's LID has changed"),
        (IBV_EVENT_PKEY_CHANGE, Warning, "a port's partition keys have changed"),
        (IBV_EVENT_GID_CHANGE, Warning, "a port's GIDs have changed"),
        (IBV_EVENT_PORT_ACTIVE, News, "a port has come up"),
    ];
    // The others tell of the subnet manager, of a link's speed, and of things that allfold does not use.
    let found = known.into_iter().find(|known| known.0 as u32 == kind);
    found.map_or((News, format!("the asynchronous event {kind} has come")), |it| (it.1, it.2.into()))
}
