//! Messages over TCP. Each is a header and the used part of a slot, which is read straight into its place.
//! A credit is a header alone. Every message has a free slot, so a slow channel never holds up another.
//!
//! A receiver opens with a receipt for each queue, so a connection that replaces a broken one loses and repeats nothing.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::time::Duration;

use allfold_control::net::Socket;
use allfold_control::net::wire::Cipher;

use super::mirror::{Message, Mirror};
use super::noise::Noise;
use super::stall::Stall;
use super::{Connection, Staging, Wire};
use crate::Direction;

/// The queue, and then the bytes of a message or the slots of a credit.
type Header = [[u8; 4]; 2];
const HEADER_BYTES: usize = size_of::<Header>();

#[derive(Clone)]
pub struct Tcp {
    /// If the slots are on the GPU.
    pub staging: Option<Arc<Staging>>,
    pub host_timeout: Duration,
    /// If all is to be encrypted, what adds to the connection's own key. That may be empty.
    pub key: Option<Arc<[u8]>>,
}

impl Wire for Tcp {
    fn connect(
        &self,
        socket: Socket,
        cipher: Cipher,
        direction: Direction,
        mirror: &Mirror,
    ) -> io::Result<Box<dyn Connection>> {
        let noise =
            self.key.as_ref().map(|key| Noise::new(&cipher.export_key(key), direction == Direction::Send));
        let stream = Stream {
            socket,
            noise: noise.transpose()?,
            readable: true,
            writable: true,
            has_ended: false,
            header: Default::default(),
            header_bytes: 0,
        };
        Ok(match direction {
            Direction::Send => Box::new(Sender {
                stream,
                receipts: 0..mirror.receipts().len(),
                messages: VecDeque::new(),
                sent: 0,
                is_shut: false,
                is_acknowledged: true,
                stall: Stall::default(),
                wire: self.clone(),
                staged: None,
            }),
            Direction::Receive => {
                let credits = mirror.receipts().flatten().flat_map(u32::to_le_bytes).collect();
                Box::new(Receiver { stream, rest: None, credits, wire: self.clone(), staged: Vec::new() })
            }
        })
    }
}

fn header(queue: usize, number: u32) -> Header {
    [queue as u32, number].map(u32::to_le_bytes)
}

fn broken(error: impl Into<io::Error>) -> io::Error {
    io::Error::new(ErrorKind::Interrupted, error.into())
}

fn send(socket: &Socket, slices: &[IoSlice], writable: &mut bool) -> io::Result<usize> {
    let written = socket.send(slices);
    *writable = !written.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
    if *writable { written.map_err(broken) } else { Ok(0) }
}

struct Stream {
    socket: Socket,
    noise: Option<Noise>,
    readable: bool,
    writable: bool,
    /// The peer has closed its end.
    has_ended: bool,
    header: Header,
    header_bytes: usize,
}

impl Stream {
    fn stir(&mut self, stirred: bool) {
        self.readable |= stirred && !self.has_ended;
        self.writable |= stirred;
    }

