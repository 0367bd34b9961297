//! The fused part of a formula as a flat list of instructions.
//!
//! Indices flow from the result towards the inputs, as runs in *selections*; values flow back in
//! *registers*. A node that is read under one selection is computed once. A register is reused once its value is
//! no longer needed, so that a long chain stays in the fastest cache.

use rustc_hash::FxHashMap as HashMap;

use super::Evaluation;
use crate::arithmetic::Arithmetic;
use crate::formula::{Id, Map, Node, Op, Segment};
use crate::machine::simd::{fill, vectorised};
use crate::machine::supervisor::Supervisor;
use crate::tensor::BLOCK;
use crate::tensor::block::{Block, Span};
use crate::tensor::layout::{Layout, Run, push_run, steps_within, wrapped};

enum Instruction<'a> {
    View {
        layout: &'a Layout,
        from: usize,
        to: usize,
    },
    /// Hands each index of a splice to its part; the parts' selections are consecutive from `to`.
    Split {
        node: &'a Node,
        axis: usize,
        segments: &'a [Segment],
        from: usize,
        to: usize,
    },
    Pick {
        node: &'a Node,
        axis: usize,
        index: usize,
        from: usize,
        to: usize,
    },
    Compute {
        id: Id,
        how: Computation,
        at: usize,
        to: usize,
    },
}

enum Computation {
    Load,
    Map(Map, Vec<usize>),
    /// Of the parts' registers, and the selection that records their order.
    Join(Vec<usize>, usize),
    Gathered {
        value: usize,
        index: usize,
    },
}

impl Instruction<'_> {
    fn for_each_read(&mut self, mut visit: impl FnMut(&mut usize)) {
        match self {
            Self::Pick { index, .. } => visit(index),
            Self::Compute { how: Computation::Map(_, args) | Computation::Join(args, _), .. } => {
                args.iter_mut().for_each(visit)
            }
            Self::Compute { how: Computation::Gathered { value, index }, .. } => {
                [value, index].into_iter().for_each(visit)
            }
            _ => {}
        }
    }
}

pub(super) struct Tape<'a, A> {
    evaluation: &'a Evaluation<'a, A>,
    instructions: Vec<Instruction<'a>>,
    selections: usize,
    registers: usize,
    result: usize,
    capacity: usize,
    computed: HashMap<(Id, usize), usize>,
    viewed: HashMap<(&'a Layout, usize), usize>,
    supervisor: Supervisor,
}

#[derive(Default, Clone)]
struct Selection {
    runs: Vec<Run>,
    len: usize,
    /// For the first part of a splice: which part gives each stretch, and its length.
    order: Vec<(usize, usize)>,
}

impl Selection {
    fn clear(&mut self) {
        self.runs.clear();
        self.order.clear();
        self.len = 0;
    }

    #[inline]
    fn push(&mut self, run: Run) {
        push_run(&mut self.runs, run);
        self.len += run.len;
    }
}

impl<'a, A: Arithmetic> Tape<'a, A> {
    pub fn new(evaluation: &'a Evaluation<'a, A>, root: Id) -> Self {
        let capacity = evaluation.formula.nodes[root].count().min(BLOCK);
        let (computed, viewed) = Default::default();
        let mut tape = Self {
            evaluation,
            instructions: Vec::new(),
            selections: 1,
            registers: 0,
            result: 0,
            capacity,
            computed,
            viewed,
            supervisor: Supervisor::current(),
        };
        tape.result = tape.compile(root, 0);
        tape.share_registers();
        tape
    }

    /// Until now each value has had a register of its own.
    fn share_registers(&mut self) {
        let mut last_read = vec![0; self.registers];
        for (nth, instruction) in self.instructions.iter_mut().enumerate() {
            instruction.for_each_read(|register| last_read[*register] = nth);
        }
        last_read[self.result] = usize::MAX;
        // A node without errors relies on its later planes staying zero, so it shares registers only with such nodes.
        // A constant is loaded once, and shares with none.
        let (mut free, mut places) = ([Vec::new(), Vec::new()], Vec::<(usize, Option<usize>)>::new());
        self.registers = 0;
        for (nth, instruction) in self.instructions.iter_mut().enumerate() {
            if let Instruction::Compute { id, to, .. } = instruction {
                let is_constant = self.evaluation.formula.nodes[*id].constant().is_some();
                let kind = (!is_constant).then(|| usize::from(self.evaluation.arithmetic.planes_of(*id) > 1));
                *to = kind.and_then(|kind| free[kind].pop()).unwrap_or(self.registers);
                self.registers = self.registers.max(*to + 1);
                places.push((*to, kind));
            }
            instruction.for_each_read(|register| {
                let (place, kind) = &mut places[*register];
                if let Some(kind) = kind.take_if(|_| last_read[*register] == nth) {
                    free[kind].push(*place);
                }
                *register = *place;
            });
        }
        self.result = places[self.result].0;
    }

    fn new_selections(&mut self, count: usize) -> usize {
        self.selections += count;
        self.selections - count
    }

