//! p-norm, adaptive average pooling and GroupNorm, forward and backward, on CPU and CUDA.
//!
//! By default a kernel computes wide, rounds once, and does not overflow where its result is finite.
//! [`Mode::Compatible`] rounds where PyTorch 2.12 does. Results never depend on the number of threads.
//!
//! An operator is a struct of attributes. It says what layout its result should have, and writes into
//! memory that the caller provides, on the device that the tensors are on.
//!
//! ```
//! use lastbit_kernels::{DType, Layout, PNorm, Tensor, TensorMut};
//!
//! let values = [3.0f32, 4.0, 3e30, 4e30];
//! let x = Tensor::new(Layout::contiguous(DType::F32, &[2, 2])?, bytemuck::cast_slice(&values))?;
//! let row_norms = PNorm { p: 2.0, dims: vec![1], keepdim: false };
//!
//! let mut norms = [0.0f32; 2];
//! let layout = row_norms.output_layout(x.layout())?;
//! row_norms.forward(&x, &mut TensorMut::new(layout, bytemuck::cast_slice_mut(&mut norms))?)?;
//! assert_eq!(norms, [5.0, 5e30]);
//! # Ok::<(), lastbit_kernels::Error>(())
//! ```

mod cpu;
pub mod cuda;
mod dispatch;
mod error;
mod group_norm;
mod layout;
mod mode;
mod p_norm;
mod pool;
mod tensor;

pub use error::{Error, Result};
pub use group_norm::{GroupNorm, GroupNormGradients};
pub use layout::{DType, Layout};
pub use mode::Mode;
pub use p_norm::PNorm;
pub use pool::AdaptiveAvgPool2d;
pub use tensor::{Tensor, TensorMut};
