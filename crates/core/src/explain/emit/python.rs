//! Triton and PyTorch, on blocks of `[rows, columns]`. A Triton program takes some rows, and PyTorch takes all.

use super::Language::{Torch, Triton};
use super::program::{Buffer, Program, Role, Store};
use super::spelling::{Spelling, helpers, operand};
use super::{Language, Source, listed, trees};
use crate::formula::Fold;
use crate::plan::order::Merge;
use crate::{Format, Result};

/// How many elements a block should have in Triton and in PyTorch.
const TRITON_BLOCK: usize = 1 << 11;
const TORCH_BLOCK: usize = 1 << 22;

/// `tl.` stands for `torch.` too.
const IN_BOTH: [(&str, &str); 3] = [
    ("round_float16", "def round_float16(x):\n    return x.to(tl.float16).to(tl.float32)"),
    (
        "wrap_index",
        "def wrap_index(index, size):
    index = tl.where(index < 0, index + size, index)
    return tl.where((index >= 0) & (index < size), index, -1.0).to(tl.int64)",
    ),
    (
        "rounding_error",
        "def rounding_error(a, b):\n    taken = (a + b) - a\n    return (a - ((a + b) - taken)) + (b - taken)",
    ),
];

const IN_TORCH: [(&str, &str); 4] = [
    ("round_bfloat16", "def round_bfloat16(x):\n    return x.bfloat16().float()"),
    (
        "round_tf32",
        "def round_tf32(x):
    bits = x.view(torch.int32)
    return torch.where(x != x, x, ((bits + 0xFFF + (bits >> 13 & 1)) >> 13 << 13).view(torch.float32))",
    ),
    (
        "truncate_tf32",
        "def truncate_tf32(x):\n    return torch.where(x != x, x, (x.view(torch.int32) >> 13 << 13).view(torch.float32))",
    ),
    (
        "fma",
        "def fma(a, b, c):
    # The product is exact in float64. An inexact sum gets an odd last bit, so that two roundings act as one.
    product, c = a.double() * b.double(), c.double()
    total, error = product + c, rounding_error(product, c)
    must_move = (error.abs() > 0) & (total.view(torch.int64) & 1 == 0)
    return torch.where(must_move, total.nextafter(error * torch.inf), total).float()",
    ),
];