    /// Reads into `data` and then into the header. Returns the bytes of data, or `None` if nothing came.
    fn read(&mut self, data: &mut [u8]) -> io::Result<Option<usize>> {
        if !self.readable {
            return Ok(None);
        }
        let (wanted, header) = (data.len(), &mut self.header.as_flattened_mut()[self.header_bytes..]);
        let slices = &mut [IoSliceMut::new(data), IoSliceMut::new(header)];
        let read = match &mut self.noise {
            Some(noise) => noise.read(&self.socket, slices),
            None => (&self.socket).read_vectored(slices),
        };
        match read {
            Ok(bytes @ 1..) => {
                self.header_bytes += bytes.saturating_sub(wanted);
                return Ok(Some(bytes.min(wanted)));
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            // A new connection would hide that somebody alters the traffic.
            Err(error) if error.kind() == ErrorKind::InvalidData => return Err(error),
            Err(error) => return Err(broken(error)),
            Ok(0) => self.has_ended = true,
        }
        self.readable = false;
        Ok(None)
    }

    fn take_header(&mut self) -> Option<(usize, u32)> {
        (self.header_bytes == HEADER_BYTES).then(|| {
            self.header_bytes = 0;
            (u32::from_le_bytes(self.header[0]) as usize, u32::from_le_bytes(self.header[1]))
        })
    }

    /// What it has taken may still need a flush.
    fn write(&mut self, slices: &mut [IoSlice]) -> io::Result<usize> {
        match &mut self.noise {
            Some(noise) => noise.write(slices),
            None => send(&self.socket, slices, &mut self.writable),
        }
    }

    /// Sends what it can of the encrypted bytes, and says whether that was any.
    fn flush(&mut self) -> io::Result<bool> {
        let Some(noise) = self.noise.as_mut().filter(|it| self.writable && !it.unsent().is_empty()) else {
            return Ok(false);
        };
        let sent = send(&self.socket, &[IoSlice::new(noise.unsent())], &mut self.writable)?;
        noise.note_sent(sent);
        Ok(sent > 0)
    }

    fn is_flushed(&self) -> bool {
        self.noise.as_ref().is_none_or(|noise| noise.unsent().is_empty())
    }

    /// What an older kernel does not tell is 0.
    fn info(&self) -> io::Result<libc::tcp_info> {
        // SAFETY: zeros are right for every field, and the kernel writes no more than the length.
        unsafe {
            let (mut info, mut length) =
                (std::mem::zeroed::<libc::tcp_info>(), size_of::<libc::tcp_info>() as libc::socklen_t);
            let (socket, place) = (self.socket.as_fd().as_raw_fd(), (&raw mut info).cast());
            match libc::getsockopt(socket, libc::IPPROTO_TCP, libc::TCP_INFO, place, &mut length) {
                0 => Ok(info),
                _ => Err(io::Error::last_os_error()),
            }
        }
    }
}

struct Sender {
    stream: Stream,
    /// The queues whose receipts are still to come.
    receipts: Range<usize>,
    messages: VecDeque<(Header, Message)>,
    /// The bytes of the first message that have gone out, with its header.
    sent: usize,
    is_shut: bool,
    /// The peer's host has all that was written, so there is no need to ask.
    is_acknowledged: bool,
    stall: Stall,
    wire: Tcp,
    /// The first message's data, if that has been fetched from the GPU.
    staged: Option<Vec<u8>>,
}

impl Sender {
    fn stage(&mut self, mirror: &Mirror) -> io::Result<()> {
        let (Some(staging), None) = (&self.wire.staging, &self.staged) else { return Ok(()) };
        let Message { offset, bytes, .. } = self.messages[0].1;
        let data = self.staged.insert(vec![0; bytes]);
        // SAFETY: the message lies in the outbox, and the executor leaves it alone until its credit comes.
        unsafe { staging.fetch(mirror.route.outbox + offset, data, self.wire.host_timeout) }
    }
}

impl Connection for Sender {
    fn has_worked(&self) -> bool {
        self.receipts.is_empty()
    }

    fn advance(&mut self, mirror: &mut Mirror, stirred: bool) -> io::Result<bool> {
        const MAX_AT_ONCE: usize = 16;
        self.stream.stir(stirred);
        let mut moved = false;
        while self.stream.read(&mut [])?.is_some() {
            if let Some((first, second)) = self.stream.take_header() {
                match self.receipts.next() {
                    Some(queue) => mirror.resume(queue, [first as u32, second])?,
                    None => mirror.repay(first, second)?,
                }
            }
            moved = true;
        }
        if self.stream.has_ended && !self.is_shut {
            return Err(broken(ErrorKind::UnexpectedEof));
        } else if self.receipts.is_empty() {
            mirror.take_messages(|message| {
                self.messages.push_back((header(message.queue, message.bytes as u32), message))
            });
        }
        if self.stream.writable && !self.messages.is_empty() {
            self.stage(mirror)?;
            let mut slices = [[IoSlice::new(&[]); 2]; MAX_AT_ONCE];
            let count = if self.staged.is_some() { 1 } else { self.messages.len().min(MAX_AT_ONCE) };
            for (slices, (header, Message { offset, bytes, .. })) in
                slices[..count].iter_mut().zip(&self.messages)
            {
                // SAFETY: the message lies in the outbox, and the executor leaves it alone until its credit comes.
                let in_slot = || unsafe {
                    std::slice::from_raw_parts((mirror.route.outbox + offset) as *const u8, *bytes)
                };
                *slices =
                    [header.as_flattened(), self.staged.as_deref().unwrap_or_else(in_slot)].map(IoSlice::new);
            }
            let mut slices = slices[..count].as_flattened_mut();
            IoSlice::advance_slices(&mut slices, self.sent);
            self.sent += self.stream.write(slices)?;
            self.is_acknowledged = false;
            while let Some(rest) =
                self.messages.front().and_then(|first| self.sent.checked_sub(HEADER_BYTES + first.1.bytes))
            {
                (self.sent, self.staged) = (rest, None);
                self.messages.pop_front();
            }
            moved |= self.stream.writable;
        }
        let flushed = self.stream.flush()?;
        self.is_acknowledged &= !flushed;
        Ok(moved || flushed)
    }

