//! Launches the work of a rank that is time-sliced with its peers on a GPU: a kernel for each hop of each round of slices,
//! with a [gate](allfold_transports::Gate) in between.

use allfold_cuda::Stream;
use allfold_kernels::{self as device, ANNOUNCES, HEARS, LINE_BYTES, Role};

use super::{Error, Executor, Job, Launch, ONE_WARP, Path, ZeroCopy};
use crate::Task;

impl Launch {
    /// Runs a job that has gates. The launch must be empty.
    ///
    /// # Safety
    /// As for [`Launch::submit`].
    pub unsafe fn submit_time_sliced(
        &mut self,
        executor: &Executor,
        job: &Job,
        blocks: usize,
        stream: Stream,
    ) -> Result<(), Error> {
        let Job { task, path } = job;
        let lines = executor.gates.as_ref().expect("time-sliced ranks have gates").address();
        let arrive = |steps: usize| {
            let (rank, ranks) = (executor.rank as u32, (task.class.connector_pitch / 2) as u32);
            let (abort, state, op_tag) = (executor.abort.address(), executor.state_address(), task.op_tag.0);
            let gate = device::Gate { lines, abort, state, rank, ranks, steps: steps as u64, op_tag };
            // SAFETY: the executor holds all that the kernel touches.
            unsafe { executor.kernels.gate.launch(ONE_WARP, stream, &gate) }
        };
        // SAFETY: the executor holds the gate, and the caller vouches for the rest.
        let pass = |launch: &mut Self| unsafe {
            stream.wait_for_word(lines + (executor.rank * LINE_BYTES) as u64)?;
            launch.submit(executor, blocks, stream)
        };
        let (stride, round_bytes) = (task.partition.stride, task.partition.round_bytes());

        if let Path::ZeroCopy(call) = path {
            // A rank that offers its buffers expects its peers to. If one does not, this one's part runs in one piece.
            let offers = call.offers.is_some();
            let skipped = if offers { stride.div_ceil(round_bytes) * task.gates } else { 0 };
            let [moving, closing] = call.task.program.hops() else {
                unreachable!("only IPC registrations need two passes")
            };
            for (program, trade, steps) in
                [(moving, ANNOUNCES, Some(1)), (moving, HEARS, Some(1 + skipped)), (closing, 0, None)]
            {
                self.add_zero_copy(
                    executor,
                    &ZeroCopy { task: Task { program, ..call.task }, ..*call },
                    trade,
                );
                if offers && steps.is_none() {
                    self.interpreted.add(task, executor.encode(task, Role::Fallback), None, 0);
                    return pass(self);
                }
                pass(self)?;
                steps.map(arrive).transpose()?;
            }
        }

        let mut role = if matches!(path, Path::ZeroCopy(_)) { Role::Other } else { Role::Opening };
        for start in (0..stride).step_by(round_bytes) {
            for hop in 0..=task.gates {
                if let Some(program) = task.program.hops().get(hop).filter(|it| !it.plan.loops.is_empty()) {
                    let part = Task { program, ..*task };
                    let encoded = executor.encode(&part, std::mem::replace(&mut role, Role::Other));
                    self.interpreted.add(&part, narrowed(encoded, start as u64, round_bytes as u64), None, 0);
                    pass(self)?;
                }
                (hop < task.gates).then(|| arrive(1)).transpose()?;
            }
        }
        Ok(())
    }
}

/// The task for at most `bytes` of each chunk, from `start` on.
fn narrowed(task: device::Task, start: u64, bytes: u64) -> device::Task {
    let span = bytes.min(task.span - start);
    let channels = span.div_ceil(task.slice.into()) as u16;
    device::Task {
        span,
        channels,
        teams: channels,
        input: task.input + start,
        output: task.output + start,
        limit: task.limit.saturating_sub(start),
        aligned: task.aligned.saturating_sub(start),
        op_tag: if start == 0 { task.op_tag } else { 0 },
        ..task
    }
}
