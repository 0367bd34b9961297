//! Several probes in one call, each in its own slices of the inputs.
//!
//! Where the slices of an output do not depend on each other, a large call repeats a few distinct ones. The truth is
//! then needed for those alone.

use crate::Tensor;
use crate::eval::Slices;
use crate::formula::{Formula, Op};
use crate::variations::Variation;
use crate::verdict::runs::trial::Recipe;

/// The most probes in one call. It is prime, so that each probe meets every place in a kernel's tiles.
pub const MAX_MIXED: usize = 13;

/// The distinct slices of each probe, where slices repeat. One is enough if it has so many elements.
const DISTINCT: usize = 4;
const LONG_SLICE: usize = 1 << 14;

/// How a case falls into slices along its leading axes.
pub struct Slicing {
    pub count: usize,
    /// For each input that is cut: how many axes its slices are numbered by, and the shape of a slice.
    inputs: Vec<Option<(usize, Vec<usize>)>>,
    /// For each output, whether a slice of it depends on the same slice of those inputs alone.
    pub outputs: Vec<bool>,
    /// Equal slices of the inputs that reruns change give equal slices of those outputs.
    repeats: bool,
}

/// How many leading axes of a shape `count` slices take, and the shape of one. They may take a part of the next axis.
fn cut(shape: &[usize], count: usize) -> Option<(usize, Vec<usize>)> {
    let before = |axes: usize| shape[..axes].iter().product::<usize>();
    let axes = (1..=shape.len()).find(|&axes| before(axes) % count == 0 && count.is_multiple_of(before(axes - 1)))?;
    Some((axes, [&[before(axes) / count], &shape[axes..]].concat()))
}

impl Slicing {
    /// The finest that suits the largest output. Rows stay whole. None if no output has independent slices.
    pub fn of(formula: &Formula, inputs: &[Tensor], variable: &[usize]) -> Option<Self> {
        let largest = formula.roots().into_iter().rev().max_by_key(|&root| formula.nodes[root].count())?;
        let shapes = variable.iter().map(|&input| inputs[input].shape()).chain([&formula.nodes[largest].shape[..]]);
        let leading = |shape: &[usize]| Slices::counts(&shape[..shape.len() - usize::from(shape.len() > 1)]);
        let mut counts: Vec<usize> = shapes.flat_map(leading).collect();
        counts.sort_unstable_by(|a, b| b.cmp(a));
        counts.dedup();
        let suits =
            |slicing: &Self| formula.roots().iter().zip(&slicing.outputs).any(|(&root, &own)| own && root == largest);
        counts.into_iter().map(|count| Self::by(formula, inputs, variable, count)).find(suits)
    }

    fn by(formula: &Formula, inputs: &[Tensor], variable: &[usize], count: usize) -> Self {
        let mut slicing = Self { count, inputs: vec![None; inputs.len()], outputs: Vec::new(), repeats: true };
        let mut is_shared = vec![false; inputs.len()];
        for root in formula.roots() {
            let sources = formula.ancestry(&[root]).filter(|(_, node)| matches!(node.op, Op::Input(_) | Op::Position));
            let (mut own, mut shared, mut repeats) = (Vec::new(), Vec::new(), true);
            let slices = Slices::of(formula, root, count);
            let mut is_independent = slices.is_some();
            for ((id, node), slices) in sources.zip(slices.iter().cycle()) {
                match node.op {
                    Op::Input(input) if variable.contains(&input) && slices.is_shared(id) => {
                        shared.push(input);
                        repeats &= slices.is_same_in_all_slices(id);
                    }
                    Op::Input(input) if variable.contains(&input) => {
                        let parts =
                            cut(inputs[input].shape(), count).filter(|_| slices.is_own(id) && !is_shared[input]);
                        is_independent &= parts.is_some();
                        own.push((input, parts));
                    }
                    // The added inputs of an oracle are the same everywhere until they follow a run.
                    Op::Input(input) if input >= inputs.len() => {}
                    _ => repeats &= slices.is_same_in_all_slices(id),
                }
            }
            is_independent &= !own.is_empty() && shared.iter().all(|&input| slicing.inputs[input].is_none());
            if is_independent {
                own.into_iter().for_each(|(input, parts)| slicing.inputs[input] = parts);
                shared.into_iter().for_each(|input| is_shared[input] = true);
                slicing.repeats &= repeats;
            }
            slicing.outputs.push(is_independent);
        }
        slicing
    }

