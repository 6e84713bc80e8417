//! Every algorithm is right, and the checker can tell when one is not.

mod clusters;
mod faults;
mod halving_doubling;
mod one_host;
mod races;
mod scale;

use allfold_plan::{Algorithm, Collective, Fault, Loop, Placement, Plan, Report, Stage, Step, check};

/// All ranks' plans with their loops unrolled, so that a test can change a step.
#[derive(Clone)]
struct Unrolled {
    collective: Collective,
    chunks: usize,
    /// By rank, then by stage.
    steps: Vec<Vec<Vec<Step>>>,
}

impl Unrolled {
    fn new(collective: Collective, plans: &[Plan]) -> Self {
        let steps = plans.iter().map(|plan| plan.stages().map(|stage| stage.steps).collect()).collect();
        Self { collective, chunks: plans[0].chunks, steps }
    }

    /// On one host.
    fn of(algorithm: Algorithm, collective: Collective, ranks: usize) -> Self {
        Self::new(collective, &algorithm.plans(collective, &Placement::flat(ranks)).unwrap())
    }

    /// Without [`Plan::new`], which would drop some faulty steps.
    fn plans(&self) -> Vec<Plan> {
        let plan = |stages: &Vec<Vec<Step>>| {
            let stages = stages.iter().map(|steps| Stage { steps: steps.clone() }).collect();
            Plan { loops: vec![Loop { rounds: 1, stages }], ..Plan::new(self.chunks, []) }
        };
        self.steps.iter().map(plan).collect()
    }

    fn check(&self) -> Result<Report, Fault> {
        check(self.collective, &self.plans())
    }

    #[track_caller]
    fn assert_problem(&self, words: &str) {
        let found = self.check();
        assert!(matches!(found, Err(Fault::Stage { problem, .. }) if problem.contains(words)), "{found:?}");
    }
}
