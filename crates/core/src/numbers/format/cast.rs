//! Rounding modes and saturation. Both belong to a cast, not to its format.

use serde::{Deserialize, Serialize};

use super::{Format, Specials};
use crate::{Error, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    TiesToEven,
    TiesAway,
    TiesTowardZero,
    TowardZero,
    Up,
    Down,
}

impl Mode {
    #[inline(always)]
    pub fn to_whole(self, x: f64) -> f64 {
        match self {
            Self::TiesToEven => x.round_ties_even(),
            Self::TiesTowardZero if x.fract().abs() == 0.5 => x.trunc(),
            Self::TiesAway | Self::TiesTowardZero => x.round(),
            Self::TowardZero => x.trunc(),
            Self::Up => x.ceil(),
            Self::Down => x.floor(),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Cast {
    pub format: Format,
    pub mode: Mode,
    /// Whatever is too large, infinity too, gives the largest number.
    pub saturates: bool,
}

impl Cast {
    /// What a framework's `astype` does.
    pub const fn plain(format: Format) -> Self {
        let mode = if matches!(format, Format::HiFloat8) { Mode::TiesAway } else { Mode::TiesToEven };
        Self { format, mode, saturates: false }
    }

    /// Without a mode, the format's own.
    pub fn parse(format: &str, mode: Option<&str>, saturates: bool) -> Result<Self> {
        let plain = Self::plain(Format::parse(format)?);
        let mode = mode.map(|name| serde_json::from_value(name.into())).transpose();
        Ok(Self {
            mode: mode.map_err(|cause| Error::Invalid(format!("rounding: {cause}")))?.unwrap_or(plain.mode),
            saturates,
            ..plain
        })
    }

    pub fn apply(self, x: f64) -> f64 {
        let Self { format, mode, saturates } = self;
        let specials = format.record().specials;
        let x = match specials {
            // The format has no sign and no zero. This follows PyTorch; ml_dtypes gives NaN for both.
            Specials::PowersOfTwo if !x.is_nan() => x.abs().max(format.smallest_normal()),
            _ => x,
        };
        let rounded = if x.is_finite() { mode.to_whole(x / format.ulp(x)) * format.ulp(x) } else { x };
        if rounded.abs() > format.largest() {
            let shrinks = mode == Mode::TowardZero || mode == if x > 0.0 { Mode::Down } else { Mode::Up };
            let stays_finite = saturates || (shrinks && x.is_finite());
            return if stays_finite { format.largest() } else { format.overflow() }.copysign(x);
        }
        if rounded == 0.0 && !format.is_regular() { 0.0 } else { rounded }
    }
}
