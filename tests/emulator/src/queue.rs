//! Work that streams and graphs have submitted, and what each piece waits for.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::Arc;

use crate::gpu::block::Grid;
use crate::handles::Ticket;

#[derive(Clone)]
pub enum Work {
    Nothing,
    Kernel(Arc<Grid>),
    Copy {
        to: u64,
        from: u64,
        bytes: usize,
    },
    Fill {
        to: u64,
        byte: u8,
        bytes: usize,
    },
    Write {
        to: u64,
        data: Arc<[u8]>,
    },
    /// Until a word of `bytes` is at least `value`, counting cyclically.
    Wait {
        at: u64,
        value: u64,
        bytes: usize,
    },
    /// A function with its argument.
    Host(unsafe extern "C" fn(*mut std::ffi::c_void), usize),
    /// Nothing, but it keeps a value until then.
    Keep(#[expect(dead_code)] Arc<dyn Any + Send + Sync>),
}

struct Entry {
    gpu: usize,
    work: Work,
    /// What keeps it from starting.
    blockers: usize,
    followers: Vec<Ticket>,
    /// The kernels that it may overlap, and those that may overlap it.
    predecessors: Vec<Ticket>,
    successors: Vec<Ticket>,
    has_admitted: bool,
}

#[derive(Default)]
pub struct Queue {
    unfinished: BTreeMap<Ticket, Entry>,
    ready: Vec<Ticket>,
    last: Ticket,
}

impl Queue {
    pub fn submit(&mut self, gpu: usize, work: Work, after: impl IntoIterator<Item = Ticket>) -> Ticket {
        self.last += 1;
        let (mut blockers, mut predecessors) = (0, Vec::new());
        let starts_early = matches!(&work, Work::Kernel(grid) if grid.starts_early);
        for earlier in after {
            let Some(entry) = self.unfinished.get_mut(&earlier) else { continue };
            if starts_early && matches!(entry.work, Work::Kernel(_)) {
                predecessors.push(earlier);
                entry.successors.extend((!entry.has_admitted).then_some(self.last));
                blockers += usize::from(!entry.has_admitted);
            } else {
                entry.followers.push(self.last);
                blockers += 1;
            }
        }
        self.ready.extend((blockers == 0).then_some(self.last));
        let (followers, successors, has_admitted) = Default::default();
        self.unfinished.insert(
            self.last,
            Entry { gpu, work, blockers, followers, predecessors, successors, has_admitted },
        );
        self.last
    }

    /// For work that never starts, and that its maker finishes.
    pub fn reserve(&mut self, gpu: usize) -> Ticket {
        let ticket = self.submit(gpu, Work::Nothing, []);
        self.ready.pop();
        ticket
    }

    /// The work that may now start, with its GPU. Each piece is given once.
    pub fn take_ready(&mut self) -> Vec<(Ticket, usize, Work)> {
        let entry = |ticket| (ticket, self.unfinished[&ticket].gpu, self.unfinished[&ticket].work.clone());
        self.ready.drain(..).map(entry).collect()
    }

    /// Lets the kernels start that may overlap this one.
    pub fn admit_successors(&mut self, ticket: Ticket) {
        let entry = self.unfinished.get_mut(&ticket).expect("it runs");
        entry.has_admitted = true;
        let successors = std::mem::take(&mut entry.successors);
        self.unblock(successors);
    }

    pub fn has_running_predecessor(&self, ticket: Ticket) -> bool {
        !self.unfinished[&ticket].predecessors.iter().all(|&it| self.is_finished(it))
    }

    pub fn finish(&mut self, ticket: Ticket) {
        self.admit_successors(ticket);
        let followers = self.unfinished.remove(&ticket).expect("work finishes once").followers;
        self.unblock(followers);
    }

    fn unblock(&mut self, followers: Vec<Ticket>) {
        for follower in followers {
            let entry = self.unfinished.get_mut(&follower).expect("a follower has not started");
            entry.blockers -= 1;
            self.ready.extend((entry.blockers == 0).then_some(follower));
        }
    }

    pub fn is_finished(&self, ticket: Ticket) -> bool {
        !self.unfinished.contains_key(&ticket)
    }

    pub fn is_idle(&self, gpu: usize) -> bool {
        self.unfinished.values().all(|entry| entry.gpu != gpu)
    }

    pub fn is_empty(&self) -> bool {
        self.unfinished.is_empty()
    }
}
