//! A call as the user states it, and the checks that make it work for the scheduler.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr::{null, null_mut};

use allfold_cuda::{Context, Residence, Stream};
use allfold_exec::{Arithmetic, DataType, Norm, Reduction};
use allfold_plan::{Collective, DENSE_RANKS};
use allfold_transports::{Direction, Traffic};

use crate::comm::Comm;
use crate::error::{ErrorKind, Result, ensure};
use crate::op::config::CollConfig;
use crate::op::signature;
use crate::op::work::{Operation, Work};
use crate::registry::window::{Window, WindowOffset};
use crate::state::identity::Identity;

/// One operation on raw buffers, for what [`Op`](crate::Op) cannot express. It sums and
/// uses the default stream unless told otherwise.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    operation: Operation,
    input: u64,
    output: u64,
    count: usize,
    data_type: DataType,
    reduction: Reduction,
    stream: *mut c_void,
    config: CollConfig,
    /// Of a put or a get.
    window_offset: WindowOffset,
    norm: Option<Norm>,
}

/// What a group's earlier calls in one context have passed with, so that the driver is not asked again.
#[derive(Default)]
pub(crate) struct Verified {
    stream: Option<Stream>,
    /// The allocations of the latest input and output that were on its GPU.
    allocations: [Range<u64>; 2],
}

impl Call {
    /// A collective. Where a buffer holds a part for each rank, `count` is the elements in one part.
    /// A buffer that this rank does not use may be null.
    pub fn collective<T>(
        collective: Collective,
        input: *const T,
        output: *mut T,
        count: usize,
        data_type: DataType,
    ) -> Self {
        Self::new(Operation::Collective(collective), input, output, count, data_type)
    }

    /// A send. It matches the peer's receives from this rank in order.
    pub fn send<T>(peer: usize, input: *const T, count: usize, data_type: DataType) -> Self {
        Self::new(Operation::Transfer(peer, Direction::Send), input, null_mut(), count, data_type)
    }

    /// A receive.
    pub fn receive<T>(peer: usize, output: *mut T, count: usize, data_type: DataType) -> Self {
        Self::new(Operation::Transfer(peer, Direction::Receive), null(), output, count, data_type)
    }

    /// A put, at `offset` elements of the window. See [`Op::put`](crate::Op::put).
    pub fn put<T, W>(
        input: *const T,
        count: usize,
        data_type: DataType,
        window: &Window<W>,
        peer: usize,
        offset: usize,
    ) -> Self {
        Self::access(peer, Direction::Send, window.window_offset(offset), input.cast_mut(), count, data_type)
    }

    /// A get, likewise.
    pub fn get<T, W>(
        window: &Window<W>,
        peer: usize,
        offset: usize,
        output: *mut T,
        count: usize,
        data_type: DataType,
    ) -> Self {
        Self::access(peer, Direction::Receive, window.window_offset(offset), output, count, data_type)
    }

    /// A signal. See [`Op::signal`](crate::Op::signal).
    pub fn signal(peer: usize) -> Self {
        Self::new::<u8>(Operation::Signals(peer, Direction::Send, 0), null(), null_mut(), 1, DataType::U8)
    }

    /// A wait for `count` more signals of the peer.
    pub fn wait_for_signals(peer: usize, count: usize) -> Self {
        Self::new::<u8>(
            Operation::Signals(peer, Direction::Receive, 0),
            null(),
            null_mut(),
            count,
            DataType::U8,
        )
    }

    pub(crate) fn access<T>(
        peer: usize,
        direction: Direction,
        window_offset: WindowOffset,
        buffer: *mut T,
        count: usize,
        data_type: DataType,
    ) -> Self {
        Self {
            window_offset,
            ..Self::new(Operation::Access(peer, direction), buffer, buffer, count, data_type)
        }
    }

