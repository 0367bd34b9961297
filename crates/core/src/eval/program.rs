//! A formula as a list of steps on whole tensors, for an executor such as PyTorch on the user's device.
//!
//! Each step gives the elements of one node that are in demand, flat. So a program can compute a window of a result.

use std::ops::Range;
use std::sync::Arc;

use serde::Serialize;

use super::{Demand, Window};
use crate::formula::{Fold, Formula, Id, Map, Node, Number, Op};
use crate::{Cast, DType, Result, Tensor, bail, ensure};

/// Float32 holds every integer up to this one.
const MAX_FLOAT32_INDEX: usize = 1 << 24;

/// The dtypes that an executor can round to. One without float64 gets no case that has it.
const PLAIN: [DType; 4] = [DType::Float16, DType::BFloat16, DType::Float32, DType::Float64];

/// Runs programs. It computes in float64 if it has that, and else in float32.
pub trait Executor: Send + Sync {
    fn traits(&self) -> ExecutorTraits;

    /// A flat tensor for each of the program's results.
    fn run(&self, program: &Program) -> Result<Vec<Tensor>>;
}

#[derive(Debug, Clone, Copy)]
pub struct ExecutorTraits {
    pub has_float64: bool,
    /// The bytes that a program may hold at once.
    pub memory: usize,
    /// It is to be used even where the interpreter is faster, as in tests.
    pub is_forced: bool,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "snake_case")]
enum Source {
    Step(usize),
    Number(Number),
}

/// Consecutive elements of a step's result from `start` on, or a number for all.
#[derive(Debug, Serialize)]
struct Operand {
    #[serde(flatten)]
    source: Source,
    start: usize,
    shape: Vec<usize>,
}

/// An action that has an axis gets operands of three axes, and works along the middle one.
#[derive(Debug, Serialize)]
#[serde(tag = "action", rename_all = "snake_case")]
enum Action {
    /// One of the program's tensors.
    Load {
        tensor: usize,
    },
    Copy,
    Positions {
        first: usize,
        len: usize,
    },
    Map {
        function: &'static str,
    },
    /// To the nearest value of a dtype.
    Round {
        dtype: &'static str,
    },
    /// No stride is negative. The `flipped` axes are reversed afterwards.
    View {
        shape: Vec<usize>,
        strides: Vec<usize>,
        flipped: Vec<usize>,
    },
    /// Joins its operands, and takes the positions that a tensor lists.
    Splice {
        positions: usize,
    },
    Reduce {
        fold: Fold,
    },
    Scan {
        fold: Fold,
    },
    Contract,
    /// A negative index counts from the end. One that is out of range reads the first element, and writes nothing.
    Gather,
    Scatter {
        add: bool,
    },
}

#[derive(Debug, Serialize)]
struct Step {
    #[serde(flatten)]
    action: Action,
    operands: Vec<Operand>,
    /// The elements of the action's result that are kept.
    keep: Range<usize>,
    /// The steps whose results nothing reads after this one.
    frees: Vec<usize>,
}

#[derive(Debug, Serialize)]
pub struct Program {
    steps: Vec<Step>,
    results: Vec<Operand>,
    /// Flat, and each of a dtype that every device has.
    #[serde(skip)]
    pub tensors: Vec<Tensor>,
}

struct Writer<'a> {
    formula: &'a Formula,
    wanted: &'a [Range<usize>],
    /// The step that gives each node so far.
    places: Vec<usize>,
    has_float64: bool,
    program: Program,
}

/// Whether every executor has a function. The others round, or read bits, in ways that only the interpreter knows.
fn is_portable(map: Map) -> bool {
    use Map::*;
    !matches!(map, Quantize(_) | Encode(_) | Decode(_) | Wrap(_) | ShiftLeft | ShiftRight | Special(_))
}

impl Program {
    pub fn to_json(&self) -> String {
        serde_json::json!(self).to_string()
    }

