//! Puts, gets and signals, through the C interface.

use std::ffi::{c_int, c_void};
use std::ptr::{null, null_mut};

use allfold_harness::{Buffer, Operation};
use anyhow::{Context, Result, ensure};
use nccl::{Awaited, Comm, code};

use crate::catalogue::{A_HOST_EACH, Catalogue, ONE_GPU, SHARED_MEMORY, UNEQUAL, two_processes_of};
use crate::scale::SPARSE;
use crate::scenario::{Network, Variable, one_thread, processes};
use crate::windows::in_a_window;
use crate::world::{LIBRARY, Member, Team, World, assert_fails, capture, default_config, launch};
use crate::{faults, ok, raw};

const UINT8: c_int = 1;
const UINT64: c_int = 5;

impl Catalogue {
    pub fn for_one_sided_calls(&mut self) {
        for start in [one_thread(1), processes(3), one_thread(4)] {
            self.add("one_sided", start, puts_and_gets);
        }
        self.add("one_sided_signals", processes(2), signals_pile_up);
        self.add("one_sided_contexts", processes(2), signals_are_counted_apart);
        self.add("one_sided_bad_calls", processes(2), bad_calls);
        let mut add = |title, start, hosts, variables: &[Variable], test| {
            _ = self.add(title, start, test).across(Network::Loopback, hosts).with(variables)
        };
        add("one_sided", processes(6), UNEQUAL, &[], puts_and_gets);
        add("one_sided", two_processes_of(2), A_HOST_EACH, &[SPARSE, ("NCCL_MAX_CTAS", "1")], puts_and_gets);
        add("one_sided_signals", processes(2), A_HOST_EACH, &[], signals_pile_up);
        add("one_sided_contexts", processes(2), A_HOST_EACH, &[], signals_are_counted_apart);
        add("one_sided_bad_calls", processes(2), A_HOST_EACH, &[], bad_calls);
        add("one_sided_third_rank", processes(3), A_HOST_EACH, &[], a_signal_follows_all_accesses);
        add(
            "fault_one_sided_target_has_left",
            processes(2),
            A_HOST_EACH,
            &[],
            a_target_that_has_left_is_named,
        );
        add("fault_one_sided_window_is_gone", processes(2), A_HOST_EACH, &[], a_window_that_is_gone_is_named);
        add(
            "fault_put_after_abort",
            processes(2),
            A_HOST_EACH,
            &[],
            faults::windows::no_put_arrives_after_an_abort,
        );
        self.add("windows_of_several_hosts", processes(6), windows_of_several_hosts)
            .across(Network::Loopback, UNEQUAL);
        self.add("windows_of_several_hosts", two_processes_of(5), windows_of_several_hosts)
            .across(Network::Loopback, A_HOST_EACH);
    }

    pub fn for_one_sided_calls_of_gpus(&mut self) {
        self.add("one_sided", one_thread(3), puts_and_gets).with(&[ONE_GPU]);
        self.add("one_sided_signals", processes(2), signals_pile_up).with(&[SHARED_MEMORY]);
        self.add("one_sided_graph", processes(2), a_graph_plays_ping_pong);
        self.add("one_sided_graph", processes(2), a_graph_plays_ping_pong)
            .across(Network::Loopback, A_HOST_EACH);
        self.add("one_sided", processes(2), puts_and_gets)
            .across(Network::Loopback, A_HOST_EACH)
            .with_host_ranks = true;
    }
}

impl Member {
    pub fn signal(&self, peer: usize) -> Result<()> {
        Ok(ok!(ncclSignal(peer as c_int, 0, 0, 0, self.comm, self.site.stream())))
    }

    pub fn await_signals(&self, peers: impl IntoIterator<Item = usize>, count: c_int) -> Result<()> {
        let awaited = |peer| Awaited { count, peer: peer as c_int, ..Awaited::default() };
        let all: Vec<_> = peers.into_iter().map(awaited).collect();
        Ok(ok!(ncclWaitSignal(all.len() as c_int, all.as_ptr(), self.comm, self.site.stream())))
    }

    fn put_and_signal(
        &self,
        from: *const u8,
        bytes: usize,
        peer: usize,
        window: *mut c_void,
        offset: usize,
    ) -> Result<()> {
        let (peer, stream) = (peer as c_int, self.site.stream());
        Ok(ok!(ncclPutSignal(from.cast(), bytes, UINT8, peer, window, offset, 0, 0, 0, self.comm, stream)))
    }

