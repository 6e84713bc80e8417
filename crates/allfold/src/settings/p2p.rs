//! Which GPUs may write to each other's memory, and where that memory comes from.

use allfold_topology::Distance;
use serde::{Deserialize, Serialize};

use super::variables::Variables;

/// The farthest that two devices may be apart, nearest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum P2pLevel {
    Never,
    NvLink,
    OneSwitch,
    Switches,
    Cpu,
    BetweenCpus,
}

impl P2pLevel {
    /// NCCL's levels for a GPU and a NIC have the same names.
    pub(super) fn read(variables: &Variables, name: &str) -> Option<Self> {
        use P2pLevel::*;
        match variables.text(name).to_uppercase().as_str() {
            "" => None,
            "LOC" => Some(Never),
            // A path that allfold does not tell apart counts as the next nearer one.
            "NVL" | "NVB" | "C2C" => Some(NvLink),
            "PIX" => Some(OneSwitch),
            "PXB" | "P2C" | "PXN" => Some(Switches),
            "PHB" => Some(Cpu),
            "SYS" => Some(BetweenCpus),
            text if text.starts_with(|first: char| first.is_ascii_digit()) => variables
                .integer(name)
                .map(|number| [Never, OneSwitch, Switches, Cpu, BetweenCpus][number.clamp(0, 4) as usize]),
            _ => variables.ignore(name, "LOC, NVL, PIX, PXB, PHB, SYS or a number"),
        }
    }
}

impl From<Distance> for P2pLevel {
    fn from(distance: Distance) -> Self {
        match distance {
            Distance::NvLink | Distance::NvSwitch => Self::NvLink,
            Distance::OneSwitch => Self::OneSwitch,
            Distance::Switches => Self::Switches,
            Distance::Cpu => Self::Cpu,
            Distance::BetweenCpus => Self::BetweenCpus,
        }
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct P2pSettings {
    /// If the user has chosen.
    pub level: Option<P2pLevel>,
    /// Whether inboxes may come from `cuMemCreate`.
    pub cumem: bool,
    /// Whether NVLink may join hosts.
    pub across_hosts: bool,
}

impl P2pSettings {
    pub(super) fn read(variables: &Variables) -> Self {
        let level = P2pLevel::read(variables, "NCCL_P2P_LEVEL");
        // -2 is NCCL's value for "where the driver has it".
        Self {
            level,
            across_hosts: variables.integer("NCCL_MNNVL_ENABLE") != Some(0),
            cumem: variables.integer("NCCL_CUMEM_ENABLE").is_none_or(|it| it > 0 || it == -2),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::P2pLevel::*;
    use crate::settings::tests::with;

    #[test]
    fn values_have_nccl_s_meaning() {
        let read = |name, value| with(&[(name, value)]).unwrap().p2p_links;
        let levels = ["0", "1", "2", "3", "4", "5", "99", "NVB", "PXN", "-1", "far"];
        assert_eq!(
            levels.map(|it| read("NCCL_P2P_LEVEL", it).level)[..9],
            [Never, OneSwitch, Switches, Cpu, BetweenCpus, BetweenCpus, BetweenCpus, NvLink, Switches]
                .map(Some)
        );
        assert!(levels[9..].iter().all(|it| read("NCCL_P2P_LEVEL", it).level.is_none()));
        let cumem = ["", "1", "-2", "0", "-1"].map(|it| read("NCCL_CUMEM_ENABLE", it).cumem);
        assert_eq!(cumem, [true, true, true, false, false]);
    }
}
