//! The steps of init after the bootstrap has begun: the ranks agree on the links, map them, and make their executors.
//!
//! Every step is collective, so all ranks take the same steps in the same order.

use std::sync::Arc;

use allfold_control::Bootstrap;
use allfold_control::UniqueId;
use allfold_control::health::{Health, Membership, Options, Process, Watchdog};
use allfold_control::net::{Endpoint, Reservation};
use allfold_cuda::{Context, OwnedStream, Stream};
use allfold_exec::cpu::{self, Fragments};
use allfold_exec::gpu::{self, Events, Launch, Order};
use allfold_kernels::{Connector, OpTag, Protocol};
use allfold_plugins::Job;
use allfold_transports::{Direction, Gate, Layout, Traffic, connector_index};

use super::joiner::Joiner;
use super::network::Networking;
use super::routing::{Routed, Routing};
use super::timer::PhaseTimer;
use super::{collnet, scratch};
use crate::comm::Comm;
use crate::comm::lineage::Lineage;
use crate::comm::mailbox::Mailbox;
use crate::comm::observers::Observers;
use crate::comm::remote::RemoteLinks;
use crate::comm::runner::{Engine, GpuEngine, Runner};
use crate::error::Result;
use crate::op::signature;
use crate::registry::ipc::{Ipc, Owner};
use crate::registry::window::{Team, Windows};
use crate::registry::{Registry, multicast};
use crate::select::{Findings, Selector, links};
use crate::settings::{FailureSettings, NetworkSettings, Settings};
use crate::state::abort::{AbortState, Hold};
use crate::state::agreement::{Agreement, Gpu, RankInfo};
use crate::state::guard::Guards;
use crate::state::identity::Identity;
use crate::state::monitor::Monitor;
use crate::state::resources::{Resources, SharedResources};
use crate::state::topology::LocalTopology;

pub fn connect(joiner: &Joiner, bootstrap: &mut Bootstrap, mut timer: PhaseTimer) -> Result<Comm> {
    let Joiner { rank, ranks, context, options, ref abort, .. } = *joiner;
    let (settings, topology) = (Settings::from_environment()?.or(options), LocalTopology::take(context)?);
    let reservation = reserve_descriptors(joiner, bootstrap)?;
    let endpoint = Endpoint::open_with(bootstrap.is_networked(), reservation.is_none())?;
    let (ids, mut infos, membership) = exchange_infos(joiner, &settings, &endpoint, bootstrap)?;
    exchange_link_speeds(rank, &mut infos, &topology, bootstrap)?;
    timer.end("bootstrap");
    let (identity, agreement) = (Identity { id: ids[0], rank, ranks, context }, Agreement::reach(&infos)?);

    // Whatever is allocated goes to the shared resources, even if init fails.
    let shared = &SharedResources::of(identity.id);
    let resources = &mut *shared.pending();
    resources.descriptors = reservation;
    let shares_unasked = agreement.sharers > 1 && infos.iter().any(|info| info.settings.sharing.is_none());
    let failure =
        settings.failure.clone().agree(infos.iter().map(|info| &info.settings.failure), shares_unasked);
    let watchdog = Watchdog::start(rank, membership, endpoint, watchdog_options(&failure), abort.clone())?;
    let health = Arc::clone(resources.watchdog.insert(watchdog));
    let _entered = context.map(Context::enter).transpose()?;
    let stream = context.map(OwnedStream::new).transpose()?;
    let gpu = context.zip(stream.as_deref().copied());
    let mut init =
        Init { identity, settings, failure, topology, abort, health, gpu, bootstrap, resources, shared };

    let mut routed = init.link_within_domains(&mut infos, agreement)?;
    let by_fabric = infos[rank].clique.is_some();
    let domain =
        Vec::from_iter((0..ranks).filter(|&it| routed.fabric.domains[it] == routed.fabric.domains[rank]));
    let member =
        context.map(|context| multicast::Member { rank, domain, context, by_fabric, space: Arc::default() });
    let scratch = init.make_scratch(&routed, member.as_ref())?;
    routed.fabric.multicasts = scratch.is_some();
    let (agreement, job) = (routed.agreement, init.job(routed.agreement));
    let can_map =
        |a: usize, b: usize| routed.fabric.p2p[a].contains(&b) || infos[a].gpu.or(infos[b].gpu).is_none();
    let team = Team::of(rank, &routed.fabric.domains, can_map).map(|it| it.by_fabric(by_fabric));
    timer.end("links");
    let (selector, connectors) = init.link_domains_and_select(routed, &infos, options.traffic_class)?;
    timer.end("topology and network");
    let team = team.map(|team| init.guard_windows(team, selector.layout(), &connectors));
    // SAFETY: the mailbox keeps the shared resources, which hold the memory of the routes.
    let tagged = (agreement.host_ranks == ranks).then(|| unsafe {
        Fragments::new(*selector.layout().class(Traffic::Tagged, Protocol::Simple), &connectors)
    });
    let engine = init.start_engine(agreement, connectors, scratch)?;
    timer.end("executor");
    let registry = Registry {
        windows: Windows::new(
            team,
            &identity,
            &abort.word,
            scratch.and(member).filter(|_| agreement.domains == 1),
            init.resources,
        ),
        ipc: init.agree_on_ipc(&selector)?,
    };
    timer.end("IPC");
    init.warn_of_settings(agreement, &selector);
    let observers = Observers::new(job, agreement.ctas);
    init.await_all()?;
    timer.end("watchdogs");
    log::info!("rank {rank} is ready after {timer}");

    let monitor = Monitor::new(abort.clone(), init.health, init.resources.events.clone());
    let lineage = Lineage::new(joiner.old_ranks(), options, ids);
    let remote = RemoteLinks::new(
        init.resources,
        selector.layout(),
        agreement,
        FailureSettings::init_timeout(options.timeout),
    );
    let mailbox = tagged.map(|links| {
        let unopened = Vec::from_iter((0..ranks).filter(|&it| agreement.is_sparse && selector.is_remote(it)));
        Mailbox::new(identity, links, (remote.clone(), unopened), monitor.clone(), shared.clone())
    });
    let runner = Runner::new(engine, agreement.ctas, remote, init.resources);
    Ok(Comm { identity, lineage, selector, observers, registry, monitor, mailbox, runner })
}

