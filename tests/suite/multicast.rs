//! NVLS, on emulated switches.

use allfold::{BufferPath, Collective, DataType};
use allfold_harness::{Case, Operation, Operator};
use allfold_plan::Algorithm;
use anyhow::{Result, ensure};
use emulator::{Link, Machine, Refusal};

use crate::catalogue::{Catalogue, TWO_BY_TWO};
use crate::scenario::{Network, On, REPRODUCIBLE, Start, Variable, one_thread, processes};
use crate::staged::Staged;
use crate::windows::in_a_window;
use crate::world::{Team, World, capture, launch};
use crate::{device_api, faults, network, suspension};

const ENABLED: Variable = ("NCCL_NVLS_ENABLE", "1");
const FORCED: [Variable; 2] = [ENABLED, ("NCCL_ALGO", "NVLS")];
const SERVED: [Collective; 4] =
    [Collective::AllReduce, Collective::ReduceScatter, Collective::AllGather, Collective::Broadcast(1)];

impl Catalogue {
    pub fn for_multicast(&mut self) {
        let node = Machine { multicast: true, ..Machine::new(8, |_, _| Link::NvLink) };
        self.on = On::Emulated("nvls", node.clone());
        for start in [processes(8), one_thread(3)] {
            self.add("every_collective", start, every_collective)
                .with(&FORCED)
                .logs("NVLS has passed its test");
            self.add("windows", start, on_windows).with(&FORCED);
        }
        self.add("device_api", processes(3), device_api::multimem).with(&[ENABLED]);
        self.add("suspension", processes(3), suspension::keeps_graphs_and_messages).with(&FORCED);
        self.add("replays", processes(3), replays).with(&FORCED);
        self.add("fault_kill", processes(4), a_death_is_survived).with(&FORCED).with_kills = true;
        self.add("unused", processes(3), sums_do_without).with(&FORCED[1..]);
        self.add("unused", processes(3), sums_do_without).with(&FORCED).with(&[REPRODUCIBLE]);

        for (name, step, gpu, words) in [
            (
                "nvls_lacking",
                Refusal::MulticastAttribute,
                5,
                "on rank 5, the GPU or its driver has no multicast",
            ),
            ("nvls_no_create", Refusal::MulticastCreate, 0, "on rank 0, cuMulticastCreate failed"),
            (
                "nvls_no_import",
                Refusal::MulticastImport,
                5,
                "on rank 5, cuMemImportFromShareableHandle failed",
            ),
            ("nvls_no_add", Refusal::MulticastAddDevice, 5, "on rank 5, cuMulticastAddDevice failed"),
            ("nvls_no_bind", Refusal::MulticastBind, 5, "on rank 5, cuMulticastBindAddr failed"),
            ("nvls_no_map", Refusal::MulticastMap, 5, "on rank 5, cuMemMap failed"),
            (
                "nvls_wrong_sums",
                Refusal::MulticastSum,
                5,
                "the sum that rank 5 has had the switch make is wrong",
            ),
        ] {
            self.on = On::Emulated(name, Machine { refusal: Some((step, gpu)), ..node.clone() });
            self.add("unused", processes(8), sums_do_without)
                .with(&FORCED)
                .logs("NVLS is not used")
                .logs(words);
        }

        self.on = On::Emulated("nvl4_with_nvls", Machine { multicast: true, ..Machine::racks(1, 2, 2) });
        self.on_hosts("windows", processes(4), on_windows).with(&FORCED);

        let nodes = Machine { multicast: true, ..Machine::racks(3, 1, 2) };
        self.on = On::Emulated("three_nvls", nodes.clone());
        self.on_hosts("inner_level", Start { ranks_per_thread: 2, ..processes(3) }, is_the_inner_level)
            .with(&FORCED);
        self.add("inner_level", processes(4), is_the_inner_level)
            .across(Network::Loopback, TWO_BY_TWO)
            .with(&FORCED);
        self.on = On::Emulated(
            "three_nvls_no_bind",
            Machine { refusal: Some((Refusal::MulticastBind, 3)), ..nodes },
        );
        self.on_hosts("unused", processes(4), sums_do_without)
            .with(&FORCED)
            .logs("on rank 3, cuMulticastBindAddr failed");
    }
}

