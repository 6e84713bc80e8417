//! libnccl.so as the loader sees it, and the headers that it must agree with.

mod headers;

use std::collections::BTreeSet;
use std::ffi::{CStr, c_char, c_int};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use libtest_mimic::Trial;

pub fn trials() -> Vec<Trial> {
    let reference = std::env::var_os("ALLFOLD_REFERENCE_DATA").map(PathBuf::from);
    let absent = reference.is_none();
    let compare = move || are_those_of_nccl(&reference.unwrap_or_default().join("nccl-2.32-symbols.txt"));
    let cuda = headers::cuda_include();
    let lacks_cuda = cuda.is_none();
    let (releases, toolkit) = (std::env::var_os("ALLFOLD_TEST_NCCL_HEADERS"), cuda.clone());
    let lacks_headers = lacks_cuda || releases.is_none();
    let compare_layouts = move || {
        let mut folders = std::env::split_paths(releases.as_deref().unwrap_or_default());
        folders.try_for_each(|it| headers::device_layout_agrees(&it, toolkit.as_deref().unwrap_or(&it)))
    };
    vec![
        Trial::test("exports::device_layouts_agree", move || Ok(compare_layouts()?))
            .with_ignored_flag(lacks_headers),
        Trial::test("exports::allfold_h_agrees", || Ok(headers::allfold_h_agrees(&all_names()?)?)),
        Trial::test("exports::cuda_h_agrees", move || Ok(headers::cuda_h_agrees(&cuda.unwrap_or_default())?))
            .with_ignored_flag(lacks_cuda),
        Trial::test("exports::need_only_the_c_runtime", || Ok(need_only_the_c_runtime()?)),
        Trial::test("exports::decline_as_documented", || Ok(decline_as_documented()?)),
        Trial::test("exports::are_those_of_nccl", move || Ok(compare()?)).with_ignored_flag(absent),
    ]
}

/// Cargo leaves it beside the test.
pub fn library() -> Result<PathBuf> {
    Ok(std::env::current_exe()?.with_file_name("libnccl.so"))
}

fn inspect(program: &str, arguments: &[&str]) -> Result<String> {
    let output = Command::new(program).args(arguments).arg(library()?).output()?;
    ensure!(output.status.success(), "{program}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

fn all_names() -> Result<BTreeSet<String>> {
    Ok(inspect("nm", &["-D", "--defined-only", "-j"])?.lines().map(String::from).collect())
}

/// Apart from those of allfold.h.
fn names() -> Result<BTreeSet<String>> {
    Ok(all_names()?.into_iter().filter(|name| !name.starts_with("allfold")).collect())
}

fn are_those_of_nccl(list: &Path) -> Result<()> {
    let list = std::fs::read_to_string(list)?;
    let expected = list.lines().filter(|line| !line.starts_with('#')).flat_map(str::split_whitespace);
    assert_eq!(names()?, expected.map(String::from).collect());
    Ok(())
}

fn need_only_the_c_runtime() -> Result<()> {
    let headers = inspect("objdump", &["-p"])?;
    let values = |tag| headers.lines().filter_map(move |line| line.trim().strip_prefix(tag)).map(str::trim);
    assert_eq!(values("SONAME").collect::<Vec<_>>(), ["libnccl.so.2"]);
    for needed in values("NEEDED") {
        let runtime = ["libc.so", "libm.so", "libgcc_s.so", "libdl.so", "libpthread.so", "ld-linux"];
        assert!(runtime.iter().any(|name| needed.starts_with(name)), "it needs {needed}");
    }

    let names = names()?;
    let single: Vec<_> = names
        .iter()
        .filter(|name| name.starts_with("nccl") && !names.contains(&format!("p{name}")))
        .collect();
    assert_eq!(names.len(), 193);
    assert_eq!(single, ["ncclResetDebugInitInternal"]);
    Ok(())
}

/// Calls everything with zeros. Nothing may crash, and exactly the listed calls may decline.
fn decline_as_documented() -> Result<()> {
    let page = include_str!("../../docs/compatibility.md");
    let section = page.split("\n## ").find(|it| it.starts_with("Calls that decline")).unwrap_or_default();
    let rows = section.lines().filter(|line| line.starts_with('|'));
    let listed: BTreeSet<_> = rows.flat_map(|row| row.split('`').skip(1).step_by(2)).collect();

    let (names, mut declined) = (names()?, BTreeSet::new());
    // SAFETY: no argument is wider than a word, bar the id of the two calls that are left out.
    unsafe {
        let library = libloading::Library::new(library()?)?;
        type Call = unsafe extern "C" fn(u64, u64, u64, u64, u64, u64, u64, u64, u64, u64) -> c_int;
        let last_error = library.get::<unsafe extern "C" fn(u64) -> *const c_char>(b"ncclGetLastError")?;
        let left_out = ["ncclCommInitRank", "ncclCommInitRankConfig", "ncclGroupStart"];
        for name in names.iter().filter(|name| name.starts_with("nccl") && !left_out.contains(&name.as_str()))
        {
            library.get::<Call>(name.as_bytes())?(0, 0, 0, 0, 0, 0, 0, 0, 0, 0);
            if CStr::from_ptr(last_error(0)).to_str()?
                == format!("{name}: allfold does not support this call")
            {
                declined.insert(name.as_str());
            }
        }
    }
    assert_eq!(declined, listed);
    Ok(())
}
