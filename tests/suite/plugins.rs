//! NCCL's plugins: the tests' own, from tests/plugins, and any that is named by path.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use allfold::Collective;
use allfold_harness::Operation;
use anyhow::{Context, Result, ensure};
use nccl::Comm;
use nccl::code::{REMOTE, SUCCESS, USAGE};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::catalogue::{A_HOST_EACH, Catalogue, TWO_BY_TWO, UNEQUAL};
use crate::scenario::{Network, On, REPRODUCIBLE, Variable, processes, threads};
use crate::staged::Staged;
use crate::world::{LIBRARY, Member, World, capture, launch, set, state};
use crate::{faults, links, mix, network, ok, one_sided, raw};

pub const PROFILER: Variable = ("NCCL_PROFILER_PLUGIN", "v7");
const BY_PLUGIN: &str = "by the plugin Test on test0, test1, in 2 stripes through host memory";
pub const NET: &str = "NCCL_NET_PLUGIN";
/// Not a setting: it puts a tuner under the default name.
const INSTALLED_TUNER: &str = "INSTALLED_TUNER";

impl Catalogue {
    pub fn for_plugins(&mut self) {
        for version in ["v6", "v7", "v8", "v9", "v10", "v11", "v12"] {
            self.add("stays_loaded", processes(3), work_and_stay_loaded)
                .across(Network::Loopback, UNEQUAL)
                .with(&[(NET, version)])
                .logs(BY_PLUGIN);
        }
        for version in ["v5", "v6", "v7", "v8"] {
            let tuner = ("NCCL_TUNER_PLUGIN", version.min("v7"));
            let scenario = self
                .add("stays_loaded", processes(4), work_and_stay_loaded)
                .with(&[(PROFILER.0, version), tuner]);
            scenario.words.extend([
                "the test tuner has 4 ranks on 1 hosts",
                "AllReduce of 100 ncclFloat32 by ONESHOT",
                "AllReduce of 100000 ncclFloat32 by RING SIMPLE in 1 blocks, call 1",
                "has chosen Ring_Simple, which does not reduce in rank order",
                "Recv of 5 ncclFloat32 with rank 2",
                "the test tuner has finished",
                "the test profiler has finished",
            ]);
        }
        let kill = self.add("fault_kill", processes(3), faults::death::is_named_and_survived);
        kill.across(Network::Loopback, UNEQUAL).with(&[(NET, "v12")]).with_kills = true;
        if !matches!(self.on, On::Host) {
            self.add("plugin_waits_for_no_kernel", processes(3), waits_for_no_kernel)
                .across(Network::Loopback, A_HOST_EACH)
                .with(&[(NET, "v12")])
                .logs(BY_PLUGIN);
            self.add("fault_plugin_at_exit", processes(2), exit_beside_a_waiting_kernel)
                .across(Network::Loopback, A_HOST_EACH)
                .with(&[(NET, "v12")]);
        }
    }

    /// What is the same on every kind of rank.
    pub fn for_plugins_of_hosts(&mut self) {
        let mut add = |title, start, hosts, test, version| {
            self.add(title, start, test)
                .across(Network::Loopback, hosts)
                .with(&[(NET, version)])
                .logs(BY_PLUGIN);
        };
        add(
            "every_algorithm",
            processes(4),
            TWO_BY_TWO,
            network::every_algorithm as fn(&mut World) -> _,
            "v12",
        );
        add("mix", crate::catalogue::two_processes_of(2), A_HOST_EACH, mix::run, "v10");
        add("exit_loses_nothing", processes(3), A_HOST_EACH, network::exit_loses_nothing, "v12");
        add("one_sided_calls_are_refused", processes(2), A_HOST_EACH, one_sided::are_refused, "v12");

        let one = World::connect_and_check;
        self.add("missing", threads(2), one)
            .with(&[(PROFILER.0, "absent")])
            .logs("libnccl-profiler-absent.so: cannot open");
        self.add("too_old", threads(2), one)
            .with(&[("NCCL_TUNER_PLUGIN", "v1")])
            .logs("has none of ncclTunerPlugin_v2 to v7");
        let in_any_order = |world: &mut World| {
            world.rank_order = false;
            world.connect_and_check()
        };
        for version in ["v2", "v3", "v4"] {
            self.add("older_tuner", threads(4), in_any_order)
                .with(&[("NCCL_TUNER_PLUGIN", version), PROFILER])
                .logs("AllReduce of 100000 ncclFloat32 by RING SIMPLE in 1 blocks");
        }
        self.add("installed_but_too_old", threads(2), one)
            .with(&[(INSTALLED_TUNER, "v1")])
            .logs("WARN the plugin libnccl-tuner.so is not used");
        self.add("reproducible", threads(2), one)
            .with(&[("NCCL_TUNER_PLUGIN", "v6"), PROFILER, REPRODUCIBLE])
            .logs("AllReduce of 100000 ncclFloat32 by TWOSHOT");
        self.add("nvtx", threads(2), one)
            .with(&[("NVTX_INJECTION64_PATH", "libnvtx.so")])
            .logs("range: allfold rank 1: AllReduce of 100 float32 by Sum");
        self.add("on_some_ranks", processes(2), on_some_ranks)
            .across(Network::Loopback, A_HOST_EACH)
            .with(&[(NET, "v12"), ("NCCL_TUNER_PLUGIN", "v6")])
            .logs("the plugin Test is not used: rank 1 has no such plugin")
            .logs("no tuner plugin is used")
            .logs("by TCP");
        self.add("small_messages", processes(2), |world| refuses(world, "at most 4096 bytes at once"))
            .across(Network::Loopback, A_HOST_EACH)
            .with(&[(NET, "v9-small")]);
        self.add("few_connections", processes(3), |world| {
            fails_init(world, "the plugin allows 2 connections")
        })
        .across(Network::Loopback, A_HOST_EACH)
        .with(&[(NET, "v12-few")]);
        self.add("never_connects", processes(2), |world| {
            fails_init(world, "has not connected rank 0 to rank 1")
        })
        .across(Network::Loopback, A_HOST_EACH)
        .with(&[(NET, "v12-mute"), ("ALLFOLD_HOST_TIMEOUT", "1")]);
        self.add("low_soft_limit", processes(4), low_soft_limit)
            .across(Network::Loopback, A_HOST_EACH)
            .with(&[(NET, "v12")])
            .logs(BY_PLUGIN);

        // Its value is the path of a net plugin that others have written.
        let outside = self.add("outside_plugin", processes(4), network::every_collective);
        outside.across(Network::Loopback, TWO_BY_TWO).logs("by the plugin").needs = Some(OUTSIDE);
    }

