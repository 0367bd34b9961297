//! A launch: its arguments, and the order in which its programs run.

use std::collections::VecDeque;
use std::rc::Rc;

use lastbit_core::gpu::Gpu;

use crate::ir::{Element, Kernel, Line, Type, signed};
use crate::memory::{Buffer, Fault, FaultKind, Memory, pointer_into, program_name};
use crate::ops::Window;
use crate::program::{Machine, Pause, Program};
use crate::value::Value;
use crate::{Error, Result};

/// No GPU keeps more programs alive at once, so none may wait for one beyond these.
const MOST_ALIVE: usize = 8192;

#[derive(Debug, Clone)]
pub enum Argument {
    Int(u64),
    Float(f64),
    /// The place of a buffer, and an address in it.
    Pointer(usize, u64),
    Descriptor {
        pointer: (usize, u64),
        shape: Vec<i64>,
        strides: Vec<i64>,
        pads_nan: bool,
        rounds_to_tf32: bool,
    },
}

/// Which lines round their results.
#[derive(Debug, Clone, Default, PartialEq)]
pub enum Rounding {
    #[default]
    Everywhere,
    /// The others compute in float64, and skip their casts between floats.
    OnlyAt(Vec<Line>),
}

/// What reads of unwritten memory give: zero, except on one line.
#[derive(Debug, Clone)]
pub struct Fill {
    pub line: Option<Line>,
    /// For that line. Integers keep the bits that are there.
    pub number: f64,
}

impl Fill {
    pub(crate) fn word(&self, line: &Line, element: Element) -> Option<u64> {
        if self.line.as_ref() != Some(line) {
            return Some(0);
        }
        element.format().map(|format| format.round(self.number).to_bits())
    }
}

/// The process that launches a kernel.
pub trait Host<'a> {
    /// The storage at an address that the kernel has read from a table.
    fn buffer_at(&mut self, address: u64) -> Result<Option<Buffer<'a>>>;

    /// Is called every few milliseconds. An error ends the launch.
    fn poll(&mut self) -> Result<()>;
}

pub struct Launch {
    pub gpu: Gpu,
    pub grid: [u32; 3],
    pub arguments: Vec<Argument>,
    pub rounding: Rounding,
    pub fill: Option<Fill>,
    /// In place of the usual limit on the work after which some program must have ended.
    pub most_work: Option<u64>,
}

#[derive(Debug, Default)]
pub struct Report {
    pub faults: Vec<Fault>,
    /// A NaN was stored after a read of unwritten memory.
    pub stores_nan: bool,
    /// The lines that round a float, or would, in the order in which they first ran.
    pub rounding_lines: Vec<Line>,
    /// Of a run that is exact anywhere: the lines where a sum or product of integers wrapped around.
    pub overflows: Vec<Line>,
    /// Such a run had to round to less than float32, since the kernel works on a float's bits.
    pub hides_rounding: bool,
    pub uses_tf32: bool,
    /// Roughly the number of operations on lanes.
    pub work: u64,
    pub printed: Vec<String>,
}

impl Launch {
    fn value(&self, argument: &Argument, of: &Type) -> Option<Value> {
        Some(match (argument, of.element) {
            (Argument::Descriptor { pointer, shape, strides, pads_nan, rounds_to_tf32 }, _) if of.is_window => {
                let (base, offsets) = (pointer_into(pointer.0, pointer.1), vec![0; shape.len()]);
                let (shape, strides, pads_nan, rounds_to_tf32) =
                    (shape.clone(), strides.clone(), *pads_nan, *rounds_to_tf32);
                Value::Window(Rc::new(Window { base, shape, strides, offsets, pads_nan, rounds_to_tf32 }))
            }
            (&Argument::Pointer(buffer, address), Element::Pointer(_)) => Value::Uniform(pointer_into(buffer, address)),
            (&Argument::Int(word), Element::Int(_) | Element::Pointer(_)) => {
                Value::Uniform(signed(word, of.element.bits()))
            }
            (&Argument::Int(word), Element::Float(_)) => self.value(&Argument::Float(word as i64 as f64), of)?,
            (&Argument::Float(number), Element::Float(format)) => {
                Value::float(number).rounded(Some(format).filter(|_| self.rounding == Rounding::Everywhere))
            }
            _ => return None,
        })
    }

