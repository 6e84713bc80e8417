//! Messages through one of NCCL's net plugins.
//!
//! A plugin matches sends and receives in order, so each queue has a link of its own. A plugin may wait for all running
//! kernels while it opens or closes a link. So all links are opened during init, and none is closed before its proxy ends.
//! From a queue's first use on, the receiver keeps a receive posted for each free slot.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use allfold_control::net::Socket;
use allfold_control::net::wire::{Cipher, FramedSocket};
use allfold_cuda::Context;
use allfold_plugins::net::{Device, Link, Memory, Net, Opening, Request};
use serde::{Deserialize, Serialize};

use super::mirror::{Message, Mirror};
use super::signals::IS_EXITING;
use super::{Buffers, Connection, GRACE, Port, Slots, Wire, WireOptions};
use crate::Direction;
use crate::layout::LARGEST_PAGE;

pub fn ports(net: &Arc<Net>) -> Vec<Box<dyn Port>> {
    let nic = |device| Nic { net: net.clone(), device, context: None, gpu: None };
    (0..net.devices.len()).map(|device| Box::new(nic(device)) as _).collect()
}

#[derive(Clone)]
struct Nic {
    net: Arc<Net>,
    device: usize,
    context: Option<Context>,
    gpu: Option<Arc<GpuSlots>>,
}

struct GpuSlots {
    address: u64,
    dmabuf: Option<OwnedFd>,
}

impl Port for Nic {
    fn device(&self) -> &str {
        &self.net.devices[self.device].name
    }

    fn fabric(&self) -> &str {
        &self.net.name
    }

    fn speed(&self) -> Option<f64> {
        self.net.devices[self.device].speed
    }

    fn reaches_gpus(&self) -> bool {
        self.net.devices[self.device].reaches_gpus
    }

    fn wires(&self, buffers: &Buffers, options: WireOptions) -> io::Result<Vec<Box<dyn Wire>>> {
        let Device { max_bytes, takes_dmabuf, .. } = self.net.devices[self.device];
        let slots =
            buffers.peers.iter().flat_map(|(_, layout)| layout.links()).map(|link| link.queues.slot_bytes);
        if let Some(bytes) = slots.max().filter(|&bytes| bytes > max_bytes) {
            let text = format!(
                "the plugin takes at most {max_bytes} bytes at once, and a slot has {bytes}: lower NCCL_BUFFSIZE"
            );
            return Err(io::Error::new(ErrorKind::InvalidInput, text));
        }
        let (address, bytes) = buffers.slot_range();
        let gpu = match &buffers.slots {
            Slots::Host(_) => None,
            Slots::Gpu(memory) => {
                let dmabuf = takes_dmabuf.then(|| memory.dmabuf(bytes).ok()?).flatten();
                Some(Arc::new(GpuSlots { address, dmabuf }))
            }
        };
        let nic = Self { context: buffers.context, gpu, ..self.clone() };
        Ok((0..options.count).map(|_| Box::new(nic.clone()) as _).collect())
    }
}

impl Wire for Nic {
    /// It asks nothing of the plugin. A failure here would close the socket, and the peer would report that in place of the cause.
    fn connect(
        &self,
        socket: Socket,
        cipher: Cipher,
        direction: Direction,
        mirror: &Mirror,
    ) -> io::Result<Box<dyn Connection>> {
        Ok(Box::new(Carrier {
            notes: FramedSocket::new(socket, cipher),
            end: None,
            channels: (0..mirror.queues()).map(|_| Channel::default()).collect(),
            unconnected: mirror.queues(),
            in_use: Vec::new(),
            nic: self.clone(),
            direction,
            failure: None,
        }))
    }

    fn waits_for_kernels(&self) -> bool {
        true
    }

    fn context(&self) -> Option<Context> {
        self.context
    }
}

/// What the socket carries, each with its queue.
#[derive(Serialize, Deserialize)]
enum Note {
    /// Of the receiver's listener.
    Address(Vec<u8>),
    /// The sender has its first message.
    InUse,
    Credits(u32),
}

