//! Detection through the real hwloc, which is told to see a made-up machine. Without the library it shows as ignored.

use allfold_topology::{Kind, Local};
use libtest_mimic::{Arguments, Trial};

/// Two NUMA nodes, with a GPU below the second and another in no known place.
fn machine() -> String {
    let sets =
        |set| format!(r#"cpuset="{set}" complete_cpuset="{set}" nodeset="{set}" complete_nodeset="{set}""#);
    let gpu = |bus| {
        format!(
            r#"<object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="eeee:[{bus}-{bus}]">
<object type="PCIDev" pci_busid="eeee:{bus}:00.0" pci_type="0302 [10de:2330] [0000:0000] a1"/></object>"#
        )
    };
    let package = |index: u32, devices: &str| {
        let place = format!(r#"os_index="{index}" {}"#, sets(format!("{:#x}", 1 << index)));
        format!(
            r#"<object type="Package" {place}><object type="NUMANode" {place}/><object type="PU" {place}/>{devices}</object>"#
        )
    };
    let inside = [package(0, ""), package(1, &gpu("01")), gpu("02")].concat();
    format!(
        "<?xml version=\"1.0\"?>\n<topology version=\"2.0\">\n<object type=\"Machine\" os_index=\"0\" {}>{inside}</object>\n</topology>\n",
        sets("0x3".into())
    )
}

fn main() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, machine()).unwrap();
    // SAFETY: no other thread runs yet, and the library's initialisers are harmless.
    let is_installed = unsafe {
        std::env::set_var("HWLOC_XMLFILE", file.path());
        libloading::Library::new("libhwloc.so.15").is_ok()
    };
    let test = || {
        let local = Local::from_environment(false)?;
        let machine = local.machine();
        let above = |bus_id: &str| {
            let slot = machine.nodes.iter().find(|node| node.bus_id == bus_id.parse().ok())?;
            Some(machine.nodes[slot.parent?].kind.clone())
        };
        assert_eq!(["eeee:01:00.0", "eeee:02:00.0"].map(above), [1, -1].map(|numa| Some(Kind::Cpu { numa })));
        assert_eq!(machine.gpus(), [], "only NVML says which GPUs may be used");
        Ok(())
    };
    let trial = Trial::test("hwloc_decides_where_devices_lie", test).with_ignored_flag(!is_installed);
    let conclusion = libtest_mimic::run(&Arguments::from_args(), vec![trial]);
    drop(file);
    conclusion.exit()
}
