//! The units of the build. They compile side by side, and each is a module of its own.

/// Calls the macro with each unit's name. The slowest to compile come first.
macro_rules! with_units {
    ($macro:ident) => {
        $macro! { "e4m3", "e5m2", "packed", "bf16", "f16", "int64", "f64", "f32", "bytes", "multicast", "norm", "service" }
    };
}

macro_rules! list {
    ($($name:literal),*) => { &[$($name),*] };
}

pub const UNITS: &[&str] = with_units!(list);

/// Those that have the kernels of one element type. Each of the others has a source file of its name.
pub const ELEMENT_UNITS: &[&str] = UNITS.split_at(UNITS.len() - 3).0;

/// Of the architectures that are built, ascending, the one whose PTX serves the GPUs that have no machine code. Hopper's has
/// every instruction that the kernels use, and more GPUs take it than a later one's.
pub fn ptx_architecture(built: &[u32]) -> u32 {
    *built.iter().rfind(|&&it| it <= 90).unwrap_or(&built[0])
}
