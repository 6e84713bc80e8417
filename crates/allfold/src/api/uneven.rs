//! Collectives in which the ranks' parts differ in size, as the calls that they are made of.

use std::ops::Range;

use allfold_exec::DataType;
use allfold_plan::Collective;

use super::communicator::Communicator;
use crate::enqueue::call::Call;
use crate::error::{Result, ensure};

/// For each rank, the elements of a buffer that are its.
pub type Parts = Vec<Range<usize>>;

/// A buffer with no parts here holds this rank's elements alone.
#[allow(missing_docs)]
pub enum Uneven {
    AllGather(Parts),
    /// Those of the input, and of the output.
    AllToAll(Parts, Parts),
    /// With the root, whose parts alone count.
    Gather(usize, Parts),
    Scatter(usize, Parts),
    ReduceScatter(Parts),
    Barrier,
}

/// Parts that follow each other.
pub fn packed(counts: &[usize]) -> Parts {
    let next =
        |end: &mut usize, &count: &usize| Some(std::mem::replace(end, end.saturating_add(count))..*end);
    counts.iter().scan(0, next).collect()
}

impl Uneven {
    /// The elements that the input and the output must have, where the parts say so.
    pub(crate) fn lengths(&self, rank: usize, ranks: usize) -> Result<[Option<usize>; 2]> {
        let whole = |parts: &Parts| {
            ensure!(parts.len() == ranks, Argument, "there are {} counts for {ranks} ranks", parts.len());
            Ok(parts.iter().map(|part| part.end).max())
        };
        let own = |parts: &Parts| parts.get(rank).map(Range::len);
        Ok(match self {
            Self::AllGather(parts) => [own(parts), whole(parts)?],
            Self::AllToAll(sent, received) => [whole(sent)?, whole(received)?],
            Self::Gather(root, parts) if *root == rank => [own(parts), whole(parts)?],
            Self::Scatter(root, parts) if *root == rank => [whole(parts)?, own(parts)],
            Self::ReduceScatter(parts) => [whole(parts)?, own(parts)],
            Self::Gather(..) | Self::Scatter(..) | Self::Barrier => [None; 2],
        })
    }

    /// `own` has the elements of an input and of an output with no parts. An element is `width` of the type's.
    pub fn calls(
        &self,
        communicator: &Communicator,
        (input, output): (*const u8, *mut u8),
        own: [usize; 2],
        data_type: DataType,
        width: usize,
    ) -> Result<Vec<Call>> {
        let (rank, ranks) = (communicator.rank(), communicator.ranks());
        let most = isize::MAX as usize / (data_type.size() * width).max(1);
        let longest = self.lengths(rank, ranks)?.into_iter().flatten().fold(0, usize::max);
        ensure!(
            longest <= most,
            Argument,
            "a part ends at element {longest}, which is more than any memory holds"
        );
        if let Self::Gather(root, _) | Self::Scatter(root, _) = *self {
            // C callers pass signed numbers.
            ensure!(
                root < ranks,
                Argument,
                "root is {}, but the ranks are 0 to {}",
                root as isize,
                ranks - 1
            );
        }

        // A null buffer stays null, so that it is refused.
        let at = |buffer: *const u8, part: &Range<usize>| {
            if buffer.is_null() { buffer } else { buffer.wrapping_add(part.start * width * data_type.size()) }
        };
        let send = |(peer, part): (usize, &Range<usize>)| {
            Call::send(peer, at(input, part), part.len() * width, data_type)
        };
        let receive = |(peer, part): (usize, &Range<usize>)| {
            Call::receive(peer, at(output, part).cast_mut(), part.len() * width, data_type)
        };
        let sends = |parts: &Parts| parts.iter().enumerate().map(send).collect::<Vec<_>>();
        let receives = |parts: &Parts| parts.iter().enumerate().map(receive).collect::<Vec<_>>();
        let (from_each, none) = (|count| vec![0..count; ranks], Parts::new());
        let of_root = |root, parts| if rank == root { parts } else { &none };
        Ok(match self {
            Self::AllGather(parts) => [sends(&from_each(parts[rank].len())), receives(parts)].concat(),
            Self::AllToAll(sent, received) => [sends(sent), receives(received)].concat(),
            Self::Gather(root, parts) => {
                [vec![send((*root, &(0..own[0])))], receives(of_root(*root, parts))].concat()
            }
            Self::Scatter(root, parts) => {
                [sends(of_root(*root, parts)), vec![receive((*root, &(0..own[1])))]].concat()
            }
            Self::ReduceScatter(parts) => {
                let reduce = |(root, part)| {
                    Call::collective(
                        Collective::Reduce(root),
                        at(input, part),
                        output,
                        part.len() * width,
                        data_type,
                    )
                };
                parts.iter().enumerate().map(reduce).collect()
            }
            // A message to every rank would open a link to each.
            Self::Barrier if communicator.0.selector.is_sparse() => {
                let byte = communicator.0.runner.barrier_byte();
                vec![Call::collective(Collective::AllReduce, byte.cast_const(), byte, 1, DataType::U8)]
            }
            Self::Barrier => [sends(&from_each(0)), receives(&from_each(0))].concat(),
        })
    }
}
