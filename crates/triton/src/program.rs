//! Runs the instructions of one program.

use std::ops::Range;
use std::rc::Rc;

use lastbit_core::Format;

use crate::ir::{Instruction, Kernel, Op, Region};
use crate::launch::{Launch, Report, Rounding};
use crate::memory::{Clock, Memory, Place, loses_digits, program_name};
use crate::ops::{self, Atomic, DotPrecision, IntOp, Pointwise, Signature, movement};
use crate::types::{Element, Type, unsigned};
use crate::value::{Value, Window};
use crate::{Error, Result};

/// What an instruction costs beside its lanes, counted in lanes.
const OVERHEAD: u64 = 64;
/// A launch is stopped after so much work in which no program has ended. That is some seconds.
const MAX_WORK: u64 = 1 << 34;
const WORK_BETWEEN_POLLS: u64 = 1 << 24;
/// A program that may be waiting for another lets it run after this many iterations of a `while` loop.
const ROUNDS_IN_A_TURN: usize = 1024;
const MAX_PRINTED: usize = 1 << 16;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Pause {
    /// An iteration of its loop changed nothing, so only another program can end that loop.
    Waits,
    TurnIsOver,
}

pub struct Program {
    pub id: [u32; 3],
    /// Of its next instruction.
    pub place: usize,
    pub values: Vec<Value>,
    clock: Clock,
}

impl Program {
    pub fn line(&self, kernel: &Kernel) -> usize {
        kernel.instructions[self.place].line
    }
}

pub struct Machine<'a, 'h> {
    kernel: &'h Kernel,
    launch: &'h Launch,
    pub memory: Memory<'a, 'h>,
    /// These two have an entry for each line.
    is_exact: Vec<bool>,
    has_rounded: Vec<bool>,
    report: Report,
    /// The work that was done when a program last ended, and when the host was last polled.
    work_at_end: u64,
    work_at_poll: u64,
}

impl<'a, 'h> Machine<'a, 'h> {
    pub fn new(kernel: &'h Kernel, launch: &'h Launch, memory: Memory<'a, 'h>) -> Self {
        let is_exact = |line| matches!(&launch.rounding, Rounding::OnlyAt(lines) if !lines.contains(line));
        let (is_exact, has_rounded) = (kernel.lines.iter().map(is_exact).collect(), vec![false; kernel.lines.len()]);
        Self {
            kernel,
            launch,
            memory,
            is_exact,
            has_rounded,
            report: Report::default(),
            work_at_end: 0,
            work_at_poll: 0,
        }
    }

    pub fn report(self) -> Report {
        let Memory { faults, stores_nan, has_rounded, .. } = self.memory;
        Report { faults, stores_nan, hides_rounding: self.report.hides_rounding || has_rounded, ..self.report }
    }

    pub fn start(&mut self, id: [u32; 3], values: Vec<Value>) -> Program {
        Program { id, place: 0, values, clock: self.memory.races.new_clock(id) }
    }

    /// None if the program has ended.
    pub fn resume(&mut self, program: &mut Program) -> Result<Option<Pause>> {
        self.memory.program = program.id;
        self.memory.races.switch_to(std::mem::take(&mut program.clock));
        let pause = self.run(&mut program.place, &mut program.values)?;
        program.clock = std::mem::take(&mut self.memory.races.clock);
        if pause.is_none() {
            self.work_at_end = self.report.work;
        }
        Ok(pause)
    }

    fn poll(&mut self, line: usize) -> Result<()> {
        self.work_at_poll = self.report.work;
        let most = self.launch.most_work.unwrap_or(MAX_WORK);
        if self.report.work - self.work_at_end > most {
            let (line, who) = (&self.kernel.lines[line], program_name(self.memory.program));
            return Err(Error::TooLong(format!("{line}: {who} was stopped after {most} operations; it may never end")));
        }
        self.memory.host.poll()
    }

