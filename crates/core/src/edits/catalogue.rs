//! The edits that a formula has, and its values under each.

use std::f64::consts::{FRAC_2_SQRT_PI, SQRT_2};
use std::sync::Arc;

use crate::arithmetic::{Change, Exact};
use crate::edits::masks::MaskEdge;
use crate::edits::quantisation::QuantisationBug;
use crate::edits::{masks, quantisation};
use crate::eval::{Replay, Unedited};
use crate::formula::{Curve, Fold, Formula, Id, Map, Node, Op};
use crate::numbers::math;
use crate::{Mode, Result, Tensor};

/// The smallest default epsilon of the common norms, which a port may use in place of a smaller one.
const USUAL_EPSILON: f64 = 1e-6;

/// A node, and one of its arguments by position.
pub type Use = (Id, usize);

#[derive(Debug, Clone)]
pub enum Edit {
    /// Each node passes on one argument. Several nodes are one call of the reference.
    Without(Vec<Use>),
    Constant {
        uses: Vec<Use>,
        old: f64,
        new: f64,
    },
    Factor {
        node: Id,
        factor: f64,
    },
    /// A number added to an input or a divisor, or under a root or a logarithm.
    Added {
        at: Use,
        amount: f64,
    },
    Lookalike {
        nodes: Vec<Id>,
        lookalike: &'static Lookalike,
    },
    /// An epsilon that is added before a root comes after it, or the other way round.
    Epsilon {
        sum: Use,
        root: Id,
        epsilon: f64,
        outside: bool,
    },
    /// An integer input, or an index or a mask's boundary where it is used.
    Index {
        at: Use,
        by: f64,
    },
    /// With the uses of the count that means divide by.
    Shortened {
        sums: Vec<Id>,
        kept: usize,
        terms: usize,
        counts: Vec<Use>,
    },
    FirstTerm {
        sum: Id,
        times: f64,
    },
    Exchanged(usize, usize),
    QuantisationBug(QuantisationBug),
    MaskEdge(MaskEdge),
}

/// A function that is often used by mistake in place of another.
#[derive(Debug)]
pub struct Lookalike {
    pub of: Map,
    pub words: &'static str,
    function: fn(f64, f64, f64) -> f64,
}

/// The slope of the tanh in GELU at zero, and its cubic term.
const GELU_SLOPE: f64 = FRAC_2_SQRT_PI / SQRT_2;
const GELU_CUBIC: f64 = 0.044715;

fn gelu_tanh(x: f64) -> f64 {
    math::tanh(GELU_SLOPE * (x + GELU_CUBIC * x.powi(3)))
}

/// The `erf` that belongs to the argument of GELU's tanh, by Cardano's root of the cubic.
fn gelu_erf(argument: f64) -> f64 {
    let reach = (3.0 * GELU_CUBIC).sqrt().recip();
    math::erf(2.0 * reach * ((1.5 * argument / GELU_SLOPE / reach).asinh() / 3.0).sinh() / SQRT_2)
}

/// What stands for `exp(-x^2 / 2)` in the gradient of GELU's tanh form.
fn gelu_tanh_density(exponent: f64, _: f64, _: f64) -> f64 {
    let x = (-2.0 * exponent).max(0.0).sqrt();
    (1.0 - gelu_tanh(x).powi(2)) * (1.0 + 3.0 * GELU_CUBIC * x * x)
}

const fn lookalike(of: Map, words: &'static str, function: fn(f64, f64, f64) -> f64) -> Lookalike {
    Lookalike { of, words, function }
}

