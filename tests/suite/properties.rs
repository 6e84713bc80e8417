//! Every operation, type and operator against the reference, with seeded sizes, roots and alignments.

use std::time::Duration;

use allfold::{Collective, DataType};
use allfold_harness::{Case, Counting, Operation, Operator};
use allfold_plan::{Algorithm, Placement};
use anyhow::{Context, Result, ensure};

use crate::catalogue::SHARED_MEMORY;
use crate::staged::Staged;
use crate::windows::UNALIGNED;
use crate::world::{LIBRARY, Team, World, asked_calls, set};

/// Calls that are enqueued before any is waited for.
const BURST: usize = 6;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// However many different calls have come before it.
pub fn a_repeated_call_allocates_nothing(world: &mut World) -> Result<()> {
    let team = world.connect()?;
    let repeated = Staged::new(&team, team.case(Operation::ALL_REDUCE, 256))?;
    repeated.enqueue()?;
    for (operation, count) in Operation::shared(0, 1).into_iter().flat_map(|it| [(it, 1), (it, 1000)]) {
        world.check(&team, &[team.case(operation, count)])?;
        let before = ALLOCATOR.allocations();
        repeated.enqueue()?;
        ensure!(ALLOCATOR.allocations() == before, "it has allocated after {operation:?} of {count}");
    }
    repeated.verify_guards().and_then(|()| team.destroy())
}

pub fn every_call(world: &mut World) -> Result<()> {
    sweep(world, world.rank_order, 1, |_| true)?.destroy()
}

pub fn every_algorithm(world: &mut World) -> Result<()> {
    let placement = Placement::flat(world.ranks);
    let applies = |algorithm: Algorithm, collective| algorithm.plan(collective, &placement, 0).is_some();
    // Here `Tree` would repeat the sweep of `TwoShot`.
    for algorithm in
        Algorithm::ALL.into_iter().filter(|&it| applies(it, Collective::AllReduce) && it != Algorithm::Tree)
    {
        set("NCCL_ALGO", algorithm.name());
        // What the algorithm cannot run would only repeat the first sweep.
        let is_wanted = |operation| match operation {
            Operation::Collective(collective) => applies(algorithm, collective),
            Operation::Shift(_) => algorithm == Algorithm::OneShot,
        };
        let keeps_order =
            |it| !applies(algorithm, it) || algorithm.runs_as(it, &placement).keeps_rank_order(it);
        let rank_order = Collective::all(0).into_iter().all(keeps_order);
        let team = sweep(world, rank_order, 2, is_wanted).context(algorithm.name())?;
        team.check_algorithm(algorithm, |it| applies(algorithm, it))?;
        if let Some(protocol) =
            std::env::var("NCCL_PROTO").ok().filter(|_| std::env::var_os(SHARED_MEMORY.0).is_none())
        {
            let choices = team.choices("AllReduce");
            ensure!(
                choices.iter().all(|it| it.protocol == protocol),
                "{protocol} was asked for: {choices:?}"
            );
        }
        team.destroy()?;
    }
    Ok(())
}