/// `None` if any rank's process is short of them. The communicator then shares its connections with others.
fn reserve_descriptors(joiner: &Joiner, bootstrap: &mut Bootstrap) -> Result<Option<Reservation>> {
    let own = Reservation::new(joiner.ranks);
    let short = bootstrap.all_gather(own.is_none())?.iter().position(|&it| it);
    if let Some(rank) = short.filter(|_| joiner.rank == 0) {
        log::info!(
            "the communicator shares its connections, since the process of rank {rank} is short of descriptors (see ulimit -Hn)"
        );
    }
    Ok(own.filter(|_| short.is_none()))
}

/// Gives a new id of each rank, since the one that they have joined with may be used again, each rank's account of itself,
/// and what the watchdog needs to reach them.
fn exchange_infos(
    &Joiner { rank, context, .. }: &Joiner,
    settings: &Settings,
    endpoint: &Endpoint,
    bootstrap: &mut Bootstrap,
) -> Result<(Vec<UniqueId>, Vec<RankInfo>, Membership)> {
    let mut info = RankInfo::new(bootstrap.scope(), context.map(Gpu::of).transpose()?, settings.clone());
    info.time_sliced = context.filter(|it| it.device().is_time_sliced()).map(|_| std::process::id());
    info.architecture = context.map_or(Ok(0), |it| it.device().architecture())?;
    info.lacks_cores = context.is_none() && bootstrap.cores_for_each_rank()? <= 1.0;
    let own = (bootstrap.new_id()?, info, Process::this(rank), endpoint.contact().clone());
    let (ids, infos, processes, contacts): (Vec<_>, _, Vec<_>, _) =
        bootstrap.all_gather(own)?.into_iter().collect();
    let job = format!("{:?}", ids[0]);
    Ok((ids, infos, Membership { job, processes: processes.into(), contacts }))
}

/// Ranks on one GPU need not wait for the machine to be detected.
fn exchange_link_speeds(
    rank: usize,
    infos: &mut [RankInfo],
    topology: &LocalTopology,
    bootstrap: &mut Bootstrap,
) -> Result<()> {
    let gpus = || infos.iter().flat_map(|it| it.gpu).map(|it| it.uuid);
    if gpus().min() != gpus().max() {
        let own =
            topology.nvlink_speed(gpus()).map(|speed| if infos[rank].settings.p2p { speed } else { 0.0 });
        infos.iter_mut().zip(bootstrap.all_gather(own)?).for_each(|(info, speed)| info.nvlink_speed = speed);
    }
    Ok(())
}

