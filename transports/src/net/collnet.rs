//! A rank's link to itself, on which a plugin sums each message with those of the rail's other ranks.
//!
//! The plugin has one queue for all channels, so the slices go to it in their order within the call. Each is summed in its slot, which the
//! executor then reads as a message that has come. So that finds its own op tag there. In its place the network compares the calls: it
//! sums their digests too, and no result is delivered unless those are equal.

use std::collections::VecDeque;
use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use allfold_kernels::{End, IS_BFLOAT, SliceLabel};
use allfold_plugins::net::collnet::{DataType, Group, Region};
use allfold_plugins::net::{Memory, Request};

use super::mirror::{Message, Mirror};
use super::{Buffers, Connectors, Slots};
use crate::layout::LINE;

/// Of sums, and likewise of flushes. NCCL has as many under way.
const MAX_REQUESTS: usize = 8;

/// A type that a switch may sum.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Summand {
    F32,
    F16,
    Bf16,
}

impl Summand {
    pub const ALL: [Self; 3] = [Self::F32, Self::F16, Self::Bf16];

    /// From the [`SliceLabel::element`] of a float.
    fn of_code(code: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|&it| code == [32, 16, 16 + IS_BFLOAT][it as usize])
    }

    fn data_type(self) -> DataType {
        [DataType::F32, DataType::F16, DataType::Bf16][self as usize]
    }

    fn size(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }
}

/// A digest, a byte in each number. So the sums of up to 65,536 hosts are exact.
type Digest = [f32; 4];

fn spell(digest: u32) -> Digest {
    digest.to_le_bytes().map(f32::from)
}

/// A rank's place in the group of its rail.
pub struct Rail {
    /// Declared first, so that it lets go of the digests before they are freed.
    group: Group,
    /// One for each request that may be under way.
    digests: Box<[Digest; MAX_REQUESTS]>,
    region: Region,
}

impl Rail {
    /// Tests the group on known data. All its members must call this.
    pub fn new(mut group: Group, place: usize, timeout: Duration) -> io::Result<Self> {
        let mut digests = Box::new([Digest::default(); MAX_REQUESTS]);
        let memory = Memory {
            address: digests.as_mut_ptr() as u64,
            bytes: size_of_val(&*digests),
            is_on_gpu: false,
            dmabuf: None,
        };
        // SAFETY: the rail keeps the digests for longer than the group.
        let region = unsafe { group.register(memory) }?;
        let (mut rail, start) = (Self { group, digests, region }, Instant::now());
        let pause = || {
            std::thread::sleep(Duration::from_millis(1));
            let overdue = || io::Error::other("a test sum has not ended (see ALLFOLD_HOST_TIMEOUT)");
            (start.elapsed() < timeout).then_some(()).ok_or_else(overdue)
        };
        let request = loop {
            match rail.start_digest(0, spell(place as u32))? {
                Some(request) => break request,
                None => pause()?,
            }
        };
        // SAFETY: the request is the group's.
        while !unsafe { rail.group.has_ended(&request) }? {
            pause()?;
        }
        let expected =
            std::array::from_fn(|at| (0..rail.group.members as u32).map(|it| spell(it)[at]).sum::<f32>());
        if rail.digest(0) == expected { Ok(rail) } else { Err(io::Error::other("a test sum is wrong")) }
    }

    /// For each [`Summand`].
    pub fn can_sum(&self) -> io::Result<[bool; 3]> {
        let [a, b, c] = Summand::ALL.map(|it| self.group.can_sum(it.data_type()));
        Ok([a?, b?, c?])
    }

    pub fn plugin(&self) -> &str {
        self.group.plugin()
    }

    pub(super) fn reaches_gpus(&self) -> bool {
        self.group.device.reaches_gpus
    }

    /// No request may be under way on that place.
    fn start_digest(&mut self, place: usize, digest: Digest) -> io::Result<Option<Request>> {
        self.digests[place] = digest;
        // SAFETY: the digests are registered.
        unsafe {
            self.group.sum(self.region, &raw mut self.digests[place] as u64, digest.len(), DataType::F32)
        }
    }

    fn digest(&self, place: usize) -> Digest {
        // SAFETY: it is a place of the array, which a NIC has written.
        unsafe { (&raw const self.digests[place]).read_volatile() }
    }
}

#[derive(Clone, Copy)]
enum Sum {
    Digest(u32),
    Slice(Message, Summand),
}

pub(super) struct Reducer {
    rail: Rail,
    pub mirror: Mirror,
    slots: Region,
    is_on_gpu: bool,
    /// Of the next slice, and whether that starts a call.
    channel: usize,
    starts_call: bool,
    /// What the plugin has not yet taken, then what it sums, and the channels of what it flushes. An empty slice needs no request.
    backlog: VecDeque<Sum>,
    summing: VecDeque<(Option<Request>, Sum)>,
    flushing: VecDeque<(Option<Request>, usize)>,
    /// The sums that have ended.
    ended: usize,
    /// The ranks' calls differ, so it does no more. Their watchdogs say how.
    has_clashed: bool,
}

