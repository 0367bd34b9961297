//! Attention by an online softmax. Each block of keys is exponentiated against the largest score so far and rounded
//! for its matrix product; the division comes last.
//!
//! A kernel rescales its totals after each block. Here each block is rescaled once, to the last maximum. That
//! differs only by wide roundings, and keeps the plan as short for a hundred blocks as for two.

use std::f64::consts::LOG2_E;

use super::edit::Edit;
use super::units::products;
use crate::eval::Demand;
use crate::formula::forms;
use crate::formula::{Fold, Formula, Id, Map, Op};
use crate::plan::{Plan, Step};
use crate::{Format, Result};

const BLOCKS: [usize; 8] = [16, 32, 64, 128, 256, 512, 1024, 2048];

const TELLING_QUERIES: usize = 64;

struct Softmax {
    scores: Id,
    /// A row that is all masked gives zeros.
    is_guarded: bool,
}

/// The softmax along its terms that is the left factor of product `id`.
fn softmax_in(formula: &Formula, id: Id) -> Option<Softmax> {
    let mut weights = formula.nodes[id].args[0];
    while let Some(args) = formula.args_of(weights, Map::Cast) {
        weights = args[0];
    }
    let guard = formula.args_of(weights, Map::Where).filter(|args| formula.nodes[args[1]].constant() == Some(0.0));
    weights = guard.map_or(weights, |args| args[2]);
    let total = formula.behind_views(formula.args_of(weights, Map::Div)?[1]);
    let (exponent, spread) = forms::shifted_exponent(formula, weights)?;
    let is_along_terms = formula.nodes[total].is_sum() && spread.axes()[0] == (formula.terms(id), 0);
    let scores = formula.nodes[exponent].args[0];
    (is_along_terms && formula.nodes[id].args.len() == 2).then_some(Softmax { scores, is_guarded: guard.is_some() })
}

/// What it costs to evaluate enough queries to tell tilings apart. Under a mask that is a whole head, since the
/// first queries may see no more than one block of keys.
pub(super) fn telling_work(plan: &Plan) -> Option<usize> {
    let formula = &plan.formula;
    products(plan).into_iter().find_map(|id| {
        let (mut scores, shape) = (formula.ancestry(&[softmax_in(formula, id)?.scores]), &formula.nodes[id].shape);
        let is_masked = scores.any(|(_, node)| matches!(node.op, Op::Map(Map::Where | Map::Add)));
        let demand =
            Demand::of(formula, [(id, if is_masked { shape[1] } else { shape[1].min(TELLING_QUERIES) } * shape[2])]);
        Some((0..formula.nodes.len()).map(|id| demand.work(formula, id)).sum())
    })
}

#[derive(Clone, Copy)]
struct Tiling {
    keys: usize,
    backwards: bool,
    /// The denominator adds the rounded weights.
    adds_rounded: bool,
    format: Format,
    by_cubic: bool,
}

/// The cubic of PyTorch's CPU attention, from the highest power down. It takes a fraction `t` to `1 + t - 2^t`.
const CUBIC: [f64; 4] = [-0.07920424021977324, -0.22433836478672356, 0.3035426050064968, 0.00010703434948458272];

/// `exp(x)` for `x <= 0`, to about 13 bits: a float's exponent and fraction are written from one number.
fn exp_by_cubic(edit: &Edit, x: Id) -> Result<Id> {
    let (f, fused) = (&edit.f, Step { fused: true, ..Step::default() });
    let least = Format::Float32.smallest_normal().ln();
    let power = f.label(f.mul(f.map(Map::Max, &[x.into(), least.into()])?, LOG2_E)?, "power of two");
    let fraction = f.label(f.sub(power, f.unary(Map::Floor, power)?)?, "fraction");
    let mut cubic = f.constant(CUBIC[0], &f.shape(x), false)?;
    for coefficient in &CUBIC[1..] {
        cubic = f.add(edit.set_step(f.mul(fraction, cubic)?, fused.clone()), *coefficient)?;
    }
    let bits = f.label(f.add(f.sub(power, cubic)?, 127.0)?, "bits");
    let whole = f.unary(Map::Floor, bits)?;
    let result = f.mul(f.unary(Map::Exp2, f.sub(whole, 127.0)?)?, f.add(f.sub(bits, whole)?, 1.0)?)?;
    f.mul(result, f.less(least, x)?)
}

