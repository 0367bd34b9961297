//! Compiles the kernels to machine code. It needs NVRTC, but no GPU.
#![expect(unsafe_code, reason = "cudarc's safe wrapper stops at PTX, which a driver older than NVRTC refuses")]

use std::ffi::{CStr, CString};

use cudarc::nvrtc::{result, sys};

use super::Variant;
use crate::{Error, Result};

/// A cubin with every kernel of `variant`, for a compute capability such as 80 or 90.
pub fn compile(variant: Variant, capability: u32) -> Result<Vec<u8>> {
    // SAFETY: this only loads the library. Without the check, cudarc panics if it is missing.
    if !unsafe { sys::is_culib_present() } {
        return Err(Error::Cuda(
            "NVRTC was not found: install the CUDA toolkit, or the nvidia-cuda-nvrtc wheel".into(),
        ));
    }
    let failed = |error: result::NvrtcError| Error::Cuda(format!("NVRTC failed: {:?}", error.0));
    let source = CString::new(variant.source()).expect("the source is text");
    // A fused multiply-add would skip roundings that the compatible mode must make.
    let options = [format!("--gpu-architecture=sm_{capability}"), "--fmad=false".into(), "--std=c++17".into()];
    let program = Program(result::create_program(&source, Some(c"lastbit.cu")).map_err(failed)?);
    // SAFETY: the program is alive until it drops, and each buffer has the size that NVRTC asked for.
    unsafe {
        if let Err(error) = result::compile_program(program.0, &options) {
            let log = result::get_program_log(program.0).map_err(failed)?;
            let log = CStr::from_bytes_until_nul(bytemuck::cast_slice(&log)).unwrap_or_default().to_string_lossy();
            return Err(Error::Cuda(format!("NVRTC cannot compile for sm_{capability} ({:?}): {log}", error.0)));
        }
        let mut size = 0;
        sys::nvrtcGetCUBINSize(program.0, &mut size).result().map_err(failed)?;
        let mut cubin = vec![0u8; size];
        sys::nvrtcGetCUBIN(program.0, cubin.as_mut_ptr().cast()).result().map_err(failed)?;
        Ok(cubin)
    }
}

struct Program(sys::nvrtcProgram);

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the program was created, and this is its only owner.
        let _ = unsafe { result::destroy_program(self.0) };
    }
}
