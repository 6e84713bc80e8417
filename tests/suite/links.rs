//! Which transport each pair of ranks gets, and what the user is told.

use std::ffi::c_void;

use allfold_harness::Operation;
use anyhow::{Context, Result, ensure};
use emulator::{Link, Machine};

use crate::catalogue::{Catalogue, SHARED_MEMORY, apart, two_processes_of};
use crate::ok;
use crate::scenario::{On, Variable, one_thread, processes};
use crate::world::{LIBRARY, Member, Team, World, set};

const NO_SHARED_MEMORY: Variable = ("NCCL_SHM_DISABLE", "1");
const NO_VIRTUAL_MEMORY: Variable = ("NCCL_CUMEM_ENABLE", "0");

impl Catalogue {
    pub fn for_links_of_gpus(&mut self) {
        for variables in [&[][..], &[NO_VIRTUAL_MEMORY]] {
            for start in [processes(3), apart(3)] {
                self.add("links_outlive_their_owner", start, outlive_their_owner).with(variables);
            }
        }
        self.add("transport", two_processes_of(2), are_as_asked_and_leave_nothing).with(&[NO_VIRTUAL_MEMORY]);
        self.add("links_by_level", processes(2), World::connect_and_check)
            .with(&[("NCCL_P2P_LEVEL", "LOC")])
            .logs("rank 0 of 2 reaches 0 peers by P2P and 1 by shared memory");
        self.add("links_without_shared_memory", processes(2), World::connect_and_check)
            .with(&[NO_SHARED_MEMORY])
            .logs("rank 0 of 2 reaches 1 peers by P2P and 0 by shared memory");
        self.add("allocated_memory_serves_nics", one_thread(1), allocated_memory_serves_nics);
    }

    pub fn for_links_without_shared_memory(&mut self) {
        let no_p2p = if matches!(self.on, On::Host) { &[][..] } else { &[SHARED_MEMORY] };
        for start in [processes(3), one_thread(2)] {
            self.add("links_without_shared_memory", start, use_the_network)
                .with(&[NO_SHARED_MEMORY, ("NCCL_IB_DISABLE", "1")])
                .with(no_p2p)
                .logs("by TCP on lo");
        }
    }

    pub fn for_links_of_machines(&mut self) {
        self.on = On::Emulated("pcie_tree", Machine::new(5, |_, _| Link::Pcie));
        for (level, words) in [
            ("NVL", "rank 0 of 5 reaches 0 peers by P2P"),
            ("PIX", "rank 0 of 5 reaches 1 peers by P2P"),
            ("", "rank 0 of 5 reaches 2 peers by P2P"),
            ("near", "rank 0 of 5 reaches 2 peers by P2P"),
            ("PHB", "rank 0 of 5 reaches 3 peers by P2P"),
            ("9", "rank 0 of 5 reaches 4 peers by P2P"),
        ] {
            self.add("links_by_level", one_thread(5), in_a_tree)
                .with(&[("NCCL_P2P_LEVEL", level)])
                .logs(words);
        }

        // Only the test of the links shows that ranks 0 and 3 need the network.
        let link = |a, b| if (a, b) == (3, 0) { Link::Lost } else { Link::NvLink };
        self.on = On::Emulated("one_of_four_lost", Machine::new(4, link));
        self.add("links_without_shared_memory", processes(4), use_the_network)
            .with(&[NO_SHARED_MEMORY, ("NCCL_IB_DISABLE", "1"), ("NCCL_P2P_LEVEL", "SYS")])
            .logs("ranks 0-3 use the network in place of P2P: the driver offers it")
            .logs("rank 0 of 4 reaches 2 peers by P2P and 0 by shared memory");

        let pair = Machine::new(2, |_, _| Link::NvLink);
        for (name, architectures) in
            [("sm_80_and_86", [80, 86]), ("sm_80_and_90", [80, 90]), ("sm_80", [80, 80])]
        {
            let mut machine = pair.clone();
            machine.architectures = architectures.into();
            self.on = On::Emulated(name, machine);
            self.add("links", processes(2), are_as_the_machine_allows);
        }
        let mut machine = pair.clone();
        (machine.architectures, machine.imex) = (vec![90, 100], true);
        self.on = On::Emulated("sm_90_and_100_with_imex", machine);
        self.add("links", processes(2), are_as_the_machine_allows);
        self.add("allocated_memory_serves_nics", one_thread(1), allocated_memory_serves_nics);

        let mut machine = pair;
        machine.virtual_memory = false;
        self.on = On::Emulated("no_virtual_memory", machine);
        self.add("links_outlive_their_owner", apart(2), outlive_their_owner);
    }
}

