//! The selector: a pure function from a [`Request`] and what the ranks agreed at init to the algorithm, the protocol, the
//! channels and the buffer path of a call. Nothing else may enter the choice, since all ranks must make the same.

mod advice;
mod buffer_paths;
mod cluster;
pub mod forecast;
pub mod links;
mod measured;
mod model;
mod overrides;
mod programs;
mod remote;
mod selection;
mod table;
mod table_text;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::sync::Arc;

use allfold_control::{Bootstrap, UniqueId};
use allfold_exec::gpu::TEAMS_PER_BLOCK;
use allfold_exec::{Arithmetic, Partition, Program};
use allfold_kernels::Protocol;
use allfold_plan::{Algorithm, Collective};
use allfold_plugins::Job;
use allfold_plugins::tuner::Tuner;
use allfold_transports::net::collnet::Summand;
use allfold_transports::{BufferClass, Layout, Traffic};

use self::cluster::Cluster;
#[cfg(test)]
pub use self::cluster::Description;
use self::model::Tables;
use self::programs::Programs;
pub use self::selection::{BufferPath, Choice, Mapped, Outline, Path, Request, Schedule, Selection};
pub use self::table::Table;
use crate::error::Result;
use crate::op::config::AlgoConfig;
use crate::op::work::Operation;
use crate::settings::Settings;
use crate::state::agreement::{Agreement, RankInfo};
use crate::state::fabric::Fabric;
use crate::state::topology::LocalTopology;

pub struct Selector {
    agreement: Agreement,
    layout: Layout,
    /// As in [`Fabric`].
    whole_lines: bool,
    /// Rank 0's.
    settings: Settings,
    cluster: Cluster,
    programs: Programs,
    has_rings_in_rank_order: bool,
    /// For each summand, whether CollNet has it. Init sets that before the first call.
    pub network_sums: [bool; 3],
    tables: Arc<Tables>,
    table: Table,
    tuner: Option<Tuner>,
}

/// What init has found out. All but the job's rank and `topology` is the same on every rank.
pub struct Findings<'a> {
    pub id: UniqueId,
    pub job: Job,
    pub topology: &'a LocalTopology,
    pub infos: &'a [RankInfo],
    pub agreement: Agreement,
    pub layout: Layout,
    pub fabric: Fabric,
}

/// What can do a call's arithmetic, from the least to the most.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Doer {
    /// Only that multiplies an input by a scalar, and only the rank's own.
    Interpreter,
    AnyKernel,
    SwitchToo,
    NetworkToo,
}

fn is_plain(arithmetic: Option<Arithmetic>) -> bool {
    !arithmetic.is_some_and(|it| it.scales_input())
}

impl Selector {
    pub fn agree(findings: Findings, bootstrap: &mut Bootstrap) -> Result<Self> {
        if findings.job.rank == 0 {
            findings.topology.dump();
        }
        let cluster = Cluster::agree(&findings, bootstrap)?;
        let Findings { id, job, infos, agreement, layout, fabric, .. } = findings;
        let mut selector =
            Self::new(job.rank, agreement, layout, fabric.whole_lines, infos[0].settings.clone(), cluster);
        selector.tables = Tables::of(id);
        if agreement.is_sparse {
            selector.drop_long_programs(bootstrap.all_gather(selector.long_programs())?.concat());
        }
        selector.take_advice(job, infos, bootstrap).map(|()| selector)
    }

    fn new(
        rank: usize,
        agreement: Agreement,
        layout: Layout,
        whole_lines: bool,
        settings: Settings,
        cluster: Cluster,
    ) -> Self {
        let mut placement = cluster.placement();
        (placement.is_sparse, placement.has_collnet) = (agreement.is_sparse, agreement.asks_for_collnet);
        let layout =
            if placement.is_sparse { remote::sparse_layout(&layout, &placement, rank) } else { layout };
        let programs = Programs::new(placement, rank, layout.clone());
        Self {
            agreement,
            layout,
            whole_lines,
            settings,
            cluster,
            has_rings_in_rank_order: programs.placement.has_rings_in_rank_order(),
            network_sums: [false; 3],
            programs,
            tables: Arc::default(),
            table: Table::default(),
            tuner: None,
        }
    }

    pub fn is_sparse(&self) -> bool {
        self.agreement.is_sparse
    }

