//! Accurate, or bit-for-bit with PyTorch.

use crate::DType;

/// Where a kernel rounds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub enum Mode {
    /// Compute wide and round once.
    #[default]
    Accurate,
    /// In float16 and bfloat16, round where PyTorch 2.12 does on the same device. Other dtypes are unaffected.
    Compatible,
}

impl Mode {
    /// `Compatible` if `FLAGS_use_accuracy_compatible_kernel` is `1` or `true`.
    pub fn from_env() -> Self {
        match std::env::var("FLAGS_use_accuracy_compatible_kernel") {
            Ok(value) if value == "1" || value.eq_ignore_ascii_case("true") => Self::Compatible,
            _ => Self::Accurate,
        }
    }

    pub(crate) fn imitates(self, dtype: DType) -> bool {
        self == Self::Compatible && dtype.size() == 2
    }
}
