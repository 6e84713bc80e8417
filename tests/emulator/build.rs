//! Compiles the real kernel source for the host, against the twin of its PTX header.

#[allow(dead_code)]
#[path = "../../kernels/src/units.rs"]
mod units;

fn main() {
    println!("cargo::rerun-if-changed=twin");
    println!("cargo::rerun-if-changed=../../kernels/cuda");
    let library = format!("{}/libkernels.so", std::env::var("OUT_DIR").expect("cargo sets OUT_DIR"));
    let mut compiler = cc::Build::new().cpp(true).opt_level(1).debug(false).get_compiler().to_command();
    compiler.args([
        "-std=c++17",
        "-ffp-contract=off",
        "-fno-strict-aliasing",
        "-Wno-unknown-pragmas",
        "-shared",
    ]);
    let instances = units::ELEMENT_UNITS.iter().map(|it| format!("KERNELS({it}) "));
    compiler.arg(format!("-DINSTANCES={}", String::from_iter(instances)));
    compiler.args(["-fvisibility=hidden", "-I../../kernels/cuda", "twin/kernels.cpp", "-o", &library]);
    // The lints run nothing.
    assert!(cfg!(clippy) || compiler.status().expect("a C++ compiler").success(), "{compiler:?} failed");
    println!("cargo::rustc-env=KERNEL_LIBRARY={library}");
}
