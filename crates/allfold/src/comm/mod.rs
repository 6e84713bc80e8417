//! One rank's share of a communicator. Init makes it, and the layers below it see only the parts that they need.

pub mod choices;
pub mod lineage;
pub mod mailbox;
pub mod observers;
pub mod remote;
pub mod runner;

use std::sync::Arc;

use self::lineage::Lineage;
use self::mailbox::Mailbox;
use self::observers::Observers;
use self::runner::Runner;
use crate::registry::Registry;
use crate::select::Selector;
use crate::state::identity::Identity;
use crate::state::monitor::Monitor;

pub struct Comm {
    pub identity: Identity,
    pub lineage: Lineage,
    pub selector: Selector,
    pub observers: Observers,
    pub registry: Registry,
    pub monitor: Monitor,
    /// If all ranks are CPU ranks.
    pub mailbox: Option<Arc<Mailbox>>,
    // Declared last, since it keeps the memory that the others use.
    pub runner: Runner,
}

impl Drop for Comm {
    fn drop(&mut self) {
        self.mailbox.iter().for_each(|mailbox| mailbox.free_all());
        self.monitor.abort().note_dropped();
    }
}
