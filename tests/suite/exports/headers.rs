//! The declarations that are written in Rust, against the C headers that they stand for. Each check is a `static_assert`.

use std::collections::BTreeSet;
use std::ffi::c_void;
use std::io::Write;
use std::mem::offset_of;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

/// `fits` takes a C function, and the size and the pointee's size of each Rust argument. A pointer to void, or to a struct
/// that the header keeps opaque, fits anything of its size.
const PRELUDE: &str = "
    #include <cstddef>
    #include <initializer_list>
    template <class T, class = void> constexpr size_t pointee = 0;
    template <class T> constexpr size_t pointee<T *, decltype(void(sizeof(T)))> = sizeof(T);
    struct Sizes { size_t own, pointee; };
    template <class Result, class... Argument> constexpr bool fits(Result (*)(Argument...), std::initializer_list<Sizes> rust) {
        auto at = rust.begin();
        return sizeof(Result) == 4 && sizeof...(Argument) == rust.size()
            && ((++at, at[-1].own == sizeof(Argument) && (!pointee<Argument> || at[-1].pointee == pointee<Argument>)) && ...);
    }
";

trait Argument: Sized {
    const POINTEE: usize = 0;

    fn sizes() -> String {
        format!("{{{}, {}}}", size_of::<Self>(), Self::POINTEE)
    }
}

impl<T> Argument for *const T {
    const POINTEE: usize = size_of::<T>();
}

impl<T> Argument for *mut T {
    const POINTEE: usize = size_of::<T>();
}

macro_rules! values {
    ($($type:ty),*) => { $(impl Argument for $type {})* };
}

values!(u8, i32, u32, u64, usize, f64, nccl::Comm, nccl::Id, sys::IpcHandle);
values!(unsafe extern "C" fn(*mut c_void), Option<allfold::InterruptCheck>);

fn fits(function: &str, arguments: &[String]) -> String {
    format!("fits({function}, {{{}}})", arguments.join(", "))
}

macro_rules! constants {
    ($($name:ident: $type:ty = $value:literal;)*) => {
        pub const CONSTANTS: &[&str] = &[$(stringify!($name == $value)),*];
    };
}

macro_rules! calls {
    ($($name:ident($($argument:ty),*);)* @since $release:literal: $($later:tt)*) => {
        calls!($($name($($argument),*);)* $($later)*);
    };
    ($($name:ident($($argument:ty),*);)*) => {
        pub fn calls() -> Vec<String> {
            vec![$(super::fits(stringify!($name), &[$(<$argument as super::Argument>::sizes()),*])),*]
        }
    };
}

#[path = "../../../crates/cuda/src/sys.rs"]
#[allow(dead_code)]
mod sys;

