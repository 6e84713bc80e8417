//! The host's side of the device API. The scenarios follow the pointers that a kernel would; tests/clients/device_api.cu has kernels.

use std::ffi::{c_int, c_void};
use std::ptr::{null, null_mut};

use allfold_harness::Buffer;
use anyhow::{Result, ensure};
use nccl::code::{ARGUMENT, USAGE};
use nccl::{DEVICE_LAYOUTS, DeviceLayout, Resource, TeamRequirement};

use crate::catalogue::{Catalogue, ONE_GPU, SHARED_MEMORY, TWO_BY_TWO};
use crate::scenario::{Network, one_thread, processes};
use crate::windows::in_a_window;
use crate::world::{LIBRARY, Member, Team, World, assert_fails, default_config};
use crate::{ok, raw};

const MAGIC: u32 = 0xcafe_beef;
const FIRST_WITH_HEADER: u32 = 22900;
const WINDOW_BYTES: usize = 1 << 16;

impl Catalogue {
    pub fn for_device_api(&mut self) {
        self.add("device_api", processes(3), every_layout);
        self.add("device_api", one_thread(2), every_layout).with(&[ONE_GPU]);
        self.add("device_api_refusals", processes(2), refusals);
        self.add("device_api_is_absent", processes(2), is_absent).with(&[SHARED_MEMORY]);
        self.add("device_api_is_absent", processes(4), is_absent).across(Network::Loopback, TWO_BY_TWO);
    }
}

/// A struct of NCCL's, as bytes.
#[derive(Clone)]
#[repr(align(8))]
struct Fields([u8; 256]);

impl Fields {
    const UNWRITTEN: Self = Self([0xee; 256]);

    fn with_header(bytes: usize, version: u32) -> Self {
        Self([0; 256]).with(0, bytes).with(8, [MAGIC, version])
    }

    fn with<T: Copy>(mut self, at: usize, value: T) -> Self {
        // SAFETY: the slice has room for it.
        unsafe { self.0[at..][..size_of::<T>()].as_mut_ptr().cast::<T>().write_unaligned(value) };
        self
    }

    fn get<T: Copy>(&self, at: usize) -> T {
        // SAFETY: as above, and the tests read only integers.
        unsafe { self.0[at..][..size_of::<T>()].as_ptr().cast::<T>().read_unaligned() }
    }
}

fn requirements() -> Fields {
    Fields::with_header(136, nccl::VERSION as u32)
}

/// Reads GPU memory at any address.
fn load(member: &Member, address: u64, bytes: usize) -> Result<Fields> {
    let mut fields = Fields::UNWRITTEN;
    fields.0[..bytes].copy_from_slice(&member.site.read(
        &Buffer::new(address, bytes, Box::new(())),
        0,
        bytes,
    )?);
    Ok(fields)
}

fn store(member: &Member, address: u64, byte: u8) -> Result<()> {
    member.site.write(&Buffer::new(address, 1, Box::new(())), 0, &[byte])
}

/// Gives each rank's `ncclDevComm_t`.
fn create(team: &Team, requirements: &Fields) -> Result<Vec<Fields>> {
    let mut comms = vec![Fields::UNWRITTEN; team.members.len()];
    LIBRARY.group(|| {
        let mut each = team.members.iter().zip(&mut comms);
        each.try_for_each(|(it, comm)| {
            Ok(ok!(ncclDevCommCreate(it.comm, requirements.0.as_ptr(), comm.0.as_mut_ptr())))
        })
    })?;
    Ok(comms)
}

/// Whether it has the device API and multimem, and the number of its LSA teams.
fn properties(member: &Member) -> Result<([u8; 2], c_int)> {
    let mut properties = Fields::with_header(152, nccl::VERSION as u32);
    ok!(ncclCommQueryProperties(member.comm, properties.0.as_mut_ptr().cast()));
    Ok((properties.get(32), properties.get(40)))
}

