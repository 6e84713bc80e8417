//! Which of a proxy's wires carries its data to one peer. It has no I/O, and takes the time as an argument.
//!
//! A slot is kept until its credit comes, and every connection opens with the receiver's receipts. So any wire can take up where another
//! has ended. The sender chooses, and names the way when it dials.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::Wire;

/// How soon the own wire is tried again: after a port was down, which a try finds out at once, and after requests have
/// failed, which takes as long as a queue pair retries.
const AFTER_A_PORT: Duration = Duration::from_secs(1);
const AFTER_A_REQUEST: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) enum Way {
    #[default]
    Own,
    /// Another port, or else a new connection on the own one.
    Spare,
    Tcp,
}

/// A proxy's wires. All ranks have `tcp`, or none has.
pub struct Wires {
    pub own: Box<dyn Wire>,
    pub spare: Option<Box<dyn Wire>>,
    pub tcp: Option<Box<dyn Wire>>,
}

impl Wires {
    pub(super) fn get(&self, way: Way) -> &dyn Wire {
        let other = match way {
            Way::Own => &None,
            Way::Spare => &self.spare,
            Way::Tcp => &self.tcp,
        };
        other.as_deref().unwrap_or(&*self.own)
    }
}

/// What follows a failure.
#[derive(Debug, PartialEq)]
pub(super) enum Next {
    Dial,
    /// Every way has failed, but a port may come up.
    Pause,
    GiveUp,
}

#[derive(Default)]
pub(super) struct Failover {
    pub way: Way,
    /// Since the last connection that has worked: when the first has failed, and whether a port was down.
    outage: Option<(Instant, bool)>,
    failures: usize,
    retry_at: Option<Instant>,
}

impl Failover {
    /// The way's connection has worked.
    pub fn succeed(&mut self) {
        (self.outage, self.failures) = (None, 0);
    }

    pub fn fail(&mut self, now: Instant, port_is_down: bool, has_tcp: bool, patience: Duration) -> Next {
        if self.way == Way::Own {
            self.retry_at = Some(now + if port_is_down { AFTER_A_PORT } else { AFTER_A_REQUEST });
        }
        self.way = match self.way {
            Way::Own => Way::Spare,
            Way::Spare if has_tcp => Way::Tcp,
            _ => Way::Own,
        };
        let (since, was_down) = self.outage.get_or_insert((now, false));
        *was_down |= port_is_down;
        self.failures += 1;
        if !self.failures.is_multiple_of(2 + usize::from(has_tcp)) {
            Next::Dial
        } else if *was_down && now - *since < patience {
            Next::Pause
        } else {
            Next::GiveUp
        }
    }

    /// The own wire's port is down. Requests often fail before a port says so.
    pub fn note_port_down(&mut self, now: Instant) {
        self.retry_at = Some(now + AFTER_A_PORT);
    }

    /// Whether it is time to try the own wire again.
    pub fn may_return(&self, now: Instant) -> bool {
        self.way != Way::Own && self.outage.is_none() && self.retry_at.is_some_and(|at| at <= now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PATIENCE: Duration = Duration::from_secs(60);

    #[test]
    fn each_way_is_tried_once_and_a_success_starts_anew() {
        let (now, mut it) = (Instant::now(), Failover::default());
        let fail = |it: &mut Failover| (it.fail(now, false, true, PATIENCE), it.way);
        assert_eq!(fail(&mut it), (Next::Dial, Way::Spare));
        it.succeed();
        let steps = [(); 3].map(|()| fail(&mut it));
        assert_eq!(steps, [(Next::Dial, Way::Tcp), (Next::Dial, Way::Own), (Next::GiveUp, Way::Spare)]);
    }

    #[test]
    fn with_no_way_left_a_port_is_awaited_for_a_time() {
        let (start, mut it) = (Instant::now(), Failover::default());
        let steps =
            [0, 0, 59, 59, 61, 61].map(|at| it.fail(start + Duration::from_secs(at), true, false, PATIENCE));
        assert_eq!(steps, [Next::Dial, Next::Pause, Next::Dial, Next::Pause, Next::Dial, Next::GiveUp]);
    }

    #[test]
    fn a_port_that_is_found_down_later_explains_a_lost_request() {
        let (now, mut it) = (Instant::now(), Failover::default());
        it.fail(now, false, true, PATIENCE);
        it.note_port_down(now);
        it.succeed();
        assert!(it.may_return(now + AFTER_A_PORT));
    }

    #[test]
    fn a_port_is_tried_again_much_sooner_than_a_path_that_has_lost_requests() {
        for (port_is_down, pause) in [(true, AFTER_A_PORT), (false, AFTER_A_REQUEST)] {
            let (now, mut it) = (Instant::now(), Failover::default());
            it.fail(now, port_is_down, true, PATIENCE);
            assert!(!it.may_return(now + pause), "the spare has not worked yet");
            it.succeed();
            assert_eq!([now + pause / 2, now + pause].map(|at| it.may_return(at)), [false, true]);
        }
    }
}