    /// It fails for a formula with a step that executors lack.
    pub(crate) fn new(formula: &Formula, inputs: &[Tensor], windows: &[Window], has_float64: bool) -> Result<Self> {
        let Demand(wanted) = Demand::in_slabs(formula, windows);
        let program = Self { steps: Vec::new(), results: Vec::new(), tensors: Vec::new() };
        let mut writer =
            Writer { formula, wanted: &wanted, places: vec![usize::MAX; wanted.len()], has_float64, program };
        for (id, node) in formula.nodes.iter().enumerate() {
            if !wanted[id].is_empty() && node.constant().is_none() {
                let step = writer.step(id, node, inputs)?;
                writer.places[id] = writer.program.steps.len();
                writer.program.steps.push(step);
            }
        }
        let results = windows.iter().map(|(root, range)| writer.operand(*root, range.start, &[range.len()])).collect();
        let mut program = Self { results, ..writer.program };
        let mut is_read_later = vec![false; program.steps.len()];
        let mut last_reads = |operands: &[Operand]| -> Vec<usize> {
            let steps =
                operands.iter().filter_map(|own| if let Source::Step(step) = own.source { Some(step) } else { None });
            steps.filter(|&step| !std::mem::replace(&mut is_read_later[step], true)).collect()
        };
        last_reads(&program.results);
        program.steps.iter_mut().rev().for_each(|step| step.frees = last_reads(&step.operands));
        Ok(program)
    }

    /// The most elements that a program for some windows holds at once.
    pub(crate) fn peak(formula: &Formula, windows: &[Window]) -> usize {
        let Demand(wanted) = Demand::in_slabs(formula, windows);
        let size = |id: Id| if formula.nodes[id].constant().is_some() { 0 } else { wanted[id].len() };
        let (mut is_live, mut live, mut peak) = (vec![false; wanted.len()], 0usize, 0);
        let mut revive = |id: Id| if std::mem::replace(&mut is_live[id], true) { 0 } else { size(id) };
        live += windows.iter().map(|window| revive(window.0)).sum::<usize>();
        for (id, node) in formula.nodes.iter().enumerate().rev().filter(|(id, _)| !wanted[*id].is_empty()) {
            live += revive(id) + node.args.iter().map(|&arg| revive(arg)).sum::<usize>();
            (peak, live) = (peak.max(live), live - size(id));
        }
        peak
    }
}

