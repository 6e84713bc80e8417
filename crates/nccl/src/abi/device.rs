//! The structs of the device API, in each layout from NCCL 2.28 on. The program's kernels read them as its own headers have them.

use std::ffi::c_int;

use super::boundary::{Failure, Result, code};
use super::types::{Header, VERSION};

/// A handle of a resource is its offset in this unit.
const RESOURCE_UNIT: usize = 128;
/// So that a list that leads in a circle is refused.
const MAX_REQUIREMENTS: usize = 1 << 16;

/// A `ncclTeam_t`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
pub struct Team {
    pub size: c_int,
    pub rank: c_int,
    pub stride: c_int,
}

impl Team {
    /// Its own number for a rank of another of the caller's teams. It must have a stride of 1.
    pub fn translate(self, other: Self, rank: c_int) -> c_int {
        self.rank.wrapping_add(rank.wrapping_sub(other.rank).wrapping_mul(other.stride))
    }
}

/// The start of a `ncclDevResourceRequirements_t`, which is all that 2.28.3 has. Two counts for GIN follow.
#[repr(C)]
pub struct Resource {
    pub next: *const Resource,
    pub bytes: usize,
    pub alignment: usize,
    pub handle: *mut u32,
}

/// A `ncclTeamRequirements_t`.
#[repr(C)]
pub struct TeamRequirement {
    pub next: *const TeamRequirement,
    pub team: Team,
    pub multimem: u8,
    pub handle: *mut u64,
}

/// Where things lie in a `ncclDevComm_t`, and in a `ncclDevCommRequirements_t` from its first list on.
#[derive(Clone, Copy)]
pub struct DeviceLayout {
    /// The first release that has it.
    pub since: u32,
    pub bytes: usize,
    /// Of the rank. A magic number and the release come before it, if there is room.
    pub rank: usize,
    /// Of the copies of the resource window's base and pitch.
    pub base: usize,
    pub pitch: usize,
    /// Of the multicast base, which the handle of the LSA barriers follows.
    pub multimem: usize,
    pub abort_flag: Option<usize>,
    /// Where there is none, the barriers of `barrierCount` are the LSA barriers.
    pub hybrid_barrier: Option<usize>,
    /// The counts of LSA barriers and of the others.
    pub barrier_counts: (usize, Option<usize>),
    /// The offset and size of each field that asks for GIN or CFT unless it is 0.
    pub unmet: &'static [(usize, usize)],
}

/// The fourth is the count of rail barriers. Before 2.29.7 NCCL takes that on one host with no GIN, and PyTorch 2.11 sets it.
const UNMET: [(usize, usize); 8] = [(40, 1), (48, 4), (52, 4), (28, 4), (56, 4), (72, 4), (92, 4), (96, 4)];
/// From 2.31 on, likewise of the flag with which code that is compiled at run time asks for the newest layout.
pub const USES_RUNTIME_VERSION: usize = 88;

/// Oldest first.
pub const DEVICE_LAYOUTS: [DeviceLayout; 5] = {
    let first = DeviceLayout {
        since: 22800,
        bytes: 88,
        rank: 0,
        base: 48,
        pitch: 64,
        multimem: 72,
        abort_flag: None,
        hybrid_barrier: None,
        barrier_counts: (20, None),
        unmet: &[],
    };
    let with_gin = DeviceLayout {
        since: 22807,
        bytes: 200,
        multimem: 112,
        barrier_counts: (24, Some(20)),
        unmet: UNMET.split_at(3).0,
        ..first
    };
    [
        first,
        with_gin,
        DeviceLayout {
            since: 22905,
            bytes: 224,
            abort_flag: Some(216),
            unmet: UNMET.split_at(5).0,
            ..with_gin
        },
        DeviceLayout {
            since: 23000,
            bytes: 240,
            rank: 8,
            base: 56,
            pitch: 72,
            multimem: 120,
            abort_flag: Some(208),
            hybrid_barrier: Some(216),
            unmet: UNMET.split_at(6).0,
            ..with_gin
        },
        DeviceLayout {
            since: 23100,
            bytes: 248,
            rank: 8,
            base: 48,
            pitch: 56,
            multimem: 72,
            abort_flag: Some(168),
            hybrid_barrier: Some(176),
            unmet: &UNMET,
            ..with_gin
        },
    ]
};