/// Its programs are compiled for a release.
fn connect(world: &mut World, version: u32) -> Result<Team> {
    let (id, ranks, mut comms) =
        (world.new_id()?, world.ranks as c_int, vec![nccl::Comm(0); world.own.len()]);
    let mut config = default_config();
    config[3] = version as c_int;
    world.each_in_a_group(&mut comms, |rank, comm| {
        Ok(ok!(ncclCommInitRankConfig(comm, ranks, id, rank as c_int, config.as_ptr().cast())))
    })?;
    world.team(&comms)
}

pub fn every_layout(world: &mut World) -> Result<()> {
    for layout in DEVICE_LAYOUTS {
        let team = connect(world, layout.since)?;
        let earlier = in_a_window(&team, WINDOW_BYTES)?;
        let comms = has_resources(world, &team, layout)?;
        // A block of the table holds 32.
        let later = if layout.since == DeviceLayout::NEWEST.since { 32 } else { 1 };
        let later = (0..later).map(|_| in_a_window(&team, WINDOW_BYTES)).collect::<Result<Vec<_>>>()?;
        for (pooled, windows) in [&earlier, &later[later.len() - 1]] {
            let tables = comms.iter().map(|it| it.get(layout.rank + 24));
            windows_are_indexed(world, pooled, windows, tables)?;
        }
        for (member, comm) in team.members.iter().zip(&comms) {
            let flag = || {
                layout
                    .abort_flag
                    .map(|at| Ok::<_, anyhow::Error>(load(member, comm.get(at), 4)?.get::<u32>(0)))
                    .transpose()
            };
            assert_eq!(flag()?.unwrap_or(0), 0);
            ok!(ncclCommRevoke(member.comm, 0));
            assert_eq!(flag()?.unwrap_or(1), 1);
            ok!(ncclDevCommDestroy(member.comm, comm.0.as_ptr()));
            assert_fails(raw!(ncclDevCommDestroy(member.comm, comm.0.as_ptr())), ARGUMENT, "is destroyed");
        }
        world.worker.barrier()?;
        team.destroy()?;
    }
    Ok(())
}

/// Asks for three barriers and an LL all-to-all. Each rank then stores its number in every rank's part of that.
fn has_resources(world: &mut World, team: &Team, layout: DeviceLayout) -> Result<Vec<Fields>> {
    let (mut exchange, mut resource) =
        ([0; 2], Resource { next: null(), bytes: 0, alignment: 0, handle: null_mut() });
    let slots = raw!(ncclLLA2ACalcSlots(5, 12));
    ok!(ncclLLA2ACreateRequirement(2, slots, &raw mut exchange, &raw mut resource));
    assert_eq!((exchange[1], resource.bytes), (10, 2 * 21 * 16));
    let (asked, start) = match layout.since {
        ..FIRST_WITH_HEADER => (Fields([0; 256]), 0),
        version => (Fields::with_header(136, version), 16),
    };
    // PyTorch 2.11 also asks for rail barriers, and never uses them.
    let asked = if layout.since == 22807 { asked.with(28, 32) } else { asked };
    let comms =
        create(team, &asked.with(start, &raw const resource).with(start + layout.barrier_counts.0, 3))?;

    let ranks = team.ranks as u32;
    let part = |comm: &Fields, rank: usize, handle: u32| {
        comm.get::<u64>(layout.base)
            + ((rank as u64 * u64::from(comm.get::<u32>(layout.pitch))) << 32)
            + 128 * u64::from(handle)
    };
    for (member, comm) in team.members.iter().zip(&comms) {
        let numbers = [member.rank as u32, ranks, ((1u64 << 32) / u64::from(ranks)) as u32];
        assert_eq!(comm.get::<[[u32; 3]; 2]>(layout.rank), [numbers; 2]);
        ensure!(
            comm.0[layout.bytes..] == Fields::UNWRITTEN.0[layout.bytes..],
            "it is written beyond its end"
        );
        let ([barriers, count], bytes) =
            (comm.get::<[u32; 2]>(layout.multimem + 8), 3 * (3 + team.ranks) * 4);
        ensure!(count == 3 && barriers as usize * 128 + bytes <= exchange[0] as usize * 128);
        ensure!(load(member, part(comm, member.rank, barriers), bytes)?.0[..bytes].iter().all(|&it| it == 0));
        for peer in 0..team.ranks {
            store(member, part(comm, peer, exchange[0]) + member.rank as u64, member.rank as u8 + 1)?;
        }
    }
    world.worker.barrier()?;
    for (member, comm) in team.members.iter().zip(&comms) {
        let stored = load(member, part(comm, member.rank, exchange[0]), team.ranks)?;
        assert_eq!(stored.0[..team.ranks], Vec::from_iter(1..=team.ranks as u8));
    }
    Ok(comms)
}

