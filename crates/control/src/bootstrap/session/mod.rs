//! One rank's part in a bootstrap: a [`Member`] with real sockets, on the caller's thread.
//!
//! In each round every rank offers a value and gets everybody's. A rank that fails or leaves ends the bootstrap for all,
//! with its reason.

mod descriptors;
mod progress;

use std::any::Any;
use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::progress::Progress;
use super::agreed::{AgreedRoot, report_refusal};
use super::error::{Error, Result};
use super::id::{Contents, UniqueId};
use super::protocol::{Action, Event, Failure, Member, Message, PeerRequest, RootRequest};
use super::roots::{ANNOUNCING, Roots};
use crate::net::wire::{FramedSocket, decode, encode};
use crate::net::{Contact, DialMode, Endpoint, EndpointEvent, Socket, explain};

/// How long a wait lasts before the caller's abort test gets its turn.
const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 10_000_000 };
/// How long a rank that leaves waits for the roots to answer its notice. They may know a better error, and only they can tell
/// the ranks that it has no connection to.
const LEAVING: Duration = ANNOUNCING.saturating_mul(2);
/// The same after an abort, and for a check-in at a root that may not be there yet.
const LEAVING_SOON: Duration = Duration::from_millis(200);
/// The tags of a check-in, and of one that gives notice of a failure. Other calls have the rank that they go to.
const CHECK_IN: usize = usize::MAX;
const NOTICE: usize = usize::MAX - 1;

/// One rank's part in a bootstrap. All ranks must make the same calls in the same order.
pub struct Bootstrap<'a> {
    rank: usize,
    ranks: usize,
    member: Member,
    roots: Vec<Contents>,
    /// Until all have met, if this rank has opened the root.
    agreed: Option<AgreedRoot>,
    /// The calls to roots that are under way.
    check_ins: usize,
    notices: usize,
    endpoint: Endpoint,
    sockets: BTreeMap<usize, FramedSocket>,
    contacts: Vec<Contact>,
    /// The sockets on which descriptors come, by their senders.
    incoming: BTreeMap<usize, Socket>,
    has_left: bool,
    aborted: &'a dyn Fn() -> bool,
    progress: Progress,
    simulated: Option<(usize, Adapt<'a>)>,
}

/// Makes a simulated rank's value out of a real one's. It is also told that rank, and the bytes of the value.
pub type Adapt<'a> = &'a dyn Fn(&mut dyn Any, usize, usize);

impl<'a> Bootstrap<'a> {
    /// Waits for all ranks, which must pass the same ids. Every wait ends with [`Error::Aborted`] once
    /// `aborted` returns true. A `deadline` is for the whole bootstrap. With none, no wait is ever mentioned.
    pub fn join(
        ids: &[UniqueId],
        rank: usize,
        ranks: usize,
        deadline: Option<Duration>,
        aborted: &'a dyn Fn() -> bool,
    ) -> Result<Self> {
        let mut roots = ids.iter().map(|id| id.decode()).collect::<Result<Vec<_>>>()?;
        if roots[0].opened_by_rank_0 {
            roots.truncate(1);
        }
        let (progress, is_root) =
            (Progress::new(deadline), roots[0].opened_by_rank_0 && rank == 0 && ranks > 1);
        let agreed =
            is_root.then(|| AgreedRoot::open(&roots[0].root, ranks, deadline, aborted)).transpose()?;
        let rivals = (ranks / roots.len()).saturating_sub(progress::FEW_RANKS);
        let endpoint = Endpoint::open(ranks > 1 && !roots[0].root.at.addresses.is_empty())?.among(rivals);
        let mut bootstrap = Self {
            rank,
            ranks,
            agreed,
            member: Member::new(rank, ranks, roots.len(), endpoint.contact().clone()),
            roots,
            check_ins: 0,
            notices: 0,
            endpoint,
            sockets: BTreeMap::new(),
            contacts: Vec::new(),
            incoming: BTreeMap::new(),
            has_left: false,
            aborted,
            progress,
            simulated: None,
        };
        bootstrap.contacts = bootstrap.all_gather(bootstrap.endpoint.contact().clone())?;
        bootstrap.agreed = None;
        let own = Roots::get()?;
        bootstrap.roots.iter().for_each(|it| own.mark_used(it.root.name));
        if !bootstrap.is_networked() {
            bootstrap.endpoint.release_port();
        }
        Ok(bootstrap)
    }

    /// Later rounds may take so long from now, or with none any time.
    pub fn renew_deadline(&mut self, deadline: Option<Duration>) {
        self.progress.renew(deadline);
    }

    /// A number that is equal for ranks that can [`share`](Self::share) a descriptor.
    pub fn scope(&self) -> u64 {
        self.endpoint.contact().scope()
    }

