//! Which tests run where, and how their ranks are started.

use anyhow::Result;
use emulator::{Link, Machine};

use crate::cluster::{PORTS, Wiring};
use crate::scale::SPARSE;
use crate::scenario::{Network, On, REPRODUCIBLE, Scenario, Start, Variable, one_thread, processes, threads};
use crate::world::World;
use crate::{
    bad_input, failover, faults, groups, life_cycle, links, mix, network, norm, one_sided, order, properties,
    safe, windows,
};

pub const SHARED_MEMORY: Variable = ("NCCL_P2P_DISABLE", "1");
pub const ONE_GPU: Variable = ("CUDA_VISIBLE_DEVICES", "0");
const ONE_PORT: Variable = ("NCCL_IB_HCA", "=rxe0");
/// Emulated GPUs with no NVLink hang from one CPU, which by default is too far for P2P.
const ANY_DISTANCE: Variable = ("NCCL_P2P_LEVEL", "SYS");
/// For work that must run beside a kernel that waits. Under MPS a process otherwise has two hardware queues.
pub const OWN_QUEUES: Variable = ("CUDA_DEVICE_MAX_CONNECTIONS", "32");
pub const PROTOCOLS: [Variable; 3] =
    [("NCCL_PROTO", "LL"), ("NCCL_PROTO", "LL128"), ("NCCL_PROTO", "Simple")];

/// Three hosts of three, one and two ranks, in no order.
pub const UNEQUAL: &[usize] = &[0, 1, 0, 2, 0, 2];
pub const TWO_BY_TWO: &[usize] = &[0, 0, 1, 1];
pub const A_HOST_EACH: &[usize] = &[];

pub const fn two_processes_of(ranks_per_thread: usize) -> Start {
    Start { ranks_per_thread, ..processes(2) }
}

pub const fn apart(count: usize) -> Start {
    Start { apart: true, ..processes(count) }
}

pub struct Catalogue {
    pub on: On,
    scenarios: Vec<Scenario>,
}

pub fn all() -> Vec<Scenario> {
    let mut all = Catalogue { on: On::Host, scenarios: Vec::new() };
    all.for_any_rank();
    all.add("counts_beyond_32_bits", processes(2), properties::counts_beyond_32_bits);
    all.for_faults();
    all.for_faults_without_hardware();
    all.for_faults_of_hosts();
    all.for_networks();
    all.add("safe_api_one_sided", processes(4), safe::windows_span_hosts)
        .across(Network::Loopback, TWO_BY_TWO);
    all.for_network_faults();
    all.for_encryption();
    all.for_bootstrap();
    all.for_site_settings();
    all.for_plugins_of_hosts();
    all.for_soft_roce();
    all.for_scale_of_hosts();
    all.for_many_communicators();
    all.for_differences();

    all.on = On::Gpu;
    all.for_any_rank();
    all.for_scale_of_gpus();
    all.for_gpus();
    all.for_faults();
    all.for_faults_of_gpus();
    all.for_differences();
    all.add("counts_beyond_32_bits", processes(2), properties::counts_beyond_32_bits);

    let mut nvswitch = Machine::new(8, |_, _| Link::NvLink);
    all.on = On::Emulated("nvswitch", nvswitch.clone());
    all.for_any_rank();
    all.for_gpus();
    all.for_faults();
    all.for_faults_of_gpus();
    all.for_faults_without_hardware();
    all.for_faults_of_emulated_gpus();
    all.for_machine(8, &[]);
    for protocol in PROTOCOLS {
        let variables = [protocol, ("NCCL_MAX_CTAS", "1"), ("NCCL_BUFFSIZE", "4194304")];
        all.add("production_slices", processes(2), properties::production_slices).with(&variables);
    }
    all.for_scale_of_emulated_gpus(&nvswitch);
    all.for_gpus_on_soft_roce(&nvswitch);
    nvswitch.ipc = false;
    all.on = On::Emulated("nvswitch_without_ipc", nvswitch);
    all.add("links", apart(8), links::are_as_the_machine_allows);
    all.add("links", two_processes_of(4), links::are_as_the_machine_allows);
    all.add("every_call", apart(8), properties::every_call);

    // Two fully connected fours, and a link between the GPUs in the same place of each.
    let cube_mesh = |a: usize, b: usize| if a / 4 == b / 4 || a ^ b == 4 { Link::NvLink } else { Link::None };
    for (name, machine) in [
        ("cube_mesh", Machine::new(8, cube_mesh)),
        ("pcie", Machine::new(4, |_, _| Link::Pcie)),
        ("no_p2p", Machine::new(4, |_, _| Link::None)),
        ("lost_writes", Machine::new(2, |_, _| Link::Lost)),
    ] {
        let gpus = machine.gpus();
        all.on = On::Emulated(name, machine);
        all.for_machine(gpus, &[ANY_DISTANCE]);
    }
    for (name, link) in [
        ("one_way_lost", Link::Lost),
        ("one_way_unreadable", Link::Unreadable),
        ("one_way_unsupported", Link::Unsupported),
    ] {
        all.on =
            On::Emulated(name, Machine::new(3, |a, b| if (a, b) == (2, 1) { link } else { Link::NvLink }));
        all.add("links", processes(3), links::are_as_the_machine_allows).with(&[ANY_DISTANCE]);
    }
    all.for_links_of_machines();
    all.on = On::Emulated("sixteen", Machine::new(16, |_, _| Link::NvLink));
    all.add("mix", one_thread(16), mix::run);
    all.for_paths_of_large_jobs();
    all.for_domains();
    all.for_multicast();

    let mut time_sliced = Machine::new(1, |_, _| Link::NvLink);
    (time_sliced.mps, time_sliced.multiprocessors) = (false, 12);
    for on in [On::Gpu, On::Emulated("time_sliced", time_sliced)] {
        all.on = on;
        all.for_time_slicing();
    }
    all.for_faults_when_time_sliced();

    let kills_unmarked =
        |it: &Scenario| matches!(it.on, On::Gpu) && it.with_kills && !it.title.starts_with("fault_");
    assert!(!all.scenarios.iter().any(kills_unmarked), "ci/gpu-suite would kill a rank under MPS");
    all.scenarios.sort_by_cached_key(Scenario::name);
    all.scenarios.dedup_by_key(|scenario| scenario.name());
    all.scenarios
}

