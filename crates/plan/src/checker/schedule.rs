//! Finds an order in which all ranks' stages can run, or the deadlock that there is.
//!
//! A stage starts only when all its slots are there to be read and written, which is the least that an
//! executor guarantees. Several slices run back to back, as on a channel, so that a rank which runs ahead
//! fills its links.

use rustc_hash::FxHashMap as HashMap;

use super::Fault;
use crate::{Action, MIN_SLOTS, Placement, Stage};

const SLICES: usize = MIN_SLOTS + 1;

#[derive(Clone, Copy)]
pub(super) enum Event {
    Stage {
        rank: usize,
        stage: usize,
    },
    /// Its ranks pass one together.
    Barrier {
        host: usize,
    },
}

/// The events of the first slice. The other slices lie elsewhere in the buffers, and repeat it.
pub(super) fn order(placement: &Placement, stages: &[Vec<Stage>]) -> Result<Vec<Event>, Fault> {
    let ranks = 0..stages.len();
    let next = |rank: usize, done: &[usize]| {
        let stages = &stages[rank];
        (done[rank] < SLICES * stages.len()).then(|| &stages[done[rank] % stages.len()])
    };
    let is_barrier = |stage: &Stage| stage.steps[0].action == Action::Barrier;
    // The messages in each link, by sender and receiver.
    let mut filled = HashMap::<_, usize>::default();
    let (mut events, mut done, mut moved) = (Vec::new(), vec![0; stages.len()], true);
    while std::mem::take(&mut moved) {
        for rank in ranks.clone() {
            while let Some(stage) = next(rank, &done).filter(|stage| !is_barrier(stage)) {
                let held = |link| filled.get(&link).copied().unwrap_or(0);
                if stage.receives().any(|peer| held((peer, rank)) == 0)
                    || stage.sends().any(|peer| held((rank, peer)) == MIN_SLOTS)
                {
                    break;
                }
                stage.receives().for_each(|peer| *filled.entry((peer, rank)).or_default() -= 1);
                stage.sends().for_each(|peer| *filled.entry((rank, peer)).or_default() += 1);
                events.extend(
                    (done[rank] < stages[rank].len()).then_some(Event::Stage { rank, stage: done[rank] }),
                );
                (done[rank], moved) = (done[rank] + 1, true);
            }
        }
        for (host, local) in placement.hosts.iter().map(|it| &it.ranks).enumerate() {
            if local.iter().all(|&rank| next(rank, &done).is_some_and(is_barrier)) {
                events.extend((done[local[0]] < stages[local[0]].len()).then_some(Event::Barrier { host }));
                local.iter().for_each(|&rank| done[rank] += 1);
                moved = true;
            }
        }
    }
    let ranks: Vec<_> = ranks.filter(|&rank| next(rank, &done).is_some()).collect();
    if !ranks.is_empty() {
        return Err(Fault::Deadlock { ranks });
    }
    let unread = filled.into_iter().filter(|&(_, messages)| messages > 0).map(|(link, _)| link).min();
    unread.map_or(Ok(events), |(from, to)| Err(Fault::Unread { from, to }))
}
