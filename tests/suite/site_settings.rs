//! Jobs start with the settings that sites give NCCL, and those settings mean the same.

use std::ffi::c_int;

use anyhow::{Context, Result, ensure};
use emulator::{Link, Machine};

use crate::catalogue::{A_HOST_EACH, Catalogue, ONE_GPU, TWO_BY_TWO, UNEQUAL};
use crate::ok;
use crate::scenario::{Network, On, Variable, processes};
use crate::world::{Member, World, set};

/// What vLLM, SGLang and torchtitan set for batch-invariant sums.
const TREE: Variable = ("NCCL_ALGO", "allreduce:tree");
const ONE_CHANNEL: Variable = ("NCCL_MAX_NCHANNELS", "1");

impl Catalogue {
    pub fn for_site_settings(&mut self) {
        self.add("values_that_nccl_takes", processes(2), values_that_nccl_takes)
            .across(Network::Loopback, A_HOST_EACH);

        let mut time_sliced = Machine::new(1, |_, _| Link::NvLink);
        (time_sliced.mps, time_sliced.multiprocessors) = (false, 12);
        for on in [On::Gpu, On::Emulated("time_sliced", time_sliced)] {
            let before = std::mem::replace(&mut self.on, on);
            self.add("time_sliced_tree_is_batch_invariant", processes(4), tree_is_batch_invariant)
                .with(&[TREE, ONE_GPU]);
            self.on = before;
        }
    }

    pub fn for_batch_invariance(&mut self) {
        const TITLE: &str = "tree_is_batch_invariant";
        let on_gpus = !matches!(self.on, On::Host);
        let mut add = |ranks, hosts: Option<&'static [usize]>, variables: &[Variable], with_host_ranks| {
            let scenario = self.add(TITLE, processes(ranks), tree_is_batch_invariant).with(variables);
            (scenario.hosts, scenario.with_host_ranks) =
                (hosts.map(|it| (Network::Loopback, it)), with_host_ranks);
        };
        add(4, None, &[TREE, ONE_CHANNEL], false);
        add(6, Some(UNEQUAL), &[TREE], false);
        add(4, Some(TWO_BY_TWO), &[TREE, ONE_CHANNEL], on_gpus);
        if !on_gpus {
            add(7, Some(A_HOST_EACH), &[TREE], false);
        }
        // The emulator would take minutes.
        if !matches!(self.on, On::Emulated(..)) {
            for (ranks, hosts) in [(4, None), (8, None), (4, Some((Network::Loopback, TWO_BY_TWO)))] {
                self.add("every_batch_size", processes(ranks), every_batch_size)
                    .with(&[TREE, ONE_CHANNEL])
                    .hosts = hosts;
            }
        }
        self.add(TITLE, processes(5), tree_is_batch_invariant)
            .across(Network::Loopback, &[0, 1, 2, 0, 3])
            .with(&[TREE])
            .logs("algorithm RecursiveDoubling")
            .logs("algorithm Tree");
    }
}

/// Two inits succeed, and the log has one warning for each value that is not taken as it was typed.
fn values_that_nccl_takes(world: &mut World) -> Result<()> {
    let values = [
        ("NCCL_MAX_NCHANNELS", "-2", 0),
        ("NCCL_BUFFSIZE", "0X400000", 0),
        ("NCCL_CROSS_NIC", "-1", 0),
        ("NCCL_IB_DISABLE", "true", 1),
        ("NCCL_MAX_CTAS", "0", 1),
        ("NCCL_COMM_BLOCKING", "2", 1),
        ("NCCL_TOPO_FILE", "/absent/topology.xml", 1),
    ];
    values.iter().for_each(|(name, value, _)| set(name, value));
    let folder = tempfile::tempdir()?;
    set("NCCL_NET", "Socket");
    set("NCCL_DEBUG", "WARN");
    set("NCCL_DEBUG_FILE", &format!("{}/%%p.%p", folder.path().display()));
    world.connect_and_check()?;
    world.connect_and_check()?;
    let log = std::fs::read_to_string(folder.path().join(format!("%p.{}", std::process::id())))?;
    for (name, _, warnings) in values {
        assert_eq!(log.lines().filter(|line| line.contains(name)).count(), warnings, "{name} in\n{log}");
    }
    Ok(())
}

/// Buffers repeat this many elements. It is prime, so each comes to lie at every place of a vector, slice and chunk.
const PERIOD: usize = 61;
const FLOAT: (c_int, usize) = (7, 4);
const BFLOAT: (c_int, usize) = (9, 2);
const SUM: c_int = 0;
const AVERAGE: c_int = 4;

/// A rank's floats. A bfloat16 is the upper half of one.
fn inputs(rank: usize) -> [f32; PERIOD] {
    let mut random = fastrand::Rng::with_seed(rank as u64);
    std::array::from_fn(|_| (random.f32() - 0.5) * (1 << random.u8(..4)) as f32)
}

/// Gives the bits of a float.
fn widen(element: &[u8]) -> u32 {
    element.iter().fold(0, |bits, &byte| bits >> 8 | u32::from(byte) << 24)
}