impl Catalogue {
    pub fn add(
        &mut self,
        title: &'static str,
        start: Start,
        test: fn(&mut World) -> Result<()>,
    ) -> &mut Scenario {
        let (on, gpus) = (self.on.clone(), usize::from(!matches!(self.on, On::Host)));
        self.scenarios.push(Scenario {
            on,
            title,
            start,
            variables: Vec::new(),
            gpus,
            with_host_ranks: false,
            hosts: None,
            words: Vec::new(),
            with_kills: false,
            needs: None,
            rounds: 1,
            test,
        });
        self.scenarios.last_mut().expect("it was just added")
    }

    fn for_any_rank(&mut self) {
        self.for_plugins();
        self.for_collnet();
        self.for_links_without_shared_memory();
        self.for_configs();
        self.for_suspension();
        self.for_norms();
        self.for_sparse_jobs();
        self.for_one_sided_calls();
        let two_by_two = two_processes_of(2);
        let mut add =
            |title, starts: &[Start], test| starts.iter().for_each(|&it| _ = self.add(title, it, test));
        let starts = [one_thread(1), processes(2), processes(5), threads(8), one_thread(8), two_by_two];
        add("every_call", &starts, properties::every_call);
        add("every_algorithm", &[processes(4), processes(7)], properties::every_algorithm);
        add("mix", &[processes(4)], mix::run);
        add("groups_span_communicators", &[processes(3), two_by_two], groups::span_communicators_and_streams);
        add("transfers_match_in_order", &[processes(3), one_thread(4)], groups::transfers_match_in_order);
        add("overlapping_transfers_complete", &[processes(3)], groups::overlapping_transfers_complete);
        add("simulation", &[processes(3), one_thread(4)], groups::simulation_predicts_and_runs_nothing);
        add("split", &[processes(5), two_by_two], life_cycle::split);
        add("every_config_layout", &[processes(2)], life_cycle::every_config_layout);
        add("nonblocking", &[one_thread(3)], life_cycle::nonblocking);
        add("abort_during_init", &[one_thread(1)], life_cycle::abort_during_init);
        add("abort_ends_a_wait", &[processes(2)], life_cycle::abort_ends_a_wait);
        add("init_conflicts", &[processes(2)], life_cycle::conflicts_are_named);
        add("allocated_memory", &[processes(2)], life_cycle::allocated_memory);
        add("transport", &[processes(2), two_processes_of(4)], links::are_as_asked_and_leave_nothing);
        add("safe_api", &[processes(3)], safe::operations);
        add("bad_calls", &[processes(2)], bad_input::calls);
        add("bad_handles_and_groups", &[one_thread(1)], bad_input::handles_and_groups);

        let mut add = |title, start, hosts, test| {
            _ = self.add(title, start, test).across(Network::Loopback, hosts).logs("by TCP on lo")
        };
        add("every_call", processes(4), TWO_BY_TWO, properties::every_call);
        add("every_algorithm", processes(6), UNEQUAL, network::every_algorithm);
        add("mix", two_by_two, A_HOST_EACH, mix::run);
        add("split", processes(5), UNEQUAL, life_cycle::split);
        add("transfers_match_in_order", processes(3), UNEQUAL, groups::transfers_match_in_order);
        add("abort_ends_a_wait", processes(2), A_HOST_EACH, life_cycle::abort_ends_a_wait);
        add("exit_loses_nothing", processes(3), A_HOST_EACH, network::exit_loses_nothing);
    }

