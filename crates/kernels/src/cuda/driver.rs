//! The few calls into the CUDA driver.
#![expect(unsafe_code, reason = "the driver is a C library, and the stream and the memory belong to the caller")]

use std::collections::HashMap;
use std::ffi::CString;
use std::sync::{LazyLock, Mutex, PoisonError};

use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
};
use cudarc::driver::{DriverError, result, sys};

use super::{Variant, nvrtc};
use crate::{Error, Result};

/// A stream of a device's primary context, which is the one that frameworks use. Handles are kept as integers.
#[derive(Debug, PartialEq)]
pub(super) struct Gpu {
    pub ordinal: usize,
    pub stream: usize,
    device: sys::CUdevice,
    context: usize,
}

/// Contexts stay retained, and modules loaded, until the process ends.
static CONTEXTS: LazyLock<Mutex<HashMap<sys::CUdevice, usize>>> = LazyLock::new(Mutex::default);
static MODULES: LazyLock<Mutex<HashMap<(sys::CUdevice, Variant), usize>>> = LazyLock::new(Mutex::default);

fn failed(action: &str) -> impl Fn(DriverError) -> Error {
    move |error| Error::Cuda(format!("cannot {action}: {:?}", error.0))
}

impl Gpu {
    pub fn open(ordinal: usize, stream: usize) -> Result<Self> {
        // SAFETY: this only loads the library. Without the check, cudarc panics if it is missing.
        static DRIVER_PRESENT: LazyLock<bool> = LazyLock::new(|| unsafe { sys::is_culib_present() });
        if !*DRIVER_PRESENT {
            return Err(Error::Cuda("no GPU is available: the NVIDIA driver (libcuda) was not found".into()));
        }
        result::init().map_err(|error| Error::Cuda(format!("no GPU is available: {:?}", error.0)))?;
        let count = result::device::get_count().map_err(failed("count the devices"))?;
        if ordinal >= count as usize {
            return Err(Error::Cuda(format!("there is no device {ordinal}: the machine has {count}")));
        }
        let device = result::device::get(ordinal as i32).map_err(failed("open the device"))?;
        let mut contexts = CONTEXTS.lock().unwrap_or_else(PoisonError::into_inner);
        let context = match contexts.get(&device) {
            Some(&context) => context,
            // SAFETY: the driver gave this device.
            None => unsafe { result::primary_ctx::retain(device) }.map_err(failed("open the context"))? as usize,
        };
        contexts.insert(device, context);
        Ok(Self { ordinal, stream, device, context })
    }

    /// Runs `action` with the device's context current, and then restores the caller's.
    fn in_context<T>(&self, action: impl FnOnce() -> Result<T>) -> Result<T> {
        // SAFETY: the context is retained for good, and the pop undoes the push.
        unsafe { sys::cuCtxPushCurrent_v2(self.context as _) }.result().map_err(failed("enter the context"))?;
        let outcome = action();
        unsafe { sys::cuCtxPopCurrent_v2(&mut std::ptr::null_mut()) }.result().map_err(failed("leave the context"))?;
        outcome
    }

    pub fn allocate(&self, bytes: usize) -> Result<u64> {
        // SAFETY: the creator of the `Stream` vouched for the handle.
        self.in_context(|| unsafe { result::malloc_async(self.stream as _, bytes) }.map_err(failed("allocate scratch")))
    }

    /// Frees what `allocate` gave, once the kernels that are already queued have run.
    pub fn free(&self, address: u64) -> Result<()> {
        // SAFETY: only `Scratch` calls this, once for each allocation.
        self.in_context(|| unsafe { result::free_async(address, self.stream as _) }.map_err(failed("free scratch")))
    }

    pub fn launch(
        &self,
        variant: Variant,
        kernel: &str,
        blocks: u32,
        threads: u32,
        arguments: &mut [u64],
    ) -> Result<()> {
        self.in_context(|| {
            let (module, name) = (self.module(variant)?, CString::new(kernel).expect("kernel names are text"));
            // SAFETY: every kernel takes one struct, which `arguments` holds. The creators of the tensors vouched
            // for their memory, and the walks stay inside their layouts.
            unsafe {
                let function = result::module::get_function(module as _, name).map_err(failed("find a kernel"))?;
                let mut parameters = [arguments.as_mut_ptr().cast()];
                result::launch_kernel(function, (blocks, 1, 1), (threads, 1, 1), 0, self.stream as _, &mut parameters)
                    .map_err(failed(&format!("launch {kernel}")))
            }
        })
    }

    fn module(&self, variant: Variant) -> Result<usize> {
        let mut modules = MODULES.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(&module) = modules.get(&(self.device, variant)) {
            return Ok(module);
        }
        // SAFETY: the driver gave this device.
        let attribute =
            |which| unsafe { result::device::get_attribute(self.device, which) }.map_err(failed("query the device"));
        let major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let cubin = nvrtc::compile(variant, (10 * major + minor) as u32)?;
        // SAFETY: the image is a whole cubin, and the driver copies it.
        let module = unsafe { result::module::load_data(cubin.as_ptr().cast()) }.map_err(failed("load the kernels"))?;
        modules.insert((self.device, variant), module as usize);
        Ok(module as usize)
    }
}
