//! The instruction for each operation of TTIR. The numbers of attributes are those of Triton's and MLIR's enumerations.

use lastbit_core::{Format, Mode};

use crate::ir::syntax::Operation;
use crate::ir::{Op, Region};
use crate::ops::{Atomic, Comparison, Dot, DotPrecision, FloatOp, IntOp, Pointwise, Ptx, ScaledDot, library};
use crate::types::Type;

pub enum Selected {
    /// A hint to the compiler, or a barrier between the threads of one program.
    Nothing,
    One(Op),
    /// An access through a block pointer or a descriptor. A write has the place of its value among the operands.
    ThroughWindow {
        locate: Op,
        access: Op,
        value: Option<usize>,
    },
}

const PAD_NAN: i64 = 2;

pub fn with_region(op: &Operation, region: Region) -> Op {
    let number = |name| op.number(name).and_then(|number| usize::try_from(number).ok());
    match (op.name, number("axis"), number("pack")) {
        ("tt.reduce", Some(axis), _) => Op::Reduce(axis, region),
        ("tt.scan", Some(axis), _) => Op::Scan { axis, reverse: op.attribute("reverse") == Some("true"), region },
        ("tt.map_elementwise", _, Some(pack)) => Op::Map(pack, region),
        _ => Op::Unsupported(op.name.into()),
    }
}

fn integer_operation(name: &str) -> Option<IntOp> {
    use IntOp::*;
    Some(match name {
        "addi" => Add,
        "subi" => Sub,
        "muli" => Mul,
        "divsi" => Div,
        "divui" => DivUnsigned,
        "remsi" => Rem,
        "remui" => RemUnsigned,
        "andi" => And,
        "ori" => Or,
        "xori" => Xor,
        "shli" => ShiftLeft,
        "shrsi" => ShiftRight,
        "shrui" => ShiftRightUnsigned,
        "minsi" => Min,
        "minui" => MinUnsigned,
        "maxsi" => Max,
        "maxui" => MaxUnsigned,
        "mulhiui" => MulHighUnsigned,
        _ => return None,
    })
}

fn pointwise(op: &Operation, name: &str) -> Option<Pointwise> {
    use Pointwise::*;
    Some(match name {
        "addf" => Float(FloatOp::Add),
        "subf" => Float(FloatOp::Sub),
        "mulf" => Float(FloatOp::Mul),
        "divf" | "precise_divf" => Float(FloatOp::Div),
        "minnumf" => Float(FloatOp::Min),
        "maxnumf" => Float(FloatOp::Max),
        "minimumf" => Float(FloatOp::MinOrNan),
        "maximumf" => Float(FloatOp::MaxOrNan),
        "clampf" => Clamp { keeps_nan: op.number("propagateNan")? != 0 },
        "cmpi" => Comparison::of_ints(op.number("predicate")?).map(|(how, has_sign)| CompareInts(how, has_sign))?,
        "cmpf" => CompareFloats(Comparison::of_floats(op.number("predicate")?)?),
        "select" => Select,
        "addptr" => AddToPointer,
        "ptr_to_int" => Address,
        "bitcast" => Bitcast,
        "extui" => ExtendUnsigned,
        "trunci" => Truncate,
        "truncf" => Narrow(Mode::TiesToEven),
        "fp_to_fp" => Narrow(if op.number("rounding") == Some(0) { Mode::TowardZero } else { Mode::TiesToEven }),
        "sitofp" | "uitofp" => IntToFloat { has_sign: name == "sitofp", mode: Mode::TiesToEven },
        "fptosi" | "fptoui" => FloatToInt { has_sign: name == "fptosi", mode: Mode::TowardZero },
        "negf" => Float(FloatOp::Negate),
        "absf" => Float(FloatOp::Abs),
        "absi" => library::function("abs")?,
        "remf" => library::function("fmod")?,
        "precise_sqrt" => Float(FloatOp::Sqrt),
        // Triton's own `exp` is the hardware's fast one.
        "exp" => Float(FloatOp::FastExp),
        _ if op.name.starts_with("math.") => library::function(name)?,
        _ => Int(integer_operation(name)?),
    })
}

fn atomic(op: &Operation) -> Option<Atomic> {
    use IntOp::*;
    let int = [(1, And), (2, Or), (3, Xor), (4, Add), (6, Max), (7, Min), (8, MaxUnsigned), (9, MinUnsigned)];
    match op.number("atomic_rmw_op")? {
        5 => Some(Atomic::Combine(Pointwise::Float(FloatOp::Add))),
        10 => Some(Atomic::Exchange),
        number => int.iter().find(|row| row.0 == number).map(|row| Atomic::Combine(Pointwise::Int(row.1))),
    }
}

fn descriptor_reduction(op: &Operation, of: &Type) -> Option<Pointwise> {
    use {IntOp::*, Pointwise::*};
    Some(match (op.number("kind")?, of.element.format()) {
        (1, Some(_)) => Float(FloatOp::Add),
        (2, Some(_)) => Float(FloatOp::Min),
        (3, Some(_)) => Float(FloatOp::Max),
        (1, None) => Int(Add),
        (2, None) => Int(if of.is_unsigned { MinUnsigned } else { Min }),
        (3, None) => Int(if of.is_unsigned { MaxUnsigned } else { Max }),
        (6, None) => Int(And),
        (7, None) => Int(Or),
        (8, None) => Int(Xor),
        _ => return None,
    })
}

