//! NCCL's types, structs, result codes and log, with no communicator in sight.

#[macro_use]
pub mod boundary;
pub mod coll_config;
pub mod config;
pub mod device;
pub mod logging;
pub mod types;
