//! Inline PTX that computes in registers: moves, conversions, arithmetic and bit operations. Registers hold bit patterns.

mod opcodes;

use crate::ops::{decode, encode};
use crate::types::{Element, Type, unsigned};
use crate::value::Value;
use opcodes::Opcode;

#[derive(Debug, Clone)]
enum Operand {
    /// The place of a register among [`Ptx::registers`].
    Register(usize),
    Bits(u64),
    /// `{a, b}`: the parts of a word, the lowest first.
    Parts(Vec<Operand>),
}

#[derive(Debug, Clone)]
struct Statement {
    /// A predicate, and the value for which the statement runs.
    guard: Option<(usize, bool)>,
    opcode: Opcode,
    operands: Vec<Operand>,
}

#[derive(Debug, Clone)]
pub struct Ptx {
    statements: Vec<Statement>,
    /// Those of the results and then the arguments are named `$0`, `$1` and so on.
    registers: Vec<String>,
    /// How many lanes one run takes.
    pack: usize,
}

/// These order the threads of a program, or whole launches. Both are in order here anyway.
const BARRIERS: [&str; 6] = ["bar", "barrier", "membar", "fence", "griddepcontrol", "nanosleep"];

/// Splits at the commas outside braces.
fn operands_of(text: &str) -> impl Iterator<Item = &str> {
    let mut depth = 0;
    let is_comma = move |c: char| {
        depth += i32::from(c == '{') - i32::from(c == '}');
        c == ',' && depth == 0
    };
    text.split(is_comma).map(str::trim)
}

fn literal(text: &str, opcode: &Opcode) -> Option<u64> {
    let (is_negative, text) = text.strip_prefix('-').map_or((false, text), |rest| (true, rest));
    let digits = text.trim_end_matches('U');
    let word = match digits.get(..2).map(str::to_ascii_lowercase).as_deref() {
        Some("0x" | "0f" | "0d") => u64::from_str_radix(&digits[2..], 16).ok()?,
        Some("0b") => u64::from_str_radix(&digits[2..], 2).ok()?,
        _ => match opcode.source_format() {
            Some(format) => {
                return Some(format.encode(text.parse::<f64>().ok()? * if is_negative { -1.0 } else { 1.0 }));
            }
            None => digits.parse().ok()?,
        },
    };
    Some(if is_negative { word.wrapping_neg() } else { word })
}

impl Ptx {
    /// The error names what cannot be run.
    pub fn read(text: &str, pack: usize) -> Result<Self, String> {
        let code: Vec<&str> = text.lines().map(|line| line.split("//").next().unwrap_or_default()).collect();
        let mut ptx = Self { statements: Vec::new(), registers: Vec::new(), pack: pack.max(1) };
        for text in code.join(" ").split(';').map(|text| text.trim_start_matches(['{', '}', ' ', '\t']).trim()) {
            let first_word = text.split(['.', ' ', '\t']).next().unwrap_or_default();
            if !(text.is_empty() || text.starts_with(".reg") || BARRIERS.contains(&first_word)) {
                let statement = ptx.statement(text).ok_or_else(|| format!("the PTX `{text}`"))?;
                ptx.statements.push(statement);
            }
        }
        Ok(ptx)
    }

    fn register(&mut self, name: &str) -> usize {
        self.registers.iter().position(|own| own == name).unwrap_or_else(|| {
            self.registers.push(name.into());
            self.registers.len() - 1
        })
    }

    /// A register that is neither an argument nor written before is a special one, such as `%tid.x`.
    fn operand(&mut self, text: &str, opcode: &Opcode, is_result: bool) -> Option<Operand> {
        if let Some(list) = text.strip_prefix('{').and_then(|rest| rest.strip_suffix('}')) {
            let parts = list.split(',').map(|part| self.operand(part.trim(), opcode, is_result));
            return Some(Operand::Parts(parts.collect::<Option<Vec<_>>>().filter(|parts| parts.len() <= 4)?));
        }
        if text.starts_with(|c: char| c.is_ascii_digit() || c == '-') {
            return literal(text, opcode).map(Operand::Bits);
        }
        let is_name = text.chars().all(|c| c.is_ascii_alphanumeric() || "$%_".contains(c));
        let is_known = is_result || text.starts_with('$') || self.registers.iter().any(|own| own == text);
        (is_name && is_known).then(|| Operand::Register(self.register(text)))
    }

