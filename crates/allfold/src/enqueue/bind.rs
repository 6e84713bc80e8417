//! Binds what the selector has chosen to a rank's buffers, and finds what the rank can offer its peers.

use std::ops::Range;

use allfold_exec::Task;
use allfold_exec::gpu::{self, Job, ZeroCopy};
use allfold_kernels::{IS_IPC, Offer};
use allfold_plan::Collective;

use crate::comm::Comm;
use crate::comm::choices::Choices;
use crate::error::Result;
use crate::op::work::{Operation, Work};
use crate::registry::ipc::IpcRegistration;
use crate::select::{BufferPath, Choice, Mapped, Path, Request, Schedule, Selection};
use crate::state::identity::Identity;

/// For work that can only make copies.
#[inline(always)]
pub fn task<'a>(comm: &'a Comm, choices: &Choices, work: &Work) -> Task<'a> {
    let request = Request::of(work, Mapped::default());
    let schedule = recall(comm, choices, &request);
    schedule
        .unwrap_or_else(|| note_copies(comm, choices, work, request, comm.selector.select(&request).schedule))
        .bind(work)
}

#[inline(always)]
fn recall<'a>(comm: &'a Comm, choices: &Choices, request: &Request) -> Option<Schedule<'a>> {
    let repeatable = choices.repeatable.borrow();
    let (_, outline) = repeatable.as_ref().filter(|(last, _)| last == request)?;
    Some(comm.selector.recall(request.operation, outline))
}

#[inline(never)]
fn note_copies<'a>(
    comm: &Comm,
    choices: &Choices,
    work: &Work,
    request: Request,
    schedule: Schedule<'a>,
) -> Schedule<'a> {
    if !matches!(work.operation, Operation::Signals(..)) {
        choices.note(comm.identity.rank, work, schedule.choice(BufferPath::Copies));
    }
    choices.repeatable.replace(Some((request, schedule.outline())));
    schedule
}

/// For a GPU rank's collective. `held` must be kept until the rank's event follows the work.
pub fn job<'a>(
    comm: &'a Comm,
    choices: &Choices,
    work: &Work,
    held: &mut Vec<IpcRegistration>,
) -> Result<Job<'a>> {
    let Operation::Collective(collective) = work.operation else { unreachable!("the work is a collective") };
    let mapped = Mapped { windows: comm.registry.windows.has_had_one(), ipc: comm.registry.ipc.is_some() };
    let request = Request::of(work, mapped);
    if let Some(schedule) = recall(comm, choices, &request) {
        return Ok(schedule.bind(work).into());
    }
    choices.repeatable.take();
    let Selection { schedule, path } = comm.selector.select(&request);
    // A rank with nothing to offer still takes the path, to tell its peers so.
    let (path, choice) = match path {
        Path::Copies => return Ok(note_copies(comm, choices, work, request, schedule).bind(work).into()),
        Path::DirectResults => {
            let offer = output_offer(comm, collective, work)?;
            let is_used = offer.word != 0 && schedule.program.has_direct_results();
            (gpu::Path::DirectResults(offer), is_used.then(|| schedule.choice(BufferPath::DirectResults)))
        }
        Path::ZeroCopy { schedule: first, reading, mapped } => {
            let mut task = first.bind(work);
            let offers = zero_copy_offers(comm, collective, work, &task, mapped, held)?;
            if offers.is_some_and(|[input, _]| input.word & IS_IPC != 0) {
                task.program = reading;
            }
            (
                gpu::Path::ZeroCopy(ZeroCopy { task, offers }),
                offers.map(|_| first.choice(BufferPath::ZeroCopy)),
            )
        }
        Path::CopyEngines(first) => {
            let offers = copy_engine_offers(comm, collective, work)?;
            let choice = Choice { channels: 0, ..first.choice(BufferPath::CopyEngines) };
            (gpu::Path::CopyEngines(ZeroCopy { task: first.bind(work), offers }), offers.map(|_| choice))
        }
    };
    choices.note(comm.identity.rank, work, choice.unwrap_or_else(|| schedule.choice(BufferPath::Copies)));
    Ok(Job { task: schedule.bind(work), path })
}

