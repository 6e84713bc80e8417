//! Messages through one of NCCL's net plugins.
//!
//! A plugin matches sends and receives in order, so each queue gets a link of its own when it is first used, and the
//! receiver keeps a receive posted for each free slot. The socket carries notes: the sender asks for a link, and the
//! receiver answers with its address, and later with credits.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind, Read};
use std::net::TcpStream;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use allfold_cuda::{Context, Entered, Stream};
use allfold_plugins::net::{Address, Device, Link, Memory, Net, Opening, Request};
use bytemuck::{Pod, Zeroable};
use rustix::net::SendFlags;

use super::mirror::{Message, Mirror};
use super::{Buffers, Connection, Port, Slots, Wire};
use crate::Direction;
use crate::layout::LARGEST_PAGE;

/// A link fails when its peer leaves, which is no fault. The socket has this long to say so.
const GRACE: Duration = Duration::from_secs(1);

pub fn ports(net: &Arc<Net>) -> Vec<Box<dyn Port>> {
    (0..net.devices.len()).map(|device| Box::new(Nic { net: net.clone(), device, gpu: None }) as _).collect()
}

#[derive(Clone)]
struct Nic {
    net: Arc<Net>,
    device: usize,
    gpu: Option<Arc<GpuSlots>>,
}

struct GpuSlots {
    context: Context,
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

    fn wires(&self, buffers: &Buffers, _: Option<Stream>, count: usize) -> io::Result<Vec<Box<dyn Wire>>> {
        let Device { most_bytes, takes_dmabuf, .. } = self.net.devices[self.device];
        let slots =
            buffers.peers.iter().flat_map(|(_, layout)| layout.links()).map(|link| link.queues.slot_bytes);
        if let Some(bytes) = slots.max().filter(|&bytes| bytes > most_bytes) {
            let text = format!(
                "the plugin takes at most {most_bytes} bytes at once, and a slot has {bytes}: lower NCCL_BUFFSIZE"
            );
            return Err(io::Error::new(ErrorKind::InvalidInput, text));
        }
        let (address, bytes) = buffers.slot_range();
        let gpu = match &buffers.slots {
            Slots::Host(_) => None,
            Slots::Gpu(memory) => {
                let dmabuf = takes_dmabuf.then(|| memory.dmabuf(bytes).ok()?).flatten();
                Some(Arc::new(GpuSlots { context: memory.context(), address, dmabuf }))
            }
        };
        Ok((0..count).map(|_| Box::new(Self { gpu: gpu.clone(), ..self.clone() }) as _).collect())
    }
}

impl Wire for Nic {
    fn connect(&self, socket: OwnedFd, direction: Direction, _: &Mirror) -> io::Result<Box<dyn Connection>> {
        Ok(Box::new(Carrier {
            notes: Notes {
                socket: socket.into(),
                incoming: Vec::new(),
                outgoing: Vec::new(),
                has_ended: false,
            },
            lanes: BTreeMap::new(),
            nic: self.clone(),
            direction,
            failure: None,
            _entered: self
                .gpu
                .as_ref()
                .map(|gpu| gpu.context.enter())
                .transpose()
                .map_err(io::Error::other)?,
        }))
    }
}

/// With no credits, it opens a link.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Note {
    queue: u32,
    credits: u32,
    address: Address,
}

struct Notes {
    socket: TcpStream,
    incoming: Vec<u8>,
    outgoing: Vec<u8>,
    /// The peer has left.
    has_ended: bool,
}

impl Notes {
    fn push(&mut self, queue: usize, credits: u32, address: Address) {
        self.outgoing.extend(bytemuck::bytes_of(&Note { queue: queue as u32, credits, address }));
    }

    /// A failure to write shows when the socket is next read.
    fn write(&mut self) {
        if !self.outgoing.is_empty() && !self.has_ended {
            self.outgoing
                .drain(..rustix::net::send(&self.socket, &self.outgoing, SendFlags::NOSIGNAL).unwrap_or(0));
        }
    }

    fn read(&mut self) -> Vec<Note> {
        let read = self.socket.read_to_end(&mut self.incoming);
        self.has_ended |= !read.is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        let whole = self.incoming.drain(..self.incoming.len() / size_of::<Note>() * size_of::<Note>());
        whole.as_slice().chunks(size_of::<Note>()).map(bytemuck::pod_read_unaligned).collect()
    }
}

