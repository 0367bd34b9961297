//! Expressions in each language.

use super::Language::{self, C, Cuda, Torch, Triton};
use super::program::{Buffer, Kind, Program};
use crate::explain::words::clauses;
use crate::formula::{Accuracy, Map};
use crate::tensor::layout::Layout;
use crate::{Error, Format, Result};

/// Functions in C, Triton and PyTorch: `A`, `B` and `C` stand for arguments, and `F` for C's float suffix.
/// Library functions take and give float64; those without a row here go by their own names.
const FUNCTIONS: [(Map, [&str; 3]); 28] = [
    (Map::Add, ["A + B"; 3]),
    (Map::Sub, ["A - B"; 3]),
    (Map::Mul, ["A * B"; 3]),
    (Map::Square, ["A * A"; 3]),
    (Map::Neg, ["-A", "A * -1.0", "-A"]),
    (Map::Cast, ["A"; 3]),
    (Map::Div, ["A / B", "tl.div_rn(A, B)", "A / B"]),
    (Map::Reciprocal, ["1 / A", "tl.div_rn(tl.full([1], 1.0, A.dtype), A)", "1 / A"]),
    (Map::Sqrt, ["sqrtF(A)", "tl.sqrt_rn(A)", "A.double().sqrt().to(A.dtype)"]),
    (Map::Abs, ["fabsF(A)", "tl.abs(A)", "A.abs()"]),
    (Map::Floor, ["floorF(A)", "tl.floor(A)", "A.floor()"]),
    (Map::Ceil, ["ceilF(A)", "tl.ceil(A)", "A.ceil()"]),
    (Map::Trunc, ["truncF(A)", "tl.where(A < 0, tl.ceil(A), tl.floor(A))", "A.trunc()"]),
    (Map::Round, ["rintF(A)", "", "A.round()"]),
    (Map::Fmod, ["fmodF(A, B)", "", "A.fmod(B)"]),
    (Map::Atan2, ["atan2(A, B)", "", "A.atan2(B)"]),
    (Map::Less, ["A < B"; 3]),
    (Map::LessEqual, ["A <= B"; 3]),
    (Map::Equal, ["A == B"; 3]),
    (Map::IsNan, ["A != A"; 3]),
    (Map::Sign, ["(A > 0) - (A < 0)", "(A > 0).to(tl.int32) - (A < 0).to(tl.int32)", "(A > 0).int() - (A < 0).int()"]),
    (Map::Where, ["A ? B : C", "tl.where(A, B, C)", "torch.where(A, B, C)"]),
    (
        Map::Max,
        ["A >= B || A != A ? A : B", "tl.where((A >= B) | (A != A), A, B)", "torch.where((A >= B) | (A != A), A, B)"],
    ),
    (
        Map::Min,
        ["A <= B || A != A ? A : B", "tl.where((A <= B) | (A != A), A, B)", "torch.where((A <= B) | (A != A), A, B)"],
    ),
    (Map::Rsqrt, ["1 / sqrt(A)", "1 / tl.sqrt(A)", "1 / A.sqrt()"]),
    (Map::Pow, ["pow(A, B)", "pow_wide(A, B)", "A.pow(B)"]),
    (Map::Tanh, ["tanh(A)", "tanh_wide(A)", "A.tanh()"]),
    (Map::Log1p, ["log1p(A)", "log1p_wide(A)", "A.log1p()"]),
];

const IN_TRITON: [Map; 7] = [Map::Exp, Map::Exp2, Map::Log, Map::Log2, Map::Erf, Map::Sin, Map::Cos];

/// An expression that can be an operand: itself, or in brackets.
pub(super) fn operand(text: &str) -> String {
    let mut depth = 0;
    let is_loose = |letter: char| {
        depth += i32::from("([".contains(letter)) - i32::from(")]".contains(letter));
        depth == 0 && letter == ' '
    };
    if text.starts_with('-') || text.chars().any(is_loose) { format!("({text})") } else { text.into() }
}

fn filled(template: &str, args: &[String], suffix: &str) -> String {
    let letters: Vec<char> = format!(" {template}  ").chars().collect();
    let spell = |near: &[char]| match near[1] {
        'F' => suffix.into(),
        letter @ 'A'..='C' => {
            let (arg, is_alone) =
                (&args[letter as usize - 'A' as usize], "( ".contains(near[0]) && ",)".contains(near[2]));
            if (is_alone && near[2] == ',') || (near[0], near[2]) == ('(', ')') { arg.clone() } else { operand(arg) }
        }
        letter => letter.into(),
    };
    letters.windows(3).map(spell).collect::<String>().trim_end().into()
}