/// The input and the output.
fn buffers(comm: &Comm, collective: Collective, work: &Work) -> [Range<u64>; 2] {
    let parts = collective.buffer_parts(comm.identity.ranks, comm.identity.rank);
    [(work.input, parts.0), (work.output, parts.1)]
        .map(|(start, parts)| start..start + (parts * work.bytes) as u64)
}

/// A peer whose own buffers are aligned takes this one to be. A rank with no output names the window of its input.
fn output_offer(comm: &Comm, collective: Collective, work: &Work) -> Result<Offer> {
    let [input, output] = buffers(comm, collective, work);
    let buffer = if output.is_empty() { input } else { output };
    if buffer.start.is_multiple_of(16) {
        comm.registry.windows.offer(buffer, false, work)
    } else {
        Ok(Offer::default())
    }
}

fn zero_copy_offers(
    comm: &Comm,
    collective: Collective,
    work: &Work,
    task: &Task,
    mapped: Mapped,
    held: &mut Vec<IpcRegistration>,
) -> Result<Option<[Offer; 2]>> {
    // In place, an all-to-all would overwrite what a peer has yet to read.
    let clashes = collective == Collective::AllToAll && work.input == work.output;
    // A rank whose own buffers are aligned takes those of its peers to be, unless no rank's chunks are.
    if clashes || (!task.is_aligned() && task.partition.has_aligned_chunks()) {
        return Ok(None);
    }
    // The buffers that peers touch.
    let are_shared = match task.program.multicasts() {
        true => [collective.reduces(), collective != Collective::ReduceScatter],
        false => [true, collective == Collective::AllReduce],
    };
    let both = |offer: &mut dyn FnMut(Range<u64>) -> Result<Offer>| -> Result<Option<[Offer; 2]>> {
        let mut offers = [Offer::PRIVATE; 2];
        for (at, buffer) in
            buffers(comm, collective, work).into_iter().enumerate().filter(|it| are_shared[it.0])
        {
            offers[at] = offer(buffer)?;
        }
        Ok(offers.iter().all(|it| it.word != 0).then_some(offers))
    };
    let in_windows = mapped
        .windows
        .then(|| both(&mut |buffer| comm.registry.windows.offer(buffer, task.program.multicasts(), work)));
    match (in_windows.transpose()?.flatten(), &comm.registry.ipc) {
        (None, Some(ipc)) if mapped.ipc => both(&mut |buffer| ipc.offer(buffer, work, held)),
        (offers, _) => Ok(offers),
    }
}

/// Each says where the peers' buffers lie if they lie as this rank's does.
fn copy_engine_offers(comm: &Comm, collective: Collective, work: &Work) -> Result<Option<[Offer; 2]>> {
    let Identity { rank, ranks, .. } = comm.identity;
    let offer = |start, bytes, shift| comm.registry.windows.offer_on_all(start, bytes, shift, work);
    let (input_parts, _) = collective.buffer_parts(ranks, collective.root().unwrap_or(rank));
    let is_in_place = work.input == work.output.wrapping_add((rank * work.bytes) as u64);
    let offers = match collective {
        // It would overwrite what a peer has yet to read.
        Collective::AllToAll if work.input == work.output => return Ok(None),
        // Each rank's input is then at another offset, and the second word says so.
        Collective::AllGather | Collective::Gather(_) if is_in_place => {
            [offer(work.output, work.bytes, work.bytes)?, Offer { word: 2, ..Offer::PRIVATE }]
        }
        Collective::Broadcast(root) => {
            let (input, output) = (offer(work.input, work.bytes, 0)?, offer(work.output, work.bytes, 0)?);
            // A rank that names no input expects the root's call to be in place.
            [if input.word == 0 && rank != root { output } else { input }, output]
        }
        _ => [offer(work.input, input_parts * work.bytes, 0)?, Offer::PRIVATE],
    };
    Ok(offers.iter().all(|it| it.word != 0).then_some(offers))
}
