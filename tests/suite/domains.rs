//! NVLink domains that span hosts.

use allfold::{Collective, DataType};
use allfold_harness::{Case, Operation};
use anyhow::{Result, ensure};
use emulator::{Link, Machine, Refusal};

use crate::catalogue::{A_HOST_EACH, Catalogue, TWO_BY_TWO, two_processes_of};
use crate::scenario::{Network, On, Scenario, Start, processes};
use crate::world::{World, set};
use crate::{device_api, life_cycle, network, one_sided, properties, suspension, windows};

const FALLS_BACK: &str = "the hosts of an NVLink domain use the network";

impl Catalogue {
    pub fn on_hosts(
        &mut self,
        title: &'static str,
        start: Start,
        test: fn(&mut World) -> Result<()>,
    ) -> &mut Scenario {
        let hosts = if start.ranks_per_thread == 1 { TWO_BY_TWO } else { A_HOST_EACH };
        self.add(title, start, test).across(Network::Loopback, hosts)
    }

    pub fn for_domains(&mut self) {
        let (trays, fours) =
            (Machine::racks(1, 2, 2), |hosts| Start { ranks_per_thread: 4, ..processes(hosts) });
        self.on = On::Emulated("nvl4", trays.clone());
        self.on_hosts("every_call", processes(4), |world| in_rank_order(world, properties::every_call))
            .logs("rank 3 of 4 reaches 3 peers by P2P");
        self.on_hosts("windows", two_processes_of(2), |world| {
            in_rank_order(world, windows::serve_all_pairs_calls)
        });
        self.on_hosts("split", processes(4), life_cycle::split);
        self.on_hosts("suspension", processes(4), suspension::keeps_graphs_and_messages);
        self.on_hosts("device_api", processes(4), device_api::every_layout);
        self.on_hosts("joined_by_network", processes(4), are_joined_by_the_network)
            .with(&[("NCCL_MNNVL_ENABLE", "0")]);
        self.on_hosts("encryption", processes(4), one_rank_asks_for_encryption)
            .logs("use the network, since rank 2 asks for encryption")
            .logs("by encrypted TCP");

        let lost = Machine::new(4, |a, b| if (a, b) == (3, 0) { Link::Lost } else { Link::NvLink });
        let refusing = |step| Machine { refusal: Some((step, 3)), ..trays.clone() };
        for (name, machine, words) in [
            ("nvl4_unregistered", refusing(Refusal::FabricState), "by TCP on lo"),
            ("nvl4_without_imex", Machine { imex: false, ..trays.clone() }, FALLS_BACK),
            ("nvl4_no_create", refusing(Refusal::FabricCreate), "cuMemCreate failed"),
            ("nvl4_no_export", refusing(Refusal::FabricExport), "cuMemExportToShareableHandle failed"),
            ("nvl4_no_import", refusing(Refusal::FabricImport), "cuMemImportFromShareableHandle failed"),
            (
                "nvl4_lost_writes",
                Machine { links: lost.links, ..trays.clone() },
                "a test write did not arrive",
            ),
        ] {
            self.on = On::Emulated(name, machine);
            self.on_hosts("joined_by_network", processes(4), are_joined_by_the_network).logs(words);
        }

        self.on = On::Emulated("nvl16", Machine::racks(1, 4, 4));
        self.on_hosts("one_sided", fours(4), one_sided::puts_and_gets);
        self.on_hosts("collectives", fours(4), on_windows).logs("path zero-copy-results");
        self.on = On::Emulated("two_nvl8", Machine::racks(2, 2, 4));
        self.on_hosts("collectives", fours(4), small_calls)
            .logs("rank 9 of 16 reaches 7 peers by P2P")
            .logs("by TCP on lo");
        self.on = On::Emulated("nvl72", Machine { multiprocessors: 2, ..Machine::racks(1, 18, 4) });
        self.on_hosts("collectives", fours(18), |world| in_rank_order(world, small_calls))
            .logs("rank 71 of 72 reaches 71 peers by P2P");
    }
}

fn in_rank_order(world: &mut World, test: fn(&mut World) -> Result<()>) -> Result<()> {
    world.rank_order = true;
    test(world)
}

fn are_joined_by_the_network(world: &mut World) -> Result<()> {
    let team = world.connect()?;
    world.check_all_reduce(&team)?;
    ensure!(network::threads("allfold-proxy")? > 0, "the rank has no proxy");
    team.destroy()
}

fn one_rank_asks_for_encryption(world: &mut World) -> Result<()> {
    set("ALLFOLD_ENCRYPT", if world.own.start == 2 { "1" } else { "0" });
    are_joined_by_the_network(world)
}

fn small_calls(world: &mut World) -> Result<()> {
    let team = world.connect()?;
    for operation in Collective::all(5).map(Operation::Collective).into_iter().chain([Operation::Shift(5)]) {
        world.check(&team, &[Case { data_type: DataType::Bf16, ..team.case(operation, 75) }])?;
    }
    team.destroy()
}

fn on_windows(world: &mut World) -> Result<()> {
    let plain = world.connect()?;
    let pooled = windows::in_a_window(&plain, 1 << 20)?.0;
    let gather = pooled.case(Operation::Collective(Collective::AllGather), 4096);
    world
        .check(&pooled, &[Case { rank_order: true, ..pooled.case(Operation::ALL_REDUCE, 16384) }, gather])?;
    plain.destroy()
}