/// P2P is used wherever it works, LL128 only if all of it is NVLink between like GPUs, and each loss gets one warning.
pub fn are_as_the_machine_allows(world: &mut World) -> Result<()> {
    let machine = Machine::of_process().context("an emulated machine")?;
    let (ranks, log) =
        (world.ranks, std::env::temp_dir().join(format!("allfold-{}.log", std::process::id())));
    let processes = world.worker.bootstrap.all_gather(std::process::id())?;
    let (index, each) = (world.worker.index, world.own.len());
    let leads_process = index == 0 || processes[index - 1] != processes[index];
    if leads_process {
        // SAFETY: the process's other workers are at the barrier, and the library has not been called.
        unsafe {
            std::env::set_var("NCCL_DEBUG", "INFO");
            std::env::set_var("NCCL_DEBUG_FILE", &log);
            std::env::set_var("NCCL_PROTO", "LL128");
        }
    }
    world.worker.barrier()?;
    let team = world.connect()?;
    let text = std::fs::read_to_string(&log)?;
    world.worker.barrier()?;
    leads_process.then(|| std::fs::remove_file(&log)).transpose()?;

    let failure = |a: usize, b: usize| match [machine.link(a, b), machine.link(b, a)] {
        _ if !machine.ipc && processes[a / each] != processes[b / each] => Some("operation not permitted"),
        [Link::None | Link::Unsupported, _] | [_, Link::Unsupported] => Some("NVML says"),
        [Link::Unreadable, _] | [_, Link::Unreadable] => Some("a test read"),
        [Link::Lost, _] | [_, Link::Lost] => Some("a test write did not arrive"),
        _ => None,
    };
    for rank in world.own.clone() {
        let shared = (0..ranks).flat_map(|peer| failure(rank, peer)).count();
        let line =
            format!("rank {rank} of {ranks} reaches {} peers by P2P and {shared} by", ranks - 1 - shared);
        assert!(text.contains(&line), "expected {line:?} in {text}");
        assert!(text.contains(&format!("rank {rank} is ready after ")), "{text}");
    }

    let pairs = || (0..ranks).flat_map(|a| (a + 1..ranks).map(move |b| (a, b)));
    let first_failure = pairs().find_map(|(a, b)| Some([format!("ranks {a}-{b}"), failure(a, b)?.into()]));
    let all_nvlink = first_failure.is_none() && pairs().all(|(a, b)| machine.link(a, b) == Link::NvLink);
    let gpus = &machine.architectures;
    let are_alike = gpus.iter().all(|&it| it == gpus[0]) || gpus.iter().all(|&it| it >= 90);
    let unmet = (!all_nvlink || !are_alike).then(|| ["NCCL_PROTO=LL128".into(), "cannot be met".into()]);
    let expected: Vec<_> =
        first_failure.into_iter().chain(unmet).filter(|_| processes[index] == processes[0]).collect();
    let warnings: Vec<_> = text.lines().filter(|line| line.contains(" WARN ")).collect();
    assert_eq!(warnings.len(), expected.len(), "{warnings:#?}");
    for (warning, words) in warnings.iter().zip(expected) {
        assert!(words.iter().all(|words| warning.contains(words)), "expected {words:?} in {warning:?}");
    }
    world.check_all_reduce(&team)?;
    team.destroy()
}

