//! A framework's own `exp`, `erf` and the like, which a plan may borrow where no known library has their bits.

use std::collections::HashMap;
use std::fmt;
use std::hash::{DefaultHasher, Hasher};
use std::sync::{Arc, Mutex, PoisonError};

use crate::formula::{Accuracy, Map};
use crate::{DType, Format, Result, Tensor, ensure};

/// A vector loop may end in scalar code with another function, so arguments are padded to whole vectors.
const VECTOR: usize = 64;

/// The search asks for the same blocks again and again. So many are remembered.
const REMEMBERED: usize = 1 << 12;

/// From a framework's name, a function's name and its arguments, to the results.
type Function = dyn Fn(&str, &str, Tensor) -> Result<Tensor> + Send + Sync;

struct Lent {
    function: Box<Function>,
    known: Mutex<HashMap<(Map, u64), Vec<f64>>>,
}

/// A way to call frameworks, or by default none.
#[derive(Clone, Default)]
pub struct Lender(Option<Arc<Lent>>);

impl Lender {
    pub fn new(function: impl Fn(&str, &str, Tensor) -> Result<Tensor> + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(Lent { function: Box::new(function), known: Mutex::default() })))
    }

    pub(crate) fn values(&self, framework: &str, map: Map, working: Format, args: &[f64]) -> Result<Vec<f64>> {
        let Some(lent) = &self.0 else {
            crate::bail!("the plan borrows {} from {framework}, so it runs only from Python", map.name())
        };
        let mut hasher = DefaultHasher::new();
        hasher.write(framework.as_bytes());
        hasher.write_i32(working.precision());
        hasher.write(bytemuck::cast_slice(args));
        let (key, known) = ((map, hasher.finish()), || lent.known.lock().unwrap_or_else(PoisonError::into_inner));
        if let Some(values) = known().get(&key) {
            return Ok(values.clone());
        }
        let mut padded = args.to_vec();
        padded.resize(args.len().next_multiple_of(VECTOR), 0.5);
        let dtype = if working == Format::Float64 { DType::Float64 } else { DType::Float32 };
        let mut values =
            (lent.function)(framework, map.name(), Tensor::from_values(dtype, &[padded.len()], &padded)?)?.to_vec();
        ensure!(values.len() == padded.len(), "{} of {framework} is not pointwise", map.name());
        values.truncate(args.len());
        let mut known = known();
        if known.len() >= REMEMBERED {
            known.clear();
        }
        known.insert(key, values.clone());
        Ok(values)
    }
}

impl Map {
    /// Whether libraries differ in it. Some take a square root by Newton's method.
    pub(crate) fn varies_by_library(self) -> bool {
        self.accuracy() == Accuracy::Library || self == Map::Sqrt
    }
}

impl fmt::Debug for Lender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Lender")
    }
}

/// A plan is the same plan whoever calls the framework for it.
impl PartialEq for Lender {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}
