//! What overrides the selector's own choice: one call's config, a tuning table, or a tuner plugin.

use allfold_exec::{Arithmetic, DataType, Norm, Partition, Reduction};
use allfold_kernels::Protocol;
use allfold_plan::{Algorithm, Collective};
use allfold_plugins::tuner::{ALGORITHMS, IGNORED, Tuner};
use allfold_transports::Traffic;

use super::Selector;
use crate::error::{Result, ensure};
use crate::op::config::{AlgoConfig, CollConfig};
use crate::op::work::Work;

impl Selector {
    /// The configs that the links and the settings allow.
    pub fn configs(
        &self,
        collective: Collective,
        arithmetic: Option<Arithmetic>,
    ) -> impl Iterator<Item = AlgoConfig> {
        let applies = move |&it: &Algorithm| {
            self.is_asked_for(collective, it) && self.applies(collective, it, self.doer(arithmetic))
        };
        let protocols =
            move |it| self.protocols_of(collective, it).map(move |protocol| AlgoConfig::new(it, protocol));
        Algorithm::ALL.into_iter().filter(applies).flat_map(protocols)
    }

    /// That of a collective's work when it makes copies.
    pub fn config_of(&self, collective: Collective, work: &Work) -> AlgoConfig {
        work.config.unwrap_or_else(|| self.default_config(collective, work.bytes, work.arithmetic))
    }

    pub(super) fn default_config(
        &self,
        collective: Collective,
        bytes: usize,
        arithmetic: Option<Arithmetic>,
    ) -> AlgoConfig {
        let (algorithm, class) = self.choose(collective, bytes, arithmetic);
        AlgoConfig::new(algorithm, class.protocol)
    }

    /// `None` if the selector's own choice stands.
    pub fn overriding_config(
        &self,
        collective: Collective,
        bytes: usize,
        arithmetic: Option<Arithmetic>,
        asked: &CollConfig,
    ) -> Result<Option<AlgoConfig>> {
        if (asked.unwanted, asked.ctas) == (0, None) && self.table.is_empty() && self.tuner.is_none() {
            return Ok(None);
        }
        let default = self.default_config(collective, bytes, arithmetic);
        let time = |config| self.times(collective, bytes, arithmetic, config)[0];
        let size = bytes * collective.parts(self.agreement.ranks);
        let serves =
            |config: AlgoConfig| self.configs(collective, arithmetic).any(|it| it == config.capped(None));
        let advice = || self.ask(self.tuner.as_ref()?, collective, arithmetic, size, default, time);
        let mut config = self
            .table
            .configs(collective, size)
            .find(|&config| serves(config))
            .or_else(advice)
            .unwrap_or(default);
        if asked.unwanted & config.bit() != 0 {
            let wanted =
                self.configs(collective, arithmetic).filter(|config| asked.unwanted & config.bit() == 0);
            let best = wanted.min_by(|&a, &b| time(a).total_cmp(&time(b)));
            ensure!(
                best.is_some() || !asked.is_binding,
                Argument,
                "algSelection allows none of the ways to run this {}: {}",
                collective.name(),
                self.configs(collective, arithmetic)
                    .map(|config| config.to_string())
                    .collect::<Vec<_>>()
                    .join(", ")
            );
            config = best.unwrap_or(config);
        }
        let ctas =
            config.ctas().into_iter().chain(asked.ctas).min().filter(|&ctas| ctas < self.agreement.ctas);
        Ok(Some(config.capped(ctas)).filter(|&config| config != default))
    }

    /// For the sum before a norm, which must be batch-invariant whatever is asked for. It is one-shot where that saves a kernel.
    pub fn config_with_norm(&self, bytes: usize, data_type: DataType, norm: &Norm) -> Option<AlgoConfig> {
        const SUM: Collective = Collective::AllReduce;
        let (one_shot, class) = (
            AlgoConfig::new(Algorithm::OneShot, Protocol::Ll),
            self.layout.class(Traffic::AllPairs, Protocol::Ll),
        );
        let usual = self.default_config(
            SUM,
            bytes,
            Some(Arithmetic::new(data_type, Reduction::Sum, self.agreement.ranks)),
        );
        let is_invariant = match self.agreement.domains == 1 || self.settings.reproducible {
            true => self.reduces_in_rank_order(SUM, usual.algorithm()),
            false => usual.algorithm().sums_as_tree(),
        };
        let joins = class.queues.channels > 0
            && norm.joins(data_type, Partition::new(bytes, 1, 1, class))
            && self.is_asked_for(SUM, Algorithm::OneShot)
            && self.protocols_of(SUM, Algorithm::OneShot).any(|it| it == Protocol::Ll);
        match (joins, is_invariant) {
            (true, _) => Some(one_shot),
            (false, true) => None,
            (false, false) => Some(AlgoConfig::new(Algorithm::Tree, usual.protocol())),
        }
    }

    /// The plugin sees the configs that NCCL has too. If it changes their times, the fastest of them and the default wins.
    fn ask(
        &self,
        tuner: &Tuner,
        collective: Collective,
        arithmetic: Option<Arithmetic>,
        size: usize,
        default: AlgoConfig,
        time: impl Fn(AlgoConfig) -> f64,
    ) -> Option<AlgoConfig> {
        let row =
            |config: AlgoConfig| Some(ALGORITHMS.iter().find(|it| it.1 == config.algorithm().name())?.0);
        let mut costs = [[IGNORED; 3]; 7];
        for (config, row) in
            self.configs(collective, arithmetic).filter_map(|config| Some((config, row(config)?)))
        {
            costs[row][config.protocol() as usize] = time(config) as f32;
        }
        let (advised, ctas) = tuner.advise(collective.name(), size, costs)?;
        let cost = |config| match row(config) {
            Some(row) => advised[row][config.protocol() as usize],
            None if config == default => time(config) as f32,
            None => IGNORED,
        };
        let options =
            self.configs(collective, arithmetic).filter(|&config| advised != costs && cost(config) >= 0.0);
        let config = options.min_by(|&a, &b| cost(a).total_cmp(&cost(b))).unwrap_or(default);
        if default.keeps_rank_order(collective)
            && !self.reduces_in_rank_order(collective, config.algorithm())
            && self.agreement.domains == 1
        {
            static WARNED: std::sync::Once = std::sync::Once::new();
            let name = &tuner.name;
            WARNED.call_once(|| {
                log::warn!("the tuner {name} has chosen {config}, which does not reduce in rank order")
            });
        }
        Some(config.capped(ctas))
    }
}
