//! Scenarios with real ranks, through NCCL's C interface. Each runs on host ranks and, where there is
//! one, on a GPU. GPU trials show as ignored without one, and `--include-ignored` makes them fail.

mod bad_input;
mod exports;
mod groups;
mod life_cycle;
mod order;
mod properties;
mod staged;
mod world;

use std::time::Duration;

use allfold_cuda::Device;
use allfold_harness::ranks;
use anyhow::{Context, Result};
use libtest_mimic::{Arguments, Trial};

use self::world::World;

const TIME_LIMIT: Duration = Duration::from_secs(300);

/// How the ranks are spread over processes and threads.
#[derive(Clone, Copy)]
struct Start {
    processes: usize,
    threads: usize,
    ranks_per_thread: usize,
}

const fn processes(processes: usize) -> Start {
    Start { processes, threads: 1, ranks_per_thread: 1 }
}

const fn threads(threads: usize) -> Start {
    Start { threads, ..processes(1) }
}

const fn one_thread(ranks_per_thread: usize) -> Start {
    Start { ranks_per_thread, ..processes(1) }
}

#[derive(Clone, Copy, PartialEq)]
enum On {
    Host,
    Gpu,
    TwoGpus,
    /// Odd processes see no GPU.
    Both,
}

type Run = fn(&mut World) -> Result<()>;

struct Scenario {
    name: String,
    on: On,
    start: Start,
    variables: Vec<(&'static str, &'static str)>,
    run: Run,
}

fn scenario(
    on: On,
    name: &str,
    start: Start,
    variables: &[(&'static str, &'static str)],
    run: Run,
) -> Scenario {
    let place = if on == On::Host { "host" } else { "gpu" };
    let shape = match start {
        Start { processes: 1, threads: 1, ranks_per_thread } => format!("one_thread_of_{ranks_per_thread}"),
        Start { processes: 1, threads, .. } => format!("{threads}_threads"),
        Start { processes, ranks_per_thread: 1, .. } => format!("{processes}_processes"),
        Start { processes, ranks_per_thread, .. } => format!("{processes}_processes_of_{ranks_per_thread}"),
    };
    let settings: String = variables.iter().map(|(name, value)| format!("::{name}={value}")).collect();
    Scenario {
        name: format!("{place}::{name}::{shape}{settings}"),
        on,
        start,
        variables: variables.to_vec(),
        run,
    }
}

/// The scenarios for host ranks and for GPU ranks alike.
fn common(on: On) -> Vec<Scenario> {
    let two_by_two = Start { ranks_per_thread: 2, ..processes(2) };
    let mut all = Vec::new();
    let mut add = |name, starts: &[Start], run| {
        all.extend(starts.iter().map(|&start| scenario(on, name, start, &[], run)))
    };
    add(
        "every_call",
        &[one_thread(1), processes(2), processes(5), threads(8), one_thread(8), two_by_two],
        properties::every_call,
    );
    add("every_algorithm", &[processes(4), processes(7)], properties::every_algorithm);
    add("counts_beyond_32_bits", &[processes(2)], properties::counts_beyond_32_bits);
    add("groups_span_communicators", &[processes(3), two_by_two], groups::span_communicators_and_streams);
    add("transfers_match_in_order", &[processes(3), one_thread(4)], groups::transfers_match_in_order);
    add("overlapping_transfers_complete", &[processes(3)], groups::overlapping_transfers_complete);
    add("split", &[processes(5), two_by_two], life_cycle::split);
    add("every_config_layout", &[processes(2)], life_cycle::every_config_layout);
    add("nonblocking", &[one_thread(3)], life_cycle::nonblocking);
    add("abort_during_init", &[one_thread(1)], life_cycle::abort_during_init);
    add("abort_ends_a_wait", &[processes(2)], life_cycle::abort_ends_a_wait);
    add("init_conflicts", &[processes(2)], life_cycle::conflicts_are_named);
    add("allocated_memory", &[processes(2)], life_cycle::allocated_memory);
    add(
        "transport",
        &[processes(2), Start { ranks_per_thread: 4, ..processes(2) }],
        life_cycle::transport_is_as_asked_and_leaves_nothing,
    );
    add("bad_calls", &[processes(2)], bad_input::calls);
    add("bad_handles_and_groups", &[one_thread(1)], bad_input::handles_and_groups);
    all
}

