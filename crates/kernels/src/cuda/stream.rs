//! Where CUDA kernels are queued, and how tensors come to be there.
#![expect(unsafe_code, reason = "only the caller can vouch for a stream handle or a device address")]

use std::fmt;

use super::driver::Gpu;
use super::{Variant, host};
use crate::error::require;
use crate::tensor::Memory;
use crate::{Layout, Result, Tensor, TensorMut};

/// A CUDA stream. Operators queue their kernels on it, and return without waiting.
#[derive(Debug, PartialEq)]
pub struct Stream {
    /// `None` for the host build.
    gpu: Option<Gpu>,
}

static HOST_BUILD: Stream = Stream { gpu: None };

impl Stream {
    /// The default stream of a GPU, or an error that says why there is none.
    pub fn default_of(device: usize) -> Result<Self> {
        // SAFETY: the null stream is always valid.
        unsafe { Self::from_raw(device, 0) }
    }

    /// # Safety
    ///
    /// `handle` is a `CUstream` of the device's primary context, and outlives the result.
    pub unsafe fn from_raw(device: usize, handle: usize) -> Result<Self> {
        Ok(Self { gpu: Some(Gpu::open(device, handle)?) })
    }

    pub(super) fn scratch(&self, words: usize) -> Result<Scratch<'_>> {
        let words = words.max(1);
        Ok(match &self.gpu {
            Some(gpu) => Scratch::Gpu(gpu, gpu.allocate(words * size_of::<f64>())?),
            // Device memory starts out undefined. NaN makes a kernel that relies on it fail its tests.
            None => Scratch::Host(vec![std::cell::Cell::new(f64::NAN); words]),
        })
    }

    pub(super) fn launch(
        &self,
        variant: Variant,
        kernel: &str,
        blocks: u32,
        threads: u32,
        arguments: &mut [u64],
    ) -> Result<()> {
        match &self.gpu {
            Some(gpu) => gpu.launch(variant, kernel, blocks, threads, arguments),
            None => host::launch(variant, kernel, blocks, threads, arguments),
        }
    }
}

impl fmt::Display for Stream {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.gpu {
            Some(gpu) => write!(formatter, "cuda:{} (stream {:#x})", gpu.ordinal, gpu.stream),
            None => formatter.write_str("the host build of the CUDA kernels"),
        }
    }
}

/// Device memory that lives until the kernels queued before its drop have run.
pub(super) enum Scratch<'a> {
    Gpu(&'a Gpu, u64),
    Host(Vec<std::cell::Cell<f64>>),
}

impl Scratch<'_> {
    pub fn address(&self) -> u64 {
        match self {
            Self::Gpu(_, address) => *address,
            Self::Host(words) => words.as_ptr() as u64,
        }
    }
}

impl Drop for Scratch<'_> {
    fn drop(&mut self) {
        if let Self::Gpu(gpu, address) = self {
            // A failure here is a broken context, which the caller's next call reports.
            let _ = gpu.free(*address);
        }
    }
}

fn device_memory<'a, B>(layout: &Layout, address: u64, stream: &'a Stream) -> Result<Memory<'a, B>> {
    let aligned = address.is_multiple_of(layout.dtype().size() as u64) || layout.element_count() == 0;
    require!("tensor", aligned, "{} at address {address:#x} is misaligned", layout.dtype());
    Ok(Memory::Device { address, stream })
}

fn first_element(layout: &Layout, lowest: *const u8) -> u64 {
    lowest as u64 + layout.byte_span().start.unsigned_abs() as u64
}

impl<'a> Tensor<'a> {
    /// A tensor in device memory, with its first element at `address`.
    ///
    /// # Safety
    ///
    /// The stream's device can read the whole layout there, until the kernels that are given this tensor have run.
    pub unsafe fn on_stream(layout: Layout, address: u64, stream: &'a Stream) -> Result<Self> {
        Ok(Self { memory: device_memory(&layout, address, stream)?, layout })
    }

    /// Hands a host tensor to the CUDA kernels, built for the host by the C++ compiler (`CXX`, or `c++`).
    ///
    /// It is slow, and is meant for checking them on a machine without a GPU.
    pub fn via_host_build(self) -> Result<Self> {
        let Memory::Host(bytes) = self.memory else { return Ok(self) };
        let address = first_element(&self.layout, bytes.as_ptr());
        Ok(Self { memory: device_memory(&self.layout, address, &HOST_BUILD)?, layout: self.layout })
    }
}

impl<'a> TensorMut<'a> {
    /// A tensor in device memory, with its first element at `address`.
    ///
    /// # Safety
    ///
    /// As for [`Tensor::on_stream`], with writing. No other argument of the same call shares its memory.
    pub unsafe fn on_stream(layout: Layout, address: u64, stream: &'a Stream) -> Result<Self> {
        let memory = device_memory(&layout, address, stream)?;
        Self::in_memory(layout, memory)
    }

    /// See [`Tensor::via_host_build`].
    pub fn via_host_build(self) -> Result<Self> {
        let Memory::Host(bytes) = self.memory else { return Ok(self) };
        let address = first_element(&self.layout, bytes.as_mut_ptr());
        Ok(Self { memory: device_memory(&self.layout, address, &HOST_BUILD)?, layout: self.layout })
    }
}
