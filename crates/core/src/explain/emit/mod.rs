//! A plan as source code. `stages` turns it into a `program`, which `c` and `python` write out.

mod c;
mod functions;
mod index;
mod limits;
mod program;
mod python;
mod spelling;
mod stages;
mod trees;

use crate::plan::Plan;
use crate::{Result, bail};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Language {
    C,
    Cuda,
    Triton,
    Torch,
}

impl Language {
    pub fn parse(name: &str) -> Result<Self> {
        Ok(match name.to_lowercase().as_str() {
            "c" => Self::C,
            "cuda" => Self::Cuda,
            "triton" => Self::Triton,
            "torch" | "pytorch" => Self::Torch,
            _ => bail!("cannot emit {name:?}: use cuda, c, triton or torch"),
        })
    }

    fn is_c(self) -> bool {
        matches!(self, Self::C | Self::Cuda)
    }

    /// The Python module that has its functions.
    fn module(self) -> &'static str {
        if self == Self::Triton { "tl" } else { "torch" }
    }

    pub fn extension(self) -> &'static str {
        match self {
            Self::C => "c",
            Self::Cuda => "cu",
            Self::Triton => "triton.py",
            Self::Torch => "torch.py",
        }
    }
}

pub fn emit(plan: &Plan, language: Language) -> Result<String> {
    let plan = functions::spelled_out(plan)?;
    let source = stages::program(&plan).and_then(|program| match language {
        Language::C | Language::Cuda => c::source(&program, language),
        Language::Triton | Language::Torch => python::source(&program, language),
    });
    source.map_err(|cause| cause.within("cannot emit this plan"))
}

/// A table's entries, to go between brackets on a line at this depth.
fn listed(entries: &[i64], depth: usize) -> String {
    let line = |entries: &[i64]| entries.iter().map(i64::to_string).collect::<Vec<_>>().join(", ");
    match entries.chunks(16).map(line).collect::<Vec<_>>().as_slice() {
        [only] => only.clone(),
        lines => {
            let start = format!("\n{}", "    ".repeat(depth));
            lines.iter().map(|line| format!("{start}    {line},")).collect::<String>() + &start
        }
    }
}

/// Lines of source, indented.
#[derive(Default)]
struct Source {
    text: String,
    depth: usize,
}

impl Source {
    fn line(&mut self, line: impl AsRef<str>) {
        let indent = if line.as_ref().is_empty() { 0 } else { 4 * self.depth };
        self.text += &format!("{:indent$}{}\n", "", line.as_ref());
    }

    fn lines(&mut self, lines: Vec<String>) {
        lines.into_iter().for_each(|line| self.line(line));
    }

    /// A line that starts a block.
    fn open(&mut self, line: impl AsRef<str>) {
        self.line(line);
        self.depth += 1;
    }

    /// Ends a block, with a line if the language has one for that.
    fn close(&mut self, line: Option<&str>) {
        self.depth -= 1;
        line.into_iter().for_each(|line| self.line(line));
    }
}
