//! Plans whose matrix products run on a matrix unit: those of a named GPU, and those that the search tries.

use super::edit::Edit;
use crate::formula::{Formula, Id, Map, Node, Op};
use crate::plan::units::{self, Class, OnUnit, Rule, Unit};
use crate::plan::{Narrowing, Plan, Step};
use crate::{Error, Format, Result, bail, ensure};

/// Split-K parts end with one of a kernel's tiles, which hold so many products.
const TILES: [usize; 3] = [32, 64, 128];

/// A GPU and how its kernel uses the unit, as in "h100:promote=128:split=4".
#[derive(Default)]
pub(super) struct Gpu<'a> {
    name: &'a str,
    mma: bool,
    float16: bool,
    promote: Option<usize>,
    parts: Option<usize>,
}

impl<'a> Gpu<'a> {
    /// None if the text does not start with a GPU.
    pub fn parse(text: &'a str) -> Result<Option<Self>> {
        let mut words = text.split(':');
        let Some(name) = words.next().filter(|name| units::gpus().contains(name)) else { return Ok(None) };
        let mut gpu = Self { name, ..Self::default() };
        for option in words {
            let count = |text: &str| {
                let count = text.parse().ok().filter(|count| (1..1 << 40).contains(count));
                count.map(Some).ok_or_else(|| Error::Invalid(format!("{option:?} needs a positive whole number")))
            };
            match option.split_once('=') {
                None if option == "mma" => gpu.mma = true,
                None if option == "float16" => gpu.float16 = true,
                Some(("promote", products)) => gpu.promote = count(products)?,
                Some(("split", parts)) => gpu.parts = count(parts)?,
                _ => bail!("unknown option {option:?} of {name}: use promote=PRODUCTS, split=PARTS, float16 or mma"),
            }
        }
        Ok(Some(gpu))
    }

    /// None for factors that this GPU multiplies in its ordinary lanes.
    fn unit_for(&self, formula: &Formula, id: Id) -> Result<Option<OnUnit>> {
        let Some(factors) = units::factor_formats(formula, id) else { return Ok(None) };
        let own = || taking(factors).filter(|unit| unit.gpus.contains(&self.name));
        let Some(unit) = own().find(|unit| self.mma && unit.rule == Rule::Widened).or_else(|| own().next()) else {
            ensure!(
                factors[0] == Format::Tf32,
                "{} has no matrix unit for {} times {}",
                self.name,
                factors[0],
                factors[1]
            );
            return Ok(None);
        };
        let how = OnUnit {
            total: if self.float16 && factors[0] != Format::Tf32 { Format::Float16 } else { Format::Float32 },
            promote: self.promote,
            split: self.parts.map(|parts| formula.terms(id).div_ceil(parts).max(1).next_multiple_of(TILES[0])),
            ..OnUnit::new(unit, factors)
        };
        how.validate().map(|()| Some(how))
    }

    pub fn plan(&self, mut plan: Plan) -> Result<Plan> {
        for rewrite in [with_scales_outside, with_bias_inside] {
            while let Some((rewritten, _)) = products(&plan).into_iter().find_map(|id| rewrite(&plan, id)) {
                plan = rewritten;
            }
        }
        for id in products(&plan) {
            let how = self.unit_for(&plan.formula, id)?;
            plan = plan.with(id, |step| step.unit = how);
        }
        Ok(plan)
    }
}

fn taking(factors: [Format; 2]) -> impl Iterator<Item = &'static Unit> {
    units::UNITS.iter().filter(move |unit| OnUnit::new(unit, factors).validate().is_ok())
}

pub(super) fn products(plan: &Plan) -> Vec<Id> {
    let nodes = plan.formula.ancestry(&plan.formula.roots());
    nodes.filter(|(_, node)| node.op == Op::Contract && node.rounds() && node.count() > 0).map(|(id, _)| id).collect()
}

