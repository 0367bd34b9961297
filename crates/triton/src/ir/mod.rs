//! A kernel as a flat list of instructions over numbered slots. Calls are inlined, and loops and branches are jumps,
//! so a program that waits for another is only a position and its slots.

mod flatten;
mod lines;
mod passes;
mod select;
mod syntax;

pub use lines::Line;

use crate::Result;
use crate::ops::{Atomic, Dot, Pointwise, Ptx, ScaledDot};
use crate::types::Type;

pub type Slot = usize;
pub type Label = usize;

/// The function of a reduction, a scan or a map. It lies among the other instructions, and ends in a `Return`.
#[derive(Debug, Clone)]
pub struct Region {
    pub entry: Label,
    pub parameters: Vec<Slot>,
    pub results: Vec<Slot>,
    /// It must run one lane at a time.
    pub has_branches: bool,
}

#[derive(Debug, Clone)]
pub enum Op {
    Label(Label),
    Jump(Label),
    JumpUnless(Label),
    /// The jump back in a `while` loop. The arguments are what the loop carries.
    Repeat(Label),
    Return,

    Constant(u64),
    /// The same lanes in another slot, perhaps in another shape.
    Copy,
    Pointwise(Pointwise),
    Ptx(Box<Ptx>),
    ProgramId(usize),
    ProgramCount(usize),
    /// With its first number.
    Range(i64),

    Broadcast,
    Transpose(Vec<usize>),
    Join,
    Split,
    Concatenate,
    Gather(usize),
    Histogram,
    Reduce(usize, Region),
    Scan {
        axis: usize,
        reverse: bool,
        region: Region,
    },
    /// With the number of lanes that the function takes at once.
    Map(usize, Region),
    Dot(Dot),
    ScaledDot(ScaledDot),

    /// Of pointers, and perhaps a mask and the value of masked lanes.
    Load {
        is_volatile: bool,
    },
    /// Of pointers, values and perhaps a mask.
    Store,
    /// Of pointers, values and perhaps a mask. A compare-and-swap has the expected values, then the new ones.
    Atomic(Atomic),
    /// Of a pointer, sizes, strides and perhaps offsets.
    MakeWindow {
        pads_nan: bool,
    },
    Advance,
    /// The pointers and the mask of a window's block, and the value of the lanes outside. The further arguments are
    /// offsets, of which the first may be a list of rows.
    Locate {
        checked: Vec<usize>,
        pads_nan: bool,
    },
    /// Of a window and what was loaded through it, which a descriptor may round to TF32.
    Loaded,

    Assert(String),
    /// With a prefix, and whether each argument has a sign.
    Print(String, Vec<usize>),
    /// An unsupported operation. It is an error only if a program reaches it.
    Unsupported(String),
}

impl Op {
    /// Whether it may be left out if nothing uses its results. A GPU's compiler drops such a load too.
    fn is_pure(&self) -> bool {
        use Op::*;
        !self.is_control()
            && !matches!(self, Store | Atomic(_) | Load { is_volatile: true } | Assert(_) | Print(..) | Unsupported(_))
    }

    fn is_control(&self) -> bool {
        matches!(self, Op::Label(_) | Op::Jump(_) | Op::JumpUnless(_) | Op::Repeat(_) | Op::Return)
    }

    fn region(&self) -> Option<&Region> {
        match self {
            Op::Reduce(_, region) | Op::Scan { region, .. } | Op::Map(_, region) => Some(region),
            _ => None,
        }
    }
}

#[derive(Debug, Clone)]
pub struct Instruction {
    pub op: Op,
    pub args: Vec<Slot>,
    pub results: Vec<Slot>,
    /// Its place in [`Kernel::lines`].
    pub line: usize,
    /// The slots that nothing reads after it.
    pub frees: Vec<Slot>,
}

#[derive(Debug, Default)]
pub struct Kernel {
    pub(crate) instructions: Vec<Instruction>,
    /// The place of each label among the instructions.
    pub(crate) labels: Vec<usize>,
    pub(crate) types: Vec<Type>,
    pub(crate) constants: Vec<(Slot, u64)>,
    pub(crate) parameters: Vec<Slot>,
    /// For each parameter, whether the kernel may write through it. None if it may write anywhere.
    pub(crate) written: Option<Vec<bool>>,
    /// The bytes of the smallest element that a pointer is cast to.
    pub(crate) smallest_cast: usize,
    /// A program can observe another's progress, from an atomic's result or a volatile load.
    pub(crate) synchronises: bool,
    /// The first stands for an unknown line.
    pub lines: Vec<Line>,
}

impl Kernel {
    /// Reads a module in MLIR's generic form. Code in files that start with `library` counts as the line that calls it.
    pub fn read(text: &str, library: &str) -> Result<Self> {
        let mut kernel = flatten::flatten(&syntax::read(text)?, library)?;
        passes::run(&mut kernel);
        Ok(kernel)
    }
}
