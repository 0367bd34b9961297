//! A plan as a list of values over a table of rows and columns, which every language spells out.

use std::collections::HashMap;

use crate::explain::words::Names;
use crate::formula::names::{known_as, role};
use crate::formula::{Fold, Id, Map, Op};
use crate::plan::order::{Order, Split};
use crate::plan::{Plan, Step, Summation};
use crate::tensor::layout::Layout;
use crate::{DType, Format, Result, bail, ensure};

/// Keywords of C, C++ and Python, and the names that emitted code uses beside those of functions.
const RESERVED: &str = "and as asm assert async auto await bool break case char class const constant continue def \
    default del delete do double elif else enum except explicit export extern fabs false finally float fma for from \
    global goto half if import in inline int is lambda long namespace new nonlocal not operator or pass private public \
    raise range register restrict return rint short signed sizeof static struct switch template this throw true try \
    typedef union unsigned using virtual void volatile while with yield None True False ROWS COLUMNS torch triton tl \
    row col i part step inside total terms kernel run";

pub(super) enum Kind {
    /// Of an input, and the position in it of each element of the table.
    Load(usize, Layout),
    /// Already rounded as the plan says.
    Constant(f64),
    Map(Map, Vec<usize>),
    Reduce(Fold, usize),
}

pub(super) struct Value {
    pub kind: Kind,
    pub step: Step,
    /// None for a value that is written out where it is used.
    pub name: Option<String>,
    /// It is the same in every column.
    pub per_row: bool,
    pub node: Id,
    uses: usize,
}

pub(super) struct Buffer {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<usize>,
}

pub(super) struct Program<'a> {
    pub plan: &'a Plan,
    /// The elements as `[outer, column, inner]`: a row is one outer and one inner index.
    pub table: [usize; 3],
    pub values: Vec<Value>,
    pub inputs: Vec<Buffer>,
    /// Each with its value, and whether it has one element a row.
    pub outputs: Vec<(Buffer, usize, bool)>,
    known: HashMap<(Id, Layout), usize>,
}

fn identifier(name: &str) -> String {
    let plain: String = name.chars().map(|letter| if letter.is_ascii_alphanumeric() { letter } else { '_' }).collect();
    match plain.starts_with(|first: char| first.is_ascii_alphabetic()) {
        true if RESERVED.split_whitespace().chain(Map::ALL.iter().map(|map| map.name())).any(|word| word == plain) => {
            format!("{plain}_value")
        }
        true if plain.starts_with("total_") || plain.starts_with("step_") => format!("own_{plain}"),
        true => plain,
        false => format!("t{plain}"),
    }
}

impl<'a> Program<'a> {
    pub fn new(plan: &'a Plan) -> Result<Self> {
        let (formula, roots) = (&plan.formula, plan.formula.roots());
        let mut tables = formula.ancestry(&roots).filter_map(|(_, node)| match node.op {
            Op::Reduce { axis, .. } => Some(<[usize; 3]>::from(formula.nodes[node.args[0]].around(axis))),
            _ => None,
        });
        let table =
            tables.next().unwrap_or([roots.iter().map(|&root| formula.nodes[root].count()).max().unwrap_or(0), 1, 1]);
        ensure!(tables.all(|other| other == table), "it reduces along more than one kind of row");
        ensure!(!table.contains(&0), "it has no elements");

        let mut names = Names::default();
        let mut buffer = |name: &str, dtype: DType, shape: &[usize]| {
            let is_plain = dtype.format().is_some_and(|format| format >= Format::BFloat16);
            ensure!(is_plain, "{name} is {dtype}, and only floats of 16 bits or more are emitted");
            Ok(Buffer { name: names.unique(&identifier(name)), dtype, shape: shape.to_vec() })
        };
        let inputs =
            formula.inputs.iter().map(|input| buffer(&input.name, input.dtype, &input.shape)).collect::<Result<_>>()?;
        let mut program = Self { plan, table, values: Vec::new(), inputs, outputs: Vec::new(), known: HashMap::new() };
        for output in &formula.outputs {
            let node = &formula.nodes[output.node];
            let per_row = node.count() == program.rows();
            let fits = per_row || node.count() == program.rows() * program.columns();
            ensure!(fits, "{} has neither one element for each row nor a whole row", output.name);
            let value = program.compile(output.node, if per_row { program.by_row() } else { program.in_order() })?;
            ensure!(program.values[value].per_row || !per_row, "{} is not a row's own result", output.name);
            program.outputs.push((buffer(&output.name, output.dtype, &node.shape)?, value, per_row));
        }
        let is_narrow = program.formats().iter().any(|&format| format < Format::Float32);
        ensure!(!is_narrow || plan.working == Format::Float32, "it rounds float64 straight to 16 bits");
        program.name_values(names);
        Ok(program)
    }

    pub fn rows(&self) -> usize {
        self.table[0] * self.table[2]
    }

    pub fn columns(&self) -> usize {
        self.table[1]
    }

    pub fn in_order(&self) -> Layout {
        Layout::new(&[self.rows() * self.columns()], &[1], 0)
    }

    pub fn by_row(&self) -> Layout {
        Layout::new(&self.table, &[self.table[2] as isize, 0, 1], 0)
    }

    pub fn by_column(&self) -> Layout {
        Layout::new(&self.table, &[0, 1, 0], 0)
    }

