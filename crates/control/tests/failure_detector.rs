//! The failure detectors, on a simulated network that delivers in a seeded random order.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use allfold_control::health::failure_detector::{Action, Event, FailureDetector, Neighbour};
use allfold_control::health::{
    Count, FlightRecorder, Kind, Observation, OpCount, Process, Queue, Record, Wait,
};

const TICK: Duration = Duration::from_millis(100);
const PROMISE: Duration = Duration::from_secs(2);

struct Job {
    /// `None` once the process has ended.
    detectors: Vec<Option<FailureDetector>>,
    recorders: Vec<FlightRecorder>,
    /// By monitor and monitored.
    connections: BTreeSet<(usize, usize)>,
    /// By sender and receiver. Each keeps its order.
    pipes: HashMap<(usize, usize), VecDeque<Event>>,
    /// One entry for each event under way.
    busy: Vec<(usize, usize)>,
    kernels: Vec<Observation>,
    /// The ranks that have suspected a deadlock.
    suspecters: BTreeSet<usize>,
    /// Their detectors get no turn.
    frozen: BTreeSet<usize>,
    /// The messages that each rank has sent.
    sent: Vec<usize>,
    /// The collectives that each has made.
    calls: Vec<u64>,
    now: Duration,
    random: fastrand::Rng,
}

impl Job {
    fn new(ranks: usize, seed: u64) -> Self {
        let processes: Arc<[_]> =
            (0..ranks).map(|rank| Process { rank, host: String::new(), pid: 0 }).collect();
        let detector = |rank| {
            Some(FailureDetector::new(
                rank,
                processes.clone(),
                |it| format!("#{it}"),
                Duration::from_secs(60),
            ))
        };
        let (connections, pipes, busy, now) = Default::default();
        let (detectors, recorders) =
            (0..ranks).map(|rank| (detector(rank), FlightRecorder::default())).unzip();
        let mut job = Self {
            detectors,
            recorders,
            connections,
            pipes,
            busy,
            kernels: vec![Observation::default(); ranks],
            suspecters: BTreeSet::new(),
            frozen: BTreeSet::new(),
            sent: vec![0; ranks],
            calls: vec![0; ranks],
            now,
            random: fastrand::Rng::with_seed(seed),
        };
        job.run(TICK);
        job
    }

    fn post(&mut self, ends: (usize, usize), event: Event) {
        self.pipes.entry(ends).or_default().push_back(event);
        self.busy.push(ends);
    }

    fn act(&mut self, rank: usize) {
        for action in
            self.detectors[rank].iter_mut().flat_map(FailureDetector::take_actions).collect::<Vec<_>>()
        {
            match action {
                Action::Dial(other) if self.detectors[other].is_none() => {
                    self.post((other, rank), Event::Refused(other))
                }
                Action::Dial(other) => {
                    self.connections.insert((rank, other));
                    self.post((other, rank), Event::Connected(Neighbour { rank: other, monitored: true }));
                    self.post((rank, other), Event::Connected(Neighbour { rank, monitored: false }));
                }
                Action::Send(neighbour, message) => {
                    self.sent[rank] += 1;
                    self.post((rank, neighbour.rank), Event::Received(message))
                }
                Action::JudgeSelf => {
                    let record = self.record(rank);
                    self.detectors[rank].iter_mut().for_each(|it| it.judge(&record));
                    self.act(rank);
                }
                Action::CheckDeadlock => _ = self.suspecters.insert(rank),
                Action::Fail(_) => {}
            }
        }
    }

    fn run(&mut self, time: Duration) {
        for _ in 0..time.as_millis() / TICK.as_millis() {
            self.now += TICK;
            for rank in 0..self.detectors.len() {
                self.kernels[rank].wait.iter_mut().for_each(|(_, [_, last])| *last = self.now);
                if let Some(detector) = self.detectors[rank].as_mut().filter(|_| !self.frozen.contains(&rank))
                {
                    detector.observe(self.now, self.kernels[rank].clone(), &self.recorders[rank]);
                    detector.tick(self.now, &self.recorders[rank]);
                }
                self.act(rank);
            }
            while !self.busy.is_empty() {
                let ends @ (_, rank) = self.busy.swap_remove(self.random.usize(..self.busy.len()));
                let event = self.pipes.get_mut(&ends).unwrap().pop_front().unwrap();
                if let Some(detector) = self.detectors[rank].as_mut().filter(|_| !self.frozen.contains(&rank))
                {
                    detector.handle(self.now, event, &self.recorders[rank]);
                }
                self.act(rank);
            }
        }
    }

    fn record(&self, rank: usize) -> Record {
        let calls = self.calls[rank];
        Record {
            rank,
            queues: vec![Count { queue: Queue::Collectives, calls, in_graph: false, started: None }],
            ..Record::default()
        }
    }