/// The all-reduce of `count` of the repeating inputs, from the one at `first` on, as the bits of floats.
fn all_reduce(
    &Member { comm, rank, ref site, .. }: &Member,
    ((data_type, size), operator): ((c_int, usize), c_int),
    (first, count, in_place): (usize, usize, bool),
) -> Result<Vec<u32>> {
    let values = inputs(rank).into_iter().cycle().skip(first).take(count);
    let bytes: Vec<_> = values.flat_map(|it| it.to_le_bytes().into_iter().skip(4 - size)).collect();
    let offset = first * size;
    let [input, other] = [site.allocate(offset + bytes.len())?, site.allocate(offset + bytes.len())?];
    let output = if in_place { &input } else { &other };
    site.write(&input, offset, &bytes)?;
    let (from, to) = (input.at(offset).cast(), output.at(offset).cast());
    ok!(ncclAllReduce(from, to, count, data_type, operator, comm, site.stream()));
    Ok(site.read(output, offset, bytes.len())?.chunks(size).map(widen).collect())
}

/// Every call, in every protocol and on every rank, gives an element the bits that the first call gave it.
fn tree_is_batch_invariant(world: &mut World) -> Result<()> {
    let all: Vec<_> = (0..world.ranks).map(inputs).collect();
    let column = |at: usize| all.iter().map(move |inputs| inputs[at]);
    let sensitive =
        (0..PERIOD).filter(|&at| column(at).sum::<f32>() != column(at).rev().sum::<f32>()).count();
    ensure!(sensitive > PERIOD / 8, "only {sensitive} sums depend on their order");

    // Other communicators have only Simple.
    let has_all = world.rank_order && world.sites[0].gpu().is_some();
    let mut references = [const { None }; 3];
    for protocol in &["Simple", "LL", "LL128"][..if has_all { 3 } else { 1 }] {
        set("NCCL_PROTO", protocol);
        let team = world.connect()?;
        for (kind, reference) in
            [(FLOAT, SUM), (BFLOAT, SUM), (BFLOAT, AVERAGE)].into_iter().zip(&mut references)
        {
            let large = world.scaled(600_001);
            let calls = [
                (0, 64, false),
                (0, 65, false),
                (7, 1, true),
                (3, 1000, true),
                (0, large, false),
                (5, large / 3, true),
            ];
            for call @ (first, ..) in calls {
                let result = all_reduce(&team.members[0], kind, call)?;
                let reference = reference.get_or_insert_with(|| result[..PERIOD].to_vec());
                let changed =
                    (first..).zip(&result).filter(|&(at, bits)| reference[at % PERIOD] != *bits).count();
                ensure!(changed == 0, "{changed} results of {kind:?} have changed in {call:?} by {protocol}");
            }
        }
        team.destroy()?;
    }
    let seen = world.worker.bootstrap.all_gather(references.clone())?;
    ensure!(seen.iter().all(|it| *it == references), "the ranks' results differ");
    for (reference, (divisor, tolerance)) in references.iter().zip([(1, 1e-5), (1, 0.4), (world.ranks, 0.1)])
    {
        for (at, &bits) in reference.as_ref().context("a result")?.iter().enumerate() {
            let error = f32::from_bits(bits) - column(at).sum::<f32>() / divisor as f32;
            ensure!(error.abs() < tolerance, "element {at} is wrong by {error}");
        }
    }
    Ok(())
}

/// Each batch is the last so many of the same random rows, so a row moves as the batch grows.
fn every_batch_size(world: &mut World) -> Result<()> {
    const ROWS: usize = 4096;
    let (team, width) = (world.connect()?, if world.sites[0].gpu().is_some() { 72 } else { 5 });
    let Member { comm, rank, ref site, .. } = team.members[0];
    let floats = |rank: usize| {
        let mut random = fastrand::Rng::with_seed(rank as u64);
        Vec::from_iter((0..ROWS * width).map(|_| (random.f32() - 0.5) * (1 << random.u8(..4)) as f32))
    };
    let all = Vec::from_iter((0..world.ranks).map(floats));
    for ((data_type, size), tolerance) in [(FLOAT, 1e-5), (BFLOAT, 0.6)] {
        let bytes =
            Vec::from_iter(all[rank].iter().flat_map(|it| it.to_le_bytes().into_iter().skip(4 - size)));
        let [input, output] = [site.allocate(bytes.len())?, site.allocate(bytes.len())?];
        site.write(&input, 0, &bytes)?;
        let sum = |rows: usize| {
            let from = input.at((ROWS - rows) * width * size).cast();
            ok!(ncclAllReduce(from, output.at(0).cast(), rows * width, data_type, SUM, comm, site.stream()));
            site.read(&output, 0, rows * width * size)
        };
        let whole = sum(ROWS)?;
        for (at, bits) in whole.chunks(size).map(widen).enumerate() {
            let error = f32::from_bits(bits) - all.iter().map(|it| it[at]).sum::<f32>();
            ensure!(error.abs() < tolerance, "element {at} is wrong by {error}");
        }
        ensure!(
            world.worker.bootstrap.all_gather(whole.clone())?.iter().all(|it| *it == whole),
            "the ranks' results differ"
        );
        for rows in 1..ROWS {
            ensure!(
                whole.ends_with(&sum(rows)?),
                "a batch of {rows} rows of {size}-byte floats has other sums"
            );
        }
    }
    team.destroy()
}
