//! Keeps a rank's calls in launch order across streams and graph launches, since they share links.
//!
//! One event stands for the rank's latest work. An eager call records it, and waits for it first
//! unless it is on the stream of the call before. The library never sees a graph being launched, so
//! a graph carries its own wait and record: one wait before its first call and one record after its
//! last. Each further captured call moves that record behind itself, and so costs nothing at replay.

use std::sync::{Arc, Weak};

use allfold_cuda::{Context, Event, Node, Result, Stream};

/// A rank's events.
pub struct Events {
    /// Done when the rank's latest work is.
    pub latest: Event,
    relay: Event,
}

impl Events {
    pub fn new(context: Context) -> Result<Self> {
        Ok(Self { latest: Event::new(context)?, relay: Event::new(context)? })
    }
}

/// A graph that holds calls of this rank.
struct Graph {
    capture: u64,
    /// Dead once the graph is gone and its launches have ended.
    alive: Weak<()>,
    last_call: Node,
    record: Option<Node>,
}

pub struct Order {
    events: Arc<Events>,
    /// False if the user keeps graph launches apart from other calls.
    orders_graphs: bool,
    /// The id of the stream of the latest eager call. The stream itself may be gone.
    stream: Option<u64>,
    graphs: Vec<Graph>,
}

impl Order {
    pub fn new(events: Arc<Events>, orders_graphs: bool) -> Self {
        Self { events, orders_graphs, stream: None, graphs: Vec::new() }
    }

    /// Whether the rank's latest work has ended.
    pub fn is_idle(&self) -> Result<bool> {
        self.events.latest.is_done()
    }

    /// Makes `to` wait for what is now on `from`.
    pub fn relay(&self, from: Stream, to: Stream) -> Result<()> {
        from.record(&self.events.relay)?;
        to.wait(&self.events.relay)
    }

    /// Makes the stream's next work follow the rank's earlier work.
    pub fn before(&mut self, stream: Stream, captured: bool) -> Result<()> {
        let Some(capture) = captured.then(|| stream.capture()).transpose()?.flatten() else {
            while self.graphs.pop_if(|graph| graph.alive.strong_count() == 0).is_some() {}
            let id = stream.id()?;
            if self.stream.is_some_and(|last| last != id) || (self.orders_graphs && !self.graphs.is_empty()) {
                stream.wait(&self.events.latest)?;
            }
            self.stream = Some(id);
            return Ok(());
        };
        match self.graphs.iter().rfind(|graph| graph.capture == capture.id) {
            Some(graph) if !capture.tips.contains(&graph.last_call) => capture.follow(graph.last_call),
            None if self.orders_graphs => capture.wait_at_launch(&self.events.latest),
            _ => Ok(()),
        }
    }

    /// Notes that the stream's latest kernel is the rank's latest work. A graph keeps `resources` alive.
    pub fn after<T: Send + Sync + 'static>(
        &mut self,
        stream: Stream,
        captured: bool,
        resources: &Arc<T>,
    ) -> Result<()> {
        let Some(capture) = captured.then(|| stream.capture()).transpose()?.flatten() else {
            return stream.record(&self.events.latest);
        };
        // A captured kernel is its stream's only tip.
        let last_call = capture.tips[0];
        if let Some(graph) = self.graphs.iter_mut().rfind(|graph| graph.capture == capture.id) {
            let previous = std::mem::replace(&mut graph.last_call, last_call);
            return graph.record.map_or(Ok(()), |record| capture.move_node(record, previous, last_call));
        }
        let token = Arc::new(());
        let alive = Arc::downgrade(&token);
        capture.keep((token, resources.clone()))?;
        let record = self
            .orders_graphs
            .then(|| capture.record_at_launch(&self.events.latest, last_call))
            .transpose()?;
        self.graphs.retain(|graph| graph.alive.strong_count() > 0);
        self.graphs.push(Graph { capture: capture.id, alive, last_call, record });
        Ok(())
    }
}
