//! A running block. Its warps take turns at random. In a round, each thread of a warp runs until it must
//! wait for others, so what converged threads do between two such points happens at one moment.

use std::sync::Arc;

use fastrand::Rng;

use super::thread::{Kernel, Kind, Request, Stacks, Thread, Vector};
use super::view::View;
use crate::handles::Ticket;
use crate::memory::Memory;

pub const WARP: usize = 32;

/// A launch.
pub struct Grid {
    pub kernel: Kernel,
    pub argument: Vec<Vector>,
    pub blocks: usize,
    pub rows: usize,
    pub threads: usize,
    pub shared_bytes: usize,
    /// It finishes once all blocks have started.
    pub launch_completion: Option<Ticket>,
    /// Whether it may start once the kernels before it have admitted it.
    pub starts_early: bool,
}

/// Threads by their bits.
#[derive(Clone)]
struct Warp {
    alive: u32,
    ready: u32,
    /// Those that wait for the rest of the warp.
    gathered: u32,
    /// Whether the round has ended one turn of a wait.
    polls: bool,
    /// The lines that it waits on, if its last turn saw nothing new in them.
    watches: Vec<u64>,
}

#[derive(Default)]
struct Barrier {
    arrived: Vec<usize>,
    vote: u64,
}

pub struct Block {
    grid: Arc<Grid>,
    index: usize,
    threads: Vec<Thread>,
    /// By thread: what it gets when it next runs.
    answers: Vec<Vector>,
    /// By thread: its part in what the warp does together.
    offers: Vec<Option<Request>>,
    warps: Vec<Warp>,
    barriers: [Barrier; 16],
    shared: Vec<Vector>,
    view: View,
    /// The threads that await the kernels before this one, unless those have ended.
    early: Option<Vec<usize>>,
    pub has_admitted: bool,
    pub has_trapped: bool,
}

fn word(value: usize) -> Vector {
    Vector([value as u64, 0])
}

fn bits(mask: u32) -> impl Iterator<Item = usize> {
    (0..WARP).filter(move |bit| mask >> bit & 1 != 0)
}

impl Block {
    pub fn new(grid: Arc<Grid>, index: usize, gpu: usize, stacks: &mut Stacks) -> Self {
        // SAFETY: the launch checked the argument's size, and the block keeps the grid.
        let thread = |_| unsafe { Thread::new(grid.kernel, grid.argument.as_ptr(), stacks) };
        Self {
            threads: (0..grid.threads).map(thread).collect(),
            answers: vec![Vector::default(); grid.threads],
            offers: vec![None; grid.threads],
            warps: vec![
                Warp {
                    alive: u32::MAX,
                    ready: u32::MAX,
                    gathered: 0,
                    polls: false,
                    watches: Vec::new()
                };
                grid.threads / WARP
            ],
            barriers: Default::default(),
            shared: vec![Vector([0xdbdb_dbdb_dbdb_dbdb; 2]); grid.shared_bytes.div_ceil(16)],
            view: View::new(gpu),
            early: Some(Vec::new()),
            has_admitted: false,
            has_trapped: false,
            grid,
            index,
        }
    }

    /// A kernel ends only once its stores have arrived.
    pub fn is_done(&self) -> bool {
        self.warps.iter().all(|warp| warp.alive == 0) && self.view.is_settled()
    }

    /// The kernels before this one have ended.
    pub fn follow_predecessors(&mut self) {
        if let Some(early) = self.early.take() {
            self.view.acquire();
            early.into_iter().for_each(|thread| self.wake(thread, Vector::default()));
        }
    }

    /// Returns whether anything happened other than waiting. To save time, a warp that waits mostly sits out
    /// until its lines change, unless `eager` is set.
    pub fn advance(
        &mut self,
        memory: &mut Memory,
        random: &mut Rng,
        stacks: &mut Stacks,
        eager: bool,
    ) -> bool {
        let (warps, mut progress) = (self.warps.len(), false);
        let first = random.usize(..warps);
        for warp in (first..warps).chain(0..first) {
            let watches = &self.warps[warp].watches;
            if eager || watches.is_empty() || random.u8(..) == 0 || self.view.has_news(watches, memory) {
                progress |= self.take_turn(warp, memory, random, stacks);
            }
        }
        self.view.deliver_some(memory, random) | progress
    }

