//! The all-reduce with a residual and an RMSNorm.

use std::ffi::c_int;
use std::ptr::null_mut;

use allfold_harness::Buffer;
use anyhow::{Result, ensure};
use half::{bf16, f16};
use nccl::code::{ARGUMENT, USAGE};

use crate::catalogue::{Catalogue, ONE_GPU, UNEQUAL};
use crate::scenario::{Network, On, one_thread, processes};
use crate::world::{LIBRARY, Member, Team, World, assert_fails, capture, launch, state};
use crate::{faults, ok, raw};

const EPSILON: f32 = 1e-5;
const GUARD: [u8; 16] = [0xc7; 16];

impl Catalogue {
    pub fn for_norms(&mut self) {
        let on_gpus = !matches!(self.on, On::Host);
        self.add("norm", processes(2), is_right_at_any_batch_size);
        self.add("norm", processes(5), is_right_at_any_batch_size).with(&[("NCCL_ALGO", "Ring")]);
        self.add("norm", processes(5), is_right_at_any_batch_size)
            .across(Network::Loopback, UNEQUAL)
            .with_host_ranks = on_gpus;
        self.add("norm", one_thread(1), is_right_at_any_batch_size);
        self.add("fault_norm_refusals", processes(2), refusals);
        if on_gpus {
            for ranks in [3, 8] {
                self.add("norm", processes(ranks), is_right_at_any_batch_size)
                    .logs("algorithm OneShot, protocol LL");
            }
            self.add("norm", one_thread(2), is_right_at_any_batch_size).with(&[ONE_GPU]);
        }
    }
}

#[derive(Clone, Copy)]
struct Float {
    code: c_int,
    bytes: usize,
    encode: fn(f64) -> u32,
    decode: fn(u32) -> f64,
}

const FLOATS: [Float; 3] = [
    Float {
        code: 6,
        bytes: 2,
        encode: |it| f16::from_f64(it).to_bits().into(),
        decode: |it| f16::from_bits(it as u16).into(),
    },
    Float { code: 7, bytes: 4, encode: |it| (it as f32).to_bits(), decode: |it| f32::from_bits(it).into() },
    Float {
        code: 9,
        bytes: 2,
        encode: |it| bf16::from_f64(it).to_bits().into(),
        decode: |it| bf16::from_bits(it as u16).into(),
    },
];

/// Elements between guard bytes.
struct Array {
    buffer: Buffer,
    start: usize,
    bytes: usize,
}

impl Float {
    /// The rows from `first` on, of a matrix that repeats after three.
    fn rows(self, seed: usize, first: usize, rows: usize, width: usize) -> Vec<u32> {
        let row = |row: usize| {
            let mut random = fastrand::Rng::with_seed((3 * seed + row % 3) as u64);
            (0..width).map(move |_| (self.encode)((random.f64() - 0.5) * f64::from(1 << random.u8(..6))))
        };
        (first..first + rows).flat_map(row).collect()
    }

    fn put(self, member: &Member, elements: &[u32], is_aligned: bool) -> Result<Array> {
        let start = if is_aligned { GUARD.len() } else { self.bytes };
        let data =
            Vec::from_iter(elements.iter().flat_map(|it| it.to_le_bytes().into_iter().take(self.bytes)));
        let whole = [&GUARD[..start], &data, &GUARD].concat();
        let buffer = member.site.allocate(whole.len())?;
        member.site.write(&buffer, 0, &whole).map(|()| Array { buffer, start, bytes: data.len() })
    }

    fn get(self, member: &Member, &Array { ref buffer, start, bytes }: &Array) -> Result<Vec<u32>> {
        let whole = member.site.read(buffer, 0, buffer.bytes())?;
        ensure!(whole[..start] == GUARD[..start] && whole[start + bytes..] == GUARD, "a guard was written");
        let element = |bytes: &[u8]| bytes.iter().rfold(0, |bits, &byte| bits << 8 | u32::from(byte));
        Ok(whole[start..][..bytes].chunks(self.bytes).map(element).collect())
    }
}

/// One call on so many rows from `first` on. Gives the residual and the output, which all ranks must have alike.
fn run(
    world: &mut World,
    team: &Team,
    float: Float,
    [first, rows, width]: [usize; 3],
    is_captured: bool,
) -> Result<[Vec<u32>; 2]> {
    let (residual, weight) = (float.rows(100, first, rows, width), float.rows(101, 0, 1, width));
    let mut arrays = Vec::new();
    for member in &team.members {
        // So one rank takes the other kernels.
        let (is_aligned, input) =
            (member.rank != 1 || rows != 2, float.rows(member.rank, first, rows, width));
        let each = [&input, &input, &residual, &weight].map(|it| float.put(member, it, is_aligned));
        arrays.push(each.into_iter().collect::<Result<Vec<_>>>()?);
    }
    let enqueue = || {
        LIBRARY.group(|| {
            for (Member { comm, site, rank, .. }, arrays) in team.members.iter().zip(&arrays) {
                let [from, to, residual, weight] =
                    [rank % 2, 1, 2, 3].map(|at| arrays[at].buffer.at(arrays[at].start).cast());
                ok!(allfoldAllReduceRmsNorm(
                    from,
                    to,
                    residual,
                    weight,
                    rows,
                    width,
                    EPSILON,
                    float.code,
                    *comm,
                    site.stream()
                ));
            }
            Ok(())
        })
    };
    world.worker.barrier()?;
    let site = &team.members[0].site;
    let graph = (is_captured && team.members.len() == 1 && site.gpu().is_some())
        .then(|| capture(site, enqueue))
        .transpose()?;
    graph.as_ref().map_or_else(enqueue, |it| launch(it, site))?;
    let mut results = Vec::new();
    for (member, arrays) in team.members.iter().zip(&arrays) {
        results.push([float.get(member, &arrays[2])?, float.get(member, &arrays[1])?]);
    }
    let all = world.worker.bootstrap.all_gather(results)?.concat();
    ensure!(all.iter().all(|it| *it == all[0]), "the ranks' bits differ");
    Ok(all[0].clone())
}

