//! The side that maps the peers' registrations.

use std::io::ErrorKind;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::JoinHandle;
use std::time::Duration;

use allfold_control::net::wire;
use allfold_cuda::{AddressRange, Context, ImportedMemory, IpcHandle, relax_capture_mode};
use bytemuck::Zeroable;
use rustix::net::sockopt::{Timeout, set_socket_timeout};

use super::{ENDED, MAX_REGISTRATIONS, Request, Table};

/// The first pause before a request is tried again.
const PAUSE: Duration = Duration::from_millis(20);

/// The thread that maps the peers' registrations for a rank. To drop it unmaps them, so the rank's kernels must have ended.
pub struct Importer {
    table: Arc<Table>,
    stops: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Importer {
    pub fn start(table: Arc<Table>, socket: OwnedFd, context: Context) -> std::io::Result<Self> {
        let stops = Arc::<AtomicBool>::default();
        let mut importer = Self { table: table.clone(), stops: stops.clone(), thread: None };
        let serve = move || {
            let mut imports =
                Imports { table, context, mapped: Vec::new(), waiting: Vec::new(), pause: PAUSE };
            while !stops.load(SeqCst) {
                if let Err(error) = imports.listen(&socket) {
                    return log::info!(
                        "rank {} maps no more of its peers' buffers: {error}",
                        imports.table.rank
                    );
                }
                imports.unmap_ended();
                imports.map_waiting();
            }
        };
        let thread = std::thread::Builder::new().name("allfold-import".into());
        importer.thread = Some(thread.spawn(|| relax_capture_mode(serve))?);
        Ok(importer)
    }
}

impl Drop for Importer {
    fn drop(&mut self) {
        self.stops.store(true, SeqCst);
        _ = wire::send_with(&self.table.sockets[self.table.rank], &[0], None);
        _ = self.thread.take().map(JoinHandle::join);
    }
}

/// What an importer's thread keeps.
struct Imports {
    table: Arc<Table>,
    context: Context,
    /// Each registration's row, its address, and what keeps it mapped.
    mapped: Vec<(usize, u64, Box<dyn Send>)>,
    /// Those whose address is in use. That may be for another communicator, so they are also tried again after ever longer
    /// pauses.
    waiting: Vec<(Request, Option<OwnedFd>)>,
    pause: Duration,
}

impl Imports {
    /// Waits for a message, or for the end of a pause.
    fn listen(&mut self, socket: &OwnedFd) -> std::io::Result<()> {
        set_socket_timeout(socket, Timeout::Recv, (!self.waiting.is_empty()).then_some(self.pause))?;
        let mut request = Request::zeroed();
        match wire::receive_with(socket, bytemuck::bytes_of_mut(&mut request)) {
            Ok((length, descriptor)) if length == size_of::<Request>() => {
                self.waiting.push((request, descriptor));
                self.pause = PAUSE;
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => self.pause *= 2,
            Err(error) if error.kind() != ErrorKind::Interrupted => return Err(error),
            _ => {}
        }
        Ok(())
    }

    fn unmap_ended(&mut self) {
        let table = &self.table;
        // A registration that ends after this look may outlast the unmapping, so it is left for the next.
        let ended =
            Vec::from_iter((0..table.rows().len()).filter(|&row| table.word(row).load(SeqCst) == ENDED));
        self.mapped.retain(|(row, start, _)| table.word(*row).load(SeqCst) == *start);
        ended.into_iter().for_each(|row| _ = table.word(row).compare_exchange(ENDED, 0, SeqCst, SeqCst));
    }

    fn map_waiting(&mut self) {
        self.waiting.retain(|(request @ Request { row, mark, .. }, descriptor)| {
            let word = self.table.word(*row);
            if word.load(SeqCst) != *mark {
                return false;
            }
            match map(self.context, request, descriptor.as_ref()) {
                Ok((start, memory)) => {
                    let is_wanted = word.compare_exchange(*mark, start, SeqCst, SeqCst).is_ok();
                    self.mapped.extend(is_wanted.then_some((*row, start, memory)));
                    false
                }
                Err(error) => {
                    log::info!(
                        "rank {} cannot map a buffer of rank {}: {error}",
                        self.table.rank,
                        row / MAX_REGISTRATIONS
                    );
                    error.is_address_in_use()
                }
            }
        });
    }
}

/// Gives the address, and what keeps it mapped.
fn map(
    context: Context,
    request: &Request,
    descriptor: Option<&OwnedFd>,
) -> allfold_cuda::Result<(u64, Box<dyn Send>)> {
    let Some(descriptor) = descriptor else {
        return ImportedMemory::new(context, IpcHandle(request.handle))
            .map(|it| (it.address(), Box::new(it) as _));
    };
    let range = AddressRange::reserve(context, request.bytes)?;
    range.import(0, request.bytes, allfold_cuda::Exported::Descriptor(descriptor.as_fd()))?;
    Ok((range.address(), Box::new(range)))
}
