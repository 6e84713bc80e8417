//! A reliable connection's queue pair, with a completion queue of its own.

use std::io;
use std::net::Ipv6Addr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rdma_mummy_sys::{ibv_ece, ibv_query_ece, ibv_set_ece};
use serde::{Deserialize, Serialize};
use sideway::ibverbs::address::AddressHandleAttribute;
use sideway::ibverbs::completion::{
    BasicCompletionQueue, BasicWorkCompletion, PollCompletionQueueError, WorkCompletionStatus,
};
use sideway::ibverbs::device_context::Mtu;
use sideway::ibverbs::queue_pair::{
    BasicQueuePair, PostSendGuard, QueuePair, QueuePairAttribute, QueuePairState, SetScatterGatherEntry,
    WorkRequestFlags,
};

use super::port::{VerbsPort, access, failure};

/// What the other end must know of a queue pair, and of the memory that it may write.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Endpoint {
    pub inbox: u64,
    pub key: u32,
    number: u32,
    gid: [u8; 16],
    lid: u16,
    mtu: u16,
    /// The vendor and the options of ECE, if the NIC has that. A receiver gives those that both have.
    ece: Option<[u32; 2]>,
}

/// Memory at both ends, each with its key.
#[derive(Clone, Copy)]
pub struct Transfer {
    pub local: (u32, u64),
    pub remote: (u32, u64),
    pub bytes: usize,
}

/// A number in a request is given to the peer, and uses up one of its receives.
#[derive(Clone, Copy)]
pub enum Request {
    Tell(u32),
    WriteAndTell(Transfer, u32),
    Write(Transfer),
    Read(Transfer),
}

pub enum Completion {
    /// So many requests.
    Sent(usize),
    Told {
        number: u32,
        bytes: usize,
    },
}

/// The id of a receive. That of any other request is the number in its chain.
const RECEIVING: u64 = 0;

pub struct Pair {
    queues: BasicQueuePair,
    completions: Arc<BasicCompletionQueue>,
    pub port: VerbsPort,
}

impl Pair {
    /// It has room for `depth` requests, and as many receives.
    pub fn new(port: &VerbsPort, depth: usize) -> io::Result<Self> {
        let completions = port.context.create_cq_builder().setup_cqe(2 * depth as u32).build();
        let completions = completions.map_err(|error| failure("create a completion queue", error))?;
        let queues = (port.domain.create_qp_builder())
            .setup_max_send_wr(depth as u32)
            .setup_max_recv_wr(depth as u32)
            .setup_max_inline_data(0)
            .setup_send_cq(completions.clone())
            .setup_recv_cq(completions.clone())
            .build();
        let queues = queues.map_err(|error| failure("create a queue pair", error))?;
        let mut pair = Self { queues, completions, port: port.clone() };
        pair.enter(QueuePairState::Init, |it| {
            it.setup_pkey_index(port.settings.pkey_index).setup_port(port.number).setup_access_flags(access())
        })?;
        pair.post_receives(depth).map(|()| pair)
    }

    fn enter(
        &mut self,
        state: QueuePairState,
        set: impl FnOnce(&mut QueuePairAttribute) -> &mut QueuePairAttribute,
    ) -> io::Result<()> {
        let modified = self.queues.modify(set(QueuePairAttribute::new().setup_state(state)));
        modified
            .map_err(|error| failure(&format!("make a queue pair of {} {state:?}", self.port.device), error))
    }

    pub fn endpoint(&self, (key, inbox): (u32, u64)) -> Endpoint {
        let VerbsPort { lid, gid, mtu, .. } = self.port;
        let gid = gid.map_or([0; 16], |(_, gid)| Ipv6Addr::from(gid).octets());
        Endpoint { inbox, key, number: self.queues.qp_number(), gid, lid, mtu: mtu as u16, ece: self.ece() }
    }

    fn ece(&self) -> Option<[u32; 2]> {
        let mut ece = ibv_ece { vendor_id: 0, options: 0, comp_mask: 0 };
        // SAFETY: the queue pair is alive, and the call only stores its result.
        let has_it =
            self.port.settings.uses_ece && unsafe { ibv_query_ece(self.queues.qp().as_ptr(), &mut ece) } == 0;
        has_it.then_some([ece.vendor_id, ece.options])
    }

    pub fn connect(&mut self, peer: &Endpoint, traffic_class: u8) -> io::Result<()> {
        /// A sender that finds no receive tries again after 0.64 ms, for ever.
        const NOT_READY: (u8, u8) = (12, 7);
        const HOP_LIMIT: u8 = 255;
        let VerbsPort { number, gid, mtu, settings, .. } = self.port.clone();
        let mut path = AddressHandleAttribute::new();
        path.setup_port(number).setup_dest_lid(peer.lid).setup_service_level(settings.service_level);
        if let Some((index, _)) = gid {
            path.setup_grh(&Ipv6Addr::from(peer.gid).into(), 0, index, HOP_LIMIT, traffic_class);
        }
        if let Some([vendor_id, options]) =
            peer.ece.filter(|theirs| self.ece().is_some_and(|own| own[0] == theirs[0]))
        {
            // SAFETY: the queue pair is alive, and the call only reads the options.
            let error = unsafe {
                ibv_set_ece(self.queues.qp().as_ptr(), &mut ibv_ece { vendor_id, options, comp_mask: 0 })
            };
            if error != 0 {
                return Err(failure(
                    "set the options of ECE (NCCL_IB_ECE_ENABLE=0 does without)",
                    io::Error::from_raw_os_error(error),
                ));
            }
        }
        self.enter(QueuePairState::ReadyToReceive, |it| {
            it.setup_path_mtu(Mtu::from(u32::from(peer.mtu).clamp(1, mtu as u32)))
                .setup_dest_qp_num(peer.number)
                .setup_rq_psn(0)
                .setup_max_dest_read_atomic(1)
                .setup_min_rnr_timer(NOT_READY.0)
                .setup_address_vector(&path)
        })?;
        self.enter(QueuePairState::ReadyToSend, |it| {
            it.setup_sq_psn(0)
                .setup_timeout(settings.timeout)
                .setup_retry_cnt(settings.retries)
                .setup_rnr_retry(NOT_READY.1)
                .setup_max_read_atomic(1)
        })
    }

