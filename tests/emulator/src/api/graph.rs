//! Stream capture and graphs.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::c_void;

use crate::driver::{CAPTURE_MODE, Call, RELAXED};
use crate::handles::Handle;
use crate::objects::{Action, Capture, Executable, Graph, Node, Tips, UserObject};
use crate::queue::Work;

/// A `CUDA_HOST_NODE_PARAMS`.
#[repr(C)]
pub struct HostNodeParameters {
    function: unsafe extern "C" fn(*mut c_void),
    data: *mut c_void,
}

impl Call {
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

    fn cuGraphAddHostNode(
        call, node: &mut Handle, graph: Handle, after: *const Handle, count: usize, parameters: &HostNodeParameters
    ) {
        // SAFETY: the caller gives so many.
        let after = unsafe { std::slice::from_raw_parts(after, count) };
        let origin = call.graphs.at(graph).capture.as_ref().map(|it| it.origin);
        let gpu = call.stream(origin.unwrap_or_else(|| fault!("only a host node of a capture is emulated"))).gpu;
        let work = Work::Host(parameters.function, parameters.data as usize);
        *node = call.graphs.at(graph).add(gpu, Action::Work(work), after);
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
