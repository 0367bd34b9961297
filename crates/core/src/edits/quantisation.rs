//! The edits that quantised kernels are prone to. Each rewrites the formula.

use crate::edits::scale_rules::{RULES, Rule, Scaling};
use crate::formula::{Builder, Fold, Formula, Id, Map, Node, Op, quantisers};
use crate::{Cast, DType, Mode, Result};

/// Moves a value off a tie, and is still there in float32's bits.
const TIE_OFFSET: f64 = 1.0 / (1 << 22) as f64;

#[derive(Debug, Clone)]
pub enum QuantisationBug {
    ScaleRule {
        scalings: Vec<Scaling>,
        rule: Rule,
    },
    Mode {
        casts: Vec<Id>,
        mode: Mode,
    },
    Saturation {
        casts: Vec<Id>,
        saturates: bool,
    },
    /// For codes that the reference finds by comparisons or from bits.
    Ties {
        scaled: Vec<Id>,
        mode: Mode,
    },
    /// Of a packed input or output.
    Nibbles {
        node: Id,
        dtype: DType,
        order: Nibbles,
    },
    UnsignedZeros {
        node: Id,
        dtype: DType,
    },
    /// `by` is added to the zero point in an addition or a subtraction.
    ZeroPoint {
        node: Id,
        by: f64,
    },
    Block {
        scales: Id,
        axis: usize,
        source: Source,
    },
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Nibbles {
    Exchanged,
    Reversed,
    /// In each group of this many values, those at even positions come first.
    EvenFirst(usize),
    /// In each group of this many values, the two halves are interleaved.
    HalvesInTurn(usize),
}

/// Which block's scale a block gets.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Source {
    Neighbour {
        by: isize,
        wraps: bool,
    },
    First,
    /// The one at its place in the transposed matrix of scales.
    Transposed,
}

fn repacked(f: &Builder, packed: Id, dtype: DType, change: impl Fn(Id) -> Result<Id>) -> Result<Id> {
    let shape = [f.node(packed).count(), 2 * dtype.size()];
    let shifts = f.mul(f.positions(&shape[1..])?, 4.0)?;
    let shifted = f.map(Map::ShiftRight, &[f.reshape(packed, &[shape[0], 1])?.into(), shifts.into()])?;
    let nibbles = f.reshape(change(f.map(Map::And, &[shifted.into(), 15.0.into()])?)?, &shape)?;
    f.wrap(f.sum(f.map(Map::ShiftLeft, &[nibbles.into(), shifts.into()])?, &[1])?, dtype)
}

impl Nibbles {
    fn apply(self, f: &Builder, nibbles: Id) -> Result<Id> {
        let (count, width) = (f.node(nibbles).count(), f.shape(nibbles)[1]);
        let reversed = |width: usize| f.slice(f.reshape(nibbles, &[count / width, width])?, 1, width - 1, -1, width);
        let turned = |a: usize, b: usize| f.swap_axes(f.reshape(nibbles, &[count / (a * b), a, b])?, 1, 2);
        match self {
            Self::Exchanged => reversed(2),
            Self::Reversed => reversed(width),
            Self::EvenFirst(length) => turned(length / 2, 2),
            Self::HalvesInTurn(length) => turned(2, length / 2),
        }
    }
}

impl Source {
    fn apply(self, f: &Builder, scales: Id, axis: usize) -> Result<Id> {
        let shape = f.shape(scales);
        let size = shape[axis] as isize;
        let source = |at: isize| match self {
            Self::Neighbour { by, wraps: true } => (at + by).rem_euclid(size),
            Self::Neighbour { by, wraps: false } => (at + by).clamp(0, size - 1),
            _ => 0,
        };
        match self {
            Self::Transposed => {
                let columns = shape[axis..].iter().product();
                f.swap_axes(f.reshape(scales, &[columns, f.node(scales).count() / columns])?, 0, 1)
            }
            _ => f.take(scales, axis, (0..size).map(|at| Some(source(at) as usize)), 0.0),
        }
    }
}