    fn run(&mut self, place: &mut usize, values: &mut [Value]) -> Result<Option<Pause>> {
        let (kernel, mut rounds, mut last_round) = (self.kernel, 0, None);
        loop {
            let instruction = &kernel.instructions[*place];
            *place += 1;
            self.report.work += OVERHEAD;
            if self.report.work - self.work_at_poll > WORK_BETWEEN_POLLS {
                self.poll(instruction.line)?;
            }
            match instruction.op {
                Op::Label(_) => {}
                Op::Return => return Ok(None),
                Op::JumpUnless(_) if values[instruction.args[0]].at(0) != 0 => {}
                Op::Jump(label) | Op::JumpUnless(label) => *place = kernel.labels[label],
                Op::Repeat(label) => {
                    let carried: Vec<Value> = instruction.args.iter().map(|&slot| values[slot].clone()).collect();
                    let round = Some((label, self.memory.changes, carried));
                    (*place, rounds) = (kernel.labels[label], rounds + 1);
                    if round == last_round {
                        return Ok(Some(Pause::Waits));
                    } else if rounds > ROUNDS_IN_A_TURN && kernel.synchronises {
                        return Ok(Some(Pause::TurnIsOver));
                    }
                    last_round = round;
                }
                Op::Copy => values[instruction.results[0]] = values[instruction.args[0]].clone(),
                Op::Pointwise(op) => values[instruction.results[0]] = self.pointwise(op, instruction, values),
                _ => {
                    let results = self.on_blocks(instruction, values)?;
                    instruction.results.iter().zip(results).for_each(|(&slot, result)| values[slot] = result);
                }
            }
            instruction.frees.iter().for_each(|&slot| values[slot] = Value::EMPTY);
        }
    }

    fn note_rounding(&mut self, line: usize, element: Element) {
        let rounds = element.format().is_some_and(|format| !format.is_narrow() && format < Format::Float64);
        if rounds && !std::mem::replace(&mut self.has_rounded[line], true) {
            self.report.rounding_lines.push(self.kernel.lines[line].clone());
        }
    }

    fn pointwise(&mut self, op: Pointwise, instruction: &Instruction, values: &[Value]) -> Value {
        let (types, Instruction { args: slots, line, .. }) = (&self.kernel.types, instruction);
        let slot = |nth: usize| slots[nth.min(slots.len() - 1)];
        let (args, result) =
            (std::array::from_fn::<_, 4, _>(|nth| &values[slot(nth)]), types[instruction.results[0]].element);
        let signature = Signature {
            args: std::array::from_fn(|nth| types[slot(nth)].element),
            result,
            is_exact: self.is_exact[*line],
        };
        let value = op.apply(&args[..slots.len()], signature);
        self.report.work += value.len() as u64;
        if op.rounds() {
            self.note_rounding(*line, result);
        }
        match (op, signature.args[0]) {
            _ if !self.memory.is_exact => {}
            (Pointwise::Bitcast, Element::Float(format)) if result != Element::Float(format) => {
                self.report.hides_rounding |= loses_digits(format, &args[0].lanes(value.len()));
            }
            // A float32 that is rounded by hand comes back with its low bits cleared.
            (Pointwise::Bitcast, Element::Int(16 | 32)) if result.format().is_some() => {
                self.report.hides_rounding = true
            }
            (Pointwise::Int(op @ (IntOp::Add | IntOp::Mul | IntOp::ShiftLeft)), Element::Int(bits @ 8..64)) => {
                let line = &self.kernel.lines[*line];
                if op.apply(args[0], args[1], (2 * bits).min(64)) != value && !self.report.overflows.contains(line) {
                    self.report.overflows.push(line.clone());
                }
            }
            _ => {}
        }
        value
    }

