//! A port as the proxies see it: it registers a rank's slots, and gives a wire for each stripe.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex};

use super::connection::Rail;
use super::gpu_direct::Loopback;
use super::port::{VerbsPort, failure, with_access};
use crate::net::{Buffers, Port, Slots, Wire, WireOptions};

impl Port for VerbsPort {
    fn device(&self) -> &str {
        &self.device
    }

    fn fabric(&self) -> &str {
        if self.gid.is_none() { "InfiniBand" } else { "RoCE" }
    }

    fn speed(&self) -> Option<f64> {
        // As in "400 Gb/sec (4X NDR)".
        let rate = std::fs::read_to_string(format!(
            "/sys/class/infiniband/{}/ports/{}/rate",
            self.device, self.number
        ));
        Some(rate.ok()?.split(' ').next()?.parse::<f64>().ok()? / 8.0)
    }

    /// Registers the slots. If they are on the GPU, it first shows that the port can write and read them.
    fn wires(&self, buffers: &Buffers, options: WireOptions) -> io::Result<Vec<Box<dyn Wire>>> {
        let WireOptions { count, queue_pairs, host_timeout, stream } = options;
        let max_wait = self.max_wait(host_timeout);
        let (address, bytes) = buffers.slot_range();
        let by_dmabuf = || {
            let Slots::Gpu(memory) = &buffers.slots else { return None };
            let file = memory.dmabuf(bytes).inspect_err(|error| log::info!("no dmabuf: {error}")).ok()??;
            // SAFETY: the region keeps the memory behind the descriptor.
            let region = with_access(&self.settings, |access| unsafe {
                self.domain.reg_dmabuf_mr(0, bytes, address, file.as_raw_fd(), access)
            });
            region.map_err(|error| log::info!("{}", failure("register a dmabuf", error))).ok()
        };
        // SAFETY: the proxies that use the wires own the buffers. With GPU memory this needs nvidia-peermem.
        let region = by_dmabuf().map_or_else(|| unsafe { self.register(address, bytes) }, Ok)?;
        let wire = |_| {
            let loopback = stream.filter(|_| matches!(buffers.slots, Slots::Gpu(_))).map(|stream| {
                // SAFETY: the first line of an inbox is for such tests.
                unsafe { Loopback::proven(self, region.rkey(), address, stream, max_wait) }
                    .map(Mutex::new)
                    .map(Arc::new)
            });
            let (port, region, loopback) = (self.clone(), region.clone(), loopback.transpose()?);
            Ok(Box::new(Rail { port, region, loopback, queue_pairs, max_wait }) as _)
        };
        (0..count).map(wire).collect()
    }
}
