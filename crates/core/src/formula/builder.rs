//! Builds a formula node by node, with broadcasting, and with equal nodes shared.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use super::{Choice, Curve, Fold, Formula, Id, Input, Map, Node, Number, Op, Origin, Output};
use crate::{Cast, DType, Format, Result, ensure};

const LONG_LINE: usize = 256;

#[derive(Debug, Clone, Copy)]
pub enum Operand {
    Node(Id),
    Constant(f64),
}

impl From<Id> for Operand {
    fn from(id: Id) -> Self {
        Self::Node(id)
    }
}

impl From<f64> for Operand {
    fn from(value: f64) -> Self {
        Self::Constant(value)
    }
}

/// Methods take `&self`, so that calls nest.
#[derive(Default)]
pub struct Builder {
    pub(super) formula: RefCell<Formula>,
    known: RefCell<HashMap<Node, Id>>,
    backward: Cell<bool>,
    origin: RefCell<Origin>,
    choices: RefCell<HashMap<Id, Choice>>,
}

impl From<Formula> for Builder {
    fn from(formula: Formula) -> Self {
        Self { formula: RefCell::new(formula), ..Self::default() }
    }
}

macro_rules! arithmetic {
    ($($name:ident $map:ident),*) => {$(
        pub fn $name(&self, a: impl Into<Operand>, b: impl Into<Operand>) -> Result<Id> {
            self.map(Map::$map, &[a.into(), b.into()])
        }
    )*};
}

pub(super) fn broadcast_shapes(a: &[usize], b: &[usize]) -> Result<Vec<usize>> {
    let (mut shape, other) = if a.len() >= b.len() { (a.to_vec(), b) } else { (b.to_vec(), a) };
    for (size, &other) in shape.iter_mut().rev().zip(other.iter().rev()) {
        ensure!(*size == other || *size == 1 || other == 1, "shapes {a:?} and {b:?} do not broadcast");
        *size = if *size == 1 { other } else { *size };
    }
    Ok(shape)
}

impl Builder {
    pub(crate) fn push(&self, node: Node) -> Result<Id> {
        let mut formula = self.formula.borrow_mut();
        let origin = self.origin.borrow();
        if let Some(&id) = self.known.borrow().get(&node) {
            formula.origins[id].format = formula.origins[id].format.min(origin.format);
            return Ok(id);
        }
        let id = formula.nodes.len();
        formula.check_node(&node, id)?;
        formula.nodes.push(node.clone());
        formula.origins.resize(id, Origin::default());
        formula.origins.push(origin.clone());
        self.known.borrow_mut().insert(node, id);
        Ok(id)
    }

    /// A node of another formula, whose arguments have `moved` to these ids.
    pub(crate) fn copy(&self, node: &Node, moved: &[Id]) -> Result<Id> {
        self.push(Node { args: node.args.iter().map(|&arg| moved[arg]).collect(), ..node.clone() })
    }

    /// A node that holds integers if all of `typed` do.
    pub(super) fn derive(&self, op: Op, args: &[Id], shape: &[usize], typed: &[Id]) -> Result<Id> {
        let integer = typed.iter().all(|&arg| self.is_integer(arg));
        self.push(Node { op, args: args.to_vec(), shape: shape.to_vec(), integer, backward: false })
    }

    pub fn node(&self, id: Id) -> Node {
        self.formula.borrow().nodes[id].clone()
    }

    pub fn shape(&self, id: Id) -> Vec<usize> {
        self.formula.borrow().nodes[id].shape.clone()
    }

    pub fn is_integer(&self, id: Id) -> bool {
        self.formula.borrow().nodes[id].integer
    }

    /// The shape of `id`, which must have `axis`.
    pub(super) fn shape_with(&self, id: Id, axis: usize) -> Result<Vec<usize>> {
        let shape = self.shape(id);
        ensure!(axis < shape.len(), "axis {axis} is out of range for shape {shape:?}");
        Ok(shape)
    }

    /// The shape of `id` with another size along `axis`.
    pub(super) fn resized(&self, id: Id, axis: usize, size: usize) -> Result<Vec<usize>> {
        let mut shape = self.shape_with(id, axis)?;
        shape[axis] = size;
        Ok(shape)
    }

    /// Says whether the nodes that follow belong to a backward pass.
    pub fn set_backward(&self, backward: bool) {
        self.backward.set(backward);
        let formula = &mut *self.formula.borrow_mut();
        formula.backward_start = formula.backward_start.or(backward.then_some(formula.nodes.len()));
    }