    /// Calls the function of a reduction, a scan or a map on `count` lanes.
    fn call(&mut self, region: &Region, args: Vec<Value>, count: usize, values: &mut [Value]) -> Result<Vec<Value>> {
        let mut once = |args: Vec<Value>| {
            region.parameters.iter().zip(args).for_each(|(&slot, arg)| values[slot] = arg);
            let mut place = self.kernel.labels[region.entry];
            while self.run(&mut place, values)?.is_some() {}
            Ok(region
                .results
                .iter()
                .map(|&slot| std::mem::replace(&mut values[slot], Value::EMPTY))
                .collect::<Vec<_>>())
        };
        if !region.has_branches {
            return once(args);
        }
        let mut results = vec![Vec::with_capacity(count); region.results.len()];
        for lane in 0..count {
            let own = once(args.iter().map(|arg| Value::Uniform(arg.at(lane))).collect())?;
            results.iter_mut().zip(own).for_each(|(lanes, own)| lanes.push(own.at(0)));
        }
        Ok(results.into_iter().map(Value::from).collect())
    }

    fn fold(&mut self, instruction: &Instruction, region: &Region, values: &mut [Value]) -> Result<Vec<Value>> {
        let args: Vec<Value> = instruction.args.iter().map(|&slot| values[slot].clone()).collect();
        let of = &self.kernel.types[instruction.args[0]];
        let function = &mut |args, count| self.call(region, args, count, values);
        match instruction.op {
            Op::Reduce(axis, _) => ops::reduce(args, of.around(axis), function),
            Op::Scan { axis, reverse, .. } => ops::scan(args, of.around(axis), reverse, function),
            Op::Map(pack, _) => ops::map(&args, of.count(), pack, function),
            _ => unreachable!("only these have a region"),
        }
    }

    fn atomic(&mut self, atomic: Atomic, place: Place, operands: &[&Value]) -> Result<Value> {
        let element = place.block.element;
        let signature = Signature { args: [element; 4], result: element, is_exact: self.is_exact[place.line] };
        self.note_rounding(place.line, element);
        let part = |nth: usize, lanes: &Range<usize>| movement::strided(operands[nth], lanes.start, [(lanes.len(), 1)]);
        self.memory.atomic(place, |old, lanes| match atomic {
            Atomic::Combine(op) => op.apply(&[old, &part(0, &lanes)], signature),
            Atomic::Exchange => part(0, &lanes),
            Atomic::CompareAndSwap => Value::zip_slowly(&[old, &part(0, &lanes), &part(1, &lanes)], &|words| {
                if words[0] == words[1] { words[2] } else { words[0] }
            }),
        })
    }

    fn print(&mut self, prefix: &str, signs: &[usize], args: &[(&Value, &Type)]) {
        let [x, y, z] = self.memory.program;
        let number = |(&(value, of), &sign): (&(&Value, &Type), &usize), lane| match of.element {
            Element::Float(_) => format!("{:.6}", f64::from_bits(value.at(lane))),
            Element::Int(bits) if sign == 0 || bits == 1 => unsigned(value.at(lane), bits).to_string(),
            _ => (value.at(lane) as i64).to_string(),
        };
        for lane in 0..args.first().map_or(1, |arg| arg.1.count()).min(MAX_PRINTED - self.report.printed.len()) {
            let numbers: Vec<String> = args.iter().zip(signs).map(|arg| number(arg, lane % arg.0.1.count())).collect();
            self.report.printed.push(format!("pid ({x}, {y}, {z}) idx ({lane}){prefix}{}", numbers.join(" ")));
        }
    }

