//! One of a plugin's connections. It carries messages one way, in order.

use std::ffi::c_int;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::Net;
use super::abi::{Address, Handle};
use crate::call;

pub(super) const HOST: c_int = 1;
pub(super) const GPU: c_int = 2;
pub(super) const DMABUF: c_int = 4;

/// The memory from which a link sends, or into which it receives.
#[derive(Clone, Copy)]
pub struct Memory<'a> {
    pub address: u64,
    pub bytes: usize,
    pub is_on_gpu: bool,
    /// With the place of `address` in it.
    pub dmabuf: Option<(BorrowedFd<'a>, u64)>,
}

/// It counts against its device's limit on connections.
struct Permit {
    net: Arc<Net>,
    device: usize,
}

impl Permit {
    fn take(net: &Arc<Net>, device: usize) -> io::Result<Self> {
        let (permit, device) = (Self { net: net.clone(), device }, &net.devices[device]);
        if device.connections.fetch_add(1, Ordering::Relaxed) >= device.max_connections {
            let most = device.max_connections;
            return Err(io::Error::other(format!(
                "the plugin allows {most} connections on {}: lower NCCL_MAX_CTAS",
                device.name
            )));
        }
        Ok(permit)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.net.devices[self.device].connections.fetch_sub(1, Ordering::Relaxed);
    }
}

/// A link in the making.
pub struct Opening {
    permit: Option<Permit>,
    net: Arc<Net>,
    /// A plugin may keep its state in here between calls, so it stays in one place, aligned.
    address: Box<[u64; 16]>,
    /// Null at the end that sends.
    listener: Handle,
}

impl Opening {
    /// The end that receives, and the address for the other.
    pub fn listen(net: &Arc<Net>, device: usize) -> io::Result<(Self, Address)> {
        let mut opening = Self::connect(net, device, &[0; 128])?;
        let (address, mut listener, table) = (opening.address(), null_mut(), net.table());
        // SAFETY: each form is called in its versions, and the address has its full size.
        unsafe {
            match net.library.version {
                11.. => {
                    call!(table.listen => listen_v11(net.context, device as c_int, address, &mut listener))
                }
                _ => call!(table.listen => listen_v6(device as c_int, address, &mut listener)),
            }?;
            opening.listener = listener;
            Ok((opening, *address))
        }
    }

    /// The end that sends.
    pub fn connect(net: &Arc<Net>, device: usize, address: &Address) -> io::Result<Self> {
        let address = Box::new(std::array::from_fn(|at| u64::from_ne_bytes(address.as_chunks().0[at])));
        Ok(Self { permit: Some(Permit::take(net, device)?), net: net.clone(), address, listener: null_mut() })
    }

    fn address(&mut self) -> *mut Address {
        self.address.as_mut_ptr().cast()
    }

    /// Gives the link, once it is there, with the memory registered.
    ///
    /// # Safety
    /// The memory must outlive the link.
    pub unsafe fn poll(&mut self, memory: Memory) -> io::Result<Option<Link>> {
        let (address, sends) = (self.address(), self.listener.is_null());
        let Some(Permit { net, device }) = &self.permit else { return Ok(None) };
        let (table, device, mut handle, mut offload) =
            (net.table(), *device as c_int, null_mut(), null_mut());
        let version = net.library.version;
        // SAFETY: each form is called in its versions. With a null place for offload, none is asked for.
        unsafe {
            match version {
                6 if !sends => call!(table.accept => accept_v6(self.listener, &mut handle)),
                _ if !sends => call!(table.accept => accept_v7(self.listener, &mut handle, &mut offload)),
                6 => call!(table.connect => connect_v6(device, address, &mut handle)),
                11.. => {
                    call!(table.connect => connect_v11(net.context, device, address, &mut handle, &mut offload))
                }
                10 => {
                    call!(table.connect => connect_v10(device, net.config.get(), address, &mut handle, &mut offload))
                }
                _ => call!(table.connect => connect_v7(device, address, &mut handle, &mut offload)),
            }
        }?;
        let Some(permit) = self.permit.take_if(|_| !handle.is_null()) else { return Ok(None) };

        let (mut link, mut region) = (Link { permit, handle, region: None, sends }, null_mut());
        let (Memory { address, bytes, is_on_gpu, dmabuf }, table) = (memory, self.net.table());
        // SAFETY: the caller vouches for the memory.
        unsafe {
            match dmabuf {
                Some((file, at)) => {
                    call!(table => regMrDmaBuf(handle, address, bytes, GPU, at, file.as_raw_fd(), &mut region))
                }
                None => {
                    let kind = if is_on_gpu { GPU } else { HOST };
                    match version {
                        8.. => call!(table.regMr => regMr_v8(handle, address, bytes, kind, &mut region)),
                        _ => {
                            call!(table.regMr => regMr_v6(handle, address, bytes as c_int, kind, &mut region))
                        }
                    }
                }
            }
        }?;
        link.region = Some(region);
        Ok(Some(link))
    }
}