    /// At least one.
    pub fn post_receives(&mut self, count: usize) -> io::Result<()> {
        let mut list = self.queues.start_post_recv();
        (0..count).for_each(|_| _ = list.construct_wr(RECEIVING));
        list.post().map_err(|error| failure("post a receive", error))
    }

    /// Posts one or more as a chain, which rings the NIC's doorbell once and has one completion. So a proxy that falls behind its
    /// port needs fewer posts for the same messages.
    ///
    /// # Safety
    /// The local memory must be registered under its key, and stay as it is until the requests complete.
    pub unsafe fn post(
        &mut self,
        requests: impl IntoIterator<Item = Request, IntoIter: ExactSizeIterator>,
    ) -> io::Result<()> {
        let (mut list, requests) = (self.queues.start_post_send(), requests.into_iter());
        let count = requests.len() as u64;
        for (number, request) in (1..).zip(requests) {
            let flags = if number == count { WorkRequestFlags::Signaled } else { WorkRequestFlags::none() };
            let entry = list.construct_wr(number, flags);
            let (entry, transfer) = match request {
                Request::Tell(number) => (entry.setup_send_imm(number.to_be()), None),
                Request::WriteAndTell(it, number) => {
                    (entry.setup_write_imm(it.remote.0, it.remote.1, number.to_be()), Some(it))
                }
                Request::Write(it) => (entry.setup_write(it.remote.0, it.remote.1), Some(it)),
                Request::Read(it) => (entry.setup_read(it.remote.0, it.remote.1), Some(it)),
            };
            // Some NICs take a length of 0 for 2 GiB.
            if let Some(Transfer { local: (key, address), bytes: bytes @ 1.., .. }) = transfer {
                // SAFETY: the caller vouches for the memory.
                unsafe { entry.setup_sge(key, address, bytes as u32) };
            }
        }
        list.post().map_err(|error| failure("post a request", error))
    }

    /// Adds what has completed, up to the first failure.
    pub fn poll(&self, completed: &mut Vec<Completion>) -> io::Result<()> {
        let found = match self.completions.start_poll() {
            Err(PollCompletionQueueError::CompletionQueueEmpty) => return Ok(()),
            found => found.map_err(|error| failure("poll a completion queue", error))?,
        };
        for entry in found {
            self.check(&entry)?;
            completed.push(match entry.wr_id() {
                count @ 1.. => Completion::Sent(count as usize),
                RECEIVING => Completion::Told {
                    number: u32::from_be(entry.imm_data()),
                    bytes: entry.byte_len() as usize,
                },
            });
        }
        Ok(())
    }

    /// Polls until something has completed.
    pub fn wait(&self, max_wait: Duration) -> io::Result<()> {
        /// Asking for events takes a system call, which a healthy wait is too short for.
        const USUAL: Duration = Duration::from_millis(1);
        let (start, mut completed) = (Instant::now(), Vec::new());
        loop {
            // Read first, in case the process is stopped in between.
            let waited = start.elapsed();
            self.poll(&mut completed)?;
            if !completed.is_empty() {
                return Ok(());
            } else if waited > max_wait {
                return Err(self.overdue(max_wait));
            } else if waited > USUAL {
                self.port.events.check()?;
            }
            std::thread::yield_now();
        }
    }

    pub fn overdue(&self, max_wait: Duration) -> io::Error {
        let VerbsPort { device, number, .. } = &self.port;
        io::Error::other(format!(
            "on {device}:{number}, no request has completed for {:.0} s (see ALLFOLD_HOST_TIMEOUT and NCCL_IB_TIMEOUT)",
            max_wait.as_secs_f64()
        ))
    }

    fn check(&self, entry: &BasicWorkCompletion) -> io::Result<()> {
        use WorkCompletionStatus::*;
        let words = match WorkCompletionStatus::from(entry.status()) {
            Success => return Ok(()),
            RetryCounterExceededError => {
                "the peer did not answer: it has left, or the two ports cannot reach each other (check NCCL_IB_HCA, \
                 NCCL_IB_GID_INDEX, and NCCL_IB_PKEY on a partitioned fabric), or the network is congested (raise NCCL_IB_TIMEOUT)".into()
            }
            LocalProtectionError | RemoteAccessError | RemoteOperationError => {
                "a NIC could not reach registered memory: check PCIe ACS and the IOMMU, or set NCCL_NET_GDR_LEVEL=LOC".into()
            }
            WorkRequestFlushedError => "the connection has been shut down, perhaps because the port went down".into(),
            other => format!("{other:?}, with the vendor's code {:#x}", entry.vendor_err()),
        };
        Err(io::Error::other(format!("on {}:{}, {words}", self.port.device, self.port.number)))
    }
}