fn connect(world: &mut World) -> Result<Team> {
    world.rank_order = false;
    world.connect()
}

fn a_death_is_survived(world: &mut World) -> Result<()> {
    world.rank_order = false;
    faults::death::is_named_and_survived(world)
}

fn calls_without_copy(team: &Team) -> Result<u64> {
    Ok(team.members[0].counts()?[0])
}

/// What the switch cannot do falls to the other algorithms.
fn every_collective(world: &mut World) -> Result<()> {
    let team = connect(world)?;
    network::check_every_collective(world, &team)?;
    let halves =
        SERVED.map(|it| Case { data_type: DataType::F16, ..team.case(Operation::Collective(it), 5003) });
    world.check(&team, &halves)?;
    team.check_algorithm(Algorithm::Nvls, |it| SERVED.iter().any(|served| served.name() == it.name()))?;
    let sum = team.case(Operation::ALL_REDUCE, 3001);
    let others =
        [Operator::Max, Operator::Average, Operator::ScaledSum].map(|operator| Case { operator, ..sum });
    world.check(&team, &others)?;
    world.check(&team, &[Case { data_type: DataType::I32, ..sum }])?;
    world.check_op_counts(&team)?;
    team.destroy()
}

fn is_the_inner_level(world: &mut World) -> Result<()> {
    let plain = connect(world)?;
    network::check_every_collective(world, &plain)?;
    let pooled = in_a_window(&plain, 1 << 20)?.0;
    for data_type in [DataType::F16, DataType::Bf16] {
        world.check(
            &pooled,
            &SERVED.map(|it| Case { data_type, ..pooled.case(Operation::Collective(it), 5003) }),
        )?;
    }
    plain.check_algorithm(Algorithm::Nvls, |it| SERVED[..3].contains(&it))?;
    world.check_op_counts(&plain)?;
    plain.destroy()
}

/// They make no copy if all ranks' buffers lie alike, and else go through the scratch.
fn on_windows(world: &mut World) -> Result<()> {
    let plain = connect(world)?;
    let pooled = in_a_window(&plain, 1 << 20)?.0;
    for (collective, are_alike) in SERVED.into_iter().flat_map(|it| [(it, true), (it, false)]) {
        for member in &pooled.members {
            member.pool.as_ref().expect("a pool").start_at(if are_alike { 0 } else { 4096 * member.rank });
        }
        let case = pooled.case(Operation::Collective(collective), 3000);
        let (staged, before) = ([Staged::alike(&pooled, case)?], calls_without_copy(&pooled)?);
        world.run(&staged, || staged[0].enqueue())?;
        ensure!(
            calls_without_copy(&pooled)? - before == u64::from(are_alike),
            "{case:?}, alike: {are_alike}"
        );
        world.check(&pooled, &[Case { count: 3001, ..case }, Case { data_type: DataType::Bf16, ..case }])?;
    }
    let is_zero_copy = |it: &allfold::Choice| (it.algorithm, it.path) == (Some("NVLS"), BufferPath::ZeroCopy);
    ensure!(plain.choices("AllReduce").iter().any(is_zero_copy));
    world.check_op_counts(&plain)?;
    plain.destroy()
}

fn replays(world: &mut World) -> Result<()> {
    let team = connect(world)?;
    let stage = |it| Staged::new(&team, team.case(Operation::Collective(it), 9001));
    let (staged, site) = (SERVED.into_iter().map(stage).collect::<Result<Vec<_>>>()?, &team.members[0].site);
    let graph = capture(site, || staged.iter().try_for_each(Staged::enqueue))?;
    for _ in 0..3 {
        staged.iter().try_for_each(Staged::reset)?;
        world.run(&staged, || launch(&graph, site))?;
    }
    team.destroy()
}

/// On one host they are still in rank order.
fn sums_do_without(world: &mut World) -> Result<()> {
    let team = world.connect()?;
    world.check(&team, &[team.case(Operation::ALL_REDUCE, 5000)])?;
    ensure!(team.choices("AllReduce").iter().all(|it| it.algorithm != Some("NVLS")));
    team.destroy()
}
