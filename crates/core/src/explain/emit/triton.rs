//! Triton. A program takes a row, or a block of elements where there are no reductions.

use super::program::{Buffer, Kind, Program};
use super::spelling::{Spelling, helpers};
use super::{Language, Source};
use crate::formula::Fold;
use crate::plan::order::Merge;
use crate::{Format, Result};

const BLOCK: usize = 1024;

const HELPERS: [(&str, &str); 6] = [
    ("round_float16", "def round_float16(x):\n    return x.to(tl.float16).to(tl.float32)"),
    (
        "round_bfloat16",
        "def round_bfloat16(x):
    # By its bits, since Triton's interpreter does not round this conversion as a GPU does.
    bits = x.to(tl.uint32, bitcast=True)
    rounded = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
    return tl.where(x != x, x, rounded)",
    ),
    ("fma", "def fma(a, b, c):\n    return (a.to(tl.float64) * b.to(tl.float64) + c.to(tl.float64)).to(tl.float32)"),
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

pub(super) fn source(program: &Program) -> Result<String> {
    let (spelling, mut body) = (Spelling { program, language: Language::Triton }, Source::default());
    kernel(spelling, &mut body)?;
    launcher(program, &mut body);
    let mut out = Source::default();
    out.lines(program.preface().iter().map(|line| format!("# {line}")).collect());
    out.line("import torch\nimport triton\nimport triton.language as tl\n");
    out.line(format!("ROWS, COLUMNS = tl.constexpr({}), tl.constexpr({})\n\n", program.rows(), program.columns()));
    helpers(&body.text, &HELPERS).iter().for_each(|helper| out.line(format!("@triton.jit\n{helper}\n\n")));
    Ok(out.text + &body.text)
}

fn names<'a>(buffers: impl IntoIterator<Item = &'a Buffer>) -> String {
    buffers.into_iter().map(|buffer| &buffer.name[..]).collect::<Vec<_>>().join(", ")
}

fn all_buffers<'a>(program: &'a Program) -> impl Iterator<Item = &'a Buffer> {
    program.inputs.iter().chain(program.outputs.iter().map(|output| &output.0))
}

fn kernel(spelling: Spelling, out: &mut Source) -> Result<()> {
    let program = spelling.program;
    let store = |buffer: &Buffer, value: usize, at: &str, mask: &str| -> Result<String> {
        let text = spelling.term(value)?;
        let text = if buffer.dtype.format() == Some(Format::BFloat16) {
            spelling.rounded(&text, Format::BFloat16)
        } else {
            text
        };
        Ok(format!("tl.store({} + {at}, {text}{mask})", buffer.name))
    };
    out.open(format!("@triton.jit\ndef kernel({}):", names(all_buffers(program))));
    let is_pointwise = program.columns() == 1;
    if is_pointwise {
        out.line(format!("row = tl.program_id(0).to(tl.int64) * {BLOCK} + tl.arange(0, {BLOCK})"));
        out.line("inside = row < ROWS");
    } else {
        out.line("row = tl.program_id(0).to(tl.int64) + tl.arange(0, 1)");
    }
    for nth in program.once_a_row() {
        if let Kind::Reduce(..) = program.values[nth].kind {
            reduction(spelling, nth, out)?;
        }
        out.line(spelling.statement(nth)?);
    }
    let (short, long): (Vec<_>, Vec<_>) = program.outputs.iter().partition(|output| output.2);
    for (buffer, value, _) in short {
        out.line(store(buffer, *value, "row", if is_pointwise { ", inside" } else { "" })?);
    }
    if !long.is_empty() {
        let block = program.columns().next_power_of_two().min(BLOCK);
        out.open(format!("for step in range({}):", program.columns().div_ceil(block)));
        out.line(format!("col = step * {block} + tl.arange(0, {block})"));
        out.line(format!("i, inside = {}, col < COLUMNS", spelling.element()));
        out.lines(spelling.along_row(long.iter().map(|output| output.1))?);
        for (buffer, value, _) in long {
            out.line(store(buffer, *value, "i", ", inside")?);
        }
    }
    out.depth = 0;
    Ok(())
}