    /// All the waiters begin at once. Gives what every rank that runs has then heard.
    fn census(&mut self, waiters: impl Iterator<Item = usize>) -> Vec<(Kind, usize)> {
        for rank in waiters {
            let record = self.record(rank);
            self.detectors[rank].as_mut().unwrap().begin_census(self.now, record);
        }
        self.run(PROMISE + 6 * TICK);
        let running =
            self.detectors.iter().enumerate().filter(|it| !self.frozen.contains(&it.0)).flat_map(|it| it.1);
        let named = |it: &FailureDetector| {
            Vec::from_iter(it.culprits(self.now).unwrap().iter().map(|it| (it.kind, it.ranks[0])))
        };
        let mut all = Vec::from_iter(running.map(named));
        all.dedup();
        assert_eq!(all.len(), 1, "{all:?}");
        all.remove(0)
    }

    fn reset(&mut self, rank: usize) {
        let broken: Vec<_> =
            self.connections.iter().copied().filter(|&(a, b)| a == rank || b == rank).collect();
        for (monitor, monitored) in broken {
            self.connections.remove(&(monitor, monitored));
            for (from, to) in [(monitor, monitored), (monitored, monitor)] {
                self.post(
                    (from, to),
                    Event::Disconnected {
                        neighbour: Neighbour { rank: from, monitored: from == monitored },
                        timed_out: false,
                    },
                );
            }
        }
    }

    fn kill(&mut self, rank: usize) {
        self.detectors[rank] = None;
        self.reset(rank);
    }

    fn exit(&mut self, rank: usize) {
        self.detectors[rank].as_mut().unwrap().close(self.now, &self.recorders[rank]);
        self.act(rank);
        self.kill(rank);
    }

    fn call(&mut self, rank: usize, queue: Queue, signatures: impl IntoIterator<Item = u64>) {
        for signature in signatures {
            self.recorders[rank].add(queue, signature.into(), false);
            self.calls[rank] += u64::from(queue == Queue::Collectives);
        }
    }

    fn wait(&mut self, rank: usize, collectives: u64, digest: u32) {
        self.wait_in(rank, Queue::Collectives, collectives, digest);
    }

    fn wait_in(&mut self, rank: usize, queue: Queue, collectives: u64, digest: u32) {
        let (call, queue) = (Some(format!("#{digest}")), Some(queue));
        self.kernels[rank].wait =
            Some((Wait { collectives, digest, call, queue, reports: 0 }, [self.now; 2]));
    }

    /// A graph's kernels start calls with these digests.
    fn replay(&mut self, rank: usize, queue: Queue, digests: impl IntoIterator<Item = u32>) {
        self.recorders[rank].add(queue, 0, true);
        let history = self.kernels[rank].histories.entry(queue).or_default();
        for digest in digests {
            let last = history.last().copied().unwrap_or_default();
            history.push(OpCount { calls: last.calls + 1, digest: last.digest + digest });
        }
    }

    #[track_caller]
    fn assert_none_fails(&mut self) {
        self.run(PROMISE);
        self.detectors.iter().flatten().for_each(|detector| assert_eq!(detector.fault(), None));
    }

    /// Some ranks, in no order.
    fn choose(&mut self, count: usize) -> Vec<usize> {
        let mut ranks: Vec<_> = (0..self.detectors.len()).collect();
        self.random.shuffle(&mut ranks);
        ranks[..count].to_vec()
    }

    #[track_caller]
    fn assert_all_fail(&mut self, kind: Kind, words: &str) {
        self.run(PROMISE);
        for fault in self.detectors.iter().flatten().map(FailureDetector::fault) {
            assert!(fault.is_some_and(|it| it.kind == kind && it.text.contains(words)), "{words}: {fault:?}");
        }
    }
}

fn jobs() -> impl Iterator<Item = (usize, Job)> {
    (3..40).chain([128]).map(|ranks| (ranks, Job::new(ranks, ranks as u64)))
}

#[test]
fn a_late_rank_and_a_dead_one_are_named_among_16384_at_under_twice_the_cost_of_1024() {
    let [small, large] = [1024, 16_384].map(|ranks| {
        let (mut job, late) = (Job::new(ranks, 0), ranks / 3);
        (0..ranks).for_each(|rank| job.call(rank, Queue::Collectives, 0..if rank == late { 1 } else { 2 }));
        assert_eq!(job.census((0..ranks).filter(|&it| it != late)), [(Kind::Late, late)]);
        let connections = 2 * job.connections.len() / ranks;
        job.kill(7);
        job.assert_all_fail(Kind::Dead, "rank 7 (");
        [connections, job.sent.into_iter().max().unwrap()]
    });
    println!("a rank's connections and messages: {small:?} among 1,024, and {large:?} among 16,384");
    assert!(large[0] <= 2 * small[0] && large[1] <= 2 * small[1], "{small:?} {large:?}");
}