impl Reducer {
    /// Also gives the connectors of the link.
    ///
    /// # Safety
    /// The buffers must be those of one link, and outlive it.
    pub unsafe fn new(mut rail: Rail, buffers: &Buffers) -> io::Result<(Self, Connectors)> {
        let ((address, bytes), device) = (buffers.slot_range(), &rail.group.device);
        let (is_on_gpu, dmabuf) = match &buffers.slots {
            Slots::Host(_) => (false, None),
            Slots::Gpu(memory) => (true, device.takes_dmabuf.then(|| memory.dmabuf(bytes).ok()?).flatten()),
        };
        let memory = Memory { address, bytes, is_on_gpu, dmabuf: dmabuf.as_ref().map(|it| (it.as_fd(), 0)) };
        let (_, layout, route) = buffers.proxy_routes().next().expect("there is a link");
        // SAFETY: the caller vouches for the buffers.
        let (slots, mirror) = unsafe { (rail.group.register(memory)?, Mirror::new(layout, route, |_| true)) };
        let mut connectors = buffers.connectors();
        for (_, [receiver, sender]) in &mut connectors {
            (receiver.slots, sender.end) = (sender.slots, End::SenderToCollNet as u8);
        }
        let (channel, backlog, summing, flushing, ended, has_clashed) = Default::default();
        Ok((
            Self {
                rail,
                mirror,
                slots,
                is_on_gpu,
                channel,
                starts_call: true,
                backlog,
                summing,
                flushing,
                ended,
                has_clashed,
            },
            connectors,
        ))
    }

    /// Says whether anything moved.
    pub fn advance(&mut self) -> io::Result<bool> {
        let (before, mut credits) = ((self.ended, self.summing.len(), self.flushing.len()), Vec::new());
        self.mirror.take_credits(|channel, slots| credits.push((channel, slots)));
        credits.into_iter().try_for_each(|(channel, slots)| self.mirror.repay(channel, slots))?;
        if !self.has_clashed {
            self.take_slices();
            self.start_sums()?;
            self.end_sums()?;
        }
        self.end_flushes()?;
        Ok(before != (self.ended, self.summing.len(), self.flushing.len()))
    }

    fn take_slices(&mut self) {
        while let Some((message, label)) = self.mirror.take_labelled(self.channel) {
            let SliceLabel { element, is_last, channels, digest } = label;
            let starts_call = std::mem::replace(&mut self.starts_call, is_last != 0);
            self.backlog.extend(starts_call.then_some(Sum::Digest(digest)));
            self.backlog.push_back(Sum::Slice(
                message,
                Summand::of_code(element).expect("CollNet is chosen only for those"),
            ));
            self.channel = if is_last != 0 { 0 } else { (self.channel + 1) % usize::from(channels) };
        }
    }

    /// The address and the bytes of a message, without its op tag.
    fn data(&self, message: Message) -> (u64, usize) {
        (self.mirror.route.outbox + message.offset + LINE as u64, message.bytes - LINE)
    }

    fn start_sums(&mut self) -> io::Result<()> {
        while let Some(&sum) = self.backlog.front().filter(|_| self.summing.len() < MAX_REQUESTS) {
            let place = (self.ended + self.summing.len()) % MAX_REQUESTS;
            let started = match sum {
                Sum::Digest(digest) => self.rail.start_digest(place, spell(digest))?.map(Some),
                Sum::Slice(message, summand) => match self.data(message) {
                    (_, 0) => Some(None),
                    // SAFETY: the slot is registered, and the executor leaves it alone until it is delivered.
                    (at, bytes) => unsafe {
                        self.rail.group.sum(self.slots, at, bytes / summand.size(), summand.data_type())
                    }?
                    .map(Some),
                },
            };
            let Some(request) = started else { break };
            self.summing.push_back((request, sum));
            self.backlog.pop_front();
        }
        Ok(())
    }

    fn end_sums(&mut self) -> io::Result<()> {
        while let Some(&(ref request, sum)) = self.summing.front()
            && self.flushing.len() < MAX_REQUESTS
            && self.has_ended(request)?
        {
            match sum {
                Sum::Digest(digest) => {
                    let expected = spell(digest).map(|it| it * self.rail.group.members as f32);
                    self.has_clashed = self.rail.digest(self.ended % MAX_REQUESTS) != expected;
                }
                Sum::Slice(message, _) => {
                    let (at, bytes) = self.data(message);
                    // SAFETY: the slot is registered.
                    let flush = (self.is_on_gpu && bytes > 0)
                        .then(|| unsafe { self.rail.group.flush(self.slots, at, bytes) });
                    self.flushing.push_back((flush.transpose()?.flatten(), message.queue));
                }
            }
            self.summing.pop_front();
            self.ended += 1;
            if self.has_clashed {
                break;
            }
        }
        Ok(())
    }

    fn end_flushes(&mut self) -> io::Result<()> {
        while let Some((request, channel)) = self.flushing.front()
            && self.has_ended(request)?
        {
            self.mirror.deliver(*channel);
            self.flushing.pop_front();
        }
        Ok(())
    }

    fn has_ended(&self, request: &Option<Request>) -> io::Result<bool> {
        // SAFETY: a request leaves its list when it has ended.
        request.as_ref().map_or(Ok(true), |it| unsafe { self.rail.group.has_ended(it) })
    }
}
