//! Other ways to write the same mathematics, which kernels use and which round differently.

use crate::Result;
use crate::formula::{Builder, Fold, Formula, Id, Map, Node, Op};
use crate::tensor::layout::Layout;

/// A sum of squared differences: the sum's node, and the two sides of the difference.
pub(crate) fn squared_distance(formula: &Formula, id: Id) -> Option<(Id, [Id; 2])> {
    let node = &formula.nodes[id];
    if !matches!(node.op, Op::Reduce { fold: Fold::Sum, .. }) {
        return None;
    }
    let square = formula.behind_views(node.args[0]);
    let sides = formula.args_of(formula.args_of(square, Map::Square)?[0], Map::Sub)?;
    Some((square, [sides[0], sides[1]]))
}

/// The sum `id` over `terms` in place of the node `original`, through the same views.
fn sum_of_other_terms(f: &Builder, formula: &Formula, id: Id, original: Id, terms: Id) -> Result<Id> {
    if id == original {
        return f.reshape(terms, &formula.nodes[id].shape);
    }
    let node = &formula.nodes[id];
    f.push(Node { args: vec![sum_of_other_terms(f, formula, node.args[0], original, terms)?], ..node.clone() })
}

/// `E[x^2] - E[x]^2` in place of node `id`, if that is a variance about a mean.
pub(crate) fn one_pass_variance(f: &Builder, formula: &Formula, id: Id, moved: &[Id]) -> Result<Option<Id>> {
    let Node { op: Op::Map(Map::Div), args, shape, .. } = &formula.nodes[id] else { return Ok(None) };
    let sum = formula.behind_reshapes(args[0]);
    let (Some((square, [x, centre])), Some(divisor)) =
        (squared_distance(formula, sum), formula.nodes[args[1]].constant())
    else {
        return Ok(None);
    };
    let mean = formula.behind_views(centre);
    let is_mean =
        formula.args_of(mean, Map::Div).is_some_and(|args| formula.nodes[formula.behind_views(args[0])].is_sum());
    if !is_mean || formula.nodes[mean].count() != formula.nodes[id].count() {
        return Ok(None);
    }
    let count = (formula.nodes[square].count() / formula.nodes[id].count().max(1)) as f64;
    let squares = sum_of_other_terms(f, formula, sum, square, f.unary(Map::Square, moved[x])?)?;
    let mean_square = f.label(f.div(f.reshape(squares, shape)?, count)?, "mean square");
    let variance = f.sub(mean_square, f.unary(Map::Square, f.reshape(moved[mean], shape)?)?)?;
    Ok(Some(if divisor == count { variance } else { f.mul(variance, count / divisor)? }))
}

/// `sum(a^2) - 2 sum(a b) + sum(b^2)` in place of node `id`, if that is a sum of `(a - b)^2`.
pub(crate) fn expanded_square(f: &Builder, formula: &Formula, id: Id, moved: &[Id]) -> Result<Option<Id>> {
    let Some((square, sides)) = squared_distance(formula, id) else { return Ok(None) };
    let [a, b] = sides.map(|side| moved[side]);
    let total = |x, y| sum_of_other_terms(f, formula, id, square, f.mul(x, y)?);
    Ok(Some(f.add(f.sub(total(a, a)?, f.mul(total(a, b)?, 2.0)?)?, total(b, b)?)?))
}

/// The formula with every variance and squared distance computed in one pass, if it has any.
pub(crate) fn one_pass(formula: &Formula) -> Result<Option<Formula>> {
    if !(0..formula.nodes.len()).any(|id| squared_distance(formula, id).is_some()) {
        return Ok(None);
    }
    let replace = |f: &Builder, id, moved: &[Id]| match one_pass_variance(f, formula, id, moved)? {
        None => expanded_square(f, formula, id, moved),
        variance => Ok(variance),
    };
    Ok(Some(formula.rewrite(replace)?.0))
}

/// For a softmax or an `exp(x - c)` with one `c` for each line: the difference, and the view that spreads `c`.
pub(crate) fn shifted_exponent(formula: &Formula, id: Id) -> Option<(Id, &Layout)> {
    let id = formula.behind_reshapes(id);
    let exponential = formula.args_of(id, Map::Div).map_or(id, |args| formula.behind_reshapes(args[0]));
    let exponent = formula.behind_reshapes(formula.args_of(exponential, Map::Exp)?[0]);
    match &formula.nodes[formula.behind_reshapes(formula.args_of(exponent, Map::Sub)?[1])].op {
        Op::View(spread) if spread.axes().iter().any(|axis| axis.1 == 0) => Some((exponent, spread)),
        _ => None,
    }
}

