//! Links to ranks on other hosts.
//!
//! Both inboxes of such a pair exist on both hosts. An executor uses its copies as it would shared memory, and
//! a proxy carries each finished slot and each credit to the other host's. A proxy is a thread that serves one
//! stripe: a share of the channels, with one NIC and a connection to each peer that it has had to talk to.

mod buffers;
pub mod collnet;
pub mod fabric;
mod failover;
mod links;
mod mirror;
mod nics;
mod noise;
pub mod one_sided;
pub mod plugin;
mod proxies;
mod proxy;
pub mod rdma;
mod signals;
mod staging;
mod stall;
mod tcp;

use std::io;
use std::time::Duration;

use allfold_control::net::Socket;
use allfold_control::net::wire::Cipher;
use allfold_cuda::{Context, Stream};
use allfold_kernels::Connector;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

pub use self::buffers::Buffers;
use self::buffers::Slots;
pub use self::mirror::Mirror;
pub use self::nics::Nics;
pub use self::proxies::{Proxies, Stripe};
pub use self::signals::{Unconnected, Waker};
pub use self::staging::Staging;
pub use self::tcp::Tcp;
use crate::Direction;

/// Pairs of connectors, each with its place in the rank's table.
pub type Connectors = Vec<(usize, [Connector; 2])>;

/// A connection fails when its peer leaves, which is no fault. Its socket has this long to say that the peer has left.
const GRACE: Duration = Duration::from_secs(1);

/// What a port's wires are made with.
#[derive(Clone, Copy)]
pub struct WireOptions {
    pub count: usize,
    /// For each RDMA connection. All ranks must have the same.
    pub queue_pairs: usize,
    pub host_timeout: Duration,
    /// In the current context, if the slots are on the GPU.
    pub stream: Option<Stream>,
}

/// An active port of an RDMA device, or a plugin's device.
pub trait Port: Send {
    fn device(&self) -> &str;

    /// Equal for ports that can talk to each other: InfiniBand, RoCE, or a plugin's name.
    fn fabric(&self) -> &str;

    /// In GB/s, if it is known.
    fn speed(&self) -> Option<f64>;

    /// Whether slots on the GPU are worth a try.
    fn reaches_gpus(&self) -> bool {
        true
    }

    /// Readies the port for the slots.
    fn wires(&self, buffers: &Buffers, options: WireOptions) -> io::Result<Vec<Box<dyn Wire>>>;
}

/// How a proxy moves bytes.
pub trait Wire: Send {
    /// Takes over a socket that has passed the handshake. The sender has opened it. Whatever gives access to memory must
    /// travel under the cipher.
    fn connect(
        &self,
        socket: Socket,
        cipher: Cipher,
        direction: Direction,
        mirror: &Mirror,
    ) -> io::Result<Box<dyn Connection>>;

    /// Whether it may wait for running kernels as it opens or closes a connection. A kernel may be waiting for the proxy, on this
    /// rank or on the peer. So its connections are made before any kernel needs them, and not with their first message.
    fn waits_for_kernels(&self) -> bool {
        false
    }

    /// What must be current in the thread that uses the wire, and that drops it.
    fn context(&self) -> Option<Context> {
        None
    }

    /// For the log, if another wire can take its place when it fails. Only an error of the kind `InvalidData` is then a fault at once.
    fn replaceable_name(&self) -> Option<String> {
        None
    }

    /// Fails with the kind `NetworkDown` if its port is.
    fn check_port(&self) -> io::Result<()> {
        Ok(())
    }

    /// Looks for faults that belong to no connection. It is called several times a second.
    fn check(&self) -> io::Result<()> {
        Ok(())
    }

    /// If not, the wire and its connections are left to the end of the process.
    fn can_close(&self) -> bool {
        true
    }
}

/// Carries messages one way, and their credits back. Nothing in it waits.
pub trait Connection {
    /// Says whether anything moved. `stirred` tells that the socket's state has changed since the last call.
    /// After an error of the kind `Interrupted`, a new connection takes up where this one has ended.
    fn advance(&mut self, mirror: &mut Mirror, stirred: bool) -> io::Result<bool>;

    /// Fails if what it has sent has long made no progress, and that is not the receiver's doing. It is called several times
    /// a second. After an error of the kind `TimedOut`, a new connection can take up where this one has ended.
    fn check(&mut self) -> io::Result<()> {
        Ok(())
    }

    /// For a sender, whether anything has got through.
    fn has_worked(&self) -> bool {
        true
    }

    /// For a wire that waits for kernels, the queues that are not yet connected.
    fn unconnected(&self) -> usize {
        0
    }

    /// Says whether all that it has taken from the mirror is with the peer. There will be no more.
    fn finish(&mut self) -> bool;
}

/// Runs `body` on some CPUs, so that the pages that it touches and the threads that it starts are near them.
/// The thread's own affinity is a bound, unless it is to be ignored.
pub fn near<T>(cpus: Option<&[usize]>, ignores_affinity: bool, body: impl FnOnce() -> T) -> T {
    let Some((cpus, before)) = cpus.zip(sched_getaffinity(None).ok()) else { return body() };
    let mut set = CpuSet::new();
    let allowed =
        cpus.iter().filter(|&&cpu| cpu < CpuSet::MAX_CPU && (ignores_affinity || before.is_set(cpu)));
    allowed.for_each(|&cpu| set.set(cpu));
    // With no CPU in common this fails, and the thread stays where the user has put it.
    _ = sched_setaffinity(None, &set);
    let result = body();
    _ = sched_setaffinity(None, &before);
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_start_near_the_cpus_and_the_caller_is_put_back() {
        let affinity = || sched_getaffinity(None).unwrap();
        let before = affinity();
        let last = (0..CpuSet::MAX_CPU).rfind(|&cpu| before.is_set(cpu)).unwrap();
        let of_thread =
            |cpus: &[usize]| near(Some(cpus), false, || std::thread::spawn(affinity)).join().unwrap();
        let moved = of_thread(&[last, last + 1]);
        assert!(moved.is_set(last) && moved.count() == 1);
        assert_eq!([of_thread(&[last + 1]), affinity()], [before; 2]);
    }
}
