//! Loads the kernels, once per context and all at once: a lazy load can deadlock against a kernel that waits.

use std::sync::Mutex;

use allfold_cuda::{Context, Function, Module, version_text};
use allfold_kernels::{
    ARCHITECTURES, CUDA_VERSION, Kind, MULTICASTS, NORMS, PTX_ARCHITECTURE, SERVICES, UNITS,
};

use super::Error;
use crate::DataType;

/// The unit that has the kernels for each `DataType`, in its order, and then for bytes that are only moved.
const ELEMENTS: [&str; 15] = [
    "packed", "packed", "packed", "packed", "int64", "int64", "f16", "f32", "f64", "bf16", "e4m3", "e5m2",
    "packed", "packed", "bytes",
];

#[derive(Clone)]
pub(super) struct Kernels {
    /// By element, then by kind.
    of_elements: Vec<Vec<Function>>,
    /// For float32, float16 and bfloat16.
    multicasts: [Function; 3],
    norms: [Function; 3],
    pub multicast_probe: Function,
    pub upload: Function,
    pub probe: Function,
    pub claim: Function,
    pub gate: Function,
}

impl Kernels {
    pub fn of(context: Context) -> Result<Self, Error> {
        static LOADED: Mutex<Vec<(u64, Kernels)>> = Mutex::new(Vec::new());
        let id = context.id()?;
        let mut loaded = LOADED.lock().expect("the list is never left half changed");
        if let Some((_, kernels)) = loaded.iter().find(|(known, _)| *known == id) {
            return Ok(kernels.clone());
        }
        let build = Build { cuda: CUDA_VERSION, architectures: ARCHITECTURES, ptx: PTX_ARCHITECTURE };
        let architecture = build.check(allfold_cuda::driver_version()?, context.device().architecture()?)?;
        // SAFETY: the check has shown that the build made the images.
        let load = |unit| unsafe { Module::load(context, allfold_kernels::image(unit, architecture)) };
        let modules = (0..UNITS.len()).map(load).collect::<Result<Vec<_>, _>>()?;
        let unit = |name| UNITS.iter().position(|&unit| unit == name).expect("the build has that unit");
        let of_element = |element| {
            Kind::ALL.iter().map(|kind| modules[unit(element)].function(&kind.entry(element))).collect()
        };
        let [upload, probe, claim, gate] =
            SERVICES.map(|name| modules[unit("service")].function(&format!("allfold_{name}")));
        let [f32, f16, bf16, multicast_probe] =
            MULTICASTS.map(|name| modules[unit("multicast")].function(&format!("allfold_{name}")));
        let [norm_f32, norm_f16, norm_bf16] =
            NORMS.map(|name| modules[unit("norm")].function(&format!("allfold_{name}")));
        let kernels = Self {
            norms: [norm_f32?, norm_f16?, norm_bf16?],
            multicasts: [f32?, f16?, bf16?],
            multicast_probe: multicast_probe?,
            of_elements: ELEMENTS.into_iter().map(of_element).collect::<Result<_, _>>()?,
            upload: upload?,
            probe: probe?,
            claim: claim?,
            gate: gate?,
        };
        loaded.push((id, kernels.clone()));
        Ok(kernels)
    }

    /// The kernel that reduces this type, or with none the one that only moves bytes.
    pub fn get(&self, kind: Kind, data_type: Option<DataType>) -> Function {
        self.of_elements[data_type.map_or(ELEMENTS.len() - 1, |it| it as usize)][kind as usize]
    }

    /// Likewise the interpreter with multicast operands.
    pub fn multicast(&self, data_type: Option<DataType>) -> Function {
        self.multicasts[data_type.map_or(0, float_index)]
    }

    pub fn norm(&self, data_type: DataType) -> Function {
        self.norms[float_index(data_type)]
    }
}

fn float_index(data_type: DataType) -> usize {
    match data_type {
        DataType::F32 => 0,
        DataType::F16 => 1,
        DataType::Bf16 => 2,
        other => unreachable!("there is no such kernel for {other:?}"),
    }
}

struct Build<'a> {
    cuda: u32,
    architectures: &'a [u32],
    ptx: Option<u32>,
}

impl Build<'_> {
    /// Gives the architecture whose machine code serves, if one does. That runs on any driver of its major release. PTX
    /// needs one as new as its compiler.
    fn check(&self, driver: u32, gpu: u32) -> Result<Option<u32>, Error> {
        let Some(ptx) = self.ptx else {
            let text = "this build of allfold has no GPU code, because no CUDA compiler was found: run ci/setup or set CUDA_HOME, and build again";
            return Err(Error::NoCode(text.into()));
        };
        let machine_code =
            self.architectures.iter().copied().rfind(|&built| built / 10 == gpu / 10 && built <= gpu);
        let has_machine_code = machine_code.is_some();
        let oldest =
            self.architectures.first().copied().filter(|&it| gpu < it || has_machine_code).unwrap_or(ptx);
        if gpu < oldest {
            return Err(Error::NoCode(format!(
                "the GPU is sm_{gpu}, but this build of allfold (CUDA {}) has code for sm_{oldest} and later: \
                 build with a CUDA compiler that supports the GPU and with ALLFOLD_CUDA_ARCHS unset; sm_70 is the oldest that works",
                version_text(self.cuda)
            )));
        }
        let needed = if has_machine_code { self.cuda / 1000 * 1000 } else { self.cuda };
        if driver < needed {
            Err(allfold_cuda::Error::OldDriver { found: driver, needed }.into())
        } else {
            Ok(machine_code)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(cuda: u32, architectures: &[u32], driver: u32, gpu: u32) -> Option<String> {
        let ptx = (!architectures.is_empty()).then(|| allfold_kernels::ptx_architecture(architectures));
        Build { cuda, architectures, ptx }.check(driver, gpu).err().map(|error| error.to_string())
    }

    #[test]
    fn a_gpu_gets_the_machine_code_of_its_generation_or_else_the_ptx() {
        let build = Build { cuda: 12090, architectures: &[70, 80, 89, 90, 120], ptx: Some(90) };
        for (driver, gpu, code) in
            [(12020, 86, Some(80)), (12020, 89, Some(89)), (12080, 121, Some(120)), (13000, 100, None)]
        {
            assert_eq!(build.check(driver, gpu).unwrap(), code);
        }
        assert_eq!(Build { architectures: &[], ..build }.check(12090, 90).unwrap(), None);
    }

    #[test]
    fn a_refusal_names_both_versions_and_the_remedy() {
        for (text, words) in [
            (refusal(13000, &[75, 90], 12080, 90), ["CUDA 12.8", "needs 13.0", "update the driver"]),
            (refusal(12090, &[70, 90], 12090, 80), ["is sm_80", "for sm_90", "build with"]),
            (refusal(12090, &[70, 90], 12080, 100), ["CUDA 12.8", "needs 12.9", "update the driver"]),
            (refusal(13000, &[75, 90], 13000, 70), ["is sm_70", "for sm_75", "build with"]),
            (refusal(0, &[], 13000, 90), ["no GPU code", "ci/setup", "CUDA_HOME"]),
        ] {
            let text = text.expect("a refusal");
            assert!(words.iter().all(|word| text.contains(word)), "{text}");
        }
    }
}
