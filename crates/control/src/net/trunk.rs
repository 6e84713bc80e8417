//! Many byte streams over one connection between two processes, for when descriptors are short.
//!
//! The *trunk* carries frames, each with the number of a *channel*, a length, and so many bytes. Only its caller opens channels, in the order of
//! their numbers, and a frame with no bytes ends one direction. A channel has the same handshake as a connection of its own, so it has its
//! own keys. Whoever uses it must bound what it sends, since the other end takes in all.

use std::collections::{HashMap, VecDeque};
use std::future::poll_fn;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};

use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};

use super::connection::Connection;
use crate::lock;

/// What a caller asks of an endpoint to make their connection a trunk.
pub(super) const REQUEST: &[u8] = b"?trunk?";

/// The most bytes of a frame. No more are taken while so many wait for the connection.
const MAX_FRAME: usize = 256 << 10;
/// But the end of a handshake is, since that cannot wait.
const SMALL_FRAME: usize = 32;

pub(super) struct Trunk {
    socket: AsyncFd<Connection>,
    is_caller: bool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    channels: HashMap<u64, Inbox>,
    /// The number of the latest.
    opened: u64,
    unsent: Vec<u8>,
    /// Of the task that sends what is left.
    sender: Option<Waker>,
    /// It takes no more channels.
    is_closing: bool,
    failure: Option<ErrorKind>,
}

#[derive(Default)]
struct Inbox {
    bytes: VecDeque<u8>,
    has_ended: bool,
    is_shut: bool,
    waker: Option<Waker>,
}

impl Inbox {
    fn wake(&self) {
        self.waker.iter().for_each(Waker::wake_by_ref);
    }
}

impl Trunk {
    /// In the runtime. The listener's end has something to `accept` channels with.
    pub fn start(
        socket: Connection,
        accept: Option<Box<dyn Fn(Channel) + Send + Sync>>,
    ) -> io::Result<Arc<Self>> {
        // SAFETY: a socket owns its descriptor, and never changes it.
        #[allow(unsafe_code)]
        let socket = unsafe { AsyncFd::register(socket) }?;
        let trunk = Arc::new(Self { socket, is_caller: accept.is_none(), state: Mutex::default() });
        let (own, sender) = (trunk.clone(), tokio::spawn(trunk.clone().send_the_rest()));
        tokio::spawn(async move {
            let Err(error) = own.receive_frames(accept).await;
            sender.abort();
            let mut state = lock(&own.state);
            (state.failure, state.is_closing) = (Some(error.kind()), true);
            state.channels.values().for_each(Inbox::wake);
        });
        Ok(trunk)
    }

    /// `None` if the trunk has ended, or has lost its last channel.
    pub fn open(self: &Arc<Self>) -> Option<Channel> {
        let mut state = lock(&self.state);
        (!state.is_closing).then(|| {
            let channel = self.add_channel(&mut state);
            // An empty frame of a new number opens it.
            self.push(&mut state, channel.number, &[], 0);
            channel
        })
    }

    fn add_channel(self: &Arc<Self>, state: &mut State) -> Channel {
        state.opened += 1;
        state.channels.insert(state.opened, Inbox::default());
        Channel { trunk: self.clone(), number: state.opened }
    }

    /// Takes the first so many bytes of the slices.
    fn push(&self, state: &mut State, channel: u64, slices: &[IoSlice], bytes: usize) {
        let was_idle = state.unsent.is_empty();
        state.unsent.extend(channel.to_le_bytes().into_iter().chain((bytes as u32).to_le_bytes()));
        let end = state.unsent.len() + bytes;
        for slice in slices {
            state.unsent.extend_from_slice(&slice[..slice.len().min(end - state.unsent.len())]);
        }
        if was_idle && self.flush(state).is_err() {
            state.sender.take().into_iter().for_each(Waker::wake);
        }
    }