impl QuantisationBug {
    pub fn applied_to(&self, formula: &Formula) -> Result<Formula> {
        let recast = |casts: &[Id], change: &dyn Fn(Cast) -> Cast| {
            formula.changing(casts, |f, _, own| match f.node(own) {
                Node { op: Op::Map(Map::Quantize(cast)), args, .. } => f.quantize(args[0], change(cast)),
                _ => Ok(own),
            })
        };
        match *self {
            Self::ScaleRule { ref scalings, rule } => {
                let maxima: Vec<Id> = scalings.iter().map(|scaling| scaling.maximum).collect();
                formula.changing(&maxima, |f, id, own| {
                    let scaling = scalings.iter().find(|scaling| scaling.maximum == id);
                    scaling.map_or(Ok(own), |scaling| scaling.maximum_under(f, own, rule))
                })
            }
            Self::Mode { ref casts, mode } => recast(casts, &|cast| Cast { mode, ..cast }),
            Self::Saturation { ref casts, saturates } => recast(casts, &|cast| Cast { saturates, ..cast }),
            Self::Ties { ref scaled, mode } => formula.changing(scaled, |f, _, own| {
                f.mul(own, if mode == Mode::TiesAway { 1.0 + TIE_OFFSET } else { 1.0 - TIE_OFFSET })
            }),
            Self::Nibbles { node, dtype, order } => {
                formula.changing(&[node], |f, _, own| repacked(f, own, dtype, |nibbles| order.apply(f, nibbles)))
            }
            Self::UnsignedZeros { node, dtype } => formula.changing(&[node], |f, _, own| {
                repacked(f, own, dtype, |nibbles| f.choose(f.equal(nibbles, 8.0)?, 0.0, nibbles))
            }),
            Self::ZeroPoint { node, by } => formula.changing(&[node], |f, _, own| {
                f.add(own, if formula.nodes[node].op == Op::Map(Map::Sub) { -by } else { by })
            }),
            Self::Block { scales, axis, source } => formula.changing(&[scales], |f, _, own| source.apply(f, own, axis)),
        }
    }
}

/// The nodes that one output depends on.
struct Quantised<'a> {
    formula: &'a Formula,
    output: usize,
    nodes: Vec<(Id, &'a Node)>,
}

/// All together, and then each alone.
fn groups<T: Clone>(all: Vec<T>) -> Vec<Vec<T>> {
    let singles: Vec<Vec<T>> = all.iter().filter(|_| all.len() > 1).map(|one| vec![one.clone()]).collect();
    [all].into_iter().filter(|all| !all.is_empty()).chain(singles).collect()
}

impl<'a> Quantised<'a> {
    /// None if nothing is quantised.
    fn new(formula: &'a Formula, output: usize) -> Option<Self> {
        let is_small = |dtype: DType| dtype.size() == 1 && dtype != DType::Bool;
        let quantises = |(_, node): &(Id, &Node)| match node.op {
            Op::Input(input) => is_small(formula.inputs[input].dtype),
            Op::Map(map) => {
                use Map::*;
                matches!(map, Quantize(_) | Encode(_) | Decode(_) | And | Or | ShiftLeft | Round | Log2 | Doubted)
            }
            _ => false,
        };
        let nodes: Vec<_> = formula.ancestry(&[formula.outputs[output].node]).collect();
        let has_small_output = formula.outputs.iter().any(|output| is_small(output.dtype));
        (has_small_output || nodes.iter().any(quantises)).then_some(Self { formula, output, nodes })
    }

    fn ids(&self, test: impl Fn(Id, &Node) -> bool) -> Vec<Id> {
        self.nodes.iter().filter(|(id, node)| test(*id, node)).map(|(id, _)| *id).collect()
    }

    fn scale_rules(&self) -> Vec<QuantisationBug> {
        let maxima = self.ids(|_, node| matches!(node.op, Op::Reduce { fold: Fold::Max, .. }));
        let found = maxima.into_iter().map(|id| Scaling::all_of(self.formula, id)).filter(|all| !all.is_empty());
        let mut bugs = Vec::new();
        for group in groups(found.collect()) {
            for (nth, rule) in (0..group[0].len()).flat_map(|nth| RULES.map(|rule| (nth, rule))) {
                let scalings: Vec<Scaling> = group.iter().map(|all| all[nth.min(all.len() - 1)]).collect();
                bugs.extend((rule != scalings[0].rule).then_some(QuantisationBug::ScaleRule { scalings, rule }));
            }
        }
        bugs
    }

    fn saturations(&self) -> Vec<QuantisationBug> {
        let with = |saturates: bool| {
            let casts =
                self.ids(|_, node| matches!(node.op, Op::Map(Map::Quantize(cast)) if cast.saturates != saturates));
            groups(casts).into_iter().map(move |casts| QuantisationBug::Saturation { casts, saturates })
        };
        with(false).chain(with(true)).collect()
    }

    fn roundings(&self) -> Vec<QuantisationBug> {
        use Mode::*;
        let (parts, mut bugs) = (quantisers::parts(self.formula), Vec::new());
        for mode in [TiesAway, TiesTowardZero, TiesToEven, TowardZero, Down, Up] {
            let casts = self.ids(|_, node| matches!(node.op, Op::Map(Map::Quantize(cast)) if cast.mode != mode));
            bugs.extend(groups(casts).into_iter().map(|casts| QuantisationBug::Mode { casts, mode }));
        }
        let scaled = self.ids(|id, _| parts[id].decides && parts[id].is_block_scaling);
        let unscaled =
            || self.ids(|id, node| parts[id].is_never_rounded && !node.integer).into_iter().take(1).collect();
        for scaled in groups(if scaled.is_empty() { unscaled() } else { scaled }) {
            bugs.extend([TiesAway, TiesTowardZero].map(|mode| QuantisationBug::Ties { scaled: scaled.clone(), mode }));
        }
        bugs
    }

