//! Which transport each pair of ranks gets, and what the user is told.

use anyhow::{Context, Result};
use emulator::{Link, Machine};

use crate::world::{Team, World};

/// P2P is used wherever it works, LL128 only if all of it is NVLink, and each loss gets one warning.
pub fn are_as_the_machine_allows(world: &mut World) -> Result<()> {
    let machine = Machine::of_process().context("an emulated machine")?;
    let (ranks, log) =
        (world.ranks, std::env::temp_dir().join(format!("allfold-{}.log", std::process::id())));
    let processes = world.worker.meeting.all_gather(std::process::id())?;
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
        [Link::None, _] => Some("peer access is not supported"),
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
    let unmet = (!all_nvlink).then(|| ["NCCL_PROTO=LL128".into(), "cannot be met".into()]);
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

/// Rank 0 frees its links, and its next ones get their address while the other ranks still have them mapped.
pub fn stay_on_the_gpu_at_a_used_address(world: &mut World) -> Result<()> {
    let mut old = Some(world.connect()?);
    old.take_if(|_| world.own.start == 0).map(Team::destroy).transpose()?;
    let team = world.connect()?;
    world.check_all_reduce(&team)?;
    assert!(!is_mapped("/memfd:allfold-inboxes")?, "some ranks use shared memory");
    old.into_iter().chain([team]).try_for_each(Team::destroy)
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
