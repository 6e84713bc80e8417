//! Where things lie in an inbox, and the ports that follow from that.

pub(crate) use allfold_kernels::LINE_BYTES as LINE;
use allfold_kernels::{Port, Protocol, SENDS_TO_PUMP, UNIT_BYTES};

/// Counts have 64 bits and never wrap, but LL's flags hold only the low 32. Counts start just below that wrap,
/// so that every run crosses it early. The gap lets each slot be written once before it.
pub(crate) const FIRST_COUNT: u64 = (1 << 32) - 12;

pub(crate) const LARGEST_PAGE: usize = 64 << 10;

/// Each kind of traffic has links of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Traffic {
    Collective,
    /// Plans that run as exchanges. Their links have no credits.
    Exchange,
    /// Exchanges with no copy. Their links have no slots, and carry only notes.
    Direct,
    /// Sends and receives, which need no order against collectives.
    PointToPoint,
    /// Messages with no data and no label. A sender never waits for room.
    Signal,
    /// Collectives along rings, trees and rails that span hosts. These use few pairs, so their links can be large.
    /// They come last in an inbox, and the other pairs of hosts' ranks do without them.
    Wide,
}

/// An end of a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Direction {
    Receive,
    Send,
}

/// The place of a port among those of one lane.
pub fn port_index(peer: usize, direction: Direction) -> usize {
    2 * peer + direction as usize
}

/// The size of a channel's links to one peer. With no lanes, the channel does not exist.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Queues {
    pub lanes: usize,
    /// A power of two.
    pub slots: usize,
    /// A whole number of units. A layout adds the room for a label.
    pub slot_bytes: usize,
}

impl Queues {
    fn lane_bytes(self) -> usize {
        2 * LINE + self.slots * self.slot_bytes
    }
}

/// The links of one kind of traffic and one protocol. Channels share no memory, so raw data is never
/// mistaken for a flag.
#[derive(Clone, Copy, Debug)]
pub struct Channel {
    pub traffic: Traffic,
    pub protocol: Protocol,
    pub queues: Queues,
    /// The place of lane 0 in the table of ports.
    pub first_port: usize,
    /// Ports from one lane to the next.
    pub port_pitch: usize,
    /// The bytes at the start of each slot that say which call it belongs to.
    pub label_bytes: usize,
    offset: usize,
}

impl Channel {
    /// The bytes of data that a slot holds.
    pub fn slot_payload(&self) -> usize {
        (self.queues.slot_bytes - self.label_bytes) / UNIT_BYTES * self.protocol.unit_payload()
    }
}

/// The two inboxes of a pair of ranks, at the addresses that this rank's executor uses.
#[derive(Clone, Copy, Debug, Default)]
pub struct Route {
    /// Ours, which the peer writes.
    pub inbox: u64,
    /// The peer's, which we write.
    pub outbox: u64,
    /// If a pump carries the links, where the counters of the inbox and of the outbox lie. They are apart
    /// from the slots, so that the CPU can poll them while the slots are on the GPU.
    pub pumped: Option<[u64; 2]>,
}

/// One lane of one channel, with its offsets in an inbox.
pub(crate) struct Link {
    traffic: Traffic,
    pub lane: usize,
    pub queues: Queues,
    /// The line that announces slots, which the line of credits follows.
    counters: u64,
    /// The same, among the counters of a pumped route.
    pub pumped_counters: u64,
    pub slots: u64,
}

/// The layout of every inbox of a communicator.
#[derive(Clone, Debug)]
pub struct Layout {
    channels: Vec<Channel>,
    inbox_bytes: usize,
}

