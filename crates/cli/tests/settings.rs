//! Where settings come from, as `allfold info` shows it.

use std::process::Command;

use allfold_settings::SETTINGS;
use serde_json::{Value, json};

/// With a home that has this `.nccl.conf`, and an `other.conf` beside it.
fn info(own: impl AsRef<[u8]>, variables: &[(&str, &str)]) -> Value {
    let home = tempfile::tempdir().unwrap();
    std::fs::write(home.path().join(".nccl.conf"), own).unwrap();
    std::fs::write(home.path().join("other.conf"), "NCCL_PROTO=Simple").unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_allfold"));
    command
        .args(["info", "--json"])
        .current_dir(&home)
        .env_clear()
        .env("HOME", ".")
        .envs(variables.iter().copied());
    serde_json::from_slice(&command.output().unwrap().stdout).unwrap()
}

fn setting(info: &Value, name: &str) -> Value {
    let found = info["settings"].as_array().unwrap().iter().find(|it| it["name"] == name).unwrap();
    json!([found["value"], found["origin"]])
}

#[test]
fn the_environment_beats_the_file_which_beats_the_default() {
    let own = "NCCL_ALGO=Ring\nNCCL_PROTO=LL\nALLFOLD_SECRET=swordfish\n";
    let shown = info(own, &[("NCCL_ALGO", "Tree")]);
    assert_eq!(setting(&shown, "NCCL_ALGO"), json!(["Tree", "environment"]));
    assert_eq!(setting(&shown, "NCCL_PROTO"), json!(["LL", "./.nccl.conf:2"]));
    assert_eq!(setting(&shown, "NCCL_IB_TIMEOUT"), json!(["20", "default"]));
    assert!(!shown.to_string().contains("swordfish") && shown["warnings"] == json!([]), "{shown}");

    let shown = info(own, &[("NCCL_CONF_FILE", "other.conf")]);
    assert_eq!(setting(&shown, "NCCL_PROTO"), json!(["Simple", "other.conf:1"]));
    assert_eq!(setting(&shown, "NCCL_ALGO"), json!(["", "default"]));
}

#[test]
fn mistakes_are_named() {
    let shown = info("NCCL_MAX_CTAS=many\nwhat\n", &[("ALLFOLD_TIMOUT", "5"), ("NCCL_NVLS_NCHANNELS", "0")]);
    let warnings = shown["warnings"].to_string();
    for words in [".nccl.conf:2 is ignored", "is ALLFOLD_TIMEOUT meant?", "NCCL_MAX_CTAS is \\\"many\\\""] {
        assert!(warnings.contains(words), "{warnings}");
    }
    assert_eq!(shown["ignored"], json!(["ALLFOLD_TIMOUT", "NCCL_NVLS_NCHANNELS"]));
    assert!(info("", &[("NCCL_CONF_FILE", "absent")])["warnings"].to_string().contains("absent is ignored"));
}

#[test]
fn a_latin_1_comment_does_no_harm() {
    let shown = info(b"# f\xfcr alle\nNCCL_ALGO=Ring\n", &[]);
    assert_eq!(setting(&shown, "NCCL_ALGO"), json!(["Ring", "./.nccl.conf:2"]));
    assert_eq!(shown["warnings"], json!([]));
}

#[test]
fn a_line_with_two_settings_is_named() {
    for rest in ["WARN NCCL_IB_TIMEOUT=22", "\"WARN\" NCCL_IB_TIMEOUT=22", "WARN;export CUDA_HOME=/x"] {
        let shown = info(format!("\nexport NCCL_DEBUG={rest}\n"), &[]);
        assert_eq!(setting(&shown, "NCCL_DEBUG"), json!(["", "default"]));
        assert!(shown["warnings"].to_string().contains(".nccl.conf:2 is ignored: it sets more"), "{shown}");
    }
}

#[test]
fn warnings_about_a_huge_file_are_short() {
    let long = "x".repeat(900_000);
    for (own, words) in [
        ("x\n".repeat(500_000), "499995 more lines"),
        (format!("{long}=1"), "is no name"),
        (format!("NCCL_ALGO={long}"), "NCCL_ALGO has"),
        (format!("NCCL_MAX_CTAS={long}"), "NCCL_MAX_CTAS is"),
        (format!("NCCL_TOPO_FILE={long}"), "NCCL_TOPO_FILE is"),
        (format!("ALLFOLD_REPRODUCIBLE={long}"), "ALLFOLD_REPRODUCIBLE is"),
    ] {
        let warnings = info(own, &[])["warnings"].to_string();
        assert!(warnings.len() < 1000, "{words}: {} bytes", warnings.len());
        assert!(warnings.contains(words), "{warnings}");
    }
}

#[test]
fn each_variable_with_no_effect_has_its_reason() {
    let names = ["NCCL_NVLS_NCHANNELS", "NCCL_MIN_NCHANNELS", "NCCL_OFI_X", "NCCL_VERSION", "nccl_algo"];
    let shown = info("", &names.map(|name| (name, "1")));
    assert_eq!(shown["ignored"].as_array().unwrap().len(), names.len());
    for (name, words) in names.into_iter().zip(["NVLS", "NCCL_MAX_CTAS", "plugin", "image", "upper case"]) {
        assert!(shown["reasons"][name].as_str().is_some_and(|it| it.contains(words)), "{name}: {shown}");
    }
}

#[test]
fn the_manual_has_a_row_for_every_setting() {
    let page = include_str!("../../../docs/settings.md");
    let names: String = page.lines().filter_map(|line| line.split('|').nth(1)).collect();
    assert_eq!(SETTINGS.iter().find(|(name, _)| !names.contains(&format!("`{name}`"))), None);
}