fn watchdog_options(failure: &FailureSettings) -> Options {
    Options {
        describe: signature::describe,
        digest: OpTag::digest,
        timeout: failure.timeout,
        host_timeout: failure.host_timeout(),
        records: failure.records.clone(),
    }
}

/// What the steps have in common once the watchdog runs.
struct Init<'a, 'b> {
    identity: Identity,
    settings: Settings,
    /// As all ranks have agreed on them.
    failure: FailureSettings,
    topology: LocalTopology,
    abort: &'a Arc<AbortState>,
    health: Arc<Health>,
    /// The rank's context, which is current, and a stream in it.
    gpu: Option<(Context, Stream)>,
    bootstrap: &'a mut Bootstrap<'b>,
    resources: &'a mut Resources,
    shared: &'a Arc<SharedResources>,
}

impl Init<'_, '_> {
    fn job(&self, agreement: Agreement) -> Job {
        let Identity { id, rank, ranks, .. } = self.identity;
        Job { id: id.digest(), rank, ranks, hosts: agreement.domains }
    }

    fn link_within_domains(&mut self, infos: &mut [RankInfo], agreement: Agreement) -> Result<Routed> {
        let Self { identity, ref topology, gpu, ref mut bootstrap, ref mut resources, .. } = *self;
        Routing { identity, infos, topology, gpu, bootstrap, resources }.run(agreement)
    }

    fn make_scratch(
        &mut self,
        routed: &Routed,
        member: Option<&multicast::Member>,
    ) -> Result<Option<[u64; 2]>> {
        match member.zip(self.gpu) {
            Some((member, (_, stream))) if routed.agreement.asks_for_multicast => {
                let class = links::multicast_class(&routed.layout, &routed.agreement);
                scratch::set_up(member, class, stream, self.resources, self.bootstrap)
            }
            _ if self.settings.multicast && self.identity.rank == 0 => {
                log::info!(
                    "NVLS needs NCCL_NVLS_ENABLE=1 on all ranks, a GPU for each, and two or more in every NVLink domain"
                );
                Ok(None)
            }
            _ => Ok(None),
        }
    }

    /// The network's speed enters the selector, which in turn says which links between hosts must be wide.
    fn link_domains_and_select(
        &mut self,
        routed: Routed,
        infos: &[RankInfo],
        traffic_class: Option<u8>,
    ) -> Result<(Selector, Vec<Connector>)> {
        let Routed { agreement, layout, routes, mut fabric } = routed;
        let (job, topology, context) = (self.job(agreement), &self.topology, self.identity.context);
        let shares = self.resources.descriptors.is_none();
        let (hosts, domains) = (&fabric.hosts.clone(), &fabric.domains.clone());
        let networking = |settings| Networking {
            job,
            hosts,
            domains,
            settings,
            topology,
            layout: &layout,
            shares,
            context,
        };
        let agree = || networking(NetworkSettings::with_traffic_class(traffic_class)?).agree(self.bootstrap);
        let uplink = (agreement.domains > 1).then(agree).transpose()?;
        fabric.network = uplink.as_ref().map(|uplink| uplink.network);
        let findings = Findings {
            id: self.identity.id,
            job,
            topology,
            infos,
            agreement,
            layout: layout.clone(),
            fabric,
        };
        let mut selector = Selector::agree(findings, self.bootstrap)?;
        let mut connectors = selector.layout().table(routes.into_iter());
        if let Some(mut uplink) = uplink {
            self.resources.transport = Some(uplink.means.clone());
            let (peers, plugin) = (selector.remote_links_at_init(), uplink.plugin.take());
            let proxies = uplink.start(
                (selector.layout(), &peers),
                &self.abort.word,
                &self.health,
                &mut connectors,
                self.bootstrap,
            )?;
            let proxies = self.resources.proxies.insert(proxies.into());
            if agreement.asks_for_collnet {
                let member = collnet::Member {
                    job,
                    plugin,
                    rail: selector.rail(),
                    context,
                    timeout: self.health.host_timeout(),
                };
                selector.network_sums =
                    member.join(proxies, selector.layout(), &mut connectors, self.bootstrap)?;
            }
        }
        Ok((selector, connectors))
    }