#[derive(Clone, Copy)]
pub(super) struct Spelling<'a> {
    pub program: &'a Program<'a>,
    pub language: Language,
}

impl Spelling<'_> {
    fn working(self) -> Format {
        self.program.plan.working
    }

    pub fn type_name(self, format: Format) -> String {
        let (c, cuda) = match format {
            Format::Float64 => ("double", "double"),
            Format::Float16 => ("_Float16", "__half"),
            Format::BFloat16 => ("uint16_t", "__nv_bfloat16"),
            _ => ("float", "float"),
        };
        match self.language {
            C => c.into(),
            Cuda => cuda.into(),
            Triton => format!("tl.{format}"),
            Torch => format!("torch.{format}"),
        }
    }

    /// A conversion to float32 or float64.
    pub fn cast(self, text: &str, format: Format) -> String {
        match self.language {
            C | Cuda => format!("({}){}", self.type_name(format), operand(text)),
            Triton => format!("{}.to(tl.{format})", operand(text)),
            Torch => format!("{}.{}()", operand(text), if format == Format::Float64 { "double" } else { "float" }),
        }
    }

    /// `text` is in the working format, and so is the result.
    pub fn rounded(self, text: &str, format: Format) -> String {
        match format {
            _ if format >= self.working() => text.into(),
            Format::Float32 => self.cast(&self.cast(text, format), self.working()),
            _ => format!("round_{format}({text})"),
        }
    }

    pub fn literal(self, value: f64) -> String {
        let is_single = self.working() == Format::Float32;
        match self.language {
            C | Cuda if value.is_nan() => "NAN".into(),
            C | Cuda if value.is_infinite() => if value < 0.0 { "-INFINITY" } else { "INFINITY" }.into(),
            _ if !value.is_finite() => format!("float(\"{value}\")"),
            C | Cuda if is_single => format!("{:?}f", value as f32),
            _ if is_single => format!("{:?}", value as f32),
            _ => format!("{value:?}"),
        }
    }

    /// A constant with the working type, where a plain number would take another path.
    pub fn constant(self, value: f64) -> String {
        match self.language {
            C | Cuda => self.literal(value),
            Triton => format!("tl.full([1], {}, tl.{})", self.literal(value), self.working()),
            Torch => format!("constant({})", self.literal(value)),
        }
    }

    pub fn term(self, value: usize) -> Result<String> {
        self.program.values[value].name.clone().map_or_else(|| self.definition(value, ""), Ok)
    }

    /// The position that a layout gives to element `i`, which is in `row` and `col`.
    pub fn position(self, layout: &Layout) -> String {
        let program = self.program;
        let simple = [(program.by_row(), "row"), (program.in_order(), "i"), (program.by_column(), "col")];
        if let Some((_, name)) = simple.iter().find(|(known, _)| known == layout) {
            return (*name).into();
        }
        let (mut parts, mut span) = (vec![layout.position(0).to_string()], 1);
        let (index, divide) =
            (if program.columns() == 1 { "row" } else { "i" }, if self.language == Triton { "//" } else { "/" });
        for &(size, stride) in layout.axes() {
            let outer = if span == 1 { index.into() } else { format!("{index} {divide} {span}") };
            let scaled = if stride == 1 { String::new() } else { format!(" * {stride}") };
            parts.extend((stride != 0).then(|| format!("{outer} % {size}{scaled}")));
            span *= size;
        }
        parts[usize::from(parts[0] == "0" && parts.len() > 1)..].join(" + ")
    }

    /// The position of the element in `row` and `col`.
    pub fn element(self) -> String {
        let divide = if self.language == Triton { "//" } else { "/" };
        match self.program.table[2] {
            1 => "row * COLUMNS + col".into(),
            inner => format!("(row {divide} {inner} * COLUMNS + col) * {inner} + row % {inner}"),
        }
    }

    fn load(self, buffer: &Buffer, layout: &Layout, per_row: bool) -> String {
        let (name, at, format) = (&buffer.name, self.position(layout), buffer.dtype.format());
        let stored = match self.language {
            C if format == Some(Format::BFloat16) => return format!("from_bfloat16({name}[{at}])"),
            C | Cuda => format!("{name}[{at}]"),
            Triton if per_row && self.program.columns() > 1 => format!("tl.load({name} + {at})"),
            Triton if at.parse::<usize>().is_ok() => format!("tl.load({name} + {at})"),
            Triton => format!("tl.load({name} + {at}, inside)"),
            Torch => super::torch::as_table(self.program, name, layout),
        };
        if format == Some(self.working()) { stored } else { self.cast(&stored, self.working()) }
    }

    /// `a * b + addend` with one rounding, if `product` is fused; `signs` go before the product and the addend.
    fn fused(self, product: usize, addend: &str, signs: [&str; 2]) -> Result<Option<String>> {
        let value = &self.program.values[product];
        let (Kind::Map(_, factors), true) = (&value.kind, value.step.fused) else { return Ok(None) };
        let signed =
            |sign: &str, text: &str| if sign.is_empty() { text.into() } else { format!("{sign}{}", operand(text)) };
        let (a, b) = (signed(signs[0], &self.term(factors[0])?), self.term(factors[factors.len() - 1])?);
        let name = if matches!(self.language, C | Cuda) { "fmaf" } else { "fma" };
        Ok(Some(format!("{name}({a}, {b}, {})", signed(signs[1], addend))))
    }

    /// A function of the arguments, before any rounding beyond the working format's.
    pub fn call(self, map: Map, args: &[String]) -> Result<String> {
        let (working, name) = (self.working(), map.name());
        let is_single = working == Format::Float32;
        let column = [0, 0, 1, 2][self.language as usize];
        let is_library = map.accuracy() == Accuracy::Library;
        let template = match (self.language, map) {
            // These are never contracted into a fused multiply-add.
            (Cuda, Map::Mul) => if is_single { "__fmul_rn(A, B)" } else { "__dmul_rn(A, B)" }.into(),
            (Cuda, Map::Square) => if is_single { "__fmul_rn(A, A)" } else { "__dmul_rn(A, A)" }.into(),
            (Triton, Map::Div) if !is_single => "A / B".into(),
            (Triton, Map::Reciprocal) if !is_single => "1 / A".into(),
            (Triton, Map::Sqrt) if !is_single => "tl.sqrt(A)".into(),
            _ if let Some(row) = FUNCTIONS.iter().find(|row| row.0 == map && !row.1[column].is_empty()) => {
                row.1[column].into()
            }
            (C | Cuda, _) if is_library && map.arity() == 1 => format!("{name}(A)"),
            (Triton, _) if IN_TRITON.contains(&map) => format!("tl.{name}(A)"),
            (Torch, _) if is_library && map.arity() == 1 => format!("A.{name}()"),
            _ => return Err(Error::Invalid(format!("there is no spelling of {name} in {:?}", self.language))),
        };
        let goes_wide = is_library && is_single;
        let wide = |arg: &String| if goes_wide { self.cast(arg, Format::Float64) } else { arg.clone() };
        let text = filled(&template, &args.iter().map(wide).collect::<Vec<_>>(), if is_single { "f" } else { "" });
        Ok(if goes_wide || map == Map::Sign || is_test(map) { self.cast(&text, working) } else { text })
    }

    fn condition(self, value: usize) -> Result<String> {
        match &self.program.values[value] {
            super::program::Value { kind: Kind::Map(map, args), name: None, .. } if is_test(*map) => {
                let template = FUNCTIONS.iter().find(|row| row.0 == *map).map_or("", |row| row.1[0]);
                Ok(filled(template, &self.arguments(*map, args)?, ""))
            }
            _ => Ok(format!("{} != 0", operand(&self.term(value)?))),
        }
    }

    fn arguments(self, map: Map, args: &[usize]) -> Result<Vec<String>> {
        let constant =
            |arg: usize| if let Kind::Constant(value) = self.program.values[arg].kind { Some(value) } else { None };
        let takes_numbers = (matches!(map, Map::Add | Map::Sub | Map::Mul) || is_test(map))
            && args.iter().any(|&arg| constant(arg).is_none())
            && (self.language, self.working()) != (Triton, Format::Float64);
        let spell = |(nth, &arg): (usize, &usize)| match constant(arg) {
            _ if map == Map::Where && nth == 0 => self.condition(arg),
            Some(value) if takes_numbers => Ok(self.literal(value)),
            _ => self.term(arg),
        };
        args.iter().enumerate().map(spell).collect()
    }

    /// A value's expression. A reduction's result is read from `total`.
    fn definition(self, nth: usize, total: &str) -> Result<String> {
        let value = &self.program.values[nth];
        let text = match &value.kind {
            Kind::Constant(constant) => return Ok(self.constant(*constant)),
            Kind::Load(input, layout) => self.load(&self.program.inputs[*input], layout, value.per_row),
            Kind::Map(map @ (Map::Add | Map::Sub), args)
                if args.iter().any(|&arg| self.program.values[arg].step.fused) =>
            {
                let minus = if *map == Map::Sub { "-" } else { "" };
                let first = self.fused(args[0], &self.term(args[1])?, ["", minus])?;
                first.or(self.fused(args[1], &self.term(args[0])?, [minus, ""])?).unwrap_or_default()
            }
            Kind::Map(map, args) => self.call(*map, &self.arguments(*map, args)?)?,
            Kind::Reduce(..) => total.into(),
        };
        let is_wide_sum =
            matches!(value.kind, Kind::Reduce(..)) && self.program.reduction(nth, 1).0.accumulator > self.working();
        let text = if is_wide_sum { self.cast(&text, self.working()) } else { text };
        let exact_sum = value
            .step
            .sum
            .filter(|sum| sum.order == crate::plan::order::Order::Exact && value.step.trees.is_none())
            .map(|sum| sum.accumulator);
        Ok(exact_sum.into_iter().chain(value.step.round).fold(text, |text, format| self.rounded(&text, format)))
    }

    /// The line that defines a named value.
    pub fn statement(self, nth: usize) -> Result<String> {
        self.statement_from(nth, "total")
    }

    pub fn statement_from(self, nth: usize, total: &str) -> Result<String> {
        let (name, text) = (self.term(nth)?, self.definition(nth, total)?);
        Ok(match self.language {
            C | Cuda => format!("{} {name} = {text};", self.type_name(self.working())),
            Triton | Torch => format!("{name} = {text}"),
        })
    }

    /// The statements of what `roots` need and varies along a row.
    pub fn along_row(self, roots: impl IntoIterator<Item = usize>) -> Result<Vec<String>> {
        self.program.along_row(roots).into_iter().map(|nth| self.statement(nth)).collect()
    }

    /// Two partial results of reduction `nth`, joined.
    pub fn joined(self, nth: usize, total: &str, other: &str) -> Result<String> {
        let text = self.call(self.program.fold(nth).0.step().0, &[total.into(), other.into()])?;
        Ok(self.rounded(&text, self.program.reduction(nth, 1).0.accumulator))
    }

    /// `total` with the current term of reduction `nth` in it.
    pub fn with_term(self, nth: usize, total: &str) -> Result<String> {
        let (term, accumulator) = (self.program.fold(nth).1, self.program.reduction(nth, 1).0.accumulator);
        match self.program.values[term].args() {
            factors @ [first, ..] if self.program.values[term].step.fused && accumulator > self.working() => {
                let [a, b] = [*first, factors[factors.len() - 1]].map(|factor| self.term(factor));
                Ok(format!("{total} + {} * {}", self.cast(&a?, accumulator), self.cast(&b?, accumulator)))
            }
            _ => match self.fused(term, total, ["", ""])? {
                Some(fused) => Ok(self.rounded(&fused, accumulator)),
                None => self.joined(nth, total, &self.term(term)?),
            },
        }
    }

    /// A comment's words for a reduction.
    pub fn about(self, nth: usize) -> Result<String> {
        Ok([self.term(nth)?]
            .into_iter()
            .chain(clauses(self.program.plan, self.program.values[nth].node))
            .collect::<Vec<_>>()
            .join(", "))
    }
}

fn is_test(map: Map) -> bool {
    matches!(map, Map::Less | Map::LessEqual | Map::Equal | Map::IsNan)
}

/// The helpers whose names `body` uses. Each row is a name and its definition; one may use a later one.
pub(super) fn helpers(body: &str, table: &[(&str, &str)]) -> Vec<String> {
    let mut used: Vec<String> = Vec::new();
    for (name, definition) in table {
        if [body].into_iter().chain(used.iter().map(String::as_str)).any(|text| text.contains(&format!("{name}("))) {
            used.insert(0, (*definition).into());
        }
    }
    used
}
