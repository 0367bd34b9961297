//! A truth and a budget for a reference that has no formula.
//!
//! The truth is the reference run in float64. The budget comes from the reference's own errors over
//! nudged inputs, so it cannot see a fault that the reference shares.

use std::cell::RefCell;

use crate::compare::{Limits, compare};
use crate::formula::{Builder, Formula, Map, Output};
use crate::numbers::random::Key;
use crate::variations::{Variation, variable};
use crate::verdict::effort::CHANCE_RUNS;
use crate::verdict::limits::{NOISIEST_TRUTH, TAIL};
use crate::verdict::measure::score::{median, root_mean_square};
use crate::verdict::runs::{Implementation, Oracle, Recipe, Trial, bytes_of, same_shapes};
use crate::{DType, Error, Format, Result, Tensor, ensure};

/// The inputs of all runs that sample a small output's budget may take this much.
const SAMPLED_BYTES: usize = 64 << 20;

/// Inputs and outputs of more elements than this get one nudge, not four.
const MANY: usize = 1 << 22;

/// As a share of an input: enough to change every float32 rounding, and too little to show a curve.
const TINY_STEP: f64 = 1.0 / (1 << 19) as f64;

fn cast_floats(inputs: &[Tensor], dtype: DType) -> Vec<Tensor> {
    inputs.iter().map(|input| if input.dtype().is_float() { input.cast(dtype) } else { input.clone() }).collect()
}

/// The typical size of the values that are not negligible. Most of a matrix may be zero but for rounding.
fn typical_size(truth: &[f64]) -> f64 {
    let least = TAIL * root_mean_square(truth.iter().copied().filter(|value| value.is_finite())) / 256.0;
    median(truth.iter().map(|value| value.abs()).filter(|size| *size > least))
}

/// Each float input moved by up to one rounding in its own dtype, as float64.
fn perturbed(inputs: &[Tensor]) -> Vec<Tensor> {
    let moved = |input: &Tensor| match input.dtype().format().map(|format| format.max(Format::BFloat16)) {
        Some(format) => input.map(DType::Float64, |_, value| {
            let share = Key::new(1).uniform(value.abs().to_bits() >> 20) - 0.5;
            if value.fract() == 0.0 { value } else { value + format.ulp(value) * share }
        }),
        None => input.clone(),
    };
    inputs.iter().map(moved).collect()
}

/// The root mean square error of each element of each output, when the reference runs on `narrow(inputs)`.
fn own_errors(
    reference: &mut dyn Implementation,
    variants: &[Vec<Tensor>],
    truth: &[Tensor],
    narrow: impl Fn(&[Tensor]) -> Vec<Tensor>,
) -> Option<Vec<Vec<f64>>> {
    let (mut squares, mut runs): (Vec<Vec<f64>>, f64) = (truth.iter().map(|t| vec![0.0; t.count()]).collect(), 0.0);
    for inputs in variants.iter().map(|inputs| narrow(inputs)) {
        let (Ok(actual), Ok(exact)) = (reference.run(&inputs), reference.run(&cast_floats(&inputs, DType::Float64)))
        else {
            continue;
        };
        if same_shapes(&actual, truth) && same_shapes(&exact, truth) {
            runs += 1.0;
            for ((squares, actual), exact) in squares.iter_mut().zip(actual).zip(exact) {
                let errors = actual.to_vec().into_iter().zip(exact.to_vec()).map(|(a, b)| a - b);
                squares.iter_mut().zip(errors).filter(|(_, e)| e.is_finite()).for_each(|(total, e)| *total += e * e);
            }
        }
    }
    squares.iter_mut().flatten().for_each(|total| *total = (*total / runs).sqrt());
    (runs > 0.0).then_some(squares)
}

