//! Where things lie in an inbox, and the connectors that follow from that.

use std::collections::BTreeMap;
use std::sync::Arc;

pub(crate) use allfold_kernels::LINE_BYTES as LINE;
use allfold_kernels::{Connector, End, Protocol, UNIT_BYTES};
use serde::{Deserialize, Serialize};

/// Counts have 64 bits and never wrap, but LL's flags hold only the low 32. Counts start just below that wrap,
/// so that every run crosses it early. The gap lets each slot be written once before it.
pub(crate) const FIRST_COUNT: u64 = (1 << 32) - 36;

pub(crate) const LARGEST_PAGE: usize = 64 << 10;

/// Each kind of traffic has links of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Traffic {
    Collective,
    /// Plans that the straight-line all-pairs kernel runs. Their links have no credits.
    AllPairs,
    /// Those of them that have one slice for each channel. Their links are deep, so a group's calls can be under way together.
    Short,
    /// Plans that the straight-line ring kernel runs. Their links have no credits either.
    Ring,
    /// Zero-copy plans. Their links carry only offers and barriers, and have no credits.
    ZeroCopy,
    /// NVLS through the scratch. Its links carry only barriers, and what would be their slots lies there.
    Multicast,
    /// Sends and receives, which need no order against collectives.
    PointToPoint,
    /// Messages with no data and no op tag. A sender never waits for room.
    Signal,
    /// Messages between CPU ranks that are matched by tag, and so need no order against anything else.
    Tagged,
    /// Collectives along rings, trees and rails that span hosts. These use few pairs, so their links can be large.
    /// The other pairs of ranks on different hosts do without them.
    Wide,
    /// Likewise for a ring in rank order within one domain. Only the inboxes of adjacent ranks have room for these.
    Adjacent,
    /// A rank's [one-sided calls](crate::net::one_sided) to another host, and their replies. No inbox of its own host has room for these.
    Access,
    /// The far end of such a link, which a proxy serves. It has no buffer class.
    Service,
}

impl Traffic {
    /// Whether it is for a straight-line kernel, whose channels are warps.
    pub fn is_straight_line(self) -> bool {
        matches!(self, Self::AllPairs | Self::Short | Self::Ring)
    }

    /// That of a link's other end.
    pub(crate) fn facing(self) -> Self {
        match self {
            Self::Access => Self::Service,
            Self::Service => Self::Access,
            other => other,
        }
    }
}

/// An end of a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Direction {
    Receive,
    Send,
}

/// The place of a connector among those of one channel, from the [place](Layout::place) of its peer.
pub fn connector_index(peer: usize, direction: Direction) -> usize {
    2 * peer + direction as usize
}

/// The size of a buffer class's links to one peer. With no channels, the buffer class does not exist.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Queues {
    pub channels: usize,
    /// A power of two.
    pub slots: usize,
    /// A whole number of units. A layout adds the room for an op tag.
    pub slot_bytes: usize,
}

impl Queues {
    fn channel_bytes(self) -> usize {
        2 * LINE + self.slots * self.slot_bytes
    }
}

/// The links of one kind of traffic and one protocol. Buffer classes share no memory, so raw data is never
/// mistaken for a flag.
#[derive(Clone, Copy, Debug)]
pub struct BufferClass {
    pub traffic: Traffic,
    pub protocol: Protocol,
    pub queues: Queues,
    /// The place of channel 0 in the table of connectors.
    pub first_connector: usize,
    /// Connectors from one channel to the next.
    pub connector_pitch: usize,
    /// The bytes at the start of each slot that say which call it belongs to.
    pub op_tag_bytes: usize,
    offset: usize,
}

impl BufferClass {
    fn in_inbox(&self) -> Queues {
        let slot_bytes =
            if self.traffic == Traffic::Multicast { self.op_tag_bytes } else { self.queues.slot_bytes };
        Queues { slot_bytes, ..self.queues }
    }

    /// The size of an inbox in which it comes last.
    fn end(&self) -> usize {
        (self.offset + self.queues.channels * self.in_inbox().channel_bytes()).next_multiple_of(LARGEST_PAGE)
    }

    /// The bytes of data that a slot holds.
    pub fn slot_payload(&self) -> usize {
        (self.queues.slot_bytes - self.op_tag_bytes) / UNIT_BYTES * self.protocol.unit_payload()
    }
}

/// The two inboxes of a pair of ranks, at the addresses that this rank's executor uses.
#[derive(Clone, Copy, Debug, Default)]
pub struct Route {
    /// Ours, which the peer writes.
    pub inbox: u64,
    /// The peer's, which we write.
    pub outbox: u64,
    /// If a proxy carries the links, where the counters of the inbox and of the outbox lie. They are apart
    /// from the slots, so that the CPU can poll them while the slots are on the GPU.
    pub proxied: Option<[u64; 2]>,
}

