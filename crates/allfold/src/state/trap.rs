//! Makes the processes on a GPU trap one after another.
//!
//! When three time-sliced processes trap at once, the driver tells only two, and a synchronise in the third never returns
//! (H200, driver 580). So a process first takes a name that the host has only once for each GPU.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

/// The driver has dealt with a trap within this time.
const TURN: Duration = Duration::from_millis(400);

fn address(gpu: [u8; 16]) -> std::io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("allfold-trap-{:032x}", u128::from_be_bytes(gpu)))
}

/// Whether this process may trap now on the GPU with that UUID. Its communicators share a turn.
pub(super) fn take_turn(gpu: [u8; 16]) -> bool {
    static TURNS: Mutex<BTreeMap<[u8; 16], Weak<UnixDatagram>>> = Mutex::new(BTreeMap::new());
    let mut turns = TURNS.lock().expect("nothing panics under this lock");
    if turns.get(&gpu).is_some_and(|it| it.strong_count() > 0) {
        return true;
    }
    match address(gpu).and_then(|it| UnixDatagram::bind_addr(&it)).map(Arc::new) {
        Ok(turn) => {
            turns.insert(gpu, Arc::downgrade(&turn));
            _ = std::thread::Builder::new().spawn(move || (std::thread::sleep(TURN), drop(turn)));
            true
        }
        Err(error) => error.kind() != ErrorKind::AddrInUse,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_turn_waits_for_that_of_another_process_on_the_same_gpu_only() {
        let [gpu, other_gpu] = [0, 1].map(|it| (u128::from(std::process::id()) << 1 | it).to_be_bytes());
        let as_another_process = || UnixDatagram::bind_addr(&address(gpu).unwrap());
        let theirs = as_another_process().unwrap();
        assert!(!take_turn(gpu) && take_turn(other_gpu));
        drop(theirs);
        assert!(take_turn(gpu) && take_turn(gpu));
        while as_another_process().is_err() {
            std::thread::sleep(TURN / 8);
        }
    }
}
