//! Calls on one communicator run in launch order, whatever streams and graphs carry them.
//!
//! The tests apply sums and products, which do not commute, to one buffer. Nothing but the library
//! orders them, and each call's stream is held up for longer than the next one's.

use std::ffi::c_int;

use allfold::Collective;
use allfold_cuda::Device;
use allfold_harness::{Buffer, Case, Operation, Site};
use anyhow::{Context, Result};
use nccl::Comm;

use crate::catalogue::{Catalogue, ONE_GPU};
use crate::scenario::{On, Variable, processes, threads};
use crate::staged::Staged;
use crate::world::{LIBRARY, Member, Team, World, capture, default_config, launch};
use crate::{mix, ok, raw};

const COUNT: usize = 1000;

#[derive(Clone, Copy)]
enum Step {
    Sum,
    Product,
}

struct Chain {
    team: Team,
    data: Buffer,
    /// Two halves of this many bytes.
    ballast: (Buffer, usize),
    /// What every element must be after the steps so far. It stays odd among three ranks.
    expected: u32,
}

impl Chain {
    fn new(world: &mut World) -> Result<Self> {
        let (team, site) = (world.connect()?, &world.sites[0]);
        let half = world.scaled(128 << 20);
        let (data, ballast) = (site.allocate(4 * COUNT)?, (site.allocate(2 * half)?, half));
        site.write(&data, 0, bytemuck::cast_slice(&[5u32; COUNT]))?;
        Ok(Self { team, data, ballast, expected: 5 })
    }

    fn new_stream(&self) -> Result<Site> {
        Site::new(self.team.members[0].site.context())
    }

    fn call(&self, step: Step, site: &Site) -> Result<()> {
        let data = self.data.at(0).cast();
        Ok(ok!(ncclAllReduce(data, data, COUNT, 3, step as i32, self.team.members[0].comm, site.stream())))
    }

    fn hold_up(&self, site: &Site, copies: usize) -> Result<()> {
        let stream = site.gpu().context("a GPU")?.1;
        let (ref ballast, half) = self.ballast;
        // SAFETY: both halves lie in the ballast.
        Ok((0..copies)
            .try_for_each(|_| unsafe { stream.copy(ballast.at(0) as u64, ballast.at(half) as u64, half) })?)
    }

    fn expect(&mut self, steps: &[Step]) {
        let ranks = self.team.ranks as u32;
        self.expected = steps.iter().fold(self.expected, |value, step| match step {
            Step::Sum => value.wrapping_mul(ranks),
            Step::Product => value.wrapping_pow(ranks),
        });
    }

    /// Waits for the stream of the last step only.
    fn verify(&self, last: &Site) -> Result<()> {
        assert_eq!(
            last.read(&self.data, 0, 4 * COUNT)?,
            bytemuck::cast_slice::<_, u8>(&[self.expected; COUNT])
        );
        Ok(())
    }
}

pub fn two_graphs_on_two_streams(world: &mut World) -> Result<()> {
    const STEPS: [&[Step]; 2] = [&[Step::Sum, Step::Product, Step::Sum], &[Step::Product]];
    let mut chain = Chain::new(world)?;
    let sites = [chain.new_stream()?, chain.new_stream()?];
    let graph = |at: usize| {
        capture(&sites[at], || STEPS[at].iter().try_for_each(|&step| chain.call(step, &sites[at])))
    };
    let graphs = [graph(0)?, graph(1)?];
    for [first, second] in [[0, 1], [1, 0]].repeat(5) {
        chain.hold_up(&sites[first], 20)?;
        for at in [first, second] {
            launch(&graphs[at], &sites[at])?;
            chain.expect(STEPS[at]);
        }
        chain.verify(&sites[second])?;
    }
    chain.team.destroy()
}

pub fn graph_beside_eager_calls(world: &mut World) -> Result<()> {
    let mut chain = Chain::new(world)?;
    let (replayed, eager) = (chain.new_stream()?, chain.new_stream()?);
    let graph = capture(&replayed, || {
        chain.call(Step::Sum, &replayed).and_then(|()| chain.call(Step::Sum, &replayed))
    })?;
    for _ in 0..5 {
        chain.hold_up(&replayed, 20)?;
        launch(&graph, &replayed)?;
        chain.call(Step::Product, &eager)?;
        chain.expect(&[Step::Sum, Step::Sum, Step::Product]);
        chain.verify(&eager)?;

        chain.hold_up(&eager, 20)?;
        chain.call(Step::Product, &eager)?;
        launch(&graph, &replayed)?;
        chain.expect(&[Step::Product, Step::Sum, Step::Sum]);
        chain.verify(&replayed)?;
    }
    // A graph that is destroyed while it runs still comes first.
    chain.hold_up(&replayed, 20)?;
    launch(&graph, &replayed)?;
    drop(graph);
    chain.call(Step::Product, &eager)?;
    chain.expect(&[Step::Sum, Step::Sum, Step::Product]);
    chain.verify(&eager)?;
    chain.team.destroy()
}

