//! Loads, stores and atomics. Every address is checked against the storage that its pointer came from, so a kernel can
//! touch nothing else.

mod buffer;
mod faults;
mod host;
mod races;

use std::ops::Range;

use lastbit_core::{Format, vectorised};

pub use buffer::Buffer;
pub use faults::{Fault, FaultKind, program_name};
pub use host::{Fill, Host};
pub use races::Clock;

use crate::ir::Kernel;
use crate::ops::{decode, encode};
use crate::pointers::{MAX_BUFFERS, address_of, run_length, tag_of};
use crate::types::{Element, Type};
use crate::value::Value;
use crate::{Error, Result};
use buffer::{Watched, with_size, word_of};
use races::{Access, Kind, Marks, Races};

/// Neighbouring lanes with neighbouring addresses, all inside one buffer.
struct Run {
    lanes: Range<usize>,
    buffer: usize,
    /// In bytes.
    offset: usize,
}

/// The operands that every access has.
#[derive(Clone, Copy)]
pub struct Place<'v> {
    pub pointers: &'v Value,
    pub mask: Option<&'v Value>,
    /// Of the values.
    pub block: &'v Type,
    pub line: usize,
}

pub struct Memory<'a, 'h> {
    kernel: &'h Kernel,
    pub host: &'h mut dyn Host<'a>,
    buffers: Vec<Watched<'a>>,
    checks_races: bool,
    pub races: Races,
    pub program: [u32; 3],
    pub fill: Option<&'h Fill>,
    /// Floats may have more digits than their format.
    pub is_exact: bool,
    pub faults: Vec<Fault>,
    /// How many writes have changed any bits.
    pub changes: u64,
    /// A NaN was stored after a read of unwritten memory.
    pub stores_nan: bool,
    /// An exact value had to be rounded to less than float32, since the kernel works on its bits.
    pub has_rounded: bool,
}

/// Whether an exact run loses more than float32 would where it needs the bits of these values.
pub fn loses_digits(format: Format, words: &[u64]) -> bool {
    format < Format::Float32 && !words.iter().all(|&word| format.holds(f64::from_bits(word)))
}

impl<'a, 'h> Memory<'a, 'h> {
    pub fn new(kernel: &'h Kernel, host: &'h mut dyn Host<'a>, checks_races: bool) -> Self {
        Self {
            kernel,
            host,
            buffers: Vec::new(),
            checks_races,
            races: Races::new(),
            program: [0; 3],
            fill: None,
            is_exact: false,
            faults: Vec::new(),
            changes: 0,
            stores_nan: false,
            has_rounded: false,
        }
    }

    pub fn add(&mut self, buffer: Buffer<'a>, may_be_written: bool) -> Result<()> {
        if self.buffers.len() == MAX_BUFFERS {
            return Err(Error::Unsupported(format!("a launch with over {MAX_BUFFERS} tensors")));
        }
        let mark_shift = buffer.element_size.min(self.kernel.smallest_cast).trailing_zeros();
        let marks = (self.checks_races && may_be_written).then(|| Marks::new((buffer.len() >> mark_shift) + 1));
        self.buffers.push(Watched { buffer, marks, mark_shift });
        Ok(())
    }

    fn access(&self, line: usize, kind: Kind) -> Access {
        Access { program: self.program, segment: 0, line, kind }
    }

    /// Keeps the first fault of each kind on each line.
    pub fn report(&mut self, kind: FaultKind, line: usize, message: impl FnOnce(&Self) -> String) {
        let line = &self.kernel.lines[line];
        if !self.faults.iter().any(|fault| fault.kind == kind && fault.line == *line) {
            self.faults.push(Fault { kind, line: line.clone(), message: message(self) });
        }
    }

