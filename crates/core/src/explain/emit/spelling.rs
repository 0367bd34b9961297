//! Expressions in each language.

use super::Language::{self, C, Cuda, Torch, Triton};
use super::index::Index;
use super::program::{Kind, Program, Stage, Store, Value};
use crate::explain::words::clauses;
use crate::formula::{Accuracy, Map};
use crate::plan::functions::Library;
use crate::plan::order::{Order, Split};
use crate::plan::{Narrowing, Summation};
use crate::{Error, Format, Result, ensure};

/// Functions in C, Triton and PyTorch: `A`, `B` and `C` stand for arguments, and `F` for C's float suffix.
/// Library functions take and give float64; those without a row here go by their own names.
const FUNCTIONS: [(Map, [&str; 3]); 29] = [
    (Map::Add, ["A + B"; 3]),
    (Map::Sub, ["A - B"; 3]),
    (Map::Mul, ["A * B"; 3]),
    (Map::Square, ["A * A"; 3]),
    (Map::Neg, ["-A", "A * -1.0", "-A"]),
    (Map::Cast, ["A"; 3]),
    (Map::Div, ["A / B", "tl.div_rn(A, B)", "A / B"]),
    (Map::Reciprocal, ["1 / A", "tl.div_rn(tl.full([1, 1], 1.0, A.dtype), A)", "1 / A"]),
    (Map::Sqrt, ["sqrtF(A)", "tl.sqrt_rn(A)", "A.double().sqrt().to(A.dtype)"]),
    (Map::Abs, ["fabsF(A)", "tl.abs(A)", "A.abs()"]),
    (Map::Floor, ["floorF(A)", "tl.floor(A)", "A.floor()"]),
    (Map::Ceil, ["ceilF(A)", "tl.ceil(A)", "A.ceil()"]),
    (Map::Trunc, ["truncF(A)", "tl.where(A < 0, tl.ceil(A), tl.floor(A))", "A.trunc()"]),
    (Map::Round, ["rintF(A)", "", "A.round()"]),
    (Map::CopySign, ["copysignF(A, B)", "", "A.copysign(B)"]),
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
    pub stage: &'a Stage,
    pub language: Language,
    /// The expression is computed in float64, whatever the plan's working format.
    pub is_wide: bool,
}