    fn new<T>(
        operation: Operation,
        input: *const T,
        output: *mut T,
        count: usize,
        data_type: DataType,
    ) -> Self {
        let (input, output) = (input as u64, output as u64);
        Self {
            operation,
            input,
            output,
            count,
            data_type,
            reduction: Reduction::Sum,
            stream: null_mut(),
            config: CollConfig::default(),
            window_offset: WindowOffset::default(),
            norm: None,
        }
    }

    /// Sets how a collective that reduces combines the ranks' elements.
    pub fn reduction(self, reduction: Reduction) -> Self {
        Self { reduction, ..self }
    }

    /// Gives a sum by all-reduce the epilogue of [`Op::all_reduce_rms_norm`](crate::Op::all_reduce_rms_norm), for rows of `width` elements.
    pub fn rms_norm<T>(self, residual: *mut T, weight: *const T, width: usize, epsilon: f32) -> Self {
        Self { norm: Some(Norm { residual: residual as u64, weight: weight as u64, width, epsilon }), ..self }
    }

    /// Sets the `cudaStream_t`. Host ranks ignore it.
    pub fn stream(self, stream: *mut c_void) -> Self {
        Self { stream, ..self }
    }

    /// Signals of different channels are counted apart.
    #[doc(hidden)]
    pub fn channel(mut self, number: usize) -> Self {
        if let Operation::Signals(.., channel) = &mut self.operation {
            *channel = number.try_into().unwrap_or(u8::MAX);
        }
        self
    }

    #[doc(hidden)]
    pub fn config(self, config: CollConfig) -> Self {
        Self { config, ..self }
    }

    /// Returns `None` if there is nothing to do. As in NCCL, other ranks need not make such a call.
    ///
    /// # Safety
    /// The stream must be alive for as long as the work.
    pub(crate) unsafe fn check(&self, comm: &Comm, verified: &mut Verified) -> Result<Option<Work>> {
        let Self { operation, input, output, count, data_type, reduction, .. } = *self;
        comm.monitor.check()?;
        let Identity { rank, ranks, .. } = comm.identity;
        let collective = if let Operation::Collective(it) = operation { Some(it) } else { None };
        let parts = self.check_ranks(comm)?;
        let largest = count.saturating_mul(data_type.size() * collective.map_or(1, |it| it.parts(ranks)));
        ensure!(
            largest <= isize::MAX as usize,
            Argument,
            "count is {count}, which is more than any memory holds"
        );
        let bytes = count * data_type.size();
        let buffers = [
            Buffer { name: "sendbuff", address: input, bytes: parts.0 * bytes },
            Buffer { name: "recvbuff", address: output, bytes: parts.1 * bytes },
        ];
        buffers.iter().filter(|buffer| buffer.bytes > 0).try_for_each(Buffer::check_range)?;
        if let Some(collective) = collective {
            check_overlap(&buffers, collective.in_place_parts(rank), bytes)?;
        }

        let contributors = collective.filter(|it| it.reduces()).map(|it| it.contributors(ranks, rank));
        let arithmetic = contributors.map(|them| Arithmetic::new(data_type, reduction, them.max(1)));
        // There each rank builds on the result of the one before, which has been divided by another number.
        let is_chain = comm.selector.is_sparse()
            && matches!(collective, Some(Collective::Scan | Collective::ExclusiveScan));
        ensure!(
            !(is_chain && arithmetic.is_some_and(|it| it.averages_floats())),
            Argument,
            "a scan cannot average floats in a job of over {DENSE_RANKS} ranks, or with ALLFOLD_SPARSE=1: take the sum and divide it"
        );
        // SAFETY: the caller vouches for the stream.
        let stream = unsafe { Stream::from_raw(self.stream) };
        let of_norm = self.norm.map(|norm| self.check_norm(&norm, &buffers)).transpose()?;
        let config = match self.norm {
            Some(norm) => comm.selector.config_with_norm(bytes, data_type, &norm),
            None => collective.map_or(Ok(None), |it| {
                comm.selector.overriding_config(it, bytes, arithmetic, &self.config)
            })?,
        };
        let signature =
            collective.map_or(bytes as u128, |it| signature::of(it, count, data_type, reduction, config));
        let signature = self.norm.map_or(signature, |norm| signature::with_norm(signature, norm.width));
        let _entered = comm.identity.context.map(Context::enter).transpose()?;
        let mut capture = None;
        if let Some(context) = comm.identity.context {
            capture = stream.capture()?.map(|capture| capture.id);
            if verified.stream != Some(stream) {
                check_stream(stream, context)?;
                verified.stream = Some(stream);
            }
            for (buffer, known) in buffers.iter().zip(&mut verified.allocations) {
                if buffer.bytes > 0 && !known.contains(&buffer.address) {
                    *known = buffer.check_reachable(context, capture.is_some())?;
                }
            }
            for buffer in of_norm.iter().flatten().filter(|it| it.bytes > 0) {
                buffer.check_reachable(context, capture.is_some())?;
            }
        }
        let reach = |peer| comm.registry.windows.reach(self.window_offset, peer, bytes, capture, stream);
        let (input, output) = match operation {
            Operation::Access(peer, Direction::Send) => (input, reach(peer)?),
            Operation::Access(peer, Direction::Receive) => (reach(peer)?, output),
            _ => (input, output),
        };
        let stays = parts.1 == 0 || (input == output && !arithmetic.is_some_and(|it| it.scales_input()));
        let is_idle = bytes == 0 || (collective.is_some() && ranks == 1 && stays && self.norm.is_none());
        // An empty send is still a message.
        if is_idle && !matches!(operation, Operation::Transfer(..)) {
            return Ok(None);
        }
        let (CollConfig { event, tag, .. }, norm, op_tag) = (self.config, self.norm, Default::default());
        Ok(Some(Work {
            operation,
            input,
            output,
            bytes,
            data_type,
            arithmetic,
            norm,
            config,
            event,
            tag,
            stream,
            capture,
            signature,
            op_tag,
        }))
    }