const IN_TRITON: [(&str, &str); 6] = [
    (
        "round_bfloat16",
        "def round_bfloat16(x):
    # By its bits, since Triton's interpreter does not round this conversion as a GPU does.
    bits = x.to(tl.uint32, bitcast=True)
    rounded = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
    return tl.where(x != x, x, rounded)",
    ),
    (
        "round_tf32",
        "def round_tf32(x):
    bits = x.to(tl.uint32, bitcast=True)
    return tl.where(x != x, x, ((bits + 0xFFF + (bits >> 13 & 1)) >> 13 << 13).to(tl.float32, bitcast=True))",
    ),
    (
        "truncate_tf32",
        "def truncate_tf32(x):
    return tl.where(x != x, x, (x.to(tl.uint32, bitcast=True) >> 13 << 13).to(tl.float32, bitcast=True))",
    ),
    (
        "pow_wide",
        "def pow_wide(x, y):
    size = tl.where(y == 0, 1.0, tl.exp(y * tl.log(tl.abs(x))))
    of_negative = tl.where(tl.floor(y) != y, float(\"nan\"), tl.where(tl.floor(y / 2) * 2 == y, size, -size))
    return tl.where(x < 0, of_negative, size)",
    ),
    (
        "tanh_wide",
        "def tanh_wide(x):\n    return tl.where(tl.abs(x) < 1e-4, x * (1 - x * x / 3), 1 - 2 / (tl.exp(2 * x) + 1))",
    ),
    (
        "log1p_wide",
        "def log1p_wide(x):\n    return tl.where(tl.abs(x) < 1e-5, x * (1 - x / 2 + x * x / 3), tl.log(1 + x))",
    ),
];

struct Writer<'a, 'b> {
    spelling: Spelling<'a>,
    /// How many columns a block has where their order is free.
    width: usize,
    out: &'b mut Source,
}

pub(super) fn source(program: &Program, language: Language) -> Result<String> {
    let (mut body, mut calls) = (Source::default(), Vec::new());
    let decorator = if language == Triton { "@triton.jit\n" } else { "" };
    for (nth, stage) in program.stages.iter().enumerate() {
        let (name, buffers) = program.signature(nth);
        let arguments = names(buffers.iter().map(|&buffer| &program.buffers[buffer]));
        let width = match language {
            _ if stage.scatter.is_some() => 1,
            Triton => stage.columns.next_power_of_two().min(TRITON_BLOCK),
            _ => stage.columns.min((TORCH_BLOCK / stage.rows).next_power_of_two()),
        };
        body.open(format!("{decorator}def {name}({arguments}):"));
        let height = Writer { spelling: Spelling { program, stage, language, is_wide: false }, width, out: &mut body }
            .stage()?;
        body.close(Some("\n"));
        calls.push(match language {
            Triton => format!("{name}[({},)]({arguments}, enable_fp_fusion=False)", stage.rows.div_ceil(height)),
            _ => format!("{name}({arguments})"),
        });
    }
    launcher(program, calls, &mut body);

    let mut out = Source::default();
    out.lines(program.preface().iter().map(|line| format!("# {line}")).collect());
    out.line(if language == Triton {
        "import torch\nimport triton\nimport triton.language as tl\n\n"
    } else {
        "import torch\n\n"
    });
    let own: &[_] = if language == Triton { &IN_TRITON } else { &IN_TORCH };
    for helper in helpers(&body.text, &[own, &IN_BOTH].concat()) {
        out.line(format!("{decorator}{}\n\n", helper.replace("tl.", &format!("{}.", language.module()))));
    }
    if language == Torch && body.text.contains("constant(") {
        out.open("def constant(value):");
        out.line("# A tensor, because PyTorch may turn a division by a plain number into a product.");
        out.line(format!("return torch.full([1, 1], value, dtype=torch.{})\n\n", program.plan.working));
    }
    Ok(out.text + &body.text)
}

fn names<'a>(buffers: impl IntoIterator<Item = &'a Buffer>) -> String {
    buffers.into_iter().map(|buffer| &buffer.name[..]).collect::<Vec<_>>().join(", ")
}

fn launcher(program: &Program, calls: Vec<String>, out: &mut Source) {
    out.open(format!("def run({}):", names(program.buffers_of(Role::Input))));
    let device =
        program.buffers_of(Role::Input).next().map_or("\"cpu\"".into(), |first| format!("{}.device", first.name));
    out.open(format!("with torch.device({device}):"));
    for Buffer { name, dtype, shape, role } in &program.buffers {
        out.line(match role {
            Role::Input => format!("{name} = {name}.contiguous().flatten()"),
            Role::Table(entries) => format!("{name} = torch.tensor([{}])", listed(entries, 2)),
            _ => format!("{name} = torch.empty({}, dtype=torch.{dtype})", shape.iter().product::<usize>()),
        });
    }
    out.lines(calls);
    out.close(None);
    let outputs = program.buffers_of(Role::Output).map(|output| format!("{}.reshape({:?})", output.name, output.shape));
    out.line(format!("return {}", outputs.collect::<Vec<_>>().join(", ")));
}

impl Writer<'_, '_> {
    /// Writes a stage's body, and returns how many rows a block has.
    fn stage(&mut self) -> Result<usize> {
        let (spelling, stage) = (self.spelling, self.spelling.stage);
        let is_long = stage.stores.iter().any(|store| !store.per_row);
        let height = self.rows(is_long);
        for nth in stage.once_a_row() {
            let total = match &stage.values[nth].step.trees {
                Some(own) => trees::reduction(spelling, nth, own, self.out)?,
                None if stage.values[nth].is_reduction() => self.reduction(nth)?,
                None => String::new(),
            };
            self.out.line(spelling.statement_from(nth, &total)?);
        }
        stage.stores.iter().filter(|store| store.per_row).try_for_each(|store| self.store(store))?;
        if is_long {
            let (steps, width) = (stage.columns.div_ceil(self.width), self.width);
            self.out.open(format!("for step in range({steps}):"));
            self.columns(&format!("step * {width} + {}", spelling.lanes(width)), steps * width > stage.columns);
            self.out.lines(spelling.along_row(stage.roots(false))?);
            stage.stores.iter().filter(|store| !store.per_row).try_for_each(|store| self.store(store))?;
            self.out.close(None);
        }
        Ok(height)
    }

    fn rows(&mut self, is_long: bool) -> usize {
        let (spelling, stage) = (self.spelling, self.spelling.stage);
        if spelling.language == Torch {
            self.out.line(format!("ROWS, COLUMNS = {}, {}", stage.rows, stage.columns));
            self.out.line("row = torch.arange(ROWS)[:, None]");
            return stage.rows;
        }
        let widths = stage.split_reductions().map(|nth| spelling.reduction(nth, self.width).1.padded());
        let widest = widths.chain(is_long.then_some(self.width)).max().unwrap_or(1);
        // A scatter must not take a row twice.
        let most =
            if stage.scatter.is_some() { 1 << stage.rows.trailing_zeros() } else { stage.rows.next_power_of_two() };
        let height = (TRITON_BLOCK / widest).clamp(1, most);
        for (name, size) in [("ROWS", stage.rows), ("COLUMNS", stage.columns), ("BLOCK", height)] {
            self.out.line(format!("{name}: tl.constexpr = {size}"));
        }
        self.out.line("row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]");
        if !stage.rows.is_multiple_of(height) {
            self.out.line("row = tl.minimum(row, ROWS - 1)  # Lanes past the end repeat the last row.");
        }
        height
    }

    /// Lanes past the end repeat the last column, so that no access needs a mask.
    fn columns(&mut self, columns: &str, is_ragged: bool) {
        self.out.line(match self.spelling.language {
            _ if !is_ragged => format!("col = {columns}"),
            Triton => format!("col = tl.minimum({columns}, COLUMNS - 1)"),
            _ => format!("col = torch.clamp({columns}, max=COLUMNS - 1)"),
        });
    }

    fn store(&mut self, store: &Store) -> Result<()> {
        let (spelling, buffer) = (self.spelling, &self.spelling.program.buffers[store.buffer]);
        let (name, at, mut value) = (&buffer.name, spelling.term(store.at)?, spelling.stored(store)?);
        let is_inside = spelling.stage.scatter.map(|scatter| spelling.condition(scatter.target)).transpose()?;
        if spelling.language == Torch {
            value = is_inside.map_or(operand(&value), |inside| format!("torch.where({inside}, {value}, {name}[{at}])"));
            self.out.line(format!("{name}[{at}] = {value}.to(torch.{})", buffer.dtype));
            return Ok(());
        }
        if buffer.dtype.format() == Some(Format::BFloat16) {
            value = spelling.rounded(&value, Format::BFloat16);
        }
        match is_inside {
            Some(inside) => {
                self.out.lines(vec![format!("tl.store({name} + {at}, {value}, {inside})"), "tl.debug_barrier()".into()])
            }
            None => self.out.line(format!("tl.store({name} + {at}, {value})")),
        }
        Ok(())
    }

    /// Writes a reduction whose partial sums lie side by side, and returns the name of its result.
    fn reduction(&mut self, nth: usize) -> Result<String> {
        let (spelling, stage, module) = (self.spelling, self.spelling.stage, self.spelling.language.module());
        let ((how, split), (fold, term)) = (spelling.reduction(nth, self.width), stage.fold(nth));
        let (count, neutral) = (split.padded(), spelling.filled_block(split.padded(), fold.step().1, nth));
        self.out.line(format!("# {}", spelling.about(nth)?));
        self.out.line(format!("part = {}", spelling.lanes(count)));
        self.out.line(match spelling.bias(nth)? {
            Some(bias) => format!("total = {module}.where(part == 0, {bias}, {neutral})"),
            None => format!("total = {neutral}"),
        });
        self.out.open(format!("for step in range({}):", split.length));
        let column = match split.interleaved {
            _ if count == 1 => "step + part".into(),
            true => format!("step * {} + part", split.parts),
            false => format!("part * {} + step", split.length),
        };
        let (is_ragged, mut next) = (count * split.length > stage.columns, spelling.with_term(nth, "total")?);
        if is_ragged {
            let is_used = if split.parts < count { format!(" & (part < {})", split.parts) } else { String::new() };
            self.out.line(format!("inside = ({column} < COLUMNS){is_used}"));
            next = format!("{module}.where(inside, {next}, total)");
        }
        self.columns(&column, is_ragged);
        self.out.lines(spelling.along_row([term])?);
        self.out.line(format!("total = {next}"));
        self.out.close(None);
        if stage.values[nth].step.sum == Some(how) {
            how.order.merges(count).into_iter().try_fold(count, |count, merge| self.merge(nth, merge, count))?;
            return Ok("total".into());
        }
        let name = format!("{fold:?}").to_lowercase();
        self.out.line(match (spelling.language, fold) {
            (_, Fold::Sum) => format!("total = {module}.sum(total, 1)[:, None]"),
            (Torch, _) => format!("total = torch.a{name}(total, 1)[:, None]"),
            // Triton's extremes pass over a NaN.
            _ => format!("total = (tl.{name}(total, 1) - tl.sum(tl.where(total != total, total, 0.0), 1))[:, None]"),
        });
        Ok("total".into())
    }

    /// One round of adding `count` partial sums. Returns how many are left.
    fn merge(&mut self, nth: usize, merge: Merge, count: usize) -> Result<usize> {
        let (spelling, module, rows) = (self.spelling, self.spelling.language.module(), self.spelling.block_rows());
        let width = if let Merge::Onto(width) = merge { width } else { count / 2 };
        let pairs = match merge {
            Merge::Neighbours => format!("{module}.sum(total.reshape({rows}, {width}, 2), 2)"),
            _ if count == 2 * width => format!("{module}.sum(total.reshape({rows}, 2, {width}), 1)"),
            _ => {
                let (steps, zeros) = (count / width, spelling.filled_block(width, 0.0, nth));
                self.out.line(format!("terms, total = total.reshape({rows}, {steps}, {width}), {zeros}"));
                self.out.open(format!("for step in range({steps}):"));
                let picked = match spelling.language {
                    Torch => "terms[:, step]".into(),
                    _ => format!("tl.sum(tl.where(tl.arange(0, {steps})[None, :, None] == step, terms, 0.0), 1)"),
                };
                self.out.line(format!("total = {}", spelling.joined(nth, "total", &picked)?));
                self.out.close(None);
                return Ok(width);
            }
        };
        self.out.line(format!("total = {}", spelling.rounded(&pairs, spelling.reduction(nth, 1).0.accumulator)));
        Ok(width)
    }
}
