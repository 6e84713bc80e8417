//! `ncclCommSuspend`, `ncclCommResume` and `ncclCommMemStats`.

use allfold_harness::Operation;
use anyhow::{Result, ensure};
use nccl::code::{ARGUMENT, USAGE};

use crate::catalogue::{Catalogue, ONE_GPU, SHARED_MEMORY, TWO_BY_TWO, two_processes_of};
use crate::scenario::{Network, On, one_thread, processes};
use crate::staged::Staged;
use crate::world::{LIBRARY, Member, Team, World, assert_fails, capture, launch};
use crate::{ok, raw};

const MEMORY: i32 = 1;
/// What a suspended rank may hold.
const MOST_BYTES: usize = 4 << 20;

impl Catalogue {
    pub fn for_suspension(&mut self) {
        self.add("suspension_refuses_calls", processes(2), refuses_calls);
        self.add("suspension", processes(4), keeps_graphs_and_messages).across(Network::Loopback, TWO_BY_TWO);
        if matches!(self.on, On::Host) {
            return;
        }
        for start in [processes(3), one_thread(3), two_processes_of(2)] {
            self.add("suspension", start, keeps_graphs_and_messages);
        }
        self.add("suspension", one_thread(2), keeps_graphs_and_messages).with(&[ONE_GPU]);
        self.add("suspension", processes(2), keeps_graphs_and_messages).with(&[SHARED_MEMORY]);
        self.add("suspension_beside_host_ranks", processes(3), keeps_graphs_and_messages).with_host_ranks =
            true;
        self.add("suspension_frees", processes(4), frees_and_leaks_nothing);
    }
}

/// The bytes that a suspension frees, whether it has, the bytes that it leaves, and all.
fn statistics(member: &Member) -> Result<[u64; 4]> {
    let mut values = [9; 4];
    for (at, value) in (0..).zip(&mut values) {
        ok!(ncclCommMemStats(member.comm, at, value));
    }
    Ok(values)
}

fn suspend(team: &Team) -> Result<()> {
    LIBRARY.group(|| team.members.iter().try_for_each(|it| Ok(ok!(ncclCommSuspend(it.comm, MEMORY)))))
}

fn resume(team: &Team) -> Result<()> {
    LIBRARY.group(|| team.members.iter().try_for_each(|it| Ok(ok!(ncclCommResume(it.comm)))))
}

fn refuses_calls(world: &mut World) -> Result<()> {
    let team = world.connect()?;
    let (member, sum) = (&team.members[0], Staged::new(&team, team.case(Operation::ALL_REDUCE, 9))?);
    let [freed, is_suspended, left, all] = statistics(member)?;
    assert_eq!((is_suspended, freed + left, freed > 0), (0, all, member.site.gpu().is_some()));
    assert_fails(raw!(ncclCommMemStats(member.comm, 4, &mut 0)), ARGUMENT, "stat is 4");
    assert_fails(raw!(ncclCommResume(member.comm)), USAGE, "not suspended");
    ok!(ncclCommSuspend(member.comm, MEMORY));
    assert_eq!(statistics(member)?, [freed, 1, left, all]);
    assert_fails(raw!(ncclCommSuspend(member.comm, MEMORY)), USAGE, "is suspended");
    ensure!(sum.enqueue().is_err_and(|it| it.to_string().contains("is suspended")));
    ok!(ncclCommResume(member.comm));
    world.check_all_reduce(&team)?;

    // It can end while it is suspended, in either way.
    ok!(ncclCommSuspend(member.comm, MEMORY));
    if member.rank == 0 { Ok(ok!(ncclCommAbort(member.comm))) } else { team.destroy() }
}

/// Sums through the links' lines and through their slots, and sends.
fn stage(world: &World, team: &Team) -> Result<Vec<Staged>> {
    let (sum, large) = (Operation::ALL_REDUCE, world.scaled(1 << 20));
    let calls = [(sum, 100), (sum, large), (Operation::Shift(1), 1001)];
    calls.into_iter().map(|(operation, count)| Staged::new(team, team.case(operation, count))).collect()
}

pub fn keeps_graphs_and_messages(world: &mut World) -> Result<()> {
    world.rank_order = false;
    let team = world.connect()?;
    let staged = stage(world, &team)?;
    let enqueue = || staged.iter().try_for_each(Staged::enqueue);
    let graph = match &team.members[..] {
        [only] if only.site.gpu().is_some() => Some((capture(&only.site, enqueue)?, &only.site)),
        _ => None,
    };
    for _ in 0..3 {
        staged.iter().try_for_each(Staged::reset)?;
        // The calls are still under way when the suspension is asked for.
        world.run(&staged, || {
            graph.as_ref().map_or_else(enqueue, |(graph, site)| launch(graph, site))?;
            suspend(&team)
        })?;
        resume(&team)?;
    }
    world.check_all_reduce(&team)?;

    // A small send ends with no receive.
    let mut buffers = Vec::new();
    for member in &team.members {
        let buffer = member.site.allocate(8)?;
        member.site.write(&buffer, 0, &[member.rank as u8 + 1; 8])?;
        buffers.push(buffer);
    }
    let ranks = || team.members.iter().zip(&buffers).map(|(it, buffer)| (it, buffer, buffer.at(0).cast()));
    for (it, _, at) in ranks().filter(|it| it.0.rank == 0) {
        ok!(ncclSend(at, 8, 1, 1, it.comm, it.site.stream()));
    }
    suspend(&team).and_then(|()| resume(&team))?;
    for (it, buffer, at) in ranks().filter(|it| it.0.rank == 1) {
        ok!(ncclRecv(at, 8, 1, 0, it.comm, it.site.stream()));
        assert_eq!(it.site.read(buffer, 0, 8)?, [1; 8]);
    }
    world.worker.barrier()?;
    team.destroy()
}

/// It reads the GPU's free memory, so nothing else may run there.
fn frees_and_leaks_nothing(world: &mut World) -> Result<()> {
    let site = world.sites[0].clone();
    let (context, gpus) = (site.context().expect("a GPU"), allfold_cuda::Device::all()?.len());
    let sharers = world.ranks.div_ceil(gpus);
    let free = |world: &mut World| -> Result<usize> {
        let bytes = world.worker.barrier().and_then(|()| Ok(context.free_memory()?))?;
        world.worker.barrier().map(|()| bytes)
    };
    // The kernels stay loaded.
    world.connect_and_check()?;
    let (before, team) = (free(world)?, world.connect()?);
    let (connected, [freed, _, left, _]) = (free(world)?, statistics(&team.members[0])?);
    suspend(&team)?;
    let suspended = free(world)?;
    println!(
        "a rank holds {} bytes, and {} when suspended",
        (before - connected) / sharers,
        (before - suspended) / sharers
    );
    assert_eq!(suspended - connected, freed as usize * sharers);
    ensure!(
        before - suspended <= MOST_BYTES * sharers && left as usize <= MOST_BYTES,
        "{left} bytes are said to stay"
    );
    resume(&team)?;

    let staged = stage(world, &team)?;
    let graph = capture(&site, || staged.iter().try_for_each(Staged::enqueue))?;
    let cycle = |world: &mut World| {
        suspend(&team).and_then(|()| resume(&team))?;
        staged.iter().try_for_each(Staged::reset)?;
        world.run(&staged, || launch(&graph, &site))
    };
    let first = cycle(world).and_then(|()| free(world))?;
    (0..world.scaled(100)).try_for_each(|_| cycle(world))?;
    assert_eq!(free(world)?, first);
    team.destroy()
}
