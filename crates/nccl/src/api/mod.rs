//! The exported functions, by topic.

mod additions;
mod bindings;
mod communication;
mod declined;
mod device;
mod encryption;
mod life_cycle;
mod memory;
mod one_sided;
mod parameters;
mod queries;
mod recovery;
mod tagged;
mod windows;

pub use self::additions::*;
pub use self::bindings::*;
pub use self::communication::*;
pub use self::declined::*;
pub use self::device::*;
pub use self::encryption::*;
pub use self::life_cycle::*;
pub use self::memory::*;
pub use self::one_sided::*;
pub use self::parameters::*;
pub use self::queries::*;
pub use self::recovery::*;
pub use self::tagged::*;
pub use self::windows::*;
