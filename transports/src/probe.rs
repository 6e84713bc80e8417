//! Tests a P2P link before it is trusted. A driver may offer peer access on a machine that loses the writes.
//!
//! A kernel of the writer puts a word in the peer's inbox, by the path that data will take. Once that kernel
//! has ended, the owner of the inbox looks for the word.

use std::time::{Duration, Instant};

use allfold_cuda::{Result, Stream};

use crate::Route;

/// The first word of an inbox, which is clear until the peer writes this.
pub const WORD: u64 = u64::from_le_bytes(*b"allfold!");

/// How long a write may take to show after its kernel has ended.
pub const DEADLINE: Duration = Duration::from_millis(250);

/// Says for each route whether the peer's word has arrived. The stream's context must be current.
///
/// # Safety
/// The routes' inboxes must be alive.
pub unsafe fn arrivals(routes: &[Option<Route>], stream: Stream) -> Result<Vec<bool>> {
    let (start, mut words) = (Instant::now(), vec![0u64; routes.len()]);
    loop {
        let late = start.elapsed() > DEADLINE;
        for (route, word) in routes.iter().zip(&mut words).filter(|(_, word)| **word != WORD) {
            if let Some(route) = route {
                // SAFETY: the caller vouches for the inbox, and a copy to pageable memory is over when it returns.
                unsafe { stream.copy(std::ptr::from_mut(word) as u64, route.inbox, size_of::<u64>()) }?;
            }
        }
        stream.synchronize()?;
        if late || routes.iter().zip(&words).all(|(route, &word)| route.is_none() || word == WORD) {
            return Ok(words.into_iter().map(|word| word == WORD).collect());
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}
