//! C and CUDA. In CUDA a thread takes a row. Where a row has work for many, a block takes it, and its threads take the
//! partial sums and the columns.

use super::program::{Buffer, Program, Role, Store};
use super::spelling::{Spelling, helpers};
use super::{Language, Source, listed, trees};
use crate::plan::order::Merge;
use crate::{DType, Format, Result, ensure};

const THREADS: usize = 256;

/// The partial sums of all reductions live in shared memory, or on the stack.
const MOST_PARTIAL_BYTES: [usize; 2] = [1 << 20, 48 << 10];

const IN_BOTH: [(&str, &str); 2] = [
    (
        "wrap_index",
        "static inline long long wrap_index(double index, long long size) {
    if (index < 0) index += size;
    return index >= 0 && index < size ? (long long)index : -1;
}",
    ),
    (
        "rounding_error",
        "static inline double rounding_error(double a, double b) {
    double taken = (a + b) - a;
    return (a - ((a + b) - taken)) + (b - taken);
}",
    ),
];

const IN_C: [(&str, &str); 6] = [
    (
        "round_tf32",
        "static inline float round_tf32(float x) {
    union { float x; uint32_t bits; } own = {x};
    own.bits = (own.bits + 0xfff + (own.bits >> 13 & 1)) >> 13 << 13;
    return x != x ? x : own.x;
}",
    ),
    (
        "truncate_tf32",
        "static inline float truncate_tf32(float x) {
    union { float x; uint32_t bits; } own = {x};
    own.bits = own.bits >> 13 << 13;
    return x != x ? x : own.x;
}",
    ),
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

const IN_CUDA: [(&str, &str); 4] = [
    (
        "round_tf32",
        "static inline float round_tf32(float x) {
    unsigned bits = __float_as_uint(x);
    return x != x ? x : __uint_as_float((bits + 0xfff + (bits >> 13 & 1)) >> 13 << 13);
}",
    ),
    (
        "truncate_tf32",
        "static inline float truncate_tf32(float x) { return x != x ? x : __uint_as_float(__float_as_uint(x) >> 13 << 13); }",
    ),
    ("round_float16", "static inline float round_float16(float x) { return (float)(__half)x; }"),
    ("round_bfloat16", "static inline float round_bfloat16(float x) { return (float)(__nv_bfloat16)x; }"),
];

struct Writer<'a, 'b> {
    spelling: Spelling<'a>,
    /// A CUDA block takes a row.
    is_shared: bool,
    out: &'b mut Source,
    partial_bytes: usize,
}

fn type_name(dtype: DType, is_cuda: bool) -> &'static str {
    match (dtype, is_cuda) {
        (DType::Float64, _) => "double",
        (DType::Float16, false) => "_Float16",
        (DType::Float16, true) => "__half",
        (DType::BFloat16, false) => "uint16_t",
        (DType::BFloat16, true) => "__nv_bfloat16",
        (DType::Int64, _) => "long long",
        (DType::Int32, _) => "int",
        (DType::Bool, _) => "unsigned char",
        _ => "float",
    }
}

fn pointer(buffer: &Buffer, is_written: bool, is_cuda: bool) -> String {
    format!("{}{} *{}", if is_written { "" } else { "const " }, type_name(buffer.dtype, is_cuda), buffer.name)
}

pub(super) fn source(program: &Program, language: Language) -> Result<String> {
    let (is_cuda, is_alone) = (language == Language::Cuda, program.stages.len() == 1);
    let (mut body, mut calls) = (Source::default(), Vec::new());
    for (nth, stage) in program.stages.iter().enumerate() {
        let ((name, mut buffers), spelling) =
            (program.signature(nth), Spelling { program, stage, language, is_wide: false });
        buffers.retain(|&buffer| !matches!(program.buffers[buffer].role, Role::Table(_)));
        let has_lanes =
            stage.split_reductions().any(|nth| spelling.reduction(nth, 1).1.parts > 1 || stage.columns > THREADS);
        let is_shared = is_cuda && stage.scatter.is_none() && (has_lanes || stage.roots(false).next().is_some());
        let blocks = if is_shared { stage.rows } else { stage.rows.div_ceil(THREADS) };
        let (entry, launch) = match is_cuda {
            true => ("extern \"C\" __global__ ", format!("<<<{blocks}, {THREADS}>>>")),
            false => (if is_alone { "" } else { "static " }, String::new()),
        };
        if is_cuda {
            let taker = if is_shared { "block" } else { "thread" };
            body.line(format!("// Launch {blocks} blocks of {THREADS} threads. Each {taker} takes a row."));
        }
        let parameters: Vec<String> =
            buffers.iter().map(|&own| pointer(&program.buffers[own], stage.writes(own), is_cuda)).collect();
        body.open(format!("{entry}void {name}({}) {{", parameters.join(", ")));
        Writer { spelling, is_shared, out: &mut body, partial_bytes: 0 }.stage()?;
        body.close(Some("}\n"));
        let arguments: Vec<&str> = buffers.iter().map(|&buffer| &program.buffers[buffer].name[..]).collect();
        calls.push(format!("{name}{launch}({});", arguments.join(", ")));
    }
    if is_cuda || !is_alone {
        launcher(program, calls, is_cuda, &mut body);
    }
    Ok(header(program, &body.text, is_cuda) + body.text.trim_end() + "\n")
}

