//! Protocols and buffer paths belong to a connection: a host's ranks keep theirs beside a network, or a ninth rank.

use allfold::{BufferPath, Collective, DataType};
use allfold_harness::{Case, Operation, Operator};
use allfold_plan::{Algorithm, Host, Placement};
use anyhow::{Context, Result, ensure};

use crate::catalogue::{A_HOST_EACH, Catalogue, PROTOCOLS, UNEQUAL, two_processes_of};
use crate::network;
use crate::scenario::{Network, one_thread, processes};
use crate::staged::Staged;
use crate::windows::in_a_window;
use crate::world::{Member, Team, World, capture, launch, set};

impl Catalogue {
    pub fn for_paths(&mut self) {
        let [ll, ll128, simple] = PROTOCOLS;
        for protocol in [ll, ll128] {
            self.add("flags_within_hosts", processes(6), flags_within_hosts)
                .across(Network::Loopback, UNEQUAL)
                .with(&[protocol]);
        }
        self.without_copy("direct_results", processes(3), direct_results).with(&[simple]);
        self.without_copy("direct_results", processes(6), direct_results)
            .across(Network::Loopback, UNEQUAL)
            .with(&[simple]);
    }

    /// These need 16 GPUs.
    pub fn for_paths_of_large_jobs(&mut self) {
        self.add("default_paths", one_thread(9), default_paths)
            // With the emulator's small links, Simple would have no larger slots.
            .with(&[("NCCL_PROTO", "^LL128")])
            .logs("rank 8 runs AllReduce with algorithm OneShot, protocol LL, path copies")
            .logs("rank 8 runs AllGather with algorithm OneShot, protocol Simple, path zero-copy-results");
        self.add("default_paths", two_processes_of(8), default_paths)
            .across(Network::Loopback, A_HOST_EACH)
            .logs("rank 0 runs AllReduce with algorithm Tree, protocol LL, path copies")
            .logs("rank 15 runs AllReduce with algorithm Tree, protocol LL, path copies")
            .logs("rank 0 runs AllGather with algorithm RailShot, protocol Simple, path zero-copy-results")
            .logs("rank 15 runs AllGather with algorithm RailShot, protocol Simple, path zero-copy-results");
    }
}

/// Small calls take LL, and large ones in a window store straight into the peers' outputs.
fn default_paths(world: &mut World) -> Result<()> {
    let (plain, bytes) = (world.connect()?, world.scaled(2 << 20));
    world.check(&plain, &[plain.case(Operation::ALL_REDUCE, 256)])?;
    let small = plain.choices("AllReduce");
    ensure!(small.iter().all(|it| it.protocol == "LL"), "{small:?}");

    let pooled = in_a_window(&plain, 4 * bytes)?.0;
    for collective in [Collective::AllReduce, Collective::AllGather] {
        let case =
            pooled.case(Operation::Collective(collective), bytes / collective.parts(plain.ranks) / 16 * 4);
        let (staged, before) = ([Staged::aligned(&pooled, case)?], calls_without_copy(&pooled)?);
        world.run(&staged, || staged[0].enqueue())?;
        ensure!(
            calls_without_copy(&pooled)? == before + pooled.members.len() as u64,
            "{case:?} has made copies"
        );
    }
    plain.destroy()
}

/// Of all this thread's ranks, as their kernels have counted them.
fn calls_without_copy(team: &Team) -> Result<u64> {
    team.members.iter().map(|member| Ok(member.counts()?[0])).sum()
}

/// It needs `NCCL_PROTO`. Sends between hosts still take Simple.
fn flags_within_hosts(world: &mut World) -> Result<()> {
    let protocol = std::env::var("NCCL_PROTO")?;
    for algorithm in [Algorithm::TwoShot, Algorithm::Ring, Algorithm::Tree] {
        set("NCCL_ALGO", algorithm.name());
        let team = world.connect()?;
        network::check_every_collective(world, &team).context(algorithm.name())?;
        let choices = team.choices("AllReduce");
        ensure!(!choices.is_empty() && choices.iter().all(|it| it.protocol == protocol), "{choices:?}");

        world.check(&team, &[team.case(Operation::Shift(2), 100)])?;
        let (rank, sends) = (team.members[0].rank, team.choices("Send"));
        let has_near_peer = UNEQUAL[rank] == UNEQUAL[(rank + 2) % team.ranks];
        ensure!(sends.iter().any(|it| it.protocol == protocol) == has_near_peer, "rank {rank}: {sends:?}");
        team.destroy()?;
    }
    Ok(())
}

/// Every algorithm on windows, where each pair finds out for itself whether its results are direct. It needs Simple.
fn direct_results(world: &mut World) -> Result<()> {
    let (bytes, is_one_host) = (world.scaled(1 << 20), world.rank_order);
    let hosts = if is_one_host { vec![vec![0, 1, 2, 3]] } else { vec![vec![0, 1], vec![2, 3]] };
    let placement = Placement::new(hosts.into_iter().map(Host::plain).collect());
    let has_own_plans = |it: &Algorithm| {
        it.plan(Collective::AllReduce, &placement, 0).is_some()
            && it.runs_as(Collective::AllReduce, &placement) == *it
    };
    for algorithm in Algorithm::ALL.into_iter().filter(has_own_plans) {
        set("NCCL_ALGO", algorithm.name());
        world.rank_order = is_one_host && algorithm.is_all_pairs();
        let plain = world.connect()?;
        let pooled = in_a_window(&plain, 16 * bytes)?.0;
        let case = |collective: Collective, ragged| {
            plain.case(
                Operation::Collective(collective),
                bytes / collective.parts(plain.ranks) / 16 * 4 + ragged,
            )
        };
        let others =
            [Collective::AllGather, Collective::Broadcast(2), Collective::Reduce(0), Collective::Gather(2)];
        let sums = [(Operator::Sum, DataType::F32), (Operator::Average, DataType::I32)];
        let sums =
            sums.map(|(operator, data_type)| Case { operator, data_type, ..case(Collective::AllReduce, 3) });
        for (seed, case) in (0..).zip(others.map(|it| case(it, 0)).into_iter().chain(sums)) {
            let staged = [Staged::aligned(&pooled, Case { seed, ..case })?, Staged::new(&pooled, case)?];
            world.run(&staged, || staged.iter().try_for_each(Staged::enqueue)).context(algorithm.name())?;
        }
        // Rank 0 has a neighbour on its host in every algorithm.
        let is_direct = plain.choices("AllGather").iter().any(|it| it.path == BufferPath::DirectResults);
        ensure!(
            world.own.start > 0 || (is_direct && calls_without_copy(&pooled)? > 0),
            "{algorithm:?} has made copies"
        );

        if algorithm == Algorithm::Ring {
            replay_beside_a_rank_with_no_window(world, &plain, &pooled, case(Collective::AllGather, 1))?;
        }
        world.check_op_counts(&plain)?;
        plain.destroy()?;
    }
    Ok(())
}

fn replay_beside_a_rank_with_no_window(
    world: &mut World,
    plain: &Team,
    pooled: &Team,
    case: Case,
) -> Result<()> {
    let pick = |(member, moved): (&Member, &Member)| if member.rank == 2 { moved } else { member }.clone();
    let mixed = Team { members: pooled.members.iter().zip(&plain.members).map(pick).collect(), ..*plain };
    let (staged, site) = ([Staged::aligned(&mixed, case)?], &plain.members[0].site);
    let graph = capture(site, || staged[0].enqueue())?;
    (0..2).try_for_each(|_| staged[0].reset().and_then(|()| world.run(&staged, || launch(&graph, site))))
}
