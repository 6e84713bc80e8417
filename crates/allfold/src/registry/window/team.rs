//! The ranks that map each other's parts of a window: those of one domain. It also lays their parts out in addresses.
//!
//! A kernel finds a peer's part at `base + rank * pitch`, with no table. Only the addresses from the team's first rank to
//! its last are reserved, so the range grows with the host, and not with the job.

/// NCCL's device code takes the distance between the parts of successive ranks in this unit.
const PITCH_UNIT: u64 = 1 << 32;
/// Likewise for a window's offset among the multicast addresses.
pub const MULTICAST_UNIT: u64 = 4096;
/// The most ranks that a range has room for if those of other hosts lie between the team's. A large job whose ranks are
/// dealt to the hosts in turn has no windows. NCCL maps no peer there either.
const MAX_SPAN: usize = 128;

#[derive(Debug)]
pub struct Team {
    rank: usize,
    /// Ascending.
    ranks: Vec<usize>,
    /// The size of the largest team.
    largest: usize,
    /// NCCL's LSA teams are runs of successive ranks on one host, which all have this length.
    lsa_size: usize,
    is_everyone: bool,
    /// Whether it spans hosts, so that its ranks pass fabric handles in place of descriptors.
    pub by_fabric: bool,
}

/// Where a team's allocations lie in a range of addresses.
#[derive(Clone, Copy)]
pub struct Spacing {
    first: usize,
    pub pitch: u64,
    /// Of the whole range.
    pub bytes: u64,
}

impl Spacing {
    pub fn offset(self, rank: usize) -> u64 {
        (rank - self.first) as u64 * self.pitch
    }

    /// Where rank 0's allocation would lie, for a range that starts at `start`. It may wrap.
    pub fn base(self, start: u64) -> u64 {
        start.wrapping_sub(self.first as u64 * self.pitch)
    }
}

impl Team {
    /// `hosts` has each rank's, and `can_map` tells of two ranks of one host. The error says why there can be no windows,
    /// and all ranks get the same.
    pub fn of(
        rank: usize,
        hosts: &[usize],
        can_map: impl Fn(usize, usize) -> bool,
    ) -> Result<Self, &'static str> {
        let mut teams = vec![Vec::new(); hosts.iter().fold(0, |most, &host| host.max(most)) + 1];
        hosts.iter().enumerate().for_each(|(rank, &host)| teams[host].push(rank));
        let is_linked =
            |team: &Vec<usize>| (0..team.len()).all(|at| team[..at].iter().all(|&b| can_map(team[at], b)));
        let largest = teams.iter().map(Vec::len).fold(0, usize::max);
        if !teams.iter().all(is_linked) {
            return Err(
                "the ranks of each host must all be on its CPU, or all on GPUs with P2P between them",
            );
        } else if teams.iter().any(|team| span(team) > MAX_SPAN.max(team.len())) {
            return Err("the numbers of a host's ranks are too far apart: give each host successive ranks");
        }
        let lsa_size = hosts.chunk_by(|a, b| a == b).map(<[_]>::len).fold(0, gcd);
        Ok(Self {
            rank,
            is_everyone: teams.len() == 1,
            ranks: teams.swap_remove(hosts[rank]),
            largest,
            lsa_size,
            by_fabric: false,
        })
    }

    pub fn by_fabric(self, by_fabric: bool) -> Self {
        Self { by_fabric, ..self }
    }

    /// The one whose team it is.
    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn ranks(&self) -> &[usize] {
        &self.ranks
    }

    /// Whether it has all ranks of the communicator.
    pub fn is_everyone(&self) -> bool {
        self.is_everyone
    }

    /// A rank's index in the team, if it belongs to it.
    pub fn place(&self, rank: usize) -> Option<usize> {
        self.ranks.binary_search(&rank).ok()
    }

    /// In each turn one rank of every team hands out its allocation.
    pub fn turns(&self) -> usize {
        self.largest
    }

    /// Those who pass a descriptor: the team with the rank whose turn it is in front, or nobody if all have had theirs.
    pub fn starting_with(&self, turn: usize) -> Vec<usize> {
        if turn < self.ranks.len() && !self.by_fabric {
            [&self.ranks[turn..], &self.ranks[..turn]].concat()
        } else {
            Vec::new()
        }
    }

    /// For allocations of at most `bytes`.
    pub fn spacing(&self, bytes: u64) -> Spacing {
        let pitch = bytes.next_multiple_of(PITCH_UNIT);
        Spacing { first: self.ranks[0], pitch, bytes: span(&self.ranks) as u64 * pitch }
    }

    /// The size of its LSA team.
    pub fn lsa_size(&self) -> usize {
        self.lsa_size
    }

    /// For each of so many ranks, how far its part lies beyond the first of this rank's LSA team, in NCCL's unit.
    pub fn distances(&self, spacing: Spacing, ranks: usize) -> Vec<i32> {
        const UNREACHABLE: i32 = i32::MIN;
        let (first, units) = (self.rank / self.lsa_size * self.lsa_size, (spacing.pitch / PITCH_UNIT) as i32);
        (0..ranks)
            .map(|rank| self.place(rank).map_or(UNREACHABLE, |_| (rank as i32 - first as i32) * units))
            .collect()
    }

    /// The first words of NCCL's description of a window: a host address, the buffer of the first rank of this one's LSA
    /// team, this rank's numbers in that team and in the communicator, the pitch, and the buffer's offset among the multicast addresses. `first_buffer` is that of the first
    /// rank of the host. NCCL takes all buffers to lie in their allocations as this rank's does.
    pub fn describe(&self, spacing: Spacing, first_buffer: u64, multicast_offset: u64) -> [u64; 4] {
        let lsa_rank = self.rank % self.lsa_size;
        let numbers = lsa_rank as u64 | (self.rank as u64) << 32;
        [
            0,
            first_buffer + spacing.offset(self.rank - lsa_rank),
            numbers,
            (spacing.pitch / PITCH_UNIT) | (multicast_offset / MULTICAST_UNIT) << 32,
        ]
    }
}