    /// Whether a variation puts large values at the ends of an axis that numbers the slices.
    pub fn runs_across(&self, variation: Variation) -> bool {
        let Variation::Ends { input, axis, .. } = variation else { return false };
        self.inputs[input].as_ref().is_some_and(|(axes, shape)| axis + usize::from(shape.len() == 1) < *axes)
    }

    /// Whether a variation can be made in some slices and not in others.
    pub fn can_mix(&self, variation: Variation, variable: &[usize]) -> bool {
        let changed = variation.input().map_or(variable.to_vec(), |input| vec![input]);
        changed.iter().all(|&input| self.inputs[input].is_some()) && !self.runs_across(variation)
    }

    /// After how many slices a mix of so many probes repeats: all of them, unless that saves half the work.
    pub fn period(&self, probes: usize) -> usize {
        let is_long = self.inputs.iter().flatten().any(|(_, shape)| shape.iter().product::<usize>() >= LONG_SLICE);
        let period = probes * if is_long { 1 } else { DISTINCT };
        if self.repeats && 2 * period <= self.count { period } else { self.count }
    }

    /// Slice `n` gets probe `n % probes.len()`. Only a lone probe may change an input that the slices share.
    /// `vary` makes a probe's inputs from others.
    pub fn mixed(
        &self,
        given: &[Tensor],
        probes: &[Recipe],
        vary: impl Fn(Recipe, &[Tensor]) -> Vec<Tensor>,
    ) -> Vec<Tensor> {
        let (period, step) = (self.period(probes.len()), probes.len());
        let len = |input: &Tensor| input.count() / self.count;
        let of_probe = |(nth, probe): (usize, &Recipe)| {
            let slices = (period - nth).div_ceil(step);
            let part = |(input, cut): (&Tensor, &Option<(usize, Vec<usize>)>)| match cut {
                Some((_, shape)) => {
                    let shape = [&[slices * shape[0]], &shape[1..]].concat();
                    input.of_slices(&shape, (len(input), slices), |slice| (input, nth + slice * step))
                }
                None => input.clone(),
            };
            let merged = |variation: Variation| match variation.input().and_then(|input| self.inputs[input].as_ref()) {
                Some((axes, _)) => variation.with_axes_merged(*axes),
                None => variation,
            };
            vary(
                Recipe { probe: probe.probe.map(merged), ..*probe },
                &given.iter().zip(&self.inputs).map(part).collect::<Vec<_>>(),
            )
        };
        let parts: Vec<Vec<Tensor>> = probes.iter().enumerate().map(of_probe).collect();
        let whole = |(nth, input): (usize, &Tensor)| match self.inputs[nth] {
            Some(_) => {
                let source = |slice: usize| (&parts[slice % step][nth], slice / step);
                input.of_slices(input.shape(), (len(input), period), source).with_strides_of(input)
            }
            None => parts[0][nth].clone(),
        };
        given.iter().enumerate().map(whole).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::verdict::testing::{drawn, rms_norm};

    #[test]
    fn each_row_gets_its_probe() {
        let formula = rms_norm(1e-6);
        let (inputs, times) =
            (drawn(&formula), |exponent| Recipe::probing(Variation::Times { input: Some(0), exponent }));
        let vary = |probe: Recipe, inputs: &[Tensor]| probe.probe.unwrap().apply(inputs, &[0, 1]);
        let mixed = Slicing::of(&formula, &inputs, &[0, 1]).unwrap().mixed(&inputs, &[times(1), times(3)], vary);
        let expected = |index: usize| inputs[0].get(index % (8 * 96)) * [2.0, 8.0][index / 96 % 2];
        assert!(
            (0..64 * 96).all(|index| mixed[0].get(index) == expected(index)) && mixed[1].to_vec() == inputs[1].to_vec()
        );
    }
}
