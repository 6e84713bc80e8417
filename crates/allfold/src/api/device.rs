//! What NCCL's device API needs of a communicator. It may change in any release.

use super::communicator::Communicator;
use crate::error::{Result, ensure};
use crate::registry::window::{MULTICAST_UNIT, Window};

/// All that the program's kernels use, beside its windows.
pub struct DeviceResources {
    /// Of zeros, for barriers and the like.
    pub window: Window<u8>,
    /// The address of the table of windows.
    pub table: u64,
    /// That of a word that is not 0 once the rank is aborted or revoked.
    pub abort_flag: u64,
}

#[doc(hidden)]
impl Communicator {
    /// Without GIN, that needs GPUs that all map each other's memory.
    pub fn has_device_api(&self) -> bool {
        self.0.identity.context.is_some() && self.maps_windows()
    }

    /// That of the runs of successive ranks which do so.
    pub fn lsa_size(&self) -> usize {
        self.0.registry.windows.team().map_or(1, |team| team.lsa_size())
    }

    /// What a window's [multicast offset](Window::multicast_offset) is added to, if windows can have one.
    pub fn multicast_base(&self) -> Option<u64> {
        self.0.registry.windows.multicast_base()
    }

    /// Every rank must do this, in one order with its windows. The result waits for the others.
    pub fn prepare_device_resources(
        &self,
        bytes: usize,
    ) -> Result<impl FnOnce() -> Result<DeviceResources> + use<>> {
        ensure!(
            self.has_device_api(),
            Usage,
            "the device API needs all ranks on GPUs of one host or NVLink domain, with P2P between them"
        );
        let (registration, comm) = (self.registration(0..0)?, self.0.clone());
        Ok(move || {
            let window = registration.allocate(bytes.max(1))?;
            let (table, abort_flag) =
                (comm.registry.windows.open_to_kernels()?, comm.runner.release_address());
            Ok(DeviceResources { window, table, abort_flag: abort_flag.expect("the rank has a GPU") })
        })
    }
}

impl<T> Window<T> {
    /// `None` if it has no multicast addresses.
    #[doc(hidden)]
    pub fn multicast_offset(&self) -> Option<u64> {
        self.description().map(|words| (words[3] >> 32) * MULTICAST_UNIT).filter(|&offset| offset != 0)
    }
}
