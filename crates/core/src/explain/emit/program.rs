//! What every language spells out: stages that run in turn, each a list of values over a table of rows and columns.

use std::collections::{HashMap, HashSet};

use super::index::Index;
use crate::formula::{Fold, Id, Map, Number};
use crate::plan::order::{Finish, Order, Split};
use crate::plan::{Narrowing, Plan, Step, Summation};
use crate::{DType, Format};

/// Keywords of C, C++ and Python, and the names that emitted code uses beside those of functions.
const RESERVED: &str = "and as asm assert async auto await bool break case char class const constant continue def \
    default del delete do double elif else enum except explicit export extern fabs false finally float fma for from \
    global goto half if import in inline int is lambda long namespace new nonlocal not operator or pass private public \
    raise range register restrict return rint short signed sizeof static struct switch template this throw true try \
    typedef union unsigned using virtual void volatile while with yield None True False ROWS COLUMNS BLOCK torch \
    triton tl row col part step inside total terms kernel run fmaf malloc free abort wrap_index rounding_error";

const RESERVED_PREFIXES: [&str; 6] = ["total_", "step_", "stage_", "parts_", "round_", "truncate_"];

/// An expression is written out where it is used, unless it is nested deeper than this.
const DEEPEST_INLINED: usize = 3;

/// The first two values of every stage.
pub(super) const ROW: usize = 0;
pub(super) const COLUMN: usize = 1;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Kind {
    /// The integer `row` or `col`.
    Counter,
    /// An integer. The arguments are the values that its digits are taken from.
    Index(Index),
    /// An integer from a table, at the argument. -1 stands for no position.
    Lookup(usize),
    /// An integer: the argument as a position along an axis of this size, or -1 if it is outside.
    Wrap(usize),
    /// An integer: the argument, with 0 for -1.
    Clamp,
    /// An integer argument as a float.
    Float,
    /// From a buffer, at the argument.
    Load(usize),
    /// Already rounded as the plan says.
    Constant(Number),
    /// The condition of `Where` may be an integer, which holds unless it is -1.
    Map(Map),
    Narrow(Narrowing),
    /// Over the columns. Its arguments are the term, its own position among the node's results, and perhaps a bias
    /// that the total starts from. A compensated sum keeps the rounding errors of its additions.
    Reduce {
        fold: Fold,
        is_compensated: bool,
    },
}

pub(super) struct Value {
    pub kind: Kind,
    pub args: Vec<usize>,
    pub step: Step,
    /// None for a value that is written out where it is used.
    pub name: Option<String>,
    /// It is the same in every column.
    pub per_row: bool,
    /// The node that it stands for, if any.
    pub node: Option<Id>,
    /// What to call it, and whether that is worth a line of its own.
    pub label: (String, bool),
}

impl Value {
    pub fn is_integer(&self) -> bool {
        matches!(self.kind, Kind::Counter | Kind::Index(_) | Kind::Lookup(_) | Kind::Wrap(_) | Kind::Clamp)
    }

    pub fn is_reduction(&self) -> bool {
        matches!(self.kind, Kind::Reduce { .. })
    }
}

#[derive(PartialEq)]
pub(super) enum Role {
    Input,
    Output,
    /// One stage stores it for later ones.
    Scratch,
    /// Fixed positions, such as those of a pool's windows.
    Table(Vec<i64>),
}

pub(super) struct Buffer {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub role: Role,
}

pub(super) struct Store {
    pub buffer: usize,
    pub at: usize,
    pub value: usize,
    pub per_row: bool,
}

/// A stage that takes its columns one after the other, since several may store to one place.
#[derive(Clone, Copy)]
pub(super) struct Scatter {
    /// An integer value. Nothing is stored where it is -1.
    pub target: usize,
    /// The value is added in this format, and does not replace what is there.
    pub accumulator: Option<Format>,
}

