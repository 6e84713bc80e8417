//! Real machines, from the files in `ALLFOLD_REFERENCE_DATA`. Without that they show as ignored.

mod common;

use std::path::{Path, PathBuf};

use allfold_topology::Machine;
use common::{check_rings, uplinks};
use libtest_mimic::{Arguments, Trial};

/// Each file's GPUs, and what its rings must carry together: all of a GPU's NVLinks, or else its slowest link.
const FILES: [(&str, usize, f64); 10] = [
    ("alibaba-8xa100-bond.nccl", 8, 12.0 * 25.0),
    ("aws-p4d-8xa100-efa.nccl", 0, 0.0),
    ("aws-p5-8xh100-efa.nccl", 0, 0.0),
    ("azure-ncv4-4xa100-pcie.nccl", 4, 15.75),
    ("azure-ndv5-8xh100.nccl", 0, 0.0),
    ("dgx1-v100-cubemesh.nccl", 8, 6.0 * 25.0),
    ("dgx2-16xv100.hwloc", 16, 6.0 * 25.0),
    ("modal-8xb200-vm.nccl", 8, 18.0 * 50.0),
    ("pcie-8xrtx3090.nccl", 8, 16.0),
    ("power8-4xp100.hwloc", 4, 16.0),
];

fn loads(path: &Path, gpus: usize, speed: f64) {
    let machine = Machine::load(path).unwrap();
    assert_eq!((machine.gpus().len(), check_rings(&machine)), (gpus, speed));
    assert_eq!(Machine::parse(&machine.to_xml()).unwrap(), machine);
    let text = std::fs::read_to_string(path).unwrap();
    for other in
        [text.replace('\n', "\r\n"), text.replace(">\n", "> <!-- <gpu/> -->\n\n\t"), text.replace('\n', " ")]
    {
        assert_eq!(Machine::parse(&other).unwrap(), machine);
    }
}

/// As a virtual machine shows its devices: all on one CPU, with no switch.
fn fills(path: &Path, gpus: [&str; 8], nics: &[&str], expected: [usize; 8]) {
    let gpus = gpus.map(|id| format!(r#"<pci busid="{id}"><gpu sm="90"/></pci>"#)).concat();
    let nic =
        |(at, id)| format!(r#"<pci busid="{id}"><nic><net name="nic{at}" speed="400000"/></nic></pci>"#);
    let nics: String = nics.iter().enumerate().rev().map(nic).collect();
    let mut machine = Machine::load(path).unwrap();
    machine
        .merge(&Machine::parse(&format!(r#"<system><cpu numaid="0">{nics}{gpus}</cpu></system>"#)).unwrap());
    assert_eq!(uplinks(&machine), expected.map(|at| format!("nic{at}")));
}

fn main() {
    let folder = std::env::var_os("ALLFOLD_REFERENCE_DATA").map(PathBuf::from);
    let trial = |title: &str, name: &str, test: Box<dyn FnOnce(&Path) + Send>| {
        let path = folder.clone().unwrap_or_default().join(format!("topologies/{name}.xml"));
        let run = move || {
            test(&path);
            Ok(())
        };
        Trial::test(format!("{title}::{name}"), run).with_ignored_flag(folder.is_none())
    };
    let mut trials: Vec<_> = FILES
        .map(|(name, gpus, speed)| trial("loads", name, Box::new(move |it| loads(it, gpus, speed))))
        .into();

    let p4d = |path: &Path| {
        let slots = |device| ["10", "20", "90", "a0"].map(|bus| format!("0000:{bus}:{device}.0"));
        let (gpus, nics) = ([slots("1c"), slots("1d")].concat(), slots("1b"));
        let gpus = std::array::from_fn(|at| gpus[at].as_str());
        fills(path, gpus, &nics.each_ref().map(String::as_str), [0, 0, 1, 1, 2, 2, 3, 3]);
    };
    let ndv5 = |path: &Path| {
        let gpus = ["1", "2", "3", "8", "9", "a", "b", "c"].map(|domain| format!("{domain}:00:00.0"));
        let nics = [1, 2, 3, 4, 5, 6, 7, 8].map(|domain| format!("010{domain}:00:00.0"));
        fills(
            path,
            gpus.each_ref().map(String::as_str),
            &nics.each_ref().map(String::as_str),
            [0, 1, 2, 3, 4, 5, 6, 7],
        );
    };
    trials.push(trial("fills", "aws-p4d-8xa100-efa.nccl", Box::new(p4d)));
    trials.push(trial("fills", "azure-ndv5-8xh100.nccl", Box::new(ndv5)));
    libtest_mimic::run(&Arguments::from_args(), trials).exit()
}
