//! An operation with its buffers, and the checks that make it safe to turn into raw calls.

use std::ffi::c_void;

use allfold_exec::{DataType, Reduction};
use allfold_plan::Collective;
use allfold_transports::Direction;
use bytemuck::Pod;
use smallvec::{SmallVec, smallvec};

use super::buffers::{Input, Loan, Output, Stream};
use super::communicator::Communicator;
use super::element::Element;
use super::uneven::{Uneven, packed};
use crate::enqueue::call::Call;
use crate::error::{ErrorKind, Result, ensure};
use crate::registry::window::WindowOffset;
use crate::state::identity::Location;

/// One rank's part in a collective, a send, a receive or a one-sided call. It borrows its buffers, and does nothing until
/// it is [run](Communicator::run) or [added](crate::Group::add) to a group, which checks the lengths. For one call on one
/// buffer, a [`Communicator`]'s methods are shorter.
///
/// An input cannot be its own output:
///
/// ```compile_fail,E0502
/// # use allfold::*;
/// let mut data = [1.0f32; 4];
/// Op::all_reduce(&Host, &data[..2], &mut data[1..3], Reduction::Sum);
/// ```
///
/// The two have one type, on which arithmetic is defined:
///
/// ```compile_fail,E0277
/// # use allfold::*;
/// Op::all_reduce(&Host, &[1.0f32], &mut [0u32], Reduction::Sum);
/// ```
///
/// ```compile_fail,E0277
/// # use allfold::*;
/// Op::all_reduce_in_place(&Host, &mut [0u128], Reduction::Sum);
/// ```
///
/// Only a type that any bytes are right for can be received:
///
/// ```compile_fail,E0277
/// # use allfold::*;
/// Op::receive(&Host, &mut ['a'], 0);
/// ```
///
/// The operations whose names end in `_v`, and the barrier, are made of sends and receives, or of rooted reductions. So
/// they keep their order with the ranks' own sends and receives. In a job of over 128 ranks the barrier is an all-reduce.
#[must_use = "an operation does nothing until it is run"]
pub struct Op<'a> {
    shape: Shape,
    /// The input and the output. With an output alone, a collective is in place.
    pub(crate) loans: [Option<Loan<'a>>; 2],
    data_type: DataType,
    /// The elements of `data_type` in one of the buffers' own.
    width: usize,
    /// Or why the type has no such reduction.
    reduction: std::result::Result<Reduction, &'static str>,
    stream: (Location, *mut c_void),
    borrow: std::marker::PhantomData<&'a mut ()>,
}

pub(super) enum Shape {
    Even(Collective),
    Uneven(Uneven),
    /// An all-reduce, with the address, the elements and the place of the residual and of the weight, and with epsilon.
    Norm([(u64, usize, Location); 2], f32),
    Send(usize),
    Receive(usize),
    Access(usize, Direction, WindowOffset),
    /// It has no buffer.
    Bare(Call),
}

impl<'a> Op<'a> {
    /// Every rank gets the reduction of all inputs.
    pub fn all_reduce<T: Element, S: Stream>(
        stream: &'a S,
        input: &'a (impl Input<T, S> + ?Sized),
        output: &'a mut (impl Output<T, S> + ?Sized),
        reduction: Reduction,
    ) -> Self {
        Self::between(stream, Shape::Even(Collective::AllReduce), input, output).reducing::<T>(reduction)
    }

    /// Likewise, with the result in place of the input.
    pub fn all_reduce_in_place<T: Element, S: Stream>(
        stream: &'a S,
        data: &'a mut (impl Output<T, S> + ?Sized),
        reduction: Reduction,
    ) -> Self {
        Self::reduce_in_place(stream, Collective::AllReduce, data, reduction)
    }

