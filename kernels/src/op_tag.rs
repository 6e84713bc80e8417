//! What tells one call's data from another's. `cuda/note.cuh` is the kernels' side.

/// The high half is a digest of the call. The low half is one of all calls of its queue so far, or 0 if a graph has
/// hidden some of them. The whole is never 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OpTag(pub u64);

impl OpTag {
    pub fn new(signature: u128, history: Option<u128>) -> Self {
        Self(u64::from(Self::digest(signature)) << 32 | u64::from(history.map_or(0, Self::digest)))
    }

    /// It is never 0.
    pub fn digest(value: u128) -> u32 {
        // With a plain XOR, a difference in one half could cancel one in the other.
        let high = (value >> 64) * 0xbf58_476d_1ce4_e5b9;
        let word = value as u64 ^ high as u64 ^ (high >> 64) as u64;
        (((word ^ word >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32).max(1)
    }

    /// The note for a slot that `count` messages have gone before.
    pub fn note(self, count: u64) -> [u64; 2] {
        [self.0 as u32, (self.0 >> 32) as u32]
            .map(|half| (count.wrapping_add(1) | 1 << 31) << 32 | u64::from(half))
    }

    pub fn of_note([low, high]: [u64; 2]) -> Self {
        Self(high << 32 | u64::from(low as u32))
    }

    /// If a note that has arrived is of another call: the digest of this call, above that of the other.
    pub fn clash(self, note: [u64; 2]) -> Option<u64> {
        let ([history, call], [own_history, own_call]) =
            (note.map(|it| it as u32), self.note(0).map(|it| it as u32));
        let matches = call == own_call && (history == own_history || history == 0 || own_history == 0);
        (!matches).then_some(u64::from(own_call) << 32 | u64::from(call))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn history_counts_only_where_both_sides_have_it() {
        let meet = |a: OpTag, b: OpTag| a.clash(b.note(u64::MAX)).is_none();
        assert!(meet(OpTag::new(0, Some(1)), OpTag::new(0, Some(1))));
        assert!(meet(OpTag::new(7, None), OpTag::new(7, Some(1))));
        assert!(!meet(OpTag::new(7, Some(2)), OpTag::new(7, Some(1))));
        assert!((0..128).all(|bit| !meet(OpTag::new(1 << bit, None), OpTag::new(0, Some(1)))));
    }

    #[test]
    fn signatures_of_one_bit_have_different_digests() {
        let digests: std::collections::BTreeSet<_> = (0..128).map(|bit| OpTag::digest(1 << bit)).collect();
        assert_eq!(digests.len(), 128);
    }
}
