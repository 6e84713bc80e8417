//! Stream capture and graphs.

use std::ffi::c_void;
use std::sync::Arc;

use crate::driver::{Result, call, fetch};
use crate::sys::{self, Handle};
use crate::{Context, Event, Stream};

/// Runs `work`, whose allocations and waits then do not disturb any capture in progress.
pub fn relax_capture_mode<T>(work: impl FnOnce() -> T) -> T {
    let mut mode = sys::CU_STREAM_CAPTURE_MODE_RELAXED;
    // SAFETY: swaps the thread's mode with `mode`. It fails only where there is no driver, so no capture.
    let mut swap = || _ = unsafe { call!(cuThreadExchangeStreamCaptureMode(&mut mode)) };
    swap();
    let result = work();
    swap();
    result
}

/// A node of a graph that is being captured.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Node(Handle);

/// The state of a capturing stream at one moment.
pub struct Capture {
    /// Unique for the life of the process.
    pub id: u64,
    /// The nodes that the stream's next work will follow.
    pub tips: Vec<Node>,
    stream: Stream,
    graph: Handle,
}

impl Stream {
    /// The capture that the stream is part of, if any.
    pub fn capture(self) -> Result<Option<Capture>> {
        let (mut status, mut id, mut graph, mut tips, mut count) = (0, 0, 0, std::ptr::null(), 0);
        // SAFETY: the stream is alive, and the call only stores its results.
        unsafe {
            call!(cuStreamGetCaptureInfo_v2(self.0, &mut status, &mut id, &mut graph, &mut tips, &mut count))
        }?;
        if status == sys::CU_STREAM_CAPTURE_STATUS_INVALIDATED {
            crate::driver::get()?
                .check("the stream's capture", sys::CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)?;
        }
        // SAFETY: the array is valid until the next call on the stream.
        let tips = (0..count).map(|at| Node(unsafe { *tips.add(at) }));
        Ok((status != 0).then(|| Capture { id, tips: tips.collect(), stream: self, graph }))
    }
}

impl Capture {
    /// Makes the stream's next work follow `node` too.
    pub fn follow(&self, node: Node) -> Result<()> {
        // SAFETY: the node belongs to this capture.
        unsafe {
            call!(cuStreamUpdateCaptureDependencies(
                self.stream.0,
                &node.0,
                1,
                sys::CU_STREAM_ADD_CAPTURE_DEPENDENCIES
            ))
        }
    }

    /// Adds a node that waits, at each launch, for what the event has recorded by then.
    pub fn wait_at_launch(&self, event: &Event) -> Result<()> {
        // SAFETY: both are alive.
        unsafe { call!(cuStreamWaitEvent(self.stream.0, event.handle, sys::CU_EVENT_WAIT_EXTERNAL)) }
    }

    /// Adds a node that records the event after `node`, at each launch. Nothing follows it.
    pub fn record_at_launch(&self, event: &Event, after: Node) -> Result<Node> {
        // SAFETY: a graph under capture may be added to, and the node belongs to it.
        unsafe { fetch!(cuGraphAddEventRecordNode(self.graph, &after.0, 1, event.handle)) }.map(Node)
    }

    /// Adds a node that runs `work` on the host at each launch, beside the stream's next work. Nothing follows it. The work must
    /// neither block nor call CUDA.
    pub fn run_at_launch<Work: Fn() + Send + Sync + 'static>(&self, work: Work) -> Result<()> {
        unsafe extern "C" fn run<Work: Fn()>(work: *mut c_void) {
            // SAFETY: the graph keeps the work for as long as any launch of it.
            unsafe { (*work.cast::<Work>())() }
        }

        let (work, tips) = (Arc::new(work), Vec::from_iter(self.tips.iter().map(|it| it.0)));
        let parameters =
            sys::HostNodeParameters { function: run::<Work>, data: Arc::as_ptr(&work).cast_mut().cast() };
        self.keep(work)?;
        // SAFETY: a graph under capture may be added to, and the tips belong to it.
        unsafe { fetch!(cuGraphAddHostNode(self.graph, tips.as_ptr(), tips.len(), &parameters)) }.map(drop)
    }

    /// Makes `node` follow `to` in place of `from`.
    pub fn move_node(&self, node: Node, from: Node, to: Node) -> Result<()> {
        // SAFETY: edges of a graph under capture may be changed, and the nodes belong to it.
        unsafe {
            call!(cuGraphAddDependencies(self.graph, &to.0, &node.0, 1))?;
            call!(cuGraphRemoveDependencies(self.graph, &from.0, &node.0, 1))
        }
    }

    /// Keeps `value` until the graph, its copies and their launches have all ended.
    pub fn keep<T: Send + 'static>(&self, value: T) -> Result<()> {
        unsafe extern "C" fn release<T: Send + 'static>(value: *mut c_void) {
            // SAFETY: the driver calls this once, with the box made below.
            let value = unsafe { Box::from_raw(value.cast::<T>()) };
            // The driver's thread must neither block nor call CUDA, and dropping the value may do both.
            _ = std::thread::Builder::new().spawn(move || drop(value));
        }

        let value = Box::into_raw(Box::new(value)).cast();
        // SAFETY: the object owns the box, and the graph takes over its one reference.
        unsafe {
            let object =
                fetch!(cuUserObjectCreate(value, release::<T>, 1, sys::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC))?;
            call!(cuGraphRetainUserObject(self.graph, object, 1, sys::CU_GRAPH_USER_OBJECT_MOVE))
        }
    }
}

/// A graph that is ready to launch.
pub struct Graph {
    handle: Handle,
    context: Context,
}

impl Graph {
    /// Captures what `enqueue` puts on the stream.
    pub fn capture<E: From<crate::Error>>(
        context: Context,
        stream: Stream,
        enqueue: impl FnOnce() -> std::result::Result<(), E>,
    ) -> std::result::Result<Self, E> {
        let _entered = context.enter()?;
        let mut graph = 0;
        // SAFETY: the stream is alive, and the graph is ours to destroy once the capture has ended.
        unsafe {
            call!(cuStreamBeginCapture_v2(stream.0, sys::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))?;
            let enqueued = enqueue();
            let ended = call!(cuStreamEndCapture(stream.0, &mut graph));
            let made = ended.and_then(|()| {
                // The thread may be capturing another stream too.
                let made = relax_capture_mode(|| fetch!(cuGraphInstantiateWithFlags(graph, 0)));
                let made = made.map(|handle| Self { handle, context });
                call!(cuGraphDestroy(graph)).and(made)
            });
            enqueued.and(made.map_err(E::from))
        }
    }

    /// # Safety
    /// All memory that the captured work uses must be valid until the stream has run it.
    pub unsafe fn launch(&self, stream: Stream) -> Result<()> {
        // SAFETY: the caller vouches for the memory.
        unsafe { call!(cuGraphLaunch(self.handle, stream.0)) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the graph is ours. Its pending launches still run.
        self.context.clean_up(|| unsafe { call!(cuGraphExecDestroy(self.handle)) });
    }
}