    pub fn domains(&self) -> usize {
        self.agreement.domains
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The numbers of the collective and the algorithm of each program that this rank has no room for.
    fn long_programs(&self) -> Vec<(usize, usize)> {
        let of = |it: Collective| {
            self.programs
                .without_room(it, self.agreement.ctas)
                .map(move |algorithm| (it.index(), algorithm as usize))
        };
        Collective::all(0).into_iter().flat_map(of).collect()
    }

    fn drop_long_programs(&mut self, of_all_ranks: Vec<(usize, usize)>) {
        let named = |(collective, algorithm): (usize, usize)| {
            (Collective::all(0)[collective], Algorithm::ALL[algorithm])
        };
        self.programs.too_long = BTreeSet::from_iter(of_all_ranks).into_iter().map(named).collect();
    }

    pub fn select(&self, request: &Request) -> Selection<'_> {
        let Request { operation, bytes, arithmetic, config, .. } = *request;
        let (peer, direction, class, partition) = match operation {
            Operation::Collective(collective) => {
                let (algorithm, class) = match config {
                    None => self.choose(collective, bytes, arithmetic),
                    Some(config) => (config.algorithm(), self.class_of(collective, arithmetic, config)),
                };
                if let Some(selection) = self.on_copy_engines(collective, algorithm, class, request) {
                    return selection;
                }
                let schedule = self.schedule(collective, algorithm, class, request);
                return Selection { schedule, path: self.path(collective, request, &schedule) };
            }
            Operation::Transfer(peer, direction) => {
                let class = self.transfer_class(peer, bytes);
                (peer, direction, class, Partition::new(bytes, 1, 1, class))
            }
            Operation::Signals(peer, direction, channel) => {
                // A rank's own calls are in order anyway.
                let count = if peer == self.programs.rank { 1 } else { bytes };
                let class = self.layout.class(Traffic::Signal, Protocol::Simple);
                (peer, direction, class, Partition::signals(count, channel.into()))
            }
            Operation::Access(..) => unreachable!("a put or a get is a plain copy"),
        };
        let program = self.programs.transfer(peer, direction);
        Selection {
            schedule: Schedule { algorithm: None, program, class, partition, gates: 0 },
            path: Path::Copies,
        }
    }