    pub fn for_plugins_on_gpu_memory(&mut self) {
        assert!(matches!(&self.on, On::Emulated(_, machine) if machine.peer_memory));
        // NCCL takes every number from 4 on for SYS.
        for level in ["SYS", "10"] {
            self.add("every_collective", processes(3), network::every_collective)
                .across(Network::Loopback, UNEQUAL)
                .with(&[(NET, "v12-gpu"), ("NCCL_NET_GDR_LEVEL", level)])
                .logs("by the plugin Test on test0, test1, in 2 stripes through GPU memory");
        }
    }
}

const OUTSIDE: (&str, &str) = ("ALLFOLD_TEST_NET_PLUGIN", NET);

/// If the variable names one of the tests' plugins, compiles it into the folder.
pub fn build((name, value): Variable, folder: &Path) -> Result<()> {
    let (kind, file, version) =
        match name.strip_prefix("NCCL_").and_then(|it| it.strip_suffix("_PLUGIN")).map(str::to_lowercase) {
            _ if name == "NVTX_INJECTION64_PATH" => ("nvtx".into(), value.into(), "0"),
            _ if name == INSTALLED_TUNER => ("tuner".into(), "libnccl-tuner.so".into(), &value[1..]),
            Some(kind) if value.starts_with('v') => {
                (kind.clone(), format!("libnccl-{kind}-{value}.so"), &value[1..])
            }
            _ => return Ok(()),
        };
    let (version, variant) = version.split_once('-').unwrap_or((version, ""));
    let variants = [
        ("gpu", "-DON_GPU=1"),
        ("small", "-DMAX_BYTES=4096"),
        ("few", "-DMAX_CONNECTIONS=2"),
        ("mute", "-DNEVER_CONNECTS=1"),
        ("sums", "-DCOLLNET=1"),
        ("errs", "-DCOLLNET=2"),
        ("splits", "-DCOLLNET=3"),
        ("older", "-DCOLLNET=4"),
    ];
    let flags = Vec::from_iter(
        variants.into_iter().filter(|it| variant.split('-').any(|word| word == it.0)).map(|it| it.1),
    );
    let source = match kind.as_str() {
        "net" if flags.iter().any(|it| it.contains("COLLNET")) => {
            concat!(include_str!("../plugins/net.c"), include_str!("../plugins/collnet.c"))
        }
        "net" => include_str!("../plugins/net.c"),
        "tuner" => include_str!("../plugins/tuner.c"),
        "profiler" => include_str!("../plugins/profiler.c"),
        _ => include_str!("../plugins/nvtx.c"),
    };
    let path = folder.join(kind).with_extension("c");
    std::fs::write(&path, source)?;
    let mut compiler = Command::new("cc");
    compiler
        .args([
            "-shared",
            "-fPIC",
            "-Wall",
            "-Werror",
            "-O",
            "-D_GNU_SOURCE",
            &format!("-DVERSION={version}"),
        ])
        .args(flags);
    ensure!(
        compiler.arg(path).args(["-pthread", "-ldl", "-o"]).arg(folder.join(file)).status()?.success(),
        "a plugin does not compile"
    );
    Ok(())
}

