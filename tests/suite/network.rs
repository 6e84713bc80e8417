//! Ranks on several hosts: how they meet, which NICs they use, and how they end.

use std::ffi::c_int;
use std::path::Path;
use std::process::Command;
use std::ptr::null;
use std::time::Duration;

use allfold::{Collective, DataType};
use allfold_cuda::DeviceMemory;
use allfold_harness::{Case, Operation};
use allfold_plan::{Algorithm, Host, Placement};
use anyhow::{Context, Result};
use nccl::{Comm, Id};
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::bootstrap::rank::free_address;
use crate::catalogue::{A_HOST_EACH, Catalogue};
use crate::scale::SPARSE;
use crate::scenario::{Network, Variable, processes};
use crate::staged::Staged;
use crate::world::{LIBRARY, Team, World, set};
use crate::{ok, raw};

const ALL_TO_ALL: Operation = Operation::Collective(Collective::AllToAll);

impl Catalogue {
    pub fn for_network_faults(&mut self) {
        self.for_stalls();
        self.for_descriptors();
        let one = World::connect_and_check;
        self.add("site_values", processes(2), one).across(Network::Loopback, A_HOST_EACH).with(&[
            ("NCCL_IB_TIMEOUT", "50"),
            ("NCCL_NET_GDR_LEVEL", "P2C"),
            ("NCCL_IB_SL", "16"),
        ]);
        self.add("passed_over", processes(2), one)
            .across(Network::Loopback, A_HOST_EACH)
            .with(&[("NCCL_NET_GDR_LEVEL", "near")])
            .logs("NCCL_NET_GDR_LEVEL is \"near\", which is ignored");

        let mut add = |title, test, variables: &[Variable], words| {
            let scenario = self.add(title, processes(2), test).across(Network::SoftRoce, A_HOST_EACH);
            scenario.with(&[("NCCL_IB_HCA", "rxe0")]).with(variables).logs(words);
        };
        let (one, by_rdma): (fn(&mut World) -> _, _) = (small_all_reduce, "by RDMA on rxe0");
        add("site_values", one, &[("NCCL_IB_TIMEOUT", "50"), ("NCCL_IB_FIFO_TC", "192")], by_rdma);
        add("partition", one, &[("NCCL_IB_PKEY", "1")], "no partition key at NCCL_IB_PKEY=1");
        add("queue_pairs", queue_pairs_share_a_proxy, &[("NCCL_IB_QPS_PER_CONNECTION", "3")], by_rdma);
    }
}

/// The process's threads of that name.
pub fn threads(name: &str) -> Result<usize> {
    let names = std::fs::read_dir("/proc/self/task")?
        .flatten()
        .flat_map(|it| std::fs::read_to_string(it.path().join("comm")));
    Ok(names.filter(|it| it.trim() == name).count())
}

fn small_all_reduce(world: &mut World) -> Result<()> {
    let team = world.connect()?;
    world.check(&team, &[team.case(Operation::ALL_REDUCE, 5000)])?;
    team.destroy()
}

fn queue_pairs_share_a_proxy(world: &mut World) -> Result<()> {
    let team = world.connect()?;
    world.check_all_reduce(&team)?;
    let listed = String::from_utf8(Command::new("rdma").args(["resource", "show", "qp"]).output()?.stdout)?;
    // A queue pair is listed under the thread that has made it.
    let makers = listed.split(" pid ").skip(1).filter_map(|rest| rest.split(' ').next());
    let own = makers.filter(|thread| Path::new("/proc/self/task").join(thread).exists()).count();
    // Three in each direction.
    assert_eq!((threads("allfold-proxy")?, own), (1, 6), "{listed}");
    world.worker.barrier()?;
    team.destroy()
}

pub fn every_collective(world: &mut World) -> Result<()> {
    let team = world.connect()?;
    check_every_collective(world, &team)?;
    team.destroy()
}

/// Less than a slot, and enough to use each slot of the emulator's small links several times.
pub fn check_every_collective(world: &mut World, team: &Team) -> Result<()> {
    let operations = Collective::all(world.ranks - 1).map(Operation::Collective);
    check_each(world, team, operations.into_iter().chain([Operation::Shift(1)]))
}

fn check_each(world: &mut World, team: &Team, mut operations: impl Iterator<Item = Operation>) -> Result<()> {
    operations.try_for_each(|operation| {
        let [none, small, large] = [0, 11, world.scaled(400_003)].map(|count| team.case(operation, count));
        world.check(team, &[none, Case { data_type: DataType::Bf16, ..small }, large])
    })
}

pub fn every_algorithm(world: &mut World) -> Result<()> {
    // Only Pairwise needs to know more than whether there are several hosts, and it has a scenario of its own.
    let mut two_hosts = Placement::new((0..2).map(|rank| Host::plain(vec![rank])).collect());
    two_hosts.is_sparse = std::env::var_os(SPARSE.0).is_some();
    let serves = |algorithm: Algorithm, it| algorithm.plan(it, &two_hosts, 0).is_some();
    Algorithm::ALL
        .into_iter()
        .filter(|&it| {
            Collective::all(0).iter().any(|&any| serves(it, any) && it.runs_as(any, &two_hosts) == it)
        })
        .try_for_each(|algorithm| {
            set("NCCL_ALGO", algorithm.name());
            let team = world.connect()?;
            let served = Collective::all(0)
                .into_iter()
                .zip(Collective::all(world.ranks - 1))
                .filter(|it| serves(algorithm, it.0));
            check_each(world, &team, served.map(|it| Operation::Collective(it.1)))
                .context(algorithm.name())?;
            team.check_algorithm(algorithm, |it| serves(algorithm, it))?;
            team.destroy()
        })
}

