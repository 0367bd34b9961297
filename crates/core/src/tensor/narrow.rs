//! Whole tensors to and from narrow formats.

use std::sync::Arc;

use super::Tensor;
use crate::{Cast, DType, Format, Result, ensure};

impl Tensor {
    /// Bytes as the codes of a narrow dtype. Any other tensor or dtype changes nothing.
    pub fn as_codes_of(&self, dtype: DType) -> Self {
        let is_meant = self.dtype == DType::UInt8 && dtype.unpacked().format().is_some_and(Format::is_narrow);
        Self { dtype: if is_meant { dtype } else { self.dtype }, ..self.clone() }
    }

    /// Packed values one to an element, which lengthens the last axis.
    pub fn unpacked(&self) -> Self {
        if self.dtype == self.dtype.unpacked() {
            return self.clone();
        }
        let codes: Vec<u8> = self.bytes(0, self.count()).iter().flat_map(|byte| [byte & 15, byte >> 4]).collect();
        let (last, others) = self.shape.split_last().unwrap_or((&1, &[]));
        Self::contiguous(self.dtype.unpacked(), &[others, &[2 * last]].concat(), Arc::new(codes))
            .expect("there is a code for each element")
    }
}

impl Cast {
    /// The rounded values, in the tensor's own dtype.
    pub fn on_tensor(self, tensor: &Tensor) -> Result<Tensor> {
        let holds = |own: Format| {
            let has_range = own.largest() >= self.format.largest();
            !own.is_narrow() && own.precision() >= self.format.precision() && has_range
        };
        ensure!(tensor.dtype.format().is_some_and(holds), "{} cannot hold the values of {}", tensor.dtype, self.format);
        Ok(tensor.map(tensor.dtype, |_, value| self.apply(value)))
    }
}

impl Format {
    pub fn codes_of(self, values: &Tensor) -> Result<Tensor> {
        ensure!(self.is_narrow(), "a code of {self} does not fit a byte");
        Ok(values.map(DType::UInt8, |_, value| self.encode(value) as f64))
    }

    pub fn values_of(self, codes: &Tensor) -> Result<Tensor> {
        ensure!(self.is_narrow(), "a code of {self} does not fit a byte");
        ensure!(!codes.dtype.is_float(), "codes are integers, not {}", codes.dtype);
        let (least, count) = (if self.bits() == 8 { -128.0 } else { 0.0 }, f64::from(1 << self.bits()));
        let is_no_code = |code: f64| !(least..count).contains(&code);
        ensure!(!codes.any(is_no_code), "a code of {self} is under {count}: unpack the bytes first");
        Ok(codes.map(DType::Float32, |_, code| self.decode(code as i64 as u64)))
    }
}
