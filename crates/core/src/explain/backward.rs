//! The forms that kernels give the backward pass of a normalisation.
//!
//! With `n = (x - mean) * rstd` and `h = g * weight`, the reference has `(h - mean(h) - n * mean(h * n)) * rstd`.
//! Kernels take what is the same for a whole row out of the sums. No single step of that shows in the bits, so these
//! are whole forms, from which the search goes on.

use super::edit::{Edit, compacted};
use super::values::{are_equal, true_values};
use crate::formula::{Builder, Id, Map, Output};
use crate::plan::Plan;
use crate::{Result, Tensor};

/// The nodes of a gradient. `mean` and `rstd` have size 1 along `axes`.
struct Normalisation {
    x: Id,
    upstream: Id,
    weight: Option<Id>,
    mean: Id,
    rstd: Id,
    axes: Vec<usize>,
    terms: f64,
}

impl Normalisation {
    fn behind(edit: &Edit, root: Id) -> Option<Self> {
        let (formula, f) = (&edit.plan.formula, &edit.f);
        let pair = |id: Id, map| formula.args_of(id, map).map(|args| (args[0], args[1]));
        let (difference, rstd) = pair(root, Map::Mul)?;
        let (centred, along) = pair(difference, Map::Sub)?;
        let ((inner, average), (normalised, _)) = (pair(centred, Map::Sub)?, pair(along, Map::Mul)?);
        let (x, mean) = pair(pair(normalised, Map::Mul)?.0, Map::Sub)?;
        let (shape, row) = (f.shape(inner), f.shape(formula.behind_views(average)));
        let axes: Vec<usize> = (0..shape.len()).filter(|&axis| row.get(axis) == Some(&1) && shape[axis] > 1).collect();
        let per_row = |id: Id| f.reshape(formula.behind_views(id), &row).ok();
        let is_shared = |&(_, weight): &(Id, Id)| {
            formula.nodes[formula.behind_views(weight)].count() < formula.nodes[inner].count()
        };
        let weighted = pair(inner, Map::Mul).filter(is_shared);
        (row.len() == shape.len() && !axes.is_empty()).then_some(Self {
            x: f.reshape(x, &shape).ok()?,
            upstream: weighted.map_or(inner, |pair| pair.0),
            weight: weighted.map(|pair| pair.1),
            mean: per_row(mean)?,
            rstd: per_row(rstd)?,
            terms: axes.iter().map(|&axis| shape[axis] as f64).product(),
            axes,
        })
    }

    fn weighted(&self, f: &Builder, id: Id) -> Result<Id> {
        self.weight.map_or(Ok(id), |weight| f.mul(id, weight))
    }

    /// `a * g + slope * x + offset`, from the sums of `h * x` and of `h`.
    fn collected(&self, f: &Builder, scaled: Id, [products, plain]: [Id; 2]) -> Result<Id> {
        let (rstd, share) = (self.rstd, 1.0 / self.terms);
        let centred = f.sub(f.mul(plain, self.mean)?, products)?;
        let slope = f.label(f.mul(f.mul(f.mul(f.mul(centred, rstd)?, rstd)?, rstd)?, share)?, "slope");
        let offset = f.sub(f.mul(f.unary(Map::Neg, slope)?, self.mean)?, f.mul(f.mul(plain, rstd)?, share)?)?;
        f.add(f.add(scaled, f.mul(slope, self.x)?)?, f.label(offset, "offset"))
    }

    fn by_rows(&self, f: &Builder) -> Result<Id> {
        let sum = |terms| f.sum(self.weighted(f, terms)?, &self.axes);
        let sums = [sum(f.mul(self.upstream, self.x)?)?, sum(self.upstream)?];
        self.collected(f, self.weighted(f, f.mul(self.rstd, self.upstream)?)?, sums)
    }

    /// The sums of `g * x` and of `g` along the last axis, along which the weight is the same.
    fn channel_sums(&self, f: &Builder) -> Result<[Id; 2]> {
        let last = &self.axes[self.axes.len() - 1..];
        Ok([f.sum(f.mul(self.upstream, self.x)?, last)?, f.sum(self.upstream, last)?])
    }

    fn by_channels(&self, f: &Builder) -> Result<Id> {
        let (&last, others) = self.axes.split_last().expect("it has axes");
        let weight = self.weight.map(|weight| f.slice(weight, last, 0, 1, 1)).transpose()?;
        let weighted = |id| weight.map_or(Ok(id), |weight| f.mul(id, weight));
        let [products, plain] = self.channel_sums(f)?.map(|sum| f.sum(weighted(sum)?, others));
        self.collected(f, f.mul(weighted(self.rstd)?, self.upstream)?, [products?, plain?])
    }

    /// `(h - mean(h) - (x - mean) * slope) * rstd`. With `is_hoisted`, the weight comes last.
    fn centred(&self, f: &Builder, is_hoisted: bool) -> Result<Id> {
        let inner = if is_hoisted { self.upstream } else { self.weighted(f, self.upstream)? };
        let centred = f.sub(self.x, self.mean)?;
        let products = f.sum(f.mul(centred, inner)?, &self.axes)?;
        let slope = f.label(f.div(f.mul(f.mul(products, self.rstd)?, self.rstd)?, self.terms)?, "slope");
        let result = f.mul(f.sub(f.sub(inner, f.mean(inner, &self.axes)?)?, f.mul(centred, slope)?)?, self.rstd)?;
        if is_hoisted { self.weighted(f, result) } else { Ok(result) }
    }

    /// The gradients of the weight and of the bias, from the sums of each channel in each sample.
    fn parameters(&self, f: &Builder) -> Result<[Id; 2]> {
        let [products, plain] = self.channel_sums(f)?;
        let centred = f.mul(f.sub(products, f.mul(plain, self.mean)?)?, self.rstd)?;
        Ok([f.sum(centred, &[0])?, f.sum(plain, &[0])?])
    }
}

/// The plan with other forms of its gradients as further outputs, each under the name of the one that it equals.
pub(super) fn with_other_forms(plan: &Plan, inputs: &[Tensor]) -> Plan {
    let edit = Edit::new(plan);
    let (f, mut forms) = (&edit.f, Vec::new());
    for found in plan.formula.outputs.iter().filter_map(|output| Normalisation::behind(&edit, output.node)) {
        let has_channels = found.axes.len() > 1;
        forms.extend(has_channels.then(|| found.by_channels(f)));
        forms.extend([found.by_rows(f), found.centred(f, false)]);
        forms.extend(found.weight.map(|_| found.centred(f, true)));
        forms.extend(found.parameters(f).into_iter().flatten().filter(|_| has_channels).map(Ok));
    }
    let mut outputs = plan.formula.outputs.clone();
    for form in forms.into_iter().flatten() {
        outputs.extend(plan.formula.outputs.iter().find_map(|output| {
            let node = f.reshape(form, &f.shape(output.node)).ok()?;
            let values = true_values(plan, edit.formula(), inputs, &[node, output.node])?;
            are_equal(&values[0], &values[1]).then(|| Output { node, ..output.clone() })
        }));
    }
    let mut widened = plan.clone();
    widened.formula = edit.formula();
    widened.formula.outputs = outputs;
    compacted(&widened)
}
