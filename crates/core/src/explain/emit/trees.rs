//! A sum that follows trees, as nested loops in any language. Each level of the tree has a total of its own.

use super::Language::Triton;
use super::Source;
use super::program::Kind;
use super::spelling::{Spelling, operand};
use crate::Result;
use crate::formula::Map;
use crate::plan::tree::{Run, Tree, Trees};
use crate::plan::welford::{Calculator, State, Welford};

impl Calculator for Spelling<'_> {
    type Value = String;

    fn constant(&self, value: f64) -> String {
        Spelling::constant(*self, value)
    }

    fn apply(&self, map: Map, a: &String, b: &String) -> String {
        self.call(map, &[a.clone(), b.clone()]).expect("every language has the four basic operations")
    }

    fn fused(&self, a: &String, b: &String, c: &String) -> String {
        format!("{}({a}, {b}, {c})", self.fma_name())
    }
}

struct Writer<'a, 'b> {
    spelling: Spelling<'a>,
    /// The reduction's value.
    nth: usize,
    welford: Option<Welford>,
    is_compensated: bool,
    out: &'b mut Source,
}

/// The rounding errors of a compensated sum.
const ERROR: &str = "total_error";

fn total(depth: usize) -> String {
    format!("total_{depth}")
}

fn state(depth: usize) -> State<String> {
    ["count", "mean", "squares"].map(|part| format!("total_{depth}_{part}"))
}

impl Writer<'_, '_> {
    fn is_c(&self) -> bool {
        self.spelling.language.is_c()
    }

    fn assign(&mut self, name: &str, value: &str) {
        self.out.line(format!("{name} = {value}{}", if self.is_c() { ";" } else { "" }));
    }

    fn declare(&mut self, name: &str, value: &str) {
        let kind =
            if self.is_c() { self.spelling.type_name(self.spelling.kept(self.nth)) + " " } else { String::new() };
        self.assign(&format!("{kind}{name}"), value);
    }

    fn zero(&self) -> String {
        if self.is_c() { self.spelling.literal(0.0) } else { self.spelling.filled_block(1, 0.0, self.nth) }
    }

    /// Each part of a state is computed from the old parts that come before it, so the last is assigned first.
    fn advance(&mut self, depth: usize, next: &State<String>) {
        state(depth).iter().zip(next).rev().for_each(|(name, value)| self.assign(name, value));
    }

    fn add_term(&mut self, col: &str, depth: usize, is_rounded: bool) -> Result<()> {
        let (spelling, term) = (self.spelling, self.spelling.stage.fold(self.nth).1);
        self.out.line(match self.is_c() {
            true => format!("long long col = {col};"),
            false => format!("col = {col} + {}", spelling.lanes(1)),
        });
        self.out.lines(spelling.along_row([term])?);
        if self.is_compensated {
            self.assign(ERROR, &format!("{ERROR} + rounding_error({}, {})", total(depth), spelling.term(term)?));
        }
        match self.welford {
            Some(own) => self.advance(depth, &own.style(depth).update(&spelling, &state(depth), &spelling.term(term)?)),
            None if is_rounded => {
                self.assign(&total(depth), &spelling.joined(self.nth, &total(depth), &spelling.term(term)?)?)
            }
            None => self.assign(&total(depth), &spelling.with_term(self.nth, &total(depth))?),
        }
        Ok(())
    }

    /// `origin` is a number, and the strides of the loops around.
    fn run(&mut self, run: &Run, (first, strides): (usize, &str), depth: usize) -> Result<()> {
        let (counter, count, first) = (format!("step_{depth}"), run.count, first.wrapping_add(run.at));
        let strides = match (count, run.step) {
            (1, _) => strides.into(),
            (_, 1) => format!("{strides} + {counter}"),
            (_, step) => format!("{strides} + {counter} * {}", operand(&step.to_string())),
        };
        // In Triton a variable keeps its shape until its loop ends, so a single step has a loop too.
        let has_block = self.is_c() || count > 1 || self.spelling.language == Triton;
        match (self.is_c(), count) {
            (true, 1) => self.out.open("{"),
            (true, _) => self.out.open(format!("for (long long {counter} = 0; {counter} < {count}; {counter}++) {{")),
            (false, _) if !has_block => {}
            (false, _) => self.out.open(format!("for {counter} in range({count}):")),
        }
        // A sum of one term only rounds that term, as plain arithmetic does anyway.
        let is_plain =
            self.welford.is_none() && self.spelling.reduction(self.nth, 1).0.accumulator == self.spelling.working();
        let is_lone = |tree: &&Tree| is_plain && matches!(tree.0[..], [Run { at: 0, count: 1, of: None, .. }]);
        match (run.of.as_ref().filter(|tree| !is_lone(tree)), self.welford) {
            (None, _) => {
                self.add_term(format!("{first}{strides}").trim_start_matches("0 + "), depth, run.of.is_some())?
            }
            (Some(inner), welford) => {
                self.chain(inner, (first, &strides), depth + 1)?;
                match welford {
                    Some(welford) => self
                        .advance(depth, &welford.style(depth).merge(&self.spelling, &state(depth), &state(depth + 1))),
                    None => {
                        self.assign(&total(depth), &self.spelling.joined(self.nth, &total(depth), &total(depth + 1))?)
                    }
                }
            }
        }
        if has_block {
            self.out.close(self.is_c().then_some("}"));
        }
        Ok(())
    }

