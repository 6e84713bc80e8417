//! Sparse jobs: those of over 128 ranks, and small ones that ask to be.

use std::ffi::c_int;
use std::ptr::null;
use std::time::Duration;

use allfold::{Collective, DataType};
use allfold_harness::{Case, Operation, Operator};
use allfold_plan::Algorithm;
use anyhow::{Context, Result, ensure};
use emulator::Machine;
use nccl::Comm;

use crate::catalogue::{A_HOST_EACH, Catalogue, TWO_BY_TWO, UNEQUAL, two_processes_of};
use crate::scenario::{LARGE, Network, On, Start, Variable, processes};
use crate::staged::Staged;
use crate::world::{LIBRARY, Team, World};
use crate::{groups, mix, network, ok, plugins, safe};

pub const SPARSE: Variable = ("ALLFOLD_SPARSE", "1");

const fn hosts_of(hosts: usize, ranks_per_thread: usize) -> Start {
    Start { ranks_per_thread, ..processes(hosts) }
}

impl Catalogue {
    pub fn for_sparse_jobs(&mut self) {
        let mut add = |title, start, hosts, test, variables: &[Variable]| {
            self.add(title, start, test).across(Network::Loopback, hosts).with(variables);
        };
        add("mix", two_processes_of(2), A_HOST_EACH, mix::run as fn(&mut World) -> _, &[SPARSE]);
        add("transfers_match_in_order", processes(3), UNEQUAL, groups::transfers_match_in_order, &[SPARSE]);
        add(
            "plugin_waits_for_no_kernel",
            processes(4),
            TWO_BY_TWO,
            mix::run,
            &[SPARSE, (plugins::NET, "v12")],
        );
        add("barrier_makes_few_links", processes(5), A_HOST_EACH, safe::barrier_makes_few_links, &[SPARSE]);
        add("pairwise", hosts_of(3, 2), A_HOST_EACH, pairwise, &[("NCCL_ALGO", "Pairwise")]);
    }

    fn for_every_sparse_algorithm(&mut self) {
        self.add("every_algorithm", processes(6), network::every_algorithm)
            .across(Network::Loopback, UNEQUAL)
            .with(&[SPARSE]);
    }

    pub fn for_scale_of_hosts(&mut self) {
        self.for_every_sparse_algorithm();
        self.add("scale", hosts_of(17, 8), collectives_split_and_shrink)
            .across(Network::Loopback, A_HOST_EACH);
        let large = self.add("scale", hosts_of(64, 8), collectives_split_and_shrink);
        large.across(Network::Loopback, A_HOST_EACH).needs = LARGE;
        self.add("one_host_is_cut_in_two", hosts_of(2, 65), small_calls).logs("by TCP on lo").needs = LARGE;
        self.add("tagged", processes(4), tagged).across(Network::Loopback, TWO_BY_TWO).with(&[SPARSE]);
        self.add("scan", processes(4), a_scan_cannot_average_floats)
            .across(Network::Loopback, TWO_BY_TWO)
            .with(&[SPARSE]);
        self.add("a_send_waits_for_its_receiver", processes(2), a_send_waits_for_its_receiver)
            .across(Network::Loopback, A_HOST_EACH)
            .with(&[SPARSE, ("ALLFOLD_HOST_TIMEOUT", "1")]);
        self.add("census", hosts_of(11, 3), a_late_rank_is_named)
            .with(&[("ALLFOLD_TIMEOUT", "8")])
            .logs("has waited");
    }

    pub fn for_scale_of_emulated_gpus(&mut self, machine: &Machine) {
        let on = std::mem::replace(
            &mut self.on,
            On::Emulated("small_gpus", Machine { multiprocessors: 17, ..machine.clone() }),
        );
        self.add("scale", hosts_of(17, 8), small_calls).across(Network::Loopback, A_HOST_EACH).needs = LARGE;
        self.on = on;
    }

    /// A block for each rank fills an H100.
    pub fn for_scale_of_gpus(&mut self) {
        self.for_every_sparse_algorithm();
        self.add("scale", hosts_of(33, 4), small_calls).across(Network::Loopback, A_HOST_EACH);
    }
}

fn check_small_calls(world: &mut World, team: &Team) -> Result<()> {
    let operations =
        Collective::all(team.ranks - 2).map(Operation::Collective).into_iter().chain([Operation::Shift(9)]);
    operations
        .into_iter()
        .try_for_each(|it| world.check(team, &[Case { data_type: DataType::I32, ..team.case(it, 75) }]))
}

fn small_calls(world: &mut World) -> Result<()> {
    world.rank_order = false;
    let team = world.connect()?;
    check_small_calls(world, &team)?;
    team.destroy()
}