static SIBLINGS: [Lookalike; 24] = [
    lookalike(Map::Erf, "the tanh form of GELU in place of erf", |x, _, _| gelu_tanh(x * SQRT_2)),
    lookalike(Map::Erf, "the sigmoid form of GELU in place of erf", |x, _, _| math::tanh(0.851 * SQRT_2 * x)),
    lookalike(Map::Tanh, "erf in place of the tanh form of GELU", |x, _, _| gelu_erf(x)),
    lookalike(Map::Round, "truncation in place of rounding", |x, _, _| x.trunc()),
    lookalike(Map::Round, "floor in place of rounding", |x, _, _| x.floor()),
    lookalike(Map::Round, "ceil in place of rounding", |x, _, _| x.ceil()),
    lookalike(Map::Round, "ties rounded away from zero", |x, _, _| x.round()),
    lookalike(Map::Round, "ties rounded toward zero", |x, _, _| Mode::TiesTowardZero.to_whole(x)),
    lookalike(Map::Round, "ties rounded up", |x, _, _| (x + 0.5).floor()),
    lookalike(Map::Floor, "truncation in place of floor", |x, _, _| x.trunc()),
    lookalike(Map::Floor, "rounding in place of floor", |x, _, _| x.round_ties_even()),
    lookalike(Map::Trunc, "floor in place of truncation", |x, _, _| x.floor()),
    lookalike(Map::Trunc, "rounding in place of truncation", |x, _, _| x.round_ties_even()),
    lookalike(Map::Less, "<= in place of <", |a, b, _| f64::from(a <= b)),
    lookalike(Map::LessEqual, "< in place of <=", |a, b, _| f64::from(a < b)),
    lookalike(Map::Exp, "exp2 in place of exp", |x, _, _| x.exp2()),
    lookalike(Map::Log, "log2 in place of log", |x, _, _| x.log2()),
    lookalike(Map::Sin, "cos in place of sin", |x, _, _| x.cos()),
    lookalike(Map::Cos, "sin in place of cos", |x, _, _| x.sin()),
    lookalike(Map::Max, "a minimum in place of a maximum", |a, b, _| a.min(b)),
    lookalike(Map::Min, "a maximum in place of a minimum", |a, b, _| a.max(b)),
    lookalike(Map::Add, "a subtraction in place of an addition", |a, b, _| a - b),
    lookalike(Map::Sub, "an addition in place of a subtraction", |a, b, _| a + b),
    lookalike(Map::Div, "a product in place of a division", |a, b, _| a * b),
];

impl Edit {
    /// The edited formula's values at a replay's elements.
    pub fn values(&self, replay: &Replay, operands: &[Tensor], unedited: &Unedited) -> Option<Vec<f64>> {
        let rewritten = |formula: Result<Formula>| replay.of(&formula.ok()?).values(Exact, operands).ok();
        match *self {
            Self::Exchanged(first, second) => {
                let mut exchanged = operands.to_vec();
                exchanged.swap(first, second);
                replay.edited(&[], &exchanged, &Unedited::default()).ok()
            }
            Self::QuantisationBug(ref bug) => rewritten(bug.applied_to(replay.formula)),
            Self::MaskEdge(ref edge) => rewritten(edge.applied_to(replay.formula)),
            _ => replay.edited(&self.changes(replay.formula), operands, unedited).ok(),
        }
    }

    /// The node that it changes, or the first of several.
    pub fn node(&self) -> Option<Id> {
        match self {
            Self::Without(uses) | Self::Constant { uses, .. } => Some(uses[0].0),
            Self::Factor { node, .. } | Self::Epsilon { root: node, .. } | Self::FirstTerm { sum: node, .. } => {
                Some(*node)
            }
            Self::Added { at, .. } | Self::Index { at, .. } => Some(at.0),
            Self::Lookalike { nodes, .. } | Self::Shortened { sums: nodes, .. } => Some(nodes[0]),
            Self::MaskEdge(edge) => Some(edge.choice),
            Self::Exchanged(..) | Self::QuantisationBug(_) => None,
        }
    }

    /// The same edit with another number, if it has one to fit.
    pub fn with_number(&self, number: f64) -> Option<Self> {
        let mut edit = self.clone();
        *edit.number()? = number;
        Some(edit)
    }