    fn own_part(&self) -> &Buffer {
        &self.pool.as_ref().expect("it is in a window").memory
    }
}

fn each_in_a_group(team: &Team, call: impl Fn(usize, &Member) -> Result<()>) -> Result<()> {
    LIBRARY.group(|| team.members.iter().enumerate().try_for_each(|(at, member)| call(at, member)))
}

fn has_one_sided_calls(comm: Comm) -> Result<bool> {
    let mut properties = [0u32; 38];
    properties[..4].copy_from_slice(&[152, 0, 0xcafe_beef, nccl::VERSION as u32]);
    ok!(ncclCommQueryProperties(comm, properties.as_mut_ptr().cast()));
    Ok(properties[11] == 1)
}

/// In each round every rank puts a part to every rank, and then gets the whole of its neighbour's window.
pub fn puts_and_gets(world: &mut World) -> Result<()> {
    let (plain, ranks, pitch) = (world.connect()?, world.ranks, world.scaled(1 << 20) + 3);
    let (team, windows) = in_a_window(&plain, ranks * pitch)?;
    ensure!(has_one_sided_calls(team.members[0].comm)?);
    let allocate =
        |member: &Member| Ok([member.site.allocate(ranks * pitch)?, member.site.allocate(ranks * pitch)?]);
    let buffers = team.members.iter().map(allocate).collect::<Result<Vec<_>>>()?;
    for (round, bytes) in [pitch, 0, 1, 1001].into_iter().enumerate() {
        // What `from` has for `to`. The bytes after those that it puts stay as in the first round.
        let part = move |round, from, to| {
            (0..pitch).map(move |at| (at % 251 + 7 * from + 31 * to + 3 * round) as u8)
        };
        for (member, [sent, _]) in team.members.iter().zip(&buffers) {
            member.site.write(
                sent,
                0,
                &Vec::from_iter((0..ranks).flat_map(|to| part(round, member.rank, to))),
            )?;
        }
        world.worker.barrier()?;
        each_in_a_group(&team, |at, member| {
            for to in 0..ranks {
                member.put_and_signal(
                    buffers[at][0].at(to * pitch),
                    bytes,
                    to,
                    windows[at],
                    member.rank * pitch,
                )?;
            }
            member.await_signals(0..ranks, 1)
        })?;
        each_in_a_group(&team, |_, member| {
            member.signal((member.rank + ranks - 1) % ranks)?;
            member.await_signals([(member.rank + 1) % ranks], 1)
        })?;
        for (at, Member { comm, rank, site, .. }) in team.members.iter().enumerate() {
            let (to, next) = (buffers[at][1].at(0).cast(), ((rank + 1) % ranks) as c_int);
            ok!(allfoldGet(to, ranks * pitch, UINT8, next, windows[at], 0, *comm, site.stream()));
        }
        let expected = |to| {
            let mixed = |from| part(round, from, to).take(bytes).chain(part(0, from, to).skip(bytes));
            Vec::from_iter((0..ranks).flat_map(mixed))
        };
        for (member, [_, got]) in team.members.iter().zip(&buffers) {
            let read = |buffer| member.site.read(buffer, 0, ranks * pitch);
            ensure!(read(member.own_part())? == expected(member.rank), "round {round}: the puts are wrong");
            ensure!(read(got)? == expected((member.rank + 1) % ranks), "round {round}: the get is wrong");
        }
        world.worker.barrier()?;
    }
    world.check(&team, &[team.case(Operation::ALL_REDUCE, pitch / 16)])?;
    plain.destroy()
}

/// Rank 1 takes the signals long after they were sent, and in other portions. No window is needed.
fn signals_pile_up(world: &mut World) -> Result<()> {
    let team = world.connect()?;
    let member = &team.members[0];
    if member.rank == 0 {
        (0..20).try_for_each(|_| member.signal(1))?;
        LIBRARY.group(|| (0..400).try_for_each(|_| member.signal(1)))?;
        member.site.synchronize()?;
    }
    world.check_all_reduce(&team)?;
    if member.rank == 1 {
        [1, 300, 119].into_iter().try_for_each(|count| member.await_signals([0], count))?;
    }
    world.check_all_reduce(&team)?;
    team.destroy()
}