fn span(ranks: &[usize]) -> usize {
    ranks[ranks.len() - 1] - ranks[0] + 1
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PAGE: u64 = 2 << 20;
    const GIB: u64 = 1 << 30;

    fn team(rank: usize, hosts: impl IntoIterator<Item = usize>) -> Result<Team, &'static str> {
        Team::of(rank, &Vec::from_iter(hosts), |_, _| true)
    }

    #[test]
    fn parts_lie_apart_at_the_base_and_pitch_in_a_range_that_does_not_grow_with_the_job() {
        let placements: [fn(usize) -> usize; 2] = [|rank| rank / 8, |rank| rank % 2 + rank / 16 * 2];
        for (host_of, rank) in placements.into_iter().flat_map(|it| [(it, 0), (it, 9001), (it, 16383)]) {
            let (team, start, size) = (team(rank, (0..16384).map(host_of)).unwrap(), 1 << 40, 3 * GIB + PAGE);
            let spacing = team.spacing(size);
            assert!(team.ranks().len() == 8 && spacing.bytes <= 16 * PITCH_UNIT, "{team:?}");
            let address = |&rank: &usize| spacing.base(start).wrapping_add(rank as u64 * spacing.pitch);
            let starts: Vec<_> = team.ranks().iter().map(address).chain([start + spacing.bytes]).collect();
            assert_eq!(starts[0], start);
            assert!(starts.windows(2).all(|it| it[0] + size <= it[1] && it[0] % PAGE == 0), "{starts:x?}");
        }
    }

    #[test]
    fn nccl_s_device_code_finds_the_ranks_of_its_lsa_team() {
        // With the length of the teams.
        for (hosts, size) in
            [(&[0; 3][..], 3), (&[0, 0, 0, 0, 1, 1], 2), (&[0, 0, 1, 1, 0, 0], 2), (&[0, 1, 0, 1], 1)]
        {
            for rank in 0..hosts.len() {
                let team = team(rank, hosts.iter().copied()).unwrap();
                let spacing = team.spacing(PAGE);
                let [_, base, numbers, stride] = team.describe(spacing, GIB, 0);
                assert_eq!([numbers as u32, (numbers >> 32) as u32], [rank % size, rank].map(|it| it as u32));
                for (lsa_rank, peer) in (rank / size * size..).take(size).enumerate() {
                    assert_eq!(base + ((lsa_rank as u64 * stride) << 32), GIB + spacing.offset(peer));
                }
                for (peer, distance) in team.distances(spacing, hosts.len()).into_iter().enumerate() {
                    let found =
                        (distance != i32::MIN).then(|| base.wrapping_add_signed(i64::from(distance) << 32));
                    assert_eq!(found, (hosts[peer] == hosts[rank]).then(|| GIB + spacing.offset(peer)));
                }
            }
        }
    }

    #[test]
    fn one_host_that_cannot_have_windows_decides_for_all() {
        let without_p2p = Team::of(0, &[0, 0, 1, 1], |a, _| a < 2);
        assert!(without_p2p.unwrap_err().contains("with P2P"));
        assert!(team(5, (0..400).map(|rank| rank % 50)).unwrap_err().contains("too far apart"));
        assert!(team(0, [0]).unwrap().is_everyone() && !team(2, [0, 0, 1]).unwrap().is_everyone());
    }
}