impl Writer<'_> {
    fn operand(&self, id: Id, start: usize, shape: &[usize]) -> Operand {
        let (source, start) = match self.formula.nodes[id].op {
            _ if shape.contains(&0) => (Source::Number(Number(0.0)), 0),
            // The budget's cap on a variance must stay finite, since it is multiplied by zeros.
            Op::Constant(Number(value)) if value.is_finite() && !self.has_float64 => {
                (Source::Number(Number(value.clamp(f32::MIN.into(), f32::MAX.into()))), 0)
            }
            Op::Constant(number) => (Source::Number(number), 0),
            _ => (Source::Step(self.places[id]), start - self.wanted[id].start),
        };
        Operand { source, start, shape: shape.to_vec() }
    }

    fn tensor(&mut self, tensor: Tensor) -> usize {
        self.program.tensors.push(tensor);
        self.program.tensors.len() - 1
    }

    fn step(&mut self, id: Id, node: &Node, inputs: &[Tensor]) -> Result<Step> {
        let (nodes, wanted, has_float64) = (&self.formula.nodes, self.wanted[id].clone(), self.has_float64);
        let step = |action, operands, first: usize| {
            Ok(Step { action, operands, keep: wanted.start - first..wanted.end - first, frees: Vec::new() })
        };
        let along = |axis: usize, action: Action, this: &Self| {
            let (_, size, inner) = node.around(axis);
            let slabs = wanted.start / (size * inner)..wanted.end.div_ceil(size * inner);
            let of_arg = |&arg: &Id| {
                let size = nodes[arg].shape[axis];
                this.operand(arg, slabs.start * size * inner, &[slabs.len(), size, inner])
            };
            step(action, node.args.iter().map(of_arg).collect(), slabs.start * size * inner)
        };
        match node.op {
            Op::Input(input) => {
                let tensor = self.tensor(portable(&inputs[input], &wanted, has_float64)?);
                step(Action::Load { tensor }, Vec::new(), wanted.start)
            }
            Op::Position => {
                ensure!(has_float64 || wanted.end <= MAX_FLOAT32_INDEX, "its positions need float64");
                step(Action::Positions { first: wanted.start, len: wanted.len() }, Vec::new(), wanted.start)
            }
            Op::Map(Map::Quantize(cast))
                if let Some(dtype) = PLAIN.iter().find(|own| own.format().map(Cast::plain) == Some(cast)) =>
            {
                let operand = self.operand(node.args[0], wanted.start, &[wanted.len()]);
                step(Action::Round { dtype: dtype.name() }, vec![operand], wanted.start)
            }
            Op::Map(map) if is_portable(map) => {
                let operands = node.args.iter().map(|&arg| self.operand(arg, wanted.start, &[wanted.len()]));
                step(Action::Map { function: map.name() }, operands.collect(), wanted.start)
            }
            Op::View(ref layout) if layout.is_identity() || nodes[node.args[0]].constant().is_some() => {
                step(Action::Copy, vec![self.operand(node.args[0], wanted.start, &[wanted.len()])], wanted.start)
            }
            Op::View(ref layout) => {
                let (hull, (first, axes)) = (layout.hull(&wanted), layout.covering(&wanted));
                let flipped = (0..axes.len()).filter(|&axis| axes[axis].1 < 0).collect();
                let (shape, strides) = axes.into_iter().map(|(size, stride)| (size, stride.unsigned_abs())).unzip();
                let source = self.operand(node.args[0], hull.start, &[hull.len()]);
                step(Action::View { shape, strides, flipped }, vec![source], first)
            }
            Op::Splice { axis, ref segments } => {
                let sizes = node.args.iter().map(|&arg| nodes[arg].shape[axis]);
                let starts: Vec<usize> = sizes.scan(0, |end, size| Some(std::mem::replace(end, *end + size))).collect();
                let positions =
                    segments.iter().flat_map(|own| own.run.indices().map(|at| (starts[own.part] + at) as f64));
                let positions = Tensor::from_values(DType::Int64, &[node.shape[axis]], &positions.collect::<Vec<_>>())?;
                let positions = self.tensor(positions);
                along(axis, Action::Splice { positions }, self)
            }
            Op::Reduce { fold, axis } => along(axis, Action::Reduce { fold }, self),
            Op::Scan { fold, axis } => along(axis, Action::Scan { fold }, self),
            Op::Gather { axis } => along(axis, Action::Gather, self),
            Op::Scatter { axis, add } => along(axis, Action::Scatter { add }, self),
            Op::Contract if node.args.len() == 2 => {
                let (m, k, n) = (node.shape[1], nodes[node.args[0]].shape[2], node.shape[2]);
                let (row, batches, rows) = (wanted.start / n, wanted.len().div_ceil(m * n), m.min(wanted.len() / n));
                let left = self.operand(node.args[0], row * k, &[batches, rows, k]);
                step(
                    Action::Contract,
                    vec![left, self.operand(node.args[1], row / m * k * n, &[batches, k, n])],
                    wanted.start,
                )
            }
            _ => bail!("sorts, factorizations, codes and special functions are left to the interpreter"),
        }
    }
}

/// Some elements of an input, as a flat tensor of floats.
fn portable(input: &Tensor, range: &Range<usize>, has_float64: bool) -> Result<Tensor> {
    let flat = match input.reshaped(&[input.count()]) {
        Ok(flat) if range.len() == input.count() => flat,
        _ => {
            Tensor::contiguous(input.dtype(), &[range.len()], Arc::new(input.bytes(range.start, range.len()).to_vec()))?
        }
    };
    match flat.dtype() {
        DType::Float16 | DType::BFloat16 | DType::Float32 => Ok(flat),
        dtype if dtype.size() <= 2 => Ok(flat.cast(DType::Float32)),
        _ if has_float64 => Ok(flat.cast(DType::Float64)),
        dtype => {
            ensure!(
                !dtype.is_float() && !flat.any(|value| value.abs() > MAX_FLOAT32_INDEX as f64),
                "an input needs float64"
            );
            Ok(flat.cast(DType::Float32))
        }
    }
}