/// One queue.
#[derive(Default)]
struct Channel {
    link: Option<Link>,
    opening: Option<Opening>,
    is_in_use: bool,
    /// At the sender, what the plugin has not yet taken.
    backlog: VecDeque<Message>,
    /// Oldest first, each with whether it has become a flush.
    requests: VecDeque<(Request, Message, bool)>,
}

struct Carrier {
    // Declared first, so that the peer hears of the end before its links fail.
    notes: FramedSocket,
    /// How the socket has ended.
    end: Option<ErrorKind>,
    /// By queue.
    channels: Vec<Channel>,
    unconnected: usize,
    /// The queues that are polled, less those whose links have failed. Most of a large job's are never used.
    in_use: Vec<usize>,
    nic: Nic,
    direction: Direction,
    failure: Option<(io::Error, Instant)>,
}

impl Carrier {
    fn take_notes(&mut self, mirror: &mut Mirror) -> io::Result<()> {
        let bad = || io::Error::other("a note fits no queue");
        while self.end.is_none() {
            let (queue, note): (usize, Note) = match self.notes.receive() {
                Ok(Some(note)) => note,
                Ok(None) => break,
                Err(error) if error.kind() == ErrorKind::UnexpectedEof || error.raw_os_error().is_some() => {
                    self.end = Some(error.kind());
                    break;
                }
                Err(garbled) => return Err(garbled),
            };
            let channel = self.channels.get_mut(queue).ok_or_else(bad)?;
            match (self.direction, note) {
                (Direction::Send, Note::Credits(slots)) => mirror.repay(queue, slots)?,
                (Direction::Send, Note::Address(address)) if channel.link.is_none() => {
                    let address = address.try_into().map_err(|_| bad())?;
                    channel.opening = Some(Opening::connect(&self.nic.net, self.nic.device, &address)?);
                }
                (Direction::Receive, Note::InUse) => self.in_use.push(queue),
                _ => return Err(bad()),
            }
        }
        Ok(())
    }

    /// Says whether a link has opened.
    fn open_links(&mut self, mirror: &Mirror) -> io::Result<bool> {
        let before = self.unconnected;
        for (queue, channel) in self.channels.iter_mut().enumerate() {
            if self.direction == Direction::Receive && channel.link.is_none() && channel.opening.is_none() {
                let (opening, address) = Opening::listen(&self.nic.net, self.nic.device)?;
                channel.opening = Some(opening);
                self.notes.push(&(queue, Note::Address(address.into())));
            }
            let Some(opening) = &mut channel.opening else { continue };
            let (start, page) = (slots_start(mirror, self.direction), LARGEST_PAGE as u64);
            let (slots, gpu) = (mirror.slots_of(queue), self.nic.gpu.as_deref());
            let (address, end) =
                (start + slots.start / page * page, start + slots.end.next_multiple_of(page));
            let dmabuf = gpu.and_then(|gpu| Some((gpu.dmabuf.as_ref()?.as_fd(), address - gpu.address)));
            let memory =
                Memory { address, bytes: (end - address) as usize, is_on_gpu: gpu.is_some(), dmabuf };
            // SAFETY: an inbox is whole pages, and outlives its proxy.
            if let Some(link) = unsafe { opening.poll(memory) }? {
                (channel.link, channel.opening) = (Some(link), None);
                self.unconnected -= 1;
            }
        }
        if self.unconnected > 0 && self.end.is_some() {
            return Err(io::Error::other("it has closed its end before the plugin had connected"));
        }
        Ok(self.unconnected < before)
    }

    /// The first failure is kept, and the other channels go on: they may hold the last data of a peer that has left.
    fn advance_channels(&mut self, mirror: &mut Mirror) -> bool {
        let (is_on_gpu, mut moved) = (self.nic.gpu.is_some(), false);
        self.in_use.retain(|&queue| {
            let advanced = self.channels[queue].advance(queue, self.direction, is_on_gpu, mirror);
            let kept = advanced.map_err(|error| _ = self.failure.get_or_insert((error, Instant::now())));
            kept.map(|advanced| moved |= advanced).is_ok()
        });
        moved
    }