    fn guard_windows(
        &self,
        team: Team,
        layout: &Layout,
        connectors: &[Connector],
    ) -> (Arc<Team>, Arc<Guards>) {
        let first_channel = |peer| {
            let place = layout.place(Traffic::Collective, peer).expect("the ranks of a domain have links");
            [Direction::Receive, Direction::Send].map(|it| connectors[connector_index(place, it)])
        };
        let (Identity { rank, context, .. }, health) = (self.identity, self.health.clone());
        let guards = Arc::new(Guards::new(
            rank,
            team.ranks(),
            context,
            first_channel,
            health,
            self.resources,
            self.shared.clone(),
        ));
        self.abort.close_at_release(&guards);
        (team.into(), guards)
    }

    /// Only ranks that are time-sliced on a GPU have one.
    fn share_gate(&mut self, agreement: Agreement) -> Result<Option<Gate>> {
        let Identity { rank, ranks, .. } = self.identity;
        let share = || self.bootstrap.share(&Vec::from_iter(0..ranks), || Gate::create(ranks));
        let file = agreement.time_sliced.then(share).transpose()?.flatten();
        let gate = file.map(|file| Gate::new(&file, rank)).transpose()?;
        Ok(gate.inspect(|gate| self.abort.word.guard(gate.clone())))
    }

    fn start_engine(
        &mut self,
        agreement: Agreement,
        connectors: Vec<Connector>,
        scratch: Option<[u64; 2]>,
    ) -> Result<Engine> {
        let (gate, shared_resources) = (self.share_gate(agreement)?, self.shared.clone());
        let Some((context, stream)) = self.gpu else {
            // SAFETY: the shared resources hold the memory of the routes.
            let executor = unsafe { cpu::Executor::new(connectors) };
            return Ok(Engine::Host { executor, _resources: shared_resources });
        };
        let (rank, is_shared, word) = (self.identity.rank, agreement.sharers > 1, &self.abort.word);
        let executor =
            gpu::Executor::new(context, rank, is_shared, &connectors, word, gate.as_ref(), stream)?
                .with_scratch(scratch);
        let executor = self.resources.executor.insert(executor.into()).clone();
        let events = self.resources.events.insert(Events::new(context)?.into()).clone();
        let (limit, may_trap) = (self.failure.abort_timeout(), context.device().is_time_sliced());
        self.abort.hold_kernels(&events, Hold { rank, limit, gpu: context.device().uuid()?, may_trap });
        Ok(Engine::Gpu(Box::new(GpuEngine {
            executor,
            order: Order::new(events, self.settings.orders_graphs),
            implicit_order: (self.settings.implicit_order == Some(true)).then(Default::default),
            launch: Launch::default(),
            registrations: Vec::new(),
            shared_resources,
        })))
    }

    fn agree_on_ipc(&mut self, selector: &Selector) -> Result<Option<Ipc>> {
        let Some(context) = self.identity.context.filter(|_| selector.may_use_ipc()) else { return Ok(None) };
        let (rank, abort, timeout) = (self.identity.rank, self.abort.word.clone(), self.failure.timeout);
        Ipc::agree(Owner { rank, context, abort, timeout }, self.settings.ipc, self.resources, self.bootstrap)
    }

    fn warn_of_settings(&self, agreement: Agreement, selector: &Selector) {
        if self.identity.rank == 0 {
            selector.warn_of_unmet_choice();
            if agreement.sharers > 1 && self.settings.sharing.is_none() {
                warn_of_sharing(agreement.sharers);
            }
        }
    }

    /// No rank's init ends before all are ready and watched, and all that init has found is in the log.
    fn await_all(&mut self) -> Result<()> {
        self.bootstrap.wait_for(|| self.health.await_connected())?;
        Ok(self.bootstrap.all_gather(()).map(drop)?)
    }
}

fn warn_of_sharing(sharers: usize) {
    static WARNED: std::sync::Once = std::sync::Once::new();
    WARNED.call_once(|| {
        log::warn!("{sharers} ranks share one GPU. If that is intended, set NCCL_MULTI_RANK_GPU_ENABLE=1")
    });
}
