//! A case laid out in memory, between guard bytes, for the ranks of one thread.

use std::ffi::c_int;
use std::ops::Range;

use allfold::Collective;
use allfold_harness::{Buffer, Case, Operation, Operator};
use anyhow::{Result, ensure};

use crate::ok;
use crate::world::{LIBRARY, Member, Team};

const GUARD: u8 = 0xc7;

#[derive(Clone, Copy, PartialEq)]
enum Layout {
    Any,
    Aligned,
    Alike,
}

/// An allocation and what it held before the call.
struct Region {
    buffer: Buffer,
    before: Vec<u8>,
}

struct Share {
    member: Member,
    /// The first holds the input and the last the output.
    regions: Vec<Region>,
    input: Range<usize>,
    output: Range<usize>,
    scalar: Option<Buffer>,
    /// Whether a buffer that the rank does not use is given as null.
    omits_unused: bool,
}

pub struct Staged {
    case: Case,
    shares: Vec<Share>,
}

impl Staged {
    /// Each rank draws its own alignments, and whether it works in place.
    pub fn new(team: &Team, case: Case) -> Result<Self> {
        Self::lay_out(team, case, Layout::Any)
    }

    /// Likewise, but every buffer starts at a whole vector.
    pub fn aligned(team: &Team, case: Case) -> Result<Self> {
        Self::lay_out(team, case, Layout::Aligned)
    }

    /// Likewise, and every rank's lie at the same places in memory of the same size.
    pub fn alike(team: &Team, case: Case) -> Result<Self> {
        Self::lay_out(team, case, Layout::Alike)
    }

    fn lay_out(team: &Team, case: Case, layout: Layout) -> Result<Self> {
        let shares =
            team.members.iter().map(|member| Share::new(member, &case, layout)).collect::<Result<_>>()?;
        let staged = Self { case, shares };
        staged.reset()?;
        Ok(staged)
    }

    /// Puts the buffers back as they were before the call.
    pub fn reset(&self) -> Result<()> {
        for Share { member, regions, .. } in &self.shares {
            regions.iter().try_for_each(|region| member.site.write(&region.buffer, 0, &region.before))?;
        }
        Ok(())
    }

    pub fn enqueue(&self) -> Result<()> {
        match &self.shares[..] {
            [share] => share.enqueue(&self.case),
            shares => LIBRARY.group(|| shares.iter().try_for_each(|share| share.enqueue(&self.case))),
        }
    }

    pub fn is_untouched(&self) -> Result<bool> {
        let mut regions =
            self.shares.iter().flat_map(|it| it.regions.iter().map(|region| (&it.member.site, region)));
        regions.try_fold(true, |all, (site, it)| {
            Ok(all && site.read(&it.buffer, 0, it.before.len())? == it.before)
        })
    }

    /// The output must be right, and every other byte unchanged.
    pub fn verify(&self) -> Result<()> {
        self.inspect(true)
    }

    /// For a call that has failed. The output may hold anything.
    pub fn verify_guards(&self) -> Result<()> {
        self.inspect(false)
    }

    fn inspect(&self, has_ended: bool) -> Result<()> {
        for Share { member, regions, output, .. } in &self.shares {
            let Member { rank, site, .. } = member;
            for (index, Region { buffer, before }) in regions.iter().enumerate() {
                let mut after = site.read(buffer, 0, before.len())?;
                if index == regions.len() - 1 {
                    let wrong = self.case.wrong(*rank, &after[output.clone()]);
                    ensure!(
                        wrong == 0 || !has_ended,
                        "{wrong} wrong elements on rank {rank} in {:?}",
                        self.case
                    );
                    after[output.clone()].copy_from_slice(&before[output.clone()]);
                }
                ensure!(after == *before, "rank {rank} wrote outside its output in {:?}", self.case);
            }
        }
        Ok(())
    }
}