    fn for_networks(&mut self) {
        use Network::{Loopback, Namespaces};
        let (six, every) = (processes(6), network::every_collective);
        self.add("every_call", six, properties::every_call).across(Namespaces(Wiring::TwoNics), UNEQUAL);
        self.add("both_nics", six, network::both_nics_carry_data)
            .across(Namespaces(Wiring::TwoNics), UNEQUAL);
        self.add("every_collective", six, every)
            .across(Namespaces(Wiring::Ipv6Only), UNEQUAL)
            .with(&[REPRODUCIBLE]);
        self.add("every_collective", six, every)
            .across(Namespaces(Wiring::Decoys), UNEQUAL)
            .logs("TCP on bridge0, tunnel0, eth0");
        self.add("every_collective", six, every)
            .across(Namespaces(Wiring::Firewall), UNEQUAL)
            .with(&[("ALLFOLD_PORT_RANGE", PORTS)]);
        self.add("several_ids", six, network::several_ids).across(Namespaces(Wiring::TwoNics), UNEQUAL);
        self.add("split", processes(5), life_cycle::split).across(Namespaces(Wiring::Ipv6Only), UNEQUAL);

        self.add("every_collective", processes(3), every)
            .across(Loopback, A_HOST_EACH)
            .with(&[("NCCL_NSOCKS_PERTHREAD", "3"), ("NCCL_BUFFSIZE", "4194304")])
            .logs("in 3 stripes");
        self.add("agreed_address", processes(3), network::agreed_address).across(Loopback, UNEQUAL);
        self.add("within_1024_descriptors", processes(64), network::within_1024_descriptors);
        self.add("within_1024_descriptors", processes(64), network::within_1024_descriptors)
            .across(Loopback, A_HOST_EACH);
        self.add("too_few_descriptors", processes(8), network::too_few_descriptors)
            .across(Loopback, A_HOST_EACH)
            .logs("ulimit -n");
    }

    pub fn on_soft_roce(
        &mut self,
        title: &'static str,
        ranks: usize,
        test: fn(&mut World) -> Result<()>,
    ) -> &mut Scenario {
        self.add(title, processes(ranks), test).across(Network::SoftRoce, UNEQUAL)
    }