/// All that comes before the functions in `body`.
fn header(program: &Program, body: &str, is_cuda: bool) -> String {
    let (mut out, formats) = (Source::default(), program.formats());
    out.lines(program.preface().iter().map(|line| format!("// {line}")).collect());
    if is_cuda {
        out.line("// Compile without --use_fast_math.");
        let headers = [(Format::Float16, "#include <cuda_fp16.h>"), (Format::BFloat16, "#include <cuda_bf16.h>")];
        headers.iter().filter(|(format, _)| formats.contains(format)).for_each(|(_, header)| out.line(header));
        for (name, bits) in
            [("INFINITY", "0x7f800000"), ("NAN", "0x7fc00000")].iter().filter(|row| body.contains(row.0))
        {
            out.line(format!("#ifndef {name}\n#define {name} __int_as_float({bits})\n#endif"));
        }
    } else {
        out.line("// Compile with -ffp-contract=off, and without -ffast-math.");
        out.line("#include <math.h>\n#include <stdint.h>\n#include <stdlib.h>");
    }
    let (own, space): (&[_], _) = if is_cuda { (&IN_CUDA, "__device__ ") } else { (&IN_C, "") };
    helpers(body, &[own, &IN_BOTH].concat()).iter().for_each(|helper| out.line(format!("\n{space}{helper}")));
    for buffer in &program.buffers {
        if let Role::Table(entries) = &buffer.role {
            out.line(format!("\n{space}static const long long {}[] = {{{}}};", buffer.name, listed(entries, 0)));
        }
    }
    out.text + "\n"
}

/// The host function that allocates what the stages pass on, and calls them in turn.
fn launcher(program: &Program, calls: Vec<String>, is_cuda: bool, out: &mut Source) {
    let ends = program.buffers_of(Role::Input).chain(program.buffers_of(Role::Output));
    let parameters: Vec<String> = ends.map(|buffer| pointer(buffer, buffer.role == Role::Output, is_cuda)).collect();
    let entry = if is_cuda { "#ifndef __CUDACC_RTC__\nextern \"C\" cudaError_t run" } else { "void kernel" };
    out.open(format!("{entry}({}) {{", parameters.join(", ")));
    let scratch: Vec<&str> = program.buffers_of(Role::Scratch).map(|buffer| &buffer.name[..]).collect();
    for Buffer { name, dtype, shape, .. } in program.buffers_of(Role::Scratch) {
        let (kind, bytes) = (type_name(*dtype, is_cuda), format!("{} * sizeof *{name}", shape[0]));
        out.lines(match is_cuda {
            true => vec![format!("{kind} *{name} = 0;"), format!("cudaMalloc((void **)&{name}, {bytes});")],
            false => vec![format!("{kind} *{name} = malloc({bytes});"), format!("if (!{name}) abort();")],
        });
    }
    if is_cuda && !scratch.is_empty() {
        out.open(format!("if ({}) {{", scratch.join(" && ")));
        out.lines(calls);
        out.close(Some("}"));
    } else {
        out.lines(calls);
    }
    scratch.iter().for_each(|name| out.line(format!("{}({name});", if is_cuda { "cudaFree" } else { "free" })));
    is_cuda.then(|| out.line("return cudaGetLastError();"));
    out.close(Some(if is_cuda { "}\n#endif" } else { "}" }));
}

impl Writer<'_, '_> {
    /// A loop whose turns are independent, so that a block's threads can share them.
    fn open_loop(&mut self, name: &str, end: impl std::fmt::Display) {
        self.out.open(match self.is_shared {
            true => format!("for (long long {name} = threadIdx.x; {name} < {end}; {name} += blockDim.x) {{"),
            false => format!("for (long long {name} = 0; {name} < {end}; {name}++) {{"),
        });
    }

    fn close(&mut self) {
        self.out.close(Some("}"));
    }

    fn wait_for_block(&mut self) {
        self.is_shared.then(|| self.out.line("__syncthreads();"));
    }

