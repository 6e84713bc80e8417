//! Net plugins, v6 to v12, behind one interface.
//!
//! A GPU rank's context must be current in every call, and when anything here is dropped. Nothing waits for a peer, but a
//! plugin may wait for all running kernels when a link is opened or closed.

mod abi;
pub mod collnet;
mod link;

use std::cell::UnsafeCell;
use std::collections::BTreeSet;
use std::ffi::c_int;
use std::io;
use std::ptr::null_mut;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex};

pub use self::abi::Address;
use self::abi::{Basics, Config, Handle, Properties, Table, TableV11};
pub use self::link::{Link, Memory, Opening, Request};
use crate::library::{Kind, Library};
use crate::logger::logger;
use crate::{Job, Wanted, call, text};

const KIND: Kind =
    Kind { variable: "NCCL_NET_PLUGIN", stem: "libnccl-net", symbol: "ncclNetPlugin_v", versions: 6..=12 };

/// The addresses of the tables that have been started. Before v11, a plugin is started once for the whole process.
static STARTED: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());

/// A plugin, started for one communicator.
pub struct Net {
    pub name: String,
    pub devices: Vec<Device>,
    context: Handle,
    config: Box<UnsafeCell<Config>>,
    library: Library,
}

// SAFETY: NCCL too calls a plugin from several threads, each with connections of its own.
unsafe impl Send for Net {}
// SAFETY: as above.
unsafe impl Sync for Net {}

pub struct Device {
    pub name: String,
    /// In GB/s.
    pub speed: Option<f64>,
    pub reaches_gpus: bool,
    pub takes_dmabuf: bool,
    /// In one message.
    pub max_bytes: usize,
    max_connections: usize,
    connections: AtomicUsize,
}

/// A plugin's own events go to no profiler.
extern "C" fn on_event(handle: *mut Handle, kind: c_int, _: Handle, _: i64, _: Handle) -> c_int {
    const START: c_int = 0;
    if kind == START && !handle.is_null() {
        // SAFETY: the plugin gives a place.
        unsafe { *handle = null_mut() };
    }
    0
}

impl Net {
    /// With a name, only the plugin that calls itself so will do.
    pub fn load(job: Job, name: Option<&str>) -> Wanted<Arc<Self>> {
        KIND.load(|library| {
            let mut net = Self::start(library, job)?;
            // SAFETY: the plugin has started. Some settle their name only then.
            net.name = unsafe { text(net.table().name) };
            if name.is_some_and(|name| !name.eq_ignore_ascii_case(&net.name)) {
                return Err(io::Error::other(format!("the plugin calls itself {:?}", net.name)));
            }
            let mut count = 0;
            // SAFETY: only stores its result.
            unsafe { call!(net.table() => devices(&mut count)) }?;
            net.devices = (0..count).map(|device| net.describe(device)).collect::<io::Result<_>>()?;
            if net.devices.is_empty() {
                return Err(io::Error::other(format!("the plugin {} has no device", net.name)));
            }
            log::info!("rank {} has the net plugin {}, v{}", job.rank, net.name, net.library.version);
            Ok(Arc::new(net))
        })
    }

    fn start(library: Library, job: Job) -> io::Result<Self> {
        const NO_TRAFFIC_CLASS: Config = -1;
        let (mut context, config) = (null_mut(), Box::new(UnsafeCell::new(NO_TRAFFIC_CLASS)));
        let mut started = STARTED.lock().expect("nothing panics under this lock");
        // SAFETY: every version starts so, each form is called in its versions, and the config outlives the context.
        unsafe {
            let table = library.table::<Table>();
            match library.version {
                11.. => call!(table.init => init_v11(&mut context, job.id, config.get(), logger(), on_event)),
                _ if started.contains(&(&raw const *table as usize)) => Ok(()),
                10 => call!(table.init => init_v10(logger(), on_event)),
                _ => call!(table.init => init_v6(logger())),
            }?;
            started.insert(&raw const *table as usize);
        }
        Ok(Self { name: String::new(), devices: Vec::new(), context, config, library })
    }

    fn table(&self) -> &Table {
        // SAFETY: every version starts so.
        unsafe { self.library.table() }
    }

    fn describe(&self, device: c_int) -> io::Result<Device> {
        // SAFETY: only stores its result.
        Device::read(self.library.version, |it| unsafe { call!(self.table() => getProperties(device, it)) })
    }
}

impl Device {
    fn read(version: u32, fill: impl FnOnce(&mut Properties) -> io::Result<()>) -> io::Result<Self> {
        // SAFETY: zeros are right for every field, and each form is read in its versions.
        unsafe {
            let mut properties: Properties = std::mem::zeroed();
            fill(&mut properties)?;
            Ok(match version {
                12.. => Self::new(properties.v12.basics, properties.v12.max_bytes),
                9.. => Self::new(properties.v9.basics, properties.v9.max_bytes),
                8 => Self::new(properties.v8, 0),
                _ => Self::new(properties.v7, 0),
            })
        }
    }

    /// A limit of 0 is none.
    unsafe fn new<const FLAGS: usize>(basics: Basics<FLAGS>, max_bytes: usize) -> Self {
        let Basics { name, pointers, megabits, max_connections, offload, .. } = basics;
        Self {
            // SAFETY: the plugin gives a string.
            name: unsafe { text(name) },
            speed: (megabits > 0).then(|| f64::from(megabits) / 8e3),
            reaches_gpus: pointers & link::GPU != 0 && offload == 0,
            takes_dmabuf: pointers & link::DMABUF != 0,
            max_bytes: if max_bytes > 0 { max_bytes } else { usize::MAX },
            max_connections: if max_connections > 0 { max_connections as usize } else { usize::MAX },
            connections: 0.into(),
        }
    }
}

impl Drop for Net {
    fn drop(&mut self) {
        // A plugin need not expect a start and an end at once.
        let _started = STARTED.lock().expect("nothing panics under this lock");
        if self.library.version >= 11 {
            // SAFETY: the version has the function, and every link has kept this alive.
            _ = unsafe { call!(self.library.table::<TableV11>() => finalize(self.context)) };
        }
    }
}