    /// Whether the ranks need a network to reach each other.
    pub fn is_networked(&self) -> bool {
        self.contacts.iter().any(|contact| contact.scope() != self.contacts[0].scope())
    }

    /// This process's cores, over the ranks that run on its machine, whichever hosts they pretend to be on.
    pub fn cores_for_each_rank(&self) -> io::Result<f64> {
        let ranks = self.contacts.iter().filter(|contact| contact.scope() == self.scope()).count();
        Ok(std::thread::available_parallelism()?.get() as f64 / ranks as f64)
    }

    /// A fresh id for a later bootstrap of these ranks, or of some of them. They meet at this process,
    /// whose port some networked [`Endpoint`] must keep open until then.
    pub fn new_id(&self) -> io::Result<UniqueId> {
        match self.is_networked() {
            true => Ok(UniqueId::of_root(Roots::get()?.create_at(self.endpoint.contact().at.clone()))),
            false => UniqueId::fresh(false),
        }
    }

    /// Waits for something outside the bootstrap, but no longer than the bootstrap would. `is_done` must not return
    /// false at once.
    pub fn wait_for(&mut self, is_done: impl Fn() -> bool) -> Result<()> {
        while !is_done() {
            let checked = if (self.aborted)() { Err(Error::Aborted) } else { self.check_time() };
            checked.map_err(|error| self.leave(error))?;
        }
        Ok(())
    }

    /// For tests of large jobs. Later rounds give values for so many ranks, and those that are not there repeat the real ones in turn.
    pub fn simulate(&mut self, ranks: usize, adapt: Adapt<'a>) {
        self.simulated = Some((ranks, adapt));
    }

    fn decode_all<T: DeserializeOwned + Any>(&self, values: &[Vec<u8>]) -> io::Result<Vec<T>> {
        let (ranks, adapt) = self.simulated.unwrap_or((values.len(), &|_, _, _| {}));
        let of_rank = |(rank, bytes): (usize, &Vec<u8>)| {
            let mut value = decode(bytes)?;
            adapt(&mut value, rank, bytes.len());
            Ok(value)
        };
        (0..ranks).zip(values.iter().cycle()).map(of_rank).collect()
    }

    /// Offers a value, and returns every rank's in rank order.
    pub fn all_gather<T: Serialize + DeserializeOwned + Any>(&mut self, value: T) -> Result<Vec<T>> {
        let mut values = self.member.offer(encode(&value));
        let mut round = || loop {
            self.act()?;
            if let Some(values) = values.take() {
                return Ok(self.decode_all(&values)?);
            }
            if let Some(event) = self.next_event()? {
                values = self.member.handle(event)?;
            }
        };
        round().map_err(|error| self.leave(error))
    }

    /// Leaves, and tells the others why.
    pub fn give_up(mut self, reason: String) {
        self.leave(Failure::Peer { rank: self.rank, reason }.into());
    }

    /// A neighbour may have left because of another rank, so a root may know a better error.
    fn leave(&mut self, mut error: Error) -> Error {
        // Only the caller knows why it has aborted, which may be a fault elsewhere. It can say so in `give_up`, once it has joined.
        let can_explain = matches!(error, Error::Aborted) && !self.contacts.is_empty();
        if can_explain || std::mem::replace(&mut self.has_left, true) {
            return error;
        }
        let failure = match &error {
            Error::Failed(failure) => failure.clone(),
            Error::System(error) => Failure::Peer { rank: self.rank, reason: explain(error) },
            _ => left(self.rank),
        };
        self.member.leave(failure.clone());
        _ = self.act();
        let start = Instant::now();
        loop {
            match self.endpoint.take().map(|event| self.handle_endpoint(event)) {
                Some(Ok(Some(Event::Linked(rank)))) => _ = self.send(rank, &Message::Failed(failure.clone())),
                // A root that knows no better gives the rank's own failure back.
                Some(Ok(Some(Event::Answered(Err(first)))))
                    if matches!(error, Error::Failed(_)) && first != failure =>
                {
                    error = first.into()
                }
                Some(_) => {}
                None if !self.awaits_roots(start.elapsed()) => return error,
                None => _ = self.wait(&[(self.endpoint.as_fd(), PollFlags::IN)]),
            }
        }
    }

    fn awaits_roots(&self, since_leaving: Duration) -> bool {
        match since_leaving < LEAVING_SOON {
            true => self.check_ins + self.notices > 0,
            false => self.notices > 0 && since_leaving < LEAVING && !(self.aborted)(),
        }
    }

