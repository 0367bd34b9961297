//! Memory for blocks and tensors. Large buffers lie on huge pages and are used again, since faulting memory in costs
//! more than filling it.

use std::ops::{Deref, DerefMut, Range};
use std::sync::Mutex;

use bytemuck::Pod;
use memmap2::MmapMut;

use super::supervisor::{Reservation, Stop, Supervisor, memory_allowed};
use crate::machine::threads;

/// The allocator recycles smaller buffers itself.
const LARGE: usize = 256 << 10;
const HUGE_PAGE: usize = 2 << 20;
const CACHE_LINE: usize = 64;

/// A failed small allocation aborts the process, so a large one must leave this many bytes free.
const HEADROOM: usize = 64 << 20;

/// Free buffers may take this share of the memory allowed.
const FREE_SHARE: usize = 48;

/// The oldest first. Use only `try_lock`: after a fork, the thread that holds it may be gone.
static FREE: Mutex<Vec<MmapMut>> = Mutex::new(Vec::new());

/// Gives the free buffers back to the system.
pub fn release() {
    if let Ok(mut free) = FREE.try_lock() {
        free.clear();
    }
}

#[derive(Debug)]
pub struct Mapped {
    /// None only while this is dropped.
    map: Option<MmapMut>,
    bytes: usize,
    _reservation: Reservation,
}

impl Mapped {
    /// Also whether it is new, and so holds zeros.
    fn new(bytes: usize) -> (Self, bool) {
        let _reservation = Supervisor::current().reserve(bytes);
        let step = if bytes < HUGE_PAGE { LARGE } else { HUGE_PAGE };
        let size = bytes.checked_next_multiple_of(step).unwrap_or(bytes);
        let recycled = FREE.try_lock().ok().and_then(|mut free| {
            let fitting =
                (0..free.len()).rev().filter(|&nth| (size..=size.saturating_mul(2)).contains(&free[nth].len()));
            let best = fitting.min_by_key(|&nth| free[nth].len())?;
            Some(free.remove(best))
        });
        let is_new = recycled.is_none();
        let after_release = || {
            release();
            map(size)
        };
        let map = recycled.or_else(|| map(size)).or_else(after_release);
        (Self { map: Some(map.unwrap_or_else(|| Stop::OutOfMemory(bytes).unwind())), bytes, _reservation }, is_new)
    }
}

fn map(bytes: usize) -> Option<MmapMut> {
    let map = MmapMut::map_anon(bytes).ok()?;
    MmapMut::map_anon(HEADROOM).ok()?;
    #[cfg(target_os = "linux")]
    let _only_a_hint = map.advise(memmap2::Advice::HugePage);
    Some(map)
}

impl Drop for Mapped {
    fn drop(&mut self) {
        let most = memory_allowed() / FREE_SHARE;
        if let (Some(map), Ok(mut free)) = (self.map.take().filter(|map| map.len() <= most), FREE.try_lock()) {
            free.push(map);
            let mut bytes: usize = free.iter().map(|map| map.len()).sum();
            while bytes > most {
                bytes -= free.remove(0).len();
            }
        }
    }
}

#[derive(Debug)]
pub enum Buffer<T> {
    /// With where the elements lie, from the start of a cache line on.
    Small(Vec<T>, Range<usize>),
    Large(Mapped),
}

impl<T: Pod> Buffer<T> {
    pub fn zeroed(len: usize) -> Self {
        let (mut buffer, is_zeroed) = Self::allocate(len);
        if !is_zeroed {
            buffer.fill(T::zeroed());
        }
        buffer
    }

    /// For a caller that writes every element. It may hold any values.
    pub fn to_overwrite(len: usize) -> Self {
        Self::allocate(len).0
    }

    fn allocate(len: usize) -> (Self, bool) {
        let bytes = len.saturating_mul(size_of::<T>());
        if bytes >= LARGE {
            let (mapped, is_new) = Mapped::new(bytes);
            return (Self::Large(mapped), is_new);
        }
        let elements = vec![T::zeroed(); len + CACHE_LINE / size_of::<T>()];
        let start = elements.as_ptr().addr().wrapping_neg() % CACHE_LINE / size_of::<T>();
        (Self::Small(elements, start..start + len), true)
    }
}

impl Buffer<u8> {
    /// A large copy is made in parallel.
    pub fn copy_of(bytes: &[u8]) -> Self {
        let mut copy = Self::to_overwrite(bytes.len());
        threads::for_each_chunk(&mut copy, HUGE_PAGE, &|nth, to| {
            to.copy_from_slice(&bytes[nth * HUGE_PAGE..][..to.len()])
        });
        copy
    }
}

impl<T> Default for Buffer<T> {
    fn default() -> Self {
        Self::Small(Vec::new(), 0..0)
    }
}

impl<T: Pod> Deref for Buffer<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        match self {
            Self::Small(elements, used) => &elements[used.clone()],
            Self::Large(Mapped { map, bytes, .. }) => {
                map.as_ref().map_or(&[], |map| bytemuck::cast_slice(&map[..*bytes]))
            }
        }
    }
}

impl<T: Pod> DerefMut for Buffer<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        match self {
            Self::Small(elements, used) => &mut elements[used.clone()],
            Self::Large(Mapped { map, bytes, .. }) => {
                map.as_mut().map_or(&mut [], |map| bytemuck::cast_slice_mut(&mut map[..*bytes]))
            }
        }
    }
}

impl AsRef<[u8]> for Buffer<u8> {
    fn as_ref(&self) -> &[u8] {
        self
    }
}