    fn changes(&self, formula: &Formula) -> Vec<(Id, Change)> {
        let shifts =
            |uses: &[Use], by: f64| uses.iter().map(|&(id, which)| (id, Change::Shift(which, by))).collect::<Vec<_>>();
        match *self {
            Self::Without(ref path) => path.iter().map(|&(id, which)| (id, Change::Pass(which))).collect(),
            Self::Constant { ref uses, old, new } => shifts(uses, new - old),
            Self::Factor { node, factor } => vec![(node, Change::Times(factor))],
            Self::Added { at, amount: by } | Self::Index { at, by } => shifts(&[at], by),
            Self::Lookalike { ref nodes, lookalike } => {
                let function = |id: Id| {
                    if formula.nodes[id].op == Op::Map(lookalike.of) { lookalike.function } else { gelu_tanh_density }
                };
                nodes.iter().map(|&id| (id, Change::Function(function(id), 0.0))).collect()
            }
            Self::Epsilon { sum: (sum, kept), root, epsilon, outside } => {
                let function: fn(f64, f64, f64) -> f64 = match (outside, &formula.nodes[root].op) {
                    (true, Op::Map(Map::Rsqrt)) => |x, _, epsilon| (x.sqrt() + epsilon).recip(),
                    (true, _) => |x, _, epsilon| x.sqrt() + epsilon,
                    (false, _) => |x, _, epsilon| (x + epsilon).sqrt(),
                };
                vec![(sum, Change::Pass(kept)), (root, Change::Function(function, epsilon))]
            }
            Self::Shortened { ref sums, kept, terms, ref counts } => sums
                .iter()
                .map(|&id| (id, Change::Shortened(kept)))
                .chain(shifts(counts, kept as f64 - terms as f64))
                .collect(),
            Self::FirstTerm { sum, times } => vec![(sum, Change::Repeats(times - 1.0))],
            Self::Exchanged(..) | Self::QuantisationBug(_) | Self::MaskEdge(_) => Vec::new(),
        }
    }

    /// The number that can be fitted.
    pub fn number(&mut self) -> Option<&mut f64> {
        match self {
            Self::Constant { new: number, .. }
            | Self::Factor { factor: number, .. }
            | Self::Added { amount: number, .. } => Some(number),
            _ => None,
        }
    }

    /// Whether it changes the limit of a clamp or a branch, which has no effect until some value passes it.
    pub fn is_a_limit(&self, formula: &Formula) -> bool {
        let limits =
            |&(id, _): &Use| matches!(formula.nodes[id].op, Op::Map(Map::Less | Map::LessEqual | Map::Max | Map::Min));
        matches!(self, Self::Constant { uses, old, .. } if *old != 0.0 && uses.iter().all(limits))
    }

    /// Whether it leaves something out. Rounding does too, where that is small beside the rest.
    pub fn omits(&self) -> bool {
        match self {
            Self::Constant { new, .. } => *new == 0.0,
            Self::FirstTerm { times, .. } => *times == 0.0,
            _ => matches!(self, Self::Without(_) | Self::Shortened { .. }),
        }
    }
}

/// The nodes that one output depends on.
struct Graph<'a> {
    formula: &'a Formula,
    nodes: Vec<(Id, &'a Node)>,
}

impl<'a> Graph<'a> {
    fn new(formula: &'a Formula, root: Id) -> Self {
        // A kernel's choices among ties are no part of the reference.
        let choices: Vec<Id> =
            formula.nodes.iter().filter(|node| node.op == Op::Map(Map::Chosen)).map(|node| node.args[1]).collect();
        Self { formula, nodes: formula.ancestry(&[root]).filter(|(id, _)| !choices.contains(id)).collect() }
    }

    fn maps(&self) -> impl Iterator<Item = (Id, Map, &'a Node)> {
        self.nodes
            .iter()
            .filter_map(|&(id, node)| if let Op::Map(map) = node.op { Some((id, map, node)) } else { None })
    }

