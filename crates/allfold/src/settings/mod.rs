//! What the settings mean. They are read once for each communicator, and docs/settings.md lists them.

mod failure;
mod ipc;
mod network;
mod p2p;
mod variables;

use std::time::Duration;

use allfold_kernels::Protocol;
use allfold_plan::{Algorithm, Collective};
use allfold_settings::{get as environment, quoted};
use serde::{Deserialize, Serialize};

pub use self::failure::FailureSettings;
pub use self::ipc::IpcSettings;
pub use self::network::{NetworkKind, NetworkSettings, set_encryption_key};
pub use self::p2p::{P2pLevel, P2pSettings};
use self::variables::Variables;
use crate::error::{ErrorKind, Result};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Settings {
    pub algorithms: Choices,
    pub protocols: Choices,
    pub max_ctas: Option<usize>,
    /// `NCCL_MAX_CTAS` replaces the program's cap, whereas `NCCL_MAX_NCHANNELS` can only lower it.
    replaces_max_ctas: bool,
    pub link_bytes: Option<usize>,
    pub p2p: bool,
    pub shared_memory: bool,
    /// Whether NVLS may be used.
    pub multicast: bool,
    /// Whether CollNet may, if anyone said.
    pub collnet: Option<bool>,
    /// Whether ranks may share a GPU, if the user said.
    pub sharing: Option<bool>,
    pub orders_graphs: bool,
    /// Whether calls keep their order across communicators, if anyone said.
    pub implicit_order: Option<bool>,
    /// Whether the policy for CTAs is NCCL's "zero", if anyone said.
    pub zero_ctas: Option<bool>,
    /// Whether every reduction must be in rank order.
    pub reproducible: bool,
    /// Whether a small job is to make its links between hosts as a large one does.
    pub sparse: bool,
    /// Whether a GPU with no near NIC may send through an NVLink neighbour.
    pub relays: bool,
    /// Whether data may pass between different NICs of two hosts where it need not.
    pub crosses_rails: bool,
    /// Ranks that differ in this count as being on different hosts.
    pub host: String,
    pub tuning_file: String,
    pub failure: FailureSettings,
    pub ipc: IpcSettings,
    pub p2p_links: P2pSettings,
}

/// What the program has set for one communicator. A variable that is set beats it.
#[derive(Clone, Copy, Default)]
pub struct Options {
    pub max_ctas: Option<usize>,
    pub reproducible: bool,
    pub implicit_order: bool,
    pub zero_ctas: bool,
    pub collnet: bool,
    pub traffic_class: Option<u8>,
    pub timeout: Option<Duration>,
}

impl Settings {
    pub fn or(mut self, options: Options) -> Self {
        if !self.replaces_max_ctas {
            self.max_ctas = self.max_ctas.into_iter().chain(options.max_ctas).min();
        }
        self.reproducible |= options.reproducible && environment("ALLFOLD_REPRODUCIBLE").is_none();
        self.implicit_order.get_or_insert(options.implicit_order);
        self.collnet.get_or_insert(options.collnet);
        self.zero_ctas.get_or_insert(options.zero_ctas);
        self.failure.timeout = self.failure.timeout.or(options.timeout);
        self
    }

    pub fn from_environment() -> Result<Self> {
        static REVIEWED: std::sync::Once = std::sync::Once::new();
        REVIEWED.call_once(|| {
            allfold_settings::warnings().iter().for_each(|warning| log::warn!("{warning}"));
            for name in allfold_settings::ignored() {
                log::info!("{name} has no effect: {}", allfold_settings::reason(&name));
            }
        });
        Self::read(environment)
    }

