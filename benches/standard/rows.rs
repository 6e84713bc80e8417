//! What is measured, and the targets.

use anyhow::{Result, ensure};

use crate::report::{Point, Series};
use crate::runs::Need::{self, Baseline, Gpu, Mpi, Mps, Nccl, Torch};
use crate::runs::{RANKS, Run, Setting};
use crate::{nvswitch, overlap};

const MIB: usize = 1 << 20;
const OTHER_CALLS: [&str; 6] =
    ["all_gather", "reduce_scatter", "alltoall", "broadcast", "sendrecv", "all_reduce -d bfloat16"];

/// The label and the flags of each mode of launching.
const GRAPH: (&str, &str) = (", graph", "-G 2");
const MODES: [(&str, &str); 2] = [(", eager", ""), GRAPH];

type Measure = fn(&Setting) -> Result<Vec<Series>>;

/// A row keeps its number, so new ones go at the end.
pub const ALL: [(&str, &[Need], Measure); 22] = [
    ("float32 all-reduce", &[Mps, Nccl], all_reduce),
    ("Windows", &[Mps, Nccl], windows),
    ("Other calls", &[Mps, Nccl], other_calls),
    ("CPU time of a call", &[Mps], cpu_time),
    ("Time-sliced", &[Gpu, Nccl], time_sliced),
    ("Loopback TCP", &[Mps, Nccl], tcp),
    ("Shared memory", &[Mps], shared_memory),
    ("CPU ranks", &[Mpi], cpu_ranks),
    ("GPU memory", &[Mps], memory),
    ("Init and first call", &[Mps, Nccl], init),
    ("Large calls", &[Mps], large_calls),
    ("Fewer CTAs", &[Mps, Nccl], ctas),
    ("The choices of GPUs on NVSwitch", &[Mps, Nccl], nvswitch_choices),
    ("NCCL_ALGO for both", &[Mps, Nccl], ring_and_tree),
    ("A group of 32 small all-reduces", &[Mps, Nccl], groups),
    ("Unaligned and odd sizes", &[Mps, Nccl], unaligned),
    ("Beside another build", &[Mps, Baseline], baseline),
    ("fp8 all-reduce", &[Mps, Nccl], fp8),
    ("A matrix product beside an all-gather", &[Mps, Nccl, Torch], overlap),
    ("Two hosts of four ranks", &[Mps, Nccl], two_hosts),
    ("The first call after a rest", &[Mps, Nccl], after_a_rest),
    ("The settings for batch-invariant sums", &[Mps, Nccl], batch_invariant),
];

fn all(runs: impl IntoIterator<Item = Run>) -> Result<Vec<Point>> {
    Ok(runs.into_iter().map(Run::points).collect::<Result<Vec<_>>>()?.concat())
}

/// An eager run and one in a graph.
fn both_modes(setting: &Setting, ranks: usize, flags: &str, sizes: &[usize]) -> [Run; 2] {
    let sizes = setting.grid.flags(sizes);
    MODES.map(|(label, mode)| setting.alone(label, ranks, &format!("{flags} {mode} {sizes}")))
}

/// Those for each number of ranks. They have no peer yet.
fn runs(setting: &Setting, flags: &str, sizes: &[usize]) -> Vec<Run> {
    setting.grid.ranks.iter().flat_map(|&ranks| both_modes(setting, ranks, flags, sizes)).collect()
}

fn grid(setting: &Setting, flags: &str) -> Vec<Run> {
    runs(setting, flags, setting.grid.sizes)
}

fn window_grid(setting: &Setting) -> Vec<Run> {
    let flags = format!("-R 2 {} {}", GRAPH.1, setting.grid.flags(setting.grid.sizes));
    let run = |&ranks| setting.alone(GRAPH.0, ranks, &flags).with("NCCL_GRAPH_MIXING_SUPPORT", "0");
    setting.grid.ranks.iter().map(run).collect()
}

