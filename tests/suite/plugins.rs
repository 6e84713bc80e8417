//! NCCL's plugins: the tests' own, from tests/plugins, and any that is named by path.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use allfold_harness::Operation;
use anyhow::{Result, ensure};
use nccl::Comm;
use nccl::code::{REMOTE, USAGE};

use crate::catalogue::{A_HOST_EACH, Catalogue, TWO_BY_TWO, UNEQUAL};
use crate::scenario::{Network, On, REPRODUCIBLE, Variable, processes, threads};
use crate::world::{LIBRARY, World, set};
use crate::{faults, links, mix, network, raw};

pub const PROFILER: Variable = ("NCCL_PROFILER_PLUGIN", "v7");
const BY_PLUGIN: &str = "by the plugin Test on test0, test1, in 2 stripes through host memory";
const NET: &str = "NCCL_NET_PLUGIN";

impl Catalogue {
    pub fn for_plugins(&mut self) {
        for version in ["v8", "v9", "v10", "v11", "v12"] {
            self.add("unloads", processes(3), work_and_unload)
                .across(Network::Loopback, UNEQUAL)
                .with(&[(NET, version)])
                .logs(BY_PLUGIN);
        }
        for version in ["v5", "v6", "v7", "v8"] {
            let tuner = ("NCCL_TUNER_PLUGIN", version.min("v7"));
            let scenario =
                self.add("unloads", processes(3), work_and_unload).with(&[(PROFILER.0, version), tuner]);
            scenario.words.extend([
                "the test tuner has 3 ranks on 1 hosts",
                "AllReduce of 100 ncclFloat32 by ONESHOT",
                "AllReduce of 100000 ncclFloat32 by RING SIMPLE in 1 blocks, call 1",
                "has chosen Ring_Simple, which does not fold in rank order",
                "Recv of 5 ncclFloat32 with rank 2",
                "the test tuner has finished",
                "the test profiler has finished",
            ]);
        }
        let kill = self.add("fault_kill", processes(3), faults::death::is_named_and_survived);
        kill.across(Network::Loopback, UNEQUAL).with(&[(NET, "v12")]).with_kills = true;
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

        let one = World::connect_and_check;
        self.add("missing", threads(2), one)
            .with(&[(PROFILER.0, "absent")])
            .logs("libnccl-profiler-absent.so: cannot open");
        self.add("too_old", threads(2), one)
            .with(&[("NCCL_TUNER_PLUGIN", "v4")])
            .logs("has none of ncclTunerPlugin_v5 to v7");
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

        // Its value is the path of a net plugin that others have written.
        let outside = self.add("outside_plugin", processes(4), network::every_collective);
        outside.across(Network::Loopback, TWO_BY_TWO).logs("by the plugin").needs = Some(OUTSIDE);
    }

    pub fn for_plugins_on_gpu_memory(&mut self) {
        assert!(matches!(&self.on, On::Emulated(_, machine) if machine.peer_memory));
        self.add("every_collective", processes(3), network::every_collective)
            .across(Network::Loopback, UNEQUAL)
            .with(&[(NET, "v12-gpu"), ("NCCL_NET_GDR_LEVEL", "SYS")])
            .logs("by the plugin Test on test0, test1, in 2 stripes through GPU memory");
    }
}

const OUTSIDE: (&str, &str) = ("ALLFOLD_TEST_NET_PLUGIN", NET);

/// If the variable names one of the tests' plugins, compiles it into the folder.
pub fn build((name, value): Variable, folder: &Path) -> Result<()> {
    let (kind, file, version) =
        match name.strip_prefix("NCCL_").and_then(|it| it.strip_suffix("_PLUGIN")).map(str::to_lowercase) {
            _ if name == "NVTX_INJECTION64_PATH" => ("nvtx".into(), value.into(), "0"),
            Some(kind) if value.starts_with('v') => {
                (kind.clone(), format!("libnccl-{kind}-{value}.so"), &value[1..])
            }
            _ => return Ok(()),
        };
    let (version, variant) = version.split_once('-').unwrap_or((version, ""));
    let flags = [("gpu", "-DON_GPU=1"), ("small", "-DMOST_BYTES=4096")]
        .into_iter()
        .filter(|it| it.0 == variant)
        .map(|it| it.1);
    let source = match kind.as_str() {
        "net" => include_str!("../plugins/net.c"),
        "tuner" => include_str!("../plugins/tuner.c"),
        "profiler" => include_str!("../plugins/profiler.c"),
        _ => include_str!("../plugins/nvtx.c"),
    };
    let path = folder.join(kind).with_extension("c");
    std::fs::write(&path, source)?;
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", "-Wall", "-Werror", &format!("-DVERSION={version}")]).args(flags);
    ensure!(
        compiler.arg(path).arg("-o").arg(folder.join(file)).status()?.success(),
        "a plugin does not compile"
    );
    Ok(())
}

/// Two communicators share the plugins, which go with the last.
fn work_and_unload(world: &mut World) -> Result<()> {
    let is_loaded = || links::is_mapped("/libnccl-");
    world.rank_order = false;
    let (first, second) = (world.connect()?, world.connect()?);
    world.check_all_reduce(&first)?;
    first.destroy()?;
    world.check(&second, &[second.case(Operation::Shift(1), 5)])?;
    assert!(is_loaded()?);
    second.destroy()?;
    let start = Instant::now();
    while is_loaded()? {
        ensure!(start.elapsed() < Duration::from_secs(60), "a plugin is still loaded");
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(())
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