    pub fn read(variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let variables = Variables(&variable);
        let (text, flag, cap) =
            (|name| variables.text(name), |name| variables.flag(name), |name| variables.cap(name));
        let choices = |name, known: &[&str]| Choices::parse(name, text(name), known);
        let max_ctas = cap("NCCL_MAX_CTAS")?;
        // For NCCL only -2 is no limit here, and any other number below 1 is 1.
        let max_channels = variables.integer("NCCL_MAX_NCHANNELS").filter(|&most| most != -2);
        Ok(Self {
            algorithms: choices("NCCL_ALGO", &Algorithm::ALL.map(Algorithm::name))?,
            protocols: choices("NCCL_PROTO", &Protocol::ALL.map(Protocol::name))?,
            max_ctas: max_ctas.into_iter().chain(max_channels.map(|most| most.max(1) as usize)).min(),
            replaces_max_ctas: max_ctas.is_some(),
            link_bytes: cap("NCCL_BUFFSIZE")?,
            p2p: variables.switch("NCCL_P2P_DISABLE") != Some(true),
            shared_memory: flag("NCCL_SHM_DISABLE")? != Some(true),
            multicast: variables.integer("NCCL_NVLS_ENABLE") == Some(1),
            collnet: variables.switch("NCCL_COLLNET_ENABLE"),
            sharing: flag("NCCL_MULTI_RANK_GPU_ENABLE")?,
            orders_graphs: variables.switch("NCCL_GRAPH_MIXING_SUPPORT") != Some(false),
            implicit_order: flag("NCCL_LAUNCH_ORDER_IMPLICIT")?,
            zero_ctas: asks_for_zero_ctas(&variables),
            relays: flag("NCCL_PXN_DISABLE")? != Some(true),
            crosses_rails: flag("NCCL_CROSS_NIC")? != Some(false),
            failure: FailureSettings::read(&variables)?,
            ipc: IpcSettings::read(&variables)?,
            p2p_links: P2pSettings::read(&variables),
            tuning_file: text("ALLFOLD_TUNING_FILE"),
            host: text("NCCL_HOSTID"),
            sparse: flag("ALLFOLD_SPARSE")? == Some(true),
            reproducible: flag("ALLFOLD_REPRODUCIBLE")? == Some(true),
        })
    }
}

/// The policy is a number or names, and a set of bits either way.
fn asks_for_zero_ctas(variables: &Variables) -> Option<bool> {
    const NAME: &str = "NCCL_CTA_POLICY";
    let text = variables.text(NAME).to_uppercase();
    let is_zero = |word| match word {
        "0" | "1" | "DEFAULT" | "EFFICIENCY" => Some(false),
        "2" | "3" | "ZERO" => Some(true),
        _ => variables.ignore(NAME, "0 to 3, or some of DEFAULT, EFFICIENCY and ZERO with | between them"),
    };
    words(&text, '|').map(is_zero).reduce(|a, b| Some(a? | b?))?
}

/// Gives the first bad value that an init would find in these settings, and the warnings that it would give.
#[doc(hidden)]
pub fn check_settings() -> Result<()> {
    allfold_topology::Local::for_init(false);
    Settings::read(environment).and(NetworkSettings::from_environment()).map(drop)
}

/// What `NCCL_ALGO` or `NCCL_PROTO` allows for each collective, as in `Ring,Tree;allreduce:^Tree`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Choices {
    pub text: String,
    /// A bit for each name. The last entry is for sends and receives.
    pub masks: [u16; Collective::COUNT + 1],
}

impl Choices {
    /// Algorithms that NCCL has and allfold lacks.
    pub const FOREIGN: [&str; 2] = ["CollNetChain", "NVLSTree"];

    fn parse(variable: &str, text: String, known: &[&str]) -> Result<Self> {
        let find = |names: &[&str], word: &str| names.iter().position(|name| name.eq_ignore_ascii_case(word));
        let functions = [&Collective::all(0).map(Collective::name)[..], &["SendRecv"]].concat();
        let unknown = |word: &str, names: &[&str]| {
            ErrorKind::Usage.error(format!(
                "{variable} has {}, which is none of {}",
                quoted(word),
                names.join(", ")
            ))
        };

        let mut masks = [u16::MAX; Collective::COUNT + 1];
        for entry in words(&text, ';') {
            // As in NCCL, empty parts and those after the second are dropped.
            let (scope, list) = match Vec::from_iter(words(entry, ':'))[..] {
                [] => continue,
                [list] => (0..masks.len(), list),
                [function, list, ..] => {
                    let at = find(&functions, function).ok_or_else(|| unknown(function, &functions))?;
                    (at..at + 1, list)
                }
            };
            let mut mask = 0;
            for word in words(list.trim_start_matches('^'), ',') {
                match (find(known, word), find(&Self::FOREIGN, word)) {
                    // For small calls it gives the tree's bits in half the hops.
                    (Some(at), _) if known[at] == Algorithm::Tree.name() => {
                        mask |= 1 << at | 1 << Algorithm::RecursiveDoubling as usize
                    }
                    (Some(at), _) => mask |= 1 << at,
                    (None, Some(_)) => log::info!("{variable} names {word}, which allfold does not have"),
                    (None, None) => return Err(unknown(word, known)),
                }
            }
            masks[scope].fill(if list.starts_with('^') { !mask } else { mask });
        }
        Ok(Self { text, masks })
    }

    /// Whether the name at `index` may serve a collective or, with none, sends and receives.
    pub fn allows(&self, collective: Option<Collective>, index: usize) -> bool {
        self.masks[collective.map_or(Collective::COUNT, Collective::index)] >> index & 1 != 0
    }
}