fn beside_nccl(setting: &Setting, runs: impl IntoIterator<Item = Run>) -> Result<Vec<Point>> {
    all(runs.into_iter().map(|run| run.against(&setting.peers.nccl)))
}

fn all_reduce(setting: &Setting) -> Result<Vec<Series>> {
    Ok(vec![Series::new("", beside_nccl(setting, grid(setting, ""))?).mean(2.0).least(1.2)])
}

fn fp8(setting: &Setting) -> Result<Vec<Series>> {
    Ok(vec![Series::new("", beside_nccl(setting, grid(setting, "-d f8e4m3"))?).mean(2.0)])
}

fn windows(setting: &Setting) -> Result<Vec<Series>> {
    let (points, copy) = (beside_nccl(setting, window_grid(setting))?, setting.probe(2)?.device_copy);
    let largest = points.iter().filter(|point| point.bytes == 256 * MIB).zip(setting.grid.ranks);
    let floors =
        largest.map(|(point, &ranks)| Point { other: ranks as f64 * copy, ..point.clone() }).collect();
    Ok(vec![
        Series::new("against NCCL tuned", points).mean(1.5).least(1.0),
        Series::new("256 MiB, against a device copy for each rank", floors).least(0.9),
    ])
}

fn other_calls(setting: &Setting) -> Result<Vec<Series>> {
    let series =
        |call| Ok(Series::new(call, beside_nccl(setting, grid(setting, call))?).mean(1.5).least(1.0));
    OTHER_CALLS.into_iter().map(series).collect()
}

fn nvswitch_choices(setting: &Setting) -> Result<Vec<Series>> {
    let (sizes, mut points) = (setting.grid.sizes, Vec::new());
    for &ranks in setting.grid.ranks {
        let table = nvswitch::Table::for_gpus(ranks, sizes)?;
        points
            .extend(beside_nccl(setting, both_modes(setting, ranks, "", sizes).map(|run| table.force(run)))?);
    }
    Ok(vec![Series::new("", points).mean(2.0)])
}

fn ring_and_tree(setting: &Setting) -> Result<Vec<Series>> {
    let series = |algorithm| {
        let runs = grid(setting, "").into_iter().map(|run| run.with("NCCL_ALGO", algorithm));
        Ok(Series::new(algorithm, beside_nccl(setting, runs)?).mean(1.3).least(1.0))
    };
    ["Ring", "Tree"].into_iter().map(series).collect()
}

fn groups(setting: &Setting) -> Result<Vec<Series>> {
    Ok(vec![
        Series::new("", beside_nccl(setting, runs(setting, "-m 32", setting.grid.small_sizes))?).least(1.0),
    ])
}

fn overlap(setting: &Setting) -> Result<Vec<Series>> {
    let (best, zero) = overlap::measure(setting)?.into_iter().map(|[best, zero]| (best, zero)).unzip();
    Ok(vec![
        Series::new("zero-CTA, against NCCL's best policy", best).least(1.0),
        Series::new("zero-CTA for both", zero),
    ])
}

/// The grid's sizes on buffers that start one element late, and then aligned buffers with an odd count.
fn unaligned(setting: &Setting) -> Result<Vec<Series>> {
    // Each call with the bytes of its element, and whether its buffer has a part for each rank.
    let calls = [
        ("all_reduce", 4, false),
        ("all_reduce -d bfloat16", 2, false),
        ("all_gather", 4, true),
        ("reduce_scatter", 4, true),
        ("alltoall", 4, true),
    ];
    let series = |(call, element, has_parts)| {
        let odd = |&ranks: &usize| {
            let more = element * if has_parts { ranks } else { 1 };
            both_modes(
                setting,
                ranks,
                call,
                &Vec::from_iter(setting.grid.sizes.iter().map(|size| size + more)),
            )
        };
        let late = grid(setting, &format!("{call} -u 1")).into_iter().map(|run| run.labelled(", unaligned"));
        let runs = late.chain(setting.grid.ranks.iter().flat_map(odd));
        Ok(Series::new(call, beside_nccl(setting, runs)?).least(1.0))
    };
    calls.into_iter().map(series).collect()
}