fn scenarios() -> Vec<Scenario> {
    const SHARED_MEMORY: (&str, &str) = ("NCCL_P2P_DISABLE", "1");
    let mut all: Vec<_> = [On::Host, On::Gpu].into_iter().flat_map(common).collect();
    for protocol in ["LL", "LL128", "Simple"].map(|protocol| ("NCCL_PROTO", protocol)) {
        for variables in [&[protocol][..], &[protocol, SHARED_MEMORY]] {
            all.push(scenario(
                On::Gpu,
                "every_algorithm",
                processes(3),
                variables,
                properties::every_algorithm,
            ));
            // One grid holds all ranks, so this also runs under tools that take kernels one at a time.
            all.push(scenario(On::Gpu, "one_grid", one_thread(3), variables, properties::every_algorithm));
        }
    }
    all.extend([
        scenario(On::Gpu, "every_call", processes(8), &[("NCCL_MAX_CTAS", "16")], properties::every_call),
        scenario(On::Gpu, "every_call", processes(3), &[("NCCL_MAX_CTAS", "1")], properties::every_call),
        scenario(
            On::Gpu,
            "transfers_match_in_order",
            processes(10),
            &[("NCCL_MAX_CTAS", "1")],
            groups::transfers_match_in_order,
        ),
        scenario(
            On::Gpu,
            "transport",
            processes(2),
            &[SHARED_MEMORY],
            life_cycle::transport_is_as_asked_and_leaves_nothing,
        ),
        scenario(On::Both, "beside_host_ranks", processes(3), &[], properties::every_call),
        scenario(On::Gpu, "two_graphs_on_two_streams", processes(3), &[], order::two_graphs_on_two_streams),
        scenario(On::Gpu, "graph_beside_eager_calls", processes(3), &[], order::graph_beside_eager_calls),
        scenario(On::Gpu, "destroyed_previous_stream", processes(3), &[], order::destroyed_previous_stream),
        scenario(On::Gpu, "graph_of_groups", processes(3), &[], order::graph_of_groups),
        scenario(On::Gpu, "graph_of_groups", one_thread(4), &[], order::graph_of_groups),
        scenario(On::Gpu, "current_device_is_kept", processes(2), &[], order::current_device_is_kept),
        scenario(
            On::TwoGpus,
            "stream_of_another_device",
            one_thread(2),
            &[],
            bad_input::stream_of_another_device,
        ),
    ]);
    all
}

fn trial(scenario: Scenario, gpus: usize) -> Trial {
    let Scenario { name, on, start, variables, .. } = scenario;
    let needed = match on {
        On::Host => 0,
        On::Gpu | On::Both => 1,
        On::TwoGpus => 2,
    };
    let argument = name.clone();
    let run = move || {
        anyhow::ensure!(gpus >= needed, "the trial needs {needed} GPUs, and there are {gpus}");
        ranks::launch(start.processes, start.threads, TIME_LIMIT, |process, command| {
            command.arg(&argument).envs(variables.iter().copied());
            if on == On::Host || (on == On::Both && process % 2 == 1) {
                command.env("CUDA_VISIBLE_DEVICES", "");
            }
        })
    };
    Trial::test(name, move || Ok(run()?)).with_ignored_flag(gpus < needed)
}

fn main() -> Result<()> {
    ranks::serve(|worker| {
        let name = std::env::args().nth(1);
        let scenario =
            scenarios().into_iter().find(|it| Some(&it.name) == name.as_ref()).context("no such scenario")?;
        let mut world = World::new(worker, scenario.start.ranks_per_thread)?;
        let _entered = world.sites[0].enter()?;
        (scenario.run)(&mut world)
    })?;

    // The kernels of two trials might not fit on the GPU together.
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    let gpus = Device::all()?.len();
    let trials = scenarios().into_iter().map(|scenario| trial(scenario, gpus));
    libtest_mimic::run(&arguments, exports::trials().into_iter().chain(trials).collect()).exit()
}
