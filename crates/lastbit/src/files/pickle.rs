//! Reads a pickle as inert data: a call is recorded, never made.

use std::cell::Cell;
use std::collections::HashMap;
use std::ops::Range;

use lastbit_core::{Error, Result, bail};

use super::Bytes;

/// A pickle may make this many objects and references.
const MAX_STEPS: usize = 1 << 21;

/// Arrays may ask for this many bytes of data, plus `MAX_REPEATS` times the pickle's.
const ALWAYS_ASKED: usize = 64 << 20;
const MAX_REPEATS: usize = 8;

/// Only keys and names are read as text, so longer texts are cut.
const MAX_TEXT: usize = 400;

/// An object's place in the arena. Indices, unlike pointers, make sharing and depth harmless.
pub(super) type Ref = usize;

/// Texts and bytes are places in the file, so that an array's data is not copied.
pub(super) enum Object {
    None,
    Bool(bool),
    Float(f64),
    Int(i64),
    Text(Range<usize>),
    /// Also an integer of over 64 bits.
    Bytes(Range<usize>),
    /// A class or function, by its name without the module.
    Global(Range<usize>),
    Sequence(Vec<Ref>),
    /// Keys and values, alternating.
    Dict(Vec<Ref>),
    Call(Box<Call>),
    Persistent(Ref),
}

/// What would make an object, and what would then be put into it.
#[derive(Default)]
pub(super) struct Call {
    pub function: Ref,
    pub arguments: Ref,
    pub state: Option<Ref>,
    pub items: Vec<Ref>,
    /// Keys and values, alternating.
    pub entries: Vec<Ref>,
}

pub(super) struct Pickle {
    /// From its first instruction to its last.
    pub bytes: Bytes,
    pub objects: Vec<Object>,
    pub root: Ref,
    /// How many more bytes of data may be asked for. Many arrays could share one text, which each would decode.
    allowance: Cell<usize>,
}

impl Pickle {
    /// The pickle that `bytes` begin with.
    pub fn parse(bytes: &Bytes) -> Result<Self> {
        let mut machine = Machine { bytes: bytes.as_ref(), ..Machine::default() };
        for _ in 0..MAX_STEPS {
            match machine.number(1)? as u8 {
                b'.' => {
                    let (root, bytes) = (machine.pop()?, bytes.part(0, machine.at)?);
                    let allowance = Cell::new(ALWAYS_ASKED + MAX_REPEATS * bytes.len());
                    return Ok(Self { bytes, objects: machine.objects, root, allowance });
                }
                code => machine.step(code)?,
            }
        }
        bail!(TooLarge: "its pickle has more than {MAX_STEPS} steps")
    }

    /// Those of a list, tuple or set; nothing else has any.
    pub fn items(&self, object: Ref) -> &[Ref] {
        if let Object::Sequence(items) = &self.objects[object] { items } else { &[] }
    }

    /// A text, name or integer; for anything else, nothing.
    pub fn text(&self, object: Ref) -> String {
        match &self.objects[object] {
            Object::Text(range) | Object::Global(range) => {
                String::from_utf8_lossy(&self.bytes.as_ref()[range.start..][..range.len().min(MAX_TEXT)]).into()
            }
            Object::Int(number) => number.to_string(),
            _ => String::new(),
        }
    }

    /// The call that makes an object, if it is one of `function`.
    pub fn call_of(&self, object: Ref, function: &str) -> Option<&Call> {
        match &self.objects[object] {
            Object::Call(call) if self.text(call.function) == function => Some(call),
            _ => None,
        }
    }

    pub fn size(&self, object: Ref) -> Result<usize> {
        let Object::Int(size @ 0..) = self.objects[object] else {
            bail!("a size, stride or offset is no natural number")
        };
        Ok(size as usize)
    }

    /// Cut a little above the most axes that a tensor may have.
    pub fn sizes(&self, list: Ref) -> Result<Vec<usize>> {
        self.items(list).iter().take(99).map(|&size| self.size(size)).collect()
    }

    fn stretch(&self, range: &Range<usize>) -> Result<Bytes> {
        let Some(left) = self.allowance.get().checked_sub(range.len()) else { bail!("its data is repeated too often") };
        self.allowance.set(left);
        self.bytes.part(range.start, range.len())
    }

    /// The content of a bytes object.
    pub fn data(&self, object: Ref) -> Result<Bytes> {
        // Python 2 has one type for both.
        if let Object::Bytes(range) | Object::Text(range) = &self.objects[object] {
            return self.stretch(range);
        }
        if self.call_of(object, "bytes").is_some_and(|call| self.items(call.arguments).is_empty()) {
            return Ok(Bytes::new([]));
        }
        // Protocol 2 spells bytes as a text of their Latin-1 characters.
        let text = self.call_of(object, "encode").and_then(|call| self.items(call.arguments).first());
        let Some(Object::Text(range)) = text.map(|&text| &self.objects[text]) else { bail!("it has no data") };
        let spelled = self.stretch(range)?;
        let text = std::str::from_utf8(spelled.as_ref()).map_err(|_| malformed())?;
        text.chars().map(u8::try_from).collect::<Result<Vec<_>, _>>().map(Bytes::new).map_err(|_| malformed())
    }
}

#[derive(Default)]
struct Machine<'a> {
    bytes: &'a [u8],
    at: usize,
    objects: Vec<Object>,
    stack: Vec<Ref>,
    marks: Vec<usize>,
    memo: HashMap<usize, Ref>,
}

fn malformed() -> Error {
    Error::Invalid("its pickle is malformed or truncated".into())
}