    /// A sum in place, with what follows it in a transformer. `data` is rows of as many elements as `weight` has, of `f32`, `f16` or `bf16`.
    /// The sum is added to `residual`, and `data` becomes each row of that, over the root of its mean square plus `epsilon`, times `weight`.
    ///
    /// A row's bits do not depend on the number of rows, or on its place among them.
    ///
    /// ```
    /// # use allfold::*;
    /// run_local(&[Location::Host; 2], |comm| {
    ///     let (mut data, mut residual) = ([1.0f32, -2.0], [1.0, 1.0]);
    ///     comm.run(Op::all_reduce_rms_norm(&Host, &mut data, &mut residual, &[1.0, 0.5], 0.0))?;
    ///     assert_eq!((data, residual), ([1.0, -0.5], [3.0, -3.0]));
    ///     Ok(())
    /// })?;
    /// # Ok::<(), Error>(())
    /// ```
    pub fn all_reduce_rms_norm<T: Element, S: Stream>(
        stream: &'a S,
        data: &'a mut (impl Output<T, S> + ?Sized),
        residual: &'a mut (impl Output<T, S> + ?Sized),
        weight: &'a (impl Input<T, S> + ?Sized),
        epsilon: f32,
    ) -> Self {
        let (data, others) = (data.lend_mut(stream), [residual.lend_mut(stream), weight.lend(stream)]);
        let shape = Shape::Norm(others.each_ref().map(|it| (it.address, it.elements, it.location)), epsilon);
        let all = Loan::new(data.address, data.elements, data.location).guarded_by((data, others));
        Self::new::<T>(stream, shape, [None, Some(all)]).reducing::<T>(Reduction::Sum)
    }

    /// The root gets the reduction of all inputs. The other ranks' outputs are not used.
    pub fn reduce<T: Element, S: Stream>(
        stream: &'a S,
        input: &'a (impl Input<T, S> + ?Sized),
        output: &'a mut (impl Output<T, S> + ?Sized),
        root: usize,
        reduction: Reduction,
    ) -> Self {
        Self::between(stream, Shape::Even(Collective::Reduce(root)), input, output).reducing::<T>(reduction)
    }

    /// Rank `r` gets the reduction of part `r` of all inputs.
    pub fn reduce_scatter<T: Element, S: Stream>(
        stream: &'a S,
        input: &'a (impl Input<T, S> + ?Sized),
        output: &'a mut (impl Output<T, S> + ?Sized),
        reduction: Reduction,
    ) -> Self {
        Self::between(stream, Shape::Even(Collective::ReduceScatter), input, output).reducing::<T>(reduction)
    }

    /// Rank `r` gets the reduction of the inputs of ranks 0 to `r`.
    pub fn scan<T: Element, S: Stream>(
        stream: &'a S,
        input: &'a (impl Input<T, S> + ?Sized),
        output: &'a mut (impl Output<T, S> + ?Sized),
        reduction: Reduction,
    ) -> Self {
        Self::between(stream, Shape::Even(Collective::Scan), input, output).reducing::<T>(reduction)
    }

    /// Rank `r` gets the reduction of the inputs of the ranks before it. Rank 0's output is not used.
    pub fn exclusive_scan<T: Element, S: Stream>(
        stream: &'a S,
        input: &'a (impl Input<T, S> + ?Sized),
        output: &'a mut (impl Output<T, S> + ?Sized),
        reduction: Reduction,
    ) -> Self {
        Self::between(stream, Shape::Even(Collective::ExclusiveScan), input, output).reducing::<T>(reduction)
    }

    /// Every rank gets the root's data.
    pub fn broadcast<T: Pod, S: Stream>(
        stream: &'a S,
        data: &'a mut (impl Output<T, S> + ?Sized),
        root: usize,
    ) -> Self {
        Self::new::<T>(stream, Shape::Even(Collective::Broadcast(root)), [None, Some(data.lend_mut(stream))])
    }

    /// Every rank gets all inputs, in rank order.
    pub fn all_gather<T: Pod, S: Stream>(
        stream: &'a S,
        input: &'a (impl Input<T, S> + ?Sized),
        output: &'a mut (impl Output<T, S> + ?Sized),
    ) -> Self {
        Self::between(stream, Shape::Even(Collective::AllGather), input, output)
    }

    /// Rank `r` gets part `r` of every input, in rank order.
    pub fn all_to_all<T: Pod, S: Stream>(
        stream: &'a S,
        input: &'a (impl Input<T, S> + ?Sized),
        output: &'a mut (impl Output<T, S> + ?Sized),
    ) -> Self {
        Self::between(stream, Shape::Even(Collective::AllToAll), input, output)
    }

    /// The root gets all inputs, in rank order. The other ranks' outputs are not used.
    pub fn gather<T: Pod, S: Stream>(
        stream: &'a S,
        input: &'a (impl Input<T, S> + ?Sized),
        output: &'a mut (impl Output<T, S> + ?Sized),
        root: usize,
    ) -> Self {
        Self::between(stream, Shape::Even(Collective::Gather(root)), input, output)
    }