fn words(text: &str, separator: char) -> impl Iterator<Item = &str> {
    text.split(separator).map(str::trim).filter(|word| !word.is_empty())
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub fn with(variables: &[(&str, &str)]) -> Result<Settings> {
        Settings::read(|name| variables.iter().find(|pair| pair.0 == name).map(|pair| pair.1.into()))
    }

    fn allowed(text: &str, collective: Collective) -> Vec<&'static str> {
        let choices = with(&[("NCCL_ALGO", text)]).unwrap().algorithms;
        let all = Algorithm::ALL.into_iter();
        all.filter(|&one| choices.allows(Some(collective), one as usize)).map(Algorithm::name).collect()
    }

    #[test]
    fn lists_are_read_as_people_type_them() {
        for text in [
            "Ring,Tree",
            " ring , TREE,\r\n",
            "tree,nvlstree,ring",
            "AllReduce : Ring,Tree;",
            ":ring,tree",
            "allreduce::ring,tree:",
        ] {
            assert_eq!(
                allowed(text, Collective::AllReduce),
                ["Ring", "Tree", "RecursiveDoubling"],
                "{text:?}"
            );
        }
        assert_eq!(
            allowed("^OneShot, twoshot", Collective::AllReduce),
            allowed("", Collective::AllReduce)[2..]
        );
        assert_eq!(allowed("", Collective::AllGather).len(), Algorithm::ALL.len());
        assert_eq!(allowed("ring;allreduce:tree", Collective::AllReduce), ["Tree", "RecursiveDoubling"]);
        assert_eq!(allowed("ring;allreduce:tree", Collective::Broadcast(3)), ["Ring"]);
    }

    #[test]
    fn the_lower_cap_on_blocks_holds() {
        let settings = with(&[("NCCL_MAX_CTAS", " 0x10 "), ("NCCL_MAX_NCHANNELS", "24")]).unwrap();
        assert_eq!(settings.max_ctas, Some(16));
        let options = Options { max_ctas: Some(4), ..Options::default() };
        let most = |name, value| with(&[(name, value)]).unwrap().or(options).max_ctas;
        assert_eq!(most("NCCL_MAX_CTAS", "16"), Some(16));
        assert_eq!([most("NCCL_MAX_NCHANNELS", "16"), most("NCCL_MAX_NCHANNELS", "2")], [Some(4), Some(2)]);
    }

    #[test]
    fn numbers_mean_what_they_mean_to_nccl() {
        let read = |name, value| with(&[(name, value)]).unwrap();
        for (value, ctas, channels) in
            [("-2", None, None), ("0", None, Some(1)), ("-4", None, Some(1)), ("010 ", Some(8), Some(8))]
        {
            assert_eq!(read("NCCL_MAX_CTAS", value).max_ctas, ctas, "{value}");
            assert_eq!(read("NCCL_MAX_NCHANNELS", value).max_ctas, channels, "{value}");
        }
        for (value, bytes) in [("0X400000", Some(4 << 20)), ("-2", None), ("99999999999999999999", None)] {
            assert_eq!(read("NCCL_BUFFSIZE", value).link_bytes, bytes, "{value}");
        }
        assert_eq!(
            ["1", "1,", "yes", "2"].map(|it| read("NCCL_P2P_DISABLE", it).p2p),
            [false, false, true, true]
        );
        assert_eq!(["0", "2", "-1"].map(|it| read("NCCL_CROSS_NIC", it).crosses_rails), [false, true, true]);
        assert_eq!(["0", "-1", "true"].map(|it| read("NCCL_PXN_DISABLE", it).relays), [true, false, true]);
    }

    #[test]
    fn a_bad_value_is_named_with_its_variable() {
        let bad = [
            ("NCCL_ALGO", "Rnig"),
            ("NCCL_PROTO", "LL64"),
            ("ALLFOLD_REPRODUCIBLE", "true"),
            ("ALLFOLD_IPC_CACHE_MIB", "-2"),
            ("ALLFOLD_IPC_CACHE_MIB", "1G"),
            ("ALLFOLD_TIMEOUT", "2,5"),
            ("ALLFOLD_TIMEOUT", "0"),
            ("ALLFOLD_HOST_TIMEOUT", "1e30"),
            ("ALLFOLD_HOST_TIMEOUT", "nan"),
        ];
        for (name, value) in bad {
            let text = with(&[(name, value)]).unwrap_err().to_string();
            assert!(text.contains(name) && text.contains(value), "{text}");
        }
    }
}
