//! Init after the ranks have met: they agree on the links, map them, and make their executors.

use std::sync::{Arc, Mutex};

use allfold_control::Rendezvous;
use allfold_cuda::OwnedStream;
use allfold_exec::cpu;
use allfold_exec::gpu::{self, Events, Launch, Order};
use allfold_transports::p2p::{Arena, PeerArena};
use allfold_transports::{Layout, Route, shm};
use serde::{Deserialize, Serialize};

use crate::Builder;
use crate::agreement::{Agreement, Gpu, Profile};
use crate::communicator::Rank;
use crate::error::{Result, ensure};
use crate::estate::{Estate, Holdings};
use crate::programs::Programs;
use crate::schedule::{Engine, GpuEngine};
use crate::settings::Settings;
use crate::tuning::{self, Tuning};

/// How one rank can write to another's GPU memory. A pair has the lesser of its two directions.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Reach {
    None,
    /// Only eight bytes are sure to arrive together.
    Words,
    /// Within one GPU or over NVLink, 128 bytes are.
    Lines,
}

pub fn connect(builder: &Builder, meeting: &mut Rendezvous) -> Result<Rank> {
    let Builder { id, rank, ranks, context, max_ctas, ref abort } = *builder;
    let mut settings = Settings::from_environment()?;
    settings.max_ctas = settings.max_ctas.or(max_ctas);
    let profiles = meeting.all_gather(Profile::new(context.map(Gpu::of).transpose()?, settings.clone()))?;
    let agreement = Agreement::reach(&profiles)?;
    let layout = tuning::layout(&agreement);

    let estate = Estate::of(id);
    // Whatever is allocated goes to the estate, even if init fails.
    let mut holdings = estate.holdings();
    let _entered = context.map(|context| context.enter()).transpose()?;
    let gpu = context.map(|context| OwnedStream::new(context).map(|stream| (context, stream))).transpose()?;
    let wants_p2p = |profile: &Profile| profile.gpu.is_some() && profile.settings.p2p;
    if let Some((context, stream)) = &gpu
        && wants_p2p(&profiles[rank])
        && profiles.iter().filter(|profile| wants_p2p(profile)).count() > 1
    {
        holdings.arena = Some(Arena::new(*context, &layout, **stream)?);
    }
    let (routes, least_reach) = route(builder, &profiles, &layout, meeting, &mut holdings)?;
    let ports = layout.ports(&routes);

    let engine = match &gpu {
        // SAFETY: the estate holds the memory of the routes.
        None => Engine::Host { executor: unsafe { cpu::Executor::new(ports) }, _estate: estate.clone() },
        Some((context, stream)) => {
            let executor = holdings
                .executor
                .insert(gpu::Executor::new(*context, rank, &ports, abort, **stream)?.into())
                .clone();
            let events = holdings.events.insert(Events::new(*context)?.into()).clone();
            let order = Order::new(events, settings.orders_graphs);
            Engine::Gpu(Box::new(GpuEngine {
                executor,
                order,
                launch: Launch::default(),
                estate: estate.clone(),
            }))
        }
    };
    // Nobody sends before every inbox is cleared and mapped.
    meeting.all_gather(())?;

    let unasked_sharing = agreement.sharers > 1 && settings.sharing.is_none();
    let tuning = Tuning::new(agreement, agreement.host_ranks == 0 && least_reach == Reach::Lines, settings);
    if rank == 0 {
        tuning.warn_of_unmet_choice();
        if unasked_sharing {
            warn_of_sharing(agreement.sharers);
        }
    }
    Ok(Rank {
        id,
        rank,
        ranks,
        context,
        max_ctas,
        ctas: agreement.ctas,
        layout,
        tuning,
        programs: Programs::new(ranks, rank),
        abort: abort.clone(),
        splits: 0.into(),
        events: holdings.events.as_ref().map(Arc::clone),
        engine: Mutex::new(engine),
    })
}

fn warn_of_sharing(sharers: usize) {
    static WARNED: std::sync::Once = std::sync::Once::new();
    WARNED.call_once(|| {
        log::warn!("{sharers} ranks share one GPU. If that is intended, set NCCL_MULTI_RANK_GPU_ENABLE=1")
    });
}

/// Maps the inboxes to and from every peer. Also returns the least reach between any two ranks.
fn route(
    builder: &Builder,
    profiles: &[Profile],
    layout: &Layout,
    meeting: &mut Rendezvous,
    holdings: &mut Holdings,
) -> Result<(Vec<Route>, Reach)> {
    let Builder { rank, ranks, context, .. } = *builder;
    let offers = meeting.all_gather(holdings.arena.as_ref().map(|arena| arena.offer()))?;
    holdings.peers = offers
        .iter()
        .enumerate()
        .map(|(peer, offer)| -> Option<PeerArena> {
            let reached = holdings.arena.as_ref()?.reach(offer.as_ref().filter(|_| peer != rank)?);
            reached
                .inspect_err(|why| {
                    log::warn!("rank {rank} cannot use P2P to rank {peer}, so they use shared memory: {why}")
                })
                .ok()
        })
        .collect();
    let reach = |peer: usize| match (&holdings.peers[peer], profiles[rank].gpu, profiles[peer].gpu) {
        (Some(_), Some(own), Some(other))
            if own == other || allfold_cuda::has_nvlink(own.uuid, other.uuid) =>
        {
            Reach::Lines
        }
        (Some(_), ..) => Reach::Words,
        (None, ..) => Reach::None,
    };
    let reaches = meeting.all_gather((0..ranks).map(reach).collect::<Vec<_>>())?;
    let between = |a: usize, b: usize| reaches[a][b].min(reaches[b][a]);

    let pairs = || (0..ranks).flat_map(|a| (0..a).map(move |b| (b, a)));
    let least = pairs().map(|(a, b)| between(a, b)).min().unwrap_or(Reach::Lines);
    for (a, b) in pairs().filter(|&(a, b)| between(a, b) == Reach::None) {
        let allowed = profiles[a].settings.shared_memory && profiles[b].settings.shared_memory;
        ensure!(
            allowed,
            Usage,
            "ranks {a} and {b} cannot use P2P, and NCCL_SHM_DISABLE forbids shared memory"
        );
    }
    let file = (least == Reach::None).then(|| meeting.share(|| shm::create(layout))).transpose()?;

    let mut routes = vec![Route::default(); ranks];
    for peer in (0..ranks).filter(|&peer| peer != rank) {
        if let (Some(file), Reach::None) = (&file, between(rank, peer)) {
            let (route, views) = shm::connect(file, layout, (rank, peer), context)?;
            holdings.views.extend(views);
            routes[peer] = route;
        } else if let (Some(arena), Some(peer_arena)) = (&holdings.arena, &holdings.peers[peer]) {
            routes[peer] = arena.route(layout, (rank, peer), peer_arena);
        }
    }
    let shared = holdings.views.len() / 2;
    log::info!(
        "rank {rank} of {ranks} reaches {} peers by P2P and {shared} by shared memory",
        ranks - 1 - shared
    );
    Ok((routes, least))
}
