//! A plan as source code, for formulas that are pointwise but for reductions along rows.

mod c;
mod program;
mod spelling;
mod torch;
mod trees;
mod triton;

use crate::plan::Plan;
use crate::{Result, bail};
use program::Program;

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
    let source = Program::new(plan).and_then(|program| match language {
        Language::C | Language::Cuda => c::source(&program, language),
        Language::Triton => triton::source(&program),
        Language::Torch => torch::source(&program),
    });
    source.map_err(|cause| cause.within("cannot emit this plan"))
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