/// One channel of one buffer class, with its offsets in an inbox.
#[derive(Clone, Copy)]
pub(crate) struct Link {
    class: BufferClass,
    pub channel: usize,
    pub queues: Queues,
    /// The line that announces slots, which the line of credits follows.
    counters: u64,
    /// The same, among the counters of a proxied route.
    pub proxied_counters: u64,
    pub slots: u64,
}

/// The layout of every inbox of a communicator, and of a rank's table of connectors.
#[derive(Clone, Debug)]
pub struct Layout {
    ranks: usize,
    /// By traffic, then protocol.
    classes: Arc<[BufferClass]>,
    /// Those that the inbox has, in their order there.
    present: Vec<BufferClass>,
    /// For collectives in a sparse job, the place of each peer.
    places: Option<Arc<BTreeMap<usize, usize>>>,
}

impl Layout {
    pub fn new(ranks: usize, queues: impl Fn(Traffic, Protocol) -> Queues) -> Self {
        use Traffic::*;
        let all = [
            Collective,
            AllPairs,
            Short,
            Ring,
            ZeroCopy,
            Multicast,
            PointToPoint,
            Signal,
            Tagged,
            Wide,
            Adjacent,
            Access,
        ];
        let class = |(traffic, protocol): (Traffic, _)| {
            let op_tag_bytes = if traffic.is_straight_line() || traffic == Signal { 0 } else { LINE };
            let mut queues = queues(traffic, protocol);
            queues.slot_bytes += op_tag_bytes;
            BufferClass {
                traffic,
                protocol,
                queues,
                first_connector: 0,
                connector_pitch: 2 * ranks,
                op_tag_bytes,
                offset: 0,
            }
        };
        let mut present = Vec::from_iter(
            all.into_iter().flat_map(|it| Protocol::ALL.map(|protocol| (it, protocol))).map(class),
        );
        // The guards of windows lie in the first link.
        present.sort_by_key(|it| (it.traffic, it.protocol) != (Collective, Protocol::Simple));
        Self::of(ranks, present, None)
    }

    fn of(ranks: usize, mut present: Vec<BufferClass>, places: Option<BTreeMap<usize, usize>>) -> Self {
        let mut next = 0;
        for class in &mut present {
            class.first_connector = next;
            next += class.queues.channels * class.connector_pitch;
        }
        let present = packed(present);
        let mut classes = present.clone();
        classes.sort_by_key(|class| (class.traffic, class.protocol as usize));
        Self { ranks, classes: classes.into(), present, places: places.map(Arc::new) }
    }

    /// With connectors for collectives only to some peers: those that have wide links, and others. The inboxes stay as they are.
    pub fn among(&self, wide: impl Iterator<Item = usize>, others: impl Iterator<Item = usize>) -> Self {
        let mut places: BTreeMap<_, _> = wide.zip(0..).collect();
        let wide = places.len();
        for peer in others {
            let next = places.len();
            places.entry(peer).or_insert(next);
        }
        let narrowed = |&class: &BufferClass| match class.traffic {
            Traffic::Wide => BufferClass { connector_pitch: 2 * wide, ..class },
            Traffic::Collective => BufferClass { connector_pitch: 2 * places.len(), ..class },
            _ => class,
        };
        Self::of(self.ranks, self.present.iter().map(narrowed).collect(), Some(places))
    }

    /// Where a peer's connectors lie among those of a channel, if it has any.
    pub fn place(&self, traffic: Traffic, peer: usize) -> Option<usize> {
        let Some(places) =
            self.places.as_ref().filter(|_| matches!(traffic, Traffic::Collective | Traffic::Wide))
        else {
            return Some(peer);
        };
        places
            .get(&peer)
            .copied()
            .filter(|place| 2 * place < self.class(traffic, Protocol::Simple).connector_pitch)
    }

    /// That of some links of a pair on different hosts. They are all Simple, as a proxy reads no flags.
    pub fn proxied(&self, traffics: &[Traffic]) -> Self {
        let present = packed(traffics.iter().map(|&it| *self.class(it, Protocol::Simple)).collect());
        Self { present, classes: self.classes.clone(), places: self.places.clone(), ranks: self.ranks }
    }

    /// That of its first link.
    pub(crate) fn first_traffic(&self) -> Traffic {
        self.present[0].traffic
    }

    pub fn class(&self, traffic: Traffic, protocol: Protocol) -> &BufferClass {
        &self.classes[traffic as usize * Protocol::ALL.len() + protocol as usize]
    }

    /// The most channels that a call can have.
    pub fn channels(&self, traffic: Traffic) -> usize {
        Protocol::ALL
            .map(|protocol| self.class(traffic, protocol).queues.channels)
            .into_iter()
            .fold(0, usize::max)
    }

    /// The bytes of the inboxes that one of a host's ranks has for the others.
    pub fn rank_bytes(&self, local_ranks: usize) -> usize {
        (1..local_ranks).map(|writer| self.pair_bytes(0, writer)).sum()
    }

    /// Of an inbox that has no links for [`Traffic::Adjacent`].
    pub fn inbox_bytes(&self) -> usize {
        let last = self.present.iter().take_while(|it| it.traffic != Traffic::Adjacent).last();
        last.expect("an inbox has buffer classes").end()
    }

