//! The kernels that each unit has.

/// The kernels that run plans. Each element type has one of each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Interpreter,
    AllPairs,
    Series,
    /// It does nothing where there is nothing to reduce.
    Ring,
}

/// The kernels of the service unit, after `allfold_`.
pub const SERVICES: [&str; 4] = ["upload", "probe", "claim", "gate"];

/// Those of the multicast unit: the interpreter for each type that a switch sums, and a test.
pub const MULTICASTS: [&str; 4] = ["multicast_f32", "multicast_f16", "multicast_bf16", "multicast_probe"];

/// Those of the norm unit, for the same types.
pub const NORMS: [&str; 3] = ["norm_f32", "norm_f16", "norm_bf16"];

impl Kind {
    pub const ALL: [Self; 4] = [Self::Interpreter, Self::AllPairs, Self::Series, Self::Ring];

    /// The name of its kernel in a unit.
    pub fn entry(self, unit: &str) -> String {
        format!("allfold_{}_{unit}", ["interpreter", "all_pairs", "series", "ring"][self as usize])
    }
}
