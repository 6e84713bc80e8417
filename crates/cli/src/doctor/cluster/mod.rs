//! `allfold doctor --cluster`: pairs of hosts exchange data on each rail, and rank 0 names those that fall behind.

mod verdict;

use std::process::ExitCode;

use allfold::UniqueId;
use allfold_control::health::Process;
use allfold_harness::ranks::{self, Launcher};
use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use self::verdict::{Host, Rail, Sample};
use super::exchange::Exchange;
use super::rdma;
use super::report::Report;
use super::worker::{Request, Supervisor, Worker};

/// An RDMA port or an interface.
#[derive(Serialize, Deserialize)]
struct Nic {
    name: String,
    is_rdma: bool,
    /// Its nearest. A CPU cannot copy as fast as a port sends.
    gpu: Option<usize>,
}

/// Runs in a worker. They are those that a job would use, by name.
pub fn nics() -> Result<impl Serialize> {
    let ports = rdma::ports_of_a_job();
    if ports.is_empty() {
        let nic = |(name, _)| Nic { name, is_rdma: false, gpu: None };
        return Ok(Vec::from_iter(super::tcp::interfaces()?.into_iter().map(nic)));
    }
    let nearest = rdma::nearest_devices(&Vec::from_iter(ports.iter().map(|it| it.device.clone())))?;
    let gpu = |place| nearest.iter().position(|&it| it == Some(place));
    Ok(ports
        .iter()
        .enumerate()
        .map(|(at, it)| Nic { name: it.name(), is_rdma: true, gpu: gpu(at) })
        .collect())
}

impl Nic {
    fn worker(&self, rank: usize) -> Worker {
        let (net, list) = if self.is_rdma { ("IB", "NCCL_IB_HCA") } else { ("Socket", "NCCL_SOCKET_IFNAME") };
        let (only, host) = (format!("={}", self.name), rank.to_string());
        Worker::new(
            self.gpu,
            &[("NCCL_NET", net), (list, &only), ("NCCL_HOSTID", &host), ("NCCL_MNNVL_ENABLE", "0")],
        )
    }
}

/// In each round the numbers of a pair add up to one of these. The first three give every host two partners or more, so that one slow host
/// makes no other look slow. The rest reach farther across the switches.
fn sums(hosts: usize) -> impl Iterator<Item = usize> {
    (0..hosts).filter(|&sum| sum < 3 || sum.is_power_of_two())
}

fn partner(host: usize, sum: usize, hosts: usize) -> Option<usize> {
    Some((sum + hosts - host) % hosts).filter(|&partner| partner != host)
}

pub fn run(supervisor: Supervisor, json: bool) -> Result<ExitCode> {
    let launcher = Launcher::from_environment()?.filter(|launcher| launcher.ranks > 1);
    let launcher = launcher
        .context("--cluster needs torchrun, mpirun or srun to start it once on each of two or more hosts")?;
    let ranks::Worker { index: rank, workers: hosts, mut bootstrap } = ranks::Worker::launched(launcher)?;
    // Each round waits for at most one task of another host's workers, unless that host is cut off.
    let patience = Some(3 * supervisor.timeout);
    bootstrap.renew_deadline(patience);
    let nics: Vec<Nic> = supervisor.ask(Request::Nics).context("cannot list this host's NICs")?;
    let counts = bootstrap.all_gather(nics.len())?;

    let mut own = Host { name: Process::this(rank).host, rails: Vec::new() };
    for rail in 0..counts.iter().copied().fold(0, usize::max) {
        let (mut worker, mut samples) = (nics.get(rail).map(|nic| nic.worker(rank)), Vec::new());
        for sum in sums(hosts) {
            let partner = partner(rank, sum, hosts).filter(|&it| counts[it].min(counts[rank]) > rail);
            let id = partner.filter(|&it| rank < it).map(|_| UniqueId::fresh(true)).transpose()?;
            let ids = bootstrap.all_gather(id)?;
            bootstrap.renew_deadline(patience);
            let Some((partner, worker)) = partner.zip(worker.as_mut()) else { continue };
            let id = ids[rank.min(partner)].context("a host has made no id")?;
            let exchange = Exchange { id, rank: usize::from(partner < rank), gpu: nics[rail].gpu };
            let rate = supervisor.ask_worker(worker, Request::Exchange(exchange));
            samples.push(Sample { partner, rate: rate.map_err(|cause| format!("{cause:#}")) });
        }
        own.rails.extend(nics.get(rail).map(|nic| Rail { name: nic.name.clone(), samples }));
    }

    let all = bootstrap.all_gather(own)?;
    if rank > 0 {
        return Ok(ExitCode::SUCCESS);
    }
    let mut report = Report::new(json);
    verdict::judge(&all, &mut report);
    Ok(report.finish("The network"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_host_meets_two_others_in_few_rounds() {
        for hosts in (2..70).chain([2048]) {
            assert!(sums(hosts).count() <= hosts.ilog2() as usize + 2);
            for host in 0..hosts {
                let pairs =
                    Vec::from_iter(sums(hosts).filter_map(|sum| Some((sum, partner(host, sum, hosts)?))));
                assert!(pairs.iter().all(|&(sum, other)| partner(other, sum, hosts) == Some(host)));
                assert!(pairs.len() >= 2.min(hosts - 1), "host {host} of {hosts} has {pairs:?}");
            }
        }
    }
}
