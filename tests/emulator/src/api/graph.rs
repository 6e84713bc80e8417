//! Stream capture and graphs.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::c_void;
use std::sync::Arc;
use std::thread::ThreadId;

use crate::driver::{CAPTURE_MODE, Call, Handle, new_handle};
use crate::queue::{Ticket, Work};

const GLOBAL: u32 = 0;
const RELAXED: u32 = 2;

/// A point in a capture: the nodes that the next work follows.
#[derive(Clone)]
pub(crate) struct Tips {
    graph: Handle,
    nodes: Vec<Handle>,
}

#[derive(Clone)]
pub(crate) enum Action {
    Work(Work),
    /// For what the event has recorded when the graph is launched.
    Wait(Handle),
    Record(Handle),
}

#[derive(Clone)]
struct Node {
    gpu: usize,
    action: Action,
    after: Vec<Handle>,
}

struct Capture {
    origin: Handle,
    thread: ThreadId,
    mode: u32,
}

#[derive(Default)]
pub(crate) struct Graph {
    nodes: BTreeMap<Handle, Node>,
    kept: Vec<Arc<UserObject>>,
    capture: Option<Capture>,
}

pub(crate) struct Executable {
    /// Each comes after those that it follows.
    nodes: Vec<(Handle, Node)>,
    kept: Arc<Vec<Arc<UserObject>>>,
    last_launch: Ticket,
}

pub(crate) struct UserObject(usize, unsafe extern "C" fn(*mut c_void));

impl Drop for UserObject {
    fn drop(&mut self) {
        // SAFETY: the user gave both for this. A destructor that calls CUDA, which is forbidden, hangs here.
        unsafe { (self.1)(self.0 as *mut c_void) }
    }
}

impl Graph {
    fn add(&mut self, gpu: usize, action: Action, after: &[Handle]) -> Handle {
        let handle = new_handle();
        after.iter().for_each(|&node| _ = self.node(node));
        self.nodes.insert(handle, Node { gpu, action, after: after.to_vec() });
        handle
    }

    fn node(&mut self, node: Handle) -> &mut Node {
        self.nodes.get_mut(&node).unwrap_or_else(|| fault!("{node:#x} is no node of the graph"))
    }

    /// These nodes and all that they follow, each after those that it follows.
    fn ancestry(&self, nodes: impl IntoIterator<Item = Handle>) -> Vec<Handle> {
        let (mut seen, mut sorted) = (BTreeSet::new(), Vec::new());
        let mut stack: Vec<_> = nodes.into_iter().map(|node| (node, false)).collect();
        while let Some((node, expanded)) = stack.pop() {
            if expanded {
                sorted.push(node);
            } else if seen.insert(node) {
                stack.push((node, true));
                stack.extend(self.nodes[&node].after.iter().map(|&earlier| (earlier, false)));
            }
        }
        sorted
    }
}

impl Call {
    /// For the calls that the driver counts as potentially unsafe.
    pub(crate) fn refuse_during_capture(&mut self) {
        let (name, thread, mode) = (self.name, std::thread::current().id(), CAPTURE_MODE.get());
        let forbids = |it: &Capture| match it.thread == thread {
            true => mode != RELAXED && it.mode != RELAXED,
            false => mode == GLOBAL && it.mode == GLOBAL,
        };
        let forbidden = self.graphs.all().any(|graph| graph.capture.as_ref().is_some_and(forbids));
        demand!(!forbidden, "{name} is illegal during capture, unless the mode is relaxed");
    }

    fn tips(&mut self, stream: Handle) -> &mut Tips {
        let name = self.name;
        self.stream(stream)
            .capture
            .as_mut()
            .unwrap_or_else(|| fault!("{name}: the stream is not being captured"))
    }

    pub(crate) fn capture(&mut self, stream: Handle, action: Action) {
        let (gpu, tips) = (self.stream(stream).gpu, self.tips(stream).clone());
        self.tips(stream).nodes = vec![self.graphs.at(tips.graph).add(gpu, action, &tips.nodes)];
    }

    pub(crate) fn join_capture(&mut self, stream: Handle, Tips { graph, nodes }: Tips) {
        demand!(
            self.graphs.at(graph).capture.is_some(),
            "the event was recorded in a capture that has ended"
        );
        let tips = self.stream(stream).capture.get_or_insert(Tips { graph, nodes: Vec::new() });
        demand!(tips.graph == graph, "waiting for another graph's work is illegal during capture");
        tips.nodes = BTreeSet::from_iter(nodes.into_iter().chain(tips.nodes.drain(..))).into_iter().collect();
    }
}