#[test]
fn a_census_names_frozen_ranks_and_the_first_late_ones_and_the_next_forgets_them() {
    let mut job = Job::new(100, 1);
    // Rank 1 waits too, but for fewer.
    (0..60).for_each(|rank| job.call(rank, Queue::Collectives, 0..if rank == 1 { 1 } else { 2 }));
    job.frozen.extend([40, 41]);
    let late = [1, 60, 61, 62, 63, 64].map(|rank| (Kind::Late, rank));
    assert_eq!(
        job.census([1, 2].into_iter()),
        [&[(Kind::Frozen, 40), (Kind::Frozen, 41)], &late[..]].concat()
    );
    job.frozen.clear();
    job.call(1, Queue::Collectives, 1..2);
    (60..99).for_each(|rank| job.call(rank, Queue::Collectives, 0..2));
    assert_eq!(job.census([5].into_iter()), [(Kind::Late, 99)]);
}

#[test]
fn the_end_of_a_large_job_costs_a_rank_few_messages_and_a_rank_that_leaves_early_is_still_named() {
    let mut job = Job::new(1024, 2);
    (0..1024).for_each(|rank| job.call(rank, Queue::Collectives, 0..if rank == 700 { 2 } else { 3 }));
    (0..300).for_each(|rank| job.exit(rank));
    job.assert_none_fails();
    assert!(job.sent.iter().all(|&it| it < 1024), "{:?}", job.sent.iter().max());
    job.exit(700);
    job.assert_all_fail(Kind::Left, "rank 700 (");
}

#[test]
fn survivors_agree_on_who_has_died() {
    for (ranks, mut job) in jobs() {
        let mut dead = job.choose(ranks.div_ceil(4));
        dead.iter().for_each(|&rank| job.kill(rank));
        job.assert_all_fail(Kind::Dead, "has died");
        dead.sort();
        job.detectors.iter().flatten().for_each(|detector| assert_eq!(detector.lost(job.now), dead));
    }
}

#[test]
fn resets_and_exits_are_no_faults_and_the_last_two_still_monitor_each_other() {
    for (ranks, mut job) in jobs() {
        (0..ranks).for_each(|rank| job.call(rank, Queue::Collectives, 0..20));
        job.choose(2).into_iter().for_each(|rank| job.reset(rank));
        job.run(TICK);
        let order = job.choose(ranks);
        order[2..].iter().for_each(|&rank| job.exit(rank));
        job.run(TICK * (20 + ranks as u32));
        assert!(job.detectors.iter().flatten().all(|detector| detector.fault().is_none()));
        job.kill(order[0]);
        job.assert_all_fail(Kind::Dead, &format!("rank {} (", order[0]));
    }
}

#[test]
fn any_two_ranks_that_differ_are_found_while_all_others_are_late() {
    for (ranks, mut job) in jobs() {
        let (two, ahead) = (job.choose(2), job.random.u64(..100));
        (0..ranks).for_each(|rank| job.call(rank, Queue::Collectives, 0..5));
        for (signature, &rank) in (1000..).zip(&two) {
            job.call(rank, Queue::Collectives, [signature].into_iter().chain(0..ahead));
        }
        job.assert_all_fail(Kind::Different, &format!("rank {} calls #1001", two[1]));
    }
}

#[test]
fn kernels_that_wait_differ_only_if_they_have_started_as_many_collectives() {
    for (ranks, mut job) in jobs() {
        for collectives in [5, 9] {
            for rank in job.choose(ranks - 1) {
                let ahead = job.random.u32(..3);
                job.wait(rank, collectives + u64::from(ahead), ahead);
            }
            job.run(PROMISE);
        }
        assert!(job.detectors.iter().flatten().all(|detector| detector.fault().is_none()));
        let [a, b] = job.choose(2).try_into().unwrap();
        job.wait(a, 20, 7);
        job.reset(b);
        job.run(PROMISE);
        job.wait(b, 20, 8);
        job.assert_all_fail(Kind::Different, &format!("rank {b} waits in #8"));
    }
}

#[test]
fn an_op_tag_that_is_refused_a_little_later_goes_before_the_waits() {
    for (_, mut job) in jobs() {
        let [a, b] = job.choose(2).try_into().unwrap();
        job.wait(a, 1, 7);
        job.wait(b, 1, 8);
        job.run(TICK);
        job.detectors[b].as_mut().unwrap().refuse(job.now, Some("#8".into()), None, &job.recorders[b]);
        job.assert_all_fail(Kind::Different, "was sent data of another call than its own: it calls #8");
    }
}