/// Among more than two emulated GPUs, `ALLFOLD_TEST_CALLS` over `thinning` cuts it down to a sample.
fn sweep(
    world: &mut World,
    rank_order: bool,
    thinning: usize,
    is_wanted: impl Fn(Operation) -> bool,
) -> Result<Team> {
    use Operator::*;
    let team = world.connect()?;
    let (ranks, is_slow, most, random) =
        (world.ranks, world.is_slow, world.scaled(12 << 20), &mut world.random);
    let mut cases = Vec::new();
    for data_type in nccl::DATA_TYPES.into_iter().chain(nccl::OWN_TYPES.map(|own| own.1)) {
        let collectives = Collective::all(random.usize(..ranks)).map(Operation::Collective);
        for operation in collectives.into_iter().chain([Operation::Shift(random.usize(..ranks))]) {
            let plain = Case { operation, ranks, count: 0, data_type, operator: Sum, seed: 0, rank_order };
            let mut operators = [Sum, Product, Max, Min, Average, ScaledSum];
            random.shuffle(&mut operators);
            let operators: &[_] = match operation {
                // They share all their arithmetic with a reduce.
                Operation::Collective(Collective::Scan | Collective::ExclusiveScan) => &operators[..2],
                _ if plain.reduces() => &operators,
                _ if is_slow => &[Sum],
                _ => &[Sum, Sum],
            };
            for &operator in operators {
                let count = part_bytes(random, most, plain.parts(0).0.max(plain.parts(0).1).max(1))
                    / data_type.size();
                cases.push(Case { count, operator, seed: random.u32(..).into(), ..plain });
            }
        }
    }
    cases.retain(|case| is_wanted(case.operation));
    random.shuffle(&mut cases);
    if let Some(calls) = asked_calls().filter(|_| is_slow && ranks > 2) {
        cases.truncate(calls.div_ceil(thinning));
    }
    cases.chunks(BURST).try_for_each(|cases| world.check(&team, cases))?;
    Ok(team)
}

/// Mostly sizes round the edges of vectors, units and slots, and now and then many slots.
fn part_bytes(random: &mut fastrand::Rng, most: usize, parts: usize) -> usize {
    let edge = random.choice([16, 512, 960, 1024]).expect("a choice");
    match random.u8(..32) {
        0 => random.usize(most / 3..most) / parts,
        1..12 => (edge << random.u32(..(most / 48_000).ilog2())) + random.usize(..17) - 8,
        _ => random.usize(..most / 24) >> random.u8(..20),
    }
}

/// Chunks that start anywhere in a vector. Their last slices are from one element to nearly whole, and may
/// start another round. It needs one block, and `NCCL_PROTO`.
pub fn unaligned_all_pairs(world: &mut World) -> Result<()> {
    let slice = match std::env::var("NCCL_PROTO")?.as_str() {
        "LL" => 512,
        _ => 960 * (8 / world.ranks.next_power_of_two()),
    };
    // A slice for each of the block's warps.
    let round = 16 * slice;
    let team = world.connect()?;
    let sums = [DataType::Bf16, DataType::I8].map(|data_type| (Collective::AllReduce, data_type));
    for (collective, data_type) in UNALIGNED.into_iter().chain(sums) {
        let size = data_type.size();
        let odd_counts =
            [round / 2 - 1, round - 3, round + 1, 2 * round + 19].map(|bytes| (bytes / size) | 1);
        let counts = odd_counts.repeat(2).into_iter().chain((1..=36 / size).map(|last| slice / size + last));
        // Each seed puts other ranks in place.
        for (seed, count) in (0..).zip(counts) {
            let case = team.case(Operation::Collective(collective), count);
            let case = Case { data_type, seed, ..case };
            let staged = [if world.own.start == 1 { Staged::new } else { Staged::aligned }(&team, case)?];
            world.run(&staged, || staged[0].enqueue())?;
        }
    }
    team.destroy()
}

/// The interpreter's slices are long. First only the end of the last is not whole vectors, and then chunks or buffers start anywhere.
/// It needs one block, and large slots.
pub fn unaligned_slices(world: &mut World) -> Result<()> {
    let team = world.connect()?;
    let rooted = [Collective::Broadcast(0), Collective::Reduce(1)].map(Operation::Collective);
    for operation in rooted.into_iter().chain([Operation::Shift(1)]) {
        // Around the end of a piece, in LL128 and in Simple.
        for count in [30 * 960 - 1, 30 * 960 + 1, 30 * 1024 - 1, 30 * 1024 + 1] {
            let staged = [Staged::aligned(&team, team.case(operation, count))?];
            world.run(&staged, || staged[0].enqueue())?;
        }
    }
    for collective in [Collective::Gather(0), Collective::Scatter(1), Collective::ReduceScatter] {
        // Each of the 16 places in a vector, with last pieces from one byte on. Then pieces of two units, that end in each thread.
        let long = [20 * 3840, 20 * 4096].into_iter().flat_map(|it| it + 1..=it + 16);
        for (seed, count) in (0..).zip(long.chain((0..64).map(|it| 10 * 1024 + 16 * it + it % 15 + 1))) {
            let case = Case {
                data_type: DataType::F8E5M2,
                seed,
                ..team.case(Operation::Collective(collective), count)
            };
            let staged = [if seed % 3 == 0 { Staged::new } else { Staged::aligned }(&team, case)?];
            world.run(&staged, || staged[0].enqueue())?;
        }
    }
    team.destroy()
}