    fn report_race(&mut self, own: Access, race: Option<(usize, (usize, Access))>) {
        if let Some((buffer, (mark, other))) = race {
            self.report(FaultKind::Race, own.line, |memory| {
                let Watched { buffer, mark_shift, .. } = &memory.buffers[buffer];
                let element = (&buffer.name[..], (mark << mark_shift) / buffer.element_size);
                faults::race(own, other, element, &memory.kernel.lines[other.line])
            });
        }
    }

    #[inline(always)]
    fn buffer_of(&mut self, pointer: u64) -> Result<Option<usize>> {
        match tag_of(pointer) as usize {
            0 => self.buffer_at(pointer),
            tag => Ok(Some(tag - 1).filter(|&nth| nth < self.buffers.len())),
        }
    }

    fn buffer_at(&mut self, address: u64) -> Result<Option<usize>> {
        let find = |buffers: &[Watched]| buffers.iter().position(|own| own.buffer.contains(address));
        // The host's search is slow, so stop at the first address that belongs to no tensor.
        if find(&self.buffers).is_none()
            && !self.faults.iter().any(|fault| fault.kind == FaultKind::OutOfBounds)
            && let Some(buffer) = self.host.buffer_at(address)?
        {
            self.add(buffer, true)?;
        }
        Ok(find(&self.buffers))
    }

    /// The runs of the lanes that are not masked. Lanes outside their buffer are reported, and left out.
    fn runs(&mut self, place: Place, kind: Kind) -> Result<Vec<Run>> {
        let (count, size) = (place.block.count(), place.block.element.size());
        let pointers = place.pointers.lanes(count);
        let mask = match place.mask {
            Some(Value::Lanes(mask)) => Some(&mask[..count]),
            Some(uniform) if uniform.at(0) == 0 => return Ok(Vec::new()),
            _ => None,
        };
        let (mut runs, mut outside, mut first_outside, mut lane) = (Vec::new(), 0, None, 0);
        while lane < count {
            let start = lane;
            if let Some(mask) = mask.filter(|mask| mask[start] == 0) {
                lane += mask[start..].iter().position(|&own| own != 0).unwrap_or(count - start);
                continue;
            }
            lane += run_length(&pointers[start..], mask.map(|mask| &mask[start..]), size as u64);
            let Some(nth) = self.buffer_of(pointers[start])? else {
                (outside, first_outside) = (outside + lane - start, first_outside.or(Some((None, 0))));
                continue;
            };
            let (buffer, shift) = (&self.buffers[nth].buffer, size.trailing_zeros());
            let offset = address_of(pointers[start]).wrapping_sub(buffer.address) as i64;
            let lanes_before =
                |end: i64| (end.saturating_sub(offset) >> shift).clamp(0, (lane - start) as i64) as usize;
            let inside = lanes_before(size as i64 - 1)..lanes_before(buffer.len() as i64);
            if inside.len() < lane - start {
                let first = (offset >> shift) + if inside.start > 0 { 0 } else { inside.end as i64 };
                outside += lane - start - inside.len();
                first_outside.get_or_insert((Some(nth), first));
            }
            if !inside.is_empty() {
                let offset = (offset + (inside.start << shift) as i64) as usize;
                runs.push(Run { lanes: start + inside.start..start + inside.end, buffer: nth, offset });
            }
        }
        if let Some((buffer, first)) = first_outside {
            self.report(FaultKind::OutOfBounds, place.line, |memory| {
                let tensor = buffer.map(|nth| &memory.buffers[nth].buffer).map(|own| (&own.name[..], own.len() / size));
                faults::out_of_bounds(memory.access(place.line, kind), outside, tensor, first)
            });
        }
        Ok(runs)
    }

    /// The format that the runs' buffers stand for, if they hold float64 numbers in its place.
    fn widened(&self, runs: &[Run], place: Place) -> Result<Option<Format>> {
        let of = |run: &Run| self.buffers[run.buffer].buffer.widened;
        let format = runs.first().filter(|_| self.is_exact).and_then(of);
        let is_uniform = !self.is_exact || runs.iter().all(|run| of(run) == format);
        match is_uniform && format.is_none_or(|format| format.bits() == place.block.element.bits()) {
            true => Ok(format),
            false => {
                Err(Error::Unsupported(format!("{}: an exact access of another width", self.kernel.lines[place.line])))
            }
        }
    }

