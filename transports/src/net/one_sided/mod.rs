//! Puts, gets and signals between hosts.
//!
//! The caller's executor sends requests on a link of their own, and the target's proxy serves them in order. Every message gets
//! one reply, so a call has ended at its target once it has ended for its caller. A request lies where other links have op tags:
//!
//! | Call | First message | Then a message for each slot of data | Their replies |
//! |---|---|---|---|
//! | Put | The kind and the bytes | The data. The first has the [`Place`]. | Empty |
//! | Get | Likewise | Empty. The first has the place. | The data |
//! | Signal | The kind and the channel | | |

mod copier;
mod exposure;
mod server;
mod target;

use allfold_kernels::{OFFSET_BITS, OpTag};

pub use self::exposure::{Exposed, Exposure};
pub(super) use self::server::Server;
pub(super) use self::target::Target;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Request {
    Put { bytes: usize },
    Get { bytes: usize },
    Signal { channel: usize },
}

impl Request {
    pub fn op_tag(self) -> OpTag {
        let (kind, number) = match self {
            Self::Put { bytes } => (1, bytes),
            Self::Get { bytes } => (2, bytes),
            Self::Signal { channel } => (3, channel),
        };
        OpTag((number as u64) << 2 | kind)
    }

    fn of(OpTag(word): OpTag) -> Option<Self> {
        let number = (word >> 2) as usize;
        [
            None,
            Some(Self::Put { bytes: number }),
            Some(Self::Get { bytes: number }),
            Some(Self::Signal { channel: number }),
        ][word as usize % 4]
    }
}

/// A byte of the target's part of a window.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Place {
    /// Its number, which is never 0.
    pub window: u64,
    pub offset: u64,
}

impl Place {
    pub const OFFSETS: u64 = 1 << OFFSET_BITS;

    pub fn op_tag(self) -> OpTag {
        OpTag(self.window * Self::OFFSETS + self.offset)
    }

    fn of(OpTag(word): OpTag) -> Self {
        Self { window: word / Self::OFFSETS, offset: word % Self::OFFSETS }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_and_places_pass_through_a_note() {
        let passed = |op_tag: OpTag| OpTag::of_note(op_tag.note(u64::MAX));
        for request in
            [Request::Put { bytes: 1 << 40 }, Request::Get { bytes: 1 }, Request::Signal { channel: 0 }]
        {
            assert_eq!(Request::of(passed(request.op_tag())), Some(request));
        }
        let place = Place { window: (1 << 23) - 1, offset: Place::OFFSETS - 1 };
        assert_eq!((Place::of(passed(place.op_tag())), Request::of(OpTag(0))), (place, None));
    }
}