    fn take_turn(&mut self, warp: usize, memory: &mut Memory, random: &mut Rng, stacks: &mut Stacks) -> bool {
        let mut progress = false;
        self.warps[warp].polls = false;
        for _ in 0..random.u8(..64) {
            if self.warps[warp].ready == 0 || self.warps[warp].polls {
                break;
            }
            self.view.next_moment(random);
            let turn = random.u32(..WARP as u32);
            let ready = std::mem::take(&mut self.warps[warp].ready).rotate_right(turn);
            for lane in bits(ready).map(|bit| (bit + turn as usize) % WARP) {
                progress |= self.run_thread(warp * WARP + lane, memory, stacks);
            }
            self.gather(warp);
        }
        progress |= std::mem::take(&mut self.view.changed);
        let (polled, warp) = (std::mem::take(&mut self.view.polled), &mut self.warps[warp]);
        warp.watches = if warp.polls && !progress { polled } else { Vec::new() };
        progress
    }

    fn run_thread(&mut self, thread: usize, memory: &mut Memory, stacks: &mut Stacks) -> bool {
        let (warp, bit) = (thread / WARP, 1 << (thread % WARP));
        let mut answer = self.answers[thread];
        while let Some(request) = self.threads[thread].resume(answer, stacks) {
            answer = match request.kind {
                Kind::Thread => word(thread),
                Kind::Block => word(self.index % self.grid.blocks),
                Kind::Row => word(self.index / self.grid.blocks),
                Kind::Threads => word(self.grid.threads),
                Kind::Blocks => word(self.grid.blocks),
                Kind::Memory => word(self.shared.as_mut_ptr() as usize),
                Kind::Store => {
                    self.view.store(memory, &request);
                    Vector::default()
                }
                Kind::Add => {
                    self.view.add(memory, &request);
                    Vector::default()
                }
                Kind::Trap => {
                    self.has_trapped = true;
                    return true;
                }
                Kind::Fence => {
                    self.view.fence(memory, request.system);
                    Vector::default()
                }
                // It may be one turn of a wait.
                Kind::Load if request.bytes == 8 && (request.system || request.orders) => {
                    let value = self.view.load(memory, &request);
                    self.wake(thread, value);
                    self.warps[warp].polls = true;
                    return false;
                }
                Kind::Load => self.view.load(memory, &request),
                Kind::LoadSum => self.view.load_sum(memory, &request),
                Kind::StoreAll => {
                    self.view.store_all(memory, &request);
                    Vector::default()
                }
                Kind::AliasFence => {
                    self.view.has_fenced_aliases = true;
                    Vector::default()
                }
                Kind::AwaitPredecessor => match &mut self.early {
                    Some(early) => {
                        early.push(thread);
                        return true;
                    }
                    None => Vector::default(),
                },
                Kind::AdmitSuccessor => {
                    self.has_admitted = true;
                    Vector::default()
                }
                Kind::WarpAny | Kind::WarpRead => {
                    self.offers[thread] = Some(request);
                    self.warps[warp].gathered |= bit;
                    return false;
                }
                Kind::Barrier => {
                    self.arrive(thread, &request);
                    return true;
                }
            };
        }
        self.warps[warp].alive &= !bit;
        true
    }

    fn wake(&mut self, thread: usize, answer: Vector) {
        self.answers[thread] = answer;
        self.warps[thread / WARP].ready |= 1 << (thread % WARP);
    }

    fn arrive(&mut self, thread: usize, request: &Request) {
        let (barrier, Vector([vote, threads])) =
            (&mut self.barriers[request.address as usize], request.value);
        barrier.arrived.push(thread);
        barrier.vote |= vote;
        if barrier.arrived.len() == threads as usize {
            let Barrier { arrived, vote } = std::mem::take(barrier);
            arrived.into_iter().for_each(|thread| self.wake(thread, Vector([vote, 0])));
        }
    }

    /// Carries out a vote or a shuffle once all of the warp's threads have come to it.
    fn gather(&mut self, warp: usize) {
        let Warp { alive, gathered, .. } = self.warps[warp];
        if gathered != alive || alive == 0 {
            return;
        }
        let offers = &self.offers[warp * WARP..][..WARP];
        let offer = |lane: usize| offers[lane].as_ref().filter(|_| alive >> lane & 1 != 0);
        let any = (0..WARP).filter_map(offer).fold(0, |any, offer| any | offer.value.0[0]);
        let kind = (0..WARP).find_map(offer).map(|offer| offer.kind);
        for (lane, own) in (0..WARP).filter_map(|lane| Some((lane, offer(lane)?))) {
            demand!(Some(own.kind) == kind, "the threads of a warp are at different votes and shuffles");
            self.answers[warp * WARP + lane] = match own.kind {
                Kind::WarpAny => Vector([any, 0]),
                _ => {
                    offer(own.address as usize)
                        .unwrap_or_else(|| fault!("a shuffle reads an ended thread"))
                        .value
                }
            };
        }
        let warp = &mut self.warps[warp];
        (warp.ready, warp.gathered) = (alive, 0);
        // The kernels vote on whether data is missing.
        warp.polls |= kind == Some(Kind::WarpAny) && any != 0;
    }
}