    fn source(&self, (id, which): Use) -> &'a Node {
        &self.formula.nodes[self.formula.behind_views(self.formula.nodes[id].args[which])]
    }

    fn same_call(&self, a: Id, b: Id) -> bool {
        matches!([a, b].map(|id| &self.formula.origin(id).call), [Some(a), Some(b)] if Arc::ptr_eq(a, b))
    }

    /// The path from a node back to the first tensor argument of its call.
    fn path_to_call_input(&self, id: Id) -> Option<Vec<Use>> {
        let node = &self.formula.nodes[id];
        let mut values = (0..node.args.len()).filter(|&which| self.is_a_value((id, which)));
        values.find_map(|which| match node.args[which] {
            arg if !self.same_call(arg, id) || !matches!(self.formula.nodes[arg].op, Op::Map(_)) => {
                Some(vec![(id, which)])
            }
            arg => Some([vec![(id, which)], self.path_to_call_input(arg)?].concat()),
        })
    }

    fn is_a_value(&self, at: Use) -> bool {
        let source = self.source(at);
        !source.integer && source.constant().is_none()
    }

    /// A whole call of several steps, and then each step alone.
    fn omissions(&self) -> Vec<Edit> {
        let is_inner = |id: Id| self.maps().any(|(user, _, node)| node.args.contains(&id) && self.same_call(user, id));
        let is_step = |map: Map| {
            map.curve() != Curve::Comparison
                && ![Map::Cast, Map::Settled, Map::Accumulated, Map::Uncertain, Map::Doubted].contains(&map)
        };
        let steps = || self.maps().filter(|(_, map, _)| is_step(*map));
        let has_parts = |id: Id, node: &Node| node.args.iter().any(|&arg| self.same_call(arg, id));
        let calls = steps()
            .filter(|&(id, _, node)| has_parts(id, node) && !is_inner(id))
            .filter_map(|(id, ..)| self.path_to_call_input(id));
        // Leaving out a factor can make a term vanish, but leaving out the term says that more plainly.
        let (terms, others): (Vec<_>, Vec<_>) = steps().partition(|(_, map, _)| [Map::Add, Map::Sub].contains(map));
        let singles = terms.into_iter().chain(others).flat_map(|(id, map, node)| {
            let kept = match map {
                Map::Where => 1..3,
                Map::Add | Map::Mul | Map::Max | Map::Min => 0..2,
                _ => 0..1,
            };
            // Subtracting the maximum changes nothing but the range.
            let is_a_shift = map == Map::Sub && matches!(self.source((id, 1)).op, Op::Reduce { fold: Fold::Max, .. });
            kept.filter(move |&which| !is_a_shift && !node.integer && self.is_a_value((id, which)))
                .map(move |which| vec![(id, which)])
        });
        calls.filter(|path| path.len() > 1).chain(singles).map(Edit::Without).collect()
    }

    /// Every node of a function at once, and then each alone.
    fn lookalikes(&self) -> Vec<Edit> {
        let mut edits = Vec::new();
        for lookalike in &SIBLINGS {
            let nodes: Vec<Id> = self.maps().filter(|(_, map, _)| *map == lookalike.of).map(|(id, ..)| id).collect();
            let with_density = |nodes: &[Id]| {
                let is_density = |&(id, map, _): &(Id, Map, &Node)| {
                    std::ptr::eq(lookalike, &SIBLINGS[0])
                        && map == Map::Exp
                        && self.formula.origin(id).call.as_deref() == Some("gelu_backward")
                };
                Edit::Lookalike {
                    nodes: nodes.iter().copied().chain(self.maps().filter(is_density).map(|(id, ..)| id)).collect(),
                    lookalike,
                }
            };
            if nodes.len() > 1 && lookalike.of.arity() == 1 {
                edits.push(with_density(&nodes));
            }
            edits.extend(nodes.iter().map(|&id| with_density(&[id])));
        }
        edits
    }

    fn epsilons(&self) -> Vec<Edit> {
        let added = |id: Id| {
            let sum = self.formula.behind_views(id);
            let args = self.formula.args_of(sum, Map::Add)?;
            (0..2).find_map(|which| Some(((sum, 1 - which), self.formula.nodes[args[which]].constant()?)))
        };
        let of_node = |(id, map, node): (Id, Map, &Node)| match map {
            Map::Sqrt | Map::Rsqrt => {
                added(node.args[0]).map(|(sum, epsilon)| Edit::Epsilon { sum, root: id, epsilon, outside: true })
            }
            Map::Add => added(id).and_then(|(sum, epsilon)| {
                let root = self.formula.behind_views(node.args[sum.1]);
                (self.formula.nodes[root].op == Op::Map(Map::Sqrt)).then_some(Edit::Epsilon {
                    sum,
                    root,
                    epsilon,
                    outside: false,
                })
            }),
            _ => None,
        };
        self.maps().filter_map(of_node).collect()
    }

    /// Each constant: in all its uses, and then in each alone.
    fn constants(&self) -> Vec<(Vec<Use>, f64)> {
        let mut by_value: Vec<(Vec<Use>, f64)> = Vec::new();
        for (id, _, node) in self.maps().filter(|(_, map, _)| ![Map::Accumulated, Map::Equal].contains(map)) {
            for (which, value) in
                (0..node.args.len()).filter_map(|which| Some((which, self.source((id, which)).constant()?)))
            {
                match by_value.iter_mut().find(|known| known.1 == value) {
                    Some(known) => known.0.push((id, which)),
                    None if value.is_finite() => by_value.push((vec![(id, which)], value)),
                    None => {}
                }
            }
        }
        let shared = by_value.iter().filter(|(uses, _)| uses.len() > 1);
        let singles: Vec<_> = shared.flat_map(|(uses, value)| uses.iter().map(|&at| (vec![at], *value))).collect();
        [by_value, singles].concat()
    }

    /// Counts and limits, one more or one less.
    fn counts(&self) -> Vec<Edit> {
        let counts = self.constants().into_iter().filter(|(_, value)| value.fract() == 0.0 && value.abs() > 2.0);
        counts
            .flat_map(|(uses, old)| [old - 1.0, old + 1.0].map(|new| Edit::Constant { uses: uses.clone(), old, new }))
            .collect()
    }

    fn indices(&self) -> Vec<Edit> {
        let is_index = |node: &Node| matches!(node.op, Op::Input(input) if node.integer && self.formula.inputs[input].dtype != crate::DType::Bool);
        let inputs = self.nodes.iter().filter(|(_, node)| is_index(node)).map(|&(id, _)| (id, 0));
        let positions = self.maps().filter_map(|(id, _, node)| {
            (0..node.args.len()).map(|which| (id, which)).rfind(|&at| self.source(at).op == Op::Position)
        });
        inputs.chain(positions).flat_map(|at| [1.0, -1.0].map(|by| Edit::Index { at, by })).collect()
    }

    fn terms(&self, node: &Node) -> Option<usize> {
        let first = &self.formula.nodes[*node.args.first()?];
        match node.op {
            Op::Reduce { fold: Fold::Sum, axis } => Some(first.shape[axis]),
            Op::Contract => Some(first.shape[2]),
            _ => None,
        }
    }

    /// Sums that drop the tail after the last whole tile: all sums of one length together, and each alone.
    fn tails(&self) -> Vec<Edit> {
        // An edit of a count is only a factor, and no other input could tell it from one.
        let is_a_count =
            |id: Id| !self.formula.ancestry(&[id]).any(|(_, node)| matches!(node.op, Op::Input(_)) && !node.integer);
        let sums = self.nodes.iter().filter_map(|&(id, node)| Some((id, self.terms(node).filter(|n| *n > 1)?)));
        let sums: Vec<(Id, usize)> = sums.filter(|sum| !is_a_count(sum.0)).collect();
        let mut edits = Vec::new();
        for &(sum, terms) in &sums {
            let alike: Vec<Id> = sums.iter().filter(|other| other.1 == terms).map(|other| other.0).collect();
            let is_a_mean = |&(id, map, node): &(Id, Map, &Node)| {
                map == Map::Div
                    && alike.contains(&self.formula.behind_views(node.args[0]))
                    && self.source((id, 1)).constant().is_some()
            };
            let counts: Vec<Use> = self.maps().filter(is_a_mean).map(|(id, ..)| (id, 1)).collect();
            let mut lengths: Vec<usize> =
                [terms - 1].into_iter().chain((1..11).map(|bits| terms >> bits << bits)).collect();
            lengths.retain(|kept| (1..terms).contains(kept));
            lengths.dedup();
            for kept in lengths {
                let shortened = |sums: &[Id], counts: &[Use]| Edit::Shortened {
                    sums: sums.into(),
                    kept,
                    terms,
                    counts: counts.into(),
                };
                edits.push(shortened(&[sum], &[]));
                let is_own = |count: &Use| self.formula.behind_views(self.formula.nodes[count.0].args[0]) == sum;
                let own: Vec<Use> = counts.iter().copied().filter(is_own).collect();
                edits.extend((alike.len() > 1 && !own.is_empty()).then(|| shortened(&[sum], &own)));
                edits.extend((alike[0] == sum && alike.len() > 1).then(|| shortened(&alike, &[])));
                edits.extend((alike[0] == sum && !counts.is_empty()).then(|| shortened(&alike, &counts)));
            }
            if self.formula.nodes[sum].op != Op::Contract {
                edits.extend([0.0, 2.0].map(|times| Edit::FirstTerm { sum, times }));
            }
        }
        edits
    }

    fn exchanges(&self) -> Vec<Edit> {
        let inputs = &self.formula.inputs;
        let used: Vec<usize> = self
            .nodes
            .iter()
            .filter_map(|(_, node)| if let Op::Input(input) = node.op { Some(input) } else { None })
            .collect();
        let is_alike = |&(a, b): &(usize, usize)| {
            a < b && (inputs[a].dtype, &inputs[a].shape) == (inputs[b].dtype, &inputs[b].shape)
        };
        used.iter()
            .flat_map(|&a| used.iter().map(move |&b| (a, b)))
            .filter(is_alike)
            .map(|(a, b)| Edit::Exchanged(a, b))
            .collect()
    }
}