    /// Says which call of the reference the nodes that follow belong to: its operator, the dtype of its result, its
    /// line, and the names of its numbers.
    pub fn begin_call(&self, name: &str, dtype: DType, source: Option<&str>, names: &[(f64, String)]) {
        self.set_origin(Origin {
            call: Some(name.into()),
            source: source.map(Into::into),
            names: names.iter().map(|(number, name)| (*number, name[..].into())).collect(),
            format: dtype.format(),
            ..Origin::default()
        });
    }

    pub(super) fn set_origin(&self, origin: Origin) {
        self.origin.replace(origin);
    }

    pub(crate) fn note_cast(&self, id: Id, to: Format) {
        if let Some(origin) = self.formula.borrow_mut().origins.get_mut(id) {
            origin.cast = Some(origin.cast.map_or(to, |format| format.min(to)));
        }
    }

    /// Names a node, unless it has a name.
    pub fn label(&self, id: Id, label: &str) -> Id {
        let mut formula = self.formula.borrow_mut();
        let named = formula.behind_reshapes(id);
        formula.labels.entry(named).or_insert_with(|| label.into());
        id
    }

    pub fn input(&self, name: &str, dtype: DType, shape: &[usize], fixed: bool) -> Result<Id> {
        let index = self.formula.borrow().inputs.len();
        self.formula.borrow_mut().inputs.push(Input { name: name.into(), dtype, shape: shape.to_vec(), fixed });
        self.leaf(Op::Input(index), shape, !dtype.is_float())
    }

    fn leaf(&self, op: Op, shape: &[usize], integer: bool) -> Result<Id> {
        self.push(Node { op, args: Vec::new(), shape: shape.to_vec(), integer, backward: false })
    }

    pub fn constant(&self, value: f64, shape: &[usize], integer: bool) -> Result<Id> {
        self.leaf(Op::Constant(Number(value)), shape, integer)
    }

    pub fn positions(&self, shape: &[usize]) -> Result<Id> {
        self.leaf(Op::Position, shape, true)
    }

    /// A pointwise function. The result holds integers where the function keeps them whole.
    pub fn map(&self, map: Map, operands: &[Operand]) -> Result<Id> {
        ensure!(operands.len() == map.arity(), "{} takes {} arguments", map.name(), map.arity());
        let whole = |operand: &Operand| match *operand {
            Operand::Node(id) => self.is_integer(id),
            Operand::Constant(value) => value.fract() == 0.0,
        };
        let all_whole = operands[usize::from(map == Map::Where)..].iter().all(whole);
        let mut shape = Vec::new();
        for operand in operands {
            if let Operand::Node(id) = *operand {
                shape = broadcast_shapes(&shape, &self.shape(id))?;
            }
        }
        let expand = |operand: &Operand| match *operand {
            Operand::Node(id) => self.expand(id, &shape),
            Operand::Constant(value) => self.constant(value, &shape, all_whole && whole(operand)),
        };
        let args = operands.iter().map(expand).collect::<Result<Vec<_>>>()?;
        if map == Map::Mul && args[0] == args[1] {
            return self.unary(Map::Square, args[0]);
        }
        let closed = map.accuracy() <= super::Accuracy::Rounded;
        let integer = match map {
            Map::IsNan | Map::Encode(_) => true,
            Map::Decode(_) | Map::Quantize(_) => false,
            _ => map.curve() == Curve::Comparison || (all_whole && closed),
        };
        let has_kink = map.curve() == Curve::Comparison || map == Map::Sign;
        let backward = self.backward.get() && has_kink && !all_whole;
        self.push(Node { op: Op::Map(map), args, shape, integer, backward })
    }

    pub fn unary(&self, map: Map, x: Id) -> Result<Id> {
        self.map(map, &[x.into()])
    }

    arithmetic!(add Add, sub Sub, mul Mul, div Div, equal Equal, less Less);

    pub fn choose(&self, condition: Id, a: impl Into<Operand>, b: impl Into<Operand>) -> Result<Id> {
        self.map(Map::Where, &[condition.into(), a.into(), b.into()])
    }

    /// `x` to a constant power, through the simpler function where there is one.
    pub fn power(&self, x: Id, exponent: f64) -> Result<Id> {
        match exponent {
            0.0 => self.constant(1.0, &self.shape(x), false),
            1.0 => Ok(x),
            2.0 => self.unary(Map::Square, x),
            0.5 => self.unary(Map::Sqrt, x),
            -0.5 => self.unary(Map::Rsqrt, x),
            -1.0 => self.unary(Map::Reciprocal, x),
            _ => self.map(Map::Pow, &[x.into(), exponent.into()]),
        }
    }

