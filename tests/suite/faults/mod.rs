//! What happens when ranks differ, die, lag or leave, and when the network fails. Each process has one rank.

mod chaos;
mod deadlock;
pub mod death;
pub mod ending;
mod held;
mod late;
mod mismatch;
mod recovery;
mod resources;
pub mod windows;
pub mod wires;

use std::ffi::c_int;
use std::time::{Duration, Instant};

use allfold::{Builder, Communicator, Location, UniqueId};
use allfold_cuda::Event;
use allfold_harness::{Operation, Site};
use anyhow::{Context, Result, anyhow, ensure};
use nccl::{Comm, code};
use rustix::process::{Pid, Signal, kill_process};

use crate::catalogue::{A_HOST_EACH, Catalogue, SHARED_MEMORY, TWO_BY_TWO};
use crate::cluster::Wiring;
use crate::raw;
use crate::scenario::{Network, On, Scenario, Variable, processes};
use crate::staged::Staged;
use crate::world::{LIBRARY, Member, Team, World, state};

/// Within this time of a mismatch or a death, every rank has the error.
const PROMISE: Duration = Duration::from_secs(2);

/// By then a departure that was taken for a fault would have shown.
const GRACE_AND_MORE: Duration = Duration::from_millis(1500);

const NAMESPACES: Network = Network::Namespaces(Wiring::TwoNics);

/// Otherwise freed memory that a thread keeps at hand counts as in use.
const EXACT_HEAP: Variable = ("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0");

const SOON: Variable = ("ALLFOLD_ABORT_TIMEOUT", "1");

impl Catalogue {
    pub fn for_faults(&mut self) {
        self.add("fault_calls_differ", processes(3), mismatch::calls_differ);
        self.add("fault_calls_differ", processes(4), mismatch::calls_differ)
            .across(Network::Loopback, TWO_BY_TWO);
        self.add("fault_first_difference", processes(2), mismatch::the_first_difference_is_named);
        self.add("fault_kill", processes(4), death::is_named_and_survived).with_kills = true;
        self.add("fault_kill", processes(4), death::is_named_and_survived)
            .across(Network::Loopback, TWO_BY_TWO)
            .with_kills = true;
        self.add("fault_kill_in_rust", processes(3), death::is_listed_by_the_rust_api).with_kills = true;
        self.add("fault_late", processes(3), late::a_late_rank_gets_a_notice)
            .with(&[("ALLFOLD_TIMEOUT", "5")]);
        self.add("fault_signal_is_late", processes(2), late::a_signal_that_is_not_sent_times_out);
        self.add("fault_signaller_has_left", processes(2), ending::only_a_wait_needs_a_rank_that_has_left);
        self.add("fault_frozen", processes(3), late::a_frozen_rank_times_out);
        self.add(
            "fault_frozen_in_traffic",
            processes(3),
            late::a_rank_that_freezes_in_traffic_is_named_in_time,
        );
        self.add("fault_communicators_cross", processes(2), late::a_wait_on_another_communicator_is_named);
        self.add("fault_put_after_abort", processes(2), windows::no_put_arrives_after_an_abort);
        self.add("fault_abort", processes(3), ending::an_abort_in_a_call_is_named);
        self.add("fault_exit", processes(3), ending::an_exit_fails_only_what_needs_it);
        self.add("fault_exit", processes(3), ending::an_exit_fails_only_what_needs_it)
            .across(Network::Loopback, A_HOST_EACH);
        self.add("fault_revoke", processes(3), recovery::revoke_shrink_and_grow);
        self.add("fault_resets", processes(3), wires::resets_lose_nothing)
            .across(Network::Loopback, A_HOST_EACH);
        self.add("cycles", processes(2), resources::cycles_leave_nothing).with(&[EXACT_HEAP]);
        self.add("unlimited_stack", processes(2), resources::unlimited_stack);
        self.add_chaos();
        self.add_chaos().across(Network::Loopback, TWO_BY_TWO);
    }

