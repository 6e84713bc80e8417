//! The CollNet side of a net plugin, v8 to v12: groups of ranks whose data the network sums.

use std::ffi::c_int;
use std::io;
use std::os::fd::AsRawFd;
use std::ptr::null_mut;
use std::sync::Arc;

use super::abi::{Address, CollTable, CollTableV11, Handle};
use super::link::{GPU, HOST};
use super::{Device, Memory, Net, Request, STARTED};
use crate::library::{Kind, Library};
use crate::logger::logger;
use crate::{Job, call, text};

const KIND: Kind = Kind { symbol: "ncclCollNetPlugin_v", versions: 8..=12, ..super::KIND };
const SUM: c_int = 0;

/// The types that allfold has a network sum, with NCCL's numbers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DataType {
    F16 = 6,
    F32 = 7,
    Bf16 = 9,
}

/// Started for one communicator.
pub struct CollNet {
    pub name: String,
    context: Handle,
    library: Library,
    _net: Arc<Net>,
}

impl CollNet {
    pub fn start(net: Arc<Net>, job: Job) -> io::Result<Self> {
        let (library, mut context) = (KIND.open(&net.library.name)?, null_mut());
        let mut started = STARTED.lock().expect("nothing panics under this lock");
        // SAFETY: every version starts so, and each form is called in its versions.
        let name = unsafe {
            let table = library.table::<CollTable>();
            match library.version {
                11.. => call!(table.init => init_v11(&mut context, job.id, logger())),
                _ if started.contains(&(&raw const *table as usize)) => Ok(()),
                _ => call!(table.init => init_v8(logger())),
            }?;
            started.insert(&raw const *table as usize);
            text(table.name)
        };
        Ok(Self { name, context, library, _net: net })
    }

    fn table(&self) -> &CollTable {
        // SAFETY: every version starts so.
        unsafe { self.library.table() }
    }

    /// On the device of that name. It also gives the address that the group's other members need.
    pub fn listen(self, name: &str) -> io::Result<(Listener, Address)> {
        let (table, mut count, mut handle, mut address) = (self.table(), 0, null_mut(), Box::new([0u64; 16]));
        // SAFETY: these only store their results, and the address has its full size.
        unsafe {
            call!(table => devices(&mut count))?;
            let describe =
                |at| Device::read(self.library.version, |it| call!(table => getProperties(at, it)));
            let devices = (0..count).map(describe).collect::<io::Result<Vec<_>>>()?;
            let (number, device) = (0..)
                .zip(devices)
                .find(|it| it.1.name == name)
                .ok_or_else(|| io::Error::other(format!("the plugin {} has no device {name}", self.name)))?;
            let place = address.as_mut_ptr().cast::<Address>();
            match self.library.version {
                11.. => call!(table.listen => listen_v11(self.context, number, place, &mut handle)),
                _ => call!(table.listen => listen_v6(number, place, &mut handle)),
            }?;
            let copy = *place;
            Ok((Listener { collnet: self.into(), device: Some(device), handle, _address: address }, copy))
        }
    }
}

impl Drop for CollNet {
    fn drop(&mut self) {
        let _started = STARTED.lock().expect("nothing panics under this lock");
        if self.library.version >= 11 {
            // SAFETY: the version has the function, and every group has kept this alive.
            _ = unsafe { call!(self.library.table::<CollTableV11>() => finalize(self.context)) };
        }
    }
}

pub struct Listener {
    collnet: Arc<CollNet>,
    device: Option<Device>,
    handle: Handle,
    /// A plugin may keep its state in here.
    _address: Box<[u64; 16]>,
}

impl Listener {
    /// Waits for all members, perhaps for ever. This one is at that `place` among their addresses.
    pub fn connect(mut self, addresses: &[Address], place: usize) -> io::Result<Group> {
        let aligned = |it: &Address| std::array::from_fn(|at| u64::from_ne_bytes(it.as_chunks().0[at]));
        let mut addresses: Vec<[u64; 16]> = addresses.iter().map(aligned).collect();
        let (mut pointers, mut handle) =
            (Vec::from_iter(addresses.iter_mut().map(|it| it.as_mut_ptr().cast())), null_mut());
        let members = pointers.len();
        // SAFETY: there is a whole address for each member, and the listener is open.
        unsafe {
            call!(self.collnet.table() => connect(pointers.as_mut_ptr(), members as c_int, place as c_int, self.handle, &mut handle))
        }?;
        let device = self.device.take().expect("a listener connects once");
        Ok(Group { members, device, collnet: self.collnet.clone(), handle, regions: Vec::new() })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // SAFETY: the listener is open.
        _ = unsafe { call!(self.collnet.table() => closeListen(self.handle)) };
    }
}