fn through_window(op: &Operation, name: &str, args: &[&Type], results: &[&Type]) -> Option<Selected> {
    let window = args.first()?;
    let is_descriptor = name.starts_with("descriptor_");
    let checked = if is_descriptor { (0..window.shape.len()).collect() } else { op.numbers("boundaryCheck")? };
    let (access, value) = match name.trim_start_matches("descriptor_") {
        "load" | "gather" => (Op::Load { is_volatile: op.attribute("isVolatile") == Some("true") }, None),
        "store" => (Op::Store, Some(1)),
        "scatter" => (Op::Store, Some(3)),
        "reduce" => (Op::Atomic(Atomic::Combine(descriptor_reduction(op, window)?)), Some(1)),
        _ => return Some(Selected::One(Op::Unsupported(op.name.into()))),
    };
    value.map_or(results.first(), |nth| args.get(nth))?;
    let locate = Op::Locate { checked, pads_nan: op.number("padding") == Some(PAD_NAN) };
    Some(Selected::ThroughWindow { locate, access, value })
}

fn dot(op: &Operation) -> Option<Dot> {
    use DotPrecision::*;
    let precision = *[Tf32, Ieee, Ieee, TwoBFloat16, Ieee].get(usize::try_from(op.number("inputPrecision")?).ok()?)?;
    Some(Dot { precision, promote: usize::try_from(op.number("maxNumImpreciseAcc")?).ok()? })
}

fn scaled_dot(op: &Operation) -> Option<ScaledDot> {
    use Format::*;
    let formats = [Float8E4M3, Float8E5M2, Float6E2M3, Float6E3M2, Float4E2M1, BFloat16, Float16];
    let format = |name| formats.get(usize::try_from(op.number(name)?).ok()?).copied();
    let sizes = op.numbers("operandSegmentSizes")?;
    Some(ScaledDot {
        formats: [format("a_elem_type")?, format("b_elem_type")?],
        packs_terms: ["lhs_k_pack", "rhs_k_pack"].map(|name| op.attribute(name) != Some("false")),
        has_scales: [*sizes.get(3)? > 0, *sizes.get(4)? > 0],
    })
}

/// None if an attribute or a type is missing.
pub fn plain(op: &Operation, args: &[&Type], results: &[&Type]) -> Option<Selected> {
    let name = op.name.split_once('.')?.1;
    let axis = || usize::try_from(op.number("axis")?).ok();
    let has_window = args.first().is_some_and(|first| first.is_window);
    Some(Selected::One(match name {
        "barrier" | "local_barrier" | "intr.assume" => return Some(Selected::Nothing),
        "load" | "store" if has_window => return through_window(op, name, args, results),
        _ if name.starts_with("descriptor_") => return through_window(op, name, args, results),
        "constant" => Op::Constant(results.first()?.element.constant(op.attribute("value")?)?),
        "poison" | "mlir.undef" => Op::Constant(0),
        "splat" | "unsplat" | "expand_dims" | "reshape" | "extsi" | "extf" | "index_cast" | "int_to_ptr" => Op::Copy,
        "get_program_id" => Op::ProgramId(axis().filter(|&axis| axis < 3)?),
        "get_num_programs" => Op::ProgramCount(axis().filter(|&axis| axis < 3)?),
        "make_range" => Op::Range(op.number("start")?),
        "broadcast" => Op::Broadcast,
        "trans" => Op::Transpose(op.numbers("order")?),
        "join" => Op::Join,
        "split" => Op::Split,
        "cat" => Op::Concatenate,
        "gather" => Op::Gather(axis()?),
        "histogram" => Op::Histogram,
        "dot" => Op::Dot(dot(op)?),
        "dot_scaled" => Op::ScaledDot(scaled_dot(op)?),
        "load" => Op::Load { is_volatile: op.attribute("isVolatile") == Some("true") },
        "store" => Op::Store,
        "atomic_rmw" => Op::Atomic(atomic(op)?),
        "atomic_cas" => Op::Atomic(Atomic::CompareAndSwap),
        "make_tensor_ptr" | "make_tensor_descriptor" => {
            Op::MakeWindow { pads_nan: op.number("padding") == Some(PAD_NAN) }
        }
        "advance" => Op::Advance,
        "assert" => Op::Assert(op.text("message")?),
        "print" => Op::Print(op.text("prefix")?, op.numbers("isSigned")?),
        "extern_elementwise" => {
            let symbol = op.text("symbol")?;
            library::libdevice(&symbol).map_or(Op::Unsupported(format!("the function {symbol}")), Op::Pointwise)
        }
        "elementwise_inline_asm" => {
            let pack = usize::try_from(op.number("packed_element")?).ok()?;
            Ptx::read(&op.text("asm_string")?, pack).map_or_else(Op::Unsupported, |ptx| Op::Ptx(ptx.into()))
        }
        _ => pointwise(op, name).map_or(Op::Unsupported(op.name.into()), Op::Pointwise),
    }))
}
