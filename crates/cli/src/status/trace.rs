//! Flight records in Chrome's trace format: a row for each rank, on which a bar is the time that it waited for another.
//!
//! A record has only the start of each call. So a collective's bar ends when the last rank has started it.

use allfold_control::health::{Call, Queue, Record};
use serde_json::{Value, json};

use super::{Job, Rank};

pub fn of(jobs: &[Job]) -> Value {
    let calls =
        jobs.iter().flat_map(|job| &job.ranks).flat_map(|rank| &rank.record).flat_map(|record| &record.calls);
    let origin = calls.map(|call| call.start_us).min().unwrap_or(0);
    let mut events = Vec::new();
    for (job, pid) in jobs.iter().zip(1..) {
        events.push(json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": format!("communicator {}", job.job)}}));
        let times = job.ranks.iter().flat_map(|rank| &rank.record).map(|record| record.time_us);
        let end = times.max().unwrap_or(0).saturating_sub(origin);
        for (rank, Rank { process, state, record }) in job.ranks.iter().enumerate() {
            // Perfetto takes thread 0 for the idle one, and threads of one number for the same.
            let tid = 1000 * pid + rank;
            let mut add = |mut event: Value| {
                (event["pid"], event["tid"]) = (pid.into(), tid.into());
                events.push(event);
            };
            add(json!({"ph": "M", "name": "thread_name", "args": {"name": format!("{process}: {state}")}}));
            for finding in job.findings.iter().filter(|finding| finding.ranks.contains(&rank)) {
                add(json!({"ph": "i", "s": "t", "ts": end, "name": finding.text}));
            }
            let Some(record) = record else { continue };
            for (at, call) in record.calls.iter().enumerate() {
                let (name, end) = match wait(job, record, call) {
                    Some((words, end)) => (format!("{words}: {}", call.call), end),
                    None => (call.call.clone(), 0),
                };
                // A GPU rank goes on while its stream waits, and bars on one row must not cross.
                let end = end.min(record.calls.get(at + 1).map_or(u64::MAX, |next| next.start_us));
                let (start, length) = (call.start_us - origin, end.saturating_sub(call.start_us));
                add(
                    json!({"ph": "X", "ts": start, "dur": length, "name": name, "args": {"number": call.number}}),
                );
            }
        }
    }
    json!({"traceEvents": events})
}

/// What holds a collective up, and until when.
fn wait(job: &Job, own: &Record, call: &Call) -> Option<(String, u64)> {
    let number = call.number.filter(|_| call.queue == Queue::Collectives)?;
    let records = || job.ranks.iter().flat_map(|rank| &rank.record);
    let is_absent = |rank: &&Rank| match &rank.record {
        Some(record) => record.count(call.queue).calls < number,
        None => own.busy && own.count(call.queue).calls == number,
    };
    let absent: Vec<_> =
        job.ranks.iter().filter(is_absent).map(|rank| rank.process.rank.to_string()).collect();
    if !absent.is_empty() {
        return Some((format!("waits for rank {}", absent.join(", ")), own.time_us));
    }
    let (start, last) =
        records().filter_map(|it| Some((it.call(call.queue, number)?.start_us, it.rank))).max()?;
    Some((if last == own.rank { "comes last".into() } else { format!("waits for rank {last}") }, start))
}