fn collectives_split_and_shrink(world: &mut World) -> Result<()> {
    let (team, first) = (world.connect()?, world.own.start);
    check_small_calls(world, &team)?;
    let large = Case { operator: Operator::Max, ..team.case(Operation::ALL_REDUCE, 100_003) };
    world.check(&team, &[large])?;

    // The ranks of each child lie on the hosts in the reverse order.
    let mut comms = vec![Comm(0); world.own.len()];
    world.each_in_a_group(&mut comms, |rank, comm| {
        let colour = c_int::from(rank % 32 == 3);
        Ok(ok!(ncclCommSplit(team.members[rank - first].comm, colour, -(rank as c_int), comm, null())))
    })?;
    for colour in [false, true] {
        let of_colour =
            |(rank, &comm): (usize, &Comm)| if (rank % 32 == 3) == colour { comm } else { Comm(0) };
        let child = world.team(&Vec::from_iter(world.own.clone().zip(&comms).map(of_colour)))?;
        world.check(
            &child,
            &[
                child.case(Operation::ALL_REDUCE, 75),
                child.case(Operation::Collective(Collective::AllGather), 5),
            ],
        )?;
        child.destroy()?;
    }

    let lost_host = Vec::from_iter(8..16);
    comms.fill(Comm(0));
    world.each_in_a_group(&mut comms, |rank, comm| {
        if !lost_host.contains(&(rank as c_int)) {
            ok!(ncclCommShrink(team.members[rank - first].comm, lost_host.as_ptr(), 8, comm, null(), 0));
        }
        Ok(())
    })?;
    let smaller = world.team(&comms)?;
    ensure!(smaller.members.is_empty() || smaller.ranks == world.ranks - 8, "it has {} ranks", smaller.ranks);
    world.check(&smaller, &[smaller.case(Operation::ALL_REDUCE, 75)])?;
    smaller.destroy().and_then(|()| team.destroy())
}

fn a_scan_cannot_average_floats(world: &mut World) -> Result<()> {
    let team = world.connect()?;
    let average =
        Case { operator: Operator::Average, ..team.case(Operation::Collective(Collective::Scan), 100) };
    let error = Staged::new(&team, average)?.enqueue().err().context("it was taken")?;
    ensure!(error.to_string().contains("a scan cannot average floats"), "{error}");
    world.check(&team, &[Case { data_type: DataType::I32, ..average }])?;
    team.destroy()
}

fn pairwise(world: &mut World) -> Result<()> {
    let team = world.connect()?;
    let cases =
        [1, 11, world.scaled(400_003)].map(|it| team.case(Operation::Collective(Collective::AllToAll), it));
    world.check(&team, &cases)?;
    team.check_algorithm(Algorithm::Pairwise, |it| it == Collective::AllToAll)?;
    team.destroy()
}

/// Each rank gets a message from every other, without naming them.
fn tagged(world: &mut World) -> Result<()> {
    let team = world.connect()?;
    let (comm, rank, mut request, mut senders) = (team.members[0].comm, world.own.start, 0, Vec::new());
    for peer in (0..world.ranks).filter(|&it| it != rank) {
        ok!(allfoldSendTagged(
            (&raw const rank).cast(),
            size_of_val(&rank),
            peer as c_int,
            7,
            comm,
            &raw mut request
        ));
    }
    for _ in 1..world.ranks {
        let (mut sender, mut status) = (usize::MAX, nccl::Status::default());
        ok!(allfoldRecvTagged((&raw mut sender).cast(), size_of::<usize>(), -1, 7, comm, &raw mut request));
        ok!(allfoldRequestWait(request, 60.0, comm, &raw mut status));
        assert_eq!((status.has_ended, status.peer), (1, sender as c_int));
        senders.push(sender);
    }
    senders.sort_unstable();
    assert_eq!(senders, Vec::from_iter((0..world.ranks).filter(|&it| it != rank)));
    world.worker.barrier()?;
    team.destroy()
}

/// The receiver has no slots until its first call, which comes long after any silent host would have been given up.
fn a_send_waits_for_its_receiver(world: &mut World) -> Result<()> {
    let team = world.connect()?;
    let staged = [Staged::new(&team, team.case(Operation::Shift(1), 1000))?];
    let delay = Duration::from_secs(3 * world.own.start as u64);
    world.run(&staged, || {
        std::thread::sleep(delay);
        staged[0].enqueue()
    })?;
    team.destroy()
}

/// The job is too large for a rank to ask all others.
fn a_late_rank_is_named(world: &mut World) -> Result<()> {
    let team = world.connect()?;
    let staged = Staged::new(&team, team.case(Operation::ALL_REDUCE, 75))?;
    if !world.own.contains(&20) {
        let error = staged.enqueue().err().context("the call has ended")?.to_string();
        let has_named = |rank| error.contains(&format!("rank {rank} (host"));
        ensure!((18..21).all(has_named) && error.contains("has not reached collective call 1"), "{error}");
    }
    world.worker.barrier()?;
    // SAFETY: the communicators are this library's.
    team.members.iter().try_for_each(|member| unsafe { LIBRARY.destroy(member.comm) }.or(Ok(())))
}
