//! The whole init of one host's ranks, in a job whose other hosts are simulated.

use std::any::Any;
use std::cell::Cell;
use std::time::{Duration, Instant};

use allfold_control::health::Process;
use allfold_control::net::wire::MAX_FRAME;
use allfold_control::net::{Contact, Endpoint};
use allfold_control::{Bootstrap, UniqueId};
use allfold_plan::MAX_RANKS;

use super::connect::connect;
use super::joiner::Joiner;
use super::timer::PhaseTimer;
use crate::comm::Comm;
use crate::select::Description;
use crate::state::agreement::RankInfo;

const EACH_HOST: usize = 8;
/// Rank 0's watchdog monitors it.
const VICTIM: usize = 512;

/// Also gives the rounds that it took. `watchdog` gives the contact of a simulated rank's.
fn join(id: UniqueId, rank: usize, ranks: usize, watchdog: &dyn Fn(usize) -> Contact) -> (Comm, usize) {
    let rounds = Cell::new(0);
    let adapt = |value: &mut dyn Any, rank: usize, bytes: usize| {
        assert!(
            bytes * MAX_RANKS < MAX_FRAME,
            "the largest job would have no room for {bytes} bytes of each rank"
        );
        rounds.set(rounds.get() + usize::from(rank == 0));
        let host = rank / EACH_HOST;
        if let Some((_, info, process, contact)) =
            value.downcast_mut::<(UniqueId, RankInfo, Process, Contact)>()
        {
            (info.settings.host, process.rank) = (host.to_string(), rank);
            if host > 0 {
                *contact = watchdog(rank);
            }
        } else if let Some(Some(description)) = value.downcast_mut::<Option<Description>>() {
            *description = description.shifted(host * EACH_HOST);
        }
    };
    let mut bootstrap =
        Bootstrap::join(&[id], rank, EACH_HOST, Some(Duration::from_secs(200)), &|| false).unwrap();
    bootstrap.simulate(ranks, &adapt);
    let joiner = Joiner::new(id, rank, ranks, None).unwrap();
    (connect(&joiner, &mut bootstrap, PhaseTimer::start()).unwrap(), rounds.get())
}

/// The rounds of a rank, and the connections that the host's ranks have made to other hosts. Then one of those dies.
fn cost_of_init(ranks: usize) -> [usize; 2] {
    let (id, [victim, others]) =
        (UniqueId::fresh(false).unwrap(), [(); 2].map(|()| Endpoint::open(false).unwrap()));
    let contacts = [&others, &victim].map(|it| it.contact().clone());
    let watchdog = |rank| contacts[usize::from(rank == VICTIM)].clone();
    let joined = std::thread::scope(|scope| {
        let threads =
            Vec::from_iter((0..EACH_HOST).map(|rank| scope.spawn(move || join(id, rank, ranks, &watchdog))));
        Vec::from_iter(threads.into_iter().map(|it| it.join().unwrap()))
    });
    let connections = Vec::from_iter(std::iter::from_fn(|| others.take()));
    for (comm, _) in &joined {
        assert_eq!(comm.selector.domains(), ranks / EACH_HOST);
        comm.monitor.check().unwrap();
    }

    drop(victim);
    let start = Instant::now();
    for (comm, _) in &joined {
        while comm.monitor.check().is_ok() {
            assert!(start.elapsed() < Duration::from_secs(30), "nobody has seen the death");
            std::thread::sleep(Duration::from_millis(10));
        }
        assert_eq!(comm.monitor.check().unwrap_err().ranks(), [VICTIM]);
    }
    [joined[0].1, connections.len()]
}

#[test]
fn an_init_among_16384_has_the_rounds_of_1024_and_under_twice_the_connections() {
    for (name, value) in [("ALLFOLD_RECORD_DIR", "off"), ("NCCL_SOCKET_IFNAME", "lo")] {
        // SAFETY: no other test of this program runs C code that reads the environment.
        unsafe { std::env::set_var(name, value) };
    }
    let [small, large] = [1024, 16_384].map(cost_of_init);
    println!("a rank's rounds and a host's connections: {small:?} at 1,024 ranks, and {large:?} at 16,384");
    assert!(large[0] == small[0] && (1..2 * small[1]).contains(&large[1]), "{small:?} {large:?}");
}
