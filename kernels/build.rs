//! Compiles the kernels: machine code for each GPU generation, and PTX for later ones.
//! It downloads nothing. With no CUDA compiler it takes the images that ci/package puts into the packaged crate. With
//! neither the images are empty, and the library serves host memory only.

mod nvcc;
#[path = "src/units.rs"]
mod units;

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

use nvcc::run;
use units::{ELEMENT_UNITS, UNITS};

/// Machine code from this generation on lies with the PTX, in an image that is packed twice as tightly. Drivers before
/// CUDA 12.4 cannot unpack that, and can run none of it anyway.
const FIRST_LATE: u32 = 100;

fn main() {
    println!("cargo::rerun-if-changed=cuda");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let images = || UNITS.iter().flat_map(|unit| image_names(unit));
    images().for_each(|name| std::fs::write(out.join(name), []).expect("OUT_DIR is writable"));

    let (version, machine_code, ptx) = match find_compiler() {
        _ if variable("ALLFOLD_CUDA_ARCHS").is_some_and(|list| list == "none") => (0, Vec::new(), None),
        Some(nvcc) => {
            let (architectures, assembles) = architectures(&nvcc);
            compile_all(&nvcc, &out, &architectures, assembles);
            let (ptx, machine_code) =
                (units::ptx_architecture(&architectures), if assembles { architectures } else { Vec::new() });
            UNITS.iter().for_each(|unit| pack(&nvcc, &out, unit, &machine_code, ptx));
            println!("cargo::rustc-env=NVCC={}", nvcc.display());
            (cuda_version(&nvcc), machine_code, Some(ptx))
        }
        None if Path::new("prebuilt").is_dir() => {
            let copy = |name| std::fs::copy(Path::new("prebuilt").join(&name), out.join(&name)).map(drop);
            return images().chain(["built.rs".into()]).try_for_each(copy).expect("a whole package");
        }
        None => {
            println!("cargo::warning=no CUDA compiler (nvcc) found: building for host memory only");
            (0, Vec::new(), None)
        }
    };
    std::fs::write(out.join("built.rs"), format!("({version}, &{machine_code:?}, {FIRST_LATE}, {ptx:?})"))
        .expect("OUT_DIR is writable");
}

fn image_names(unit: &str) -> [String; 2] {
    ["early", "late"].map(|image| format!("{unit}.{image}.fatbin"))
}

fn variable(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var(name).ok()
}

fn find_compiler() -> Option<PathBuf> {
    let named = variable("CUDA_HOME").map(|home| Path::new(&home).join("bin"));
    let set_up = env::current_dir().expect("cargo runs it in the crate").join("../.tools/cuda/bin");
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = named.into_iter().chain([set_up.clone()]).chain(env::split_paths(&path));
    let nvcc =
        folders.chain(["/usr/local/cuda/bin".into()]).map(|dir| dir.join("nvcc")).find(|nvcc| nvcc.is_file());
    // Its tools lie beside the real file.
    let nvcc = nvcc.map(|nvcc| nvcc.canonicalize().expect("the file is there"));
    // Naming a file that is missing makes cargo look again at every build.
    println!("cargo::rerun-if-changed={}", nvcc.as_ref().unwrap_or(&set_up.join("nvcc")).display());
    nvcc
}

/// The compiler's release in the driver's notation: 12.9 is 12090.
fn cuda_version(nvcc: &Path) -> u32 {
    let text = run(Command::new(nvcc).arg("--version"));
    let release = text.split_once("release ").expect("nvcc names its release").1;
    let mut numbers =
        release.split(['.', ',']).map(|number| number.parse::<u32>().expect("a version number"));
    numbers.next().expect("a major version") * 1000 + numbers.next().expect("a minor version") * 10
}

/// Machine code also runs on later GPUs of its generation, so the first of each generation is enough. But Ada
/// converts fp8 in hardware, which the first of its generation does not. Also says whether they get machine code.
fn architectures(nvcc: &Path) -> (Vec<u32>, bool) {
    let (list, chosen) = match variable("ALLFOLD_CUDA_ARCHS") {
        Some(list) => (list, true),
        None => (run(Command::new(nvcc).arg("--list-gpu-code")).replace("sm_", ""), false),
    };
    let parse =
        |word: &str| word.parse().unwrap_or_else(|_| panic!("ALLFOLD_CUDA_ARCHS: {word:?} is not a number"));
    if let Some(only) = list.strip_prefix("ptx") {
        return (vec![parse(only)], false);
    }
    let mut found: Vec<u32> = list.replace(',', " ").split_whitespace().map(parse).collect();
    found.sort_unstable();
    if !chosen {
        found.retain(|architecture| (70..130).contains(architecture));
        found.dedup_by_key(|architecture| (*architecture / 10, *architecture == 89));
    }
    assert!(!found.is_empty(), "no GPU architecture to build for: check ALLFOLD_CUDA_ARCHS");
    (found, true)
}

/// Compiles each unit for each architecture, as many at once as cargo has jobs.
fn compile_all(nvcc: &Path, out: &Path, architectures: &[u32], assembles: bool) {
    let jobs = env::var("NUM_JOBS").ok().and_then(|it| it.parse().ok()).expect("cargo sets NUM_JOBS");
    let left = Mutex::new(UNITS.iter().flat_map(|&unit| architectures.iter().map(move |&it| (unit, it))));
    let next = || left.lock().expect("nothing panics under this lock").next();
    let work =
        || std::iter::from_fn(next).for_each(|(unit, it)| nvcc::compile(nvcc, out, unit, it, assembles));
    std::thread::scope(|scope| (0..jobs).for_each(|_: usize| _ = scope.spawn(work)));
}

fn pack(nvcc: &Path, out: &Path, unit: &str, architectures: &[u32], ptx: u32) {
    let part = |kind, architecture, file| {
        let file = nvcc::output(out, unit, architecture, file);
        format!("--image3=kind={kind},sm={architecture},file={}", file.display())
    };
    let mut early: Vec<_> = architectures.iter().map(|&it| part("elf", it, "cubin")).collect();
    let mut late = early.split_off(architectures.partition_point(|&it| it < FIRST_LATE));
    // Only a compiler that knows those generations has the option.
    late.extend((!late.is_empty()).then(|| "--compress-mode=size".into()));
    late.push(part("ptx", ptx, "ptx"));
    for (name, parts) in image_names(unit).into_iter().zip([early, late]).filter(|it| !it.1.is_empty()) {
        let mut fatbinary = Command::new(nvcc.with_file_name("fatbinary"));
        let create = format!("--create={}", out.join(name).display());
        run(fatbinary.args(["-64", "-compress-all", &create]).args(parts));
    }
}