impl Layout {
    pub fn new(ranks: usize, queues: impl Fn(Traffic, Protocol) -> Queues) -> Self {
        // The first line is for the probe.
        let (mut channels, mut offset, mut first_port) = (Vec::new(), LINE, 0);
        use Traffic::*;
        for traffic in [Collective, Exchange, Direct, PointToPoint, Signal, Wide] {
            for protocol in Protocol::ALL {
                let label_bytes = if matches!(traffic, Exchange | Direct | Signal) { 0 } else { LINE };
                let mut queues = queues(traffic, protocol);
                queues.slot_bytes += label_bytes;
                channels.push(Channel {
                    traffic,
                    protocol,
                    queues,
                    first_port,
                    port_pitch: 2 * ranks,
                    label_bytes,
                    offset,
                });
                offset += queues.lanes * queues.lane_bytes();
                first_port += queues.lanes * 2 * ranks;
            }
        }
        Self { channels, inbox_bytes: offset.next_multiple_of(LARGEST_PAGE) }
    }

    /// The layout of a pair with no wide links.
    pub(crate) fn narrow(&self) -> Self {
        let end = self.channel(Traffic::Wide, Protocol::ALL[0]).offset;
        let channels = self.channels.iter().copied().filter(|channel| channel.traffic != Traffic::Wide);
        Self { channels: channels.collect(), inbox_bytes: end.next_multiple_of(LARGEST_PAGE) }
    }

    pub fn channel(&self, traffic: Traffic, protocol: Protocol) -> &Channel {
        &self.channels[traffic as usize * Protocol::ALL.len() + protocol as usize]
    }

    /// The most lanes that a call can have.
    pub fn lanes(&self, traffic: Traffic) -> usize {
        Protocol::ALL
            .map(|protocol| self.channel(traffic, protocol).queues.lanes)
            .into_iter()
            .fold(0, usize::max)
    }

    /// The bytes of the inboxes that one of a host's ranks has for the others.
    pub fn rank_bytes(&self, local_ranks: usize) -> usize {
        (local_ranks - 1) * self.inbox_bytes
    }

    pub(crate) fn inbox_bytes(&self) -> usize {
        self.inbox_bytes
    }

    /// The bytes of the counters of one pumped inbox.
    pub(crate) fn counter_bytes(&self) -> usize {
        self.links().count() * 2 * LINE
    }

    pub(crate) fn links(&self) -> impl Iterator<Item = Link> {
        let lanes = self
            .channels
            .iter()
            .flat_map(|channel| (0..channel.queues.lanes).map(move |lane| (channel, lane)));
        lanes.enumerate().map(|(index, (&Channel { traffic, queues, offset, .. }, lane))| {
            let counters = (offset + lane * queues.lane_bytes()) as u64;
            Link {
                traffic,
                lane,
                queues,
                counters,
                pumped_counters: (index * 2 * LINE) as u64,
                slots: counters + 2 * LINE as u64,
            }
        })
    }

    /// Where the inbox that `writer` writes lies among those of `owner`.
    pub(crate) fn inbox_offset(&self, owner: usize, writer: usize) -> u64 {
        ((writer - usize::from(writer > owner)) * self.inbox_bytes) as u64
    }

    /// A rank's table of ports, from its route to each rank. Its ports to itself are never used.
    pub fn ports(&self, routes: &[Route]) -> Vec<Port> {
        let mut ports = Vec::new();
        for link in self.links() {
            for &Route { inbox, outbox, pumped } in routes {
                let [own, theirs] = match pumped {
                    Some(counters) => counters.map(|counters| counters + link.pumped_counters),
                    None => [inbox + link.counters, outbox + link.counters],
                };
                let (credit, sends) = (LINE as u64, if pumped.is_some() { SENDS_TO_PUMP } else { 1 });
                let port = |slots, poll, post, sends| Port {
                    count: FIRST_COUNT,
                    seen: FIRST_COUNT,
                    slots,
                    poll,
                    post,
                    sends,
                };
                ports.push(port(inbox + link.slots, own, theirs + credit, 0));
                let sending = port(outbox + link.slots, own + credit, theirs, sends);
                let credits = if link.traffic == Traffic::Signal { 1 << 62 } else { 0 };
                ports.push(Port { seen: FIRST_COUNT + credits, ..sending });
            }
        }
        ports
    }
}