/// The plan in which the total of product `id` starts from what is added to it, and that product's new place.
pub(super) fn with_bias_inside(plan: &Plan, id: Id) -> Option<(Plan, Id)> {
    let (formula, product) = (&plan.formula, &plan.formula.nodes[id]);
    let is_product = |arg: Id| formula.behind_reshapes(arg) == id && product.args.len() == 2;
    let (addition, bias) = formula.nodes.iter().enumerate().find_map(|(addition, node)| {
        let side = (0..2).find(|&side| node.op == Op::Map(Map::Add) && is_product(node.args[side]))?;
        // What is added may itself need the product, or be another one.
        let bias = node.args[1 - side];
        formula.ancestry(&[bias]).all(|(_, node)| node.op != Op::Contract).then_some((addition, bias))
    })?;
    let edit = Edit::new(plan);
    let args = [&product.args[..], &[edit.f.reshape(bias, &product.shape).ok()?]].concat();
    let started = edit.copy(id, args).ok()?;
    edit.replace(addition, started, None).map(|rewritten| (rewritten.plan, rewritten.result))
}

/// A factor as 8-bit values and their scales.
struct Unscaled {
    values: Id,
    scales: Option<(Map, Id)>,
    /// For how many terms in a row each scale holds.
    run: usize,
}

/// `axis` is that of the terms.
fn unscaled(edit: &Edit, factor: Id, axis: usize) -> Option<Unscaled> {
    let (shape, f) = (edit.f.shape(factor), &edit.f);
    let is_float8 = |id| f.read(|formula| units::held_in(formula, id)).and_then(Class::of) == Some(Class::Float8);
    let (map, values, scales) = match edit.open(factor) {
        _ if is_float8(factor) => return Some(Unscaled { values: factor, scales: None, run: shape[axis] }),
        Some((map @ (Map::Mul | Map::Div), args)) if is_float8(args[0]) => (map, args[0], args[1]),
        Some((Map::Mul, args)) if is_float8(args[1]) => (Map::Mul, args[1], args[0]),
        _ => return None,
    };
    let (terms, span, is_constant) =
        (shape[axis], if axis == 1 { shape[2] } else { 1 }, f.node(scales).constant().is_some());
    let source = |index: usize| (!is_constant).then(|| f.read(|formula| formula.source_of(scales, index)));
    let run = (1..terms).find(|&term| source(term * span) != source(0)).unwrap_or(terms);
    let holds = |index: usize| source(index) == source(index - index / span % run * span);
    let is_regular =
        run >= TILES[0].min(terms).max(1) && terms.is_multiple_of(run) && (0..shape.iter().product()).all(holds);
    is_regular.then_some(Unscaled { values, scales: Some((map, scales)), run })
}

/// The plan in which product `id` multiplies 8-bit values, and their scales come after it. Where the scales
/// change along the terms, each stretch is a product of its own, and these are scaled and added in turn.
pub(super) fn with_scales_outside(plan: &Plan, id: Id) -> Option<(Plan, Id)> {
    let (edit, node) = (Edit::new(plan), &plan.formula.nodes[id]);
    let (f, terms, &[a, b], &[batch, m, n]) = (&edit.f, plan.formula.terms(id), &node.args[..], &node.shape[..]) else {
        return None;
    };
    let sides = [unscaled(&edit, a, 2)?, unscaled(&edit, b, 1)?];
    let run = sides[0].run.min(sides[1].run);
    if sides.iter().all(|side| side.scales.is_none()) || sides.iter().any(|side| !side.run.is_multiple_of(run)) {
        return None;
    }
    let stretches = terms / run;
    let cut = |side: usize, x: Id| match side {
        0 => f.swap_axes(f.reshape(x, &[batch, m, stretches, run])?, 1, 2),
        _ => f.reshape(x, &[batch, stretches, run, n]),
    };
    let product = f.matmul(cut(0, sides[0].values).ok()?, cut(1, sides[1].values).ok()?).ok()?;
    let mut scaled = product;
    for (side, (map, scale)) in [0, 1].into_iter().filter_map(|side| Some((side, sides[side].scales?))) {
        let first = f.slice(cut(side, scale).ok()?, 3 - side, 0, 1, 1).ok()?;
        scaled = f.map(map, &[scaled.into(), first.into()]).ok()?;
    }
    let total = f.sum(scaled, &[1]).ok()?;
    if stretches > 1 {
        edit.set_step(f.read(|formula| formula.behind_views(total)), Step::in_turn(plan.working));
    }
    let rewritten = edit.replace(id, total, None)?;
    let is_product = |node: &Node| node.op == Op::Contract;
    let product = rewritten.fresh.iter().copied().find(|&id| is_product(&rewritten.plan.formula.nodes[id]))?;
    Some((rewritten.plan, product))
}

