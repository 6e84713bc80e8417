//! What the host and the kernels share. `cuda/types.h` holds the same definitions.

use bytemuck::{Pod, Zeroable};

pub const WARP_THREADS: usize = 32;
pub const BLOCK_THREADS: usize = 512;
/// The bytes of slot that a warp moves at once. Slots are a whole number of units.
pub const UNIT_BYTES: usize = 1024;
/// Words of image that fit in a launch's arguments.
pub const INLINE_WORDS: usize = 252;
/// Words of image that one launch of the upload kernel carries.
pub const UPLOAD_WORDS: usize = 1020;

/// The most ranks of an exchange. A warp keeps a tile from each of them in its registers.
pub const EXCHANGE_RANKS: usize = 8;

/// The units of each message of an exchange. `cuda/exchange.cuh` has an instance for each answer.
pub fn exchange_units(protocol: Protocol, ranks: usize) -> usize {
    if protocol == Protocol::Ll { 1 } else { EXCHANGE_RANKS / ranks.next_power_of_two() }
}

/// The shared memory in which a team keeps its ports, and the address and flag of each operand of a stage.
pub fn team_bytes(ports: usize, operands: usize) -> usize {
    /// Kernels read operands in groups, so they may read this many past the last.
    const SLACK: usize = 8;
    ports * size_of::<Port>() + (operands + SLACK) * 16
}

/// How data lies in a slot, and how its arrival shows. See `cuda/protocols.cuh`.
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

/// One end of one lane of a link. Addresses are as the rank's executor sees them.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Port {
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
    /// 0 at the receiving end. At the sending end 1, or [`SENDS_TO_PUMP`].
    pub sends: u64,
}

/// A pump forwards the port's messages, and must know how much of a slot to take. So a word for each slot
/// follows `post`, and gets the length of the tile before the count is published. It needs the Simple protocol.
pub const SENDS_TO_PUMP: u64 = 2;

/// A plan bound to buffers and ports.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Task {
    pub input: u64,
    pub output: u64,
    /// Bytes from one chunk to the next.
    pub stride: u64,
    /// Bytes in all chunks together.
    pub limit: u64,
    /// A tile that ends within this many bytes of a chunk is whole, aligned vectors that no scalar multiplies.
    pub plain: u64,
    /// The address of the plan's first port on lane 0.
    pub ports: u64,
    pub scalar: u64,
    /// The address of a word that is not zero once waits must end.
    pub abort: u64,
    /// Bytes of each chunk in one tile.
    pub tile: u32,
    pub slot_bytes: u32,
    /// The team that runs lane 0.
    pub first_team: u16,
    pub lanes: u16,
    /// Ports from one lane to the next.
    pub port_pitch: u16,
    pub port_count: u16,
    /// The word of the image at which the plan starts.
    pub plan: u16,
    pub protocol: u8,
    /// Slots per link: a power of two.
    pub slots: u8,
    pub operator: u8,
    pub scaling: u8,
    pub is_signed: u8,
    pub unused: u8,
}

/// The argument of an executor kernel. The image is the tasks followed by their plans.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Launch {
    /// The address of the image, or 0 if it is in `image`.
    pub uploaded: u64,
    /// The length of the image: a multiple of four.
    pub words: u16,
    pub tasks: u16,
    /// A team has `1 << team_shift` threads.
    pub team_shift: u16,
    /// The most [`team_bytes`] that a task needs.
    pub team_bytes: u16,
    pub image: [u32; INLINE_WORDS],
}

/// A task whose plan is an exchange, with a warp for each lane. It folds if its kernel does.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Exchange {
    pub task: Task,
    pub rank: u8,
    pub ranks: u8,
    pub deals: u8,
    pub collects: u8,
    pub unused: [u8; 4],
}

/// The argument of an exchange kernel: a task for each row of the grid.
pub type Exchanges = [Exchange; EXCHANGE_RANKS];

/// The argument of the upload kernel.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Upload {
    pub target: u64,
    pub words: u64,
    pub image: [u32; UPLOAD_WORDS],
}

const _: () = assert!(
    size_of::<Port>() == 48
        && size_of::<Task>() == 88
        && size_of::<Exchange>() == 96
        && size_of::<Launch>() == 1024
        && size_of::<Upload>() == 4096
);