    /// For host ranks and emulated GPUs. On a real one their times would mostly be those of making contexts.
    pub fn for_faults_without_hardware(&mut self) {
        self.add("fault_late_ranks_between", processes(8), mismatch::with_late_ranks_between);
        self.add("fault_init_deadline", processes(4), late::init_names_the_absent);
        self.add("fault_kill_in_init", processes(3), death::of_the_root_ends_init).with_kills = true;
        self.add("fault_two_kills", processes(4), death::all_that_are_blamed_are_lost).with_kills = true;
        self.add("fault_kill_before_shrink", processes(4), death::fails_a_shrink_by_name).with_kills = true;
        self.add("fault_left", processes(2), ending::a_rank_that_has_left_is_named)
            .across(Network::Loopback, A_HOST_EACH);
        self.add("fault_strangers", processes(2), wires::strangers_do_no_harm)
            .across(Network::Loopback, A_HOST_EACH);
        self.add("fault_silence", processes(3), wires::silence_is_outlasted_or_named)
            .across(NAMESPACES, &[0, 1, 2]);
        self.add("fault_other_user", processes(2), wires::another_user_gets_no_answer)
            .across(NAMESPACES, &[0, 0]);
    }

    pub fn for_faults_of_hosts(&mut self) {
        self.add("cycles", processes(2), resources::cycles_leave_nothing)
            .with(&[EXACT_HEAP])
            .across(Network::Loopback, A_HOST_EACH);
        self.add_chaos().across(NAMESPACES, TWO_BY_TWO);
    }

    pub fn for_faults_of_gpus(&mut self) {
        self.add("fault_kill", processes(3), death::is_named_and_survived)
            .with(&[SHARED_MEMORY])
            .with_kills = true;
        self.add("fault_graphs_differ", processes(2), mismatch::graphs_differ);
        self.add("fault_graphs_differ_beside_host_ranks", processes(2), mismatch::graphs_differ)
            .with_host_ranks = true;
        self.for_faults_in_graphs();
        self.add("fault_graphs_never_meet", processes(3), mismatch::graphs_never_meet)
            .across(Network::Loopback, A_HOST_EACH);
        for orders in ["0", "1"] {
            self.add("fault_graphs_wait", processes(2), deadlock::both_receive_first)
                .with(&[("NCCL_GRAPH_MIXING_SUPPORT", orders)]);
        }
        self.add("fault_graphs_wait", processes(2), deadlock::both_receive_first)
            .across(Network::Loopback, A_HOST_EACH);
        self.add("fault_graphs_of_other_lengths", processes(2), deadlock::a_send_and_its_receive_differ);
        self.add(
            "fault_later_calls_send_nothing",
            processes(2),
            held::nothing_is_sent_after_a_call_that_was_given_up,
        );
        self.add("fault_waits_in_rust", processes(2), held::until_a_wait_in_rust_gives_the_error)
            .with_kills = true;
        // Among time-sliced ranks a broadcast waits for all, so ci/gpu-suite must run these under MPS.
        self.add("graphs_one_ahead", processes(2), deadlock::a_rank_has_gone_past_the_difference);
        self.add("graphs_with_a_late_root", processes(3), deadlock::a_late_root_is_none)
            .with(&[("NCCL_ALGO", "OneShot")]);
        self.for_kernels_that_are_held();
        self.for_implicit_order();
        self.add("fault_no_wait_in_replays", processes(2), late::replays_are_no_wait);
        self.add("fault_late", processes(3), late::a_late_rank_gets_a_notice)
            .with(&[("ALLFOLD_TIMEOUT", "5"), ("CUDA_LAUNCH_BLOCKING", "1")]);
        self.add("fault_kill", processes(3), death::is_named_and_survived)
            .with(&[("CUDA_LAUNCH_BLOCKING", "1")])
            .with_kills = true;
    }

    /// A stream that waits at a gate must be released too. A real GPU runs all faults that way.
    pub fn for_faults_when_time_sliced(&mut self) {
        self.add("fault_kill", processes(3), death::is_named_and_survived).with_kills = true;
        self.add("fault_exit", processes(3), ending::an_exit_fails_only_what_needs_it);
        self.for_faults_in_graphs();
        self.for_kernels_that_are_held();
    }

