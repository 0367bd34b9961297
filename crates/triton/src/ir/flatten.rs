//! Turns nested regions and calls into one list of instructions.

use rustc_hash::FxHashMap;

use crate::ir::lines::Lines;
use crate::ir::select::{self, Selected};
use crate::ir::syntax::{Block, File, MAX_DEPTH, Operation};
use crate::ir::{Instruction, Kernel, Label, Op, Region, Slot};
use crate::ops::{Comparison, IntOp, Pointwise};
use crate::types::{Element, Type};
use crate::{Error, Result};

/// Inlining can double the code at each level of calls.
const MAX_OPERATIONS: usize = 1 << 21;

type Names<'a> = FxHashMap<(&'a str, usize), Slot>;

/// Where the last operation of a region sends its operands and goes on.
#[derive(Clone, Copy)]
struct Exit<'s> {
    slots: &'s [Slot],
    /// For the condition of a `while` loop: where to go if it is false.
    otherwise: Option<Label>,
}

struct Flattener<'f, 'a> {
    kernel: Kernel,
    lines: Lines<'a>,
    functions: FxHashMap<String, &'f Operation<'a>>,
    line: usize,
    depth: usize,
    operations: usize,
}

fn symbol(op: &Operation, attribute: &str) -> Option<String> {
    op.text(attribute).or_else(|| Some(op.attribute(attribute)?.trim_start_matches('@').into()))
}

fn regions<'o, 'a, const N: usize>(op: &'o Operation<'a>) -> Option<&'o [Vec<Block<'a>>; N]> {
    op.regions.as_slice().try_into().ok()
}

pub fn flatten<'a>(file: &File<'a>, library: &'a str) -> Result<Kernel> {
    let all = || file.module.regions.iter().flatten().flat_map(|block| &block.operations);
    let functions = all().filter_map(|op| Some((symbol(op, "sym_name")?, op))).collect();
    let entry = all().find(|op| op.text("sym_visibility").is_none_or(|visibility| visibility == "public"));
    let Some((entry, [body])) = entry.and_then(|entry| Some((entry, regions(entry)?))) else {
        return Err(Error::Invalid("the IR has no public function".into()));
    };
    let lines = Lines::new(&file.aliases, library);
    let mut own = Flattener { kernel: Kernel::default(), lines, functions, line: 0, depth: 0, operations: 0 };
    own.line = own.lines.place_of(entry.location).unwrap_or_default();
    let parameters = own.parameters(body.first())?;
    own.region(body, &parameters, Exit { slots: &[], otherwise: None }, &mut Names::default())?;
    own.emit(Op::Return, &[], &[]);
    Ok(Kernel { parameters, lines: own.lines.all, ..own.kernel })
}