    /// The slots as each program finds them.
    fn first_values(&self, kernel: &Kernel) -> Result<Vec<Value>> {
        let (given, wanted) = (self.arguments.len(), kernel.parameters.len());
        if given != wanted {
            return Err(Error::Invalid(format!("the kernel takes {wanted} arguments, and got {given}")));
        }
        let mut values = vec![Value::EMPTY; kernel.types.len()];
        kernel.constants.iter().for_each(|&(slot, word)| values[slot] = Value::Uniform(word));
        for (nth, (&slot, argument)) in kernel.parameters.iter().zip(&self.arguments).enumerate() {
            let misfit = || Error::Invalid(format!("argument {nth} does not fit its parameter: {argument:?}"));
            values[slot] = self.value(argument, &kernel.types[slot]).ok_or_else(misfit)?;
        }
        Ok(values)
    }

    fn may_write(&self, kernel: &Kernel, buffer: usize) -> bool {
        let reaches = |argument: &Argument| match *argument {
            Argument::Pointer(own, _) | Argument::Descriptor { pointer: (own, _), .. } => own == buffer,
            _ => false,
        };
        kernel
            .written
            .as_ref()
            .is_none_or(|written| written.iter().zip(&self.arguments).any(|(&is, own)| is && reaches(own)))
    }

    /// Runs the programs in the order of their numbers. One that waits for another is set aside until the rest have run.
    pub fn run<'a>(&self, kernel: &Kernel, buffers: Vec<Buffer<'a>>, host: &mut dyn Host<'a>) -> Result<Report> {
        let ([xs, ys, zs], first_values) = (self.grid, self.first_values(kernel)?);
        let is_exact = self.rounding != Rounding::Everywhere;
        let mut memory = Memory::new(kernel, host, !is_exact && self.grid != [1; 3]);
        (memory.fill, memory.is_exact) = (self.fill.as_ref(), is_exact);
        for (nth, buffer) in buffers.into_iter().enumerate() {
            memory.add(buffer, self.may_write(kernel, nth))?;
        }
        let mut machine = Machine::new(kernel, self, memory);
        let mut ids = (0..zs).flat_map(|z| (0..ys).flat_map(move |y| (0..xs).map(move |x| [x, y, z])));
        // `idle` counts the turns in a row in which a program only waited.
        let (mut alive, mut spare, mut idle) = (VecDeque::<Program>::new(), None, 0);
        loop {
            let mut program = match (alive.len() < MOST_ALIVE).then(|| ids.next()).flatten() {
                Some(id) => machine.start(id, spare.take().unwrap_or_else(|| first_values.clone())),
                None if idle > 2 * alive.len() => {
                    let (waiting, others) = (&alive[0], alive.len() - 1);
                    let message = format!(
                        "{} never leaves this loop: nothing in it changes, and no other program can go on ({others} wait too)",
                        program_name(waiting.id)
                    );
                    machine.memory.report(FaultKind::Hang, waiting.line(kernel), |_| message);
                    break;
                }
                None => match alive.pop_front() {
                    Some(program) => program,
                    None => break,
                },
            };
            let (changes, place) = (machine.memory.changes, program.place);
            let pause = machine.resume(&mut program)?;
            let has_waited = pause == Some(Pause::Waits) && (changes, place) == (machine.memory.changes, program.place);
            idle = if has_waited { idle + 1 } else { 0 };
            match pause {
                Some(_) => alive.push_back(program),
                None => spare = Some(program.values),
            }
        }
        Ok(machine.report())
    }
}
