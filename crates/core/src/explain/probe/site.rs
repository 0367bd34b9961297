//! One sum of a formula, as a probe sees it: the input that sets its terms, and the output that shows it.

use crate::arithmetic::Exact;
use crate::eval::{Demand, Evaluation, Schedule};
use crate::formula::{Formula, Id, Map, Number, Op, Route};
use crate::plan::Plan;
use crate::{Format, Tensor};

/// How a term follows the input element `x` that sets it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Response {
    /// `gain * x`.
    Linear { gain: f64 },
    /// `gain * |x|^power`.
    Power { gain: f64, power: f64 },
    /// `exp(gain * x)`, where the largest `x` of the row is zero.
    Exponential { gain: f64 },
}

/// An input that sets terms. A matrix product may have one for its rows and one for its columns.
pub(super) struct Side<'a> {
    pub input: usize,
    /// Which argument of the sum it reaches.
    which: usize,
    route: Route<'a>,
}

pub(super) struct Site<'a> {
    formula: &'a Formula,
    sum: Id,
    inputs: &'a [Tensor],
    pub working: Format,
    pub terms: usize,
    /// How many sums the node has.
    pub lines: usize,
    pub sides: Vec<Side<'a>>,
    pub response: Response,
    /// Its terms are products of two inputs.
    pub multiplies: bool,
    pub output: usize,
    /// For each line an output element that shows it, unless padding hides some of its terms.
    readers: Vec<Option<usize>>,
    /// The output has an element for each term, as a softmax has.
    is_elementwise: bool,
    /// Roughly the element operations of one call.
    pub work: usize,
}

fn side(formula: &Formula, sum: Id, which: usize) -> Option<Side<'_>> {
    let floats = formula.nodes.iter().enumerate().filter(|(_, node)| !node.integer);
    let mut routes: Vec<(usize, Route)> = floats
        .filter_map(|(id, node)| match node.op {
            Op::Input(input) => Some((input, formula.route(formula.nodes[sum].args[which], id)?)),
            _ => None,
        })
        .collect();
    // A vector of weights is shared by all rows, so it would carry one probe a call.
    routes.sort_by_key(|(input, _)| std::cmp::Reverse(formula.inputs[*input].shape.iter().product::<usize>()));
    let (input, route) = routes.into_iter().next()?;
    formula.inputs[input].dtype.format().filter(|format| *format >= Format::BFloat16)?;
    Some(Side { input, which, route })
}

impl<'a> Site<'a> {
    /// None if no input sets the terms one by one, or no float32 or float64 output shows the sum.
    pub fn of(plan: &'a Plan, sum: Id, inputs: &'a [Tensor]) -> Option<Self> {
        let (formula, node) = (&plan.formula, &plan.formula.nodes[sum]);
        let follows_a_sum = formula.ancestry(&node.args).any(|(_, node)| node.is_sum());
        let sides: Vec<Side> = (0..node.args.len()).filter_map(|which| side(formula, sum, which)).collect();
        let is_square = matches!(&sides[..], [a, b] if a.input == b.input);
        let input = sides.first().filter(|_| !follows_a_sum && !is_square && node.count() > 0)?.input;

        let wide = formula.outputs.iter().enumerate().filter(|(_, output)| output.dtype.format() >= Some(plan.working));
        let shown = wide.filter_map(|(nth, output)| Some((nth, formula.route(output.node, sum)?)));
        let (output, route) = shown.min_by_key(|(_, route)| route.maps.len())?;
        let mut readers = vec![None; node.count()];
        let count = formula.nodes[formula.outputs[output].node].count();
        (0..count).rev().for_each(|index| readers[route.position(index)] = Some(index));

        let feeding = formula.ancestry(&[sum]).filter(|(_, node)| matches!(node.op, Op::Input(_)) && !node.integer);
        let mut site = Self {
            formula,
            sum,
            inputs,
            working: plan.working,
            terms: formula.terms(sum),
            lines: node.count(),
            sides,
            response: Response::Linear { gain: 1.0 },
            multiplies: feeding.count() == 2,
            output,
            readers,
            is_elementwise: node.op != Op::Contract && count > node.count() && count == inputs[input].count(),
            work: Schedule::new(formula, &formula.roots()).work + inputs.iter().map(Tensor::count).sum::<usize>(),
        };
        let totals = evaluate(formula, &site.filled(0, 1.0, 1.0), sum, site.lines)?;
        let whole = totals.iter().fold(0.0, |largest: f64, total| largest.max(total.abs()));
        site.readers
            .iter_mut()
            .zip(&totals)
            .filter(|(_, total)| total.abs() != whole)
            .for_each(|(reader, _)| *reader = None);
        site.response = site.measured_response(totals[*site.open_lines().first()?] / site.terms as f64)?;
        site.multiplies &= matches!(site.response, Response::Linear { .. });
        Some(site)
    }