#[derive(Default)]
pub(super) struct Stage {
    pub rows: usize,
    pub columns: usize,
    pub values: Vec<Value>,
    pub stores: Vec<Store>,
    pub scatter: Option<Scatter>,
    /// How many stages must have run before it.
    pub after: usize,
    pub of_nodes: HashMap<(Id, Index), usize>,
    known: HashMap<(Kind, Vec<usize>, Step), usize>,
}

/// Hands out identifiers, each once.
#[derive(Clone, Default)]
pub(super) struct Names {
    taken: HashSet<String>,
    counts: HashMap<String, usize>,
}

impl Names {
    pub fn unique(&mut self, name: &str) -> String {
        let plain = name.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
        let mut words = RESERVED.split_whitespace().chain(Map::ALL.iter().map(|map| map.name()));
        let stem = match plain {
            _ if !plain.starts_with(|first: char| first.is_ascii_alphabetic()) => format!("t{plain}"),
            _ if RESERVED_PREFIXES.iter().any(|prefix| plain.starts_with(prefix)) => format!("own_{plain}"),
            _ if words.any(|word| word == plain) => format!("{plain}_value"),
            _ => plain,
        };
        let count = self.counts.entry(stem.clone()).or_default();
        loop {
            *count += 1;
            let numbered = if *count == 1 { stem.clone() } else { format!("{stem}_{count}") };
            if self.taken.insert(numbered.clone()) {
                return numbered;
            }
        }
    }
}

impl Stage {
    pub fn new(rows: usize, columns: usize) -> Self {
        let counter = |(name, per_row): (&str, bool)| Value {
            kind: Kind::Counter,
            args: Vec::new(),
            step: Step::default(),
            name: Some(name.into()),
            per_row,
            node: None,
            label: Default::default(),
        };
        Self { rows, columns, values: [("row", true), ("col", false)].map(counter).into(), ..Self::default() }
    }

    pub fn row(&self) -> Index {
        Index::of(ROW, self.rows)
    }

    pub fn column(&self) -> Index {
        Index::of(COLUMN, self.columns)
    }

    pub fn is_per_row(&self, index: &Index) -> bool {
        index.digits.iter().all(|digit| self.values[digit.of].per_row)
    }

    /// Adds a value, unless an equal one is there.
    pub fn push(&mut self, kind: Kind, args: &[usize], step: Step, label: &str) -> usize {
        *self.known.entry((kind.clone(), args.to_vec(), step.clone())).or_insert_with(|| {
            let per_row = matches!(kind, Kind::Reduce { .. }) || args.iter().all(|&arg| self.values[arg].per_row);
            let label = (label.into(), false);
            self.values.push(Value { kind, args: args.to_vec(), step, name: None, per_row, node: None, label });
            self.values.len() - 1
        })
    }

    /// The same for a value that is neither rounded nor added in some order.
    pub fn plain(&mut self, kind: Kind, args: &[usize], label: &str) -> usize {
        self.push(kind, args, Step::default(), label)
    }

    pub fn constant(&mut self, value: f64) -> usize {
        self.plain(Kind::Constant(Number(value)), &[], "")
    }

    pub fn index(&mut self, index: &Index) -> usize {
        match index.digits[..] {
            [digit] if index.offset == 0 && (digit.span, digit.stride) == (1, 1) && digit.is_highest() => digit.of,
            ref digits => {
                let args: Vec<usize> = digits.iter().map(|digit| digit.of).collect();
                self.plain(Kind::Index(index.clone()), &args, "i")
            }
        }
    }

    pub fn index_as_float(&mut self, index: &Index) -> usize {
        if index.digits.is_empty() {
            return self.constant(index.offset as f64);
        }
        let integer = self.index(index);
        self.plain(Kind::Float, &[integer], "index")
    }

    /// The quotient and the remainder. A position that does not come apart becomes a value of its own.
    pub fn divide(&mut self, index: &Index, divisor: usize) -> [Index; 2] {
        index.divided(divisor).unwrap_or_else(|| {
            let whole = Index::of(self.index(index), index.bounds()[1] as usize + 1);
            whole.divided(divisor).expect("a single digit can be cut anywhere")
        })
    }

