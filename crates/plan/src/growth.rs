//! How an algorithm's cost grows with the hosts.

/// What an algorithm is like on some number of hosts.
#[derive(Clone, Copy)]
pub(crate) struct Growth {
    pub work: f64,
    /// The most ranks of other hosts to which one rank sends.
    pub peers: usize,
    /// If so, to price many ranks takes too long.
    pub needs_small_samples: bool,
}

impl Growth {
    pub fn linear(hosts: usize, peers: usize) -> Self {
        Self { work: hosts as f64, peers, needs_small_samples: true }
    }

    pub fn logarithmic(hosts: usize, peers: usize) -> Self {
        Self { work: hosts.ilog2().into(), peers, needs_small_samples: false }
    }
}

/// No term shrinks as the job grows.
pub(crate) fn extend(larger: f64, smaller: f64, beyond: f64) -> f64 {
    larger + (larger - smaller).max(0.0) * beyond
}