    /// Fails only if the connection takes no more for now. Other failures are left for the receiving task to find.
    fn flush(&self, state: &mut State) -> io::Result<()> {
        let socket = self.socket.get_ref();
        while !state.unsent.is_empty() {
            match socket.send(&[IoSlice::new(&state.unsent)]) {
                Ok(sent) => drop(state.unsent.drain(..sent)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Err(error),
                Err(_) => state.unsent.clear(),
            }
        }
        if state.is_closing {
            socket.shut();
        }
        Ok(())
    }

    async fn send_the_rest(self: Arc<Self>) -> io::Result<()> {
        loop {
            poll_fn(|context| {
                let mut state = lock(&self.state);
                state.sender = Some(context.waker().clone());
                if state.unsent.is_empty() { Poll::Pending } else { Poll::Ready(()) }
            })
            .await;
            self.socket.async_io(Interest::WRITABLE, |_| self.flush(&mut lock(&self.state))).await?;
            lock(&self.state).channels.values().for_each(Inbox::wake);
        }
    }

    async fn read(&self, mut into: &mut [u8]) -> io::Result<()> {
        while !into.is_empty() {
            match self
                .socket
                .async_io(Interest::READABLE, |it| it.receive(&mut [IoSliceMut::new(into)]))
                .await?
            {
                0 => return Err(ErrorKind::UnexpectedEof.into()),
                read => into = &mut into[read..],
            }
        }
        Ok(())
    }

    async fn receive_frames(
        self: &Arc<Self>,
        accept: Option<Box<dyn Fn(Channel) + Send + Sync>>,
    ) -> io::Result<std::convert::Infallible> {
        let (mut number, mut length, mut frame) = ([0; 8], [0; 4], Vec::new());
        loop {
            self.read(&mut number).await?;
            self.read(&mut length).await?;
            let (number, length) = (u64::from_le_bytes(number), u32::from_le_bytes(length) as usize);
            if length > MAX_FRAME {
                return Err(io::Error::new(ErrorKind::InvalidData, "a frame is too long"));
            }
            frame.resize(length, 0);
            self.read(&mut frame).await?;
            if let Some(opened) = self.deliver(number, &frame) {
                accept.as_ref().expect("only a listener gets channels")(opened);
            }
        }
    }

    /// Gives the channel that the frame opens. What comes for one that has been dropped is lost.
    fn deliver(self: &Arc<Self>, number: u64, frame: &[u8]) -> Option<Channel> {
        let mut state = lock(&self.state);
        if !self.is_caller && number == state.opened + 1 {
            return Some(self.add_channel(&mut state));
        }
        let inbox = state.channels.get_mut(&number)?;
        inbox.bytes.extend(frame);
        inbox.has_ended |= frame.is_empty();
        inbox.wake();
        None
    }
}

/// It behaves as a socket that never blocks.
pub struct Channel {
    trunk: Arc<Trunk>,
    number: u64,
}

impl Channel {
    fn with<T>(&self, work: impl FnOnce(&mut Inbox, Option<ErrorKind>) -> T) -> T {
        let mut state = lock(&self.trunk.state);
        let failure = state.failure;
        work(state.channels.get_mut(&self.number).expect("a channel has its inbox"), failure)
    }

    /// It is woken whenever the channel may have become ready.
    pub(super) fn set_waker(&self, waker: Waker) {
        self.with(|inbox, _| inbox.waker = Some(waker));
    }

    pub(super) fn receive(&self, into: &mut [IoSliceMut]) -> io::Result<usize> {
        self.with(|inbox, failure| match inbox.bytes.read_vectored(into)? {
            0 if !inbox.has_ended && failure != Some(ErrorKind::UnexpectedEof) => {
                Err(failure.unwrap_or(ErrorKind::WouldBlock).into())
            }
            read => Ok(read),
        })
    }

    pub(super) fn send(&self, slices: &[IoSlice]) -> io::Result<usize> {
        let (mut state, bytes) =
            (lock(&self.trunk.state), slices.iter().map(|it| it.len()).sum::<usize>().min(MAX_FRAME));
        if state.failure.is_some() || state.channels[&self.number].is_shut {
            return Err(ErrorKind::BrokenPipe.into());
        } else if state.unsent.len() >= MAX_FRAME && bytes > SMALL_FRAME {
            return Err(ErrorKind::WouldBlock.into());
        } else if bytes > 0 {
            self.trunk.push(&mut state, self.number, slices, bytes);
        }
        Ok(bytes)
    }

    pub(super) fn shut(&self) {
        if !self.with(|inbox, _| std::mem::replace(&mut inbox.is_shut, true)) {
            self.trunk.push(&mut lock(&self.trunk.state), self.number, &[], 0);
        }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        self.shut();
        let mut state = lock(&self.trunk.state);
        state.channels.remove(&self.number);
        if self.trunk.is_caller && state.channels.is_empty() {
            state.is_closing = true;
            _ = self.trunk.flush(&mut state);
        }
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.trunk.socket.get_ref().as_fd()
    }
}

fn pending_if_blocked<T>(outcome: io::Result<T>) -> Poll<io::Result<T>> {
    if outcome.as_ref().is_err_and(|it| it.kind() == ErrorKind::WouldBlock) {
        Poll::Pending
    } else {
        Poll::Ready(outcome)
    }
}

impl AsyncRead for Channel {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context, into: &mut ReadBuf) -> Poll<io::Result<()>> {
        self.set_waker(context.waker().clone());
        let read = self.receive(&mut [IoSliceMut::new(into.initialize_unfilled())]);
        pending_if_blocked(read.map(|bytes| into.advance(bytes)))
    }
}

impl AsyncWrite for Channel {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.set_waker(context.waker().clone());
        pending_if_blocked(self.send(&[IoSlice::new(bytes)]))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        self.shut();
        Poll::Ready(Ok(()))
    }
}
