//! PyTorch, on tensors of `[ROWS, COLUMNS]` and `[ROWS, 1]`.

use super::program::{Kind, Program};
use super::spelling::{Spelling, helpers, operand};
use super::{Language, Source};
use crate::formula::Fold;
use crate::plan::order::Merge;
use crate::tensor::layout::Layout;
use crate::{Format, Result};

const HELPERS: [(&str, &str); 3] = [
    ("round_float16", "def round_float16(x):\n    return x.half().float()"),
    ("round_bfloat16", "def round_bfloat16(x):\n    return x.bfloat16().float()"),
    ("fma", "def fma(a, b, c):\n    return (a.double() * b.double() + c.double()).float()"),
];

/// An input, arranged so that it broadcasts over the table.
pub(super) fn as_table(program: &Program, name: &str, layout: &Layout) -> String {
    let viewed = match layout {
        _ if *layout == program.by_row() => return format!("{name}.reshape(ROWS, 1)"),
        _ if *layout == program.by_column() && program.columns() > 1 => return format!("{name}.reshape(1, COLUMNS)"),
        _ if *layout == program.in_order() => name.into(),
        _ => {
            let (sizes, strides): (Vec<usize>, Vec<isize>) = layout.axes().iter().rev().copied().unzip();
            // PyTorch has no negative strides: it starts from the other end of such an axis, and flips it.
            let backwards: Vec<usize> = (0..sizes.len()).filter(|&axis| strides[axis] < 0).collect();
            let first = layout.position(0)
                - backwards.iter().map(|&axis| (sizes[axis] - 1) * strides[axis].unsigned_abs()).sum::<usize>();
            let strides: Vec<usize> = strides.iter().map(|stride| stride.unsigned_abs()).collect();
            let flip = if backwards.is_empty() { String::new() } else { format!(".flip({backwards:?})") };
            format!("{name}.flatten().clone().as_strided({sizes:?}, {strides:?}, {first}){flip}")
        }
    };
    match program.table[2] {
        1 => format!("{viewed}.reshape(ROWS, COLUMNS)"),
        inner => format!("{viewed}.reshape(-1, COLUMNS, {inner}).mT.reshape(ROWS, COLUMNS)"),
    }
}

pub(super) fn source(program: &Program) -> Result<String> {
    let (spelling, mut body) =
        (Spelling { program, language: Language::Torch }, Source { depth: 1, ..Source::default() });
    for (nth, value) in program.values.iter().enumerate().filter(|(_, value)| value.name.is_some()) {
        let total =
            if let Kind::Reduce(..) = value.kind { reduction(spelling, nth, &mut body)? } else { String::new() };
        body.line(spelling.statement_from(nth, &total)?);
    }
    for (buffer, value, per_row) in &program.outputs {
        let mut text = operand(&spelling.term(*value)?);
        if program.values[*value].per_row && !per_row {
            text += ".expand(ROWS, COLUMNS)";
        }
        if program.table[2] > 1 && !per_row {
            text += &format!(".reshape(-1, {}, COLUMNS).mT", program.table[2]);
        }
        body.line(format!("{} = {text}.reshape({:?}).to(torch.{})", buffer.name, buffer.shape, buffer.dtype));
    }
    body.line(format!(
        "return {}",
        program.outputs.iter().map(|output| &output.0.name[..]).collect::<Vec<_>>().join(", ")
    ));

    let mut out = Source::default();
    out.lines(program.preface().iter().map(|line| format!("# {line}")).collect());
    out.line(format!("import torch\n\nROWS, COLUMNS = {}, {}\n\n", program.rows(), program.columns()));
    helpers(&body.text, &HELPERS).iter().for_each(|helper| out.line(format!("{helper}\n\n")));
    out.open(format!(
        "def run({}):",
        program.inputs.iter().map(|input| &input.name[..]).collect::<Vec<_>>().join(", ")
    ));
    if body.text.contains("constant(") {
        let device = program.inputs.first().map_or("None".into(), |first| format!("{}.device", first.name));
        out.line("# A tensor, because PyTorch may turn a division with a plain number into a product.");
        out.open("def constant(value):");
        out.line(format!(
            "return torch.full([ROWS, 1], value, dtype=torch.{}, device={device})\n",
            program.plan.working
        ));
    }
    Ok(out.text + &body.text)
}

/// Writes the lines that a reduction needs, and returns the expression of its result.
fn reduction(spelling: Spelling, nth: usize, out: &mut Source) -> Result<String> {
    let program = spelling.program;
    let ((how, split), (fold, terms)) = (program.reduction(nth, 1), program.fold(nth));
    // A fused product is exact in float64.
    let wide = |&factor: &usize| spelling.term(factor).map(|text| spelling.cast(&text, Format::Float64));
    let text = match program.values[terms].args() {
        factors if program.values[terms].step.fused => {
            format!("({} * {})", wide(&factors[0])?, wide(&factors[factors.len() - 1])?)
        }
        _ => operand(&spelling.term(terms)?),
    };
    let text = if program.values[terms].per_row { format!("{text}.expand(ROWS, COLUMNS)") } else { text };
    if let Some(trees) = &program.values[nth].step.trees {
        out.line(format!("terms = {text}"));
        return super::trees::reduction(spelling, nth, trees, out);
    }
    if program.values[nth].step.sum != Some(how) {
        return Ok(match fold {
            Fold::Max => format!("{text}.amax(1, keepdim=True)"),
            Fold::Min => format!("{text}.amin(1, keepdim=True)"),
            _ => format!("{text}.sum(1, keepdim=True, dtype=torch.float64)"),
        });
    }
    let kept = how.accumulator.max(program.plan.working);
    let add_up = |out: &mut Source, terms: String, is_wider: bool| {
        let sum = if is_wider { spelling.cast("total + terms", kept) } else { "total + terms".into() };
        out.line(format!("part, total = {terms}, constant(0.0)"));
        out.open("for terms in part.unbind(1):");
        out.line(format!("total = {}", spelling.rounded(&sum, how.accumulator)));
        out.close(None);
    };
    let padded = |text: &str, zeros: usize| {
        if zeros == 0 { text.into() } else { format!("torch.nn.functional.pad({text}, (0, {zeros}))") }
    };
    out.line(format!("# {}", spelling.about(nth)?));
    let whole = padded(&text, split.parts * split.length - program.columns());
    let arranged = match split.interleaved {
        true => format!("{whole}.reshape(ROWS, -1, {})", split.parts),
        false => format!("{whole}.reshape(ROWS, -1, {}).mT", split.length),
    };
    add_up(out, arranged, program.values[terms].step.fused);
    if split.parts < split.padded() {
        out.line(format!("total = {}", padded("total", split.padded() - split.parts)));
    }
    let mut count = split.padded();
    for merge in how.order.merges(count) {
        let width = if let Merge::Onto(width) = merge { width } else { count / 2 };
        match merge {
            Merge::Neighbours => {
                out.line(format!("total = {}", spelling.joined(nth, "total[:, 0::2]", "total[:, 1::2]")?))
            }
            _ if count == 2 * width => {
                out.line(format!(
                    "total = {}",
                    spelling.joined(nth, &format!("total[:, :{width}]"), &format!("total[:, {width}:]"))?
                ));
            }
            _ => add_up(out, format!("total.reshape(ROWS, -1, {width})"), false),
        }
        count = width;
    }
    Ok("total".into())
}