/// Rank 0 sends every signal but one. Rank 1's wait for that one must outlast them.
fn signals_are_counted_apart(world: &mut World) -> Result<()> {
    let (id, rank, mut comm, mut config) = (world.new_id()?, world.own.start, Comm(0), default_config());
    // numRmaCtx and numRmaSig.
    (config[21], config[25]) = (9, 4);
    ok!(ncclCommInitRankConfig(&raw mut comm, 2, id, rank as c_int, config.as_ptr().cast()));
    let team = world.team(&[comm])?;
    let (site, buffer) = (&team.members[0].site, LIBRARY.allocate(8)?);
    let mut window = null_mut();
    site.write(&buffer, 0, &[rank as u8 + 1; 8])?;
    ok!(ncclCommWindowRegister(comm, buffer.at(0).cast(), 8, &raw mut window, 1));
    let (stream, others) = (site.stream(), (0..32).filter(|&channel| channel != 6));
    assert_fails(raw!(ncclSignal(0, 0, 8, 0, comm, stream)), code::ARGUMENT, "only 32 signals");
    assert_fails(raw!(ncclSignal(0, 4, 0, 0, comm, stream)), code::ARGUMENT, "config.numRmaSig is 4");
    if rank == 0 {
        for channel in others {
            ok!(ncclSignal(1, channel % 4, channel / 4, 0, comm, stream));
        }
        site.synchronize()?;
        std::thread::sleep(std::time::Duration::from_millis(200));
        ok!(ncclPutSignal(buffer.at(0).cast(), 8, UINT8, 1, window, 0, 2, 1, 0, comm, stream));
    } else {
        let awaited = |channel| Awaited { count: 1, peer: 0, signal: channel % 4, context: channel / 4 };
        ok!(ncclWaitSignal(1, &awaited(6), comm, stream));
        assert_eq!(site.read(&buffer, 0, 8)?, [1; 8]);
        let rest = Vec::from_iter(others.map(awaited));
        ok!(ncclWaitSignal(31, rest.as_ptr(), comm, stream));
    }
    world.check_all_reduce(&team)?;
    team.destroy()
}

/// Each rank passes on what it was given last. The graph keeps the window.
fn a_graph_plays_ping_pong(world: &mut World) -> Result<()> {
    let plain = world.connect()?;
    let (team, windows) = in_a_window(&plain, 64)?;
    let (member, peer) = (&team.members[0], 1 - team.members[0].rank);
    member.site.write(member.own_part(), 0, &[0; 64])?;
    let graph = capture(&member.site, || {
        (member.rank == 1).then(|| member.await_signals([0], 1)).transpose()?;
        member.put_and_signal(member.own_part().at(0), 8, peer, windows[0], 0)?;
        (member.rank == 0).then(|| member.await_signals([1], 1)).transpose()?;
        let (own, stream) = (member.own_part().at(0).cast(), member.site.stream());
        Ok(ok!(allfoldPut(own, 1, UINT64, member.rank as c_int, windows[0], 8, member.comm, stream)))
    })?;
    ok!(ncclCommWindowDeregister(member.comm, windows[0]));
    for turn in 1..=20 {
        (member.rank == 0).then(|| member.site.write(member.own_part(), 0, &[turn; 8])).transpose()?;
        world.worker.barrier()?;
        launch(&graph, &member.site)?;
        assert_eq!(member.site.read(member.own_part(), 0, 17)?, [&[turn; 16][..], &[0]].concat());
    }
    world.worker.barrier()?;
    plain.destroy()
}