    /// The schedule that it has selected for the operation before.
    #[inline(always)]
    pub(crate) fn recall(&self, operation: Operation, outline: &Outline) -> Schedule<'_> {
        let Outline { algorithm, class, partition, gates } = *outline;
        let program = match (operation, algorithm) {
            (Operation::Collective(collective), Some(algorithm)) => self.program(collective, algorithm),
            (Operation::Transfer(peer, direction) | Operation::Signals(peer, direction, _), _) => {
                self.programs.transfer(peer, direction)
            }
            _ => unreachable!("the outline is of that operation"),
        };
        Schedule { algorithm, program, class: self.layout.class(class.0, class.1), partition, gates }
    }

    fn schedule<'a>(
        &'a self,
        collective: Collective,
        algorithm: Algorithm,
        class: &'a BufferClass,
        request: &Request,
    ) -> Schedule<'a> {
        let program = self.program(collective, algorithm);
        let cut = |class| (class, self.partition(collective, program, class, request));
        let may_be_short = class.traffic == Traffic::AllPairs && class.protocol == Protocol::Ll;
        let deep = may_be_short.then(|| cut(self.layout.class(Traffic::Short, Protocol::Ll)));
        let (class, partition) = deep.filter(|it| it.1.is_short()).unwrap_or_else(|| cut(class));
        let gates =
            match self.agreement.time_sliced.then(|| algorithm.runs_as(collective, &self.programs.placement))
            {
                Some(Algorithm::OneShot) => 1,
                Some(Algorithm::TwoShot) => 2,
                _ => 0,
            };
        Schedule { algorithm: Some(algorithm), program, class, partition, gates }
    }

    fn partition(
        &self,
        collective: Collective,
        program: &Program,
        class: &BufferClass,
        request: &Request,
    ) -> Partition {
        let mut narrowed = *class;
        if let Some(ctas) = request.config.and_then(AlgoConfig::ctas) {
            let each = match class.traffic.is_straight_line() {
                true => TEAMS_PER_BLOCK,
                false => class.queues.channels.div_ceil(self.agreement.ctas),
            };
            narrowed.queues.channels = class.queues.channels.min(ctas * each);
        }
        Partition::new(request.bytes, collective.parts(self.agreement.ranks), program.chunks(), &narrowed)
    }

    fn program(&self, collective: Collective, algorithm: Algorithm) -> &Program {
        self.programs.collective(collective, algorithm).expect("only an algorithm that applies is chosen")
    }

    /// `bytes` is those of the call's count.
    fn choose(
        &self,
        collective: Collective,
        bytes: usize,
        arithmetic: Option<Arithmetic>,
    ) -> (Algorithm, &BufferClass) {
        let Agreement { ranks, domains, host_ranks, sharers, .. } = self.agreement;
        if domains == 1 && (ranks == 1 || host_ranks > 0 || sharers > 1) {
            self.choose_as_measured(collective, bytes, arithmetic)
        } else {
            self.choose_by_model(collective, bytes, arithmetic)
        }
    }

    /// Whether an algorithm reduces in rank order on these hosts.
    fn reduces_in_rank_order(&self, collective: Collective, algorithm: Algorithm) -> bool {
        algorithm.runs_as(collective, &self.programs.placement).keeps_rank_order(collective)
    }

    /// With no arithmetic, it is as for a sum of float32.
    fn doer(&self, arithmetic: Option<Arithmetic>) -> Doer {
        match arithmetic.map_or(Some(Summand::F32), |it| it.summand()) {
            _ if !is_plain(arithmetic) => Doer::Interpreter,
            Some(summand) if self.network_sums[summand as usize] => Doer::NetworkToo,
            Some(_) if self.programs.placement.multicasts => Doer::SwitchToo,
            _ => Doer::AnyKernel,
        }
    }

    /// Whether an algorithm has a plan for the collective, and can do its arithmetic in a protocol that is allowed.
    fn applies(&self, collective: Collective, algorithm: Algorithm, doer: Doer) -> bool {
        self.may_serve(collective, algorithm)
            && (doer >= Doer::SwitchToo || !algorithm.multicasts())
            && (doer == Doer::NetworkToo || algorithm != Algorithm::CollNet)
            && self.protocols_of(collective, algorithm).next().is_some()
            && self.programs.collective(collective, algorithm).is_some()
    }

    fn protocols_of(&self, collective: Collective, algorithm: Algorithm) -> impl Iterator<Item = Protocol> {
        self.protocols(Some(collective), Protocol::ALL)
            .filter(move |&it| it == Protocol::Simple || !algorithm.multicasts())
    }

    /// Whether `ALLFOLD_REPRODUCIBLE` lets an algorithm serve.
    fn may_serve(&self, collective: Collective, algorithm: Algorithm) -> bool {
        !self.settings.reproducible || algorithm.keeps_rank_order(collective)
    }

    /// Whether `NCCL_ALGO` does. It gives way if it allows none that applies.
    fn is_asked_for(&self, collective: Collective, algorithm: Algorithm) -> bool {
        self.settings.algorithms.allows(Some(collective), algorithm as usize)
    }

    /// The protocols that the links can carry, in the given order, but only those of `NCCL_PROTO` if it has any.
    fn protocols(
        &self,
        collective: Option<Collective>,
        order: [Protocol; 3],
    ) -> impl Iterator<Item = Protocol> {
        let met = self.meets_protocols(collective);
        let allowed = move |protocol| !met || self.settings.protocols.allows(collective, protocol as usize);
        order.into_iter().filter(move |&protocol| self.can_use(protocol) && allowed(protocol))
    }

    fn meets_protocols(&self, collective: Option<Collective>) -> bool {
        Protocol::ALL
            .iter()
            .any(|&it| self.can_use(it) && self.settings.protocols.allows(collective, it as usize))
    }

    /// Whether the links can carry a protocol.
    fn can_use(&self, protocol: Protocol) -> bool {
        self.layout.class(Traffic::Collective, protocol).queues.channels > 0
            && (protocol != Protocol::Ll128 || self.whole_lines)
    }

    /// Whether the communicator has links for the straight-line kernel.
    fn has_all_pairs_kernel(&self) -> bool {
        self.layout.channels(Traffic::AllPairs) > 0
    }

    fn class_of(
        &self,
        collective: Collective,
        arithmetic: Option<Arithmetic>,
        config: AlgoConfig,
    ) -> &BufferClass {
        self.class(collective, config.algorithm(), config.protocol(), is_plain(arithmetic))
    }

    /// That of a straight-line kernel if the call [`is_plain`], the kernel runs its plan and the links are there.
    fn class(
        &self,
        collective: Collective,
        algorithm: Algorithm,
        protocol: Protocol,
        is_plain: bool,
    ) -> &BufferClass {
        if algorithm.multicasts() {
            return links::multicast_class(&self.layout, &self.agreement);
        }
        let straight_line = self.program(collective, algorithm).straight_line().filter(|_| is_plain);
        let is_adjacent = algorithm == Algorithm::Ring && self.has_rings_in_rank_order;
        let preferred = straight_line.into_iter().chain(is_adjacent.then_some(Traffic::Adjacent));
        let is_wide = self.agreement.domains > 1 && algorithm.has_few_peers();
        (preferred.map(|it| self.layout.class(it, protocol)).find(|it| it.queues.channels > 0))
            .unwrap_or_else(|| {
                self.layout.class(if is_wide { Traffic::Wide } else { Traffic::Collective }, protocol)
            })
    }

    /// Says so if `NCCL_PROTO` allows nothing that the links can carry.
    pub fn warn_of_unmet_choice(&self) {
        if !Collective::all(0).map(Some).into_iter().chain([None]).all(|it| self.meets_protocols(it)) {
            log::warn!(
                "NCCL_PROTO={} cannot be met, so another protocol is used: LL needs every rank on a GPU and two on a host, \
                 and LL128 also needs P2P within one GPU or over NVLink",
                self.settings.protocols.text
            );
        }
    }
}