    /// Converts between dtypes. Narrowing a float is a rounding point, not mathematics, except to
    /// eight bits, which nobody does for storage alone.
    pub fn convert(&self, x: Id, from: DType, to: DType) -> Result<Id> {
        let retyped = |map, integer| {
            self.push(Node { op: Op::Map(map), args: vec![x], shape: self.shape(x), integer, backward: false })
        };
        match (from.format(), to.format()) {
            _ if from == to => Ok(x),
            (_, None) if to == DType::Bool => self.sub(1.0, self.equal(x, 0.0)?),
            (None, None) => Ok(x),
            (_, None) => retyped(Map::Trunc, true),
            (None, _) => retyped(if from == DType::Bool { Map::Abs } else { Map::Cast }, false),
            (_, Some(to)) if to.is_narrow() => self.quantize(x, Cast::plain(to)),
            (Some(from), Some(to)) if to > from && to != Format::Float16 => Ok(x),
            (_, Some(to)) => {
                let narrowest = self.formula.borrow().narrowest_cast;
                self.formula.borrow_mut().narrowest_cast = Some(narrowest.map_or(to, |format| format.min(to)));
                let is_a_rounding_point = self.node(x).rounds() || self.is_held_by(x, to, 8);
                let cast = if is_a_rounding_point { x } else { retyped(Map::Cast, false)? };
                self.note_cast(cast, to);
                Ok(cast)
            }
        }
    }

    /// Whether `x` only moves or picks values that `format` holds, as far as `depth` nodes show.
    fn is_held_by(&self, x: Id, format: Format, depth: usize) -> bool {
        let node = self.node(x);
        match node.op {
            Op::Input(input) if !node.integer => self.formula.borrow().inputs[input].dtype.format() == Some(format),
            Op::Constant(number) => format.holds(number.0),
            _ if node.rounds() || depth == 0 => false,
            _ => node.args.iter().all(|&arg| self.is_integer(arg) || self.is_held_by(arg, format, depth - 1)),
        }
    }

    /// Folds over some axes, and keeps them with size 1.
    pub fn reduce(&self, fold: Fold, x: Id, axes: &[usize]) -> Result<Id> {
        let shape = self.shape_with_axes(x, axes)?;
        let (folded, kept): (Vec<usize>, Vec<usize>) = (0..shape.len()).partition(|axis| axes.contains(axis));
        let count = |axes: &[usize]| axes.iter().map(|&axis| shape[axis]).product::<usize>();
        let result: Vec<usize> =
            (0..shape.len()).map(|axis| if axes.contains(&axis) { 1 } else { shape[axis] }).collect();
        if count(&folded) == 1 {
            return self.reshape(x, &result);
        }
        // The folded axes gather at the last of them, which keeps memory order where they are adjacent.
        let last = folded.last().copied().unwrap_or_default();
        let (before, after) = kept.split_at(kept.partition_point(|&axis| axis < last));
        let lined_up = self.permute(x, &[before, &folded, after].concat())?;
        let terms = self.reshape(lined_up, &[count(before), count(&folded), count(after)])?;
        let node = self.derive(Op::Reduce { fold, axis: 1 }, &[terms], &[count(before), 1, count(after)], &[terms])?;
        self.reshape(node, &result)
    }

    pub(super) fn shape_with_axes(&self, x: Id, axes: &[usize]) -> Result<Vec<usize>> {
        axes.iter().max().map_or_else(|| Ok(self.shape(x)), |&axis| self.shape_with(x, axis))
    }

    pub fn sum(&self, x: Id, axes: &[usize]) -> Result<Id> {
        self.reduce(Fold::Sum, x, axes)
    }

    pub fn scan(&self, fold: Fold, x: Id, axis: usize) -> Result<Id> {
        self.derive(Op::Scan { fold, axis }, &[x], &self.shape(x), &[x])
    }