    /// A receiver that has left needs no more. One that is cut off may owe credits.
    fn is_cut_off(&self, mirror: &Mirror) -> bool {
        self.end.is_some_and(|end| {
            mirror.has_messages() || (end != ErrorKind::UnexpectedEof && !self.in_use.is_empty())
        })
    }
}

impl Drop for Carrier {
    /// A process may exit while a kernel waits, so its links are left open.
    fn drop(&mut self) {
        if IS_EXITING.load(Ordering::SeqCst) {
            std::mem::forget(std::mem::take(&mut self.channels));
        }
    }
}

fn slots_start(mirror: &Mirror, direction: Direction) -> u64 {
    if direction == Direction::Send { mirror.route.outbox } else { mirror.route.inbox }
}

impl Channel {
    fn advance(
        &mut self,
        queue: usize,
        direction: Direction,
        is_on_gpu: bool,
        mirror: &mut Mirror,
    ) -> io::Result<bool> {
        let (start, sends) = (slots_start(mirror, direction), direction == Direction::Send);
        let Some(link) = &self.link else { return Ok(false) };
        let mut moved = false;
        // SAFETY: a request leaves the list when it ends. A slot is registered, and is left alone until its credit.
        unsafe {
            while let Some((request, message, is_flush)) = self.requests.front_mut()
                && let Some(bytes) = link.test(request)?
            {
                moved = true;
                let must_flush = !sends && is_on_gpu && !*is_flush && bytes > 0;
                if must_flush && let Some(flush) = link.flush(start + message.offset, bytes)? {
                    (*request, *is_flush) = (flush, true);
                    continue;
                }
                self.requests.pop_front();
                if !sends {
                    mirror.deliver(queue);
                }
            }
            // No plugin allows fewer requests than a queue has slots.
            while self.requests.len() < mirror.depth(queue)
                && let Some(message) = if sends {
                    self.backlog.front().copied()
                } else {
                    mirror.vacancy(queue, self.requests.len())
                }
                && let Some(request) = link.start(start + message.offset, message.bytes)?
            {
                self.backlog.pop_front();
                self.requests.push_back((request, message, false));
                moved = true;
            }
        }
        Ok(moved)
    }
}

impl Connection for Carrier {
    fn advance(&mut self, mirror: &mut Mirror, stirred: bool) -> io::Result<bool> {
        if stirred {
            self.take_notes(mirror)?;
        }
        let opened = self.unconnected > 0 && self.open_links(mirror)?;
        match self.direction {
            Direction::Receive => {
                mirror.take_credits(|queue, slots| self.notes.push(&(queue, Note::Credits(slots))))
            }
            Direction::Send if self.is_cut_off(mirror) => {
                return Err(io::Error::other("it has closed its end"));
            }
            Direction::Send if self.failure.is_some() => {}
            Direction::Send => mirror.take_messages(|message| {
                let channel = &mut self.channels[message.queue];
                if !std::mem::replace(&mut channel.is_in_use, true) {
                    self.notes.push(&(message.queue, Note::InUse));
                    self.in_use.push(message.queue);
                }
                channel.backlog.push_back(message);
            }),
        }
        let moved = self.advance_channels(mirror);
        self.notes.flush();
        match self.failure.take_if(|(_, since)| self.end.is_none() && since.elapsed() > GRACE) {
            Some((error, _)) => Err(error),
            None => Ok(moved || opened || stirred),
        }
    }

    fn unconnected(&self) -> usize {
        self.unconnected
    }

    fn finish(&mut self) -> bool {
        let is_idle = |channel: &Channel| channel.backlog.is_empty() && channel.requests.is_empty();
        self.direction == Direction::Receive
            || self.end.is_some()
            || (self.failure.is_none() && self.channels.iter().all(is_idle))
    }
}
