//! Says from the ranks' records who holds a job up. The notice, the timeout and `allfold status` all use it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::fault::{Fault, Kind, Process};
use super::queue::Queue;
use super::record::{Call, Count, Record};

/// What is known of one rank.
#[derive(Clone, Debug)]
pub enum RankState {
    Record(Box<Record>),
    /// Its process does not answer.
    Unresponsive,
    /// Its host says that it is not there.
    Absent,
    /// It has left no record, or cannot be asked.
    Unknown,
}

impl RankState {
    pub fn record(&self) -> Option<&Record> {
        if let Self::Record(record) = self { Some(record) } else { None }
    }
}

impl Record {
    /// A rank that launches graph after graph is always busy, so there only its kernels can tell.
    pub fn has_waited(&self, patience: Duration) -> bool {
        let is_waiting = self.busy && (self.wait.is_some() || !self.is_in_graph());
        is_waiting && u128::from(self.quiet_ms) >= patience.as_millis()
    }

    fn is_in_graph(&self) -> bool {
        self.queues.iter().any(|count| count.in_graph)
    }
}

/// There is a state for each process. A rank counts as waiting after `patience`.
pub fn diagnose(processes: &[Process], states: &[RankState], patience: Duration) -> Vec<Fault> {
    let records: Vec<_> = states.iter().filter_map(RankState::record).collect();
    let mut faults: Vec<_> = records.iter().filter_map(|record| record.fault.clone()).collect();
    faults.sort_by_key(|fault| (fault.kind, fault.ranks.clone()));
    faults.dedup_by_key(|fault| (fault.kind, fault.ranks.clone()));
    if !faults.is_empty() {
        return faults;
    }

    let (mut culprits, mut absent) = (BTreeMap::new(), BTreeMap::new());
    let waiters: Vec<_> = records.iter().copied().filter(|record| record.has_waited(patience)).collect();
    for waiter in &waiters {
        for count in waiter.queues.iter().filter(|it| it.queue.waits() && (it.calls > 0 || it.in_graph)) {
            let shares = |rank| rank != waiter.rank && count.queue.peer().is_none_or(|peer| peer == rank);
            for (process, state) in processes.iter().zip(states).filter(|(it, _)| shares(it.rank)) {
                let fault = match state {
                    RankState::Record(record) => lateness(waiter, count, record, process),
                    RankState::Absent => {
                        absent.insert(process.rank, process.blame(Kind::Left, "has exited"));
                        None
                    }
                    _ => None,
                };
                fault.map(|fault| culprits.entry(process.rank).or_insert(fault));
            }
        }
    }
    for (process, _) in processes.iter().zip(states).filter(|(_, it)| matches!(it, RankState::Unresponsive)) {
        let known = records.iter().flat_map(|record| &record.heard).filter(|it| it.rank == process.rank);
        let last = known.max_by_key(|it| it.number).map(|it| (it.number, it.call.clone()));
        culprits.insert(process.rank, frozen(process, last));
    }

    // A rank that has exited may have done its part.
    let mut faults: Vec<_> = if culprits.is_empty() { absent } else { culprits }.into_values().collect();
    faults.sort_by_key(|fault| fault.kind);
    if faults.is_empty() { Vec::from_iter(stall(&records, &waiters)) } else { faults }
}

/// `last` is the number and the words of its last known collective.
pub(super) fn frozen(process: &Process, last: Option<(u64, String)>) -> Fault {
    let last = last.map_or("it is not known to have made a call".into(), |(number, call)| {
        format!("its last known call is collective call {number}, {call}")
    });
    process.blame(Kind::Frozen, format!("is frozen, and {last}"))
}

/// For ranks that wait with no rank to blame.
fn stall(records: &[&Record], waiters: &[&Record]) -> Option<Fault> {
    const MAX_NAMED: usize = 4;
    let rank = waiters.first()?.rank;
    let elsewhere = records.iter().filter(|it| it.wait.is_none()).filter_map(|it| {
        Some(format!("the process of rank {} waits in {}; ", it.rank, it.elsewhere.as_ref()?))
    });
    let elsewhere: String = elsewhere.take(MAX_NAMED).collect();
    let cause = if waiters.iter().any(|it| it.is_in_graph()) {
        let mut seen = BTreeSet::new();
        let waits = waiters.iter().filter_map(|it| Some((it.rank, it.wait.as_ref()?)));
        let waits = waits.filter(|(_, wait)| seen.insert(&wait.call)).take(MAX_NAMED);
        let waits: String = waits.map(|(rank, wait)| wait.describe(rank) + "; ").collect();
        format!("{waits}the ranks' CUDA graphs may differ, or earlier work on a stream may still run")
    } else {
        "earlier work on a stream may still run, or a thread may free GPU memory or load a kernel while ranks of its \
         process share the GPU"
            .into()
    };
    let text = format!("no rank is late, but the calls of rank {rank} do not end: {elsewhere}{cause}");
    Some(Fault { kind: Kind::Stalled, ranks: Vec::new(), text })
}

/// Whether `other` has yet to do its part in one of the waiter's queues.
pub(super) fn lateness(waiter: &Record, count: &Count, other: &Record, process: &Process) -> Option<Fault> {
    let theirs = other.count(count.queue.facing(waiter.rank));
    let lack = if count.in_graph || theirs.in_graph {
        (!other.busy && other.quiet_ms >= waiter.quiet_ms / 2).then(|| "has launched nothing".into())
    } else {
        (theirs.calls < count.calls).then(|| {
            let call =
                waiter.call(count.queue, theirs.calls + 1).filter(|_| count.queue == Queue::Collectives);
            let call = call.map(|it| format!(" ({})", it.call)).unwrap_or_default();
            format!("has not reached {}{call}", count.queue.name(waiter.rank, theirs.calls + 1))
        })
    }?;
    let last = other.calls.last().map_or("it has made no call".into(), |Call { call, start_us, .. }| {
        let seconds = other.time_us.saturating_sub(*start_us) as f64 / 1e6;
        format!(
            "{} {call}, made {seconds:.1} s ago",
            if other.busy { "it waits in" } else { "its last call was" }
        )
    });
    let elsewhere = other.elsewhere.as_ref().filter(|_| other.wait.is_none());
    let last = elsewhere.map_or(last, |call| format!("its process waits in {call}"));
    Some(process.blame(Kind::Late, format!("is running, but {lack}: {last}")))
}