/// Against float64. A sum of two ranks is known to the bit, and that of more is rounded at most once for each.
fn check(team: &Team, float: Float, width: usize, [residual, output]: &[Vec<u32>; 2]) -> Result<()> {
    let values = |bits: &[u32]| Vec::from_iter(bits.iter().map(|&it| (float.decode)(it)));
    let (inputs, before) = (
        Vec::from_iter((0..team.ranks).map(|it| values(&float.rows(it, 0, 3, width)))),
        values(&float.rows(100, 0, 3, width)),
    );
    let unit = (float.decode)((float.encode)(1.0) + 1) - 1.0;
    for (at, found) in values(residual).into_iter().enumerate() {
        let (sum, size) = inputs
            .iter()
            .fold((0.0, before[at].abs()), |(sum, size), it| (sum + it[at], size + it[at].abs()));
        let rounded = (float.decode)((float.encode)(f64::from(
            ((float.decode)((float.encode)(f64::from(sum as f32))) + before[at]) as f32,
        )));
        let is_close = (found - sum - before[at]).abs() <= unit * size * team.ranks as f64;
        ensure!(
            is_close && (team.ranks > 2 || found == rounded),
            "element {at} of the residual is {found}, not {rounded}"
        );
    }
    let weight = values(&float.rows(101, 0, 1, width));
    for (states, found) in values(residual).chunks(width).zip(output.chunks(width)) {
        let root = (states.iter().map(|it| it * it).sum::<f64>() / width as f64 + f64::from(EPSILON)).sqrt();
        for (at, found) in found.iter().enumerate() {
            let expected = (float.encode)(states[at] / root * weight[at]);
            ensure!(
                found.abs_diff(expected) <= 1,
                "element {at} of {width} is {found:#x}, not {expected:#x}"
            );
        }
    }
    Ok(())
}

pub fn is_right_at_any_batch_size(world: &mut World) -> Result<()> {
    world.rank_order = false;
    let team = world.connect()?;
    // Rows of whole slices, of two vectors for some threads, and of no whole vectors.
    let shapes = [(FLOATS[2], 512), (FLOATS[0], 4352), (FLOATS[1], 2176), (FLOATS[2], 1001), (FLOATS[1], 3)];
    for (float, width) in shapes.into_iter().take(if world.is_slow && world.ranks > 3 { 1 } else { 5 }) {
        let three = run(world, &team, float, [0, 3, width], false)?;
        check(&team, float, width, &three)?;
        let largest = if world.is_slow { (20_000 / width).min(40) } else { (1 << 18) / width.max(200) };
        for (first, rows) in [(1, 1), (2, 2), (1, largest)] {
            let found = run(world, &team, float, [first, rows, width], rows == 1)?;
            let repeated = |it: &Vec<u32>| {
                Vec::from_iter(it.iter().copied().cycle().skip(first * width).take(rows * width))
            };
            ensure!(found == three.each_ref().map(repeated), "{rows} rows of {width} have other bits than 3");
        }
    }
    world.check_all_reduce(&team)?;
    team.destroy()
}

fn refusals(world: &mut World) -> Result<()> {
    let team = world.connect()?;
    let (Member { comm, rank, site, .. }, memory) =
        (team.members[0].clone(), team.members[0].site.allocate(1 << 14)?);
    let [data, residual, weight] = [0, 4096, 8192].map(|it| memory.at(it).cast());
    let call = |residual, weight, rows, width, epsilon, code| {
        raw!(allfoldAllReduceRmsNorm(
            data,
            data,
            residual,
            weight,
            rows,
            width,
            epsilon,
            code,
            comm,
            site.stream()
        ))
    };
    for (residual, weight, rows, width, epsilon, code, words) in [
        (residual, weight, 1, 8, 0.0, 2, "sums float32, float16 or bfloat16"),
        (residual, weight, 1, 0, 0.0, 7, "a row has 0 elements"),
        (residual, weight, usize::MAX, 8, 0.0, 7, "more than any memory holds"),
        (residual, weight, 1, 8, f32::NAN, 7, "epsilon is NaN"),
        (null_mut(), weight, 1, 8, 0.0, 7, "residual is null"),
        (data, weight, 1, 8, 0.0, 7, "residual and sendbuff overlap"),
        (residual, data, 1, 8, 0.0, 7, "weight and recvbuff overlap"),
    ] {
        assert_fails(call(residual, weight, rows, width, epsilon, code), ARGUMENT, words);
    }
    LIBRARY.check(call(null_mut(), null_mut(), 0, 8, 0.0, 7))?;

    // The same bytes, in rows of another width.
    _ = call(residual, weight, 2 >> rank, 128 << rank, 0.0, 7);
    faults::eventually("the mismatch", || Ok((state(comm)? == USAGE).then_some(())))?;
    ensure!(LIBRARY.last_error().contains("RMSNorm over rows of 256"), "{}", LIBRARY.last_error());
    world.worker.barrier()?;
    Ok(ok!(ncclCommAbort(comm)))
}
