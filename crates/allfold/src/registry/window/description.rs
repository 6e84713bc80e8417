//! What NCCL's device code reads of a rank's windows: the words that a `ncclWindow_t` points to, and the table of all.
//!
//! To free GPU memory waits for every running kernel and holds up launches, so a window that ends beside a receive could
//! keep its send from being launched. Their memory is therefore used again, and freed with the communicator's.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use allfold_cuda::{Context, DeviceMemory, OwnedStream};

use crate::error::Result;

/// The words of a `ncclWindow_vidmem` in any release, and the one that points to the distances to the peers' parts.
const HEADER_WORDS: usize = 32;
pub const DISTANCES_WORD: usize = 12;
/// The windows in a block of the table. Each has three words, and one more points to the next block.
pub const TABLE_ENTRIES: usize = 32;

/// A rank's blocks of GPU memory, which have one size.
pub struct Blocks {
    context: Context,
    bytes: usize,
    spare: Mutex<Vec<DeviceMemory>>,
}

pub struct Block {
    pub address: u64,
    memory: Option<DeviceMemory>,
    home: Arc<Blocks>,
}

impl Blocks {
    pub fn new(context: Context, ranks: usize) -> Arc<Self> {
        let bytes = (8 * HEADER_WORDS + 4 * ranks).max(8 * (3 * TABLE_ENTRIES + 1));
        Arc::new(Self { context, bytes, spare: Mutex::default() })
    }

    /// From its first words, and for each rank the distance to its part. The fields of features that allfold lacks are zero.
    pub fn describe(self: &Arc<Self>, words: [u64; 4], distances: &[i32]) -> Result<Block> {
        let (block, mut header) = (self.take()?, [0; HEADER_WORDS]);
        header[..words.len()].copy_from_slice(&words);
        header[DISTANCES_WORD] = block.address + size_of_val(&header) as u64;
        block
            .write(&[bytemuck::cast_slice(&header), bytemuck::cast_slice(distances)].concat())
            .map(|()| block)
    }

    fn take(self: &Arc<Self>) -> Result<Block> {
        let spare = self.spare().pop();
        let memory = spare.map_or_else(|| DeviceMemory::new(self.context, self.bytes), Ok)?;
        Ok(Block { address: memory.address(), memory: Some(memory), home: self.clone() })
    }

    fn spare(&self) -> MutexGuard<'_, Vec<DeviceMemory>> {
        self.spare.lock().expect("nothing panics under this lock")
    }
}

impl Block {
    fn write(&self, bytes: &[u8]) -> Result<()> {
        assert!(bytes.len() <= self.home.bytes);
        let (_entered, stream) = (self.home.context.enter()?, OwnedStream::new(self.home.context)?);
        // SAFETY: both ranges hold the bytes, and the copy is over before either can end.
        unsafe { stream.copy(self.address, bytes.as_ptr() as u64, bytes.len()) }?;
        Ok(stream.synchronize()?)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.home.spare().extend(self.memory.take());
    }
}

/// What `ncclFindWindow` searches. A window keeps its entry, since a kernel may be reading it.
pub struct Table {
    home: Arc<Blocks>,
    blocks: Vec<Block>,
    /// The start and the bytes of a buffer, and its `ncclWindow_t`. A free one is zeros.
    entries: Vec<[u64; 3]>,
}

impl Table {
    pub fn new(home: &Arc<Blocks>) -> Result<Self> {
        Ok(Self { home: home.clone(), blocks: vec![home.take()?], entries: vec![[0; 3]; TABLE_ENTRIES] })
    }

    pub fn address(&self) -> u64 {
        self.blocks[0].address
    }

    /// Makes it hold just these buffers, each with its `ncclWindow_t`.
    pub fn update(&mut self, windows: impl Iterator<Item = (Range<u64>, usize)>) -> Result<()> {
        let wanted = Vec::from_iter(windows.map(|(it, window)| [it.start, it.end - it.start, window as u64]));
        self.entries.iter_mut().filter(|it| !wanted.contains(it)).for_each(|it| *it = [0; 3]);
        for entry in Vec::from_iter(wanted.iter().filter(|it| !self.entries.contains(it))) {
            if !self.entries.contains(&[0; 3]) {
                self.blocks.push(self.home.take()?);
                self.entries.extend([[0; 3]; TABLE_ENTRIES]);
            }
            *self.entries.iter_mut().find(|it| **it == [0; 3]).expect("there is a free one") = *entry;
        }
        // A block is whole before another points to it.
        let mut next = 0;
        for (block, entries) in self.blocks.iter().zip(self.entries.chunks(TABLE_ENTRIES)).rev() {
            block.write(bytemuck::cast_slice(&[entries.as_flattened(), &[next]].concat()))?;
            next = block.address;
        }
        Ok(())
    }
}
