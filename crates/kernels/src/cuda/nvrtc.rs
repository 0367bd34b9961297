//! Compiles the kernels to machine code. It needs NVRTC, but no GPU.
#![expect(unsafe_code, reason = "NVRTC is a C library, and cudarc can neither be told which one nor give a cubin")]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::PathBuf;
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use libloading::Library;

use super::Variant;
use crate::{Error, Result};

type Program = *mut c_void;
type Texts = *const *const c_char;

static PREFERRED: OnceLock<PathBuf> = OnceLock::new();

/// Names the NVRTC to try before the system's, which may be too old for the GPU. Call it before anything is compiled.
pub fn prefer_nvrtc(library: PathBuf) {
    PREFERRED.get_or_init(|| library);
}

fn library() -> Result<&'static Library> {
    static LIBRARY: OnceLock<Option<Library>> = OnceLock::new();
    let system = cudarc::get_lib_name_candidates("nvrtc").into_iter().map(PathBuf::from);
    let mut paths = PREFERRED.get().cloned().into_iter().chain(system);
    // SAFETY: NVRTC's initialisers have no preconditions.
    let library = LIBRARY.get_or_init(|| paths.find_map(|path| unsafe { Library::new(path) }.ok()));
    let missing = "NVRTC was not found: install the CUDA toolkit, or the nvidia-cuda-nvrtc wheel";
    library.as_ref().ok_or_else(|| Error::Cuda(missing.into()))
}

/// Calls a function of NVRTC, and fails unless it returns success.
macro_rules! nvrtc {
    ($name:ident($($argument:expr => $type:ty),*)) => {{
        let symbol = library()?.get::<unsafe extern "C" fn($($type),*) -> c_int>(stringify!($name));
        match symbol.map_err(|cause| Error::Cuda(format!("NVRTC is too old: {cause}")))?($($argument),*) {
            0 => Ok(()),
            status => Err(Error::Cuda(format!("{} failed with status {status}", stringify!($name)))),
        }
    }};
}

/// A cubin with every kernel of `variant`, for a compute capability such as 80 or 90.
pub fn compile(variant: Variant, capability: u32) -> Result<Vec<u8>> {
    let source = CString::new(variant.source()).expect("the source is text");
    let mut program: Program = null_mut();
    // SAFETY: the types are those of nvrtc.h, and the program is destroyed once, after its last use.
    unsafe {
        nvrtc!(nvrtcCreateProgram(
            &mut program => *mut Program, source.as_ptr() => *const c_char, c"lastbit.cu".as_ptr() => *const c_char,
            0 => c_int, null() => Texts, null() => Texts
        ))?;
        let cubin = build(program, capability);
        nvrtc!(nvrtcDestroyProgram(&mut program => *mut Program))?;
        cubin
    }
}

/// # Safety
///
/// `program` must be alive.
unsafe fn build(program: Program, capability: u32) -> Result<Vec<u8>> {
    let architecture = CString::new(format!("--gpu-architecture=sm_{capability}")).expect("the option is text");
    // A fused multiply-add would skip roundings that the compatible mode must make.
    let options = [architecture.as_ptr(), c"--fmad=false".as_ptr(), c"--std=c++17".as_ptr()];
    let mut size = 0;
    // SAFETY: the types are those of nvrtc.h, and each buffer has the size that NVRTC asked for.
    unsafe {
        if nvrtc!(nvrtcCompileProgram(program => Program, options.len() as c_int => c_int, options.as_ptr() => Texts))
            .is_err()
        {
            nvrtc!(nvrtcGetProgramLogSize(program => Program, &mut size => *mut usize))?;
            let mut log = vec![0u8; size];
            nvrtc!(nvrtcGetProgramLog(program => Program, log.as_mut_ptr() => *mut u8))?;
            let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
            return Err(Error::Cuda(format!("NVRTC cannot compile for sm_{capability}: {log}")));
        }
        nvrtc!(nvrtcGetCUBINSize(program => Program, &mut size => *mut usize))?;
        let mut cubin = vec![0u8; size];
        nvrtc!(nvrtcGetCUBIN(program => Program, cubin.as_mut_ptr() => *mut u8))?;
        Ok(cubin)
    }
}
