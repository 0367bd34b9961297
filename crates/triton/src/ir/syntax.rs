//! MLIR's generic form, in which every operation has the same syntax. Attributes, types and locations stay text.

use winnow::ascii::{digit1, multispace1, till_line_ending};
use winnow::combinator::{alt, delimited, eof, fail, opt, preceded, repeat, separated, terminated};
use winnow::error::{ContextError, ErrMode};
use winnow::token::take_while;
use winnow::{ModalResult, Parser};

use crate::{Error, Result};

/// Regions and brackets are read by recursion.
pub const MAX_DEPTH: usize = 64;

#[derive(Debug)]
pub struct Operation<'a> {
    pub name: &'a str,
    /// Each name, and how many results it stands for.
    pub results: Vec<(&'a str, usize)>,
    /// Each name, and which of its results.
    pub operands: Vec<(&'a str, usize)>,
    pub successors: Vec<&'a str>,
    pub attributes: Vec<(&'a str, &'a str)>,
    pub regions: Vec<Vec<Block<'a>>>,
    pub result_types: Vec<&'a str>,
    pub location: &'a str,
}

#[derive(Debug, Default)]
pub struct Block<'a> {
    pub label: &'a str,
    /// Names and types.
    pub parameters: Vec<(&'a str, &'a str)>,
    pub operations: Vec<Operation<'a>>,
}

pub struct File<'a> {
    pub module: Operation<'a>,
    /// Names of locations and attributes, without their `#`.
    pub aliases: Vec<(&'a str, &'a str)>,
}

impl<'a> Operation<'a> {
    pub fn attribute(&self, name: &str) -> Option<&'a str> {
        self.attributes.iter().find(|own| own.0 == name).map(|own| own.1)
    }

    /// Of `3 : i32`, the 3.
    pub fn number(&self, name: &str) -> Option<i64> {
        self.attribute(name)?.split(' ').next()?.parse().ok()
    }

    /// Of `array<i32: 1, 0>`.
    pub fn numbers(&self, name: &str) -> Option<Vec<usize>> {
        let Some((_, list)) = self.attribute(name)?.strip_suffix('>')?.split_once(':') else { return Some(Vec::new()) };
        list.split(',').map(|number| number.trim().parse().ok()).collect()
    }

    pub fn text(&self, name: &str) -> Option<String> {
        string.parse(self.attribute(name)?.trim_start_matches('@')).ok().map(unescaped)
    }
}

/// The inside of a string, where `\0A` stands for a byte.
pub fn unescaped(text: &str) -> String {
    let (mut bytes, mut rest) = (Vec::new(), text);
    while let Some((before, after)) = rest.split_once('\\') {
        bytes.extend(before.bytes());
        let byte = after.get(..2).and_then(|digits| u8::from_str_radix(digits, 16).ok());
        bytes.push(byte.unwrap_or(b'\\'));
        rest = if byte.is_some() { &after[2..] } else { after.strip_prefix('\\').unwrap_or(after) };
    }
    bytes.extend(rest.bytes());
    String::from_utf8_lossy(&bytes).into()
}

fn space(input: &mut &str) -> ModalResult<()> {
    repeat(0.., alt((multispace1.void(), ("//", till_line_ending).void()))).parse_next(input)
}

fn sign<'a>(text: &'static str) -> impl Parser<&'a str, &'a str, ErrMode<ContextError>> {
    preceded(space, text)
}

fn list<'a, T>(
    [open, close]: [&'static str; 2],
    item: impl Parser<&'a str, T, ErrMode<ContextError>>,
) -> impl Parser<&'a str, Vec<T>, ErrMode<ContextError>> {
    delimited(sign(open), separated(0.., item, sign(",")), sign(close))
}

pub fn name<'a>(input: &mut &'a str) -> ModalResult<&'a str> {
    take_while(1.., |c: char| c.is_alphanumeric() || "_$.-".contains(c)).parse_next(input)
}

/// A quote inside one is printed as `\22`.
pub fn string<'a>(input: &mut &'a str) -> ModalResult<&'a str> {
    delimited('"', take_while(0.., |c| c != '"'), '"').parse_next(input)
}

/// Text up to one of `ends`, or to a closing bracket, that lies outside all brackets and strings.
fn balanced<'a>(ends: &'static str) -> impl Parser<&'a str, &'a str, ErrMode<ContextError>> {
    move |input: &mut &'a str| {
        space(input)?;
        let (mut depth, mut in_string, mut last) = (0usize, false, ' ');
        let is_end = |c: char| {
            let follows_dash = std::mem::replace(&mut last, c) == '-';
            match c {
                '"' => in_string = !in_string,
                _ if in_string || (c == '>' && follows_dash) => {}
                '(' | '[' | '{' | '<' => depth += 1,
                ')' | ']' | '}' | '>' if depth == 0 => return true,
                ')' | ']' | '}' | '>' => depth -= 1,
                _ => return depth == 0 && ends.contains(c),
            }
            false
        };
        let (text, rest) = input.split_at(input.find(is_end).unwrap_or(input.len()));
        *input = rest;
        if text.is_empty() { fail(input) } else { Ok(text) }
    }
}

