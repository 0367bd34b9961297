//! Cuts a plan into stages. A row of a stage is one result of a sum, and its columns are the terms.
//!
//! A stage computes all that lies in its own row. What it needs from other rows, or from sums of another length, an
//! earlier stage stores for it.

use std::collections::HashMap;
use std::sync::Arc;

use super::index::Index;
use super::limits::{check_formats, check_plan, is_free_in_float64};
use super::program::{Buffer, Kind, Names, Program, Role, Scatter, Stage};
use crate::formula::names::{known_as, role};
use crate::formula::{Fold, Id, Map, Op, Segment};
use crate::plan::order::Order;
use crate::plan::tree::{Run, Tree, Trees};
use crate::plan::{Plan, Step};
use crate::{DType, Format, Result, ensure};

/// Limits on the size of the source: the steps of all stages, and the entries of all tables.
const MAX_STEPS: usize = 1 << 18;
const MAX_TABLE_ENTRIES: usize = 1 << 20;

struct Builder<'a> {
    plan: &'a Plan,
    buffers: Vec<Buffer>,
    stages: Vec<Stage>,
    names: Names,
    /// For each node, the last reduction that it depends on.
    last_reduction: Vec<Option<Id>>,
    /// The buffer of each stored node, and the stage that completes it.
    stored: HashMap<Id, (usize, usize)>,
    steps: usize,
    table_entries: usize,
}

pub(super) fn program(plan: &Plan) -> Result<Program<'_>> {
    check_plan(plan)?;
    let (formula, mut last_reduction) = (&plan.formula, vec![None; plan.formula.nodes.len()]);
    for (id, node) in formula.ancestry(&formula.roots()) {
        last_reduction[id] = match node.op {
            Op::Reduce { .. } | Op::Contract | Op::Select { .. } => Some(id),
            Op::Scatter { .. } => None,
            _ => node.args.iter().filter_map(|&arg| last_reduction[arg]).max(),
        };
    }
    let (buffers, stages, names, stored) = Default::default();
    let mut builder = Builder { plan, buffers, stages, names, last_reduction, stored, steps: 0, table_entries: 0 };
    for input in &formula.inputs {
        builder.buffer(&input.name, input.dtype, &input.shape, Role::Input)?;
    }
    for output in &formula.outputs {
        builder.buffer(&output.name, output.dtype, &formula.nodes[output.node].shape, Role::Output)?;
    }
    for (nth, output) in formula.outputs.iter().enumerate() {
        builder.write(output.node, formula.inputs.len() + nth)?;
    }
    let Builder { buffers, mut stages, names, .. } = builder;
    stages.iter_mut().for_each(|stage| stage.name_values(names.clone()));
    let program = Program { plan, buffers, stages };
    check_formats(&program)?;
    Ok(program)
}

