//! What the host and the kernels share. `cuda/types.h` holds the same definitions.

use std::sync::atomic::AtomicU64;

use bytemuck::{Pod, Zeroable};

pub const WARP_THREADS: usize = 32;
pub const BLOCK_THREADS: usize = 512;
/// The bytes of slot that a warp moves at once. After its op tag, a slot has a whole number of units.
pub const UNIT_BYTES: usize = 1024;
/// A line of the GPU's cache. A counter, an op tag and a gate each have one to themselves.
pub const LINE_BYTES: usize = 128;
/// Words of image that fit in a launch's arguments.
pub const INLINE_WORDS: usize = 252;
/// Words of image that one launch of the upload kernel carries.
pub const UPLOAD_WORDS: usize = 1020;

/// The most ranks of a straight-line kernel. A warp keeps a slice from each of them in its registers.
pub const ALL_PAIRS_RANKS: usize = 8;

/// The units of each message of such a kernel. `cuda/entries/all_pairs.cuh` has an instance for each answer.
pub fn all_pairs_units(protocol: Protocol, ranks: usize) -> usize {
    if protocol == Protocol::Ll { 1 } else { ALL_PAIRS_RANKS / ranks.next_power_of_two() }
}

/// Likewise in a ring, for LL128.
pub const RING_UNITS: usize = 2;

/// The shared memory in which a team keeps its links, and the location of each operand of a stage.
pub fn team_bytes(links: usize, operands: usize) -> usize {
    links * (size_of::<Connector>() + 16) + operands * 32
}

/// How data lies in a slot, and how its arrival shows. See `cuda/protocols/formats.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Ll,
    Ll128,
    Simple,
}

impl Protocol {
    pub const ALL: [Self; 3] = [Self::Ll, Self::Ll128, Self::Simple];

    /// The name that `NCCL_PROTO` uses.
    pub fn name(self) -> &'static str {
        ["LL", "LL128", "Simple"][self as usize]
    }

    /// The bytes of data in one unit of slot.
    pub fn unit_payload(self) -> usize {
        [512, 960, 1024][self as usize]
    }
}

/// How two values combine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operator {
    Sum,
    Product,
    Min,
    Max,
}

/// What a task's `scalar` means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scaling {
    None,
    /// The bits of `1 / ranks` in f32 or f64, or for integers the number of ranks.
    Average,
    /// The bits of an element that multiplies this rank's input.
    Immediate,
    /// The address of such an element.
    Indirect,
}

/// What a task is to its call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The first task of a collective.
    Opening,
    /// It follows a [zero-copy](ZERO_COPY) task, and is skipped if that has done the call.
    Fallback,
    Other,
    /// A send, a receive, signals or a wait for them. Its `scalar` is the index of its queue's op count.
    Transfer,
    /// A copy into a peer's window. Its `scalar` is the address of the [guard](CLOSED_BY) for that peer.
    Put,
}

/// One end of one channel of a link. Addresses are as the rank's executor sees them.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Connector {
    /// Goes up by one for each message that passes this end.
    pub count: u64,
    /// The last value read from `poll`.
    pub seen: u64,
    /// The first slot, in the receiver's memory.
    pub slots: u64,
    /// The other end's count, in this rank's memory.
    pub poll: u64,
    /// Where this end publishes its count, in the peer's memory.
    pub post: u64,
    /// If it cannot carry the flags of its buffer class, how far along the table the connector lies that serves in its place.
    /// That holds its counts. Else 0.
    pub counts_at: i32,
    /// From one slot to the next, in lines.
    pub slot_lines: u16,
    /// The slots of the link: a power of two.
    pub depth: u8,
    /// An [`End`].
    pub end: u8,
}

impl Connector {
    pub fn sends(&self) -> bool {
        self.end != End::Receiver as u8
    }

    pub fn sends_to_proxy(&self) -> bool {
        self.end >= End::SenderToProxy as u8
    }
}

/// Which end of its link a connector is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Receiver,
    Sender,
    /// A proxy forwards the messages, and must know how much of a slot to take. So a word for each slot follows `post`, and
    /// gets the length of the message before the count is published.
    SenderToProxy,
    /// Likewise, but the proxy has the network sum the messages of all hosts. After the lengths comes a [`SliceLabel`] for each slot.
    SenderToCollNet,
}

/// What a proxy must know of a slice to have it summed. A graph hides its calls from the host, so only the executor can tell.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct SliceLabel {
    /// As in [`Task::element`].
    pub element: u8,
    /// Whether the call has no further slice.
    pub is_last: u8,
    pub channels: u16,
    /// The high half of the call's op tag.
    pub digest: u32,
}

/// In [`Task::element`].
pub const IS_SIGNED: u8 = 1;
pub const IS_BFLOAT: u8 = 2;