impl<'a> Flattener<'_, 'a> {
    fn malformed(&self, what: &str) -> Error {
        Error::Invalid(format!("{}: the IR has a malformed {what}", self.lines.all[self.line]))
    }

    fn slot(&mut self, of: Type) -> Slot {
        self.kernel.types.push(of);
        self.kernel.types.len() - 1
    }

    fn slots<'t>(&mut self, types: impl IntoIterator<Item = &'t str>) -> Result<Vec<Slot>> {
        let slot = |text| match Type::parse(text) {
            Some(parsed) => Ok(self.slot(parsed)),
            None => Err(Error::Unsupported(format!("{}: the type {text}", self.lines.all[self.line]))),
        };
        types.into_iter().map(slot).collect()
    }

    fn slots_like(&mut self, others: &[Slot]) -> Vec<Slot> {
        others.iter().map(|&other| self.slot(self.kernel.types[other].clone())).collect()
    }

    fn parameters(&mut self, block: Option<&Block<'a>>) -> Result<Vec<Slot>> {
        self.slots(block.iter().flat_map(|block| &block.parameters).map(|parameter| parameter.1))
    }

    fn label(&mut self) -> Label {
        self.kernel.labels.push(0);
        self.kernel.labels.len() - 1
    }

    fn emit(&mut self, op: Op, args: &[Slot], results: &[Slot]) {
        let (args, results) = (args.to_vec(), results.to_vec());
        self.kernel.instructions.push(Instruction { op, args, results, line: self.line, frees: Vec::new() });
    }

    /// All at once, since a loop may exchange its variables.
    fn copy(&mut self, from: &[Slot], to: &[Slot]) -> Result<()> {
        if from.len() != to.len() {
            return Err(self.malformed("list of values"));
        }
        let between = if from.iter().any(|slot| to.contains(slot)) { self.slots_like(from) } else { from.to_vec() };
        for (&from, &to) in from.iter().zip(&between).chain(between.iter().zip(to)).filter(|(from, to)| from != to) {
            self.emit(Op::Copy, &[from], &[to]);
        }
        Ok(())
    }

    fn region(&mut self, blocks: &[Block<'a>], given: &[Slot], exit: Exit, names: &mut Names<'a>) -> Result<()> {
        let (line, mut targets) = (self.line, FxHashMap::default());
        self.depth += 1;
        for (nth, block) in blocks.iter().enumerate() {
            let slots = if nth == 0 { given.to_vec() } else { self.parameters(Some(block))? };
            if slots.len() != block.parameters.len() || self.depth > 2 * MAX_DEPTH {
                return Err(self.malformed("region"));
            }
            names.extend(block.parameters.iter().map(|parameter| (parameter.0, 0)).zip(slots.iter().copied()));
            targets.insert(block.label, (self.label(), slots));
        }
        // A single block falls through, so that its values stay in one basic block.
        let end = (blocks.len() > 1).then(|| self.label());
        for block in blocks {
            if end.is_some() {
                self.emit(Op::Label(targets[block.label].0), &[], &[]);
            }
            for op in &block.operations {
                self.line = self.lines.place_of(op.location).unwrap_or(line);
                self.operations += 1;
                if self.operations > MAX_OPERATIONS {
                    return Err(Error::Unsupported(format!("a kernel of over {MAX_OPERATIONS} operations")));
                }
                let args: Option<Vec<Slot>> = op.operands.iter().map(|name| names.get(name).copied()).collect();
                let args = args.ok_or_else(|| self.malformed(op.name))?;
                if op.name.starts_with("cf.") {
                    self.branch(op, &args, &targets).ok_or_else(|| self.malformed(op.name))?;
                } else if op.name.ends_with(".return") || ["scf.yield", "scf.condition"].contains(&op.name) {
                    self.leave(&args, exit, end)?;
                } else {
                    let results = self.operation(op, &args, names)?;
                    let own = op.results.iter().flat_map(|&(name, count)| (0..count).map(move |nth| (name, nth)));
                    names.extend(own.zip(results));
                }
            }
        }
        (self.line, self.depth) = (line, self.depth - 1);
        end.into_iter().for_each(|end| self.emit(Op::Label(end), &[], &[]));
        Ok(())
    }

    fn leave(&mut self, args: &[Slot], exit: Exit, end: Option<Label>) -> Result<()> {
        let (condition, values) = args.split_at(usize::from(exit.otherwise.is_some()).min(args.len()));
        self.copy(values, exit.slots)?;
        exit.otherwise.into_iter().for_each(|otherwise| self.emit(Op::JumpUnless(otherwise), condition, &[]));
        end.into_iter().for_each(|end| self.emit(Op::Jump(end), &[], &[]));
        Ok(())
    }

    fn branch(&mut self, op: &Operation, args: &[Slot], targets: &FxHashMap<&str, (Label, Vec<Slot>)>) -> Option<()> {
        let (condition, mut args) = args.split_at_checked(op.successors.len().checked_sub(1)?)?;
        let otherwise = self.label();
        for (nth, successor) in op.successors.iter().enumerate() {
            match nth {
                0 if condition.is_empty() => {}
                0 => self.emit(Op::JumpUnless(otherwise), condition, &[]),
                _ => self.emit(Op::Label(otherwise), &[], &[]),
            }
            let (label, slots) = targets.get(successor)?;
            self.copy(args.split_off(..slots.len())?, slots).ok()?;
            self.emit(Op::Jump(*label), &[], &[]);
        }
        Some(())
    }

    fn operation(&mut self, op: &Operation<'a>, args: &[Slot], names: &mut Names<'a>) -> Result<Vec<Slot>> {
        let results = self.slots(op.result_types.iter().copied())?;
        let exit = Exit { slots: &results, otherwise: None };
        match (op.name, &op.regions[..]) {
            ("tt.call", []) => {
                let callee = symbol(op, "callee").and_then(|name| regions(self.functions.get(&name).copied()?));
                let [body] = callee.ok_or_else(|| self.malformed("call"))?;
                self.region(body, args, exit, &mut Names::default())?;
            }
            ("scf.if", [then, otherwise]) => {
                let (other, end) = (self.label(), self.label());
                self.emit(Op::JumpUnless(other), args, &[]);
                self.region(then, &[], exit, names)?;
                self.emit(Op::Jump(end), &[], &[]);
                self.emit(Op::Label(other), &[], &[]);
                self.region(otherwise, &[], exit, names)?;
                self.emit(Op::Label(end), &[], &[]);
            }
            ("scf.for", [body]) if args.len() >= 3 => self.for_loop(body, args, &results, names)?,
            ("scf.while", [condition, body]) => {
                let (carried, start, end) = (self.slots_like(args), self.label(), self.label());
                self.copy(args, &carried)?;
                self.emit(Op::Label(start), &[], &[]);
                self.region(condition, &carried, Exit { otherwise: Some(end), ..exit }, names)?;
                self.region(body, &results, Exit { slots: &carried, otherwise: None }, names)?;
                self.emit(Op::Repeat(start), &carried, &[]);
                self.emit(Op::Label(end), &[], &[]);
            }
            (_, [body]) => {
                let region = self.function(body, names)?;
                self.emit(select::with_region(op, region), args, &results);
            }
            _ => self.plain(op, args, &results)?,
        }
        Ok(results)
    }

    fn for_loop(&mut self, body: &[Block<'a>], args: &[Slot], results: &[Slot], names: &mut Names<'a>) -> Result<()> {
        let (index, goes_on) = (self.slots_like(&args[..1])[0], self.slot(Type::scalar(Element::Int(1))));
        let (start, end, variables) = (self.label(), self.label(), [&[index], results].concat());
        self.copy(&[&args[..1], &args[3..]].concat(), &variables)?;
        self.emit(Op::Label(start), &[], &[]);
        self.emit(Op::Pointwise(Pointwise::CompareInts(Comparison::LESS, true)), &[index, args[1]], &[goes_on]);
        self.emit(Op::JumpUnless(end), &[goes_on], &[]);
        self.region(body, &variables, Exit { slots: results, otherwise: None }, names)?;
        self.emit(Op::Pointwise(Pointwise::Int(IntOp::Add)), &[index, args[2]], &[index]);
        self.emit(Op::Jump(start), &[], &[]);
        self.emit(Op::Label(end), &[], &[]);
        Ok(())
    }

    /// The region of a reduction, a scan or a map.
    fn function(&mut self, body: &[Block<'a>], names: &mut Names<'a>) -> Result<Region> {
        let (entry, end, parameters) = (self.label(), self.label(), self.parameters(body.first())?);
        let count = body.last().and_then(|block| block.operations.last()).map_or(0, |last| last.operands.len());
        // They are only copied to and from, so their type does not matter.
        let results: Vec<Slot> = (0..count).map(|_| self.slot(Type::scalar(Element::Int(64)))).collect();
        self.emit(Op::Jump(end), &[], &[]);
        self.emit(Op::Label(entry), &[], &[]);
        let first = self.kernel.instructions.len();
        self.region(body, &parameters, Exit { slots: &results, otherwise: None }, names)?;
        let takes_blocks = |own: &Instruction| {
            matches!(own.op, Op::Pointwise(_) | Op::Copy | Op::Constant(_) | Op::Label(_) | Op::Jump(_))
                && own.results.iter().all(|&slot| self.kernel.types[slot].shape.is_empty())
        };
        let has_branches = !self.kernel.instructions[first..].iter().all(takes_blocks);
        self.emit(Op::Return, &[], &[]);
        self.emit(Op::Label(end), &[], &[]);
        Ok(Region { entry, parameters, results, has_branches })
    }

    fn plain(&mut self, op: &Operation, args: &[Slot], results: &[Slot]) -> Result<()> {
        let types = |slots: &[Slot]| slots.iter().map(|&slot| &self.kernel.types[slot]).collect::<Vec<_>>();
        match select::plain(op, &types(args), &types(results)).ok_or_else(|| self.malformed(op.name))? {
            Selected::Nothing => {}
            Selected::One(own) => self.emit(own, args, results),
            Selected::ThroughWindow { locate, access, value } => {
                let block = self.kernel.types[value.map_or_else(|| results[0], |nth| args[nth])].clone();
                let block = Type { is_window: false, ..block };
                let [pointers, mask, outside, loaded] =
                    [Element::Pointer(block.element.size()), Element::Int(1), block.element, block.element]
                        .map(|element| self.slot(Type { element, ..block.clone() }));
                let place: Vec<Slot> = (0..args.len()).filter(|&nth| Some(nth) != value).map(|nth| args[nth]).collect();
                self.emit(locate, &place, &[pointers, mask, outside]);
                if let Some(nth) = value {
                    self.emit(access, &[pointers, args[nth], mask], &[]);
                } else {
                    self.emit(access, &[pointers, mask, outside], &[loaded]);
                    self.emit(Op::Loaded, &[args[0], loaded], results);
                }
            }
        }
        Ok(())
    }
}