/// The error of each element of the truth itself, for the outputs that have any: a reference that casts to
/// float32 rounds in its float64 run too. A second difference over a tiny step leaves only that rounding.
fn noise_of_truth(
    reference: &mut dyn Implementation,
    inputs: &[Tensor],
    fixed: &[bool],
    truth: &[Tensor],
) -> Option<Vec<Option<Vec<f64>>>> {
    let (wide, moving) = (cast_floats(inputs, DType::Float64), variable(inputs, fixed));
    let mut run_at = |step: f64| {
        let mut moved = wide.clone();
        let change = |_, value: f64| value + value * step * (1.0 + Key::new(0).uniform(value.to_bits() >> 20));
        moving.iter().for_each(|&input| moved[input] = wide[input].map(DType::Float64, change));
        reference.run(&moved).ok().filter(|outputs| same_shapes(outputs, truth))
    };
    let (above, below) = (run_at(TINY_STEP)?, run_at(-TINY_STEP)?);
    let of_output = |((truth, above), below): ((&Tensor, Tensor), Tensor)| {
        let values = truth.to_vec();
        let size = typical_size(&values);
        let bends =
            values.iter().zip(above.to_vec()).zip(below.to_vec()).map(|((t, a), b)| (t, (a - t + (b - t)).abs()));
        let bends: Vec<f64> =
            bends.map(|(t, bend)| if bend.is_finite() { bend / (t.abs() + size) } else { 0.0 }).collect();
        // Far more than is usual is a jump of the function.
        let largest = (1e3 * median(bends.iter().copied())).max(1e-3);
        let noise: Vec<f64> = bends
            .iter()
            .zip(&values)
            .map(|(&bend, t)| if bend < largest { bend * (t.abs() + size) } else { 0.0 })
            .collect();
        let noisy = noise.iter().zip(&values).filter(|(e, t)| **e > 1e-8 * (t.abs() + size)).count();
        (8 * noisy >= noise.len().max(1)).then(|| deviations(&noise, &values, Format::Float32.unit_roundoff()))
    };
    Some(truth.iter().zip(above).zip(below).map(of_output).collect())
}

/// The outputs with the inputs a few float32 roundings to either side, which shows the codes that lie on a boundary.
fn tipped(reference: &mut dyn Implementation, inputs: &[Tensor], fixed: &[bool], truth: &[Tensor]) -> Vec<Vec<Tensor>> {
    let run = |(round, sign): (u64, f64)| {
        let mut moved = cast_floats(inputs, DType::Float64);
        let change =
            |index, value: f64| value * (1.0 + sign * TINY_STEP * (2.0 * Key::new(round).uniform(index as u64) - 1.0));
        variable(inputs, fixed).into_iter().for_each(|input| moved[input] = inputs[input].map(DType::Float64, change));
        reference.run(&moved).ok().filter(|outputs| same_shapes(outputs, truth))
    };
    (0..4).flat_map(|round| [(round, 1.0), (round, -1.0)]).filter_map(run).collect()
}

/// A few runs estimate one element's error poorly, so the output's typical errors join it.
fn deviations(errors: &[f64], truth: &[f64], unit: f64) -> Vec<f64> {
    if errors.iter().all(|&error| error == 0.0) {
        return errors.to_vec();
    }
    // The error of a value near zero says nothing about relative errors.
    let least = TAIL * typical_size(truth);
    let relative = median(errors.iter().zip(truth).filter(|(_, t)| t.abs() >= least).map(|(e, t)| e / t.abs()));
    let typical = median(errors.iter().copied());
    let of = |(error, t): (&f64, &f64)| {
        if t.is_finite() { 3.0 * error + 2.0 * typical + (2.0 * relative + 2.0 * unit) * t.abs() } else { 0.0 }
    };
    errors.iter().zip(truth).map(of).collect()
}

