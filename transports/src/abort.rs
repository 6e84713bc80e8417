//! The words with which a host ends a rank's waits, and those in which its kernels tell how far they are.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use allfold_control::health::{OpCount, Queue, WaitReport};
use allfold_cuda::Context;
use allfold_kernels::{
    AbortPage, Command, HISTORY_OP_COUNTS, OP_COUNT_BITS, ROLE_OP_COUNTS, Role, transfer_op_count,
};
use memmap2::{MmapOptions, MmapRaw};

use crate::shm::HostView;
use crate::{Direction, Error, Gate, connector_index};

type History = [AtomicU64; HISTORY_OP_COUNTS];

/// To raise it ends the waits of the rank's threads. Kernels wait on until they get a [`Command`], since what follows them
/// on a stream would read their unfinished output.
///
/// The kernels' words lie in host memory, so that a command is a plain store, which nothing in the driver can hold up.
#[derive(Clone, Debug)]
pub struct AbortWord {
    pages: Arc<MmapRaw>,
    ranks: usize,
    is_raised: Arc<AtomicBool>,
    gate: Arc<OnceLock<Gate>>,
}

impl AbortWord {
    /// For a communicator of at most so many ranks.
    pub fn new(ranks: usize) -> std::io::Result<Self> {
        let bytes = size_of::<AbortPage>() + op_counts(ranks) * size_of::<History>();
        let pages = Arc::new(MmapOptions::new().len(bytes).map_anon()?.into());
        Ok(Self { pages, ranks, is_raised: Arc::default(), gate: Arc::default() })
    }

    /// How many a rank has.
    pub fn op_counts(&self) -> usize {
        op_counts(self.ranks)
    }

    fn words(&self) -> &AbortPage {
        // SAFETY: the page is aligned, lives as long as `self`, and is only accessed atomically.
        unsafe { &*self.pages.as_ptr().cast() }
    }

    fn histories(&self) -> &[History] {
        // SAFETY: likewise for what follows it.
        unsafe {
            std::slice::from_raw_parts(
                self.pages.as_ptr().add(size_of::<AbortPage>()).cast(),
                self.op_counts(),
            )
        }
    }

    pub fn raise(&self) {
        self.is_raised.store(true, Ordering::SeqCst);
    }

    pub fn is_raised(&self) -> bool {
        self.is_raised.load(Ordering::Acquire)
    }

    /// Kernels that have been told to give up are never told to trap.
    pub fn command(&self, command: Command) {
        let next = |old| (old != Command::GiveUp as u64).then_some(command as u64);
        _ = self.words().command.fetch_update(Ordering::SeqCst, Ordering::SeqCst, next);
        self.words().is_released.fetch_or((command == Command::GiveUp).into(), Ordering::SeqCst);
        self.gate.get().into_iter().for_each(Gate::open);
    }

    pub fn has_command(&self) -> bool {
        self.words().command.load(Ordering::Acquire) != Command::Wait as u64
    }

    /// Makes a command open the rank's gate.
    pub fn guard(&self, gate: Gate) {
        _ = self.gate.set(gate);
    }

    /// Notes that a call has been given up halfway.
    pub fn interrupt(&self) {
        self.words().gave_up.store(1, Ordering::Release);
    }

    pub fn has_interrupted(&self) -> bool {
        self.words().gave_up.load(Ordering::Acquire) != 0
    }

    pub fn note_clash(&self, clash: u64) {
        self.words().clash.store(clash, Ordering::Release);
    }

    /// The digests of the rank's own call, and of another whose data has come.
    pub fn clash(&self) -> Option<[u32; 2]> {
        let clash = self.words().clash.load(Ordering::Acquire);
        (clash != 0).then_some([(clash >> 32) as u32, clash as u32])
    }

    pub fn note_closed_window(&self, owner: usize) {
        self.words().closed_by.store(owner as u64 + 1, Ordering::Release);
    }

    /// The rank into whose window a call could not write.
    pub fn closed_window(&self) -> Option<usize> {
        (self.words().closed_by.load(Ordering::Acquire) as usize).checked_sub(1)
    }

    /// What a kernel that waits has told since this was last asked, or the gate at which the stream still waits.
    pub fn take_wait_report(&self) -> Option<WaitReport> {
        let [op_count, call, index] = &self.words().wait;
        let told = call.swap(0, Ordering::SeqCst);
        if self.gate.get().is_some_and(Gate::is_closed) {
            _ = call.compare_exchange(0, told, Ordering::SeqCst, Ordering::SeqCst);
        }
        (told != 0).then(|| WaitReport {
            collectives: unpack(op_count),
            other_tasks: told as u32,
            call: (told >> 32) as u32,
            queue: queue_of(index.load(Ordering::Acquire) as usize),
        })
    }

    /// The latest values of a queue's op count, in no order. Of the collectives, exchanges leave none.
    pub fn history(&self, queue: Queue) -> Vec<OpCount> {
        self.histories()[index_of(queue)].iter().map(unpack).filter(|op_count| op_count.calls != 0).collect()
    }

    /// The words as a context's kernels see them.
    pub fn view(&self, context: Context) -> Result<HostView, Error> {
        HostView::new(self.pages.clone(), Some(context))
    }
}

fn op_counts(ranks: usize) -> usize {
    transfer_op_count(2 * ranks, false)
}

fn unpack(word: &AtomicU64) -> OpCount {
    let word = word.load(Ordering::Acquire);
    OpCount { calls: word % (1 << OP_COUNT_BITS), digest: (word >> OP_COUNT_BITS) as u32 }
}

fn index_of(queue: Queue) -> usize {
    let index = |peer, direction, signals| transfer_op_count(connector_index(peer, direction), signals);
    match queue {
        Queue::Collectives => Role::Opening as usize,
        Queue::SendsTo(peer) => index(peer, Direction::Send, false),
        Queue::ReceivesFrom(peer) => index(peer, Direction::Receive, false),
        Queue::SignalsTo(peer) => index(peer, Direction::Send, true),
        Queue::SignalsFrom(peer) => index(peer, Direction::Receive, true),
    }
}

/// A put has none.
fn queue_of(index: usize) -> Option<Queue> {
    let Some(peer) = index.checked_sub(ROLE_OP_COUNTS).map(|it| it / 4) else {
        return (index != Role::Put as usize).then_some(Queue::Collectives);
    };
    let queues = [Queue::SendsTo, Queue::ReceivesFrom, Queue::SignalsTo, Queue::SignalsFrom];
    queues.map(|queue| queue(peer)).into_iter().find(|&queue| index_of(queue) == index)
}