    /// The value of node `id`, where `at` maps the table's elements to the node's.
    fn compile(&mut self, id: Id, at: Layout) -> Result<usize> {
        let (plan, node) = (self.plan, &self.plan.formula.nodes[id]);
        if let Some(&known) = self.known.get(&(id, at.clone())) {
            self.values[known].uses += 1;
            return Ok(known);
        }
        let (kind, per_row) = match &node.op {
            Op::View(layout) => {
                let Some(both) = layout.after(&at) else { bail!("it reads a value through too tangled a view") };
                return self.compile(node.args[0], both);
            }
            Op::Map(Map::Settled | Map::Accumulated) => return self.compile(node.args[0], at),
            Op::Input(input) => (Kind::Load(*input, at.clone()), at == self.by_row() || self.columns() == 1),
            Op::Constant(number) => {
                let value = plan.working.round(number.0);
                (Kind::Constant(plan.step(id).round.map_or(value, |format| format.round(value))), true)
            }
            Op::Map(map) => {
                let args = node.args.iter().map(|&arg| self.compile(arg, at.clone())).collect::<Result<Vec<_>>>()?;
                let per_row = args.iter().all(|&arg| self.values[arg].per_row);
                (Kind::Map(*map, args), per_row)
            }
            Op::Reduce { fold, .. } if at == self.by_row() && *fold != Fold::Product => {
                (Kind::Reduce(*fold, self.compile(node.args[0], self.in_order())?), true)
            }
            _ => bail!(
                "its {} is neither pointwise nor a sum or an extreme of the element's own row",
                role(&plan.formula, id)
            ),
        };
        self.values.push(Value { kind, step: plan.step(id).clone(), name: None, per_row, node: id, uses: 1 });
        self.known.insert((id, at), self.values.len() - 1);
        Ok(self.values.len() - 1)
    }

    fn name_values(&mut self, mut names: Names) {
        let formula = &self.plan.formula;
        let mut is_hoisted = vec![false; self.values.len()];
        for value in self.values.iter().filter(|value| !value.per_row) {
            value.args().iter().for_each(|&arg| is_hoisted[arg] = self.values[arg].per_row);
        }
        for (value, is_hoisted) in self.values.iter_mut().zip(is_hoisted) {
            let own = identifier(&role(formula, value.node));
            value.name = match value.kind {
                Kind::Constant(_) => None,
                _ if value.step.fused => None,
                Kind::Load(input, _) => Some(format!("{}_wide", self.inputs[input].name)),
                Kind::Reduce(..) => Some(own),
                _ if is_hoisted || value.uses > 1 || value.step != Step::default() => Some(own),
                _ => known_as(formula, value.node).map(|_| own),
            }
            .map(|name| names.unique(&name));
        }
    }

    /// The named values that vary along a row and that `roots` need, in order.
    pub fn along_row(&self, roots: impl IntoIterator<Item = usize>) -> Vec<usize> {
        let mut needed = vec![false; self.values.len()];
        roots.into_iter().for_each(|root| needed[root] = true);
        for (nth, value) in self.values.iter().enumerate().rev() {
            needed[nth] &= !value.per_row;
            if needed[nth] {
                value.args().iter().for_each(|&arg| needed[arg] = true);
            }
        }
        (0..needed.len()).filter(|&nth| needed[nth] && self.values[nth].name.is_some()).collect()
    }

    /// The named values that are computed once a row, in order.
    pub fn once_a_row(&self) -> impl Iterator<Item = usize> {
        (0..self.values.len()).filter(|&nth| self.values[nth].per_row && self.values[nth].name.is_some())
    }

    /// A reduction's kind and its terms.
    pub fn fold(&self, value: usize) -> (Fold, usize) {
        match self.values[value].kind {
            Kind::Reduce(fold, terms) => (fold, terms),
            _ => unreachable!("only reductions are asked"),
        }
    }

    /// How a reduction runs. Where its order is free, it uses up to `lanes` lanes, and a sum is kept in float64.
    pub fn reduction(&self, value: usize, lanes: usize) -> (Summation, Split) {
        let Value { kind, step, .. } = &self.values[value];
        let accumulator = step.sum.map_or(self.plan.working, |sum| sum.accumulator);
        let of_trees = step.trees.as_ref().map(|_| Summation { accumulator, order: Order::Sequential });
        let how = of_trees.or(step.sum.filter(|sum| sum.order != Order::Exact)).unwrap_or(Summation {
            accumulator: if let Kind::Reduce(Fold::Sum, _) = kind { Format::Float64 } else { self.plan.working },
            order: Order::lanes(lanes, crate::plan::order::Finish::Sequential),
        });
        (how, how.order.split(self.columns()))
    }

    /// Every format that is stored or rounded to.
    pub fn formats(&self) -> Vec<Format> {
        let stored =
            self.inputs.iter().chain(self.outputs.iter().map(|output| &output.0)).map(|buffer| buffer.dtype.format());
        let steps = self.values.iter().flat_map(|value| [value.step.round, value.step.sum.map(|sum| sum.accumulator)]);
        stored.chain(steps).flatten().collect()
    }

    /// What the source says about itself first.
    pub fn preface(&self) -> Vec<String> {
        let buffers = self.inputs.iter().chain(self.outputs.iter().map(|output| &output.0));
        let shapes = buffers.map(|buffer| format!("  {}: {} {:?}", buffer.name, buffer.dtype, buffer.shape));
        let opening = ["A rounding plan, written out by lastbit for contiguous tensors:".to_string()];
        let closing = ["Library functions go through float64, so that they give the same bits everywhere.".to_string()];
        let borrowed = self.values.iter().filter_map(|value| value.step.borrowed.as_ref()).take(1);
        let warning = borrowed
            .map(|framework| format!("The plan borrows some from {framework}. For its bits, call those instead."));
        opening.into_iter().chain(shapes).chain(closing).chain(warning).collect()
    }
}

impl Value {
    pub fn args(&self) -> &[usize] {
        match &self.kind {
            Kind::Map(_, args) => args,
            Kind::Reduce(_, terms) => std::slice::from_ref(terms),
            _ => &[],
        }
    }
}