    /// Of each inbox of a pair on one host.
    pub(crate) fn pair_bytes(&self, a: usize, b: usize) -> usize {
        let last = self.class(Traffic::Adjacent, Protocol::Simple);
        let are_adjacent = [1, self.ranks - 1].contains(&a.abs_diff(b));
        if are_adjacent { last.end() } else { self.inbox_bytes() }
    }

    /// The bytes of the counters of one proxied inbox.
    pub(crate) fn counter_bytes(&self) -> usize {
        self.links().count() * 2 * LINE
    }

    pub(crate) fn links(&self) -> impl Iterator<Item = Link> {
        let channels =
            self.present.iter().flat_map(|&it| (0..it.queues.channels).map(move |channel| (it, channel)));
        channels.enumerate().map(|(index, (class, channel))| {
            let queues = class.in_inbox();
            let counters = (class.offset + channel * queues.channel_bytes()) as u64;
            let (proxied_counters, slots) = ((index * 2 * LINE) as u64, counters + 2 * LINE as u64);
            Link { class, channel, queues, counters, proxied_counters, slots }
        })
    }

    /// Where the inbox that `writer` writes lies among those of `owner`.
    pub(crate) fn inbox_offset(&self, owner: usize, writer: usize) -> u64 {
        (0..writer).filter(|&it| it != owner).map(|it| self.pair_bytes(owner, it) as u64).sum()
    }

    /// The length of the table of connectors.
    pub fn connector_count(&self) -> usize {
        self.classes.iter().map(|class| class.queues.channels * class.connector_pitch).sum()
    }

    /// A rank's table, with the connectors to some peers. Those to itself are only for CollNet.
    pub fn table(&self, routes: impl Iterator<Item = (usize, Route)>) -> Vec<Connector> {
        let mut table = vec![Connector::default(); self.connector_count()];
        routes.for_each(|(peer, route)| Self::fill(&mut table, &self.connectors(peer, route)));
        table
    }

    /// Puts pairs of connectors into their places.
    pub fn fill(table: &mut [Connector], pairs: &[(usize, [Connector; 2])]) {
        pairs.iter().for_each(|(index, pair)| table[*index..][..2].copy_from_slice(pair));
    }

    /// The connectors from and to a peer for each link, with their place in the table.
    ///
    /// A proxied route has no links for LL and LL128. There those of Simple serve in their place, channel for channel.
    pub(crate) fn connectors(&self, peer: usize, route: Route) -> Vec<(usize, [Connector; 2])> {
        let mut pairs = Vec::new();
        for link @ Link { class, channel, .. } in self.links() {
            let Some(place) = self.place(class.traffic, peer) else { continue };
            let index =
                |class: &BufferClass| class.first_connector + channel * class.connector_pitch + 2 * place;
            pairs.push((index(&class), link.ends(&route)));
            let flagged = [Protocol::Ll, Protocol::Ll128].map(|it| self.class(class.traffic, it));
            for other in
                flagged.into_iter().filter(|it| route.proxied.is_some() && channel < it.queues.channels)
            {
                assert!(
                    other.queues.channels <= class.queues.channels
                        && other.slot_payload() <= class.slot_payload()
                );
                let counts_at =
                    i32::try_from(index(&class) as i64 - index(other) as i64).expect("the table fits a GPU");
                pairs.push((index(other), link.ends(&route).map(|it| Connector { counts_at, ..it })));
            }
        }
        pairs
    }
}

/// Lays them out one after another in an inbox. Its first line is for the probe.
fn packed(mut classes: Vec<BufferClass>) -> Vec<BufferClass> {
    let mut offset = LINE;
    for class in &mut classes {
        class.offset = offset;
        offset += class.queues.channels * class.in_inbox().channel_bytes();
    }
    classes
}

impl Link {
    /// The connectors from and to a peer.
    fn ends(&self, &Route { inbox, outbox, proxied }: &Route) -> [Connector; 2] {
        let [own, theirs] = match proxied {
            Some(counters) => counters.map(|counters| counters + self.proxied_counters),
            None => [inbox + self.counters, outbox + self.counters],
        };
        let connector = |slots, poll, post, end: End, credits: u64| Connector {
            count: FIRST_COUNT,
            seen: FIRST_COUNT + credits,
            slots: slots + self.slots,
            poll,
            post,
            counts_at: 0,
            slot_lines: (self.queues.slot_bytes / LINE).try_into().expect("a slot is under 8 MiB"),
            depth: self.queues.slots.try_into().expect("a link has few slots"),
            end: end as u8,
        };
        let sender = if proxied.is_some() { End::SenderToProxy } else { End::Sender };
        let credits =
            if matches!(self.class.traffic, Traffic::Signal | Traffic::ZeroCopy) { 1 << 62 } else { 0 };
        [
            connector(inbox, own, theirs + LINE as u64, End::Receiver, 0),
            connector(outbox, own + LINE as u64, theirs, sender, credits),
        ]
    }
}