impl DeviceLayout {
    pub const NEWEST: Self = DEVICE_LAYOUTS[DEVICE_LAYOUTS.len() - 1];

    pub fn of(version: u32) -> Option<Self> {
        DEVICE_LAYOUTS.into_iter().rfind(|it| it.since <= version).filter(|_| version <= VERSION as u32)
    }

    /// The `ncclWindow_t` of a device communicator's resources.
    ///
    /// # Safety
    /// It must be one of any layout.
    pub unsafe fn resource_window(comm: *const u8) -> usize {
        // SAFETY: the caller vouches for the struct, and no rank is the magic number.
        unsafe {
            comm.add(if comm.cast::<u32>().read() == Header::MAGIC { 40 } else { 32 }).cast::<usize>().read()
        }
    }
}

pub fn barrier_bytes(barriers: usize, ranks: usize) -> usize {
    barriers * (3 + ranks) * size_of::<u32>()
}

/// What a device communicator is asked to have.
pub struct Requirements {
    layout: DeviceLayout,
    version: u32,
    /// Of all its resources.
    pub bytes: usize,
    /// The multicast base, if it is asked for.
    pub multimem: Option<u64>,
    /// The handle and the count of its LSA barriers, and of the others.
    barriers: [[u32; 2]; 2],
}

/// What it gets.
pub struct Provision {
    pub rank: usize,
    pub ranks: usize,
    pub table: u64,
    pub abort_flag: u64,
    /// The `ncclWindow_t` of its resources, and the first words there.
    pub window: (usize, [u64; 4]),
}

/// # Safety
/// The nodes must be valid.
unsafe fn nodes<'a, T>(first: *const T, next: fn(&T) -> *const T) -> Result<Vec<&'a T>> {
    // SAFETY: the caller vouches for the nodes.
    let all = std::iter::successors(unsafe { first.as_ref() }, |it| unsafe { next(it).as_ref() });
    let all = Vec::from_iter(all.take(MAX_REQUIREMENTS + 1));
    require!(
        all.len() <= MAX_REQUIREMENTS,
        ARGUMENT,
        "a list of reqs has over {MAX_REQUIREMENTS} entries, or no end"
    );
    Ok(all)
}

