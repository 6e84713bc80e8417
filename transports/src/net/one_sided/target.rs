//! What a rank keeps for the one-sided calls of other hosts.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use allfold_cuda::Context;
use allfold_kernels::{Connector, End, Protocol};

use super::Exposed;
use super::copier::Copier;
use crate::net::Connectors;
use crate::net::mirror::word;
use crate::shm::HostView;
use crate::{BufferClass, Error, Layout, Traffic};

/// To drop it may wait for kernels.
pub struct Target {
    pub exposed: Arc<Exposed>,
    /// That of the rank.
    context: Option<Context>,
    signals: BufferClass,
    /// A word that nobody reads, and then for each rank the signals that have come on each channel.
    counts: HostView,
    /// They must outlive the proxies.
    copiers: Mutex<Vec<Arc<Copier>>>,
}

impl Target {
    pub fn new(layout: &Layout, context: Option<Context>) -> Result<Self, Error> {
        let signals = *layout.class(Traffic::Signal, Protocol::Simple);
        let words = 1 + signals.queues.channels * signals.connector_pitch / 2;
        let counts = HostView::zeros(words * size_of::<u64>(), context)?;
        Ok(Self { exposed: Arc::default(), context, signals, counts, copiers: Mutex::default() })
    }

    fn offset(&self, peer: usize, channel: usize) -> u64 {
        ((1 + peer * self.signals.queues.channels + channel) * size_of::<u64>()) as u64
    }

    /// Those on which the rank waits for the signals of some peers. The ones that send lead nowhere: their tasks only count.
    pub fn signal_connectors(&self, peers: impl Iterator<Item = usize>) -> Connectors {
        let (BufferClass { first_connector, connector_pitch, queues, .. }, nowhere) =
            (self.signals, self.counts.address());
        let from = Connector {
            slots: nowhere,
            post: nowhere,
            depth: 1,
            end: End::Receiver as u8,
            ..Connector::default()
        };
        let to = Connector { poll: nowhere, seen: 1 << 62, end: End::Sender as u8, ..from };
        let pair = |(peer, channel)| {
            let from = Connector { poll: nowhere + self.offset(peer, channel), ..from };
            (first_connector + channel * connector_pitch + 2 * peer, [from, to])
        };
        peers.flat_map(|peer| (0..queues.channels).map(move |channel| (peer, channel))).map(pair).collect()
    }

    /// Says whether there is such a channel.
    pub(super) fn count_signal(&self, peer: usize, channel: usize) -> bool {
        let exists = channel < self.signals.queues.channels && 2 * peer < self.signals.connector_pitch;
        if exists {
            word(self.counts.host_address() + self.offset(peer, channel)).fetch_add(1, Ordering::Release);
        }
        exists
    }

    /// A GPU rank's for the slots of a link.
    pub(super) fn copier(&self, slots: &HostView) -> Result<Option<Arc<Copier>>, Error> {
        let copier = self.context.map(|it| Copier::new(it.device(), slots).map(Arc::new)).transpose()?;
        self.copiers.lock().expect("nothing panics under this lock").extend(copier.clone());
        Ok(copier)
    }
}