    /// Rank `r` gets part `r` of the root's input. The other ranks' inputs are not used.
    pub fn scatter<T: Pod, S: Stream>(
        stream: &'a S,
        input: &'a (impl Input<T, S> + ?Sized),
        output: &'a mut (impl Output<T, S> + ?Sized),
        root: usize,
    ) -> Self {
        Self::between(stream, Shape::Even(Collective::Scatter(root)), input, output)
    }

    /// It matches the peer's receives from this rank in order, and may wait for its own. Operations that must
    /// overlap go in one [`Group`](crate::Group).
    pub fn send<T: Pod, S: Stream>(
        stream: &'a S,
        input: &'a (impl Input<T, S> + ?Sized),
        peer: usize,
    ) -> Self {
        Self::new::<T>(stream, Shape::Send(peer), [Some(input.lend(stream)), None])
    }

    /// The other end of [`Op::send`], with as many bytes.
    pub fn receive<T: Pod, S: Stream>(
        stream: &'a S,
        output: &'a mut (impl Output<T, S> + ?Sized),
        peer: usize,
    ) -> Self {
        Self::new::<T>(stream, Shape::Receive(peer), [None, Some(output.lend_mut(stream))])
    }

    /// Like [`Op::all_gather`], where rank `r` gives `counts[r]` elements.
    pub fn all_gather_v<T: Pod, S: Stream>(
        stream: &'a S,
        input: &'a (impl Input<T, S> + ?Sized),
        output: &'a mut (impl Output<T, S> + ?Sized),
        counts: &[usize],
    ) -> Self {
        Self::between(stream, Shape::Uneven(Uneven::AllGather(packed(counts))), input, output)
    }

    /// Like [`Op::all_to_all`], where this rank sends `sent[r]` elements to rank `r`, and gets `received[r]`.
    pub fn all_to_all_v<T: Pod, S: Stream>(
        stream: &'a S,
        input: &'a (impl Input<T, S> + ?Sized),
        output: &'a mut (impl Output<T, S> + ?Sized),
        sent: &[usize],
        received: &[usize],
    ) -> Self {
        Self::between(stream, Shape::Uneven(Uneven::AllToAll(packed(sent), packed(received))), input, output)
    }

    /// Like [`Op::gather`], where rank `r` gives `counts[r]` elements. Only the root's counts are used.
    pub fn gather_v<T: Pod, S: Stream>(
        stream: &'a S,
        input: &'a (impl Input<T, S> + ?Sized),
        output: &'a mut (impl Output<T, S> + ?Sized),
        counts: &[usize],
        root: usize,
    ) -> Self {
        Self::between(stream, Shape::Uneven(Uneven::Gather(root, packed(counts))), input, output)
    }

    /// Like [`Op::scatter`], where rank `r` gets `counts[r]` elements. Only the root's counts are used.
    pub fn scatter_v<T: Pod, S: Stream>(
        stream: &'a S,
        input: &'a (impl Input<T, S> + ?Sized),
        output: &'a mut (impl Output<T, S> + ?Sized),
        counts: &[usize],
        root: usize,
    ) -> Self {
        Self::between(stream, Shape::Uneven(Uneven::Scatter(root, packed(counts))), input, output)
    }

    /// Like [`Op::reduce_scatter`], where rank `r` gets `counts[r]` elements.
    pub fn reduce_scatter_v<T: Element, S: Stream>(
        stream: &'a S,
        input: &'a (impl Input<T, S> + ?Sized),
        output: &'a mut (impl Output<T, S> + ?Sized),
        counts: &[usize],
        reduction: Reduction,
    ) -> Self {
        Self::between(stream, Shape::Uneven(Uneven::ReduceScatter(packed(counts))), input, output)
            .reducing::<T>(reduction)
    }

    /// It ends once every rank has started it.
    pub fn barrier(stream: &'a impl Stream) -> Self {
        Self::new::<u8>(stream, Shape::Uneven(Uneven::Barrier), [None, None])
    }

    pub(super) fn reduce_in_place<T: Element, S: Stream>(
        stream: &'a S,
        collective: Collective,
        data: &'a mut (impl Output<T, S> + ?Sized),
        reduction: Reduction,
    ) -> Self {
        Self::new::<T>(stream, Shape::Even(collective), [None, Some(data.lend_mut(stream))])
            .reducing::<T>(reduction)
    }

