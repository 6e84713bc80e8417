//! What a rank learns of its machine at init.

use allfold_cuda::Context;
use allfold_topology::{Distance, Kind, Local, Machine, Peer};

use crate::error::Result;

pub struct LocalTopology {
    local: Local,
    /// Of the rank's GPU.
    uuid: Option<[u8; 16]>,
}

impl LocalTopology {
    pub fn take(context: Option<Context>) -> Result<Self> {
        let local = Local::for_init(context.is_some());
        Ok(Self { local, uuid: context.map(|context| context.device().uuid()).transpose()? })
    }

    /// A dump is an aid, so init goes on without it.
    pub fn dump(&self) {
        self.local.dump().unwrap_or_else(|error| log::warn!("{error}"));
    }

    fn gpu(&self) -> Option<usize> {
        self.local.gpu(self.uuid?)
    }

    /// The machine, and the node of each of these GPUs, if the rank can see them all.
    pub fn locate(&self, uuids: &[[u8; 16]]) -> Option<(&Machine, Vec<usize>)> {
        let nodes = uuids.iter().map(|&uuid| self.local.gpu(uuid)).collect::<Option<_>>()?;
        Some((self.local.machine(), nodes))
    }

    /// Of all NVLinks of the rank's GPU. A virtual machine may hide them, but NVML then still says that they lead to one of the `peers`.
    pub fn nvlink_speed(&self, mut peers: impl Iterator<Item = [u8; 16]>) -> Option<f64> {
        let (own, speed) = (self.uuid?, self.local.machine().nvlink_speed(self.gpu()?));
        (speed > 0.0 || !peers.any(|it| it != own && allfold_cuda::p2p_status(own, it).has_nvlink))
            .then_some(speed)
    }

    /// Whether C2C joins the rank's GPU to its CPU. Before Hopper such a link is POWER's NVLink.
    pub fn has_c2c(&self) -> bool {
        self.gpu().is_some_and(|gpu| {
            let machine = self.local.machine();
            machine.nvlink(gpu, Peer::Cpu).is_some()
                && matches!(machine.nodes[gpu].kind, Kind::Gpu { sm: Some(90..) })
        })
    }

    /// As many such machines on one NVSwitch fabric as have so many GPUs, if this one is seen to have the switches.
    pub fn repeated(&self, gpus: usize) -> Option<Machine> {
        let machine = self.local.machine();
        machine.has_nvswitch().then(|| machine.repeat(gpus.div_ceil(machine.gpus().len())))
    }

    /// Of these RDMA devices, those that the rank should use, best first, with their distances from its GPU.
    /// With no GPU, or none of them in the machine's description, that is all of them.
    pub fn nearest_nics(&self, among: &[String]) -> Vec<(String, Distance)> {
        let share = self.gpu().and_then(|gpu| {
            let machine = self.local.machine();
            let named = |nic| among.iter().find(|name| machine.find_nic(name) == Some(nic));
            // The machine's order, and not the caller's, keeps rails aligned.
            let nics: Vec<_> = machine.nics().into_iter().filter(|&nic| named(nic).is_some()).collect();
            let (_, share) =
                machine.gpus().into_iter().zip(machine.share_nics(&nics)).find(|it| it.0 == gpu)?;
            share.iter().map(|it| Some((named(it.nic)?.clone(), it.distance))).collect::<Option<Vec<_>>>()
        });
        let all = || among.iter().map(|name| (name.clone(), Distance::Cpu)).collect();
        share.filter(|share| !share.is_empty()).unwrap_or_else(all)
    }

    /// The CPUs of the NUMA node nearest an RDMA device or network interface, or else nearest the rank's GPU.
    /// `None` if that is not known, or the machine has one node.
    pub fn cpus_near(&self, nic: Option<&str>) -> Option<Vec<usize>> {
        self.local.cpus_near(nic.and_then(|nic| self.local.nic(nic)).or_else(|| self.gpu())?)
    }
}
