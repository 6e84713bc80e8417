//! The choice of ports and addresses, and faults that only a test can bring about. ci/soft-roce runs the latter.

use sideway::ibverbs::device::TransportType;
use sideway::ibverbs::device_context::LinkLayer;

use super::Settings;
use super::port::{gid_order, is_roce};

#[test]
fn efa_and_iwarp_are_left_to_plugins() {
    assert!(!is_roce(TransportType::InfiniBand, LinkLayer::InfiniBand).unwrap());
    assert!(is_roce(TransportType::InfiniBand, LinkLayer::Ethernet).unwrap());
    for (transport, link) in
        [(TransportType::Unspecified, LinkLayer::Unspecified), (TransportType::IWarp, LinkLayer::Ethernet)]
    {
        assert!(is_roce(transport, link).unwrap_err().to_string().contains("needs a net plugin"));
    }
}

#[test]
fn the_gid_is_of_the_family_and_range_that_are_asked_for() {
    let table = ["fe80::1", "fd00:1::5", "fd00:2::5", "::ffff:10.1.0.5", "::ffff:10.2.0.5"];
    let best = |prefers_ipv6, range: Option<(&str, u32)>| {
        let address_range = range.map(|(network, prefix)| (network.parse().unwrap(), prefix));
        let settings = Settings { prefers_ipv6, address_range, ..Settings::default() };
        let entries = table.into_iter().flat_map(|gid| [(gid, false), (gid, true)]);
        entries.min_by_key(|&(gid, is_v2)| gid_order(gid.parse().unwrap(), is_v2, &settings)).unwrap()
    };
    assert_eq!(best(false, None), (table[3], true));
    assert_eq!(best(true, None), (table[1], true));
    assert_eq!(best(false, Some(("10.2.0.0", 15))), (table[4], true));
    assert_eq!(best(true, Some(("fd00:2::", 32))), (table[2], true));
    assert_eq!(best(false, Some(("10.9.0.0", 16))), (table[3], true));
}

mod soft_roce {
    use std::io;
    use std::os::unix::net::UnixStream;
    use std::sync::atomic::{AtomicU64, Ordering};
    use std::time::{Duration, Instant};

    use allfold_control::net::wire::Cipher;
    use allfold_kernels::{Protocol, UNIT_BYTES};

    use super::Settings;
    use crate::layout::{FIRST_COUNT, LINE};
    use crate::net::rdma::port::{VerbsPort, open_all};
    use crate::net::rdma::queue_pair::{Pair, Request};
    use crate::net::{Buffers, Connection, GRACE, Mirror, Port, WireOptions};
    use crate::{Direction, Layout, Queues, Traffic};

    const SHORT_TIMEOUT: u8 = 12;
    const NO_TIMEOUT: u8 = 0;
    const MAX_WAIT: Duration = Duration::from_secs(3);

    /// Soft-RoCE takes 7 retries for no limit.
    fn port(timeout: u8) -> VerbsPort {
        open_all(&Settings { devices: "rxe0".into(), timeout, retries: 1, ..Settings::default() })
            .unwrap()
            .remove(0)
    }

    /// One end of a connection with one queue.
    struct End {
        connection: Box<dyn Connection>,
        mirror: Mirror,
        _buffers: Buffers,
    }

    impl End {
        fn new(port: &VerbsPort, socket: UnixStream, direction: Direction) -> Self {
            let layout = Layout::new(2, |traffic, protocol| match (traffic, protocol) {
                (Traffic::Collective, Protocol::Simple) => {
                    Queues { channels: 1, slots: 2, slot_bytes: UNIT_BYTES }
                }
                _ => Queues::default(),
            });
            let buffers = Buffers::new(&[(1, layout.clone().into())], None, false).unwrap();
            // SAFETY: with no GPU the route is the CPU's, and the buffers outlive the mirror.
            let mirror = unsafe { Mirror::new(&layout, buffers.proxy_routes().next().unwrap().2, |_| true) };
            let options = WireOptions { count: 1, queue_pairs: 1, host_timeout: MAX_WAIT, stream: None };
            let cipher = Cipher::new(&[], direction == Direction::Send);
            socket.set_nonblocking(true).unwrap();
            let connection = port.wires(&buffers, options).unwrap()[0].connect(
                std::os::fd::OwnedFd::from(socket).into(),
                cipher,
                direction,
                &mirror,
            );
            Self { connection: connection.unwrap(), mirror, _buffers: buffers }
        }