impl Machine<'_> {
    fn take(&mut self, len: usize) -> Result<Range<usize>> {
        let end = self.at.checked_add(len).filter(|&end| end <= self.bytes.len()).ok_or_else(malformed)?;
        Ok(std::mem::replace(&mut self.at, end)..end)
    }

    fn number(&mut self, width: usize) -> Result<usize> {
        Ok(self.bytes[self.take(width)?].iter().rev().fold(0, |number, &byte| number << 8 | usize::from(byte)))
    }

    fn counted(&mut self, width: usize) -> Result<Range<usize>> {
        let len = self.number(width)?;
        self.take(len)
    }

    fn line(&mut self) -> Result<Range<usize>> {
        let len = self.bytes[self.at..].iter().position(|&byte| byte == b'\n').ok_or_else(malformed)?;
        self.take(len + 1).map(|line| line.start..line.end - 1)
    }

    fn integer(&mut self, width: usize) -> Result<Object> {
        let range = self.counted(width)?;
        let bytes = &self.bytes[range.clone()];
        let sign = if bytes.last().is_some_and(|last| *last >= 128) { -1 } else { 0 };
        Ok(match bytes.len() {
            0..=8 => Object::Int(bytes.iter().rev().fold(sign, |number, &byte| number << 8 | i64::from(byte))),
            _ => Object::Bytes(range),
        })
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

    /// Adds items, or keys and values, to the object on top.
    fn extend(&mut self, count: Option<usize>, has_keys: bool) -> Result<()> {
        let (new, top) = (self.pop_many(count)?, self.top()?);
        match (&mut self.objects[top], has_keys) {
            (Object::Sequence(items), false) | (Object::Dict(items), true) => items.extend(new),
            (Object::Call(call), false) => call.items.extend(new),
            (Object::Call(call), true) => call.entries.extend(new),
            _ => return Err(malformed()),
        }
        Ok(())
    }

    fn add(&mut self, object: Object) -> Ref {
        self.objects.push(object);
        self.objects.len() - 1
    }

    fn step(&mut self, code: u8) -> Result<()> {
        let call = |function, arguments| Object::Call(Box::new(Call { function, arguments, ..Call::default() }));
        let object = match code {
            0x80 => return self.take(1).map(drop),
            0x95 => return self.take(8).map(drop),
            0x98 => return Ok(()),
            b'(' => {
                self.marks.push(self.stack.len());
                return Ok(());
            }
            b'0' => return self.pop().map(drop),
            b'1' => return self.pop_many(None).map(drop),
            b'b' => {
                let (state, top) = (self.pop()?, self.top()?);
                let Object::Call(call) = &mut self.objects[top] else { return Err(malformed()) };
                call.state = Some(state);
                return Ok(());
            }
            b'q' | b'r' | 0x94 => {
                let slot = if code == 0x94 { self.memo.len() } else { self.number(if code == b'q' { 1 } else { 4 })? };
                self.memo.insert(slot, self.top()?);
                return Ok(());
            }
            b'h' | b'j' => {
                let slot = self.number(if code == b'h' { 1 } else { 4 })?;
                return self.memo.get(&slot).map(|&known| self.stack.push(known)).ok_or_else(malformed);
            }
            b'a' => return self.extend(Some(1), false),
            b'e' | 0x90 => return self.extend(None, false),
            b's' => return self.extend(Some(2), true),
            b'u' => return self.extend(None, true),
            b'N' => Object::None,
            0x88 | 0x89 => Object::Bool(code == 0x88),
            b'G' => Object::Float(f64::from_bits((self.number(8)? as u64).swap_bytes())),
            b'K' => Object::Int(self.number(1)? as i64),
            b'M' => Object::Int(self.number(2)? as i64),
            b'J' => Object::Int((self.number(4)? as u32 as i32).into()),
            0x8a => self.integer(1)?,
            0x8b => self.integer(4)?,
            b'C' => Object::Bytes(self.counted(1)?),
            b'B' => Object::Bytes(self.counted(4)?),
            0x8e | 0x96 => Object::Bytes(self.counted(8)?),
            0x8c | b'U' => Object::Text(self.counted(1)?),
            b'X' | b'T' => Object::Text(self.counted(4)?),
            0x8d => Object::Text(self.counted(8)?),
            b'c' => self.line().and_then(|_module| self.line()).map(Object::Global)?,
            0x93 => match self.pop_many(Some(2)).map(|pair| &self.objects[pair[1]])? {
                Object::Text(name) => Object::Global(name.clone()),
                _ => return Err(malformed()),
            },
            b')' | b']' | 0x8f => Object::Sequence(Vec::new()),
            b'}' => Object::Dict(Vec::new()),
            b't' | b'l' | 0x91 => Object::Sequence(self.pop_many(None)?),
            0x85..=0x87 => Object::Sequence(self.pop_many(Some(usize::from(code - 0x84)))?),
            b'R' | 0x81 => self.pop_many(Some(2)).map(|pair| call(pair[0], pair[1]))?,
            0x92 => {
                let parts = self.pop_many(Some(3))?;
                call(parts[0], self.add(Object::Sequence(parts[1..].to_vec())))
            }
            b'o' => {
                let parts = self.pop_many(None)?;
                let (class, arguments) = parts.split_first().ok_or_else(malformed)?;
                call(*class, self.add(Object::Sequence(arguments.to_vec())))
            }
            b'Q' => Object::Persistent(self.pop()?),
            _ => bail!("its pickle uses instruction {code:#04x}, which saved tensors do not need"),
        };
        let object = self.add(object);
        self.stack.push(object);
        Ok(())
    }
}