    /// What goes before a statement that must run once a row.
    fn once(&self) -> &'static str {
        if self.is_shared { "if (threadIdx.x == 0) " } else { "" }
    }

    fn stage(&mut self) -> Result<()> {
        let (spelling, stage) = (self.spelling, self.spelling.stage);
        self.out.line(format!("const long long ROWS = {}, COLUMNS = {};", stage.rows, stage.columns));
        match spelling.language {
            _ if self.is_shared => {
                self.out.lines(vec!["long long row = blockIdx.x;".into(), "if (row >= ROWS) return;".into()])
            }
            Language::Cuda => {
                self.out.line("long long step = (long long)gridDim.x * blockDim.x;");
                self.out.open(
                    "for (long long row = (long long)blockIdx.x * blockDim.x + threadIdx.x; row < ROWS; row += step) {",
                );
            }
            _ => self.open_loop("row", "ROWS"),
        }
        for nth in stage.once_a_row() {
            let total = match &stage.values[nth].step.trees {
                Some(own) => trees::reduction(spelling, nth, own, self.out)?,
                None if stage.values[nth].is_reduction() => self.reduction(nth)?,
                None => String::new(),
            };
            self.out.line(spelling.statement_from(nth, &total)?);
        }
        let fits = self.partial_bytes <= MOST_PARTIAL_BYTES[usize::from(spelling.language == Language::Cuda)];
        ensure!(fits, TooLarge: "its sums keep too many partial results");
        stage.stores.iter().filter(|store| store.per_row).try_for_each(|store| self.store(store))?;
        if stage.stores.iter().any(|store| !store.per_row) {
            self.open_loop("col", "COLUMNS");
            self.out.lines(spelling.along_row(stage.roots(false))?);
            stage.stores.iter().filter(|store| !store.per_row).try_for_each(|store| self.store(store))?;
        }
        (1..self.out.depth).for_each(|_| self.close());
        Ok(())
    }

    fn store(&mut self, store: &Store) -> Result<()> {
        let (spelling, buffer) = (self.spelling, &self.spelling.program.buffers[store.buffer]);
        let guard = match spelling.stage.scatter {
            Some(scatter) => format!("if ({}) ", spelling.condition(scatter.target)?),
            None => if store.per_row { self.once() } else { "" }.into(),
        };
        let mut value = spelling.stored(store)?;
        if (spelling.language, buffer.dtype) == (Language::C, DType::BFloat16) {
            value = format!("to_bfloat16({value})");
        }
        self.out.line(format!("{guard}{}[{}] = {value};", buffer.name, spelling.term(store.at)?));
        Ok(())
    }

    /// Writes the loop that takes a reduction's terms into `total`. `columns` is what stands in its brackets.
    fn add_terms(&mut self, nth: usize, total: &str, columns: &str) -> Result<()> {
        self.out.open(format!("for (long long {columns}) {{"));
        self.out.lines(self.spelling.along_row([self.spelling.stage.fold(nth).1])?);
        self.out.line(format!("{total} = {};", self.spelling.with_term(nth, total)?));
        self.close();
        Ok(())
    }

    /// Writes a reduction with its partial sums, and returns the expression of its result.
    fn reduction(&mut self, nth: usize) -> Result<String> {
        let (spelling, name) = (self.spelling, self.spelling.term(nth)?);
        let (how, split) = spelling.reduction(nth, if self.is_shared { THREADS } else { 1 });
        let (wide, bias) = (spelling.type_name(spelling.kept(nth)), spelling.bias(nth)?);
        let neutral = spelling.literal(spelling.stage.fold(nth).0.step().1);
        self.out.line(format!("// {}", spelling.about(nth)?));
        if split.parts == 1 {
            let total = format!("total_of_{name}");
            self.out.line(format!("{wide} {total} = {};", bias.unwrap_or(neutral)));
            self.add_terms(nth, &total, "col = 0; col < COLUMNS; col++")?;
            return Ok(total);
        }
        // Zeros that fill up a tree are partial sums without terms.
        let (parts, merges) = (format!("parts_of_{name}"), how.order.merges(split.padded()));
        self.partial_bytes += split.padded() * if spelling.kept(nth) == Format::Float64 { 8 } else { 4 };
        self.out.line(format!(
            "{}{wide} {parts}[{}];",
            if self.is_shared { "__shared__ " } else { "" },
            split.padded()
        ));
        self.open_loop("part", split.padded());
        let start = bias.map_or(neutral.clone(), |bias| format!("part == 0 ? {bias} : {neutral}"));
        self.out.line(format!("{wide} total = {start};"));
        let (lanes, size) = (split.parts, split.length);
        let has_terms = if lanes < split.padded() { format!("part < {lanes} && ") } else { String::new() };
        let columns = match split.interleaved {
            true => format!("col = part; {has_terms}col < COLUMNS; col += {lanes}"),
            false => format!("col = part * {size}; col < (part + 1) * {size} && col < COLUMNS; col++"),
        };
        self.add_terms(nth, "total", &columns)?;
        self.out.line(format!("{parts}[part] = total;"));
        self.close();
        self.wait_for_block();

        let (guard, mut count) = (self.once(), split.padded());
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
        self.wait_for_block();
        Ok(format!("{parts}[0]"))
    }
}