    fn measured_response(&self, gain: f64) -> Option<Response> {
        let (side, terms) = (&self.sides[0], self.formula.nodes[self.sum].args[0]);
        if self.formula.nodes[self.sum].op == Op::Contract {
            return gain.is_normal().then_some(Response::Linear { gain });
        }
        let (mut inputs, place) = (self.filled(0, 0.0, 1.0), self.place(side, 0, 1));
        let (zeros, index) = (inputs[side.input].clone(), self.index(side, 0, 1));
        let mut term = |x: f64| {
            inputs[side.input] = zeros.map(zeros.dtype(), |at, _| if at == place { x } else { 0.0 });
            Some(evaluate(self.formula, &inputs, terms, index + 1)?[index])
        };
        let (below, at_one, at_two) = (term(-1.0)?, term(1.0)?, term(2.0)?);
        match () {
            _ if side.route.maps.contains(&Map::Exp) => {
                (below < 1.0).then(|| Response::Exponential { gain: -below.ln() })
            }
            _ if term(0.0)? != 0.0 || !at_one.is_normal() => None,
            _ if below == -at_one && at_two == 2.0 * at_one => Some(Response::Linear { gain: at_one }),
            _ => (at_two > at_one && at_one > 0.0)
                .then(|| Response::Power { gain: at_one, power: (at_two / at_one).log2() }),
        }
    }

    /// Whether an output is the sum itself, or a multiple, and its terms can be any number.
    pub fn is_plain(&self) -> bool {
        let are_wide = (0..self.sides.len()).all(|side| self.format(side) == self.working);
        matches!(self.response, Response::Linear { .. }) && !self.is_elementwise && are_wide
    }

    /// The lines that a probe can see whole.
    pub fn open_lines(&self) -> Vec<usize> {
        (0..self.lines).filter(|&line| self.readers[line].is_some()).collect()
    }

    /// Where a term lies in the sum's argument.
    fn index(&self, side: &Side, line: usize, term: usize) -> usize {
        let (node, terms) = (&self.formula.nodes[self.sum], self.terms);
        match (&node.op, side.which) {
            (&Op::Reduce { axis, .. }, _) => {
                let inner = node.around(axis).2;
                (line / inner * terms + term) * inner + line % inner
            }
            (_, 0) => line / node.shape[2] * terms + term,
            _ => (line / (node.shape[1] * node.shape[2]) * terms + term) * node.shape[2] + line % node.shape[2],
        }
    }

    /// The input element that sets a term.
    pub fn place(&self, side: &Side, line: usize, term: usize) -> usize {
        side.route.position(self.index(side, line, term))
    }

    /// The output element that shows a line; if there is one for each term, that of `term`.
    pub fn reader(&self, line: usize, term: usize) -> usize {
        if self.is_elementwise {
            self.place(&self.sides[0], line, term)
        } else {
            self.readers[line].unwrap_or_default()
        }
    }

    pub fn format(&self, side: usize) -> Format {
        self.inputs[self.sides[side].input].dtype().format().unwrap_or(self.working)
    }

    /// The inputs with `own` all over one side, and `other` in what its terms are multiplied by. Weights that come
    /// after the sum are 1, and biases 0.
    pub fn filled(&self, side: usize, own: f64, other: f64) -> Vec<Tensor> {
        let (formula, mut values) = (self.formula, vec![1.0; self.inputs.len()]);
        let input_behind = |id: Id| {
            let mut node = &formula.nodes[formula.behind_views(id)];
            while let Op::Map(Map::Accumulated | Map::Cast) = node.op {
                node = &formula.nodes[formula.behind_views(node.args[0])];
            }
            if let Op::Input(input) = node.op { Some(input) } else { None }
        };
        formula.ancestry(&[self.sum]).filter_map(|(id, _)| input_behind(id)).for_each(|input| values[input] = other);
        let additions = formula.nodes.iter().filter(|node| matches!(node.op, Op::Map(Map::Add | Map::Sub)));
        additions
            .flat_map(|node| &node.args)
            .filter_map(|&arg| input_behind(arg))
            .for_each(|input| values[input] = 0.0);
        values[self.sides[side].input] = own;
        let fill = |(input, value): (&Tensor, f64)| match input.dtype().is_float() {
            true => input.map(input.dtype(), |_, _| value).with_strides_of(input),
            false => input.clone(),
        };
        self.inputs.iter().zip(values).map(fill).collect()
    }

    /// What an output element would be for these inputs, if every sum came out as `total`.
    pub fn shown(&self, inputs: &[Tensor], element: usize, total: f64) -> Option<f64> {
        let mut formula = self.formula.clone();
        let node = &mut formula.nodes[self.sum];
        (node.op, node.args) = (Op::Constant(Number(total)), Vec::new());
        let root = formula.outputs[self.output].node;
        Some(evaluate(&formula, inputs, root, element + 1)?[element])
    }
}

/// The true values of a node's first elements.
fn evaluate(formula: &Formula, inputs: &[Tensor], id: Id, count: usize) -> Option<Vec<f64>> {
    let demand = Demand::of(formula, [(id, count)]);
    let evaluation = Evaluation::partial(formula, inputs, Exact, &[id], demand, |_, compute| compute().into()).ok()?;
    Some(evaluation.whole(id).span().values().to_vec())
}
