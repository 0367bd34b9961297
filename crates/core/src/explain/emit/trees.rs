//! A sum that follows trees, as nested loops in any language. Each level of the tree has a total of its own.

use super::Language::{C, Cuda, Torch, Triton};
use super::Source;
use super::spelling::{Spelling, operand};
use crate::formula::Map;
use crate::plan::tree::{Run, Tree, Trees};
use crate::plan::welford::{Calculator, State, Welford};
use crate::{Format, Result};

impl Calculator for Spelling<'_> {
    type Value = String;

    fn constant(&self, value: f64) -> String {
        Spelling::constant(*self, value)
    }

    fn apply(&self, map: Map, a: &String, b: &String) -> String {
        self.call(map, &[a.clone(), b.clone()]).expect("every language has the four basic operations")
    }

    fn fused(&self, a: &String, b: &String, c: &String) -> String {
        format!("{}({a}, {b}, {c})", if matches!(self.language, C | Cuda) { "fmaf" } else { "fma" })
    }
}

struct Writer<'a, 'b> {
    spelling: Spelling<'a>,
    /// The reduction's value.
    nth: usize,
    welford: Option<Welford>,
    out: &'b mut Source,
}

fn total(depth: usize) -> String {
    format!("total_{depth}")
}

fn state(depth: usize) -> State<String> {
    ["count", "mean", "squares"].map(|part| format!("total_{depth}_{part}"))
}

impl Writer<'_, '_> {
    fn is_c(&self) -> bool {
        matches!(self.spelling.language, C | Cuda)
    }

    fn kept(&self) -> Format {
        self.spelling.program.reduction(self.nth, 1).0.accumulator.max(self.spelling.program.plan.working)
    }

    fn assign(&mut self, name: &str, value: &str) {
        self.out.line(format!("{name} = {value}{}", if self.is_c() { ";" } else { "" }));
    }

    fn declare(&mut self, name: &str, value: &str) {
        let kind = if self.is_c() { self.spelling.type_name(self.kept()) + " " } else { String::new() };
        self.assign(&format!("{kind}{name}"), value);
    }

    fn zero(&self) -> String {
        let zero = self.spelling.constant(0.0);
        if self.kept() > self.spelling.program.plan.working { self.spelling.cast(&zero, self.kept()) } else { zero }
    }

    /// Each part of a state is computed from the old parts that come before it, so the last is assigned first.
    fn advance(&mut self, depth: usize, next: &State<String>) {
        state(depth).iter().zip(next).rev().for_each(|(name, value)| self.assign(name, value));
    }

    fn add_term(&mut self, col: &str, depth: usize) -> Result<()> {
        let (spelling, terms) = (self.spelling, self.spelling.program.fold(self.nth).1);
        match spelling.language {
            Torch => self.out.line(format!("col = {col}")),
            Triton => self.out.lines(vec![
                format!("col = {col} + tl.arange(0, 1)"),
                format!("i, inside = {}, col < COLUMNS", spelling.element()),
            ]),
            C | Cuda => self.out.line(format!("long long col = {col}, i = {};", spelling.element())),
        }
        let term = match spelling.language {
            Torch => "terms[:, col : col + 1]".into(),
            _ => {
                self.out.lines(spelling.along_row([terms])?);
                spelling.term(terms)?
            }
        };
        match self.welford {
            Some(welford) => self.advance(depth, &welford.style(depth).update(&spelling, &state(depth), &term)),
            None if spelling.language == Torch => {
                let sum = spelling.cast(&format!("{} + {term}", total(depth)), self.kept());
                self.assign(
                    &total(depth),
                    &spelling.rounded(&sum, spelling.program.reduction(self.nth, 1).0.accumulator),
                );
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
        match (self.is_c(), count) {
            (true, 1) => self.out.open("{"),
            (true, _) => self.out.open(format!("for (long long {counter} = 0; {counter} < {count}; {counter}++) {{")),
            (false, 1) => {}
            (false, _) => self.out.open(format!("for {counter} in range({count}):")),
        }
        match (&run.of, self.welford) {
            (None, _) => self.add_term(format!("{first}{strides}").trim_start_matches("0 + "), depth)?,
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
        if self.is_c() || count > 1 {
            self.out.close(self.is_c().then_some("}"));
        }
        Ok(())
    }

    fn chain(&mut self, tree: &Tree, origin: (usize, &str), depth: usize) -> Result<()> {
        let names = if self.welford.is_some() { state(depth).to_vec() } else { vec![total(depth)] };
        names.iter().for_each(|name| self.declare(name, &self.zero()));
        tree.0.iter().try_for_each(|run| self.run(run, origin, depth))
    }

    /// Whether the row has tree `nth`.
    fn has_tree(&self, trees: &Trees, nth: usize) -> String {
        let (row, (both, either)) =
            (format!("row % {}", trees.period()), if self.is_c() { ("&&", " || ") } else { ("&", " | ") });
        let within =
            |range: std::ops::Range<usize>| format!("(({row} >= {}) {both} ({row} < {}))", range.start, range.end);
        trees.ranges(nth).map(within).collect::<Vec<_>>().join(either)
    }
}

/// Writes the lines of reduction `nth`, and returns the name of its result. In PyTorch the terms are in `terms`.
pub(super) fn reduction(spelling: Spelling, nth: usize, trees: &Trees, out: &mut Source) -> Result<String> {
    let (welford, result) = (spelling.program.values[nth].step.welford, format!("total_of_{}", spelling.term(nth)?));
    let mut writer = Writer { spelling, nth, welford, out };
    let own = welford.map_or(total(0), |welford| state(0)[welford.moment as usize].clone());
    writer.out.line(format!("{} {}", if writer.is_c() { "//" } else { "#" }, spelling.about(nth)?));
    writer.declare(&result, &writer.zero());
    if spelling.language == Torch && trees.trees.len() > 1 {
        writer.out.line("row = torch.arange(ROWS, device=terms.device).reshape(ROWS, 1)");
    }
    for (which, tree) in trees.trees.iter().enumerate().filter(|&(which, _)| trees.ranges(which).next().is_some()) {
        let condition = (trees.trees.len() > 1).then(|| writer.has_tree(trees, which));
        if writer.is_c() {
            writer.out.open(condition.as_ref().map_or("{".into(), |condition| format!("if ({condition}) {{")));
        }
        writer.chain(tree, (0, ""), 0)?;
        let module = if spelling.language == Torch { "torch" } else { "tl" };
        let chosen = condition
            .filter(|_| !writer.is_c())
            .map(|condition| format!("{module}.where({condition}, {own}, {result})"));
        writer.assign(&result, chosen.as_ref().unwrap_or(&own));
        if writer.is_c() {
            writer.out.close(Some("}"));
        }
    }
    Ok(result)
}
