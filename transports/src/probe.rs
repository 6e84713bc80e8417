//! Tests a P2P link before it is trusted. A driver may offer peer access on a machine that loses writes or spoils reads.
//!
//! A kernel of the writer puts a word in the peer's inbox, by the path that data will take. Once that kernel has ended, the
//! owner of the inbox looks for the word, and another kernel of the writer reads it back into the writer's own inbox.

use std::time::{Duration, Instant};

use allfold_cuda::{Result, Stream};

/// The first word of an inbox, which is clear until the peer writes this.
pub static WORD: u64 = u64::from_le_bytes(*b"allfold!");

/// Where in its own inbox a rank puts what it has read back.
pub const READ_BACK: u64 = 16;
/// Where the word lies, in the same line, before it is written to the peer.
pub const SOURCE: u64 = 2 * READ_BACK;

/// How long a write may take to show after its kernel has ended.
pub const DEADLINE: Duration = Duration::from_millis(250);

/// Says for each address whether the word has arrived there. The stream's context must be current.
///
/// # Safety
/// The addresses must lie in inboxes that are alive.
pub unsafe fn arrivals(addresses: &[u64], stream: Stream) -> Result<Vec<bool>> {
    let (start, mut words) = (Instant::now(), vec![0u64; addresses.len()]);
    loop {
        let late = start.elapsed() > DEADLINE;
        for (&address, word) in addresses.iter().zip(&mut words).filter(|(_, word)| **word != WORD) {
            // SAFETY: the caller vouches for the inbox, and a copy to pageable memory is over when it returns.
            unsafe { stream.copy(std::ptr::from_mut(word) as u64, address, size_of::<u64>()) }?;
        }
        stream.synchronize()?;
        if late || words.iter().all(|&word| word == WORD) {
            return Ok(words.into_iter().map(|word| word == WORD).collect());
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}