calls! {
    fn cuThreadExchangeStreamCaptureMode(_, mode: &mut u32) {
        *mode = CAPTURE_MODE.replace(*mode);
    }

    fn cuStreamBeginCapture_v2(call, origin: Handle, mode: u32) {
        demand!(origin > 1 && call.stream(origin).capture.is_none(), "the stream cannot begin a capture");
        let capture = Some(Capture { origin, thread: std::thread::current().id(), mode });
        let graph = call.graphs.add(Graph { capture, ..Graph::default() });
        call.stream(origin).capture = Some(Tips { graph, nodes: Vec::new() });
    }

    fn cuStreamEndCapture(call, stream: Handle, result: &mut Handle) {
        let Tips { graph, nodes } = call.tips(stream).clone();
        let Capture { origin, thread, mode } = call.graphs.at(graph).capture.take().expect("it has a stream");
        let same_thread = mode == RELAXED || thread == std::thread::current().id();
        demand!(origin == stream && same_thread, "a capture must end on the stream and thread that began it");
        let joined = call.graphs.at(graph).ancestry(nodes);
        for tips in call.streams.all().filter_map(|stream| stream.capture.take_if(|tips| tips.graph == graph)) {
            demand!(tips.nodes.iter().all(|node| joined.contains(node)), "a capture ends with a stream not joined");
        }
        *result = graph;
    }

    fn cuStreamGetCaptureInfo_v2(
        call, stream: Handle, status: &mut u32, id: &mut u64, graph: &mut Handle, nodes: &mut *const Handle,
        count: &mut usize
    ) {
        let capture = &call.stream(stream).capture;
        *status = capture.is_some().into();
        if let Some(tips) = capture {
            (*id, *graph, *nodes, *count) = (tips.graph as u64, tips.graph, tips.nodes.as_ptr(), tips.nodes.len());
        }
    }

    fn cuStreamUpdateCaptureDependencies(call, stream: Handle, node: &Handle, count: usize, flags: u32) {
        demand!((count, flags) == (1, 0), "only adding one dependency is emulated");
        let graph = call.tips(stream).graph;
        call.join_capture(stream, Tips { graph, nodes: vec![*node] });
    }

    fn cuGraphAddEventRecordNode(call, node: &mut Handle, graph: Handle, after: &Handle, count: usize, event: Handle) {
        demand!(count == 1, "only a record after one node is emulated");
        let graph = call.graphs.at(graph);
        let gpu = graph.node(*after).gpu;
        *node = graph.add(gpu, Action::Record(event), &[*after]);
    }

    fn cuGraphAddDependencies(call, graph: Handle, from: &Handle, to: &Handle, count: usize) {
        let after = &mut call.graphs.at(graph).node(*to).after;
        demand!(count == 1 && !after.contains(from), "only adding one new edge is emulated");
        after.push(*from);
    }

    fn cuGraphRemoveDependencies(call, graph: Handle, from: &Handle, to: &Handle, count: usize) {
        let after = &mut call.graphs.at(graph).node(*to).after;
        demand!(count == 1 && after.contains(from), "only removing one existing edge is emulated");
        after.retain(|node| node != from);
    }

    fn cuUserObjectCreate(
        call, object: &mut Handle, value: *mut c_void, destroy: unsafe extern "C" fn(*mut c_void), count: u32,
        _flags: u32
    ) {
        demand!(count == 1, "only objects with one reference are emulated");
        *object = call.user_objects.add(UserObject(value as usize, destroy));
    }

    fn cuGraphRetainUserObject(call, graph: Handle, object: Handle, count: u32, flags: u32) {
        demand!((count, flags) == (1, 1), "only moving a reference is emulated");
        let object = call.user_objects.take(object);
        call.graphs.at(graph).kept.push(object.into());
    }

    fn cuGraphInstantiateWithFlags(call, executable: &mut Handle, graph: Handle, _flags: u64) {
        call.current();
        call.refuse_during_capture();
        let graph = call.graphs.at(graph);
        let sorted = graph.ancestry(graph.nodes.keys().copied());
        let nodes = sorted.into_iter().map(|node| (node, graph.nodes[&node].clone())).collect();
        let kept = graph.kept.clone().into();
        *executable = call.executables.add(Executable { nodes, kept, last_launch: 0 });
    }

    fn cuGraphLaunch(call, executable: Handle, stream: Handle) {
        demand!(call.stream(stream).capture.is_none(), "launching a graph during capture is not emulated");
        let gpu = call.stream(stream).gpu;
        call.hold_for_drain(gpu);
        let Executable { ref nodes, ref kept, last_launch } = *call.executables.at(executable);
        let (nodes, kept) = (nodes.clone(), kept.clone());
        call.append(stream, Work::Nothing, [last_launch]);
        let (start, mut tickets) = (call.stream(stream).tail, BTreeMap::new());
        for (handle, Node { gpu, action, after }) in nodes {
            let (work, awaited) = match action {
                Action::Work(ref work) => (work.clone(), 0),
                Action::Wait(event) => (Work::Nothing, call.events.at(event).work),
                Action::Record(_) => (Work::Nothing, 0),
            };
            let ticket = call.queue.submit(gpu, work, after.iter().map(|it| tickets[it]).chain([start, awaited]));
            tickets.insert(handle, ticket);
            if let Action::Record(event) = action {
                let event = call.events.at(event);
                (event.work, event.capture) = (ticket, None);
            }
        }
        call.append(stream, Work::Keep(kept), tickets.into_values());
        call.executables.at(executable).last_launch = call.stream(stream).tail;
    }

    fn cuGraphDestroy(call, graph: Handle) {
        demand!(call.graphs.take(graph).capture.is_none(), "destroying a graph is illegal during its capture");
    }

    fn cuGraphExecDestroy(call, executable: Handle) {
        call.executables.take(executable);
    }
}