/// From GPU 0, the others lie beyond one switch, several switches, the CPU, and two CPUs.
fn in_a_tree(world: &mut World) -> Result<()> {
    // Over PCIe a ring may be chosen.
    world.rank_order = false;
    let pci = |bus: &str, inside: &str| format!(r#"<pci busid="eeee:{bus}:00.0">{inside}</pci>"#);
    let gpus = ["01", "02", "03", "04", "05"].map(|bus| pci(bus, ""));
    let switches = pci("a0", &[pci("a1", &gpus[..2].concat()), pci("a2", &gpus[2])].concat());
    let cpus = format!(r#"<cpu numaid="0">{switches}{}</cpu><cpu numaid="1">{}</cpu>"#, gpus[3], gpus[4]);
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, format!(r#"<system version="1">{cpus}</system>"#))?;
    set("NCCL_TOPO_FILE", &file.path().to_string_lossy());
    world.connect_and_check()
}

fn use_the_network(world: &mut World) -> Result<()> {
    world.rank_order = false;
    let team = world.connect()?;
    world.check_all_reduce(&team)?;
    world.check(&team, &[team.case(Operation::Shift(1), 5000)])?;
    assert!(!is_mapped("/memfd:allfold-inboxes")?, "some ranks use shared memory");
    team.destroy()
}

/// Rank 0 sends and leaves. Only then does rank 1 receive, which stores a credit into the inbox that rank 0 had. The
/// next communicator starts while the others still have that mapped.
fn outlive_their_owner(world: &mut World) -> Result<()> {
    let mut old = Some(world.connect()?);
    let Member { comm, rank, site, .. } = old.as_ref().context("a team")?.members[0].clone();
    let (buffer, message) = (site.allocate(64)?, [7; 64]);
    site.write(&buffer, 0, &if rank == 0 { message } else { [0; 64] })?;
    if rank == 0 {
        ok!(ncclSend(buffer.at(0).cast(), 64, 0, 1, comm, site.stream()));
        old.take().map(Team::destroy).transpose()?;
    }
    world.worker.barrier()?;
    if rank == 1 {
        ok!(ncclRecv(buffer.at(0).cast(), 64, 0, 0, comm, site.stream()));
        ensure!(site.read(&buffer, 0, 64)? == message, "the message is wrong");
    }
    let team = world.connect()?;
    world.check_all_reduce(&team)?;
    assert!(!is_mapped("/memfd:allfold-inboxes")?, "some ranks use shared memory");
    old.map(Team::destroy).transpose()?;
    world.worker.barrier()?;
    team.destroy()?;

    // Whatever had to be kept for a slower peer is freed with a later communicator.
    if world.is_slow {
        world.worker.barrier()?;
        let free = || anyhow::Ok(site.context().context("a GPU")?.free_memory()?);
        let before = free()?;
        for _ in 0..3 {
            world.connect()?.destroy()?;
        }
        let team = world.connect()?;
        let mut own = 0;
        ok!(ncclCommMemStats(team.members[0].comm, 3, &raw mut own));
        ensure!(free()? + 2 * own as usize >= before, "inboxes pile up");
        team.destroy()?;
    }
    Ok(())
}

/// Other libraries register such memory with their NICs, and export it to other hosts.
fn allocated_memory_serves_nics(world: &mut World) -> Result<()> {
    type Ask<Key> = unsafe extern "C" fn(*mut c_void, u32, Key) -> u32;
    const FABRIC: u64 = 8;
    let (buffer, context) = (LIBRARY.allocate(1000)?, world.sites[0].context().context("a GPU")?);
    let (mut is_supported, mut serves_rdma, mut handle_kinds) = (0, 0u64, 0u64);
    // SAFETY: the driver is loaded already, the signatures are those of cuda.h, and each place holds its attribute.
    let codes = unsafe {
        let driver = libloading::Library::new("libcuda.so.1")?;
        let of_device = driver.get::<Ask<i32>>(b"cuDeviceGetAttribute")?;
        let of_pointer = driver.get::<Ask<*mut u8>>(b"cuPointerGetAttribute")?;
        [
            of_device((&raw mut is_supported).cast(), 110, context.device().ordinal() as i32),
            of_pointer((&raw mut serves_rdma).cast(), 15, buffer.at(0)),
            of_pointer((&raw mut handle_kinds).cast(), 14, buffer.at(0)),
        ]
    };
    assert_eq!(codes, [0; 3]);
    ensure!(serves_rdma != 0 || is_supported == 0i32, "no NIC can register the memory");
    ensure!(handle_kinds & 1 != 0, "the memory has no descriptor");
    if let Some(machine) = Machine::of_process() {
        assert_eq!(handle_kinds & FABRIC != 0, machine.imex);
    }
    Ok(())
}

pub fn is_mapped(name: &str) -> Result<bool> {
    Ok(std::fs::read_to_string("/proc/self/maps")?.contains(name))
}

pub fn are_as_asked_and_leave_nothing(world: &mut World) -> Result<()> {
    let team = world.connect()?;
    world.check_all_reduce(&team)?;
    assert_eq!(
        is_mapped("/memfd:allfold-inboxes")?,
        world.sites[0].context().is_none() || std::env::var_os("NCCL_P2P_DISABLE").is_some()
    );
    team.destroy()?;
    let descriptors =
        std::fs::read_dir("/proc/self/fd")?.flatten().flat_map(|entry| entry.path().read_link());
    assert_eq!(descriptors.filter(|target| target.to_string_lossy().contains("memfd:allfold")).count(), 0);
    assert!(!is_mapped("/memfd:allfold")?);
    Ok(())
}
