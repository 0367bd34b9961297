//! Undefined behaviour of a kernel, and the messages that describe it.

use crate::ir::Line;
use crate::memory::races::{Access, Kind};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FaultKind {
    OutOfBounds,
    Race,
    /// It read memory that nothing had written. That is harmless if the value is then dropped.
    Unwritten,
    /// Every unfinished program waits for something that cannot happen.
    Hang,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Fault {
    pub kind: FaultKind,
    pub line: Line,
    pub message: String,
}

impl FaultKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::OutOfBounds => "out_of_bounds",
            Self::Race => "race",
            Self::Unwritten => "unwritten",
            Self::Hang => "hang",
        }
    }
}

fn verb(kind: Kind) -> &'static str {
    match kind {
        Kind::Read | Kind::VolatileRead => "reads",
        Kind::Write => "writes",
        Kind::Atomic => "atomically updates",
    }
}

pub fn program_name([x, y, z]: [u32; 3]) -> String {
    if (y, z) == (0, 0) { format!("program {x}") } else { format!("program ({x}, {y}, {z})") }
}

/// `tensor` is its name and number of elements, and `first` the first element that lies outside.
pub fn out_of_bounds(access: Access, count: usize, tensor: Option<(&str, usize)>, first: i64) -> String {
    let (who, verb, plural) = (program_name(access.program), verb(access.kind), if count == 1 { "" } else { "s" });
    let Some((name, elements)) = tensor else { return format!("{who} {verb} at an address that is in no tensor") };
    let side = if first < 0 { "before the start" } else { "past the end" };
    format!(
        "{who} {verb} {count} element{plural} {side} of `{name}`, first at offset {first} of {elements}; \
         check this line's mask and offsets"
    )
}

pub fn race(own: Access, other: Access, (name, element): (&str, usize), other_line: &Line) -> String {
    format!(
        "{} {} element {element} of `{name}`, which {} {} at {other_line}; programs run in any order, \
         so use an atomic, a lock or another launch",
        program_name(own.program),
        verb(own.kind),
        program_name(other.program),
        verb(other.kind),
    )
}

pub fn unwritten(access: Access, name: &str) -> String {
    format!("{} reads elements of `{name}` that nothing has written", program_name(access.program))
}