    /// A matrix product over the last two axes; the others broadcast.
    pub fn matmul(&self, a: Id, b: Id) -> Result<Id> {
        let (left, right) = (self.shape_with(a, 1)?, self.shape_with(b, 1)?);
        let (left, right) = (left.split_at(left.len() - 2), right.split_at(right.len() - 2));
        let batch = broadcast_shapes(left.0, right.0)?;
        let count = batch.iter().product();
        let stacked = |x, matrix: &[usize]| {
            self.reshape(self.expand(x, &[&batch, matrix].concat())?, &[count, matrix[0], matrix[1]])
        };
        let args = [stacked(a, left.1)?, stacked(b, right.1)?];
        let product = self.derive(Op::Contract, &args, &[count, left.1[0], right.1[1]], &args)?;
        self.reshape(product, &[&batch[..], &[left.1[0], right.1[1]]].concat())
    }

    /// `source[.., index, ..]` along an axis. Negative indices count from the end.
    pub fn gather(&self, source: Id, axis: usize, index: Id) -> Result<Id> {
        self.derive(Op::Gather { axis }, &[source, index], &self.shape(index), &[source])
    }

    /// `base` with `updates` written or added at `index` along an axis.
    pub fn scatter(&self, base: Id, axis: usize, index: Id, updates: Id, add: bool) -> Result<Id> {
        // One write to each long line, as at a loss's targets, is a choice. That need not be stored.
        let (shape, is_exact) =
            (self.shape_with(base, axis)?, |f: &Formula| f.ancestry(&[index]).all(|(_, node)| node.integer));
        if !add && shape[axis] >= LONG_LINE && self.shape(index) == self.resized(base, axis, 1)? && self.read(is_exact)
        {
            let places = self.positions(&[&shape[axis..=axis], &vec![1; shape.len() - axis - 1]].concat())?;
            let index = self.choose(self.less(index, 0.0)?, self.add(index, shape[axis] as f64)?, index)?;
            return self.choose(self.equal(places, index)?, updates, base);
        }
        self.derive(Op::Scatter { axis, add }, &[base, index, updates], &self.shape(base), &[base, updates])
    }

    /// The positions of the first `count` keys along an axis, in stable order. NaN is the largest.
    pub fn select(&self, keys: Id, axis: usize, count: usize, descending: bool) -> Result<Id> {
        self.derive(Op::Select { axis, descending }, &[keys], &self.resized(keys, axis, count)?, &[])
    }

    /// Says that, as an output, these indices are right wherever they point at an equal key.
    pub fn allow_ties(&self, choice: Choice) {
        let indices = self.formula.borrow().behind_reshapes(choice.indices);
        self.choices.borrow_mut().insert(indices, choice);
        self.formula.borrow_mut().unordered.push(indices);
    }

    /// Says that a selection's elements may come in any order.
    pub fn allow_any_order(&self, selection: Id) {
        self.formula.borrow_mut().origins[selection].any_order = true;
    }

    /// What some nodes would be if others held only ones.
    pub fn with_ones(&self, roots: &[Id], ones: &[Id]) -> Result<Vec<Id>> {
        let needed = self.formula.borrow().needed(roots);
        let mut moved: Vec<Id> = (0..needed.len()).collect();
        for id in (0..needed.len()).filter(|&id| needed[id]) {
            let (node, origin, label) =
                self.read(|f| (f.nodes[id].clone(), f.origin(id).clone(), f.labels.get(&id).cloned()));
            if !ones.contains(&id) && node.args.iter().all(|&arg| moved[arg] == arg) {
                continue;
            }
            self.set_origin(origin);
            moved[id] = match node.op {
                _ if ones.contains(&id) => self.constant(1.0, &node.shape, false)?,
                Op::View(_) if let Some(value) = self.node(moved[node.args[0]]).constant() => {
                    self.constant(value, &node.shape, node.integer)?
                }
                _ => self.copy(&node, &moved)?,
            };
            moved[id] = label.map_or(moved[id], |label| self.label(moved[id], &label));
        }
        Ok(roots.iter().map(|&root| moved[root]).collect())
    }

    /// The formula as it stands, unchecked.
    pub(crate) fn formula_so_far(&self) -> Formula {
        self.formula.borrow().clone()
    }

    pub(crate) fn into_formula(self) -> Formula {
        self.formula.into_inner()
    }

    pub fn finish(self, mut outputs: Vec<Output>) -> Result<Formula> {
        for output in &mut outputs {
            let source = self.formula.borrow().behind_reshapes(output.node);
            if let Some(&choice) = self.choices.borrow().get(&source) {
                (output.node, output.choice) = (self.unary(Map::Settled, output.node)?, Some(choice));
            }
        }
        let formula = Formula { outputs, ..self.formula.into_inner() };
        formula.check_outputs()?;
        Ok(formula)
    }
}
