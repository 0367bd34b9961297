//! The line of the user's code behind each operation.

use std::fmt;

use rustc_hash::FxHashMap;
use winnow::Parser;
use winnow::ascii::digit1;
use winnow::combinator::separated_pair;

use crate::ir::syntax::{MAX_DEPTH, name, string, unescaped};

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Line {
    pub file: String,
    pub number: usize,
}

/// As "kernel.py:42".
impl fmt::Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file.rsplit(['/', '\\']).next().unwrap_or_default(), self.number)
    }
}

pub struct Lines<'a> {
    aliases: FxHashMap<&'a str, &'a str>,
    /// The start of the paths of Triton's own functions, such as `tl.sum`. These count as the line that calls them.
    library: &'a str,
    places: FxHashMap<Line, usize>,
    /// The first stands for an unknown line.
    pub all: Vec<Line>,
}

impl<'a> Lines<'a> {
    pub fn new(aliases: &[(&'a str, &'a str)], library: &'a str) -> Self {
        let aliases = aliases.iter().copied().collect();
        Self { aliases, library, places: FxHashMap::default(), all: vec![Line::default()] }
    }

    /// A location is a line, an alias, or a variable's name around another location.
    fn resolve(&self, mut location: &'a str) -> Option<Line> {
        for _ in 0..MAX_DEPTH {
            if let Ok((file, number)) = separated_pair(string, ':', digit1.parse_to()).parse_peek(location).map(|r| r.1)
            {
                return Some(Line { file: unescaped(file), number });
            }
            location = match location.strip_prefix('#') {
                Some(alias) => self.aliases.get(name.parse_peek(alias).ok()?.1)?,
                None => string.parse_peek(location).ok()?.0.strip_prefix('(')?,
            };
        }
        None
    }

    /// The place of a location in `all`, if it is in the user's code.
    pub fn place_of(&mut self, location: &'a str) -> Option<usize> {
        let line = self.resolve(location).filter(|line| !line.file.starts_with(self.library))?;
        Some(*self.places.entry(line).or_insert_with_key(|line| {
            self.all.push(line.clone());
            self.all.len() - 1
        }))
    }
}
