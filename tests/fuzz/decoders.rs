//! Gives arbitrary bytes to each decoder, and what it makes of them to the code behind it. ci/fuzz runs it.

#![no_main]

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::sync::LazyLock;
use std::time::Duration;

use allfold_control::UniqueId;
use allfold_control::bootstrap::protocol::{Event, Member, Message, Root};
use allfold_control::health::{
    FlightRecorder, Process, Queue, RankState, Record, diagnose, failure_detector,
};
use allfold_control::net::wire::{Cipher, FramedSocket, MAGIC};
use allfold_control::net::{Contact, Endpoint};
use allfold_transports::net::{Buffers, Mirror, Tcp, Wire};
use allfold_transports::{Direction, Layout, Queues};
use serde::de::DeserializeOwned;

const RANKS: usize = 5;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let targets = [id, handshake, frames, root, member, watchdog, records, tcp];
    if let [choice, bytes @ ..] = input {
        targets[usize::from(*choice) % targets.len()](bytes);
    }
});

fn values<T: DeserializeOwned>(mut bytes: &[u8]) -> impl Iterator<Item = T> {
    std::iter::from_fn(move || {
        postcard::take_from_bytes(bytes).ok().map(|(value, rest)| (bytes = rest, value).1)
    })
}

fn processes() -> Vec<Process> {
    (0..RANKS).map(|rank| Process { rank, host: String::new(), pid: 0 }).collect()
}

/// A socket that has these bytes to read, and its other end.
fn socket_with(bytes: &[u8]) -> (UnixStream, UnixStream) {
    let (own, mut other) = UnixStream::pair().unwrap();
    own.set_nonblocking(true).unwrap();
    other.write_all(bytes).unwrap();
    (own, other)
}

fn id(bytes: &[u8]) {
    let mut id = [0; 128];
    _ = (&mut id[..]).write_all(&[MAGIC, bytes].concat());
    _ = UniqueId::from_bytes(id).named(&0);
}

/// A stranger calls this process's own listener. It may know a name, but has no key.
fn handshake(bytes: &[u8]) {
    static ENDPOINT: LazyLock<Endpoint> = LazyLock::new(|| Endpoint::open(false).unwrap());
    let contact = serde_json::to_value(ENDPOINT.contact()).unwrap();
    let [socket, name] = [&contact["at"]["socket"], &contact["name"]]
        .map(|field| serde_json::from_value::<[u8; 8]>(field.clone()).unwrap());
    let address =
        SocketAddr::from_abstract_name(format!("allfold-{:016x}", u64::from_le_bytes(socket))).unwrap();
    let mut stream = UnixStream::connect_addr(&address).unwrap();
    let opening = [*MAGIC, name].concat();
    _ = stream.write_all(&[&opening[..bytes.len() % 3 * 8], bytes].concat());
    _ = stream.shutdown(Shutdown::Write);
    _ = stream.read_to_end(&mut Vec::new());
    assert!(ENDPOINT.take().is_none(), "a stranger was let in");
}

fn frames(bytes: &[u8]) {
    let mut edge = FramedSocket::new(OwnedFd::from(socket_with(bytes).0).into(), Cipher::new(&[], true));
    while let Ok(Some(_)) = edge.receive::<Message>() {}
}

fn root(bytes: &[u8]) {
    let mut root = Root::default();
    values(bytes).for_each(|check_in| drop(root.admit(check_in)));
    root.status(Some(1));
}

fn member(bytes: &[u8]) {
    let mut member = Member::new(1, RANKS, 1, Contact::default());
    [0, 3, 4].into_iter().for_each(|rank| _ = member.handle(Event::Linked(rank)));
    for (from, message) in values::<(u8, Message)>(bytes) {
        member.offer(Vec::new());
        _ = member.handle(Event::Received([0, 3, 4][usize::from(from) % 3], message));
    }
}

fn watchdog(bytes: &[u8]) {
    let (mut recorder, mut now) = (FlightRecorder::default(), Duration::ZERO);
    for queue in
        [Queue::Collectives, Queue::SendsTo(2), Queue::ReceivesFrom(0), Queue::SignalsFrom(0)].repeat(3)
    {
        recorder.add(queue, 7, false);
    }
    let mut detector = failure_detector::FailureDetector::new(
        1,
        processes().into(),
        |signature| signature.to_string(),
        Duration::from_secs(1),
    );
    detector.handle(
        now,
        failure_detector::Event::Connected(failure_detector::Neighbour { rank: 2, monitored: true }),
        &recorder,
    );
    for message in values(bytes) {
        detector.handle(now, failure_detector::Event::Received(message), &recorder);
        now += Duration::from_millis(400);
        detector.tick(now, &recorder);
    }
    detector.close(now, &recorder);
}

/// As answers to a question, and as a file.
fn records(bytes: &[u8]) {
    let records =
        values::<Record>(bytes).chain(Record::read(bytes)).map(|record| RankState::Record(record.into()));
    let states: Vec<_> = records.chain([RankState::Unresponsive, RankState::Absent]).collect();
    diagnose(&processes(), &states, Duration::ZERO);
}

fn tcp(bytes: &[u8]) {
    let layout = Layout::new(2, |_, _| Queues { channels: 1, slots: 2, slot_bytes: 1024 });
    for direction in [Direction::Receive, Direction::Send] {
        let buffers = Buffers::new(&[(1, layout.clone().into())], None, false).unwrap();
        // SAFETY: with no GPU the route is the CPU's, and the buffers outlive the mirror.
        let mut mirror = unsafe { Mirror::new(&layout, buffers.proxy_routes().next().unwrap().2, |_| true) };
        let (socket, _other) = socket_with(bytes);
        let tcp = Tcp { host_timeout: Duration::MAX, key: None, staging: None };
        _ = tcp
            .connect(OwnedFd::from(socket).into(), Cipher::new(&[], true), direction, &mirror)
            .unwrap()
            .advance(&mut mirror, true);
    }
}