    /// Only ranks with no MPS trap.
    fn for_kernels_that_are_held(&mut self) {
        let before = self.on.clone();
        if let On::Emulated(name, machine) = &mut self.on
            && std::mem::take(&mut machine.mps)
        {
            assert_eq!(std::mem::replace(name, "nvswitch_without_mps"), "nvswitch");
        }
        let runs = if matches!(self.on, On::Gpu) { 20 } else { 2 };
        let mut add = |title, test, rounds| {
            let scenario = self.add(title, processes(3), test).with(&[SOON]);
            (scenario.rounds, scenario.with_kills) = (rounds, true);
        };
        add("fault_unasked_kill_in_replays", held::replays_end_in_a_trap, runs);
        add("fault_unasked_kill_in_calls", held::calls_end_in_a_trap_or_are_refused, 2);
        add("fault_unasked_kill_before_a_call", held::a_call_that_lacks_data_ends_in_a_trap, 1);
        add("fault_unasked_mismatch", held::a_mismatch_ends_in_a_trap, 1);
        self.on = before;
        self.add("fault_held_until_told", processes(2), held::until_the_program_acts).with(&[SOON]);
    }

    fn for_faults_in_graphs(&mut self) {
        let mut add = |title, ranks, test| _ = self.add(title, processes(ranks), test);
        add("fault_graph_after_abort", 2, ending::a_graph_outlives_an_abort);
        add("fault_graphs_differ_beside_a_late_rank", 3, mismatch::graphs_differ_beside_a_late_rank);
        add("fault_graphs_never_meet", 3, mismatch::graphs_never_meet);
        add("fault_graphs_in_another_order", 4, deadlock::a_receive_comes_before_a_collective);
        add("fault_graphs_need_a_rank_that_has_left", 2, deadlock::a_rank_has_left);
        add("fault_graphs_cross", 2, late::graphs_that_cross_communicators_time_out);
        add("fault_late_graph", 2, late::a_graph_that_is_not_launched_times_out);
    }

    /// On a real GPU this would take the memory of all ranks.
    pub fn for_faults_of_emulated_gpus(&mut self) {
        self.add("fault_out_of_memory", processes(3), resources::out_of_memory_is_named);
        // A real GPU goes on while its process is stopped.
        self.without_copy("fault_sum_after_abort", processes(2), windows::no_sum_arrives_after_an_abort);
        // With a protocol asked for, the interpreter stores the results.
        self.without_copy("fault_sum_after_abort", processes(2), windows::no_sum_arrives_after_an_abort)
            .with(&[("NCCL_PROTO", "Simple")]);
    }

    /// Five of these run with no GPU, so 200 rounds make 1,000 faults.
    fn add_chaos(&mut self) -> &mut Scenario {
        let rounds =
            std::env::var("ALLFOLD_CHAOS_ROUNDS").map(|text| text.parse().expect("a number of rounds"));
        let rounds = rounds.unwrap_or(if matches!(self.on, On::Host) { 6 } else { 3 });
        let scenario = self.add("fault_chaos", processes(4), chaos::run).with(&[("ALLFOLD_TIMEOUT", "10")]);
        (scenario.rounds, scenario.with_kills) = (rounds, true);
        scenario
    }
}

/// Polls until there is something, for far longer than that should take.
pub fn eventually<T>(what: &str, mut find: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let start = Instant::now();
    loop {
        if let Some(found) = find()? {
            return Ok(found);
        }
        if start.elapsed() >= Duration::from_secs(30) {
            let error = anyhow!("waited in vain for {what}");
            // The scenario frees its buffers before it reports, and that waits for a kernel that may never end.
            eprintln!("{error}");
            return Err(error);
        }
        std::thread::sleep(Duration::from_millis(5));
    }
}

fn await_failure(comm: Comm) -> Result<c_int> {
    eventually("a failure", || Ok(Some(state(comm)?).filter(|&state| state != code::SUCCESS)))
}

fn launches_block() -> bool {
    std::env::var_os("CUDA_LAUNCH_BLOCKING").is_some()
}

/// Watches on another thread, since a host rank's call blocks. So may a launch, until the communicator is revoked.
fn time_of_failure(comm: Comm) -> impl FnOnce() -> Result<Instant> {
    let failed = std::thread::spawn(move || {
        let time = await_failure(comm).map(|_| Instant::now());
        launches_block().then(|| raw!(ncclCommRevoke(comm, 0)));
        time
    });
    || failed.join().expect("no panic")
}

