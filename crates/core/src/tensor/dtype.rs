//! Element types, and the many ways people spell them.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Error, Format, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub enum DType {
    Float64,
    Float32,
    Float16,
    BFloat16,
    Float8E4M3,
    Float8E5M2,
    Float8E4M3Fnuz,
    Float8E5M2Fnuz,
    Float8E8M0,
    HiFloat8,
    /// These three take a byte each, as in `ml_dtypes`.
    Float6E3M2,
    Float6E2M3,
    Float4E2M1,
    /// Two values a byte, the first in the low half. It counts as a byte until it is unpacked.
    Float4E2M1Pair,
    Int64,
    Int32,
    Int16,
    Int8,
    UInt64,
    UInt32,
    UInt16,
    UInt8,
    Bool,
    /// Only stored and compared as such. All else works on [`crate::Tensor::parts`].
    Complex32,
    Complex64,
    Complex128,
}

/// Each type with its size in bytes, its format, and its names, the usual one first.
const TABLE: [(DType, usize, Option<Format>, &[&str]); 26] = [
    (DType::Float64, 8, Some(Format::Float64), &["float64", "fp64", "f64", "double"]),
    (DType::Float32, 4, Some(Format::Float32), &["float32", "fp32", "f32", "float", "single"]),
    (DType::Float16, 2, Some(Format::Float16), &["float16", "fp16", "f16", "half"]),
    (DType::BFloat16, 2, Some(Format::BFloat16), &["bfloat16", "bf16"]),
    (
        DType::Float8E4M3,
        1,
        Some(Format::Float8E4M3),
        &["float8_e4m3fn", "float8_e4m3", "f8_e4m3", "e4m3fn", "fp8_e4m3", "e4m3"],
    ),
    (DType::Float8E5M2, 1, Some(Format::Float8E5M2), &["float8_e5m2", "f8_e5m2", "fp8_e5m2", "e5m2"]),
    (DType::Float8E4M3Fnuz, 1, Some(Format::Float8E4M3Fnuz), &["float8_e4m3fnuz", "f8_e4m3fnuz", "e4m3fnuz"]),
    (DType::Float8E5M2Fnuz, 1, Some(Format::Float8E5M2Fnuz), &["float8_e5m2fnuz", "f8_e5m2fnuz", "e5m2fnuz"]),
    (DType::Float8E8M0, 1, Some(Format::Float8E8M0), &["float8_e8m0fnu", "f8_e8m0", "float8_e8m0", "ue8m0", "e8m0"]),
    (DType::HiFloat8, 1, Some(Format::HiFloat8), &["hifloat8", "hif8"]),
    (DType::Float6E3M2, 1, Some(Format::Float6E3M2), &["float6_e3m2fn", "f6_e3m2", "fp6_e3m2", "e3m2"]),
    (DType::Float6E2M3, 1, Some(Format::Float6E2M3), &["float6_e2m3fn", "f6_e2m3", "fp6_e2m3", "e2m3"]),
    (DType::Float4E2M1, 1, Some(Format::Float4E2M1), &["float4_e2m1fn", "float4_e2m1", "fp4_e2m1", "e2m1"]),
    (DType::Float4E2M1Pair, 1, None, &["float4_e2m1fn_x2", "e2m1x2"]),
    (DType::Int64, 8, None, &["int64", "i64", "long"]),
    (DType::Int32, 4, None, &["int32", "i32", "int"]),
    (DType::Int16, 2, None, &["int16", "i16", "short"]),
    (DType::Int8, 1, None, &["int8", "i8"]),
    (DType::UInt64, 8, None, &["uint64", "u64"]),
    (DType::UInt32, 4, None, &["uint32", "u32"]),
    (DType::UInt16, 2, None, &["uint16", "u16"]),
    (DType::UInt8, 1, None, &["uint8", "u8"]),
    (DType::Bool, 1, None, &["bool", "boolean"]),
    (DType::Complex32, 4, None, &["complex32", "chalf"]),
    (DType::Complex64, 8, None, &["complex64", "c64", "cfloat", "ComplexFloat"]),
    (DType::Complex128, 16, None, &["complex128", "c128", "cdouble", "ComplexDouble"]),
];

impl DType {
    /// Reads `float16`, `fp16`, `half`, `torch.float16`, `FLOAT16` and the like.
    pub fn parse(name: &str) -> Result<Self> {
        let bare = name.trim().rsplit('.').next().unwrap_or_default();
        let row = TABLE.iter().find(|row| row.3.iter().any(|known| known.eq_ignore_ascii_case(bare)));
        row.map(|row| row.0).ok_or_else(|| Error::Invalid(format!("unknown dtype {name:?}")))
    }

    pub fn name(self) -> &'static str {
        TABLE[self as usize].3[0]
    }

    pub fn size(self) -> usize {
        TABLE[self as usize].1
    }

    pub fn format(self) -> Option<Format> {
        TABLE[self as usize].2
    }

    pub fn is_float(self) -> bool {
        self.format().is_some()
    }

    /// The type of the values that one element holds.
    pub fn unpacked(self) -> Self {
        if self == Self::Float4E2M1Pair { Self::Float4E2M1 } else { self }
    }

    /// The type of a complex number's two parts.
    pub fn part(self) -> Option<Self> {
        match self {
            Self::Complex32 => Some(Self::Float16),
            Self::Complex64 => Some(Self::Float32),
            Self::Complex128 => Some(Self::Float64),
            _ => None,
        }
    }

    /// The least and the greatest value of an integer or boolean type.
    pub fn integer_range(self) -> Option<(f64, f64)> {
        let count = 2f64.powi(8 * self.size() as i32);
        match self {
            Self::Bool => Some((0.0, 1.0)),
            Self::Float4E2M1Pair | Self::UInt8 | Self::UInt16 | Self::UInt32 | Self::UInt64 => Some((0.0, count - 1.0)),
            Self::Int8 | Self::Int16 | Self::Int32 | Self::Int64 => Some((-count / 2.0, count / 2.0 - 1.0)),
            _ => None,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl From<DType> for String {
    fn from(dtype: DType) -> Self {
        dtype.name().into()
    }
}

impl TryFrom<String> for DType {
    type Error = Error;

    fn try_from(name: String) -> Result<Self> {
        Self::parse(&name)
    }
}
