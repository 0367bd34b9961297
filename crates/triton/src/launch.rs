//! A launch: its arguments, how it rounds, and what it reports.

use std::rc::Rc;

use lastbit_core::gpu::Gpu;

use crate::ir::{Kernel, Line};
use crate::memory::{Fault, Fill};
use crate::pointers::pointer_into;
use crate::types::{Element, Type, signed};
use crate::value::{Value, Window};
use crate::{Error, Result};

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

    /// The initial slots of each program.
    pub(crate) fn first_values(&self, kernel: &Kernel) -> Result<Vec<Value>> {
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

    pub(crate) fn may_write(&self, kernel: &Kernel, buffer: usize) -> bool {
        let reaches = |argument: &Argument| match *argument {
            Argument::Pointer(own, _) | Argument::Descriptor { pointer: (own, _), .. } => own == buffer,
            _ => false,
        };
        kernel
            .written
            .as_ref()
            .is_none_or(|written| written.iter().zip(&self.arguments).any(|(&is, own)| is && reaches(own)))
    }
}