/// What `ncclFindWindow` does.
fn find(member: &Member, mut block: u64, address: u64) -> Result<u64> {
    while block != 0 {
        for entry in 0..32 {
            let [start, bytes, window] = load(member, block + 24 * entry, 24)?.get::<[u64; 3]>(0);
            if address.wrapping_sub(start) < bytes {
                return Ok(window);
            }
        }
        block = load(member, block + 24 * 32, 8)?.get(0);
    }
    Ok(0)
}

fn windows_are_indexed(
    world: &mut World,
    team: &Team,
    windows: &[*mut c_void],
    tables: impl Iterator<Item = u64>,
) -> Result<()> {
    const OFFSET: u64 = 77;
    let own = |member: &Member| member.pool.as_ref().expect("a pool").memory.at(OFFSET as usize) as u64;
    team.members.iter().try_for_each(|it| store(it, own(it), it.rank as u8 + 1))?;
    world.worker.barrier()?;
    for ((member, &window), table) in team.members.iter().zip(windows).zip(tables) {
        assert_eq!(find(member, table, own(member))?, window as u64);
        let all = nccl::Team { size: team.ranks as c_int, rank: member.rank as c_int, stride: 1 };
        assert_eq!([raw!(ncclTeamWorld(member.comm)), raw!(ncclTeamLsa(member.comm))], [all; 2]);
        assert_eq!(raw!(ncclTeamRail(member.comm)), nccl::Team { size: 1, rank: 0, stride: all.size });
        let described = load(member, window as u64, 104)?;
        let (base, pitch) = (described.get::<u64>(8), u64::from(described.get::<u32>(24)));
        for peer in 0..team.ranks as u64 {
            let (address, mut told) = (base + ((peer * pitch) << 32) + OFFSET, [null_mut(); 2]);
            assert_eq!(load(member, address, 1)?.0[0], peer as u8 + 1);
            assert_eq!(
                u64::from(load(member, described.get::<u64>(96) + 4 * peer, 4)?.get::<u32>(0)),
                peer * pitch
            );
            ok!(ncclGetPeerDevicePointer(window, OFFSET as usize, peer as c_int, &raw mut told[0]));
            ok!(ncclGetLsaDevicePointer(window, OFFSET as usize, peer as c_int, &raw mut told[1]));
            assert_eq!(told.map(|it| it as u64), [address; 2]);
            assert_eq!(raw!(ncclTeamRankToWorld(member.comm, all, peer as c_int)), peer as c_int);
        }
    }
    world.worker.barrier()
}