/// For each key the largest score up to its block's end, and the factor that takes its block to the last maximum.
fn running_maxima(edit: &Edit, scores: Id, tiling: Tiling) -> Result<[Id; 2]> {
    let (f, shape) = (&edit.f, edit.f.shape(scores));
    let (terms, blocks) = (shape[2], shape[2].div_ceil(tiling.keys));
    let maxima = |x: Id, size: usize, positions: &dyn Fn(usize) -> Option<usize>| {
        let table = f.take(x, 2, (0..blocks * size).map(positions), f64::from(f32::MIN))?;
        let largest = f.reduce(Fold::Max, f.reshape(table, &[shape[0], shape[1], blocks, size])?, &[3])?;
        f.reshape(largest, &[shape[0], shape[1], blocks])
    };
    let of_blocks = f.label(maxima(scores, tiling.keys, &|at| (at < terms).then_some(at))?, "block max");
    // One place more than there are blocks stays filled, so that a masked block has a finite maximum.
    let is_seen =
        |block: usize, other: usize| other < blocks && if tiling.backwards { other >= block } else { other <= block };
    let seen = |at: usize| Some(at % (blocks + 1)).filter(|&other| is_seen(at / (blocks + 1), other));
    let running = f.label(maxima(of_blocks, blocks + 1, &seen)?, "running max");
    let rescale = f.unary(Map::Exp, f.sub(running, f.reduce(Fold::Max, running, &[2])?)?)?;
    let for_keys = |x: Id| f.take(x, 2, (0..terms).map(|key| Some(key / tiling.keys)), 0.0);
    Ok([for_keys(running)?, for_keys(f.label(rescale, "rescale"))?])
}

fn online(edit: &Edit, id: Id, softmax: &Softmax, tiling: Tiling) -> Result<Id> {
    let (f, args) = (&edit.f, &edit.plan.formula.nodes[id].args);
    let scores = f.reshape(softmax.scores, &f.shape(args[0]))?;
    let (largest, rescale) = match tiling.keys < edit.plan.formula.terms(id) {
        true => running_maxima(edit, scores, tiling).map(|[largest, rescale]| (largest, Some(rescale)))?,
        false => (
            f.label(f.map(Map::Max, &[f.reduce(Fold::Max, scores, &[2])?.into(), f64::from(f32::MIN).into()])?, "max"),
            None,
        ),
    };
    let shifted = f.sub(scores, largest)?;
    let weights =
        f.label(if tiling.by_cubic { exp_by_cubic(edit, shifted)? } else { f.unary(Map::Exp, shifted)? }, "weight");
    let narrow = if tiling.adds_rounded { weights } else { f.unary(Map::Cast, weights)? };
    edit.set_step(narrow, Step { round: Some(tiling.format), ..Step::default() });
    let rescaled = |x: Id| rescale.map_or(Ok(x), |rescale| f.mul(x, rescale));
    let total = f.label(f.sum(rescaled(weights)?, &[2])?, "denominator");
    let result = f.div(f.matmul(rescaled(narrow)?, args[1])?, total)?;
    if softmax.is_guarded { f.choose(f.equal(total, 0.0)?, 0.0, result) } else { Ok(result) }
}

/// Each attention in each usual tiling.
pub(super) fn tiled(plan: &Plan, format: Format, by_cubic: bool) -> Vec<Plan> {
    let mut plans = Vec::new();
    for (id, softmax) in products(plan).into_iter().filter_map(|id| Some((id, softmax_in(&plan.formula, id)?))) {
        let terms = plan.formula.terms(id);
        let blocks = BLOCKS.into_iter().filter(|&keys| keys < terms).flat_map(|keys| [(keys, false), (keys, true)]);
        for (keys, backwards) in [(terms, false)].into_iter().chain(blocks) {
            let form = match keys < terms {
                true => format!(
                    "an online softmax in blocks of {keys} keys{}",
                    if backwards { ", the last first" } else { "" }
                ),
                false => "a softmax in one block of keys, divided after the product".into(),
            };
            let form = form + if by_cubic { ", with exp from a cubic as in PyTorch on a CPU" } else { "" };
            plans.extend([false, true].into_iter().filter_map(|adds_rounded| {
                let edit = Edit::new(plan);
                let new =
                    online(&edit, id, &softmax, Tiling { keys, backwards, adds_rounded, format, by_cubic }).ok()?;
                Some(edit.replace(id, new, Some(&form))?.plan)
            }));
        }
    }
    plans
}
