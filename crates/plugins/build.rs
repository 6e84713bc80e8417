//! Compiles the logger that plugins are given.

fn main() {
    println!("cargo::rerun-if-changed=src/logger.c");
    cc::Build::new().file("src/logger.c").compile("allfold_plugin_logger");
}