    fn for_soft_roce(&mut self) {
        let every = network::every_collective;
        self.on_soft_roce("every_collective", 4, every)
            .with(&[("NCCL_IB_HCA", "=rxe1:1"), ("NCCL_BUFFSIZE", "16384")])
            .logs("by RDMA on rxe1, in 1 stripes");
        self.on_soft_roce("both_ports", 3, network::both_ports_carry_data)
            .with(&[("NCCL_IB_QPS_PER_CONNECTION", "2"), ("NCCL_IB_ADAPTIVE_ROUTING", "1")])
            .logs("by RDMA on rxe0, rxe1, in 2 stripes");
        self.on_soft_roce("every_collective", 2, every)
            .with(&[("NCCL_IB_GID_INDEX", "9")])
            .logs("the hosts are joined by TCP: rank 0 cannot use")
            .logs("no GID at NCCL_IB_GID_INDEX=9");
        self.on_soft_roce("exit_loses_nothing", 2, network::exit_loses_nothing).logs("by RDMA");
        self.on_soft_roce("one_sided", 3, one_sided::puts_and_gets).logs("by RDMA");
        self.on_soft_roce("one_sided_target_has_left", 2, one_sided::a_target_that_has_left_is_named);
        self.on_soft_roce("a_rank_that_has_left_is_named", 2, faults::ending::a_rank_that_has_left_is_named);
        self.on_soft_roce("kill", 3, faults::death::is_named_and_survived).with_kills = true;
        self.on_soft_roce("failover", 2, failover::twenty_outages)
            .with(&[("NCCL_NET", "IB")])
            .logs("has failed over to rxe1:1")
            .logs("has returned to rxe0:1");
        self.on_soft_roce("failover", 2, failover::two_outages)
            .with(&[ONE_PORT])
            .logs("has failed over to TCP");
        self.on_soft_roce("too_little_locked_memory", 2, network::too_little_locked_memory);
    }

    /// The soft devices have no place in the machine, so they are not near any GPU.
    fn for_gpus_on_soft_roce(&mut self, machine: &Machine) {
        const ANYWHERE: Variable = ("NCCL_NET_GDR_LEVEL", "SYS");
        let every = network::every_collective;
        self.on_soft_roce("every_collective", 3, every)
            .with(&[ANYWHERE])
            .logs("cannot use GPUDirect RDMA")
            .logs("by RDMA on rxe0, rxe1, in 2 stripes through host memory");
        let mut machine = machine.clone();
        machine.peer_memory = true;
        self.on = On::Emulated("peer_memory", machine);
        self.for_plugins_on_gpu_memory();
        self.for_collnet_on_gpu_memory();
        self.on_soft_roce("every_collective", 3, every).with(&[ANYWHERE, SPARSE]).logs("through GPU memory");
        self.on_soft_roce("one_sided", 2, one_sided::puts_and_gets)
            .with(&[ANYWHERE])
            .logs("through GPU memory");
        self.on_soft_roce("failover", 2, failover::two_outages)
            .with(&[ANYWHERE, ONE_PORT])
            .logs("through GPU memory")
            .logs("has failed over to TCP");
        self.on_soft_roce("exit_loses_nothing", 2, network::exit_loses_nothing).logs("through host memory");
    }

