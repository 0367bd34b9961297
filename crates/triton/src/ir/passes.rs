//! Analyses that run once for each kernel. Nothing is folded, so every rounding keeps its line.

use crate::ir::{Instruction, Kernel, Op, Slot};
use crate::ops::{FloatOp, Pointwise};
use crate::types::Element;

pub fn run(kernel: &mut Kernel) {
    add_in_matrix_unit(kernel);
    let used = drop_unused(kernel);
    let is_news = |own: &Instruction| match own.op {
        Op::Atomic(_) => own.results.iter().any(|&slot| used[slot]),
        Op::Load { is_volatile } => is_volatile,
        _ => false,
    };
    kernel.synchronises = kernel.instructions.iter().any(is_news);
    note_writes(kernel);
    hoist_constants(kernel);
    free_after_last_use(kernel);
    for (place, instruction) in kernel.instructions.iter().enumerate() {
        if let Op::Label(label) = instruction.op {
            kernel.labels[label] = place;
        }
    }
}

/// What an instruction reads, the results of its region among them.
fn reads(instruction: &Instruction) -> impl Iterator<Item = Slot> {
    instruction.args.iter().chain(instruction.op.region().into_iter().flat_map(|region| &region.results)).copied()
}

/// For each slot, the places of the instructions that write it.
fn writers(kernel: &Kernel) -> Vec<Vec<usize>> {
    let mut writers = vec![Vec::new(); kernel.types.len()];
    for (place, instruction) in kernel.instructions.iter().enumerate() {
        instruction.results.iter().for_each(|&slot| writers[slot].push(place));
    }
    writers
}

/// For each instruction, the number of its basic block.
fn stretches(kernel: &Kernel) -> Vec<usize> {
    let number = |count: &mut usize, own: &Instruction| {
        Some(std::mem::replace(count, *count + usize::from(own.op.is_control())))
    };
    kernel.instructions.iter().scan(0, number).collect()
}

/// Which slots are reached from `roots`, by going from a slot to those arguments of its writers that `follows` accepts.
fn behind(kernel: &Kernel, mut roots: Vec<Slot>, follows: impl Fn(Slot) -> bool) -> Vec<bool> {
    let (writers, mut reached) = (writers(kernel), vec![false; kernel.types.len()]);
    while let Some(slot) = roots.pop() {
        if follows(slot) && !std::mem::replace(&mut reached[slot], true) {
            roots.extend(writers[slot].iter().flat_map(|&place| reads(&kernel.instructions[place])));
        }
    }
    reached
}

/// Triton turns `total + dot(a, b)` into `dot(a, b, total)`, where the matrix unit does the addition.
fn add_in_matrix_unit(kernel: &mut Kernel) {
    let (writers, stretches, mut uses) = (writers(kernel), stretches(kernel), vec![0; kernel.types.len()]);
    kernel.instructions.iter().flat_map(reads).for_each(|slot| uses[slot] += 1);
    for place in 0..kernel.instructions.len() {
        let all = &kernel.instructions;
        let source = |slot: Slot| if let [only] = writers[slot][..] { Some((only, &all[only])) } else { None };
        let is_zero = |slot: Slot| {
            let splatted = source(slot).filter(|own| matches!(own.1.op, Op::Copy)).and_then(|own| own.1.args.first());
            source(splatted.copied().unwrap_or(slot)).is_some_and(|own| matches!(own.1.op, Op::Constant(0)))
        };
        let fused = |[product, total]: [Slot; 2]| {
            let (at, dot) = source(product).filter(|_| uses[product] == 1)?;
            let (Op::Dot(how), &[a, b, start]) = (&dot.op, &dot.args[..]) else { return None };
            (how.promote == 0 && is_zero(start) && stretches[at] == stretches[place]).then(|| Instruction {
                args: vec![a, b, total],
                results: all[place].results.clone(),
                ..dot.clone()
            })
        };
        if let (Op::Pointwise(Pointwise::Float(FloatOp::Add)), &[left, right]) = (&all[place].op, &all[place].args[..])
            && let Some(dot) = fused([left, right]).or_else(|| fused([right, left]))
        {
            kernel.instructions[place] = dot;
        }
    }
}

/// Returns which slots are used.
fn drop_unused(kernel: &mut Kernel) -> Vec<bool> {
    let roots = kernel.instructions.iter().filter(|own| !own.op.is_pure()).flat_map(reads).collect();
    let used = behind(kernel, roots, |_| true);
    kernel.instructions.retain(|own| !own.op.is_pure() || own.results.iter().any(|&slot| used[slot]));
    used
}

/// Reads of a tensor that nothing writes cannot race, and so need not be remembered.
fn note_writes(kernel: &mut Kernel) {
    let is_pointer =
        |slot: Slot| kernel.types[slot].is_window || matches!(kernel.types[slot].element, Element::Pointer(_));
    let writes = kernel.instructions.iter().filter(|own| matches!(own.op, Op::Store | Op::Atomic(_)));
    let reached = behind(kernel, writes.filter_map(|own| own.args.first().copied()).collect(), is_pointer);
    let is_made_up = |own: &Instruction| {
        own.results.iter().any(|&slot| reached[slot])
            && !matches!(own.op, Op::Constant(_))
            && (matches!(own.op, Op::Load { .. }) || !own.args.iter().any(|&slot| is_pointer(slot)))
    };
    let written = kernel.parameters.iter().map(|&slot| reached[slot]).collect();
    let casts = kernel.instructions.iter().filter(|own| matches!(own.op, Op::Pointwise(Pointwise::Bitcast)));
    let sizes = casts.flat_map(|own| &own.results).filter_map(|&slot| match kernel.types[slot].element {
        Element::Pointer(size) => Some(size),
        _ => None,
    });
    kernel.smallest_cast = sizes.min().unwrap_or(8);
    kernel.written = (!kernel.instructions.iter().any(is_made_up)).then_some(written);
}

fn hoist_constants(kernel: &mut Kernel) {
    kernel.instructions.retain(|own| {
        let Op::Constant(word) = own.op else { return true };
        kernel.constants.extend(own.results.iter().map(|&slot| (slot, word)));
        false
    });
}

/// Frees the values that live in one basic block, so that the next result finds their memory in the cache.
fn free_after_last_use(kernel: &mut Kernel) {
    let (writers, stretches) = (writers(kernel), stretches(kernel));
    let mut last: Vec<Option<usize>> =
        writers.iter().map(|all| all.first().copied().filter(|_| all.len() == 1)).collect();
    for (place, instruction) in kernel.instructions.iter().enumerate() {
        for slot in reads(instruction) {
            last[slot] = last[slot].filter(|&at| at <= place && stretches[at] == stretches[place]).map(|_| place);
        }
    }
    for (slot, place) in last.into_iter().enumerate() {
        place.into_iter().for_each(|place| kernel.instructions[place].frees.push(slot));
    }
}