    fn act(&mut self) -> Result<()> {
        for action in self.member.take_actions() {
            match action {
                Action::CheckIn(check_in) => {
                    let Contents { instance, opened_by_rank_0, ref root } = self.roots[check_in.root];
                    let (tag, count, mode) = match check_in.failure {
                        Some(_) => (NOTICE, &mut self.notices, DialMode::Nearest),
                        None if opened_by_rank_0 => (CHECK_IN, &mut self.check_ins, DialMode::UntilListening),
                        None => (CHECK_IN, &mut self.check_ins, DialMode::Nearest),
                    };
                    *count += 1;
                    self.endpoint.dial(tag, root, mode, &(instance, RootRequest::CheckIn(check_in)));
                }
                Action::Dial(rank, contact) => {
                    self.endpoint.dial(rank, &contact, DialMode::Nearest, &PeerRequest::Neighbour(self.rank))
                }
                Action::Send(rank, message) => self.send(rank, &message)?,
            }
        }
        Ok(())
    }

    /// If the neighbour has left, the next receive finds that out, and learns the reason.
    fn send(&mut self, rank: usize, message: &Message) -> Result<()> {
        let mut message = Some(message);
        while let Some(socket) = self.sockets.get_mut(&rank) {
            message.take().inspect(|message| socket.push(message));
            socket.flush();
            if socket.backlog() == 0 || self.has_left {
                break;
            }
            self.check_time()?;
            self.wait(&[(self.sockets[&rank].as_fd(), PollFlags::OUT)])?;
        }
        Ok(())
    }

    /// Waits for one tick at most.
    fn next_event(&mut self) -> Result<Option<Event>> {
        for (&rank, socket) in &mut self.sockets {
            if let Some(message) = socket.receive().map_err(|_| left(rank))? {
                return Ok(Some(Event::Received(rank, message)));
            }
        }
        if let Some(event) = self.endpoint.take() {
            return self.handle_endpoint(event);
        }
        self.agreed.as_mut().map(AgreedRoot::check).transpose()?;
        self.check_time()?;
        let sockets = self.sockets.values().map(|socket| socket.as_fd()).chain([self.endpoint.as_fd()]);
        self.wait(&sockets.map(|socket| (socket, PollFlags::IN)).collect::<Vec<_>>()).map(|()| None)
    }

    fn handle_endpoint(&mut self, event: EndpointEvent) -> Result<Option<Event>> {
        let (rank, (socket, hello)) = match event {
            EndpointEvent::Dialled { tag: tag @ (CHECK_IN | NOTICE), outcome } => {
                *if tag == NOTICE { &mut self.notices } else { &mut self.check_ins } -= 1;
                let (_, answer) = outcome.map_err(|error| self.check_in_error(&error))?;
                return Ok(Some(Event::Answered(answer.read()?)));
            }
            EndpointEvent::Dialled { tag: rank, outcome } => {
                let reason = |error| format!("rank {} cannot reach it: {}", self.rank, explain(&error));
                (rank, outcome.map_err(|error| Failure::Peer { rank, reason: reason(error) })?)
            }
            EndpointEvent::Accepted { socket, hello } => match hello.read()? {
                PeerRequest::Neighbour(rank) => (rank, (socket, hello)),
                PeerRequest::Failed(failure) => return Ok(Some(Event::Answered(Err(failure)))),
                PeerRequest::Ping => return Ok(None),
                PeerRequest::Descriptor(sender) => {
                    self.incoming.insert(sender, socket);
                    return Ok(None);
                }
            },
        };
        self.sockets.insert(rank, FramedSocket::new(socket, hello.into_cipher()));
        Ok(Some(Event::Linked(rank)))
    }

    /// The error for a root that has not taken this rank's check-in.
    fn check_in_error(&self, error: &io::Error) -> io::Error {
        let mut text = format!("cannot reach the bootstrap root: {}", explain(error));
        match error.kind() {
            _ if !self.roots[0].opened_by_rank_0 || self.has_left => {}
            io::ErrorKind::InvalidData => report_refusal(&self.roots[0].root, self.rank, self.ranks),
            io::ErrorKind::Unsupported | io::ErrorKind::NotFound => {
                text += "; name a free port in NCCL_COMM_ID=host:port"
            }
            _ => {}
        }
        io::Error::other(text)
    }

    fn wait(&self, sockets: &[(BorrowedFd, PollFlags)]) -> Result<()> {
        let mut polled: Vec<_> = sockets.iter().map(|(socket, flags)| PollFd::new(socket, *flags)).collect();
        match poll(&mut polled, Some(&TICK)) {
            _ if (self.aborted)() => Err(Error::Aborted),
            Ok(_) | Err(Errno::INTR) => Ok(()),
            Err(error) => Err(io::Error::from(error).into()),
        }
    }
}

fn left(rank: usize) -> Failure {
    Failure::Peer { rank, reason: "it aborted or exited".into() }
}