    fn on_blocks(&mut self, instruction: &Instruction, values: &mut [Value]) -> Result<Vec<Value>> {
        let (kernel, line) = (self.kernel, instruction.line);
        let results: Vec<&Type> = instruction.results.iter().map(|&slot| &kernel.types[slot]).collect();
        let slots = instruction.args.iter().chain(&instruction.results);
        self.report.work += 4 * slots.map(|&slot| kernel.types[slot].count()).max().unwrap_or(0) as u64;
        if let Op::Reduce(_, region) | Op::Scan { region, .. } | Op::Map(_, region) = &instruction.op {
            return self.fold(instruction, region, values);
        }
        let typed: Vec<(&Value, &Type)> =
            instruction.args.iter().map(|&slot| (&values[slot], &kernel.types[slot])).collect();
        let args: Vec<&Value> = typed.iter().map(|arg| arg.0).collect();
        let window = || match args[0] {
            Value::Window(window) => Ok(window),
            _ => Err(Error::Invalid(format!("{}: a block pointer or descriptor has no value", kernel.lines[line]))),
        };
        let place = |block, mask: usize| Place { pointers: args[0], mask: args.get(mask).copied(), block, line };
        let gpu = Some(self.launch.gpu).filter(|_| !self.is_exact[line]);
        Ok(vec![match &instruction.op {
            Op::ProgramId(axis) => Value::Uniform(self.memory.program[*axis].into()),
            Op::ProgramCount(axis) => Value::Uniform(self.launch.grid[*axis].into()),
            Op::Range(first) => {
                (0..results[0].count() as i64).map(|nth| (first + nth) as u64).collect::<Vec<_>>().into()
            }
            Op::Broadcast => movement::broadcast(args[0], &typed[0].1.shape, &results[0].shape),
            Op::Transpose(order) => movement::transpose(args[0], &typed[0].1.shape, order),
            Op::Join => movement::interleave(typed[0].1.count(), [(args[0], 1), (args[1], 1)]),
            Op::Concatenate => movement::interleave(1, [0, 1].map(|nth| (args[nth], typed[nth].1.count()))),
            Op::Split => {
                return Ok([0, 1].map(|first| movement::strided(args[0], first, [(results[0].count(), 2)])).into());
            }
            Op::Gather(axis) => movement::gather(typed[0], typed[1], *axis),
            Op::Histogram => movement::histogram(args[0], args.get(1).copied(), typed[0].1.count(), results[0].count()),
            Op::Dot(dot) => {
                self.note_rounding(line, results[0].element);
                self.report.uses_tf32 |=
                    dot.precision == DotPrecision::Tf32 && typed[0].1.element == Element::Float(Format::Float32);
                dot.apply(gpu, &typed)
            }
            Op::ScaledDot(dot) => {
                self.note_rounding(line, results[0].element);
                dot.apply(gpu, &typed)
            }
            Op::Ptx(ptx) => {
                results.iter().for_each(|of| self.note_rounding(line, of.element));
                self.report.hides_rounding |= ptx.hides_rounding(&typed);
                return Ok(ptx.apply(&typed, &results, self.is_exact[line]));
            }
            Op::Load { is_volatile } => self.memory.load(place(results[0], 1), args.get(2).copied(), *is_volatile)?,
            Op::Store => return self.memory.store(place(typed[1].1, 2), args[1]).map(|()| Vec::new()),
            Op::Atomic(swap @ Atomic::CompareAndSwap) => self.atomic(*swap, place(typed[1].1, 3), &args[1..])?,
            Op::Atomic(atomic) => self.atomic(*atomic, place(typed[1].1, 2), &args[1..])?,
            Op::MakeWindow { pads_nan } => {
                Value::Window(Rc::new(Window::new(&args, results[0].shape.len(), *pads_nan)))
            }
            Op::Advance => Value::Window(Rc::new(window()?.advanced(&args[1..]))),
            Op::Locate { checked, pads_nan } => {
                let [pointers, mask] = window()?.locate(results[0], &typed[1..], checked);
                let pads_nan = (*pads_nan || window()?.pads_nan) && results[2].element.format().is_some();
                return Ok(vec![pointers, mask, if pads_nan { Value::float(f64::NAN) } else { Value::EMPTY }]);
            }
            Op::Loaded => args[1].clone().rounded((window()?.rounds_to_tf32 && gpu.is_some()).then_some(Format::Tf32)),
            Op::Assert(message) if args[0].lanes(args[0].len()).contains(&0) => {
                let (line, who) = (&kernel.lines[line], program_name(self.memory.program));
                return Err(Error::Assertion(format!("{line}: an assertion fails in {who}: {message}")));
            }
            Op::Print(prefix, signs) => {
                self.print(prefix, signs, &typed);
                return Ok(Vec::new());
            }
            Op::Unsupported(what) => return Err(Error::Unsupported(format!("{}: {what}", kernel.lines[line]))),
            _ => return Ok(Vec::new()),
        }])
    }
}
