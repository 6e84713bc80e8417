//! The compiled kernels, and the structures that they share with the host.

mod entries;
mod layout;
mod op_tag;
#[macro_use]
mod units;

pub use entries::{Kind, MULTICASTS, NORMS, SERVICES};
pub use layout::*;
pub use op_tag::OpTag;
pub use units::{ELEMENT_UNITS, UNITS, ptx_architecture};

#[repr(C, align(16))]
struct Aligned<Bytes: ?Sized>(Bytes);

macro_rules! images {
    ($($name:literal),*) => {
        &[$([
            &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/", $name, ".early.fatbin"))),
            &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/", $name, ".late.fatbin"))),
        ]),*]
    };
}

static IMAGES: &[[&Aligned<[u8]>; 2]] = with_units!(images);
const BUILT: (u32, &[u32], u32, Option<u32>) = include!(concat!(env!("OUT_DIR"), "/built.rs"));

/// The release of the compiler that made the images, in the driver's notation: 12.9 is 12090.
pub const CUDA_VERSION: u32 = BUILT.0;

/// The architectures with machine code, ascending: 90 is sm_90.
pub const ARCHITECTURES: &[u32] = BUILT.1;

/// That of the PTX, which serves the other GPUs. `None` if the build has no kernels.
pub const PTX_ARCHITECTURE: Option<u32> = BUILT.3;

/// The fat binary of one of the [`UNITS`], for `cuModuleLoadData`. It has an architecture's machine code or, with none, the PTX.
pub fn image(unit: usize, architecture: Option<u32>) -> &'static [u8] {
    &IMAGES[unit][usize::from(architecture.is_none_or(|it| it >= BUILT.2))].0
}
