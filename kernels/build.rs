//! Compiles the kernels: machine code for each GPU generation, and PTX for later ones.
//! It downloads nothing. With no CUDA compiler it takes the images that ci/package puts into the packaged crate. With
//! neither the images are empty, and the library serves host memory only.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Machine code from this generation on lies with the PTX, in an image that is packed twice as tightly. Drivers before
/// CUDA 12.4 cannot unpack that, and can run none of it anyway.
const FIRST_LATE: u32 = 100;
const FILES: [&str; 3] = ["kernels.ptx", "early.fatbin", "late.fatbin"];

fn main() {
    println!("cargo::rerun-if-changed=cuda");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let files = FILES.map(|name| out.join(name));
    files.iter().for_each(|file| std::fs::write(file, []).expect("OUT_DIR is writable"));

    let (version, architectures) = match find_compiler() {
        _ if variable("ALLFOLD_CUDA_ARCHS").is_some_and(|list| list == "none") => (0, Vec::new()),
        Some(nvcc) => {
            let architectures = architectures(&nvcc);
            compile(&nvcc, &architectures, &files);
            (cuda_version(&nvcc), architectures)
        }
        None if Path::new("prebuilt").is_dir() => {
            let copy = |name| std::fs::copy(Path::new("prebuilt").join(name), out.join(name)).map(drop);
            return [FILES[1], FILES[2], "built.rs"].into_iter().try_for_each(copy).expect("a whole package");
        }
        None => {
            println!("cargo::warning=no CUDA compiler (nvcc) found: building for host memory only");
            (0, Vec::new())
        }
    };
    std::fs::write(out.join("built.rs"), format!("({version}, &{architectures:?}, {FIRST_LATE})"))
        .expect("OUT_DIR is writable");
}

fn variable(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var(name).ok()
}

fn find_compiler() -> Option<PathBuf> {
    let named = variable("CUDA_HOME").map(|home| Path::new(&home).join("bin"));
    let set_up = Path::new(env!("CARGO_MANIFEST_DIR")).join("../.tools/cuda/bin");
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

fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    assert!(output.status.success(), "{command:?} failed:\n{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}

/// The compiler's release in the driver's notation: 12.9 is 12090.
fn cuda_version(nvcc: &Path) -> u32 {
    let text = run(Command::new(nvcc).arg("--version"));
    let release = text.split_once("release ").expect("nvcc names its release").1;
    let mut numbers =
        release.split(['.', ',']).map(|number| number.parse::<u32>().expect("a version number"));
    numbers.next().expect("a major version") * 1000 + numbers.next().expect("a minor version") * 10
}

/// Machine code also runs on later GPUs of its generation, so the first of each generation is enough.
fn architectures(nvcc: &Path) -> Vec<u32> {
    let (list, chosen) = match variable("ALLFOLD_CUDA_ARCHS") {
        Some(list) => (list, true),
        None => (run(Command::new(nvcc).arg("--list-gpu-code")).replace("sm_", ""), false),
    };
    let parse =
        |word: &str| word.parse().unwrap_or_else(|_| panic!("ALLFOLD_CUDA_ARCHS: {word:?} is not a number"));
    let mut found: Vec<u32> = list.replace(',', " ").split_whitespace().map(parse).collect();
    found.sort_unstable();
    if !chosen {
        found.retain(|architecture| (70..130).contains(architecture));
        found.dedup_by_key(|architecture| *architecture / 10);
    }
    assert!(!found.is_empty(), "no GPU architecture to build for: check ALLFOLD_CUDA_ARCHS");
    found
}

/// All machine code comes from one PTX, so every GPU runs what the tests have checked. From Hopper on, the instructions
/// that cuda/ptx.cuh has marked take effect.
fn compile(nvcc: &Path, architectures: &[u32], [ptx, early, late]: &[PathBuf; 3]) {
    let oldest = architectures[0];
    run(Command::new(nvcc)
        .args([
            "--fmad=false",
            "-Wno-deprecated-gpu-targets",
            "-std=c++17",
            "--ptx",
            &format!("-arch=compute_{oldest}"),
        ])
        .args(["cuda/executor.cu", "-o"])
        .arg(ptx));
    let (hopper, target) = (ptx.with_extension("hopper.ptx"), oldest.max(90));
    let text = std::fs::read_to_string(ptx).expect("nvcc has written it").replace("// sm_90: ", "");
    let text = text.replacen(&format!(".target sm_{oldest}"), &format!(".target sm_{target}"), 1);
    std::fs::write(&hopper, text).expect("OUT_DIR is writable");
    let source = |architecture| if architecture < 90 { (ptx, oldest) } else { (&hopper, target) };

    let part = |kind, architecture, file: &Path| {
        format!("--image3=kind={kind},sm={architecture},file={}", file.display())
    };
    let assemble = |architecture| {
        let code = ptx.with_extension(format!("{architecture}.cubin"));
        let mut ptxas = Command::new(nvcc.with_file_name("ptxas"));
        run(ptxas
            .args(["--fmad=false", &format!("-arch=sm_{architecture}"), "-o"])
            .args([&code, source(architecture).0]));
        part("elf", architecture, &code)
    };
    let mut early_parts: Vec<_> = std::thread::scope(|scope| {
        let threads: Vec<_> = architectures.iter().map(|&it| scope.spawn(move || assemble(it))).collect();
        threads.into_iter().map(|thread| thread.join().expect("ptxas has succeeded")).collect()
    });
    let mut late_parts = early_parts.split_off(architectures.partition_point(|&it| it < FIRST_LATE));
    // Only a compiler that knows those generations has the option.
    late_parts.extend((!late_parts.is_empty()).then(|| "--compress-mode=size".into()));
    let (newest, architecture) = source(architectures[architectures.len() - 1]);
    late_parts.push(part("ptx", architecture, newest));
    for (image, parts) in [(early, early_parts), (late, late_parts)].into_iter().filter(|it| !it.1.is_empty())
    {
        let mut fatbinary = Command::new(nvcc.with_file_name("fatbinary"));
        run(fatbinary.args(["-64", "-compress-all", &format!("--create={}", image.display())]).args(parts));
    }
}