    fn chain(&mut self, tree: &Tree, origin: (usize, &str), depth: usize) -> Result<()> {
        let names = if self.welford.is_some() { state(depth).to_vec() } else { vec![total(depth)] };
        let start = match self.spelling.bias(self.nth)?.filter(|_| depth == 0) {
            Some(bias) if self.is_c() => bias,
            Some(bias) => {
                format!("{}.broadcast_to({bias}, [{}, 1])", self.spelling.language.module(), self.spelling.block_rows())
            }
            None => self.zero(),
        };
        names.iter().for_each(|name| self.declare(name, &start));
        tree.0.iter().try_for_each(|run| self.run(run, origin, depth))
    }

    /// Whether the row has tree `nth`.
    fn has_tree(&self, trees: &Trees, nth: usize) -> Result<String> {
        let result = operand(&self.spelling.term(self.spelling.stage.values[self.nth].args[1])?);
        let (at, (both, either)) =
            (format!("{result} % {}", trees.period()), if self.is_c() { ("&&", " || ") } else { ("&", " | ") });
        let within =
            |range: std::ops::Range<usize>| format!("(({at} >= {}) {both} ({at} < {}))", range.start, range.end);
        Ok(trees.ranges(nth).map(within).collect::<Vec<_>>().join(either))
    }
}

/// Writes the lines of reduction `nth`, and returns the name of its result.
pub(super) fn reduction(spelling: Spelling, nth: usize, trees: &Trees, out: &mut Source) -> Result<String> {
    let (value, result) = (&spelling.stage.values[nth], format!("total_of_{}", spelling.term(nth)?));
    let (welford, is_compensated) =
        (value.step.welford, matches!(value.kind, Kind::Reduce { is_compensated: true, .. }));
    let mut writer = Writer { spelling, nth, welford, is_compensated, out };
    let own = match welford {
        Some(welford) => state(0)[welford.moment as usize].clone(),
        // An infinite total has an error of NaN.
        None if is_compensated => {
            spelling.call(Map::Where, &[format!("{ERROR} != {ERROR}"), total(0), format!("{} + {ERROR}", total(0))])?
        }
        None => total(0),
    };
    writer.out.line(format!("{} {}", if writer.is_c() { "//" } else { "#" }, spelling.about(nth)?));
    // A result at a fixed position has one tree.
    let fixed = match &spelling.stage.values[value.args[1]].kind {
        Kind::Index(index) if index.digits.is_empty() => Some(index.offset as usize % trees.period()),
        _ => None,
    };
    let is_choice = trees.trees.len() > 1 && fixed.is_none();
    if writer.is_c() || is_choice {
        writer.declare(&result, &writer.zero());
    }
    let is_used = |which: usize| trees.ranges(which).any(|range| fixed.is_none_or(|at| range.contains(&at)));
    for (which, tree) in trees.trees.iter().enumerate().filter(|&(which, _)| is_used(which)) {
        let condition = is_choice.then(|| writer.has_tree(trees, which)).transpose()?;
        if writer.is_c() {
            writer.out.open(condition.as_ref().map_or("{".into(), |condition| format!("if ({condition}) {{")));
        }
        if is_compensated {
            writer.declare(ERROR, &writer.zero());
        }
        writer.chain(tree, (0, ""), 0)?;
        match condition.filter(|_| !writer.is_c()) {
            Some(condition) => {
                writer.assign(&result, &spelling.call(Map::Where, &[condition, own.clone(), result.clone()])?)
            }
            None => writer.assign(&result, &own),
        }
        if writer.is_c() {
            writer.out.close(Some("}"));
        }
    }
    Ok(result)
}