    fn packings(&self) -> Vec<QuantisationBug> {
        let (formula, output) = (self.formula, &self.formula.outputs[self.output]);
        let unpacked =
            formula.needed(&self.ids(|_, node| matches!(node.op, Op::Map(Map::And | Map::ShiftRight | Map::Fmod))));
        let inputs = self.nodes.iter().filter_map(|&(id, node)| match node.op {
            Op::Input(input) if unpacked[id] => Some((id, formula.inputs[input].dtype)),
            _ => None,
        });
        let mut bugs = Vec::new();
        for (node, dtype) in inputs.chain([(output.node, output.dtype)]) {
            if dtype.is_float() || dtype.size() > 4 || dtype == DType::Bool {
                continue;
            }
            let row = 2 * dtype.size() * formula.nodes[node].shape.last().unwrap_or(&1);
            let lengths = [8, 16, 32, 64, 128, row].into_iter().filter(|&length| length > 2 && row % length == 0);
            let split = lengths.flat_map(|length| [Nibbles::EvenFirst(length), Nibbles::HalvesInTurn(length)]);
            let orders = [Nibbles::Exchanged].into_iter().chain((dtype.size() > 1).then_some(Nibbles::Reversed));
            bugs.extend(orders.chain(split).map(|order| QuantisationBug::Nibbles { node, dtype, order }));
            bugs.extend((node == output.node).then_some(QuantisationBug::UnsignedZeros { node, dtype }));
        }
        bugs
    }

    fn zero_points(&self) -> Vec<QuantisationBug> {
        let formula = self.formula;
        let source = |id: Id| {
            let mut id = formula.behind_views(id);
            while let Op::Map(Map::Cast | Map::Wrap(_)) = formula.nodes[id].op {
                id = formula.behind_views(formula.nodes[id].args[0]);
            }
            &formula.nodes[id]
        };
        let is_code = |node: &Node| match node.op {
            Op::Input(input) => formula.inputs[input].dtype.size() == 1 && node.integer,
            Op::Splice { .. } => node.integer,
            _ => matches!(node.op, Op::Map(Map::And | Map::ShiftRight | Map::Fmod | Map::Round)),
        };
        // A constant that feeds these nodes is an exponent bias or an index.
        let in_exponents =
            self.ids(|_, node| matches!(node.op, Op::Map(Map::Exp2 | Map::Decode(_)) | Op::Gather { .. }));
        let elsewhere = formula
            .needed(&in_exponents.iter().flat_map(|&id| formula.nodes[id].args.last().copied()).collect::<Vec<_>>());
        let shifts = self.ids(|id, node| {
            matches!(node.op, Op::Map(Map::Add | Map::Sub)) && is_code(source(node.args[0])) && !elsewhere[id]
        });
        shifts.into_iter().flat_map(|node| [1.0, -1.0].map(|by| QuantisationBug::ZeroPoint { node, by })).collect()
    }

    fn blocks(&self) -> Vec<QuantisationBug> {
        let formula = self.formula;
        let products = self.nodes.iter().filter(|(_, node)| matches!(node.op, Op::Map(Map::Mul | Map::Div)));
        let spread = products.flat_map(|(_, node)| {
            let sources = node.args.iter().map(|&arg| formula.behind_views(arg));
            sources.filter(|&id| (2..node.count()).contains(&formula.nodes[id].count()))
        });
        let mut all: Vec<Id> = spread.filter(|&id| formula.nodes[id].constant().is_none()).collect();
        all.sort_unstable();
        all.dedup();
        let neighbours = [1, -1].into_iter().flat_map(|by| [true, false].map(|wraps| Source::Neighbour { by, wraps }));
        let mut bugs = Vec::new();
        for scales in all {
            let axes = formula.nodes[scales].shape.iter().enumerate().filter(|(_, size)| **size > 1);
            for (nth, (axis, _)) in axes.enumerate() {
                let sources = neighbours.clone().chain([Source::First]).chain((nth > 0).then_some(Source::Transposed));
                bugs.extend(sources.map(|source| QuantisationBug::Block { scales, axis, source }));
            }
        }
        bugs
    }
}

/// The likeliest first.
pub fn all_quantisation_bugs(formula: &Formula, output: usize) -> Vec<QuantisationBug> {
    let all = |graph: Quantised| {
        [
            graph.scale_rules(),
            graph.roundings(),
            graph.saturations(),
            graph.zero_points(),
            graph.packings(),
            graph.blocks(),
        ]
    };
    Quantised::new(formula, output).map(all).unwrap_or_default().concat()
}

/// The quantisation bugs that a test's inputs should be able to detect.
pub fn missing_saturations(formula: &Formula, output: usize) -> Vec<QuantisationBug> {
    let all = Quantised::new(formula, output).map(|graph| graph.saturations()).unwrap_or_default();
    all.into_iter().filter(|bug| matches!(bug, QuantisationBug::Saturation { saturates: false, .. })).collect()
}