    fn between<T, S: Stream>(
        stream: &'a S,
        shape: Shape,
        input: &'a (impl Input<T, S> + ?Sized),
        output: &'a mut (impl Output<T, S> + ?Sized),
    ) -> Self {
        Self::new::<T>(stream, shape, [Some(input.lend(stream)), Some(output.lend_mut(stream))])
    }

    pub(super) fn new<T>(stream: &'a impl Stream, shape: Shape, loans: [Option<Loan<'a>>; 2]) -> Self {
        let (stream, reduction, borrow) =
            ((stream.location(), stream.as_raw()), Ok(Reduction::Sum), Default::default());
        Self { shape, loans, data_type: DataType::U8, width: size_of::<T>(), reduction, stream, borrow }
    }

    fn reducing<T: Element>(self, reduction: Reduction) -> Self {
        Self {
            data_type: T::TYPE,
            width: size_of::<T>() / T::TYPE.size(),
            reduction: T::on_parts(reduction),
            ..self
        }
    }

    /// The calls touch nothing outside the loans.
    pub(crate) fn calls(&self, communicator: &Communicator) -> Result<SmallVec<[Call; 1]>> {
        let Self { data_type, width, reduction, stream: (place, stream), .. } = *self;
        let (rank, ranks, location) = (communicator.rank(), communicator.ranks(), communicator.location());
        ensure!(place == location, Argument, "the stream is on {place:?}, but the rank is on {location:?}");
        for Loan { location: place, .. } in self.loans.iter().flatten() {
            ensure!(
                *place == location,
                Argument,
                "a buffer is on {place:?}, but the rank is on {location:?}"
            );
        }
        let reduction = reduction.map_err(|why| ErrorKind::Argument.error(why))?;
        ensure!(
            !matches!(reduction, Reduction::ScaledSumAt(_)),
            Argument,
            "only a raw call can have a scalar at an address"
        );

        let span = |loan: Option<&Loan>| {
            loan.map_or((std::ptr::null_mut(), 0), |it| (it.address as *mut u8, it.elements))
        };
        let (input, output) = (self.loans[0].as_ref(), self.loans[1].as_ref());
        let ((from, inputs), (to, outputs)) = (span(input.or(output)), span(output));
        let check = |needed: [Option<usize>; 2]| {
            for ((name, length), needed) in [("input", inputs), ("output", outputs)].into_iter().zip(needed) {
                let needed = needed.unwrap_or(length);
                ensure!(
                    length == needed,
                    Argument,
                    "the {name} has {length} elements, but must have {needed}"
                );
            }
            Ok(())
        };
        let calls = match self.shape {
            Shape::Send(peer) => smallvec![Call::send(peer, from, inputs * width, data_type)],
            Shape::Receive(peer) => smallvec![Call::receive(peer, to, outputs * width, data_type)],
            Shape::Access(peer, direction, window_offset) => {
                smallvec![Call::access(peer, direction, window_offset, from, inputs * width, data_type)]
            }
            Shape::Bare(call) => smallvec![call],
            Shape::Even(collective) => {
                let (read, written) = collective.buffer_parts(ranks, rank);
                let count = if read == 1 || written == 0 { inputs } else { outputs / written };
                check([read, written].map(|parts| (parts > 0).then_some(count.saturating_mul(parts))))?;
                smallvec![Call::collective(collective, from, to, count * width, data_type)]
            }
            Shape::Norm([(residual, residuals, first), (weight, weights, second)], epsilon) => {
                ensure!(
                    [first, second] == [location; 2],
                    Argument,
                    "the residual or the weight is not on {location:?}, where the rank is"
                );
                ensure!(
                    residuals == outputs,
                    Argument,
                    "the residual has {residuals} elements, but must have {outputs}"
                );
                let sum = Call::collective(Collective::AllReduce, from, to, outputs * width, data_type);
                smallvec![sum.rms_norm(residual as *mut u8, weight as *const u8, weights * width, epsilon)]
            }
            Shape::Uneven(ref uneven) => {
                check(uneven.lengths(rank, ranks)?)?;
                uneven.calls(communicator, (from, to), [inputs, outputs], data_type, width)?.into()
            }
        };
        Ok(SmallVec::<[_; 1]>::into_iter(calls)
            .map(|call: Call| call.reduction(reduction).stream(stream))
            .collect())
    }
}
