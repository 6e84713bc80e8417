//! A rank's ways to other hosts, from which the buffers and the wires of any links are made.

use std::io;
use std::sync::{Arc, Once};
use std::time::Duration;

use allfold_cuda::{Context, OwnedStream};

use super::failover::Wires;
use super::tcp::Tcp;
use super::{Buffers, Port, Staging, Wire, WireOptions};
use crate::{Error, Layout};

pub struct Nics {
    /// None means TCP.
    pub ports: Vec<Box<dyn Port>>,
    /// Whether the slots are to lie on the GPU.
    pub reach_gpu: bool,
    /// A plugin's ports do not fail over.
    pub uses_verbs: bool,
    /// Another port of the host, for a rank that has only one, and whether it is as near as GPUDirect needs.
    pub spare: Option<(Box<dyn Port>, bool)>,
    /// Whether TCP may stand in for RDMA.
    pub has_tcp_in_reserve: bool,
    pub stripes: usize,
    /// Of this machine.
    pub cores_for_each_rank: f64,
    pub queue_pairs: usize,
    /// If TCP is to be encrypted, what adds to each connection's own key.
    pub key: Option<Arc<[u8]>>,
    /// That of the rank.
    pub context: Option<Context>,
}

/// The same, with what all their wires share.
pub(super) struct WireSource {
    pub nics: Nics,
    rank: usize,
    host_timeout: Duration,
    /// To drop it may wait for kernels, so it is kept for longer than any proxy runs.
    staging: Option<Arc<Staging>>,
}

impl WireSource {
    pub fn new(mut nics: Nics, rank: usize, host_timeout: Duration) -> Self {
        nics.reach_gpu &= nics.context.is_some() && !nics.ports.is_empty();
        Self { nics, rank, host_timeout, staging: None }
    }

    /// Makes the buffers, on the GPU if that works, and the wires of each stripe. The context must be current.
    pub fn wire(&mut self, peers: &[(usize, Arc<Layout>)]) -> Result<(Buffers, Vec<Wires>), Error> {
        if self.nics.reach_gpu {
            let error = match self.attempt(peers, self.nics.context, true) {
                Ok(made) => return Ok(made),
                Err(error) => error,
            };
            static WARNED: Once = Once::new();
            WARNED.call_once(|| {
                log::warn!(
                    "rank {} cannot use GPUDirect RDMA, and goes through host memory: {error}",
                    self.rank
                )
            });
            self.nics.reach_gpu = false;
        }
        self.attempt(peers, self.nics.context, false)
    }

    /// Likewise for buffers that no kernel uses. It needs no context.
    pub fn wire_for_cpu(&mut self, peers: &[(usize, Arc<Layout>)]) -> Result<(Buffers, Vec<Wires>), Error> {
        self.attempt(peers, None, false)
    }

    fn attempt(
        &mut self,
        peers: &[(usize, Arc<Layout>)],
        context: Option<Context>,
        reach_gpu: bool,
    ) -> Result<(Buffers, Vec<Wires>), Error> {
        let Self { ref nics, rank, host_timeout, ref mut staging } = *self;
        let Nics { ref ports, stripes, queue_pairs, .. } = *nics;
        let (buffers, gpu) = (Buffers::new(peers, context, reach_gpu)?, context.filter(|_| reach_gpu));
        if let Some(context) = gpu.filter(|_| nics.has_tcp_in_reserve && staging.is_none()) {
            *staging = Some(Staging::new(context)?.into());
        }
        let tcp = Tcp { host_timeout, key: nics.key.clone(), staging: gpu.and(staging.clone()) };
        let tcp = || Box::new(tcp.clone()) as Box<dyn Wire>;

        // Among several ports, each is the spare of the one before.
        let (is_mutual, stream) =
            (nics.uses_verbs && ports.len() > 1, gpu.map(OwnedStream::new).transpose()?);
        let count = stripes.div_ceil(ports.len().max(1)) * (1 + usize::from(is_mutual));
        let options = WireOptions { count, queue_pairs, host_timeout, stream: stream.as_deref().copied() };
        let mut by_port = ports
            .iter()
            .map(|port| port.wires(&buffers, options))
            .collect::<io::Result<Vec<_>>>()
            .map_err(Error::Network)?;
        let mut wire = |stripe: usize| by_port.get_mut(stripe % ports.len().max(1))?.pop();
        let spare = nics.spare.iter().filter(|(_, is_near)| *is_near || !reach_gpu);
        let made = spare.flat_map(|(port, _)| {
            port.wires(&buffers, options)
                .inspect_err(|error| log::info!("rank {rank} has no spare port: {error}"))
        });
        let mut spares = made.flatten();
        let wires = |stripe| Wires {
            own: wire(stripe).unwrap_or_else(tcp),
            spare: if is_mutual { wire(stripe + 1) } else { spares.next() },
            tcp: nics.has_tcp_in_reserve.then(tcp),
        };
        let wires = (0..stripes).map(wires).collect();
        Ok((buffers, wires))
    }
}