    /// Turns lanes of one type into the bits that they have.
    fn encode(&mut self, element: Element, words: &mut [u64]) {
        if let Some(format) = element.format().filter(|_| self.is_exact) {
            self.has_rounded |= loses_digits(format, words);
            format.round_all(bytemuck::cast_slice_mut(words));
        }
        encode(element, words);
    }

    /// The stored words of the runs' lanes. `words` starts at lane `first`.
    fn fetch(&mut self, runs: &[Run], size: usize, (words, first): (&mut [u64], usize)) {
        with_size!(size, N => vectorised!({
            for run in runs {
                let stored = self.buffers[run.buffer].buffer.elements::<N>(run.offset, run.lanes.len());
                for (word, bytes) in words[run.lanes.start - first..].iter_mut().zip(stored) {
                    *word = word_of(*bytes);
                }
            }
        }))
    }

    /// The lanes of the runs, and zeros between them. The first is lane `lanes.start`.
    fn read(&mut self, runs: &[Run], lanes: Range<usize>, place: Place, kind: Kind) -> Result<Vec<u64>> {
        let (element, widened, mut words) = (place.block.element, self.widened(runs, place)?, vec![0; lanes.len()]);
        self.fetch(runs, if widened.is_some() { 8 } else { element.size() }, (&mut words, lanes.start));
        let buffer = runs.first().map(|run| &self.buffers[run.buffer].buffer);
        let poison = buffer.and_then(|own| own.poison.filter(|_| own.element_size == element.size()));
        let has = |poison: &u64| vectorised!({ words.iter().fold(false, |any, word| any | (word == poison)) });
        let unwritten: Vec<usize> = poison
            .filter(has)
            .map_or(Vec::new(), |poison| (0..words.len()).filter(|&at| words[at] == poison).collect());
        match widened {
            Some(format) if element == Element::Float(format) => {}
            Some(format) => {
                self.encode(Element::Float(format), &mut words);
                decode(element, &mut words);
            }
            None => decode(element, &mut words),
        }
        if !unwritten.is_empty() {
            self.report(FaultKind::Unwritten, place.line, |memory| {
                faults::unwritten(memory.access(place.line, kind), &memory.buffers[runs[0].buffer].buffer.name)
            });
            if let Some(word) = self.fill.and_then(|fill| fill.word(&self.kernel.lines[place.line], element)) {
                unwritten.into_iter().for_each(|at| words[at] = word);
            }
        }
        Ok(words)
    }

    /// `words` starts at lane `first`.
    fn write(&mut self, runs: &[Run], (mut words, first): (Vec<u64>, usize), place: Place, kind: Kind) -> Result<()> {
        let (element, widened) = (place.block.element, self.widened(runs, place)?);
        if element.format().is_some() && self.faults.iter().any(|fault| fault.kind == FaultKind::Unwritten) {
            let lanes = runs.iter().flat_map(|run| run.lanes.clone());
            self.stores_nan |= lanes.map(|lane| f64::from_bits(words[lane - first])).any(f64::is_nan);
        }
        if widened.map(Element::Float) != Some(element) {
            self.encode(element, &mut words);
            widened.into_iter().for_each(|format| decode(Element::Float(format), &mut words));
        }
        let (mark, mut race, mut has_changed) = (self.races.mark(place.line, kind), None, false);
        with_size!(if widened.is_some() { 8 } else { element.size() }, N => vectorised!({
            for run in runs {
                let (Watched { buffer, marks, mark_shift }, count) = (&mut self.buffers[run.buffer], run.lanes.len());
                let (stored, words) = (buffer.elements::<N>(run.offset, count), &words[run.lanes.start - first..][..count]);
                let changes = stored.iter().zip(words).map(|(old, &new)| word_of(*old) != new);
                has_changed |= changes.clone().fold(false, |any, own| any | own);
                if let Some(marks) = marks {
                    let elements = run.offset >> *mark_shift..(run.offset + count * N) >> *mark_shift;
                    let found = match elements.len() / count {
                        1 => self.races.write(marks, elements, mark, changes),
                        each => self.races.write(marks, elements, mark, changes.flat_map(|own| std::iter::repeat_n(own, each))),
                    };
                    race = race.or(found.map(|found| (run.buffer, found)));
                }
                for (old, new) in stored.iter_mut().zip(words) {
                    old.copy_from_slice(&new.to_le_bytes()[..N]);
                }
            }
        }));
        self.changes += u64::from(has_changed);
        self.report_race(self.access(place.line, kind), race);
        Ok(())
    }

