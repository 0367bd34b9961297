//! Finds data races: two programs access one element without synchronisation, and at least one changes it.
//!
//! Each element remembers its last writer and one reader. A program's run is cut into segments at its atomics. An access
//! is ordered after the segments that the program has synchronised with through an atomic or a volatile load, as under
//! a lock.

use std::ops::Range;
use std::rc::Rc;

use lastbit_core::vectorised;
use rustc_hash::FxHashMap;

/// The program and the source line of an access.
#[derive(Debug, Clone, Copy, Default)]
pub struct Access {
    pub program: [u32; 3],
    pub segment: usize,
    pub line: usize,
    pub kind: Kind,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Kind {
    #[default]
    Read,
    /// A read that is meant to see another program's write.
    VolatileRead,
    Write,
    Atomic,
}

/// A set of segments, as bits.
#[derive(Debug, Clone, Default)]
struct Segments(Rc<Vec<u64>>);

impl Segments {
    fn has(&self, segment: usize) -> bool {
        self.0.get(segment / 64).is_some_and(|word| word >> (segment % 64) & 1 == 1)
    }

    fn words(&mut self, count: usize) -> &mut [u64] {
        let words = Rc::make_mut(&mut self.0);
        words.resize(words.len().max(count), 0);
        words
    }

    fn add(&mut self, segment: usize) {
        self.words(segment / 64 + 1)[segment / 64] |= 1 << (segment % 64);
    }

    fn add_all(&mut self, other: &Self) {
        if !Rc::ptr_eq(&self.0, &other.0) {
            self.words(other.0.len()).iter_mut().zip(other.0.iter()).for_each(|(own, other)| *own |= other);
        }
    }
}

/// A program's vector clock: the segments of other programs that happen before its next access.
#[derive(Debug, Clone, Default)]
pub struct Clock {
    program: [u32; 3],
    segment: usize,
    known: Segments,
}

/// An element's mark is twice the place of an access, or 0. A writer's has 1 added if it left the bits as they were.
#[derive(Default)]
pub struct Marks {
    writers: Vec<u32>,
    readers: Vec<u32>,
}

impl Marks {
    /// Zeroed pages take no memory until they are touched.
    pub fn new(elements: usize) -> Self {
        Self { writers: vec![0; elements], readers: vec![0; elements] }
    }
}

pub struct Races {
    accesses: Vec<Access>,
    segments: usize,
    /// For each address, the segments that atomics on it have released.
    released: FxHashMap<u64, Segments>,
    /// Of the running program. It has made all accesses from `first_own` on.
    pub clock: Clock,
    first_own: usize,
}

impl Races {
    pub fn new() -> Self {
        let accesses = vec![Access::default()];
        Self { accesses, segments: 0, released: FxHashMap::default(), clock: Clock::default(), first_own: 1 }
    }

    pub fn new_clock(&mut self, program: [u32; 3]) -> Clock {
        self.segments += 1;
        Clock { program, segment: self.segments, known: Segments::default() }
    }

    pub fn switch_to(&mut self, clock: Clock) {
        (self.clock, self.first_own) = (clock, self.accesses.len());
    }

    /// The mark for an access of the running program.
    pub fn mark(&mut self, line: usize, kind: Kind) -> u32 {
        let Clock { program, segment, .. } = self.clock;
        let mut recent = self.accesses[self.first_own..].iter().rev().take(64);
        let known = recent.position(|own| (own.segment, own.line, own.kind) == (segment, line, kind));
        self.accesses.extend(known.is_none().then_some(Access { program, segment, line, kind }));
        2 * (self.accesses.len() - 1 - known.unwrap_or(0)) as u32
    }

    /// Acquires the segments that were released at these addresses. An atomic also releases the program's own.
    pub fn synchronise(&mut self, addresses: impl Iterator<Item = u64> + Clone, releases: bool) {
        let mut last: Option<&Segments> = None;
        for known in addresses.clone().filter_map(|address| self.released.get(&address)) {
            if last.replace(known).is_none_or(|last| !Rc::ptr_eq(&last.0, &known.0)) {
                self.clock.known.add_all(known);
            }
        }
        if releases {
            self.clock.known.add(self.clock.segment);
            self.segments += 1;
            self.clock.segment = self.segments;
            self.released.extend(addresses.map(|address| (address, self.clock.known.clone())));
        }
    }

    #[inline(always)]
    fn has_other_programs_marks(&self, marks: &[u32]) -> bool {
        let below = 2 * self.first_own as u32 - 1;
        let any = |marks: &[u32]| marks.iter().fold(false, |any, mark| any | (mark.wrapping_sub(1) < below));
        if marks.len() < 16 { any(marks) } else { vectorised!({ any(marks) }) }
    }

    /// The access of a mark, if nothing orders it before the running program's.
    fn unordered(&self, mark: u32) -> Option<Access> {
        let access = self.accesses[mark as usize / 2];
        (mark != 0 && access.program != self.clock.program && !self.clock.known.has(access.segment)).then_some(access)
    }

    /// Notes a read, and returns an element that another program changes, with that access.
    #[inline(always)]
    pub fn read(&mut self, marks: &mut Marks, elements: Range<usize>, mark: u32) -> Option<(usize, Access)> {
        let is_volatile = self.accesses[mark as usize / 2].kind == Kind::VolatileRead;
        let (writers, readers) = (&marks.writers[elements.clone()], &mut marks.readers[elements.clone()]);
        if self.has_other_programs_marks(readers) {
            readers
                .iter_mut()
                .filter(|own| !is_volatile && self.unordered(**own).is_none())
                .for_each(|own| *own = mark);
        } else if !is_volatile {
            readers.fill(mark);
        }
        self.has_other_programs_marks(writers).then_some(())?;
        let changed = |(at, &writer): (usize, &u32)| Some((at, self.unordered(writer).filter(|_| writer % 2 == 0)?));
        let race = elements.zip(writers).find_map(changed)?;
        if is_volatile {
            // A flag that is set by a plain store: its writer's earlier accesses now happen before this read.
            self.clock.known.add(race.1.segment);
        }
        Some(race).filter(|_| !is_volatile)
    }

    /// Notes a write. `changes` tells for each of its elements whether the bits change. Programs may all store one value.
    #[inline(always)]
    pub fn write(
        &self,
        marks: &mut Marks,
        elements: Range<usize>,
        mark: u32,
        changes: impl Iterator<Item = bool> + Clone,
    ) -> Option<(usize, Access)> {
        let (writers, readers) = (&mut marks.writers[elements.clone()], &mut marks.readers[elements.clone()]);
        let (is_atomic, mut race) = (self.accesses[mark as usize / 2].kind == Kind::Atomic, None);
        if self.has_other_programs_marks(writers) || self.has_other_programs_marks(readers) {
            race = changes.clone().enumerate().filter(|own| own.1).find_map(|(nth, _)| {
                let writer = self.unordered(writers[nth]).filter(|other| !(is_atomic && other.kind == Kind::Atomic));
                Some((elements.start + nth, writer.or_else(|| self.unordered(readers[nth]))?))
            });
        }
        if is_atomic {
            // Other programs' atomics still race with a plain store before this one, as they do with a read.
            let plain =
                writers.iter().zip(readers).filter(|own| self.accesses[*own.0 as usize / 2].kind == Kind::Write);
            plain.for_each(|(writer, reader)| *reader = *writer);
        }
        for (writer, changes) in writers.iter_mut().zip(changes) {
            *writer = mark | u32::from(!changes & ((*writer == 0) | (*writer % 2 == 1)));
        }
        race
    }
}
