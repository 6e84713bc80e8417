//! Finds the NVLink domains that span hosts, such as an NVL72 rack. Their ranks map each other's memory by fabric handle.
//!
//! Containers on one machine count as hosts, and its NVSwitches then make such a domain.

use std::collections::{BTreeMap, BTreeSet};

use super::{Reach, Reaches, Routing, policy};
use crate::error::Result;
use crate::settings::NetworkSettings;
use crate::state::agreement;

impl Routing<'_, '_> {
    /// A host joins a clique only with all its ranks, which would otherwise need the network between them.
    /// NVLink carries clear text, so no host does if any rank asks for encryption.
    pub(super) fn join_cliques(&mut self) -> Result<()> {
        let own = (self.own_clique(), NetworkSettings::from_environment()?.encrypts);
        let (named, encrypts): (Vec<_>, Vec<_>) = self.bootstrap.all_gather(own)?.into_iter().unzip();
        let (hosts, mut by_clique) =
            (agreement::members(&agreement::hosts(self.infos)), BTreeMap::<_, Vec<_>>::new());
        for host in hosts.iter().filter(|host| host.iter().all(|&rank| named[rank] == named[host[0]])) {
            by_clique.entry(&named[host[0]]).or_default().push(host);
        }
        for (clique, hosts) in by_clique.into_iter().filter(|(_, hosts)| hosts.len() > 1) {
            hosts.into_iter().flatten().for_each(|&rank| self.infos[rank].clique = clique.clone());
        }
        if let Some(asker) = encrypts.iter().position(|&it| it) {
            let parted = self.infos.iter_mut().filter_map(|info| info.clique.take()).count();
            if parted > 0 && self.identity.rank == 0 {
                log::warn!(
                    "the hosts of an NVLink domain use the network, since rank {asker} asks for encryption"
                );
            }
        }
        Ok(())
    }

    fn own_clique(&self) -> Option<String> {
        let (info, (context, _)) = (&self.infos[self.identity.rank], self.gpu?);
        let links = info.settings.p2p_links;
        let is_wanted = policy::wants_p2p(info) && links.cumem && links.across_hosts;
        let gpu = info.gpu.filter(|_| is_wanted && context.device().has_fabric_handles())?;
        let clique = allfold_cuda::clique(gpu.uuid)?;
        let cluster = match clique.cluster {
            Some(cluster) => cluster.to_string(),
            None => std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()? + &info.settings.host,
        };
        Some(format!("{cluster}.{}", clique.id))
    }

    /// Parts each clique in which a pair lacks NVLink into its hosts. Says whether there was any.
    pub(super) fn part_failed_cliques(
        &mut self,
        pairs: impl Iterator<Item = (usize, usize)>,
        reaches: &Reaches,
    ) -> bool {
        let mut failed = BTreeSet::new();
        for (a, b) in pairs.filter(|&(a, b)| *reaches.between(a, b) != Reach::Lines) {
            let Some(clique) = self.infos[a].clique.clone() else { continue };
            if failed.insert(clique) && self.identity.rank == 0 {
                let why = match reaches.between(a, b) {
                    Reach::Failed(why) => why.to_string(),
                    _ => "NVML does not say that NVLink joins them".into(),
                };
                log::warn!(
                    "the hosts of an NVLink domain use the network, since rank {a} and rank {b} cannot use NVLink: {why}. Check that all \
                     ranks have one IMEX channel and that nvidia-imex runs, or set NCCL_MNNVL_ENABLE=0"
                );
            }
        }
        self.infos.iter_mut().for_each(|info| _ = info.clique.take_if(|it| failed.contains(it)));
        !failed.is_empty()
    }
}
