//! The order in which a launch's programs run.

use std::collections::VecDeque;

use crate::Result;
use crate::ir::Kernel;
use crate::launch::{Launch, Report, Rounding};
use crate::memory::{Buffer, FaultKind, Host, Memory, program_name};
use crate::program::{Machine, Pause, Program};

/// No GPU keeps more programs alive at once, so none may wait for one beyond these.
const MAX_ALIVE: usize = 8192;

impl Launch {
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
            let mut program = match (alive.len() < MAX_ALIVE).then(|| ids.next()).flatten() {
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