fn baseline(setting: &Setting) -> Result<Vec<Series>> {
    let rows = [("all_reduce", grid(setting, "")), ("windows", window_grid(setting))];
    let series = |(name, runs): (_, Vec<Run>)| {
        let points = all(runs.into_iter().map(|run| run.against(&setting.peers.baseline)))?;
        Ok(Series::new(name, points).mean(0.95))
    };
    rows.into_iter().chain(OTHER_CALLS.map(|call| (call, grid(setting, call)))).map(series).collect()
}

fn probed(
    setting: &Setting,
    point: impl Fn(&crate::probe::Findings) -> Result<[f64; 2]>,
) -> Result<Vec<Point>> {
    let at = |ranks| {
        point(setting.probe(ranks)?).map(|[own, other]| Point {
            label: format!("{ranks} ranks"),
            bytes: 1024,
            own,
            other,
        })
    };
    RANKS.into_iter().map(at).collect()
}

fn cpu_time(setting: &Setting) -> Result<Vec<Series>> {
    let points = probed(setting, |it| {
        ensure!(it.allocations == 0, "the calls made {} allocations", it.allocations);
        Ok([it.call, it.empty_launch + 1.5])
    });
    Ok(vec![Series::new("against an empty launch + 1.5 µs", points?).least(1.0)])
}

fn time_sliced(setting: &Setting) -> Result<Vec<Series>> {
    // No MPS server has its pipes there.
    let nowhere = tempfile::tempdir()?;
    let runs = |flags| {
        all([2, 4].map(|ranks| {
            let run = setting.beside_nccl("", ranks, &format!("{flags} --iters 10 -w 1 --rounds 3"));
            let run = run.with("CUDA_VISIBLE_DEVICES", "0").with("NCCL_MAX_CTAS", &(128 / ranks).to_string());
            run.with("CUDA_MPS_PIPE_DIRECTORY", &nowhere.path().to_string_lossy())
        }))
    };
    let (small, large): (_, Vec<_>) = runs("--sizes 1K,1M,256M")?.into_iter().partition(|it| it.bytes <= MIB);
    let windows = with_best_other(runs("--sizes 256M -R 2")?, &large);
    Ok(vec![
        Series::new("1 KiB and 1 MiB", small).least(10.0),
        Series::new("256 MiB on windows", windows).least(5.0),
        Series::new("256 MiB on plain buffers", large),
    ])
}

/// The other library gets the better of its times.
fn with_best_other(points: Vec<Point>, others: &[Point]) -> Vec<Point> {
    points
        .into_iter()
        .zip(others)
        .map(|(point, also)| Point { other: point.other.min(also.other), ..point })
        .collect()
}

fn small_and_large(points: Vec<Point>, least_of_small: f64) -> Vec<Series> {
    let (small, large) = points.into_iter().partition(|it| it.bytes < MIB);
    vec![Series::new("1 KiB", small).least(least_of_small), Series::new("1 MiB and 64 MiB", large).least(1.5)]
}

fn tcp(setting: &Setting) -> Result<Vec<Series>> {
    let mut points = Vec::new();
    for kind in ["float", "bfloat16"] {
        let run = |variables: &[_]| {
            setting.over_tcp(&format!(", {kind}"), 1, &format!("-d {kind} --sizes 1K,1M,64M"), variables)
        };
        let sockets = |each| run(&[("NCCL_SOCKET_NTHREADS", each), ("NCCL_NSOCKS_PERTHREAD", "2")]);
        points.extend(with_best_other(with_best_other(run(&[])?, &sockets("2")?), &sockets("4")?));
    }
    Ok(small_and_large(points, 1.5))
}

fn two_hosts(setting: &Setting) -> Result<Vec<Series>> {
    let series = |call| {
        let points = setting.over_tcp("", 4, &format!("{call} --sizes 1K,64K,1M,16M,64M"), &[])?;
        Ok(Series::new(call, points).mean(1.5).least(1.0))
    };
    ["all_reduce", "all_gather", "alltoall"].into_iter().map(series).collect()
}

