//! Reads a pickle as inert data: a call is recorded, never made.

use std::collections::HashMap;

use lastbit_core::{Error, Result, bail};

/// A pickle may make this many objects and references.
const MOST_STEPS: usize = 1 << 21;

/// Only keys and names matter, so longer texts are cut.
const LONGEST_TEXT: usize = 400;

/// An object's place in the arena. Indices, unlike pointers, make sharing and depth harmless.
pub(super) type Ref = usize;

pub(super) enum Object {
    Other,
    None,
    Bool(bool),
    Float(f64),
    Int(i64),
    Text(String),
    Global(String),
    Sequence(Vec<Ref>),
    /// Keys and values, alternating.
    Dict(Vec<Ref>),
    Call(Ref, Ref),
    Persistent(Ref),
}

#[derive(Default)]
struct Machine<'a> {
    rest: &'a [u8],
    objects: Vec<Object>,
    stack: Vec<Ref>,
    marks: Vec<usize>,
    memo: HashMap<usize, Ref>,
}

fn malformed() -> Error {
    Error("its pickle is malformed or truncated".into())
}

/// The objects, and the one that the pickle stands for.
pub(super) fn parse(bytes: &[u8]) -> Result<(Vec<Object>, Ref)> {
    let mut machine = Machine { rest: bytes, ..Machine::default() };
    for _ in 0..MOST_STEPS {
        match machine.number(1)? as u8 {
            b'.' => return machine.pop().map(|root| (machine.objects, root)),
            code => machine.step(code)?,
        }
    }
    bail!("its pickle has more than {MOST_STEPS} steps")
}

impl<'a> Machine<'a> {
    fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        self.rest.split_off(..len).ok_or_else(malformed)
    }

    fn number(&mut self, width: usize) -> Result<usize> {
        Ok(self.take(width)?.iter().rev().fold(0, |number, &byte| number << 8 | usize::from(byte)))
    }

    fn counted(&mut self, width: usize) -> Result<&'a [u8]> {
        let len = self.number(width)?;
        self.take(len)
    }

    fn line(&mut self) -> Result<String> {
        let len = self.rest.iter().position(|&byte| byte == b'\n').ok_or_else(malformed)?;
        Ok(String::from_utf8_lossy(&self.take(len + 1)?[..len]).into())
    }

    fn pop(&mut self) -> Result<Ref> {
        self.stack.pop().ok_or_else(malformed)
    }

    fn top(&self) -> Result<Ref> {
        self.stack.last().copied().ok_or_else(malformed)
    }

    /// The last `count` objects, or without a count those since the last mark.
    fn pop_many(&mut self, count: Option<usize>) -> Result<Vec<Ref>> {
        let start = count.map_or_else(|| self.marks.pop(), |count| self.stack.len().checked_sub(count));
        start.filter(|&start| start <= self.stack.len()).map(|start| self.stack.split_off(start)).ok_or_else(malformed)
    }

    /// Adds items to the container on top. An object made by a call, such as an OrderedDict, becomes one.
    fn extend(&mut self, count: Option<usize>, container: fn(Vec<Ref>) -> Object) -> Result<()> {
        let (new, top) = (self.pop_many(count)?, self.top()?);
        match &mut self.objects[top] {
            Object::Sequence(items) | Object::Dict(items) => items.extend(new),
            other => *other = container(new),
        }
        Ok(())
    }

    fn step(&mut self, code: u8) -> Result<()> {
        let text = |bytes: &[u8]| Object::Text(String::from_utf8_lossy(&bytes[..bytes.len().min(LONGEST_TEXT)]).into());
        let object = match code {
            0x80 => return self.take(1).map(drop),
            0x95 => return self.take(8).map(drop),
            b'(' => {
                self.marks.push(self.stack.len());
                return Ok(());
            }
            b'b' | b'0' => return self.pop().map(drop),
            b'q' | b'r' | 0x94 => {
                let slot = if code == 0x94 { self.memo.len() } else { self.number(if code == b'q' { 1 } else { 4 })? };
                self.memo.insert(slot, self.top()?);
                return Ok(());
            }
            b'h' | b'j' => {
                let slot = self.number(if code == b'h' { 1 } else { 4 })?;
                return self.memo.get(&slot).map(|&known| self.stack.push(known)).ok_or_else(malformed);
            }
            b'a' => return self.extend(Some(1), Object::Sequence),
            b'e' | 0x90 => return self.extend(None, Object::Sequence),
            b's' => return self.extend(Some(2), Object::Dict),
            b'u' => return self.extend(None, Object::Dict),
            b'N' => Object::None,
            0x88 | 0x89 => Object::Bool(code == 0x88),
            b'G' => Object::Float(f64::from_bits((self.number(8)? as u64).swap_bytes())),
            b'B' | b'C' | 0x8e => self.counted([4, 1, 8][usize::from(code - b'B').min(2)]).map(|_| Object::Other)?,
            b'K' => Object::Int(self.number(1)? as i64),
            b'M' => Object::Int(self.number(2)? as i64),
            b'J' => Object::Int((self.number(4)? as u32 as i32).into()),
            0x8a => match self.counted(1)? {
                bytes @ [.., last] if bytes.len() <= 8 => Object::Int(
                    bytes
                        .iter()
                        .rev()
                        .fold(if *last >= 128 { -1 } else { 0 }, |number, &byte| number << 8 | i64::from(byte)),
                ),
                _ => Object::Other,
            },
            b'X' | b'T' => text(self.counted(4)?),
            0x8c | b'U' => text(self.counted(1)?),
            b'c' => self.line().and_then(|_module| self.line()).map(Object::Global)?,
            0x93 => match self.pop_many(Some(2)).map(|pair| &self.objects[pair[1]])? {
                Object::Text(name) => Object::Global(name.chars().take(100).collect()),
                _ => return Err(malformed()),
            },
            b')' | b']' | 0x8f => Object::Sequence(Vec::new()),
            b'}' => Object::Dict(Vec::new()),
            b't' | b'l' => Object::Sequence(self.pop_many(None)?),
            0x85..=0x87 => Object::Sequence(self.pop_many(Some(usize::from(code - 0x84)))?),
            b'R' | 0x81 => self.pop_many(Some(2)).map(|pair| Object::Call(pair[0], pair[1]))?,
            b'Q' => Object::Persistent(self.pop()?),
            _ => bail!("its pickle uses instruction {code:#04x}, which saved tensors do not need"),
        };
        self.stack.push(self.objects.len());
        self.objects.push(object);
        Ok(())
    }
}
