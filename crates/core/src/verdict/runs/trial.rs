//! An implementation, and one run of it.

use crate::variations::Variation;
use crate::verdict::effort::rerun_bytes;
use crate::{Result, Tensor};

/// Inputs in, outputs out. The procedure may call it many times, with other values and wider dtypes.
pub trait Implementation {
    fn run(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>>;

    /// The same, but the gradients under an all-ones upstream may hold any values. That saves a second call.
    fn run_without_ones(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        self.run(inputs)
    }
}

impl<F: FnMut(&[Tensor]) -> Result<Vec<Tensor>>> Implementation for F {
    fn run(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        self(inputs)
    }
}

/// Which inputs a run had. The default is the user's own run.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Recipe {
    pub probe: Option<Variation>,
    pub nudge: Option<Variation>,
    /// The number of a mix of probes, which stands in for those two.
    pub mix: Option<usize>,
    pub wider: bool,
    /// How many runs on the same inputs came before.
    pub again: u8,
}

impl Recipe {
    pub fn probing(variation: Variation) -> Self {
        Self { probe: Some(variation), ..Self::default() }
    }

    /// Whether its gradients under all ones are seldom looked at.
    pub fn may_skip_ones(self) -> bool {
        self.is_probe() || self.wider
    }

    pub fn is_probe(self) -> bool {
        self.probe.is_some() || self.mix.is_some()
    }
}

/// One run of the implementation.
#[derive(Clone)]
pub struct Trial {
    pub recipe: Recipe,
    pub inputs: Vec<Tensor>,
    /// The formula's inputs, which the oracle makes of them.
    pub operands: Vec<Tensor>,
    pub outputs: Vec<Tensor>,
}

/// Outputs that the next run cannot overwrite, as a kernel that reuses its buffer would. Those that
/// are too large to be run again stay where they are.
pub fn kept(outputs: &[Tensor]) -> Vec<Tensor> {
    if bytes_of(outputs) > rerun_bytes() {
        return outputs.to_vec();
    }
    let mut copies: Vec<Tensor> = Vec::new();
    for output in outputs {
        let earlier = outputs.iter().zip(&copies).find(|(other, _)| other.is_same_view(output));
        copies.push(earlier.map_or_else(|| output.copied(), |(_, copy)| copy.clone()));
    }
    copies
}

pub fn bytes_of<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> usize {
    tensors.into_iter().map(|tensor| tensor.count() * tensor.dtype().size()).sum()
}

pub fn same_shapes(a: &[Tensor], b: &[Tensor]) -> bool {
    a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a.shape() == b.shape())
}
