//! C and CUDA. In CUDA a block takes a row, and its threads take the partial sums and the columns.

use super::program::{Buffer, Kind, Program};
use super::spelling::{Spelling, helpers};
use super::{Language, Source};
use crate::plan::order::Merge;
use crate::{Format, Result, ensure};

const THREADS: usize = 256;

/// The partial sums of all reductions live in shared memory, or on the stack.
const MOST_PARTIAL_BYTES: [usize; 2] = [1 << 20, 48 << 10];

const IN_C: [(&str, &str); 4] = [
    ("round_float16", "static inline float round_float16(float x) { return (_Float16)x; }"),
    ("round_bfloat16", "static inline float round_bfloat16(float x) { return from_bfloat16(to_bfloat16(x)); }"),
    (
        "to_bfloat16",
        "static inline uint16_t to_bfloat16(float x) {
    uint32_t bits = (union { float x; uint32_t bits; }){x}.bits;
    return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}",
    ),
    (
        "from_bfloat16",
        "static inline float from_bfloat16(uint32_t bits) { return (union { uint32_t bits; float x; }){bits << 16}.x; }",
    ),
];

const IN_CUDA: [(&str, &str); 2] = [
    ("round_float16", "__device__ inline float round_float16(float x) { return (float)(__half)x; }"),
    ("round_bfloat16", "__device__ inline float round_bfloat16(float x) { return (float)(__nv_bfloat16)x; }"),
];

struct Writer<'a> {
    spelling: Spelling<'a>,
    is_cuda: bool,
    out: Source,
    partial_bytes: usize,
}

pub(super) fn source(program: &Program, language: Language) -> Result<String> {
    let is_cuda = language == Language::Cuda;
    let mut writer =
        Writer { spelling: Spelling { program, language }, is_cuda, out: Source::default(), partial_bytes: 0 };
    writer.kernel()?;
    let (body, formats) = (writer.out.text, program.formats());
    ensure!(writer.partial_bytes <= MOST_PARTIAL_BYTES[usize::from(is_cuda)], TooLarge: "its sums keep too many partial results");

    let mut out = Source::default();
    out.lines(program.preface().iter().map(|line| format!("// {line}")).collect());
    if is_cuda {
        let blocks = if program.columns() == 1 { "any number of" } else { "ROWS" };
        out.line(format!("// Launch {blocks} blocks of {THREADS} threads. Compile without --use_fast_math."));
        let headers = [(Format::Float16, "#include <cuda_fp16.h>"), (Format::BFloat16, "#include <cuda_bf16.h>")];
        headers.iter().filter(|(format, _)| formats.contains(format)).for_each(|(_, header)| out.line(header));
        for (name, bits) in
            [("INFINITY", "0x7f800000"), ("NAN", "0x7fc00000")].iter().filter(|row| body.contains(row.0))
        {
            out.line(format!("#ifndef {name}\n#define {name} __int_as_float({bits})\n#endif"));
        }
    } else {
        out.line("// Compile with -ffp-contract=off, and without -ffast-math.\n#include <math.h>\n#include <stdint.h>");
    }
    out.line(format!("\nstatic const long long ROWS = {}, COLUMNS = {};\n", program.rows(), program.columns()));
    helpers(&body, if is_cuda { &IN_CUDA } else { &IN_C }).iter().for_each(|helper| out.line(format!("{helper}\n")));
    Ok(out.text + &body)
}