/// A plan bound to buffers and connectors.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Task {
    pub input: u64,
    pub output: u64,
    /// Bytes from one chunk to the next.
    pub stride: u64,
    /// The bytes of each chunk that the task covers.
    pub span: u64,
    /// Bytes in all chunks together.
    pub limit: u64,
    /// A slice that ends within this many bytes of a chunk is whole, aligned vectors that no scalar multiplies.
    pub aligned: u64,
    /// The address of the first connector of its channel 0.
    pub connectors: u64,
    pub scalar: u64,
    /// The address of an [`AbortPage`].
    pub abort: u64,
    /// An [`OpTag`](crate::OpTag), or 0 if the task goes on with a call that another has begun.
    pub op_tag: u64,
    /// The address of a [`CommState`].
    pub state: u64,
    /// Bytes of each chunk in one slice.
    pub slice: u32,
    /// Connectors from one channel to the next.
    pub connector_pitch: u32,
    /// The team that runs channel 0.
    pub first_team: u16,
    /// Of the interpreter. If they are fewer than the channels, they take those in turn.
    pub teams: u16,
    pub channels: u16,
    /// The word of the image at which its program starts.
    pub program: u16,
    /// Likewise for its [`Offers`], or 0 if all its data goes through slots.
    pub offers: u16,
    pub protocol: u8,
    pub operator: u8,
    pub scaling: u8,
    /// The bits of an element, plus [`IS_SIGNED`] or [`IS_BFLOAT`].
    pub element: u8,
    /// Some of [`ANNOUNCES`], [`HEARS`], [`ZERO_COPY`] and [`SAME_OFFSETS`].
    pub trade: u8,
    pub role: u8,
}

/// The argument of an interpreter. The image is the tasks followed by their programs.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Launch {
    /// The address of the image, or 0 if it is in `image`.
    pub uploaded: u64,
    /// The length of the image: a multiple of four.
    pub words: u16,
    pub tasks: u16,
    /// The most [`team_bytes`] that a task needs.
    pub team_bytes: u16,
    /// A team has `1 << team_shift` threads.
    pub team_shift: u8,
    /// If so, the next kernel may start at once.
    pub waits_for_no_peer: u8,
    pub image: [u32; INLINE_WORDS],
}

/// A task whose plan is all-pairs or a ring, with a warp for each channel. It reduces if its kernel does.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct AllPairs {
    pub task: Task,
    pub rank: u8,
    pub ranks: u8,
    pub scatters: u8,
    pub gathers: u8,
    /// Whether it is a plain sum of whole, aligned inputs, with one LL slice for each channel, and no fallback.
    pub is_small_sum: u8,
    /// The slots of each link.
    pub depth: u8,
    /// In a series, the calls from this one on that are under way at once. They have the same channels and hops, and one slice on each channel.
    pub together: u8,
    /// In a ring, the rank behind in the low four bits, and the rank ahead in the others. `rank` is then this one's place.
    pub neighbours: u8,
}

/// The most tasks of a [`Series`]: as many as a launch's arguments hold.
pub const SERIES_CALLS: usize = 34;

/// The argument of a series kernel. Each row of the grid runs every `rows`th call, in order.
#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub struct Series {
    pub count: u16,
    pub rows: u16,
    /// The warps of a channel that has more than two slots: a power of two.
    pub width: u16,
    pub calls: [AllPairs; SERIES_CALLS],
}

/// The argument of a norm kernel.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Norm {
    pub call: AllPairs,
    pub output: u64,
    pub residual: u64,
    pub weight: u64,
    /// Of all rows.
    pub bytes: u64,
    pub row_bytes: u32,
    pub epsilon: f32,
    /// Whether it makes the `call`. Otherwise the output holds the sums.
    pub sums: u32,
    /// Whether all rows are whole, aligned vectors.
    pub is_aligned: u32,
}

/// The task sends its [`Offers`].
pub const ANNOUNCES: u8 = 1;
/// It awaits those of its peers, and then runs its plan. Only time-sliced ranks do that in another launch.
pub const HEARS: u8 = 2;
/// Its plan runs only if all ranks' offers agree. With neither of the above it runs if the task before has found so.
pub const ZERO_COPY: u8 = 4;
/// Offers agree only if they are equal. Multicast addresses and the copy engines need that.
pub const SAME_OFFSETS: u8 = 8;

/// The low bits of the word of an offer in a window.
pub const OFFSET_BITS: u32 = 40;
/// In the word of an offer that peers only read.
pub const IS_IPC: u64 = 1 << 63;
/// In a peer's word of an IPC registration's line, until that holds the address at which the peer has mapped the allocation.
pub const PENDING: u64 = 1;

/// Where a buffer lies, for the other ranks.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Offer {
    /// The number of the window above the offset in this rank's part of it, or [`IS_IPC`] and the offset in the allocation.
    /// It is 0 if the buffer cannot serve.
    pub word: u64,
    /// Where this rank has mapped the window's part of rank 0. For an IPC registration it is the address of the allocation's start for
    /// each rank, or 0 within one process, where the offset is the buffer's address.
    pub base: u64,
    /// Bytes from one rank's part of the window to the next, or from one channel's multicast scratch.
    pub pitch: u64,
}

