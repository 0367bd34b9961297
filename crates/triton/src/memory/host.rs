//! What memory needs from outside a launch.

use crate::Result;
use crate::ir::Line;
use crate::memory::buffer::Buffer;
use crate::types::Element;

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