fn after_a_rest(setting: &Setting) -> Result<Vec<Series>> {
    let points = [(", eager", 0), (", graph", 1)].map(|(label, launches)| {
        setting.over_tcp(label, 1, &format!("--sizes 1K --iters 1 --rest 2000 -G {launches}"), &[])
    });
    Ok(vec![Series::new("", points.into_iter().collect::<Result<Vec<_>>>()?.concat()).least(1.0)])
}

fn shared_memory(setting: &Setting) -> Result<Vec<Series>> {
    let mut points = Vec::new();
    for ranks in RANKS {
        // Each rank writes 2 (n - 1) / n of its buffer to the host, and reads as much.
        let other = 2.0 * (ranks - 1) as f64 * setting.probe(2)?.copy_down_and_up;
        let run = setting.alone("", ranks, "--sizes 64M --rounds 3").with("NCCL_P2P_DISABLE", "1");
        points.extend(run.points()?.into_iter().map(|point| Point { other, ..point }));
    }
    Ok(vec![Series::new("64 MiB, against copies of the bytes that cross PCIe", points).least(0.75)])
}

fn cpu_ranks(setting: &Setting) -> Result<Vec<Series>> {
    Ok(small_and_large(setting.beside_mpi("--sizes 1K,1M,64M")?.points()?, 1.1))
}

fn memory(setting: &Setting) -> Result<Vec<Series>> {
    let libraries = &setting.probe(8)?.libraries;
    let against = |name, other| {
        Series::new(
            name,
            vec![Point { label: "8 ranks".into(), bytes: 2560 * MIB, own: libraries[0].mebibytes, other }],
        )
        .in_mebibytes()
    };
    let nccl = libraries.get(1).map(|it| against("against NCCL", it.mebibytes));
    Ok([against("against 64 MiB", 64.0).least(1.0)].into_iter().chain(nccl).collect())
}

fn init(setting: &Setting) -> Result<Vec<Series>> {
    Ok(vec![Series::new("", probed(setting, |it| Ok([0, 1].map(|at| it.libraries[at].init)))?).least(4.0)])
}

fn large_calls(setting: &Setting) -> Result<Vec<Series>> {
    let points = setting.alone("", 2, "--sizes 256M,2560M").points()?;
    let growth = vec![Point { other: 10.0 * points[0].own, ..points[1].clone() }];
    Ok(vec![Series::new("2.5 GiB, against ten times 256 MiB", growth).least(1.0)])
}

fn ctas(setting: &Setting) -> Result<Vec<Series>> {
    let run = |label: &str| setting.beside_nccl(label, 2, "--sizes 256M --rounds 3");
    let capped = ["4", "8", "16"].map(|ctas| run(&format!(", {ctas} CTAs")).with("NCCL_MAX_CTAS", ctas));
    Ok(vec![Series::new("", all(capped.into_iter().chain([run(", no cap").without("NCCL_MAX_CTAS")]))?)])
}

/// Rows of 4,096 elements of bfloat16, in batches of 1 to 4,096.
fn batch_invariant(setting: &Setting) -> Result<Vec<Series>> {
    let variables = [("NCCL_ALGO", "allreduce:tree"), ("NCCL_MAX_NCHANNELS", "1")];
    let flags = "-d bfloat16 --sizes 8K,128K,2M,32M --rounds 3";
    let runs = [4, 8].map(|ranks| setting.alone(GRAPH.0, ranks, &format!("{flags} {}", GRAPH.1)));
    let runs = runs.map(|run| variables.iter().fold(run, |run, (name, value)| run.with(name, value)));
    Ok(vec![
        Series::new("one host", beside_nccl(setting, runs)?).least(1.5),
        Series::new("two hosts of two ranks", setting.over_tcp("", 2, flags, &variables)?).least(1.5),
    ])
}