/// A captured call's op tag has no history, and an eager one's has.
pub fn one_rank_replays(world: &mut World) -> Result<()> {
    let team = world.connect()?;
    let Member { rank, site, .. } = &team.members[0];
    for count in [256, world.scaled(4 << 20)] {
        let staged = Staged::new(&team, team.case(Operation::ALL_REDUCE, count))?;
        let graph = (*rank == 0).then(|| capture(site, || staged.enqueue())).transpose()?;
        graph.as_ref().map_or_else(|| staged.enqueue(), |graph| launch(graph, site))?;
        staged.verify()?;
    }
    team.destroy()
}

pub fn destroyed_previous_stream(world: &mut World) -> Result<()> {
    let mut chain = Chain::new(world)?;
    for _ in 0..5 {
        let previous = chain.new_stream()?;
        chain.hold_up(&previous, 20)?;
        chain.call(Step::Sum, &previous)?;
        drop(previous);
        // It may get the handle of the one before.
        let next = chain.new_stream()?;
        chain.call(Step::Product, &next)?;
        chain.expect(&[Step::Sum, Step::Product]);
        chain.verify(&next)?;
    }
    chain.team.destroy()
}

/// Every operation in one graph, partly in a group that spans streams, replayed between eager calls.
pub fn graph_of_groups(world: &mut World) -> Result<()> {
    let whole = world.connect()?;
    let origin = whole.members[0].site.clone();
    let on_origin = whole.members.iter().map(|member| Member { site: origin.clone(), ..member.clone() });
    let teams = [Team { members: on_origin.collect(), ..whole }, whole.on_new_streams()?];
    let operations =
        Collective::all(2).map(Operation::Collective).into_iter().chain([Operation::Shift(1); 20]);
    let mut staged = Vec::new();
    for (number, operation) in operations.enumerate() {
        let count = world.random.usize(..world.scaled(1 << 20)) >> world.random.u8(..16);
        staged.push(Staged::new(&teams[number % 2], whole.case(operation, count))?);
    }

    let (context, stream) = origin.gpu().context("a GPU")?;
    let others: Vec<_> =
        teams[1].members.iter().flat_map(|member| member.site.gpu()).map(|(_, other)| other).collect();
    let event = allfold_cuda::Event::new(context)?;
    let graph = capture(&origin, || {
        stream.record(&event)?;
        others.iter().try_for_each(|other| other.wait(&event))?;
        staged[..4].iter().try_for_each(Staged::enqueue)?;
        LIBRARY.group(|| staged[4..].iter().try_for_each(Staged::enqueue))?;
        Ok(others.iter().try_for_each(|other| other.record(&event).and_then(|()| stream.wait(&event)))?)
    })?;
    for _ in 0..3 {
        staged.iter().try_for_each(Staged::reset)?;
        world.run(&staged, || launch(&graph, &origin).and_then(|()| origin.synchronize()))?;
        world.check_all_reduce(&whole)?;
    }
    whole.destroy()
}

/// A thread with no current context has none after any call.
pub fn current_device_is_kept(world: &mut World) -> Result<()> {
    let (id, rank) = (world.new_id()?, world.own.start as i32);
    let calls = move || {
        let [mut data, mut memory, stream] = [std::ptr::null_mut(); 3];
        let (mut comm, mut child) = (nccl::Comm(0), nccl::Comm(0));
        let kept = |result| assert_eq!((result, Device::current().ok()), (nccl::code::SUCCESS, Some(None)));
        kept(raw!(ncclCommInitRank(&raw mut comm, 2, id, rank)));
        kept(raw!(ncclMemAlloc(&raw mut data, 4 * COUNT)));
        kept(raw!(ncclMemAlloc(&raw mut memory, 4 * COUNT)));
        kept(raw!(ncclAllReduce(data, memory, COUNT, 3, 0, comm, stream)));
        kept(raw!(ncclGroupStart()));
        kept(raw!(ncclSend(memory, COUNT, 3, 1 - rank, comm, stream)));
        kept(raw!(ncclRecv(data, COUNT, 3, 1 - rank, comm, stream)));
        kept(raw!(ncclGroupEnd()));
        kept(raw!(ncclCommSplit(comm, 0, 0, &raw mut child, std::ptr::null())));
        kept(raw!(ncclCommFinalize(comm)));
        kept(raw!(ncclMemFree(memory)));
        kept(raw!(ncclCommAbort(child)));
        kept(raw!(ncclCommDestroy(comm)));
    };
    std::thread::spawn(calls).join().ok().context("the current device changed")
}

