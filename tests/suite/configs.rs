//! Algorithms and protocols that a call's config or a tuning table asks for. The profiler plugin shows what ran.

use std::ffi::{CStr, CString, c_char, c_int};
use std::ptr::null;

use allfold_cuda::Event;
use anyhow::Result;
use nccl::code::{ARGUMENT, SUCCESS, USAGE};

use crate::catalogue::{Catalogue, TWO_BY_TWO};
use crate::faults::ends_soon;
use crate::plugins::{PROFILER, refuses};
use crate::raw;
use crate::scenario::{Network, On, processes};
use crate::world::{LIBRARY, Member, World, assert_fails, set, state};

const INT32: c_int = 2;
const UNSET: c_int = c_int::MIN;

impl Catalogue {
    pub fn for_configs(&mut self) {
        self.for_batch_invariance();
        let on_gpu = !matches!(self.on, On::Host);
        let scenario = self.add("call_config", processes(3), call_config).with(&[PROFILER]);
        scenario
            .logs("by TREE SIMPLE in 1 blocks, call 9, tag 7")
            .words
            .extend(on_gpu.then_some("by TWOSHOT LL128 in 2 blocks"));
        self.add("call_config", processes(4), call_config)
            .across(Network::Loopback, TWO_BY_TWO)
            .with(&[PROFILER])
            .logs("by PAT SIMPLE");
        self.add("table", processes(4), table)
            .with(&[PROFILER])
            .logs("has Ring_Simple for AllReduce, which does not reduce in rank order")
            .logs("AllReduce of 100 ncclFloat32 by TWOSHOT SIMPLE")
            .logs("AllReduce of 100000 ncclFloat32 by RING SIMPLE");
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Config {
    size: usize,
    magic: [u32; 2],
    extensions: usize,
    blocks: [c_int; 4],
    selection: *const c_char,
    is_binding: c_int,
    policy: c_int,
    tag: u64,
    event: usize,
}

fn config(selection: &CStr, max_blocks: c_int, is_binding: bool) -> Config {
    let (selection, blocks, is_binding) =
        (selection.as_ptr(), [UNSET, max_blocks, UNSET, UNSET], is_binding.into());
    Config {
        size: 72,
        magic: [0xcafe_beef, 23207],
        extensions: 0,
        blocks,
        selection,
        is_binding,
        policy: UNSET,
        tag: 7,
        event: 0,
    }
}

/// Gives the call's result. If that is success and nothing has failed since, the sum is checked.
fn sum(member: &Member, ranks: usize, count: usize, config: Config) -> Result<c_int> {
    let (&Member { comm, rank, ref site, .. }, bytes) = (member, 4 * count);
    let values =
        |factor: usize| (0..count).flat_map(|at| ((at * factor) as i32).to_ne_bytes()).collect::<Vec<_>>();
    let buffer = site.allocate(bytes)?;
    site.write(&buffer, 0, &values(rank + 1))?;
    let data = buffer.at(0).cast();
    let result = raw!(ncclAllReduceConfig(
        data,
        data,
        count,
        INT32,
        0,
        comm,
        site.stream(),
        (&raw const config).cast()
    ));
    while !ends_soon(site)? {
        (state(comm)? != SUCCESS).then(|| raw!(ncclCommRevoke(comm, 0)));
    }
    let output = site.read(&buffer, 0, bytes)?;
    assert!(result != SUCCESS || state(comm)? != SUCCESS || output == values(ranks * (ranks + 1) / 2));
    Ok(result)
}

fn call_config(world: &mut World) -> Result<()> {
    let team = world.connect()?;
    let (member, count) = (&team.members[0], world.scaled(1 << 20) + 3);
    let run = |config| sum(member, team.ranks, count, config);
    let algorithms = ["OneShot", "twoshot", "GENK_RING", "Tree", "PAT"];
    let names = algorithms
        .into_iter()
        .flat_map(|it| ["LL", "LL128", "Simple"].map(|protocol| format!("{it}_{protocol}")));
    for (name, blocks) in names.cycle().skip(2).take(15).zip([1, 3, 2].into_iter().cycle()) {
        LIBRARY.check(run(config(&CString::new(name)?, blocks, false))?)?;
    }
    LIBRARY.check(run(config(c"^Ring, NVLS", UNSET, true))?)?;
    LIBRARY.check(run(Config { size: 64, event: 1, ..config(c"", UNSET, true) })?)?;

    let refused = |config, words| run(config).map(|result| assert_fails(result, ARGUMENT, words));
    refused(
        config(c"NVLS", UNSET, true),
        "algSelection allows none of the ways to run this AllReduce: OneShot_",
    )?;
    refused(config(c"", 0, true), "config.maxCTAs is 0")?;
    refused(Config { magic: [0; 2], ..config(c"", 1, true) }, "NCCL_COLLCONFIG_INITIALIZER")?;
    refused(Config { is_binding: 2, selection: null(), ..config(c"", 1, true) }, "forceAlgSelection is 2")?;
    records_its_event(world, member)?;
    world.worker.barrier()?;

    let result = run(config([c"Ring", c"TwoShot"][member.rank.min(1)], UNSET, true))?;
    assert_fails(if result == SUCCESS { state(member.comm)? } else { result }, USAGE, "by Sum, as Ring_");
    world.worker.barrier()?;
    team.destroy()
}

/// Rank 0's second call cannot be launched before rank 1 has made its first.
fn records_its_event(world: &mut World, Member { comm, rank, site, .. }: &Member) -> Result<()> {
    let Some(context) = site.context() else { return Ok(()) };
    let (event, buffer) = (Event::new(context)?, site.allocate(4)?);
    let (data, config) = (buffer.at(0).cast(), Config { event: event.as_raw(), ..config(c"", UNSET, true) });
    let call = || {
        LIBRARY.check(raw!(ncclAllReduceConfig(
            data,
            data,
            1,
            INT32,
            0,
            *comm,
            site.stream(),
            (&raw const config).cast()
        )))
    };
    if *rank == 0 {
        call().and_then(|()| call())?;
        assert!(!event.is_done()?);
    }
    world.worker.barrier()?;
    if *rank > 0 {
        call().and_then(|()| call())?;
    }
    site.synchronize()?;
    assert!(event.is_done()?);
    Ok(())
}

/// Only rank 1 has the file.
fn table(world: &mut World) -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    if world.own.start == 1 {
        set("ALLFOLD_TUNING_FILE", &file.path().to_string_lossy());
    }
    std::fs::write(&file, "\nallreduce,0,400,rnig,simple,-1,-1,-1")?;
    refuses(world, "on rank 1: line 2: algorithm is \"rnig\"")?;
    let rows =
        ["0,-1,pat", "0,400,twoshot", "0,-1,ring"].map(|row| format!("allreduce,{row},simple,-1,1,4\n"));
    std::fs::write(&file, rows.concat())?;
    world.rank_order = false;
    world.connect_and_check()
}