        /// As an executor does that has filled a slot, or has read one.
        fn count_one(&self, direction: Direction) {
            let line = if direction == Direction::Send { 0 } else { LINE as u64 };
            // SAFETY: the outbox's counters start with those of the only queue.
            let counter =
                unsafe { AtomicU64::from_ptr((self.mirror.route.proxied.unwrap()[1] + line) as *mut u64) };
            counter.store(FIRST_COUNT + 1, Ordering::Release);
        }

        /// As a proxy does.
        fn run_for(&mut self, time: Duration) -> io::Result<()> {
            let start = Instant::now();
            while start.elapsed() < time {
                self.connection.advance(&mut self.mirror, true)?;
                self.connection.check()?;
                std::thread::sleep(Duration::from_millis(5));
            }
            Ok(())
        }
    }

    /// A receiver that owes a credit to a queue pair that is gone, and the sender's socket, which is still open.
    fn receiver_without_a_peer(timeout: u8) -> (End, UnixStream) {
        let (port, (own, other)) = (port(timeout), UnixStream::pair().unwrap());
        let mut sender = End::new(&port, other.try_clone().unwrap(), Direction::Send);
        let mut receiver = End::new(&port, own, Direction::Receive);
        sender.count_one(Direction::Send);
        while receiver.mirror.moved[0] == 0 {
            sender
                .run_for(Duration::from_millis(10))
                .and(receiver.run_for(Duration::from_millis(10)))
                .unwrap();
        }
        drop(sender);
        receiver.count_one(Direction::Receive);
        (receiver, other)
    }

    #[test]
    #[ignore = "needs ci/soft-roce"]
    fn a_failure_at_the_receiver_is_an_error() {
        let (mut receiver, _socket) = receiver_without_a_peer(SHORT_TIMEOUT);
        let text = receiver.run_for(10 * MAX_WAIT).unwrap_err().to_string();
        assert!(text.contains("on rxe0:1, the peer did not answer"), "{text}");
    }

    #[test]
    #[ignore = "needs ci/soft-roce"]
    fn a_credit_for_a_sender_that_has_left_is_no_error() {
        let (mut receiver, socket) = receiver_without_a_peer(SHORT_TIMEOUT);
        // The credit is posted before the news comes.
        receiver.connection.advance(&mut receiver.mirror, false).unwrap();
        drop(socket);
        receiver.run_for(MAX_WAIT + GRACE).unwrap();
    }

    #[test]
    #[ignore = "needs ci/soft-roce"]
    fn a_request_with_no_timeout_is_given_up() {
        let (mut receiver, _socket) = receiver_without_a_peer(NO_TIMEOUT);
        let text = receiver.run_for(10 * MAX_WAIT).unwrap_err().to_string();
        assert!(text.contains("no request has completed for 3 s"), "{text}");
    }

    /// A flush waits so.
    #[test]
    #[ignore = "needs ci/soft-roce"]
    fn a_wait_for_a_completion_ends() {
        let port = port(NO_TIMEOUT);
        let mut pair = Pair::new(&port, 1).unwrap();
        pair.connect(&Pair::new(&port, 1).unwrap().endpoint((0, 0)), 0).unwrap();
        // SAFETY: the request has no memory.
        unsafe { pair.post([Request::Tell(0)]) }.unwrap();
        let text = pair.wait(GRACE).unwrap_err().to_string();
        assert!(text.contains("no request has completed for 1 s"), "{text}");
    }

    #[test]
    #[ignore = "needs ci/soft-roce"]
    fn an_asynchronous_event_is_an_error() {
        let port = port(SHORT_TIMEOUT);
        let buffers = Buffers::new(
            &[(1, Layout::new(2, |_, _| Queues { channels: 1, ..Queues::default() }).into())],
            None,
            false,
        );
        let (buffers, options) = (
            buffers.unwrap(),
            WireOptions { count: 1, queue_pairs: 1, host_timeout: MAX_WAIT, stream: None },
        );
        let (wire, mut pair) =
            (port.wires(&buffers, options).unwrap().remove(0), Pair::new(&port, 1).unwrap());
        pair.connect(&pair.endpoint((0, 0)), 0).unwrap();
        wire.check().unwrap();
        // Nobody polls, so the completion queue overflows.
        let error = (0..100).find_map(|_| {
            // SAFETY: the request has no memory.
            _ = unsafe { pair.post([Request::Tell(0)]) };
            std::thread::sleep(Duration::from_millis(20));
            _ = pair.post_receives(1);
            wire.check().err()
        });
        let text = error.expect("an error").to_string();
        assert!(text.contains("on rxe0, a completion queue has failed") && wire.can_close(), "{text}");
    }
}
