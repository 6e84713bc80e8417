//! Turns a rank's puts, gets and signals to other hosts into the messages that [their proxies serve](allfold_transports::net::one_sided).

use allfold_exec::{Partition, Task};
use allfold_kernels::OpTag;
use allfold_transports::Direction;
use allfold_transports::net::one_sided::Request;

use super::member::Member;
use crate::op::work::{Operation, Work};

/// Messages to a peer and their replies, which must progress together.
pub(super) struct Exchange<'a> {
    pub peer: usize,
    pub tasks: [Task<'a>; 2],
}

/// Each round must end before the next begins. Within one, a peer's exchanges lie together and keep their order.
///
/// A signal tells that the group's puts and gets have ended. Only if all are puts to its own peer can it follow them on their link.
pub(super) fn rounds<'a>(member: &Member<'a>) -> [Vec<Exchange<'a>>; 2] {
    let (selector, mut rounds) = (&member.comm.selector, [Vec::new(), Vec::new()]);
    let remote = || {
        member
            .works
            .iter()
            .filter_map(|it| Some((it, it.operation.target().filter(|&it| selector.is_remote(it))?)))
    };
    let mut accesses =
        remote().map(|it| it.0.operation).filter(|it| matches!(it, Operation::Access(..))).peekable();
    let first = accesses.peek().copied();
    let are_alike = accesses.all(|it| Some(it) == first);
    for (work, peer) in remote() {
        let buffer =
            if work.operation == Operation::Access(peer, Direction::Send) { work.input } else { work.output };
        let task = |direction, partition, op_tag| {
            selector.access(peer, direction, partition).bind(&Work {
                input: buffer,
                output: buffer,
                op_tag,
                ..*work
            })
        };
        let exchange = |op_tag, requests, replies| Exchange {
            peer,
            tasks: [
                task(Direction::Send, requests, op_tag),
                task(Direction::Receive, replies, OpTag::default()),
            ],
        };
        let opening =
            |request: Request| exchange(request.op_tag(), Partition::signals(1, 0), Partition::signals(1, 0));
        match *work {
            Work { operation: Operation::Signals(.., channel), .. } => {
                let follows =
                    are_alike && first.is_none_or(|it| it == Operation::Access(peer, Direction::Send));
                rounds[usize::from(!follows)].push(opening(Request::Signal { channel: channel.into() }));
            }
            Work { operation, input, output, bytes, .. } => {
                let (data, slices) = Partition::in_whole_slots(bytes, selector.access_class());
                let empty = Partition::signals(slices, 0);
                rounds[0].extend(match operation {
                    Operation::Access(_, Direction::Send) => {
                        [opening(Request::Put { bytes }), exchange(OpTag(output), data, empty)]
                    }
                    _ => [opening(Request::Get { bytes }), exchange(OpTag(input), empty, data)],
                });
            }
        }
    }
    rounds.iter_mut().for_each(|round| round.sort_by_key(|it| it.peer));
    rounds
}