    fn synchronise(&mut self, runs: &[Run], size: usize, releases: bool) {
        if self.checks_races && self.kernel.synchronises {
            let buffers = &self.buffers;
            let addresses = runs.iter().flat_map(|run| {
                let first = buffers[run.buffer].buffer.address + run.offset as u64;
                (0..run.lanes.len()).map(move |nth| first + (nth * size) as u64)
            });
            self.races.synchronise(addresses, releases);
        }
    }

    /// Masked lanes give `other`, or zero as on NVIDIA's GPUs. So do lanes outside their tensor.
    pub fn load(&mut self, place: Place, other: Option<&Value>, is_volatile: bool) -> Result<Value> {
        let (kind, size) = (if is_volatile { Kind::VolatileRead } else { Kind::Read }, place.block.element.size());
        let runs = self.runs(place, kind)?;
        if is_volatile {
            self.synchronise(&runs, size, false);
        }
        let (mut mark, mut race) = (None, None);
        for run in &runs {
            if let Watched { marks: Some(marks), mark_shift, .. } = &mut self.buffers[run.buffer] {
                let elements = run.offset >> *mark_shift..(run.offset + run.lanes.len() * size) >> *mark_shift;
                let mark = *mark.get_or_insert_with(|| self.races.mark(place.line, kind));
                race = race.or(self.races.read(marks, elements, mark).map(|found| (run.buffer, found)));
            }
        }
        self.report_race(self.access(place.line, kind), race);
        let (count, mut end) = (place.block.count(), 0);
        let mut words = self.read(&runs, 0..count, place, kind)?;
        if let Some(other) = other.filter(|other| **other != Value::EMPTY) {
            for lanes in runs.iter().map(|run| run.lanes.clone()).chain(std::iter::once(count..count)) {
                (std::mem::replace(&mut end, lanes.end)..lanes.start).for_each(|lane| words[lane] = other.at(lane));
            }
        }
        Ok(words.into())
    }

    pub fn store(&mut self, place: Place, values: &Value) -> Result<()> {
        let runs = self.runs(place, Kind::Write)?;
        self.write(&runs, (values.lanes(place.block.count()).into_owned(), 0), place, Kind::Write)
    }

    /// Replaces each element by what `update` makes of its old value, and returns the old values. The lanes run in
    /// order.
    pub fn atomic(&mut self, place: Place, update: impl Fn(&Value, Range<usize>) -> Value) -> Result<Value> {
        let (runs, size) = (self.runs(place, Kind::Atomic)?, place.block.element.size());
        self.synchronise(&runs, size, false);
        let mut before = vec![0; place.block.count()];
        for run in runs.chunks(1) {
            let lanes = run[0].lanes.clone();
            let old = self.read(run, lanes.clone(), place, Kind::Atomic)?;
            before[lanes.clone()].copy_from_slice(&old);
            let new = update(&old.into(), lanes.clone()).lanes(lanes.len()).into_owned();
            self.write(run, (new, lanes.start), place, Kind::Atomic)?;
        }
        self.synchronise(&runs, size, true);
        Ok(before.into())
    }
}
