//! Rolls a list of stages into loops, so that an algorithm need not look for its own periods.
//!
//! A ring over hosts of 8 ranks repeats every 16 stages, with all chunks further on by some stride. Its plan
//! is then as long for 2,048 hosts as for 8.

use std::hash::Hasher;
use std::iter::zip;

use rustc_hash::FxHasher;

use super::{Loop, Operand, Stage, Step};

/// The longest body that is looked for. It keeps the time linear in the number of stages.
const MAX_PERIOD: usize = 256;
/// Two rounds fix the strides, and only a third shows that they repeat.
const MIN_ROUNDS: usize = 3;

/// The strides of the stages must be 0.
pub(super) fn roll(stages: Vec<Stage>, chunks: usize) -> Vec<Loop> {
    let shapes = Vec::from_iter(stages.iter().map(shape));
    let (mut loops, mut rest) = (Vec::<Loop>::new(), stages.into_iter());
    while rest.len() > 0 {
        if let Some((period, rounds)) =
            longest_loop(rest.as_slice(), &shapes[shapes.len() - rest.len()..], chunks)
        {
            let mut stages: Vec<_> = rest.by_ref().take(period).collect();
            for (stage, next) in zip(&mut stages, rest.as_slice()) {
                zip(&mut stage.steps, &next.steps)
                    .for_each(|(step, next)| step.stride = stride(step, next, chunks));
            }
            rest.by_ref().take((rounds - 1) * period).for_each(drop);
            loops.push(Loop { rounds, stages });
        } else if let Some(Loop { rounds: 1, stages }) = loops.last_mut() {
            stages.extend(rest.next());
        } else {
            loops.push(Loop { rounds: 1, stages: Vec::from_iter(rest.next()) });
        }
    }
    loops
}

/// It is the same in all rounds of a loop.
fn shape(stage: &Stage) -> u64 {
    let mut hasher = FxHasher::default();
    stage.sends().chain(stage.receives()).for_each(|peer| hasher.write_usize(peer));
    hasher.finish()
}

/// The period and the rounds of the loop that takes in the most stages, from the first on.
fn longest_loop(stages: &[Stage], shapes: &[u64], chunks: usize) -> Option<(usize, usize)> {
    let (mut best, mut covered) = (None, 0);
    for period in 1..=MAX_PERIOD.min(stages.len() / MIN_ROUNDS) {
        // A body that lies within the best loop so far would only repeat that.
        if MIN_ROUNDS * period <= covered || (0..2 * period).any(|at| shapes[at] != shapes[at + period]) {
            continue;
        }
        let repeats = |&at: &usize| are_successive([0, 1, 2].map(|it| &stages[at + it * period]), chunks);
        let rounds = 2 + (0..stages.len() - 2 * period).take_while(repeats).count() / period;
        if rounds >= MIN_ROUNDS {
            (best, covered) = (Some((period, rounds)), period * rounds);
        }
    }
    best
}

/// Whether one stage of a loop could give these in three successive rounds.
fn are_successive([first, second, third]: [&Stage; 3], chunks: usize) -> bool {
    let is_later = |step: &Step, later: &Step, by: usize| {
        let advance = |chunk| (chunk + by) % chunks;
        let agree =
            |a: &[Operand], b: &[Operand]| a.iter().map(|it| it.map_chunk(advance)).eq(b.iter().copied());
        (step.action, advance(step.chunk)) == (later.action, later.chunk)
            && agree(&step.sources, &later.sources)
            && agree(&step.destinations, &later.destinations)
    };
    [second, third].iter().all(|it| it.steps.len() == first.steps.len())
        && zip(&first.steps, zip(&second.steps, &third.steps)).all(|(first, (second, third))| {
            let by = stride(first, second, chunks);
            is_later(first, second, by) && is_later(second, third, by)
        })
}

fn stride(step: &Step, next: &Step, chunks: usize) -> usize {
    (next.chunk + chunks - step.chunk) % chunks
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Operand::{Input, Link, Output};
    use crate::Plan;

    #[test]
    fn a_loop_wraps_around_the_chunks() {
        let plan = Plan::new(5, [1, 0, 4, 3].map(|chunk| vec![Step::copy(chunk, Link(7), [Output(chunk)])]));
        let steps = vec![Step { stride: 4, ..Step::copy(1, Link(7), [Output(1)]) }];
        assert_eq!(plan.loops, [Loop { rounds: 4, stages: vec![Stage { steps }] }]);
    }

    #[test]
    fn unrolling_gives_back_what_was_rolled() {
        let mut loops = 0;
        for seed in 0..300 {
            let random = &mut fastrand::Rng::with_seed(seed);
            let chunks = random.usize(1..9);
            let mut step = || {
                let source = [Input(random.usize(..chunks)), Link(random.usize(..2))][random.usize(..2)];
                let chunk = random.usize(..chunks);
                Step { stride: random.usize(..chunks), ..Step::copy(chunk, source, [Output(chunk)]) }
            };
            let mut body = |period| {
                (0..period).map(|at| Stage { steps: (0..=at % 2).map(|_| step()).collect() }).collect()
            };
            let given = [1, 3, 1, 2]
                .map(|period| Loop { rounds: 1 + seed as usize * period % 7, stages: body(period) });
            let mut stages: Vec<_> = Plan { loops: given.into(), ..Plan::new(chunks, []) }.stages().collect();
            // A near miss must not be taken for a round.
            let spoiled = random.usize(..stages.len());
            stages[spoiled].steps[0].sources[0] = Input(0);
            let rolled = Plan { loops: roll(stages.clone(), chunks), ..Plan::new(chunks, []) };
            assert_eq!(Vec::from_iter(rolled.stages()), stages, "seed {seed}");
            loops += rolled.loops.iter().filter(|it| it.rounds > 1).count();
        }
        assert!(loops > 300, "{loops}");
    }
}
