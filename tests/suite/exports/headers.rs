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

values!(u8, i32, u32, u64, usize, f32, f64, nccl::Comm, nccl::Id, sys::IpcHandle);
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

fn compile(includes: &[&Path], mode: &str, source: &str) -> Result<String> {
    let mut file = tempfile::NamedTempFile::new()?;
    file.write_all(source.as_bytes())?;
    let mut compiler = Command::new("c++");
    compiler.args(["-std=c++17", "-Werror=pointer-arith", "-xc++", mode]).arg(file.path());
    compiler.args(includes.iter().flat_map(|it| [Path::new("-I"), it]));
    let output = compiler.stdin(Stdio::null()).output().context("c++")?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

fn assert_all(includes: &[&Path], opening: &str, claims: &[String]) -> Result<()> {
    let lines: String = claims.iter().map(|claim| format!("static_assert({claim}, {claim:?});\n")).collect();
    compile(includes, "-fsyntax-only", &format!("{opening}\n{PRELUDE}\n{lines}")).map(drop)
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
    assert_all(&[include], "#define __CUDA_API_VERSION_INTERNAL\n#include <cuda.h>", &claims)
}

/// `nccl` is the folder of NVIDIA's headers of any release.
pub fn device_layout_agrees(nccl: &Path, cuda: &Path) -> Result<()> {
    let macros = compile(&[nccl, cuda], "-E", "#include <nccl.h>\nNCCL_VERSION_CODE")?;
    let version: u32 = macros.split_whitespace().last().unwrap_or_default().parse()?;
    let layout = nccl::DeviceLayout::of(version).with_context(|| format!("NCCL {version} has no layout"))?;
    let mut claims = vec![
        format!("sizeof(ncclDevComm) == {}", layout.bytes),
        "sizeof(ncclDevCommWindowTable) == 97 * 8".into(),
    ];
    let mut lie = |name: &str, fields: &[(&str, Option<usize>)]| {
        claims.extend(
            fields.iter().filter_map(|&(field, at)| Some(format!("offsetof({name}, {field}) == {}", at?))),
        );
    };
    let since = |first: u32, at: usize| (version >= first).then_some(at);
    lie(
        "ncclDevComm",
        &[
            ("rank", Some(layout.rank)),
            ("lsaRank", Some(layout.rank + 12)),
            ("windowTable", Some(layout.rank + 24)),
            ("resourceWindow", Some(layout.rank + 32)),
            ("resourceWindow_inlined.lsaFlatBase", Some(layout.base)),
            ("resourceWindow_inlined.stride4G", Some(layout.pitch)),
            ("resourceWindow_inlined.mcOffset4K", Some(layout.pitch + 4)),
            ("lsaMultimem", Some(layout.multimem)),
            ("lsaBarrier", Some(layout.multimem + 8)),
            ("abortFlag", layout.abort_flag),
            ("hybridLsaBarrier", layout.hybrid_barrier),
        ],
    );
    let start = since(22900, 16).unwrap_or(0);
    let mut asked = vec![
        ("teamRequirementsList", Some(8)),
        ("lsaMultimem", Some(16)),
        ("lsaBarrierCount", Some(layout.barrier_counts.0)),
        ("barrierCount", layout.barrier_counts.1),
        ("useRuntimeVersion", since(23100, nccl::USES_RUNTIME_VERSION)),
    ];
    let unmet = "ginForceEnable ginSignalCount ginCounterCount railGinBarrierCount ginConnectionType worldGinBarrierCount cftCaps cftBarrierCount";
    asked.extend(unmet.split(' ').zip(layout.unmet).map(|(field, (at, _))| (field, Some(*at))));
    lie(
        "ncclDevCommRequirements",
        &Vec::from_iter(asked.into_iter().map(|(field, at)| (field, at.map(|at| start + at)))),
    );
    lie("ncclDevResourceRequirements", &[("outBufferHandle", Some(offset_of!(nccl::Resource, handle)))]);
    lie("ncclTeamRequirements", &[("outMultimemHandle", Some(offset_of!(nccl::TeamRequirement, handle)))]);
    lie(
        "ncclWindow_vidmem",
        &[
            ("lsaFlatBase", Some(8)),
            ("stride4G", Some(24)),
            ("mcOffset4K", Some(28)),
            ("lsaPeerDelta4G", since(23204, 96)),
        ],
    );
    lie(
        "ncclCommProperties",
        &[
            ("deviceApiSupport", since(22900, 32)),
            ("nLsaTeams", since(22905, 40)),
            ("devCommRuntimeVersionSize", since(23100, 136)),
        ],
    );
    let opening = "#include <nccl.h>\n#include <nccl_device/impl/comm__types.h>\n#if __has_include(<nccl_device/host.h>)\n#include <nccl_device/host.h>\n#endif";
    assert_all(&[nccl, cuda], opening, &claims).with_context(|| format!("NCCL {version}"))
}

/// `exported` is all that the library has.
pub fn allfold_h_agrees(exported: &BTreeSet<String>) -> Result<()> {
    let (include, opening) = (Path::new(ROOT).join("include"), "#include <allfold.h>");
    let text = compile(&[&include], "-E", opening)?;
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
        allfoldSetInterruptCheck(A) allfoldAllReduceRmsNorm(A B C D E F G H I J)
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
    assert_all(&[&include], opening, &claims)
}