    /// A receiver that reads nothing closes its window, and its host still acknowledges all that was sent. `TCP_USER_TIMEOUT`
    /// would end such a connection too.
    fn check(&mut self) -> io::Result<()> {
        if self.is_acknowledged {
            return Ok(());
        }
        let info = self.stream.info()?;
        let (is_in_flight, is_queued) = (info.tcpi_unacked > 0, info.tcpi_notsent_bytes > 0);
        self.is_acknowledged = !is_in_flight && !is_queued;
        let is_under_way = is_in_flight || (is_queued && info.tcpi_snd_wnd > 0);
        // The proxy gives a new connection the other half.
        if self.stall.observe(is_under_way.then_some(info.tcpi_bytes_acked)) <= self.wire.host_timeout / 2 {
            return Ok(());
        }
        self.stream.socket.abandon();
        let text = format!(
            "its data has made no progress for {} s (see ALLFOLD_HOST_TIMEOUT), though the peer answers: check that every \
             link on the way takes the hosts' MTU of {}",
            self.wire.host_timeout.as_secs_f64(),
            info.tcpi_pmtu
        );
        Err(io::Error::new(ErrorKind::TimedOut, text))
    }

    /// Closing at once could reset the connection and lose its last bytes. The peer closes when it has them all.
    fn finish(&mut self) -> bool {
        let has_sent_all = self.receipts.is_empty() && self.messages.is_empty() && self.stream.is_flushed();
        if has_sent_all && !std::mem::replace(&mut self.is_shut, true) {
            self.stream.socket.shut();
        }
        self.is_shut && self.stream.has_ended
    }
}

struct Receiver {
    stream: Stream,
    /// What has not come yet of the message under way.
    rest: Option<Message>,
    credits: Vec<u8>,
    wire: Tcp,
    /// The whole of that message, if its slot is on the GPU.
    staged: Vec<u8>,
}

impl Connection for Receiver {
    fn advance(&mut self, mirror: &mut Mirror, stirred: bool) -> io::Result<bool> {
        self.stream.stir(stirred);
        let mut moved = false;
        loop {
            let (offset, bytes) = self.rest.map_or((0, 0), |rest| (rest.offset, rest.bytes));
            let whole = self.staged.len();
            let data = match self.wire.staging {
                Some(_) => &mut self.staged[whole - bytes..],
                // SAFETY: the range lies in a slot of the inbox that the executor has given back.
                None => unsafe {
                    std::slice::from_raw_parts_mut((mirror.route.inbox + offset) as *mut u8, bytes)
                },
            };
            let Some(read) = self.stream.read(data)? else { break };
            self.rest =
                self.rest.map(|rest| Message { offset: offset + read as u64, bytes: bytes - read, ..rest });
            self.deliver(mirror)?;
            if let Some((queue, bytes)) = self.stream.take_header() {
                self.rest = Some(mirror.expect(queue, bytes as usize)?);
                self.staged.resize(if self.wire.staging.is_some() { bytes as usize } else { 0 }, 0);
                self.deliver(mirror)?;
            }
            moved = true;
        }
        if self.stream.has_ended {
            // The sender waits for this.
            self.stream.socket.shut();
            return Err(broken(ErrorKind::UnexpectedEof));
        }

        mirror.take_credits(|queue, slots| self.credits.extend(header(queue, slots).as_flattened()));
        if self.stream.writable && !self.credits.is_empty() {
            // What the peer has sent is read first, and then a read finds the failure.
            let written = self.stream.write(&mut [IoSlice::new(&self.credits)]).unwrap_or(self.credits.len());
            self.credits.drain(..written);
            moved |= written > 0;
        }
        Ok(self.stream.flush().unwrap_or(false) || moved)
    }

    fn finish(&mut self) -> bool {
        true
    }
}

impl Receiver {
    fn deliver(&mut self, mirror: &mut Mirror) -> io::Result<()> {
        let Some(Message { queue, offset: end, .. }) = self.rest.take_if(|rest| rest.bytes == 0) else {
            return Ok(());
        };
        if let Some(staging) = &self.wire.staging {
            let slot = mirror.route.inbox + end - self.staged.len() as u64;
            // SAFETY: that is a slot of the inbox that the executor has given back.
            unsafe { staging.store(&self.staged, slot, self.wire.host_timeout) }?;
        }
        mirror.deliver(queue);
        Ok(())
    }
}