impl Share {
    fn new(member: &Member, case: &Case, layout: Layout) -> Result<Self> {
        let Member { rank, ref site, .. } = *member;
        let mut random = fastrand::Rng::with_seed(
            case.seed ^ if layout == Layout::Alike { 0 } else { (rank as u64) << 40 },
        );
        let mut guard = || match random.u8(..4) {
            // The buffer touches the allocation's edge, where a memory checker sees stray reads too.
            0 => 0,
            // A single buffer that is not aligned would keep most calls from using their windows.
            1 if layout == Layout::Any && (member.pool.is_none() || random.u8(..16) == 0) => {
                256 + case.data_type.size() * random.usize(1..16)
            }
            _ => 256,
        };
        let guards = [[guard(), guard()], [guard(), guard()]];
        // Unlike NCCL, allfold also takes an all-to-all in place. It then makes copies, so that is rare in a pool.
        let swaps = case.operation == Operation::Collective(Collective::AllToAll);
        let all_to_all = (swaps && (member.pool.is_none() || random.u8(..8) == 0)).then_some((0, 0));
        let in_place = case.in_place_offsets(rank).or(all_to_all).filter(|_| random.u8(..3) == 0);

        let data = case.input(rank);
        let (from, to) = in_place
            .map_or((guards[0][0], guards[1][0]), |(from, to)| (guards[0][0] + from, guards[0][0] + to));
        let (input, output) = (from..from + data.len(), to..to + case.parts(rank).1 * case.part_bytes());
        let mut images = match in_place {
            Some(_) => vec![vec![GUARD; input.end.max(output.end) + guards[0][1]]],
            None => vec![vec![GUARD; input.end + guards[0][1]], vec![GUARD; output.end + guards[1][1]]],
        };
        if layout == Layout::Alike {
            images.iter_mut().for_each(|it| it.resize(2 * 256 + case.ranks * case.part_bytes(), GUARD));
        }
        images[0][input.clone()].copy_from_slice(&data);
        let region = |before: Vec<u8>| Ok(Region { buffer: member.allocate(before.len())?, before });
        let regions = images.into_iter().map(region).collect::<Result<_>>()?;

        let scalar =
            (case.operator == Operator::ScaledSum && random.bool()).then(|| site.allocate(8)).transpose()?;
        scalar.iter().try_for_each(|buffer| site.write(buffer, 0, &case.scalar(rank).to_le_bytes()))?;
        let omits_unused = layout != Layout::Alike && (case.seed + rank as u64).is_multiple_of(2);
        Ok(Self { member: member.clone(), regions, input, output, scalar, omits_unused })
    }

    fn enqueue(&self, case: &Case) -> Result<()> {
        let Member { comm, rank, .. } = self.member;
        let mut op = case.operator as c_int;
        if case.operator == Operator::ScaledSum {
            let bits = case.scalar(rank);
            let (scalar, residence) =
                self.scalar.as_ref().map_or(((&raw const bits).cast(), 1), |it| (it.at(0).cast_const(), 0));
            ok!(ncclRedOpCreatePreMulSum(
                &raw mut op,
                scalar.cast(),
                nccl::type_code(case.data_type),
                residence,
                comm
            ));
        }
        // A buffer that the rank does not use may be null. If it is not, it must stay as it is.
        let pointer = |region: &Region, range: &Range<usize>| {
            if range.is_empty() && self.omits_unused {
                std::ptr::null_mut()
            } else {
                region.buffer.at(range.start)
            }
        };
        let input = pointer(&self.regions[0], &self.input);
        let output = pointer(&self.regions[self.regions.len() - 1], &self.output);
        // SAFETY: the regions hold the case, and `verify` waits for the stream.
        unsafe { LIBRARY.call(case, op, self.member.endpoint(), input, output) }?;
        if case.operator == Operator::ScaledSum {
            ok!(ncclRedOpDestroy(op, comm));
        }
        Ok(())
    }
}