fn compile(include: &Path, mode: &str, source: &str) -> Result<String> {
    let mut file = tempfile::NamedTempFile::new()?;
    file.write_all(source.as_bytes())?;
    let mut compiler = Command::new("c++");
    compiler.args(["-std=c++17", "-Werror=pointer-arith", "-xc++", mode, "-I"]).args([include, file.path()]);
    let output = compiler.stdin(Stdio::null()).output().context("c++")?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

fn assert_all(include: &Path, opening: &str, claims: &[String]) -> Result<()> {
    let lines: String = claims.iter().map(|claim| format!("static_assert({claim}, {claim:?});\n")).collect();
    compile(include, "-fsyntax-only", &format!("{opening}\n{PRELUDE}\n{lines}")).map(drop)
}

/// The folder of cuda.h, in the toolkit that `CUDA_HOME` names or that ci/setup has installed.
pub fn cuda_include() -> Option<PathBuf> {
    let homes = std::env::var_os("CUDA_HOME")
        .map(PathBuf::from)
        .into_iter()
        .chain([Path::new(ROOT).join(".tools/cuda")]);
    let within = ["include", "targets/x86_64-linux/include", "targets/sbsa-linux/include"];
    homes.flat_map(|home| within.map(|it| home.join(it))).find(|folder| folder.join("cuda.h").exists())
}

pub fn cuda_h_agrees(include: &Path) -> Result<()> {
    let mut claims = sys::calls();
    claims.extend(sys::CONSTANTS.iter().map(ToString::to_string));
    macro_rules! layouts {
        ($($rust:ident $c:ident { $($field:ident $c_field:literal),* })*) => {$(
            claims.push(format!("sizeof({}) == {}", stringify!($c), size_of::<sys::$rust>()));
            $(claims.push(format!("offsetof({}, {}) == {}", stringify!($c), $c_field, offset_of!(sys::$rust, $field)));)*
        )*};
    }
    layouts! {
        IpcHandle CUipcMemHandle {}
        LaunchConfig CUlaunchConfig { dimensions "gridDimX", stream "hStream", attributes "attrs", attribute_count "numAttrs" }
        LaunchAttribute CUlaunchAttribute { id "id", value "value" }
        Location CUmemLocation { kind "type", device "id" }
        MulticastProperties CUmulticastObjectProp { devices "numDevices", bytes "size", handle_kinds "handleTypes" }
        AccessDescription CUmemAccessDesc { location "location", access "flags" }
        AllocationProperties CUmemAllocationProp {
            kind "type", handle_kinds "requestedHandleTypes", location "location", serves_rdma "allocFlags.gpuDirectRDMACapable"
        }
    }
    // Otherwise macros turn some names into those of later versions of the call.
    assert_all(include, "#define __CUDA_API_VERSION_INTERNAL\n#include <cuda.h>", &claims)
}

/// `exported` is all that the library has.
pub fn allfold_h_agrees(exported: &BTreeSet<String>) -> Result<()> {
    let (include, opening) = (Path::new(ROOT).join("include"), "#include <allfold.h>");
    let text = compile(&include, "-E", opening)?;
    let called = text.split('(').filter_map(|before| before.rsplit(|it: char| !it.is_alphanumeric()).next());
    let declared: BTreeSet<_> =
        called.filter(|name| ["nccl", "pnccl", "allfold"].iter().any(|it| name.starts_with(it))).collect();
    let absent: Vec<_> = declared.iter().filter(|name| !exported.contains(**name)).collect();
    ensure!(declared.contains("ncclAllReduce") && absent.is_empty(), "the library lacks {absent:?}");

    let (mut claims, mut checked) = (Vec::new(), BTreeSet::new());
    // Each letter stands for the type of one argument, which Rust infers.
    macro_rules! additions {
        ($($name:ident($($type:ident)*))*) => {$({
            fn sizes<$($type: Argument),*>(_: unsafe extern "C" fn($($type),*) -> i32) -> Vec<String> {
                vec![$($type::sizes()),*]
            }
            claims.push(fits(stringify!($name), &sizes(nccl::$name)));
            checked.insert(stringify!($name));
        })*};
    }
    additions! {
        allfoldScan(A B C D E F G) allfoldExclusiveScan(A B C D E F G) allfoldReduceScatterV(A B C D E F G)
        allfoldPut(A B C D E F G H) allfoldGet(A B C D E F G H) allfoldAllGatherV(A B C D E F G)
        allfoldAlltoAllV(A B C D E F G H I) allfoldGatherV(A B C D E F G H I) allfoldScatterV(A B C D E F G H I)
        allfoldBarrier(A B) allfoldSendTagged(A B C D E F) allfoldRecvTagged(A B C D E F) allfoldRequestWait(A B C D)
        allfoldRequestFree(A B) allfoldGetLaunch(A B C D) allfoldCommInitRank(A B C D E F) allfoldCommSetTimeout(A B)
        allfoldCommWait(A B C) allfoldCommLostRanks(A B C) allfoldCommOriginalRanks(A B) allfoldGetFailure(A)
        allfoldSetInterruptCheck(A)
    }
    assert_eq!(
        checked,
        exported.iter().map(String::as_str).filter(|name| name.starts_with("allfold")).collect()
    );

    // The check must notice an argument too few, one of another size, and a pointer to something else.
    let wrong = [
        fits("allfoldBarrier", &[usize::sizes()]),
        fits("allfoldBarrier", &[usize::sizes(), i32::sizes()]),
        fits("ncclGetVersion", &[<*mut u64>::sizes()]),
    ];
    claims.extend(wrong.map(|claim| format!("!{claim}")));
    assert_all(&include, opening, &claims)
}