impl Drop for Opening {
    fn drop(&mut self) {
        if !self.listener.is_null() {
            // SAFETY: the listener is open.
            _ = unsafe { call!(self.net.table() => closeListen(self.listener)) };
        }
    }
}

pub struct Link {
    permit: Permit,
    handle: Handle,
    region: Option<Handle>,
    sends: bool,
}

/// A send, a receive or a flush that is under way.
pub struct Request(pub(super) Handle);

impl Link {
    /// Sends so many bytes, or receives at most so many. `None` means "not now".
    ///
    /// # Safety
    /// The bytes must lie in the link's memory, be fewer than 2 GiB, and be left alone until the request has ended.
    pub unsafe fn start(&self, mut address: u64, mut bytes: usize) -> io::Result<Option<Request>> {
        let (handle, mut region, net) = (self.handle, self.region.unwrap_or_default(), &self.permit.net);
        let (table, mut request) = (net.table(), null_mut());
        // SAFETY: each form is called in its versions, and the caller vouches for the bytes.
        unsafe {
            match (self.sends, net.library.version) {
                (true, 10..) => {
                    call!(table.isend => isend_v10(handle, address, bytes, 0, region, null_mut(), &mut request))
                }
                (true, 9) => call!(table.isend => isend_v9(handle, address, bytes, 0, region, &mut request)),
                (true, _) => {
                    call!(table.isend => isend_v6(handle, address, bytes as c_int, 0, region, &mut request))
                }
                (_, 10..) => {
                    call!(table.irecv => irecv_v10(handle, 1, &mut address, &mut bytes, &mut 0, &mut region, &mut null_mut(), &mut request))
                }
                (_, 9) => {
                    call!(table.irecv => irecv_v9(handle, 1, &mut address, &mut bytes, &mut 0, &mut region, &mut request))
                }
                _ => {
                    call!(table.irecv => irecv_v6(handle, 1, &mut address, &mut (bytes as c_int), &mut 0, &mut region, &mut request))
                }
            }
        }?;
        Ok((!request.is_null()).then_some(Request(request)))
    }

    /// Makes bytes that have been received visible to the GPU. `None` means that they are.
    ///
    /// # Safety
    /// The bytes must lie in the link's memory.
    pub unsafe fn flush(&self, mut address: u64, bytes: usize) -> io::Result<Option<Request>> {
        let (mut region, mut request) = (self.region.unwrap_or_default(), null_mut());
        // SAFETY: the caller vouches for the bytes.
        unsafe {
            call!(self.permit.net.table() => iflush(self.handle, 1, &mut address, &mut (bytes as c_int), &mut region, &mut request))
        }?;
        Ok((!request.is_null()).then_some(Request(request)))
    }

    /// Gives the bytes of a request that has ended.
    ///
    /// # Safety
    /// The request must be this link's, and must not have ended before.
    pub unsafe fn test(&self, request: &Request) -> io::Result<Option<usize>> {
        let (mut done, mut bytes) = (0, 0);
        // SAFETY: the caller vouches for the request.
        unsafe { call!(self.permit.net.table() => test(request.0, &mut done, &mut bytes)) }?;
        Ok((done != 0).then_some(bytes as usize))
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        let table = self.permit.net.table();
        // SAFETY: the region and the connection are open.
        unsafe {
            self.region.iter().for_each(|&region| _ = call!(table => deregMr(self.handle, region)));
            _ = if self.sends {
                call!(table => closeSend(self.handle))
            } else {
                call!(table => closeRecv(self.handle))
            };
        }
    }
}
