//! What a worker does as one of a pair: it sends and receives at once, checks what has come, and tells the rate.

use std::time::{Duration, Instant};

use allfold::{Call, Collective, DataType, UniqueId};
use allfold_harness::{Case, Operation, Operator};
use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::rank::{join, site};

/// Each way.
const BYTES: usize = 16 << 20;
/// Beside a first, which connects.
const CALLS: usize = 3;

#[derive(Serialize, Deserialize)]
pub struct Exchange {
    pub id: UniqueId,
    pub rank: usize,
    pub gpu: Option<usize>,
}

impl Exchange {
    /// In Gb/s, each way.
    pub fn rate(&self) -> Result<f64> {
        let (&Self { id, rank, gpu }, site) = (self, site(self.gpu)?);
        let _entered = site.enter()?;
        let (communicator, memory) = (join(id, rank, 2, gpu)?, site.allocate(3 * BYTES)?);
        let (collective, count, data_type) = (Collective::AllGather, BYTES / 4, DataType::U32);
        let (operation, operator) = (Operation::Collective(collective), Operator::Sum);
        let case = Case { operation, ranks: 2, count, data_type, operator, seed: 1, rank_order: false };
        site.write(&memory, 0, &case.input(rank))?;
        site.write(&memory, BYTES, &vec![0; 2 * BYTES])?;
        let call = Call::collective(collective, memory.at(0), memory.at(BYTES), count, data_type);
        let call = call.stream(site.stream());
        let mut times = Vec::new();
        for _ in 0..=CALLS {
            let start = Instant::now();
            // SAFETY: the site keeps the stream, and the memory holds the elements until the wait below has ended.
            unsafe { communicator.run_raw(&call) }?;
            communicator.synchronize()?;
            times.push(start.elapsed());
        }
        let wrong = case.wrong(rank, &site.read(&memory, BYTES, 2 * BYTES)?);
        ensure!(wrong == 0, "data is corrupted: {wrong} elements are wrong");
        // A call can find its data waiting, and the next then takes longer. So they count together.
        Ok(8e-9 * (CALLS * BYTES) as f64 / times[1..].iter().sum::<Duration>().as_secs_f64())
    }
}