impl Spelling<'_> {
    pub fn working(self) -> Format {
        if self.is_wide { Format::Float64 } else { self.program.plan.working }
    }

    /// Of float32 or float64.
    pub fn type_name(self, format: Format) -> String {
        match self.language {
            C | Cuda => if format == Format::Float64 { "double" } else { "float" }.into(),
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
            Triton => format!("tl.full([1, 1], {}, tl.{})", self.literal(value), self.working()),
            Torch => format!("constant({})", self.literal(value)),
        }
    }

    pub fn term(self, value: usize) -> Result<String> {
        let own = &self.stage.values[value];
        if self.is_wide && !own.step.wide && !own.step.fused {
            return Ok(self.cast(&Self { is_wide: false, ..self }.term(value)?, Format::Float64));
        }
        own.name.clone().map_or_else(|| self.definition(value, ""), Ok)
    }

    fn index(self, index: &Index) -> Result<String> {
        let (mut digits, divide) = (index.digits.clone(), if self.language.is_c() { "/" } else { "//" });
        digits.sort_by_key(|digit| -digit.stride);
        let mut text = if index.offset != 0 || digits.is_empty() { index.offset.to_string() } else { String::new() };
        for digit in digits {
            text += if digit.stride < 0 { " - " } else { " + " };
            text += &operand(&self.term(digit.of)?);
            let size = if digit.is_highest() { 1 } else { digit.size };
            for (sign, number) in [(divide, digit.span), ("%", size), ("*", digit.stride.unsigned_abs())] {
                text.extend((number != 1).then(|| format!(" {sign} {number}")));
            }
        }
        Ok(text.trim_start_matches([' ', '+']).into())
    }

    /// In Triton and PyTorch: the rows of a block.
    pub fn block_rows(self) -> &'static str {
        if self.language == Triton { "BLOCK" } else { "ROWS" }
    }

    /// In Triton and PyTorch: the numbers of a block's columns.
    pub fn lanes(self, count: usize) -> String {
        match self.language {
            Triton => format!("tl.arange(0, {count}).to(tl.int64)[None, :]"),
            _ => format!("torch.arange({count})[None, :]"),
        }
    }

    /// In Triton and PyTorch: a block of partial results of reduction `nth`.
    pub fn filled_block(self, columns: usize, value: f64, nth: usize) -> String {
        let (module, rows, dtype) = (self.language.module(), self.block_rows(), self.type_name(self.kept(nth)));
        format!("{module}.full([{rows}, {columns}], {}, dtype={dtype})", self.literal(value))
    }

    /// A buffer's element, in the buffer's own type.
    fn element(self, buffer: usize, at: usize) -> Result<String> {
        let (name, at) = (&self.program.buffers[buffer].name, self.term(at)?);
        Ok(if self.language == Triton { format!("tl.load({name} + {at})") } else { format!("{name}[{at}]") })
    }

    fn load(self, buffer: usize, at: usize) -> Result<String> {
        let stored = self.element(buffer, at)?;
        Ok(match self.program.buffers[buffer].dtype.format() {
            Some(Format::BFloat16) if self.language == C => format!("from_bfloat16({stored})"),
            format if format == Some(self.working()) => stored,
            _ => self.cast(&stored, self.working()),
        })
    }

    /// What a store writes. A scatter may add its value to what is there.
    pub fn stored(self, store: &Store) -> Result<String> {
        let value = self.term(store.value)?;
        let Some(accumulator) = self.stage.scatter.and_then(|scatter| scatter.accumulator) else { return Ok(value) };
        let value = if accumulator > self.working() { self.cast(&value, accumulator) } else { value };
        Ok(self.rounded(&self.call(Map::Add, &[self.element(store.buffer, store.at)?, value])?, accumulator))
    }

    pub fn fma_name(self) -> &'static str {
        match self.language {
            C | Cuda if self.working() == Format::Float32 => "fmaf",
            Triton => "tl.fma",
            _ => "fma",
        }
    }

    /// `a * b + addend` with one rounding, if `product` is fused; `signs` go before the product and the addend.
    fn fused(self, product: usize, addend: &str, signs: [&str; 2]) -> Result<Option<String>> {
        let Value { kind: Kind::Map(_), args: factors, step, .. } = &self.stage.values[product] else {
            return Ok(None);
        };
        if !step.fused {
            return Ok(None);
        }
        let is_possible = (self.language, self.working()) != (Torch, Format::Float64);
        ensure!(is_possible, "it has fused multiply-adds in float64, which PyTorch lacks. Use c, cuda or triton");
        let signed =
            |sign: &str, text: &str| if sign.is_empty() { text.into() } else { format!("{sign}{}", operand(text)) };
        let (a, b) = (signed(signs[0], &self.term(factors[0])?), self.term(factors[factors.len() - 1])?);
        Ok(Some(format!("{}({a}, {b}, {})", self.fma_name(), signed(signs[1], addend))))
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

    pub fn condition(self, value: usize) -> Result<String> {
        match &self.stage.values[value] {
            Value { kind: Kind::Map(map), args, name: None, .. } if is_test(*map) => {
                let template = FUNCTIONS.iter().find(|row| row.0 == *map).map_or("", |row| row.1[0]);
                Ok(filled(template, &self.arguments(*map, args)?, ""))
            }
            own => Ok(format!("{} {} 0", operand(&self.term(value)?), if own.is_integer() { ">=" } else { "!=" })),
        }
    }

    fn arguments(self, map: Map, args: &[usize]) -> Result<Vec<String>> {
        let constant =
            |arg: usize| if let Kind::Constant(value) = self.stage.values[arg].kind { Some(value.0) } else { None };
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

    fn is_kept_wide(self, value: usize) -> bool {
        let Value { step, args, .. } = &self.stage.values[value];
        step.wide || (step.fused && args.iter().any(|&arg| self.is_kept_wide(arg)))
    }

    /// A value's expression. A reduction's result is read from `total`.
    fn definition(self, nth: usize, total: &str) -> Result<String> {
        let Value { kind, args, step, .. } = &self.stage.values[nth];
        let first = || self.term(args[0]);
        let text = match kind {
            Kind::Counter => unreachable!("`row` and `col` have names"),
            Kind::Index(index) => self.index(index)?,
            Kind::Lookup(table) => self.element(*table, args[0])?,
            Kind::Wrap(size) => format!("wrap_index({}, {size})", first()?),
            Kind::Clamp => {
                let templates = ["A < 0 ? 0 : A", "A < 0 ? 0 : A", "tl.maximum(A, 0)", "A.clamp(min=0)"];
                filled(templates[self.language as usize], &[first()?], "")
            }
            Kind::Float => self.cast(&first()?, self.working()),
            Kind::Load(buffer) => self.load(*buffer, args[0])?,
            Kind::Constant(constant) => self.constant(constant.0),
            Kind::Narrow(Narrowing::Round(format)) => self.rounded(&first()?, *format),
            Kind::Narrow(Narrowing::Truncate(format)) => format!("truncate_{format}({})", first()?),
            Kind::Map(map) if step.library == Some(Library::Libm) && self.language == C && !step.wide => {
                let suffix = if self.working() == Format::Float32 { "f" } else { "" };
                format!("{}{suffix}({})", map.name(), self.arguments(*map, args)?.join(", "))
            }
            Kind::Map(map) if self.is_wide || args.iter().any(|&arg| self.is_kept_wide(arg)) => {
                let wide = Self { is_wide: true, ..self };
                let text = wide.call(*map, &args.iter().map(|&arg| wide.term(arg)).collect::<Result<Vec<_>>>()?)?;
                if self.is_wide { text } else { self.cast(&text, self.working()) }
            }
            Kind::Map(map @ (Map::Add | Map::Sub)) if args.iter().any(|&arg| self.stage.values[arg].step.fused) => {
                let minus = if *map == Map::Sub { "-" } else { "" };
                match self.stage.values[args[0]].step.fused {
                    true => self.fused(args[0], &self.term(args[1])?, ["", minus])?,
                    false => self.fused(args[1], &first()?, [minus, ""])?,
                }
                .unwrap_or_default()
            }
            Kind::Map(map) => self.call(*map, &self.arguments(*map, args)?)?,
            Kind::Reduce { .. } if self.kept(nth) > self.working() => self.cast(total, self.working()),
            Kind::Reduce { .. } => total.into(),
        };
        let exact_sum = step.sum.filter(|sum| sum.order == Order::Exact && step.trees.is_none());
        let formats = exact_sum.map(|sum| sum.accumulator).into_iter().chain(step.round);
        Ok(formats.fold(text, |text, format| self.rounded(&text, format)))
    }

    /// The line that defines a named value. A reduction's result is read from `total`.
    pub fn statement_from(self, nth: usize, total: &str) -> Result<String> {
        let (name, text) = (self.term(nth)?, self.definition(nth, total)?);
        Ok(match self.language {
            C | Cuda if self.stage.values[nth].is_integer() => format!("long long {name} = {text};"),
            C | Cuda => format!("{} {name} = {text};", self.type_name(self.working())),
            Triton | Torch => format!("{name} = {text}"),
        })
    }

    /// The statements of what `roots` need and varies along a row.
    pub fn along_row(self, roots: impl IntoIterator<Item = usize>) -> Result<Vec<String>> {
        self.stage.along_row(roots).into_iter().map(|nth| self.statement_from(nth, "")).collect()
    }

    pub fn reduction(self, nth: usize, lanes: usize) -> (Summation, Split) {
        self.stage.reduction(nth, self.working(), lanes)
    }

    /// The format of the variables that hold the totals of reduction `nth`.
    pub fn kept(self, nth: usize) -> Format {
        self.reduction(nth, 1).0.accumulator.max(self.working())
    }

    /// What the total of reduction `nth` starts from, if not from zero.
    pub fn bias(self, nth: usize) -> Result<Option<String>> {
        let widened =
            |text: String| if self.kept(nth) > self.working() { self.cast(&text, self.kept(nth)) } else { text };
        self.stage.values[nth].args.get(2).map(|&bias| self.term(bias).map(widened)).transpose()
    }

    /// Two partial results of reduction `nth`, joined.
    pub fn joined(self, nth: usize, total: &str, other: &str) -> Result<String> {
        let text = self.call(self.stage.fold(nth).0.step().0, &[total.into(), other.into()])?;
        Ok(self.rounded(&text, self.reduction(nth, 1).0.accumulator))
    }

    /// `total` with the current term of reduction `nth` in it.
    pub fn with_term(self, nth: usize, total: &str) -> Result<String> {
        let (term, accumulator) = (self.stage.fold(nth).1, self.reduction(nth, 1).0.accumulator);
        match &self.stage.values[term].args[..] {
            factors @ [first, ..] if self.stage.values[term].step.fused && accumulator > self.working() => {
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
        let how = self.stage.values[nth].node.map_or(Vec::new(), |node| clauses(self.program.plan, node));
        Ok([self.term(nth)?].into_iter().chain(how).collect::<Vec<_>>().join(", "))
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
