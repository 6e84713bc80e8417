//! What libnccl.so.2, the command and the tests ask of a communicator. It may change in any release.

use std::time::Duration;

use allfold_cuda::relax_capture_mode;
use allfold_plan::Collective;

use super::communicator::Communicator;
use crate::error::Result;
use crate::init::joiner::Joiner;
use crate::init::suspension;
use crate::op::config::AlgoConfig;
use crate::registry::ipc::IpcRegistration;
use crate::select::Choice;

#[doc(hidden)]
impl Communicator {
    /// For `allfold tune`: the hosts, the most blocks, and the configs in which a collective can run.
    pub fn configs(&self, collective: Collective) -> (usize, usize, Vec<AlgoConfig>) {
        (self.0.selector.domains(), self.0.runner.ctas(), self.0.selector.configs(collective, None).collect())
    }

    /// For `allfold bench`: how this rank's last collective, send or receive was to run, if there has been one since it was
    /// last asked.
    pub fn take_last_choice(&self) -> Option<Choice> {
        self.0.runner.lock().choices.take_last()
    }

    /// For `allfold bench`: the name of each rank's host, and that of the network's transport if there is one.
    pub fn hosts_and_transport(&self) -> (Vec<String>, Option<String>) {
        let hosts = (0..self.ranks()).map(|rank| self.0.monitor.health().process(rank).host.clone());
        (hosts.collect(), self.0.runner.transport.clone())
    }

    /// For the tests: each distinct choice so far, with the name of its function.
    pub fn choices(&self) -> Vec<(&'static str, Choice)> {
        self.0.runner.lock().choices.all()
    }

    /// For the tests: how many of this rank's calls have made no copy, and the op count of its collectives.
    pub fn counts(&self) -> Result<[u64; 2]> {
        self.0.runner.counts()
    }

    /// For `ncclCommMemStats`: those of its GPU bytes that a suspension frees.
    pub fn suspendable_bytes(&self) -> usize {
        let arenas = self.0.runner.arenas();
        if arenas.can_be_released { arenas.bytes() } else { 0 }
    }

    /// For `ncclCommSuspend` and `ncclCommResume`, which all ranks must call in one order. The result waits for the others, if any has
    /// memory to free. The caller must let no call or graph run on a suspended rank.
    pub fn prepare_suspension(&self, suspends: bool) -> Result<impl FnOnce() -> Result<()> + use<>> {
        let comm = self.0.clone();
        let frees = comm.runner.arenas().can_be_released;
        let joiner = frees.then(|| Joiner::child_of_all(&comm, self.ranks())).transpose()?;
        let change = if suspends { suspension::suspend } else { suspension::resume };
        Ok(move || match joiner {
            Some(joiner) => joiner.with_bootstrap(joiner.ranks, |it| {
                relax_capture_mode(|| change(&comm, &comm.runner.arenas(), it))
            }),
            None => comm.monitor.synchronize_within(Duration::MAX).map(drop),
        })
    }

    /// For `ncclCommRegister`. `None` if the buffer gains nothing.
    pub fn register_ipc(&self, start: u64, bytes: usize) -> Result<Option<IpcRegistration>> {
        self.0
            .registry
            .ipc
            .as_ref()
            .map_or(Ok(None), |ipc| ipc.register(start..start.saturating_add(bytes as u64)))
    }

    /// For `ncclCommDeregister`.
    pub fn deregister_ipc(&self, registration: IpcRegistration) -> Result<()> {
        self.0.registry.ipc.as_ref().map_or(Ok(()), |ipc| ipc.deregister(registration, &self.0.monitor))
    }
}