/// Two communicators share the plugins. A third finds them as the others have left them.
fn work_and_stay_loaded(world: &mut World) -> Result<()> {
    world.rank_order = false;
    let (first, second) = (world.connect()?, world.connect()?);
    world.check_all_reduce(&first)?;
    first.destroy()?;
    world.check(&second, &[second.case(Operation::Shift(1), 5)])?;
    second.destroy()?;
    let start = Instant::now();
    while network::threads("allfold-release")? > 0 {
        ensure!(start.elapsed() < Duration::from_secs(60), "a communicator is still being released");
        std::thread::sleep(Duration::from_millis(10));
    }
    ensure!(links::is_mapped("/libnccl-")?, "the plugins were unloaded");
    world.connect_and_check()
}

/// The plugin's calls that wait for kernels must not come while a kernel waits for the plugin.
fn waits_for_no_kernel(world: &mut World) -> Result<()> {
    const LATE: Duration = Duration::from_millis(300);
    let team = world.connect()?;
    let Member { rank, ref site, .. } = team.members[0];
    let stage = |operation| Staged::new(&team, team.case(operation, 5000));
    let (shift, broadcast) =
        (stage(Operation::Shift(1))?, stage(Operation::Collective(Collective::Broadcast(2)))?);
    // The links' first use is in a graph, which each rank captures while its peers make no call.
    let mut graph = None;
    for turn in 0..world.ranks {
        if rank == turn {
            graph = Some(capture(site, || shift.enqueue())?);
        }
        world.worker.barrier()?;
    }
    // So a receiver's kernel waits before its sender's has started.
    std::thread::sleep(LATE * rank as u32);
    launch(&graph.context("a graph")?, site).and_then(|()| shift.verify())?;
    broadcast.enqueue().and_then(|()| broadcast.verify())?;

    // The links from rank 2 fail as it leaves, while rank 0 waits for rank 1.
    let buffer = site.allocate(64)?;
    let (data, comm, stream) = (buffer.at(0).cast(), team.members[0].comm, site.stream());
    world.worker.barrier()?;
    std::thread::sleep(LATE * [0, 3, 1][rank]);
    match rank {
        0 => ok!(ncclRecv(data, 64, 0, 1, comm, stream)),
        1 => ok!(ncclSend(data, 64, 0, 0, comm, stream)),
        _ => return team.destroy(),
    }
    site.synchronize()?;
    assert_eq!(state(comm)?, SUCCESS);
    team.destroy()
}

/// Rank 0 exits in a call that rank 1 never makes.
fn exit_beside_a_waiting_kernel(world: &mut World) -> Result<()> {
    let team = world.connect()?;
    world.check_all_reduce(&team)?;
    let process = world.worker.bootstrap.all_gather(std::process::id())?[0];
    if world.own.start == 0 {
        // To free its buffers would wait for the kernel.
        return Box::leak(Box::new(Staged::new(&team, team.case(Operation::ALL_REDUCE, 7))?)).enqueue();
    }
    let start = Instant::now();
    while std::fs::exists(format!("/proc/{process}"))? {
        ensure!(start.elapsed() < Duration::from_secs(10), "rank 0 has not exited");
        std::thread::sleep(Duration::from_millis(10));
    }
    team.destroy()
}

fn fails_init(world: &mut World, words: &str) -> Result<()> {
    let text = world.connect().err().context("init has succeeded")?.to_string();
    ensure!(text.contains(words), "{text}");
    Ok(())
}

/// It leaves room for allfold's own descriptors, but not for the plugin's.
fn low_soft_limit(world: &mut World) -> Result<()> {
    setrlimit(Resource::Nofile, Rlimit { current: Some(64), ..getrlimit(Resource::Nofile) })?;
    network::every_collective(world)
}

fn on_some_ranks(world: &mut World) -> Result<()> {
    if world.own.start == 1 {
        set(NET, "none");
        set("NCCL_TUNER_PLUGIN", "none");
    }
    world.connect_and_check()?;
    set("NCCL_NET", "test");
    refuses(world, "rank 1 has no such plugin: NCCL_NET_PLUGIN is none")
}

/// Init fails on every rank. One that hears of it first from another has that rank's words.
pub fn refuses(world: &mut World, words: &str) -> Result<()> {
    let (id, mut comm) = (world.new_id()?, Comm(0));
    let result = raw!(ncclCommInitRank(&raw mut comm, world.ranks as i32, id, world.own.start as i32));
    let text = LIBRARY.last_error();
    assert!([USAGE, REMOTE].contains(&result) && text.contains(words), "{result}: {text}");
    Ok(())
}