/// For each output: its truth, and the deviations of a tight and a loose budget.
fn with_budgets(
    reference: &mut dyn Implementation,
    inputs: &[Tensor],
    fixed: &[bool],
    truth: &[Tensor],
    storage: Format,
) -> Result<Vec<Tensor>> {
    let nudges = if inputs.iter().chain(truth).map(Tensor::count).sum::<usize>() > MANY { 1 } else { 4 };
    let nudged = (0..nudges).map(|round| Variation::Nudge(100 + round).apply(inputs, &variable(inputs, fixed)));
    let variants: Vec<Vec<Tensor>> = [inputs.to_vec()].into_iter().chain(nudged).collect();
    let single = own_errors(reference, &variants, truth, |inputs| cast_floats(inputs, DType::Float32));
    let own =
        (storage < Format::Float32).then(|| own_errors(reference, &variants, truth, <[Tensor]>::to_vec)).flatten();
    let (base, measured_in) = match (&single, &own) {
        (Some(single), _) => (single, Format::Float32),
        (None, Some(own)) => (own, storage),
        (None, None) => crate::bail!("the reference runs in float64 only, so its rounding error cannot be sampled"),
    };
    let computes = base.iter().flatten().any(|&error| error > 0.0);
    let noise = noise_of_truth(reference, inputs, fixed, truth).unwrap_or_default();
    let moved = (storage < Format::Float32).then(|| reference.run(&perturbed(inputs)).ok()).flatten();
    let moved = moved.filter(|moved| same_shapes(moved, truth));
    let is_code = |output: usize| truth[output].dtype().size() == 1;
    let tipped = if (0..truth.len()).any(is_code) { tipped(reference, inputs, fixed, truth) } else { Vec::new() };
    let mut operands = Vec::new();
    for (output, truth) in truth.iter().enumerate() {
        let values = truth.to_vec();
        let sampled = deviations(&base[output], &values, measured_in.unit_roundoff());
        let scaled = |format: Format, factor: f64| {
            let ratio = if truth.dtype().is_float() {
                factor * format.unit_roundoff() / measured_in.unit_roundoff()
            } else {
                1.0
            };
            sampled.iter().map(move |deviation| deviation * ratio)
        };
        let mut tight: Vec<f64> =
            scaled(storage.max(Format::Float32), if storage == Format::Float64 { 2.0 } else { 1.0 }).collect();
        let mut loose: Vec<f64> = match &own {
            Some(own) => scaled(storage, 0.25).zip(&own[output]).map(|(scaled, own)| scaled.max(*own)).collect(),
            None => scaled(storage, if storage < Format::Float32 { 0.25 } else { 4.0 }).collect(),
        };
        // The reference may be exact where a right kernel is not: by symmetry, or by a wider accumulator.
        if computes && truth.dtype().is_float() {
            let moved = moved.as_ref().map_or(values.clone(), |moved| moved[output].to_vec());
            let by_inputs = median(moved.iter().zip(&values).map(|(moved, truth)| (moved - truth).abs()));
            let floor = by_inputs.max(storage.unit_roundoff() * typical_size(&values));
            loose.iter_mut().for_each(|deviation| *deviation += floor);
        }
        if is_code(output) {
            for other in &tipped {
                let moves =
                    other[output].to_vec().into_iter().zip(&values).map(|(other, truth)| (other - truth).abs() / 2.0);
                loose.iter_mut().zip(moves).for_each(|(deviation, moved)| *deviation = deviation.max(moved));
            }
        }
        if let Some(Some(noise)) = noise.get(output) {
            let noisiest = (NOISIEST_TRUTH * Format::Float32.unit_roundoff()).max(storage.unit_roundoff() / 2.0);
            let share = median(noise.iter().copied()) / typical_size(&values);
            // A truth that cancels to zero is all noise, but far less of it than float32 makes.
            let is_fine = median(noise.iter().copied()) < median(tight.iter().copied()) / 1024.0;
            ensure!(
                share.is_nan() || share <= noisiest || is_fine,
                "the reference does not really run in float64: given float64, it is only good to about {share:.0e}"
            );
            for budget in [&mut tight, &mut loose] {
                budget.iter_mut().zip(noise).for_each(|(deviation, noise)| *deviation += noise);
            }
        }
        let tensor = |values| Tensor::from_values(DType::Float64, truth.shape(), values);
        operands.extend([truth.clone(), tensor(&tight)?, tensor(&loose)?]);
    }
    Ok(operands)
}

/// The given names, or numbers if those do not fit.
pub fn names_of(given: &[String], count: usize) -> Vec<String> {
    if given.len() == count { given.to_vec() } else { (0..count).map(|nth| format!("output_{nth}")).collect() }
}

pub fn uncertain_formula(names: &[String], truth: &[Tensor], dtypes: impl Iterator<Item = DType>) -> Result<Formula> {
    let (f, mut outputs) = (Builder::default(), Vec::new());
    for ((name, truth), dtype) in names.iter().zip(truth).zip(dtypes) {
        let part = || f.input(name, DType::Float64, truth.shape(), true).map(Into::into);
        outputs.push(Output::new(name, f.map(Map::Uncertain, &[part()?, part()?, part()?])?, dtype));
    }
    f.finish(outputs)
}

/// The reference's outputs in float64.
pub fn in_float64(reference: &mut dyn Implementation, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let refused =
        |cause: Error| Error::Raised(format!("the reference does not run in float64: {:.200}", cause.to_string()));
    reference.run(&cast_floats(inputs, DType::Float64)).map_err(refused)
}