#[test]
fn a_send_and_its_receive_are_compared_between_any_two_ranks() {
    for (_, mut job) in jobs() {
        let [a, b] = job.choose(2).try_into().unwrap();
        job.call(a, Queue::SendsTo(b), [1, 2, 3, 4]);
        job.call(b, Queue::ReceivesFrom(a), [1, 2]);
        job.run(PROMISE);
        assert!(job.detectors.iter().flatten().all(|detector| detector.fault().is_none()));
        job.call(b, Queue::ReceivesFrom(a), [5]);
        job.assert_all_fail(Kind::Different, &format!("message 3 from rank {a} to rank {b}"));
    }
}

#[test]
fn a_difference_that_is_older_than_the_hash_chains_is_still_found() {
    let mut job = Job::new(2, 0);
    (0..2).for_each(|rank| job.call(rank, Queue::Collectives, [rank as u64].into_iter().chain(0..50_000)));
    job.assert_all_fail(Kind::Different, "or an earlier one");
}

#[test]
fn whoever_an_error_calls_dead_is_lost() {
    for (_, mut job) in jobs() {
        let mut dead = job.choose(2);
        job.kill(dead[0]);
        job.run(2 * TICK);
        job.kill(dead[1]);
        while job.detectors.iter().flatten().any(|detector| detector.fault().is_none()) {
            job.run(TICK);
        }
        dead.sort();
        for detector in job.detectors.iter().flatten() {
            assert_eq!((&detector.fault().unwrap().ranks, &detector.lost(job.now)), (&dead, &dead));
        }
    }
}

#[test]
fn transfers_in_graphs_are_compared_whichever_end_is_ahead() {
    for (ranks, mut job) in jobs() {
        let ([a, b], ahead) = (job.choose(2).try_into().unwrap(), [[5, 0], [0, 5], [0, 0]][ranks % 3]);
        job.replay(a, Queue::SendsTo(b), [1, 2, 3]);
        job.replay(b, Queue::ReceivesFrom(a), [1, 2]);
        job.assert_none_fails();
        job.replay(a, Queue::SendsTo(b), 0..ahead[0]);
        job.replay(b, Queue::ReceivesFrom(a), [4].into_iter().chain(0..ahead[1]));
        job.assert_all_fail(Kind::Different, &format!("differ in message 3 from rank {a} to rank {b} or an"));
    }
}

#[test]
fn a_wait_is_compared_with_a_rank_that_has_gone_on() {
    for (_, mut job) in jobs() {
        let [a, b] = job.choose(2).try_into().unwrap();
        job.replay(a, Queue::Collectives, [1, 2, 3, 4]);
        job.wait(b, 2, 3);
        job.assert_none_fails();
        job.wait(b, 3, 7);
        job.assert_all_fail(Kind::Different, &format!("call 3 or an earlier one: rank {b} waits in #7"));
    }
}

#[test]
fn a_probe_finds_a_circle_but_no_chain() {
    for (ranks, mut job) in jobs() {
        let length = job.random.usize(2..=ranks.min(20));
        let chain = job.choose(length);
        let receive = |job: &mut Job, rank, peer| {
            job.replay(rank, Queue::ReceivesFrom(peer), [1]);
            job.wait_in(rank, Queue::ReceivesFrom(peer), 0, 0);
        };
        chain.windows(2).for_each(|pair| receive(&mut job, pair[0], pair[1]));
        job.run(PROMISE / 2);
        assert_eq!(job.suspecters, BTreeSet::new());
        match ranks % 2 {
            0 => receive(&mut job, chain[length - 1], chain[0]),
            _ => job.wait(chain[length - 1], 1, 1),
        }
        job.run(PROMISE / 2);
        assert!(!job.suspecters.is_empty());
    }
}

#[test]
fn a_kernel_needs_a_rank_that_has_gone_only_for_a_call_that_it_never_made() {
    for (_, mut job) in jobs() {
        let [a, b] = job.choose(2).try_into().unwrap();
        job.replay(a, Queue::Collectives, [1, 2]);
        job.wait(b, 2, 3);
        job.run(TICK);
        job.exit(a);
        job.assert_none_fails();
        job.wait(b, 3, 6);
        job.assert_all_fail(Kind::Left, &format!("has left, and rank {b} waits in #6"));
    }
}

#[test]
fn a_tick_is_asked_for_at_the_moment_that_a_grace_ends() {
    let (mut job, early) = (Job::new(2, 0), Duration::from_nanos(1));
    job.kill(1);
    job.run(TICK);
    let (detector, recorder) = (job.detectors[0].as_mut().unwrap(), &job.recorders[0]);
    let due = detector.next_due(job.now).unwrap();
    detector.tick(due - early, recorder);
    assert_eq!(detector.fault(), None);
    detector.tick(due, recorder);
    assert_eq!(detector.fault().map(|fault| fault.kind), Some(Kind::Dead));
    assert_eq!(detector.next_due(due), None);
}