/// Leaves the result in `total`.
fn reduction(spelling: Spelling, nth: usize, out: &mut Source) -> Result<()> {
    let program = spelling.program;
    if let Some(trees) = &program.values[nth].step.trees {
        let total = super::trees::reduction(spelling, nth, trees, out)?;
        out.line(format!("total = {total}"));
        return Ok(());
    }
    let ((how, split), (fold, terms)) = (program.reduction(nth, BLOCK), program.fold(nth));
    let (wide, mut count) = (spelling.type_name(how.accumulator.max(program.plan.working)), split.padded());
    out.line(format!("# {}", spelling.about(nth)?));
    out.line(format!("part = tl.arange(0, {count})"));
    out.line(format!("total = tl.full([{count}], {}, {wide})", spelling.literal(fold.step().1)));
    out.open(format!("for step in range({}):", split.length));
    out.line(match split.interleaved {
        true => format!("col = step * {} + part", split.parts),
        false => format!("col = part * {} + step", split.length),
    });
    let has_terms = if split.parts < count {
        format!("(col < COLUMNS) & (part < {})", split.parts)
    } else {
        "col < COLUMNS".into()
    };
    out.line(format!("i, inside = {}, {has_terms}", spelling.element()));
    out.lines(spelling.along_row([terms])?);
    out.line(format!("total = tl.where(inside, {}, total)", spelling.with_term(nth, "total")?));
    out.close(None);
    if program.values[nth].step.sum != Some(how) {
        let folded = format!("tl.{}(total, 0, keep_dims=True)", format!("{fold:?}").to_lowercase());
        // Triton's extremes pass over a NaN.
        let nan = if fold == Fold::Sum { "" } else { " + tl.sum(tl.where(total != total, total, 0.0), 0)" };
        out.line(format!("total = {folded}{nan}"));
        return Ok(());
    }
    for merge in how.order.merges(count) {
        let width = if let Merge::Onto(width) = merge { width } else { count / 2 };
        let rounded = |text: String| spelling.rounded(&text, how.accumulator);
        match merge {
            Merge::Neighbours => {
                out.line(format!("total = {}", rounded(format!("tl.sum(total.reshape({width}, 2), 1)"))))
            }
            _ if count == 2 * width => {
                out.line(format!("total = {}", rounded(format!("tl.sum(total.reshape(2, {width}), 0)"))))
            }
            _ => {
                out.line(format!(
                    "terms, total = total.reshape({}, {width}), tl.zeros([{width}], {wide})",
                    count / width
                ));
                out.open(format!("for step in range({}):", count / width));
                let picked =
                    format!("tl.sum(tl.where(tl.arange(0, {})[:, None] == step, terms, 0.0), 0)", count / width);
                out.line(format!("total = {}", spelling.joined(nth, "total", &picked)?));
                out.close(None);
            }
        }
        count = width;
    }
    Ok(())
}

fn launcher(program: &Program, out: &mut Source) {
    out.open(format!("\n\ndef run({}):", names(&program.inputs)));
    let device = program.inputs.first().map_or("None".into(), |first| format!("{}.device", first.name));
    for (buffer, ..) in &program.outputs {
        out.line(format!(
            "{} = torch.empty({:?}, dtype=torch.{}, device={device})",
            buffer.name, buffer.shape, buffer.dtype
        ));
    }
    let programs = if program.columns() == 1 { program.rows().div_ceil(BLOCK) } else { program.rows() };
    out.line(format!("kernel[({programs},)]({}, enable_fp_fusion=False)", names(all_buffers(program))));
    out.line(format!("return {}", names(program.outputs.iter().map(|output| &output.0))));
}
