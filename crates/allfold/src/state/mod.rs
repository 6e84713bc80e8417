//! What a rank knows and holds, whatever calls it makes.

pub mod abort;
pub mod agreement;
pub mod arenas;
pub mod consensus;
pub mod fabric;
pub mod guard;
pub mod identity;
pub mod interrupt;
pub mod monitor;
pub mod resources;
pub mod topology;
mod trap;
