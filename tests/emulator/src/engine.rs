//! The thread that runs a process's submitted work. Every choice in it comes from the machine's seed.
//!
//! It starts work only when a call waits or the calls have paused. So work is as late as it may be, a
//! missing wait shows, and a test with one thread takes much the same course each time.

use std::time::{Duration, Instant};

use fastrand::Rng;
use parking_lot::MutexGuard;

use crate::driver::{DRIVER, Driver, FINISHED, SUBMITTED};
use crate::gpu::block::Block;
use crate::gpu::thread::Stacks;
use crate::handles::Ticket;
use crate::machine::{Link, machine};
use crate::memory::Memory;
use crate::queue::Work;

const PAUSE_IN_CALLS: Duration = Duration::from_millis(2);
const THREADS_PER_MULTIPROCESSOR: usize = 512;

struct Started {
    ticket: Ticket,
    gpu: usize,
    work: Work,
    /// Of a kernel, the blocks that have not found room yet.
    unplaced: Vec<usize>,
    /// The blocks that run, each with its multiprocessor.
    placed: Vec<(usize, Block)>,
}

struct Engine {
    random: Rng,
    started: Vec<Started>,
    /// By GPU, the free threads of each multiprocessor.
    room: Vec<Vec<usize>>,
    /// By GPU, the passes that it sits out.
    delays: Vec<u32>,
    stacks: Stacks,
}

pub fn run() -> ! {
    let machine = machine();
    let mut engine = Engine {
        random: Rng::with_seed(machine.seed),
        started: Vec::new(),
        room: vec![vec![THREADS_PER_MULTIPROCESSOR; machine.multiprocessors]; machine.gpus()],
        delays: vec![0; machine.gpus()],
        stacks: Stacks::default(),
    };
    let (mut driver, mut progress_at) = (DRIVER.lock(), Instant::now());
    loop {
        let calls_go_on =
            driver.waiters == 0 && driver.last_call.is_some_and(|at| at.elapsed() < PAUSE_IN_CALLS);
        if driver.queue.is_empty() || calls_go_on {
            let limit = if calls_go_on { PAUSE_IN_CALLS } else { Duration::from_secs(3600) };
            SUBMITTED.wait_for(&mut driver, limit);
            progress_at = Instant::now();
        } else if engine.pass(&mut driver) {
            (driver.stalled, progress_at) = (Duration::ZERO, Instant::now());
            MutexGuard::bump(&mut driver);
        } else {
            let stalled = progress_at.elapsed();
            driver.stalled = stalled;
            if stalled >= machine.patience {
                engine.refuse_crowding();
                FINISHED.notify_all();
            }
            // What is awaited must come from another process, or from a later call.
            let pause = Duration::from_micros(if stalled < PAUSE_IN_CALLS { 0 } else { 100 });
            MutexGuard::unlocked_fair(&mut driver, || {
                std::thread::yield_now();
                std::thread::sleep(pause);
            });
        }
    }
}

impl Engine {
    /// Gives all started work a turn, in any order. Returns whether anything got further.
    fn pass(&mut self, driver: &mut Driver) -> bool {
        for (ticket, gpu, work) in driver.queue.take_ready() {
            let blocks = if let Work::Kernel(grid) = &work { grid.blocks * grid.rows } else { 0 };
            let mut unplaced: Vec<_> = (0..blocks).collect();
            self.random.shuffle(&mut unplaced);
            self.started.push(Started { ticket, gpu, work, unplaced, placed: Vec::new() });
        }
        for delay in &mut self.delays {
            *delay = if self.random.u8(..64) == 0 { self.random.u32(..16) } else { delay.saturating_sub(1) };
        }

        let (mut started, mut progress) = (std::mem::take(&mut self.started), false);
        self.random.shuffle(&mut started);
        started.retain_mut(|it| {
            let finished = driver.has_trapped[it.gpu]
                || (self.delays[it.gpu] == 0 && self.advance(it, driver, &mut progress));
            if finished {
                // After a trap threads are left halfway, and their stacks cannot be unwound.
                std::mem::take(&mut it.placed).into_iter().for_each(std::mem::forget);
                progress = true;
                driver.queue.finish(it.ticket);
                FINISHED.notify_all();
            }
            !finished
        });
        self.started = started;
        progress
    }

