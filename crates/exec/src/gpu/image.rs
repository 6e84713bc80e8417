//! Gathers tasks into one launch of the interpreter.
//!
//! All teams of a launch run at once. So tasks that must progress together, such as a send and a
//! receive or the ranks that one thread drives on one GPU, cannot wait behind each other.

use allfold_cuda::{Shape, Stream};
use allfold_kernels::{
    self as device, BLOCK_THREADS, INLINE_WORDS, Kind, Offers, UPLOAD_WORDS, WARP_THREADS, ZERO_COPY,
};
use bytemuck::Zeroable;

use super::{Error, Executor};
use crate::{DataType, Program, Task};

/// The most teams in a block: one warp each.
pub const TEAMS_PER_BLOCK: usize = BLOCK_THREADS / WARP_THREADS;

/// The shared memory that every GPU gives a block. It holds the image and the teams' links.
pub(super) const SHARED_BYTES: usize = 48 << 10;

const TASK_WORDS: usize = size_of::<device::Task>() / 4;

/// Whether a block has room for the program and for so many teams that run it.
pub fn fits_a_block(program: &Program, teams: usize) -> bool {
    (0..program.passes()).flat_map(|number| program.pass(number)).map(Program::code).all(|code| {
        let image = size_of::<device::Task>() + 2 * size_of::<Offers>() + size_of_val(&code.words[..]);
        image + teams.next_power_of_two() * device::team_bytes(code.connectors.len(), code.operands)
            <= SHARED_BYTES
    })
}

/// The tasks, their programs and their offers. It keeps its room when it is used again.
#[derive(Default)]
pub(super) struct Image {
    tasks: Vec<device::Task>,
    programs: Vec<u32>,
    words: Vec<u32>,
    data_type: Option<DataType>,
    /// Ranks with multicast have a GPU each, so such a task is alone.
    multicasts: bool,
    team_bytes: usize,
    /// Whether any task does more than tell its peers that it has nothing to offer.
    waits_for_peers: bool,
    /// Whether any task is worth more than a warp for each team.
    has_work: bool,
}

fn only_declines(task: &device::Task, offers: Option<Offers>) -> bool {
    task.trade & ZERO_COPY != 0 && offers.is_some_and(|it| it.input.word == 0)
}

impl Image {
    pub fn is_empty(&self) -> bool {
        self.tasks.is_empty()
    }

    pub fn teams(&self) -> usize {
        self.tasks.iter().map(|task| usize::from(task.first_team + task.teams)).fold(0, usize::max)
    }

    /// Adds a task whose channels are the teams from `first_team` on.
    pub fn add(&mut self, task: &Task, encoded: device::Task, offers: Option<Offers>, first_team: usize) {
        self.has_work |= !only_declines(&encoded, offers);
        self.push(task, encoded, offers, first_team);
    }

    /// Adds one whose channels all go to one team, for which a warp will do.
    pub fn add_for_one_warp(
        &mut self,
        task: &Task,
        encoded: device::Task,
        offers: Option<Offers>,
        team: usize,
    ) {
        self.push(task, device::Task { teams: 1, ..encoded }, offers, team);
    }

    fn push(&mut self, task: &Task, mut encoded: device::Task, offers: Option<Offers>, first_team: usize) {
        if let Some(offers) = offers {
            // They start at an even word, and not at 0, which means none.
            self.programs.resize((self.programs.len() + 1).next_multiple_of(2), 0);
            encoded.offers = self.programs.len() as u16;
            self.programs.extend_from_slice(bytemuck::cast_slice(&[offers]));
        }
        self.waits_for_peers |= !only_declines(&encoded, offers);
        self.multicasts = task.program.multicasts();
        let code = task.program.code();
        self.data_type = self.data_type.or(task.arithmetic.map(|it| it.data_type));
        self.team_bytes = self.team_bytes.max(device::team_bytes(code.connectors.len(), code.operands));
        (encoded.first_team, encoded.program) = (first_team as u16, self.programs.len() as u16);
        self.tasks.push(encoded);
        self.programs.extend_from_slice(&code.words);
    }

    /// Launches the tasks in at most `blocks` blocks, and empties the image. The kernel records the event once it has `started`.
    ///
    /// # Safety
    /// As for [`Launch::submit`](super::Launch::submit).
    pub unsafe fn submit(
        &mut self,
        executor: &Executor,
        blocks: usize,
        stream: Stream,
        started: Option<usize>,
    ) -> Result<(), Error> {
        let teams = self.teams();
        if teams == 0 {
            return Ok(());
        }
        let kernel = match self.data_type.take() {
            data_type if self.multicasts => executor.kernels.multicast(data_type),
            data_type => executor.kernels.get(Kind::Interpreter, data_type),
        };
        let (team_bytes, has_work) =
            (std::mem::take(&mut self.team_bytes), std::mem::take(&mut self.has_work));
        let blocks = blocks.min(teams);
        let teams_per_block = teams.div_ceil(blocks).next_power_of_two();
        let team_threads = if has_work { BLOCK_THREADS / teams_per_block } else { WARP_THREADS };

        let mut argument = device::Launch {
            tasks: self.tasks.len() as u16,
            team_bytes: team_bytes as u16,
            waits_for_no_peer: (!std::mem::take(&mut self.waits_for_peers)).into(),
            ..Zeroable::zeroed()
        };
        let words = self.take_words();
        let shared_bytes = size_of_val(words) + teams_per_block * team_bytes;
        if shared_bytes > SHARED_BYTES || teams_per_block > TEAMS_PER_BLOCK {
            return Err(Error::Crowded);
        }
        (argument.words, argument.team_shift) = (words.len() as u16, team_threads.ilog2() as u8);

        if words.len() <= INLINE_WORDS {
            argument.image[..words.len()].copy_from_slice(words);
        } else {
            argument.uploaded = executor.memory.address();
            for (part, target) in
                words.chunks(UPLOAD_WORDS).zip((argument.uploaded..).step_by(4 * UPLOAD_WORDS))
            {
                let mut upload = device::Upload { target, words: part.len() as u64, ..Zeroable::zeroed() };
                upload.image[..part.len()].copy_from_slice(part);
                let shape = Shape { blocks: 1, rows: 1, threads: BLOCK_THREADS, shared_bytes: 0 };
                // SAFETY: the image fits its room, and the work that last read that room is ahead on the stream.
                unsafe { executor.kernels.upload.launch(shape, stream, &upload) }?;
            }
        }
        let shape = Shape { blocks, rows: 1, threads: teams_per_block * team_threads, shared_bytes };
        // SAFETY: the caller vouches for everything that the tasks address.
        Ok(unsafe { kernel.launch_recording(shape, stream, started, &argument) }?)
    }

    fn take_words(&mut self) -> &[u32] {
        let programs_at = (self.tasks.len() * TASK_WORDS) as u16;
        self.words.clear();
        for mut task in self.tasks.drain(..) {
            task.program = task.program.wrapping_add(programs_at);
            task.offers = if task.offers == 0 { 0 } else { task.offers.wrapping_add(programs_at) };
            self.words.extend_from_slice(bytemuck::cast_slice(&[task]));
        }
        self.words.append(&mut self.programs);
        self.words.resize(self.words.len().next_multiple_of(4), 0);
        &self.words
    }
}