/// The edits that a test's inputs should be able to show: a step or a call left out, and a usual epsilon in place
/// of one too small to be missed.
pub fn detectable(formula: &Formula, output: usize) -> Vec<Edit> {
    let graph = Graph::new(formula, formula.outputs[output].node);
    let tiny = graph.constants().into_iter().filter(|(_, value)| (f64::MIN_POSITIVE..USUAL_EPSILON).contains(value));
    graph
        .omissions()
        .into_iter()
        .chain(tiny.map(|(uses, old)| Edit::Constant { uses, old, new: USUAL_EPSILON }))
        .chain(quantisation::missing_saturations(formula, output).into_iter().map(Edit::QuantisationBug))
        .collect()
}

/// The edits without a free parameter, the likeliest first.
pub fn plain_edits(formula: &Formula, output: usize) -> Vec<Edit> {
    let graph = Graph::new(formula, formula.outputs[output].node);
    [
        quantisation::all_quantisation_bugs(formula, output).into_iter().map(Edit::QuantisationBug).collect(),
        graph.lookalikes(),
        graph.omissions(),
        graph.counts(),
        graph.epsilons(),
        graph.indices(),
        masks::edges(formula, output).into_iter().map(Edit::MaskEdge).collect(),
        graph.tails(),
        graph.exchanges(),
    ]
    .concat()
}