    /// Gives its residual and its weight.
    #[inline(never)]
    fn check_norm(
        &self,
        &Norm { residual, weight, width, epsilon }: &Norm,
        [input, output]: &[Buffer; 2],
    ) -> Result<[Buffer; 2]> {
        let Self { operation, count, data_type, reduction, .. } = *self;
        let is_sum = operation == Operation::Collective(Collective::AllReduce) && reduction == Reduction::Sum;
        ensure!(
            is_sum && Norm::TYPES.contains(&data_type),
            Argument,
            "a norm needs an all-reduce that sums float32, float16 or bfloat16"
        );
        ensure!(
            (1..=Norm::MAX_WIDTH).contains(&width) && count.is_multiple_of(width),
            Argument,
            "a row has {width} elements, but must have 1 to {}, and divide the {count} of the call",
            Norm::MAX_WIDTH
        );
        ensure!(epsilon >= 0.0 && epsilon.is_finite(), Argument, "epsilon is {epsilon}");
        let residual = Buffer { name: "residual", address: residual, bytes: output.bytes };
        let weight = Buffer { name: "weight", address: weight, bytes: width.min(count) * data_type.size() };
        [&residual, &weight].into_iter().filter(|it| it.bytes > 0).try_for_each(Buffer::check_range)?;
        for (a, b) in [(&residual, input), (&residual, output), (&residual, &weight), (&weight, output)] {
            let overlaps = a.address < b.address + b.bytes as u64 && b.address < a.address + a.bytes as u64;
            ensure!(!overlaps, Argument, "{} and {} overlap", a.name, b.name);
        }
        Ok([residual, weight])
    }

