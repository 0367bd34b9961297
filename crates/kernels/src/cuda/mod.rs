//! The CUDA kernels, compiled at run time by NVRTC and launched on the caller's memory and stream.
//!
//! Nothing is linked: the driver and NVRTC are loaded when first needed, so one build serves machines with and
//! without a GPU. The same source also builds for the host, which is how it is tested without one; see
//! [`Tensor::via_host_build`](crate::Tensor::via_host_build).

mod divider;
mod driver;
pub(crate) mod group_norm;
mod host;
mod launch;
mod nvrtc;
pub(crate) mod p_norm;
pub(crate) mod pool;
mod stream;

pub use nvrtc::{compile, prefer_nvrtc};
pub use stream::Stream;

use crate::DType;

/// One compilation of the source.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Variant {
    pub dtype: DType,
    /// Whether indices have 64 bits, as they need to from 2^31 on.
    pub wide_index: bool,
}

impl Variant {
    fn index_bits(self) -> u32 {
        if self.wide_index { 64 } else { 32 }
    }

    /// The CUDA source of every kernel. It includes no header.
    pub fn source(self) -> String {
        let files = concat!(
            include_str!("source/numbers.cu"),
            include_str!("source/launch.cu"),
            include_str!("source/p_norm.cu"),
            include_str!("source/pool.cu"),
            include_str!("source/group_norm.cu"),
        );
        format!("#define STORAGE_{}\n#define INDEX_BITS {}\n{files}", self.dtype, self.index_bits())
    }
}