    /// The coordinates of a position in a shape `[_, size, inner]`.
    pub fn coordinates(&mut self, index: &Index, size: usize, inner: usize) -> [Index; 3] {
        let [rest, within] = self.divide(index, inner);
        let [outer, along] = self.divide(&rest, size);
        [outer, along, within]
    }

    pub fn store(&mut self, buffer: usize, at: &Index, value: usize) {
        // With one row `row` is 0, but it still gives the position the shape of a block.
        let per_row = self.is_per_row(at) && self.scatter.is_none();
        let at = self.index(&if self.rows == 1 { at.plus(&Index::of(ROW, 2), 1) } else { at.clone() });
        self.stores.push(Store { buffer, at, value, per_row });
    }

    /// Decides which values get a line of their own.
    pub fn name_values(&mut self, mut names: Names) {
        let count = self.values.len();
        let (mut uses, mut is_hoisted, mut depths) = (vec![0; count], vec![false; count], vec![0; count]);
        self.roots(true).chain(self.roots(false)).for_each(|root| uses[root] += 1);
        for (nth, value) in self.values.iter().enumerate().rev() {
            // These functions are spelled with an argument more than once.
            let repeats = matches!(value.kind, Kind::Map(Map::Max | Map::Min | Map::Square | Map::Sign | Map::IsNan))
                || matches!(value.kind, Kind::Reduce { fold: Fold::Max | Fold::Min, .. });
            for &arg in if uses[nth] > 0 { &value.args[..] } else { &[] } {
                uses[arg] += 1 + usize::from(repeats && !self.values[arg].is_integer());
                is_hoisted[arg] |= self.values[arg].per_row && !value.per_row;
            }
        }
        for (nth, value) in self.values.iter_mut().enumerate().skip(2).filter(|&(nth, _)| uses[nth] > 0) {
            let depth = value.args.iter().map(|&arg| depths[arg] + 1).max().unwrap_or(0);
            let is_notable = is_hoisted[nth] || value.label.1 || value.step != Step::default();
            let has_line = match value.kind {
                Kind::Constant(_) => false,
                Kind::Index(ref index) => uses[nth] > 1 && !index.digits.is_empty(),
                Kind::Map(_) if value.step.fused || value.step.wide => false,
                Kind::Map(_) | Kind::Float => is_notable || uses[nth] > 1 || depth > DEEPEST_INLINED,
                _ => true,
            };
            value.name = has_line.then(|| names.unique(&value.label.0));
            depths[nth] = if has_line { 0 } else { depth };
        }
    }

    /// The values that its stores need: those of one element a row, or the others.
    pub fn roots(&self, per_row: bool) -> impl Iterator<Item = usize> {
        let stores = self.stores.iter().filter(move |store| store.per_row == per_row);
        let target = self.scatter.filter(|_| !per_row).map(|scatter| scatter.target);
        stores.flat_map(|store| [store.at, store.value]).chain(target)
    }

    /// The named values that vary along a row and that `roots` need, in order.
    pub fn along_row(&self, roots: impl IntoIterator<Item = usize>) -> Vec<usize> {
        let mut needed = vec![false; self.values.len()];
        roots.into_iter().for_each(|root| needed[root] = true);
        for (nth, value) in self.values.iter().enumerate().rev() {
            needed[nth] &= !value.per_row;
            if needed[nth] {
                value.args.iter().for_each(|&arg| needed[arg] = true);
            }
        }
        (2..needed.len()).filter(|&nth| needed[nth] && self.values[nth].name.is_some()).collect()
    }

    /// The named values that are computed once a row, in order.
    pub fn once_a_row(&self) -> impl Iterator<Item = usize> {
        (2..self.values.len()).filter(|&nth| self.values[nth].per_row && self.values[nth].name.is_some())
    }

    /// The reductions that follow no tree, and so keep partial sums.
    pub fn split_reductions(&self) -> impl Iterator<Item = usize> {
        self.once_a_row().filter(|&nth| self.values[nth].is_reduction() && self.values[nth].step.trees.is_none())
    }