/// One queue.
#[derive(Default)]
struct Lane {
    link: Option<Link>,
    opening: Option<Opening>,
    /// At the sender, what the plugin has not yet taken.
    backlog: VecDeque<Message>,
    /// Oldest first, each with whether it has become a flush.
    requests: VecDeque<(Request, Message, bool)>,
}

struct Carrier {
    // Declared first, so that the peer hears of the end before its links fail.
    notes: Notes,
    lanes: BTreeMap<usize, Lane>,
    nic: Nic,
    direction: Direction,
    failure: Option<(io::Error, Instant)>,
    _entered: Option<Entered>,
}

impl Carrier {
    fn take_notes(&mut self, mirror: &mut Mirror) -> io::Result<()> {
        for Note { queue, credits, address } in self.notes.read() {
            let (queue, Nic { net, device, .. }) = (queue as usize, &self.nic);
            mirror.slots_of(queue)?;
            let opening = match self.direction {
                Direction::Send if credits > 0 => {
                    mirror.repay(queue, credits)?;
                    continue;
                }
                Direction::Send => Opening::connect(net, *device, &address)?,
                Direction::Receive => {
                    let (opening, address) = Opening::listen(net, *device)?;
                    self.notes.push(queue, 0, address);
                    opening
                }
            };
            self.lanes.entry(queue).or_default().opening = Some(opening);
        }
        Ok(())
    }

    /// The first failure is kept, and the other lanes go on: they may hold the last data of a peer that has left.
    fn advance_lanes(&mut self, mirror: &mut Mirror) -> bool {
        let (sends, gpu, mut moved) = (self.direction == Direction::Send, self.nic.gpu.as_deref(), false);
        self.lanes.retain(|&queue, lane| {
            let advanced = lane.advance(queue, sends, gpu, mirror);
            let kept = advanced.map_err(|error| _ = self.failure.get_or_insert((error, Instant::now())));
            kept.map(|advanced| moved |= advanced).is_ok()
        });
        moved
    }
}

impl Lane {
    fn advance(
        &mut self,
        queue: usize,
        sends: bool,
        gpu: Option<&GpuSlots>,
        mirror: &mut Mirror,
    ) -> io::Result<bool> {
        let start = if sends { mirror.route.outbox } else { mirror.route.inbox };
        if let Some(opening) = &mut self.opening {
            let (slots, page) = (mirror.slots_of(queue)?, LARGEST_PAGE as u64);
            let (address, end) =
                (start + slots.start / page * page, start + slots.end.next_multiple_of(page));
            let dmabuf = gpu.and_then(|gpu| Some((gpu.dmabuf.as_ref()?.as_fd(), address - gpu.address)));
            let memory =
                Memory { address, bytes: (end - address) as usize, is_on_gpu: gpu.is_some(), dmabuf };
            // SAFETY: an inbox is whole pages, and outlives its pump.
            self.link = unsafe { opening.poll(memory) }?;
            self.opening.take_if(|_| self.link.is_some());
        }
        let Some(link) = &self.link else { return Ok(false) };
        let mut moved = false;
        // SAFETY: a request leaves the list when it ends. A slot is registered, and is left alone until its credit.
        unsafe {
            while let Some((request, message, is_flush)) = self.requests.front_mut()
                && let Some(bytes) = link.test(request)?
            {
                moved = true;
                let must_flush = !sends && gpu.is_some() && !*is_flush && bytes > 0;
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
        match self.direction {
            Direction::Receive => mirror.take_credits(|queue, slots| self.notes.push(queue, slots, [0; 128])),
            Direction::Send if self.notes.has_ended && mirror.has_messages() => {
                return Err(io::Error::other("it has closed its end"));
            }
            Direction::Send if self.failure.is_some() => {}
            Direction::Send => mirror.take_messages(|message| {
                let lane = self.lanes.entry(message.queue).or_insert_with(|| {
                    self.notes.push(message.queue, 0, [0; 128]);
                    Lane::default()
                });
                lane.backlog.push_back(message);
            }),
        }
        let moved = self.advance_lanes(mirror);
        self.notes.write();
        match self.failure.take_if(|(_, since)| !self.notes.has_ended && since.elapsed() > GRACE) {
            Some((error, _)) => Err(error),
            None => Ok(moved || stirred),
        }
    }

    fn finish(&mut self) -> bool {
        let is_idle = |lane: &Lane| lane.backlog.is_empty() && lane.requests.is_empty();
        self.direction == Direction::Receive
            || self.notes.has_ended
            || (self.failure.is_none() && self.lanes.values().all(is_idle))
    }
}