/// Whether the work on a site's stream ends within a time in which a kernel that was released would.
pub fn ends_soon(site: &Site) -> Result<bool> {
    let Some((context, stream)) = site.gpu() else { return Ok(true) };
    let (event, start) = (Event::new(context)?, Instant::now());
    stream.record(&event)?;
    while !event.is_done()? && start.elapsed() < Duration::from_millis(300) {
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(event.is_done()?)
}

/// What the scenario's processes have written to stderr.
fn messages() -> Result<String> {
    Ok(std::fs::read_to_string("/proc/self/fd/2")?)
}

/// Another process's threads run on until one of them has taken a `STOP`, so this waits for all to have stopped.
fn signal(process: u32, signal: Signal) -> Result<()> {
    kill_process(Pid::from_raw(process as i32).context("a process")?, signal)?;
    if signal != Signal::STOP || process == std::process::id() {
        return Ok(());
    }
    eventually("a process to stop", || {
        let threads = std::fs::read_dir(format!("/proc/{process}/task"))?.flatten();
        let mut states = threads.flat_map(|thread| std::fs::read_to_string(thread.path().join("status")));
        Ok(states.all(|state| state.contains("State:\tT")).then_some(()))
    })
}

/// How the messages name each rank.
fn names(world: &mut World) -> Result<(Vec<u32>, Vec<String>)> {
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let processes = world.worker.bootstrap.all_gather(std::process::id())?;
    let names = processes
        .iter()
        .enumerate()
        .map(|(rank, pid)| format!("rank {rank} (host {host}, pid {pid})"))
        .collect();
    Ok((processes, names))
}

/// A communicator of the Rust API.
fn join(world: &mut World) -> Result<Communicator> {
    let id = UniqueId::from_bytes(world.new_id()?.0);
    Ok(Builder::new(id, world.own.start, world.ranks, Location::current()?)?.join()?)
}

impl Team {
    pub fn rank(&self) -> usize {
        self.members[0].rank
    }

    fn stage(&self, operation: Operation, count: usize) -> Result<Staged> {
        Staged::new(self, self.case(operation, count))
    }

    /// A checked call that needs no other channel between the workers.
    fn sum(&self, count: usize) -> Result<()> {
        let staged = self.stage(Operation::ALL_REDUCE, count)?;
        staged.enqueue().and_then(|()| staged.verify())
    }

    /// Waits for the communicator to fail with a code and words, and returns when it did.
    pub fn await_error(&self, code: c_int, words: &str) -> Result<Instant> {
        let found = await_failure(self.members[0].comm).context(words.to_owned())?;
        let (time, text) = (Instant::now(), LIBRARY.last_error());
        ensure!(
            found == code && text.contains(words),
            "expected {code} and {words:?}, but got {found} and {text:?}"
        );
        Ok(time)
    }

    /// Ends the calls that a fault holds.
    pub fn release(&self) -> Result<()> {
        let Member { comm, ref site, .. } = self.members[0];
        site.gpu().is_some().then(|| raw!(ncclCommRevoke(comm, 0)));
        site.synchronize()
    }

    /// Does both.
    pub fn expect_failure(&self, code: c_int, words: &str) -> Result<Instant> {
        let time = self.await_error(code, words);
        self.release().and(time)
    }

    /// Makes a call that cannot end. A host rank's returns the error. A GPU rank's may return before it, and stays held.
    fn hold_in(&self, staged: &Staged, code: c_int, words: &str) -> Result<Instant> {
        let (site, failed) = (&self.members[0].site, time_of_failure(self.members[0].comm));
        let outcome = staged.enqueue();
        ensure!(outcome.is_err() || site.context().is_some(), "the call has succeeded");
        let time = self.await_error(code, words).and(failed())?;
        ensure!(
            outcome.is_err() || launches_block() || !ends_soon(site)?,
            "the fault has released the stream"
        );
        Ok(time)
    }

    /// Likewise, and then releases it.
    fn fail_in(&self, staged: &Staged, code: c_int, words: &str) -> Result<Instant> {
        let time = self.hold_in(staged, code, words);
        self.release().and_then(|()| staged.verify_guards()).and(time)
    }
}
