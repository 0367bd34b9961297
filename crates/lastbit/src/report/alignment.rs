//! For `explain` on Paddle lines: a row for each operator and dtype, with what the first implementation must change
//! to get another's bits.

use std::collections::BTreeMap;
use std::fmt::Write;

use indexmap::IndexMap;
use lastbit_core::explain::{A_MATCH, percent};

use super::escaping::escaped;
use super::{plural, printable};
use crate::record::{Count, EqualBits, Outcomes, Record, Status};

const HEADINGS: [&str; 6] = ["Operator", "Dtype", "Lines", "Forward", "Gradient", "Result"];

/// Two ways to round may agree by chance on fewer elements.
const FEW_ELEMENTS: usize = 256;

/// What became of a line, in the order that a row lists them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Wrong,
    Changes,
    SignOfZeros,
    NoPlan,
    Composed,
    Same,
    NotCompared,
}

/// The lines of a row that fared alike. The one with the most elements speaks for them.
#[derive(Default)]
struct Group {
    lines: usize,
    line: usize,
    elements: usize,
    result: String,
    changes: Vec<String>,
}

#[derive(Default)]
struct Row {
    lines: usize,
    bits: EqualBits,
    groups: BTreeMap<Kind, Group>,
}

/// By operator and dtype.
type Table = BTreeMap<(String, String), Row>;

#[derive(Default)]
pub struct Alignment {
    /// By the two implementations.
    tables: IndexMap<(String, String), Table>,
    /// Only `explain` compares bits in this way.
    is_asked_for: bool,
}

fn first_line(text: &str) -> String {
    console::truncate_str(text.lines().next().unwrap_or_default(), 130, "...").into()
}

fn bits_of(other: &Outcomes) -> Option<EqualBits> {
    other.plan.as_ref()?.equal_bits
}

/// With the changes, if there are any.
fn result_of(sides: [(&String, &Outcomes); 2]) -> (Kind, String, Vec<String>) {
    let Some(bits) = bits_of(sides[1].1) else {
        let lacks_result = sides.iter().find(|side| side.1.status != Status::Done || side.1.no_reference);
        let (name, own) = lacks_result.unwrap_or(&sides[0]);
        let result = format!("not compared ({name} {}: {})", own.label(), first_line(&own.reason));
        return (Kind::NotCompared, result, Vec::new());
    };
    if let Some((name, _)) = sides.iter().find(|side| side.1.label() == "wrong") {
        return (Kind::Wrong, format!("{name} is wrong"), Vec::new());
    }
    if bits.composed {
        return (Kind::Composed, "compared only with a formula of several PyTorch operators".into(), Vec::new());
    }
    if bits.forward.equal + bits.gradient.equal == bits.elements() {
        return (Kind::Same, "same bits".into(), Vec::new());
    }
    if !bits.values_differ {
        return (Kind::SignOfZeros, "must change only the sign of zeros".into(), Vec::new());
    }
    let matched = |own: &Outcomes| own.plan.as_ref().map_or(0.0, |plan| plan.matched);
    let unmatched: Vec<&str> = sides.iter().filter(|side| matched(side.1) < A_MATCH).map(|side| &side.0[..]).collect();
    let changes = sides[1].1.plan.as_ref().and_then(|plan| plan.differences.clone()).unwrap_or_default();
    match (unmatched.is_empty(), changes.is_empty()) {
        (false, _) => (Kind::NoPlan, format!("no plan matches {}", unmatched.join(" or ")), Vec::new()),
        (true, true) => (Kind::NoPlan, "no plan shows the difference".into(), Vec::new()),
        (true, false) => (Kind::Changes, "must change".into(), changes),
    }
}

fn share(count: Count) -> String {
    match count.elements {
        0 => "-".into(),
        elements => format!("{}%", percent(count.equal as f64 / elements as f64)),
    }
}

impl Row {
    fn is_same(&self) -> bool {
        self.groups.keys().eq([&Kind::Same]) && self.bits.elements() > 0
    }

