//! Multicast objects, as cuda.h describes them. An object is a table in a file, so that all its processes see the same.

use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use half::{bf16, f16};

use crate::gpu::thread::Vector;
use crate::machine::MAX_GPUS;
use crate::memory::{Memory, Origin, Region, SWITCH, Storage};

#[repr(C)]
pub struct Table {
    pub devices: AtomicU64,
    pub bytes: AtomicU64,
    pub by_gpu: [Part; MAX_GPUS],
}

#[repr(C)]
pub struct Part {
    pub is_added: AtomicU64,
    /// The process and the descriptor of the memory that is bound, or 0.
    pub memory: AtomicU64,
}

impl Table {
    pub fn create(devices: u32, bytes: usize) -> Storage {
        let storage = Storage::private(size_of::<Self>()).in_file(SWITCH);
        // SAFETY: the storage has that many bytes, and nothing else has it yet.
        unsafe { storage.start().write_bytes(0, size_of::<Self>()) };
        Self::of(&storage).devices.store(devices.into(), SeqCst);
        Self::of(&storage).bytes.store(bytes as u64, SeqCst);
        storage
    }

    pub fn of(storage: &Storage) -> &Self {
        // SAFETY: the storage of an object holds a table, which is only accessed atomically.
        unsafe { &*storage.start().cast() }
    }

    pub fn added(&self) -> impl Iterator<Item = &Part> {
        self.by_gpu.iter().filter(|it| it.is_added.load(SeqCst) != 0)
    }

    /// The real call would wait until then, and for good if a rank has given up.
    pub fn demand_all_added(&self, call: &str) {
        demand!(
            self.added().count() as u64 == self.devices.load(SeqCst),
            "{call} comes before all devices are added"
        );
    }

    pub fn bind(&self, gpu: usize, storage: &Storage) -> bool {
        let Storage::File(file, _) = storage else { return false };
        let memory = u64::from(std::process::id()) << 32 | file.as_raw_fd() as u64;
        self.by_gpu[gpu].is_added.load(SeqCst) != 0 && self.by_gpu[gpu].memory.swap(memory, SeqCst) == 0
    }
}

/// For each GPU of a multicast address, one at which its part lies. They are mapped on first use.
pub fn replicas(memory: &mut Memory, address: u64, gpu: usize) -> Vec<u64> {
    let found = memory.find(address).filter(|(it, _)| it.home == Some(SWITCH) && it.open_to >> gpu & 1 != 0);
    let Some((region, offset)) = found else { fault!("{address:#x} is no multicast address of GPU {gpu}") };
    let (table, bytes) = (region.storage.clone().expect("it is mapped"), region.bytes);
    let bound = Vec::from_iter(Table::of(&table).added().map(|it| it.memory.load(SeqCst)));
    demand!(!bound.contains(&0), "a kernel uses a multicast object to which some GPU has nothing bound");
    if region.replicas.is_empty() {
        let map = |bound: u64| {
            let (home, storage) = Storage::import((bound >> 32) as u32, bound as i32)
                .unwrap_or_else(|| fault!("bound memory is gone"));
            let (storage, home) = (Some(Arc::new(storage)), Some(home));
            memory.add(Region {
                origin: Origin::Imported,
                bytes,
                storage,
                home,
                open_to: u128::MAX,
                shared: true,
                replicas: Vec::new(),
            })
        };
        let replicas = bound.into_iter().map(map).collect();
        memory.find(address).expect("it was just found").0.replicas = replicas;
    }
    memory
        .find(address)
        .expect("it was just found")
        .0
        .replicas
        .iter()
        .map(|start| start + offset as u64)
        .collect()
}

/// In float32, whatever the type.
pub fn sum(Vector([is_f16, is_bf16]): Vector, parts: impl Iterator<Item = Vector>) -> Vector {
    let bits = if is_f16 | is_bf16 != 0 { 16 } else { 32 };
    let decode = |it: u32| match (is_f16, is_bf16) {
        (1, _) => f16::from_bits(it as u16).to_f32(),
        (_, 1) => bf16::from_bits(it as u16).to_f32(),
        _ => f32::from_bits(it),
    };
    let encode = |it: f32| match (is_f16, is_bf16) {
        (1, _) => f16::from_f32(it).to_bits().into(),
        (_, 1) => bf16::from_f32(it).to_bits().into(),
        _ => it.to_bits(),
    };
    let parts = Vec::from_iter(parts);
    Vector([0, 1].map(|half| {
        let element = |shift: usize| parts.iter().map(|part| decode((part.0[half] >> shift) as u32)).sum();
        (0..64).step_by(bits).fold(0, |word, shift| word | u64::from(encode(element(shift))) << shift)
    }))
}