/// The edits with a free parameter, the likeliest first. Until it is fitted they change nothing.
pub fn edits_with_numbers(formula: &Formula, root: Id) -> Vec<Edit> {
    let graph = Graph::new(formula, root);
    let constants = graph.constants().into_iter().map(|(uses, old)| Edit::Constant { uses, old, new: old });
    let result = formula.behind_views(root);
    let is_scalable = |node: &Node| {
        !node.integer
            && matches!(node.op, Op::Map(_) | Op::Input(_) | Op::Contract | Op::Reduce { fold: Fold::Sum, .. })
    };
    let scalable = graph
        .nodes
        .iter()
        .rev()
        .filter(|(id, node)| is_scalable(node) && (*id == result || node.op != Op::Map(Map::Cast)));
    let guarded = graph.maps().filter_map(|(id, map, _)| match map {
        Map::Div => Some((id, 1)),
        Map::Sqrt | Map::Rsqrt | Map::Log | Map::Reciprocal => Some((id, 0)),
        _ => None,
    });
    let factors = scalable.map(|&(node, _)| Edit::Factor { node, factor: 1.0 });
    let inputs = graph.nodes.iter().filter(|(_, node)| matches!(node.op, Op::Input(_)) && !node.integer);
    let added = guarded
        .filter(|&at| graph.is_a_value(at))
        .chain(inputs.map(|&(id, _)| (id, 0)))
        .map(|at| Edit::Added { at, amount: 0.0 });
    constants.chain(factors).chain(added).collect()
}
