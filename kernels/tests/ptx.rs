//! Checks the PTX from which the machine code is made. One GPU cannot tell device scope from system scope.

#[path = "../nvcc.rs"]
mod nvcc;

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use allfold_kernels::{
    ARCHITECTURES, ELEMENT_UNITS, Kind, MULTICASTS, NORMS, PTX_ARCHITECTURE, SERVICES, UNITS,
};

/// What cuda/device/access.cuh puts before an access to memory that crosses ranks.
const MARK: &str = "/* peer */";

/// Whatever the build is for, these are compiled too. Between them they have every line that depends on the architecture.
const LATEST: [(&str, u32); 4] = [("e4m3", 90), ("bf16", 100), ("multicast", 100), ("service", 90)];

fn compiler() -> &'static Path {
    Path::new(option_env!("NVCC").unwrap_or_else(|| panic!("the build has no kernels: run ci/setup")))
}

/// The architecture and the text of each unit's PTX.
static PTX: LazyLock<Vec<(u32, String)>> = LazyLock::new(|| {
    let read = |folder: &str, unit, architecture| {
        let file = nvcc::output(Path::new(folder), unit, architecture, "ptx");
        (architecture, std::fs::read_to_string(file).unwrap())
    };
    let compile = |(unit, architecture)| {
        let folder = env!("CARGO_TARGET_TMPDIR");
        nvcc::compile(compiler(), Path::new(folder), unit, architecture, true);
        read(folder, unit, architecture)
    };
    let architectures = BTreeSet::from_iter(ARCHITECTURES.iter().copied().chain(PTX_ARCHITECTURE));
    let built =
        architectures.iter().flat_map(|&it| UNITS.iter().map(move |unit| read(env!("OUT_DIR"), unit, it)));
    std::thread::scope(|scope| {
        let missing = LATEST.into_iter().filter(|it| !architectures.contains(&it.1));
        let threads: Vec<_> = missing.map(|it| scope.spawn(move || compile(it))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).chain(built).collect()
    })
});

struct Kernel {
    name: &'static str,
    architecture: u32,
    text: &'static str,
    /// The functions of its unit, which are all defined before the first kernel.
    functions: &'static str,
}

fn kernels() -> impl Iterator<Item = Kernel> {
    PTX.iter().flat_map(|&(architecture, ref ptx)| {
        let mut parts = ptx.split(".entry allfold_");
        let functions = parts.next().unwrap();
        parts.map(move |text| Kernel { name: text.split('(').next().unwrap(), architecture, text, functions })
    })
}

/// The instructions, by their dotted names, each with whether it is marked.
fn instructions(ptx: &str) -> BTreeSet<(&str, bool)> {
    let lines = ptx.lines().flat_map(|line| line.split("//").next()).flat_map(|line| line.split(';'));
    let is_name = |word: &&str| word.starts_with(|first: char| first.is_ascii_lowercase()) && *word != "peer";
    lines.flat_map(|text| Some((text.split_whitespace().find(is_name)?, text.contains(MARK)))).collect()
}

/// With those that they call. A function is defined before its callers.
fn callees(kernel: &Kernel) -> impl Iterator<Item = &'static str> {
    let mut found = vec![kernel.text];
    for function in Vec::from_iter(kernel.functions.split("\n.func").skip(1)).into_iter().rev() {
        let name = function.split([' ', '(']).find(|word| word.starts_with("_Z")).unwrap();
        found.extend(found.iter().any(|caller| caller.contains(name)).then_some(function));
    }
    found.into_iter().skip(1)
}

fn faults(ptx: &str) -> Vec<String> {
    let fault = |(name, marked): (&str, bool)| {
        let has = |words: &[&str]| name.split('.').any(|part| words.contains(&part));
        let synchronises =
            has(&["relaxed", "acquire", "release", "acq_rel", "volatile", "fence", "membar", "atom"])
                || name.starts_with("red.");
        if has(&["nc", "ldu", "tex"]) {
            Some(format!("{name} is a non-coherent load"))
        } else if (marked || synchronises) && !has(&["sys", "alias"]) {
            Some(format!("{name} is not system scope"))
        } else {
            None
        }
    };
    instructions(ptx).into_iter().flat_map(fault).collect()
}

/// So the test of the entries' plans, in crates/exec, misses none.
#[test]
fn the_compiled_kernels_are_those_that_are_listed() {
    let listed = ELEMENT_UNITS.iter().flat_map(|unit| Kind::ALL.map(|kind| kind.entry(unit)));
    let listed: BTreeSet<_> = listed
        .chain([&SERVICES[..], &MULTICASTS, &NORMS].concat().iter().map(|name| format!("allfold_{name}")))
        .collect();
    assert_eq!(kernels().map(|it| format!("allfold_{}", it.name)).collect::<BTreeSet<_>>(), listed);
}

#[test]
fn what_crosses_ranks_is_system_scope_and_no_load_is_non_coherent() {
    PTX.iter().for_each(|(_, ptx)| assert_eq!(faults(ptx), [""; 0]));
}

