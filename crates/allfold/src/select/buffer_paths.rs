//! Whether a collective tries to do without copies through the links, and in which way.

use allfold_exec::Program;
use allfold_kernels::Protocol;
use allfold_plan::{Access, Algorithm, Collective};
use allfold_transports::{BufferClass, Traffic};

use super::{Mapped, Path, Request, Schedule, Selection, Selector, is_plain, links};
use crate::settings::Settings;
use crate::state::agreement::Agreement;

impl Selector {
    /// If the zero-CTA policy applies. The algorithm and the class are those that the call would have otherwise.
    pub(super) fn on_copy_engines(
        &self,
        collective: Collective,
        algorithm: Algorithm,
        class: &BufferClass,
        request: &Request,
    ) -> Option<Selection<'_>> {
        let is_wanted = self.agreement.uses_copy_engines && request.mapped.windows;
        let program = is_wanted.then(|| self.programs.for_copy_engines(collective))??;
        // The kernel of the last barrier also makes the copies, if it comes to that.
        let algorithm = if algorithm.multicasts() { Algorithm::OneShot } else { algorithm };
        let interpreted = self.class(collective, algorithm, class.protocol, false);
        let schedule = self.schedule(collective, algorithm, interpreted, request);
        let first = self.zero_copy_schedule(collective, Algorithm::OneShot, program, request);
        Some(Selection { schedule, path: Path::CopyEngines(first) })
    }

    fn zero_copy_schedule<'a>(
        &'a self,
        collective: Collective,
        algorithm: Algorithm,
        program: &'a Program,
        request: &Request,
    ) -> Schedule<'a> {
        let class = self.layout.class(Traffic::ZeroCopy, Protocol::Simple);
        let partition = self.partition(collective, program, class, request);
        Schedule { algorithm: Some(algorithm), program, class, partition, gates: 0 }
    }

    /// `copies` is how the call runs otherwise.
    pub(super) fn path<'a>(
        &'a self,
        collective: Collective,
        request: &Request,
        copies: &Schedule<'a>,
    ) -> Path<'a> {
        if copies.program.multicasts() {
            return self.multicast_path(collective, request);
        }
        let size = request.bytes * collective.parts(self.agreement.ranks);
        let windows = request.mapped.windows && size >= self.least_window_bytes();
        let ipc = request.mapped.ipc && size >= self.least_ipc_bytes();
        let Agreement { host_ranks, time_sliced, .. } = self.agreement;
        match (windows || ipc).then(|| self.zero_copy(collective, request, Mapped { windows, ipc })).flatten()
        {
            Some(path) => path,
            // Flags cannot go into an output, and gates count only messages that have data. A kernel finds a peer's window
            // by the place of its connectors, which in a sparse job is not its rank.
            None if windows
                && copies.class.protocol == Protocol::Simple
                && host_ranks == 0
                && !time_sliced
                && !self.agreement.is_sparse =>
            {
                Path::DirectResults
            }
            None => Path::Copies,
        }
    }

    /// The switch moves only whole vectors, so other sizes need the scratch.
    fn multicast_path(&self, collective: Collective, request: &Request) -> Path<'_> {
        if !request.mapped.windows || !request.bytes.is_multiple_of(16) || self.agreement.domains > 1 {
            return Path::Copies;
        }
        let program = self.programs.multicast_zero_copy(collective);
        let schedule = self.zero_copy_schedule(collective, Algorithm::Nvls, program, request);
        Path::ZeroCopy { schedule, reading: program, mapped: Mapped { windows: true, ipc: false } }
    }

    /// If a zero-copy plan can do the call, and nothing else has been asked for.
    fn zero_copy(&self, collective: Collective, request: &Request, mapped: Mapped) -> Option<Path<'_>> {
        let Settings { algorithms, protocols, .. } = &self.settings;
        let is_forced = request.config.is_some() || !algorithms.text.is_empty() || !protocols.text.is_empty();
        let algorithm =
            if collective == Collective::AllReduce { Algorithm::TwoShot } else { Algorithm::OneShot };
        if is_forced || !links::has_all_pairs_kernel(&self.agreement) || !is_plain(request.arithmetic) {
            return None;
        }
        let program = self.programs.zero_copy(collective, Access::Write)?;
        let schedule = self.zero_copy_schedule(collective, algorithm, program, request);
        Some(Path::ZeroCopy { schedule, reading: self.programs.zero_copy(collective, Access::Read)?, mapped })
    }

    /// Whether reading a peer's buffer is quick enough for IPC registrations. Over PCIe it is not, and time-sliced ranks would
    /// need more of them. They are kept in memory of one host.
    pub fn may_use_ipc(&self) -> bool {
        self.whole_lines && self.has_all_pairs_kernel() && self.agreement.has_one_host
    }
}