/// The outputs that differ from the `first` in later runs. A few drawn indices can be the same by chance many times.
pub fn changing_outputs(
    (inputs, first): (&[Tensor], &[Tensor]),
    limits: Limits,
    mut run: impl FnMut() -> Result<Vec<Tensor>>,
) -> Result<Vec<usize>> {
    let are_few = first.iter().any(|output| !output.dtype().is_float() && output.count() < CHANCE_RUNS);
    let runs = if are_few { (SAMPLED_BYTES / bytes_of(inputs.iter()).max(1)).clamp(1, 4 * CHANCE_RUNS) } else { 1 };
    let later: Vec<Vec<Tensor>> = (0..runs).map(|_| run()).collect::<Result<_>>()?;
    ensure!(
        later.iter().all(|own| same_shapes(first, own)),
        "the reference is random, even in the shapes of its outputs"
    );
    let differs = |&nth: &usize| {
        later.iter().any(|own| compare(&first[nth], &own[nth], limits).is_ok_and(|metrics| !metrics.allclose()))
    };
    Ok((0..first.len()).filter(differs).collect())
}

pub struct Sampled<'a> {
    formula: Formula,
    pub storage: Format,
    /// The operands for the user's inputs.
    given: Vec<Tensor>,
    fixed: &'a [bool],
    reference: RefCell<&'a mut dyn Implementation>,
}

impl<'a> Sampled<'a> {
    /// `names` are the outputs' names, and `fixed` says which inputs reruns must keep.
    pub fn new(
        reference: &'a mut dyn Implementation,
        (inputs, outputs): (&[Tensor], &[Tensor]),
        fixed: &'a [bool],
        names: &[String],
        precision: Option<Format>,
    ) -> Result<Self> {
        let truth = in_float64(reference, inputs)?;
        let limits = Limits { rtol: 1e-9, atol: 1e-12, ..Limits::EXACT };
        let changing = changing_outputs((inputs, &truth), limits, || in_float64(reference, inputs))?;
        ensure!(changing.is_empty(), "the reference is random: two runs of it differ");
        let names = &names_of(names, truth.len());

        let own = reference.run(inputs).unwrap_or_else(|_| outputs.to_vec());
        let formula = uncertain_formula(names, &truth, own.iter().map(Tensor::dtype))?;
        let is_malformed = formula.mismatch(outputs).is_some();
        ensure!(!is_malformed || same_shapes(&own, &truth), "the shape of the reference's output depends on its dtype");
        let formats = inputs.iter().chain(&own).filter_map(|tensor| tensor.dtype().format());
        let storage =
            precision.or(formats.filter(|format| *format >= Format::BFloat16).min()).unwrap_or(Format::Float32);
        // Integers that equal the truth need no budget, and sampling one costs ten more runs.
        let is_exact = |(actual, truth): (&Tensor, &Tensor)| {
            !truth.dtype().is_float() && compare(actual, truth, Limits::EXACT).is_ok_and(|metrics| metrics.allclose())
        };
        let given = if is_malformed || outputs.iter().zip(&truth).all(is_exact) {
            let zeros = |truth: &Tensor| Tensor::filled(DType::Bool, truth.shape(), 0.0);
            truth.iter().flat_map(|truth| [truth.clone(), zeros(truth), zeros(truth)]).collect()
        } else {
            with_budgets(reference, inputs, fixed, &truth, storage)?
        };
        Ok(Self { formula, storage, given, fixed, reference: RefCell::new(reference) })
    }

    pub fn given_run(&self, inputs: &[Tensor], outputs: &[Tensor]) -> Trial {
        Trial {
            recipe: Recipe::default(),
            inputs: inputs.to_vec(),
            operands: self.given.clone(),
            outputs: outputs.to_vec(),
        }
    }

    pub fn truth(&self) -> impl Iterator<Item = &Tensor> {
        self.given.iter().step_by(3)
    }
}

impl Oracle for Sampled<'_> {
    fn formula(&self) -> &Formula {
        &self.formula
    }

    fn operands(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let truth: Vec<Tensor> = self.operands_near(inputs)?.into_iter().step_by(3).collect();
        with_budgets(*self.reference.borrow_mut(), inputs, self.fixed, &truth, self.storage)
    }

    /// They get their own truth, and keep the budget.
    fn operands_near(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let (mut operands, nudged) = (self.given.clone(), in_float64(*self.reference.borrow_mut(), inputs)?);
        ensure!(
            same_shapes(&nudged, &self.truth().cloned().collect::<Vec<_>>()),
            "the reference's outputs then have other shapes"
        );
        operands.iter_mut().step_by(3).zip(nudged).for_each(|(operand, truth)| *operand = truth);
        Ok(operands)
    }

    fn has_steps(&self) -> bool {
        false
    }
}
