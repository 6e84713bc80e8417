//! Authenticated connections between processes.
//!
//! A process has one control thread, one abstract Unix socket and at most one TCP port, which all its communicators
//! share. The thread makes and accepts every connection, and hands it to an [`Endpoint`] once the handshake is over.

mod bell;
mod budget;
mod cipher;
mod connection;
pub(crate) mod contact;
mod dial;
mod endpoint;
mod errors;
mod handshake;
mod interfaces;
mod keepalive;
mod listen;
mod node;
mod port;
mod process;
mod query;
mod socket;
mod threads;
mod trunk;
pub mod wire;

pub use self::bell::Bell;
pub use self::budget::{Reservation, allow_all_descriptors};
pub use self::contact::{Contact, digest};
pub use self::dial::DialMode;
pub(crate) use self::dial::OCCUPIED;
pub use self::endpoint::{Endpoint, EndpointEvent};
pub(crate) use self::errors::explained;
pub(crate) use self::errors::is_silence;
pub use self::errors::{explain, is_refusal};
pub use self::handshake::Hello;
pub(crate) use self::handshake::{Authenticated, KEY_MISMATCH};
pub use self::interfaces::{Interface, names_device};
pub(crate) use self::keepalive::time_out_when_silent;
pub(crate) use self::listen::{Listener, Service, Serving};
pub use self::node::best_interfaces;
pub(crate) use self::node::{BlockingTask, Node};
pub(crate) use self::port::PortGuard;
pub(crate) use self::query::ask;
pub use self::socket::Socket;
pub use self::threads::{BackgroundThread, BackgroundThreads};