    fn results(&self) -> Vec<String> {
        let mut results = Vec::new();
        for (&kind, group) in &self.groups {
            let mut result = group.result.clone();
            if self.groups.len() > 1 {
                result += &format!(" on {}", plural(group.lines, "line"));
            }
            if kind != Kind::Same {
                result += &format!("{} line {}", if group.lines > 1 { ", such as" } else { ", see" }, group.line);
            }
            if matches!(kind, Kind::Same | Kind::Changes | Kind::SignOfZeros) && self.bits.elements() < FEW_ELEMENTS {
                result += &format!(", but of only {}", plural(self.bits.elements(), "element"));
            }
            results.push(result);
            results.extend(group.changes.iter().flat_map(|change| change.lines()).map(|line| format!("  {line}")));
        }
        results
    }
}

/// A table's title, and each row's cells before the result, with the lines of its result.
type Rendered = (String, Vec<([String; 5], Vec<String>)>);

impl Alignment {
    pub fn add(&mut self, record: &Record) {
        let Some((operator, _)) = record.call.strip_prefix("paddle.").and_then(|call| call.split_once('(')) else {
            return;
        };
        let Some(first) = record.impls.first() else { return };
        for other in record.impls.iter().skip(1) {
            let table = self.tables.entry((first.0.clone(), other.0.clone())).or_default();
            let row = table.entry((operator.into(), record.dtype.clone())).or_default();
            self.is_asked_for |= bits_of(other.1).is_some();
            let (bits, (kind, result, changes)) = (bits_of(other.1).unwrap_or_default(), result_of([first, other]));
            row.lines += 1;
            row.bits.forward += bits.forward;
            row.bits.gradient += bits.gradient;
            let group = row.groups.entry(kind).or_default();
            if group.lines == 0 || bits.elements() > group.elements {
                *group = Group { line: record.case_idx, elements: bits.elements(), result, changes, ..*group };
            }
            group.lines += 1;
        }
    }

    fn rendered(&self) -> impl Iterator<Item = Rendered> {
        self.tables.iter().filter(|_| self.is_asked_for).map(|((first, other), table)| {
            let mut rows: Vec<_> = table.iter().collect();
            rows.sort_by_key(|(_, row)| (!row.is_same(), row.groups.keys().next()));
            let same = rows.iter().filter(|(_, row)| row.is_same()).count();
            let title = format!("{first} has the bits of {other} in {same} of {}.", plural(rows.len(), "row"));
            let cells = |((operator, dtype), row): (&(String, String), &Row)| {
                let (forward, gradient) = (share(row.bits.forward), share(row.bits.gradient));
                ([operator.clone(), dtype.clone(), row.lines.to_string(), forward, gradient], row.results())
            };
            (title + " Forward and Gradient are the shares of equal bits.", rows.into_iter().map(cells).collect())
        })
    }

    /// For a terminal. Empty unless some line's bits were compared.
    pub fn text(&self) -> String {
        let mut text = String::new();
        for (title, mut rows) in self.rendered() {
            rows.insert(0, (std::array::from_fn(|nth| HEADINGS[nth].into()), vec![HEADINGS[5].into()]));
            let width = |nth: usize| rows.iter().map(|row| row.0[nth].chars().count()).max().unwrap_or(0);
            let [a, b, c, d, e] = std::array::from_fn(width);
            let _ = writeln!(text, "\n{title}\n");
            for ([operator, dtype, lines, forward, gradient], results) in &rows {
                // Changes are long, so what follows a row's first result begins at the left.
                let results = results.join("\n    ");
                let _ =
                    writeln!(text, "{operator:a$}  {dtype:b$}  {lines:>c$}  {forward:>d$}  {gradient:>e$}  {results}");
            }
        }
        printable(&text)
    }

    pub fn markdown(&self) -> String {
        let mut text = String::new();
        for (title, rows) in self.rendered() {
            let _ = writeln!(text, "{}\n\n| {} |", escaped(&title), HEADINGS.join(" | "));
            text += "| --- | --- | ---: | ---: | ---: | --- |\n";
            for (cells, results) in rows {
                let results: Vec<String> = results.iter().map(|line| escaped(line.trim_start())).collect();
                let _ =
                    writeln!(text, "| {} | {} |", cells.map(|cell| escaped(&cell)).join(" | "), results.join("<br>"));
            }
            text.push('\n');
        }
        text
    }
}
