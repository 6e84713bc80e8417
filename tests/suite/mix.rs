//! A long seeded mix of operations, sizes, groups, streams and graph replays, with ranks delayed at random.

use std::rc::Rc;
use std::time::Duration;

use allfold::Collective;
use allfold_cuda::Graph;
use allfold_harness::{Case, Operation, Operator, Site};
use anyhow::Result;

use crate::scale::SPARSE;
use crate::staged::Staged;
use crate::world::{LIBRARY, Member, Team, World, asked_calls, capture, launch, seed};

/// The batches that are staged together, and how often they run, each time in another order.
const BATCHES: usize = 8;
const REPEATS: usize = 5;

enum Way {
    InTurn,
    Grouped,
    /// A graph for each of this thread's ranks.
    Replayed(Vec<(Graph, Rc<Site>)>),
}

pub fn run(world: &mut World) -> Result<()> {
    let on_gpu = world.sites[0].gpu().is_some();
    let calls = match asked_calls() {
        Some(calls) => calls,
        None if world.is_slow => 500.min(3200 / world.ranks),
        None if on_gpu && std::env::var_os("NCCL_HOSTID").is_none() => 100_000,
        None => 2000,
    };
    let whole = world.connect()?;
    let teams = [whole.on_new_streams()?, whole.on_new_streams()?, whole.clone()];
    let mut own_random = fastrand::Rng::with_seed(seed() ^ (world.own.start as u64) << 32);

    let mut done = 0;
    while done < calls {
        let (mut staged, mut batches) = (Vec::new(), Vec::new());
        for _ in 0..BATCHES {
            let (first, way) = (staged.len(), world.random.u8(..if on_gpu { 3 } else { 2 }));
            let graph_team = &teams[world.random.usize(..teams.len())];
            for _ in 0..world.random.usize(1..6) {
                let team = if way == 2 { graph_team } else { &teams[world.random.usize(..teams.len())] };
                staged.push(Staged::new(team, any_case(world, team))?);
            }
            let enqueue = || staged[first..].iter().try_for_each(Staged::enqueue);
            let way = match way {
                0 => Way::InTurn,
                1 => Way::Grouped,
                _ => Way::Replayed(capture_all(&graph_team.members, &enqueue)?),
            };
            batches.push((first..staged.len(), way));
        }
        for _ in 0..REPEATS {
            staged.iter().try_for_each(Staged::reset)?;
            world.random.shuffle(&mut batches);
            world.run(&staged, || {
                batches.iter().try_for_each(|(range, way)| {
                    if own_random.u8(..16) == 0 {
                        std::thread::sleep(Duration::from_micros(own_random.u64(..3000)));
                    }
                    start(&staged[range.clone()], way)
                })
            })?;
            done += staged.len();
        }
    }
    if world.own.start == 0 && calls >= 10_000 {
        println!("each rank made and checked {done} calls");
    }
    world.check_op_counts(&whole)?;
    whole.destroy()
}

fn any_case(world: &mut World, team: &Team) -> Case {
    use Operator::*;
    let (ranks, max_bytes, random) = (world.ranks, world.scaled(1 << 21), &mut world.random);
    let operation = match Collective::all(random.usize(..ranks)).get(random.usize(..14)) {
        Some(&collective) => Operation::Collective(collective),
        None if random.bool() => Operation::ALL_REDUCE,
        None => Operation::Shift(random.usize(..ranks)),
    };
    let data_type = nccl::DATA_TYPES[random.usize(..nccl::DATA_TYPES.len())];
    let case = Case { data_type, seed: random.u32(..).into(), ..team.case(operation, 0) };
    let operator = [Sum, Sum, Product, Max, Min, Average, ScaledSum][random.usize(..7)];
    let parts = if let Operation::Collective(collective) = operation { collective.parts(ranks) } else { 1 };
    let count = (random.usize(..max_bytes) >> random.u8(..18)) / parts / data_type.size();
    let is_scan = matches!(operation, Operation::Collective(Collective::Scan | Collective::ExclusiveScan));
    let is_refused = is_scan && operator == Average && std::env::var_os(SPARSE.0).is_some();
    Case { count, operator: if case.reduces() && !is_refused { operator } else { Sum }, ..case }
}

/// Captures the streams of all members at once, each into a graph of its own.
fn capture_all(members: &[Member], enqueue: &dyn Fn() -> Result<()>) -> Result<Vec<(Graph, Rc<Site>)>> {
    let Some((Member { site, .. }, others)) = members.split_first() else {
        return enqueue().map(|()| Vec::new());
    };
    let mut graphs = Vec::new();
    let graph = capture(site, || capture_all(others, enqueue).map(|others| graphs = others))?;
    graphs.push((graph, site.clone()));
    Ok(graphs)
}

fn start(staged: &[Staged], way: &Way) -> Result<()> {
    let enqueue = || staged.iter().try_for_each(Staged::enqueue);
    match way {
        Way::InTurn => enqueue(),
        Way::Grouped => LIBRARY.group(enqueue),
        Way::Replayed(graphs) => graphs.iter().try_for_each(|(graph, site)| launch(graph, site)),
    }
}