#[test]
fn every_kernel_has_the_accesses_that_its_protocols_need() {
    let (acquire, release) = ("ld.acquire.sys.global.u64", "st.release.sys.global.u64");
    let (load, store) = ("ld.relaxed.sys.global.v2.u64", "st.relaxed.sys.global.v2.u64");
    let (look, word) = ("ld.relaxed.sys.global.u64", "st.relaxed.sys.global.u64");
    let (fence, release_fence) = ("fence.sc.sys", "fence.acq_rel.sys");
    for kernel @ Kernel { name, .. } in kernels() {
        let needed: &[_] = match name {
            "upload" | "ring_bytes" => &[],
            "probe" => &[store],
            "claim" => &[look],
            "gate" => &[acquire, look, word, store, release, fence],
            "multicast_probe" => &[release_fence],
            _ if ["all_pairs_", "series_", "ring_", "norm_"].iter().any(|it| name.starts_with(it)) => {
                &[acquire, load, word, store]
            }
            _ => &[acquire, load, look, word, store, release, fence, release_fence],
        };
        let all = callees(&kernel).flat_map(instructions).chain(instructions(kernel.text));
        let marked =
            all.filter(|&(name, marked)| marked && !name.starts_with("multimem")).map(|(name, _)| name);
        assert_eq!(marked.collect::<BTreeSet<_>>(), needed.iter().copied().collect(), "in {name}");
    }
}

/// `griddepcontrol.wait` shows the stream's earlier writes to this grid only, so a peer may read a buffer only if its offer is a release.
#[test]
fn an_offer_is_released_and_acquired() {
    let (file, mut compiler) =
        (Path::new(env!("CARGO_TARGET_TMPDIR")).join("offers.ptx"), Command::new(compiler()));
    nvcc::run(compiler.args(["-std=c++17", "--ptx", "-arch=compute_90", "tests/offers.cu", "-o"]).arg(&file));
    let ptx = std::fs::read_to_string(file).unwrap();
    let accesses = |entry| {
        let text = ptx.split(".entry ").find(|it| it.starts_with(entry)).unwrap();
        Vec::from_iter(text.split(MARK).skip(1).flat_map(|it| it.split([' ', ';']).nth(1)))
    };
    let announces = accesses("announce");
    let after_offer = announces.rsplit(|&it| it == "st.relaxed.sys.global.v2.u64").next().unwrap();
    assert!(
        after_offer.windows(2).any(|it| it == ["fence.acq_rel.sys", "st.relaxed.sys.global.u64"]),
        "{announces:?}"
    );
    assert_eq!(accesses("hear")[..2], ["ld.acquire.sys.global.u64", "ld.relaxed.sys.global.v2.u64"]);
}

/// The host lets a kernel start early if its PTX is for Hopper or later.
#[test]
fn from_hopper_on_no_kernel_overtakes_the_one_before_it() {
    assert!(kernels().any(|it| it.architecture == 90) && kernels().any(|it| it.architecture == 100));
    for Kernel { name, architecture, text, .. } in kernels().filter(|it| it.name != "ring_bytes") {
        assert_eq!(text.contains("griddepcontrol.wait"), architecture >= 90, "{name} for sm_{architecture}");
    }
}

#[test]
fn from_hopper_on_the_switch_sums_each_type_in_f32() {
    let multicasts = Vec::from_iter(kernels().filter(|it| it.name.starts_with("multicast_")));
    assert!(multicasts.iter().any(|it| it.architecture >= 90));
    for Kernel { name, architecture, text, .. } in multicasts {
        let sum = match name {
            "multicast_f16" => "add.acc::f32.v4.f16x2",
            "multicast_bf16" => "add.acc::f32.v4.bf16x2",
            _ => "add.v4.f32",
        };
        let has = [sum, "multimem.st.", "fence.proxy.alias"].map(|it| text.contains(it));
        assert_eq!(has, [architecture >= 90; 3], "{name} for sm_{architecture}");
    }
}

#[test]
fn from_ada_on_fp8_is_converted_in_hardware() {
    let of_e4m3 = Vec::from_iter(kernels().filter(|it| it.name.ends_with("e4m3")));
    assert!(of_e4m3.iter().any(|it| it.architecture >= 89));
    for Kernel { name, architecture, text, .. } in of_e4m3 {
        let has = ["cvt.rn.f16x2.e4m3x2", "cvt.rn.satfinite.e4m3x2.f32"].map(|it| text.contains(it));
        assert_eq!(has, [architecture >= 89; 2], "{name} for sm_{architecture}");
    }
}

#[test]
fn the_check_finds_each_kind_of_fault() {
    for line in [
        "\tld.global.nc.v2.u64 {%rd1, %rd2}, [%rd3];",
        "{ .reg .pred wanted; @wanted /* peer */ ld.global.cs.v2.u64 {%rd1, %rd2}, [%rd3]; }",
        "\t/* peer */ st.release.gpu.global.u64 [%rd1], %rd2;",
        "\t@%p1 st.volatile.global.u64 [%rd1], %rd2;",
        "\tmembar.gl;",
        "\tfence.acq_rel.gpu;",
        "\tatom.global.add.u32 %r1, [%rd1], 1;",
    ] {
        assert_eq!(faults(line).len(), 1, "{line}");
    }
}