/// Counts start just below the wrap of LL's flags. Each message is a unit longer than the last and its sender
/// is late, so a warp of the receiver polls only words that no message has written. It needs two wide channels, because
/// the first waits for the op tag.
pub fn ll_flags_wrap(world: &mut World) -> Result<()> {
    let team = world.connect()?;
    for operation in [Operation::Collective(Collective::Broadcast(0)), Operation::Shift(1)] {
        for message in 3..=26 {
            let staged = [Staged::new(&team, team.case(operation, 2 * 128 * message))?];
            let delay = Duration::from_millis(if world.own.start == 0 { 20 } else { 0 });
            world.run(&staged, || {
                std::thread::sleep(delay);
                staged[0].enqueue()
            })?;
        }
    }
    team.destroy()
}

/// Rank 1 gives zeros and a few marks. On the host its pages stay untouched, and cost nothing.
pub fn counts_beyond_32_bits(world: &mut World) -> Result<()> {
    const COUNT: usize = (1 << 32) + 100_003;
    const PIECE: usize = 1 << 26;
    const MARKS: [usize; 6] = [0, 100_002, (1 << 31) + 1, (1 << 32) - 1, (1 << 32) + 5, COUNT - 1];
    let team = world.connect()?;
    let (member, site) = (&team.members[0], &team.members[0].site);
    let buffer = site.allocate(COUNT + 1)?;
    let mut collective = Collective::Reduce(0);
    if let Some((_, stream)) = site.gpu() {
        collective = Collective::AllReduce;
        // SAFETY: the range is the buffer.
        unsafe { stream.fill(buffer.at(0) as u64, 0, COUNT + 1) }?;
    }
    for (number, mark) in (1..).zip(MARKS.into_iter().chain([COUNT])) {
        site.write(&buffer, mark, &[number * [1, 10][member.rank]])?;
    }

    let case = Case { data_type: DataType::U8, ..team.case(Operation::Collective(collective), COUNT) };
    // SAFETY: the buffer holds the count, and is read after the stream has run.
    unsafe { LIBRARY.call(&case, 0, member.endpoint(), buffer.at(0), buffer.at(0)) }?;
    for start in (0..COUNT * case.parts(member.rank).1).step_by(PIECE) {
        let mut expected = vec![0; PIECE.min(COUNT - start)];
        for (number, mark) in (1..).zip(MARKS).filter(|(_, mark)| mark / PIECE == start / PIECE) {
            expected[mark - start] = 11 * number;
        }
        assert!(
            site.read(&buffer, start, expected.len())? == expected,
            "the sum is wrong after byte {start}"
        );
    }
    assert_eq!(site.read(&buffer, COUNT, 1)?, [7 * [1, 10][member.rank]]);
    team.destroy()
}

/// With the links that real GPUs get, and enough data to use each slot again.
pub fn production_slices(world: &mut World) -> Result<()> {
    let team = world.connect()?;
    let count = if std::env::var("NCCL_PROTO")? == "Simple" { 1_300_001 } else { 150_001 };
    let staged = [Staged::aligned(&team, team.case(Operation::ALL_REDUCE, count))?];
    world.run(&staged, || staged[0].enqueue())?;
    team.destroy()
}