impl Builder<'_> {
    fn buffer(&mut self, name: &str, dtype: DType, shape: &[usize], role: Role) -> Result<usize> {
        let is_plain = dtype.format().is_some_and(|format| format >= Format::BFloat16)
            || matches!(dtype, DType::Bool | DType::Int32 | DType::Int64);
        ensure!(is_plain, "{name} is {dtype}, and only floats of 16 bits or more, int32, int64 and bool are supported");
        self.buffers.push(Buffer { name: self.names.unique(name), dtype, shape: shape.to_vec(), role });
        Ok(self.buffers.len() - 1)
    }

    fn scratch(&mut self, id: Id, format: Format) -> Result<usize> {
        let (formula, dtype) =
            (&self.plan.formula, if format == Format::Float64 { DType::Float64 } else { DType::Float32 });
        self.buffer(&format!("saved {}", role(formula, id)), dtype, &[formula.nodes[id].count()], Role::Scratch)
    }

    /// The number of a reduction's terms, and the distance between those of one that runs along an axis.
    fn terms(&self, id: Id) -> (usize, Option<usize>) {
        let formula = &self.plan.formula;
        match formula.nodes[id].op {
            Op::Reduce { axis, .. } | Op::Select { axis, .. } => {
                let (_, size, inner) = formula.nodes[formula.nodes[id].args[0]].around(axis);
                (size, Some(inner))
            }
            _ => (formula.terms(id), None),
        }
    }

    /// An empty stage that suits a node, and the node's element in each of its rows and columns.
    fn stage_for(&self, id: Id) -> (Stage, Index) {
        let (nodes, any) = (&self.plan.formula.nodes, self.last_reduction.iter().flatten().next());
        let (count, reduction) = (nodes[id].count(), self.last_reduction[id].or(any.copied()));
        let (rows, (columns, inner)) =
            reduction.map_or((count, (1, None)), |own| (nodes[own].count(), self.terms(own)));
        if let Some(inner) = inner.filter(|_| count == rows * columns) {
            let mut stage = Stage::new(rows, columns);
            let [outer, within] = stage.divide(&stage.row(), inner);
            let at = Index::joined([&outer, &stage.column(), &within], columns, inner);
            return (stage, at);
        }
        let stage = Stage::new(count, if count == rows { columns } else { 1 });
        let at = stage.row();
        (stage, at)
    }

    /// Has some stage store every element of a node, and returns which. A trial shows what must run before it.
    fn write(&mut self, id: Id, buffer: usize) -> Result<usize> {
        let (mut stage, at) = self.stage_for(id);
        self.value(&mut stage, id, &at)?;
        let suits = |own: &Stage| (own.rows, own.columns) == (stage.rows, stage.columns) && own.scatter.is_none();
        let nth = (stage.after..self.stages.len()).rfind(|&nth| suits(&self.stages[nth])).unwrap_or(self.stages.len());
        match self.stages.get_mut(nth) {
            Some(own) => stage = std::mem::take(own),
            None => self.stages.push(Stage::default()),
        }
        let value = self.value(&mut stage, id, &at)?;
        stage.store(buffer, &at, value);
        self.stages[nth] = stage;
        Ok(nth)
    }

    /// Copies a scatter's base, and adds a stage in which each row takes the updates of one line in turn.
    fn scatter(&mut self, id: Id, axis: usize, add: bool) -> Result<(usize, usize)> {
        let (plan, node) = (self.plan, &self.plan.formula.nodes[id]);
        let in_turn = plan.step(id).sum.filter(|sum| sum.order != Order::Exact);
        let accumulator = add.then(|| in_turn.map_or(Format::Float64, |sum| sum.accumulator));
        let buffer = self.scratch(id, accumulator.map_or(plan.working, |format| format.max(plan.working)))?;
        self.write(node.args[0], buffer)?;

        let ((lines, updates, inner), size) = (plan.formula.nodes[node.args[1]].around(axis), node.shape[axis]);
        let mut stage = Stage::new(lines * inner, updates);
        let [outer, within] = stage.divide(&stage.row(), inner);
        let at = Index::joined([&outer, &stage.column(), &within], updates, inner);
        let (target, along) = self.position_from(&mut stage, node.args[1], &at, size)?;
        let mut update = self.value(&mut stage, node.args[2], &at)?;
        if add && plan.formula.nodes[node.args[0]].constant() != Some(0.0) {
            // A plan's sum starts from +0, so it never gives -0.
            let zero = stage.constant(0.0);
            update = stage.plain(Kind::Map(Map::Add), &[update, zero], "update");
        }
        stage.scatter = Some(Scatter { target, accumulator });
        stage.store(buffer, &Index::joined([&outer, &along, &within], size, inner), update);
        self.stages.push(stage);
        Ok((buffer, self.stages.len() - 1))
    }

    /// Reads a node that an earlier stage stores.
    fn load_stored(&mut self, stage: &mut Stage, id: Id, at: &Index) -> Result<usize> {
        let (buffer, writer) = match (self.stored.get(&id), &self.plan.formula.nodes[id].op) {
            (Some(&known), _) => known,
            (None, &Op::Scatter { axis, add }) => self.scatter(id, axis, add)?,
            (None, _) => {
                let buffer = self.scratch(id, self.plan.working)?;
                (buffer, self.write(id, buffer)?)
            }
        };
        self.stored.insert(id, (buffer, writer));
        stage.after = stage.after.max(writer + 1);
        let at = stage.index(at);
        Ok(stage.plain(Kind::Load(buffer), &[at], &role(&self.plan.formula, id)))
    }

    /// A node of indices as positions along an axis: with -1 for those outside it, and with 0 for them.
    fn position_from(&mut self, stage: &mut Stage, id: Id, at: &Index, size: usize) -> Result<(usize, Index)> {
        let index = self.value(stage, id, at)?;
        let position = stage.plain(Kind::Wrap(size), &[index], "position");
        Ok((position, Index::of(stage.plain(Kind::Clamp, &[position], "safe position"), size)))
    }

    /// Whether a node follows from a reduction's results, and the stage's rows cannot compute those.
    fn is_foreign(&self, stage: &Stage, id: Id, at: &Index) -> bool {
        let nodes = &self.plan.formula.nodes;
        let can_be_stored =
            !matches!(nodes[id].op, Op::View(_)) && !self.plan.step(id).fused && !self.plan.step(id).wide;
        let reduction = self.last_reduction[id].filter(|&own| can_be_stored && nodes[own].count() == nodes[id].count());
        reduction.is_some_and(|own| {
            !stage.is_per_row(at) || self.terms(own).0 != stage.columns || nodes[own].count() < stage.rows
        })
    }

    /// The value of a node's element `at`.
    fn value(&mut self, stage: &mut Stage, id: Id, at: &Index) -> Result<usize> {
        if let Some(&known) = stage.of_nodes.get(&(id, at.clone())) {
            return Ok(known);
        }
        self.steps += 1;
        ensure!(self.steps <= MAX_STEPS, TooLarge: "its source would have more than {MAX_STEPS} steps");
        let (formula, first_new) = (&self.plan.formula, stage.values.len());
        let value = match self.is_foreign(stage, id, at) {
            true => self.load_stored(stage, id, at)?,
            false => self.computed(stage, id, at)?,
        };
        let own = &mut stage.values[value];
        if value >= first_new && own.node.is_none() {
            own.node = Some(id);
            own.label.1 = known_as(formula, id).is_some();
        }
        stage.of_nodes.insert((id, at.clone()), value);
        Ok(value)
    }

    fn computed(&mut self, stage: &mut Stage, id: Id, at: &Index) -> Result<usize> {
        let (plan, node, step) = (self.plan, &self.plan.formula.nodes[id], self.plan.step(id).clone());
        let label = || role(&plan.formula, id);
        Ok(match node.op {
            Op::Input(input) => {
                let at = stage.index(at);
                stage.push(Kind::Load(input), &[at], step, &format!("{}_wide", self.buffers[input].name))
            }
            Op::Constant(number) if step.wide => stage.push(Kind::Constant(number), &[], step, "constant"),
            Op::Constant(number) => {
                let value = plan.working.round(number.0);
                stage.constant(step.round.map_or(value, |format| format.round(value)))
            }
            Op::Position => stage.index_as_float(at),
            Op::View(ref layout) => {
                let (mut position, mut rest) = (Index::constant(layout.position(0)), at.clone());
                for (nth, &(size, stride)) in layout.axes().iter().enumerate() {
                    let is_outermost = nth + 1 == layout.axes().len();
                    let [outer, along] =
                        if is_outermost { [Index::default(), rest] } else { stage.divide(&rest, size) };
                    (position, rest) = (position.plus(&along, stride), outer);
                }
                self.value(stage, node.args[0], &position)?
            }
            Op::Map(Map::Settled | Map::Accumulated) => self.value(stage, node.args[0], at)?,
            Op::Map(map) => {
                let args = node.args.iter().map(|&arg| self.value(stage, arg, at)).collect::<Result<Vec<_>>>()?;
                stage.push(Kind::Map(map), &args, step, &label())
            }
            Op::Splice { axis, ref segments } => self.splice(stage, id, axis, segments, at)?,
            Op::Gather { axis } => {
                let ((_, picked, inner), size) = (node.around(axis), plan.formula.nodes[node.args[0]].shape[axis]);
                let [outer, _, within] = stage.coordinates(at, picked, inner);
                let (_, along) = self.position_from(stage, node.args[1], at, size)?;
                self.value(stage, node.args[0], &Index::joined([&outer, &along, &within], size, inner))?
            }
            Op::Scatter { add, .. } => {
                let formats = step.sum.map(|sum| sum.accumulator).into_iter().chain(step.round).filter(|_| add);
                formats.fold(self.load_stored(stage, id, at)?, |total, format| {
                    stage.push(
                        Kind::Map(Map::Cast),
                        &[total],
                        Step { round: Some(format), ..Step::default() },
                        &label(),
                    )
                })
            }
            Op::Reduce { fold, .. } => {
                let args = [self.term(stage, id, at)?, stage.index(at)];
                let is_compensated = is_free_in_float64(plan, id);
                let in_turn = Tree(vec![Run { at: 0, count: stage.columns, step: 1, of: None }]);
                let trees = is_compensated.then(|| Arc::new(Trees::new(vec![in_turn], &[0]))).or(step.trees.clone());
                stage.push(Kind::Reduce { fold, is_compensated }, &args, Step { trees, ..step }, &label())
            }
            Op::Contract => self.contraction(stage, id, at)?,
            Op::Select { descending, .. } => self.first_extreme(stage, id, at, descending)?,
            Op::Scan { .. } | Op::Factorize(_) => unreachable!("`check_plan` refuses these"),
        })
    }

    /// The term in the stage's column of a reduction along an axis.
    fn term(&mut self, stage: &mut Stage, id: Id, at: &Index) -> Result<usize> {
        let inner = self.terms(id).1.unwrap_or(1);
        let [outer, within] = stage.divide(at, inner);
        let term = Index::joined([&outer, &stage.column(), &within], stage.columns, inner);
        self.value(stage, self.plan.formula.nodes[id].args[0], &term)
    }

    fn contraction(&mut self, stage: &mut Stage, id: Id, at: &Index) -> Result<usize> {
        let (plan, node, step) = (self.plan, &self.plan.formula.nodes[id], self.plan.step(id));
        let (m, k, n) = (node.shape[1], stage.columns, node.shape[2]);
        let [batch, down, across] = stage.coordinates(at, m, n);
        let places = [
            Index::joined([&batch, &down, &stage.column()], m, k),
            Index::joined([&batch, &stage.column(), &across], k, n),
        ];
        let mut factors = Vec::new();
        for (&arg, place) in node.args.iter().zip(&places) {
            let factor = self.value(stage, arg, place)?;
            factors.push(step.factors.map_or(factor, |how| stage.plain(Kind::Narrow(how), &[factor], "factor")));
        }
        // A plan rounds no product of float32 factors, and one of float64 factors only in a usual order.
        let fused = plan.working == Format::Float32 || step.trees.is_some();
        let product = stage.push(Kind::Map(Map::Mul), &factors, Step { fused, ..Step::default() }, "product");
        let mut args = vec![product, stage.index(at)];
        args.extend(node.args.get(2).map(|&bias| self.value(stage, bias, at)).transpose()?);
        let kind = Kind::Reduce { fold: Fold::Sum, is_compensated: false };
        Ok(stage.push(kind, &args, step.clone(), &role(&plan.formula, id)))
    }

    /// Argmax or argmin: the first column whose key is the extreme one, or NaN.
    fn first_extreme(&mut self, stage: &mut Stage, id: Id, at: &Index, is_largest: bool) -> Result<usize> {
        let (key, result) = (self.term(stage, id, at)?, stage.index(at));
        let (fold, name) = if is_largest { (Fold::Max, "max") } else { (Fold::Min, "min") };
        let best = stage.plain(Kind::Reduce { fold, is_compensated: false }, &[key, result], name);
        let (column, none) = (stage.index_as_float(&stage.column()), stage.constant(f64::INFINITY));
        let mut candidate = none;
        for (test, args) in [(Map::IsNan, &[key][..]), (Map::Equal, &[key, best][..])] {
            let holds = stage.plain(Kind::Map(test), args, "test");
            candidate = stage.plain(Kind::Map(Map::Where), &[holds, column, candidate], "candidate");
        }
        let first = Kind::Reduce { fold: Fold::Min, is_compensated: false };
        Ok(stage.plain(first, &[candidate, result], &format!("arg{name}")))
    }

    fn table(&mut self, entries: Vec<i64>) -> Result<usize> {
        let (count, role) = (entries.len(), Role::Table(entries));
        if let Some(known) = self.buffers.iter().position(|buffer| buffer.role == role) {
            return Ok(known);
        }
        self.table_entries += count;
        self.buffer("positions", DType::Int64, &[count], role)
    }

    /// Each part of a splice has a table of the positions that it gives, with -1 where another part does.
    fn splice(&mut self, stage: &mut Stage, id: Id, axis: usize, segments: &[Segment], at: &Index) -> Result<usize> {
        let nodes = &self.plan.formula.nodes;
        let (_, size, inner) = nodes[id].around(axis);
        let [outer, along, within] = stage.coordinates(at, size, inner);
        let mut rest = None;
        for (part, &arg) in nodes[id].args.iter().enumerate().rev() {
            let own = || segments.iter().filter(|segment| segment.part == part);
            if own().next().is_none() {
                continue;
            }
            if rest.is_none() && nodes[arg].constant().is_some() {
                rest = Some(self.value(stage, arg, &Index::default())?);
                continue;
            }
            let fits = self.table_entries + size <= MAX_TABLE_ENTRIES;
            ensure!(fits, TooLarge: "its tables of positions would have more than {MAX_TABLE_ENTRIES} entries");
            let mut entries = vec![-1; size];
            for (to, from) in own().flat_map(|segment| (segment.at..).zip(segment.run.indices())) {
                entries[to] = from as i64;
            }
            let (has_gaps, entry) = (entries.contains(&-1), stage.index(&along));
            let position = stage.plain(Kind::Lookup(self.table(entries)?), &[entry], "position");
            let safe = if has_gaps { stage.plain(Kind::Clamp, &[position], "safe position") } else { position };
            let length = nodes[arg].shape[axis];
            let value =
                self.value(stage, arg, &Index::joined([&outer, &Index::of(safe, length), &within], length, inner))?;
            rest = Some(
                rest.map_or(value, |rest| stage.plain(Kind::Map(Map::Where), &[position, value, rest], "element")),
            );
        }
        Ok(rest.expect("a splice with elements has a segment"))
    }
}
