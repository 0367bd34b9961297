//! The `exp`, `tanh` and the like of well-known libraries, bit for bit.
//!
//! The C library's are called. No crate gives the others on stable Rust, so each is a small formula of float32 steps,
//! which plans run and emitted source spells out. The tests compare them with the libraries in PyTorch and Paddle.

mod c_library;
mod eigen;
mod estimates;
mod intel;
mod pairs;
mod sleef;
mod steps;

use std::fmt;
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use crate::Format;
use crate::formula::Map;
use steps::Function;
pub(crate) use steps::Recipe;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Library {
    /// The one of the machine that runs the plan.
    Libm,
    /// With fused multiply-add, to one unit in the last place.
    Sleef,
    /// Without fused multiply-add, as Paddle has it.
    Eigen,
    /// On AVX2.
    Onednn,
    /// Its vector mathematics, on processors that are not Intel's.
    Mkl,
    /// PyTorch's own, in its vector type.
    Aten,
}

const FUNCTIONS: [(Library, Map, Function); 18] = [
    (Library::Sleef, Map::Exp, |[x, _]| sleef::exp(x)),
    (Library::Sleef, Map::Expm1, |[x, _]| sleef::expm1(x)),
    (Library::Sleef, Map::Log, |[x, _]| sleef::log(x)),
    (Library::Sleef, Map::Log1p, |[x, _]| sleef::log1p(x)),
    (Library::Sleef, Map::Tanh, |[x, _]| sleef::tanh(x)),
    (Library::Sleef, Map::Sinh, |[x, _]| sleef::sinh(x)),
    (Library::Sleef, Map::Cosh, |[x, _]| sleef::cosh(x)),
    (Library::Sleef, Map::Pow, |[x, y]| sleef::pow(x, y)),
    (Library::Eigen, Map::Exp, |[x, _]| eigen::exp(x)),
    (Library::Eigen, Map::Expm1, |[x, _]| eigen::expm1(x)),
    (Library::Eigen, Map::Log, |[x, _]| eigen::log(x)),
    (Library::Eigen, Map::Pow, |[x, y]| eigen::pow(x, y)),
    (Library::Eigen, Map::Tanh, |[x, _]| eigen::tanh(x)),
    (Library::Eigen, Map::Erf, |[x, _]| eigen::erf(x)),
    (Library::Onednn, Map::Exp, |[x, _]| intel::onednn_exp(x)),
    (Library::Onednn, Map::Erf, |[x, _]| steps::erf_from(x, intel::onednn_exp)),
    (Library::Mkl, Map::Exp, |[x, _]| intel::mkl_exp(x)),
    (Library::Aten, Map::Erf, |[x, _]| steps::erf_from(x, sleef::exp)),
];

impl Library {
    pub const ALL: [Self; 6] = [Self::Libm, Self::Sleef, Self::Eigen, Self::Onednn, Self::Mkl, Self::Aten];

    /// The steps of its float32 function.
    pub fn recipe(self, map: Map) -> Option<&'static Recipe> {
        static RECIPES: LazyLock<Vec<Recipe>> =
            LazyLock::new(|| FUNCTIONS.iter().map(|row| Recipe::of(row.2)).collect());
        FUNCTIONS.iter().position(|row| (row.0, row.1) == (self, map)).map(|nth| &RECIPES[nth])
    }

    /// A function that depends on this machine, and so has no recipe.
    fn called(self, map: Map, working: Format) -> Option<fn(f64, f64) -> f64> {
        match self {
            Self::Libm => c_library::function(map, working),
            Self::Eigen if working == Format::Float32 => estimates::function(map),
            _ => None,
        }
    }

    pub fn has(self, map: Map, working: Format) -> bool {
        self.called(map, working).is_some() || (working == Format::Float32 && self.recipe(map).is_some())
    }

    /// The library must have the function.
    pub fn values(self, map: Map, working: Format, args: &[&[f64]], out: &mut [f64]) {
        if let Some(recipe) = self.recipe(map) {
            recipe.values(args, out);
        } else if let Some(function) = self.called(map, working) {
            let pairs = args[0].iter().zip(args[map.arity() - 1]);
            out.iter_mut().zip(pairs).for_each(|(out, (&a, &b))| *out = function(a, b));
        }
    }

    /// What the names of its functions start with, in an expression.
    pub fn prefix(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

impl fmt::Display for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Libm => "the C library",
            Self::Sleef => "SLEEF",
            Self::Eigen => "Eigen",
            Self::Onednn => "oneDNN",
            Self::Mkl => "MKL",
            Self::Aten => "PyTorch's vector code",
        })
    }
}
