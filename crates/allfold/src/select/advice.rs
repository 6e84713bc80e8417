//! The ranks agree on one tuning table and one tuner plugin, since all must choose alike.

use allfold_control::Bootstrap;
use allfold_plan::Collective;
use allfold_plugins::Job;
use allfold_plugins::tuner::Tuner;

use super::{Selector, Table};
use crate::error::{ErrorKind, Result};
use crate::state::agreement::{self, RankInfo};

impl Selector {
    pub(super) fn take_advice(
        &mut self,
        job: Job,
        infos: &[RankInfo],
        bootstrap: &mut Bootstrap,
    ) -> Result<()> {
        // The file need not be on every host.
        let named = infos.iter().enumerate().find(|(_, info)| !info.settings.tuning_file.is_empty());
        let read = |(rank, info): (usize, &RankInfo)| {
            let path = &info.settings.tuning_file;
            let bad = |cause| {
                ErrorKind::Usage.error(format!("ALLFOLD_TUNING_FILE is {path:?} on rank {rank}: {cause}"))
            };
            Table::read(path, job.hosts, job.ranks).map_err(bad)
        };
        let table = named.filter(|named| named.0 == job.rank).map(read).transpose()?;

        let sizes = agreement::members(&agreement::domains(infos)).into_iter().map(|ranks| ranks.len());
        let tuner = Tuner::load(
            job,
            sizes.fold([usize::MAX, 0], |[least, most], size| [least.min(size), most.max(size)]),
        )
        .ok();
        let offers = bootstrap.all_gather((table, tuner.as_ref().map(|tuner| tuner.name.clone())))?;
        let (tables, tuners): (Vec<_>, Vec<_>) = offers.into_iter().unzip();

        self.table = tables.into_iter().flatten().next().unwrap_or_default();
        let other = tuners.iter().position(|name| *name != tuners[0]);
        self.tuner = tuner.filter(|_| other.is_none());
        if job.rank == 0 {
            other.inspect(|rank| {
                log::warn!("no tuner plugin is used, because rank 0 and rank {rank} do not have the same")
            });
            self.warn_of_other_orders();
        }
        Ok(())
    }

    fn warn_of_other_orders(&self) {
        let rows = self.table.0.iter().map(|row| (Collective::all(0)[row.collective], row.config));
        let mut others = rows.filter(|&(collective, config)| {
            !self.reduces_in_rank_order(collective, config.algorithm())
                && self.programs.collective(collective, config.algorithm()).is_some()
        });
        let Some((collective, config)) = others.next() else { return };
        let start = format!(
            "ALLFOLD_TUNING_FILE has {config} for {}, which does not reduce in rank order",
            collective.name()
        );
        if self.settings.reproducible {
            log::warn!("{start}. ALLFOLD_REPRODUCIBLE is set, so such rows are passed over");
        } else if self.agreement.domains == 1 {
            log::warn!("{start}, so a result may depend on its call's size");
        }
    }
}
