//! A port's connection to itself, through which it reaches its own GPU's memory.
//!
//! When a NIC reports a write to a GPU, the data may still be on its way over PCIe, and a flag in host memory
//! could overtake it. A read by the same NIC cannot, so one follows the writes before the kernel hears of them.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use allfold_cuda::Stream;
use sideway::ibverbs::memory_region::MemoryRegion;

use super::port::VerbsPort;
use super::queue_pair::{Pair, Request, Transfer};
use crate::probe::WORD;

pub struct Loopback {
    // Declared in the order in which they must end.
    pair: Pair,
    region: Arc<MemoryRegion>,
    word: Box<AtomicU64>,
    /// Of the GPU's memory.
    key: u32,
    max_wait: Duration,
}

impl Loopback {
    /// Connects, and checks that the GPU sees what the port writes, and the port what the GPU writes.
    ///
    /// # Safety
    /// `address` must be eight spare bytes of GPU memory under `key`, and the stream's context must be current.
    pub unsafe fn proven(
        port: &VerbsPort,
        key: u32,
        address: u64,
        stream: Stream,
        max_wait: Duration,
    ) -> io::Result<Self> {
        const BYTES: usize = size_of::<u64>();
        const FILL: u8 = 0x5a;
        let (mut pair, word) = (Pair::new(port, 1)?, Box::new(AtomicU64::new(WORD)));
        pair.connect(&pair.endpoint((0, 0)), port.settings.traffic_class)?;
        // SAFETY: the word is dropped after its region.
        let region = unsafe { port.register(word.as_ptr() as u64, BYTES) }?;
        let (mut loopback, mut seen) = (Self { pair, region, word, key, max_wait }, 0u64);

        loopback.run(Request::Write, address)?;
        loopback.flush(address)?;
        // SAFETY: the caller vouches for the address, and `seen` outlives the wait.
        let copied = unsafe {
            stream.copy((&raw mut seen) as u64, address, BYTES).and(stream.fill(address, FILL, BYTES))
        };
        copied.and(stream.synchronize()).map_err(io::Error::other)?;
        loopback.flush(address)?;
        if seen != WORD || loopback.word.load(Ordering::Acquire).to_ne_bytes() != [FILL; BYTES] {
            return Err(io::Error::other(format!(
                "a test write between {} and the GPU did not arrive: check PCIe ACS and the IOMMU",
                port.device
            )));
        }
        Ok(loopback)
    }

    /// Returns once the GPU has all that the port has reported as written. The address is any in its memory.
    pub fn flush(&mut self, address: u64) -> io::Result<()> {
        self.run(Request::Read, address)
    }

    fn run(&mut self, request: fn(Transfer) -> Request, address: u64) -> io::Result<()> {
        let local = (self.region.lkey(), self.word.as_ptr() as u64);
        // SAFETY: the word is registered, and nothing else uses it until the request completes.
        unsafe {
            self.pair.post([request(Transfer {
                local,
                remote: (self.key, address),
                bytes: size_of::<u64>(),
            })])
        }?;
        self.pair.wait(self.max_wait)
    }
}