    /// Returns whether the work has finished.
    fn advance(&mut self, it: &mut Started, driver: &mut Driver, progress: &mut bool) -> bool {
        // A wait looks at the abort word only after many turns.
        let (memory, eager) = (&mut driver.memory, driver.stalled > Duration::from_millis(100));
        let Work::Kernel(grid) = &it.work else { return perform(&it.work, it.gpu, memory) };
        let room = &mut self.room[it.gpu];
        if let Some(place) = room.iter().position(|&free| free >= grid.threads)
            && let Some(index) = it.unplaced.pop()
        {
            room[place] -= grid.threads;
            it.placed.push((place, Block::new(grid.clone(), index, it.gpu, &mut self.stacks)));
            *progress = true;
            if let Some(ticket) = grid.launch_completion.filter(|_| it.unplaced.is_empty()) {
                driver.queue.finish(ticket);
            }
        }
        let is_early = driver.queue.has_running_predecessor(it.ticket);
        it.placed.retain_mut(|(place, block)| {
            if !is_early {
                block.follow_predecessors();
            }
            *progress |= block.advance(memory, &mut self.random, &mut self.stacks, eager);
            room[*place] += if block.is_done() { grid.threads } else { 0 };
            !block.is_done()
        });
        if it.placed.iter().any(|(_, block)| block.has_trapped) {
            demand!(!machine().mps, "a kernel traps under MPS, which ends the server's other clients too");
            driver.has_trapped[it.gpu] = true;
        }
        if it.unplaced.is_empty() && it.placed.iter().all(|(_, block)| block.has_admitted) {
            driver.queue.admit_successors(it.ticket);
        }
        it.unplaced.is_empty() && it.placed.is_empty() && !is_early
    }

    fn refuse_crowding(&self) {
        if let Some(Started { gpu, .. }) = self.started.iter().find(|it| !it.unplaced.is_empty()) {
            fault!("more waiting blocks than fit on GPU {gpu}: they fill it, and others cannot start");
        }
    }
}

/// Does work that is no kernel. Returns false if it must wait.
fn perform(work: &Work, gpu: usize, memory: &mut Memory) -> bool {
    let mut write = |to, bytes, from: Option<u64>, write: &dyn Fn(*mut u8, *const u8)| {
        let (to, from) = (memory.resolve(to, bytes, None), from.map(|at| memory.resolve(at, bytes, None)));
        if to.home.is_none_or(|home| machine().link(gpu, home) != Link::Lost) {
            write(to.pointer, from.map_or(std::ptr::null(), |from| from.pointer));
        }
    };
    // SAFETY: each range is resolved just before its use, under the driver's lock.
    unsafe {
        match *work {
            Work::Copy { to, from, bytes } => {
                write(to, bytes, Some(from), &|to, from| to.copy_from(from, bytes))
            }
            Work::Fill { to, byte, bytes } => write(to, bytes, None, &|to, _| to.write_bytes(byte, bytes)),
            Work::Write { to, ref data } => {
                write(to, data.len(), None, &|to, _| to.copy_from(data.as_ptr(), data.len()))
            }
            Work::Wait { at, value, bytes } => {
                let pointer = memory.resolve(at, bytes, Some(gpu)).pointer;
                return match bytes {
                    4 => pointer.cast::<u32>().read_volatile().wrapping_sub(value as u32) as i32 >= 0,
                    _ => pointer.cast::<u64>().read_volatile().wrapping_sub(value) as i64 >= 0,
                };
            }
            Work::Host(function, data) => function(data as *mut _),
            Work::Nothing | Work::Keep(_) | Work::Kernel(_) => {}
        }
    }
    true
}