fn type_text<'a>(input: &mut &'a str) -> ModalResult<&'a str> {
    balanced(", \n").parse_next(input)
}

fn location<'a>(input: &mut &'a str) -> ModalResult<&'a str> {
    delimited(sign("loc("), balanced(""), ')').parse_next(input)
}

/// `%name`, with a number after `mark` or else `usual`.
fn value<'a>(mark: char, usual: usize) -> impl Parser<&'a str, (&'a str, usize), ErrMode<ContextError>> {
    (preceded(sign("%"), name), opt(preceded(mark, digit1.parse_to())).map(move |number| number.unwrap_or(usual)))
}

fn attributes<'a>(brackets: [&'static str; 2]) -> impl Parser<&'a str, Vec<(&'a str, &'a str)>, ErrMode<ContextError>> {
    let value = opt(preceded(sign("="), balanced(","))).map(Option::unwrap_or_default);
    opt(list(brackets, (preceded(space, alt((name, string))), value))).map(Option::unwrap_or_default)
}

fn block<'a>(input: &mut &'a str, depth: usize) -> ModalResult<Block<'a>> {
    let parameter = (preceded(sign("%"), name), delimited(sign(":"), type_text, opt(location)));
    let parameters = opt(list(["(", ")"], parameter)).map(Option::unwrap_or_default);
    let head = opt(delimited(sign("^"), (name, parameters), sign(":"))).parse_next(input)?;
    let operations = repeat(1.., |input: &mut &'a str| operation(input, depth)).parse_next(input)?;
    let (label, parameters) = head.unwrap_or_default();
    Ok(Block { label, parameters, operations })
}

fn operation<'a>(input: &mut &'a str, depth: usize) -> ModalResult<Operation<'a>> {
    let results = opt(terminated(separated(1.., value(':', 1), sign(",")), sign("="))).parse_next(input)?;
    let name = preceded(space, string).verify(|_: &str| depth < MAX_DEPTH).parse_next(input)?;
    let rest = |input: &mut &'a str| -> ModalResult<_> {
        let operands = list(["(", ")"], value('#', 0)).parse_next(input)?;
        let successors = opt(list(["[", "]"], preceded(sign("^"), self::name))).parse_next(input)?;
        let mut all = attributes(["<{", "}>"]).parse_next(input)?;
        let region = delimited(sign("{"), repeat(0.., |input: &mut &'a str| block(input, depth + 1)), sign("}"));
        let regions = opt(list(["(", ")"], region)).parse_next(input)?;
        all.extend(attributes(["{", "}"]).parse_next(input)?);
        (sign(":"), list(["(", ")"], type_text), sign("->")).parse_next(input)?;
        Ok(Operation {
            name,
            results: results.unwrap_or_default(),
            operands,
            successors: successors.unwrap_or_default(),
            attributes: all,
            regions: regions.unwrap_or_default(),
            result_types: alt((list(["(", ")"], type_text), type_text.map(|one| vec![one]))).parse_next(input)?,
            location: opt(location).parse_next(input)?.unwrap_or_default(),
        })
    };
    rest(input).map_err(ErrMode::cut)
}

pub fn read<'a>(text: &'a str) -> Result<File<'a>> {
    let aliases = || repeat(0.., (delimited(sign("#"), name, sign("=")), alt((location, till_line_ending))));
    let mut file = (aliases(), |input: &mut &'a str| operation(input, 0), aliases(), space, eof);
    let (before, module, after, ..): (Vec<_>, _, Vec<_>, _, _) = file.parse(text).map_err(|cause| {
        let line = text[..cause.offset()].matches('\n').count() + 1;
        Error::Invalid(format!("line {line} of the IR is not in MLIR's generic form"))
    })?;
    Ok(File { module, aliases: [before, after].concat() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_results_attributes_regions_and_locations() {
        let text = r#"#loc = loc("a.py":1:0)
            %a:2, %b = "x.y"(%c#1) <{f = (i32) -> (), s = "}\0A\22", order = array<i32: 1, 0>}> ({
            ^bb0(%d: tensor<4x!tt.ptr<f32>> loc("d"(#loc))):  // a comment
              "x.z"()[^bb0] : () -> () loc(unknown)
            }) {unit} : (i32) -> (i1, i1, f32) loc(#loc)"#;
        let File { module: op, aliases } = read(text).unwrap();
        assert_eq!((&op.results[..], &op.operands[..]), (&[("a", 2), ("b", 1)][..], &[("c", 1)][..]));
        assert_eq!((op.text("s").unwrap().as_str(), op.numbers("order").unwrap()), ("}\n\"", vec![1, 0]));
        assert_eq!(op.regions[0][0].parameters, [("d", "tensor<4x!tt.ptr<f32>>")]);
        assert_eq!((op.location, aliases[0]), ("#loc", ("loc", r#""a.py":1:0"#)));
    }

    #[test]
    fn refuses_other_text_by_its_line() {
        let error = read("\"a\"() ({\n%0 = arith.constant 1 : i32\n}) : () -> ()").err().unwrap();
        assert!(error.to_string().starts_with("line "), "{error}");
        assert!(read(&"\"a\"() ({".repeat(100_000)).is_err());
    }
}