    /// Checks the root or the peer. Gives how many times `count` elements this rank reads and writes.
    fn check_ranks(&self, comm: &Comm) -> Result<(usize, usize)> {
        let Identity { rank, ranks, .. } = comm.identity;
        let (named, parts) = match self.operation {
            Operation::Collective(it) => (it.root().map(|root| ("root", root)), it.buffer_parts(ranks, rank)),
            Operation::Transfer(peer, direction) | Operation::Access(peer, direction) => {
                (Some(("peer", peer)), if direction == Direction::Send { (1, 0) } else { (0, 1) })
            }
            Operation::Signals(peer, _, channel) => {
                let channels = comm.selector.layout().channels(Traffic::Signal);
                ensure!(
                    usize::from(channel) < channels,
                    Argument,
                    "a pair of ranks has only {channels} signals in all contexts"
                );
                (Some(("peer", peer)), (0, 0))
            }
        };
        if let Some((name, value)) = named {
            // C callers pass signed numbers.
            ensure!(
                value < ranks,
                Argument,
                "{name} is {}, but the ranks are 0 to {}",
                value as isize,
                ranks - 1
            );
        }
        if let Operation::Access(peer, _) | Operation::Signals(peer, ..) = self.operation {
            ensure!(
                !comm.selector.is_remote(peer) || comm.registry.windows.reach_other_hosts(),
                Argument,
                "rank {peer} is on another host, and one-sided calls cannot go through a net plugin (see NCCL_NET)"
            );
        }
        Ok(parts)
    }
}

struct Buffer {
    name: &'static str,
    address: u64,
    bytes: usize,
}

impl Buffer {
    fn check_range(&self) -> Result<()> {
        let Self { name, address, bytes } = *self;
        ensure!(address != 0, Argument, "{name} is null");
        ensure!(
            address.checked_add(bytes as u64).is_some(),
            Argument,
            "{name} ({address:#x}) is not an address"
        );
        Ok(())
    }

    /// The context must be current. Gives the buffer's allocation, or an empty range if that is not on the context's GPU.
    fn check_reachable(&self, context: Context, is_captured: bool) -> Result<Range<u64>> {
        let (&Self { name, address, .. }, own) = (self, context.device());
        match allfold_cuda::residence(address)? {
            // Memory that a graph allocates has no mapping until the graph is launched.
            Residence::Unknown => ensure!(
                is_captured || own.reads_pageable_memory()?,
                Argument,
                "{name} ({address:#x}) is not device, pinned or managed memory, so the GPU cannot reach it"
            ),
            Residence::Gpu(home, allocation) if home == own => return Ok(allocation),
            Residence::Gpu(home, _) => ensure!(
                allfold_cuda::is_accessible(address),
                Argument,
                "{name} ({address:#x}) is on GPU {}, which GPU {} of the communicator cannot reach without peer access",
                home.ordinal() as isize,
                own.ordinal()
            ),
            Residence::Anywhere => {}
        }
        Ok(0..0)
    }
}

/// Buffers either lie apart, or lie exactly as an in-place call has them.
fn check_overlap([input, output]: &[Buffer; 2], in_place_parts: (usize, usize), part: usize) -> Result<()> {
    let offset = input.address.wrapping_sub(output.address) as i64;
    let in_place = (in_place_parts.0 as i64 - in_place_parts.1 as i64) * part as i64;
    let apart = input.bytes == 0
        || output.bytes == 0
        || offset >= output.bytes as i64
        || offset <= -(input.bytes as i64);
    ensure!(
        apart || offset == in_place,
        Argument,
        "sendbuff and recvbuff overlap: sendbuff is recvbuff{offset:+} bytes, where in place it is recvbuff{in_place:+}"
    );
    Ok(())
}

fn check_stream(stream: Stream, context: Context) -> Result<()> {
    match stream.foreign_device(context)? {
        Some(device) if device != context.device() => Err(ErrorKind::Argument.error(format!(
            "stream belongs to GPU {}, but the communicator is on GPU {}",
            device.ordinal(),
            context.device().ordinal()
        ))),
        _ => Ok(()),
    }
}