fn bad_calls(world: &mut World) -> Result<()> {
    let (plain, other) = (world.connect()?, world.connect()?);
    let ((team, windows), (_foreign, elsewhere)) = (in_a_window(&plain, 100)?, in_a_window(&other, 100)?);
    let (member, window) = (&team.members[0], windows[0]);
    let (comm, stream, data) = (member.comm, member.site.stream(), member.own_part().at(0).cast::<c_void>());
    member.site.write(member.own_part(), 0, &[7; 100])?;
    world.worker.barrier()?;
    let put = |from: *mut c_void, count, peer, window, offset, signal| {
        raw!(ncclPutSignal(from, count, UINT64, peer, window, offset, signal, 0, 0, comm, stream))
    };
    let wait =
        |count, peer| raw!(ncclWaitSignal(1, &Awaited { count, peer, ..Awaited::default() }, comm, stream));
    let refused = |result, words| assert_fails(result, code::ARGUMENT, words);
    refused(
        put(data, 1, 0, window, 93, 0),
        "8 bytes at byte 93 do not lie within rank 0's part of the window, which has 100",
    );
    refused(put(data, 1, 1, window, 4189, 0), "rank 1's part of the window, which has 4196");
    refused(put(data, 1, 0, window, usize::MAX, 0), "do not lie within");
    refused(put(data, usize::MAX, 0, window, 0, 0), "more than any memory holds");
    refused(put(data, 1, 2, window, 0, 0), "peer is 2");
    refused(put(null_mut(), 1, 0, window, 0, 0), "sendbuff is null");
    refused(put(data, 1, 0, null_mut(), 0, 0), "no window of this comm");
    refused(put(data, 1, 0, elsewhere[0], 0, 0), "no window of this comm");
    refused(put(data, 1, 0, window, 1, 1), "sigIdx is 1");
    refused(raw!(allfoldGet(data, 13, UINT64, 0, window, 0, comm, stream)), "104 bytes at byte 0");
    refused(raw!(ncclSignal(-1, 0, 0, 0, comm, stream)), "peer is -1");
    refused(raw!(ncclSignal(0, 0, 1, 0, comm, stream)), "ctx is 1");
    refused(raw!(ncclSignal(0, 0, 0, 2, comm, stream)), "flags is 2");
    refused(raw!(ncclWaitSignal(1, null(), comm, stream)), "signalDescs is null");
    refused(wait(0, 0), "opCnt is 0");
    refused(wait(1, 2), "peer is 2");
    let late = LIBRARY.group(|| member.await_signals([0], 1).and_then(|()| member.signal(1)));
    ensure!(late.err().context("a failure")?.to_string().contains("end the group after the wait"));

    world.check_all_reduce(&plain)?;
    assert_eq!(member.site.read(member.own_part(), 0, 100)?, [7; 100]);
    plain.destroy().and(other.destroy())
}

/// Rank 0 puts to rank 2, and signals rank 1 in the same group. Rank 1 then gets the last of that, which is the last to arrive.
fn a_signal_follows_all_accesses(world: &mut World) -> Result<()> {
    let (plain, bytes) = (world.connect()?, world.scaled(8 << 20));
    let (team, windows) = in_a_window(&plain, bytes)?;
    let member @ &Member { comm, rank, ref site, .. } = &team.members[0];
    let own = member.own_part().at(0).cast();
    for turn in 1..=4 {
        if rank == 0 {
            site.write(member.own_part(), 0, &vec![turn; bytes])?;
            LIBRARY.group(|| {
                ok!(allfoldPut(own, bytes, UINT8, 2, windows[0], 0, comm, site.stream()));
                member.signal(1)
            })?;
        } else if rank == 1 {
            member.await_signals([0], 1)?;
            ok!(allfoldGet(own, 1, UINT8, 2, windows[0], bytes - 1, comm, site.stream()));
            assert_eq!(site.read(member.own_part(), 0, 1)?, [turn]);
        }
        site.synchronize().and(world.worker.barrier())?;
    }
    plain.destroy()
}

/// Rank 1 gets from rank 0, before and after that has done `something`.
fn get_after(world: &mut World, something: fn(&Team, *mut c_void) -> Result<()>, words: &str) -> Result<()> {
    let (team, windows) = in_a_window(&world.connect()?, 8)?;
    let member @ &Member { comm, rank, ref site, .. } = &team.members[0];
    let get =
        || raw!(allfoldGet(member.own_part().at(0).cast(), 8, UINT8, 0, windows[0], 0, comm, site.stream()));
    ensure!(rank == 0 || get() == code::SUCCESS);
    site.synchronize().and(world.worker.barrier())?;
    (rank == 0).then(|| something(&team, windows[0])).transpose()?;
    world.worker.barrier()?;
    if rank == 1 {
        get();
        team.await_error(code::REMOTE, words)?;
        ok!(ncclCommAbort(comm));
    }
    world.worker.barrier()
}

