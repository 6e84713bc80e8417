//! Launches the norm of an all-reduce: behind the sum, or with it in one kernel.

use allfold_cuda::{Shape, Stream};
use allfold_kernels::{self as device, BLOCK_THREADS, Protocol, Role, WARP_THREADS};
use bytemuck::Zeroable;

use super::{Error, Executor, Job, Launch, Path};
use crate::{Norm, Task};

/// Of a norm that waits for no peer. They keep any GPU busy.
const MAX_BLOCKS: usize = 1024;

impl Job<'_> {
    /// Whether the norm's kernel can make this sum.
    pub fn joins(&self, norm: &Norm) -> bool {
        let Self { task, path } = self;
        matches!(path, Path::Copies)
            && task.class.traffic.is_straight_line()
            && task.class.protocol == Protocol::Ll
            && task.program.all_pairs().is_some_and(|it| !it.scatters)
            && task.is_aligned()
            && (norm.residual | norm.weight).is_multiple_of(16)
            && task.arithmetic.is_some_and(|it| norm.joins(it.data_type, task.partition))
    }
}

impl Launch {
    /// Launches what was deferred, and then the norm of a task's output. If the task [joins](Job::joins) it and has not been
    /// added, `summing` is the most blocks that may wait for peers.
    ///
    /// # Safety
    /// As for [`Self::submit`], and the norm's buffers must outlive the kernel too.
    pub unsafe fn submit_norm(
        &mut self,
        executor: &Executor,
        task: &Task,
        norm: &Norm,
        summing: Option<usize>,
        stream: Stream,
    ) -> Result<(), Error> {
        let data_type = task.arithmetic.expect("the task is a sum").data_type;
        let (row_bytes, bytes) = (norm.width * data_type.size(), task.partition.limit);
        let argument = device::Norm {
            call: summing.map_or_else(Zeroable::zeroed, |_| executor.encode_all_pairs(task, Role::Opening)),
            output: task.output,
            residual: norm.residual,
            weight: norm.weight,
            bytes: bytes as u64,
            row_bytes: row_bytes as u32,
            epsilon: norm.epsilon,
            sums: summing.is_some().into(),
            is_aligned: (task.output | norm.residual | norm.weight | row_bytes as u64)
                .is_multiple_of(16)
                .into(),
        };
        let shape = Shape {
            blocks: (bytes / row_bytes).min(summing.unwrap_or(MAX_BLOCKS)),
            rows: 1,
            threads: row_bytes.div_ceil(16).next_multiple_of(WARP_THREADS).min(BLOCK_THREADS),
            shared_bytes: size_of::<[f64; BLOCK_THREADS / WARP_THREADS]>(),
        };
        // SAFETY: the caller vouches for everything.
        unsafe {
            self.submit(executor, 0, stream)?;
            Ok(executor.kernels.norm(data_type).launch_recording(shape, stream, self.started, &argument)?)
        }
    }
}
