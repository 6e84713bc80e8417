//! A bad argument gets NCCL's code and is named. Nothing is written, and the communicator stays usable.

use std::ffi::c_void;
use std::ptr::{null, null_mut};

use allfold_harness::Site;
use anyhow::{Context, Result};
use nccl::code::{ARGUMENT, SUCCESS, USAGE};
use nccl::{Comm, Id};

use crate::world::{LIBRARY, World, assert_fails, capture};
use crate::{ok, raw};

const FLOAT: i32 = 7;

pub fn calls(world: &mut World) -> Result<()> {
    let team = world.connect()?;
    let (comm, site) = (team.members[0].comm, &team.members[0].site);
    let (stream, before) = (site.stream(), (0..4096).map(|at| at as u8).collect::<Vec<_>>());
    let buffer = site.allocate(before.len())?;
    site.write(&buffer, 0, &before)?;
    let at = |offset| buffer.at(offset).cast::<c_void>();
    let (a, b) = (at(0), at(2048));

    let (scalar, mut scaled, mut gone) = (2f32, 0, 0);
    ok!(ncclRedOpCreatePreMulSum(&raw mut scaled, (&raw const scalar).cast(), FLOAT, 1, comm));
    ok!(ncclRedOpCreatePreMulSum(&raw mut gone, (&raw const scalar).cast(), FLOAT, 1, comm));
    ok!(ncclRedOpDestroy(gone, comm));

    let refused = |result, words| assert_fails(result, ARGUMENT, words);
    refused(raw!(ncclAllReduce(a, b, 8, FLOAT, 0, Comm(0), stream)), "ncclAllReduce: comm is null");
    refused(raw!(ncclAllReduce(a, b, 8, 12, 0, comm, stream)), "datatype is 12");
    refused(raw!(ncclAllGather(a, b, 0, -1, comm, stream)), "datatype is -1");
    refused(raw!(ncclAllReduce(a, b, 8, FLOAT, -1, comm, stream)), "op is -1");
    refused(raw!(ncclAllReduce(a, b, 8, FLOAT, gone, comm, stream)), "op is 6");
    refused(
        raw!(ncclAllReduce(a, b, 8, 2, scaled, comm, stream)),
        "op was made for F32, but datatype is I32",
    );
    refused(raw!(ncclRedOpDestroy(0, comm)), "op is 0");
    refused(raw!(ncclRedOpCreatePreMulSum(&raw mut gone, a, FLOAT, 2, comm)), "residence is 2");
    refused(raw!(ncclReduce(a, b, 8, FLOAT, 0, 2, comm, stream)), "root is 2, but the ranks are 0 to 1");
    refused(raw!(ncclBroadcast(a, b, 0, FLOAT, -1, comm, stream)), "root is -1");
    refused(raw!(ncclSend(a, 8, FLOAT, 2, comm, stream)), "peer is 2");
    refused(raw!(ncclRecv(a, 8, FLOAT, -3, comm, stream)), "peer is -3");
    refused(raw!(ncclAllReduce(null(), b, 8, FLOAT, 0, comm, stream)), "sendbuff is null");
    refused(raw!(ncclAllGather(a, null_mut(), 8, FLOAT, comm, stream)), "recvbuff is null");
    refused(raw!(ncclAllGather(a, b, 1 << 60, FLOAT, comm, stream)), "count is");
    refused(raw!(ncclAllReduce(a, at(28), 8, FLOAT, 0, comm, stream)), "sendbuff and recvbuff overlap");
    refused(raw!(ncclAlltoAll(at(32), a, 8, FLOAT, comm, stream)), "sendbuff and recvbuff overlap");
    // This is the other rank's place.
    refused(raw!(ncclAllGather(at(32 * (1 - world.own.start)), a, 8, FLOAT, comm, stream)), "overlap");
    if let Some(context) = site.context()
        && !context.device().reads_pageable_memory()?
    {
        refused(
            raw!(ncclAllReduce(before.as_ptr().cast(), b, 8, FLOAT, 0, comm, stream)),
            "GPU cannot reach it",
        );
    }

    ok!(ncclGroupStart());
    ok!(ncclAllReduce(a, b, 8, FLOAT, 0, comm, stream));
    refused(raw!(ncclSend(a, 8, FLOAT, 9, comm, stream)), "peer is 9");
    refused(raw!(ncclGroupEnd()), "the group was dropped");

    assert_eq!(site.read(&buffer, 0, before.len())?, before);
    world.check_all_reduce(&team)?;
    team.destroy()
}