/// All its members must start the same sums in the same order.
pub struct Group {
    pub members: usize,
    pub device: Device,
    collnet: Arc<CollNet>,
    handle: Handle,
    regions: Vec<Handle>,
}

/// Memory that a group has registered.
#[derive(Clone, Copy)]
pub struct Region(usize);

// SAFETY: NCCL too connects in one thread and sums in another.
unsafe impl Send for CollNet {}
// SAFETY: its fields do not change.
unsafe impl Sync for CollNet {}
// SAFETY: as for the plugin.
unsafe impl Send for Listener {}
// SAFETY: as for the plugin.
unsafe impl Send for Group {}
// SAFETY: as for the plugin.
unsafe impl Send for Request {}

impl Group {
    pub fn plugin(&self) -> &str {
        &self.collnet.name
    }

    pub fn can_sum(&self, data_type: DataType) -> io::Result<bool> {
        let mut can = 0;
        // SAFETY: only stores its result.
        unsafe { call!(self.collnet.table() => reduceSupport(data_type as c_int, SUM, &mut can)) }
            .map(|()| can != 0)
    }

    /// # Safety
    /// The memory must outlive the group.
    pub unsafe fn register(
        &mut self,
        Memory { address, bytes, is_on_gpu, dmabuf }: Memory,
    ) -> io::Result<Region> {
        let (table, mut region) = (self.collnet.table(), null_mut());
        // SAFETY: the caller vouches for the memory.
        unsafe {
            match dmabuf {
                Some((file, at)) => {
                    call!(table => regMrDmaBuf(self.handle, address, bytes, GPU, at, file.as_raw_fd(), &mut region))
                }
                None => {
                    call!(table => regMr(self.handle, address, bytes, if is_on_gpu { GPU } else { HOST }, &mut region))
                }
            }
        }?;
        self.regions.push(region);
        Ok(Region(self.regions.len() - 1))
    }

    /// In place. `None` means "not now".
    ///
    /// # Safety
    /// The elements must lie in the region, be fewer than 2^31, and be left alone until the request has ended.
    pub unsafe fn sum(
        &self,
        region: Region,
        address: u64,
        count: usize,
        data_type: DataType,
    ) -> io::Result<Option<Request>> {
        let (table, region, data_type, mut request) =
            (self.collnet.table(), self.regions[region.0], data_type as c_int, null_mut());
        // SAFETY: each form is called in its versions, and the caller vouches for the elements.
        unsafe {
            match self.collnet.library.version {
                9.. => {
                    call!(table.iallreduce => iallreduce_v9(self.handle, address, address, count, data_type, SUM, region, region, &mut request))
                }
                _ => {
                    call!(table.iallreduce => iallreduce_v8(self.handle, address, address, count as c_int, data_type, SUM, region, region, &mut request))
                }
            }
        }?;
        Ok((!request.is_null()).then_some(Request(request)))
    }

    /// Makes a sum visible to the GPU. `None` means that it is.
    ///
    /// # Safety
    /// The bytes must lie in the region.
    pub unsafe fn flush(&self, region: Region, address: u64, bytes: usize) -> io::Result<Option<Request>> {
        let (region, mut request) = (self.regions[region.0], null_mut());
        // SAFETY: the caller vouches for the bytes.
        unsafe {
            call!(self.collnet.table() => iflush(self.handle, address, bytes as c_int, region, &mut request))
        }?;
        Ok((!request.is_null()).then_some(Request(request)))
    }

    /// # Safety
    /// The request must be this group's, and must not have ended before.
    pub unsafe fn has_ended(&self, request: &Request) -> io::Result<bool> {
        let mut done = 0;
        // SAFETY: the caller vouches for the request.
        unsafe { call!(self.collnet.table() => test(request.0, &mut done, &mut 0)) }.map(|()| done != 0)
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        let table = self.collnet.table();
        // SAFETY: the regions and the group are open.
        unsafe {
            self.regions.iter().for_each(|&region| _ = call!(table => deregMr(self.handle, region)));
            _ = call!(table => closeColl(self.handle));
        }
    }
}