/// The units that product `id` may run on, each with its totals.
fn choices(plan: &Plan, id: Id) -> Vec<OnUnit> {
    let narrowed = match plan.step(id).factors {
        Some(Narrowing::Round(format)) => Some([format; 2]),
        _ => None,
    };
    let Some(factors) = narrowed.or_else(|| units::factor_formats(&plan.formula, id)) else { return Vec::new() };
    let totals = |unit| [Format::Float32, Format::Float16].map(|total| OnUnit { total, ..OnUnit::new(unit, factors) });
    let mut choices: Vec<OnUnit> = taking(factors).flat_map(totals).filter(|how| how.validate().is_ok()).collect();
    // Of units that fit alike, the search takes the first.
    choices.sort_by_key(|how| how.unit().recorded.is_empty());
    choices
}

fn running(plan: &Plan, id: Id, how: OnUnit) -> Plan {
    plan.clone().with(id, |step| (step.unit, step.sum, step.trees) = (Some(how), None, None))
}

/// The plan with product `id` off its unit. It keeps the rounding of the factors, which may be all that fitted.
pub(super) fn without_unit(plan: &Plan, id: Id) -> Plan {
    let Some(OnUnit { factors: [format, _], .. }) = plan.step(id).unit else { return plan.clone() };
    let implied = if format == Format::Tf32 { Narrowing::Truncate(format) } else { Narrowing::Round(format) };
    plan.clone()
        .with(id, |step| (step.unit, step.factors) = (None, step.factors.or((!format.is_narrow()).then_some(implied))))
}

/// The lengths of stretch after which kernels leave the unit.
fn stretches(terms: usize, how: OnUnit) -> Vec<usize> {
    let parts = (2..=16).flat_map(|parts| TILES.map(|tile| terms.div_ceil(parts).next_multiple_of(tile)));
    let mut lengths: Vec<usize> = (4..20).map(|level| 1 << level).chain(parts).collect();
    lengths.retain(|&length| length < terms && length.is_multiple_of(how.unit().block));
    lengths.sort_unstable();
    lengths.dedup();
    lengths
}

/// Product `id` on each other unit, and otherwise as it is.
pub(super) fn other_units(plan: &Plan, id: Id) -> Vec<Plan> {
    let Some(own) = plan.step(id).unit else { return Vec::new() };
    let others = choices(plan, id).into_iter().filter(|how| how.name != own.name && how.total == own.total);
    let others = others.map(|how| OnUnit { name: how.name, ..own }).filter(|how| how.validate().is_ok());
    others.map(|how| running(plan, id, how)).collect()
}

/// Each product on each unit, with its scales outside, its bias inside, and its TF32 factors rounded.
pub(super) fn plain(plan: &Plan) -> Vec<Plan> {
    let mut plans = Vec::new();
    for id in products(plan) {
        let (outer, id) = with_scales_outside(plan, id).unwrap_or((plan.clone(), id));
        for (base, id) in [Some((outer.clone(), id)), with_bias_inside(&outer, id)].into_iter().flatten() {
            for how in choices(&base, id) {
                let plan = running(&base, id, how);
                let rounded = (how.factors[0] == Format::Tf32)
                    .then(|| plan.clone().with(id, |step| step.factors = Some(Narrowing::Round(Format::Tf32))));
                plans.extend([plan].into_iter().chain(rounded));
            }
        }
    }
    plans
}

/// The plans that leave the unit after each usual stretch: for the first time, or for a second.
pub(super) fn interrupted(plan: &Plan) -> Vec<Plan> {
    let mut plans = Vec::new();
    for (id, how) in plan.steps.iter().filter_map(|(&id, step)| Some((id, step.unit?))) {
        for length in stretches(plan.formula.terms(id), how) {
            // With one level the two are the same sum. Short stretches are called a promotion.
            let alone = match length <= 256 {
                true => OnUnit { promote: Some(length), split: None, ..how },
                false => OnUnit { promote: None, split: Some(length), ..how },
            };
            let both = how.promote.or(how.split).filter(|&known| known != length).map(|known| OnUnit {
                promote: Some(known.min(length)),
                split: Some(known.max(length)),
                ..how
            });
            plans.extend([alone].into_iter().chain(both).map(|how| running(plan, id, how)));
        }
    }
    plans
}
