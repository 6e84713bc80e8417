//! Which waits are a deadlock, from records that are made up.

use allfold_control::health::Queue::{Collectives, ReceivesFrom, SendsTo, SignalsFrom, SignalsTo};
use allfold_control::health::{Count, Queue, RankState, Record, Wait, find_deadlock};

/// A rank's call, the collectives that it has started, and how many of each other queue.
type State = (Option<Queue>, u64, &'static [(Queue, u64)]);

fn snapshot(states: &[State], reports: u64) -> Vec<RankState> {
    let state = |(rank, &(queue, collectives, transfers)): (usize, &State)| {
        let count =
            |&(queue, calls): &(Queue, u64)| Count { queue, calls: 0, in_graph: true, started: Some(calls) };
        RankState::Record(Box::new(Record {
            format: Record::FORMAT,
            job: String::new(),
            rank,
            processes: [].into(),
            time_us: 0,
            busy: queue.is_some(),
            quiet_ms: 0,
            wait: queue.map(|_| Wait { collectives, digest: 0, call: None, queue, reports }),
            elsewhere: None,
            queues: transfers.iter().chain([&(Queue::Collectives, collectives)]).map(count).collect(),
            calls: Vec::new(),
            traffic: Vec::new(),
            heard: Vec::new(),
            fault: None,
        }))
    };
    states.iter().enumerate().map(state).collect()
}

fn blamed(states: &[State]) -> Option<Vec<usize>> {
    find_deadlock(&[snapshot(states, 1), snapshot(states, 2)]).map(|fault| fault.ranks)
}

const FROM_0: State = (Some(ReceivesFrom(0)), 0, &[(ReceivesFrom(0), 1)]);
const FROM_1: State = (Some(ReceivesFrom(1)), 0, &[(ReceivesFrom(1), 1)]);
const FROM_2: State = (Some(ReceivesFrom(2)), 0, &[(ReceivesFrom(2), 1)]);
const IN_COLLECTIVE: State = (Some(Collectives), 1, &[]);
const IDLE: State = (None, 0, &[]);

#[test]
fn only_the_circle_is_blamed() {
    assert_eq!(blamed(&[FROM_1, FROM_2, FROM_1, IDLE]), Some(vec![1, 2]));
    assert_eq!(blamed(&[IN_COLLECTIVE, FROM_0, (None, 1, &[])]), Some(vec![0, 1]));
    let signals: State = (Some(SignalsFrom(1)), 0, &[(SignalsFrom(1), 3)]);
    let sends: State = (Some(SendsTo(0)), 0, &[(SendsTo(0), 1), (SignalsTo(0), 2)]);
    assert_eq!(blamed(&[signals, sends]), Some(vec![0, 1]));
}

#[test]
fn ranks_that_need_a_late_one_are_only_kept_waiting() {
    assert_eq!(blamed(&[FROM_1, FROM_2, IDLE]), None);
    assert_eq!(blamed(&[IN_COLLECTIVE, FROM_0, IDLE]), None);
    assert_eq!(blamed(&[IN_COLLECTIVE, IN_COLLECTIVE]), None);
}

#[test]
fn data_that_is_under_way_is_none() {
    let has_sent: State = (Some(ReceivesFrom(0)), 0, &[(ReceivesFrom(0), 1), (SendsTo(0), 1)]);
    assert_eq!(blamed(&[FROM_1, has_sent]), None);
}

#[test]
fn ranks_must_have_stood_still_and_waited_between_the_records() {
    let (circle, before) = ([FROM_1, FROM_0], [FROM_1, (Some(ReceivesFrom(0)), 0, &[][..])]);
    assert_eq!(blamed(&circle), Some(vec![0, 1]));
    assert_eq!(find_deadlock(&[snapshot(&circle, 1), snapshot(&circle, 1)]), None);
    assert_eq!(find_deadlock(&[snapshot(&before, 1), snapshot(&circle, 2)]), None);
}