fn count(path: &str) -> Result<u64> {
    Ok(std::fs::read_to_string(path).with_context(|| path.to_owned())?.trim().parse()?)
}

/// Both counters must grow by amounts of the same order.
fn both_count(world: &mut World, counters: [String; 2]) -> Result<()> {
    let before = [count(&counters[0])?, count(&counters[1])?];
    every_collective(world)?;
    let [a, b] = [count(&counters[0])? - before[0], count(&counters[1])? - before[1]];
    assert!(a > b / 3 && b > a / 3, "{counters:?} have grown by {a} and {b}");
    Ok(())
}

pub fn both_nics_carry_data(world: &mut World) -> Result<()> {
    both_count(world, [0, 1].map(|nic| format!("/sys/class/net/eth{nic}/statistics/rx_bytes")))
}

pub fn both_ports_carry_data(world: &mut World) -> Result<()> {
    both_count(
        world,
        [0, 1].map(|nic| format!("/sys/class/infiniband/rxe{nic}/ports/1/hw_counters/rcvd_pkts")),
    )
}

/// Every rank makes its own id, and they meet at rank 0 more than once.
pub fn agreed_address(world: &mut World) -> Result<()> {
    let address = world.worker.bootstrap.all_gather(free_address()?)?[0];
    set("NCCL_COMM_ID", &format!(" {address} "));
    let (rank, ranks) = (world.own.start as c_int, world.ranks as c_int);
    let init = |comm: &mut Comm| {
        let mut id = Id([0; 128]);
        ok!(ncclGetUniqueId(&raw mut id));
        anyhow::Ok(raw!(ncclCommInitRank(comm, ranks, id, rank)))
    };
    let mut comms = [Comm(0); 3];
    for comm in &mut comms {
        LIBRARY.check(init(comm)?)?;
    }
    for comm in comms {
        let team = world.team(&[comm])?;
        world.check_all_reduce(&team)?;
        team.destroy()?;
    }
    world.worker.barrier()
}

pub fn several_ids(world: &mut World) -> Result<()> {
    let (index, mut comm) = (world.worker.index, Comm(0));
    let ids = [0, 2, 3].map(|maker| LIBRARY.share_id(&mut world.worker.bootstrap, index == maker));
    let ids = ids.into_iter().collect::<Result<Vec<_>>>()?;
    ok!(ncclCommInitRankScalable(
        &raw mut comm,
        world.ranks as c_int,
        index as c_int,
        3,
        ids.as_ptr(),
        null()
    ));
    let team = world.team(&[comm])?;
    world.check_all_reduce(&team)?;
    team.destroy()
}

/// The root's call returns when its data is in its own outbox, and it exits with no destroy.
pub fn exit_loses_nothing(world: &mut World) -> Result<()> {
    let team = world.connect()?;
    let staged = Staged::new(&team, team.case(Operation::Collective(Collective::Broadcast(0)), 200_000))?;
    if world.own.start > 0 {
        std::thread::sleep(Duration::from_millis(300));
    }
    staged.enqueue()?;
    staged.verify()
}

pub fn limit(resource: Resource, most: u64) -> Result<()> {
    Ok(setrlimit(resource, Rlimit { current: Some(most), maximum: Some(most) })?)
}

fn all_to_all(team: &Team) -> Result<()> {
    let staged = Staged::new(team, team.case(ALL_TO_ALL, 5000))?;
    staged.enqueue().and_then(|()| staged.verify())
}

pub fn within_1024_descriptors(world: &mut World) -> Result<()> {
    limit(Resource::Nofile, 1024)?;
    let team = world.connect()?;
    all_to_all(&team)?;
    team.destroy()
}

/// There is room for a few connections, but not for one to each peer.
pub fn too_few_descriptors(world: &mut World) -> Result<()> {
    let team = world.connect()?;
    limit(Resource::Nofile, std::fs::read_dir("/proc/self/fd")?.count() as u64 + 2)?;
    world.worker.barrier()?;
    assert!(all_to_all(&team).is_err());
    world.worker.barrier()?;
    team.destroy()
}

pub fn too_little_locked_memory(world: &mut World) -> Result<()> {
    limit(Resource::Memlock, 64 << 10)?;
    // Root is beyond the limit.
    let mut held = rustix::thread::capabilities(None)?;
    held.effective.remove(rustix::thread::CapabilitySet::IPC_LOCK);
    rustix::thread::set_capabilities(None, held)?;
    let text = world.connect().err().context("init has succeeded")?.to_string();
    assert!(text.contains("may lock only 64 KiB") && text.contains("ulimit -l"), "{text}");
    Ok(())
}

/// What GPUDirect RDMA needs of the GPU's driver, which a machine with no NIC can show too.
pub fn gpu_memory_is_exported(world: &mut World) -> Result<()> {
    const BYTES: usize = 4 << 20;
    let memory = DeviceMemory::new(world.sites[0].context().context("a GPU")?, BYTES)?;
    let file =
        memory.dmabuf(BYTES)?.context("the driver has no dmabuf, which needs its open kernel modules")?;
    assert_eq!(rustix::fs::seek(file, rustix::fs::SeekFrom::End(0))?, BYTES as u64);
    Ok(())
}