impl Requirements {
    /// Also fills in the handles that its lists point to. Those of 2.28 do not tell their release, so for them the release of the
    /// communicator's config counts. `all` is the team of all ranks.
    ///
    /// # Safety
    /// `reqs` must be a `ncclDevCommRequirements_t`.
    pub unsafe fn read(
        reqs: *const u8,
        config_version: Option<u32>,
        all: Team,
        multicast_base: Option<u64>,
    ) -> Result<Self> {
        const FIRST_WITH_HEADER: u32 = 22900;
        let unmet = || Failure::new(code::ARGUMENT, "reqs asks for GIN or CFT, which allfold lacks");
        // SAFETY: the caller vouches for the struct, and only fields of its release are read.
        unsafe {
            let header = reqs.cast::<Header>().read();
            let (version, start) = match config_version.filter(|&it| it < FIRST_WITH_HEADER) {
                _ if header.magic == Header::MAGIC => (header.version, reqs.add(size_of::<Header>())),
                Some(version) => (version, reqs),
                None => {
                    return Err(Failure::new(
                        code::USAGE,
                        "reqs was not set up with NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER. A program for NCCL 2.28 must give its communicator a config, which tells the release",
                    ));
                }
            };
            let unknown = || {
                Failure::new(
                    code::USAGE,
                    format!(
                        "the program is compiled for NCCL {version}, but allfold has the device API of 22800 to {VERSION}"
                    ),
                )
            };
            let given = DeviceLayout::of(version).ok_or_else(unknown)?;
            let is_set = |&(at, bytes): &(usize, usize)| (at..at + bytes).any(|at| start.add(at).read() != 0);
            if given.unmet.iter().any(is_set) {
                return Err(unmet());
            }
            let is_current = given.since == DeviceLayout::NEWEST.since && is_set(&(USES_RUNTIME_VERSION, 1));
            let version = if is_current { VERSION as u32 } else { version };
            let mut read =
                Self { layout: given, version, bytes: 0, multimem: None, barriers: Default::default() };

            let count = |at: usize| start.add(at).cast::<c_int>().read();
            let (lsa, others) = (count(given.barrier_counts.0), given.barrier_counts.1.map_or(0, count));
            require!(lsa >= 0 && others >= 0, ARGUMENT, "reqs has a negative count of barriers");
            let counts = if given.hybrid_barrier.is_some() { [lsa, others] } else { [lsa.max(others), 0] };
            for (at, count) in counts.into_iter().enumerate() {
                read.barriers[at] =
                    [read.place(barrier_bytes(count as usize, all.size as usize), 1)?, count as u32];
            }

            for resource in nodes(start.cast::<*const Resource>().read(), |it| it.next)? {
                // Only the caller can have made one with no buffer, and so has set its counts for GIN.
                let has_counts = resource.handle.is_null() && resource.bytes == 0 && !given.unmet.is_empty();
                if has_counts && std::ptr::from_ref(resource).add(1).cast::<u64>().read() != 0 {
                    return Err(unmet());
                }
                let handle = read.place(resource.bytes, resource.alignment)?;
                resource.handle.as_mut().into_iter().for_each(|it| *it = handle);
            }

            let teams = nodes(start.add(8).cast::<*const TeamRequirement>().read(), |it| it.next)?;
            let teams = Vec::from_iter(teams.into_iter().filter(|it| it.multimem != 0));
            if is_set(&(16, 1)) || !teams.is_empty() {
                require!(
                    multicast_base.is_some(),
                    ARGUMENT,
                    "reqs asks for multimem, which needs NVLS: see NCCL_NVLS_ENABLE"
                );
                require!(
                    teams.iter().all(|it| it.team == all),
                    ARGUMENT,
                    "reqs asks for multimem in a team that is not the LSA team"
                );
                read.multimem = multicast_base;
                teams
                    .iter()
                    .filter_map(|it| it.handle.as_mut())
                    .for_each(|it| *it = multicast_base.unwrap_or(0));
            }
            Ok(read)
        }
    }

    /// Gives the handle of a new resource.
    fn place(&mut self, bytes: usize, alignment: usize) -> Result<u32> {
        let start = self
            .bytes
            .checked_next_multiple_of(alignment.max(1))
            .and_then(|it| it.checked_next_multiple_of(RESOURCE_UNIT));
        let end =
            start.and_then(|it| it.checked_add(bytes)).filter(|end| end / RESOURCE_UNIT < u32::MAX as usize);
        self.bytes = end.ok_or_else(|| Failure::new(code::ARGUMENT, "reqs asks for over 512 GiB"))?;
        Ok(((self.bytes - bytes) / RESOURCE_UNIT) as u32)
    }

    /// The bytes of the `ncclDevComm_t`.
    pub fn meet(
        &self,
        Provision { rank, ranks, table, abort_flag, window: (window, words) }: Provision,
    ) -> Vec<u8> {
        let (layout, mut bytes) = (self.layout, vec![0; self.layout.bytes]);
        let mut put = |at: usize, value: &[u8]| bytes[at..][..value.len()].copy_from_slice(value);
        let halves = |values: &[u32]| Vec::from_iter(values.iter().flat_map(|it| it.to_ne_bytes()));
        // 2^32 over the size, which for 1 wraps to 0.
        let [rank, ranks, reciprocal] = [rank as u32, ranks as u32, ((1u64 << 32) / ranks as u64) as u32];
        put(0, &halves(&[Header::MAGIC, self.version]));
        // All ranks are one LSA team.
        put(layout.rank, &halves(&[rank, ranks, reciprocal].repeat(2)));
        put(layout.rank + 24, &table.to_ne_bytes());
        put(layout.rank + 32, &window.to_ne_bytes());
        put(layout.base, &words[1].to_ne_bytes());
        put(layout.pitch, &words[3].to_ne_bytes());
        put(layout.multimem, &self.multimem.unwrap_or(0).to_ne_bytes());
        put(layout.multimem + 8, &halves(&self.barriers[0]));
        layout.abort_flag.inspect(|&at| put(at, &abort_flag.to_ne_bytes()));
        layout.hybrid_barrier.inspect(|&at| put(at, &halves(&self.barriers[1])));
        bytes
    }
}