impl Catalogue {
    pub fn for_implicit_order(&mut self) {
        const IMPLICIT: Variable = ("NCCL_LAUNCH_ORDER_IMPLICIT", "1");
        self.add("implicit_order", processes(2), communicators_start_in_call_order).with(&[IMPLICIT]);
        // CUDA does not promise that a kernel's start is told before its end.
        if matches!(self.on, On::Emulated(..)) {
            self.add("implicit_order_overlaps", processes(2), communicators_still_overlap).with(&[IMPLICIT]);
        }
        self.add("implicit_order_by_config", processes(2), communicators_start_in_call_order);
        self.add("implicit_order_in_a_mix", processes(3), mix::run)
            .with(&[IMPLICIT, ("ALLFOLD_TEST_CALLS", "120")]);
        self.add("implicit_order_of_threads", threads(3), World::connect_and_check)
            .with(&[IMPLICIT, ONE_GPU]);
    }
}

/// Asks by `config.launchOrderImplicit`, unless the variable does.
fn connect_in_order(world: &mut World) -> Result<Team> {
    let (id, mut comm, mut config) = (world.new_id()?, Comm(0), default_config());
    config[24] = std::env::var_os("NCCL_LAUNCH_ORDER_IMPLICIT").is_none().into();
    ok!(ncclCommInitRankConfig(&raw mut comm, 2, id, world.own.start as c_int, config.as_ptr().cast()));
    world.team(&[comm])
}

/// A call on each of many communicators and streams, of which only a few fit on a GPU. Rank 0's first streams are held up,
/// so that it would fill its GPU with the last calls, and rank 1 with the first.
fn communicators_start_in_call_order(world: &mut World) -> Result<()> {
    let (chain, count) = (Chain::new(world)?, world.scaled(4 << 20));
    let teams = (0..6).map(|_| connect_in_order(world)?.on_new_streams()).collect::<Result<Vec<_>>>()?;
    let stage = |team| Staged::new(team, Team::case(team, Operation::ALL_REDUCE, count));
    let sums = teams.iter().map(stage).collect::<Result<Vec<_>>>()?;
    let sites = || teams.iter().map(|team| &*team.members[0].site);
    let graph = |(site, sum): (_, &Staged)| capture(site, || sum.enqueue());
    let mut graphs = Vec::new();
    for replays in [false, true] {
        graphs.extend(sites().zip(&sums).filter(|_| replays).map(graph).collect::<Result<Vec<_>>>()?);
        sums.iter().try_for_each(Staged::reset)?;
        world.run(&sums, || {
            sites().take(3).try_for_each(|site| {
                chain.hold_up(site, if chain.team.members[0].rank == 0 { 50 } else { 0 })
            })?;
            match replays {
                true => graphs.iter().zip(sites()).try_for_each(|(graph, site)| launch(graph, site)),
                false => sums.iter().try_for_each(Staged::enqueue),
            }
        })?;
    }
    teams.into_iter().chain([chain.team]).try_for_each(Team::destroy)
}

/// Rank 1 sends only once the sum has ended, which rank 0 has called after its receive.
fn communicators_still_overlap(world: &mut World) -> Result<()> {
    let (first, second) = (world.connect()?, world.connect()?.on_new_streams()?);
    let shift = Staged::new(&first, first.case(Operation::Shift(1), 7))?;
    let sum = Staged::new(&second, second.case(Operation::ALL_REDUCE, 7))?;
    let rank = first.members[0].rank;
    (rank == 0).then(|| shift.enqueue()).transpose()?;
    sum.enqueue().and_then(|()| second.members[0].site.synchronize())?;
    (rank == 1).then(|| shift.enqueue()).transpose()?;
    shift.verify().and(sum.verify()).and(first.destroy()).and(second.destroy())
}

/// Each kernel may start before the one ahead of it has ended, and must not take the links before that.
pub fn calls_back_to_back(world: &mut World) -> Result<()> {
    let team = world.connect()?;
    let stage = |seed| Staged::aligned(&team, Case { seed, ..team.case(Operation::ALL_REDUCE, 1024) });
    let (staged, site) = ((0..40).map(stage).collect::<Result<Vec<_>>>()?, &team.members[0].site);
    let graph = capture(site, || staged.iter().try_for_each(Staged::enqueue))?;
    world.run(&staged, || launch(&graph, site))?;
    team.destroy()
}