    /// A reduction's kind and its term.
    pub fn fold(&self, value: usize) -> (Fold, usize) {
        match self.values[value].kind {
            Kind::Reduce { fold, .. } => (fold, self.values[value].args[0]),
            _ => unreachable!("only reductions are asked"),
        }
    }

    /// How a reduction runs. Where its order is free, it uses up to `lanes` lanes, and a sum is kept in float64.
    pub fn reduction(&self, value: usize, working: Format, lanes: usize) -> (Summation, Split) {
        let step = &self.values[value].step;
        let accumulator = step.sum.map_or(working, |sum| sum.accumulator);
        let of_trees = step.trees.as_ref().map(|_| Summation { accumulator, order: Order::Sequential });
        let how = of_trees.or(step.sum.filter(|sum| sum.order != Order::Exact)).unwrap_or(Summation {
            accumulator: if self.fold(value).0 == Fold::Sum { Format::Float64 } else { working },
            order: Order::lanes(lanes, Finish::Sequential),
        });
        (how, how.order.split(self.columns))
    }

    pub fn writes(&self, buffer: usize) -> bool {
        self.stores.iter().any(|store| store.buffer == buffer)
    }

    fn reads(&self, buffer: usize) -> bool {
        self.values.iter().any(|value| matches!(value.kind, Kind::Load(own) | Kind::Lookup(own) if own == buffer))
    }
}

pub(super) struct Program<'a> {
    pub plan: &'a Plan,
    /// The inputs come first, and then the outputs.
    pub buffers: Vec<Buffer>,
    pub stages: Vec<Stage>,
}

impl Program<'_> {
    pub fn buffers_of(&self, role: Role) -> impl Iterator<Item = &Buffer> {
        self.buffers.iter().filter(move |buffer| buffer.role == role)
    }

    /// The name of a stage's function, and the buffers that it takes. A lone stage takes all.
    pub fn signature(&self, nth: usize) -> (String, Vec<usize>) {
        let (stage, is_alone) = (&self.stages[nth], self.stages.len() == 1);
        let taken = (0..self.buffers.len()).filter(|&buffer| is_alone || stage.reads(buffer) || stage.writes(buffer));
        (if is_alone { "kernel".into() } else { format!("stage_{}", nth + 1) }, taken.collect())
    }

    /// Every format that is stored or rounded to.
    pub fn formats(&self) -> Vec<Format> {
        let stored = self.buffers.iter().map(|buffer| buffer.dtype.format());
        let scattered = self.stages.iter().map(|stage| stage.scatter?.accumulator);
        let steps = self.stages.iter().flat_map(|stage| &stage.values).flat_map(|value| match value.kind {
            Kind::Narrow(Narrowing::Round(format) | Narrowing::Truncate(format)) => [Some(format), None],
            _ => [value.step.round, value.step.sum.map(|sum| sum.accumulator)],
        });
        stored.chain(scattered).chain(steps).flatten().collect()
    }

    /// What the source says about itself first.
    pub fn preface(&self) -> Vec<String> {
        let buffers = self.buffers_of(Role::Input).chain(self.buffers_of(Role::Output));
        let shapes = buffers.map(|buffer| format!("  {}: {} {:?}", buffer.name, buffer.dtype, buffer.shape));
        let opening = ["A rounding plan, written out by lastbit for contiguous tensors:".to_string()];
        let closing = ["Library functions go through float64, so that they give the same bits everywhere.".to_string()];
        let taken = self.plan.steps.iter().filter_map(|(&id, step)| {
            let source = step.borrowed.clone().or(step.library.map(|library| library.to_string()))?;
            Some(format!(
                "The plan takes {} from {source}. For its bits, call that.",
                self.plan.formula.nodes[id].map()?.name()
            ))
        });
        let warning: std::collections::BTreeSet<String> = taken.collect();
        opening.into_iter().chain(shapes).chain(closing).chain(warning).collect()
    }
}