/// The formula with the gradient that autograd sends through the maximum that a hand-written softmax subtracts.
/// It is zero, but brings the errors of a whole line to the line's largest element. None if there is no softmax.
fn through_maximum(formula: &Formula) -> Option<Formula> {
    let start = formula.backward_start?;
    let summed: Vec<Id> = formula
        .nodes
        .iter()
        .filter(|node| node.is_sum() && node.args.len() == 1)
        .map(|node| formula.behind_views(node.args[0]))
        .collect();
    // The gradient of a softmax or a logsumexp is a product; that of a log-softmax, a difference with one.
    let softmax_in = |id: Id| {
        let product = formula.args_of(id, Map::Sub).map_or(id, |args| formula.behind_reshapes(args[1]));
        let is_term = product == id && summed.contains(&id);
        let factors = formula.args_of(product, Map::Mul).filter(|_| !is_term && id >= start)?;
        factors.iter().find_map(|&factor| shifted_exponent(formula, factor))
    };
    (start..formula.nodes.len()).find_map(softmax_in)?;
    let replace = |f: &Builder, id: Id, moved: &[Id]| {
        let Some((exponent, spread)) = softmax_in(id) else { return Ok(None) };
        let shape: Vec<usize> = spread.axes().iter().rev().map(|axis| axis.0).collect();
        let line: Vec<usize> =
            spread.axes().iter().rev().enumerate().filter(|(_, axis)| axis.1 == 0).map(|(nth, _)| nth).collect();
        let node = &formula.nodes[id];
        let gradient = f.push(Node { args: node.args.iter().map(|&arg| moved[arg]).collect(), ..node.clone() })?;
        let (gradient, exponent) = (f.reshape(gradient, &shape)?, f.reshape(moved[exponent], &shape)?);
        let total = f.sum(gradient, &line)?;
        // Autograd's sign would cancel the element's own error, which a kernel of another form keeps.
        let error = f.sub(total, f.unary(Map::Settled, total)?)?;
        let error = f.choose(f.unary(Map::IsNan, error)?, 0.0, error)?;
        let is_largest = f.equal(exponent, f.reduce(Fold::Max, exponent, &line)?)?;
        f.choose(is_largest, f.add(gradient, error)?, gradient).map(Some)
    };
    formula.rewrite(replace).ok().map(|(formula, _)| formula)
}

/// The formula with attention's backward pass as flash attention has it. The row sums of `dP * P` equal those of
/// `dO * O`, and come from the stored, rounded output `O`. None if there is no such sum.
fn through_stored_output(formula: &Formula) -> Option<Formula> {
    let behind_casts = |mut id: Id| {
        while let Some(args) = formula.args_of(id, Map::Cast) {
            id = args[0];
        }
        &formula.nodes[formula.behind_reshapes(id)]
    };
    let factors_of = |id: Id| {
        let node = &formula.nodes[id];
        let is_row_sum = node.is_sum() && formula.origin(id).call.as_deref() == Some("_softmax_backward_data");
        let factors = formula.args_of(*node.args.first().filter(|_| is_row_sum)?, Map::Mul)?;
        let (product, terms) = (behind_casts(factors[0]), &formula.nodes[node.args[0]].shape);
        (product.op == Op::Contract && terms[1..] == [product.shape[2], 1]).then_some((product, factors[1]))
    };
    (formula.backward_start?..formula.nodes.len()).find_map(factors_of)?;
    let replace = |f: &Builder, id: Id, moved: &[Id]| {
        let Some((product, weights)) = factors_of(id) else { return Ok(None) };
        let [upstream, values] = [0, 1].map(|which| moved[product.args[which]]);
        let output = f.matmul(f.reshape(moved[weights], &product.shape)?, f.swap_axes(values, 1, 2)?)?;
        f.note_cast(output, formula.storage());
        f.sum(f.mul(upstream, output)?, &[2]).map(Some)
    };
    formula.rewrite(replace).ok().map(|(formula, _)| formula)
}

/// The formula in a form whose budget covers the usual backward passes of a softmax, if it has one.
pub(crate) fn covering_backward_passes(formula: &Formula) -> Option<Formula> {
    let stored = through_stored_output(formula);
    through_maximum(stored.as_ref().unwrap_or(formula)).or(stored)
}
