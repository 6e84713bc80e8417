//! Operations that need no matching call by the peer.

use allfold_transports::Direction;
use bytemuck::Pod;

use super::buffers::{Input, Output, Stream};
use super::op::{Op, Shape};
use crate::enqueue::call::Call;
use crate::registry::window::Window;

impl<'a> Op<'a> {
    /// Writes the input into the peer's part of a window, from element `offset` on. The peer may be this rank.
    pub fn put<T: Pod, S: Stream>(
        stream: &'a S,
        input: &'a (impl Input<T, S> + ?Sized),
        window: &'a Window<T>,
        peer: usize,
        offset: usize,
    ) -> Self {
        let shape = Shape::Access(peer, Direction::Send, window.window_offset(offset));
        Self::new::<T>(stream, shape, [Some(input.lend(stream)), None])
    }

    /// Fills the output from the peer's part of a window, from element `offset` on.
    pub fn get<T: Pod, S: Stream>(
        stream: &'a S,
        window: &'a Window<T>,
        peer: usize,
        offset: usize,
        output: &'a mut (impl Output<T, S> + ?Sized),
    ) -> Self {
        let shape = Shape::Access(peer, Direction::Receive, window.window_offset(offset));
        Self::new::<T>(stream, shape, [None, Some(output.lend_mut(stream))])
    }

    /// Tells the peer that this rank's earlier puts and gets have ended. It waits for no call of the peer.
    pub fn signal(stream: &'a impl Stream, peer: usize) -> Self {
        Self::new::<u8>(stream, Shape::Bare(Call::signal(peer)), [None, None])
    }

    /// It ends once the peer has sent `count` signals beyond those that earlier waits have taken. A wait for the rank
    /// itself ends once its earlier calls have.
    pub fn wait_for_signals(stream: &'a impl Stream, peer: usize, count: usize) -> Self {
        Self::new::<u8>(stream, Shape::Bare(Call::wait_for_signals(peer, count)), [None, None])
    }
}