    fn statement(&mut self, mut text: &str) -> Option<Statement> {
        let mut guard = None;
        if let Some((predicate, rest)) = text.strip_prefix('@').and_then(|rest| rest.split_once(char::is_whitespace)) {
            guard = Some((self.register(predicate.trim_start_matches('!')), !predicate.starts_with('!')));
            text = rest.trim();
        }
        let (name, rest) = text.split_once(char::is_whitespace)?;
        let opcode = Opcode::read(name)?;
        let operands = operands_of(rest).enumerate().map(|(nth, text)| self.operand(text, &opcode, nth == 0));
        let operands = operands.collect::<Option<Vec<_>>>().filter(|all| all.len() == 1 + opcode.arity())?;
        Some(Statement { guard, opcode, operands })
    }

    /// Whether it may round a float, other than a code of eight bits or fewer, to less than float32.
    pub fn hides_rounding(&self, args: &[(&Value, &Type)]) -> bool {
        let has_float = args.iter().any(|arg| arg.1.element.format().is_some());
        let has_half = args.iter().any(|arg| arg.1.element.format().is_some_and(|format| format.bits() == 16));
        has_half || (has_float && !self.statements.iter().all(|statement| statement.opcode.keeps_float32()))
    }

    /// For each operand and each of its lanes in one run: the register, if the text names it, and the first bit.
    /// Narrow lanes share a register of 32 bits.
    fn places(&self, elements: impl Iterator<Item = Element>) -> Vec<Vec<(Option<usize>, u32)>> {
        let mut first = 0;
        let of_operand = |element: Element| {
            let together = (32 / element.bits().max(8) as usize).max(1);
            let place = |lane: usize| {
                let name = format!("${}", first + lane / together);
                (self.registers.iter().position(|own| *own == name), (lane % together) as u32 * element.bits())
            };
            let places = (0..self.pack).map(place).collect();
            first += self.pack.div_ceil(together);
            places
        };
        elements.map(of_operand).collect()
    }

    fn run(&self, registers: &mut [u64], is_exact: bool) {
        fn value(operand: &Operand, registers: &[u64], bits: u32) -> u64 {
            match operand {
                Operand::Register(place) => registers[*place],
                Operand::Bits(word) => *word,
                Operand::Parts(parts) => {
                    let width = (bits / parts.len() as u32).max(1);
                    parts
                        .iter()
                        .rev()
                        .fold(0, |word, part| word << (width % 64) | unsigned(value(part, registers, width), width))
                }
            }
        }
        for Statement { guard, opcode, operands } in &self.statements {
            if guard.is_some_and(|(predicate, wanted)| (registers[predicate] & 1 == 1) != wanted) {
                continue;
            }
            let args =
                std::array::from_fn(|nth| operands.get(nth + 1).map_or(0, |own| value(own, registers, opcode.bits())));
            let word = opcode.apply(args, is_exact);
            let parts = if let Operand::Parts(parts) = &operands[0] { &parts[..] } else { &operands[..1] };
            for (nth, part) in parts.iter().enumerate() {
                if let Operand::Register(place) = part {
                    registers[*place] = word >> (nth as u32 * opcode.bits() / parts.len() as u32);
                }
            }
        }
    }

    pub fn apply(&self, args: &[(&Value, &Type)], results: &[&Type], is_exact: bool) -> Vec<Value> {
        let count = results.first().map_or(1, |first| first.count());
        let places = self.places(results.iter().chain(args.iter().map(|arg| &arg.1)).map(|of| of.element));
        let (of_results, of_args) = places.split_at(results.len());
        let encoded = |&(value, of): &(&Value, &Type)| {
            let mut words = value.clone().rounded(of.element.format()).lanes(count).into_owned();
            encode(of.element, &mut words);
            words
        };
        let inputs: Vec<Vec<u64>> = args.iter().map(encoded).collect();
        let (mut outputs, mut registers) = (vec![vec![0; count]; results.len()], vec![0; self.registers.len()]);
        for first in (0..count).step_by(self.pack) {
            registers.fill(0);
            for (words, places) in inputs.iter().zip(of_args) {
                for (word, &(place, shift)) in words[first..].iter().zip(places) {
                    place.into_iter().for_each(|place| registers[place] |= word << shift);
                }
            }
            self.run(&mut registers, is_exact);
            for ((words, places), of) in outputs.iter_mut().zip(of_results).zip(results) {
                for (word, &(place, shift)) in words[first..].iter_mut().zip(places) {
                    *word = unsigned(place.map_or(0, |place| registers[place]) >> shift, of.element.bits());
                }
            }
        }
        outputs.iter_mut().zip(results).for_each(|(words, of)| decode(of.element, words));
        outputs.into_iter().map(Value::from).collect()
    }
}