impl Writer<'_> {
    /// A loop whose turns are independent, so that CUDA gives them to a block's threads.
    fn open_loop(&mut self, name: &str, end: impl std::fmt::Display) {
        self.out.open(match self.is_cuda {
            true => format!("for (long long {name} = threadIdx.x; {name} < {end}; {name} += blockDim.x) {{"),
            false => format!("for (long long {name} = 0; {name} < {end}; {name}++) {{"),
        });
    }

    fn close(&mut self) {
        self.out.close(Some("}"));
    }

    fn wait_for_block(&mut self) {
        self.is_cuda.then(|| self.out.line("__syncthreads();"));
    }

    fn kernel(&mut self) -> Result<()> {
        let (spelling, program) = (self.spelling, self.spelling.program);
        let pointer = |qualifier: &str, buffer: &Buffer| {
            format!(
                "{qualifier}{} *{}",
                spelling.type_name(buffer.dtype.format().unwrap_or(Format::Float32)),
                buffer.name
            )
        };
        let inputs = program.inputs.iter().map(|buffer| pointer("const ", buffer));
        let parameters: Vec<String> =
            inputs.chain(program.outputs.iter().map(|output| pointer("", &output.0))).collect();
        let entry = if self.is_cuda { "extern \"C\" __global__ " } else { "" };
        self.out.open(format!("{entry}void kernel({}) {{", parameters.join(", ")));
        let block_takes_row = self.is_cuda && program.columns() > 1;
        match self.is_cuda {
            _ if block_takes_row => self.out.line("long long row = blockIdx.x;"),
            true => {
                self.out.line("long long step = (long long)gridDim.x * blockDim.x;");
                self.out.open(
                    "for (long long row = (long long)blockIdx.x * blockDim.x + threadIdx.x; row < ROWS; row += step) {",
                );
            }
            false => self.open_loop("row", "ROWS"),
        }
        for nth in program.once_a_row() {
            match program.values[nth].kind {
                Kind::Reduce(..) if let Some(trees) = &program.values[nth].step.trees => {
                    let total = super::trees::reduction(spelling, nth, trees, &mut self.out)?;
                    self.out.line(spelling.statement_from(nth, &total)?);
                }
                Kind::Reduce(..) => self.reduction(nth)?,
                _ => self.out.line(spelling.statement(nth)?),
            }
        }
        let (short, long): (Vec<_>, Vec<_>) = program.outputs.iter().partition(|output| output.2);
        for (buffer, value, _) in short {
            let guard = if block_takes_row { "if (threadIdx.x == 0) " } else { "" };
            self.out.line(format!("{guard}{}", self.store(buffer, "row", *value)?));
        }
        if !long.is_empty() {
            self.open_loop("col", "COLUMNS");
            self.out.line(format!("long long i = {};", spelling.element()));
            self.out.lines(spelling.along_row(long.iter().map(|output| output.1))?);
            for (buffer, value, _) in long {
                self.out.line(self.store(buffer, "i", *value)?);
            }
            self.close();
        }
        (0..self.out.depth).for_each(|_| self.close());
        Ok(())
    }

    fn store(&self, buffer: &Buffer, at: &str, value: usize) -> Result<String> {
        let text = self.spelling.term(value)?;
        let as_bits = !self.is_cuda && buffer.dtype.format() == Some(Format::BFloat16);
        Ok(format!("{}[{at}] = {};", buffer.name, if as_bits { format!("to_bfloat16({text})") } else { text }))
    }

    fn reduction(&mut self, nth: usize) -> Result<()> {
        let (spelling, program) = (self.spelling, self.spelling.program);
        let ((how, split), (fold, terms)) =
            (program.reduction(nth, if self.is_cuda { THREADS } else { 1 }), program.fold(nth));
        let kept = how.accumulator.max(program.plan.working);
        let (wide, parts) = (spelling.type_name(kept), format!("{}_parts", spelling.term(nth)?));
        // Zeros that fill up a tree are partial sums without terms.
        let merges = how.order.merges(split.padded());
        self.partial_bytes += split.padded() * if kept == Format::Float64 { 8 } else { 4 };

        self.out.line(format!("// {}", spelling.about(nth)?));
        self.out.line(format!("{}{wide} {parts}[{}];", if self.is_cuda { "__shared__ " } else { "" }, split.padded()));
        let is_split = self.is_cuda || split.parts > 1;
        if is_split {
            self.open_loop("part", split.padded());
        } else {
            self.out.open("{");
        }
        self.out.line(format!("{wide} total = {};", spelling.literal(fold.step().1)));
        let has_terms =
            if split.parts < split.padded() { format!("part < {} && ", split.parts) } else { String::new() };
        self.out.open(match (split.parts, split.length) {
            _ if !is_split => "for (long long col = 0; col < COLUMNS; col++) {".into(),
            (lanes, _) if split.interleaved => {
                format!("for (long long col = part; {has_terms}col < COLUMNS; col += {lanes}) {{")
            }
            (_, size) => {
                format!("for (long long col = part * {size}; col < (part + 1) * {size} && col < COLUMNS; col++) {{")
            }
        });
        self.out.line(format!("long long i = {};", spelling.element()));
        self.out.lines(spelling.along_row([terms])?);
        self.out.line(format!("total = {};", spelling.with_term(nth, "total")?));
        self.close();
        self.out.line(format!("{parts}[{}] = total;", if is_split { "part" } else { "0" }));
        self.close();
        self.wait_for_block();

        let (guard, mut count) = (if self.is_cuda { "if (threadIdx.x == 0) " } else { "" }, split.padded());
        for merge in &merges {
            let (range, to, sides) = match *merge {
                Merge::Onto(width) => {
                    let to = if width == 1 { "0".into() } else { format!("part % {width}") };
                    (width..std::mem::replace(&mut count, width), to.clone(), [to, "part".into()])
                }
                Merge::Neighbours => {
                    count /= 2;
                    (0..count, "part".into(), ["2 * part".into(), "2 * part + 1".into()])
                }
            };
            let [a, b] = sides.map(|at| format!("{parts}[{at}]"));
            self.out.open(format!("{guard}for (int part = {}; part < {}; part++)", range.start, range.end));
            self.out.line(format!("{parts}[{to}] = {};", spelling.joined(nth, &a, &b)?));
            self.out.close(None);
        }
        (!merges.is_empty()).then(|| self.wait_for_block());
        self.out.line(spelling.statement_from(nth, &format!("{parts}[0]"))?);
        Ok(())
    }
}
