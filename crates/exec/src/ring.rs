//! The plans that the straight-line ring kernel runs: all-reduces that go both ways round one ring.
//!
//! As for the [all-pairs kernel](crate::all_pairs), what it does is spelled out here as steps, and it gets only a plan that has just those.

use allfold_plan::Operand::{Direct, Input, Link, Output, Partial};
use allfold_plan::{Action, Plan, Step};

use crate::all_pairs::normalised;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ring {
    /// The rank's place in the ring, and so the chunk that it owns.
    pub place: usize,
    pub behind: usize,
    pub ahead: usize,
}

impl Ring {
    /// That with which the kernel does just what a rank's plan says, if there is any.
    pub fn of(plan: &Plan, ranks: usize) -> Option<Self> {
        let steps = Vec::from_iter(plan.stages().flat_map(|stage| stage.steps));
        let root = steps.iter().find(|step| step.action == Action::Finish)?;
        let [ahead, behind, _] = root.sources[..] else { return None };
        let ring = Self { place: root.chunk, behind: behind.peer()?, ahead: ahead.peer()? };
        (plan.chunks == ranks && normalised(ring.steps(ranks)) == normalised(steps)).then_some(ring)
    }

    /// What the kernel does with one slice. Each message names its chunk, so their order follows from the steps.
    fn steps(self, ranks: usize) -> Vec<Step> {
        let Self { place, behind, ahead } = self;
        let ways = [(ranks / 2, ranks - 1, behind, ahead), ((ranks - 1) / 2, 1, ahead, behind)];
        let from = |peer, is_last| if is_last { Link(peer) } else { Partial(peer) };
        let sources =
            ways.map(|(reach, _, _, farther)| from(farther, reach == 1)).into_iter().chain([Input(place)]);
        let mut steps =
            vec![Step::new(Action::Finish, place, sources, [Direct(behind), Direct(ahead), Output(place)])];
        for (reach, by, nearer, farther) in ways {
            for hops in 1..=reach {
                let chunk = (place + hops * by) % ranks;
                steps.push(match hops == reach {
                    true => Step::copy(chunk, Input(chunk), [Link(nearer)]),
                    false => Step::new(
                        Action::Reduce,
                        chunk,
                        [from(farther, hops + 1 == reach), Input(chunk)],
                        [Link(nearer)],
                    ),
                });
                let onwards = (hops < reach).then_some(Direct(farther));
                steps.push(Step::copy(chunk, Direct(nearer), onwards.into_iter().chain([Output(chunk)])));
            }
        }
        steps
    }
}

#[cfg(test)]
mod tests {
    use allfold_plan::{Algorithm, Collective, Host, Placement};

    use super::*;

    fn plan(rings: &[&[usize]], rank: usize) -> Plan {
        let host =
            Host { rings: rings.iter().map(|it| it.to_vec()).collect(), ..Host::plain((0..5).collect()) };
        Algorithm::Ring.plan(Collective::AllReduce, &Placement::new(vec![host]), rank).unwrap()
    }

    #[test]
    fn one_ring_in_any_order_is_recognised_and_two_are_not() {
        let ring = Ring::of(&plan(&[&[0, 3, 1, 4, 2], &[0, 2, 4, 1, 3]], 1), 5);
        assert_eq!(ring, Some(Ring { place: 2, behind: 3, ahead: 4 }));
        assert_eq!(Ring::of(&plan(&[&[0, 3, 1, 4, 2], &[0, 1, 2, 3, 4]], 1), 5), None);
    }

    #[test]
    fn a_changed_plan_is_not_recognised() {
        let changes: [fn(&mut Step); 4] = [
            |step| step.chunk += 1,
            |step| step.sources.rotate_left(1),
            |step| step.sources[0] = Output(0),
            |step| _ = step.destinations.pop(),
        ];
        let good = Vec::from_iter(plan(&[&[0, 1, 2, 3, 4]], 2).stages().flat_map(|stage| stage.steps));
        for (index, change) in (0..good.len()).flat_map(|index| changes.map(|it| (index, it))) {
            let mut changed = good.clone();
            change(&mut changed[index]);
            let plan = Plan::new(5, changed.iter().map(|step| vec![step.clone()]));
            assert_eq!(Ring::of(&plan, 5).is_some(), changed == good, "{changed:?}");
        }
    }
}