    /// The register that holds node `id` under selection `at`.
    fn compile(&mut self, id: Id, at: usize) -> usize {
        if let Some(&register) = self.computed.get(&(id, at)) {
            return register;
        }
        let node = &self.evaluation.formula.nodes[id];
        let how = match &node.op {
            _ if self.evaluation.stored[id].is_some() => Computation::Load,
            Op::View(layout) if layout.is_identity() => return self.compile(node.args[0], at),
            Op::View(layout) => {
                let to = self.viewed.get(&(layout, at)).copied().unwrap_or_else(|| {
                    let to = self.new_selections(1);
                    self.instructions.push(Instruction::View { layout, from: at, to });
                    to
                });
                self.viewed.insert((layout, at), to);
                return self.compile(node.args[0], to);
            }
            Op::Map(map) => Computation::Map(*map, node.args.iter().map(|&arg| self.compile(arg, at)).collect()),
            Op::Splice { axis, segments } => {
                let to = self.new_selections(node.args.len());
                self.instructions.push(Instruction::Split { node, axis: *axis, segments, from: at, to });
                Computation::Join(node.args.iter().zip(to..).map(|(&part, at)| self.compile(part, at)).collect(), to)
            }
            Op::Gather { axis } => {
                let (index, to) = (self.compile(node.args[1], at), self.new_selections(1));
                self.instructions.push(Instruction::Pick { node, axis: *axis, index, from: at, to });
                Computation::Gathered { value: self.compile(node.args[0], to), index }
            }
            _ => Computation::Load,
        };
        self.instructions.push(Instruction::Compute { id, how, at, to: self.registers });
        self.computed.insert((id, at), self.registers);
        self.registers += 1;
        self.registers - 1
    }

    pub fn machine(&self) -> Machine<'_, A> {
        Machine {
            tape: self,
            selections: vec![Selection::default(); self.selections],
            registers: (0..self.registers)
                .map(|_| Block::new(self.evaluation.arithmetic.planes(), self.capacity))
                .collect(),
            borrowed: vec![None; self.registers],
            constants_loaded: false,
        }
    }
}

/// One thread's working memory for a tape.
pub(super) struct Machine<'a, A> {
    tape: &'a Tape<'a, A>,
    selections: Vec<Selection>,
    registers: Vec<Block>,
    /// For each register, the stretch of a stored node that stands in for it.
    borrowed: Vec<Option<Span<'a>>>,
    constants_loaded: bool,
}

impl<A: Arithmetic> Machine<'_, A> {
    fn register(&self, register: usize) -> Span<'_> {
        self.borrowed[register].unwrap_or_else(|| self.registers[register].span())
    }

    /// Evaluates at most a block of elements.
    pub fn read(&mut self, runs: &[Run]) -> Span<'_> {
        self.tape.supervisor.stop_if_due();
        self.selections[0].clear();
        runs.iter().filter(|run| run.len > 0).for_each(|&run| self.selections[0].push(run));
        for instruction in &self.tape.instructions {
            self.execute(instruction);
        }
        self.constants_loaded = true;
        self.register(self.tape.result)
    }

    /// Evaluates a run of any length; `visit` gets each block with its position in the run.
    pub fn read_long(&mut self, run: Run, mut visit: impl FnMut(usize, Span)) {
        for at in (0..run.len).step_by(BLOCK) {
            visit(at, self.read(&[Run { len: BLOCK.min(run.len - at), ..run.skip(at) }]));
        }
    }

    /// Evaluates runs of any length into `out`, end to end.
    pub fn read_into(&mut self, runs: impl Iterator<Item = Run>, out: &mut Block) {
        let (mut batch, mut batched, mut done) = (Vec::new(), 0, 0);
        for mut run in runs {
            while run.len > 0 {
                let len = run.len.min(BLOCK - batched);
                batch.push(Run { len, ..run });
                (batched, run) = (batched + len, run.skip(len));
                if batched == BLOCK || done + batched == out.len() {
                    out.write(done, self.read(&batch));
                    (done, batched) = (done + batched, 0);
                    batch.clear();
                }
            }
        }
    }

    /// Selection `from`, and `count` cleared later ones from `to`.
    fn derive(selections: &mut [Selection], from: usize, to: usize, count: usize) -> (&[Run], &mut [Selection]) {
        let (earlier, later) = selections.split_at_mut(to);
        later[..count].iter_mut().for_each(Selection::clear);
        (&earlier[from].runs, &mut later[..count])
    }

    fn execute(&mut self, instruction: &Instruction) {
        let nodes = &self.tape.evaluation.formula.nodes;
        match *instruction {
            Instruction::View { layout, from, to } => {
                let (runs, out) = Self::derive(&mut self.selections, from, to, 1);
                runs.iter().for_each(|&run| layout.carry(run, |run| out[0].push(run)));
            }
            Instruction::Split { node, axis, segments, from, to } => {
                let (runs, parts) = Self::derive(&mut self.selections, from, to, node.args.len());
                let size_of = |part: usize| nodes[node.args[part]].shape[axis];
                runs.iter().for_each(|&run| split(run, node.around(axis), segments, size_of, parts));
            }
            Instruction::Pick { node, axis, index, from, to } => {
                let (runs, out) = Self::derive(&mut self.selections, from, to, 1);
                let ((_, picked, inner), size) = (node.around(axis), nodes[node.args[0]].shape[axis]);
                let positions = runs.iter().flat_map(|run| run.indices());
                let indices = self.borrowed[index].unwrap_or_else(|| self.registers[index].span());
                for (position, &index) in positions.zip(indices.values()) {
                    let along = wrapped(index, size).unwrap_or(0);
                    out[0].push(Run::range((position / (picked * inner) * size + along) * inner + position % inner, 1));
                }
            }
            Instruction::Compute { id, ref how, at, to } => self.compute(id, how, at, to),
        }
    }

    fn compute(&mut self, id: Id, how: &Computation, at: usize, to: usize) {
        let (evaluation, selection) = (self.tape.evaluation, &self.selections[at]);
        self.borrowed[to] = if let [run] = selection.runs[..] { evaluation.stored_run(id, run) } else { None };
        if self.borrowed[to].is_some() {
            return;
        }
        let mut out = std::mem::take(&mut self.registers[to]);
        if let Some(value) = evaluation.formula.nodes[id].constant().filter(|_| !self.constants_loaded) {
            out.plane_mut(0).fill(value);
            evaluation.arithmetic.leaf(id, &mut out);
        }
        out.resize(selection.len);
        match how {
            _ if selection.len == 0 => {}
            Computation::Load => load(evaluation, id, &selection.runs, &mut out),
            Computation::Map(map, args) => {
                let spans = [0, 1, 2].map(|which| self.register(args[which % args.len()]));
                evaluation.arithmetic.map(id, *map, &spans[..args.len()], &mut out);
            }
            Computation::Join(parts, order) => {
                let (mut taken, mut done) = (vec![0; parts.len()], 0);
                for &(part, len) in &self.selections[*order].order {
                    out.write(done, self.register(parts[part]).slice(taken[part], len));
                    taken[part] += len;
                    done += len;
                }
            }
            Computation::Gathered { value, index } => {
                out.write(0, self.register(*value));
                evaluation.arithmetic.gathered(id, self.register(*index), &mut out);
            }
        }
        self.registers[to] = out;
    }
}