pub fn a_target_that_has_left_is_named(world: &mut World) -> Result<()> {
    get_after(
        world,
        |team, _| Ok(ok!(ncclCommDestroy(team.members[0].comm))),
        "has aborted or left, so rank 1 cannot reach",
    )
}

fn a_window_that_is_gone_is_named(world: &mut World) -> Result<()> {
    let deregister = |team: &Team, window| Ok(ok!(ncclCommWindowDeregister(team.members[0].comm, window)));
    get_after(world, deregister, "call of rank 1: the window has been deregistered here")
}

/// For ranks on different hosts of a net plugin.
pub fn are_refused(world: &mut World) -> Result<()> {
    let team = world.connect()?;
    let Member { comm, rank, ref site, .. } = team.members[0];
    ensure!(!has_one_sided_calls(comm)?, "hostRmaSupport promises puts to every rank");
    assert_fails(
        raw!(ncclSignal((rank == 0).into(), 0, 0, 0, comm, site.stream())),
        code::ARGUMENT,
        "a net plugin",
    );
    team.destroy()
}

/// Every rank puts its number to each rank, and a collective runs on the window. Then rank 0 aborts.
fn windows_of_several_hosts(world: &mut World) -> Result<()> {
    let (plain, ranks, bytes) = (world.connect()?, world.ranks, world.scaled(1 << 20));
    let (team, windows) = in_a_window(&plain, 4 * bytes)?;
    let of_processes =
        world.worker.bootstrap.all_gather(vec![std::env::var("NCCL_HOSTID")?; team.members.len()])?;
    let hosts = of_processes.concat();
    let allocate = |member: &Member| {
        let number = member.site.allocate(2)?;
        member.site.write(member.own_part(), 0, &vec![0; ranks])?;
        member.site.write(&number, 0, &[member.rank as u8 + 1, 0]).map(|()| number)
    };
    let numbers = team.members.iter().map(allocate).collect::<Result<Vec<_>>>()?;
    let put = |at: usize, peer: usize| {
        let Member { comm, rank, ref site, .. } = team.members[at];
        raw!(allfoldPut(
            numbers[at].at(0).cast(),
            1,
            UINT8,
            peer as c_int,
            windows[at],
            rank,
            comm,
            site.stream()
        ))
    };
    world.worker.barrier()?;
    for (at, &Member { comm, rank, ref site, .. }) in team.members.iter().enumerate() {
        for peer in 0..ranks {
            assert_eq!(put(at, peer), code::SUCCESS);
            ok!(allfoldGet(
                numbers[at].at(1).cast(),
                1,
                UINT8,
                peer as c_int,
                windows[at],
                rank,
                comm,
                site.stream()
            ));
            assert_eq!(site.read(&numbers[at], 1, 1)?, [rank as u8 + 1]);
            site.write(&numbers[at], 1, &[0])?;
        }
    }
    world.worker.barrier()?;
    for member in &team.members {
        assert_eq!(member.site.read(member.own_part(), 0, ranks)?, Vec::from_iter(1..=ranks as u8));
    }
    world.check(&team, &[team.case(Operation::ALL_REDUCE, bytes / 4)])?;
    world.worker.barrier()?;

    // The guards of the host's last rank, whose number is not its place in the host, keep it out.
    let (first, writer) = (&team.members[0], hosts.iter().rposition(|host| *host == hosts[0]));
    if first.rank == 0 {
        ok!(ncclCommAbort(first.comm));
        first.site.write(first.own_part(), 0, &vec![0; ranks])?;
    }
    world.worker.barrier()?;
    if let Some(at) = team.members.iter().position(|member| Some(member.rank) == writer) {
        put(at, 0);
        let mut state = code::SUCCESS;
        while state == code::SUCCESS {
            std::thread::sleep(std::time::Duration::from_millis(5));
            ok!(ncclCommGetAsyncError(team.members[at].comm, &raw mut state));
        }
    }
    world.worker.barrier()?;
    for member in team.members.iter().filter(|member| member.rank != 0) {
        ok!(ncclCommAbort(member.comm));
    }
    ensure!(
        first.rank != 0 || first.site.read(first.own_part(), 0, ranks)? == vec![0; ranks],
        "a put has arrived"
    );
    Ok(())
}
