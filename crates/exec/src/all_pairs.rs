//! The plans that the straight-line kernel runs: those in which every rank sends to every other in each hop.
//!
//! That kernel reads three flags and no plan. What it does for them is spelled out here as steps, apart from
//! the algorithms, and it gets only a plan that equals those. So it always runs what the checker has proved.

use allfold_plan::Operand::{self, Direct, Input, Link, Output};
use allfold_plan::{Action, Plan, Step};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AllPairs {
    /// Rank `r` is sent chunk `r` of the input. Otherwise every rank is sent the input's only chunk.
    pub scatters: bool,
    /// What a rank was sent is reduced in rank order.
    pub reduces: bool,
    /// Chunk `r` of the output comes from rank `r`: its reduction, in a second hop, or else what it sent.
    pub gathers: bool,
}

impl AllPairs {
    /// A one-shot and a two-shot all-reduce, a reduce-scatter, an all-gather and an all-to-all.
    pub const ALL: [Self; 5] = [
        Self { scatters: false, reduces: true, gathers: false },
        Self { scatters: true, reduces: true, gathers: true },
        Self { scatters: true, reduces: true, gathers: false },
        Self { scatters: false, reduces: false, gathers: true },
        Self { scatters: true, reduces: false, gathers: true },
    ];

    /// The flags with which the kernel does just what a rank's plan says, if there are any.
    pub fn of(plan: &Plan, ranks: usize, rank: usize) -> Option<Self> {
        if ranks < 2 {
            return None;
        }
        // The kernel has at most three stages, so a fourth settles it.
        let stages: Vec<_> = plan.stages().take(4).map(|stage| normalised(stage.steps)).collect();
        Self::ALL.into_iter().find(|flags| {
            plan.chunks == if flags.scatters || flags.gathers { ranks } else { 1 }
                && flags.stages(ranks, rank).into_iter().map(normalised).eq(stages.iter().cloned())
        })
    }

    /// What the kernel does with one slice.
    fn stages(self, ranks: usize, rank: usize) -> Vec<Vec<Step>> {
        let peers = || (0..ranks).filter(move |&peer| peer != rank);
        let to_all = || peers().map(Link).chain([Output(rank)]);
        let mut stages = vec![match (self.scatters, self.reduces) {
            (true, true) => peers().map(|to| Step::copy(to, Input(to), [Link(to)])).collect(),
            (true, false) => (0..ranks)
                .map(|to| Step::copy(to, Input(to), [if to == rank { Output(rank) } else { Link(to) }]))
                .collect(),
            (false, true) => vec![Step::copy(0, Input(0), peers().map(Link))],
            (false, false) => vec![Step::copy(rank, Input(0), to_all())],
        }];
        if self.reduces {
            let own = if self.scatters { rank } else { 0 };
            let sources = (0..ranks).map(|from| if from == rank { Input(own) } else { Link(from) });
            let destinations = if self.gathers { to_all().collect() } else { vec![Output(0)] };
            stages.push(vec![Step::new(Action::Finish, own, sources, destinations)]);
        }
        if self.gathers {
            stages.push(peers().map(|from| Step::copy(from, Link(from), [Output(from)])).collect());
        }
        stages
    }
}

/// Takes out what makes no difference to the kernel: the order of steps and of destinations, and whether a
/// link may be bypassed.
pub(crate) fn normalised(mut steps: Vec<Step>) -> Vec<Step> {
    let as_link = |operand: &mut Operand| {
        if let Direct(peer) = *operand {
            *operand = Link(peer);
        }
    };
    for step in &mut steps {
        step.sources.iter_mut().chain(&mut step.destinations).for_each(as_link);
        step.destinations.sort_unstable();
    }
    steps.sort_unstable();
    steps
}

#[cfg(test)]
mod tests {
    use allfold_plan::Algorithm::{OneShot, TwoShot};
    use allfold_plan::Collective::{AllGather, AllReduce, AllToAll, ReduceScatter};
    use allfold_plan::{Algorithm, Collective, Placement};

    use super::*;

    /// In the order of [`AllPairs::ALL`].
    const SERVED: [(Algorithm, Collective); 5] = [
        (OneShot, AllReduce),
        (TwoShot, AllReduce),
        (OneShot, ReduceScatter),
        (OneShot, AllGather),
        (OneShot, AllToAll),
    ];

    #[test]
    fn all_ranks_recognise_the_same_five_plans() {
        for (ranks, algorithm) in (1..=9).flat_map(|ranks| [(ranks, OneShot), (ranks, TwoShot)]) {
            for collective in (0..ranks).flat_map(Collective::all) {
                let served = SERVED.iter().position(|&it| ranks > 1 && it == (algorithm, collective));
                let plans = algorithm.plans(collective, &Placement::flat(ranks)).unwrap_or_default();
                for (rank, plan) in plans.iter().enumerate() {
                    let case = format!("{algorithm:?} {collective:?}, rank {rank} of {ranks}");
                    assert_eq!(AllPairs::of(plan, ranks, rank), served.map(|it| AllPairs::ALL[it]), "{case}");
                }
            }
        }
    }

    #[test]
    fn a_changed_plan_is_not_recognised() {
        let changes: [fn(&mut Step); 5] = [
            |step| step.chunk += 1,
            |step| step.action = Action::Reduce,
            |step| step.sources.rotate_left(1),
            |step| step.sources[0] = Output(0),
            |step| _ = step.destinations.pop(),
        ];
        for (algorithm, collective) in SERVED {
            let plan = algorithm.plan(collective, &Placement::flat(4), 2).unwrap();
            let good: Vec<_> = plan.stages().map(|stage| stage.steps).collect();
            let is_recognised = |stages| AllPairs::of(&Plan::new(plan.chunks, stages), 4, 2).is_some();
            for (stage, steps) in good.iter().enumerate() {
                for (index, change) in (0..steps.len()).flat_map(|index| changes.map(|it| (index, it))) {
                    let mut changed = good.clone();
                    change(&mut changed[stage][index]);
                    assert_eq!(is_recognised(changed.clone()), changed == good, "{changed:?}");
                }
                let mut reordered = good.clone();
                reordered[stage].reverse();
                reordered[stage][0].destinations.reverse();
                assert!(is_recognised(reordered));
            }
        }
    }
}