pub fn handles_and_groups(world: &mut World) -> Result<()> {
    let (id, mut comm, mut count) = (world.new_id()?, Comm(1), 0);
    let refused = |result, words| assert_fails(result, ARGUMENT, words);
    refused(raw!(ncclCommInitRank(null_mut(), 1, id, 0)), "comm is null");
    refused(raw!(ncclCommInitRank(&raw mut comm, 0, id, 0)), "nranks is 0");
    refused(raw!(ncclCommInitRank(&raw mut comm, 131_073, id, 0)), "must be 1 to 131072");
    refused(raw!(ncclCommInitRank(&raw mut comm, 2, id, 2)), "rank is 2");
    refused(raw!(ncclCommInitRank(&raw mut comm, 1, Id([7; 128]), 0)), "unique id");
    refused(raw!(ncclCommInitAll(&raw mut comm, 0, null())), "ndev is 0");
    if world.sites[0].context().is_some() {
        refused(raw!(ncclCommInitAll(&raw mut comm, 1, [99].as_ptr())), "device is 99");
    }
    assert_eq!(comm, Comm(0));
    assert_eq!(
        [raw!(ncclCommDestroy(comm)), raw!(ncclCommAbort(comm)), raw!(ncclCommFinalize(comm))],
        [SUCCESS; 3]
    );

    let old = world.connect()?;
    let stale = old.members[0].comm;
    old.destroy()?;
    let team = world.connect()?;
    for comm in [stale, Comm(&raw const count as usize)] {
        refused(raw!(ncclCommCount(comm, &raw mut count)), "is destroyed, or is no communicator");
        refused(raw!(ncclCommDestroy(comm)), "is destroyed, or is no communicator");
    }

    let (at, buffer) = (team.members[0].endpoint(), team.members[0].site.allocate(64)?);
    refused(raw!(ncclCommCount(at.comm, null_mut())), "count is null");
    assert_fails(raw!(ncclGroupEnd()), USAGE, "no group is open");
    assert_fails(
        raw!(ncclSend(buffer.at(0).cast(), 8, 0, 0, at.comm, at.stream)),
        USAGE,
        "1 sends to itself and 0 receives",
    );
    ok!(ncclGroupStart());
    ok!(ncclSend(buffer.at(0).cast(), 8, 0, 0, at.comm, at.stream));
    ok!(ncclRecv(buffer.at(32).cast(), 9, 0, 0, at.comm, at.stream));
    assert_fails(raw!(ncclGroupEnd()), USAGE, "sends 8 bytes to itself, but receives 9");
    world.check_all_reduce(&team)?;
    team.destroy()
}

pub fn stream_of_another_device(world: &mut World) -> Result<()> {
    let team = world.connect()?;
    let (comm, other) = (team.members[0].comm, team.members[1].site.stream());
    let buffer = team.members[0].site.allocate(64)?;
    let result = raw!(ncclAllReduce(buffer.at(0).cast(), buffer.at(0).cast(), 8, FLOAT, 0, comm, other));
    assert_fails(result, ARGUMENT, "stream belongs to GPU 1, but the communicator is on GPU 0");
    world.check_all_reduce(&team)?;
    team.destroy()
}

pub fn buffer_of_another_device(world: &mut World) -> Result<()> {
    let (team, rank) = (world.connect()?, world.own.start);
    let (comm, site, other) = (team.members[0].comm, &team.members[0].site, Site::of_rank(1 - rank)?);
    let (near, far) = (site.allocate(64)?, other.allocate(64)?);
    let sum = |input: *mut u8| {
        raw!(ncclAllReduce(input.cast(), near.at(0).cast(), 8, FLOAT, 0, comm, site.stream()))
    };
    let words = format!("is on GPU {}, which GPU {rank} of the communicator cannot reach", 1 - rank);
    assert_fails(sum(far.at(0)), ARGUMENT, &words);
    capture(site, || {
        assert_fails(sum(far.at(0)), ARGUMENT, &words);
        Ok(())
    })?;

    let (own, peer) = site.context().zip(other.context()).context("two GPUs")?;
    if own.device().can_access(peer.device())? {
        let open = other.enter().and_then(|_entered| LIBRARY.allocate(64))?;
        LIBRARY.check(sum(open.at(0)))?;
        own.enable_peer_access(peer)?;
        LIBRARY.check(sum(far.at(0)))?;
        site.synchronize()?;
    }
    world.check_all_reduce(&team)?;
    team.destroy()
}