fn refusals(world: &mut World) -> Result<()> {
    let team = world.connect()?;
    let (member, (_pooled, windows)) = (&team.members[0], in_a_window(&team, WINDOW_BYTES)?);
    assert_eq!(properties(member)?, ([1, 0], 1));
    let mut circle = Resource { next: null(), bytes: 1, alignment: 1, handle: null_mut() };
    circle.next = &raw const circle;
    let huge = Resource { next: null(), bytes: usize::MAX, ..circle };
    let for_gin = DeviceLayout::NEWEST
        .unmet
        .iter()
        .map(|&(at, _)| (requirements().with(16 + at, 1u8), ARGUMENT, "GIN or CFT"));
    for (asked, code, words) in for_gin.chain([
        (requirements().with(32, 1u8), ARGUMENT, "NCCL_NVLS_ENABLE"),
        (requirements().with(40, -1), ARGUMENT, "negative"),
        (requirements().with(16, circle.next), ARGUMENT, "or no end"),
        (requirements().with(16, &raw const huge), ARGUMENT, "over 512 GiB"),
        (requirements().with(12, 99999), USAGE, "compiled for NCCL 99999"),
        (Fields([0; 256]), USAGE, "NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER"),
    ]) {
        let mut comm = Fields::UNWRITTEN;
        assert_fails(
            raw!(ncclDevCommCreate(member.comm, asked.0.as_ptr(), comm.0.as_mut_ptr())),
            code,
            words,
        );
    }
    let mut pointer = windows[0];
    assert_fails(
        raw!(ncclGetPeerDevicePointer(windows[0], 1 << 20, 0, &raw mut pointer)),
        ARGUMENT,
        "offset is",
    );
    assert_fails(raw!(ncclGetPeerDevicePointer(windows[0], 0, -1, &raw mut pointer)), ARGUMENT, "peer is -1");
    assert_fails(raw!(ncclGetLsaDevicePointer(windows[0], 0, 2, &raw mut pointer)), ARGUMENT, "lsaRank is 2");
    ok!(ncclGetLsaMultimemDevicePointer(windows[0], 0, &raw mut pointer));
    ensure!(pointer.is_null());
    // The communicator is still usable, and takes its device communicators with it.
    create(&team, &requirements())?;
    world.check_all_reduce(&team)?;
    team.destroy()
}

fn is_absent(world: &mut World) -> Result<()> {
    let team = world.connect()?;
    assert_eq!(properties(&team.members[0])?.0, [0, 0]);
    ensure!(
        create(&team, &requirements()).is_err_and(|it| it.to_string().contains("one host or NVLink domain"))
    );
    world.check_all_reduce(&team)?;
    team.destroy()
}

/// Every way to a window's multicast address gives the same, and each window has its own.
pub fn multimem(world: &mut World) -> Result<()> {
    let (team, layout) = (world.connect()?, DeviceLayout::NEWEST);
    let (member, mut handle) = (&team.members[0], 0);
    assert_eq!(properties(member)?, ([1, 1], 1));
    let lsa = TeamRequirement {
        next: null(),
        team: raw!(ncclTeamLsa(member.comm)),
        multimem: 1,
        handle: &raw mut handle,
    };
    let comm = create(&team, &requirements().with(24, &raw const lsa))?.remove(0);
    ensure!(handle != 0 && comm.get::<u64>(layout.multimem) == handle);
    let windows = [in_a_window(&team, WINDOW_BYTES)?, in_a_window(&team, WINDOW_BYTES)?];
    let mut offsets = std::collections::BTreeSet::from([0, comm.get::<u32>(layout.pitch + 4)]);
    for (_, window) in &windows {
        let (offset, mut told) = (load(member, window[0] as u64, 32)?.get::<u32>(28), [null_mut(); 2]);
        ok!(ncclGetLsaMultimemDevicePointer(window[0], 16, &raw mut told[0]));
        ok!(ncclGetMultimemDevicePointer(window[0], 16, handle, &raw mut told[1]));
        assert_eq!(told.map(|it| it as u64), [handle + 4096 * u64::from(offset) + 16; 2]);
        offsets.insert(offset);
    }
    assert_eq!(offsets.len(), 4);
    world.worker.barrier()?;
    team.destroy()
}
