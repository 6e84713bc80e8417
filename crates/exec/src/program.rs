//! A plan, compiled once for the executors.

use std::collections::BTreeSet;
use std::sync::OnceLock;

use allfold_plan::{Plan, Stage, Step};
use allfold_transports::{Direction, Traffic, connector_index};

use crate::code::Code;
use crate::ring::Ring;
use crate::{AllPairs, barriers};

#[derive(Debug)]
pub struct Program {
    /// Its first pass.
    pub(crate) plan: Plan,
    later_passes: Vec<Program>,
    /// The ranks to which it has links.
    peers: Vec<usize>,
    all_pairs: Option<AllPairs>,
    pub(crate) ring: Option<Ring>,
    /// For each loop and each of its stages, the connectors that it uses.
    pub(crate) stage_connectors: Vec<Vec<Vec<usize>>>,
    multicasts: bool,
    /// Whether it trades offers, which have the op tag.
    is_zero_copy: bool,
    /// The steps that the copy engines take between the runs of the program.
    pub(crate) copies: Vec<Vec<Step>>,
    code: OnceLock<Code>,
    hops: OnceLock<Vec<Program>>,
}

fn connectors_of(stage: &Stage) -> Vec<usize> {
    let receives = stage.receives().map(|peer| connector_index(peer, Direction::Receive));
    receives.chain(stage.sends().map(|peer| connector_index(peer, Direction::Send))).collect()
}

impl Program {
    /// For the plan of an all-pairs algorithm, which the straight-line kernel runs if it is one of its own.
    pub fn new(plan: Plan, ranks: usize, rank: usize) -> Self {
        Self { all_pairs: AllPairs::of(&plan, ranks, rank), ..Self::interpreted(plan) }
    }

    /// Likewise for that of a ring on one host.
    pub fn ring(plan: Plan, ranks: usize) -> Self {
        Self { ring: Ring::of(&plan, ranks), ..Self::interpreted(plan) }
    }

    /// For any other plan. All ranks must take the same kernel, so one rank's plan must not be recognised by chance.
    pub fn interpreted(plan: Plan) -> Self {
        Self::among(plan, |peer| peer)
    }

    /// Likewise if a peer's connectors lie at another `place` than its rank.
    pub fn among(mut plan: Plan, place: impl Fn(usize) -> usize) -> Self {
        let peers = Vec::from_iter(BTreeSet::from_iter(plan.peers()));
        plan.renumber_peers(place);
        let mut passes = plan.into_passes().into_iter().map(Self::of_pass);
        let first = passes.next().expect("a plan has a pass");
        Self { peers, later_passes: passes.collect(), ..first }
    }

    fn of_pass(plan: Plan) -> Self {
        let stage_connectors: Vec<Vec<_>> =
            plan.loops.iter().map(|it| it.stages.iter().map(connectors_of).collect()).collect();
        Self {
            plan,
            later_passes: Vec::new(),
            peers: Vec::new(),
            all_pairs: None,
            ring: None,
            stage_connectors,
            multicasts: false,
            is_zero_copy: false,
            copies: Vec::new(),
            code: OnceLock::new(),
            hops: OnceLock::new(),
        }
    }

    /// For a [zero-copy plan](allfold_plan::zero_copy), which only a GPU runs.
    pub fn zero_copy(plan: &Plan, ranks: usize, rank: usize) -> Self {
        let messages = barriers::as_messages(plan, &Vec::from_iter(0..ranks), rank, true);
        Self { is_zero_copy: true, ..Self::interpreted(messages) }
    }

    /// For one that only copies into the rank's own output. The copy engines do that, so the program is just a barrier.
    pub fn for_copy_engines(plan: &Plan, ranks: usize, rank: usize) -> Self {
        let barrier = Plan::new(plan.chunks, [vec![Step::barrier()], vec![Step::barrier()]]);
        let mut passes = Vec::from_iter(barriers::passes(plan).iter().skip(1).map(|stages| stages.concat()));
        passes.pop();
        // The ranks start with different peers.
        for pass in &mut passes {
            let first = pass.partition_point(|step| step.chunk <= rank);
            pass.rotate_left(first);
        }
        Self { copies: passes, ..Self::zero_copy(&barrier, ranks, rank) }
    }

    /// For a plan of NVLS, through the scratch or with no copy. `local` is the ranks of the host.
    pub fn multicast(plan: &Plan, local: &[usize], rank: usize, is_zero_copy: bool) -> Self {
        let messages = barriers::as_messages(plan, local, rank, is_zero_copy);
        Self { multicasts: true, is_zero_copy, ..Self::interpreted(messages) }
    }

    /// Whether it needs the multicast kernels. A rank's own plan may have no such operand.
    pub fn multicasts(&self) -> bool {
        self.multicasts
    }

    pub fn peers(&self) -> &[usize] {
        &self.peers
    }

    /// All ranks' programs have as many.
    pub fn passes(&self) -> usize {
        1 + self.later_passes.len()
    }

    /// `None` if the rank has nothing to do in it. A program of one pass is always run.
    pub(crate) fn pass(&self, number: usize) -> Option<&Self> {
        let pass = if number == 0 { self } else { self.later_passes.get(number - 1)? };
        (self.later_passes.is_empty() || !pass.plan.loops.is_empty()).then_some(pass)
    }

    pub(crate) fn code(&self) -> &Code {
        self.code.get_or_init(|| Code::new(&self.plan, self.is_zero_copy))
    }

    /// The program, cut before each stage that receives. The first part may be empty.
    pub(crate) fn hops(&self) -> &[Self] {
        self.hops.get_or_init(|| {
            let mut hops = vec![Vec::new()];
            for stage in self.plan.stages() {
                hops.extend(stage.receives().next().map(|_| Vec::new()));
                hops.last_mut().expect("it starts with one").push(stage.steps);
            }
            let program = |stages| Self {
                is_zero_copy: self.is_zero_copy,
                ..Self::interpreted(Plan::new(self.plan.chunks, stages))
            };
            hops.into_iter().map(program).collect()
        })
    }

    /// That of the straight-line kernel that can run it, if there is one.
    pub fn straight_line(&self) -> Option<Traffic> {
        self.all_pairs.map(|_| Traffic::AllPairs).or(self.ring.map(|_| Traffic::Ring))
    }

    pub fn all_pairs(&self) -> Option<AllPairs> {
        self.all_pairs
    }

    /// Whether it sends or receives any final value that may bypass the slots.
    pub fn has_direct_results(&self) -> bool {
        self.code().has_direct_results
    }

    /// Chunks in the larger of the two buffers.
    pub fn chunks(&self) -> usize {
        self.plan.chunks
    }
}