    fn for_gpus(&mut self) {
        self.for_windows();
        self.for_device_api();
        self.for_copy_engines();
        self.for_ipc();
        self.for_paths();
        for start in [processes(2), processes(5), two_processes_of(2)] {
            self.add("small_calls_in_groups", start, groups::small_calls_in_groups);
        }
        self.add("small_calls_in_groups", one_thread(3), groups::small_calls_in_groups).with(&[ONE_GPU]);
        self.add("small_calls_in_groups", processes(3), groups::small_calls_in_groups)
            .with(&[("NCCL_ALGO", "TwoShot")]);
        self.add("calls_back_to_back", processes(2), order::calls_back_to_back);
        self.add("dependent_calls_in_a_group", processes(3), groups::dependent_calls_in_a_group);
        self.add("no_allocation", processes(2), properties::a_repeated_call_allocates_nothing);
        self.for_one_sided_calls_of_gpus();
        for protocol in PROTOCOLS {
            // The smallest ring that is no all-pairs algorithm has four ranks.
            for (ranks, variables) in [(4, &[protocol][..]), (3, &[protocol, SHARED_MEMORY])] {
                self.add("every_algorithm", processes(ranks), properties::every_algorithm).with(variables);
                // One grid holds all ranks, so this also runs under tools that take kernels one at a time.
                if matches!(self.on, On::Gpu) {
                    self.add("one_grid", one_thread(3), properties::every_algorithm)
                        .with(&[ONE_GPU])
                        .with(variables);
                }
            }
        }
        self.add("every_call", one_thread(3), properties::every_call).with(&[ONE_GPU]);
        self.add("every_call", apart(4), properties::every_call);
        self.add("every_call", processes(8), properties::every_call).with(&[("NCCL_MAX_CTAS", "16")]);
        self.add("every_call", processes(3), properties::every_call).with(&[("NCCL_MAX_CTAS", "1")]);
        self.add("every_call", processes(3), properties::every_call).with(&[("NCCL_BUFFSIZE", "1")]);
        self.add("transfers_match_in_order", processes(10), groups::transfers_match_in_order)
            .with(&[("NCCL_MAX_CTAS", "1")]);
        self.add("transport", processes(2), links::are_as_asked_and_leave_nothing).with(&[SHARED_MEMORY]);
        self.for_links_of_gpus();
        for ranks in [2, 3, 7] {
            for protocol in [PROTOCOLS[0], PROTOCOLS[1]] {
                self.add("unaligned_all_pairs", processes(ranks), properties::unaligned_all_pairs)
                    .with(&[protocol, ("NCCL_MAX_CTAS", "1")]);
            }
        }
        for protocol in [PROTOCOLS[1], PROTOCOLS[2]] {
            self.add("unaligned_slices", processes(2), properties::unaligned_slices).with(&[
                protocol,
                ("NCCL_MAX_CTAS", "1"),
                ("NCCL_BUFFSIZE", "1048576"),
            ]);
        }
        self.add("ll_flags_wrap", processes(2), properties::ll_flags_wrap).with(&[
            PROTOCOLS[0],
            ("NCCL_MAX_CTAS", "2"),
            ("NCCL_BUFFSIZE", "1048576"),
        ]);
        self.add("beside_host_ranks", processes(3), properties::every_call).with_host_ranks = true;
        self.add("beside_host_ranks", processes(4), network::every_collective)
            .across(Network::Loopback, TWO_BY_TWO)
            .with_host_ranks = true;
        self.add("dmabuf", one_thread(1), network::gpu_memory_is_exported);
        self.add("two_graphs_on_two_streams", processes(3), order::two_graphs_on_two_streams);
        self.add("graph_beside_eager_calls", processes(3), order::graph_beside_eager_calls);
        self.add("one_rank_replays", processes(3), order::one_rank_replays);
        self.add("destroyed_previous_stream", processes(3), order::destroyed_previous_stream);
        self.add("graph_of_groups", processes(3), order::graph_of_groups);
        self.add("graph_of_groups", one_thread(4), order::graph_of_groups).with(&[ONE_GPU]);
        self.add("buffer_of_another_device", processes(2), bad_input::buffer_of_another_device).gpus = 2;
        self.add("current_device_is_kept", processes(2), order::current_device_is_kept);
        self.add("stream_of_another_device", one_thread(2), bad_input::stream_of_another_device).gpus = 2;
    }

    /// ci/gpu-suite runs these without MPS.
    fn for_time_slicing(&mut self) {
        // Emulation is slow with so many launches.
        let calls = if matches!(self.on, On::Gpu) {
            self.add("time_sliced_every_call", processes(3), properties::every_call).with(&[ONE_GPU]);
            "2000"
        } else {
            "1"
        };
        self.add("time_sliced_mix", processes(2), mix::run).with(&[ONE_GPU, ("ALLFOLD_TEST_CALLS", calls)]);
        self.without_copy("time_sliced_windows", processes(3), windows::serve_all_pairs_calls)
            .with(&[ONE_GPU]);
        self.add("time_sliced_norm", processes(2), norm::is_right_at_any_batch_size).with(&[ONE_GPU]);
        self.add("time_sliced_one_sided", processes(2), one_sided::puts_and_gets).with(&[ONE_GPU]);
    }

    /// A rank on each GPU of an emulated machine, started in every way.
    fn for_machine(&mut self, gpus: usize, variables: &[Variable]) {
        for start in
            [one_thread(gpus), threads(gpus), processes(gpus), two_processes_of(gpus / 2), apart(gpus)]
        {
            self.add("links", start, links::are_as_the_machine_allows).with(variables);
            self.add("mix", start, mix::run).with(variables);
        }
        self.add("every_call", one_thread(gpus), properties::every_call).with(variables);
        self.add(
            "groups_span_communicators",
            two_processes_of(gpus / 2),
            groups::span_communicators_and_streams,
        )
        .with(variables);
    }
}
