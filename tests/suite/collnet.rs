//! CollNet, with a plugin that sums in software.

use allfold::DataType;
use allfold_harness::{Case, Operation, Operator};
use allfold_plan::Algorithm;
use anyhow::{Result, ensure};
use nccl::code::USAGE;

use crate::catalogue::{A_HOST_EACH, Catalogue, PROTOCOLS, TWO_BY_TWO, UNEQUAL};
use crate::faults::ends_soon;
use crate::plugins::NET;
use crate::scale::SPARSE;
use crate::scenario::{Network, On, Scenario, Variable, processes};
use crate::staged::Staged;
use crate::world::{Team, World, capture, launch};

const ENABLE: Variable = ("NCCL_COLLNET_ENABLE", "1");
const FORCED: Variable = ("NCCL_ALGO", "allreduce:collnetdirect");
const UNUSED: &str = "CollNet is asked for, but not used";

impl Catalogue {
    fn with_collnet(
        &mut self,
        title: &'static str,
        hosts: &'static [usize],
        plugin: &'static str,
        test: fn(&mut World) -> Result<()>,
    ) -> &mut Scenario {
        self.add(title, processes(hosts.len().max(2)), test)
            .across(Network::Loopback, hosts)
            .with(&[ENABLE, (NET, plugin)])
    }

    pub fn for_collnet(&mut self) {
        self.with_collnet("collnet", TWO_BY_TWO, "v12-sums", sums).with(&[FORCED]);
        self.with_collnet("fault_collnet_calls_differ", A_HOST_EACH, "v12-sums", calls_differ)
            .with(&[FORCED]);
        if !matches!(self.on, On::Host) {
            self.with_collnet("collnet", TWO_BY_TWO, "v10-sums", sums).with(&[FORCED, PROTOCOLS[2], SPARSE]);
            return;
        }
        self.with_collnet("collnet", UNEQUAL, "v8-sums", sums).with(&[FORCED, SPARSE]);
        self.with_collnet("collnet_lacks_a_type", &[0, 1, 2], "v11-older", lacks_bfloat16);
        for (plugin, words) in [
            ("v12-errs", "a test sum is wrong"),
            ("v12-splits", "on rank 1, the plugin's connect failed"),
            ("v12", "has none of ncclCollNetPlugin_v8 to v12"),
            ("none", "no net plugin joins the hosts"),
        ] {
            self.with_collnet("collnet_unused", A_HOST_EACH, plugin, World::connect_and_check)
                .logs(UNUSED)
                .logs(words);
        }
    }

    pub fn for_collnet_on_gpu_memory(&mut self) {
        self.with_collnet("collnet", TWO_BY_TWO, "v12-gpu-sums", sums)
            .with(&[FORCED, ("NCCL_NET_GDR_LEVEL", "SYS")])
            .logs("through GPU memory");
    }
}

/// Whether CollNet has run any of the team's all-reduces.
fn is_used(team: &Team) -> bool {
    team.choices("AllReduce").iter().any(|it| it.algorithm == Some(Algorithm::CollNet.name()))
}

/// Calls of every type and of any number of channels follow each other at once, also in a graph.
fn sums(world: &mut World) -> Result<()> {
    let team = world.connect()?;
    let case =
        |data_type, count| Case { data_type, seed: count as u64, ..team.case(Operation::ALL_REDUCE, count) };
    world.check(
        &team,
        &[case(DataType::I32, 1000), Case { operator: Operator::Max, ..case(DataType::F32, 1000) }],
    )?;
    ensure!(!is_used(&team), "CollNet has run what it cannot");

    let counts = [1, world.scaled(3_000_001), 33, 5000, 2, world.scaled(400_000)];
    let types = [DataType::F32, DataType::Bf16, DataType::F16, DataType::F32].into_iter().cycle();
    let cases = Vec::from_iter(types.zip(counts).map(|(data_type, count)| case(data_type, count)));
    world.check(&team, &cases)?;
    ensure!(is_used(&team), "{:?}", team.choices("AllReduce"));

    let site = &team.members[0].site;
    if site.gpu().is_some() {
        let staged = [Staged::new(&team, cases[5])?, Staged::new(&team, cases[2])?];
        let graph = capture(site, || staged.iter().try_for_each(Staged::enqueue))?;
        for _ in 0..2 {
            staged.iter().try_for_each(Staged::reset)?;
            world.run(&staged, || launch(&graph, site))?;
            world.check(&team, &cases[3..4])?;
        }
    }
    team.destroy()
}

/// With no `NCCL_ALGO`, the cost model takes CollNet where it can.
fn lacks_bfloat16(world: &mut World) -> Result<()> {
    let team = world.connect()?;
    for (data_type, is_offered) in [(DataType::Bf16, false), (DataType::F16, true)] {
        world.check(&team, &[Case { data_type, ..team.case(Operation::ALL_REDUCE, 100_000) }])?;
        ensure!(is_used(&team) == is_offered, "{data_type:?}: {:?}", team.choices("AllReduce"));
    }
    team.destroy()
}

/// The plugin would sum their slices, which have one length.
fn calls_differ(world: &mut World) -> Result<()> {
    let team = world.connect()?;
    let data_type = [DataType::F16, DataType::Bf16][team.rank()];
    let (staged, site) = (
        Staged::new(&team, Case { data_type, ..team.case(Operation::ALL_REDUCE, 256) })?,
        &team.members[0].site,
    );
    ensure!(staged.enqueue().is_err() || !ends_soon(site)?, "the call has succeeded");
    team.expect_failure(USAGE, "calls AllReduce of 256 bfloat16 by Sum")?;
    staged.verify_guards().and(team.destroy())
}