fn load<A: Arithmetic>(evaluation: &Evaluation<A>, id: Id, runs: &[Run], out: &mut Block) {
    #[inline(always)]
    fn by_runs(runs: &[Run], mut out: &mut [f64], load: impl Fn(Run, &mut [f64])) {
        for &run in runs {
            let (now, later) = out.split_at_mut(run.len);
            load(run, now);
            out = later;
        }
    }
    if let Some(stored) = &evaluation.stored[id] {
        for (plane, out) in
            out.planes_mut().take(evaluation.arithmetic.planes_of(id).min(stored.span().planes)).enumerate()
        {
            let (from, first) = (stored.span().plane(plane), evaluation.wanted[id].start);
            by_runs(runs, out, |run, out| match run.step {
                0 => fill(out, from[run.start - first]),
                1 => out.copy_from_slice(&from[run.start - first..][..run.len]),
                _ => out.iter_mut().zip(run.indices()).for_each(|(to, index)| *to = from[index - first]),
            });
        }
    } else if let Op::Input(input) = evaluation.formula.nodes[id].op {
        by_runs(runs, out.plane_mut(0), |run, out| evaluation.inputs[input].read_run(run, out));
        evaluation.arithmetic.leaf(id, out);
    } else if evaluation.formula.nodes[id].op == Op::Position {
        by_runs(runs, out.plane_mut(0), |run, out| {
            let (start, step) = (run.start as f64, run.step as f64);
            vectorised!({ out.iter_mut().zip(0i32..).for_each(|(to, nth)| *to = start + step * f64::from(nth)) })
        });
    }
}

/// Cuts a run over a spliced node wherever its part or its stride changes.
fn split(
    mut run: Run,
    (_, size, inner): (usize, usize, usize),
    segments: &[Segment],
    size_of: impl Fn(usize) -> usize,
    parts: &mut [Selection],
) {
    while run.len > 0 {
        let (line, within) = (run.start / inner, run.start % inner);
        let along = line % size;
        let segment = &segments[segments.partition_point(|segment| segment.at <= along) - 1];
        let start = (line / size * size_of(segment.part) + segment.run.at(along - segment.at)) * inner + within;
        let (step, len) = if segment.run.step == 1 || segment.run.len == 1 {
            (run.step, steps_within((along - segment.at) * inner + within, run.step, segment.run.len * inner))
        } else if run.step % inner as isize == 0 {
            (run.step * segment.run.step, steps_within(along - segment.at, run.step / inner as isize, segment.run.len))
        } else {
            (run.step, steps_within(within, run.step, inner))
        };
        let len = len.min(run.len);
        parts[segment.part].push(Run { start, step, len });
        match parts[0].order.last_mut() {
            Some(last) if last.0 == segment.part => last.1 += len,
            _ => parts[0].order.push((segment.part, len)),
        }
        run = run.skip(len);
    }
}