impl Offer {
    /// For a buffer that no peer touches.
    pub const PRIVATE: Self = Self { word: 1, base: 0, pitch: 0 };

    /// Of a rank's buffer in the window, if that has the same offset.
    pub fn address(&self, rank: usize) -> u64 {
        self.base.wrapping_add(self.pitch * rank as u64 + self.word % (1 << OFFSET_BITS))
    }
}

/// What the interpreter needs to reach into the buffers of its peers, and they into its own.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Offers {
    pub input: Offer,
    pub output: Offer,
    /// The address of the connectors that lead to the [guards](CLOSED_BY).
    pub guard_connectors: u64,
}

/// A rank has a guard for each peer's windows, in the line of the peer's credits on the first channel of the table of connectors.
/// These are the offsets of its words: the peer's rank plus 1 once that has closed its windows, and the rank's writers.
pub const CLOSED_BY: u64 = 8;
pub const WRITERS: u64 = 16;

/// The low bits of an op count. They count its tasks, and the rest is the sum of as much of their op tags.
pub const OP_COUNT_BITS: u32 = 40;
/// The values that the host's history has of each op count. Each lies at its count, modulo this.
pub const HISTORY_OP_COUNTS: usize = 32;
/// The op counts before those of the transfers.
pub const ROLE_OP_COUNTS: usize = 5;

/// The index of the op count of a connector's sends or receives or, with `signals`, of its signals or its waits for them.
pub fn transfer_op_count(connector: usize, signals: bool) -> usize {
    ROLE_OP_COUNTS + 2 * connector + usize::from(signals)
}

/// What a rank's kernels keep in its GPU's memory, apart from the connectors.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct CommState {
    /// Whether the latest [zero-copy](ZERO_COPY) task has done its call.
    pub is_done: u64,
    /// How many calls it has done in its peers' buffers.
    pub mapped_calls: u64,
    /// When a wait has last looked at the [`AbortPage`], and all ones once a wait has given up.
    pub looked: u64,
    pub aborted: u64,
    /// What a barrier sums. It stays zero.
    pub barrier: u64,
    /// Of the tasks that have started. That of [`Role::Other`] changes with all that are no collective's first. The
    /// [transfers'](transfer_op_count) follow.
    pub op_counts: [u64; ROLE_OP_COUNTS],
}

/// What the host tells the kernels that wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    Wait,
    /// They return, and leave their output unfinished.
    GiveUp,
    /// They end all work of their context.
    Trap,
}

/// What a rank's executor shares with its host. The [history](HISTORY_OP_COUNTS) of each op count follows.
#[repr(C, align(128))]
pub struct AbortPage {
    /// A [`Command`].
    pub command: AtomicU64,
    /// A wait was given up.
    pub gave_up: AtomicU64,
    /// An [`OpTag::clash`](crate::OpTag::clash).
    pub clash: AtomicU64,
    /// The word at [`CLOSED_BY`], if that has kept a task from writing.
    pub closed_by: AtomicU64,
    /// Not 0 once the command is to give up. The barriers of the program's own kernels poll its low half.
    pub is_released: AtomicU64,
    /// The host writes what follows at each tick.
    rest_of_line: [u8; LINE_BYTES - 40],
    /// A kernel that waits writes these again and again, and a gate's does once: the op count of [`Role::Opening`], the high
    /// half of its op tag above a word that is odd and changes with that of [`Role::Other`], and the index of its own op count.
    pub wait: [AtomicU64; 3],
}

/// The argument of the claim kernel.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Claim {
    /// The lines of the IPC registrations of a call's input and output, or 0.
    pub lines: [u64; 2],
    /// Where their copies go.
    pub target: u64,
    pub ranks: u64,
}

/// The argument of the gate kernel.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Gate {
    /// Each rank's line starts with a word that is not zero while its gate is open.
    pub lines: u64,
    pub abort: u64,
    pub state: u64,
    pub rank: u32,
    pub ranks: u32,
    /// The gates that the rank counts as reached. It waits at the first of them.
    pub steps: u64,
    pub op_tag: u64,
}

/// The argument of an all-pairs kernel: a task for each row of the grid.
pub type Rows = [AllPairs; ALL_PAIRS_RANKS];

/// The argument of the upload kernel.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Upload {
    pub target: u64,
    pub words: u64,
    pub image: [u32; UPLOAD_WORDS],
}

const _: () = assert!(
    size_of::<Connector>() == 48
        && size_of::<AbortPage>() == 2 * LINE_BYTES
        && size_of::<Task>() == 112
        && size_of::<AllPairs>() == 120
        && size_of::<Offers>() == 56
        && size_of::<Norm>() == 168
        && size_of::<Launch>() == 1024
        && size_of::<Series>() == 4088
        && size_of::<Upload>() == 4096
);
