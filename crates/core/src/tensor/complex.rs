//! Complex tensors as real ones with a last axis of 2.

use super::Tensor;
use crate::{DType, Result, ensure};

impl Tensor {
    /// The same memory as real and imaginary parts. A real tensor stays as it is.
    pub fn parts(&self) -> Self {
        let Some(part) = self.dtype.part() else { return self.clone() };
        let strides: Vec<isize> = self.strides.iter().map(|stride| 2 * stride).chain([1]).collect();
        Self::strided(part, &[&self.shape[..], &[2]].concat(), &strides, 2 * self.offset, self.storage.clone())
            .expect("they are the same bytes")
    }

    /// The complex numbers that these are the parts of.
    pub fn joined(&self) -> Result<Self> {
        let dtype = [DType::Complex32, DType::Complex64, DType::Complex128]
            .into_iter()
            .find(|own| own.part() == Some(self.dtype));
        ensure!(dtype.is_some() && self.shape.last() == Some(&2), "{self:?} holds no complex numbers");
        let bytes = std::sync::Arc::new(self.bytes(0, self.count()).into_owned());
        Self::contiguous(dtype.unwrap_or(DType::Complex128), &self.shape[..self.shape.len() - 1], bytes)
    }

    pub fn conjugated(&self) -> Result<Self> {
        let parts = self.parts();
        parts.map(parts.dtype, |index, value| if index % 2 == 1 { -value } else { value }).joined()
    }

    /// A real tensor that is as far from the moduli of `origin` as this one is from `origin`. So whatever measures
    /// real errors measures the modulus of a complex one. Both have the same shape.
    pub fn along_moduli_of(&self, origin: &Self) -> Self {
        let reader = |tensor: &Self| {
            let (parts, is_complex) = (tensor.parts(), tensor.dtype.part().is_some());
            move |at: usize| if is_complex { [parts.get(2 * at), parts.get(2 * at + 1)] } else { [parts.get(at), 0.0] }
        };
        let (own, other) = (reader(self), reader(origin));
        let dtype =
            Some(self.dtype.part().unwrap_or(self.dtype)).filter(|own| own.is_float()).unwrap_or(DType::Float64);
        let format = dtype.format().unwrap_or(crate::Format::Float64);
        let placed = |at: usize| {
            let ([a, b], [c, d]) = (own(at), other(at));
            let (size, distance) = (format.round(c.hypot(d)), (a - c).hypot(b - d));
            match (a.hypot(b), size) {
                _ if a.is_nan() || b.is_nan() => f64::NAN,
                (own, size) if !(own + size).is_finite() => {
                    if (a, b) == (c, d) || size.is_finite() {
                        own
                    } else {
                        -own
                    }
                }
                _ => size + if distance > 0.0 { distance.max(format.ulp(size)) } else { 0.0 },
            }
        };
        Self::from_blocks(dtype, &self.shape, |start, block| {
            block.iter_mut().zip(start..).for_each(|(value, at)| *value = placed(at))
        })
    }
}
